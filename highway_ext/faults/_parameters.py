"""A module's own weights and biases, and how one thread comes to read others in their place."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._core.models import WEIGHT_HOOKS
from .._sites.fault import STORED_SITES
from .._sites.sites import Site
from ._attachments import Attachment

# Given a parameter's name and its tensor, it returns the tensor to read.
Substitute = Callable[[str, Tensor], Tensor]

_HOOKS_OWN = "_g", "_v", "_orig"  # the endings of the names that a weight hook computes from


def site_of(name: str) -> Site:
    return Site.BIAS if "bias" in name.split("_") else Site.WEIGHT


def computed_names(module: nn.Module) -> list[str]:
    """Names the tensors that a parametrization, or a hook such as pruning's, computes."""
    hooks: list[Any] = [
        h for h in module._forward_pre_hooks.values() if isinstance(h, WEIGHT_HOOKS)
    ]
    names = [getattr(hook, "name", None) or hook._tensor_name for hook in hooks]
    parametrized: Any = module._modules.get("parametrizations")
    return [*names, *(parametrized if isinstance(parametrized, nn.ModuleDict) else ())]


def stored_names(module: nn.Module) -> list[str]:
    """Names the weights and biases that the module's own forward reads."""
    computed = computed_names(module)
    sources = {name + ending for name in computed for ending in _HOOKS_OWN}
    names = [n for n, p in module._parameters.items() if p is not None and n not in sources]
    # A frozen batch norm keeps them as buffers.
    return names + computed + [n for n in STORED_SITES if module._buffers.get(n) is not None]


def stored_tensor(module: nn.Module, name: str) -> Tensor | None:
    """Returns the tensor as it is stored, with no substitute, or None if it is computed."""
    found = module._parameters.get(name)
    return module._buffers.get(name) if found is None else found


class _Table(Attachment, dict[str, Any]):
    """Stands in for a module's table of parameters or buffers. Its entries are Substitutes.

    Only `module.name` goes through them, so `parameters()` and `state_dict()` stay as they are.
    """

    def __init__(self, module: Any, replaced: dict[str, Any]) -> None:
        dict.__init__(self, replaced)
        Attachment.__init__(self, module, replaced)

    def __getitem__(self, name: str) -> Any:
        tensor = self.get(name) if name in self else self.replaced[name]
        for substitute in () if tensor is None else tuple(self.thread.entries):
            tensor = substitute(name, tensor)
        return tensor

    def __setitem__(self, name: str, value: Any) -> None:
        self.replaced[name] = value
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        del self.replaced[name]
        super().__delitem__(name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets a plain table."""
        return dict, (), None, None, iter(self.replaced.items())


@contextmanager
def substituting(module: nn.Module, substitute: Substitute) -> Iterator[None]:
    """Inside the `with` block, what this thread reads as `module.name` is the substitute's."""
    has_frozen = any(
        isinstance(tensor := module._buffers.get(name), Tensor) and tensor.is_floating_point()
        for name in STORED_SITES
    )
    with ExitStack() as stack:
        if module._parameters:
            stack.enter_context(_Table.holding(module, "_parameters", substitute))
        if has_frozen:
            stack.enter_context(_Table.holding(module, "_buffers", substitute))
        yield


def copy_with(module: nn.Module, tensors: dict[str, Tensor]) -> Any:
    """Returns a shallow copy of the module, in which these names have these tensors."""
    kind: Any = type(module)
    if parametrize.is_parametrized(module):  # Its class has a property for each such name.
        kind = kind.__bases__[0]
        tensors = {
            n: getattr(module, n) for n in computed_names(module) if n not in tensors
        } | tensors
    twin = object.__new__(kind)
    vars(twin).update(vars(module) | tensors)
    return twin
