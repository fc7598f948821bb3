"""What the tests of quantize_model share."""

import warnings

import torch
from torch import nn

from highway_ext import load_quantized, quantize_model
from highway_ext.int8._prepared import PreparedLayer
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
    return {name: reason for name, _, reason in plan_of(quantized).summary.left_float}


def closed(quantized):
    """The reason why each module that runs its own Python does, by name."""
    return {name: reason for name, _, reason in plan_of(quantized).summary.closed}


def steps(quantized):
    return {step.name: step for region in plan_of(quantized).regions for step in region.steps}


def run_in_int8(quantized, call):
    """Returns the names of the layers that `call` runs on 8-bit tensors, and its result."""
    names, handles = [], []
    for name, layer in quantized.named_modules():
        if isinstance(layer, PreparedLayer):

            def note(layer, args, name=name):
                names.extend([] if args[0].is_floating_point() else [name])

            handles.append(layer.register_forward_pre_hook(note))
    try:
        return names, call()
    finally:
        for handle in handles:
            handle.remove()


def quantize_all(model, data, **options):
    """Converts all that can be converted, however little of the work that is."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "quantize_model: only")
        return quantize_model(model, data, **{"max_error": None, **options})


@torch.no_grad()
def converted(model, device, shape=(4, 8, 12, 12), within=0.03, **options):
    """Quantizes `model`, and checks the result against it and against a restored copy.

    Each rounding to 8 bits costs normal values about 1%, and a mistake in the graph tens of them.
    """
    x = torch.randn(shape)
    model, x = settled(model, x).to(device), x.to(device)
    quantized = quantize_all(model, [x], **options)
    ran, found = run_in_int8(quantized, lambda: quantized(x.clone()))
    assert set(ran) == {
        name for name, step in steps(quantized).items() if "filters" in step.options
    }
    assert error(found, model(x.clone())) < within
    restored = load_quantized(model, quantized.state_dict())
    for _ in range(2):  # The first call records tapes, and the second runs them.
        assert torch.equal(restored(x.clone()), found)
    return quantized
