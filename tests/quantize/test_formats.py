"""Stored quantized models outlive changes to what the quantizer recognises.

The files `varied_v1.*` were written by the first release, and `varied_v2.*` when format version 2
was new. They are never written again.
"""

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
from torch import nn

from highway_ext import faults, load_quantized, quantize_model
from highway_ext.quantize import _calibrated, _planning
from highway_ext.quantize.rules import RULES

from .harness import Net, conv, quantize_all
from .models import Varied

HERE = Path(__file__).parent
VERSIONS = pytest.mark.parametrize("version", [1, 2])


def stored(version):
    return torch.load(HERE / f"varied_v{version}.pt", weights_only=True)


def assert_gives_the_stored_bits(model, version, device="cpu"):
    found = stored(version)
    assert torch.equal(model(found["input"].to(device)).cpu(), found["output"])


@VERSIONS
def test_a_checkpoint_and_a_pickle_give_the_stored_bits(device, version):
    state = stored(version)["state_dict"]
    unpickled = torch.load(HERE / f"varied_v{version}.pickle.pt", weights_only=False)
    for model in load_quantized(Varied(), state), unpickled, pickle.loads(pickle.dumps(unpickled)):
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert re.search("leaky +LeakyReLU +it has no 8-bit form", model.report())
        assert_gives_the_stored_bits(model.to(device), version, device)


@VERSIONS
def test_loading_neither_records_nor_recognises_nor_plans(monkeypatch, version):
    for rule in RULES.values():
        monkeypatch.setattr(rule, "readers", {})
    monkeypatch.delattr(_calibrated.Regions, "record")
    monkeypatch.delattr(_planning.Planner, "plan")
    assert_gives_the_stored_bits(load_quantized(Varied(), stored(version)["state_dict"]), version)


def test_a_checkpoint_keeps_a_decision_that_the_quantizer_has_lost(monkeypatch):
    x, rule = stored(2)["input"], RULES["activation"]
    with monkeypatch.context() as patch:
        patch.setitem(rule.readers, "leaky_relu", lambda x, **_: rule.readers["relu"](x))
        quantized = quantize_all(Varied(), [x])
    assert quantized.side.activation == "relu"
    assert torch.equal(load_quantized(Varied(), quantized.state_dict())(x), quantized(x))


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
        (
            {"halving": Net(lambda m, x: x.add_(0.5))},
            r"(it has add_.* has mul_|the forward of halving)",
        ),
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
    with pytest.raises(ValueError, match="the forward of the model computes something else"):
        load_quantized(Net(lambda m, x: F.softmax(m.a(x), dim=2), a=conv()), state)


@VERSIONS
def test_what_matters_only_in_training_may_differ(version):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(changed(dropout=nn.Identity()))
    model.stem[1].momentum, model.stem[2].inplace = 0.5, False
    assert_gives_the_stored_bits(load_quantized(model, stored(version)["state_dict"]), version)


def as_tensor(text):
    return torch.tensor(list(text), dtype=torch.uint8)


def edited(edit):
    """The state dict of version 2, after `edit` has changed its first region."""
    state = stored(2)["state_dict"]
    plan = json.loads(bytes(state["_quantization"]))
    edit(plan["regions"][0])
    return state | {"_quantization": as_tensor(json.dumps(plan).encode())}


def call_of(region, target):
    return next(node for node in region["graph"]["nodes"] if node[2] == target)


def step_of(region, kind):
    (step,) = (each["dict"] for each in region["steps"] if ["kind", kind] in each["dict"])
    return step


def with_call(**fields):
    def edit(region):
        node = call_of(region, "torch.cat")
        for name, value in fields.items():
            node[["number", "op", "target", "args", "kwargs"].index(name)] = value

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (with_call(target="torch.load"), "damaged"),
        (with_call(target="torch.from_file"), "damaged"),
        (with_call(target=".__class__"), "damaged"),
        (with_call(target=".sum(1 / 0) #"), "damaged"),
        (with_call(op="import"), "damaged"),
        (with_call(op="tensor", target="__class__"), "damaged"),
        (with_call(kwargs={"dict": [["a=1/0,b", 1]]}), "damaged"),
        (with_call(args=[{"ref": 999}]), "damaged"),
        (with_call(args=[{"torch": "load"}]), "damaged"),
        (with_call(args=[{"instance": ["subprocess:Popen", ["true"]]}]), "damaged"),
        (lambda region: region["graph"]["nodes"].pop(), "damaged"),
        (lambda region: region["encodings"].pop(), "damaged"),
        (
            lambda region: step_of(region, "cat").append(["kind", "rotate"]),
            r"\['rotate'\].*Upgrade",
        ),
    ],
)
def test_a_plan_can_name_only_functions_that_compute(edit, message):
    with pytest.raises(ValueError, match=message):
        load_quantized(Varied(), edited(edit))


@pytest.mark.filterwarnings("ignore:Campaign. each fault takes a whole pass")
def test_a_campaign_file_of_the_first_release_resumes(tmp_path):
    path, found = shutil.copy(HERE / "varied_v1.faults", tmp_path), stored(1)
    model = load_quantized(Varied(), found["state_dict"])
    options = {"sites": ["weight", "output"], "samples": 12, "progress": False}
    campaign = faults.Campaign(model, found["input"], **options)
    expected = list(campaign.run(path))
    Path(path).write_bytes(Path(path).read_bytes()[:-3])
    assert len(expected) == 24 and list(campaign.run(path)) == expected


def doubled_if_large(x):
    return 2 * x if x.shape[2] > 1 else x


class Spellings(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = conv()

    def forward(self, x):
        y = F.logsigmoid(self.a(x))[:, :, : math.ceil(x.shape[2] / 2)]
        y *= torch.special.expit(torch.neg(doubled_if_large(y)))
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
    paths -= {"torch._utils _rebuild_parameter", "__builtin__ set", "__builtin__ slice"}
    assert [path for path in paths if re.search(r"(^|[. ])_", path)] == []
    assert b"def forward" not in data and b"pickle_version" in data
    assert not paths & {"highway_ext.stored Code", "highway_ext.stored Plan"}
    torch.testing.assert_close(pickle.loads(data)(x), quantized(x), rtol=0, atol=0)
