"""A drop-in honours inner modules that were replaced, or that have hooks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.quantization import quantize_dynamic

from highway_ext.compat import stanza

from .kinds import SIZES, assert_all_near, make, make_input, make_state, randomised, results, run

STATES = {"augmented": 1, "alternating": 3, "bidirectional": 2, "stanza": 4, "stanza cells": 4}
every_kind_with_parts = pytest.mark.parametrize("kind", STATES)


def made(kind, device="cpu"):
    if kind == "stanza cells":
        return make("stanza", 0.5, device).eval()
    return make(kind, device=device)


@every_kind_with_parts
@pytest.mark.parametrize("with_state", [False, True])
def test_a_hook_on_any_part_runs_and_changes_no_result(device, kind, with_state):
    module, input = made(kind, device), make_input(device)
    hx = make_state(STATES[kind], device) if with_state else None
    expected = results(module, input, hx)
    for name, part in module.named_modules():
        if isinstance(part, nn.ModuleList):
            continue
        calls = []
        with part.register_forward_hook(lambda *_, calls=calls: calls.append(None)):
            assert_all_near(results(module, input, hx), expected)
        assert calls, name


class LowRank(nn.Module):
    """Like a LoRA layer, it shows its base's weight as its own."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.delta = nn.Parameter(0.3 * torch.randn_like(base.weight))

    def forward(self, x):
        return self.base(x) + F.linear(x, self.delta)


@pytest.mark.parametrize("name", ["input_linearity", "state_linearity"])
def test_an_adapter_on_an_inner_linear_layer_takes_part_and_learns(name):
    module, input = made("alternating"), make_input()
    merged = copy.deepcopy(module)
    adapter = LowRank(getattr(module.layer_1.cell, name))
    setattr(module.layer_1.cell, name, adapter)
    weight = getattr(merged.layer_1.cell, name).weight
    weight.data += adapter.delta.data
    found, expected = run(module, input)[0], run(merged, input)[0]
    torch.testing.assert_close(found, expected)
    (found.sum() + expected.sum()).backward()
    torch.testing.assert_close(adapter.delta.grad, weight.grad)


@every_kind_with_parts
@torch.no_grad()
def test_a_dynamically_quantized_model_stays_close(kind):
    module, input = made(kind).eval(), make_input()
    found, expected = run(quantize_dynamic(module), input)[0], run(module, input)[0]
    assert 0 < (found - expected).norm() < 0.05 * expected.norm()


def test_recurrent_dropout_is_the_same_step_by_step(device):
    one_way = randomised(stanza.HighwayLSTM(*SIZES, rec_dropout=0.5)).to(device)
    augmented, input = make("augmented", 0.5, device), make_input(device)
    for module, part in (one_way, one_way.lstm[0]), (augmented, augmented.cell):
        expected = results(module, input)
        part.register_forward_hook(lambda *_: None)
        assert_all_near(results(module, input), expected)
