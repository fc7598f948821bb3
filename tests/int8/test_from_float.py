"""Int8Conv2d.from_float converts what a layer computes, or refuses it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from highway_ext import Int8Conv2d

from .test_errors import raises

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")

WRAPPERS = {
    "old weight_norm": nn.utils.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "parametrized bias": lambda c: parametrize.register_parametrization(c, "bias", nn.Softplus()),
    "pruned": lambda c: prune.random_unstructured(c, "weight", 0.5),
    "pruned bias": lambda c: prune.random_unstructured(c, "bias", 0.5),
    "pruned twice": lambda c: prune.l1_unstructured(prune.identity(c, "weight"), "weight", 0.5),
}


def assert_converted(conv, x):
    found, expected = Int8Conv2d.from_float(conv, x)(x), conv(x)
    assert found.shape == expected.shape and (found - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", WRAPPERS)
def test_it_takes_the_weights_of_the_next_call_and_changes_nothing(name, training):
    conv, x = WRAPPERS[name](nn.Conv2d(4, 6, 3)).train(training), torch.randn(2, 4, 7, 7)
    conv(x)
    for parameter in conv.parameters():  # as an optimizer's step would
        parameter.data.normal_()
    before = copy.deepcopy(conv.state_dict())
    Int8Conv2d.from_float(conv)
    torch.testing.assert_close(conv.state_dict(), before, rtol=0, atol=0)
    assert_converted(conv, x)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_it_follows_surgery_that_leaves_the_attributes_stale(mode):
    conv = nn.Conv2d(4, 6, 3, padding=(1, 2), padding_mode=mode, bias=False)
    conv.weight, conv.padding = nn.Parameter(conv.weight[:5, :3, :2]), (0, 1)
    assert_converted(conv, torch.randn(2, 3, 7, 7))


def test_whatever_else_may_change_the_result_is_refused():
    class Called(nn.Conv2d):
        def __call__(self, x):
            return -super().__call__(x)

    before, after, patched, borrowed, drawn = (nn.Conv2d(4, 6, 3) for _ in range(5))
    before.register_forward_pre_hook(lambda _, given: -given[0])
    after.register_forward_hook(lambda _, given, output: output.relu())
    patched.forward, borrowed.forward = lambda x: x, after.forward
    parametrize.register_parametrization(drawn, "weight", nn.Dropout())
    for kind, message, conv in [
        (ValueError, "conv has the forward hook", before),
        (ValueError, "conv has the forward hook", after),
        (TypeError, "keeps nn.Conv2d's forward", patched),
        (TypeError, "keeps nn.Conv2d's forward", borrowed),
        (TypeError, "keeps nn.Conv2d's __call__", Called(4, 6, 3)),
        (ValueError, "draws its weights at random", drawn),
    ]:
        with raises(kind, message):
            Int8Conv2d.from_float(conv)
    assert_converted(drawn.eval(), torch.randn(4, 7, 7))


@pytest.mark.parametrize(
    "shape", [(2, 3, 7, 7), (2, 7, 7, 4), (4, 7), (1, 2, 4, 7, 7), (4, 2, 7), ()]
)
def test_calibration_data_must_be_an_input_of_the_layer(shape):
    conv, good = nn.Conv2d(4, 6, 3, padding=1, dilation=2, groups=2), torch.rand(4, 3, 3)
    for data in torch.rand(shape), [good, (torch.rand(shape), "label")]:
        with raises(ValueError, f"calibration_data's shape is {list(shape)}, but that of an input"):
            Int8Conv2d.from_float(conv, data)
