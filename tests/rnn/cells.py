"""Builds a layer of any cell, and compares it with the reference in float64."""

import copy

import torch

from highway_ext import GRU, LSTM
from highway_ext.rnn._stack import draw_masks

from . import reference
from .harness import assert_near, make_inputs, make_lstm, reference_device, tolerance_for, widened
from .layers import call, with_gradients

CELLS = "gru", "lstm", "highway"
DTYPES = torch.float16, torch.bfloat16, torch.float32


def build(cell, features, hidden, layers=1, both_ways=False, **options):
    if cell == "highway":
        direction = "bidirectional" if both_ways else "forward"
        return make_lstm(features, hidden, layers, direction=direction, **options)
    kind = GRU if cell == "gru" else LSTM
    layer = kind(features, hidden, layers, bidirectional=both_ways, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    layer.direction, layer.mask_output = "bidirectional" if both_ways else "forward", False
    return layer


def assert_matches(layer, steps, batch, has_state=True, autocast=None, **options):
    input, state = make_inputs(layer, steps, batch)
    parts = 1 if isinstance(layer, GRU) else 2
    sources = [input, *state[: parts * has_state]]
    entries = layer.num_layers * (1 + layer.bidirectional)
    torch.manual_seed(2)
    masks = draw_masks(input, batch, state[0].shape[2], [layer.recurrent_dropout] * entries)
    torch.manual_seed(2)
    with torch.autocast(input.device.type, autocast, enabled=autocast is not None):
        results = call(layer, *sources, **options)
    actual = with_gradients(results, [*sources, *layer.parameters()])

    device = reference_device(layer, input)
    wide, sources = copy.deepcopy(layer).to(device).double(), [widened(s, device) for s in sources]
    input, *state = sources
    options = {name: torch.as_tensor(value).to(device) for name, value in options.items()}
    output, final = reference.stack(
        wide,
        input,
        (state[0], state[-1]) if state else None,
        masks=None if masks is None else masks.to(device),
        cell=reference.gru_cell if parts == 1 else reference.cell,
        **options,
    )
    expected = with_gradients([output, *final[:parts]], [*sources, *wide.parameters()])
    allowed = tolerance_for(layer, results[0])
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_near(*pair, allowed, f"result {index}")


def resets_for(steps, batch, device):
    return (torch.rand(steps, batch) < 0.25).to(device)
