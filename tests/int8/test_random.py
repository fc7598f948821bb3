"""Seeded random convolutions equal the reference exactly."""

import pytest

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


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["baseline", "avx2", "avx512"])
def test_each_instruction_set_matches_on_any_number_of_threads(
    instructions, threads, name, kind, count
):
    instructions(name)
    threads(count)
    assert_cases_match("cpu", kind, range(40))
