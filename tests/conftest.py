import random

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from highway_ext import native

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
# Hypothesis also draws the literals of every loaded file, so any edit would change the examples.
providers._get_local_constants = lambda: providers._local_constants


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed_global_generators():
    """A test's parameter of the same name would replace this, so the name is none that it takes."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    """Compiled modules share one frame, and with it one limit on recompilations."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def threads():
    """Gives torch.set_num_threads, and undoes it."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def instructions():
    """Gives a function that keeps the CPU kernels to the named instruction set, and undoes it."""

    def force(name):
        if not native._force_instruction_set(name):
            pytest.skip(f"this processor has no {name}")
        assert native._instruction_set() == name

    yield force
    native._force_instruction_set(None)
