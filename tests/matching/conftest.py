import pytest

from highway_ext.matching import _paths
from highway_ext.matching._tables import Table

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


@pytest.fixture(params=["cpu", "composed", pytest.param("cuda", marks=pytest.mark.gpu)])
def every_way(request, monkeypatch):
    """For a source or a tensor of strengths. The CPU can take the GPU's way too."""
    if request.param != "composed":
        yield request.param
        return
    monkeypatch.setattr(Table, "for_its_device", Table.for_a_gpu)
    with _paths.force_composition():
        yield "cpu"
