"""A module's forward as a torch.fx graph, in which each change in place has a node of its own."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from .tracer import Tracer, Untraceable, is_leaf

# These do nothing in eval mode, and are left out of a graph. A quantized checkpoint of version 1
# numbers the nodes that remain, so neither list may change.
_IDLE_MODULES = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.AlphaDropout)
_DROPOUTS = (F.dropout, F.dropout2d, F.alpha_dropout)


@contextmanager
def _tidying(root: nn.Module) -> Iterator[None]:
    """Removes what a trace leaves in the modules.

    A trace adds numbered constants to `root`. After a failure they are removed, so that the next
    trace numbers its constants as a trace at loading will. A forward may also store proxies in
    its module. Those are always removed, since a graph would never bring them up to date.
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


def trace(
    module: nn.Module,
    arity: int,
    closed: Container[nn.Module],
    is_leaf: Callable[[nn.Module], bool] = is_leaf,
) -> fx.Graph:
    """Traces a call with `arity` tensors.

    The graph calls the leaves and the `closed` modules without entering them. A leaf is trusted to
    change its input only if its `inplace` is set. No other thread may use `module` meanwhile.
    """
    try:
        with _tidying(module):
            graph = Tracer(module, lambda m: m in closed or is_leaf(m)).run(arity)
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
        elif _changes_its_input(node, layer, is_leaf):
            _redirect_later_readers(node)
    return graph


def _is_idle(node: fx.Node, layer: nn.Module | None) -> bool:
    if not node.args or not isinstance(node.args[0], fx.Node):
        return False
    if node.target in _DROPOUTS:
        return node.kwargs.get("training") is False
    return type(layer) in _IDLE_MODULES


def _changes_its_input(
    node: fx.Node, layer: nn.Module | None, is_leaf: Callable[[nn.Module], bool]
) -> bool:
    if not node.args or not isinstance(node.args[0], fx.Node) or node.op == "output":
        return False
    if layer is not None:
        return is_leaf(layer) and getattr(layer, "inplace", False) is True
    # `a += b` does not count, since `a` may be a number, and Python rebinds the name anyway.
    name = getattr(node.target, "__name__", str(node.target))
    named_so = name.endswith("_") and not name.endswith("__") and hasattr(torch.Tensor, name)
    return named_so or node.kwargs.get("inplace") is True


def _redirect_later_readers(node: fx.Node) -> None:
    """The node returns the tensor that it changed, so later readers of that can read the node."""
    changed: Any = node.args[0]
    changed.replace_all_uses_with(node, delete_user_cb=lambda user: user > node)
