"""Calibration takes what a loader gives, and tells inputs from labels."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

from .harness import Net, conv, error, quantize_all, run_in_int8

DRAWN = torch.Generator().manual_seed(0)
X, OTHER = torch.randn(2, 4, 8, 6, 6, generator=DRAWN)
LABELS, MASKS = torch.arange(4), torch.ones(4, 6, 6, dtype=torch.long)


class One(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = conv()

    def forward(self, pixel_values, labels=None):
        assert labels is None
        return self.a(pixel_values)


class Two(One):
    def forward(self, left, right, scale=1):
        return self.a(left - right) * scale


class Optional(One):
    def forward(self, x, prior=None):
        return self.a(x if prior is None else x - prior)


class Listed(One):
    def forward(self, images, targets=None):
        assert targets is None and isinstance(images, (list, tuple))
        return self.a(torch.stack(list(images)))


class Keyed(One):
    def forward(self, batch):
        return self.a(batch["left"] - batch["right"])


@pytest.mark.parametrize(
    ("make", "item", "args"),
    [
        (One, X.numpy(), (X,)),
        (One, X.double().numpy().astype(">f8")[:, :, ::-1].copy()[:, :, ::-1], (X,)),
        (One, (X,), (X,)),
        (One, [X, LABELS], (X,)),
        (One, (X, OTHER, ["a.png"] * 4), (X,)),
        (One, (X.numpy(), np.array(["cat"] * 4)), (X,)),
        (One, {"pixel_values": X, "labels": LABELS, "id": 3}, (X,)),
        (One, collections.UserDict(pixel_values=X), (X,)),
        (One, {"image": X, "label": OTHER}, (X,)),
        (One, ({"pixel_values": X}, LABELS), (X,)),
        (Two, (X, OTHER), (X, OTHER)),
        (Two, (X, OTHER, LABELS), (X, OTHER)),
        (Two, ((X, OTHER), LABELS), (X, OTHER)),
        (Two, {"right": OTHER, "left": X, "target": LABELS}, (X, OTHER)),
        (Optional, (X, OTHER), (X, OTHER)),
        (Optional, (X, OTHER, LABELS), (X, OTHER)),
        (Optional, (X, LABELS), (X,)),
        (Optional, (X, MASKS), (X,)),
        (Listed, list(X), (list(X),)),
        (Listed, (list(X), [{"boxes": LABELS}] * 4), (list(X),)),
        (Keyed, {"left": X, "right": OTHER}, ({"left": X, "right": OTHER},)),
    ],
)
def test_an_item_is_read_as_the_call_that_it_stands_for(make, item, args):
    model = make()
    quantized = quantize_all(model, [item])
    ran, found = run_in_int8(quantized, lambda: quantized(*args))
    assert ran == ["a"] and error(found, model(*args)) < 0.02
    largest = (X - OTHER if len(args) > 1 or make is Keyed else X).abs().max()
    assert quantized.a.input_scale.item() == pytest.approx(largest / 127)


def test_forward_fn_makes_the_call():
    model = Two()
    data = [{"pair": np.stack([X, OTHER])}]

    def forward_fn(model, batch):
        return model(*torch.from_numpy(batch["pair"]), scale=3)

    quantized = quantize_all(model, data, forward_fn=forward_fn)
    assert error(forward_fn(quantized, data[0]), forward_fn(model, data[0])) < 0.02


def test_forward_fn_may_call_another_method():
    model = Net(None, a=conv(), b=conv())
    quantized = quantize_all(model, [X], forward_fn=lambda model, x: model.a(x))
    assert (quantized.a.weight.dtype, quantized.b.weight.dtype) == (torch.int8, torch.float32)


def test_batches_past_those_that_are_held_count_for_the_ranges():
    data = (torch.full((100, 8, 2, 2), float(value)) for value in range(1, 6))
    assert quantize_all(One(), data).a.input_scale.item() == pytest.approx(5 / 255)
