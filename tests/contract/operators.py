"""The table: every public operator, how to call it, and where it may differ from the others."""

import copy
import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import highway_ext as hx
from highway_ext.faults import Fault

from ..rnn.harness import tolerance
from .arguments import BATCH, Argument, between, normal, whole

# Public names that are not in the table, and why.
NOT_OPERATORS = {
    **dict.fromkeys(["cmake_prefix_path", "include_paths", "jit", "library_paths"], "for builds"),
    "faults": "a module, whose names are held to this rule too",
    "instrument": "it only swaps in InstrumentableConv2d and InstrumentableLinear",
    "load_quantized": "it returns what quantize_model does",
    "stored": "the names that pickles use",
    "native": "other spellings of the table's operators",
    **dict.fromkeys(
        ["Campaign", "add_checksums", "detected", "inject", "restrict_ranges"],
        "a tool over a whole model, with state of its own, that calls the table's operators",
    ),
    **dict.fromkeys(
        ["Rate", "Rates", "Replay", "Results", "Row", "merge", "sample_size", "write_nvbitfi_app"],
        "statistics and files, with no kernel",
    ),
    **dict.fromkeys(["Mean", "plot_error_rates"], "statistics, with no kernel"),
    **dict.fromkeys(["GRU", "LSTM"], "it calls HighwayLSTM's operators, or else PyTorch's"),
    **dict.fromkeys(["accelerate_rnns", "restore_rnns"], "it only swaps LSTM and GRU in or out"),
}


@dataclass(frozen=True)
class Operator:
    """`bind(**tensors)` returns a step, which calls the operator on those very tensors.

    A step returns tensors by name. Each has the batch first, and a row that depends on that row of
    the arguments alone, unless its name starts with "total".
    """

    name: str
    covers: str  # public names
    bind: Callable
    arguments: dict[str, Argument]
    _: KW_ONLY
    most_rows: int | None  # the documented limit on the batch, if there is one
    refuses_late: bool = False  # only once an earlier kernel has been through the whole batch
    refuses_empty: str | None = None  # the message
    absorbs_nan: bool = False  # NaN and infinity in the first argument give finite results
    batch_error: float = 0  # how far a row may depend on the batch's size, relative to its scale
    quick_on_cpu: bool = False  # 2^31 elements take seconds, and a few gigabytes
    why_not_huge: str | None = None  # why it is not tried on 2^31 elements


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def gradients(outputs, cotangents, sources):
    if not torch.is_grad_enabled():
        return {}
    found = torch.autograd.grad(outputs, list(sources.values()), cotangents)
    return dict(zip(sources, found, strict=True))


def rounded(results):
    """For PyTorch's own kernels. Whichever it picks, whole arguments give these whole results."""
    return {name: result.round() for name, result in results.items()}


def seeded(make):
    """A function that gives a copy, on any device, of the module that `make` builds once."""

    @functools.cache
    def original():
        with torch.random.fork_rng([]), torch.inference_mode(False):
            torch.default_generator.manual_seed(0)
            return make()

    return lambda device: copy.deepcopy(original()).to(device)


def lstm(name, steps, dtype, *, direction="forward", packed=False, trains=True):
    features, hidden, ways = 136, 12, 2 if direction == "bidirectional" else 1

    def make():
        return hx.HighwayLSTM(features, hidden, direction=direction, device="meta")

    def bind(input, h_0, c_0, grad, lengths=None, **weights):
        module, batch = make(), input.shape[1]
        for key, weight in weights.items():
            setattr(module, key, nn.Parameter(weight))
        input, h_0, c_0 = leaves(input, h_0, c_0)
        states = {"grad_input": input, "grad_h_0": h_0, "grad_c_0": c_0}
        totals = {f"total {key}": weight for key, weight in module.named_parameters()}
        sizes = torch.tensor([batch] * (steps - 1) + [1])  # The first row is a step longer.

        def step():
            with torch.set_grad_enabled(trains and torch.is_grad_enabled()):
                if packed:
                    tokens = (steps - 1) * batch
                    sequence = PackedSequence(input.flatten(0, 1)[: tokens + 1], sizes)
                    output, (h_n, c_n) = module(sequence, (h_0, c_0))
                    output = output.data[:tokens].unflatten(0, (steps - 1, batch))
                else:
                    output, (h_n, c_n) = module(input, (h_0, c_0), lengths)
                results = {"output": output, "h_n": h_n, "c_n": c_n}
                cotangents = grad[: len(output)], c_0.detach(), h_0.detach()
                results |= gradients(list(results.values()), cotangents, states | totals)
            return {key: t if key in totals else t.transpose(0, 1) for key, t in results.items()}

        return step

    arguments = {
        "input": normal(steps, BATCH, features, dtype=dtype),
        "h_0": normal(ways, BATCH, hidden, dtype=dtype),
        "c_0": normal(ways, BATCH, hidden, dtype=dtype),
        "grad": normal(steps, BATCH, ways * hidden, dtype=dtype),
        **({} if packed else {"lengths": between(1, steps, BATCH, dtype=torch.int64)}),
        **{key: normal(*p.shape, dtype=dtype, std=0.1) for key, p in make().named_parameters()},
    }
    return Operator(
        name,
        "HighwayLSTM",
        bind,
        arguments,
        most_rows=(2**31 - 2) // (steps - 1) if packed else (2**31 - 1) // steps,
        refuses_empty="positive sizes" if packed else None,
        # The batch picks the path, and cuBLAS's kernel. Both results are off by a tolerance.
        batch_error=2 * tolerance(torch.float16, "cpu", steps + 1, features + 6 * hidden),
    )


def function(call):
    """The `bind` of an operator that has no state, and one result or several by name."""

    def named(result):
        return result if isinstance(result, dict) else {"output": result}

    return lambda **tensors: lambda: named(call(**tensors))


def layer(make, result="output"):
    """The `bind` of a module whose state is fixed."""
    copy_on = seeded(make)

    def bind(x):
        module = copy_on(x.device)
        return lambda: {result: module(x)}

    return bind


PIXELS = (-2, -1)
SAMPLES = normal(BATCH, 2, 13, 21)
REFERENCE = normal(BATCH, 2, 7, 9)
MOST_HISTOGRAMS = (2**32 - 1) // 2
HOST_COUNTS = hx.Histogram([[1, 0, 3], [2, 2, 1]], -500, 500)


def matching(name, covers, call, x=SAMPLES, reference=REFERENCE, **differences):
    arguments = {
        "x": x,
        "reference": reference,
        "mask": between(0, 1, *x.shape[1:], dtype=torch.bool),
    }
    covers = f"match_histograms {covers}"
    return Operator(
        name, covers, function(call), arguments, most_rows=MOST_HISTOGRAMS, **differences
    )


def match(x, reference, mask, **options):
    return hx.match_histograms(x, reference, dim=PIXELS, mask=mask, **options)


def count(x):
    found = hx.histogram(x, 16, dim=PIXELS)
    return {"counts": found.counts, "low": found.low, "high": found.high}


def prepare(reference):
    """A prepared reference shows itself only in what is matched to it."""
    prepared = hx.prepare_reference(reference, dim=PIXELS)
    return hx.match_histograms(
        torch.arange(9.0, device=reference.device)[None], prepared, dim=PIXELS
    )


CHANNELS, OUTPUTS, SIDE = 32, 8, 11
GEOMETRY = {"stride": 2, "padding": 1}
IMAGES, RESULTS = (BATCH, CHANNELS, SIDE, SIDE), (BATCH, OUTPUTS, 6, 6)
FILTER = (OUTPUTS, CHANNELS, 3, 3)
MOST_IMAGES = 2**30 // (SIDE + 2) ** 2
BYTES = {
    "input": between(0, 255, *IMAGES, dtype=torch.uint8),
    "weight": between(-128, 127, *FILTER, dtype=torch.int8),
    "bias": between(-9999, 9999, OUTPUTS, dtype=torch.int32),
}
FLOATS = {"input": normal(*IMAGES), "weight": normal(*FILTER), "bias": normal(OUTPUTS)}
FAULTS = [
    Fault(None, "input", (3, 2, 1), bits=8),
    Fault(None, "weight", (1, 5, 0, 2), bits=9),
    Fault(None, "bias", 2, value=7),
    Fault(None, "accumulator", (4, 3, 3), bits=22, step=17),
    Fault(None, "weight_operand", (5, 1, 0), value=2, step=40),
    Fault(None, "output", (7, 5, 5), bits=7),
]


def requantize(**tensors):
    scales = {"input_scale": 0.02, "output_scale": 4000.0, "residual_scale": 300.0}
    zero_points = {"input_zero_point": 128, "output_zero_point": 9}
    return hx.quantized_conv2d(**tensors, **GEOMETRY, **scales, **zero_points, activation="relu")


def float_conv():
    return nn.Conv2d(CHANNELS, OUTPUTS, 3, **GEOMETRY)


class EveryLayer(nn.Module):
    """Once quantized, it runs every 8-bit layer."""

    def __init__(self):
        super().__init__()
        self.first, self.second = float_conv(), nn.Conv2d(OUTPUTS, OUTPUTS, 1)

    def forward(self, x):
        x = self.first(x).relu()
        coarse = F.interpolate(F.max_pool2d(x, 2) + F.avg_pool2d(x, 2), scale_factor=2)
        return F.adaptive_avg_pool2d(torch.cat([self.second(x), coarse], 1), 2).flatten(1)


def calibration():
    return [torch.randn(4, *IMAGES[1:])]


def trained(name, covers, make, images, results, filter, **differences):
    """Both passes of an instrumentable layer."""

    def bind(input, weight, bias, grad):
        module, (input,) = make(device="meta"), leaves(input)
        module.weight, module.bias = nn.Parameter(weight), nn.Parameter(bias)
        sources = {"grad_input": input, "total weight": module.weight, "total bias": module.bias}

        def step():
            output = module(input)
            return {"output": output, **rounded(gradients(output, grad, sources))}

        return step

    shapes = {"input": images, "weight": filter, "bias": filter[:1], "grad": results}
    arguments = {key: whole(*shape) for key, shape in shapes.items()}
    return Operator(name, covers, bind, arguments, **differences)


def weight_gradient(input, grad):
    return rounded({"total": hx.conv_backward_weight(input, FILTER, grad, **GEOMETRY)})


def input_gradient(grad, weight):
    size = len(grad), *IMAGES[1:]
    found = hx.conv_backward_input(size, weight, grad, **GEOMETRY, deterministic=True)
    return rounded({"output": found})


OPERATORS = [
    lstm("lstm-inference", 3, torch.bfloat16, direction="backward", trains=False),
    lstm("lstm-padded", 3, torch.float32),
    lstm("lstm-packed", 4, torch.float16, packed=True),
    # From 32 steps on, a GPU runs the two directions in two streams.
    lstm("lstm-bidirectional", 32, torch.float16, direction="bidirectional"),
    matching("match-exact", "", match),
    # Past 4096 samples, a GPU cuts a row into buckets.
    matching("match-long", "", functools.partial(match, ties="split"), normal(BATCH, 2, 3, 1400)),
    matching("match-binned", "", functools.partial(match, bins=50)),
    matching(
        "match-bytes",
        "",
        match,
        between(0, 255, BATCH, 2, 64, 67, dtype=torch.uint8),
        between(0, 255, 2, 30, 30, dtype=torch.uint8),
    ),
    matching(
        "match-prepared",
        "PreparedReference",
        lambda x, reference, mask: match(x, hx.prepare_reference(reference, dim=PIXELS), mask),
        reference=normal(2, 70, 70),
    ),
    matching(
        "match-counts",
        "Histogram",
        lambda x, reference, mask: match(x, hx.histogram(reference, 20, dim=PIXELS), mask),
    ),
    Operator(
        "match-host-counts",
        "Histogram",
        function(lambda x: match(x, HOST_COUNTS, None, nodata=0, dtype=torch.int16)),
        {"x": between(1, 9999, BATCH, 2, 13, 21, dtype=torch.int64)},
        most_rows=MOST_HISTOGRAMS,
        why_not_huge="it adds only an upload to match-counts, and its samples take 17 GB",
    ),
    Operator(
        "histogram",
        "histogram",
        function(count),
        {"x": SAMPLES},
        most_rows=MOST_HISTOGRAMS,
        absorbs_nan=True,
    ),
    Operator(
        "prepare_reference",
        "prepare_reference",
        function(prepare),
        {"reference": SAMPLES},
        most_rows=MOST_HISTOGRAMS,
        refuses_empty="at least one sample",
    ),
    Operator(
        "HistogramMatching",
        "HistogramMatching",
        layer(lambda: hx.HistogramMatching(torch.randn(2, 5, 5), strength=0.5)),
        {"x": SAMPLES},
        most_rows=MOST_HISTOGRAMS,
    ),
    Operator(
        "HistogramLoss",
        "HistogramLoss",
        # With whole samples on both sides, and as many, the sum is exact in any order.
        layer(lambda: hx.HistogramLoss(torch.randint(4, (2, 16, 16)).float()), "total"),
        {"x": whole(BATCH, 2, 16, 16)},
        most_rows=MOST_HISTOGRAMS,
        why_not_huge="it adds only PyTorch's arithmetic to matching, and that takes over 40 GB",
    ),
    Operator(
        "int8_conv2d",
        "int8_conv2d",
        function(functools.partial(hx.int8_conv2d, **GEOMETRY)),
        BYTES | {"weight_zero_point": between(-9, 9, OUTPUTS, dtype=torch.int8)},
        most_rows=MOST_IMAGES,
        quick_on_cpu=True,
    ),
    Operator(
        "quantized_conv2d",
        "quantized_conv2d",
        function(requantize),
        {"residual": normal(*RESULTS, std=100), **BYTES, "weight_scale": between(1, 3, OUTPUTS)},
        most_rows=MOST_IMAGES,
        absorbs_nan=True,
    ),
    Operator(
        "Int8Conv2d",
        "Int8Conv2d",
        layer(lambda: hx.Int8Conv2d.from_float(float_conv(), calibration())),
        {"x": normal(*IMAGES)},
        most_rows=MOST_IMAGES,
        refuses_late=True,
    ),
    Operator(
        "Int8Conv2d-uncalibrated",
        "Int8Conv2d",
        # The whole batch sets the scale, so no row stands alone.
        layer(lambda: hx.Int8Conv2d.from_float(float_conv()), "total by row"),
        {"x": normal(*IMAGES)},
        most_rows=MOST_IMAGES,
        refuses_late=True,
    ),
    Operator(
        "quantized_model",
        "quantize_model",
        layer(lambda: hx.quantize_model(EveryLayer(), calibration())),
        {"x": normal(*IMAGES)},
        most_rows=MOST_IMAGES,
        refuses_late=True,
    ),
    Operator(
        "conv2d",
        "conv2d",
        function(functools.partial(hx.conv2d, **GEOMETRY)),
        FLOATS,
        most_rows=MOST_IMAGES,
    ),
    Operator(
        "conv2d-faults",
        "conv2d Fault",
        function(functools.partial(hx.conv2d, **GEOMETRY, faults=FAULTS)),
        FLOATS,
        most_rows=MOST_IMAGES,
    ),
    trained(
        "InstrumentableConv2d",
        "InstrumentableConv2d",
        functools.partial(hx.InstrumentableConv2d, CHANNELS, OUTPUTS, 3, **GEOMETRY),
        IMAGES,
        RESULTS,
        FILTER,
        most_rows=MOST_IMAGES,
    ),
    trained(
        "InstrumentableLinear",
        "InstrumentableLinear",
        functools.partial(hx.InstrumentableLinear, 100, OUTPUTS),
        (BATCH, 7, 100),
        (BATCH, 7, OUTPUTS),
        (OUTPUTS, 100),
        most_rows=None,  # Past conv2d's limit it calls F.linear.
    ),
    Operator(
        "conv_backward_weight",
        "conv_backward_weight",
        function(weight_gradient),
        {"input": whole(*IMAGES), "grad": whole(*RESULTS)},
        most_rows=None,
    ),
    Operator(
        "conv_backward_input",
        "conv_backward_input",
        function(input_gradient),
        {"grad": whole(*RESULTS), "weight": whole(*FILTER)},
        most_rows=None,
    ),
]
