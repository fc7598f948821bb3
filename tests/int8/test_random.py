"""Seeded random convolutions equal the reference exactly."""

import pytest
import torch

from highway_ext import int8_conv2d, quantized_conv2d

from .cases import KINDS, describe, random_case, to
from .reference import assert_same


def assert_cases_match(device, kind, seeds):
    for seed in seeds:
        cases = random_case(kind, seed)
        for function, (arguments, expected) in zip(
            (int8_conv2d, quantized_conv2d), cases, strict=True
        ):
            found = function(**to(device, arguments))
            assert_same(found, expected, f"{kind} {seed}: {describe(arguments)}")


@pytest.mark.parametrize("first", [pytest.param(0, marks=pytest.mark.sanitize), 20, 40, 60])
@pytest.mark.parametrize("kind", KINDS)
def test_it_matches_the_reference(everywhere, kind, first):
    assert_cases_match(everywhere, kind, range(first, first + 20))


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def baseline():
    assert torch.ops.highway_ext.int8_force_cpu_baseline(True) == "baseline"
    yield
    torch.ops.highway_ext.int8_force_cpu_baseline(False)


@pytest.mark.parametrize("kind", KINDS)
def test_the_cpus_baseline_instructions_match_on_any_number_of_threads(baseline, threads, kind):
    assert_cases_match("cpu", kind, range(40))
