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

    def count(self, sequence: Tensor) -> int:
        return sequence.shape[1] if self.starts is None else self.starts.shape[0]

    def owners(self) -> Tensor:
        """The row of each joined token."""
        assert self.ranks is not None
        return self.ranks if self.order is None else self.order[self.ranks]

    def spread(self, masks: Tensor, sequence: Tensor) -> Tensor:
        """Gives each token its row of [n, batch, size] masks, laid out as n sequences."""
        if self.starts is None:
            return masks[:, None].expand(-1, sequence.shape[0], -1, -1)
        return masks.index_select(1, self.owners())[:, :, None]
