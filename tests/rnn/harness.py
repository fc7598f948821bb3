"""Builds layers and batches, and compares a layer with the reference in float64."""

import copy
import math
from contextlib import contextmanager

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from highway_ext import HighwayLSTM
from highway_ext.rnn._rows import Rows

from . import reference

# About how many times one step rounds a value on its way to a result or a gradient: the projection,
# the fed-back state, each activation, the saved gates, their gradients, and the output.
ROUNDINGS_PER_STEP = 8


@contextmanager
def tf32(allowed):
    """Sets whether cuDNN's RNNs, and so our layer, may use TF32."""
    settings = torch.backends.cudnn.rnn
    before, settings.fp32_precision = settings.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before


def tolerance(dtype, device, depth, terms):
    """The error to allow, relative to a tensor's scale, after `depth` cells in a row.

    Rounding errors add like a random walk: those of the stored dtype over the cells, and those of
    the sums' dtype over the `terms` of each sum. The gates forget old errors, so depth is capped.
    """
    stored = torch.finfo(dtype).eps
    summed = min(stored, torch.finfo(torch.float32).eps)
    on_gpu = torch.device(device).type == "cuda"
    if dtype == torch.float32 and on_gpu and torch.backends.cudnn.rnn.fp32_precision == "tf32":
        stored = 2.0**-10
    return math.sqrt(min(depth, 32) * (ROUNDINGS_PER_STEP * stored**2 / 4 + terms * summed**2))


def assert_near(actual, expected, allowed, name="result"):
    assert actual.shape == expected.shape, name
    if expected.numel():
        expected = expected.detach().double()
        error = (actual.detach().to(expected.device).double() - expected).abs().max().item()
        limit = allowed * max(expected.abs().max().item(), 1)
        assert error <= limit, f"{name} is off by {error:.3g}, more than {limit:.3g}"


def make_lstm(input_size, hidden_size, num_layers=1, *, device="cpu", dtype=None, **options):
    """A layer with dense random parameters. Zero biases would hide mistakes, and QR is slow."""
    lstm = HighwayLSTM(input_size, hidden_size, num_layers, device="meta", dtype=dtype, **options)
    lstm.to_empty(device=device)
    for parameter in lstm.parameters():
        std = parameter.shape[1] ** -0.5 if parameter.dim() == 2 else 0.5
        torch.nn.init.normal_(parameter, std=std)
    return lstm


def make_inputs(lstm, steps, batch):
    """A time-major input and an initial state, all requiring gradients."""
    like = next(lstm.parameters())
    states = lstm.num_layers * (2 if lstm.direction == "bidirectional" else 1)
    sizes = getattr(lstm, "proj_size", 0) or lstm.hidden_size, lstm.hidden_size
    shapes = (steps, batch, lstm.input_size), *[(states, batch, size) for size in sizes]
    input, h_0, c_0 = (like.new_empty(shape).normal_().requires_grad_() for shape in shapes)
    return input, (h_0, c_0)


def ragged(steps, batch):
    """Unsorted lengths that include a full row and, if there is room, an empty one."""
    lengths = torch.randint(steps + 1, (batch,))
    lengths[0], lengths[batch // 2] = 0, steps
    return lengths.tolist()


def results_and_gradients(run, lstm, input, hx, cotangents=None):
    """By name: the results of `run(lstm, input, hx)`, and the gradients of a mix of them."""
    output, (h_n, c_n) = run(lstm, input, hx)
    results = {"output": output, "h_n": h_n, "c_n": c_n}
    if cotangents is None:
        generator = torch.Generator().manual_seed(1)
        # Exact in every dtype.
        cotangents = [
            torch.randn(r.shape, generator=generator).bfloat16() for r in results.values()
        ]
    sources = {"input": input, **dict(lstm.named_parameters())}
    if hx is not None:
        sources |= {"h_0": hx[0], "c_0": hx[1]}
    gradients = torch.autograd.grad(
        list(results.values()),
        list(sources.values()),
        [
            cotangent.to(result)
            for cotangent, result in zip(cotangents, results.values(), strict=True)
        ],
    )
    return results | {f"grad of {name}": g for name, g in zip(sources, gradients, strict=True)}


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert torch.equal(actual[name], expected[name]), name


def tolerance_for(lstm, input):
    steps, batch = input.shape[:2]
    terms = max(lstm.input_size + 6 * lstm.hidden_size, steps * batch)
    return tolerance(input.dtype, input.device, (steps + 1) * lstm.num_layers, terms)


def reference_device(layer, input):
    """The CPU, unless the work is large. A sanitizer takes seconds over a loop of GPU kernels."""
    products = input.shape[:2].numel() * sum(weight.numel() for weight in layer.parameters())
    return "cpu" if products < 1e8 else input.device


def widened(tensor, device):
    """A float64 copy that requires gradients."""
    return tensor.detach().to(device).double().requires_grad_()


def run_packed(lstm, input, hx, lengths):
    output, state = lstm(pack_padded_sequence(input, lengths, enforce_sorted=False), hx)
    return pad_packed_sequence(output, total_length=len(input))[0], state


def assert_matches_reference(lstm, input, hx=None, lengths=None, packed=False):
    run = run_packed if packed else type(lstm).__call__
    torch.manual_seed(2)
    masks = lstm._network().draw_masks(input, Rows())
    torch.manual_seed(2)
    actual = results_and_gradients(lambda m, x, s: run(m, x, s, lengths), lstm, input, hx)

    device = reference_device(lstm, input)
    masks = None if masks is None else masks.to(device)
    expected = results_and_gradients(
        lambda m, x, s: reference.stack(m, x, s, lengths, masks),
        copy.deepcopy(lstm).to(device).double(),
        widened(input, device),
        None if hx is None else tuple(widened(part, device) for part in hx),
    )
    for name, value in actual.items():
        assert value.dtype == input.dtype, name
        assert_near(value, expected[name], tolerance_for(lstm, input), name)
