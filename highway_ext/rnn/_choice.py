"""Decides whether a call of an LSTM or a GRU runs on our kernels or on PyTorch's own code.

A *plain* call is one that `nn.LSTM` could take. What concerns its tensors is decided in
csrc/rnn/plain.cpp, and docs/reference/rnn.md lists the rules for users.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core import torch_private
from .._core.loader import BUILT, native
from . import _tracing

# nn.LSTM's forward calls these, and ours does not.
_OVERRIDABLE = (
    *("check_input", "check_hidden_size", "check_forward_args", "permute_hidden"),
    *("get_expected_hidden_size", "get_expected_cell_size"),
)


def attributes_of(module: Any) -> tuple[Any, ...] | None:
    """The fields of the C++ PlainLayer, or None if this call must not go that way."""
    if torch.compiler.is_compiling() or _tracing.is_recorded():
        return None  # Those tools know PyTorch's operator.
    if torch_private.are_transforms_active() or torch_private.is_forward_mode():
        return None
    return (
        module.mode == "GRU",
        module.input_size,
        module.hidden_size,
        module.proj_size,
        module.num_layers,
        bool(module.bidirectional),
        bool(module.bias),
        bool(module.batch_first),
        module.dropout if module.training else 0.0,
        bool(module.training),
    )


def is_faster(attributes: tuple[Any, ...], input: Any) -> bool | None:
    """Returns None for an input that only PyTorch's `forward` takes."""
    return native._rnn_is_faster(attributes, *_data_of(input))


def is_ordinary(attributes: tuple[Any, ...], module: Any, input: Any, hx: Any) -> bool:
    """Whether a plain call that is faster on the kernels means to them what it means to PyTorch."""
    return native._rnn_is_ordinary(attributes, *_data_of(input), module._flat_weights, hx)


def overrides_checks(module: Any) -> bool:
    kind, base = type(module), nn.GRU if module.mode == "GRU" else nn.LSTM
    return any(getattr(kind, name, None) is not getattr(base, name, None) for name in _OVERRIDABLE)


def has_kernels(module: Any, input: Any) -> bool:
    """Whether the kernels have this cell, on the input's device."""
    data, _ = _data_of(input)
    if not isinstance(data, Tensor):
        return False
    return (data.is_cpu and not module.proj_size) or (data.is_cuda and not BUILT["why_cpu_only"])


def is_packing_faster(input: Tensor) -> bool:
    """Whether PyTorch's operator on packed segments beats a loop of plain operations.

    On the CPU, the time of its backward pass grows with the square of the steps.
    """
    return not (input.is_cpu and torch.is_grad_enabled())


def _data_of(input: Any) -> tuple[Any, Tensor | None]:
    return (input.data, input.batch_sizes) if isinstance(input, PackedSequence) else (input, None)
