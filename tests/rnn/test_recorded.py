"""The drop-ins against what AllenNLP and Stanza themselves gave, where those files are at hand."""

from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from highway_ext import HighwayLSTM
from highway_ext.compat import allennlp, stanza

from .harness import assert_near
from .kinds import allowed_for

FILES = sorted((Path(__file__).parents[3] / "shared/data/lstm").glob("*.pt"))


def load(path, device):
    case = torch.load(path)
    options = {k: torch.tanh if v == "tanh" else v for k, v in case["kwargs"].items()}
    library = stanza if case["source"].startswith("Stanza") else allennlp
    module = getattr(library, case["class_name"])(**options)
    module.load_state_dict(case["state_dict"], strict=True)
    input = case["input"].to(device).requires_grad_()
    hx = None if case["h0"] is None else (case["h0"].to(device), case["c0"].to(device))
    return case, module.to(device).eval(), input, hx


def assert_as_recorded(case, input, output, state):
    found = {"output": output, "grad_input": torch.autograd.grad(output.sum(), input)[0]}
    if case["h_n"] is not None:
        found |= {"h_n": state[0], "c_n": state[1]}
    for name, value in found.items():  # Both sides round, over three layers of nine steps.
        assert_near(value, case[name], 2**0.5 * allowed_for(value, depth=30), name)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_drop_in_gives_the_originals_results(device, path):
    case, module, input, hx = load(path, device)
    packed = pack_padded_sequence(input, case["lengths"], batch_first=True)
    if isinstance(module, stanza.HighwayLSTM):
        output, state = module(packed, case["lengths"], hx)
    else:
        output, state = module(packed, hx)
    assert (state is None) == (case["h_n"] is None)
    assert_as_recorded(case, input, pad_packed_sequence(output, batch_first=True)[0], state)


@pytest.mark.parametrize(
    "path", [path for path in FILES if "allennlp" in path.stem], ids=lambda path: path.stem
)
def test_a_converted_module_gives_the_originals_results(path):
    case, module, input, hx = load(path, "cpu")
    lstm = HighwayLSTM.from_module(module)
    if hx is not None and lstm.bidirectional:
        hx = [part.repeat_interleave(2, dim=0) for part in hx]
    assert_as_recorded(case, input, *lstm(input, hx, case["lengths"]))
