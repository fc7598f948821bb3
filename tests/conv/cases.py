"""Seeded random convolutions."""

import functools
import random
from dataclasses import dataclass

import torch

from . import reference

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
LAYOUTS = ("contiguous", "channels_last", "sliced", "transposed")
# (in, out, groups). Their number is odd, so that consecutive seeds pair each with every dtype.
CHANNELS = (
    (1, 1, 1),
    (3, 64, 1),
    (17, 3, 1),
    (64, 17, 1),
    (150, 64, 1),
    (17, 150, 1),
    (64, 64, 1),
    (64, 64, 4),
    (150, 51, 3),
    (17, 17, 17),
    (150, 150, 150),
    (3, 12, 3),
    (1, 17, 1),
)
SEEDS = range(len(CHANNELS) * len(DTYPES))
_MOST_STEPS = 1_500_000  # over all outputs; the simulation takes them one by one


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def laid_out(tensor, layout):
    """The same values. A slice is at an odd offset among NaNs, which must not be read."""
    if layout == "channels_last":
        return tensor.movedim(-3, -1).contiguous().movedim(-1, -3)
    if layout == "transposed":
        return tensor.mT.contiguous().mT
    if layout == "sliced":
        *outer, width = tensor.shape
        room = tensor.new_full([*(size + 1 for size in outer), 2 * width + 1], torch.nan)
        return room[(*(slice(1, None) for _ in outer), slice(1, None, 2))].copy_(tensor)
    return tensor.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True, eq=False)
class Case:
    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    options: dict
    layouts: tuple[str, str] = ("contiguous", "contiguous")

    def tensors(self, device="cpu", dtype=None):
        """Fresh copies of the input, the weight and the bias, in the case's layouts."""
        return (
            laid_out(self.input.to(device, dtype), self.layouts[0]),
            laid_out(self.weight.to(device, dtype), self.layouts[1]),
            None if self.bias is None else self.bias.to(device, dtype, copy=True),
        )

    @functools.cached_property
    def expected(self):
        return reference.chain(self.input, self.weight, self.bias, **self.options)


@functools.cache
def random_case(seed):
    """Use it as `conv2d(*case.tensors(device), **case.options)`, against `case.expected`."""
    choose = random.Random(seed).choice
    inputs, outputs, groups = CHANNELS[seed % len(CHANNELS)]
    while True:
        filter = choose([(1, 1), (3, 3), (3, 3), (2, 2), (5, 5), (7, 7), (1, 4), (3, 2)])
        stride = choose([(1, 1), (1, 1), (1, 1), (2, 2), (2, 1), (1, 3)])
        dilation = choose([(1, 1), (1, 1), (1, 1), (2, 2), (1, 3)])
        padding = choose([(0, 0), (1, 1), (filter[0] // 2, filter[1] // 2), (3, 0), "same"])
        batch = choose([(), (1,), (2,), (3,), (5,)])
        size = choose([1, 4, 7, 12, 23]), choose([1, 5, 7, 16, 33])
        if padding == "same":
            stride, positions = (1, 1), size
        else:
            axes = zip(size, filter, stride, dilation, padding, strict=True)
            positions = [(n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, d, p in axes]
        steps = inputs // groups * filter[0] * filter[1]
        total = max(batch, default=1) * outputs * positions[0] * positions[1] * steps
        if min(positions) > 0 and steps <= 1400 and total <= _MOST_STEPS:
            break

    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        values = torch.randn(shape, generator=generator, dtype=torch.float64)
        return values.to(DTYPES[seed % len(DTYPES)])

    return Case(
        draw(*batch, inputs, *size),
        draw(outputs, inputs // groups, *filter),
        draw(outputs) if choose([True, True, False]) else None,
        {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups},
        (choose(LAYOUTS[:2] + LAYOUTS), choose(LAYOUTS[:1] * 2 + LAYOUTS)),
    )
