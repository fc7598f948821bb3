"""State dicts and pickles: they hold all that decides an output, and damage is refused."""

import copy
import io
import pickle
from math import nan
from pathlib import Path

import pytest
import torch
from torch.func import functional_call

from highway_ext import (
    Histogram,
    HistogramLoss,
    HistogramMatching,
    histogram,
    match_histograms,
    prepare_reference,
)

from .reference import assert_same, draw_as

OPTIONS = [
    {"bins": 8},
    {"ties": "split"},
    {"dim": None},
    {"nodata": 3},
    {"strength": 0.3},
    {"dtype": torch.float64},
]


def image():
    return torch.randint(20, (3, 8, 8)).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8], ids=str)
def test_a_state_dict_brings_a_reference_of_any_size_and_form(dtype):
    x, source = torch.randn(3, 8, 8), HistogramMatching(draw_as(dtype, 3, 30, 30))
    other = HistogramMatching(torch.zeros(1, 1))
    other.load_state_dict(source.state_dict())
    for twin in other, copy.deepcopy(source), pickle.loads(pickle.dumps(source)):
        assert_same(twin(x), source(x))


@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_a_state_dict_brings_every_option_and_takes_it_away(device, option):
    x, reference = image().to(device), image().to(device)
    modules = HistogramMatching(reference, **option), HistogramMatching(reference)
    assert modules[0](x).dtype != x.dtype or not torch.equal(modules[0](x), modules[1](x))
    for source, other in modules, modules[::-1]:
        other, own = copy.deepcopy(other), other(x)
        assert_same(functional_call(other, source.state_dict(), x), source(x))
        assert_same(other(x), own)
        other.load_state_dict(source.state_dict())
        assert_same(other(x), source(x))
        assert repr(other) == repr(source)


def test_a_state_dict_without_options_keeps_the_modules_own():
    x, source = image(), HistogramMatching(image(), bins=8, strength=0.5)
    other = HistogramMatching(image(), bins=8, strength=0.5)
    other.load_state_dict(dict(source.named_buffers()))
    assert_same(other(x), source(x))


def test_a_module_computes_with_buffers_that_are_swapped_or_edited(device):
    x = image().to(device)
    module, other = HistogramMatching(x.double()), HistogramMatching(histogram(x * 2, dim=(1, 2)))
    assert_same(functional_call(module, dict(other.to(device).named_buffers()), x), other(x))
    module.table.add_(1)
    assert_same(module(x), x + 1)


def test_a_module_on_the_meta_device_takes_a_state_dict():
    x, source = image(), HistogramMatching(image(), bins=8)
    assigned, emptied = (HistogramMatching(x.to("meta")) for _ in range(2))
    assigned.load_state_dict(source.state_dict(), assign=True)
    emptied.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert_same(assigned(x), source(x))
    assert_same(emptied(x), source(x))


DAMAGE = {
    "out of order": lambda t: t.roll(-1, -1),
    "NaN": lambda t: t * nan,
    "cut": lambda t: t[..., :1],
    "half": lambda t: t.half(),
    "no tensor": lambda t: None,
}
PREPARED = {
    "sorted": lambda: prepare_reference(image(), dim=(1, 2)),
    "binned": lambda: prepare_reference(image(), dim=(1, 2), bins=8),
    "levels": lambda: prepare_reference(draw_as(torch.uint8, 600)),
    "16-bit levels": lambda: prepare_reference(draw_as(torch.float16, 2**16)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("make", PREPARED.values(), ids=PREPARED)
def test_damaged_state_is_refused_and_changes_nothing(damage, make):
    x, module, source = image(), HistogramLoss(image()), HistogramLoss(make(), ties="keep")
    before, state = module(x), source.state_dict()
    for key, tensor in state.items():
        with pytest.raises(ValueError, match="HistogramLoss"):
            module.load_state_dict(state | {key: damage(tensor)})
        assert module(x) == before
    for name in "table", "summary":
        module, prepared = copy.deepcopy(source), make()
        setattr(module, name, damage(getattr(module, name)))
        setattr(prepared, f"_{name}", getattr(module, name))
        for damaged in module, prepared:
            with pytest.raises(ValueError, match="damaged"):
                pickle.loads(pickle.dumps(damaged))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("counts", torch.tensor([1, -1]), r"counts\[1\] is -1"),
        ("low", torch.tensor(nan), "low is nan"),
        ("high", torch.tensor(-1), "high is -1.0"),
        ("high", torch.ones(3), r"high has shape \[3\]"),
    ],
)
def test_a_damaged_histogram_is_refused_when_it_is_loaded_or_used(name, value, message):
    damaged = Histogram([1, 1], 0, 5)
    setattr(damaged, name, value)
    with pytest.raises(ValueError, match=message):
        pickle.loads(pickle.dumps(damaged))
    with pytest.raises(ValueError, match=message):
        match_histograms(image(), damaged)


def unzipped(value):
    """A round trip in the format whose tensors get their values after every object is built."""
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
@pytest.mark.parametrize("damage", ["out of order", "NaN"])
def test_damage_in_an_unzipped_file_is_refused_at_every_use(device, damage):
    x, prepared = image().to(device), PREPARED["sorted"]().to(device)
    module = HistogramLoss(prepared)
    sound, expected = copy.deepcopy(module.state_dict()), module(x)
    module.table = prepared._table = DAMAGE[damage](module.table)
    module, prepared = unzipped((module, prepared))
    for use in (
        lambda: module(x),
        module.state_dict,
        module.cpu,
        lambda: copy.deepcopy(module),
        lambda: match_histograms(x, prepared, dim=(1, 2)),
        lambda: prepared.to("cpu"),
        lambda: copy.deepcopy(prepared),
    ):
        with pytest.raises(ValueError, match="damaged"):
            use()
    module.load_state_dict(sound)
    assert module(x) == expected


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_may_be_the_first_to_use_an_unzipped_file(device):
    x, prepared = image().to(device), PREPARED["sorted"]().to(device)
    expected, module = match_histograms(x, prepared, dim=(1, 2)), HistogramMatching(prepared)
    module, prepared = unzipped((module, prepared))
    for run in module, lambda x: match_histograms(x, prepared, dim=(1, 2)):
        assert_same(torch.compile(run, backend="eager")(x), expected)
        torch.compiler.reset()
        assert_same(torch.compile(run, backend="eager", fullgraph=True)(x), expected)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_what_each_version_stored_still_gives_its_results(version):
    stored = torch.load(Path(__file__).with_name(f"references_v{version}.pt"))
    assert len(stored["references"]) == 4
    for reference, expected in stored["references"]:
        # The stored results were computed in float64, and then rounded.
        found = match_histograms(stored["x"], reference, dim=-1, dtype=torch.float64)
        assert_same(found.to(expected.dtype), expected)
    loss = HistogramLoss(torch.zeros(1), dim=-1)
    loss.load_state_dict(stored["state_dict"])
    torch.testing.assert_close(loss(stored["x"]), stored["loss"])


def test_a_list_that_version_3_stored_still_gives_its_results():
    stored = torch.load(Path(__file__).with_name("references_v3.pt"))
    module = HistogramMatching(torch.zeros(1), dim=-1)
    module.load_state_dict(stored["list"])
    found = module(stored["x"].expand(50, -1, -1))
    assert_same(found.unique(dim=0), stored["results_of_list"].unique(dim=0))


def test_a_module_that_version_1_pickled_still_gives_its_results():
    stored = torch.load(Path(__file__).with_name("modules_v1.pt"), weights_only=False)
    assert len(stored) == 3
    for module, x, expected in stored:
        if module.bins is not None:
            module.dtype = torch.float64  # The stored result was computed so, and then rounded.
        assert_same(module(x).to(expected.dtype), expected)
        assert module.state_dict()["format"][0] == 3


def test_a_later_version_is_refused():
    with pytest.raises(ValueError, match=r"format version 4, but this highway_ext reads version 3"):
        Histogram([1], 0, 1).__setstate__({"version": 4})
    loss = HistogramLoss(torch.zeros(2, 2))
    with pytest.raises(ValueError, match="format version 4"):
        loss.load_state_dict(loss.state_dict() | {"format": torch.tensor([4, 0])})
