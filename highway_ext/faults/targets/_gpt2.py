"""The `Conv1D` of Hugging Face's GPT-2: a Linear layer whose weight is [inputs, outputs]."""

from typing import Any

from torch import Tensor

from ...conv._functions import Call
from ._kind import ModuleKind, Sums, class_names


def _as_chains(input: Tensor, weight: Tensor, bias: Tensor | None) -> Call:
    pixels = input.reshape(len(input), 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
    return Call(pixels, weight.T[:, :, None, None], bias, [1], [0], [1], 1)


def _sums(layer: Any) -> Sums | None:
    if not type(layer).forward.__module__.startswith("transformers."):  # a subclass's own
        return None
    return Sums(len(layer.weight), _as_chains, has_features_last=True)


KIND = ModuleKind(
    lambda layer: "transformers.Conv1D" in class_names(layer),
    lambda layer, input: 0 if input.dim() > 1 else None,
    sums=_sums,
)
