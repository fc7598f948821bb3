import contextlib

import pytest
import torch

from highway_ext.int8 import _paths

GENERATIONS = [pytest.param(name, marks=pytest.mark.gpu) for name in _paths.GENERATIONS]


def on_generation(generation):
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_paths.force(generation))
        except NotImplementedError as error:
            pytest.skip(str(error))
        yield "cuda"


@pytest.fixture(params=GENERATIONS)
def gpu(request):
    """Runs the test on each generation of the GPU's kernels, and gives the device."""
    yield from on_generation(request.param)


@pytest.fixture(params=["cpu", *GENERATIONS])
def everywhere(request):
    """Runs the test on the CPU and on each generation of GPU kernels, and gives the device."""
    yield from ["cpu"] if request.param == "cpu" else on_generation(request.param)


@pytest.fixture
def plain_float32():
    """Keeps float convolutions from cuDNN, whose TF32 and fast algorithms round more."""
    with torch.backends.cudnn.flags(enabled=False):
        yield
