"""Moves between a PackedSequence and the joined layout that the kernels take.

Unlike PyTorch's own functions, this takes a fixed number of launches and never waits for the GPU.
Planning stays outside the compiler, which would make a graph for each set of lengths.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.arguments import Checks
from .._core.loader import require_support
from .._core.operators import untraced
from . import _arguments, _tracing
from ._operators import plan_joining, prepare_lengths
from ._rows import Rows


class Packing(NamedTuple):
    """Where each packed token lies among rows laid one after another."""

    steps: int
    batch: int
    rows: Rows
    places: Tensor | None  # [tokens]; None if the tokens already are a full [steps, batch]
    batch_sizes: Tensor  # This and the next two are the PackedSequence's.
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None

    def join(self, tokens: Tensor) -> Tensor:
        """Copies [tokens, size] to what a Stack of these rows takes."""
        if self.places is None:
            return tokens.view(self.steps, self.batch, tokens.shape[1]).clone()
        return tokens.new_empty(tokens.shape).index_put_((self.places,), tokens)[:, None]

    def tokens(self, joined: Tensor) -> Tensor:
        """The reverse of `join`. It too is always a copy, so the caller may change it in place."""
        flat = joined.flatten(0, 1)
        return flat.clone() if self.places is None else flat.index_select(0, self.places)

    def pad(self, tokens: Tensor) -> Tensor:
        """Copies [tokens, size] to [steps, batch, size], with zeros for padding."""
        if self.places is None:
            return self.join(tokens)
        padded = tokens.new_zeros(self.steps, self.batch, tokens.shape[1])
        return padded.index_put_(self._steps_and_rows(), tokens)

    def unpad(self, padded: Tensor) -> Tensor:
        """The reverse of `pad`. There may be more steps."""
        if self.places is None:
            return self.tokens(padded[: self.steps])
        return padded[self._steps_and_rows()]

    def _steps_and_rows(self) -> tuple[Tensor, Tensor]:
        assert self.places is not None and self.rows.starts is not None
        rows = self.rows.owners()[self.places]
        return self.places - self.rows.starts[rows], rows

    def sequence(self, tokens: Tensor) -> PackedSequence:
        return PackedSequence(tokens, self.batch_sizes, self.sorted_indices, self.unsorted_indices)


def _refuse_export(check: Checks) -> None:
    if _tracing.is_recorded():
        raise NotImplementedError(
            f"{check.caller}: a PackedSequence cannot be exported or traced, since its shape "
            "depends on the lengths. Give a HighwayLSTM, an LSTM or a GRU of highway_ext padded "
            "input and a tensor of lengths."
        )


def packing_of(check: Checks, packed: PackedSequence, *, on_kernels: bool = True) -> Packing:
    """Unless it is for our kernels, the data may be on any device."""
    return untraced(_plan_packed)(check, packed, on_kernels)


def packing_for(check: Checks, padded: Tensor, name: str, lengths: object) -> Packing:
    """How `pack_padded_sequence` would pack a time-major batch, whose rows may be in any order."""
    return untraced(_plan_padded)(check, padded, name, lengths)


def _plan_packed(check: Checks, packed: PackedSequence, on_kernels: bool) -> Packing:
    _refuse_export(check)
    data, batch_sizes, sorted_indices, unsorted_indices = packed
    if on_kernels:
        require_support(f"{check.caller}: input", data)
    sizes = batch_sizes.tolist()
    if not sizes or sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
        raise ValueError(
            f"{check.caller}: the packed input's batch_sizes is {sizes}, "
            "but positive sizes that never grow are expected"
        )
    if data.dim() != 2 or data.shape[0] != sum(sizes):
        raise ValueError(
            f"{check.caller}: the packed input's data has shape {list(data.shape)}, "
            f"but [{sum(sizes)}, features] is expected"
        )
    return _plan(data, batch_sizes, sorted_indices, unsorted_indices, on_kernels)


def _plan_padded(check: Checks, padded: Tensor, name: str, given: object) -> Packing:
    _refuse_export(check)
    require_support(f"{check.caller}: input", padded)
    lengths = _arguments.lengths(given, name)
    if not lengths.is_cpu:
        raise ValueError(check.complaint(f"{name}'s device", str(lengths.device), "the CPU"))
    on_device = prepare_lengths(lengths, padded.detach())
    values = lengths.long().tolist()
    if not values or min(values) < 1:
        raise ValueError(check.complaint(name, values, "at least one row, with a token in each,"))
    ordered = sorted(values, reverse=True)
    sizes = torch.from_numpy(np.searchsorted(np.negative(ordered), np.arange(0, -ordered[0], -1)))
    if values == ordered:
        return _plan(padded, sizes, None, None)
    order = on_device.argsort(descending=True, stable=True)
    return _plan(padded, sizes, order, order.argsort())


def _plan(
    like: Tensor,
    batch_sizes: Tensor,
    order: Tensor | None,
    ranks: Tensor | None,
    on_kernels: bool = True,
) -> Packing:
    sizes = batch_sizes.tolist()
    steps, batch, tokens = len(sizes), sizes[0], sum(sizes)
    if tokens == steps * batch and order is None:
        return Packing(steps, batch, Rows(), None, batch_sizes, order, ranks)
    if on_kernels:
        table = plan_joining(batch_sizes.long(), like.device)
    else:
        table = plan_joining(batch_sizes.long(), torch.device("cpu")).to(like.device)
    tracks, places, owners = table.split([2 * batch, tokens, tokens])
    tracks = tracks.view(2, batch)
    if ranks is not None:
        tracks = tracks.index_select(1, ranks.to(like.device))
    rows = Rows(
        tracks[0], tracks[1], steps, owners, None if order is None else order.to(like.device)
    )
    return Packing(steps, batch, rows, places, batch_sizes, order, ranks)
