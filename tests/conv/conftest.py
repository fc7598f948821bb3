import pytest


@pytest.fixture(params=["avx512", "avx2", "baseline", pytest.param("cuda", marks=pytest.mark.gpu)])
def everywhere(request, instructions):
    """Runs the test with each of the CPU's instruction sets and on the GPU. Gives the device."""
    if request.param == "cuda":
        return "cuda"
    instructions(request.param)
    return "cpu"
