"""A pickle names public paths and holds a version. Those of today and of the release all open."""

import copy
import functools
import io
import pickle
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import highway_ext as hx
from highway_ext import faults
from highway_ext.compat import allennlp, stanza
from highway_ext.faults.campaign._statistics import wilson

from .released.uses import IMAGES, Halved, Residual, small_cnn, use
from .released.write import MAKERS

# In the unzipped format, torch looks for a class's source in the file of its public module.
pytestmark = pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")

RELEASED = {p.name[:-3]: p for p in sorted(Path(__file__).with_name("released").glob("*.pt"))}
PUBLIC_MODULES = {module.__name__: module for module in (hx, faults, hx.stored, allennlp, stanza)}
# Besides ours, a pickle may name PyTorch, Python's containers and operators, and the user's code.
OTHER_PACKAGES = {"torch", "collections", "__builtin__", "copy_reg", "_codecs", "functools"}
OTHER_PACKAGES |= {"_operator", "tests"}
VERSION_KEYS = "pickle_version", "version"


def quantized():
    return hx.quantize_model(small_cnn(), [IMAGES])


def protected(model):
    return faults.restrict_ranges(model, IMAGES / 4)


def plain_model_in_a_block():
    model = nn.Sequential(nn.Conv2d(2, 2, 1))
    fault = faults.Fault("0", "output", (0, 0, 0), bits=0)
    with pytest.warns(UserWarning, match="only inside the block"), faults.inject(model, fault):
        return copy.deepcopy(model)


TODAY = MAKERS | {
    "AlternatingHighwayLSTM": lambda: allennlp.AlternatingHighwayLSTM(4, 2, 2),
    "StackedAlternatingLstm": lambda: allennlp.StackedAlternatingLstm(4, 2, 2),
    "LSTM": lambda: hx.LSTM(4, 2, recurrent_dropout=0.5),
    "GRU": lambda: hx.accelerate_rnns(nn.GRU(4, 2)),
    "stanza without dropout": lambda: stanza.HighwayLSTM(4, 2),
    "HistogramLoss": lambda: hx.HistogramLoss(IMAGES[0], bins=4),
    "Mean": lambda: faults.Mean(0.5, 0.25, 0.75, 1),
    "both protections": lambda: faults.add_checksums(protected(small_cnn())),
    "protected subclass": lambda: faults.add_checksums(protected(Halved(2, 2, 1))),
    "protected int8": lambda: protected(quantized()),
    "instrumented int8": lambda: hx.instrument(hx.quantize_model(Residual().eval(), [IMAGES])),
    "plain model in a block": plain_model_in_a_block,
}
NAMES = [*TODAY, *(f"released {name}" for name in RELEASED)]


def released(name, **options):
    return torch.load(RELEASED[name], weights_only=False, **options)


@functools.cache
def example(name):
    """An object that has been used, so that it holds whatever it caches, and what it gave."""
    if name in TODAY:
        torch.manual_seed(0)
        value = TODAY[name]()
        value = value.eval() if isinstance(value, nn.Module) else value
    else:
        value, _ = released(name.removeprefix("released "))
    return value, use(value)


def paths_in(data):
    """The modules and names in a pickle of protocol 2."""
    return {tuple(arg.split()) for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}


def is_ours(value):
    return any(kind.__module__.startswith("highway_ext") for kind in type(value).__mro__)


def objects_in(value):
    found = []

    class Noting(pickle.Pickler):
        def reducer_override(self, part):
            found.append(part)
            return NotImplemented

    Noting(io.BytesIO()).dump(value)
    return list(filter(is_ours, found))


@pytest.mark.parametrize("name", NAMES)
def test_a_pickle_names_only_public_paths(name):
    for module, attribute in paths_in(pickle.dumps(example(name)[0], 2)):
        if module.startswith("highway_ext"):
            assert module in PUBLIC_MODULES and not attribute.startswith("_"), (module, attribute)
        else:
            assert module.partition(".")[0] in OTHER_PACKAGES, (module, attribute)


@pytest.mark.parametrize("name", NAMES)
def test_each_module_and_public_object_holds_a_version_and_refuses_a_later_one(name):
    for part in objects_in(example(name)[0]):
        # A small part with no public class, such as a hook, has the version of what holds it.
        if isinstance(part, nn.Module) or type(part).__module__ != "highway_ext.stored":
            make, arguments, state, *_ = part.__reduce_ex__(2)
            [key] = state.keys() & VERSION_KEYS
            with pytest.raises(ValueError, match=r"format version 99, but .* Upgrade"):
                make(*arguments).__setstate__(state | {key: 99})


def test_every_public_class_is_among_the_examples():
    public = {getattr(module, n) for module in PUBLIC_MODULES.values() for n in module.__all__}
    classes = {each for each in public if isinstance(each, type)}
    found = {type(part) for name in TODAY for part in objects_in(example(name)[0])}
    assert classes - found == {faults.Results}
    with pytest.raises(TypeError, match="open its file again"):
        pickle.dumps(example("Campaign")[0].run())


def through_a_file(value, path, *, zipped=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=zipped)
    return torch.load(path, weights_only=False, **options)


ROUTES = {
    "pickle": lambda value, path: pickle.loads(pickle.dumps(value)),
    "deepcopy": lambda value, path: copy.deepcopy(value),
    "torch.save": through_a_file,
    "mmap": functools.partial(through_a_file, mmap=True),
    "unzipped": functools.partial(through_a_file, zipped=False),
    "unzipped, then copied": lambda v, path: copy.deepcopy(through_a_file(v, path, zipped=False)),
}


@pytest.mark.parametrize("name", NAMES)
def test_every_round_trip_gives_the_same_bits(name, tmp_path):
    value, expected = example(name)
    for number, (route, trip) in enumerate(ROUTES.items()):
        assert torch.equal(use(trip(value, tmp_path / str(number))), expected), route


@pytest.mark.parametrize("zipped", [True, False], ids=["zipped", "unzipped"])
@pytest.mark.parametrize("name", [name for name in TODAY if "Campaign" not in name])
def test_a_pickle_opens_on_the_meta_device_and_a_module_then_takes_its_state(
    name, zipped, tmp_path
):
    value, expected = example(name)
    empty = through_a_file(value, tmp_path / "file", zipped=zipped, map_location="meta")
    assert isinstance(empty, type(value))
    if isinstance(value, nn.Module):
        assert all(tensor.is_meta for tensor in (*empty.parameters(), *empty.buffers()))
        empty.load_state_dict(value.state_dict(), assign=True)
        assert torch.equal(use(empty), expected)


@pytest.mark.parametrize("name", RELEASED)
def test_a_pickle_of_the_release_gives_its_result(name):
    for options in [{}] if name.endswith("unzipped") else [{}, {"mmap": True}]:
        value, expected = released(name, **options)
        torch.testing.assert_close(use(value), expected)
    if "Campaign" not in name:  # It runs its model as it is made.
        assert isinstance(released(name, map_location="meta")[0], type(value))


@pytest.mark.parametrize("path", [name for name in MAKERS if "." in name])
def test_each_of_the_releases_paths_has_a_pickle_that_names_it(path):
    with zipfile.ZipFile(RELEASED[path]) as file:
        [entry] = (entry for entry in file.namelist() if entry.endswith("data.pkl"))
        assert f"highway_ext.{path}" in dict(paths_in(file.read(entry)))


def test_the_releases_rates_gain_a_rate_of_crashes():
    rates, _ = released("faults._campaign.rates")
    assert vars(rates.crashed) == pytest.approx(vars(wilson(0, rates.trials, 0.95)))


def test_the_releases_checksums_raise_alarms_after_they_are_saved_again():
    model = pickle.loads(pickle.dumps(released("faults._protections.checksums")[0]))
    with faults.inject(model, faults.Fault("0", "output", (0, 0, 0), value=9.0, image=1)):
        model(IMAGES)
    assert faults.detected(model).tolist() == [False, True, False]


def test_a_new_hook_does_not_replace_the_releases_bounds(monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    model, expected = released("faults._protections.ranges")
    assert torch.utils.hooks.RemovableHandle.next_id > max(model[0]._forward_hooks)
    torch.testing.assert_close(use(model), expected)


def test_a_campaign_keeps_its_options_and_its_autocast_in_a_pickle(tmp_path):
    options = {"sites": iter(["output"]), "samples": 9, "labels": [0, 1, 2], "bits": {14}}
    with torch.autocast("cpu", torch.bfloat16):
        made = faults.Campaign(small_cnn(), IMAGES, shard=(1, 2), progress=False, **options)
    expected = list(made.run(tmp_path / "results"))
    twin = pickle.loads(pickle.dumps(made))
    assert list(twin.run()) == expected == list(twin.run(tmp_path / "results"))


@pytest.mark.parametrize(("name", "value"), [("weight_scale", -1), ("format", 2)])
def test_a_damaged_int8_layer_in_an_unzipped_file_is_refused_when_called(name, value, tmp_path):
    layer = copy.deepcopy(example("_int8.module")[0])
    layer.get_buffer(name).fill_(value)
    layer = through_a_file(layer, tmp_path / "file", zipped=False)
    with pytest.raises(ValueError, match=name):
        layer(IMAGES)
