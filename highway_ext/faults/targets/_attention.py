"""`nn.MultiheadAttention`. Its input is the query, and any key or value that is the same tensor.

It reads the parameters of its `out_proj` without calling it, so these take faults as they are read.
"""

from typing import Any

from torch import Tensor, nn

from ._kind import ModuleKind


def _batch_dim(layer: Any, input: Tensor) -> int | None:
    return None if input.dim() < 3 else 0 if layer.batch_first else 1


KIND = ModuleKind(lambda layer: isinstance(layer, nn.MultiheadAttention), _batch_dim)
