import pytest
import torch

from highway_ext import native


@pytest.fixture(params=["avx512", "avx2", "baseline", pytest.param("cuda", marks=pytest.mark.gpu)])
def everywhere(request):
    """Runs the test with each of the CPU's instruction sets and on the GPU. Gives the device."""
    if request.param == "cuda":
        yield "cuda"
        return
    if not native._conv_force_instruction_set(request.param):
        pytest.skip(f"needs {request.param}")
    yield "cpu"
    native._conv_force_instruction_set(None)


@pytest.fixture
def threads():
    """Gives torch.set_num_threads, and undoes it."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
