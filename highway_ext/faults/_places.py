"""Where faults can strike in one call of a layer, and how Faults become an operator's table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.recfunctions import require_fields
from torch import Tensor

from .._core.operators import operators
from .._sites.fault import SITES, Fault, operand_of
from .._sites.sites import IN_CHAIN, Kind, Site
from ._random import draw

# A ROW is a fault that has been checked. `place` is its index, flattened. Code that takes ROWs also
# takes an array with further fields.
ROW = np.dtype([(name, np.int64) for name in ("site", "kind", "image", "step", "place", "operand")])
NO_ROWS = np.empty(0, ROW)
# Rows among which is a slice have these fields too. Along each axis a fault repeats `more` times.
# The last axis is that of the steps, and the others' strides are differences of `place`.
_PLACE_AXES = 4
REPEATS = [(name, np.int64, _PLACE_AXES + 1) for name in ("more", "strides")]
SLICED_ROW = np.dtype([*ROW.descr, *REPEATS])
# The columns of the operators' table. Those two fields follow them.
SITE, KIND, IMAGE, STEP, INDEX, OPERAND = 0, 1, 2, 3, 4, 8
# A slice that the kernels cannot take becomes a row for each value. These limit such rows, and
# their copies for a batch.
MOST_IN_A_SLICE, MOST_IN_A_BATCH = 2**24, 2**27


def _first(entry: Any) -> int:
    return (entry.start or 0) if isinstance(entry, slice) else entry


def _range_of(entry: int | slice, size: int) -> range:
    return range(size)[entry] if isinstance(entry, slice) else range(entry, entry + 1)


def has_slices(fault: Fault) -> bool:
    return slice in map(type, (*fault.index, fault.step))


def has_repeats(rows: np.ndarray) -> bool:
    return "more" in (rows.dtype.names or ())


def values_in(rows: np.ndarray) -> int:
    """Returns how many values or multiplies the rows strike, in one image each."""
    return int((rows["more"] + 1).prod(1).sum()) if has_repeats(rows) else len(rows)


def joined_rows(pieces: Sequence[np.ndarray], dtype: np.dtype = ROW) -> np.ndarray:
    """Returns one array, with the fields of `dtype` and those that any slice needs."""
    if any(map(has_repeats, pieces)):
        dtype = np.dtype([*dtype.descr, *REPEATS])
    return np.concatenate([p if p.dtype == dtype else require_fields(p, dtype) for p in pieces])


def features_first(rows: np.ndarray, features: Any, tokens: int, chosen: Any = ...) -> np.ndarray:
    """Returns rows whose chosen places lie in [features, tokens], and not in [tokens, features]."""
    rows = rows.copy()
    fields = [rows["place"], *(rows["strides"].T[:_PLACE_AXES] if has_repeats(rows) else ())]
    for places in fields:
        token, feature = np.divmod(places[chosen], features)
        places[chosen] = feature * tokens + token
    return rows


def _sliced(first: tuple[int, ...], axes: list[range], shape: tuple[int, ...]) -> np.ndarray:
    """Returns one row for the whole slice. `first` is that of its first value."""
    *places, steps = axes
    repeats = [
        (len(axis) - 1, axis.step * math.prod(shape[dim + 1 :]))
        for dim, axis in enumerate(places)
        if len(axis) > 1
    ]
    repeats += [(0, 0)] * (_PLACE_AXES - len(repeats))
    repeats.append((len(steps) - 1, steps.step if len(steps) > 1 else 0))
    return np.array([(*first, *zip(*repeats, strict=True))], SLICED_ROW)


def _spelt_out(first: tuple[int, ...], axes: list[range], shape: tuple[int, ...]) -> np.ndarray:
    *ranges, steps = axes
    places = np.ravel_multi_index(np.ix_(*ranges), shape).ravel()
    rows = np.full(len(places) * len(steps), np.array(first, ROW))
    rows["place"], rows["step"] = np.repeat(places, len(steps)), np.tile(steps, len(places))
    return rows


@dataclass(frozen=True)
class Places:
    """The sites of one call of a layer, with the shapes that a Fault's index lies in.

    Before the call, None in a shape stands for a size that is not yet known, and a leading `...`
    for any number of such sizes.

    A layer that runs on its own kernels shows a call in parts, as it goes: each parameter, the
    input, and then the output.
    """

    shapes: dict[Site, tuple[Any, ...]]
    dtypes: dict[Site, torch.dtype]
    steps: int  # in a chain; 0 in an int8 layer, where only the finished sum takes faults
    images: int | None
    is_part: bool = False
    parameter: str | None = None  # whose part this is

    @property
    def _is_int8(self) -> bool:
        return not self.steps and not self.is_part

    def holds(self, site: Site, parameter: str | None) -> bool:
        """Returns whether a fault is meant for this part of the call."""
        if not self.is_part:
            return True
        return site in self.shapes and self.parameter in (None, parameter or SITES[site])

    @staticmethod
    def of_chain(
        weight: Sequence[int],
        has_bias: bool,
        input: Sequence[Any],
        output: Sequence[Any],
        dtype: torch.dtype,
        images: int | None,
    ) -> "Places":
        """Returns a float layer's sites. The shapes of the input and output omit the batch."""
        shapes = {Site.WEIGHT: tuple(weight), Site.BIAS: (weight[0],), Site.INPUT: tuple(input)}
        shapes |= dict.fromkeys((Site.OUTPUT, *IN_CHAIN), tuple(output))
        if not has_bias:
            del shapes[Site.BIAS]
        dtypes = dict.fromkeys(shapes, dtype)
        dtypes[Site.ACCUMULATOR] = torch.float64 if dtype == torch.float64 else torch.float32
        return Places(shapes, dtypes, torch.Size(weight[1:]).numel(), images)

    def check(self, caller: str, fault: Fault) -> tuple[Any, ...]:
        """Raises an error unless the fault fits, and returns its index in every dimension."""

        def wrong(what: str, expected: str) -> str:
            return f"{caller}: {what}, but {expected}, in {fault!r}"

        site = Site[fault.site.upper()]
        if site not in self.shapes:
            has = tuple(SITES[site] for site in self.shapes)
            raise ValueError(wrong(f"site is {fault.site!r}", f"the layer has only {has}"))

        index, shape, dtype = fault.index, self.shapes[site], self.dtypes[site]
        sizes = (None,) * (len(index) - 1) + shape[1:] if ... in shape else shape
        if self._is_int8 and index and all(size in (1, None) for size in sizes[len(index) :]):
            index += (0,) * (len(sizes) - len(index))  # In int8, a Linear is a 1x1 convolution.
        if len(index) != len(sizes) or any(
            size is not None and _first(i) >= size for i, size in zip(index, sizes, strict=True)
        ):
            owner = "output" if site in IN_CHAIN else fault.site
            shown = ", ".join({None: "?", ...: "..."}.get(size, str(size)) for size in shape)
            batch = "" if site <= Site.BIAS else " without the batch"
            expected = f"the {owner} has shape [{shown}]{batch}"
            raise IndexError(wrong(f"index is {fault.index}", expected))

        if not self.steps and fault.step is not None:
            expected = "None is expected, since an int8 layer has only the finished sum"
            raise ValueError(wrong(f"step is {fault.step}", expected))
        is_step = fault.step is not None and _first(fault.step) < self.steps
        if self.steps and site in IN_CHAIN and not is_step:
            error = ValueError if fault.step is None else IndexError
            raise error(wrong(f"step is {fault.step}", f"the steps are 0 to {self.steps - 1}"))
        if fault.image is not None and self.images is not None and fault.image >= self.images:
            raise IndexError(wrong(f"image is {fault.image}", f"the batch has {self.images}"))

        if fault.bits and fault.bits[-1] >= 8 * dtype.itemsize:
            expected = f"{dtype} has bits 0 to {8 * dtype.itemsize - 1}"
            raise ValueError(wrong(f"bit {fault.bits[-1]} is named", expected))
        if fault.value is not None and not dtype.is_floating_point:
            low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
            if not (fault.value.is_integer() and low <= fault.value <= high):
                expected = f"{dtype} holds whole numbers from {low} to {high}"
                raise ValueError(wrong(f"value is {fault.value}", expected))
        return index

    def _axes(self, fault: Fault, index: tuple[Any, ...]) -> list[range]:
        """Returns what the fault covers in each dimension, and then its steps."""
        steps = range(-1, 0) if fault.step is None else _range_of(fault.step, self.steps)
        return [*map(_range_of, index, self.shapes[Site[fault.site.upper()]]), steps]

    def _is_spelt_out(self, fault: Fault, axes: list[range]) -> bool:
        """Returns whether a slice must become a row for each value."""
        is_redone = self._is_int8 and fault.site in ("weight", "accumulator")
        has_many_axes = sum(len(axis) > 1 for axis in axes[:-1]) > _PLACE_AXES
        return is_redone or has_many_axes or fault.kind == "random"

    def count(self, caller: str, fault: Fault) -> tuple[int, int]:
        """Checks the fault. Returns how many values or multiplies it strikes, and how many ROWs."""
        axes = self._axes(fault, self.check(caller, fault))
        values = math.prod(map(len, axes))
        return values, values if self._is_spelt_out(fault, axes) else 1

    def rows(self, caller: str, faults: Sequence[Fault]) -> np.ndarray:
        """Checks the faults, and returns their ROWs, in their order."""
        pieces: list[np.ndarray] = []
        single: list[tuple[int, ...]] = []
        spelt_out = copies = 0
        for fault in faults:
            index, site = self.check(caller, fault), Site[fault.site.upper()]
            image, place = -1 if fault.image is None else fault.image, 0
            for entry, size in zip(index, self.shapes[site], strict=True):
                place = place * size + _first(entry)
            step = -1 if fault.step is None else _first(fault.step)
            row = site, Kind[fault.kind.upper()], image, step, place, operand_of(fault)
            axes = self._axes(fault, index) if has_slices(fault) else []
            if (count := math.prod(map(len, axes))) == 1:
                single.append(row)
                continue
            pieces.append(np.array(single, ROW))
            single = []
            if not self._is_spelt_out(fault, axes):
                pieces.append(_sliced(row, axes, self.shapes[site]))
                continue
            spelt_out += count
            copies += count * (self.images or 1) if image < 0 and site > Site.BIAS else count
            if spelt_out > MOST_IN_A_SLICE or copies > MOST_IN_A_BATCH:
                raise ValueError(
                    f"{caller}: such slices in one call strike {spelt_out:,} values, and "
                    f"{copies:,} over the batch, but at most 2^24 and 2^27 are expected, "
                    f"in {fault!r}"
                )
            pieces.append(_spelt_out(row, axes, self.shapes[site]))
        last = np.array(single, ROW)
        return joined_rows([*pieces, last]) if pieces else last

    def drawn(self, rows: np.ndarray) -> np.ndarray:
        """Returns the rows with each random value drawn, from its seed, its place and its step."""
        is_random = rows["kind"] == Kind.RANDOM
        if not is_random.any():
            return rows
        own = rows[is_random]
        bits = draw(draw(draw(np.zeros(1, np.uint64), own["operand"]), own["place"]), own["step"])
        return self.overwritten(rows, is_random, bits.view(np.int64))

    def overwritten(self, rows: np.ndarray, chosen: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """Turns each chosen row into two, which clear its value and then set these bits."""
        masks = np.zeros(len(Site), np.uint64)
        for site, dtype in self.dtypes.items():
            masks[site] = 2 ** (8 * dtype.itemsize) - 1
        mask = masks.view(np.int64)[rows["site"][chosen]]
        found, second = np.repeat(rows, 1 + chosen), np.cumsum(1 + chosen)[chosen] - 1
        found["kind"][second - 1], found["operand"][second - 1] = Kind.STUCK_AT_0, mask
        found["kind"][second], found["operand"][second] = Kind.STUCK_AT_1, bits & mask
        return found


# Given the Places of the call that is under way, it returns the ROWs that are to strike that call.
Source = Callable[[Places], np.ndarray]


def table_of(rows: np.ndarray, shapes: dict[Site, tuple[int, ...]]) -> np.ndarray:
    """Returns the operators' table, for rows whose places lie in these shapes."""
    sizes = np.ones((len(Site), 4), np.int64)
    for site, shape in shapes.items():
        sizes[site, : len(shape)] = shape
    sizes, place = sizes[rows["site"]], rows["place"]
    table = np.empty((len(rows), 9), np.int64)
    for axis in 3, 2, 1:
        place, table[:, INDEX + axis] = np.divmod(place, sizes[:, axis])
    table[:, INDEX], table[:, OPERAND] = place, rows["operand"]
    for column, name in (SITE, "site"), (KIND, "kind"), (IMAGE, "image"), (STEP, "step"):
        table[:, column] = rows[name]
    return np.hstack([table, rows["more"], rows["strides"]]) if has_repeats(rows) else table


def corrupt(caller: str, tensor: Tensor, table: np.ndarray) -> Tensor:
    """Returns a copy of the tensor with the table's faults, or the tensor if there are none."""
    if not len(table):
        return tensor
    return operators.corrupt.default(caller, tensor, torch.from_numpy(table))
