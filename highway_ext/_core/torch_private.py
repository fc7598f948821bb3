"""Every private name of PyTorch that the package uses.

Read one as `torch_private.name` where it is needed, and never at import. It is looked up then, so a
release of torch that renames it breaks one feature, with a message that says which.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch


class Name(NamedTuple):
    path: str  # as pkgutil.resolve_name takes it
    feature: str  # what cannot work without it
    variable: str | None = None  # that the module at `path` must have


_NESTED = "a tool that takes a whole model"
_TRACING = "tracing a model"
_CHECKPOINTS = "fault injection"
_INT8_LAYERS = "an int8 layer"
_INT8_TRACING = "compiling an int8 operator"
_LINEAR = "InstrumentableLinear"
_LOOP = "exporting a recurrent layer as a loop"

NAMES = {
    "tree_leaves": Name("torch.utils._pytree:tree_leaves", _NESTED),
    "tree_map": Name("torch.utils._pytree:tree_map", _NESTED),
    "tree_map_only": Name("torch.utils._pytree:tree_map_only", _NESTED),
    "forward_ad": Name("torch.autograd.forward_ad", "an operator's derivative", "_current_level"),
    "below_autograd": Name("torch._C:_AutoDispatchBelowAutograd", "an operator's derivative"),
    "are_transforms_active": Name("torch._C:_are_functorch_transforms_active", "HighwayLSTM"),
    "dynamo_config": Name("torch._dynamo.config", "compiling an LSTM or a GRU", "allow_rnn"),
    "scan": Name("torch._higher_order_ops.scan:scan", _LOOP),
    "scan_operator": Name("torch._higher_order_ops.scan:scan_op", _LOOP),
    "transforms": Name("torch._C:_functorch.get_interpreter_stack", _LINEAR),
    "grad_transform": Name("torch._C:_functorch.TransformType.Grad", _LINEAR),
    "without_function_modes": Name("torch._C:DisableTorchFunction", _INT8_LAYERS),
    "global_hooks": Name("torch.nn.modules.module:_global_forward_hooks", _INT8_LAYERS),
    "global_pre_hooks": Name("torch.nn.modules.module:_global_forward_pre_hooks", _INT8_LAYERS),
    "assert_async": Name("torch:_assert_async", _INT8_LAYERS),
    "check_value": Name("torch:_check_value", _INT8_TRACING),
    "suggest_memory_format": Name("torch._prims_common:suggest_memory_format", _INT8_TRACING),
    "without_dispatch_modes": Name(
        "torch.utils._python_dispatch:_disable_current_modes", _INT8_TRACING
    ),
    "legacy_load": Name("torch.serialization:_legacy_load", "unpickling checked tensors"),
    "ConvNd": Name("torch.nn.modules.conv:_ConvNd", "instrument"),
    "pad": Name("torch._C:_nn.pad", _TRACING),
    "Patcher": Name("torch.fx._symbolic_trace:_Patcher", _TRACING),
    "patch_wrapped_functions": Name("torch.fx._symbolic_trace:_patch_wrapped_functions", _TRACING),
    "autowrap": Name("torch.fx._symbolic_trace:_autowrap_check", _TRACING),
    "disable_dynamo": Name("torch:_disable_dynamo", "fault injection"),
    "eval_frame": Name("torch._dynamo.eval_frame", "Campaign", "_stance"),
    "graph_task_id": Name("torch._C:_current_graph_task_id", _CHECKPOINTS),
    "saved_tensors_hooks": Name(
        "torch._C:_autograd._top_saved_tensors_default_hooks", _CHECKPOINTS
    ),
    "is_forward_grad_enabled": Name("torch._C:_is_fwd_grad_enabled", _CHECKPOINTS),
}

# Private attributes of torch's objects, which the code reads or overrides where it has the object.
ATTRIBUTES = {
    "Tensor": ("_base", "_version"),
    "Conv2d": (
        *("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"),
        *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
        *("_apply", "_save_to_state_dict", "_load_from_state_dict"),
        *("_call_impl", "_compiled_call_impl", "_conv_forward", "_reversed_padding_repeated_twice"),
    ),
    "LSTM": ("_flat_weights", "_flat_weights_names", "_init_flat_weights", "_update_flat_weights"),
    "Identity": ("_tensor_name",),  # a method of pruning
    "Tracer": ("_autowrap_function_ids",),
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    path, feature, variable = NAMES[name]
    try:
        found = pkgutil.resolve_name(path)
        if variable is not None:
            getattr(found, variable)
    except (AttributeError, ImportError) as error:
        missing = ".".join(filter(None, [*path.split(":"), variable]))
        raise NotImplementedError(
            f"highway_ext: {feature} needs {missing}, which torch {torch.__version__} does not "
            "have. Upgrade highway_ext, or use an earlier torch."
        ) from error
    globals()[name] = found
    return found


_this = sys.modules[__name__]


def is_forward_mode() -> bool:
    """Whether a forward-mode derivative is being taken."""
    return _this.forward_ad._current_level >= 0


def never_compiled(function: Callable[..., Any]) -> Any:
    """Like torch.compiler.disable, but it imports the compiler only when the function is called."""
    try:
        return _this.disable_dynamo(function)
    except NotImplementedError as error:
        message = str(error)

    @functools.wraps(function)
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(message)

    return refuse


def constant_when_compiled(function: Callable[..., Any]) -> Any:
    """Does what torch.compiler.assume_constant_result does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
