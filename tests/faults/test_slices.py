"""Random slices, which overlap each other and single faults, strike as their single faults do."""

import itertools
import random

import pytest
import torch
from torch import nn

from highway_ext import instrument, quantize_model
from highway_ext.faults import Campaign, Fault, inject
from tests.conv.reference import assert_same_bits

from .campaigns import images, small_cnn
from .reference import IN_CHAIN, SITES

ALL = slice(None)
EFFECTS = [{"bits": 6}, {"bits": [1, 5], "kind": "stuck_at_1"}, {"bits": 5, "kind": "stuck_at_0"}]
EFFECTS += [{"value": 3}, {"value": 0}]


def output_of(model, x, faults):
    with inject(model, faults), torch.no_grad():
        return model(x)


def random_entry(size):
    start = random.randrange(size)
    return random.choice([start, ALL, slice(start, None), slice(start % 2, start + 1, 2)])


def covered(entry, size):
    return range(size)[entry] if isinstance(entry, slice) else [entry]


def random_fault(layer, site, shape, steps, batch):
    """Returns the fault, and those that it stands for."""
    options = random.choice(EFFECTS) | {"image": random.choice([None, None, *range(batch)])}
    index, step = list(map(random_entry, shape)), random_entry(steps) if steps else None
    places = itertools.product(*map(covered, index, shape), covered(step, steps))
    singles = [Fault(layer, site, at, step=each, **options) for *at, each in places]
    return Fault(layer, site, index, step=step, **options), singles


def assert_slices_are_their_singles(model, x, sites, steps, name="", output=None):
    layer = model.get_submodule(name)
    shapes = {"weight": layer.weight.shape, "bias": layer.bias.shape, "input": x.shape[1:]}
    output, changed = output or model(x).shape[1:], 0
    for count in 1, 2, 2, 3, 5, 12:
        chosen = random.sample(sites, random.randint(1, 2))
        pairs = [
            random_fault(name, site, shapes.get(site, output), steps * (site in IN_CHAIN), len(x))
            for site in random.choices(chosen, k=count)
        ]
        found = output_of(model, x, [whole for whole, _ in pairs])
        assert_same_bits(found, output_of(model, x, [f for _, singles in pairs for f in singles]))
        changed += not found.equal(model(x))
    assert changed


@pytest.mark.sanitize
@pytest.mark.parametrize("number", range(8))
def test_in_a_convolution(device, number):
    random.seed(number)
    dtype = [torch.float32, torch.float16, torch.float64, torch.bfloat16][number % 4]
    layout = torch.channels_last if number % 3 else torch.contiguous_format
    layer = nn.Conv2d(4, 4, (2, 3), stride=(1, 2), padding=1, groups=2)
    x = torch.randn(1 + number % 3, 4, 2, 5).to(device, dtype, memory_format=layout)
    assert_slices_are_their_singles(instrument(layer).to(device, dtype), x, list(SITES), 12)


@pytest.mark.parametrize("site", ["weight", "accumulator"])
def test_dozens_of_slices_may_meet_in_one_sum(device, site):
    layer, x = instrument(nn.Conv2d(2, 2, 2)).to(device), torch.randn(2, 2, 3, 3, device=device)
    shape, steps = ((2, 2, 2, 2), 0) if site == "weight" else ((2, 2, 2), 8)
    pairs = [random_fault("", site, shape, steps, 2) for _ in range(120)]
    expected = output_of(layer, x, [fault for _, singles in pairs for fault in singles])
    assert_same_bits(output_of(layer, x, [whole for whole, _ in pairs]), expected)


@pytest.mark.parametrize("tokens", [(), (3,), (2, 3), (2, 2, 2, 2)], ids=str)
def test_in_a_linear_layer(device, tokens):
    layer, x = instrument(nn.Linear(5, 4)).to(device), torch.randn(2, *tokens, 5, device=device)
    assert_slices_are_their_singles(layer, x, list(SITES), 5)


def test_in_a_layer_on_its_own_kernels(device):
    layer, x = nn.Conv1d(3, 4, 2).to(device), torch.randn(2, 3, 5, device=device)
    assert_slices_are_their_singles(layer, x, list(SITES), 6)


def test_in_an_int8_layer(device):
    x = torch.randn(2, 3, 4, 4, device=device)
    model = quantize_model(nn.Sequential(nn.Conv2d(3, 4, 2)).to(device).eval(), [x])
    sites = ["weight", "input", "output", "accumulator"]
    assert_slices_are_their_singles(model, x, sites, 0, "0")


def test_a_slice_of_every_multiply_in_a_large_layer_needs_no_list(device):
    layer = instrument(nn.Conv2d(64, 64, 3, bias=False)).to(device)
    x = torch.randn(1, 64, 32, 32, device=device)
    negated = Fault("", "input_operand", (ALL, ALL, ALL), step=ALL, bits=31)
    assert output_of(layer, x, negated).equal(-layer(x))


@pytest.mark.parametrize("per", ["image", "dataset"])
def test_a_campaign_gives_them_the_outcomes_of_their_singles(device, per):
    shapes = {"weight": (3, 2, 3, 3), "output": (3, 6, 6), "accumulator": (3, 6, 6)}
    entries = [[], []]
    for site in [*shapes] * 2:
        index, step = list(map(random_entry, shapes[site])), 3 if site in IN_CHAIN else None
        places = itertools.product(*map(covered, index, shapes[site]))
        entries[0].append(Fault("first", site, index, step=step, bits=24))
        entries[1].append([Fault("first", site, at, step=step, bits=24) for at in places])
    options = {"per": per, "metric": lambda y, _: y.sum(1), "progress": False}
    found, expected = (
        [
            row.metric
            for row in Campaign(small_cnn().to(device), images(), faults=f, **options).run()
        ]
        for f in entries
    )
    assert found == expected and len(set(found)) > 3


def test_slices_in_the_same_places_strike_in_their_order(device):
    layer, x = instrument(nn.Conv2d(2, 3, 2)).to(device), torch.randn(2, 2, 4, 4, device=device)
    effects = [{"bits": 30}, {"bits": [23, 30], "kind": "stuck_at_0"}, {"bits": [23, 31]}]

    def faults(effects, rows, columns):
        return [
            Fault("", "accumulator", (1, row, column), step=5, **effect)
            for effect, row, column in itertools.product(effects, rows, columns)
        ]

    outputs = []
    for order in effects, effects[::-1]:
        outputs.append(output_of(layer, x, faults(order, [ALL], [ALL])))
        assert_same_bits(outputs[-1], output_of(layer, x, faults(order, range(3), range(3))))
    assert not torch.equal(*outputs)
