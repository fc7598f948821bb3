"""A campaign's weight and bias faults, against a model whose parameter is really changed."""

import copy

import pytest
import torch
from torch import nn

from highway_ext import instrument

from .campaigns import Around, assert_as_by_hand, campaign, pattern

pytestmark = pytest.mark.filterwarnings("ignore:Campaign")


def layers():
    """`alias` is `cell` under another name, and `twin` holds its weight but has its own bias."""
    found = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("cell", "twin", "rare")})
    for number, parameter in enumerate(found.requires_grad_(False).parameters()):
        parameter.copy_(pattern(*parameter.shape, phase=number))
    found["alias"], found.twin.weight = found.cell, found.cell.weight
    return found


def recurrent(model, x):
    state = x[:, 0]
    for step in range(4):
        state = model.cell(state + x[:, step]).clamp(-1, 1)
    return state


FORWARDS = {
    "recurrent": recurrent,
    "alias": lambda model, x: model.alias(model.cell(x[:, 0])),
    "tied": lambda model, x: model.cell(model.twin(x[:, 0])),
    "folded": lambda model, x: model.cell(x[:, 0]) + model.twin(x.flatten(0, 1)).view_as(x)[:, 1],
    "later inputs": lambda model, x: (
        model.rare(x[:, 0]) if x[0, 0, 0] == pattern(3, 4, 3)[0, 0, 0] else recurrent(model, x)
    ),
}


@pytest.mark.parametrize("shortcuts", [True, False])
@pytest.mark.parametrize("name", FORWARDS)
def test_a_fault_counts_once_and_is_there_at_every_call(device, name, shortcuts):
    model, inputs = Around(FORWARDS[name], layers()).to(device), pattern(3, 4, 3).to(device)
    options = {"sites": ["weight", "bias"], "samples": None, "exhaustive": True, "bits": [24, 30]}
    made = campaign(model, inputs, layers="model.alias", shortcuts=shortcuts, **options)
    assert made.samples == {"weight": 3 * 9 * 2, "bias": 3 * 3 * 2}
    results, twin = made.run(), instrument(model)
    for row in results:
        [fault], broken, image = row.faults, copy.deepcopy(twin), inputs[[row.image]]
        getattr(broken.model.cell, fault.site).view(torch.int32)[fault.index] ^= 1 << fault.bits[0]
        output, clean = broken(image), twin(image)
        assert (fault.layer, fault.call) == ("model.cell", None)
        assert row.top == (output.argmax() if output.isfinite().all() else None)
        assert (row.outcome == "masked") == output.equal(clean)
    assert_as_by_hand(twin, inputs, [row for row in results if row.image > 0])


def test_a_tied_weight_counts_once_among_all_the_layers():
    options = {"sites": ["weight", "bias"], "samples": None, "exhaustive": True, "bits": 30}
    results = campaign(Around(FORWARDS["tied"], layers()), pattern(1, 4, 3), **options).run()
    assert {key: rates.trials for key, rates in results.rates("layer").items()} == {
        ("weight", "model.twin"): 9,
        ("bias", "model.twin"): 3,
        ("bias", "model.cell"): 3,
    }
    assert (results.parameter_share, list(results.left_out)) == (
        15 / 27,
        ["model.rare.weight", "model.rare.bias"],
    )


@pytest.mark.parametrize("shortcuts", [True, False])
def test_a_tied_embedding_takes_the_fault_too(shortcuts):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Flatten(), nn.Linear(3, 5, bias=False)).eval()
    model[2].weight, inputs = model[0].weight, torch.arange(4)[:, None]
    results = campaign(model, inputs, sites="weight", bits=[0, 31], shortcuts=shortcuts).run()
    assert results.left_out == {}
    assert_as_by_hand(instrument(model), inputs, results)


def test_a_bit_error_rate_draws_one_map_for_all_the_calls():
    model, inputs = Around(recurrent, layers()), pattern(3, 4, 3)
    results = campaign(model, inputs, sites="weight", bit_error_rate=0.02, samples=30).run()
    assert {fault.call for row in results for fault in row.faults} == {None}
    assert_as_by_hand(instrument(model), inputs, results)
