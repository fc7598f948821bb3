"""A restricted layer: two buffers, a hook that clamps to them, and hooks that store them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.overrides import handle_torch_function, has_torch_function_variadic

from ..._core.arguments import Checks
from ..._core.models import Model, copy_of, device_of
from ..._core.stored import require_version, stored_as

NAMES = "range_low", "range_high"
FORMAT_VERSION = 2  # Version 1 had no buffers.
_VERSION_KEY = "range_format"  # in a state dict's metadata
_check = Checks("load_state_dict")


def is_float(output: object) -> bool:
    return isinstance(output, Tensor) and output.is_floating_point()


@stored_as("clamped")
def clamped(output: Any, low: Tensor, high: Tensor) -> Any:
    """One step to torch.fx, and to a campaign's fingerprint, which is the same on every device."""
    if has_torch_function_variadic(output, low, high):
        return handle_torch_function(clamped, (output, low, high), output, low, high)
    if not is_float(output):
        return output
    finite = output.nan_to_num()
    # On the CPU, PyTorch vectorizes a clamp to one tensor, but not to two.
    return finite.clamp_min_(low).clamp_max_(high) if finite.is_cpu else finite.clamp_(low, high)


@stored_as("Bounds")
class Bounds:
    """The forward hook of format version 1, which holds two numbers. Pickles name this class."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if not is_float(output):
            return output
        most = torch.finfo(output.dtype).max
        low, high = (min(max(bound, -most), most) for bound in (self.low, self.high))
        return output.nan_to_num().clamp_(low, high)

    def _upgraded_for(self, layer: nn.Module) -> "Bounds":
        """The hook that takes its place when an instrumented layer is unpickled."""
        dtype = next((p.dtype for p in layer.parameters()), torch.float32)
        _store(layer, self.low, self.high, dtype, device_of(layer, torch.device("cpu")))
        return BufferBounds(self.low, self.high)


@stored_as("BufferBounds")
class BufferBounds(Bounds):
    """Clamps to the layer's buffers, which began as `low` and `high`. Pickles name this class."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__(low, high)
        self.version = FORMAT_VERSION
        # Unpickling the handle keeps PyTorch from giving this hook's key to a later hook.
        self.handle: Any = None

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if not isinstance(output, (Tensor, Proxy)):
            return output
        buffers: Any = module._buffers  # Reading them as attributes takes a microsecond each.
        return clamped(output, buffers["range_low"], buffers["range_high"])

    def _upgraded_for(self, layer: nn.Module) -> Bounds:
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version("A model from restrict_ranges", state.get("version"), FORMAT_VERSION)
        vars(self).update(state)


def _is_restricted(layer: nn.Module) -> bool:
    return any(isinstance(hook, BufferBounds) for hook in layer._forward_hooks.values())


def _as_tensors(low: float, high: float, dtype: torch.dtype) -> list[Tensor]:
    most = torch.finfo(dtype).max
    return [torch.tensor(min(max(x, -most), most), dtype=dtype, device="cpu") for x in (low, high)]


def _store(
    layer: nn.Module, low: float, high: float, dtype: torch.dtype, device: torch.device
) -> None:
    new = [t.to(device) for t in _as_tensors(low, high, torch.promote_types(dtype, torch.float32))]
    if _is_restricted(layer):  # Two clamps in a row are one.
        new = [layer.get_buffer(name).clamp(*new) for name in NAMES]
    elif taken := [name for name in NAMES if hasattr(layer, name)]:
        raise ValueError(f"restrict_ranges: {layer!r} already has an attribute {taken[0]!r}")
    else:
        layer.register_state_dict_post_hook(_note_version)
        layer.register_load_state_dict_pre_hook(check_stored_bounds)
    for name, bound in zip(NAMES, new, strict=True):
        layer.register_buffer(name, bound)


def restrict(
    layer: nn.Module, low: float, high: float, dtype: torch.dtype, device: torch.device
) -> None:
    """`dtype` and `device` are those of the layer's output."""
    _store(layer, low, high, dtype, device)
    if not _is_restricted(layer):
        hook = BufferBounds(low, high)
        hook.handle = layer.register_forward_hook(hook)


@stored_as("note_bounds_version")
def _note_version(layer: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """Pickles name this function."""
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
    *_: Any,
) -> None:
    """Runs before anything in `model` is loaded. Pickles name this function.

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
    """Then damaged bounds are refused before the layers ahead of them have been loaded."""
    if not _is_restricted(model):
        model.register_state_dict_post_hook(_note_version)
        model.register_load_state_dict_pre_hook(check_stored_bounds)


def in_format_1(model: Model) -> Model:
    """The model as a results file of version 1 knows it. Changed bounds stay in their buffers."""
    if not any(map(_is_restricted, model.modules())):
        return model
    twin = copy_of(model)
    for layer in twin.modules():
        for key, hook in layer._forward_hooks.items():
            if isinstance(hook, BufferBounds):
                now = torch.stack([layer.get_buffer(name) for name in NAMES]).cpu()
                first = torch.stack(_as_tensors(hook.low, hook.high, torch.float64))
                if now.equal(first.to(now.dtype)) or now.equal(first.float().to(now.dtype)):
                    layer._forward_hooks[key] = Bounds(hook.low, hook.high)
                    for name in NAMES:
                        delattr(layer, name)
    return twin
