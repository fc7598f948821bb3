"""Keeps faults right under activation checkpointing, which reruns layers in the backward pass."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from .._core import torch_private
from .._core.arguments import is_dense
from .._core.models import tensors_in

_REMEMBERED_CALLS = 4096  # of each layer, between its forward pass and its recomputation
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_in_backward() -> bool:
    return torch_private.graph_task_id() != -1


def is_checkpointed() -> bool:
    """Returns whether the backward pass may run the current code again."""
    hooks = torch_private.saved_tensors_hooks(True)
    if hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__:
        return True
    # The reentrant kind is an autograd.Function, whose forward has both modes of autograd off.
    is_on = torch.is_grad_enabled() or torch_private.is_forward_grad_enabled()
    return not is_on and not torch.is_inference_mode_enabled()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[None] = []
        self.was_multithreaded = True


_thread = _Thread()


@contextmanager
def backward_in_this_thread() -> Iterator[None]:
    """Makes autograd run backward passes in this thread until the block ends.

    Otherwise a GPU's part would run on a worker thread, which does not see this thread's faults.
    Each thread has its own setting, and its blocks may end in any order.
    """
    blocks = _thread.blocks
    if not blocks:
        _thread.was_multithreaded = torch.autograd.is_multithreading_enabled()
    blocks.append(None)
    torch.autograd.set_multithreading_enabled(False)
    try:
        yield
    finally:
        blocks.pop()
        if not blocks and blocks is _thread.blocks:
            torch.autograd.set_multithreading_enabled(_thread.was_multithreaded)


class Deadline:
    """Refuses the backward pass of a checkpointed forward pass, once the faults are gone."""

    def __init__(self, caller: str) -> None:
        self.caller, self.has_passed = caller, False
        self._waiting: list[Tensor] = []

    def watch(self, output: Any) -> None:
        """Guards the backward pass from `output`, starting at the next pass or the block's end.

        It cannot start now, since a reentrant checkpoint around the whole pass gives `output` its
        `grad_fn` only after the pass has returned.
        """
        self._hook_waiting()
        self._waiting = tensors_in(output)

    def expire(self) -> None:
        self._hook_waiting()
        self.has_passed = True

    def _hook_waiting(self) -> None:
        for tensor in self._waiting:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(self._check)
        self._waiting = []

    def _check(self, _: Any) -> None:
        if self.has_passed:
            raise RuntimeError(
                f"{self.caller}: the block has ended, so checkpointing would run the layers again "
                "without their faults. Call backward inside the block."
            )


def bits_of(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def _fingerprint(arguments: tuple[Any, ...]) -> Tensor | None:
    """Returns the sum of the input's bit patterns, on the input's device."""
    input = next((item for item in arguments if isinstance(item, Tensor)), None)
    if input is None or not is_dense(input):
        return None
    return bits_of(input.detach()).sum()


class History:
    """Recognises by its input which of a layer's calls checkpointing is repeating.

    Counting would not do, since checkpointing repeats a pass in pieces, the last piece first.
    """

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self._calls: dict[nn.Module, deque[tuple[int, Tensor]]] = {}
        self._repeated: set[nn.Module] = set()

    def note(self, layer: nn.Module, call: int, arguments: tuple[Any, ...]) -> None:
        if call:
            self._repeated.add(layer)
        if (mark := _fingerprint(arguments)) is not None:
            self._calls.setdefault(layer, deque(maxlen=_REMEMBERED_CALLS)).append((call, mark))

    def recall(self, layer: nn.Module, arguments: tuple[Any, ...]) -> int:
        if layer not in self._repeated:
            return 0
        history, mark = self._calls.get(layer), _fingerprint(arguments)
        found = set()
        if history and mark is not None:
            calls, marks = zip(*history, strict=True)
            same = (torch.stack(marks) == mark).tolist()
            found = {call for call, is_same in zip(calls, same, strict=True) if is_same}
        if len(found) != 1:
            which = f"that of each of its calls {sorted(found)}" if found else "that of no call"
            raise RuntimeError(
                f"{self.caller}: checkpointing runs {layer!r} again, but its input is {which}, so "
                "its faults are not known"
            )
        return found.pop()
