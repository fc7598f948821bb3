"""Classifies outputs on their device, and reads them back once for a block of trials."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.models import tensors_in
from .._forward_passes import bits_of
from ._options import check
from ._records import ROW
from ._store import CLEAN_CORRECT, CORRECT, CRASHED, DETECTED

Critical = Callable[[Any, Any], Tensor]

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


def unwatched(output: Any) -> Any:
    return output.output if isinstance(output, Watched) else output


def rows_of(output: Any, rows: Tensor | slice) -> Any:
    return torch_private.tree_map_only(Tensor, lambda tensor: tensor[rows], output)


def copies(*outputs: Any) -> Any:
    """For the user's function, which may work in place."""
    return torch_private.tree_map_only(Tensor, Tensor.clone, outputs)


def on_device(indices: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(indices).to(device, non_blocking=True)


def _all(flags: Iterable[Tensor]) -> Tensor:
    """For each row, whether every flag of every tensor is set."""
    first, *others = (each.flatten(1).all(1) if each.dim() > 1 else each for each in flags)
    for other in others:
        first = first & other
    return first


def same_bits(first: Any, second: Any) -> Tensor:
    """For each row. Outputs of different shapes differ."""
    own, other = tensors_in(first), tensors_in(second)
    if [(t.shape[1:], t.dtype) for t in own] != [(t.shape[1:], t.dtype) for t in other]:
        return torch.zeros(len(own[0]), dtype=torch.bool, device=own[0].device)
    return _all(bits_of(a) == bits_of(b) for a, b in zip(own, other, strict=True))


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


class Judge:
    """`class_dim` is the scores' dimension, or None for an output that is compared as it is."""

    def __init__(
        self, clean: Any, critical: Critical | None, labels: np.ndarray | None, class_dim: Any
    ) -> None:
        """Checks that it can class outputs like `clean`, which is that of one image."""
        for leaf in torch_private.tree_leaves(clean):
            if not isinstance(leaf, (Tensor, int, float, str, type(None))):
                expected = "a Tensor, or tuples, lists and dicts of them,"
                raise TypeError(check.complaint("a type in the output", type(leaf), expected))
        shapes = [list(tensor.shape) for tensor in tensors_in(clean)]
        if not shapes or any(shape[:1] != [1] for shape in shapes):
            name, expected = "the output's shapes for one image", "a batch dimension in each"
            raise ValueError(check.complaint(f"the list of {name}", shapes, expected))
        first = tensors_in(clean)[0]
        self.class_dim = _class_dim_of(first, class_dim, critical is None or labels is not None)
        classes = self._classes(clean)
        if classes is None and critical is None:
            expected = f"a function, since an output of shape {shapes[0]} has no top class,"
            raise ValueError(check.complaint("critical", None, expected))
        if labels is not None:
            if classes is None or classes.shape[1] != 1:
                expected = "one class, or its scores along class_dim, since there are labels,"
                raise ValueError(check.complaint("the output's shape", shapes[0], expected))
            count = first.numel() if first.numel() > 1 else _MOST_CLASSES
            for wrong in np.flatnonzero((labels < 0) | (labels >= count))[:1]:
                name, expected = f"labels[{wrong}]", f"a class from 0 to {count - 1}"
                raise ValueError(check.complaint(name, int(labels[wrong]), expected))
        self._critical, self._labels, self._has_warned = critical, labels, False
        self._verdicts(clean, clean)

    def _classes(self, output: Any) -> Tensor | None:
        """[rows, places], from the first tensor."""
        first = tensors_in(output)[0]
        if _is_discrete(first) and (self.class_dim is None or first.dim() == 1):
            return first.unsqueeze(-1).flatten(1)
        dim = self.class_dim or 1
        if first.is_complex() or first.dim() <= dim or first.shape[dim] < 2:
            return None
        scores = first.byte() if first.dtype == torch.bool else first
        return scores.argmax(dim, keepdim=True).flatten(1)

    def _is_critical(self, output: Any, clean: Any, classes: Tensor | None) -> Tensor:
        if self._critical is None:
            before = self._classes(clean)
            assert classes is not None and before is not None
            return ~same_bits(classes, before)
        rows = len(tensors_in(output)[0])
        answer: Any = self._critical(*copies(output, clean))
        if isinstance(answer, (np.ndarray, list)):
            answer = torch.as_tensor(answer)
        if not isinstance(answer, Tensor) or answer.dtype != torch.bool or answer.shape != (rows,):
            expected = f"a bool Tensor of shape [{rows}], with one item for each row,"
            raise TypeError(check.complaint("what critical returned", answer, expected))
        return answer

    def _verdicts(self, output: Any, clean: Any) -> Tensor:
        """Returns [5, rows]: finite, unchanged, critical, detected, and the top class or -1."""
        detected = output.detected if isinstance(output, Watched) else None
        output, clean = unwatched(output), unwatched(clean)
        finite = _all(tensor.isfinite() for tensor in tensors_in(output))
        unchanged, classes = same_bits(output, clean), self._classes(output)
        critical = self._is_critical(output, clean, classes).to(finite.device)
        if classes is None or classes.shape[1] != 1:
            classes = torch.full((len(finite), 1), -1, device=finite.device)
        detected = torch.zeros_like(finite) if detected is None else detected.to(finite.device)
        return torch.cat([torch.stack([finite, unchanged, critical, detected]), classes.T.long()])

    def rows(
        self,
        clean: Any,
        images: np.ndarray,
        owners: np.ndarray,
        outputs: Iterable[tuple[np.ndarray, Any]],
    ) -> np.ndarray:
        """Returns a ROW for each trial.

        `clean` is the output for the inputs `images`, and `owners` has each trial's place in those.
        """
        device = tensors_in(clean)[0].device
        verdicts, sources, count = [self._verdicts(clean, clean)], owners.copy(), len(images)
        crashes: dict[int, Crash] = {}
        for trials, output in outputs:
            if isinstance(output, Crash):
                crashes[trials.item()] = output
            elif len(trials):
                before = rows_of(clean, on_device(owners[trials], device))
                verdicts.append(self._verdicts(output, before))
                sources[trials] = np.arange(count, count + len(trials))
                count += len(trials)
        finite, unchanged, critical, detected, top = torch.cat(verdicts, 1).cpu().numpy()
        self._warn_once(images, finite[: len(images)] == 0, detected[: len(images)] == 1)

        # OUTCOMES is in this order, and an output takes the first that fits.
        flags = np.select([finite == 0, unchanged == 1, critical == 1], [0, 1, 2], 3)
        top = np.where((finite == 1) & (top >= 0) & (top < _MOST_CLASSES), top, -1)
        rows = np.empty(len(owners), ROW)
        rows["top"], rows["clean_top"] = top[sources], top[owners]
        flags = (flags | detected * DETECTED)[sources]
        for trial, crash in crashes.items():
            flags[trial], rows["top"][trial] = CRASHED | crash.detected * DETECTED, -1
        if self._labels is not None:
            labels = self._labels[images][owners]
            flags |= (rows["top"] == labels) * CORRECT
            flags |= (rows["clean_top"] == labels) * CLEAN_CORRECT
        rows["flags"] = flags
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
