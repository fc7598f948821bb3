"""The runner that suits any model and any number of faults: a whole forward pass for each trial."""

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..._sites.sites import Kind, Site
from .._inject_table import injected
from .._places import MOST_IN_A_BATCH, values_in
from .._structures import copy_of, is_batched, joined, mapped, rows_of, size_of, tensors_of
from .._subject import Subject
from .._survey import lone_targets
from .._table import FAULT, NO_FAULTS, Target
from ..protections import detected
from ._crashes import Misfit, may_be_a_crash, wait_for
from ._outcomes import Apart, Crash, Watched, on_device, same_bits
from ._recording import Recording
from ._runner import RAISED, Outputs

WITNESSES = 8  # One image's output may keep its bits in another kernel by chance.


def one_pass(subject: Subject, targets: list[Target], images: Any, faults: np.ndarray) -> Any:
    """Returns the model's output under `faults`. The model may change `images`."""
    count = size_of(images)
    size = subject.fixed_batch or count
    if count < size:
        images = rows_of(images, torch.arange(size).clamp(max=count - 1))
    with injected(subject, targets, faults, size):
        output = subject(images)
    output = Watched(output, detected(subject.model)) if subject.has_checksums else output
    return rows_of(output, slice(count)) if count < size else output


def lone_pass(subject: Subject, targets: list[Target], image: Any, faults: np.ndarray) -> Any:
    """Returns one trial's output, or its Crash. It raises an error that no fault caused."""
    try:
        return one_pass(subject, targets, copy_of(image), faults)
    except Exception as error:
        if not may_be_a_crash(error, tensors_of(image)[0].device):
            raise
        crash = Crash(error)
    with contextlib.suppress(ValueError):  # There are no checksums, or none had run.
        crash = Crash(crash.error, bool(detected(subject.model).any()))
    # Two flips undo each other, so this pass runs all the same code on the clean values.
    harmless = np.repeat(faults, 2)
    harmless["kind"], harmless["operand"] = Kind.FLIP, 1
    one_pass(subject, targets, copy_of(image), harmless)
    return crash


def _probes(targets: list[Target], are_lone: np.ndarray) -> np.ndarray:
    """Returns sign flips of a few outputs of every layer, which seldom swamp the result."""
    table = np.zeros((len(targets), 8), FAULT)
    table["site"], table["step"], table["image"] = Site.OUTPUT, -1, -1
    for number, (rows, target) in enumerate(zip(table, targets, strict=True)):
        last = math.prod(target.shapes.get(Site.OUTPUT, [0])) - 1
        rows["target"], rows["place"] = number, np.linspace(0, last, len(rows))
        rows["operand"] = np.int64(1) << target.widths.get(Site.OUTPUT, 1) - 1
    return table[(table["place"][:, -1] >= 0) & ~are_lone].ravel()


def _witnesses(examples: list[Any]) -> list[Any]:
    """Makes up for too few examples with fainter copies of the first."""

    def faint(number: int) -> Any:
        return mapped(lambda t: t * (1 - number / 19) if t.is_floating_point() else t, examples[0])

    return [*examples[:WITNESSES], *map(faint, range(len(examples), WITNESSES))]


class FullPasses:
    """Each trial is one image of a batch, with faults of its own, or else a batch shares a trial's.

    Other libraries pick kernels by the size of the batch. So batches come in a few sizes only, and
    each size is checked before its first use.
    """

    def __init__(
        self,
        subject: Subject,
        targets: list[Target],
        examples: list[Any],
        *,
        batch_size: int,
        is_quiet: bool = False,
    ) -> None:
        """`examples` are single images. It takes up to WITNESSES of them for its checks."""
        example, self._witnesses = examples[0], _witnesses(examples)
        self._subject, self._targets, self._example = subject, targets, example
        self._device, self._is_quiet = tensors_of(example)[0].device, is_quiet
        self.batch_size = self.images_at_once = batch_size
        self._checked = {1}
        self._are_lone = np.zeros(len(targets), bool)  # whose faults need a pass of their own
        self._clean = self._pass(copy_of(example))
        if not same_bits(self._pass(copy_of(example)), self._clean, 1, self._device).item():
            raise ValueError(
                "Campaign: the model gave two different outputs for one input, so a fault's effect "
                "cannot be told from chance. Does it draw random numbers, or keep a state?"
            )
        if batch_size > 1 and not self._passes_checks(self._keeps_images_apart):
            self._stop_batching()

    def _pass(self, images: Any, faults: np.ndarray = NO_FAULTS) -> Any:
        return one_pass(self._subject, self._targets, images, faults)

    def _copies(self, count: int) -> Any:
        return joined([self._example] * count)

    def _passes_checks(self, check: Callable[..., bool], *arguments: Any) -> bool:
        try:
            return check(*arguments)
        except Exception as error:
            if not isinstance(error, Misfit) and not may_be_a_crash(error, self._device):
                raise
            return False  # The model takes single images only, or refuses such a neighbour.

    def _gives(self, expected: list[Any], images: Any, faults: np.ndarray = NO_FAULTS) -> bool:
        """Whether the batch's first outputs are the expected ones."""
        found = rows_of(self._pass(images, faults), slice(len(expected)))
        return bool(same_bits(found, joined(expected), len(expected), self._device).all())

    @functools.cached_property
    def _alone(self) -> list[Any]:
        return [self._pass(copy_of(image)) for image in self._witnesses]

    def _keeps_bits_at(self, size: int) -> bool:
        for first in range(0, WITNESSES, size):
            chosen = [number % WITNESSES for number in range(first, first + size)]
            images = joined([self._witnesses[number] for number in chosen])
            if not self._gives([self._alone[number] for number in chosen], images):
                return False
        return True

    def _keeps_images_apart(self) -> bool:
        if Recording(self._subject, copy_of(self._example)).reads_values:
            return False  # One image's fault could choose the branch for all.
        if not is_batched(self._clean, self._pass(self._copies(2))):
            return False
        are_floats = [tensor.is_floating_point() for tensor in tensors_of(self._example)]
        for value in (math.nan, 2.0**15, -(2.0**15)) if any(are_floats) else (0,):
            pair = self._copies(2)
            for tensor, is_float in zip(tensors_of(pair), are_floats, strict=True):
                tensor[1] = value if is_float else 0
            if not self._gives([self._clean], pair):
                return False
        self._are_lone = lone_targets(self._subject, self._targets, self._copies(2))
        if size := self._subject.fixed_batch:
            lone = [
                target for target, own in zip(self._targets, self._are_lone, strict=True) if own
            ]
            if not all(target.is_stored for target in lone):
                return False  # The padding would change the shapes that their faults lie in.
            if not self._keeps_bits_at(size):
                return False
            self._checked = set(range(size + 1))
        # A model that folds frames or patches into the batch would strike the wrong image.
        probes = _probes(self._targets, self._are_lone)
        struck = lone_pass(self._subject, self._targets, self._example, probes)
        probes["image"] = 1
        return not isinstance(struck, Crash) and self._gives(
            [self._clean, struck], self._copies(2), probes
        )

    def _stop_batching(self) -> None:
        self.batch_size = 1
        if not self._is_quiet:
            warn_of_single_images()

    def _batches(self, count: int, most: int) -> Iterator[slice]:
        first = 0
        while first < count:
            size = min(most, self.batch_size)
            while size > count - first:
                size = count - first if self._subject.fixed_batch else max(1, size // 4)
            if size in self._checked or self._passes_checks(self._keeps_bits_at, size):
                self._checked.add(size)
                yield slice(first, first + size)
                first += size
            else:
                self._stop_batching()

    def seconds_an_image(self) -> float:
        """Times a full batch without faults, once its size has been checked."""
        size = next(self._batches(self.batch_size, self.batch_size)).stop
        images = self._copies(size)
        wait_for(self._device)
        began = time.perf_counter()
        self._pass(images)
        wait_for(self._device)
        return (time.perf_counter() - began) / size

    def load(self, images: Any) -> Any:
        self._images, count = images, size_of(images)
        batches = self._batches(count, self.batch_size)
        outputs = [self._pass(copy_of(rows_of(images, batch))) for batch in batches]
        return Apart(outputs) if self.batch_size == 1 and len(outputs) == count else joined(outputs)

    def _passes(self, numbers: np.ndarray, most: int, run: Callable[[np.ndarray], Any]) -> Outputs:
        """Gives `run` batches of the numbers, and splits any on which the model raises."""
        for part in self._batches(len(numbers), most):
            batch = numbers[part]
            try:
                output = run(batch)
            except Exception as error:
                if not may_be_a_crash(error, self._device):
                    raise
                output = RAISED
            if output is RAISED and len(batch) > 1:
                yield from self._passes(batch, max(1, len(batch) // 4), run)
            else:
                yield batch, output

    def _on(self, images: np.ndarray, faults: np.ndarray) -> Any:
        return self._pass(rows_of(self._images, on_device(images, self._device)), faults)

    def run(self, faults: np.ndarray) -> Outputs:
        faults = faults[np.argsort(faults["trial"], kind="stable")]
        trials, starts, counts = np.unique(faults["trial"], return_index=True, return_counts=True)
        are_lone = np.logical_or.reduceat(self._are_lone[faults["target"]], starts)
        # For one image of many, each faulty weight makes a whole channel be computed again.
        are_lone |= values_in(faults[faults["site"] == Site.WEIGHT]) > 8 * len(trials)

        def together(batch: np.ndarray) -> Any:
            sizes = counts[batch]
            shifts = np.repeat(starts[batch] - (np.cumsum(sizes) - sizes), sizes)
            own = faults[shifts + np.arange(len(shifts))]
            own["image"] = np.repeat(np.arange(len(batch)), sizes) if len(batch) > 1 else -1
            return self._on(faults["image"][starts[batch]], own)

        for chosen, most in (~are_lone, self.batch_size), (are_lone, 1):
            for batch, output in self._passes(np.flatnonzero(chosen), most, together):
                yield trials[batch], output

    def run_on_all(self, faults: np.ndarray) -> Outputs:
        count = size_of(self._images)
        trials, starts = np.unique(faults["trial"], return_index=True)
        for trial, own in zip(trials, np.split(faults, starts[1:]), strict=True):
            lone = np.unique(own["target"][self._are_lone[own["target"]]])
            can_share = all(
                self._targets[n].is_stored and self._targets[n].call is None for n in lone
            )
            most = self.batch_size if can_share else 1
            while most > 1 and most * np.count_nonzero(own["site"] > Site.BIAS) > MOST_IN_A_BATCH:
                most = max(1, most // 4)
            shared = functools.partial(self._on, faults=own)
            for batch, output in self._passes(np.arange(count), most, shared):
                yield trial * count + batch, output


def warn_of_single_images() -> None:
    warnings.warn(
        "Campaign: an image's output can depend on the rest of its batch, or has no row of its "
        "own, so each pass takes one image, which is slower",
        stacklevel=2,
    )
