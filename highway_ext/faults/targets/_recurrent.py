"""Recurrent layers and cells, PyTorch's and ours. A layer's output is its sequence of outputs."""

from typing import Any

from torch import Tensor, nn

from ._kind import ModuleKind, class_names

# The other drop-ins keep their weights in Linear layers. `_Parameters` is that of Stanza's.
_OURS = {f"highway_ext.{name}" for name in ("HighwayLSTM", "AlternatingHighwayLSTM", "_Parameters")}


def _matches(layer: nn.Module) -> bool:
    is_ours = bool(_OURS & class_names(layer)) and bool(layer._parameters)
    return is_ours or isinstance(layer, nn.RNNBase)


def _batch_dim(layer: Any, input: Tensor) -> int | None:
    return None if input.dim() < 3 else 0 if getattr(layer, "batch_first", True) else 1


def _refresh(twin: Any) -> None:
    """PyTorch's layers compute with a list of their weights.

    For cuDNN, they move all of those into one buffer. The layer's own must stay where they are.
    """
    if isinstance(twin, nn.RNNBase):
        vars(twin).update({name: getattr(twin, name).clone() for name in twin._flat_weights_names})
        twin._init_flat_weights()


KIND = ModuleKind(_matches, _batch_dim, later_batch_dim=1, refresh=_refresh)
CELL_KIND = ModuleKind(
    lambda layer: isinstance(layer, nn.RNNCellBase),
    lambda layer, input: 0 if input.dim() > 1 else None,
)
