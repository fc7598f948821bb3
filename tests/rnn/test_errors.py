"""Bad input gets an error that names the argument, its value and what was expected."""

import re

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from highway_ext import HighwayLSTM

from .harness import assert_matches_reference, make_inputs, make_lstm


def raises(kind, message):
    return pytest.raises(kind, match="HighwayLSTM: .*" + re.escape(message))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"input_size": 0}, ValueError, "input_size is 0, but a value from 1"),
        ({"hidden_size": -3}, ValueError, "hidden_size is -3"),
        ({"hidden_size": 2**24 + 1}, ValueError, "from 1 to 16777216"),
        ({"hidden_size": 2.5}, TypeError, "hidden_size is 2.5, but an integer"),
        ({"num_layers": 0}, ValueError, "num_layers is 0"),
        ({"num_layers": True}, TypeError, "num_layers is True"),
        ({"direction": "up"}, ValueError, "direction is 'up', but one of ('forward',"),
        ({"direction": None}, ValueError, "direction is None"),
        ({"highway": "no"}, TypeError, "highway is 'no', but True or False"),
        ({"bias": torch.ones(2)}, TypeError, "bias is tensor([1., 1.]), but True or False"),
        ({"dropout": 1.5}, ValueError, "dropout is 1.5, but a probability from 0 to 1"),
        ({"recurrent_dropout": -0.1}, ValueError, "recurrent_dropout is -0.1"),
        ({"recurrent_dropout": float("nan")}, ValueError, "recurrent_dropout is nan"),
        ({"dropout": "0.1"}, TypeError, "dropout is '0.1', but a number"),
        ({"dtype": torch.int32}, TypeError, "dtype is torch.int32"),
    ],
)
def test_a_bad_option_is_refused(options, kind, message):
    with raises(kind, message):
        HighwayLSTM(**{"input_size": 4, "hidden_size": 6} | options)


@pytest.mark.parametrize(
    ("lengths", "kind", "message"),
    [
        ([2, 61, 3], ValueError, "lengths[1] is 61, but the input has 5 steps"),
        ([2, 2**70, 3], ValueError, f"lengths[1] is {2**70}"),
        (torch.tensor([2, 3, -1]), ValueError, "lengths[2] is -1"),
        ([2, 3], ValueError, "lengths has shape [2], but the input has 3 rows"),
        (torch.ones(3, 1, dtype=torch.int32), ValueError, "lengths has shape [3, 1]"),
        ([2, 2.5, 3], ValueError, "lengths[1] is 2.5, but a whole number"),
        ([2, float("inf"), 3], ValueError, "lengths[1] is inf"),
        ([2, True, 3], TypeError, "lengths[1] is True, but a whole number"),
        (torch.tensor([1, 2.5, 3]), ValueError, "lengths[1] is 2.5, but a whole number"),
        (torch.tensor([1, torch.nan, 3]), ValueError, "lengths[1] is nan, but a whole number"),
        (torch.ones(3, dtype=torch.bool), TypeError, "lengths's dtype is torch.bool"),
        ("253", TypeError, "lengths is '253'"),
        (torch.ones(3, dtype=torch.int64, device="meta"), ValueError, "lengths is on meta"),
    ],
)
def test_bad_lengths_are_refused(device, lengths, kind, message):
    lstm = make_lstm(4, 6, device=device)
    with raises(kind, message):
        lstm(*make_inputs(lstm, 5, 3), lengths)


def test_bad_tensors_are_refused_and_the_layer_still_works(device):
    lstm = make_lstm(4, 6, 2, device=device)
    input, (h_0, c_0) = make_inputs(lstm, 5, 3)
    packed = pack_sequence([input[:, 0]])
    for arguments, kind, message in [
        ((input[..., :3],), ValueError, "input has 3 features, but input_size is 4"),
        ((input[None],), ValueError, "shape is [1, 5, 3, 4], but a 2-D or 3-D tensor"),
        ((input.tolist(),), TypeError, "<class 'list'>, but a Tensor or a PackedSequence"),
        ((input.to_sparse(),), TypeError, "layout is torch.sparse_coo"),
        ((input.long(),), TypeError, "input's dtype is torch.int64"),
        (
            (input.double(),),
            TypeError,
            "weight_ih's dtype is torch.float32, but torch.float64",
        ),
        ((input, h_0), TypeError, "but a pair of tensors (h_0, c_0)"),
        ((input, (h_0, None)), TypeError, "hx is ['Tensor', 'NoneType']"),
        ((input, (h_0[:1], c_0)), ValueError, "h_0 has shape [1, 3, 6], but [2, 3, 6]"),
        ((input[:, 0], (h_0, c_0)), ValueError, "h_0 has shape [2, 3, 6], but [2, 6]"),
        (
            (input, (h_0, c_0.half())),
            TypeError,
            "c_0's dtype is torch.float16, but",
        ),
        ((input, (h_0.to("meta"), c_0)), ValueError, "h_0 is on meta, but the input is on"),
        ((packed, None, [5]), ValueError, "a PackedSequence carries its own lengths"),
        ((packed._replace(data=packed.data[1:]),), ValueError, "[4, 4], but [5, features]"),
        ((PackedSequence(packed.data, torch.tensor([2, 3])),), ValueError, "batch_sizes is [2, 3]"),
    ]:
        with raises(kind, message):
            lstm(*arguments)
    assert_matches_reference(lstm, input, (h_0, c_0))


def test_a_parameter_of_the_wrong_shape_is_refused(device):
    lstm = make_lstm(4, 6, device=device)
    lstm.bias_hh_l0 = torch.nn.Parameter(lstm.bias_ih_l0.detach())
    with raises(ValueError, "bias_hh has shape [36], but [30] is expected"):
        lstm(*make_inputs(lstm, 5, 3))


def test_too_many_tokens_are_refused(device):
    lstm = make_lstm(1, 1, device=device)
    with raises(ValueError, "65536 steps of 32768 rows, but at most 2147483647 tokens"):
        lstm(torch.zeros(1, device=device).expand(2**16, 2**15, 1))


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    lstm = make_lstm(4, 6, device="cuda")
    input, (h_0, c_0) = make_inputs(lstm, 5, 3)
    with raises(ValueError, "weight_ih is on cuda:0, but the input is on cpu"):
        lstm(input.cpu())
    with raises(ValueError, "c_0 is on cpu, but the input is on cuda:0"):
        lstm(input, (h_0, c_0.cpu()))
