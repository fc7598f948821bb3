"""A campaign's inputs and labels, which are read a piece at a time."""

import hashlib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..._core.dlpack import is_array
from .._structures import joined, leaves_of, mapped, rows_of, tensors_of
from ._fingerprints import digest
from ._options import check

_EXPECTED = "a Tensor or array that holds every image, a tuple or dict of those, or a Dataset"
_READ_TWICE = 16  # items of a Dataset
_CPU = torch.device("cpu")


class Piece(NamedTuple):
    images: Any  # a new batch on the model's device, which the model may change
    labels: Tensor | list[Any] | None


def _tensors(name: str, value: Any, expected: str) -> Any:
    """Returns a tensor, or a plain tuple or dict of them."""
    if isinstance(value, Mapping) and value:
        keys = sorted(value, key=str)  # Items are joined by the order of their tensors.
        return {key: _tensors(f"{name}[{key!r}]", value[key], "a Tensor") for key in keys}
    if isinstance(value, tuple) and value:
        return tuple(_tensors(f"{name}[{n}]", part, "a Tensor") for n, part in enumerate(value))
    tensor = check.array(name, value, expected).detach()
    return tensor if isinstance(value, Tensor) else tensor.clone()


def _form_of(value: Any) -> str:
    keys = list(value) if isinstance(value, dict) else None
    return repr([keys, *((leaf.dtype, leaf.shape) for leaf in tensors_of(value))])


def _digest_of(value: Any) -> str:
    others = [leaf for leaf in leaves_of(value) if not isinstance(leaf, Tensor)]
    return digest(tensors_of(value), _CPU, *others, *(value if isinstance(value, dict) else ()))


def _label_of(value: Any) -> Any:
    if isinstance(value, (numbers.Number, np.ndarray, np.generic)):
        array = np.array(value)
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else value
    return value


def _is_class(labels: Tensor, dims: int) -> bool:
    is_integer = not (labels.is_floating_point() or labels.is_complex())
    return labels.dim() == dims and is_integer and labels.dtype != torch.bool


def _classes(labels: Any, count: int) -> Tensor:
    try:
        found = np.asarray(labels.tolist() if hasattr(labels, "tolist") else labels)
    except ValueError:
        problem = "labels has items of different shapes, but a class for each input is expected"
        raise ValueError(f"Campaign: {problem}, since there is no metric") from None
    if found.dtype.kind not in "iu":
        expected = "an integer type, since there is no metric,"
        raise TypeError(check.complaint("labels' dtype", str(found.dtype), expected))
    if found.shape != (count,):
        expected = f"[{count}], with a class for each input,"
        raise ValueError(check.complaint("labels' shape", list(found.shape), expected))
    return torch.from_numpy(found.astype(np.int64))


class _LabelNotes:
    """What is known of labels that come one by one."""

    def __init__(self) -> None:
        self.hash, self.can_stack, self.are_classes = hashlib.sha256(), True, True
        self.extremes: list[tuple[int, int]] = []
        self._form: str | None = None

    def add(self, number: int, label: Any) -> None:
        self.hash.update(_digest_of(label).encode())
        self._form = self._form or _form_of(label)
        self.can_stack &= isinstance(label, Tensor) and _form_of(label) == self._form
        self.are_classes &= self.can_stack and _is_class(label, 0)
        if self.are_classes:
            known = [*self.extremes, (int(label), number)]
            self.extremes = [min(known), max(known)]


class Inputs:
    """`given` and `given_labels` make the same Inputs again.

    Attributes:
        has_one_shape: whether any images can be joined into a batch.
        extreme_labels: the lowest and the highest label, each with its input's number. It is empty
            unless every label is one integer.
    """

    def __init__(self, inputs: Any, labels: Any, *, any_labels: bool) -> None:
        self.has_one_shape, self._has_pairs = True, False
        self._notes = _LabelNotes()
        is_whole = isinstance(inputs, (Tensor, tuple, Mapping, list, str)) or is_array(inputs)
        self._is_dataset = not is_whole and hasattr(inputs, "__getitem__")
        if isinstance(inputs, (DataLoader, IterableDataset)):
            expected = "a Dataset that can be indexed, such as a DataLoader's `dataset`,"
            raise TypeError(check.complaint("inputs's type", type(inputs), expected))
        self.given = inputs if self._is_dataset else _tensors("inputs", inputs, _EXPECTED)
        self._count = self._checked_count()
        if self._is_dataset:
            self._has_pairs = self._item(0)[1] is not None
        if self._has_pairs and labels is not None:
            raise ValueError("Campaign: labels is given, but the Dataset has labels of its own")
        self.given_labels = None if labels is None else self._checked_labels(labels, any_labels)
        self._digest = self._read_all() if self._is_dataset else None
        self.extreme_labels = self._notes.extremes if self._notes.are_classes else []
        if isinstance(held := self.given_labels, Tensor) and _is_class(held, 1):
            self.extreme_labels = [(int(held[n]), int(n)) for n in (held.argmin(), held.argmax())]

    def __len__(self) -> int:
        return self._count

    @property
    def device(self) -> torch.device:
        return tensors_of(self._item(0)[0] if self._is_dataset else self.given)[0].device

    @property
    def shapes(self) -> Any:
        first = tensors_of(self._item(0)[0] if self._is_dataset else self.given)
        found = [[len(self), *t.shape[0 if self._is_dataset else 1 :]] for t in first]
        return found[0] if len(found) == 1 else found

    def read(self, numbers: Sequence[int] | np.ndarray, device: torch.device) -> Piece:
        chosen, labels = torch.as_tensor(numbers, device="cpu"), self.given_labels
        if isinstance(labels, Tensor):
            labels = labels[chosen]
        elif labels is not None:
            labels = [labels[number] for number in chosen.tolist()]
        if self._is_dataset:
            items = [self._item(number) for number in chosen.tolist()]
            images = joined([mapped(lambda tensor: tensor[None], image) for image, _ in items])
            if self._has_pairs:
                labels = [label for _, label in items]
                labels = torch.stack(labels) if self._notes.can_stack else labels
        else:
            images = rows_of(self.given, chosen)
        contiguous = torch.contiguous_format
        return Piece(mapped(lambda t: t.to(device).clone(memory_format=contiguous), images), labels)

    def fingerprints(self, device: torch.device) -> dict[str, str | None]:
        keys = self.given if isinstance(self.given, dict) else ()
        labels = None
        if isinstance(self.given_labels, Tensor):
            labels = digest([self.given_labels], _CPU)
        elif self._has_pairs or self.given_labels is not None:
            labels = self._notes.hash.hexdigest()
        inputs = self._digest or digest(tensors_of(self.given), device, *keys)
        return {"inputs": inputs, "labels": labels}

    def _checked_count(self) -> int:
        if self._is_dataset:
            if not hasattr(self.given, "__len__") or not len(self.given):
                raise ValueError("Campaign: inputs is a Dataset with no length, or with no items")
            return len(self.given)
        tensors = tensors_of(self.given)
        least = 2 if isinstance(self.given, Tensor) else 1
        for tensor in tensors:
            if tensor.dim() < least or tensor.numel() == 0:
                expected = "[images, ...], with at least one image,"
                raise ValueError(check.complaint("inputs' shape", list(tensor.shape), expected))
        if len(set(lengths := [len(tensor) for tensor in tensors])) > 1:
            expected = "the same number of images in each"
            raise ValueError(check.complaint("the list of inputs' lengths", lengths, expected))
        return lengths[0]

    def _checked_labels(self, labels: Any, any_labels: bool) -> Tensor | list[Any]:
        if not any_labels:
            return _classes(labels, len(self))
        if isinstance(labels, (Tensor, np.ndarray)) and labels.ndim:
            labels = _label_of(labels)
        elif not isinstance(labels, Sequence) or isinstance(labels, str):
            raise TypeError(check.complaint("labels' type", type(labels), "a Tensor or a list"))
        if len(labels) != len(self):
            raise ValueError(check.complaint("labels' length", len(labels), f"{len(self)}"))
        if isinstance(labels, Tensor):
            return labels.detach().cpu()
        found = list(map(_label_of, labels))
        for number, label in enumerate(found):
            self._notes.add(number, label)
        return torch.stack(found).cpu() if self._notes.can_stack else found

    def _item(self, number: int) -> tuple[Any, Any]:
        """Returns a Dataset's input, without a batch, and its label or None."""
        item, name = self.given[number], f"inputs[{number}]"
        if not isinstance(item, (tuple, list)):
            item = (item,)
        elif len(item) not in (1, 2):
            expected = "an input, or a pair of an input and its label,"
            raise ValueError(check.complaint(f"{name}'s length", len(item), expected))
        image = _tensors(name, item[0], "a Tensor, or a tuple or dict of them,")
        return image, _label_of(item[1]) if len(item) == 2 else None

    def _read_all(self) -> str:
        """Checks a Dataset, and returns its inputs' digest."""
        found, first = hashlib.sha256(), _form_of(self._item(0)[0])
        for number in range(len(self)):
            image, label = self._item(number)
            if (label is not None) != self._has_pairs:
                raise ValueError(
                    f"Campaign: of inputs[0] and inputs[{number}], only one has a label"
                )
            own = _digest_of(image)
            if number < _READ_TWICE and _digest_of(self._item(number)[0]) != own:
                raise ValueError(
                    f"Campaign: inputs[{number}] differs each time that it is read, but a Dataset "
                    "without random transforms is expected"
                )
            found.update(own.encode())
            self.has_one_shape &= _form_of(image) == first
            if self._has_pairs:
                self._notes.add(number, label)
        return found.hexdigest()
