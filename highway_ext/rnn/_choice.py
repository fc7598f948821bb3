"""Decides whether a call of an LSTM or a GRU runs on our kernels or on PyTorch's own code.

A *plain* call is one that `nn.LSTM` could take. It goes to the kernels only where the figures in
docs/performance.md show no loss. docs/reference/rnn.md lists the rules for users.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core import torch_private
from .._core.arguments import FLOAT_DTYPES, is_dense
from .._core.loader import BUILT, native
from . import _tracing
from ._tracing import autocast_dtype

# One step is slower than nn.LSTM's, and this is the shortest call that was measured to be faster.
_FEWEST_STEPS = 12
_MOST_TOKENS = 2**31 - 1
# The least hidden size and batch from which cuDNN's products win. Here and below, a bound on the
# batch lies between two columns of the table of sizes.
_TOO_WIDE = (640, 513), (1280, 129), (1536, 33)
# The hidden sizes and batches where it also wins in inference, on one layer that runs one way.
_LOST_IN_INFERENCE = (
    (range(1, 96), range(1, 5)),
    (range(96, 192), range(513, _MOST_TOKENS)),
    (range(640, 1025), range(5, 33)),
)
# nn.LSTM's forward calls these, and ours does not.
_OVERRIDABLE = (
    *("check_input", "check_hidden_size", "check_forward_args", "permute_hidden"),
    *("get_expected_hidden_size", "get_expected_cell_size"),
)


class Work(NamedTuple):
    """What decides a plain call's speed."""

    hidden: int
    batch: int
    steps: int
    dtype: torch.dtype  # under autocast, autocast's
    trains: bool
    is_ragged: bool
    is_single: bool  # one layer, in one direction


def is_faster_on_gpu(work: Work, tf32: bool, major: int) -> bool:
    """`major` is that of the card's compute capability."""
    if work.dtype == torch.float64 or (work.dtype == torch.float32 and not tf32) or major < 8:
        return False  # These have only the stepwise path.
    if work.steps < _FEWEST_STEPS:
        return False
    if any(work.hidden >= hidden and work.batch >= batch for hidden, batch in _TOO_WIDE):
        return False
    if work.is_single and not (work.trains or work.is_ragged):
        return not any(work.hidden in h and work.batch in b for h, b in _LOST_IN_INFERENCE)
    return True


def is_faster_on_cpu(work: Work) -> bool:
    """PyTorch gives full rows to oneDNN, which is often the faster, and loops over ragged ones."""
    return work.is_ragged and work.steps >= _FEWEST_STEPS and work.dtype == torch.float32


def is_packing_faster(input: Tensor) -> bool:
    """Whether PyTorch's operator on packed segments beats a loop of plain operations.

    On the CPU, the time of its backward pass grows with the square of the steps.
    """
    return not (input.is_cpu and torch.is_grad_enabled())


def has_kernels(module: Any, input: Any) -> bool:
    """Whether the kernels have this cell, on the input's device."""
    data = input.data if isinstance(input, PackedSequence) else input
    if module.mode != "LSTM" or module.proj_size or not isinstance(data, Tensor):
        return False
    return data.is_cpu or (data.is_cuda and not BUILT["why_cpu_only"])


def is_one_step(module: Any, input: Any) -> bool:
    return isinstance(input, Tensor) and input.dim() in (2, 3) and _sizes(module, input)[0] == 1


def is_worth_kernels(module: Any, input: Any) -> bool:
    """Whether a plain call would gain, and no tool that knows PyTorch's operator is watching."""
    if not has_kernels(module, input) or _tracing.is_recorded() or torch.compiler.is_compiling():
        return False
    if torch_private.are_transforms_active() or torch_private.is_forward_mode():
        return False
    is_packed = isinstance(input, PackedSequence)
    data = input.data if is_packed else input
    if not _is_plain(data) or data.dim() not in ((2,) if is_packed else (2, 3)) or not data.numel():
        return False
    steps, batch = _sizes(module, input)
    work = Work(
        module.hidden_size,
        batch,
        steps,
        _computed_dtype(data, autocast_dtype(data)),
        trains=torch.is_grad_enabled(),
        is_ragged=is_packed and len(data) != steps * batch,
        is_single=module.num_layers == 1 and not module.bidirectional,
    )
    if data.is_cpu:
        return is_faster_on_cpu(work)
    return is_faster_on_gpu(work, native._lstm_allows_tf32(), _major(data.device))


def is_ordinary(module: Any, input: Any, hx: Any) -> bool:
    """Whether a plain call that is worth the kernels means to them just what it means to PyTorch.

    If not, PyTorch runs it or refuses it, so the errors are those that the caller knows.
    """
    kind = type(module)
    if any(getattr(kind, name) is not getattr(nn.LSTM, name) for name in _OVERRIDABLE):
        return False
    data = input.data if isinstance(input, PackedSequence) else input
    if data.shape[-1] != module.input_size or math.prod(data.shape[:-1]) > _MOST_TOKENS:
        return False
    if hx is not None and not (isinstance(hx, (tuple, list)) and len(hx) == 2):
        return False
    device, autocast = data.device, autocast_dtype(data)
    dtype = _computed_dtype(data, autocast)
    for tensor in *module._flat_weights, *(hx or ()):
        if not _is_plain(tensor) or tensor.device != device:
            return False
        if _computed_dtype(tensor, autocast) != dtype:
            return False
    batch = () if data is input and data.dim() == 2 else _sizes(module, input)[1:]
    shape = module.num_layers * (2 if module.bidirectional else 1), *batch, module.hidden_size
    return all(part.shape == shape for part in hx or ())


def _sizes(module: Any, input: Any) -> tuple[int, int]:
    """The steps and the batch."""
    if isinstance(input, PackedSequence):
        return len(input.batch_sizes), int(input.batch_sizes[0])
    if input.dim() == 2:
        return input.shape[0], 1
    first, second, _ = input.shape
    return (second, first) if module.batch_first else (first, second)


def _is_plain(value: Any) -> bool:
    """A subclass, such as a sharded or quantized weight, knows PyTorch's operator and not ours."""
    return type(value) in (Tensor, nn.Parameter) and is_dense(value) and value.dtype in FLOAT_DTYPES


def _computed_dtype(tensor: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    return tensor.dtype if autocast is None or tensor.dtype == torch.float64 else autocast


@functools.cache
def _major(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]
