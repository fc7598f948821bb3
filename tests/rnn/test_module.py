"""Parameters, their initial values, and what is stored."""

from pathlib import Path

import pytest
import torch

from highway_ext import HighwayLSTM

from .harness import assert_near, tolerance_for


def test_parameters_are_named_and_laid_out_as_in_nn_lstm():
    lstm = HighwayLSTM(3, 4, 2, direction="bidirectional")
    expected = {}
    for suffix, features in ("l0", 3), ("l0_reverse", 3), ("l1", 8), ("l1_reverse", 8):
        expected |= {f"weight_ih_{suffix}": (24, features), f"weight_hh_{suffix}": (20, 4)}
        expected |= {f"bias_ih_{suffix}": (24,), f"bias_hh_{suffix}": (20,)}
    assert [(n, p.shape) for n, p in lstm.named_parameters()] == list(expected.items())


@pytest.mark.parametrize("direction", ["forward", "backward", "alternating"])
def test_one_way_stacks_share_their_names(direction):
    names = list(HighwayLSTM(3, 4, 2, direction=direction, bias=False).state_dict())
    assert names == ["weight_ih_l0", "weight_hh_l0", "weight_ih_l1", "weight_hh_l1"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_gates_start_orthogonal_with_a_forget_bias_of_one(dtype):
    lstm = HighwayLSTM(9, 5, dtype=dtype)
    for block in *lstm.weight_ih_l0.split(5), *lstm.weight_hh_l0.split(5):
        assert block.dtype == dtype
        assert_near(block.double() @ block.double().T, torch.eye(5), 9 * torch.finfo(dtype).eps)
    assert not lstm.bias_ih_l0.any()
    assert lstm.bias_hh_l0.tolist() == [0] * 5 + [1] * 5 + [0] * 15


def test_repr_shows_what_differs_from_the_defaults():
    assert repr(HighwayLSTM(3, 4)) == "HighwayLSTM(3, 4)"
    assert repr(HighwayLSTM(3, 4, 2, direction="Alternating", recurrent_dropout=0.1)) == (
        "HighwayLSTM(3, 4, num_layers=2, direction='alternating', recurrent_dropout=0.1)"
    )


def test_a_stored_state_dict_of_version_1_gives_its_stored_output():
    stored = torch.load(Path(__file__).with_name("state_dict_v1.pt"))
    lstm = HighwayLSTM(3, 4, 2, direction="bidirectional")
    lstm.load_state_dict(stored["state_dict"])
    assert stored["state_dict"]._metadata[""]["version"] == 1
    output, _ = lstm(stored["input"], lengths=stored["lengths"])
    assert_near(output, stored["output"], tolerance_for(lstm, stored["input"]))


def test_a_pickled_module_of_version_1_gives_its_stored_output():
    stored = torch.load(Path(__file__).with_name("module_v1.pt"), weights_only=False)
    lstm, input = stored["module"], stored["input"]
    assert repr(lstm) == "HighwayLSTM(3, 2, num_layers=2, dropout=0.5, recurrent_dropout=0.5)"
    assert_near(lstm(input)[0], stored["output"], tolerance_for(lstm, input))
    assert not torch.equal(lstm.train()(input)[0], stored["output"])
