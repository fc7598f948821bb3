"""A program: what a block of a quantized model runs in the place of its Python."""

import ctypes
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from .._core import torch_private
from .._core.stored import Versioned, stored_as
from ._graphs.code import Miss, Parameters, compiled
from ._graphs.graph import Graph
from ._onnx import is_writing_onnx
from ._taping import Taped
from ._watch import Watch

_CHANGED = Miss(-1)


@torch_private.constant_when_compiled
def _is_quiet_at(address: int) -> bool:
    """torch.compile calls this once, as it looks for a module's hooks once. It takes no module."""
    module = ctypes.cast(address, ctypes.py_object).value  # The caller holds the module.
    return bool(module._program.watch.is_quiet(module))


@stored_as("BlockProgram")
class Program(Versioned):
    """Gives a block's output, or a Miss if the call or the block is unlike the recorded one."""

    watch: Watch
    _taped: Callable[..., Any] | None = None  # It is made for the first eager call.

    def __init__(self, graph: Graph, parameters: Parameters) -> None:
        self.graph, self.parameters = graph, parameters
        self._run = compiled(graph, parameters)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_dynamo_compiling()
        if not (_is_quiet_at(id(module)) if is_compiling else self.watch.is_quiet(module)):
            return _CHANGED
        run = self._run if is_compiling else self._function(args)
        return run(module, self.parameters.bind(args, kwargs))

    def _function(self, args: Any) -> Callable[..., Any]:
        if args and isinstance(args[0], fx.Proxy):
            return compiled(self.graph, self.parameters, (), "fx")
        if is_writing_onnx():
            return compiled(self.graph, self.parameters, (), "onnx")
        if self._taped is None:
            self._taped = compiled(self.graph, self.parameters, wrap=Taped)
        return self._taped

    def __getstate__(self) -> dict[str, Any]:
        """The graph is pickled as JSON, and the 8-bit layers that it calls beside it."""
        graph, state = self.graph, super().__getstate__()
        calls = [node for node in graph.nodes if node.op == "call"]
        layers = {node.number: node.target for node in calls if not isinstance(node.target, str)}
        nodes = [replace(n, target=None) if n.number in layers else n for n in graph.nodes]
        state = {name: value for name, value in state.items() if name not in ("_run", "_taped")}
        text = json.dumps(replace(graph, nodes=nodes).to_plain())
        return state | {"graph": text, "layers": layers, "parameters": tuple(self.parameters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        layers, graph = vars(self).pop("layers"), Graph.from_plain(json.loads(state["graph"]))
        for node in graph.nodes:
            node.target = layers.get(node.number, node.target)
        self.__init__(graph, Parameters(*state["parameters"]))  # type: ignore[misc]
