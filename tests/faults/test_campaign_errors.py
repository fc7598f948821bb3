"""A campaign refuses bad input when it is made, before any trial."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from highway_ext import quantize_model
from highway_ext.faults import sample_size

from .campaigns import Around, campaign, images, small_cnn

NONE = {"samples": None}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": "resnet"}, TypeError, "model's type"),
        ({"model": small_cnn().train()}, ValueError, "the model is in training mode"),
        ({"model": small_cnn().to("meta")}, ValueError, "the model's device is 'meta'"),
        ({"inputs": [images()]}, TypeError, "inputs's type is <class 'list'>"),
        ({"inputs": images(0)}, ValueError, r"\[0, 2, 6, 6\].*at least one image"),
        ({"inputs": images()[0]}, ValueError, r"\[2, 6, 6\]|\[1, 6, 6\]"),
        ({"inputs": torch.ones(2, 2, 9, 9)}, ValueError, "shape"),
        ({"inputs": images().double()}, TypeError, "(?i)double|float64"),
        ({"sites": "weights"}, ValueError, "a site in sites is 'weights'.*'weight'"),
        ({"sites": []}, ValueError, r"sites is \[\]"),
        ({"layers": "frist"}, ValueError, "layers is 'frist'.*such as 'first'"),
        ({"layers": "fir"}, ValueError, "layers is 'fir'"),
        ({"layers": "pool"}, ValueError, r"sites is 'weight'.*\('input', 'output'\)"),
        ({"layers": nn.GELU}, ValueError, "a class in layers is .*GELU"),
        ({"layers": int}, TypeError, "layers is <class 'int'>"),
        ({"sites": None}, TypeError, "sites is None"),
        ({"per": "batch"}, ValueError, "per is 'batch'"),
        ({"adjacent": True}, ValueError, "bits_per_fault is 1"),
        ({"adjacent": True, "bits_per_fault": 2, "bits": [1, 3]}, ValueError, "side by side"),
        ({"kind": "random", "bits": 3}, ValueError, "bits and kind='random' cannot"),
        ({"forward_fn": "generate"}, TypeError, "forward_fn is 'generate'"),
        ({"metric": lambda a, b: a.mean()}, TypeError, "what metric returned"),
        ({"metric": lambda a, b: a[:, 0], "labels": [0]}, ValueError, "labels' length is 1, but 6"),
        ({"instrumented": False, "sites": "accumulator"}, ValueError, "instrumented is False"),
        ({"inputs": (images(), images(2))}, ValueError, r"lengths is \[6, 2\]"),
        ({"inputs": {"x": images(), "n": 3}}, TypeError, r"inputs\['n'\]'s type"),
        ({"layers": [0]}, TypeError, "layers is 0"),
        ({"bits": [3, 32]}, ValueError, "bits is 32, but one from 0 to 31"),
        ({"bits": -1}, ValueError, "bits is -1"),
        ({"bits": range(10**12)}, ValueError, "bits is 32"),
        ({"bits": 1.5}, TypeError, "bits is 1.5"),
        ({"bits": [1, 2], "bits_per_fault": 3}, ValueError, r"3 of the bits \[1, 2\]"),
        ({"samples": 0}, ValueError, "samples is 0"),
        ({"samples": 1e4}, TypeError, "samples is 10000.0"),
        ({"samples": 2**48 + 1}, ValueError, "samples is"),
        ({"seed": None}, TypeError, "seed is None"),
        ({"margin": 0.1}, ValueError, "samples and margin cannot"),
        ({"exhaustive": True}, ValueError, "samples and exhaustive cannot"),
        (NONE | {"margin": 5}, ValueError, "margin is 5"),
        (NONE | {"margin": 1e-300}, ValueError, "margin is 1e-300"),
        ({"confidence": 95}, ValueError, "confidence is 95"),
        ({"bit_error_rate": float("nan")}, ValueError, "bit_error_rate is nan"),
        (NONE | {"bit_error_rate": 0.1, "exhaustive": True}, ValueError, "rate and exhaustive"),
        ({"kind": "flop"}, ValueError, "kind is 'flop'"),
        ({"kind": "value"}, ValueError, "value is None"),
        ({"kind": "stuck_at_0", "value": 1}, ValueError, "value is 1"),
        ({"value": 1, "bits": 3}, ValueError, "bits and value cannot"),
        ({"labels": [0, 1]}, ValueError, r"labels' shape is \[2\], but \[6\]"),
        ({"labels": [[0], [1, 2]]}, ValueError, "labels has items of different shapes"),
        ({"labels": torch.zeros(6)}, TypeError, "labels' dtype"),
        ({"labels": [0, 1, 2, 3, 5, 0]}, ValueError, r"labels\[4\] is 5, but a class from 0 to 4"),
        ({"critical": 0.1}, TypeError, "critical is 0.1"),
        ({"critical": lambda a, b: (a != b).any()}, TypeError, "one item for each row"),
        ({"class_dim": 0}, ValueError, "class_dim is 0.*not the batch"),
        ({"class_dim": -2}, ValueError, r"class_dim is -2.*shape \[1, 5\]"),
        ({"class_dim": 2}, ValueError, "class_dim is 2"),
        ({"class_dim": "last"}, TypeError, "class_dim is 'last'"),
        ({"shard": 1}, TypeError, "shard is 1"),
        ({"shard": (2, 2)}, ValueError, r"shard is \(2, 2\)"),
        ({"batch_size": 0}, ValueError, "batch_size is 0"),
        ({"shortcuts": "no"}, TypeError, "shortcuts is 'no'"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        campaign(**options)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, x: model(x).squeeze(), r"a batch dimension.*\[\[5\]\]"),
        (lambda model, x: model(x)[:, :1], "critical is None.*no top class"),
        (lambda model, x: model(x)[:, None], r"\[1, 1, 5\] may be .* class_dim=-1"),
        (lambda model, x: x.flatten(1), "calls no layer that takes faults"),
        (lambda model, x: F.dropout(model(x)) + torch.rand(5), "two different outputs"),
    ],
)
def test_a_model_whose_outputs_cannot_be_classed_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        campaign(Around(function))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*(TorchScript|deprecated)")
def test_torchscript_is_refused():
    with pytest.raises(ValueError, match="calls no layer that takes faults"):
        campaign(torch.jit.script(small_cnn()))


def test_one_module_in_training_mode_is_named():
    model = small_cnn()
    model.pool.train()
    with pytest.raises(ValueError, match="module 'pool' is in training mode"):
        campaign(model)


def test_a_site_bit_or_value_that_the_layers_lack_is_refused():
    with pytest.raises(ValueError, match="'bias', but one that the chosen layers have"):
        campaign(nn.Conv2d(2, 3, 3, bias=False).eval(), sites="bias")
    quantized = quantize_model(small_cnn(), [images()])
    with pytest.raises(ValueError, match="'weight' has no fault that takes 1 of the bits"):
        campaign(quantized, sites=["weight", "accumulator"], layers="first", bits=30)
    with pytest.raises(ValueError, match="300"):
        campaign(quantized, sites="weight", value=300)


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(ValueError, match=r"possible weight faults.*at most 2\^62"):
        campaign(small_cnn().double(), images().double(), bits_per_fault=32)
    with pytest.raises(ValueError, match=r"bit_error_rate is 0\.9.*2\^22 output faults a trial"):
        campaign(small_cnn().first, torch.ones(1, 2, 300, 300), bit_error_rate=0.9)


def test_a_row_that_is_not_this_campaigns_does_not_replay():
    with pytest.raises(IndexError, match="row is 120, but a number from 0 to 119"):
        campaign().replay(120)
    with pytest.raises(ValueError, match="other faults"):
        campaign().replay(campaign(seed=1).run()[0])


def test_a_bad_population_is_refused():
    with pytest.raises(ValueError, match="population is 0"):
        sample_size(population=0)
