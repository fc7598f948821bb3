"""Any graph of known and unknown layers keeps its meaning."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from highway_ext import load_quantized, quantize_model

from .harness import conv, error
from .models import settled, shuffled

# Each keeps the shape [batch, 8, height, width], so any earlier value can be any operand.
MODULES = {
    "conv": conv,
    "pointwise": lambda: conv(kernel_size=1, bias=False),
    "depthwise": lambda: conv(groups=8),
    "norm": lambda: nn.BatchNorm2d(8),
    "relu6": nn.ReLU6,
    "relu in place": lambda: nn.ReLU(inplace=True),
    "leaky": nn.LeakyReLU,
    "silu in place": lambda: nn.SiLU(inplace=True),
    "dropout": nn.Dropout,
    "joined": lambda: conv(16),
    "gate": lambda: nn.Linear(8, 8),
    "gelu": nn.GELU,
    "prelu": lambda: nn.PReLU(8),
    "excited": lambda: conv(kernel_size=1),
    "tokens": lambda: nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.Mish(), nn.Linear(32, 8)),
    "sequence": lambda: nn.Sequential(
        nn.Conv1d(8, 16, 3, padding=1), nn.Tanh(), nn.Conv1d(16, 8, 1)
    ),
}


def add_in_place(m, a, b):
    a += b
    return a


def resampled(m, a, b):
    return F.interpolate(F.avg_pool2d(a, 2), scale_factor=2)


def gated(m, a, b):
    return b * m(F.adaptive_avg_pool2d(a, 1).flatten(1)).sigmoid()[:, :, None, None]


FUNCTIONS = {
    "add": lambda m, a, b: a + b,
    "add in place": add_in_place,
    "relu": lambda m, a, b: a.relu(),
    "max pool": lambda m, a, b: F.max_pool2d(a, 3, 1, 1),
    "padded pool": lambda m, a, b: F.avg_pool2d(F.pad(a, (1, 1, 1, 1)), 3, 1),
    "resampled": resampled,
    "view": lambda m, a, b: a[:, :],
    "scaled": lambda m, a, b: a * 0.5 + 0.25,
    "broadcast": lambda m, a, b: a + b.mean((2, 3), keepdim=True),
    "joined": lambda m, a, b: m(torch.cat([a, b], 1)),
    "gate": gated,
    "excited": lambda m, a, b: a * m(b.mean((2, 3), keepdim=True)).sigmoid(),
    "halves": lambda m, a, b: torch.cat([a.chunk(2, 1)[1], b[:, :4]], 1),
    "shuffled": lambda m, a, b: shuffled(a.contiguous(), 2),
    "bilinear": lambda m, a, b: F.interpolate(F.max_pool2d(a, 2), scale_factor=2, mode="bilinear"),
    "halved": lambda m, a, b: a * 0.5,
    "swish": lambda m, a, b: a * a.sigmoid(),
    "tokens": lambda m, a, b: m(a.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    "sequence": lambda m, a, b: m(a.flatten(2)).unflatten(2, a.shape[2:]),
}
KINDS = [*{**MODULES, **FUNCTIONS}, *["conv", "pointwise", "add"] * 5]


class RandomGraph(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.layers, self.program = nn.ModuleDict(), []
        for count in range(1, draw.randint(3, 9)):
            kind = draw.choice(KINDS) if count != 2 else "conv"
            name = kind if draw.random() < 0.2 else f"{kind} {count}"  # Some are called twice.
            self.layers[name] = MODULES.get(kind, nn.Identity)()
            operands = count - 1 if draw.random() < 0.7 else draw.randrange(count)
            self.program.append((kind, name, operands, draw.randrange(count)))
        self.returned = [-1, 2, draw.randrange(len(self.program) + 1)][: draw.randint(1, 3)]

    def forward(self, x):
        values = [x]
        for kind, name, first, second in self.program:
            call = FUNCTIONS.get(kind, lambda m, a, b: m(a))
            values.append(call(self.layers[name], values[first], values[second]))
        return [values[number] for number in self.returned]


@pytest.mark.parametrize("first", range(0, 150, 50))
@torch.no_grad()
def test_a_random_graph_is_quantized_to_the_same_function(device, first):
    for seed in range(first, first + 50):
        torch.manual_seed(seed)
        x = torch.randn(4, 8, 6, 6)
        model, x = settled(RandomGraph(seed), x).to(device), x.to(device)
        quantized = quantize_model(model, [x])
        ours, theirs = x[:3].clone(), x[:3].clone()  # A model may change its input.
        found, expected = [*quantized(ours), ours], [*model(theirs), theirs]
        assert max(map(error, found, expected)) < 0.1, (seed, model.program)
        restored = load_quantized(model, quantized.state_dict())
        for _ in range(2):  # The second call runs tapes.
            assert all(map(torch.equal, restored(x[:3].clone()), found)), (seed, model.program)
