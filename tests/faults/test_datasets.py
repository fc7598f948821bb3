"""Faults that are held across a data set, the user's own lists, and metrics."""

import collections
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import Dataset

from highway_ext import instrument, quantize_model
from highway_ext.faults import Fault, Results, add_checksums, inject, merge, plot_error_rates
from highway_ext.faults.campaign._statistics import mean_of, share_over_trials

from .campaigns import (
    LABELS,
    Around,
    assert_as_by_hand,
    by_hand,
    campaign,
    images,
    small_cnn,
    twice,
)
from .test_crashes import looking_up

pytestmark = pytest.mark.filterwarnings("ignore:Campaign", "ignore:.*damaged or cut short")

ALL = slice(None)
HELD = {"per": "dataset", "labels": LABELS, "samples": 12}
Trial = collections.namedtuple("Trial", "image faults")
LIST = [
    Fault("last", "output", 2, value=torch.nan),
    Fault("first", "weight", (0, 0, 0, 0), bits=30),
    Fault("first", "output", (1, ALL, ALL), value=0),
    [Fault("second", "bias", 1, value=9), Fault("last", "input", slice(4), kind="random", seed=3)],
    Fault("second", "accumulator", (ALL, 0, 0), step=slice(1, None, 3), bits=0, kind="stuck_at_0"),
    Fault("pool", "output", (0, 0, 0), value=40),
]
LISTED = {"sites": None, "samples": None, "faults": LIST}


def label_score(outputs, labels):
    return outputs.gather(1, labels[:, None])[:, 0]


def assert_held_as_by_hand(twin, inputs, results):
    assert len({row.outcome for row in results}) > 1
    for row in results:
        outcomes, tops = zip(
            *(by_hand(twin, inputs, Trial(n, row.faults)) for n in range(6)), strict=True
        )
        assert +collections.Counter(row.outcomes) == collections.Counter(outcomes)
        assert row.accuracy == np.equal(tops, LABELS).mean() and row.image is None
        order = "crashed", "non_finite", "critical", "tolerable", "masked"
        assert row.outcome == min(outcomes, key=order.index)


@pytest.mark.parametrize("shortcuts", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"sites": ["weight", "output", "accumulator"], "bits": [0, 29, 30]},
        {"bit_error_rate": 0.002},
        {"model": looking_up(), "bits": [0, 30]},
        LISTED,
    ],
    ids=["single", "rate", "crashes", "list"],
)
def test_a_trial_on_the_data_set_is_that_trial_on_each_image(device, options, shortcuts):
    if "model" in options and device == "cuda":
        pytest.skip("the index out of range would end the CUDA context")
    options = HELD | {"model": small_cnn().to(device), "inputs": images().to(device)} | options
    made = campaign(batch_size=4, shortcuts=shortcuts, **options)
    results = made.run()
    assert_held_as_by_hand(instrument(options["model"]), options["inputs"], results)
    assert all(made.replay(row).row == row for row in list(results)[::3])


def test_an_int8_model_holds_a_map_across_the_data_set():
    model = instrument(quantize_model(small_cnn(), [images()]))
    results = campaign(model, sites="weight", bit_error_rate=0.01, **HELD).run()
    assert_held_as_by_hand(model, images(), results)


def test_a_map_takes_one_pass_for_each_batch():
    sizes, model = [], small_cnn()
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    options = {"sites": "weight", "bit_error_rate": 0.01, "samples": 16, "batch_size": 8}
    made = campaign(model, images(24), per="dataset", **options)
    sizes.clear()
    made.run()
    assert sizes.count(8) == 1 + 3 * (1 + 16)  # a check, and for each batch a clean pass too


def test_rates_count_images_and_their_intervals_count_trials():
    made = campaign(add_checksums(small_cnn()), sites="weight", bits=[0, 30], **HELD)
    results = made.run()
    rates, table = results.rates()["weight"], results.to_pandas()
    assert rates.trials == 12 and rates.critical.total == 72
    assert (
        rates.critical.count == table.critical.sum() == sum(r.outcomes["critical"] for r in results)
    )
    assert rates.accuracy.value == pytest.approx(table.accuracy.mean())
    assert rates.clean_accuracy.low == rates.clean_accuracy.high == table.clean_accuracy[0]
    assert rates.coverage.total == rates.harmful.count > 0
    assert rates.detected.count == table.detected.sum() >= rates.coverage.count
    assert sum(each.trials for each in results.rates(["layer", "bit"]).values()) == 12
    assert "12 trials, each on 6 inputs" in str(results)


@pytest.mark.parametrize(
    ("a", "b", "ruin"), [(70, 30, 0), (70, 30, 0.05), (0.3, 0.3, 0), (9, 1, 0.5)]
)
def test_the_interval_covers_the_truth_though_a_trials_images_fail_together(a, b, ruin):
    random, truth = np.random.default_rng(0), a / (a + b) * (1 - ruin)
    shares = random.beta(a, b, (1000, 20)) * (random.random((1000, 20)) >= ruin)
    found = [
        share_over_trials(n.sum(), (n**2).sum(), 20, 500, 0.95)
        for n in random.binomial(500, shares)
    ]
    assert np.mean([rate.low <= truth <= rate.high for rate in found]) > 0.93


@pytest.mark.parametrize("count", [2, 3, 4, 5, 30, 201, 202, 5000])
def test_a_means_interval_is_students(count):
    values = np.random.default_rng(0).normal(3, 2, count)
    found = mean_of(values.sum(), (values**2).sum(), count, 0, 0.99)
    expected = stats.t.interval(0.99, count - 1, values.mean(), stats.sem(values))
    assert (found.low, found.high) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("shortcuts", [True, False])
def test_a_metric_is_stored_for_each_trial_and_its_mean_leaves_out_what_has_no_number(
    shortcuts, tmp_path
):
    options = {"labels": LABELS, "metric": label_score, "bits": [22, 30], "shortcuts": shortcuts}
    made = campaign(looking_up(), sites="output", **options)
    results = made.run()
    for row in results:
        again, output, clean = made.replay(row)
        assert again == row and row.clean_metric == clean[0, LABELS[row.image]]
        has_number = row.outcome != "crashed" and output[0, LABELS[row.image]].isfinite()
        assert row.metric == (output[0, LABELS[row.image]] if has_number else None)
    rates, values = results.rates()["output"], [r.metric for r in results if r.metric is not None]
    assert rates.metric.missing == 60 - len(values) > 0 == rates.clean_metric.missing
    expected = stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))
    assert (rates.metric.low, rates.metric.high) == pytest.approx(expected)
    assert rates.accuracy is not None and "with no number" in str(results)
    assert results.to_pandas("site").metric[0] == pytest.approx(np.mean(values))
    assert results.plot(tmp_path / "plot.png", "metric").axes[0].get_ylabel() == "metric"


def test_a_metric_takes_any_labels_and_its_mean_over_the_data_set_ignores_the_batch(device):
    def overlap(outputs, masks):
        found = outputs[:, 0] > 0
        return (found & masks).sum((1, 2)) / (found | masks).sum((1, 2))

    model, masks = small_cnn().first.to(device), images()[:, 0] > 0
    options = {"per": "dataset", "labels": masks, "metric": overlap, "samples": 8, "bits": 31}
    first, second = (list(campaign(model, batch_size=n, **options).run()) for n in (1, 4))
    assert first == second and first[0].accuracy is None
    twin = instrument(model)
    for row in first:
        with inject(twin, row.faults):
            values = overlap(twin(images().to(device)), masks.to(device))
        assert row.metric == pytest.approx(values.mean().item())


@pytest.mark.parametrize("shortcuts", [True, False])
@pytest.mark.parametrize("entries", [LIST, [LIST[0], LIST[1], LIST[5]]], ids=["any", "single"])
def test_a_list_runs_each_entry_on_each_input(device, entries, shortcuts):
    model, inputs = small_cnn().to(device), images().to(device)
    results = campaign(
        model, inputs, shortcuts=shortcuts, **LISTED | {"faults": iter(entries)}
    ).run()
    tuples = [tuple(each) if isinstance(each, list) else (each,) for each in entries]
    assert [(r.image, r.faults) for r in results] == [(n, e) for n in range(6) for e in tuples]
    assert_as_by_hand(instrument(model), inputs, results)


def test_a_lists_rates_and_table_group_by_what_each_entry_has_one_of():
    results = campaign(**LISTED).run()
    found = {site: rates.trials for site, rates in results.rates().items()}
    assert found == {"weight": 6, "output": 18, "accumulator": 6, "mixed": 6}
    assert results.to_pandas().entry.tolist() == list(range(6)) * 6
    with pytest.raises(ValueError, match="by is 'layer'"):
        results.rates("layer")
    single = campaign(**LISTED | {"faults": LIST[1]}).run()
    assert list(single.rates(["layer", "bit"])) == [("weight", "first", 30)]


def test_a_holders_own_parameter_strikes_together_with_a_layer_inside_it():
    class Shifted(Around):
        def forward(self, x):
            return self.model(x + self.shift)

    model = Shifted(None)
    model.shift = torch.nn.Parameter(torch.zeros(6))
    shift, score = Fault("", "weight", 0, value=0.5), Fault("model.last", "output", 4, value=99)
    results = campaign(model, **LISTED | {"faults": [[shift, score], shift]}).run()
    assert_as_by_hand(instrument(model), images(), results)
    assert {row.top for row in list(results)[::2]} == {4}


def test_a_listed_fault_keeps_its_call_its_pass_and_its_turn():
    def weight(**options):
        return Fault("model.last", "weight", (0, ALL), **options)

    entries = [
        weight(value=9, call=1),
        weight(value=9, forward=1),
        [weight(value=9, call=0), weight(bits=31)],
        [weight(bits=31), weight(value=9, call=0)],
        Fault("model.last", "output", 3, value=9, call=None, forward=0),
    ]
    model, options = (
        twice(),
        {"forward_fn": lambda m, x: m(x) + m(-x), "metric": lambda y, _: y.sum(1)},
    )
    twin = instrument(model)
    for row in campaign(model, images(2), **LISTED | {"faults": entries}, **options).run():
        with inject(twin, row.faults):
            assert row.metric == options["forward_fn"](twin, images(2)[[row.image]]).sum(1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"faults": []}, ValueError, r"faults is \[\]"),
        ({"faults": [LIST[0], []]}, ValueError, r"faults\[1\] is \[\]"),
        ({"faults": ["first"]}, TypeError, "type is <class 'str'>"),
        ({"samples": 5}, ValueError, "faults and samples cannot"),
        ({"layers": "first"}, ValueError, "faults and layers cannot"),
        ({"faults": [Fault("last", "bias", 0, bits=0, image=1)]}, ValueError, "image is 1"),
        ({"faults": [Fault("lats", "bias", 0, bits=0)]}, ValueError, "such as 'last'"),
        ({"faults": [Fault("last", "bias", 5, bits=0)]}, IndexError, r"shape \[5\]"),
        ({"faults": [Fault("last", "output", 0, bits=0, call=1)]}, ValueError, "never strike"),
        ({"faults": [Fault("last", "bias", 0, bits=0, forward=1)]}, ValueError, "never strike"),
        ({"instrumented": False}, ValueError, "inside a sum"),
    ],
)
def test_a_bad_list_is_refused_when_the_campaign_is_made(options, error, message):
    with pytest.raises(error, match=message):
        campaign(**LISTED | options)


CAMPAIGNS = {
    "held": HELD | {"metric": label_score, "bit_error_rate": 0.002},
    "list": LISTED | {"labels": LABELS, "metric": label_score},
    "held list": HELD | LISTED,
}


@pytest.mark.parametrize("name", CAMPAIGNS)
def test_such_a_campaign_resumes_merges_and_is_pickled(name, tmp_path):
    made, path = campaign(**CAMPAIGNS[name]), tmp_path / "results"
    whole = made.run(path)
    expected, rates = list(whole), whole.rates()
    path.write_bytes(path.read_bytes()[:-3])
    assert not Results(path).complete
    assert list(pickle.loads(pickle.dumps(made)).run(path)) == expected
    merged = merge([made.run(shard=(index, 4)) for index in range(4)])
    assert list(merged) == expected and merged.rates() == rates
    merged.to_csv(tmp_path / "table.csv")
    assert len((tmp_path / "table.csv").read_text().splitlines()) == 1 + len(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"per": "dataset"}, "per='image', not 'dataset'"),
        ({"faults": LIST[::-1]}, "another list of faults"),
        ({"metric": lambda outputs, labels: outputs[:, 0]}, "another metric"),
        ({"metric": None}, "another metric"),
    ],
)
def test_another_such_campaign_is_refused(change, message, tmp_path):
    campaign(**CAMPAIGNS["list"]).run(tmp_path / "results")
    with pytest.raises(ValueError, match=message):
        campaign(**CAMPAIGNS["list"] | change).run(tmp_path / "results")


def test_files_of_version_3_open_and_one_of_version_2_takes_no_metric(tmp_path):
    here = Path(__file__).parent
    for name, check in ("held", assert_held_as_by_hand), ("list", assert_as_by_hand):
        stored = Results(here / f"results_v3_{name}.bin")
        check(instrument(small_cnn()), images(), stored)
        assert list(stored) == list(campaign(**CAMPAIGNS[name]).run())
    path = shutil.copyfile(here / "results_v2.bin", tmp_path / "results")
    with pytest.raises(ValueError, match="another metric"):
        campaign(samples=20, labels=LABELS, layers=["second", "last"], metric=label_score).run(path)


def test_accuracy_is_drawn_against_the_bit_error_rate(tmp_path):
    runs = [campaign(sites="weight", bit_error_rate=rate, **HELD).run() for rate in (0.1, 1e-4)]
    [axes] = plot_error_rates(runs, tmp_path / "curve.svg").axes
    expected = [[r.bit_error_rate, 100 * r.rates()["weight"].accuracy.value] for r in runs[::-1]]
    assert axes.lines[0].get_xydata().tolist() == expected and expected[0][1] > expected[1][1]
    assert (tmp_path / "curve.svg").read_text().startswith("<?xml")
    for results, options, message in [
        ([campaign().run()], {}, r"results\[0\].bit_error_rate is None"),
        (runs * 2, {}, "each rate once"),
        (runs, {"rate": "metric"}, "rate is 'metric'"),
        ([], {}, "no trials"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot_error_rates(results, **options)


class Made(Dataset):
    """Its items come from NumPy, whose memory is traced."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return torch.from_numpy(np.full((2, 6, 6), number / 64, np.float32)), number % 5


def test_memory_does_not_grow_with_the_data_set():
    def peak(count):
        tracemalloc.start()
        try:
            options = {"sites": "weight", "samples": 2, "per": "dataset", "shortcuts": False}
            campaign(
                Around(lambda model, x: model(x)), Made(count), metric=label_score, **options
            ).run()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(16)  # It fills the caches.
    assert peak(1040) - peak(16) < 1024 * 100  # An item alone has 288 bytes of values.
