"""The module that takes the place of a converted region."""

from typing import Any

from torch import Tensor, fx, nn

from .._core.stored import Versioned, stored_as
from ._code import Code


@stored_as("Program")
class Program(Versioned, nn.Module):
    """Runs a graph. `attributes` holds the modules and tensors that it names, by their paths."""

    def __init__(self, graph: fx.Graph, attributes: dict[str, Any]) -> None:
        super().__init__()
        self._code = Code(graph)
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
