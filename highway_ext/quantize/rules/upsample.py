"""Nearest upsampling."""

import math
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from ..._core.stored import stored_as
from ...int8 import _layers
from .._layers import Layer, pair
from ._rule import Operation, Rule, require


@stored_as("Upsample")
class Upsample(Layer):
    def forward(
        self, x: Tensor, size: Any, scale_factor: Any, recompute: bool, exact: bool
    ) -> Tensor:
        if size is not None:
            return _layers.upsample_nearest2d(x, pair(size), None, exact)
        factors = [float(factor) for factor in pair(scale_factor)]
        size = [
            side * int(factor) if factor.is_integer() else math.floor(side * factor)
            for side, factor in zip(x.shape[2:], factors, strict=True)
        ]
        return _layers.upsample_nearest2d(x, size, None if recompute else factors, exact)

    def in_floats(self, *tensors: Tensor, **options: Any) -> Tensor:
        mode = "nearest-exact" if options.pop("exact") else "nearest"
        options["recompute_scale_factor"] = options.pop("recompute") or None
        return F.interpolate(tensors[0], mode=mode, **options)


def _read(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Operation:
    require(mode in ("nearest", "nearest-exact"), f"its mode is {mode!r}, not nearest")
    sizes = {"size": size, "scale_factor": scale_factor, "recompute": bool(recompute_scale_factor)}
    return Operation([input], {**sizes, "exact": mode != "nearest"})


class UpsampleRule(Rule):
    kind = "upsample"
    readers: ClassVar = {"interpolate": _read}
    layer = Upsample
    keeps_encoding = keeps_gains = True
