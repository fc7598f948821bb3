"""Times int8 convolution beside its peers: `python -m benchmarks.int8`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from highway_ext import int8_conv2d, quantized_conv2d
from highway_ext._int8 import paths
from highway_ext._int8.prepared import PreparedConv2d
from tests.int8 import reference

from . import cudnn_int8, int8_models
from .layers import DEPTHWISE, FIELDS, RESNET_LAYERS, Layer, Layers
from .measure import cpu_ms, graph_ms, in_turns, print_comparison, print_table, run_suites

LAYERS = RESNET_LAYERS | {
    "image": Layer(1, 64, 224, 64, 3, 1),
    "unet": Layer(8, 640, 32, 640, 3, 1),
    "vae": Layer(1, 256, 512, 256, 3, 1),
    "stem": Layer(64, 4, 224, 64, 7, 2),
    "depthwise": DEPTHWISE,
}
# Calls in one graph. A layer takes about as long as the host needs to launch a graph.
_REPEATS = 20


class Case:
    """Random channels-last data for a layer, and a multiplier that uses the output's range."""

    def __init__(self, layer: Layer, device: str) -> None:
        def draw(*shape: int) -> Tensor:
            return torch.randint(-127, 128, shape, dtype=torch.int8, device=device)

        self.input = draw(layer.batch, layer.size, layer.size, layer.inputs).permute(0, 3, 1, 2)
        self.weight = draw(*layer.weight_shape)
        self.geometry = None, *layer.window
        self.multiplier = 0.008 / self.weight[0].numel() ** 0.5
        self.options: dict[str, Any] = {
            "input_scale": self.multiplier,
            "weight_scale": 1.0,
            "output_scale": 1.0,
            "out_dtype": torch.int8,
        }

    def prepared(self) -> Callable[[], Tensor]:
        """A layer whose weights are packed once, as in a quantized model."""
        layer = PreparedConv2d(self.weight, *self.geometry, input_dtype=torch.int8, **self.options)
        return self.checked(partial(layer, self.input), self.options)

    def function(self, input: Tensor | None = None, **changes: Any) -> Callable[[], Tensor]:
        options = {k: v for k, v in (self.options | changes).items() if v is not None}
        input = self.input if input is None else input
        work = partial(quantized_conv2d, input, self.weight, *self.geometry, **options)
        return self.checked(work, options)

    def checked(self, work: Callable[[], Tensor], options: dict[str, Any]) -> Callable[[], Tensor]:
        """Checks the last image's first outputs."""
        corner = self.input[-1:, :, :24, :24]
        expected = reference.quantized_conv2d(corner, self.weight, *self.geometry, **options)
        reference.assert_same(work()[-1:, :, :2, :2], expected[:, :, :2, :2])
        return work


def microseconds(work: Callable[[], object]) -> float:
    return 1000 * graph_ms(work, _REPEATS)


def copied_bytes_per_microsecond() -> float:
    """By a kernel: in a graph, a plain copy becomes a slower transfer."""
    source = torch.randn(1 << 28, device="cuda")
    return 2 * source.nbytes / (1000 * graph_ms(source.neg))


def against_cudnn(layers: Layers) -> None:
    rate = copied_bytes_per_microsecond()
    prepared, functional, thin = {}, {}, []
    for name, layer in layers.items():
        case = Case(layer, "cuda")
        work = case.prepared()
        output = work()
        engine = cudnn_int8.best_engine(
            case.input, case.weight, layer.stride, case.multiplier, output
        )
        ours, function, peer = in_turns(microseconds, work, case.function(), engine)
        if layer.inputs // layer.groups > 4:
            prepared[name] = {"ours": ours, "cuDNN": peer}
            functional[name] = {"ours": function, "cuDNN": peer}
        else:
            bound = (case.input.numel() + output.numel()) / rate
            figures = f"{peer:.0f} ({peer / ours:.0f}x)", f"{bound:.1f} ({ours / bound:.2f}x)"
            thin.append([name, f"{ours:.1f}", f"{function:.1f}", *figures])
    if prepared:
        print_comparison("Dense layers, weights packed once", "µs", prepared)
        print_comparison("Dense layers by quantized_conv2d, packing every call", "µs", functional)
    if thin:
        header = "µs", "packed once", "quantized_conv2d", "cuDNN", "memory bound"
        print_table("Stems and depthwise layers", header, thin)


def variations(layers: Layers) -> None:
    rows = []
    for name, layer in layers.items():
        case = Case(layer, "cuda")
        works: dict[str, Callable[[], Tensor]] = {
            "plain": case.function(),
            "input zero point": case.function(input_zero_point=3),
            "weight zero point": case.function(weight_zero_point=3),
            "float16 out": case.function(out_dtype=torch.float16, output_scale=None),
            "int32 out": partial(int8_conv2d, case.input, case.weight, *case.geometry),
            "NCHW": case.function(case.input.contiguous()),
        }
        times = {title: microseconds(work) for title, work in works.items()}
        for tier in "ampere", "basic":
            with paths.force(tier):
                times[f"{tier} tier"] = microseconds(case.function())
        rows.append([name, *(f"{time:.0f}" for time in times.values())])
    print_table("The functions, with one thing changed", ["µs", *times], rows)


def on_cpu(layers: Layers) -> None:
    times = {}
    for name, layer in layers.items():
        case = Case(layer._replace(batch=1), "cpu")
        weight = case.weight.float().contiguous(memory_format=torch.channels_last)
        peer = partial(F.conv2d, case.input.float(), weight, *case.geometry)
        times[name] = {"ours": cpu_ms(case.prepared(), 9), "float32": cpu_ms(peer, 9)}
    print_comparison(f"CPU, one image, {torch.get_num_threads()} threads", "ms", times)


SUITES = {
    "layers": against_cudnn,
    "variations": variations,
    "models": lambda _: int8_models.against_float16(compiled=False),
    "compiled": lambda _: int8_models.against_float16(compiled=True),
    "throughput": lambda _: int8_models.throughput(),
    "cpu": on_cpu,
}


def main() -> None:
    run_suites(__doc__, SUITES, LAYERS, FIELDS, Layer)


if __name__ == "__main__":
    main()
