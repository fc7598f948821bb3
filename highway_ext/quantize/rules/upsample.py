"""Nearest and bilinear upsampling."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from ..._core.stored import stored_as
from ...int8 import _layers
from .._layers import Layer, pair
from .._plan import Step
from ._rule import Operation, Rule, require


@stored_as("Upsample")
class Upsample(Layer):
    def forward(
        self,
        x: Tensor,
        size: Any,
        scale_factor: Any,
        recompute: bool,
        exact: bool = False,
        align_corners: bool | None = None,
    ) -> Tensor:
        """It is bilinear if `align_corners` is not None."""
        resize: Callable[..., Tensor] = _layers.upsample_nearest2d
        flag = exact
        if align_corners is not None:
            resize, flag = _layers.upsample_bilinear2d, align_corners
        if size is not None:
            return resize(x, pair(size), None, flag)
        factors = [float(factor) for factor in pair(scale_factor)]
        size = [
            side * int(factor) if factor.is_integer() else math.floor(side * factor)
            for side, factor in zip(x.shape[2:], factors, strict=True)
        ]
        return resize(x, size, None if recompute else factors, flag)

    def in_floats(self, *tensors: Tensor, **options: Any) -> Tensor:
        mode = "nearest-exact" if options.pop("exact", False) else "nearest"
        mode = "bilinear" if "align_corners" in options else mode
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
    is_known = mode in ("nearest", "nearest-exact", "bilinear")
    require(is_known, f"its mode is {mode!r}, not nearest or bilinear")
    require(not antialias, "it antialiases")
    sizes = {"size": size, "scale_factor": scale_factor, "recompute": bool(recompute_scale_factor)}
    if mode == "bilinear":
        return Operation([input], {**sizes, "align_corners": bool(align_corners)})
    return Operation([input], {**sizes, "exact": mode != "nearest"})


class UpsampleRule(Rule):
    kind = "upsample"
    readers: ClassVar = {"interpolate": _read}
    layer = Upsample
    keeps_encoding = keeps_gains = True

    def needs_a_reader(self, step: Step) -> bool:
        return "align_corners" in step.options
