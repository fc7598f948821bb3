"""Where a batch's rows lie in the tensors that pass from layer to layer."""

from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    """Padded rows are [steps, batch, size]. Joined ones, with `starts`, are [tokens, 1, size]."""

    lengths: Tensor | None = None  # int32 [batch], or None when every row is full
    starts: Tensor | None = None  # int32 [batch]
    longest: int = 0
    ranks: Tensor | None = None  # [tokens]: how many rows lie before each token's own
    order: Tensor | None = None  # [batch]: the row of each rank, unless that is the rank
    origins: Tensor | None = None  # [batch]: if resets have cut the rows, the one each was cut from
    uncut: int = 0  # how many rows there were before that

    def count(self, sequence: Tensor) -> int:
        return sequence.shape[1] if self.starts is None else self.starts.shape[0]

    def owners(self) -> Tensor:
        """The row of each joined token."""
        assert self.ranks is not None
        return self.ranks if self.order is None else self.order[self.ranks]

    def masked(self, sequence: Tensor, mask: Tensor | None) -> Tensor:
        """Multiplies every token by its row of a [batch, size] mask."""
        if mask is None:
            return sequence
        if self.starts is not None:
            mask = mask[self.owners()][:, None]
        # Narrowing the mask first would round its scale, and so bias every value the same way.
        return (sequence * mask).to(sequence.dtype)
