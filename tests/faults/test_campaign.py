"""Outcomes, against the definition: one image under `inject`."""

import copy
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from highway_ext import instrument, quantize_model
from highway_ext.faults import add_checksums, detected, inject, restrict_ranges
from highway_ext.faults.campaign._eager import eagerly

from .campaigns import (
    LABELS,
    Around,
    assert_as_by_hand,
    campaign,
    images,
    pattern,
    small_cnn,
    twice,
)
from .reference import SITES

HIGH_BITS = range(22, 32)


@pytest.mark.parametrize("shortcuts", [True, False])
def test_every_sites_outcomes_are_those_of_inject(device, shortcuts):
    model, inputs = small_cnn().to(device), images().to(device)
    results = campaign(model, inputs, sites=SITES, samples=40, shortcuts=shortcuts).run()
    assert len(results) == 280 and results.complete
    assert_as_by_hand(instrument(model), inputs, results)


def test_all_four_classes_occur_and_a_nan_is_never_the_same_top_class(device):
    model, inputs = small_cnn().to(device), images().to(device)
    results = campaign(model, inputs, sites="output", samples=300, bits=[1, 30]).run()
    assert len({row.outcome for row in results}) == 4
    assert_as_by_hand(instrument(model), inputs, results)
    options = {"sites": "output", "layers": "last", "kind": "value", "value": float("nan")}
    assert campaign(model, inputs, **options).run().rates()["output"].non_finite.value == 1


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "stuck_at_0"},
        {"kind": "stuck_at_1"},
        {"kind": "value", "value": -40},
        {"bits_per_fault": 3},
        {"bits_per_fault": 3, "adjacent": True},
        {"kind": "random"},
        {"bit_error_rate": 0.001},
        {"bit_error_rate": 0.01, "bits": range(26)},
    ],
    ids=str,
)
def test_each_kind_of_trial_is_as_under_inject(device, options):
    model, inputs = small_cnn().to(device), images().to(device)
    results = campaign(model, inputs, samples=25, **options).run()
    assert_as_by_hand(instrument(model), inputs, results)
    for fault in (fault for row in results for fault in row.faults):
        assert (fault.kind, fault.value) == (options.get("kind", "flip"), options.get("value"))
        assert len(fault.bits) == options.get(
            "bits_per_fault", fault.kind not in ("value", "random")
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_bits_are_those_of_the_models_format(device, dtype):
    model, inputs = small_cnn().to(device, dtype), images().to(device, dtype)
    results = campaign(model, inputs, sites=["output", "accumulator"], samples=600).run()
    assert_as_by_hand(instrument(model), inputs, [results[n] for n in range(0, 1200, 20)])
    tops = dict(list(results.rates("bit")))
    assert tops == {"output": 8 * dtype.itemsize - 1, "accumulator": max(31, tops["output"])}


def test_a_quantized_model_takes_faults_in_its_integers(device):
    inputs = images().to(device)
    model = quantize_model(small_cnn().to(device), [inputs])
    sites = "weight", "input", "output", "accumulator"
    results = campaign(model, inputs, sites=sites, layers=["first", "second"]).run()
    assert_as_by_hand(instrument(model), inputs, results)
    faults = [row.faults[0] for row in results]
    assert max(fault.bits for fault in faults if fault.site == "weight") == (7,)
    assert {fault.step for fault in faults if fault.site == "accumulator"} == {None}


def test_autocast_is_fixed_when_the_campaign_is_made(device):
    model, inputs = small_cnn().to(device), images().to(device)
    with torch.autocast(device, torch.bfloat16):
        made = campaign(model, inputs)
    results = made.run()
    assert max(bit for _, bit in results.rates("bit")) == 15
    with torch.autocast(device, torch.bfloat16):
        assert_as_by_hand(instrument(model), inputs, results)


def test_neither_short_cuts_nor_the_batch_size_change_an_outcome(device):
    model = small_cnn().to(device)
    first, *others = (
        list(campaign(model, sites=SITES, samples=30, batch_size=size, shortcuts=shortcuts).run())
        for size in (1, 7, 64)
        for shortcuts in (False, True)
    )
    assert all(rows == first for rows in others)


@pytest.mark.gpu
def test_the_gpu_gives_the_cpus_rows():
    rows = [list(campaign(small_cnn().to(d), sites=SITES).run()) for d in ("cpu", "cuda")]
    assert rows[0] == rows[1]


def test_no_faults_and_a_bit_that_is_already_stuck_are_masked():
    assert {row.outcome for row in campaign(bit_error_rate=0).run()} == {"masked"}
    # The first layer's inputs are all negative.
    options = {"sites": "input", "layers": "first", "bits": 31, "kind": "stuck_at_1"}
    results = campaign(inputs=-1 - images().abs(), **options).run()
    assert results.rates()["input"].masked.count == 60


def test_an_exhaustive_campaign_keeps_to_its_layers_and_bits():
    model = Around(lambda model, x: model(x))
    options = {"sites": "bias", "samples": None, "exhaustive": True, "bits": [31, 3]}
    results = campaign(model, images(2), layers=["model.last", "model.first"], **options).run()
    found = [(r.image, f.layer, f.index, f.bits) for r in results for f in r.faults]
    assert sorted(found) == [
        (image, layer, (index,), (bit,))
        for image in range(2)
        for layer, count in [("model.first", 3), ("model.last", 5)]
        for index in range(count)
        for bit in (3, 31)
    ]
    assert campaign(model, images(2), layers="model", **options).samples == {"bias": 2 * 12 * 2}


def test_adjacent_bits_are_every_run_of_the_chosen_ones_and_random_values_differ():
    options = {"sites": "bias", "layers": "first", "samples": None, "exhaustive": True}
    bits = {"bits": [0, 1, 2, 3, 7, 8, 29, 30, 31], "bits_per_fault": 3, "adjacent": True}
    found = [row.faults[0].bits for row in campaign(inputs=images(1), **options, **bits).run()]
    assert sorted(found) == sorted([(0, 1, 2), (1, 2, 3), (29, 30, 31)] * 3)
    results = campaign(kind="random", **options).run()
    seeds = [row.faults[0].seed for row in results]
    assert len(set(seeds)) == 18 and results.to_pandas().seed.tolist() == seeds


def test_a_layer_that_is_called_twice_takes_faults_in_each_call_and_in_its_weight_in_both():
    model = twice()
    results = campaign(model).run()
    calls = {(row.site, row.faults[0].call) for row in results}
    assert calls == {("output", 0), ("output", 1), ("weight", None)}
    assert_as_by_hand(instrument(model), images(), results)


def test_any_row_replays_alone(device):
    made = campaign(small_cnn().to(device), labels=LABELS, bits=HIGH_BITS, samples=20)
    twin, inputs = instrument(small_cnn().to(device)), images().to(device)
    for row in made.run():
        again, output, clean = made.replay(row if row.number % 2 else row.number)
        assert again == row and clean.equal(twin(inputs[[row.image]]))
        with inject(twin, row.faults):
            expected = twin(inputs[[row.image]])
        torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)


def test_the_users_function_says_what_is_critical_but_not_what_is_masked():
    made = campaign(critical=lambda output, clean: output.sub_(clean).abs().amax(1) > 0.01)
    results = made.run()
    for row in results:
        _, output, clean = made.replay(row)
        if row.outcome in ("critical", "tolerable"):
            assert (row.outcome == "critical") == ((output - clean).abs().max() > 0.01)
    assert any(row.outcome == "critical" and row.top == row.clean_top for row in results)
    always = campaign(critical=lambda output, clean: np.ones(len(output), bool)).run()
    assert [r.outcome for r in always] == [
        r.outcome.replace("tolerable", "critical") for r in results
    ]


def test_every_tensor_of_a_nested_output_counts_and_the_first_holds_the_classes():
    def two(model, x):
        features = model.first(x)
        scores = model.last(model.flatten(model.second(model.pool(model.activation(features)))))
        return {"scores": scores, "more": (None, features)}

    options = {"sites": "output", "layers": "model.first", "bits": HIGH_BITS, "samples": 200}
    plain = list(campaign(Around(lambda model, x: model(x)), **options).run())
    pairs = {
        (a.outcome, b.outcome)
        for a, b in zip(plain, campaign(Around(two), **options).run(), strict=True)
    }
    assert {("masked", "tolerable"), ("critical", "critical")} <= pairs
    assert not pairs & {("masked", "masked"), ("masked", "critical"), ("critical", "tolerable")}


def test_a_map_of_classes_is_critical_if_any_pixel_changes():
    made = campaign(small_cnn().first, bits=HIGH_BITS)
    results = made.run()
    assert {"critical", "tolerable"} <= {row.outcome for row in results}
    for row in results:
        _, output, clean = made.replay(row)
        differs = output.isfinite().all() and not output.argmax(1).equal(clean.argmax(1))
        assert (row.outcome == "critical") == differs and row.top is None


def test_a_model_that_returns_its_class_is_masked_or_critical():
    results = campaign(Around(lambda model, x: model(x).argmax(1)), bits=HIGH_BITS).run()
    found = {(row.outcome, row.top == row.clean_top) for row in results}
    assert found == {("masked", True), ("critical", False)}


def tokens(model, x):
    """[batch, 4 tokens, 5 classes]"""
    return model(x)[:, None] + pattern(4, 5)


@pytest.mark.parametrize(
    ("function", "class_dim", "classes_of"),
    [
        (tokens, -1, lambda output: output.argmax(2)),
        (tokens, 1, lambda output: output.argmax(1)),
        (lambda *args: tokens(*args)[:, None], 3, lambda output: output.argmax(3)),
        (lambda *args: tokens(*args).argmax(2), None, lambda output: output),
        (lambda *args: tokens(*args) > 0, None, lambda output: output),
        (lambda model, x: model(x).topk(2).indices + 2**40, None, lambda output: output),
        (lambda model, x: model(x).clamp(-9, 9).mul(8).long(), 1, lambda output: output.argmax(1)),
    ],
    ids=["tokens", "length", "channels last", "ids", "mask", "wide", "integer scores"],
)
def test_classes_lie_along_class_dim_and_integers_are_compared_as_they_are(
    device, function, class_dim, classes_of
):
    model = Around(lambda model, x: function(lambda x: model(x.to(device)).cpu(), x).to(device))
    options = {"bits": HIGH_BITS, "samples": 20, "shortcuts": False}
    made = campaign(model.to(device), class_dim=class_dim, **options)
    results = made.run()
    assert any(row.outcome == "critical" for row in results)
    for row in results:
        _, output, clean = made.replay(row)
        differs = output.isfinite().all() and not classes_of(output).equal(classes_of(clean))
        assert (row.outcome == "critical") == differs


@pytest.mark.parametrize(
    ("function", "class_dim"),
    [(lambda model, x: model(x)[:, None], -1), (lambda model, x: model(x).argmax(1, True), None)],
    ids=["scores", "class"],
)
def test_labels_follow_the_same_axis(function, class_dim):
    options = {"labels": LABELS, "bits": range(22, 30), "shortcuts": False}
    expected = [(row.top, row.correct) for row in campaign(**options).run()]
    results = campaign(Around(function), class_dim=class_dim, **options).run()
    assert [(row.top, row.correct) for row in results] == expected


def test_labels_give_accuracy():
    labels = instrument(small_cnn())(images()).argmax(1)
    labels[:2] = (labels[:2] + 1) % 5
    results = campaign(labels=labels, sites="weight", bits=30).run()
    rates = results.rates()["weight"]
    assert rates.clean_accuracy.count == 40
    assert 0 < rates.accuracy.count == sum(row.top == labels[row.image] for row in results) < 40
    assert campaign().run().rates()["weight"].accuracy is None


def test_a_clean_output_that_is_not_finite_is_reported_and_never_masked():
    inputs = images()
    inputs[3] = torch.nan
    with pytest.warns(UserWarning, match=r"inputs\[3\] is not finite with no fault"):
        results = campaign(inputs=inputs).run()
    assert {row.outcome for row in results if row.image == 3} == {"non_finite"}


def batch_size_matters(model, x):
    return model(x) * (1.5 if len(x) > 4 else 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda model, x: model(x / x.abs().max()),
        lambda model, x: model(x - x.mean(0) + 1),
        lambda model, x: model(x).view(1, 5),
        lambda model, x: scores if (scores := model(x)).abs().max() < 1e30 else scores * 0,
        batch_size_matters,
        lambda model, x: model(x) + (len(x) > 1) * (x - images(1)).abs().sum((1, 2, 3))[:, None],
    ],
    ids=["scale", "mean", "one image", "branch", "size", "all but the first input"],
)
def test_a_model_whose_images_affect_each_other_gets_one_image_a_pass(function):
    model = Around(function)
    with pytest.warns(UserWarning, match="each pass takes one image") as caught:
        results = campaign(model, bits=[0, 29, 30], shortcuts=False).run()
    assert len(caught) == 1
    assert_as_by_hand(instrument(model), images(), results)


def test_a_model_that_cannot_be_traced_gets_full_passes_and_says_so_once():
    model = Around(lambda model, x: model(x) if x.shape[-1] == 6 and len(x) else None)
    with pytest.warns(UserWarning, match="takes a whole pass of the model, since") as caught:
        results = campaign(model).run()
    assert len(caught) == 1
    assert_as_by_hand(instrument(model), images(), results)


@pytest.mark.filterwarnings("ignore:Campaign. each fault takes a whole pass")
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("part", ["model", "submodule"])
def test_a_compiled_model_has_the_outcomes_of_the_eager_one(part, fullgraph):
    def rounds_otherwise(graph, _):
        return lambda *inputs: [output * (1 + 2**-20) for output in graph(*inputs)]

    model = torch.compile(small_cnn(), backend=rounds_otherwise, fullgraph=fullgraph)
    model = model.eval() if part == "model" else Around(lambda model, x: model(x), model)
    expected = [row.outcome for row in campaign().run()]
    made = campaign(model)
    assert [row.outcome for row in made.run()] == expected
    assert made.replay(expected.index("masked")).row.outcome == "masked"


@pytest.mark.usefixtures("fresh_compiler")
def test_compiling_resumes_when_the_last_campaign_ends():
    doubled = torch.compile(lambda x: x + 0, backend=lambda *_: lambda x: [2 * x])
    first, second = eagerly(), eagerly()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    during = doubled(torch.ones(1))
    second.__exit__(None, None, None)
    assert (during, doubled(torch.ones(1))) == (1, 2)


@pytest.mark.usefixtures("fresh_compiler")
def test_another_threads_model_stays_compiled_during_a_campaign():
    doubled = torch.compile(lambda x: x + 0, backend=lambda *_: lambda x: [2 * x])
    with eagerly(), ThreadPoolExecutor(1) as other:
        assert (doubled(torch.ones(1)), other.submit(doubled, torch.ones(1)).result()) == (1, 2)


def test_an_ordinary_model_is_batched_without_a_word(device):
    sizes, model = [], small_cnn().to(device)
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        campaign(model, samples=64, batch_size=32, shortcuts=False).run()
    assert sizes.count(32) == 1 + 4  # The first is a check.


def test_the_model_and_the_inputs_are_left_alone_even_by_a_model_that_works_in_place():
    model, inputs = Around(lambda model, x: model(x.mul_(2))), images()
    before = copy.deepcopy(model)
    results = campaign(model, inputs).run()
    assert inputs.equal(images()) and repr(model) == repr(before)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert_as_by_hand(instrument(model), inputs, results)


def test_ordinary_input_gives_the_same_file(tmp_path):
    campaign(labels=LABELS, bits=[3, 30], layers=["first", "last"]).run(tmp_path / "plain")
    options = {
        "sites": ("OUTPUT", "Weight", "output"),
        "labels": np.array(LABELS, np.uint8),
        "bits": torch.tensor([30, 3, 30]),
        "samples": np.int32(60),
        "seed": np.int64(0),
        "kind": "FLIP",
    }
    last = torch.channels_last
    for model, inputs in [
        (small_cnn().to(memory_format=last), images().to(memory_format=last).requires_grad_()),
        (instrument(small_cnn()).requires_grad_(), images().numpy()),
    ]:
        with torch.inference_mode():
            made = campaign(model, inputs, layers=iter(["last", "first"]), **options)
            assert list(made.run()) == list(made.run(str(tmp_path / "plain")))


def test_a_protected_model_meets_the_same_faults_and_range_restriction_helps(device):
    model, inputs = small_cnn().to(device), images().to(device)
    options = {"sites": "output", "layers": "first", "bits": 30, "samples": 200}
    protected = restrict_ranges(model, [inputs])
    bare, restricted = (campaign(each, inputs, **options).run() for each in (model, protected))
    assert [(r.image, r.faults) for r in bare] == [(r.image, r.faults) for r in restricted]
    assert restricted.rates()["output"].harmful.count < bare.rates()["output"].harmful.count / 2
    assert_as_by_hand(protected, inputs, restricted)


def test_checksums_give_detections_and_their_coverage(device):
    inputs = images().to(device)
    model = add_checksums(small_cnn().to(device))
    options = {"sites": "accumulator", "bits": [0, 29, 30], "samples": 100}
    results = campaign(model, inputs, **options).run()
    rows, bare = list(results), campaign(small_cnn().to(device), inputs, **options).run()
    assert [(r.faults, r.outcome) for r in rows] == [(r.faults, r.outcome) for r in bare]
    for row in rows:
        with inject(model, row.faults):
            model(inputs[[row.image]])
        assert row.detected == detected(model).item()
    rates = results.rates()["accumulator"]
    harmful = [row.detected for row in rows if row.outcome in ("non_finite", "critical")]
    assert 0 < rates.detected.count == sum(row.detected for row in rows) < 100
    assert (rates.coverage.count, rates.coverage.total) == (sum(harmful), len(harmful))
    assert "coverage" in str(results) and bare.rates()["accumulator"].coverage is None


def test_the_progress_bar_counts_trials(capsys):
    campaign(progress=True).run()
    assert "120/120" in capsys.readouterr().err
    campaign(progress=True).run(progress=False)
    assert capsys.readouterr() == ("", "")


def test_importing_the_package_brings_campaigns_but_no_optional_library():
    program = "import sys, highway_ext; highway_ext.faults.Campaign; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"pandas", "matplotlib", "scipy"} & set(loaded)
