"""The tensors in any input or output: in containers, in dataclasses and in other objects."""

import copy
import dataclasses
import enum
import numbers
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._core import torch_private

_PLAIN = numbers.Number, str, bytes, enum.Enum, np.generic, torch.dtype, set, frozenset, type(None)
_CLOSED = *_PLAIN, Tensor, type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _parts(value: Any) -> dict[Any, Any] | None:
    """Returns any items or attributes of an object that PyTorch cannot take apart."""
    if isinstance(value, _CLOSED):
        return None
    if isinstance(value, (dict, list)):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", None)


def _leaves(value: Any, around: tuple[int, ...]) -> Iterator[Any]:
    for leaf in torch_private.tree_leaves(value):
        if _is_array(leaf):
            yield torch.from_numpy(leaf.copy())
        elif (parts := _parts(leaf)) is None:
            if not around or isinstance(leaf, (Tensor, *_PLAIN)):
                yield leaf
        elif id(leaf) not in around:
            yield from _leaves(parts, (*around, id(leaf)))


def leaves_of(value: Any) -> list[Any]:
    """Lists the tensors and the other values. Of an object's, it keeps those that are data."""
    return [value] if isinstance(value, Tensor) else list(_leaves(value, ()))


def is_data(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, *_PLAIN))


def tensors_of(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def mapped(function: Callable[[Tensor], Tensor], value: Any, around: tuple[int, ...] = ()) -> Any:
    """Returns a copy of `value` with `function` applied to each tensor, in `tensors_of`'s order."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if _is_array(leaf):
            return function(torch.from_numpy(leaf.copy())).cpu().numpy()
        if id(leaf) in around or not (parts := _parts(leaf)) or not tensors_of(parts):
            return leaf
        twin = copy.copy(leaf)
        put: Any = type(leaf).__setitem__ if isinstance(leaf, (dict, list)) else object.__setattr__
        for key, part in mapped(function, parts, (*around, id(leaf))).items():
            put(twin, key, part)
        return twin

    return function(value) if isinstance(value, Tensor) else torch_private.tree_map(of_leaf, value)


def copy_of(value: Any) -> Any:
    """For the user's code, which may work in place."""
    return mapped(Tensor.clone, value)


def rows_of(batch: Any, rows: Tensor | slice) -> Any:
    def chosen(tensor: Tensor) -> Tensor:
        return tensor[rows if isinstance(rows, slice) else rows.to(tensor.device)]

    return mapped(chosen, batch)


def size_of(batch: Any) -> int:
    return len(tensors_of(batch)[0])


def joined(batches: Sequence[Any]) -> Any:
    """Returns a new batch, with the rows of each of these in turn."""
    columns = zip(*map(tensors_of, batches), strict=True)
    return mapped(lambda _: torch.cat(next(columns)), batches[0])


def is_batched(one: Any, two: Any) -> bool:
    """Whether the outputs for one image and for two have a row for each image in every tensor."""
    first, second = ([tuple(t.shape) for t in tensors_of(each)] for each in (one, two))
    has_one_row = bool(first) and all(shape[:1] == (1,) for shape in first)
    return has_one_row and second == [(2, *shape[1:]) for shape in first]
