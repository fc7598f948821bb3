"""What the two modules share: a reference and options, which are all in the state dict."""

import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._core.arguments import Checks
from .._core.dlpack import Array
from .._core.operators import untraced
from .._core.stored import FixedDtypes, are_tensors_unread
from . import _dims, _formats, _operators, _tables
from ._dims import Dim
from ._functions import (
    EMPTY,
    REFERENCE,
    TIES,
    Reference,
    is_one_strength,
    optional_bins,
    optional_nodata,
    prepare_reference,
)
from ._references import Histogram, PreparedReference, refusing_damage
from ._samples import with_mask
from ._tables import Table


class _Default(tuple[int, int]):
    """Its own type tells the default `dim` from an equal tuple that the caller gave."""


LAST_TWO = _Default((-2, -1))


def _optional_dtype(check: Checks, value: Any) -> torch.dtype | None:
    """Takes a dtype or None, or the name under which JSON holds one."""
    for dtype in None, *_operators.DTYPES:
        if value in (dtype, str(dtype)):
            return dtype
    raise TypeError(check.complaint("dtype", value, f"None or one of {_operators.DTYPES}"))


def _strength(check: Checks, value: Any) -> Any:
    """Returns a number or nested lists of them, as JSON holds those."""
    if not is_one_strength(value):
        value = check.array("strength", value).tolist()
    if not isinstance(value, list):
        return check.fraction("strength", value)
    return [_strength(check, each) for each in value]


_OPTION_CHECKS: dict[str, Callable[[Checks, Any], Any]] = {
    "dim": _dims.listed,
    "dim_is_default": lambda check, value: check.flag("dim_is_default", value),
    "bins": optional_bins,
    "ties": lambda check, value: check.choice("ties", value, TIES),
    "nodata": optional_nodata,
    "empty": lambda check, value: check.choice("empty", value, EMPTY),
    "strength": _strength,
    "dtype": _optional_dtype,
}


def _checked(check: Checks, options: dict[str, Any]) -> dict[str, Any]:
    return {name: _OPTION_CHECKS[name](check, value) for name, value in options.items()}


class HoldsReference(FixedDtypes):
    """Keeps a prepared reference in buffers."""

    _OPTIONS: ClassVar[tuple[str, ...]] = (
        "dim",
        "dim_is_default",
        "bins",
        "ties",
        "nodata",
        "empty",
    )

    table: Tensor
    summary: Tensor
    format: Tensor  # See _formats.py.
    dim: list[int] | None
    dim_is_default: bool
    bins: int | None
    ties: str
    nodata: float | None
    empty: str
    _is_unverified = False  # It was unpickled, and its buffers have not been checked yet.

    def __init__(
        self, references: Sequence[tuple[Reference, Any]], is_list: bool, dim: Dim, **options: Any
    ) -> None:
        """Each of `references` comes with its mask. Without `is_list`, there is one."""
        super().__init__()
        check = self._check
        self._set(_checked(check, {"dim": dim, "dim_is_default": dim is LAST_TWO, **options}))
        names = [f"reference[{i}]" for i in range(len(references))] if is_list else ["reference"]
        prepared = [
            self._prepare(name, *pair) for name, pair in zip(names, references, strict=True)
        ]
        tables = [each._values for each in prepared]
        if self.bins is None:
            _tables.require_same(check.caller, "bins", names, [each._bins for each in prepared])
            self.bins = prepared[0]._bins
        # The buffers are copies, since loading a state dict writes into them.
        table = _tables.stack(check.caller, names, tables) if is_list else tables[0].copy()
        self._hold(table, is_list)

    @property
    def _check(self) -> Checks:
        return Checks(type(self).__name__)

    def _hold(self, table: Table, is_list: bool) -> None:
        self.register_buffer("table", table.entries)
        self.register_buffer("summary", table.summary)
        format = _formats.encode(table.form, table.dtype, table.entries.device, is_list)
        self.register_buffer("format", format)

    def _prepare(self, name: str, reference: Reference, mask: Array | None) -> PreparedReference:
        check = self._check
        if not isinstance(reference, (Histogram, PreparedReference)):
            tensor, mask = with_mask(check, name, reference, "reference_mask", mask, REFERENCE)
            self._require_dim(name, tensor)
            self.dim = _dims.from_right(self.dim, tensor.dim())
            prepared = prepare_reference(
                tensor, dim=self.dim, mask=mask, bins=self.bins, nodata=self.nodata
            )
        elif mask is not None:
            raise ValueError(
                f"{check.caller}: reference_mask is given, but the {name} is not a tensor"
            )
        else:
            prepared = reference._prepared() if isinstance(reference, Histogram) else reference
            if prepared._screening(self.nodata) != _operators.SCREENED:
                prepared._verify(check, self.nodata)
        is_sorted = prepared._form == _operators.SORTED
        counts = prepared._summary[..., 0] if is_sorted else prepared._table
        if self.empty != "keep" and not counts.is_meta and not counts.any():
            raise ValueError(
                f"{check.caller}: every sample of {name} is masked, NaN or nodata, "
                "but at least one must take part"
            )
        return prepared

    def _require_dim(self, name: str, tensor: Tensor) -> None:
        is_default = self.dim_is_default and self.dim == [-2, -1]
        if is_default and _dims.is_plainly_channels_last(tensor.shape):
            raise ValueError(
                f"{type(self).__name__}: {name} has shape {list(tensor.shape)}, which looks "
                "channels-last, but the default dim=(-2, -1) is for channels first. Pass "
                "dim=(-3, -2) for [..., height, width, channels], or else dim=(-2, -1)."
            )

    def _input(self, x: Array, mask: Array | None) -> tuple[Tensor, Tensor | None]:
        x, mask = with_mask(self._check, "x", x, "mask", mask)
        self._require_dim("x", x)
        return x, mask

    def _table(self, x: Tensor) -> tuple[Tensor, Tensor, int, torch.dtype]:
        """Returns the reference's table, summary, form and dtype for one call."""
        if self._is_unverified:
            untraced(self._verify_unpickled)()
        buffers: dict[str, Any] = self._buffers
        table, summary = buffers["table"], buffers["summary"]
        form, dtype, is_list = _formats.decode(
            _formats.decodable(table, summary, buffers["format"])
        )
        if is_list:
            table, summary = self._draw(x, table, summary)
        return table, summary, form, dtype

    def _draw(self, x: Tensor, table: Tensor, summary: Tensor) -> tuple[Tensor, Tensor]:
        """Picks a reference for each image: each place in the dimensions that a reference lacks."""
        while table.dim() > 3 and table.shape[1] == 1:  # A batch of one is still one image.
            table, summary = table[:, 0], summary[:, 0]
        rows = _dims.row_shape(x, self.dim)
        if table.dim() == 2 and len(rows) > 1 and len(self.dim or ()) == 2:
            table, summary = table[:, None], summary[:, None]  # One plane serves every channel.
        images = rows[: max(len(rows) - (table.dim() - 2), 0)]
        drawn = torch.randint(len(table), images or [1], device=table.device)
        return table[drawn], summary[drawn]

    def _reference(
        self, table: Tensor, summary: Tensor, form: int, dtype: torch.dtype
    ) -> PreparedReference:
        return PreparedReference._unchecked(
            _table=table,
            _summary=summary,
            _form=form,
            _bins=self.bins,
            _dtype=dtype,
            _nodata=self.nodata,
            _trusted=True,
        )

    @property
    def options(self) -> Tensor:
        """The options as the bytes of a JSON object, since a state dict holds tensors."""
        options = _checked(self._check, {name: getattr(self, name) for name in self._OPTIONS})
        text = json.dumps(options, default=str)
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    @options.setter
    def options(self, encoded: Tensor) -> None:
        self._set(self._decoded_options(encoded))

    def _decoded_options(self, encoded: Tensor) -> dict[str, Any]:
        try:
            options = json.loads(bytes(encoded.tolist()))
        except ValueError as error:
            raise ValueError(f"{type(self).__name__}: options is damaged: {error}") from None
        return _checked(self._check, options)

    def _set(self, options: dict[str, Any]) -> None:
        for name in options.keys() & self._OPTIONS:
            setattr(self, name, options[name])

    def _verify(self, table: Tensor, summary: Tensor, format: Tensor) -> None:
        if not format.is_meta:
            _formats.verify(type(self).__name__, format)
            form, dtype, is_list = _formats.decode(format)
            self._reference(table, summary, form, dtype)._verify(self._check)
            if is_list and (table.dim() < 2 or len(table) == 0):
                raise ValueError(f"{type(self).__name__}: the list of references is damaged")

    def _verify_unpickled(self) -> None:
        if self._is_unverified:
            with refusing_damage(type(self).__name__):
                format = _formats.current(self.table, self.summary, self.format)
                self._verify(self.table, self.summary, format)
            self.format = format
            vars(self).pop("_is_unverified", None)

    def __getstate__(self) -> dict[str, Any]:
        self._verify_unpickled()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        with refusing_damage(type(self).__name__):
            super().__setstate__(state)
            self.options = self.options  # The setter checks them.
        self._is_unverified = True
        if not are_tensors_unread():
            self._verify_unpickled()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._verify_unpickled()
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._verify_unpickled()
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "options"] = self.options

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *for_torch: Any) -> None:
        """Takes the stored reference whatever its size and form, or nothing if it is damaged."""
        given = {name: state[prefix + name] for name in self._buffers if prefix + name in state}
        buffers: dict[str, Any] = self._buffers | given
        key = prefix + "options"
        with refusing_damage(type(self).__name__):
            options = self._decoded_options(state.pop(key)) if key in state else {}
            if given:
                buffers["format"] = _formats.current(**buffers)
                self._verify(**buffers)
        for name in given:
            state[prefix + name], own = buffers[name], getattr(self, name)
            setattr(self, name, torch.empty_like(buffers[name], device=own.device))
        super()._load_from_state_dict(state, prefix, *for_torch)
        self._set(options)

    def extra_repr(self) -> str:
        shown = [name for name in self._OPTIONS if name != "dim_is_default"]
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        rows = list(self.table.shape[:-1])
        if _formats.decode(self.format)[2]:
            return f"references={rows[0]}, rows={rows[1:]}, {options}"
        return f"rows={rows}, {options}"
