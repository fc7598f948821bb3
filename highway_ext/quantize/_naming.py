"""Gives each 8-bit layer that has weights its place among the model's modules.

It takes the place of the float layer, unless the model's Python needs that one. Then the float
layer stays, and the 8-bit one is a child of the module that makes the call.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ._assembly import add_anchor, weighted_steps
from ._graphs.functions import label_of
from ._graphs.graph import Graph, Node, joined
from ._graphs.templates import Ref
from ._layers import pair
from ._plan import RegionPlan, Step
from ._weights import Weights
from .rules import RULES

# Another child would change what these compute.
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def weight_path(graph: Graph, head: Node) -> str | None:
    """Returns the path of the weight that a node is given, or None if that is computed."""
    given = head.args[1] if len(head.args) > 1 else head.kwargs.get("weight")
    fetches = (node for node in graph.nodes if node.op == "tensor" and node.result == given)
    return next((node.target for node in fetches), None)


def replaceable(model: nn.Module, regions: list[RegionPlan], inspected: set[str]) -> set[str]:
    """Returns the paths of the modules whose tensors serve only their own 8-bit steps."""
    uses: dict[str, list[bool]] = defaultdict(list)
    for region in regions:
        graph, heads = region.graph, {step.nodes[0] for step in weighted_steps(region)}
        readers = graph.readers()
        asked = {node.reads[0] for node in graph.nodes if node.target == ".dtype"}
        for node in graph.nodes:
            if node.op == "tensor":
                owner, _, name = node.target.rpartition(".")
                uses[owner].append(node.target not in inspected and node.number not in asked)
                for reader in readers[node.number]:
                    is_own = reader and reader.number in heads and _has_own(graph, reader, owner)
                    uses[owner].append(bool(is_own) and name in ("weight", "bias"))
    found = set()
    for path, verdicts in uses.items():
        module = model.get_submodule(path)
        held = {
            name
            for name, each in (module._parameters | module._buffers).items()
            if each is not None
        }
        if (
            path
            and all(verdicts)
            and not module._modules
            and {"weight"} <= held <= {"weight", "bias"}
        ):
            found.add(path)
    callers = {r.graph.scope_of(s.nodes[0]).path for r in regions for s in weighted_steps(r)}
    return found & callers


def _has_own(graph: Graph, head: Node, owner: str) -> bool:
    """Whether the call is the module's own, with its weight and with its bias or none."""
    bias = head.args[2] if len(head.args) > 2 else head.kwargs.get("bias")
    stored = {node.result: node.target for node in graph.nodes if node.op == "tensor"}
    has_own_bias = not isinstance(bias, Ref) or stored.get(bias) == joined(owner, "bias")
    is_own = graph.scope_of(head.number).path == owner
    return is_own and has_own_bias and weight_path(graph, head) == joined(owner, "weight")


def name_steps(model: nn.Module, regions: list[RegionPlan], replaced: set[str]) -> None:
    """A module's later calls have scales of their own, and are `conv_1`, `conv_2` and so on."""
    used: set[str] = set()
    for region in regions:
        nodes = {node.number: node for node in region.graph.nodes}
        for step in region.steps:
            caller = region.graph.scope_of(step.nodes[0]).path
            step.name = joined(caller, label_of(nodes[step.nodes[0]].target))
            if "filters" not in step.options:
                step.name = step.name if model.get_submodule(caller)._modules else caller
                continue
            step.replaces = caller in replaced and caller not in used
            if step.replaces:
                step.name = caller
            else:
                step.name = _free(model, _stem(model, region, step, caller, replaced), used)
            used.add(step.name)


def _stem(model: nn.Module, region: RegionPlan, step: Step, caller: str, replaced: set[str]) -> str:
    if caller not in replaced:
        return step.name
    parent = model.get_submodule(caller.rpartition(".")[0])
    is_outside = caller == region.graph.scope.path
    return joined(caller, "call") if isinstance(parent, CONTAINERS) or is_outside else caller


def _free(model: nn.Module, stem: str, used: set[str]) -> str:
    owner, _, name = stem.rpartition(".")
    module, count = model.get_submodule(owner), 0
    # "call" stands for the layer's first call, as `conv` does.
    while joined(owner, name) in used or hasattr(module, name) or name == "call":
        count += 1
        name = f"{stem.rpartition('.')[2]}_{count}"
    return joined(owner, name)


class _Disguised(nn.Module):
    """Looks as an 8-bit layer does to the Python around it, but computes as the float one."""

    def __init__(self, original: Any, step: Step) -> None:
        super().__init__()
        weight, bias, _ = Weights.blank(step.options["filters"], original.weight.device)
        self._buffers.update(weight=weight, bias=bias)
        geometry = RULES[step.kind].geometry(step)  # type: ignore[attr-defined]
        for name in "stride", "dilation":
            vars(self)[name] = tuple(pair(geometry.get(name, 1)))
        vars(self).update(_original=original, padding_mode="zeros")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_original"].forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        is_own = name in self._buffers or name.startswith("_")
        return super().__getattr__(name) if is_own else getattr(vars(self)["_original"], name)


@contextmanager
def _disguising(model: nn.Module, step: Step, added: list[str]) -> Iterator[None]:
    module = model.get_submodule(step.name)
    parent = model.get_submodule(step.name.rpartition(".")[0])
    original = object.__new__(type(module))
    original.__dict__ = vars(module)
    module.__class__, module.__dict__ = _Disguised, vars(_Disguised(original, step))
    parent._modules.update(dict.fromkeys(added, nn.Module()))  # It fails if it is called.
    try:
        yield
    finally:
        module.__class__, module.__dict__ = type(original), vars(original)
        for name in added:
            del parent._modules[name]


def unnoticed(
    model: nn.Module, regions: list[RegionPlan], paths: set[str], is_same: Callable[[], bool]
) -> set[str]:
    """Returns those of `paths` that can be replaced without the model's Python noticing.

    It would if it asked for a layer's class or tensors, or called all of a module's children.
    """
    name_steps(model, regions, paths)
    firsts = {s.name: s for region in regions for s in weighted_steps(region) if s.replaces}
    added: dict[str, list[str]] = defaultdict(list)
    for region in regions:
        for step in weighted_steps(region):
            caller = region.graph.scope_of(step.nodes[0]).path
            owner, _, name = step.name.rpartition(".")
            if caller in paths and not step.replaces and owner != caller:
                added[caller].append(name)

    def passes(tried: list[str]) -> bool:
        own, like = dict(model._parameters), next(model.parameters(), None)
        with ExitStack() as stack:
            for path in tried:
                stack.enter_context(_disguising(model, firsts[path], added[path]))
            if like is not None:
                add_anchor(model, like)
            try:
                return is_same()
            except Exception:
                return False
            finally:
                model._parameters.clear()
                model._parameters.update(own)

    def search(safe: list[str], doubtful: list[str]) -> list[str]:
        if not doubtful or passes(safe + doubtful):
            return safe + doubtful
        half = len(doubtful) // 2
        return search(search(safe, doubtful[:half]), doubtful[half:]) if half else safe

    return set(search([], sorted(paths)))
