"""Tells which of a layer's calls in a forward pass is under way.

A pass lasts from the outermost entry into the model, or into a module of it, to the return. Hooks
would miss `model.forward(x)`, so for a while each module's `forward` is replaced on the instance.
To any other thread, the replacement is the module's own forward.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._core.torch_private import never_compiled
from .._sites.forwards import Forward
from .._sites.protocol import OffersSites
from ..conv._instrument import uncalled_layers
from ..conv._subclasses import forward_on_our_kernel
from ._attachments import Attachment
from ._hooks import hooked, source_of
from ._own_kernels import corrupted, parameter_places, run_on_own_kernels
from ._parameters import substituting
from ._places import NO_ROWS, Places
from ._recomputation import (
    Deadline,
    History,
    backward_in_this_thread,
    bits_of,
    is_checkpointed,
    is_in_backward,
)
from .targets import has_kind

__all__ = ["Passes", "When", "bits_of"]


class When(NamedTuple):
    forward: int  # the pass, within the block
    call: int | None  # the layer's, within the pass; None when other code reads its parameter

    def matches(self, forward: int | None, call: int | None) -> bool:
        return forward in (None, self.forward) and call in (None, self.call)


# Given a layer, which call it is making and that call's Places, it returns the ROWs that strike.
Aim = Callable[[nn.Module, When, Places], np.ndarray]


class _Watched(Attachment, Forward):
    """Stands in for a module's forward. A thread's entries are the Passes that watch the module."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.thread.entries:
            return self._call_watched(args, kwargs)
        return Forward.__call__(self, *args, **kwargs)

    @never_compiled
    def _call_watched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, watchers = self.module, tuple(self.thread.entries)
        aiming = [each for each in watchers if module in each.layers]
        if not aiming or isinstance(module, OffersSites):
            run = functools.partial(Forward.__call__, self, *args, **kwargs)
        elif has_kind(module) and not any(module in each.uninstrumented for each in aiming):
            run = functools.partial(forward_on_our_kernel, module, self.replaced, args, kwargs)
        else:
            run = functools.partial(run_on_own_kernels, self, args, kwargs, source_of(module))
        for passes in watchers:
            run = functools.partial(passes.enter, module, (*args, *kwargs.values()), run)
        return run()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model has no faults."""
        return Forward, (self.module, self.replaced)


def _holders(model: nn.Module, layers: Collection[nn.Module]) -> set[nn.Module]:
    """Returns the layers, and every module that holds one of them under any name."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found = {model}
    for name, module in modules.items():
        if module in layers:
            while name:
                found.add(modules[name])
                name = name.rpartition(".")[0]
    return found


class Passes:
    """Asks `aim` for the faults of each call of the layers, in the thread that installs it.

    Args:
        layers: a plain Conv2d or Linear among them runs on our convolution, in that thread.
        finished: gets the number of each layer's calls, after each whole pass of the model.
        numbered: the layers whose faults differ from call to call; by default, all. When
            checkpointing repeats a call of any other, `aim` is told that it is call 0.
        by_pass: the layers whose faults differ from pass to pass. For any other, the number of the
            pass that `aim` is told means nothing.
        read: the layers whose parameters take faults also when other code reads them.
        own_kernels: leave a plain Conv2d or Linear on its own kernels.
    """

    def __init__(
        self,
        caller: str,
        model: nn.Module,
        layers: Collection[nn.Module],
        aim: Aim,
        finished: Callable[[Counter[nn.Module]], None] | None = None,
        numbered: Collection[nn.Module] | None = None,
        *,
        by_pass: Collection[nn.Module] = (),
        read: Collection[nn.Module] = (),
        own_kernels: bool = False,
    ) -> None:
        self.caller, self.model, self.layers = caller, model, layers
        self.aim, self.finished = aim, finished
        self.numbered = layers if numbered is None else numbered
        self.by_pass, self.read = by_pass, read
        self.uninstrumented = set(layers) if own_kernels else set()
        if not own_kernels and any(has_kind(m) and not isinstance(m, OffersSites) for m in layers):
            self.uninstrumented = uncalled_layers(model)  # `instrument` leaves them too.
        self.has_run = False
        self.count = 0  # of the passes that have begun
        self.inside: list[nn.Module] = []  # the modules whose calls are under way, outermost first
        self._pass_history = History(caller)
        self._was_read: set[nn.Module] = set()  # in any forward pass
        self._history, self._deadline = History(caller), Deadline(caller)
        self._called: set[nn.Module] = set()  # in any forward pass
        # The rest describes the pass that is under way.
        self._in_backward = self._is_whole = self._may_be_recomputed = self._is_checkpointed = False
        self._counts: Counter[nn.Module] = Counter()
        self._under_way: dict[nn.Module, When] = {}  # the calls that have not yet had their faults

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(backward_in_this_thread())
            # A pass may begin at any module, so counting them takes a watch on all.
            watched = self.model.modules() if self.by_pass else _holders(self.model, self.layers)
            for module in watched:
                if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
                    raise ValueError(
                        f"{self.caller}: the model is a DataParallel over {module.device_ids}, but "
                        "one on a single device is expected: pass and call its `module`"
                    )
                stack.enter_context(_Watched.holding(module, "forward", self))
            for layer in self.layers:
                source = functools.partial(self._rows, layer)
                stack.enter_context(hooked(layer, source))
            for layer in self.read:
                stack.enter_context(substituting(layer, functools.partial(self._read, layer)))
            self._deadline = Deadline(self.caller)
            stack.callback(self._deadline.expire)
            yield

    def _rows(self, layer: nn.Module, places: Places) -> np.ndarray:
        """Only the first convolution in a layer's call takes faults."""
        when = self._under_way.get(layer) if places.is_part else self._under_way.pop(layer, None)
        return NO_ROWS if when is None else self.aim(layer, when, places)

    def _read(self, layer: nn.Module, name: str, tensor: Tensor) -> Tensor:
        """Returns what a pass gets when it reads the parameter without calling its layer."""
        in_backward = is_in_backward()
        is_due = layer in self._was_read if in_backward else bool(self.inside)
        if not is_due or layer in self.inside:
            return tensor
        if in_backward and layer in self.by_pass:
            raise RuntimeError(
                f"{self.caller}: checkpointing reads the {name} of {layer!r} again without calling "
                "it, so the forward pass that it repeats is not known"
            )
        if (places := parameter_places(name, tensor, images=None)) is None:
            return tensor
        self._was_read.add(layer)
        return corrupted(tensor, None, self.aim(layer, When(self.count - 1, None), places), places)

    def enter(self, module: nn.Module, arguments: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        """Returns `run()`, the module's forward on those arguments, and counts the call."""
        if not self.inside:
            self._begin(module)
        # A forward pass from before the block had no faults, so its recomputation has none.
        if module in self.layers and (module in self._called or not self._in_backward):
            forward = self._pass_number(module, arguments)
            self._under_way[module] = When(forward, self._number(module, arguments))
        self.inside.append(module)
        try:
            output = run()
        finally:
            self.inside.pop()
            self._under_way.pop(module, None)
        if not self.inside and not self._in_backward:
            self._end(output)
        return output

    def _begin(self, module: nn.Module) -> None:
        torch.autograd.set_multithreading_enabled(False)  # inference_mode(False) turns it on again.
        self._counts, self._is_checkpointed = Counter(), False
        self._in_backward, self._is_whole = is_in_backward(), module is self.model
        self._may_be_recomputed = torch.is_grad_enabled() or not self._is_whole
        self.count += not self._in_backward

    def _end(self, output: Any) -> None:
        self.has_run = True
        if self._is_checkpointed:
            self._deadline.watch(output)
        if self._is_whole and self.finished is not None:
            self.finished(self._counts)

    def _pass_number(self, layer: nn.Module, arguments: tuple[Any, ...]) -> int:
        if layer in self.by_pass and self._in_backward:
            return self._pass_history.recall(layer, arguments)
        if layer in self.by_pass and (torch.is_grad_enabled() or is_checkpointed()):
            self._pass_history.note(layer, self.count - 1, arguments)
        return self.count - 1

    def _number(self, layer: nn.Module, arguments: tuple[Any, ...]) -> int:
        if self._in_backward and not self._is_whole:
            return self._history.recall(layer, arguments)
        call = self._counts[layer]
        self._counts[layer] += 1
        self._called.add(layer)
        self._is_checkpointed = self._is_checkpointed or is_checkpointed()
        if self._may_be_recomputed and layer in self.numbered:
            self._history.note(layer, call, arguments)
        return call
