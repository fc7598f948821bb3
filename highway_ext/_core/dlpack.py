"""Other libraries' arrays as tensors that share their memory.

A `label` is how an error starts, such as "histogram: x".
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import DLDeviceType, to_dlpack

from . import dlpack_streams as streams
from .array_types import Array as Array
from .dlpack_streams import cupy_of
from .loader import native
from .operators import untraced

_ON_GPU = (DLDeviceType.kDLCUDA, DLDeviceType.kDLCUDAManaged)
_LEGACY_DEFAULT_STREAM = 1
_NUMPY_EXPORTS_READ_ONLY = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_array(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray)) or hasattr(type(value), "__dlpack__")


def is_on_gpu(array: Any) -> bool:
    """Whether all of it is on one GPU. An array that is spread over several has no device."""
    try:
        return array.__dlpack_device__()[0] in _ON_GPU
    except BufferError:
        return False


@functools.cache
def _finalizer(compiler_is_loaded: bool) -> Callable[..., None]:
    """A tensor may end inside a compiled function, which traces whatever Python then runs."""
    return torch.compiler.disable(streams.give_back) if compiler_is_loaded else streams.give_back


def _export(array: Any, **stream: int) -> Any:
    try:
        return array.__dlpack__(**stream, max_version=(1, 0))
    except TypeError:  # The producer is older than DLPack 1.0.
        return array.__dlpack__(**stream)


def _capsule(array: Any) -> Any:
    """On a GPU, the producer makes our stream wait for its own."""
    kind, index = array.__dlpack_device__()
    if kind not in _ON_GPU:
        return _export(array)
    with torch.cuda.device(index):
        stream = torch.cuda.current_stream().cuda_stream
        return _export(array, stream=stream or _LEGACY_DEFAULT_STREAM)


def _obstacle(array: Any) -> str | None:
    """What keeps DLPack from describing a NumPy or CuPy array where it lies."""
    if not array.dtype.isnative:
        return f"has the foreign byte order of {array.dtype.str!r}"
    on_host = isinstance(array, np.ndarray)
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    aligned = array.flags.aligned if on_host else array.data.ptr % array.itemsize == 0
    if not aligned or any(step % array.itemsize for step in steps):
        return f"is not aligned to its elements of {array.itemsize} bytes"
    if on_host and not (array.flags.writeable or _NUMPY_EXPORTS_READ_ONLY):
        return "is read-only"
    return None


def _unwritable(label: str, reason: str) -> ValueError:
    return ValueError(f"{label} {reason}, but an array that can be written in place is expected")


def _exportable(label: str, array: Any, writable: bool) -> Any:
    """A NumPy or CuPy array, or a copy where it must be. bfloat16 comes as its bits."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{label}'s type is {type(array)}, but an array without a mask is expected")
    dtype = array.dtype
    if dtype.kind == "V" and dtype.name == "bfloat16":
        array = array.view(np.int16)
    elif dtype.kind not in "biufc" or dtype.char in "gG":
        raise TypeError(f"{label}'s dtype is {dtype!r}, but one that DLPack has is expected")
    obstacle = _obstacle(array)
    if obstacle and writable:
        raise _unwritable(label, obstacle)
    if obstacle and not isinstance(array, np.ndarray):  # A GPU cannot read it even to copy it.
        raise BufferError(f"{label} cannot be shared through DLPack: it {obstacle}")
    return array.astype(array.dtype.newbyteorder("="), order="C") if obstacle else array


def _open(label: str, array: Any, writable: bool) -> tuple[Tensor, list[int]]:
    """A view that keeps the producer's memory, and the dimensions along which it is reversed."""
    familiar = isinstance(array, np.ndarray) or cupy_of(array) is not None
    source = _exportable(label, array, writable) if familiar else array
    try:
        tensor, reversed_dims, may_write = native._open_capsule(_capsule(source))
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BufferError(f"{label} cannot be shared through DLPack: {error}") from error
    if writable:
        if may_write is None and not familiar:
            raise _unwritable(label, "comes in a capsule that cannot say if it is read-only")
        if may_write is False:
            raise _unwritable(label, "is read-only")
        if reversed_dims:
            raise _unwritable(label, f"has a negative stride in dimension {min(reversed_dims)}")
    if source is not array and array.dtype.kind == "V":
        tensor = tensor.view(torch.bfloat16)
    return tensor, reversed_dims


def _borrow(label: str, array: Any, writable: bool) -> Tensor:
    tensor, reversed_dims = _open(label, array, writable)
    if tensor.is_cuda:
        # A second storage, whose end tells that our last kernel has been launched.
        lent, tensor = tensor, torch.from_dlpack(to_dlpack(tensor))
        stream = torch.cuda.current_stream(lent.device)
        give_back = _finalizer("torch._dynamo" in sys.modules)
        weakref.finalize(tensor.untyped_storage(), give_back, array, lent, stream).atexit = False
    if reversed_dims:
        bits = tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))  # flip lacks some dtypes.
        tensor = bits.flip(reversed_dims).view(tensor.dtype)
    return tensor


def borrow(label: str, array: Any, writable: bool = False) -> Tensor:
    """A tensor for one call's kernels. The array is given back once it and its views are gone."""
    if torch.compiler.is_dynamo_compiling() and isinstance(array, np.ndarray):
        return torch.from_numpy(array)  # The compiler has made a tensor of it already.
    return untraced(_borrow)(label, array, writable)


def write_into(label: str, array: Any, write: Callable[[Tensor], Tensor]) -> Tensor:
    """Calls `write` with a tensor over the array's memory, which may outlive the call."""
    tensor, _ = _open(label, array, writable=True)
    written = write(tensor)
    if tensor.is_cuda:
        streams.give_back(array, tensor.detach(), torch.cuda.current_stream(tensor.device))
    return written


def apart_from(out: Tensor, tensor: Tensor, *, in_place: bool) -> Tensor:
    """`tensor`, or a copy if `out` lies over it; with `in_place`, other than element for element.

    The operators know an alias by its storage, and every borrowed array has one of its own.
    """
    first, second = out.untyped_storage(), tensor.untyped_storage()
    overlap = -first.nbytes() < first.data_ptr() - second.data_ptr() < second.nbytes()
    layouts = {(t.data_ptr(), t.stride(), t.itemsize) for t in (out, tensor)}
    return tensor.clone() if overlap and not (in_place and len(layouts) == 1) else tensor
