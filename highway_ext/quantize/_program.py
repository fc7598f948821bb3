"""A module that runs a graph.

torch.fx.GraphModule traces its own code again when it is unpickled, with a tracer that knows
nothing of changes in place. This keeps the code as text.
"""

import importlib
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, fx, nn

from .._core.stored import Versioned, stored_as


@stored_as("Code")
class _Code:
    def __init__(self, source: str, imports: dict[str, str], objects: dict[str, Any]) -> None:
        self._parts = source, imports, objects
        names = objects | {name: importlib.import_module(path) for name, path in imports.items()}
        exec(compile(source, "<quantized model>", "exec"), names)
        self.function: Any = names["forward"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Code, self._parts


def _plain(value: Any) -> Any:
    """fx writes a number as its repr, which for NumPy's names a module that the code lacks."""
    return value.item() if isinstance(value, np.generic) else value


@stored_as("Program")
class Program(Versioned, nn.Module):
    """`attributes` holds the modules and tensors that the graph names, by their dotted paths."""

    _code: _Code

    def __init__(self, graph: fx.Graph, attributes: dict[str, Any]) -> None:
        super().__init__()
        for node in graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _plain)
        code = graph.python_code("self")
        imports = {k: v.__name__ for k, v in code.globals.items() if isinstance(v, ModuleType)}
        objects = {k: v for k, v in code.globals.items() if k not in imports}
        self._code = _Code(code.src, imports, objects)
        for node in graph.nodes:
            if node.op in ("call_module", "get_attr"):
                self._place(node.target, attributes)

    def _place(self, path: str, attributes: dict[str, Any]) -> None:
        owner: nn.Module = self
        names = path.split(".")
        for depth, name in enumerate(names, 1):
            value = attributes.get(".".join(names[:depth]), nn.Module())
            if isinstance(value, nn.Module):
                owner = owner._modules.setdefault(name, value)  # type: ignore[assignment]
            elif hasattr(owner, name):
                return
            elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                owner.register_buffer(name, value)
            else:
                setattr(owner, name, value)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self._code.function(self, *inputs, **named)
