"""Fault itself, and what conv2d refuses."""

import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch

from highway_ext import conv2d
from highway_ext.faults import Fault

FAULTS = [
    Fault("a.b", "weight", (1, 2, 3, 4), bits=30),
    Fault('it\'s "$(x)"', "input_operand", (0, 1, 2), bits=(63, 0), step=0, image=0, call=2),
    Fault(None, "bias", 3, bits=1, kind="stuck_at_0"),
    Fault(None, "bias", 3, bits=1, kind="stuck_at_0", call=0),
    Fault("", "output", 0, value=0.1, call=None),
    *(Fault("", "output", 0, value=v) for v in (0.1, 0.0, -0.0, -math.inf, math.nan, -math.nan)),
]


@pytest.mark.parametrize("fault", FAULTS, ids=range(len(FAULTS)))
def test_a_fault_survives_its_repr_a_pickle_and_replace(fault):
    for twin in eval(repr(fault)), pickle.loads(pickle.dumps(fault)), dataclasses.replace(fault):
        assert [each for each in FAULTS if each == twin] == [fault] and hash(twin) == hash(fault)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fault.image = 1


def test_only_a_stored_value_is_struck_at_every_call_by_default():
    calls = [Fault("a", site, 0, bits=0).call for site in ("Weight", "bias", "input", "output")]
    assert calls == [None, None, 0, 0]


def test_any_spelling_gives_the_same_fault():
    plain = Fault("a", "accumulator", (1, 2), bits=(3, 5), kind="stuck_at_1", step=4, image=6)
    for index, bits in (np.array([1, 2]), {5, 3}), (torch.tensor([1, 2]), range(3, 6, 2)):
        options = {"bits": bits, "step": np.int32(4), "image": torch.tensor(6)}
        other = Fault(np.str_("a"), "Accumulator", index, kind="STUCK_AT_1", **options)
        assert other == plain and repr(other) == repr(plain)
    assert Fault("a", "bias", 1, value=2) == Fault("a", "bias", [1], kind="value", value=2.0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layer": torch.nn.ReLU()}, TypeError, "layer's type .* a module's name"),
        ({"site": "neuron"}, ValueError, "site is 'neuron', but one of"),
        ({"kind": "stuck"}, ValueError, "kind is 'stuck', but one of"),
        ({"index": (0, -1)}, ValueError, r"index\[1\] is -1"),
        ({"index": (0.5,)}, TypeError, r"index\[0\] is 0.5"),
        ({"index": "012"}, TypeError, "index is '012'"),
        ({"index": 2**63}, ValueError, "at most 64 bits"),
        ({"bits": None}, ValueError, "bits is None"),
        ({"bits": []}, ValueError, r"bits is \[\]"),
        ({"bits": 64}, ValueError, "bits is 64, but one bit from 0 to 63"),
        ({"bits": -1}, ValueError, "bits is -1"),
        ({"bits": True}, TypeError, "bits is True"),
        ({"bits": (3, 3)}, ValueError, "several distinct"),
        ({"value": 1}, ValueError, "value is 1, but None"),
        ({"kind": "value"}, ValueError, "bits is 0, but None"),
        ({"kind": "value", "bits": None}, ValueError, "value is None"),
        ({"value": "1", "bits": None}, TypeError, "value is '1'"),
        ({"value": 10**400, "bits": None}, ValueError, "value is 1000.*float64"),
        ({"step": 0}, ValueError, "step is 0, but None, for site 'output'"),
        ({"site": "weight_operand"}, ValueError, "step is None"),
        ({"site": "accumulator", "step": -1}, ValueError, "step is -1"),
        ({"image": -1}, ValueError, "image is -1"),
        ({"call": -1}, ValueError, "call is -1"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_meaningless_fault_cannot_be_made(change, error, message):
    with pytest.raises(error, match=f"^Fault: .*{message}"):
        Fault(**{"layer": "a", "site": "output", "index": 0, "bits": 0} | change)


@pytest.mark.parametrize(
    ("site", "index", "options", "error", "message"),
    [
        ("weight", (4, 0, 0, 0), {}, IndexError, r"weight has shape \[4, 2, 3, 3\]"),
        ("weight", (0, 0, 0), {}, IndexError, r"index is \(0, 0, 0\)"),
        ("input", (0, 5, 0), {}, IndexError, r"input has shape \[2, 5, 6\] without the batch"),
        ("output", (0, 0, 4), {}, IndexError, r"output has shape \[4, 3, 4\]"),
        ("output", (0, 0, 0, 0), {}, IndexError, "without the batch"),
        ("output", (0, 0, 0), {"image": 3}, IndexError, "image is 3, but the batch has 3"),
        ("output", (0, 0, 0), {"bits": (0, 16)}, ValueError, "float16 has bits 0 to 15"),
        ("accumulator", (0, 0, 0), {"step": 0, "bits": 32}, ValueError, "has bits 0 to 31"),
        ("accumulator", (0, 0, 0), {"step": 18}, IndexError, "the steps are 0 to 17"),
        ("accumulator", (0, 0, 0), {}, ValueError, "step is None"),
        ("bias", 0, {}, ValueError, "site is 'bias', but the layer has only"),
    ],
)
def test_conv2d_refuses_a_fault_outside_it(site, index, options, error, message):
    input, weight = torch.ones(3, 2, 5, 6).half(), torch.ones(4, 2, 3, 3).half()
    with pytest.raises(error, match=f"^conv2d: .*{message}.*, in Fault"):
        conv2d(input, weight, faults=Fault("", site, index, **{"bits": 0} | options))


def test_conv2d_checks_its_other_arguments_with_faults_too():
    input, weight, fault = torch.ones(2, 5, 6), torch.ones(4, 2, 3, 3), FAULTS[0]
    with pytest.raises(TypeError, match=r"faults\[1\]'s type"):
        conv2d(input, weight, faults=[fault, (0, 0)])
    with pytest.raises(TypeError, match="faults's type"):
        conv2d(input, weight, faults=3)
    with pytest.raises(ValueError, match=r"stride is \[0\]"):
        conv2d(input, weight, stride=0, faults=fault)
    with pytest.raises(TypeError, match=r"input's dtype is torch\.int32"):
        conv2d(input.int(), weight.int(), faults=Fault("", "input", (0, 0, 0), bits=0))
