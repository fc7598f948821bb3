"""cuDNN's persistent RNN kernels, called directly. PyTorch picks them only for a few shapes."""

import ctypes
import math
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tests.rnn import harness

from . import measure

# These are values of cuDNN's enums.
_PERSIST_STATIC, _TWO_BIASES, _PACKED = 1, 2, 1
_CELLS = {"LSTM": 2, "GRU": 3}
_DTYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}
_DEFAULT_MATH, _TENSOR_CORES, _FMA_ONLY = 0, 1, 3


class _Refused(Exception):
    """cuDNN has no such kernel for this layer."""


@cache
def _library() -> ctypes.CDLL:
    torch.backends.cudnn.version()  # It loads the library.
    return ctypes.CDLL("libcudnn.so.9")


def _call(name: str, *arguments: Any) -> None:
    passed = (ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in arguments)
    if status := getattr(_library(), f"cudnn{name}")(*passed):
        raise _Refused(f"cudnn{name} gave status {status}")


def _created(kind: str) -> ctypes.c_void_p:
    made = ctypes.c_void_p()
    _call(f"Create{kind}", ctypes.byref(made))
    return made


@cache
def _handle() -> ctypes.c_void_p:
    return _created("")


def _integers(*values: int) -> Any:
    return (ctypes.c_int * len(values))(*values)


def _sized(tensor: Tensor) -> tuple[ctypes.c_size_t, Tensor]:
    return ctypes.c_size_t(tensor.nbytes), tensor


class _Static:
    """A module's forward pass from a zero state, and with `grad` its backward pass too."""

    def __init__(self, module: Any, input: Tensor, grad: Tensor | None, owner: ExitStack) -> None:
        self.owner, self.input, self.grad, self.dtype = owner, input, grad, _DTYPES[input.dtype]
        (steps, batch, features), ways = input.shape, 1 + module.bidirectional
        self.output = input.new_empty(steps, batch, ways * module.hidden_size)
        self.weights = input.new_empty(0).set_(module.weight_ih_l0.untyped_storage())
        self.gradients = torch.empty_like(input), torch.empty_like(self.weights)
        self.lengths = torch.full((batch,), steps, dtype=torch.int32, device=input.device)
        self.layer, self.state = self._layer(module, features), self._descriptor("Tensor")
        shape = ways * module.num_layers, batch, module.hidden_size
        strides = _integers(batch * module.hidden_size, module.hidden_size, 1)
        _call("SetTensorNdDescriptor", self.state, self.dtype, 3, _integers(*shape), strides)
        self.x, self.y = self._sequence(input), self._sequence(self.output)
        sizes, self.mode = (ctypes.c_size_t(), ctypes.c_size_t()), int(grad is not None)
        _call(
            "GetRNNTempSpaceSizes",
            _handle(),
            self.layer,
            self.mode,
            self.x,
            *map(ctypes.byref, sizes),
        )
        self.spaces = [input.new_empty(size.value, dtype=torch.uint8) for size in sizes]

    def _descriptor(self, kind: str) -> ctypes.c_void_p:
        made = _created(f"{kind}Descriptor")
        self.owner.callback(_call, f"Destroy{kind}Descriptor", made)
        return made

    def _layer(self, module: Any, features: int) -> ctypes.c_void_p:
        dropout, layer = self._descriptor("Dropout"), self._descriptor("RNN")
        nothing = ctypes.c_float(0), None, ctypes.c_size_t(0), ctypes.c_ulonglong(0)
        _call("SetDropoutDescriptor", dropout, _handle(), *nothing)
        tf32 = torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]
        unit = _TENSOR_CORES if self.input.itemsize == 2 else _DEFAULT_MATH if tf32 else _FMA_ONLY
        kind = _PERSIST_STATIC, _CELLS[module.mode], _TWO_BIASES, int(module.bidirectional), 0
        types = self.dtype, _DTYPES[torch.float32], unit
        sizes = features, module.hidden_size, module.hidden_size, module.num_layers
        _call("SetRNNDescriptor_v8", layer, *kind, *types, *sizes, dropout, 0)
        return layer

    def _sequence(self, like: Tensor) -> ctypes.c_void_p:
        made, lengths = self._descriptor("RNNData"), _integers(*[len(like)] * like.shape[1])
        _call("SetRNNDataDescriptor", made, self.dtype, _PACKED, *like.shape, lengths, None)
        return made

    def __call__(self) -> None:
        _call("SetStream", _handle(), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        own, x, y = (_handle(), self.layer), (self.x, self.input), (self.y, self.output)
        spaces = [part for space in self.spaces for part in _sized(space)]
        memory, state = (*_sized(self.weights), *spaces), (self.state, None, None)
        _call("RNNForward", *own, self.mode, self.lengths, *x, *y, *state, *state, *memory)
        if self.grad is None:
            return
        of_input, of_weights = self.gradients
        flows = *y, self.grad, self.x, of_input, *state, None, *state, None
        _call("RNNBackwardData_v8", *own, self.lengths, *flows, *memory)
        sums = *_sized(of_weights.zero_()), *spaces
        _call("RNNBackwardWeights_v8", *own, 0, self.lengths, *x, self.state, None, *y, *sums)


class LayerByLayer(nn.ModuleList):
    """A stack of single layers. PyTorch picks cuDNN's persistent kernels only for those."""

    def forward(self, input: Tensor) -> tuple[Tensor]:
        for layer in self:
            input, _ = layer(input)
        return (input,)


def static_ms(module: nn.Module, input: Tensor, grad: Tensor | None, to_beat: float) -> float:
    """`PERSIST_STATIC`'s time in a graph, or infinity if it is refused or far over `to_beat`."""
    with ExitStack() as owner:
        try:
            work = _Static(module, input, grad, owner)
            work()
        except _Refused:
            return math.inf
        with torch.no_grad():
            harness.assert_near(
                work.output, module(input)[0], 2 * harness.tolerance_for(module, input)
            )
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return measure.graph_ms(work) if start.elapsed_time(end) < 2 * to_beat + 1 else math.inf
