"""The operators' derivative and fake kernels."""

from typing import Any

import torch
from torch import Tensor

from .._operators import call_untracked, is_tracked, operators, require_one_device
from .dims import row_shape, sample_count

count = operators.histogram_count.default
prepare = operators.histogram_prepare.default
accumulate = operators.histogram_accumulate.default
match_out = operators.histogram_match_out.default
_match = operators.histogram_match.default

SORTED, BINNED, LEVELS = range(3)  # Form in csrc/histogram/args.h
MAX_BINS = 2**24


class _Match(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return call_untracked(_match, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * 10


class PassGradient(torch.autograd.Function):
    """Gives a result that was made from `x` without autograd the gradient that matching has."""

    @staticmethod
    def forward(x: Tensor, result: Tensor) -> Tensor:
        return result.view_as(result)

    setup_context = staticmethod(_Match.setup_context)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def match(x: Tensor, *others: Any) -> Tensor:
    return (_Match.apply if is_tracked(x) else _Match.forward)(x, *others)


torch.library.register_autograd(_match, _Match.backward, setup_context=_Match.setup_context)


def _summary(tensor: Tensor, rows: list[int]) -> Tensor:
    return tensor.new_empty([*rows, 2], dtype=torch.float64)


@torch.library.register_fake(count)
def _fake_count(
    x: Tensor, mask: Tensor | None, dim: list[int] | None, bins: int, range: object
) -> tuple[Tensor, Tensor]:
    require_one_device("histogram", "x", x, mask=mask)
    rows = row_shape(x, dim)
    return x.new_empty([*rows, bins], dtype=torch.int64), _summary(x, rows)


@torch.library.register_fake(prepare)
def _fake_prepare(
    reference: Tensor, mask: Tensor | None, dim: list[int] | None, form: int, bins: int | None
) -> tuple[Tensor, Tensor]:
    require_one_device("prepare_reference", "reference", reference, mask=mask)
    rows = row_shape(reference, dim)
    length = sample_count(reference, dim) if form == SORTED else (bins or 255) + 1
    wide = form != SORTED or reference.dtype in (torch.float64, torch.int32)
    table = reference.new_empty([*rows, length], dtype=torch.float64 if wide else torch.float32)
    return table, _summary(reference, rows)


@torch.library.register_fake(accumulate)
def _fake_accumulate(counts: Tensor) -> Tensor:
    return counts.new_empty([*counts.shape[:-1], counts.shape[-1] + 1], dtype=torch.float64)


@torch.library.register_fake(_match)
def _fake_match(x: Tensor, reference: Tensor, *others: Any) -> Tensor:
    mask, reference_mask = others[5:7]
    require_one_device(
        "match_histograms", "x", x, reference=reference, mask=mask, reference_mask=reference_mask
    )
    return torch.empty_like(x)


@torch.library.register_fake(match_out)
def _fake_match_out(x: Tensor, *others: Any) -> None:
    require_one_device("match_histograms", "x", x, out=others[-1])
    _fake_match(x, *others)
