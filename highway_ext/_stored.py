"""What the modules and files that hold stored state share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def require_version(what: str, found: object, known: int) -> None:
    if found != known:
        raise ValueError(
            f"{what} was stored in format version {found!r}, but this highway_ext reads version "
            f"{known}. Upgrade highway_ext."
        )


class FixedDtypes(nn.Module):
    """Its tensors follow it from device to device, but not to another dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def move(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)
