"""A module's forward as a torch.fx graph, in which each change in place has a node of its own."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from .tracer import Tracer, Untraceable, is_leaf

_IDLE_MODULES = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.AlphaDropout)
_DROPOUTS = (F.dropout, F.dropout2d, F.alpha_dropout)


@contextmanager
def _tidying(root: nn.Module) -> Iterator[None]:
    """A trace runs the forwards, which may store proxies, and it adds numbered constants to `root`.

    A failed one is undone, or the next would number its constants otherwise than loading does.
    A graph stores nothing, so what a traced forward would store is removed, not left to go stale.
    """
    before = [(vars(module), dict(vars(module))) for module in root.modules()]
    try:
        yield
    except Exception:
        for attributes, old in before:
            attributes.clear()
            attributes.update(old)
        raise
    for attributes, _ in before:
        for name in [name for name, value in attributes.items() if isinstance(value, fx.Proxy)]:
            del attributes[name]


def trace(module: nn.Module, arity: int, closed: Container[nn.Module]) -> fx.Graph:
    """Traces a call with `arity` tensors. The graph calls the `closed` modules without entering.

    No other thread may use `module` meanwhile.
    """
    try:
        with _tidying(module):
            graph = Tracer(module, closed).run(arity)
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(module, error) from error
    for node in list(graph.nodes):
        node.type = None  # Annotations would tie the generated code to the model's own imports.
        layer = module.get_submodule(node.target) if node.op == "call_module" else None
        if layer not in closed and _is_idle(node, layer):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif _changes_its_input(node, layer):
            _redirect_later_readers(node)
    return graph


def _is_idle(node: fx.Node, layer: nn.Module | None) -> bool:
    if not node.args or not isinstance(node.args[0], fx.Node):
        return False
    if node.target in _DROPOUTS:
        return node.kwargs.get("training") is False
    return type(layer) in _IDLE_MODULES


def _changes_its_input(node: fx.Node, layer: nn.Module | None) -> bool:
    if not node.args or not isinstance(node.args[0], fx.Node) or node.op == "output":
        return False
    if layer is not None:
        return is_leaf(layer) and getattr(layer, "inplace", False) is True
    # `a += b` is not here: `a` may be a number, and Python has rebound the name anyway.
    name = getattr(node.target, "__name__", str(node.target))
    named_so = name.endswith("_") and not name.endswith("__") and hasattr(torch.Tensor, name)
    return named_so or node.kwargs.get("inplace") is True


def _redirect_later_readers(node: fx.Node) -> None:
    """The node returns the tensor that it changed, so later readers of that can read the node."""
    changed: Any = node.args[0]
    changed.replace_all_uses_with(node, delete_user_cb=lambda user: user > node)
