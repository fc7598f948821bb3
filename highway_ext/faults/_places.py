"""Where faults can strike in one call of a layer, and how Faults become an operator's table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.operators import operators
from .._sites.fault import SITES, Fault, operand_of
from .._sites.sites import IN_CHAIN, Kind, Site

# A ROW is a fault that has been checked. `place` is its index, flattened. Code that takes ROWs also
# takes an array with further fields.
ROW = np.dtype([(name, np.int64) for name in ("site", "kind", "image", "step", "place", "operand")])
NO_ROWS = np.empty(0, ROW)
# The columns of the operators' table.
SITE, KIND, IMAGE, STEP, INDEX, OPERAND = 0, 1, 2, 3, 4, 8


@dataclass(frozen=True)
class Places:
    """The sites of one call of a layer, with the shapes that a Fault's index lies in.

    Before the call, None in a shape stands for a size that is not yet known, and a leading `...`
    for any number of such sizes.
    """

    shapes: dict[Site, tuple[Any, ...]]
    dtypes: dict[Site, torch.dtype]
    steps: int  # in a chain; 0 in an int8 layer, where only the finished sum takes faults
    images: int | None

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

    def check(self, caller: str, fault: Fault) -> tuple[int, ...]:
        """Raises an error unless the fault fits, and returns its index in every dimension."""

        def wrong(what: str, expected: str) -> str:
            return f"{caller}: {what}, but {expected}, in {fault!r}"

        site = Site[fault.site.upper()]
        if site not in self.shapes:
            has = tuple(SITES[site] for site in self.shapes)
            raise ValueError(wrong(f"site is {fault.site!r}", f"the layer has only {has}"))

        index, shape, dtype = fault.index, self.shapes[site], self.dtypes[site]
        sizes = (None,) * (len(index) - 1) + shape[1:] if shape[0] is ... else shape
        if not self.steps and index and all(size in (1, None) for size in sizes[len(index) :]):
            index += (0,) * (len(sizes) - len(index))  # In int8, a Linear is a 1x1 convolution.
        if len(index) != len(sizes) or any(
            size is not None and i >= size for i, size in zip(index, sizes, strict=True)
        ):
            owner = "output" if site in IN_CHAIN else fault.site
            shown = ", ".join({None: "?", ...: "..."}.get(size, str(size)) for size in shape)
            batch = "" if site <= Site.BIAS else " without the batch"
            expected = f"the {owner} has shape [{shown}]{batch}"
            raise IndexError(wrong(f"index is {fault.index}", expected))

        if not self.steps and fault.step is not None:
            expected = "None is expected, since an int8 layer has only the finished sum"
            raise ValueError(wrong(f"step is {fault.step}", expected))
        if self.steps and site in IN_CHAIN and (fault.step is None or fault.step >= self.steps):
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

    def rows(self, caller: str, faults: Sequence[Fault]) -> np.ndarray:
        """Checks the faults, and returns a ROW for each."""

        def row(fault: Fault) -> tuple[int, ...]:
            index, site, place = self.check(caller, fault), Site[fault.site.upper()], 0
            for i, size in zip(index, self.shapes[site], strict=True):
                place = place * size + i
            image, step = (-1 if n is None else n for n in (fault.image, fault.step))
            return site, Kind[fault.kind.upper()], image, step, place, operand_of(fault)

        return np.array([row(fault) for fault in faults], ROW)


# Given the Places of the call that is under way, it returns the ROWs that are to strike that call.
Source = Callable[[Places], np.ndarray]


def table_of(rows: np.ndarray, shapes: dict[Site, tuple[int, ...]]) -> np.ndarray:
    """Returns the operators' table, [faults, 9], for rows whose places lie in these shapes."""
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
    return table


def corrupt(caller: str, tensor: Tensor, table: np.ndarray) -> Tensor:
    """Returns a copy of the tensor with the table's faults, or the tensor if there are none."""
    if not len(table):
        return tensor
    return operators.corrupt.default(caller, tensor, torch.from_numpy(table))
