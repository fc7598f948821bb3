"""Tells which of a layer's calls in a forward pass is under way.

A pass lasts from the outermost entry into the model, or into a module of it, to the return. Hooks
would miss `model.forward(x)`, so for a while each module's `forward` is replaced on the instance.
"""

import functools
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._arguments import is_dense
from .._conv.places import NO_ROWS, Places
from .._conv.strikes import never_compiled
from .._conv.taps import tapping

# Gives the ROWs for a layer's call, from its number and its places.
Aim = Callable[[nn.Module, int, Places], np.ndarray]

_REMEMBERED_CALLS = 4096  # of each layer, between its forward pass and its recomputation
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class _Forward:
    """Stands in for a module's forward, on behalf of any number of Passes."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.replaced = module, vars(module).get("forward")
        self.watchers: list[Passes] = []
        self.__wrapped__ = module.forward  # for those who read its signature

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for passes in tuple(self.watchers):
                stack.enter_context(passes.entering(self.module, (*args, *kwargs.values())))
            if self.replaced is not None:
                return self.replaced(*args, **kwargs)
            return _own_forward(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model has no faults."""
        if self.replaced is not None:
            return functools.partial, (self.replaced,)
        return functools.partial, (_own_forward, self.module)


@contextmanager
def _watching(module: nn.Module, passes: "Passes") -> Iterator[None]:
    current = vars(module).get("forward")
    forward = current if isinstance(current, _Forward) else _Forward(module)
    vars(module)["forward"] = forward
    forward.watchers.append(passes)
    try:
        yield
    finally:
        forward.watchers.remove(passes)
        if not forward.watchers and vars(module).get("forward") is forward:
            del vars(module)["forward"]
            if forward.replaced is not None:
                vars(module)["forward"] = forward.replaced


def _holders(model: nn.Module, layers: Collection[nn.Module]) -> set[nn.Module]:
    """The layers, and every module that holds one under any name."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = {model}
    for name, module in modules.items():
        if module in layers:
            while name:
                found.add(modules[name])
                name = name.rpartition(".")[0]
    return found


def bits_of(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def _fingerprint(arguments: tuple[Any, ...]) -> Tensor | None:
    """The sum of the input's bits, which stays on its device."""
    input = next((item for item in arguments if isinstance(item, Tensor)), None)
    if input is None or not is_dense(input):
        return None
    return bits_of(input.detach()).sum()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.is_recomputation = self.may_be_recomputed = False
        self.counts: Counter[nn.Module] = Counter()
        self.under_way: dict[nn.Module, int] = {}  # the calls that have not yet had their faults


class Passes:
    """Asks `aim` for the faults of each call of the layers.

    Args:
        finished: gets the number of each layer's calls, after each whole pass of the model.
        numbered: the layers whose faults differ from call to call; by default, all. When
            checkpointing repeats a call of any other, `aim` is told that it is call 0.
    """

    def __init__(
        self,
        caller: str,
        model: nn.Module,
        layers: Collection[nn.Module],
        aim: Aim,
        finished: Callable[[Counter[nn.Module]], None] | None = None,
        numbered: Collection[nn.Module] | None = None,
    ) -> None:
        self.caller, self.model, self.layers = caller, model, layers
        self.aim, self.finished = aim, finished
        self.numbered = layers if numbered is None else numbered
        self.has_run = False
        self._thread = _Thread()
        self._history: dict[nn.Module, deque[tuple[int, Tensor]]] = {}
        self._repeated: set[nn.Module] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in _holders(self.model, self.layers):
                if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
                    raise ValueError(
                        f"{self.caller}: the model is a DataParallel over {module.device_ids}, but "
                        "one on a single device is expected: pass and call its `module`"
                    )
                stack.enter_context(_watching(module, self))
            for layer in self.layers:
                source = functools.partial(self._rows, layer)
                stack.enter_context(tapping(layer, source))  # type: ignore[arg-type]
            yield

    def _rows(self, layer: nn.Module, places: Places) -> np.ndarray:
        """Only the first convolution in a layer's call takes faults."""
        call = self._thread.under_way.pop(layer, None)
        return NO_ROWS if call is None else self.aim(layer, call, places)

    @contextmanager
    def entering(self, module: nn.Module, arguments: tuple[Any, ...]) -> Iterator[None]:
        thread, is_model = self._thread, module is self.model
        if not thread.depth:
            in_backward = torch._C._current_graph_task_id() != -1
            thread.counts = Counter()
            thread.is_recomputation = in_backward and not is_model
            thread.may_be_recomputed = torch.is_grad_enabled() or not is_model
        if module in self.layers:
            thread.under_way[module] = self._number(module, arguments)
        thread.depth += 1
        try:
            yield
        finally:
            thread.depth -= 1
            thread.under_way.pop(module, None)
        self.has_run = True
        if is_model and not thread.depth and self.finished is not None:
            self.finished(thread.counts)

    def _number(self, layer: nn.Module, arguments: tuple[Any, ...]) -> int:
        thread = self._thread
        if thread.is_recomputation:
            return self._recall(layer, arguments) if layer in self._repeated else 0
        call = thread.counts[layer]
        thread.counts[layer] += 1
        if layer not in self.numbered:
            return call
        if call:
            self._repeated.add(layer)
        if thread.may_be_recomputed and (mark := _fingerprint(arguments)) is not None:
            history = self._history.setdefault(layer, deque(maxlen=_REMEMBERED_CALLS))
            history.append((call, mark))
        return call

    def _recall(self, layer: nn.Module, arguments: tuple[Any, ...]) -> int:
        """Checkpointing repeats a pass in pieces, last first. A call is known by its input."""
        history, mark = self._history.get(layer), _fingerprint(arguments)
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
