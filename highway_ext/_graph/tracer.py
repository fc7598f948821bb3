"""A torch.fx tracer that leaves other threads' models alone.

fx's own `trace` patches `nn.Module` and sets a flag for the whole process, so a model that runs on
another thread meanwhile fails. This one intercepts only the modules that it is given, which must be
a private copy.
"""

import inspect
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from .._core import torch_private
from . import in_place
from .marks import Leaf
from .operations import is_known_layer

# A trace patches the functions of `math` and those under `fx.wrap`, so that they record a call with
# a proxy. This lock stops two traces from undoing each other's patches.
_replacing = threading.RLock()


class Untraceable(Exception):
    """Says why a trace failed. `culprit` is the innermost module whose forward was running."""

    def __init__(self, culprit: nn.Module, cause: Exception) -> None:
        super().__init__(str(cause).split("\n")[0].split(". ")[0] or type(cause).__name__)
        self.culprit = culprit


def is_torch_layer(module: nn.Module) -> bool:
    """Whether the module's class is one of torch.nn's own, other than Sequential."""
    return fx.Tracer.is_leaf_module(None, module, "")  # type: ignore[arg-type]


def is_leaf(module: nn.Module) -> bool:
    """Whether a graph calls the module as one layer, unless its tracer is given another rule."""
    return isinstance(module, Leaf) or is_known_layer(module) or is_torch_layer(module)


class _Proxy(fx.Proxy):
    """Records `a += b` as such. fx would record `a + b`, which other names for `a` do not see."""

    def _record(self, function: Callable[..., Any], other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    def __iadd__(self, other: Any) -> fx.Proxy:
        return self._record(in_place.add, other)

    def __isub__(self, other: Any) -> fx.Proxy:
        return self._record(in_place.sub, other)

    def __imul__(self, other: Any) -> fx.Proxy:
        return self._record(in_place.mul, other)

    def __itruediv__(self, other: Any) -> fx.Proxy:
        return self._record(in_place.div, other)


class _Parameters(dict[str, Any]):
    """Stands in for a module's table of parameters, so that `module.weight` is a proxy."""

    def __init__(self, table: dict[str, Any], proxy_of: Callable[[str, Any], Any]) -> None:
        super().__init__(table)
        self._proxy_of = proxy_of

    def __getitem__(self, name: str) -> Any:
        return self._proxy_of(name, super().__getitem__(name))


class Tracer(fx.Tracer):
    """Traces `root`. The graph calls a module without entering it if `stops_at` says so."""

    def __init__(self, root: nn.Module, stops_at: Callable[[nn.Module], bool]) -> None:
        with _replacing:  # fx's constructor reads `math`, which another trace may have patched.
            super().__init__()
        self.root, self._stops_at, self.graph = root, stops_at, fx.Graph()
        self.submodule_paths = {module: path for path, module in root.named_modules()}
        self.tensor_attrs = {
            value: f"{path}.{name}" if path else name
            for path, module in root.named_modules(remove_duplicate=False)
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }
        self._patcher = torch_private.Patcher()
        self._proxy_of = partial(self.getattr, parameter_proxy_cache={})

    def run(self, arity: int) -> fx.Graph:
        """Traces a call with `arity` tensors, so that any other argument keeps its default."""
        names = list(inspect.signature(self.root.forward).parameters)
        if len(names) < arity:
            names = [f"input_{i}" for i in range(arity)]
        inputs = [self.create_proxy("placeholder", name, (), {}) for name in names[:arity]]
        forward = type(self.root).forward
        with _replacing, self._patcher, ExitStack() as stack:
            torch_private.patch_wrapped_functions(self._patcher)
            self._record_math_in(forward.__globals__)
            self._record_math_in(vars(math))
            for module in self.root.modules():
                stack.enter_context(self._intercepting(module))
            output = self.create_arg(forward(self.root, *inputs))
        self.create_node("output", "output", (output,), {})
        return self.graph

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return self._stops_at(m)

    def _record_math_in(self, names: dict[str, Any]) -> None:
        torch_private.autowrap(self._patcher, names, self._autowrap_function_ids)

    @contextmanager
    def _intercepting(self, module: nn.Module) -> Iterator[None]:
        attributes, parameters = vars(module), module._parameters
        attributes["_parameters"] = _Parameters(parameters, self._proxy_of)
        # `Module.__call__` prefers this to the hooks and the forward.
        attributes["_compiled_call_impl"] = partial(self._call, module)
        try:
            yield
        finally:
            attributes["_parameters"] = parameters
            del attributes["_compiled_call_impl"]

    def _call(self, module: nn.Module, /, *arguments: Any, **options: Any) -> Any:
        self._record_math_in(getattr(module.forward, "__globals__", {}))
        try:
            return self.call_module(module, module._call_impl, arguments, options)
        except Untraceable:
            raise
        except Exception as error:
            raise Untraceable(module, error) from error
