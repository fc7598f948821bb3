"""A restricted layer: two buffers, a hook that clamps to them, and hooks that store them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.overrides import handle_torch_function, has_torch_function_variadic

from ..._core.arguments import Checks
from ..._core.stored import require_version, stored_as

NAMES = "range_low", "range_high"
FORMAT_VERSION = 2
_VERSION_KEY = "range_format"  # in a state dict's metadata
_check = Checks("load_state_dict")


def is_float(output: object) -> bool:
    return isinstance(output, Tensor) and output.is_floating_point()


@stored_as("clamped")
def clamped(output: Any, low: Tensor, high: Tensor) -> Any:
    """torch.fx and a campaign's fingerprint see this as one step, whatever the device."""
    if has_torch_function_variadic(output, low, high):
        return handle_torch_function(clamped, (output, low, high), output, low, high)
    if not is_float(output):
        return output
    finite = output.nan_to_num()
    # On the CPU, PyTorch vectorizes a clamp to one tensor, but not to two.
    return finite.clamp_min_(low).clamp_max_(high) if finite.is_cpu else finite.clamp_(low, high)


@stored_as("BufferBounds")
class BufferBounds:
    """The forward hook that clamps to a layer's buffers, which began as `low` and `high`."""

    _clamps_each_value = True  # A campaign may apply it to patches of the output.

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high
        self.version = FORMAT_VERSION
        # Unpickling the handle keeps PyTorch from giving this hook's key to a later hook.
        self.handle: Any = None

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if not isinstance(output, (Tensor, Proxy)):
            return output
        buffers: Any = module._buffers  # Reading them as attributes takes a microsecond each.
        return clamped(output, buffers["range_low"], buffers["range_high"])

    def add_buffers(self, layer: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        """Gives `layer` these bounds, or narrows its own. `dtype` and `device` are its output's."""
        dtype = torch.promote_types(dtype, torch.float32)
        most = torch.finfo(dtype).max
        finite = (min(max(bound, -most), most) for bound in (self.low, self.high))
        new = [torch.tensor(bound, dtype=dtype, device=device) for bound in finite]
        if _is_restricted(layer):  # Two clamps in a row are one.
            new = [layer.get_buffer(name).clamp(*new) for name in NAMES]
        elif taken := [name for name in NAMES if hasattr(layer, name)]:
            raise ValueError(f"restrict_ranges: {layer!r} already has an attribute {taken[0]!r}")
        else:
            layer.register_state_dict_post_hook(_note_version)
            layer.register_load_state_dict_pre_hook(check_stored_bounds)
        for name, bound in zip(NAMES, new, strict=True):
            layer.register_buffer(name, bound)

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version("A model from restrict_ranges", state.get("version"), FORMAT_VERSION)
        vars(self).update(state)


def _is_restricted(layer: nn.Module) -> bool:
    return any(isinstance(hook, BufferBounds) for hook in layer._forward_hooks.values())


def restrict(
    layer: nn.Module, low: float, high: float, dtype: torch.dtype, device: torch.device
) -> None:
    """Makes `layer` clamp its output, which has that `dtype` and `device`."""
    hook = BufferBounds(low, high)
    hook.add_buffers(layer, dtype, device)
    if not _is_restricted(layer):
        hook.handle = layer.register_forward_hook(hook)


@stored_as("note_bounds_version")
def _note_version(layer: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_VERSION_KEY] = FORMAT_VERSION


def _check_pair(state: dict[str, Any], keys: list[str]) -> None:
    for key in keys:
        if key not in state:
            raise ValueError(f"load_state_dict: {key} is missing, but the other bound is there")
        bound = _check.tensor(key, state[key])
        if not bound.is_floating_point():
            raise TypeError(_check.complaint(f"{key}'s dtype", bound.dtype, "a float type"))
        if bound.dim():
            raise ValueError(_check.complaint(f"{key}'s shape", list(bound.shape), "[]"))
    if not any(state[key].is_meta for key in keys):
        low, high = (state[key].item() for key in keys)
        # half() makes a large bound infinite, which leaves that side open.
        if not low <= high or low == math.inf or high == -math.inf:
            expected = "a range that holds a finite number"
            raise ValueError(_check.complaint(f"({', '.join(keys)})", (low, high), expected))


@stored_as("check_stored_bounds")
def check_stored_bounds(
    model: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Checks the bounds in a state dict, before anything in `model` is loaded.

    A layer whose bounds the state dict lacks keeps its own. They count as missing keys if the state
    dict has another layer's.
    """
    version = metadata.get(_VERSION_KEY, FORMAT_VERSION)
    require_version("The state dict of a model from restrict_ranges", version, FORMAT_VERSION)
    kept: dict[str, Tensor] = {}
    has_some = False
    for path, layer in model.named_modules(prefix=prefix[:-1], remove_duplicate=False):
        if _is_restricted(layer):
            own = {f"{path}.{name}" if path else name: layer.get_buffer(name) for name in NAMES}
            if any(key in state for key in own):
                _check_pair(state, list(own))
                has_some = True
            else:
                kept |= own
    if has_some:
        missing += kept
    state.update(kept)


def guard_loading(model: nn.Module) -> None:
    """Makes `model` refuse damaged bounds before it has loaded the layers ahead of them."""
    if not _is_restricted(model):
        model.register_state_dict_post_hook(_note_version)
        model.register_load_state_dict_pre_hook(check_stored_bounds)
