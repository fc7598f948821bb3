"""Runs a float model with its regions' graphs in the place of their Python, to look inside them."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import torch_private
from ._graphs.code import Miss, Parameters, compiled
from ._graphs.graph import Graph
from ._inputs import Batch
from ._measuring import tensors_of
from ._recording.regions import intercepting

# Past this, two runs differ by more than the order of a sum explains.
_SAME = 2e-3
VARIES = "its Python takes another path from call to call"


class Observed(NamedTuple):
    """`observe(number, value)` sees the values in `numbers`, and returns what is to go on."""

    graph: Graph
    numbers: Container[int] = ()
    observe: Callable[[int, Tensor], Tensor] | None = None


@contextmanager
def running(model: nn.Module, graphs: list[Observed]) -> Iterator[set[str]]:
    """Yields a set, to which it adds each module whose graph did not suit a call."""
    missed: set[str] = set()

    def runner(each: Observed, module: nn.Module) -> Any:
        parameters = Parameters.of(module.forward)
        run = compiled(each.graph, parameters, each.numbers)

        def call(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            output = run(module, parameters.bind(args, kwargs), each.observe)
            if not isinstance(output, Miss):
                return output
            missed.add(each.graph.scope_of(output.node).path)
            return forward(*args, **kwargs)

        return call

    modules = [model.get_submodule(each.graph.scope.path) for each in graphs]
    with intercepting("forward", dict(zip(modules, map(runner, graphs, modules), strict=True))):
        yield missed


def differ(found: Any, expected: Any) -> bool:
    ours, theirs = tensors_of(found), tensors_of(expected)
    if type(found) is not type(expected) or [x.shape for x in ours] != [x.shape for x in theirs]:
        return True
    for x, y in zip(ours, theirs, strict=True):
        first, second = (each.to_dense().double().nan_to_num(0, 0, 0) for each in (x, y))
        if x.dtype != y.dtype or torch.dist(first, second) > _SAME * torch.linalg.vector_norm(
            second
        ):
            return True
    return False


def is_faithful(
    module: nn.Module, graph: Graph, forward: Any, args: Any, kwargs: Any
) -> bool | Miss:
    """Whether the graph gives what `forward` does. A random one cannot be judged, and passes."""
    parameters = Parameters.of(forward)
    run = compiled(graph, parameters)

    def copies() -> Any:
        return torch_private.tree_map_only(Tensor, Tensor.clone, (args, kwargs))

    expected = (lambda args, kwargs: forward(*args, **kwargs))(*copies())
    try:
        found = run(module, parameters.bind(*copies()))
    except Exception:
        return False
    if isinstance(found, Miss):
        return found
    return not differ(found, expected) or differ(run(module, parameters.bind(*copies())), found)


def unfaithful(model: nn.Module, graphs: list[Graph], batch: Batch) -> dict[str, str]:
    """Checks every call of each region against its Python. Returns what to close, with reasons."""
    found: dict[str, str] = {}
    by_module = {model.get_submodule(graph.scope.path): graph for graph in graphs}
    checking: list[nn.Module] = []

    def check(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if not checking:
            checking.append(module)
            graph = by_module[module]
            verdict = is_faithful(module, graph, forward, args, kwargs)
            checking.pop()
            if isinstance(verdict, Miss):
                found[graph.scope_of(verdict.node).path] = VARIES
            elif not verdict:
                found[graph.scope.path] = "its graph computes something else than its forward"
        return forward(*args, **kwargs)

    with intercepting("forward", dict.fromkeys(by_module, check)):
        batch(model)
    return found
