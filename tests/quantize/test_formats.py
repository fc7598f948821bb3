"""Stored quantized models outlive changes to what the quantizer recognises.

The files `varied_v1.*` were written by the first release, and `varied_v2.*` from the same
calibration when format version 2 was new. They are never written again.
"""

import contextlib
import json
import math
import pickle
import pickletools
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

from highway_ext import faults, load_quantized, quantize_model
from highway_ext._core import migrations
from highway_ext._graph import operations
from highway_ext.quantize import _loading, _planning

from .harness import Net, conv, float_layers, plan_of, steps
from .models import Halving, Varied

HERE = Path(__file__).parent
VERSIONS = pytest.mark.parametrize("version", [1, 2])


def stored(version):
    return torch.load(HERE / f"varied_v{version}.pt", weights_only=True)


def assert_gives_the_stored_bits(model, device="cpu"):
    found = stored(1)
    assert torch.equal(model(found["input"].to(device)).cpu(), found["output"])


def teach(monkeypatch):
    """Makes LeakyReLU a known kind and Halving a leaf, and spells a pool's options otherwise."""
    modules = operations._MODULES
    monkeypatch.setitem(modules, nn.LeakyReLU, lambda m, x: operations.Operation("relu", [x]))
    monkeypatch.setitem(modules, Halving, lambda m, x: operations._clamp(x, -1, 1))
    monkeypatch.setitem(
        modules, nn.MaxPool2d, lambda m, x: operations._max_pool(x, [m.kernel_size] * 2)
    )


@VERSIONS
@pytest.mark.parametrize("taught", [False, True])
def test_a_checkpoint_and_a_pickle_give_the_stored_bits(device, monkeypatch, version, taught):
    if taught:
        teach(monkeypatch)
    state = stored(version)["state_dict"]
    unpickled = torch.load(HERE / f"varied_v{version}.pickle.pt", weights_only=False)
    for model in load_quantized(Varied(), state), unpickled, pickle.loads(pickle.dumps(unpickled)):
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert "leaky" in float_layers(model)
        assert_gives_the_stored_bits(model.to(device), device)


def test_a_checkpoint_keeps_a_leaf_and_a_decision_that_the_quantizer_has_lost(monkeypatch):
    x = stored(2)["input"]
    with monkeypatch.context() as patch:
        teach(patch)
        quantized = quantize_model(Varied(), [x])
    assert "halving" in plan_of(quantized).regions[0].leaves
    assert steps(quantized)["side"].activation == "relu"
    assert torch.equal(load_quantized(Varied(), quantized.state_dict())(x), quantized(x))


def test_version_2_loads_without_recognising_planning_or_wiring(monkeypatch):
    monkeypatch.setattr(operations, "_MODULES", {})
    monkeypatch.delattr(operations, "recognise")
    monkeypatch.delattr(_planning.Planner, "plan")
    monkeypatch.delattr(_loading, "wire")
    assert_gives_the_stored_bits(load_quantized(Varied(), stored(2)["state_dict"]))


def test_whether_a_model_is_a_lone_layer_comes_from_the_checkpoint(monkeypatch):
    x, models = torch.randn(2, 8, 4, 4), (conv(), Net(lambda m, x: m.a(x), a=conv()))
    quantized = [quantize_model(model, [x]) for model in models]
    monkeypatch.setattr(operations, "_MODULES", {Net: None})
    for model, original in zip(models, quantized, strict=True):
        state, old = original.state_dict(), migrations.plan_in_version_1(original._plan_json)
        for each in state, state | {"_quantization": as_tensor(old)}:
            assert torch.equal(load_quantized(model, each)(x), original(x))


def changed(**layers):
    model = Varied()
    for name, layer in layers.items():
        setattr(model, name, layer)
    return model


@VERSIONS
@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"pool": nn.MaxPool2d(2, 1)}, r"it has pool: .*stride=1.* has pool: .*stride=2"),
        ({"side": nn.Conv2d(8, 8, 1)}, r"it has side: .*8x8x1x1.* has side: .*8x4x1x1"),
        ({"leaky": nn.ELU()}, r"it has leaky: ELU.* has leaky: LeakyReLU"),
        ({"halving": Net(lambda m, x: x.add_(0.5))}, r"it has add_.* has mul_"),
    ],
)
def test_another_architecture_is_refused_at_its_first_other_layer(version, layers, message):
    with pytest.raises(ValueError, match=f"another architecture: {message}"):
        load_quantized(changed(**layers), stored(version)["state_dict"])


def test_a_float_layers_settings_and_a_functions_keywords_must_match():
    with pytest.raises(ValueError, match=r"negative_slope=0.5.*negative_slope=0.25"):
        load_quantized(changed(leaky=nn.LeakyReLU(0.5)), stored(2)["state_dict"])
    model = Net(lambda m, x: F.softmax(m.a(x), dim=1), a=conv())
    state = quantize_model(model, [torch.randn(1, 8, 4, 4)]).state_dict()
    with pytest.raises(ValueError, match=r"dim=2.*dim=1"):
        load_quantized(Net(lambda m, x: F.softmax(m.a(x), dim=2), a=conv()), state)


@VERSIONS
def test_what_matters_only_in_training_may_differ(version):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(changed(dropout=nn.Identity()))
    model.stem[1].momentum, model.stem[2].inplace = 0.5, False
    assert_gives_the_stored_bits(load_quantized(model, stored(version)["state_dict"]))


def as_tensor(text):
    return torch.tensor(list(text), dtype=torch.uint8)


def edited(edit):
    """The state dict of version 2, after `edit` has changed its first region."""
    state = stored(2)["state_dict"]
    plan = json.loads(bytes(state["_quantization"]))
    edit(plan["regions"][0])
    return state | {"_quantization": as_tensor(json.dumps(plan).encode())}


def call_of(region, name):
    return next(each for each in region["program"] if each["target"] == name)


def test_a_layers_options_and_its_wiring_come_from_the_checkpoint():
    seen = []
    for edit in (
        lambda region: None,
        lambda region: call_of(region, "pool")["options"].update(kernel_size=5),
        lambda region: call_of(region, "pool").update(reads=call_of(region, "stem.0")["reads"]),
    ):
        model = load_quantized(Varied(), edited(edit))
        model.pool.register_forward_hook(lambda m, args, output: seen.append(output.shape[1:3]))
        with contextlib.suppress(ValueError):  # The layers after it have too few channels.
            model(stored(2)["input"])
    assert seen == [(8, 6), (8, 4), (3, 6)]


def renamed(name):
    def edit(region):
        region["layers"][name] = region["layers"].pop("pool")
        call_of(region, "pool")["target"] = name

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (renamed('pool")(1 / 0) #'), "damaged"),
        (renamed("forward"), "damaged"),
        (lambda region: call_of(region, "pool")["options"].update({"a=1/0,b": 1}), "damaged"),
        (lambda region: call_of(region, "pool").update(op="call_function"), "damaged"),
        (lambda region: call_of(region, "pool").update(op="float", target="this.s"), "damaged"),
        (lambda region: call_of(region, "pool").update(reads=[999]), "damaged"),
        (lambda region: region["program"].pop(), "damaged"),
        (lambda region: region["description"][3].pop("op"), "damaged"),
        (lambda region: region["layers"]["pool"].update(kind="shuffle"), r"\['shuffle'\].*Upgrade"),
        (lambda region: region.update(front_end="export"), r"\['export'\].*Upgrade"),
    ],
)
def test_a_plan_can_name_only_known_layers_and_the_float_models_own_nodes(edit, message):
    with pytest.raises(ValueError, match=message):
        load_quantized(Varied(), edited(edit))


def test_one_calibration_is_the_same_plan_in_both_versions():
    old, new = (stored(version)["state_dict"] for version in (1, 2))
    assert migrations.plan_in_version_1(bytes(new["_quantization"])) == bytes(old["_quantization"])
    for own, other in (old, new), (new, old):
        model = load_quantized(Varied(), own)
        model.stem.get_submodule("0").weight.zero_()
        model.load_state_dict(other)
        assert_gives_the_stored_bits(model)


@VERSIONS
@pytest.mark.filterwarnings("ignore:Campaign. each fault takes a whole pass")
def test_a_campaign_file_of_the_first_release_resumes(tmp_path, version):
    path, found = shutil.copy(HERE / "varied_v1.faults", tmp_path), stored(version)
    model = load_quantized(Varied(), found["state_dict"])
    options = {"sites": ["weight", "output"], "samples": 12, "progress": False}
    campaign = faults.Campaign(model, found["input"], **options)
    expected = list(campaign.run(path))
    Path(path).write_bytes(Path(path).read_bytes()[:-3])
    assert len(expected) == 24 and list(campaign.run(path)) == expected


@fx.wrap
def doubled_if_large(x):
    return 2 * x if len(x) > 1 else x


class Spellings(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = conv()

    def forward(self, x):
        y = F.logsigmoid(self.a(x))[:, :, : math.ceil(x.shape[2] / 2)]
        y *= torch.special.expit(torch.ops.aten.neg.default(doubled_if_large(y)))
        return {
            "spectrum": [torch.fft.rfft(F.max_pool2d(y, 2)).abs()],
            "norm": torch.linalg.norm(y),
        }


def test_a_pickle_holds_public_paths_and_no_source():
    x = torch.randn(2, 8, 4, 4)
    quantized = quantize_model(Spellings(), [x])
    data = pickle.dumps(quantized, 2)
    paths = {path for op, path, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    # Pickle and torch use these for any bytes and any tensor.
    paths -= {"_codecs encode", "torch._utils _rebuild_tensor_v2", "torch.storage _load_from_bytes"}
    paths -= {"__builtin__ set", "__builtin__ slice"}
    assert [path for path in paths if re.search(r"(^|[. ])_", path)] == []
    assert b"def forward" not in data and b"pickle_version" in data
    assert not paths & {"highway_ext.stored Code", "highway_ext.stored Plan"}
    torch.testing.assert_close(pickle.loads(data)(x), quantized(x), rtol=0, atol=0)
