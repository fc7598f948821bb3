"""Classifies outputs on their device, and reads them back once for a block of trials."""

import cmath
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._recomputation import bits_of
from .._structures import copy_of, is_data, leaves_of, mapped, rows_of, tensors_of
from ._options import check
from ._row_types import CLEAN_CORRECT, CORRECT, CRASHED, DETECTED, row_type

Critical = Callable[[Any, Any], Any]
Metric = Callable[[Any, Any], Any]

_MOST_CLASSES = 2**31


class Watched(NamedTuple):
    """What a runner gives as the output of a model with checksums."""

    output: Any
    detected: Tensor


@dataclass(frozen=True)
class Crash:
    """Stands for the output of a trial in which the model raised an error."""

    error: Exception | None = None
    detected: bool = False  # whether a checksum had raised an alarm by then


@dataclass(frozen=True)
class Apart:
    """The outputs of images that ran one at a time. They may differ in any way."""

    outputs: list[Any]


def unwatched(output: Any) -> Any:
    return output.output if isinstance(output, Watched) else output


def on_device(indices: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(indices).to(device, non_blocking=True)


def _all(flags: Iterable[Tensor], rows: int, device: torch.device) -> Tensor:
    """For each row, whether every flag of every tensor is set. One row is a whole tensor."""
    found = None
    for each in flags:
        own = each.reshape(rows, each.numel() // rows).all(1).to(device)
        found = own if found is None else found & own
    return torch.ones(rows, dtype=torch.bool, device=device) if found is None else found


def _form(leaves: list[Any]) -> list[Any]:
    return [(each.shape, each.dtype) if isinstance(each, Tensor) else repr(each) for each in leaves]


def same_bits(first: Any, second: Any, rows: int, device: torch.device) -> Tensor:
    """For each row. Outputs differ if their shapes do, or any of their other values."""
    own, other = leaves_of(first), leaves_of(second)
    if _form(own) != _form(other):
        return torch.zeros(rows, dtype=torch.bool, device=device)
    pairs = ((a, b) for a, b in zip(own, other, strict=True) if isinstance(a, Tensor))
    return _all((bits_of(a) == bits_of(b) for a, b in pairs), rows, device)


def _is_finite(output: Any, rows: int, device: torch.device) -> Tensor:
    leaves = leaves_of(output)
    found = _all((leaf.isfinite() for leaf in leaves if isinstance(leaf, Tensor)), rows, device)
    numbers = (leaf for leaf in leaves if isinstance(leaf, (float, complex, np.inexact)))
    return found if all(map(cmath.isfinite, numbers)) else torch.zeros_like(found)


def _is_discrete(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex()


def _class_dim_of(first: Tensor, given: Any, needs_classes: bool) -> int | None:
    shape = list(first.shape)
    if given is not None:
        dim = check.integer("class_dim", given)
        if not 0 < abs(dim) < len(shape) or shape[dim] < 2 or first.is_complex():
            expected = f"a dimension of two or more scores in an output of shape {shape}"
            raise ValueError(check.complaint("class_dim", given, f"{expected}, and not the batch,"))
        return dim % len(shape)
    if first.dim() == 3 and first.is_floating_point() and needs_classes:
        raise ValueError(
            f"Campaign: an output of shape {shape} may be [batch, tokens, classes] or [batch, "
            "classes, length]. Pass class_dim=-1 or class_dim=1. With no labels, critical= serves "
            "too."
        )
    return None if _is_discrete(first) and first.dim() > 1 else 1


def _no_top_class(output: Any) -> ValueError:
    shapes = [list(tensor.shape) for tensor in tensors_of(output)]
    return ValueError(
        f"Campaign: critical is None, but a function is expected, since the output has no top "
        f"class. That takes a batch dimension and scores in its first tensor, and for one image it "
        f"is a {type(output).__name__} with the shapes {shapes[:4]}."
    )


def _answer(name: str, answer: Any, rows: int, dtype: torch.dtype | None) -> Tensor:
    """Checks what the user's function has returned."""
    found = answer
    if isinstance(answer, (np.ndarray, list, tuple)):
        try:
            found = torch.as_tensor(answer, dtype=None if dtype else torch.float64)
        except (TypeError, ValueError, RuntimeError):
            found = None
    is_fit = isinstance(found, Tensor) and found.shape == (rows,) and not found.is_complex()
    if not is_fit or dtype not in (None, found.dtype):
        kind = "a bool Tensor" if dtype else "a Tensor"
        expected = f"{kind} of shape [{rows}], with one item for each row,"
        raise TypeError(check.complaint(f"what {name} returned", answer, expected))
    return found


class Judge:
    """Gives each output its outcome.

    Attributes:
        class_dim: the scores' dimension, or None for an output that is compared as it is.
        has_accuracy: whether each input has one class, and a label to compare it with.
    """

    def __init__(
        self,
        clean: Any,
        device: torch.device,
        *,
        critical: Critical | None,
        metric: Metric | None,
        class_dim: Any,
        is_a_list_of_images: bool,
        extreme_labels: list[tuple[int, int]],
        needs_accuracy: bool,
    ) -> None:
        """Checks that it can class outputs like `clean`, which is that of one image."""
        for leaf in leaves_of(clean):
            if not is_data(leaf):
                expected = "a tensor, an array, a number, a string, or an object that holds those,"
                raise TypeError(check.complaint("a type in the output", type(leaf), expected))
        self._critical, self._metric, self._device = critical, metric, device
        self._has_warned = False
        first = next(iter(tensors_of(clean)), torch.empty(0))
        self._has_batch = first.shape[:1] == (1,) and not is_a_list_of_images
        needs_classes = self._has_batch and (critical is None or needs_accuracy)
        self.class_dim = _class_dim_of(first, class_dim, needs_classes)
        classes = self._classes(clean, 1)
        if classes is None and critical is None:
            raise _no_top_class(clean)
        has_one_class = classes is not None and classes.shape[1] == 1
        if needs_accuracy and not has_one_class:
            expected = "one class, or its scores along class_dim, since there are labels,"
            raise ValueError(check.complaint("the output's shape", list(first.shape), expected))
        self.has_accuracy = has_one_class and bool(extreme_labels)
        count = first.numel() if first.numel() > 1 else _MOST_CLASSES
        for label, number in extreme_labels if self.has_accuracy else ():
            if not 0 <= label < count:
                expected = f"a class from 0 to {count - 1}"
                raise ValueError(check.complaint(f"labels[{number}]", label, expected))
        self.has_metric = metric is not None
        self._verdicts(clean, clean, 1)

    def _classes(self, output: Any, rows: int) -> Tensor | None:
        """[rows, places], from the first tensor."""
        first = next(iter(tensors_of(output)), None) if self._has_batch else None
        if first is None or first.shape[:1] != (rows,):
            return None
        if _is_discrete(first) and (self.class_dim is None or first.dim() == 1):
            return first.unsqueeze(-1).flatten(1).to(self._device)
        dim = self.class_dim or 1
        if first.is_complex() or first.dim() <= dim or first.shape[dim] < 2:
            return None
        scores = first.byte() if first.dtype == torch.bool else first
        return scores.argmax(dim, keepdim=True).flatten(1).to(self._device)

    def _is_critical(self, output: Any, clean: Any, classes: Tensor | None, rows: int) -> Tensor:
        if self._critical is not None:
            answer = self._critical(copy_of(output), copy_of(clean))
            return _answer("critical", answer, rows, torch.bool).to(self._device)
        if (before := self._classes(clean, rows)) is None:
            raise _no_top_class(clean)
        return ~same_bits(classes, before, rows, self._device)

    def _verdicts(self, output: Any, clean: Any, rows: int) -> Tensor:
        """Returns [5, rows]: finite, unchanged, critical, detected, and the top class or -1."""
        device, detected = self._device, output.detected if isinstance(output, Watched) else None
        output, clean = unwatched(output), unwatched(clean)
        finite, unchanged = _is_finite(output, rows, device), same_bits(output, clean, rows, device)
        classes = self._classes(output, rows)
        critical = self._is_critical(output, clean, classes, rows)
        if classes is None or classes.shape[1] != 1:
            classes = torch.full((rows, 1), -1, device=device)
        detected = (
            torch.zeros_like(finite) if detected is None else ~_all([~detected], rows, device)
        )
        return torch.cat([torch.stack([finite, unchanged, critical, detected]), classes.T.long()])

    def measured(self, output: Any, labels: Any, chosen: np.ndarray | list[int]) -> Tensor:
        """Returns the metric of each row, whose labels are the `chosen` ones."""
        assert self._metric is not None
        if isinstance(labels, Tensor):
            labels = labels[torch.as_tensor(chosen, device="cpu")]
        elif labels is not None:
            labels = [labels[number] for number in chosen]
        labels = mapped(lambda tensor: tensor.to(self._device, copy=True), labels)
        answer = self._metric(copy_of(unwatched(output)), labels)
        return _answer("metric", answer, len(chosen), None).to(self._device, torch.float64)

    def rows(
        self,
        clean: Any,
        images: np.ndarray,
        labels: Any,
        owners: np.ndarray,
        outputs: Iterable[tuple[np.ndarray, Any]],
    ) -> np.ndarray:
        """Returns a stored row for each trial on one image.

        `clean` is the output for the inputs `images`, which have the `labels`, and `owners` has
        each trial's place in those.
        """
        verdicts, metrics = [], []

        def judge(output: Any, before: Any, places: np.ndarray) -> None:
            verdicts.append(self._verdicts(output, before, len(places)))
            if self._metric is not None:
                metrics.append(self.measured(output, labels, places))

        every = np.arange(len(images))
        if is_apart := isinstance(clean, Apart):
            for part, places in zip(clean.outputs, every[:, None], strict=True):
                judge(part, part, places)
        else:
            judge(clean, clean, every)
        sources, count = owners.copy(), len(images)
        crashes: dict[int, Crash] = {}
        for trials, output in outputs:
            if isinstance(output, Crash):
                crashes[trials.item()] = output
            elif len(trials):
                places = owners[trials]
                if is_apart:
                    judge(output, clean.outputs[places.item()], places)
                else:
                    judge(output, rows_of(clean, on_device(places, self._device)), places)
                sources[trials] = np.arange(count, count + len(trials))
                count += len(trials)
        finite, unchanged, critical, detected, top = torch.cat(verdicts, 1).cpu().numpy()
        self._warn_once(images, finite[: len(images)] == 0, detected[: len(images)] == 1)

        # OUTCOMES is in this order, and an output takes the first that fits.
        flags = np.select([finite == 0, unchanged == 1, critical == 1], [0, 1, 2], 3)
        top = np.where((finite == 1) & (top >= 0) & (top < _MOST_CLASSES), top, -1)
        rows = np.empty(len(owners), row_type("image", self.has_metric))
        rows["top"], rows["clean_top"] = top[sources], top[owners]
        flags = (flags | detected * DETECTED)[sources]
        for trial, crash in crashes.items():
            flags[trial], rows["top"][trial] = CRASHED | crash.detected * DETECTED, -1
        if self.has_accuracy:
            classes = labels.cpu().numpy()[owners]
            flags |= (rows["top"] == classes) * CORRECT
            flags |= (rows["clean_top"] == classes) * CLEAN_CORRECT
        rows["flags"] = flags
        if metrics:
            values = torch.cat(metrics).cpu().numpy()
            values[~np.isfinite(values)] = np.nan
            rows["metric"], rows["clean_metric"] = values[sources], values[owners]
            rows["metric"][list(crashes)] = np.nan
        return rows

    def _warn_once(self, images: np.ndarray, non_finite: np.ndarray, alarmed: np.ndarray) -> None:
        for flags, what in (non_finite, "is not finite"), (alarmed, "raises an alarm"):
            if flags.any() and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"Campaign: the output for inputs[{images[flags][0]}] {what} with no fault, "
                    "and its trials are counted so",
                    stacklevel=2,
                )
