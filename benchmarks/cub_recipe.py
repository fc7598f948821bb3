"""The sort recipe on CUB's radix sort, through cub_recipe.cu."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.cpp_extension import CUDA_HOME


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "cub_recipe.so")
        command = [f"{CUDA_HOME}/bin/nvcc", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        command += ["-o", str(built), str(Path(__file__).with_suffix(".cu"))]
        subprocess.run(command, check=True)
        return ctypes.CDLL(str(built))


def prepared(x: Tensor, reference: Tensor) -> Callable[[], Tensor]:
    """Returns a call that matches float32 rows one by one, in memory that is allocated here."""
    count = x.shape[1]
    positions = torch.arange(count, dtype=torch.int32, device=x.device)
    workspace, output = x.new_empty(3 * count + 2**20), torch.empty_like(x)
    room = positions, torch.empty_like(x[0]), torch.empty_like(positions), workspace

    def run() -> Tensor:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        for *rows, result in zip(x, reference, output, strict=True):
            pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (*rows, *room, result))
            error = _library().match_row(
                *pointers, ctypes.c_size_t(workspace.nbytes), count, stream
            )
            assert error == 0, f"CUB's sort failed with CUDA error {error}"
        return output

    return run
