"""HighwayLSTM, LSTM and GRU behind one way to call them, and a reference for resets."""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn

from highway_ext import GRU, LSTM, HighwayLSTM, restore_rnns

from . import reference
from .harness import assert_near
from .kinds import FEATURES, SIZES, allowed_for, randomised

LAYERS = {
    "alternating": partial(HighwayLSTM, *SIZES, 3, direction="alternating"),
    "highway both ways": partial(HighwayLSTM, *SIZES, 2, direction="bidirectional"),
    "lstm": partial(LSTM, *SIZES, 2),
    "lstm both ways": partial(LSTM, *SIZES, 2, bias=False, bidirectional=True),
    "projected": partial(LSTM, *SIZES, 2, bidirectional=True, proj_size=3),
    "gru": partial(GRU, *SIZES, 2, bias=False),
    "gru both ways": partial(GRU, *SIZES, 2, bidirectional=True),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def make_layer(name, device="cpu", **options):
    return randomised(LAYERS[name](**options)).to(device)


def tensors_of(result):
    """The output, and then each part of the state."""
    output, state = result
    output = output if torch.is_tensor(output) else output.data
    return [output, *([state] if torch.is_tensor(state) else state)]


def as_hx(parts):
    return parts[0] if len(parts) == 1 else tuple(parts)


def make_arguments(layer, steps=5, batch=3):
    """A time-major input, and then each part of an initial state."""
    entries = layer.num_layers * (1 + layer.bidirectional)
    sizes = [getattr(layer, "proj_size", 0) or layer.hidden_size]
    sizes += [] if isinstance(layer, nn.GRU) else [layer.hidden_size]
    shapes = (steps, batch, FEATURES), *((entries, batch, size) for size in sizes)
    like = next(layer.parameters())
    return [like.new_empty(shape).normal_().requires_grad_() for shape in shapes]


def call(layer, input, *state, **options):
    return tensors_of(layer(input, as_hx(state) if state else None, **options))


def with_gradients(results, sources):
    """The results, and then the gradients of a fixed mix of them."""
    generator = torch.Generator().manual_seed(1)
    pairs = [(r, torch.randn(r.shape, generator=generator).to(r)) for r in results]
    tracked, weights = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    return [*results, *torch.autograd.grad(tracked, sources, weights, materialize_grads=True)]


def assert_same(actual, expected):
    for index, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert_near(found, wanted, allowed_for(actual[0]), f"result {index}")


def by_segments(layer, input, *state, lengths=None, resets=None):
    """Runs each sequence of each row alone: on PyTorch's class, or by the highway's formula."""
    steps, batch = input.shape[:2]
    run = partial(reference.stack, layer) if isinstance(layer, HighwayLSTM) else layer
    ways = {"alternating": [0, 1], "bidirectional": [0, 1], "forward": [0], "backward": [1]}
    way = ways[getattr(layer, "direction", "bidirectional" if layer.bidirectional else "forward")]
    backward = torch.tensor((way * len(state[0]))[: len(state[0])], device=input.device)
    backward = backward.bool()[:, None, None]
    outputs, finals = [], []
    for row in range(batch):
        end = steps if lengths is None else int(lengths[row])
        cuts = [] if resets is None else [t for t in range(end) if resets[t, row]]
        hx = final = [part[:, row : row + 1] for part in state]
        pieces = []
        for start, stop in pairwise(sorted({0, *cuts, end})):
            takes_hx = torch.where(backward, stop == end, start not in cuts)
            initial = [part.where(takes_hx, 0) for part in hx]
            piece, *reached = call(run, input[start:stop, row : row + 1], *initial)
            is_final = torch.where(backward, start == 0, stop == end)
            final = [new.where(is_final, old) for new, old in zip(reached, final, strict=True)]
            pieces.append(piece)
        padding = input.new_zeros(steps - end, 1, state[0].shape[2] * (1 + layer.bidirectional))
        outputs.append(torch.cat([*pieces, padding]))
        finals.append(final)
    return [torch.cat(each, 1) for each in (outputs, *zip(*finals, strict=True))]


def assert_matches_segments(layer, arguments, run=call, **options):
    """Compares results and gradients with those of `by_segments` in float64."""
    actual = with_gradients(run(layer, *arguments, **options), [*arguments, *layer.parameters()])
    wide = copy.deepcopy(layer).double()
    wide = wide if isinstance(wide, HighwayLSTM) else restore_rnns(wide)
    arguments = [each.detach().double().requires_grad_() for each in arguments]
    expected = by_segments(wide, *arguments, **options)
    assert_same(actual, with_gradients(expected, [*arguments, *wide.parameters()]))


def errors_from_float64(layer, input, grad, *state):
    """Our errors and PyTorch's, as shares of the norm: the output's, and then each gradient's."""
    theirs, found = restore_rnns(copy.deepcopy(layer)), []
    for module in layer, theirs, copy.deepcopy(theirs).double():
        module.flatten_parameters()
        like = module.weight_hh_l0
        sources = [tensor.detach().to(like).requires_grad_() for tensor in (input, *state)]
        output = call(module, *sources)[0]
        gradients = torch.autograd.grad(output, [*sources, *module.parameters()], grad.to(like))
        found.append([output.detach(), *gradients])
    *both, exact = found
    return [
        [((a - b).norm() / b.norm()).item() for a, b in zip(each, exact, strict=True)]
        for each in both
    ]


def some_resets(steps=5, batch=3, device="cpu"):
    """Random, but for one at step 0, a row without one there, and one at the last step."""
    resets = torch.rand(steps, batch) < 0.3
    resets[0, 0], resets[0, -1], resets[-1, 0] = True, False, True
    return resets.to(device)


def twins(ours, theirs, *arguments, **options):
    layers = []
    for kind in ours, theirs:
        torch.manual_seed(1)
        layers.append(kind(*arguments, **options))
    return layers
