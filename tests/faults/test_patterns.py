"""Slices and random values, against the single faults that they stand for."""

import pickle

import pytest
import torch
from torch import nn

from highway_ext import conv2d, instrument, quantize_model
from highway_ext.faults import Fault, inject

ALL = slice(None)


def output_of(model, x, faults):
    with inject(model, faults), torch.no_grad():
        return model(x)


def test_a_slice_is_a_dead_channel_or_a_corrupt_row(device):
    layer, x = instrument(nn.Conv2d(2, 3, 3).to(device)), torch.randn(2, 2, 6, 6, device=device)
    expected = layer(x).detach()
    expected[:, 1] = 0
    expected[0, 2, 3, 1::2] *= -1
    dead = Fault("", "output", (1, ALL, ALL), value=0)
    row = Fault("", "output", (2, 3, slice(1, 99, 2)), bits=31, image=0)
    assert output_of(layer, x, [dead, row]).equal(expected)


@pytest.mark.parametrize("site", ["accumulator", "input_operand", "weight_operand"])
def test_one_fault_is_a_stuck_multiplier_in_a_systolic_array(device, site):
    layer, x = instrument(nn.Conv2d(2, 4, 3).to(device)), torch.randn(2, 2, 4, 4, device=device)
    effect = {"bits": 22, "kind": "stuck_at_1"}
    singles = [
        Fault("", site, (channel, y, x), step=step, **effect)
        for channel in (1, 3)
        for y in range(2)
        for x in range(2)
        for step in range(2, 18, 4)
    ]
    whole = Fault("", site, (slice(1, None, 2), ALL, ALL), step=slice(2, None, 4), **effect)
    found = output_of(layer, x, whole)
    assert found.equal(output_of(layer, x, singles)) and not found.equal(layer(x))
    assert found.equal(conv2d(x, layer.weight, layer.bias, faults=whole))


def test_an_int8_layer_takes_slices_and_random_values(device):
    x = torch.randn(2, 2, 4, 4, device=device)
    model = quantize_model(nn.Sequential(nn.Conv2d(2, 4, 3)).to(device).eval(), [x])
    singles = [Fault("0", "weight", (1, 0, 2, n), kind="random", seed=4) for n in range(3)]
    found = output_of(model, x, Fault("0", "weight", (1, 0, 2, ALL), kind="random", seed=4))
    assert found.equal(output_of(model, x, singles))
    assert (found != model(x)).any(3).any(2).any(0).tolist() == [False, True, False, False]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_a_random_value_has_even_bits_that_its_seed_and_place_decide(device, dtype):
    def drawn(x, seed):
        return output_of(nn.Identity(), x, Fault("", "output", ALL, kind="random", seed=seed))

    x = torch.randn(1, 4000, device=device, dtype=dtype)
    found = drawn(x, 1).view(torch.uint8)
    assert found.equal(drawn(-x, 1).view(torch.uint8))
    assert not found.equal(drawn(x, 2).view(torch.uint8))
    bits = found.view(4000, -1, 1).cpu() >> torch.arange(8) & 1
    assert (bits.float().mean(0) - 0.5).abs().max() < 0.04  # five standard errors


def test_such_a_fault_is_hashed_printed_and_pickled():
    fault = Fault("a", "accumulator", (slice(0, 4, 1), 2), kind="random", step=ALL, forward=3)
    same = Fault("a", "accumulator", (slice(4), 2), kind="random", seed=0, step=ALL, forward=3)
    assert len({fault, same, eval(repr(fault)), pickle.loads(pickle.dumps(fault))}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"index": slice(3, 3)}, "a slice that is not empty"),
        ({"index": (0, slice(-2, None))}, r"index\[1\].start is -2"),
        ({"seed": 1}, "seed is 1"),
        ({"kind": "random"}, "bits is 0"),
        ({"parameter": "weight"}, "parameter is 'weight'"),
        ({"forward": -1}, "forward is -1"),
    ],
)
def test_a_bad_field_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Fault(**{"layer": "", "site": "output", "index": 0, "bits": 0} | options)


def test_a_slice_that_starts_outside_or_is_too_large_is_refused():
    layer, x = instrument(nn.Conv2d(64, 64, 3)), torch.zeros(1, 64, 32, 32)
    with pytest.raises(IndexError, match=r"shape \[64, 30, 30\]"):
        output_of(layer, x, Fault("", "output", (0, slice(30, None), 0), bits=0))
    with pytest.raises(ValueError, match=r"strike 33,177,600 values.*at most 2\^24"):
        output_of(layer, x, Fault("", "accumulator", (ALL, ALL, ALL), kind="random", step=ALL))
