"""The operators' derivative and fake kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.operators import as_dtype, call_untracked, is_tracked, operators, require_one_device
from . import _levels
from ._dims import row_shape, sample_count

count = operators.histogram_count.default
prepare = operators.histogram_prepare.default
accumulate = operators.histogram_accumulate.default
match_out = operators.histogram_match_out.default
_match = operators.histogram_match.default

FORMS = SORTED, BINNED, LEVELS = range(3)  # Form in csrc/histogram/args.h
SCREENED, TRUSTED, UNSCREENED = range(3)  # Screening in csrc/histogram/references.h
MAX_BINS = 2**24
# Stored references hold a dtype as its place here.
DTYPES: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DTYPES += (torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64)


class Operands(NamedTuple):
    """What the matching operators take between `x` and `dtype` or `out`, in their order."""

    reference: Tensor  # the samples, or a prepared reference's table
    summary: Tensor | None  # None unless the reference is prepared
    form: int
    sample_dtype: torch.dtype
    screening: int
    dim: list[int] | None
    bins: int | None
    split: bool
    mask: Tensor | None
    reference_mask: Tensor | None
    nodata: float | None
    strength: float
    keep_empty: bool


class Extras(NamedTuple):
    """What they take after that. A call that needs none of these passes `()` instead."""

    strengths: Tensor | None = None
    source: Tensor | None = None  # its table
    source_summary: Tensor | None = None
    source_form: int = SORTED
    source_dtype: torch.dtype | None = None
    source_screening: int = SCREENED


class _Match(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return call_untracked(_match, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


class PassGradient(torch.autograd.Function):
    """Passes the gradient of `result`, which autograd did not see being made, straight to `x`."""

    @staticmethod
    def forward(x: Tensor, result: Tensor) -> Tensor:
        return result.view_as(result)

    setup_context = staticmethod(_Match.setup_context)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def match(
    x: Tensor, operands: Operands, dtype: torch.dtype | None, extras: tuple[Any, ...]
) -> Tensor:
    if is_tracked(x):
        return _Match.apply(x, *operands, dtype, *extras)
    return call_untracked(_match, x, *operands, dtype, *extras)


torch.library.register_autograd(_match, _Match.backward, setup_context=_Match.setup_context)


def _summary(tensor: Tensor, rows: list[int]) -> Tensor:
    return tensor.new_empty([*rows, 2], dtype=torch.float64)


@torch.library.register_fake(count)
def _fake_count(
    x: Tensor, mask: Tensor | None, dim: list[int] | None, bins: int, range: object, nodata: object
) -> tuple[Tensor, Tensor]:
    require_one_device("histogram", "x", x, mask=mask)
    rows = row_shape(x, dim)
    return x.new_empty([*rows, bins], dtype=torch.int64), _summary(x, rows)


@torch.library.register_fake(prepare)
def _fake_prepare(
    reference: Tensor,
    mask: Tensor | None,
    dim: list[int] | None,
    form: int,
    bins: int | None,
    nodata: object,
) -> tuple[Tensor, Tensor]:
    require_one_device("prepare_reference", "reference", reference, mask=mask)
    rows = row_shape(reference, dim)
    if form == SORTED:
        length = sample_count(reference, dim)
    else:
        length = _levels.count(reference.dtype) if form == LEVELS else (bins or 0) + 1
    wide = form != SORTED or reference.dtype in (torch.float64, torch.int32, torch.int64)
    table = reference.new_empty([*rows, length], dtype=torch.float64 if wide else torch.float32)
    return table, _summary(reference, rows)


@torch.library.register_fake(accumulate)
def _fake_accumulate(counts: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    require_one_device("Histogram", "counts", counts, low=low, high=high)
    *rows, bins = counts.shape
    return counts.new_empty([*rows, bins + 1], dtype=torch.float64), _summary(counts, rows)


def _checked_on_one_device(x: Tensor, arguments: tuple[Any, ...]) -> Any:
    """Returns the argument that follows the operands: `dtype` or `out`."""
    middle = len(Operands._fields)
    operands = Operands(*arguments[:middle])
    extras = Extras(*arguments[middle + 1 :][: len(Extras._fields)])
    if extras.source is not None and not (extras.source_form == BINNED and extras.source.is_cpu):
        require_one_device("match_histograms", "x", x, source=extras.source)
    if extras.strengths is not None and not extras.strengths.is_cpu:
        require_one_device("match_histograms", "x", x, strength=extras.strengths)
    is_histogram = operands.summary is not None and operands.form == BINNED
    if not (is_histogram and operands.reference.device.type == "cpu"):
        require_one_device("match_histograms", "x", x, reference=operands.reference)
    require_one_device(
        "match_histograms", "x", x, mask=operands.mask, reference_mask=operands.reference_mask
    )
    return arguments[middle]


@torch.library.register_fake(_match)
def _fake_match(x: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x, dtype=as_dtype(_checked_on_one_device(x, arguments)))


@torch.library.register_fake(match_out)
def _fake_match_out(x: Tensor, *arguments: Any) -> None:
    require_one_device("match_histograms", "x", x, out=_checked_on_one_device(x, arguments))
