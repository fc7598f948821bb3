import pytest

from highway_ext.matching import _paths

GPU_MODES = [pytest.param(mode, marks=pytest.mark.gpu) for mode in ("roomy", "cramped")]


def in_mode(mode):
    with _paths.force(cramped=mode == "cramped"):
        yield "cuda"


@pytest.fixture(params=GPU_MODES)
def gpu(request):
    """Runs the test on the GPU in each mode, and gives the device."""
    yield from in_mode(request.param)


@pytest.fixture(params=["cpu", *GPU_MODES])
def everywhere(request):
    """Runs the test on the CPU and on the GPU in each mode, and gives the device."""
    yield from ["cpu"] if request.param == "cpu" else in_mode(request.param)
