"""Which of a model's parameters lie in the layers that a campaign strikes."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..._sites.fault import STORED_SITES
from ...int8._prepared import PreparedLayer
from ..targets import has_kind
from ._plan import Plan

_WIDTH = 100  # of a printed line


@dataclass(frozen=True)
class Scope:
    inside: int  # values
    total: int
    left_out: dict[str, int]  # the values in each parameter, by its name

    @property
    def share(self) -> float:
        return self.inside / self.total if self.total else 1.0

    def __str__(self) -> str:
        # Rounding must not hide that something is missing.
        share = self.share if self.inside == self.total else min(self.share, 0.9999)
        found = f"The layers that took faults hold {share:.2%} of the {self.total:,} parameters."
        modules: Counter[str] = Counter()
        for name, size in self.left_out.items():
            modules[name.rpartition(".")[0] or name] += size
        if not modules:
            return found
        names = ", ".join(name for name, _ in modules.most_common())
        lines = textwrap.wrap(
            f"Left out, largest first: {names}",
            _WIDTH,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        return "\n".join([found, *lines])


def _unpacked(module: Any) -> dict[str, Tensor | None]:
    """PyTorch's quantized layers give their weights and biases by methods."""
    if hasattr(module, "get_weight") and hasattr(module, "get_bias"):
        found = {"weight": module.get_weight(), "bias": module.get_bias()}
        return found["weight"] | found["bias"] if isinstance(found["weight"], dict) else found
    methods = {name: getattr(module, name, None) for name in STORED_SITES}
    return {name: method() for name, method in methods.items() if callable(method)}


def _parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields each module's parameters, tied ones again, and an int8 layer's weights too."""
    for prefix, module in model.named_modules():
        own: dict[str, Tensor | None] = dict(module._parameters)
        if isinstance(module, PreparedLayer):
            own |= {name: module._buffers.get(name) for name in (*STORED_SITES, "float_bias")}
        elif type(module).__module__.startswith("torch.ao."):
            own |= _unpacked(module)
        for name, tensor in own.items():
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                yield f"{prefix}.{name}".lstrip("."), tensor


def _layer_of(name: str) -> str | None:
    """Names the module whose weight or bias this is, or is a part of, as in weight_norm."""
    parts = name.split(".")
    if parts[-3:-2] == ["parametrizations"]:
        parts = [*parts[:-3], parts[-2]]
    is_stored = parts[-1].removeprefix("float_").partition("_")[0] in STORED_SITES
    return ".".join(parts[:-1]) if is_stored else None


def scope_of(model: nn.Module, plan: Plan) -> Scope:
    struck = [plan.all_targets[number] for number in plan.struck]
    layers = {target.layer for target in struck}
    # Any parameter of these takes faults, whatever its name.
    general = {layer for layer in layers if not has_kind(model.get_submodule(layer))}
    tied = {
        (
            layer,
            id(getattr(model.get_submodule(target.layer), target.parameter or site.name.lower())),
        )
        for target in struck
        for layer in target.tied
        for site in target.shapes
    }
    sizes, inside, left_out = {}, set(), {}
    for name, tensor in list(_parameters(model)):  # Holding them keeps their ids apart.
        sizes[id(tensor)], owner = tensor.numel(), name.rpartition(".")[0]
        if _layer_of(name) in layers or owner in general or (owner, id(tensor)) in tied:
            inside.add(id(tensor))
        else:
            left_out[name] = tensor.numel()
    return Scope(sum(sizes[each] for each in inside), sum(sizes.values()), left_out)
