"""What the tests of quantize_model share."""

import torch
from torch import nn

from highway_ext import load_quantized, quantize_model
from highway_ext.quantize._plan import Plan

from .models import settled


class Net(nn.Module):
    """A model from a function of itself and its input, and some named layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs=8, outputs=8, kernel_size=3, **options):
    return nn.Conv2d(inputs, outputs, kernel_size, **{"padding": kernel_size // 2, **options})


def error(found, expected):
    assert found.shape == expected.shape and found.dtype == expected.dtype
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()


def plan_of(quantized):
    return Plan.from_json("a test", quantized._plan_json)


def float_layers(quantized):
    """The reason why each one stayed float, by name."""
    return {name: reason for name, _, reason in plan_of(quantized).left_float}


def steps(quantized):
    return {step.name: step for region in plan_of(quantized).regions for step in region.steps}


@torch.no_grad()
def converted(model, device, shape=(4, 8, 12, 12), within=0.03, **options):
    """Quantizes `model`, and checks the result against it and against a restored copy.

    Each rounding to 8 bits costs normal values about 1%, and a mistake in the graph tens of them.
    """
    x = torch.randn(shape)
    model, x = settled(model, x).to(device), x.to(device)
    quantized = quantize_model(model, [x], **options)
    found = quantized(x.clone())
    assert error(found, model(x.clone())) < within
    assert torch.equal(load_quantized(model, quantized.state_dict())(x.clone()), found)
    return quantized
