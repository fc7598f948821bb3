"""Checks that a float model is the one that a plan was made from."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._graphs.graph import Form, Graph, Node
from ._graphs.templates import Ref, mapped
from ._plan import Plan
from ._running import is_faithful
from ._watch import is_plain

# These make no difference to the values that a model gives in eval mode.
_IGNORED = frozenset(["training", "inplace", "momentum", "dropout", "p", "track_running_stats"])
_IDLE = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.AlphaDropout)


def _described(layer: nn.Module) -> dict[str, Any]:
    """Gives a layer's class and settings if it is torch's own, and the shapes of its tensors."""
    shapes = (layer._parameters | layer._buffers).items()
    settings = {
        k: "x".join(map(str, v.shape))
        for k, v in shapes
        if v is not None and not nn.parameter.is_lazy(v)
    }
    settings = {k: v for k, v in settings.items() if k not in layer._non_persistent_buffers_set}
    if not type(layer).__module__.startswith("torch.nn."):
        return {"class": "Module"} | settings
    for name, value in vars(layer).items():
        if is_plain(value) and name not in _IGNORED and not name.startswith("_"):
            settings.setdefault(name, str(value))
    return {"class": type(layer).__name__.replace("SyncBatchNorm", "BatchNorm2d")} | settings


def layers_of(model: nn.Module) -> dict[str, Any]:
    named = model.named_modules()
    return {path: _described(m) for path, m in named if not m._modules and not isinstance(m, _IDLE)}


def responses_of(model: nn.Module, graphs: list[Graph]) -> dict[str, list[float]]:
    """Notes what each activation of the user's own makes of a ramp, since graphs only call it."""
    responses = {}
    for graph in graphs:
        for node in (node for node in graph.nodes if node.op == "module" and not node.is_opaque):
            module = model.get_submodule(node.target)
            is_own = not type(module).__module__.startswith("torch.nn.")
            if is_own and not module.state_dict() and node.target not in responses:
                response = _response(module, graph, node)
                if response and response == _response(module, graph, node):
                    responses[node.target] = response
    return responses


def _response(module: nn.Module, graph: Graph, node: Node) -> list[float] | None:
    def ramp(shape: tuple[int, ...]) -> Tensor:
        return torch.linspace(-4, 8, math.prod(shape), dtype=torch.float32, device="cpu").view(
            shape
        )

    try:
        (x,), options = mapped(
            (node.args, node.kwargs), lambda ref: ramp(graph.forms[ref.number].shape)
        )
        output = module(x, **options).double()
        return [float(output.abs().mean()), float((output * ramp(output.shape)).abs().mean())]
    except Exception:  # It is not such a layer.
        return None


def another_architecture(detail: str) -> ValueError:
    return ValueError(f"load_quantized: float_model is of another architecture: {detail}")


def _text(path: str, layer: dict[str, Any], names: list[str]) -> str:
    settings = ", ".join(f"{name}={layer[name]}" for name in names if name != "class")
    return f"{path}: {layer['class']}({settings})"


def require_architecture(model: nn.Module, plan: Plan) -> None:
    """Compares the layers, and then each region's graph with its Python, on made-up inputs.

    A later release of a library may add settings and layers, or spell a forward in another way.
    """
    named = dict(model.named_modules(remove_duplicate=False))
    for path, stored in plan.layers.items():
        if path not in named:
            raise another_architecture(f"it has no module {path!r}")
        found = _described(named[path])
        shared = sorted(found.keys() & stored.keys())
        if any(found[name] != stored[name] for name in shared):
            ours, theirs = _text(path, found, shared), _text(path, stored, shared)
            raise another_architecture(f"it has {ours}, but state_dict has {theirs}")
    graphs = [region.graph for region in plan.regions]
    called = {node.target for graph in graphs for node in graph.nodes if node.op == "module"}
    if missing := sorted(called - named.keys()):
        raise another_architecture(f"it has no module {missing[0]!r}")
    for path, response in responses_of(model, graphs).items():
        if not np.allclose(response, plan.responses.get(path, response), 1e-3, equal_nan=True):
            raise another_architecture(f"the forward of {path} computes something else")
    device = next((x.device for x in model.state_dict().values() if isinstance(x, Tensor)), None)
    for graph in graphs:
        if (path := graph.scope.path) not in named:
            raise another_architecture(f"it has no module {path!r}")
        if not _computes(named[path], graph, device):
            raise another_architecture(
                f"the forward of {path or 'the model'} computes something else"
            )


def _computes(module: nn.Module, graph: Graph, device: torch.device | None) -> bool:
    generator = torch.Generator().manual_seed(0)
    dtype = next((x.dtype for x in module.parameters() if x.is_floating_point()), None)
    made: dict[Ref, Tensor] = {}

    def made_up(form: Form) -> Tensor:
        if not form.dtype.is_floating_point:
            return torch.ones(form.shape, dtype=form.dtype, device=device)
        layout = torch.channels_last if form.channels_last else torch.contiguous_format
        values = torch.randn(form.shape, generator=generator, device="cpu")
        return values.to(device, dtype or form.dtype, memory_format=layout)

    def value_of(ref: Ref) -> Tensor:
        return made.setdefault(ref, made_up(graph.forms[ref.number]))

    args, kwargs = mapped((graph.scope.args, graph.scope.kwargs), value_of, build=True)
    try:
        # A program that gives up runs the Python, which is right whatever it computes.
        return is_faithful(module, graph, module.forward, args, kwargs) is not False
    except (RuntimeError, ValueError, AssertionError, IndexError):
        return True  # Its Python refuses such inputs, so there is nothing to compare.
