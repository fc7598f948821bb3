"""Which faults a campaign draws."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from highway_ext._sites.sites import Site
from highway_ext.faults import sample_size
from highway_ext.faults._table import Target
from highway_ext.faults.campaign._draws import Binomial, draw, key_of, permuted
from highway_ext.faults.campaign._plan import Plan
from highway_ext.faults.campaign._statistics import wilson

from .campaigns import campaign, images

SUM = Site.ACCUMULATOR
# Two float layers of different widths, and an int8 one, whose sum has no steps.
TARGETS = [
    Target("a", 0, {SUM: (2, 1, 3)}, {SUM: 32}, 2),
    Target("b", 0, {SUM: (1,)}, {SUM: 64}, 3),
    Target("c", 0, {SUM: (4,)}, {SUM: 32}, 0),
]
SPACE = [
    (number, place, step, bit)
    for number, target in enumerate(TARGETS)
    for place in range(np.prod(target.shapes[SUM]))
    for step in (range(target.steps) or [-1])
    for bit in range(target.widths[SUM])
]
UNLIKELY = 1e-4  # The seeds are fixed, so this is the chance that a sound sampler ever fails.


def plan(samples, images=1, **changes):
    drawn = {"seed": 0, "sites": ["accumulator"], "layers": [0, 1, 2], "samples": [], "lasting": []}
    effect = {"kind": "flip", "value": None, "bits": [], "bits_per_fault": 1}
    base = Plan(TARGETS, images, bit_error_rate=None, confidence=0.95, **drawn, **effect)
    return replace(base, **{"samples": [samples], "bits": list(range(64))} | changes)


def drawn(plan):
    """Each fault as (image, target, place, step, mask)."""
    trials, span = plan.trials[0], range(plan.samples[0])
    table = trials.faults(span)
    columns = [table[name].tolist() for name in ("target", "place", "step")]
    masks = table["operand"].astype(np.uint64).tolist()
    return list(zip(trials.images(span)[table["trial"]].tolist(), *columns, masks, strict=True))


@given(st.integers(1, 3000), st.integers(0, 99))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(permuted(np.arange(size), key_of(seed), size)) == list(range(size))


@pytest.mark.parametrize("size", [2, 3, 5, 17, 100])
def test_every_place_of_a_shuffle_is_uniform(size):
    keys = draw(key_of(0), np.arange(200 * size))
    for index in 0, size - 1:
        found = permuted(np.full(len(keys), index), keys, size)
        assert stats.chisquare(np.bincount(found, minlength=size)).pvalue > UNLIKELY


def test_one_shuffle_of_a_huge_space_is_uniform_in_its_high_and_low_digits():
    size = 3 * 2**60
    found = permuted(np.arange(50_000), key_of(0), size)
    for digits in found // (size // 96), found % 32, found // 32 % 577, np.diff(found) % 64:
        assert stats.chisquare(np.bincount(digits)).pvalue > UNLIKELY


def test_all_the_trials_are_every_fault_on_every_image_once():
    expected = [(image, *fault[:3], 1 << fault[3]) for image in range(3) for fault in SPACE]
    assert sorted(drawn(plan(len(expected), images=3))) == expected


def test_a_sample_is_uniform_over_faults_and_so_not_over_layers():
    counts = Counter(fault[1:] for fault in drawn(plan(40_000, images=20_000)))
    assert len(counts) == len(SPACE)
    assert stats.chisquare(list(counts.values())).pvalue > UNLIKELY


@given(st.integers(1, 400), st.integers(1, 50))
def test_images_get_equal_shares_in_runs_and_no_fault_twice(samples, count):
    faults = drawn(plan(samples, count))
    runs = [len(list(run)) for _, run in itertools.groupby(fault[0] for fault in faults)]
    assert len(runs) == min(samples, count) and max(runs) - min(runs) <= 1
    assert len(set(faults)) == samples


def test_a_larger_campaign_holds_a_smaller_ones_faults():
    assert set(drawn(plan(50, 7))) < set(drawn(plan(200, 7)))


def test_another_seed_draws_other_faults_and_other_images():
    first, second = (drawn(plan(20, 1000, seed=seed)) for seed in (0, 1))
    assert not set(first) & set(second)
    assert {fault[0] for fault in first} != {fault[0] for fault in second}


@pytest.mark.parametrize("rate", [None, 0.01])
def test_a_trial_does_not_depend_on_the_block_that_it_is_drawn_in(rate):
    trials = plan(40, 3, bit_error_rate=rate).trials[0]
    parts = [trials.faults(range(n, n + 1)) for n in range(40)]
    for number, part in enumerate(parts):
        part["trial"] = number
    assert np.array_equal(np.concatenate(parts), trials.faults(range(40)))


def test_three_bits_are_distinct_and_every_choice_of_them_occurs():
    bits = [0, 5, 30, 31, 63]
    faults = drawn(plan(3 * 10 + 4 * 4, layers=[1, 2], bits=bits, bits_per_fault=3))
    for target, own, times in (1, bits, 3), (2, bits[:4], 4):
        choices = [sum(1 << bit for bit in three) for three in itertools.combinations(own, 3)]
        assert Counter(f[4] for f in faults if f[1] == target) == dict.fromkeys(choices, times)


@pytest.mark.parametrize(("size", "chance"), [(10, 0.3), (10**9, 1e-9), (4 * 10**8, 1e-5)])
def test_the_number_of_errors_is_binomial(size, chance):
    counts = Binomial(size, chance)(draw(key_of(0), np.arange(20_000)))
    law = stats.binom(size, chance)
    edges = np.unique(law.ppf([0.1, 0.3, 0.5, 0.7, 0.9, 0.99]))
    shares = np.diff([0, *law.cdf(edges), 1])
    found = np.bincount(np.searchsorted(edges, counts))
    assert stats.chisquare(found, shares * len(counts)).pvalue > UNLIKELY


def test_a_bit_error_rate_strikes_each_bit_alike_and_once_at_most():
    trials = plan(2000, 5, bit_error_rate=0.02).trials[0]
    table = trials.faults(range(2000))
    assert len(np.unique(table)) == len(table)
    table["trial"] = 0
    counts = np.unique(table, return_counts=True)[1]
    assert len(counts) == len(SPACE) and stats.chisquare(counts).pvalue > UNLIKELY
    assert stats.binomtest(len(table), 2000 * len(SPACE), 0.02).pvalue > UNLIKELY


def test_rates_of_0_and_1_strike_nothing_and_everything():
    assert drawn(plan(3, bit_error_rate=0.0)) == []
    assert sorted(drawn(plan(1, bit_error_rate=1.0))) == sorted(drawn(plan(len(SPACE))))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(1, 12))
def test_shards_cover_each_trial_once_and_differ_in_size_by_one_at_most(samples, count):
    whole = replace(plan(1), sites=["accumulator"] * len(samples), samples=samples)
    shards = [
        [trials.first_row + n for trials, span in whole.spans((index, count)) for n in span]
        for index in range(count)
    ]
    assert sorted(itertools.chain(*shards)) == list(range(sum(samples)))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_sample_sizes_are_the_published_ones():
    assert [sample_size(), sample_size(0.05), sample_size(0.01, 0.99)] == [9604, 385, 16588]
    assert [sample_size(0.05, population=n) for n in (1, 100, 10**12)] == [1, 80, 385]


def test_a_campaign_draws_what_its_margin_calls_for_and_no_more_than_there_is():
    biases = (3 + 4 + 5) * 32 * len(images())
    expected = {"bias": sample_size(0.05, 0.9, biases)}
    assert campaign(sites="bias", samples=None, margin=0.05, confidence=0.9).samples == expected
    assert campaign(sites="bias", samples=None).samples == {"bias": sample_size(population=biases)}
    assert campaign(sites="bias", samples=None, exhaustive=True).samples == {"bias": biases}
    assert campaign(sites="bias", samples=10**9).samples == {"bias": biases}
    assert campaign(sites="bias", samples=None, bit_error_rate=0.1).samples == {"bias": 9604}


@given(st.integers(0, 500), st.integers(0, 10**6), st.sampled_from([0.5, 0.95, 0.999]))
def test_intervals_are_wilsons(count, others, confidence):
    total = max(1, count + others)
    rate = wilson(count, total, confidence)
    expected = stats.binomtest(count, total).proportion_ci(confidence, "wilson")
    assert (rate.low, rate.high) == pytest.approx(expected, rel=1e-9)
    assert 0 <= rate.low <= rate.value <= rate.high <= 1
