"""How a campaign runs: on the model's own kernels, and by whichever runner is quicker."""

import copy

import pytest
import torch
from torch import nn

from highway_ext.faults.campaign import _execution, _ways
from highway_ext.faults.campaign._full_passes import FullPasses
from highway_ext.faults.campaign._sweep import Sweep

from .campaigns import Around, campaign, images, small_cnn

OWN = {"instrumented": False, "batch_size": 4, "bits": [0, 29, 30], "samples": 15}


@torch.no_grad()
def by_hook(model, image, fault):
    """The output for a batch of four copies, from PyTorch alone."""
    model = copy.deepcopy(model)
    layer = model.get_submodule(fault.layer)

    def flipped(tensor):
        tensor = tensor.clone()
        tensor.view(torch.int32)[(..., *fault.index)] ^= 1 << fault.bits[0]
        return tensor

    if fault.site == "output":
        layer.register_forward_hook(lambda layer, inputs, output: flipped(output))
    elif fault.site == "input":
        layer.register_forward_pre_hook(lambda layer, inputs: flipped(inputs[0]))
    else:
        getattr(layer, fault.site).copy_(flipped(getattr(layer, fault.site)))
    return model(torch.cat([image] * 4))[:1]


@pytest.mark.parametrize("shortcuts", [True, False])
def test_without_instrumenting_a_trial_is_a_hook_on_the_models_own_kernels(device, shortcuts):
    model, inputs = small_cnn().to(device), torch.randn(6, 2, 6, 6, device=device)
    made = campaign(
        model, inputs, sites=["weight", "bias", "input", "output"], shortcuts=shortcuts, **OWN
    )
    assert isinstance(made._execution.ways.runner, Sweep) == shortcuts
    results = made.run()
    assert len({row.outcome for row in results}) > 2
    for row in results:
        again, output, _ = made.replay(row)
        expected = by_hook(model, inputs[[row.image]], row.faults[0])
        assert again == row
        torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("per", ["image", "dataset"])
def test_every_pass_then_has_one_size_so_a_model_that_rounds_by_size_is_batched(per, tmp_path):
    sizes, model = [], Around(lambda model, x: model(x) * (1 + len(x) / 64))
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    made = campaign(model, per=per, shortcuts=False, **OWN)
    sizes.clear()
    results = made.run(tmp_path / "results")
    assert sizes.count(4) > 8 and set(sizes) == {1, 4}  # The fingerprints take single images.
    assert made.replay(7).row == results[7]
    for change, message in (
        ({"batch_size": 8}, "batch_size=4, not 8"),
        (
            {"instrumented": True, "batch_size": 1},
            "instrumented=False, not True",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            campaign(model, per=per, shortcuts=False, **OWN | change).run(tmp_path / "results")


@pytest.mark.parametrize("per", ["image", "dataset"])
def test_short_cuts_then_change_no_bit(device, per):
    narrow = nn.Linear(128, 6), nn.Linear(6, 40), nn.ReLU(inplace=True), nn.Linear(40, 16)
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.SiLU(), nn.Flatten(), *narrow).to(device).eval()
    options = OWN | {
        "per": per,
        "batch_size": 16,
        "metric": lambda y, _: y.view(torch.int32).sum(1),
    }
    first, second = (campaign(model, shortcuts=each, **options) for each in (True, False))
    assert isinstance(first._execution.ways.runner, Sweep)
    assert list(first.run()) == list(second.run())


def test_a_model_that_mixes_its_images_is_not_padded():
    model = Around(lambda model, x: model(x + x.sum(0)))
    with pytest.warns(UserWarning, match="each pass takes one image") as caught:
        made = campaign(model, **OWN)
    row, _, clean = made.replay(0)
    assert len(caught) == 1 and clean.equal(model(images()[[row.image]]))


@pytest.mark.parametrize("per", ["image", "dataset"])
@pytest.mark.parametrize(
    ("timed", "real", "expected"),
    [(9, 9, "SSSSS"), (0.5, 0.5, "SSFFF"), (0.5, 9, "SSFSS")],
    ids=["sweep", "whole passes", "and back"],
)
def test_a_long_campaign_takes_the_quicker_way_to_the_same_rows(
    monkeypatch, per, timed, real, expected
):
    """A pass in the sweep takes a second by this clock."""
    made = campaign(sites="output", samples=10, per=per)
    rows, used, note = list(made.run()), [], _ways.Ways.note

    def noting(ways, seconds, passes, left):
        used.append("S" if isinstance(ways.runner, Sweep) else "F")
        if len(used) > 1:
            note(ways, passes * (1 if used[-1] == "S" else real), passes, 100)

    monkeypatch.setattr(_execution.Execution, "_block_sizes", lambda *_: (2, 2))
    monkeypatch.setattr(_ways.Ways, "note", noting)
    measure = FullPasses.seconds_an_image
    monkeypatch.setattr(FullPasses, "seconds_an_image", lambda own: timed * (measure(own) > 0))
    assert list(made.run()) == rows and "".join(used) == expected
