"""Classes outputs on their device, with one read back for a block of trials."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._passes import bits_of
from .options import check
from .recording import tensors_in
from .store import CLEAN_CORRECT, CORRECT, DETECTED, OUTCOMES, ROW

Critical = Callable[[Any, Any], Tensor]


class Watched(NamedTuple):
    """What a runner gives as the output of a model with checksums."""

    output: Any
    detected: Tensor


def unwatched(output: Any) -> Any:
    return output.output if isinstance(output, Watched) else output


def rows_of(output: Any, rows: Tensor | slice) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[rows], output)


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


def _classes(output: Any) -> Tensor | None:
    """[rows, places]. Scores lie along dimension 1 of the first tensor, as in cross_entropy."""
    scores = tensors_in(output)[0]
    if scores.is_complex():
        return None
    if scores.dim() == 1:
        return None if scores.is_floating_point() else scores.long()[:, None]
    if scores.shape[1] < 2 or scores.dtype == torch.bool:
        return None
    return scores.argmax(1, keepdim=True).flatten(1)


class Judge:
    def __init__(self, clean: Any, critical: Critical | None, labels: np.ndarray | None) -> None:
        """Checks that it can class outputs like `clean`, which is that of one image."""
        for leaf in tree_leaves(clean):
            if not isinstance(leaf, (Tensor, int, float, str, type(None))):
                expected = "a Tensor, or tuples, lists and dicts of them,"
                raise TypeError(check.complaint("a type in the output", type(leaf), expected))
        shapes = [list(tensor.shape) for tensor in tensors_in(clean)]
        if not shapes or any(shape[:1] != [1] for shape in shapes):
            name, expected = "the output's shapes for one image", "a batch dimension in each"
            raise ValueError(check.complaint(f"the list of {name}", shapes, expected))
        classes = _classes(clean)
        if classes is None and critical is None:
            expected = f"a function, since an output of shape {shapes[0]} has no top class,"
            raise ValueError(check.complaint("critical", None, expected))
        if labels is not None:
            if classes is None or classes.shape[1] != 1:
                expected = "[1, classes], since there are labels,"
                raise ValueError(check.complaint("the output's shape", shapes[0], expected))
            count = shapes[0][1] if len(shapes[0]) > 1 else 2**31
            for wrong in np.flatnonzero((labels < 0) | (labels >= count))[:1]:
                name, expected = f"labels[{wrong}]", f"a class from 0 to {count - 1}"
                raise ValueError(check.complaint(name, int(labels[wrong]), expected))
        self._critical, self._labels, self._has_warned = critical, labels, False
        self._verdicts(clean, clean)

    def _is_critical(self, output: Any, clean: Any, classes: Tensor | None) -> Tensor:
        if self._critical is None:
            before = _classes(clean)
            assert classes is not None and before is not None
            return ~same_bits(classes, before)
        rows = len(tensors_in(output)[0])
        # Copies, since the function may work in place.
        answer: Any = self._critical(*tree_map_only(Tensor, Tensor.clone, (output, clean)))
        if isinstance(answer, (np.ndarray, list)):
            answer = torch.as_tensor(answer)
        if not isinstance(answer, Tensor) or answer.dtype != torch.bool or answer.shape != (rows,):
            expected = f"a bool Tensor of shape [{rows}], with one item for each row,"
            raise TypeError(check.complaint("what critical returned", answer, expected))
        return answer

    def _verdicts(self, output: Any, clean: Any) -> Tensor:
        """[5, rows]: finite, unchanged, critical, detected, and the top class or -1."""
        detected = output.detected if isinstance(output, Watched) else None
        output, clean = unwatched(output), unwatched(clean)
        finite = _all(tensor.isfinite() for tensor in tensors_in(output))
        unchanged, classes = same_bits(output, clean), _classes(output)
        critical = self._is_critical(output, clean, classes).to(finite.device)
        if classes is None or classes.shape[1] != 1:
            classes = torch.full((len(finite), 1), -1, device=finite.device)
        detected = torch.zeros_like(finite) if detected is None else detected.to(finite.device)
        return torch.cat([torch.stack([finite, unchanged, critical, detected]), classes.T])

    def rows(
        self,
        clean: Any,
        images: np.ndarray,
        owners: np.ndarray,
        outputs: Iterable[tuple[np.ndarray, Any]],
    ) -> np.ndarray:
        """A ROW for each trial.

        `clean` is the output for the inputs `images`, and `owners` has each trial's place in those.
        """
        device = tensors_in(clean)[0].device
        verdicts, sources, count = [self._verdicts(clean, clean)], owners.copy(), len(images)
        for trials, output in outputs:
            if len(trials):
                before = rows_of(clean, on_device(owners[trials], device))
                verdicts.append(self._verdicts(output, before))
                sources[trials] = np.arange(count, count + len(trials))
                count += len(trials)
        finite, unchanged, critical, detected, top = torch.cat(verdicts, 1).cpu().numpy()
        self._warn_once(images, finite[: len(images)] == 0, detected[: len(images)] == 1)

        # OUTCOMES is in this order, and an output takes the first that fits.
        flags = np.select(
            [finite == 0, unchanged == 1, critical == 1], [0, 1, 2], len(OUTCOMES) - 1
        )
        top = np.where(finite == 1, top, -1)
        rows = np.empty(len(owners), ROW)
        rows["top"], rows["clean_top"] = top[sources], top[owners]
        flags = (flags | detected * DETECTED)[sources]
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
