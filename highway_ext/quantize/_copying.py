"""Makes the private copy of a model that is converted, and finds what must stay as it is."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._core.arguments import Checks
from .._core.models import WEIGHT_HOOKS, copy_of, refreshed
from ._blocks import adopt_forwards
from ._model import Planned


def private_copy(check: Checks, name: str, model: object) -> tuple[nn.Module, str]:
    """Returns a copy in eval mode, and the path that the model has inside its wrappers."""
    if not isinstance(model, nn.Module) or isinstance(model, (torch.jit.ScriptModule, Planned)):
        raise TypeError(check.complaint(f"{name}'s type", type(model), "a float, eager nn.Module"))
    if any(tensor.is_meta for tensor in model.parameters()):
        raise ValueError(check.complaint(f"{name}'s device", "meta", "a CPU or CUDA device"))
    bare = _unwrapped(model)
    wrappers = next(path for path, module in model.named_modules() if module is bare)
    twin = copy_of(bare)
    for module in twin.modules():
        # A layer that says it stands in for nn.Linear becomes one again, so it can be converted.
        if getattr(module, "_computes_as", None) is nn.Linear:
            module._uninstrumented()  # type: ignore[operator]
    twin.requires_grad_(False).zero_grad()
    twin.eval()
    return twin, wrappers


def _unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model inside any wrappers of torch.compile and of data parallelism."""
    parallel = isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    inner = model._modules.get("module" if parallel else "_orig_mod")
    return model if inner is None else _unwrapped(inner)


def settle(model: nn.Module) -> None:
    """Stores the weights that parametrizations, pruning and their like compute in each call."""
    adopt_forwards(model)
    for module in list(model.modules()):
        if not isinstance(module, (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)):
            continue
        if parametrize.is_parametrized(module):
            # torch's own way to remove them would change a class that the float model shares.
            values = {name: getattr(module, name) for name in module.parametrizations}  # type: ignore[union-attr]
            module.__class__ = parametrize.type_before_parametrizations(module)
            del module.parametrizations
            module._load_state_dict_pre_hooks.clear()
            module._state_dict_hooks.clear()
            for name, value in values.items():
                module.register_parameter(name, nn.Parameter(value.clone(), requires_grad=False))
        for key, hook in list(refreshed(module)._forward_pre_hooks.items()):
            if isinstance(hook, WEIGHT_HOOKS):
                hook.remove(module)
                del module._forward_pre_hooks[key]
                module._load_state_dict_pre_hooks.clear()
                module._state_dict_hooks.clear()
        module.requires_grad_(False)


def kept_modules(model: nn.Module, excluded: list[nn.Module]) -> dict[str, str]:
    """Returns the paths of the modules that stay as they are throughout, each with the reason."""
    kept = {}
    for path, module in model.named_modules():
        has_hooks = module._forward_hooks or module._forward_pre_hooks
        if module in excluded:
            kept[path] = "it is excluded"
        elif "_orig_mod" in module._modules or isinstance(module, torch.jit.ScriptModule):
            kept[path] = "it is compiled"
        elif isinstance(module, Planned) or type(module).__module__.split(".")[0] == "highway_ext":
            kept[path] = "it runs one of our kernels already"
        elif not module._modules and has_hooks:
            kept[path] = "it has forward hooks"
        elif not module._modules and "forward" in vars(module):
            kept[path] = "its forward has been replaced"
    return kept
