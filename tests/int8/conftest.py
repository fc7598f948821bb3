import contextlib

import pytest
import torch

TIERS = [pytest.param(tier, marks=pytest.mark.gpu) for tier in ("hopper", "ampere", "basic")]


def on_tier(tier):
    from highway_ext.int8 import _paths

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_paths.force(tier))
        except NotImplementedError as error:
            pytest.skip(str(error))
        yield "cuda"


@pytest.fixture(params=TIERS)
def gpu(request):
    """Runs the test on each of the GPU's tiers, and gives the device."""
    yield from on_tier(request.param)


@pytest.fixture(params=["cpu", *TIERS])
def everywhere(request):
    """Runs the test on the CPU and on each of the GPU's tiers, and gives the device."""
    yield from ["cpu"] if request.param == "cpu" else on_tier(request.param)


@pytest.fixture
def plain_float32():
    """Keeps float convolutions from cuDNN, whose TF32 and fast algorithms round more."""
    with torch.backends.cudnn.flags(enabled=False):
        yield
