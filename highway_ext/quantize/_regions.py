"""Finds the parts of a model that can be traced.

Usually that is the whole model. A module whose forward cannot be traced keeps its Python, and each
of its children is tried in turn.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._graph import operations
from .._graph.description import Description, describe
from .._graph.tracer import Untraceable, is_leaf
from .._graph.tracing import trace

_EXCLUDED = "it is excluded"


class Region:
    """A module and its graph. `closed` says why some modules were not entered."""

    def __init__(
        self,
        path: str,
        module: nn.Module,
        arity: int,
        closed: dict[nn.Module, str],
        is_leaf: Callable[[nn.Module], bool] = is_leaf,
    ) -> None:
        self.path, self.module, self.arity, self.closed = path, module, arity, closed
        self._is_leaf = is_leaf
        self.graph = trace(module, arity, closed, is_leaf)
        self.nodes: list[fx.Node] = list(self.graph.nodes)
        self.numbers = {node: number for number, node in enumerate(self.nodes)}

    def called_by(self, node: fx.Node) -> nn.Module | None:
        return self.module.get_submodule(str(node.target)) if node.op == "call_module" else None

    def operation(self, node: fx.Node) -> operations.Operation:
        if (module := self.called_by(node)) in self.closed:
            raise operations.Unsupported(self.closed[module])
        return operations.recognise(node, self.module)

    def qualified(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def name_of(self, node: fx.Node) -> str:
        """Returns a module's path in the region, or a function's name after its caller's path."""
        if node.op == "call_module":
            return str(node.target)
        callers = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return ".".join([*callers[-1:], operations.label_of(node, self.module).strip("_")])

    def description(self) -> list[Description]:
        return describe(self.nodes, self.module, self._is_leaf)

    def leaves(self) -> list[str]:
        """Returns the paths of the leaves that the graph calls."""
        called = {str(node.target): self.called_by(node) for node in self.nodes}
        return [path for path, m in called.items() if m is not None and self._is_leaf(m)]

    def device_of(self, node: fx.Node) -> torch.device:
        """Returns the device of the weights that a node uses."""
        if (module := self.called_by(node)) is not None:
            return next(iter(module.state_dict().values())).device  # type: ignore[no-any-return]
        stored = next(each for each in node.all_input_nodes if each.op == "get_attr")
        return operations.attribute(self.module, stored.target).device  # type: ignore[no-any-return]


Arities = dict[nn.Module, int | None]


@contextmanager
def watching_calls(model: nn.Module) -> Iterator[Arities]:
    """Notes how many tensors each module is called with.

    The count is None if it varies, or if the module is given keywords or anything but tensors.
    """
    arities: Arities = {}

    def note(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        plain = not options and all(isinstance(argument, Tensor) for argument in arguments)
        steady = arities.get(module, len(arguments)) == len(arguments)
        arities[module] = len(arguments) if plain and steady else None

    # What torch.compile wraps can be neither watched nor replaced, so it never becomes a region.
    wrappers = [module for module in model.modules() if "_orig_mod" in module._modules]
    watched = set(model.modules()).difference(*(wrapper.modules() for wrapper in wrappers))
    handles = [module.register_forward_pre_hook(note, with_kwargs=True) for module in watched]
    try:
        yield arities
    finally:
        for handle in handles:
            handle.remove()


def closed_modules(model: nn.Module, excluded: set[nn.Module]) -> dict[nn.Module, str]:
    """Returns the modules that must be called as they are, each with the reason."""
    closed = dict.fromkeys(excluded, _EXCLUDED)
    for module in model.modules():
        if module._forward_hooks or module._forward_pre_hooks:
            closed.setdefault(module, "it has forward hooks")
        elif "forward" in vars(module):
            closed.setdefault(module, "its forward has been replaced")
    return closed


def find_regions(model: nn.Module, arities: Arities, closed: dict[nn.Module, str]) -> list[Region]:
    """Returns the regions, outer ones first, and adds the untraceable modules to `closed`."""
    regions: list[Region] = []
    seen: set[nn.Module] = set()

    def attempt(path: str, module: nn.Module) -> Region | None:
        while module not in closed and (arity := arities.get(module)):
            try:
                return Region(path, module, arity, closed)
            except Untraceable as error:
                culprit = module if error.culprit in closed else error.culprit
                closed[culprit] = f"its forward cannot be traced: {error}"
        return None

    def search(path: str, module: nn.Module) -> None:
        excluded = closed.get(module) == _EXCLUDED
        if module in seen or excluded or (is_leaf(module) and not _is_container(module)):
            return
        seen.add(module)
        if region := attempt(path, module):
            regions.append(region)
            called = [str(node.target) for node in region.nodes if node.op == "call_module"]
            inner = [(name, module.get_submodule(name)) for name in called]
        else:
            inner = list(module.named_children())
        for name, child in inner:
            search(f"{path}.{name}" if path else name, child)

    search("", model)
    return regions


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, (nn.ModuleList, nn.ModuleDict)) or type(module) is nn.Module


def outside_regions(
    model: nn.Module, regions: list[Region], closed: dict[nn.Module, str]
) -> list[list[str]]:
    """Returns the name, class and reason of each float module that no graph calls."""
    called = {region.called_by(node) for region in regions for node in region.nodes}
    roots = {region.module for region in regions}
    rows = []

    def visit(path: str, module: nn.Module, traced: bool) -> None:
        traced = module in roots or (traced and module not in closed)
        layer = is_leaf(module) and not _is_container(module)
        if module not in called and not traced and (module in closed or layer):
            reason = closed.get(module, "the forward that calls it is not traced")
            rows.append([path or "(the model)", type(module).__name__, reason])
        if not layer and closed.get(module) != _EXCLUDED:
            for name, child in module.named_children():
                visit(f"{path}.{name}" if path else name, child, traced)

    visit("", model, False)
    return rows
