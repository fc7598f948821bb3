"""The type of an array. native.pyi uses it too, so it imports nothing from this package."""

from typing import Any, Protocol

from torch import Tensor


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...

    def __dlpack_device__(self) -> tuple[Any, int]: ...


Array = Tensor | SupportsDLPack
