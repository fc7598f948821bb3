"""`python -m highway_ext` prints what was built, the GPUs found, and the kernels they will use."""

import argparse
import os
import platform
from collections.abc import Iterator
from itertools import groupby

import torch

from ._build.architectures import what_is_left_out
from ._core.arguments import FLOAT_DTYPES
from ._core.loader import BUILT, FOLDER, native
from .rnn import _paths

_BATCH = 32
_LIMITS = "HIGHWAY_EXT_TIER", "HIGHWAY_EXT_CARD"


def _lstm_paths(dtype: torch.dtype) -> str:
    runs = groupby(range(16, 8192, 16), lambda hidden: _paths.plan(hidden, _BATCH, dtype).path.name)
    *bounded, (last, _) = [(path, max(sizes)) for path, sizes in runs]
    return "".join(f"{path} up to hidden {size}, then " for path, size in bounded) + last


def _describe_gpu(index: int) -> Iterator[str]:
    major, minor = torch.cuda.get_device_capability(index)
    yield f"GPU {index}: {torch.cuda.get_device_name(index)}, compute capability {major}.{minor}"
    if BUILT["why_cpu_only"]:
        yield "  not usable by this build"
        return
    with torch.cuda.device(index):
        try:
            device = native._current_device()
        except (RuntimeError, ValueError) as error:
            yield f"  not usable by this build: {error}"
            return
        yield f"  tier: {device.tier.name}"
        yield f"  {device.multiprocessors} multiprocessors, {device.shared_bytes} shared bytes each"
        for dtype in FLOAT_DTYPES:
            yield f"  HighwayLSTM, {dtype}, batch {_BATCH}: {_lstm_paths(dtype)}"


def _describe() -> Iterator[str]:
    yield f"highway_ext {BUILT['version']}"
    yield f"Python {platform.python_version()}, torch {torch.__version__}"
    if BUILT["why_cpu_only"]:
        yield f"built for the CPU only, because {BUILT['why_cpu_only']}"
    else:
        yield f"built with nvcc {BUILT['nvcc']} for {' '.join(BUILT['architectures'])}"
    if left_out := what_is_left_out(BUILT["architectures"]):
        yield left_out
    yield f"libraries in {FOLDER / 'lib'}"
    yield f"CPU: {native._instruction_set()} kernels, {torch.get_num_threads()} threads"
    for name in filter(os.environ.get, _LIMITS):
        yield f"GPUs are limited by {name}={os.environ[name]}"
    if not torch.cuda.is_available():
        yield "GPU: none found"
        return
    for index in range(torch.cuda.device_count()):
        yield from _describe_gpu(index)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m highway_ext", description=__doc__).parse_args()
    print(*_describe(), sep="\n")
