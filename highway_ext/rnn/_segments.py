"""Cuts a padded batch at its resets and lengths, into segments that run as rows of their own.

That lets one call of PyTorch's operator run them all, for a layer that our kernels cannot. The
number of segments sets the shapes, so the cuts are planned on the host.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Segments(NamedTuple):
    """The longest segment is first. An *entry* is one direction of one layer."""

    tokens: Tensor  # [tokens]: each one's place among the padded batch's steps * batch
    sources: Tensor  # [entries * segments]: each one's initial state, among `_with_zero(hx)`
    finals: Tensor  # [entries * batch]: each row's final state, among the segments' and then hx
    batch_sizes: Tensor  # as a PackedSequence's

    def gather(self, padded: Tensor) -> Tensor:
        """Copies [steps, batch, size] to [tokens, size]."""
        return padded.flatten(0, 1).index_select(0, self.tokens)

    def scatter(self, tokens: Tensor, steps: int, batch: int) -> Tensor:
        """The reverse of `gather`, with zeros for padding."""
        padded = tokens.new_zeros(steps * batch, tokens.shape[1]).index_put_((self.tokens,), tokens)
        return padded.view(steps, batch, tokens.shape[1])

    def initial(self, hx: Tensor) -> Tensor:
        """Takes one part of the rows' initial state to the segments'."""
        return _with_zero(hx).index_select(0, self.sources).view(hx.shape[0], -1, hx.shape[2])

    def final(self, reached: Tensor, hx: Tensor) -> Tensor:
        """Takes one part of the segments' final state to the rows'. An empty row keeps its `hx`."""
        candidates = torch.cat([reached.flatten(0, 1), hx.flatten(0, 1).to(reached.dtype)])
        return candidates.index_select(0, self.finals).view(hx.shape)


def _with_zero(hx: Tensor) -> Tensor:
    return F.pad(hx.flatten(0, 1), (0, 0, 0, 1))


def plan_segments(
    input: Tensor, lengths: Tensor | None, resets: Tensor | None, backward: list[bool]
) -> Segments | None:
    """Returns None if there is no token.

    Args:
        input: [steps, batch, features], for its shape and its device.
        lengths: [batch], on the host and checked.
        resets: bool [steps, batch], on the host.
        backward: whether each entry runs backward.
    """
    steps, batch = input.shape[:2]
    ends = np.full(batch, steps) if lengths is None else lengths.numpy().astype(np.int64)
    real = np.arange(steps) < ends[:, None]
    if not real.any():
        return None
    cuts = np.zeros_like(real) if resets is None else resets.numpy().T & real
    owners, firsts = np.nonzero(cuts | (real & (np.arange(steps) == 0)))
    is_last = np.append(firsts[1:] == 0, True)
    sizes = np.where(is_last, ends[owners], np.roll(firsts, -1)) - firsts
    order = np.argsort(-sizes, kind="stable")
    owners, firsts, is_last, sizes = (each[order] for each in (owners, firsts, is_last, sizes))
    is_first, count = firsts == 0, len(sizes)

    starts, ranks = np.cumsum(sizes) - sizes, np.repeat(np.arange(count), sizes)
    offsets = np.arange(len(ranks)) - starts[ranks]
    tokens = ((firsts[ranks] + offsets) * batch + owners[ranks])[np.argsort(offsets, kind="stable")]

    entries, goes_back = np.arange(len(backward))[:, None], np.array(backward)[:, None]
    takes_hx = np.where(goes_back, is_last, is_first & ~cuts[owners, 0])
    sources = np.where(takes_hx, entries * batch + owners, len(backward) * batch)
    finals = len(backward) * count + entries * batch + np.arange(batch)
    entry, segment = np.nonzero(np.where(goes_back, is_first, is_last))
    finals[entry, owners[segment]] = entry * count + segment

    tables = [tokens, sources.ravel(), finals.ravel()]
    table = torch.from_numpy(np.concatenate(tables).astype(np.int32)).to(input.device)
    on_device, sources_on_device, finals_on_device = table.split([len(each) for each in tables])
    batch_sizes = torch.from_numpy(np.bincount(offsets))
    return Segments(on_device, sources_on_device, finals_on_device, batch_sizes)
