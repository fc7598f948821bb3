"""Finds the regions of a model: the outermost modules that a graph can stand for.

Usually that is the whole model. A module that cannot be recorded is closed: it keeps its Python, a
graph calls it as one node, and the modules that it calls are tried in turn.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .._graphs.graph import is_within, joined
from .._inputs import Batch
from .recorder import Recorder, Recording
from .state import States, forget_symbols

_KEEPS_STATE = "it keeps state from call to call"


@contextmanager
def intercepting(name: str, functions: dict[nn.Module, Any]) -> Iterator[None]:
    """Puts `function(module, original, args, kwargs)` in the place of a method of each module.

    `name` is "forward", or "_compiled_call_impl", which `Module.__call__` prefers to the hooks.
    """

    def replacement(module: nn.Module) -> Any:
        original = module.forward if name == "forward" else module._call_impl

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return functions[module](module, original, args, kwargs)

        return method

    before = {module: vars(module)[name] for module in functions if name in vars(module)}
    for module in functions:
        vars(module)[name] = replacement(module)
    try:
        yield
    finally:
        for module in functions:
            del vars(module)[name]
        for module, method in before.items():
            vars(module)[name] = method


@dataclass
class Regions:
    """`closed` and `kept` give a reason for each path. A kept module stays as it is, throughout."""

    model: nn.Module
    kept: dict[str, str]
    closed: dict[str, str] = field(default_factory=dict)
    recordings: dict[str, Recording] = field(default_factory=dict)
    inspected: set[str] = field(default_factory=set)

    def is_kept(self, path: str) -> bool:
        return any(is_within(path, outer) for outer in self.kept)

    def close(self, reasons: dict[str, str]) -> None:
        """A module that has several paths is closed under its first."""
        firsts = {module: path for path, module in self.model.named_modules()}
        self.closed |= {firsts[self.model.get_submodule(k)]: v for k, v in reasons.items()}

    def record(self, run: Batch) -> None:
        """Records until no further module has to be closed."""
        for path, module in self.model.named_modules():
            if "forward" in vars(module) and not self.is_kept(path):
                self.closed.setdefault(path, "its forward has been replaced")
        while True:
            count = len(self.closed)
            recording = _Pass(self)
            try:
                recording.run(run)
            except Exception:
                if len(self.closed) == count:
                    raise
            if len(self.closed) == count:
                self.recordings = {path: recording.recordings[path] for path in recording.started}
                return

    @contextmanager
    def closing_those_with_state(self) -> Iterator[None]:
        """Closes each module whose attributes change within the block."""
        states = States(self.model)
        yield
        for path, module in self.model.named_modules():
            if states.has_changed(module):
                self.closed.setdefault(path, _KEEPS_STATE)


class _Pass:
    def __init__(self, regions: Regions) -> None:
        self.regions, self.recordings = regions, dict[str, Recording]()
        self.paths = {module: path for path, module in regions.model.named_modules()}
        self.aliases: dict[nn.Module, list[str]] = defaultdict(list)
        for path, module in regions.model.named_modules(remove_duplicate=False):
            self.aliases[module].append(path)
        self.states = States(regions.model)
        self.recorder: Recorder | None = None
        self.started: dict[str, None] = {}  # the regions, in the order of their calls
        self.callers: list[str] = []
        self.stored: dict[int, list[str]] = {}
        self.held: list[Tensor] = []  # so that no other tensor takes one of their ids
        for module, path in self.paths.items():
            for name, value in (vars(module) | module._parameters | module._buffers).items():
                if isinstance(value, Tensor) and regions.closed.get(path) != _KEEPS_STATE:
                    self.stored.setdefault(id(value), []).append(joined(path, name))
                    self.held.append(value)

    def run(self, run: Batch) -> None:
        regions = self.regions
        apart, entered = {}, {}
        for module, path in self.paths.items():
            is_closed = path in regions.closed or regions.is_kept(path)
            is_hidden = regions.is_kept(path) and path not in regions.kept
            if not is_hidden and (is_closed or module._forward_hooks or module._forward_pre_hooks):
                apart[module] = self._call
            if not is_closed:
                entered[module] = self._enter
        try:
            with intercepting("_compiled_call_impl", apart), intercepting("forward", entered):
                run(regions.model)
            for module, path in self.paths.items():
                if not regions.is_kept(path) and self.states.has_changed(module):
                    for outer in self.paths.values():
                        if is_within(path, outer):
                            self._refuse(outer, _KEEPS_STATE)
        finally:
            for module in self.paths:
                forget_symbols(module)

    def _refuse(self, path: str, reason: str) -> None:
        self.regions.closed.setdefault(self.paths[self.regions.model.get_submodule(path)], reason)

    def _path_of(self, module: nn.Module) -> str:
        """Blocks often share one activation. Each knows it by a path of its own."""
        paths = self.aliases[module]
        if len(paths) > 1 and self.callers and not [*module.parameters(), *module.buffers()]:
            return next((path for path in paths if is_within(path, self.callers[-1])), paths[0])
        return paths[0]

    @contextmanager
    def _calling(self, module: nn.Module) -> Iterator[None]:
        path = self._path_of(module)
        if self.states.has_changed(module) and self.callers:
            self._refuse(self.callers[-1], "it sets an attribute of a module that it calls")
        self.callers.append(path)
        try:
            yield
        finally:
            self.callers.pop()
        if self.states.has_changed(module):
            self._refuse(path, _KEEPS_STATE)

    def _call(self, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        def unrecorded(*args: Any, **kwargs: Any) -> Any:
            outer, self.recorder = self.recorder, None
            try:
                with self._calling(module):
                    return call(*args, **kwargs)
            finally:
                self.recorder = outer

        if self.recorder is None:
            return unrecorded(*args, **kwargs)
        return self.recorder.call(self._path_of(module), unrecorded, args, kwargs)

    def _enter(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        path, count = self._path_of(module), len(self.regions.closed)
        try:
            with self._calling(module):
                if self.recorder is not None:
                    return self.recorder.inline(path, forward, args, kwargs)
                return self._start(path, forward, args, kwargs)
        except Exception as error:
            if len(self.regions.closed) == count:
                self._refuse(path, f"it fails when it is recorded: {str(error).splitlines()[:1]}")
            raise

    def _start(self, path: str, forward: Any, args: Any, kwargs: Any) -> Any:
        """A region that is called again is recorded again, to find what else must be closed."""
        recorder = self.recorder = Recorder(self.stored, self._refuse)
        self.started.setdefault(path)
        try:
            output, recording = recorder.record(path, forward, args, kwargs)
        finally:
            self.recorder = None
        self.recordings.setdefault(path, recording)
        self.regions.inspected |= recorder.inspected
        return output
