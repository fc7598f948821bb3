"""A small model, and an outcome worked out from the definition."""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn

from highway_ext.faults import Campaign, inject

LABELS = [0, 1, 2, 3, 4, 0]  # for images()


def pattern(*shape, phase=0):
    """Multiples of 1/64 that no random generator or libm can change."""
    numbers = np.arange(np.prod(shape)) + phase
    return torch.tensor((numbers**2 * 37 + numbers * 11) % 127 - 63).view(shape) / 64


def small_cnn(names=("first", "second", "last"), activation=nn.ReLU):
    layers = [
        (names[0], nn.Conv2d(2, 3, 3, padding=1)),
        ("activation", activation()),
        ("pool", nn.MaxPool2d(2)),
        (names[1], nn.Conv2d(3, 4, 2)),
        ("flatten", nn.Flatten()),
        (names[2], nn.Linear(16, 5)),
    ]
    model = nn.Sequential(OrderedDict(layers)).eval().requires_grad_(False)
    for number, parameter in enumerate(model.parameters()):
        parameter.copy_(pattern(*parameter.shape, phase=number))
    return model


class Around(nn.Module):
    """`function(model, x)`."""

    def __init__(self, function, model=None):
        super().__init__()
        self.model, self.function = small_cnn() if model is None else model, function
        self.eval()

    def forward(self, x):
        return self.function(self.model, x)


class Unwell(Exception):
    """What a model raises when it dislikes its values."""


def twice():
    return Around(lambda model, x: model(x) + model(x.flip(3)))


def images(count=6):
    return pattern(count, 2, 6, 6, phase=9)


def campaign(model=None, inputs=None, **options):
    model, inputs = small_cnn() if model is None else model, images() if inputs is None else inputs
    options = {"sites": ["weight", "output"], "samples": 60, "progress": False} | options
    return Campaign(model, inputs, **options)


@torch.no_grad()
def by_hand(twin, inputs, row):
    """The outcome and the top class, for a model that gives one tensor of scores."""
    image = inputs[row.image : row.image + 1]
    clean = twin(image.clone())[0]
    with inject(twin, row.faults):
        try:
            output = twin(image.clone())[0]
        except (Unwell, AssertionError, IndexError):
            return "crashed", None
    if not output.isfinite().all():
        return "non_finite", None
    top = output.argmax().item()
    if output.view(torch.uint8).tolist() == clean.view(torch.uint8).tolist():
        return "masked", top
    return "tolerable" if top == clean.argmax() else "critical", top


def assert_as_by_hand(twin, inputs, results):
    rows = list(results)
    assert len({row.outcome for row in rows}) > 1
    assert [(row.outcome, row.top) for row in rows] == [by_hand(twin, inputs, r) for r in rows]
