"""Digests by which a results file knows its model and data. They are the same on every device."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...int8._prepared import PreparedLayer
from .._structures import copy_of, tensors_of
from .._subject import Subject
from ..protections import has_checksums
from ._definitions import Description
from ._recording import Recording

_SLAB = 1 << 24  # bytes
_ODD = 0x2545F4914F6CDD1D


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensor's bytes in row-major order, with no large copy."""
    tensor = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    if tensor.nbytes > _SLAB:
        rows = _SLAB * len(tensor) // tensor.nbytes
        for part in tensor.split(rows) if rows else tensor:
            yield from _pieces(part)
    elif tensor.numel() > 0:
        # contiguous() leaves the stride of a single element alone, which view() refuses.
        yield tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _slabs(tensors: list[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Small tensors are joined, since a model has hundreds and each would cost several kernels."""

    def joined() -> Tensor:
        padding = torch.zeros(8 - size % 8, dtype=torch.uint8, device=device)
        return torch.cat([*held, padding]).view(torch.int64)

    held: list[Tensor] = []
    size = 0
    for piece in (piece for tensor in tensors for piece in _pieces(tensor)):
        if size + len(piece) > _SLAB:
            yield joined()
            held, size = [], 0
        held.append(piece.to(device))
        size += len(piece)
    yield joined()


def digest(tensors: Iterable[Tensor], device: torch.device, *notes: object) -> str:
    """Sums that wrap are exact in any order, so `device` reduces the bytes, and the host hashes."""
    tensors = list(tensors)
    sums = []
    for words in _slabs(tensors, device):
        weights = torch.arange(1, 2 * len(words), 2, device=device).mul_(_ODD)
        words.add_(weights).mul_(weights)
        # In the first sum alone, two changes of a word's top bit would cancel.
        sums += [words.sum(), (words >> 32).mul_(words).sum()]
    forms = [(str(tensor.dtype), list(tensor.shape)) for tensor in tensors]
    return hashlib.sha256(repr((notes, forms, torch.stack(sums).tolist())).encode()).hexdigest()


def of_model(subject: Subject, example: Any) -> dict[str, str]:
    """Returns the digests of its "weights", and of its "code": what it does to `example`."""
    model, device = subject.model, tensors_of(example)[0].device
    if has_checksums(model):  # They make their filters in their first pass.
        subject(copy_of(example))
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    known, scripts = list(state.items()), []
    for name, module in model.named_modules():
        if isinstance(module, PreparedLayer) and module.prepared is not None:
            known.append((name, module.prepared))  # Each device packs the weights its own way.
        elif isinstance(module, torch.jit.ScriptModule):
            scripts.append(getattr(module, "code", None))
    weights = digest(state.values(), device, *state)
    run = Recording(subject, copy_of(example), known=known)
    code = digest(run.constants, device, *run.steps, *scripts)
    return {"weights": weights, "code": code}


def of_critical(function: Callable[..., Any], clean: Any, device: torch.device) -> str:
    run = Recording(function, copy_of(clean), copy_of(clean))
    # The recording misses whatever is done in NumPy or in Python.
    code = getattr(function, "__code__", None)
    numbers = [c for c in code.co_consts if isinstance(c, (int, float))] if code else []
    return digest(run.constants, device, *run.steps, code and code.co_names, numbers)


class Definition:
    """Digests a model's or a function's Description, leaving out whatever `call` writes.

    `is_a_copy` says that nobody else holds `root`. The `caller` of a model is described with it.
    """

    def __init__(
        self,
        root: Any,
        call: Callable[[], Any],
        device: torch.device,
        *,
        is_a_copy: bool,
        caller: Any = None,
    ) -> None:
        self._root, self._call, self._device, self._is_a_copy = root, call, device, is_a_copy
        self._caller, self._may_keep_notes = {"caller": caller} if caller else {}, False
        self._latest = ""
        self._before_trials: dict[str, str] = {}  # for each digest that trials have led to

    def digest(self) -> str:
        if self._may_keep_notes or not self._is_a_copy or not self._latest:
            found = self._current()
            self._latest = self._before_trials.get(found, found)
        return self._latest

    def forgive_changes(self) -> None:
        """Keeps the digest as it was, whatever trials have written, such as a count of NaNs."""
        if self._may_keep_notes:
            with contextlib.suppress(Exception):  # Whatever has stopped the trials is raised.
                self._before_trials[self._current()] = self._latest

    def _current(self) -> str:
        if not self._may_keep_notes:
            first = self._described()
            labels, self._may_keep_notes = first.labels, first.may_keep_notes
        if self._may_keep_notes:
            self._call()  # It fills any cache.
            first = self._described()
            self._call()
            labels = first.without_changes(self._described())
        return hashlib.sha256(repr(sorted(map(repr, labels.items()))).encode()).hexdigest()

    def _described(self) -> Description:
        state = self._root.state_dict(keep_vars=True) if isinstance(self._root, nn.Module) else {}
        known = {id(value) for value in state.values()}
        others = {name: value for name, value in state.items() if not isinstance(value, Tensor)}
        return Description(self._root, others | self._caller, known, self._of_tensor)

    def _of_tensor(self, tensor: Tensor) -> str:
        if tensor.is_meta:
            return f"{tensor.dtype} {list(tensor.shape)}"
        return digest([tensor.dequantize() if tensor.is_quantized else tensor], self._device)
