"""A model, with the way in which a campaign calls it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from .protections import has_checksums

ForwardFn = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    forward_fn: ForwardFn | None = None
    is_instrumented: bool = True  # If not, plain Conv2d and Linear layers keep their own kernels.
    fixed_batch: int | None = None  # the size to which every pass with an outcome is padded

    @cached_property
    def has_checksums(self) -> bool:
        return has_checksums(self.model)

    def __call__(self, batch: Any) -> Any:
        """Runs the model on a tensor, or on a tuple or dict of them, which it may change."""
        if self.forward_fn is not None:
            return self.forward_fn(self.model, batch)
        if isinstance(batch, dict):
            return self.model(**batch)
        return self.model(*batch) if isinstance(batch, tuple) else self.model(batch)
