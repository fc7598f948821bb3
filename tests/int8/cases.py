"""Seeded random convolutions, each with its reference result."""

import functools
import random

import torch

from . import curves, reference
from .reference import BYTES, FLOATS

CHANNELS = 1, 3, 4, 16, 22, 24, 64, 144, 272
KINDS = "dense", "stem", "grouped", "depthwise"
# The int64 reference is slow, so a case has no more products than this.
_MOST_PRODUCTS = 20_000_000


def draw(dtype, *shape):
    """Any values of an 8-bit dtype, or normal ones of a float dtype."""
    if dtype in FLOATS:
        return torch.randn(shape).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def middle(dtype):
    return 128 if dtype == torch.uint8 else 0


def to(device, arguments):
    """Moves the tensors, and keeps their layouts."""
    return {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}


def describe(arguments):
    return {
        name: (value.dtype, list(value.shape), value.stride()) if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }


def _filter(pick, kind):
    """Groups, one group's inputs and outputs, and the kernel's size."""
    if kind == "depthwise":
        sizes = [(3, 3), (3, 3), (5, 5), (7, 7), (1, 3), (4, 2)]
        return pick(CHANNELS[1:]), 1, pick([1, 1, 1, 2, 3, 8]), pick(sizes)
    if kind == "stem":
        return 1, pick([1, 3, 4]), pick([1, 16, 24, 64]), pick([(3, 3), (7, 7), (4, 4), (5, 11)])
    size = pick([(1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (2, 2), (1, 7), (5, 3)])
    if kind == "grouped":
        return pick([2, 3, 8, 32]), pick([1, 3, 4, 8, 32]), pick([1, 4, 5, 8, 24, 32]), size
    return 1, pick(CHANNELS), pick(CHANNELS), size


def _sums(rng, kind):
    pick = rng.choice
    groups, inputs, outputs, size = _filter(pick, kind)
    outputs *= groups
    stride = pick([(1, 1)] * 4 + [(2, 2)] * 2 + [(1, 2), (3, 1), (4, 4)])
    dilation = pick([(1, 1)] * 6 + [(2, 2), (1, 3), (9, 2)])
    usual = (size[0] // 2, size[1] // 2) * 2
    padding = pick([usual, usual, (0,) * 4, tuple(rng.randrange(5) for _ in range(4))])

    most = max(_MOST_PRODUCTS // (outputs * inputs * size[0] * size[1]), 1)
    shape = [pick([1, 1, 2, 5]), pick([1, 2, 7, 14, 23]), pick([1, 3, 7, 16, 28, 45])]
    while shape[0] * shape[1] * shape[2] > most:
        shape[shape.index(max(shape))] //= 2
    for axis in 0, 1:
        reach = (shape[1 + axis] - 1) * stride[axis] + (size[axis] - 1) * dilation[axis] + 1
        slack = rng.randrange(stride[axis]) - padding[axis] - padding[axis + 2]
        shape[1 + axis] = max(reach + slack, 1)

    input_dtype, weight_dtype = pick(BYTES), pick([torch.int8, *BYTES])
    symmetric = [middle(weight_dtype)] * 3
    return {
        "input": _any_layout(pick, draw(input_dtype, shape[0], groups * inputs, *shape[1:])),
        "weight": _any_layout(pick, draw(weight_dtype, outputs, inputs, *size)),
        "bias": pick([None, torch.randint(-9999, 9999, (outputs,), dtype=torch.int32)]),
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "input_zero_point": pick([0, middle(input_dtype), draw(input_dtype).item()]),
        "weight_zero_point": pick(
            [*symmetric, draw(weight_dtype).item(), draw(weight_dtype, outputs)]
        ),
    }


def _any_layout(pick, tensor):
    return tensor.contiguous(
        memory_format=pick([torch.contiguous_format, *[torch.channels_last] * 2])
    )


def padded(images):
    """Lays the images out as a quantized model does, with garbage in the spare channels."""
    batch, channels, height, width = images.shape
    whole = draw(
        images.dtype, batch, height, width, 4 if channels <= 4 else -(-channels // 16) * 16
    )
    return whole.to(images.device).permute(0, 3, 1, 2)[:, :channels].copy_(images)


def _requantization(rng, sums):
    """Scales that spread the outputs over the range of a byte, and across ReLU6's limit."""
    pick = rng.choice
    out_dtype, input_scale = pick(BYTES * 2 + FLOATS), rng.uniform(0.01, 0.1)
    unit = 4 / input_scale / max(sums.double().square().mean().sqrt().item(), 1)
    options = {
        "input_scale": input_scale,
        "weight_scale": pick([unit, *[unit * (torch.rand(sums.shape[1]) + 0.5)] * 2]),
        "out_dtype": out_dtype,
        "activation": pick([None, "relu", "relu6", pick(curves.NAMES), pick(curves.NAMES)]),
    }
    if options["activation"] == "prelu":
        options["negative_slope"] = torch.randn(sums.shape[1]) / 2
    if out_dtype in BYTES:
        options["output_scale"] = rng.uniform(0.03, 0.1)
        options["output_zero_point"] = pick([0, middle(out_dtype) + rng.randrange(-60, 60)])
    if dtype := pick([None] * 5 + [*BYTES * 2, *FLOATS]):
        options["residual"] = _any_layout(pick, draw(dtype, *sums.shape))
        options["residual_scale"] = rng.uniform(0.01, 0.03) if dtype in BYTES else pick([1, 1.7])
        options["residual_zero_point"] = draw(dtype).item() if dtype in BYTES else 0
    return options


@functools.cache
def random_case(kind, seed):
    """Returns the arguments of int8_conv2d and their result, and the same for quantized_conv2d."""
    rng = random.Random(f"{kind} {seed}")
    torch.default_generator.manual_seed(rng.getrandbits(32))
    plain = _sums(rng, kind)
    sums = reference.int8_conv2d(**plain)
    fused = plain | _requantization(rng, sums)
    return (plain, sums), (fused, reference.quantized_conv2d(**fused))
