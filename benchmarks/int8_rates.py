"""Fits this card's lines of csrc/int8/cuda/rates.cpp: `python -m benchmarks.int8_rates`.

It times every tile on many layers, which takes some seconds.
"""

import itertools
from collections.abc import Iterator

import torch

from highway_ext.int8 import _paths

from . import fitting
from .int8 import Case
from .layers import Layer

BATCHES = 1, 3, 8, 24, 64
# A stage of a network has a size and a width. Each has these layers: the inputs and the outputs as
# multiples of the width, the filter, the stride, and whether there is a residual.
STAGES = (80, 32), (56, 64), (40, 96), (28, 128), (20, 192), (14, 256), (10, 320), (7, 512)
KINDS = [(1, 1, 3, 1, 0), (1, 1, 3, 1, 1), (1, 2, 3, 2, 0), (1, 1, 1, 1, 0), (4, 1, 1, 1, 0)]
KINDS += [(1, 4, 1, 1, 0), (1, 4, 1, 1, 1), (4, 2, 1, 1, 0), (4, 8, 1, 2, 0)]


def timed_tiles(generation: str, layer: Layer, residual: bool) -> Iterator[fitting.Timed]:
    """With a plain activation, and with a curve, which takes another epilogue."""
    case = Case(layer, "cuda")
    options = {"residual": case.unchecked(), "residual_scale": 0.5} if residual else {}
    for curved in False, True:
        _paths.take_timings()
        with _paths.force(generation), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            case.unchecked(activation="silu" if curved else "relu", **options)
        for times in _paths.take_timings():
            for each in _paths.candidates(generation, layer[:6], residual=residual, curved=curved):
                key = layer, residual, curved
                yield fitting.Timed(key, str(each.tile), each.terms, times[each.tile])


def timed_layers(generation: str) -> Iterator[fitting.Timed]:
    for batch, (size, width), kind in itertools.product(BATCHES, STAGES, KINDS):
        inputs, outputs, filter, stride, residual = kind
        layer = Layer(batch, inputs * width, size, outputs * width, filter, stride)
        yield from timed_tiles(generation, layer, bool(residual))


def main() -> None:
    timed = sorted(timed_layers(_paths.generations()[-1]), key=lambda each: int(each.line))
    print(fitting.report(timed) if timed else "This card has only one tile.")


if __name__ == "__main__":
    main()
