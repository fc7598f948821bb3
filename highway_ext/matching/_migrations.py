"""Brings what format version 1 stored up to version 2. Anything else is returned as it is."""

from typing import Any

import torch
from torch import Tensor

from . import _formats, _operators


def _sample_dtype(table: Tensor, summary: Tensor, form: int) -> torch.dtype:
    """Version 1 did not record it. Samples that are all whole are taken for integers."""
    if form == _operators.LEVELS:
        return torch.int8 if (summary < 0).any() else torch.uint8
    if form == _operators.SORTED and not table.frac().nan_to_num(0).any():
        return torch.int32
    return table.dtype


def of_reference(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled Histogram or PreparedReference."""
    if state.get("version") != 1:
        return state
    dtype = torch.float64
    if "counts" not in state:
        dtype = _sample_dtype(state["_table"], state["_summary"], state["_form"])
    return state | {"version": 2, "_dtype": dtype, "_nodata": None, "_trusted": True}


def of_format(format: Tensor, table: Tensor, summary: Tensor) -> Tensor:
    """A module's buffer of that name."""
    if format.shape != (2,) or format[0] != 1:
        return format
    form = int(format[1])
    if form not in _operators.FORMS:
        return format
    return _formats.encode(form, _sample_dtype(table, summary, form), format.device)


def of_module(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled module. Whether its `dim` was given is not known, so it is not asked for."""
    if "empty" in state:
        return state
    buffers = state["_buffers"]
    buffers = buffers | {
        "format": of_format(buffers["format"], buffers["table"], buffers["summary"])
    }
    options = {"nodata": None, "empty": "error", "dtype": None, "dim_is_default": False}
    return state | options | {"_buffers": buffers}
