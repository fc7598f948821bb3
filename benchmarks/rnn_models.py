"""Whole eager training steps of recurrent models, before and after `accelerate_rnns`."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from highway_ext import accelerate_rnns

from . import measure
from .tables import Table, comparison


class Model(NamedTuple):
    features: int
    hidden: int
    layers: int
    both_ways: bool
    blocks: int
    batch: int
    steps: int
    packed: bool = False


MODELS = {
    "a tutorial": Model(1, 50, 2, False, 1, 32, 30),
    "a forecaster": Model(8, 128, 2, False, 1, 1024, 96),
    "a small one": Model(8, 64, 2, False, 1, 64, 96),
    "pyannote": Model(60, 128, 4, True, 1, 32, 589),
    "DPRNN": Model(128, 128, 1, True, 6, 640, 100),
    "TF-GridNet": Model(192, 192, 1, True, 2, 1000, 129),
    "band-split RNN, time": Model(128, 256, 1, True, 4, 164, 259),
    "band-split RNN, bands": Model(128, 256, 1, True, 4, 1036, 41),
    "Demucs": Model(384, 384, 2, True, 2, 32, 200),
    "EnCodec": Model(512, 512, 2, False, 1, 32, 75),
    "Flair's tagger": Model(4196, 256, 1, True, 1, 32, 45, packed=True),
    "Stanza's parser": Model(800, 400, 3, True, 1, 200, 50, packed=True),
    "a character encoder": Model(25, 25, 1, True, 1, 600, 12, packed=True),
    "Flair's language model": Model(100, 2048, 1, False, 1, 100, 250),
    "AWD-LSTM": Model(400, 1150, 1, False, 3, 80, 70),
    "DeepSpeech 2": Model(1024, 1024, 2, True, 1, 32, 300),
    "a policy": Model(256, 256, 1, False, 1, 1024, 16),
    "a long ECG": Model(12, 64, 2, True, 1, 16, 2500),
}
PRECISIONS = {"float32": None, "bfloat16 autocast": torch.bfloat16}


class Blocks(nn.Module):
    """Each block is an LSTM and a Linear. Several are residual."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        sizes, blocks = (model.features, model.hidden, model.layers), range(model.blocks)
        width = model.hidden * (1 + model.both_ways)
        self.lstms = nn.ModuleList(nn.LSTM(*sizes, bidirectional=model.both_ways) for _ in blocks)
        self.linears = nn.ModuleList(nn.Linear(width, model.features) for _ in blocks)

    def forward(self, input: Any) -> Tensor:
        if isinstance(input, PackedSequence):
            return self.linears[0](self.lstms[0](input)[0].data)
        for lstm, linear in zip(self.lstms, self.linears, strict=True):
            output = linear(lstm(input)[0])
            input = input + output if len(self.lstms) > 1 else output
        return input


def _input_for(model: Model, device: str) -> Any:
    padded = torch.randn(model.steps, model.batch, model.features, device=device)
    if not model.packed:
        return padded
    lengths = torch.randint(1, model.steps + 1, (model.batch,))
    lengths[0] = model.steps
    return pack_padded_sequence(padded, lengths, enforce_sorted=False)


def _backward(blocks: nn.Module, input: Any, device: str, dtype: torch.dtype | None) -> None:
    blocks.zero_grad()
    with torch.autocast(device, dtype, enabled=dtype is not None):
        output = blocks(input)
    (output.float() - 1).square().mean().backward()


def _step(blocks: nn.Module, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    _backward(blocks, *arguments)
    nn.utils.clip_grad_norm_(blocks.parameters(), 1.0)
    optimizer.step()


def _gradient(blocks: nn.Module, *arguments: Any) -> Tensor:
    _backward(blocks, *arguments)
    return torch.cat([p.grad.flatten() for p in blocks.parameters() if p.grad is not None])


def training_steps(device: str) -> Iterator[Table]:
    times: dict[str, dict[str, dict[str, float]]] = {precision: {} for precision in PRECISIONS}
    for name, model in MODELS.items():
        torch.manual_seed(0)
        with torch.device(device):
            before = Blocks(model)
        after, input = accelerate_rnns(copy.deepcopy(before)), _input_for(model, device)
        expected = _gradient(before, input, device, None)
        for dtype in PRECISIONS.values():
            error = (_gradient(after, input, device, dtype) - expected).norm() / expected.norm()
            assert error < (0.005 if dtype is None else 0.02), f"{name}: off by {error}"
        sides = [
            (blocks, torch.optim.Adam(blocks.parameters(), 1e-4)) for blocks in (after, before)
        ]
        for precision, dtype in PRECISIONS.items():
            works = [partial(_step, *side, input, device, dtype) for side in sides]
            columns = f"{precision}: after", f"{precision}: before"
            times[precision][name] = dict(zip(columns, measure.eager_ms(*works), strict=True))
    yield Table("rnn.models", "Whole eager training steps", *comparison("ms", *times.values()))
