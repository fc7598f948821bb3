"""Trials in which the model raises."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from highway_ext import instrument, quantize_model
from highway_ext.faults import Results, _inject_table, add_checksums
from highway_ext.faults.campaign import _crashes

from .campaigns import LABELS, Around, Unwell, assert_as_by_hand, campaign, images, small_cnn
from .reference import SITES

pytestmark = pytest.mark.filterwarnings("ignore:Campaign")

OPTIONS = {"bits": [0, 29, 30], "samples": 40}


def checked(scores, error=Unwell):
    if (scores.abs() > 1e20).any():
        raise error
    return scores


def raising(error=Unwell, model=None):
    return Around(lambda model, x: checked(model(x), error), model)


def with_a_hook():
    model = small_cnn()
    model.flatten.register_forward_hook(lambda module, inputs, output: checked(output))
    return model


def asserted(model, x):
    scores = model(x)
    torch._assert(~(scores.abs() > 1e20).any(), "too large")
    return scores


@pytest.mark.parametrize("shortcuts", [True, False])
@pytest.mark.parametrize(
    "model", [raising(), with_a_hook(), Around(asserted)], ids=["branch", "hook", "assertion"]
)
def test_a_trial_that_raises_has_crashed_and_the_others_keep_their_outcomes(
    device, model, shortcuts
):
    model, inputs = instrument(model).to(device), images().to(device)
    made = campaign(model, inputs, labels=LABELS, shortcuts=shortcuts, **OPTIONS)
    results = made.run()
    assert_as_by_hand(model, inputs, results)
    for site, rates in results.rates().items():
        crashed = [row for row in results if (row.site, row.outcome) == (site, "crashed")]
        assert rates.crashed.count == len(crashed) > 0 and not any(row.correct for row in crashed)
        assert rates.harmful.count == len(crashed) + rates.critical.count + rates.non_finite.count
    again, error, _ = made.replay(crashed[0])
    assert again == crashed[0] and isinstance(error, (Unwell, AssertionError))
    assert results.to_pandas().outcome.tolist() == [row.outcome for row in results]


@pytest.mark.parametrize("instrumented", [True, False])
def test_a_crash_is_found_among_faults_that_have_spread(device, instrumented):
    layers = nn.Linear(4, 16), nn.Linear(16, 3), nn.Linear(3, 16), nn.Linear(16, 5)
    layers[2].register_forward_hook(lambda module, inputs, output: checked(output))
    model, inputs = nn.Sequential(*layers).to(device).eval(), torch.randn(6, 4)
    options = OPTIONS | {"sites": "output", "layers": "0", "instrumented": instrumented}
    found, expected = (
        list(campaign(model, inputs, shortcuts=each, batch_size=8, **options).run())
        for each in (True, False)
    )
    assert found == expected and {"crashed", "tolerable"} <= {row.outcome for row in found}


def looking_up():
    """It runs in batches, and a huge score is an index out of range."""
    rest = nn.ModuleList([small_cnn(), nn.Embedding.from_pretrained(torch.zeros(1, 1))])
    return Around(lambda m, x: (y := m[0](x)) + m[1]((y.abs() > 1e20).long())[..., 0], rest)


@pytest.mark.parametrize("shortcuts", [True, False])
def test_a_crash_in_a_batch_is_found_at_every_site(shortcuts):
    results = campaign(
        looking_up(), sites=SITES, bits=[0, 30], samples=20, shortcuts=shortcuts
    ).run()
    assert all(rates.crashed.count for rates in results.rates().values())
    assert_as_by_hand(instrument(looking_up()), images(), results)


def test_a_value_may_crash_every_trial_and_an_alarm_before_a_crash_counts():
    options = {"sites": "output", "layers": "model.last", "samples": 5, "value": 1e30}
    rates = campaign(add_checksums(raising()), **options).run().rates()["output"]
    assert rates.crashed.count == rates.coverage.count == 5


def test_an_int8_model_can_crash():
    model = quantize_model(small_cnn(), [images()])
    limit = model(images()).abs().max() * 1.01
    model = Around(lambda model, x: (y := model(x), checked(y / limit * 1e20))[0], model)
    results = campaign(model, sites="accumulator", bits=[0, 29], samples=20).run()
    assert results.rates()["accumulator"].crashed.count
    assert_as_by_hand(instrument(model), images(), results)


@pytest.mark.parametrize(
    "error",
    [
        KeyboardInterrupt(),
        MemoryError(),
        TimeoutError(),
        torch.OutOfMemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_what_befalls_the_machine_is_no_crash(error):
    with pytest.raises(type(error)):
        campaign(raising(error), **OPTIONS).run()


def test_an_error_in_critical_is_no_crash():
    with pytest.raises(Unwell):
        campaign(critical=lambda a, b: checked(a)[:, 0] > b[:, 0], **OPTIONS).run()


def test_a_model_that_raises_with_no_fault_has_not_crashed():
    inputs = images()
    inputs[3] *= 1e30
    with pytest.raises(Unwell):
        campaign(with_a_hook(), inputs, **OPTIONS).run()


@pytest.mark.parametrize("shortcuts", [True, False])
def test_an_error_in_the_injection_is_no_crash(monkeypatch, shortcuts):
    made = campaign(sites="accumulator", layers="last", shortcuts=shortcuts)
    monkeypatch.setattr(_inject_table, "_fitting", None)
    with pytest.raises(TypeError, match="not callable"):
        made.run()


@pytest.mark.parametrize("shortcuts", [True, False])
def test_each_new_process_gets_past_an_assertion_on_the_device(tmp_path, monkeypatch, shortcuts):
    """A stand-in for a GPU, which fails from an index out of range until it is started again."""
    lookup, failures = torch.embedding, []

    def embedding(weight, indices, *others):
        failures.extend(indices[indices > 0])
        return lookup(weight, indices * 0, *others)

    def wait_for(device):
        if failures:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def critical(outputs, clean):
        wait_for(None)
        return outputs.argmax(1) != clean.argmax(1)

    options = {"critical": critical, "shortcuts": shortcuts}
    made = campaign(looking_up(), labels=LABELS, bits=[0, 30], samples=6, **options)
    expected = list(made.run())
    crashes = sum(row.outcome == "crashed" for row in expected)
    monkeypatch.setattr(torch, "embedding", embedding)
    monkeypatch.setattr(_crashes, "wait_for", wait_for)
    monkeypatch.setattr("highway_ext.faults.campaign._execution.wait_for", wait_for)
    for restarts in range(2 * crashes + 1):  # noqa: B007
        failures.clear()
        try:
            made.run(tmp_path / "results")
            break
        except RuntimeError as error:
            assert "in a new process" in str(error)
    assert restarts > crashes > 1 and list(Results(tmp_path / "results")) == expected


@pytest.mark.gpu
def test_a_real_assertion_on_the_gpu_is_a_crash_after_two_restarts(tmp_path):
    options = {"sites": "output", "layers": "model.0.last", "samples": 1, "value": 1e30}
    program = f"""
import sys
from tests.faults.test_crashes import campaign, looking_up
campaign(looking_up().cuda(), **{options}).run(sys.argv[1])
"""
    for _ in range(2):
        command, root = (
            [sys.executable, "-c", program, tmp_path / "results"],
            Path(__file__).parents[2],
        )
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=200)
        assert "a trial failed an assertion on the GPU" in done.stderr, done.stderr[-2000:]
    [row] = campaign(looking_up().cuda(), **options).run(tmp_path / "results")
    assert row.outcome == "crashed"
