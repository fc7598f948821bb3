"""A graph as a Python function, which is pickled as a plain list of the graph's nodes.

torch.fx.GraphModule is pickled as source, and traces that source again when it is unpickled, with
a tracer that knows nothing of changes in place.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import fx

from .._core.stored import Versioned, stored_as
from .._graph.operations import function_of

# A function's own module is often private, so it is looked for in these.
_PUBLIC_MODULES = (
    *("torch", "torch.nn.functional", "torch.fft", "torch.linalg", "torch.special"),
    *("operator", "math", "builtins"),
)


def _public_path(function: Any) -> Any:
    """Returns the path of a function of torch's or Python's, and any other function as it is."""
    if str(getattr(function, "__module__", "")).startswith("torch._ops"):
        return f"torch:ops.{function}"
    for module in _PUBLIC_MODULES if callable(function) else ():
        for name, value in vars(pkgutil.resolve_name(module)).copy().items():
            if value is function and not name.startswith("_"):
                return f"{module}:{name}"
    return function


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Copies nested tuples, lists and slices as Python's own, and converts all else in them."""
    if isinstance(value, slice):
        return slice(*_mapped((value.start, value.stop, value.step), convert))
    if not isinstance(value, (tuple, list)):
        return convert(value)
    items = [_mapped(item, convert) for item in value]
    if hasattr(value, "_fields"):
        return type(value)(*items)
    return tuple(items) if isinstance(value, tuple) else items


def _packed(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, dict):
        return {"dict": _mapped(list(value.items()), _packed)}
    # fx writes a number as its repr, which for NumPy's names a module that the code lacks.
    return value.item() if isinstance(value, np.generic) else value


@stored_as("Graph")
class Code(Versioned):
    """`function(module, *inputs)` runs the graph. `module` holds whatever the graph names."""

    function: Callable[..., Any]

    def __init__(self, graph: fx.Graph) -> None:
        self.nodes = [
            {
                "name": node.name,
                "op": node.op,
                "target": _public_path(function_of(node)),
                "args": _mapped(node.args, _packed),
                "kwargs": _packed(node.kwargs),
                "is_wrapped": node.meta.get("is_wrapped", False),  # by torch.fx.wrap
            }
            for node in graph.nodes
        ]
        self._compile()

    def _compile(self) -> None:
        def unpacked(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            return (
                made[value["node"]] if "node" in value else dict(_mapped(value["dict"], unpacked))
            )

        graph = fx.Graph()
        made: dict[str, fx.Node] = {}
        for node in self.nodes:
            target = node["target"]
            if node["op"] == "call_function" and isinstance(target, str):
                target = pkgutil.resolve_name(target)
            args, kwargs = _mapped(node["args"], unpacked), unpacked(node["kwargs"])
            made[node["name"]] = graph.create_node(node["op"], target, args, kwargs, node["name"])
            made[node["name"]].meta["is_wrapped"] = node["is_wrapped"]
        code = graph.python_code("self")
        names = dict(code.globals)
        exec(compile(code.src, "<quantized model>", "exec"), names)
        self.function = names["forward"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "function"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._compile()
