"""Bad input gets an error that names it."""

import pytest
import torch

from highway_ext import conv2d, conv_backward_input, conv_backward_weight, instrument, native


def ones(*shape, **options):
    """Takes no memory, however large."""
    return torch.ones((), **options).expand(shape)


BAD = {
    "input type": ({"input": [1.0]}, TypeError, "input's type is <class 'list'>"),
    "input rank": ({"input": ones(8, 8)}, ValueError, r"input has shape \[8, 8\].*4 dimensions"),
    "integers": ({"input": ones(4, 8, 8, dtype=torch.int32)}, TypeError, "dtype is torch.int32"),
    "sparse": ({"input": torch.ones(4, 8, 8).to_sparse()}, TypeError, "input's layout"),
    "no pixels": ({"input": ones(2, 4, 0, 8), "padding": 2}, ValueError, "at least one pixel"),
    "channels": ({"input": ones(2, 5, 8, 8)}, ValueError, r"\[2, 5, 8, 8\].*\[6, 4, 3, 3\]"),
    "weight rank": ({"weight": ones(6, 4, 3)}, ValueError, r"weight has shape \[6, 4, 3\]"),
    "no filters": ({"weight": ones(0, 4, 3, 3)}, ValueError, "at least one output channel"),
    "no taps": ({"weight": ones(6, 4, 0, 3)}, ValueError, r"weight has shape \[6, 4, 0, 3\]"),
    "weight dtype": (
        {"weight": ones(6, 4, 3, 3, dtype=torch.half)},
        TypeError,
        "weight's dtype is torch.float16, but input's is torch.float32",
    ),
    "weight device": ({"weight": ones(6, 4, 3, 3, device="meta")}, ValueError, "weight is on meta"),
    "bias shape": ({"bias": ones(5)}, ValueError, r"bias has shape \[5\].*expects \[6\]"),
    "bias rank": ({"bias": ones(6, 1)}, ValueError, r"bias has shape \[6, 1\]"),
    "bias dtype": ({"bias": ones(6, dtype=torch.double)}, TypeError, "bias's dtype"),
    "groups": ({"groups": 4}, ValueError, "groups is 4, but a divisor of the weight's 6"),
    "no groups": ({"groups": 0}, ValueError, "groups is 0"),
    "groups type": ({"groups": 1.0}, TypeError, "groups is 1.0"),
    "stride": ({"stride": (1, 0)}, ValueError, r"stride is \[1, 0\]"),
    "stride length": ({"stride": (1, 1, 1)}, ValueError, r"stride is \[1, 1, 1\]"),
    "stride type": ({"stride": 1.5}, TypeError, "stride is 1.5"),
    "stride size": ({"stride": 2**32 + 1}, ValueError, r"stride is \[4294967297\]"),
    "stride bits": ({"stride": 2**64}, ValueError, "stride is 18446744073709551616"),
    "padding": ({"padding": -1}, ValueError, r"padding is \[-1\]"),
    "padding name": ({"padding": "full"}, ValueError, "padding is 'full'"),
    "strided same": ({"padding": "same", "stride": 2}, ValueError, "expects a stride of 1"),
    "wide same": (
        {"weight": ones(6, 4, 1, 9), "padding": "same", "dilation": 2**20},
        ValueError,
        "padding that 'same' needs",
    ),
    "span": ({"dilation": 4}, ValueError, r"spans \[9, 9\].*\[2, 4, 8, 8\]"),
    "pixels": ({"input": ones(2**12, 4, 2**10, 2**10)}, ValueError, "at most 1073741824 pixels"),
    "padded pixels": ({"padding": 2**20}, ValueError, "padding included"),
    "weights": (
        {"input": ones(2**16, 3, 3), "weight": ones(2**16, 2**16, 3, 3)},
        ValueError,
        "at most 1073741824 elements",
    ),
    "outputs": ({"weight": ones(2**20 + 1, 4, 1, 1)}, ValueError, "at most 1048576 channels"),
}


@pytest.mark.parametrize("name", BAD)
def test_conv2d_says_what_is_wrong(name):
    changes, error, message = BAD[name]
    with pytest.raises(error, match=f"^conv2d: .*{message}"):
        conv2d(**{"input": ones(2, 4, 8, 8), "weight": ones(6, 4, 3, 3)} | changes)


@pytest.mark.gpu
def test_conv2d_refuses_tensors_on_two_devices():
    input, weight = ones(4, 8, 8, device="cuda"), ones(6, 4, 3, 3)
    with pytest.raises(ValueError, match="weight is on cpu, but input is on cuda:0"):
        conv2d(input, weight)
    with pytest.raises(ValueError, match="bias is on cpu, but input is on cuda:0"):
        conv2d(input, weight.cuda(), ones(6))


BAD_FOR_GRADIENTS = {
    "size": (
        {"grad_output": ones(2, 6, 5, 6)},
        ValueError,
        r"grad_output has shape \[2, 6, 5, 6\], but \[2, 6, 6, 6\] is expected",
    ),
    "batch": ({"grad_output": ones(1, 6, 6, 6)}, ValueError, r"has shape \[1, 6, 6, 6\]"),
    "dtype": ({"grad_output": ones(2, 6, 6, 6).double()}, TypeError, "grad_output's dtype"),
    "device": ({"grad_output": ones(2, 6, 6, 6, device="meta")}, ValueError, "is on meta"),
    "groups": ({"groups": 2}, ValueError, "input has 4 channels"),
    "stride": ({"stride": 0}, ValueError, r"stride is \[0\]"),
    "padding": ({"padding": "full"}, ValueError, "padding is 'full'"),
    "flag": ({"benchmark": "yes"}, TypeError, "benchmark is 'yes'"),
}


@pytest.mark.parametrize("name", BAD_FOR_GRADIENTS)
def test_the_gradient_functions_say_what_is_wrong(name):
    changes, error, message = BAD_FOR_GRADIENTS[name]
    input, weight = ones(2, 4, 8, 8), ones(6, 4, 3, 3)
    rest = {"grad_output": ones(2, 6, 6, 6)} | changes
    with pytest.raises(error, match=f"^conv_backward_weight: .*{message}"):
        conv_backward_weight(input, weight.shape, **rest)
    with pytest.raises(error, match=f"^conv_backward_input: .*{message}"):
        conv_backward_input(input.shape, weight, **rest)


@pytest.mark.parametrize("size", [(), (1,), (1, 1, -3), (-1, 1, 3), (1,) * 6], ids=str)
def test_an_impossible_size_is_refused(size):
    tensor = ones(1, 1, 3)
    with pytest.raises(ValueError, match="has shape"):
        native.backward(size, tensor, tensor, 0, 1, 1, 1, False, False)
    with pytest.raises(ValueError, match="has shape"):
        native.backward_input(size, tensor, tensor, 0, 1, 1, 1, False, False)


def test_instrument_wants_a_module():
    with pytest.raises(TypeError, match="model's type is <class 'dict'>"):
        instrument({})
