"""Moves between a PackedSequence and the padded layout that the kernels take."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ._function import prepare_lengths


class Unpacked:
    """A packed batch, padded, with its rows in the caller's order.

    Unlike `pad_packed_sequence`, this takes a fixed number of launches and never waits for the GPU.
    """

    def __init__(self, packed: PackedSequence) -> None:
        data, batch_sizes, _, unsorted_indices = packed
        if not len(batch_sizes) or batch_sizes[-1] < 1 or (batch_sizes.diff() > 0).any():
            raise ValueError(
                f"HighwayLSTM: the packed input's batch_sizes is {batch_sizes.tolist()}, "
                "but positive sizes that never grow are expected"
            )
        if data.dim() != 2 or len(data) != batch_sizes.sum():
            raise ValueError(
                f"HighwayLSTM: the packed input's data has shape {list(data.shape)}, "
                f"but [{batch_sizes.sum()}, features] is expected"
            )
        steps, batch = len(batch_sizes), int(batch_sizes[0])
        padded = data.new_empty(steps, batch, data.shape[1])
        sorted_lengths = prepare_lengths(
            (batch_sizes > torch.arange(batch)[:, None]).sum(1), padded
        )
        holds_token = torch.arange(steps, device=data.device)[:, None] < sorted_lengths
        place = torch.arange(steps * batch, device=data.device).view(steps, batch)
        if packed.sorted_indices is not None:
            place = place[:, packed.sorted_indices]
        # A stable sort lists the places that hold tokens first, in the packed order.
        order = holds_token.flatten().argsort(descending=True, stable=True)

        self._packed = packed
        self._places = place.flatten()[order[: len(data)]]
        self.input = padded.flatten(0, 1).index_copy(0, self._places, data).view_as(padded)
        self.lengths = (
            sorted_lengths if unsorted_indices is None else sorted_lengths[unsorted_indices]
        )

    def pack(self, output: Tensor) -> PackedSequence:
        """Packs a [steps, batch, size] result as the input was packed."""
        return PackedSequence(output.flatten(0, 1).index_select(0, self._places), *self._packed[1:])
