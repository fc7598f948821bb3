"""Rates, tables and plots."""

import csv
import sys
import tracemalloc
from collections import Counter

import pandas
import pytest
import torch
from PIL import Image
from torch import nn

from highway_ext import quantize_model
from highway_ext.faults import Fault, Results, merge
from highway_ext.faults.campaign import _execution, _store
from highway_ext.faults.campaign._statistics import wilson

from .campaigns import LABELS, campaign, images, pattern, small_cnn
from .reference import SITES

OUTCOMES = "non_finite", "masked", "critical", "tolerable", "crashed"
AWKWARD_NAMES = '=HYPERLINK("x")', "a, 'b';\n$(c) $\\d$ é", "'quoted"


@pytest.fixture(scope="module")
def results():
    return campaign(sites=SITES, samples=150, labels=LABELS, bits=[0, 29, 30]).run()


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(_store, "ROWS_AT_ONCE", 64)


def lines_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("by", "key_of"),
    [
        ("site", lambda fault: fault.site),
        ("Layer", lambda fault: (fault.site, fault.layer)),
        ("bit", lambda fault: (fault.site, *fault.bits)),
        (["layer", "bit"], lambda fault: (fault.site, fault.layer, *fault.bits)),
    ],
    ids=["site", "layer", "bit", "both"],
)
def test_rates_count_the_rows(results, by, key_of):
    counts = Counter((key_of(row.faults[0]), row.outcome) for row in results)
    groups = results.rates(by, confidence=0.9)
    assert set(groups) == {key for key, _ in counts}
    for key, rates in groups.items():
        assert rates.trials == sum(counts[key, name] for name in OUTCOMES)
        for name in OUTCOMES:
            assert getattr(rates, name) == wilson(counts[key, name], rates.trials, 0.9)
        assert rates.harmful.count == counts[key, "non_finite"] + counts[key, "critical"]


def test_results_are_a_sequence_that_prints_its_rates(results):
    rows = list(results)
    assert [row.number for row in rows] == list(range(len(results)))
    assert [results[n] for n in (0, 149, 150, -1)] == [rows[n] for n in (0, 149, 150, -1)]
    with pytest.raises(IndexError, match="1050"):
        results[1050]
    assert f"masked         {results.rates()['bias'].masked}" in str(results)
    assert str(wilson(1, 4, 0.95)) == "25.00% (4.56% to 69.94%)"


@pytest.mark.parametrize("dimensions", [4, 6])
def test_a_line_of_the_csv_is_enough_to_make_its_fault(results, tmp_path, dimensions):
    if dimensions > 4:  # A Linear layer's input may have any number.
        model = nn.Sequential(nn.Linear(3, 2), nn.Flatten(), nn.Linear(72, 5)).eval()
        results = campaign(model, pattern(2, 2, 3, 1, 2, 3, 3)).run()
    results.to_csv(tmp_path / "rows.csv")
    for line, row in zip(lines_of(tmp_path / "rows.csv"), results, strict=True):
        index = [int(line[f"index_{n}"]) for n in range(dimensions) if line[f"index_{n}"]]
        numbers = {name: int(line[name]) for name in ("step", "call") if line[name]}
        options = {"bits": int(line["bit"]), "kind": line["kind"], **numbers}
        assert (Fault(line["layer"], line["site"], index, **options),) == row.faults
        for name in "image", "outcome", "top", "clean_top", "correct":
            assert (line.get(name) or "None") == str(getattr(row, name))


@pytest.mark.parametrize("by", [None, "site", ("layer", "bit")], ids=str)
def test_the_frame_is_the_csv(results, tmp_path, by):
    results.to_csv(tmp_path / "table.csv", by)
    frame = results.to_pandas(by)
    read = pandas.read_csv(tmp_path / "table.csv", dtype=dict(frame.dtypes))
    pandas.testing.assert_frame_equal(frame, read)
    if by:
        expected = [rates.critical.high for rates in results.rates(by).values()]
        assert frame.critical_high.tolist() == expected


def test_other_kinds_of_trial_have_their_own_columns():
    rate, pairs = campaign(bit_error_rate=0.001).run(), campaign(bits_per_fault=2).run()
    assert rate.to_pandas().faults.tolist() == [len(row.faults) for row in rate]
    bits, frame = [row.faults[0].bits for row in pairs], pairs.to_pandas()
    assert frame["mask"].tolist() == [2**low + 2**high for low, high in bits]
    assert frame.bit.tolist() == [high for _, high in bits]
    assert set(campaign(value=-2.5).run().to_pandas().value) == {-2.5}
    with pytest.raises(ValueError, match=r"by is 'layer', but one of \('site',\)"):
        rate.rates("layer")


def test_an_empty_shard_has_columns_but_no_rows(tmp_path):
    empty = campaign(samples=1).run(shard=(3, 4))
    assert empty.complete and empty.rates("bit") == {} and empty.to_pandas("bit").empty
    assert list(empty.to_pandas()) == list(campaign(samples=1).run().to_pandas())
    with pytest.raises(ValueError, match="no trials"):
        empty.plot()


@pytest.mark.parametrize("options", [{}, {"bit_error_rate": 0.001}, {"value": 9}], ids=str)
def test_only_a_site_whose_trials_are_all_there_has_intervals(tmp_path, options):
    def low_ends(results, site):
        groupings = ["site"] if "bit_error_rate" in options else ["site", "layer"]
        frames = [results.to_pandas(by).query(f"site == '{site}'") for by in groupings]
        return pandas.concat(frames).filter(regex="_low|_high")

    made, path = campaign(labels=LABELS, **options), tmp_path / "results"
    shards = [made.run(shard=(index, 2)) for index in range(2)]
    assert low_ends(merge(shards, path), "output").notna().all(axis=None)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.warns(UserWarning, match="cut short"):
        unfinished = Results(path)
    assert unfinished.rates()["weight"] == made.run().rates()["weight"]
    for part in shards[0], unfinished:
        assert low_ends(part, "output").isna().all(axis=None)
        rate = part.rates()["output"].accuracy
        assert (rate.total, rate.low, rate.high) == (30, None, None)
        assert f"accuracy       {rate.value:.2%}\n" in str(part) and "some trials only" in str(part)
    shards[0].to_csv(tmp_path / "table.csv", "site")
    assert {line["harmful_low"] for line in lines_of(tmp_path / "table.csv")} == {""}
    assert shards[0].plot().axes


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(4, 1, batch_first=True), nn.LayerNorm(4)
        self.spare, self.scale = nn.Linear(4, 4), nn.Parameter(pattern(4))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.normed(self.norm(self.attention(x, x, x)[0])[:, 0] * self.scale))


def test_results_say_what_share_of_the_parameters_took_faults_and_name_the_rest(tmp_path):
    model = Mixed().eval()
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    for layers, inside in (None, ("attention", "normed", "head")), ("head", ("head",)):
        made = campaign(model, pattern(2, 3, 4), layers=layers, samples=4, shortcuts=False)
        path = tmp_path / str(layers)
        merge([made.run(shard=(index, 2)) for index in range(2)], path)
        results = Results(path)
        left_out = {name: size for name, size in sizes.items() if not name.startswith(inside)}
        share = 1 - sum(left_out.values()) / sum(sizes.values())
        assert (results.left_out, results.parameter_share) == (left_out, pytest.approx(share))
        assert f"{share:.2%} of the 151" in str(results)
        assert f"first: {'attention' if layers else 'spare'}, " in str(results)
        assert results.to_pandas().attrs["left_out"] == left_out
        for by in None, "site":
            results.to_csv(tmp_path / "table.csv", by)
            line = lines_of(tmp_path / "table.csv")[0]
            assert float(line["parameter_share"]) == results.parameter_share
        assert line["left_out"].split() == list(left_out)
    assert f"{share:.2%}" in results.plot().get_supxlabel()


def test_an_int8_layers_weights_count_as_parameters():
    results = campaign(quantize_model(small_cnn(), [images()]), layers="first", samples=2).run()
    assert results.left_out["second.weight"] == 48 and results.parameter_share == 57 / 194


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_own_quantized_layers_are_named_as_left_out():
    model = torch.ao.quantization.quantize_dynamic(small_cnn(), {nn.Linear}).eval()
    results = campaign(model, samples=2, batch_size=1).run()
    assert results.left_out == {"last.weight": 80, "last.bias": 5}


def test_a_layers_name_stays_text(tmp_path):
    results = campaign(small_cnn(AWKWARD_NAMES), sites="bias").run()
    assert set(results.to_pandas().layer) == set(AWKWARD_NAMES)
    for by in None, "layer":
        results.to_csv(tmp_path / "table.csv", by)
        names = {line["layer"] for line in lines_of(tmp_path / "table.csv")}
        assert names == {"'" + AWKWARD_NAMES[0], AWKWARD_NAMES[1], "''quoted"}
    figure = results.plot(tmp_path / "plot.png")  # As a formula, \d would not parse.
    assert tuple(label.get_text() for label in figure.axes[2].get_yticklabels()) == AWKWARD_NAMES


def test_the_plot_shows_the_rates(tmp_path):
    results = campaign(sites="weight", samples=300, bits=[28, 30]).run()
    by_bit, _, by_both, by_layer = results.plot(tmp_path / "plot.PNG", "critical").axes
    with Image.open(tmp_path / "plot.PNG") as picture:
        assert picture.format == "PNG"

    def percents(by):
        return [100 * rates.critical.value for rates in results.rates(by).values()]

    assert [bar.get_height() for bar in by_bit.patches][::2] == percents("bit")
    assert [bar.get_width() for bar in by_layer.patches] == percents("layer")
    assert by_both.images[0].get_array().compressed().tolist() == percents(["layer", "bit"])


@pytest.mark.parametrize(("options", "bars"), [({"bit_error_rate": 0.01}, 2), ({"value": 99}, 6)])
def test_trials_with_no_one_bit_are_plotted_as_bars(options, bars):
    assert len(campaign(samples=100, **options).run().plot().axes[0].patches) == bars


def test_a_failed_export_leaves_what_was_there(tmp_path):
    results = campaign().run(tmp_path / "results")
    for export in results.to_csv, results.plot:
        with pytest.raises(ValueError, match="holds results"):
            export(tmp_path / "results")
    (tmp_path / "old.xyz").write_text("old")
    with pytest.raises(ValueError, match="by is 'colour'"):
        results.to_csv(tmp_path / "old.xyz", "colour")
    with pytest.raises(ValueError, match="xyz"):
        results.plot(tmp_path / "old.xyz")
    with pytest.raises(ValueError, match="rate is 'accuracy'"):
        results.plot(rate="accuracy")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["old.xyz", "results"]
    assert (tmp_path / "old.xyz").read_text() == "old" and Results(tmp_path / "results").complete


def test_a_missing_optional_library_is_named(results, monkeypatch):
    for name in "pandas", "matplotlib.figure":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match="pip install pandas"):
        results.to_pandas()
    with pytest.raises(ImportError, match="pip install matplotlib"):
        results.plot()


def test_memory_does_not_grow_with_the_number_of_faults(tmp_path, monkeypatch):
    for module in _store, _execution:
        monkeypatch.setattr(module, "ROWS_AT_ONCE", 512)

    def peaks(samples):
        def peak(work):
            tracemalloc.start()
            try:
                return work(), tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

        made = campaign(sites="accumulator", samples=samples, bits=range(28, 32), batch_size=512)
        results, running = peak(made.run)
        uses = [
            lambda: results.rates(["layer", "bit"]),
            lambda: results.to_csv(tmp_path / "rows.csv"),
            lambda: merge([results]),
        ]
        assert len(results) == samples
        return [running, *(peak(use)[1] for use in uses)]

    few, many = 3072, 43_008
    for before, after in zip(peaks(few), peaks(many), strict=True):
        assert after - before < 2 * (many - few)  # A stored row is 9 bytes.
