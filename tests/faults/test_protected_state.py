"""A protected model computes with the state that it shows, and stored ones open."""

import copy
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.optim.swa_utils import AveragedModel
from torch.utils.hooks import RemovableHandle

from highway_ext import Int8Conv2d, quantize_model
from highway_ext._core.migrations import _with_bounds_in_hooks as in_format_1
from highway_ext.faults import Fault, add_checksums, detected, inject, restrict_ranges
from tests.conv.reference import assert_same_bits

from .test_protections import identity, reloaded

LAYERS = [nn.Conv2d, nn.ReLU, nn.Linear]


def bare(device="cpu", scale=1):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))
    for parameter in model.requires_grad_(False).parameters():
        parameter *= scale
    return model.to(device).eval()


@pytest.fixture
def pair(device, images):
    """Two restricted models, with other weights and other bounds. Both clamp `images`."""
    return [restrict_ranges(bare(device, n), images / 2, layers=LAYERS) for n in (1, 3)]


def loaded(model, state, **options):
    model.load_state_dict(state, **options)
    return model


def written(model, state):
    for key, tensor in model.state_dict().items():
        tensor.data.copy_(state[key])
    return model


def averaged(model, state):
    average = AveragedModel(model, use_buffers=True)
    average.update_parameters(loaded(model, state))
    return average.module


ROUTES = {
    "load": loaded,
    "assign": lambda model, state: loaded(model, state, assign=True),
    "inside another": lambda model, state: loaded(
        nn.Sequential(model), {f"0.{key}": value for key, value in state.items()}
    ),
    "into a pickle": lambda model, state: loaded(reloaded(model), state),
    "functional_call": lambda model, state: lambda x: functional_call(model, state, x),
    "written": written,
    "averaged": averaged,
}


@pytest.mark.parametrize("route", ROUTES)
def test_bounds_come_with_the_state_by_every_route(pair, images, route):
    model, other = pair
    model(images)
    assert_same_bits(ROUTES[route](model, other.state_dict())(images), other(images))


@pytest.mark.parametrize("route", sorted(ROUTES.keys() - {"written"}))
def test_checksums_follow_the_weights_by_every_route(device, images, route):
    model, other = (add_checksums(bare(device, n)) for n in (1, 3))
    model(images)
    run = ROUTES[route](model, other.state_dict())
    assert_same_bits(run(images), other(images))
    assert not detected(run if isinstance(run, nn.Module) else model).any()


def test_a_state_dict_without_bounds_keeps_the_models_own(device, pair):
    before, state = copy.deepcopy(pair[0].state_dict()), bare(device).state_dict()
    torch.testing.assert_close(loaded(pair[0], state).state_dict(), before | state, rtol=0, atol=0)
    assert len(state) == 4 and len(before) == 10
    pair[0][3].load_state_dict(bare()[3].state_dict())
    assert pair[0][3].range_high == before["3.range_high"]


def test_bounds_for_only_some_layers_are_missing_keys(pair, images):
    state = restrict_ranges(bare(images.device), images).state_dict()
    with pytest.raises(RuntimeError, match=r'Missing key.*"1\.range_low", "1\.range_high"'):
        pair[0].load_state_dict(state)


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (None, ValueError, "is missing"),
        (torch.tensor(math.nan), ValueError, "a range that holds"),
        (torch.tensor(1e9), ValueError, "a range that holds"),
        (torch.zeros(2), ValueError, r"shape is \[2\]"),
        (torch.tensor(0), TypeError, "dtype is torch.int64"),
        (0.0, TypeError, "type is <class 'float'>"),
    ],
)
def test_damaged_bounds_are_refused_before_anything_is_loaded(pair, value, error, message):
    before, state = copy.deepcopy(pair[0].state_dict()), pair[1].state_dict()
    state["3.range_low"] = value
    with pytest.raises(error, match=rf"^load_state_dict: .*3\.range_low.*{message}"):
        pair[0].load_state_dict({key: item for key, item in state.items() if item is not None})
    torch.testing.assert_close(pair[0].state_dict(), before, rtol=0, atol=0)


def test_a_later_format_is_refused(pair):
    state = pair[1].state_dict()
    state._metadata[""]["range_format"] = 3
    with pytest.raises(ValueError, match="format version 3"):
        pair[0].load_state_dict(state)
    next(iter(pair[1][0]._forward_hooks.values())).version = 3
    with pytest.raises(ValueError, match="format version 3"):
        reloaded(pair[1])


def test_a_bound_that_half_made_infinite_loads():
    wide, narrow = (restrict_ranges(identity(), torch.tensor([[n], [0]])) for n in (1e9, 1.0))
    assert loaded(narrow, wide.half().state_dict())(torch.tensor([[-5.0], [5]])).tolist() == [
        [0],
        [5],
    ]


def test_restricting_again_narrows_the_bounds():
    model = restrict_ranges(identity(), torch.tensor([[-1.0], [4]]), margin=0)
    model = restrict_ranges(model, torch.tensor([[-9.0], [1]]), margin=1)
    assert model(torch.tensor([[-9.0], [9]])).tolist() == [[-1], [2]]


@pytest.mark.usefixtures("fresh_compiler")
def test_traced_exported_and_compiled_models_use_the_buffers(pair, images):
    (model, other), expected = pair, pair[0](images)
    assert_same_bits(torch.export.export(model, (images,)).module()(images), expected)
    assert_same_bits(torch.fx.symbolic_trace(model)(images), expected)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same_bits(compiled(images), expected)
    model.load_state_dict(other.state_dict())
    assert_same_bits(compiled(images), other(images))


@pytest.mark.parametrize("kind", ["model", "layer"])
def test_int8_layers_store_their_bounds_too(images, kind):
    float_model = bare(images.device)
    if kind == "model":
        int8 = quantize_model(float_model, [images])
    else:
        int8 = Int8Conv2d.from_float(float_model[0], images)
    model, other = (restrict_ranges(int8, images / n) for n in (2, 8))
    expected = model(images)
    assert not torch.equal(expected, other(images))
    assert_same_bits(loaded(model, int8.state_dict())(images), expected)
    assert_same_bits(loaded(reloaded(model), other.state_dict())(images), other(images))


def test_layers_that_get_no_bounds_are_named():
    model = nn.Sequential(identity())
    model[0].spare = identity()
    with pytest.warns(UserWarning, match=r"\['0.spare'\] are not restricted"):
        restrict_ranges(model, torch.ones(1, 1))


def test_a_hook_in_a_new_process_does_not_replace_the_bounds(monkeypatch):
    monkeypatch.setattr(RemovableHandle, "next_id", 0)
    model = restrict_ranges(identity(), torch.ones(1, 1), margin=0)
    RemovableHandle.next_id = 0
    model = reloaded(model)
    for _ in range(5):
        model.register_forward_hook(lambda *_: None)
    assert model(torch.tensor([9.0])).item() == 1


def test_the_tolerance_comes_with_the_state_dict():
    layer, input = nn.Linear(300, 40).requires_grad_(False), torch.randn(1, 300)
    model, fault = add_checksums(layer), Fault("", "output", 0, value=layer(input)[0, 0] + 1e-3)
    strict = reloaded(add_checksums(layer, tolerance=0.01).state_dict())
    for state, expected in (layer.state_dict(), False), (strict, True), (layer.state_dict(), True):
        with inject(loaded(model, state), fault):
            model(input)
        assert detected(model).item() is expected
    strict._metadata[""]["checksum_tolerance"] = math.nan
    with pytest.raises(ValueError, match="stored tolerance is nan"):
        model.load_state_dict(strict)


def test_a_call_that_cannot_be_checked_says_so():
    with pytest.warns(UserWarning, match="not checked, since its input is not a dense"):
        add_checksums(nn.Linear(2, 2))(torch.eye(2).to_sparse())


def stored(version):
    return torch.load(Path(__file__).with_name(f"protected_v{version}.pt"), weights_only=False)


@pytest.mark.parametrize("version", [1, 2])
def test_each_stored_format_opens(version):
    found = stored(version)
    model, data = found["model"], found["calibration"]
    assert_same_bits(model(9 * data), found["output"])
    assert {"0.range_low", "2.range_high"} < model.state_dict().keys()
    plain = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2))
    if version == 1:  # It has no bounds, so they are calibrated on its weights.
        plain.load_state_dict(found["state"])
    fresh = restrict_ranges(plain, data, layers=LAYERS)
    assert_same_bits(loaded(fresh, found["state"])(9 * data), found["output"])


def test_the_first_releases_other_pickles_open():
    found = stored(1)
    assert found["fault"] == Fault("0", "weight", (0, 0), bits=3, call=0)
    assert_same_bits(found["in_a_block"](9 * found["calibration"]), found["output"])
    for value in math.nan, 1.0:
        found["checked"](torch.tensor([[0, 1], [value, 0]]))
        assert detected(found["checked"]).tolist() == [False, math.isnan(value)]


def test_only_bounds_that_are_as_calibrated_go_back_to_format_1():
    found = stored(2)
    assert list(in_format_1(found["model"]).state_dict()) == list(stored(1)["state"])
    assert_same_bits(in_format_1(found["model"])(9 * found["calibration"]), found["output"])
    found["model"][2].range_high += 1
    assert "2.range_high" in in_format_1(found["model"]).state_dict()
