"""`nn.Bilinear`. Its input is the first of its two."""

from torch import nn

from ._kind import ModuleKind

KIND = ModuleKind(
    lambda layer: isinstance(layer, nn.Bilinear),
    lambda layer, input: 0 if input.dim() > 1 else None,
)
