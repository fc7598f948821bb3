"""Every LSTM class, behind one way to build it and one way to call it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from highway_ext import HighwayLSTM
from highway_ext.compat import allennlp, stanza

from .harness import assert_near, results_and_gradients, tolerance

FEATURES, HIDDEN, LENGTHS = 4, 6, [2, 5, 3]
SIZES = FEATURES, HIDDEN

# Each takes the probability of every dropout that the class has.
ALLENNLP = {
    "augmented": lambda p: allennlp.AugmentedLstm(*SIZES, False, p),
    "alternating": lambda p: allennlp.StackedAlternatingLstm(*SIZES, 3, p),
    "bidirectional": lambda p: allennlp.StackedBidirectionalLstm(*SIZES, 2, p, p),
    "flat": lambda p: allennlp.AlternatingHighwayLSTM(*SIZES, 3, p),
}
KINDS = {
    "own": lambda p: HighwayLSTM(
        *SIZES, 2, direction="bidirectional", dropout=p, recurrent_dropout=p
    ),
    **ALLENNLP,
    "stanza": lambda p: stanza.HighwayLSTM(*SIZES, 2, True, False, p, True, p, torch.tanh),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def randomised(module):
    """Zero biases would hide mistakes."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return module


def make(kind, dropout=0.0, device="cpu"):
    return randomised(KINDS[kind](dropout)).to(device)


def make_input(device="cpu"):
    return torch.randn(max(LENGTHS), len(LENGTHS), FEATURES, device=device, requires_grad=True)


def make_state(entries, device="cpu", rows=3):
    return tuple(torch.randn(entries, rows, HIDDEN, device=device).requires_grad_() for _ in "hc")


def pack(input, lengths=LENGTHS):
    ordered = list(lengths) == sorted(lengths, reverse=True)
    return pack_padded_sequence(input, lengths, enforce_sorted=ordered)


def run(module, input, hx=None, lengths=LENGTHS):
    """Packs a time-major input and pads the output, which stands in for a missing state."""
    arguments = (None, hx) if isinstance(module, stanza.HighwayLSTM) else (hx,)
    output, state = module(pack(input, lengths), *arguments)
    output = pad_packed_sequence(output)[0]
    return output, state or (output[0], output[-1])


def results(module, input, hx=None, run=run):
    """Results and gradients by name, with the dropout masks that seed 2 gives."""
    torch.manual_seed(2)
    return results_and_gradients(run, module, input, hx)


def masks_of_seed_2(probability, device, *shapes):
    torch.manual_seed(2)
    return [F.dropout(torch.ones(shape, device=device), probability) for shape in shapes]


def allowed_for(tensor, depth=18):
    """For the sizes here: up to three layers of five steps, and sums of up to 64 terms."""
    return tolerance(tensor.dtype, tensor.device, depth, 64)


def assert_all_near(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        assert_near(value, expected[name], allowed_for(actual["output"]), name)


def assert_matches(reference, module, input, hx=None, run=run):
    """Compares results and gradients with those of `reference(module, input, hx)` in float64."""
    wide_input, *wide_hx = (t.detach().double().requires_grad_() for t in (input, *(hx or ())))
    expected = results(copy.deepcopy(module).double(), wide_input, wide_hx or None, reference)
    assert_all_near(results(module, input, hx, run), expected)


def on_paths(*paths):
    """Narrows the fixture `everywhere` to the CPU and these."""
    cases = ["cpu", *(pytest.param(path, marks=pytest.mark.gpu) for path in paths)]
    return pytest.mark.parametrize("everywhere", cases, indirect=True)


# By default a drop-in may use no TF32, which the other two paths need.
on_paths_without_tf32 = on_paths("row", "block", "cluster", "grid", "stepwise", "direct")
