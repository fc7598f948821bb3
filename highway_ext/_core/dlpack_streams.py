"""Gives a borrowed GPU array back to its producer, without making the caller wait.

DLPack orders our kernels after the producer's, but not the other way: a producer that got its
memory back at once could reuse it while they are still queued.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .loader import native

# Its thread starts with the first GPU array.
_keeper = ThreadPoolExecutor(1, "highway_ext_dlpack")


def cupy_of(array: object) -> Any:
    """CuPy, if the array is one of its own."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(array, cupy.ndarray) else None


def _keep_until(done: torch.cuda.Event, kept: list[Tensor]) -> None:
    with torch.cuda.device(done.device):
        native._ignore_captures_in_this_thread()
        done.synchronize()
        kept.clear()


def give_back(array: object, tensor: Tensor, stream: torch.cuda.Stream) -> None:
    """Keeps `tensor`, which holds the array's memory, until the work now in `stream` is done."""
    with torch.cuda.device(tensor.device), torch.cuda.stream(stream):
        if torch.cuda.is_current_stream_capturing():
            return  # As with tensors, a graph's inputs are the caller's to keep.
        done = stream.record_event(torch.cuda.Event(blocking=True))
        if cupy := cupy_of(array):
            # CuPy's arrays can change, so what it does next has to come after our kernels.
            cupy.cuda.runtime.streamWaitEvent(cupy.cuda.get_current_stream().ptr, done.cuda_event)
    try:
        _keeper.submit(_keep_until, done, [tensor])
    except RuntimeError:  # The interpreter is shutting down, and its pools take no more work.
        done.synchronize()
