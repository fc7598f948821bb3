"""The runner that suits any model and any number of faults: a whole forward pass for each trial."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._core import torch_private
from ..._sites.sites import Kind, Site
from .._inject_table import injected
from .._table import FAULT, Target
from ..protections import detected, has_checksums
from ._crashes import Misfit, may_be_a_crash
from ._outcomes import Crash, Watched, on_device, rows_of, same_bits
from ._recording import Recording
from ._runner import RAISED


def one_pass(model: nn.Module, targets: list[Target], images: Tensor, faults: np.ndarray) -> Any:
    """Returns the model's output under `faults`. The model may change `images`."""
    with injected(model, targets, faults):
        output = model(images)
    return Watched(output, detected(model)) if has_checksums(model) else output


def lone_pass(model: nn.Module, targets: list[Target], image: Tensor, faults: np.ndarray) -> Any:
    """Returns one trial's output, or its Crash. It raises an error that no fault caused."""
    try:
        return one_pass(model, targets, image.clone(), faults)
    except Exception as error:
        if not may_be_a_crash(error, image.device):
            raise
        crash = Crash(error)
    with contextlib.suppress(ValueError):  # There are no checksums, or none had run.
        crash = Crash(crash.error, bool(detected(model)))
    # Two flips undo each other, so this pass runs all the same code on the clean values.
    harmless = np.repeat(faults, 2)
    harmless["kind"], harmless["operand"] = Kind.FLIP, 1
    one_pass(model, targets, image.clone(), harmless)
    return crash


def _joined(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0]


def _probes(targets: list[Target]) -> np.ndarray:
    """Returns sign flips of a few outputs of every layer, which seldom swamp the result."""
    table = np.zeros((len(targets), 8), FAULT)
    table["site"], table["step"], table["image"] = Site.OUTPUT, -1, -1
    for number, (rows, target) in enumerate(zip(table, targets, strict=True)):
        last = math.prod(target.shapes.get(Site.OUTPUT, [0])) - 1
        rows["target"], rows["place"] = number, np.linspace(0, last, len(rows))
        rows["operand"] = np.int64(1) << target.widths.get(Site.OUTPUT, 1) - 1
    return table[table["place"][:, -1] >= 0].ravel()


class FullPasses:
    """Each trial is one image of a batch, with faults of its own.

    Other libraries pick kernels by the size of the batch. So batches come in a few sizes only, and
    each size is checked before its first use.
    """

    def __init__(
        self, model: nn.Module, targets: list[Target], example: Tensor, *, batch_size: int
    ) -> None:
        self._model, self._targets, self._example = model, targets, example
        self.batch_size = self.images_at_once = batch_size
        self._checked = {1}
        self._clean = self._pass(example.clone())
        if not same_bits(self._pass(example.clone()), self._clean).item():
            raise ValueError(
                "Campaign: the model gave two different outputs for one input, so a fault's effect "
                "cannot be told from chance. Does it draw random numbers, or keep a state?"
            )
        if batch_size > 1 and not self._keeps_images_apart():
            self._stop_batching()

    def _pass(self, images: Tensor, faults: np.ndarray | None = None) -> Any:
        faults = np.zeros(0, FAULT) if faults is None else faults
        return one_pass(self._model, self._targets, images, faults)

    def _copies(self, count: int) -> Tensor:
        return torch.cat([self._example] * count)

    def _gives(self, expected: list[Any], images: Tensor, faults: np.ndarray | None = None) -> bool:
        """Whether the batch's first outputs are the expected ones."""
        try:
            found = rows_of(self._pass(images, faults), slice(len(expected)))
            return bool(same_bits(found, torch_private.tree_map(_joined, *expected)).all())
        except Exception as error:
            if not isinstance(error, Misfit) and not may_be_a_crash(error, images.device):
                raise
            return False  # The model takes single images only, or refuses such a neighbour.

    def _keeps_images_apart(self) -> bool:
        if Recording(self._model, self._example.clone()).reads_values:
            return False  # One image's fault could choose the branch for all.
        if any(target.call is None and target.is_also_unbatched for target in self._targets):
            return False
        for value in (math.nan, 2.0**15, -(2.0**15)) if self._example.is_floating_point() else (0,):
            pair = self._copies(2)
            pair[1] = value
            if not self._gives([self._clean], pair):
                return False
        # A model that folds frames or patches into the batch would strike the wrong image.
        probes = _probes(self._targets)
        struck = lone_pass(self._model, self._targets, self._example, probes)
        probes["image"] = 1
        return not isinstance(struck, Crash) and self._gives(
            [self._clean, struck], self._copies(2), probes
        )

    def _stop_batching(self) -> None:
        self.batch_size = 1
        warnings.warn(
            "Campaign: an image's output can depend on the rest of its batch, so each pass takes "
            "one image, which is slower",
            stacklevel=2,
        )

    def _batches(self, count: int, most: int) -> Iterator[slice]:
        first = 0
        while first < count:
            size = min(most, self.batch_size)
            while size > count - first:
                size = max(1, size // 4)
            if size in self._checked or self._gives([self._clean] * size, self._copies(size)):
                self._checked.add(size)
                yield slice(first, first + size)
                first += size
            else:
                self._stop_batching()

    def load(self, images: Tensor) -> Any:
        self._images = images
        batches = self._batches(len(images), self.batch_size)
        return torch_private.tree_map(
            _joined, *(self._pass(images[batch].clone()) for batch in batches)
        )

    def run(self, faults: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        faults = faults[np.argsort(faults["trial"], kind="stable")]
        trials, starts, counts = np.unique(faults["trial"], return_index=True, return_counts=True)
        images = on_device(faults["image"][starts], self._images.device)
        # For one image of many, each faulty weight makes a whole channel be computed again.
        has_many_weights = np.count_nonzero(faults["site"] == Site.WEIGHT) > 8 * len(trials)

        def passes(chosen: range, most: int) -> Iterator[tuple[np.ndarray, Any]]:
            for part in self._batches(len(chosen), most):
                size, batch = len(chosen[part]), slice(chosen[part].start, chosen[part].stop)
                own = faults[starts[batch.start] :][: counts[batch].sum()]
                own["image"] = np.repeat(np.arange(size), counts[batch]) if size > 1 else -1
                try:
                    output = self._pass(self._images[images[batch]], own)
                except Exception as error:
                    if not may_be_a_crash(error, self._images.device):
                        raise
                    output = RAISED
                if output is RAISED and size > 1:
                    yield from passes(chosen[part], max(1, size // 4))
                else:
                    yield trials[batch], output

        return passes(range(len(trials)), 1 if has_many_weights else self.batch_size)
