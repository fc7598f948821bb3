"""Finds the modules whose graphs compute something else than they do.

A proxy fails a test such as `isinstance(x, Tensor)`, and a trace freezes the state that a forward
keeps in Python and any random tensor that it makes without a proxy.
"""

from typing import Any

from torch import Tensor, fx, nn

from .._core import torch_private
from .._graph.tracer import Untraceable, is_leaf
from .._graph.tracing import trace
from ._regions import Arities
from ._report import relative_error

# Past this, two runs differ by more than the order of a sum explains.
_SAME = 2e-3


def differ(found: Any, expected: Any) -> bool:
    try:
        return (
            relative_error(*torch_private.tree_map_only(Tensor, Tensor.float, (found, expected)))
            > _SAME
        )
    except (AttributeError, RuntimeError, ValueError):  # Their structures or shapes differ.
        return True


def _copied(values: Any) -> Any:
    return torch_private.tree_map_only(Tensor, Tensor.clone, values)


def close_unfaithful(
    model: nn.Module, sample: Tensor, arities: Arities, closed: dict[nn.Module, str]
) -> None:
    """Adds each such module to `closed`. Inner ones go first, so that their callers stay open."""
    inputs: dict[nn.Module, Any] = {}
    outputs: dict[nn.Module, Any] = {}

    def before(module: nn.Module, arguments: Any) -> None:
        inputs.setdefault(module, _copied(arguments))

    def after(module: nn.Module, arguments: Any, output: Any) -> None:
        outputs.setdefault(module, _copied(output))

    watched = [m for m, arity in arities.items() if arity and m not in closed and not is_leaf(m)]
    handles = [module.register_forward_pre_hook(before) for module in watched]
    handles += [module.register_forward_hook(after) for module in watched]
    model(sample.clone())
    for handle in handles:
        handle.remove()

    for module, expected in outputs.items():
        try:
            graph = trace(module, len(inputs[module]), closed)
        except Untraceable:
            continue
        if not _gives(module, graph, inputs[module], expected):
            closed[module] = "its trace computes something else than its forward"


def _gives(module: nn.Module, graph: fx.Graph, inputs: Any, expected: Any) -> bool:
    """Whether the graph gives `expected`. A graph that is random cannot be judged, and passes."""
    try:
        first, second = (
            fx.Interpreter(module, graph=graph).run(*_copied(inputs)) for _ in range(2)
        )
    except Exception:  # The path that the trace took may suit no real input.
        return False
    return not differ(first, expected) or differ(first, second)
