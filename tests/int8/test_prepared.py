"""PreparedConv2d, and what it stores."""

import copy
import io
import pickle

import pytest
import torch

from highway_ext.int8._prepared import PreparedConv2d

from . import reference
from .cases import KINDS, describe, draw, random_case, to
from .reference import FLOATS, assert_same
from .test_errors import raises


def make_layer(dtype=torch.uint8, **changes):
    options = {f"{name}_zero_point": 3 for name in ("input", "output", "residual")} | {
        "bias": torch.randint(-99, 99, (8,), dtype=torch.int32),
        "weight_scale": torch.rand(8) / 999,
        "input_scale": 0.1234567,
        "output_scale": torch.rand(()) / 10,
        "residual_scale": 0.01,
        "input_dtype": dtype,
        "out_dtype": dtype,
        "residual_dtype": dtype,
    }
    return PreparedConv2d(draw(torch.int8, 8, 8, 3, 3), padding=1, **options | changes)


@pytest.fixture
def x():
    return draw(torch.uint8, 2, 8, 5, 5)


@pytest.mark.parametrize("kind", KINDS)
def test_it_matches_the_reference(everywhere, kind):
    for seed in range(15):
        _, (case, _) = random_case(kind, seed)
        case = case | {"weight": case["weight"].view(torch.int8)}
        del case["weight_zero_point"]
        if case["out_dtype"] in FLOATS:
            case |= {"gain": torch.rand(1) + 0.5, "float_bias": torch.randn(len(case["weight"]))}
        options = to(everywhere, case)
        x, residual, gain = (options.pop(name, None) for name in ("input", "residual", "gain"))
        dtypes = {"input_dtype": x.dtype, "residual_dtype": getattr(residual, "dtype", None)}
        found = PreparedConv2d(**options, **dtypes)(x, residual, gain)
        assert_same(found, reference.quantized_conv2d(**case), describe(case))
        assert found.stride(1) == 1 or found.shape[1] == 1


def test_a_call_may_choose_among_the_float_types(everywhere, x):
    floats = {"out_dtype": torch.float32, "residual_dtype": torch.float32, "output_scale": None}
    layer = make_layer(**floats, output_zero_point=0, residual_zero_point=0).to(everywhere)
    x = x.to(everywhere)
    for dtype in FLOATS:
        assert_same(layer(x, x.to(dtype), out_dtype=dtype), layer(x, x.float()).to(dtype))


def test_the_output_may_follow_the_inputs_layout(everywhere, x):
    layer, x = make_layer(channels_last=False).to(everywhere), x.to(everywhere)
    assert layer(x, x).is_contiguous()
    layer.channels_last = True
    assert_same(layer(x[1], x[1]), layer(x, x)[1])
    assert layer(x[1], x[1]).stride() == (1, 40, 8)


def test_it_follows_the_device_but_not_the_dtype(device, x):
    layer = make_layer()
    expected, state = layer(x, x), copy.deepcopy(layer.state_dict())
    layer.to(device, torch.float16, memory_format=torch.channels_last).bfloat16()
    assert_same(layer(x.to(device), x.to(device)), expected)
    assert_same(layer.cpu()(x, x), expected)
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


def test_copies_rebuild_the_block_that_is_never_stored(device, x):
    layer, y = make_layer().to(device), x.to(device)
    expected = layer(y, y)
    layer.prepared.zero_()
    assert "prepared" not in layer.state_dict()
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_same(twin(y, y), expected)
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    assert_same(torch.load(file, "cpu", weights_only=False)(x, x), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_brings_its_own_8_bit_types(device, x, assign):
    source, layer, y = make_layer(), make_layer(torch.int8).to(device), x.to(device)
    layer.load_state_dict(
        to(device, source.state_dict()) if assign else source.state_dict(), assign=assign
    )
    assert_same(layer(y, y), source(x, x))
    torch.testing.assert_close(layer.cpu().state_dict(), source.state_dict(), rtol=0, atol=0)


def test_it_loads_after_a_stay_on_the_meta_device(x):
    source, layer = make_layer(), make_layer().to("meta").to_empty(device="cpu")
    with raises(ValueError, "has no weights yet"):
        layer(x, x)
    layer.load_state_dict(source.state_dict())
    assert_same(layer(x, x), source(x, x))


def test_damaged_state_is_refused_and_changes_nothing(device, x):
    layer, x, good = make_layer().to(device), x.to(device), make_layer(torch.int8).state_dict()
    expected, state = layer(x, x), copy.deepcopy(layer.state_dict())
    for kind, message, name, value in [
        (ValueError, "format version 2, but this highway_ext reads", "format", torch.tensor([2])),
        (ValueError, "weight's shape is [8, 8, 3, 2]", "weight", good["weight"][..., 1:]),
        (TypeError, "weight's dtype is torch.float32", "weight", good["weight"].float()),
        (TypeError, "weight_scale's dtype is torch.float16", "weight_scale", torch.ones(8).half()),
        (ValueError, "weight_scale[0] is 0", "weight_scale", torch.arange(8.0)),
        (ValueError, "output_scale is nan", "output_scale", torch.tensor(torch.nan)),
        (TypeError, "input_zero_point's dtype is torch.int64", "input_zero_point", torch.tensor(0)),
        (TypeError, "input_scale's type is <class 'float'>", "input_scale", 1.0),
        (ValueError, "the state dict has float_bias", "float_bias", torch.ones(8)),
    ]:
        with raises(kind, message):
            layer.load_state_dict(good | {name: value})
        assert_same(layer(x, x), expected)
        torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)


def test_it_refuses_what_it_was_not_prepared_for(device, x):
    layer, x = make_layer().to(device), x.to(device)
    with raises(TypeError, "input's dtype is torch.int8, but torch.uint8 is expected"):
        layer(x.char(), x)
    with raises(TypeError, "residual's dtype is None, but torch.uint8"):
        layer(x)
    with raises(TypeError, "out_dtype is torch.float32, but torch.uint8"):
        layer(x, x, out_dtype=torch.float32)
    with raises(ValueError, "a gain or a float bias needs a float type"):
        layer(x, x, torch.ones(1, device=device))
    with raises(ValueError, "input_scale is -1"):
        make_layer(input_scale=torch.tensor(-1.0, device=device))


@pytest.mark.parametrize(("packed", "run"), [("avx512", "baseline"), ("baseline", "avx512")])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_extreme_values_are_exact_whatever_instructions_packed_them(
    instructions, packed, run, dtype
):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    weight = (
        torch.tensor([-128, 127], dtype=torch.int8).repeat(56).view(-1, 1, 1, 1).repeat(1, 67, 3, 3)
    )
    options = {"input_scale": 1.0, "weight_scale": 1.0, "out_dtype": torch.float32, "padding": 1}
    for value, zero_point in (high, low), (low, high):
        input = torch.full((1, 67, 5, 5), value, dtype=dtype)
        instructions(packed)
        layer = PreparedConv2d(weight, input_dtype=dtype, input_zero_point=zero_point, **options)
        instructions(run)
        expected = torch.conv2d(input.double() - zero_point, weight.double(), padding=1)
        assert torch.equal(layer(input), expected.float())


@pytest.mark.parametrize(("inputs", "size"), [(1, 768), (2, 768), (3, 1344), (8, 2496)])
def test_a_cpus_block_keeps_the_size_that_a_compilers_cache_may_hold(inputs, size):
    options = {"input_scale": 1.0, "weight_scale": 1.0, "out_dtype": torch.float32}
    layer = PreparedConv2d(draw(torch.int8, 8, inputs, 3, 3), input_dtype=torch.int8, **options)
    assert len(layer.prepared) == size
