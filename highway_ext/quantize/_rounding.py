"""Rounds each filter so that its errors cancel on the inputs that it meets.

Neighbouring pixels and channels move together. So the weights are rounded one at a time, and those
that are left make up for the error so far, as far as the inputs' covariance lets them. This is the
method of Frantar and others (GPTQ, 2023).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._layers import pair

# The cost grows as the cube of a filter's size, and deep filters' errors average out anyway.
MOST_WEIGHTS = 640
_PATCHES_AN_IMAGE, _ENOUGH_PATCHES = 128, 8192
_DAMPING = 0.01  # of each input's variance
_BLOCK = 64


class Covariance:
    """That of the windows which a convolution's filters see, for each group."""

    def __init__(self, filters: tuple[int, ...], geometry: dict[str, Any]) -> None:
        self._size, self._groups = filters[2:], geometry.get("groups", 1)
        self._dilation = pair(geometry.get("dilation", 1))
        self._generator = torch.Generator().manual_seed(0)
        self._shift: Tensor | None = None  # near the mean, so that float32 sums keep their digits
        self._products: Any = 0
        self._sums: Any = 0
        self._count = 0
        self._last: tuple[Tensor, Tensor] | None = None  # what was rounded, and the result

    def add(self, x: Tensor) -> None:
        if self._count >= _ENOUGH_PATCHES or not x.numel():
            return
        patches = self._patches(x).float()
        if self._shift is None:
            self._shift = patches.mean(1, keepdim=True)
        patches = patches - self._shift
        self._products += patches.mT @ patches
        self._sums += patches.sum(1, keepdim=True)
        self._count += patches.shape[1]

    def _patches(self, x: Tensor) -> Tensor:
        """Returns some windows, as [groups, count, weights of a filter]."""
        spans = [(size - 1) * gap + 1 for size, gap in zip(self._size, self._dilation, strict=True)]
        if max(spans) > 1:
            x = F.pad(x, [spans[1] // 2] * 2 + [spans[0] // 2] * 2)
        windows = x.unfold(2, spans[0], 1).unfold(3, spans[1], 1).permute(0, 2, 3, 1, 4, 5)
        windows = windows[..., :: self._dilation[0], :: self._dilation[1]]
        images, rows, columns = windows.shape[:3]
        # A few large images give as many windows as many small ones.
        count = min(max(images * _PATCHES_AN_IMAGE, _ENOUGH_PATCHES // 4), _ENOUGH_PATCHES)
        picks = torch.randperm(images * rows * columns, generator=self._generator, device="cpu")
        picks = picks[:count].to(x.device)
        picked = windows[picks // (rows * columns), picks // columns % rows, picks % columns]
        return picked.reshape(len(picks), self._groups, -1).transpose(0, 1)

    def rounded(self, exact: Tensor, input_gain: Tensor | None) -> Tensor:
        """Rounds filters whose largest weight is at most 127.

        Each trial of the search asks again, mostly for the same filters but for their scales.
        """
        if self._last is None or (self._last[0] - exact).abs().max() > 1e-3:
            self._last = exact.float(), self._rounded(exact, input_gain).to(torch.int8)
        return self._last[1].to(exact.dtype)

    def _rounded(self, exact: Tensor, input_gain: Tensor | None) -> Tensor:
        means = self._sums.double() / self._count
        matrix = self._products.double() / self._count - means.mT @ means
        if input_gain is not None:
            gains = input_gain.reshape(self._groups, 1, -1).repeat_interleave(
                exact[0, 0].numel(), 2
            )
            matrix = matrix * gains * gains.mT
        variances = matrix.diagonal(0, 1, 2)
        # With few windows, inputs seem to move together by chance.
        doubt = _DAMPING + 2 * matrix.shape[1] / self._count
        variances += doubt * variances + 1e-4 * variances.mean(1, keepdim=True) + 1e-30
        inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(matrix).L)
        factor, failures = torch.linalg.cholesky_ex(inverse, upper=True)
        if failures.any() or not factor.isfinite().all():
            return exact.round()
        shares = (factor / factor.diagonal(0, 1, 2)[:, :, None]).float()
        weights = exact.reshape(self._groups, -1, matrix.shape[1]).mT.float().contiguous()
        return _with_errors_passed_on(weights, shares).mT.reshape(exact.shape).to(exact.dtype)


def _with_errors_passed_on(weights: Tensor, shares: Tensor) -> Tensor:
    """`weights` is [groups, depth, filters]. Weight j takes `shares[:, i, j]` of i's error."""
    errors, depth = torch.empty_like(weights), weights.shape[1]
    for start in range(0, depth, _BLOCK):
        end = min(start + _BLOCK, depth)
        for i in range(start, end):
            errors[:, i] = weights[:, i] - weights[:, i].round().clamp_(-127, 127)
            weights[:, i:end].addcmul_(shares[:, i, i:end, None], errors[:, i, None], value=-1)
        weights[:, end:] -= shares[:, start:end, end:].mT @ errors[:, start:end]
    return weights.round()
