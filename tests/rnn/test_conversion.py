"""HighwayLSTM.from_module."""

import re

import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn.utils import parametrizations, prune

from highway_ext import HighwayLSTM
from highway_ext.compat import allennlp

from .harness import assert_identical, assert_near
from .kinds import ALLENNLP, SIZES, allowed_for, make, make_input, pack, randomised, run


def output_and_gradient(module, input):
    torch.manual_seed(2)
    output, _ = run(module, input)
    return {"output": output, "grad": torch.autograd.grad(output.square().sum(), input)[0]}


@pytest.mark.parametrize(
    "options", [{}, {"bidirectional": True, "batch_first": True, "bias": False}], ids=len
)
def test_an_nn_lstm_keeps_its_results_and_its_state_dict(device, options):
    source = nn.LSTM(*SIZES, 2, dropout=0.25, device=device, dtype=torch.float64, **options).eval()
    lstm, input = HighwayLSTM.from_module(source), make_input(device).double()
    assert_identical(lstm.state_dict(), source.state_dict())
    assert lstm.dropout == 0.25
    (output, state), (expected, expected_state) = lstm(input), source(input)
    for ours, theirs in zip((output, *state), (expected, *expected_state), strict=True):
        assert_near(ours, theirs, 2**0.5 * allowed_for(input))


@pytest.mark.parametrize("kind", ALLENNLP)
@pytest.mark.parametrize("training", [True, False])
def test_an_allennlp_class_keeps_its_results_and_its_dropout(device, kind, training):
    source, input = make(kind, 0.3, device).train(training), make_input(device)
    lstm = HighwayLSTM.from_module(source)
    assert lstm.training == training and lstm.batch_first
    expected = output_and_gradient(source, input)
    for name, value in output_and_gradient(lstm, input).items():
        assert_near(value, expected[name], allowed_for(input), name)


@pytest.mark.parametrize("highway", [True, False])
def test_allennlp_09_is_known_by_its_attributes(highway):
    ours = randomised(allennlp.StackedAlternatingLstm(*SIZES, 2, use_highway=highway))
    theirs = nn.Module()
    theirs.num_layers = 2
    for n, layer in enumerate(ours.lstm_layers):
        old = nn.Module()
        old.input_linearity, old.state_linearity = layer.input_linearity, layer.state_linearity
        old.go_forward, old.use_highway, old.recurrent_dropout_probability = n == 0, highway, 0.0
        theirs.add_module(f"layer_{n}", old)
    input = make_input()
    assert torch.equal(run(HighwayLSTM.from_module(theirs), input)[0], run(ours, input)[0])


@pytest.mark.parametrize("kind", ["bidirectional", "flat"])
def test_a_missing_input_bias_stays_missing_in_training(kind):
    source, inputs = make(kind), pack(make_input().detach())
    lstm = HighwayLSTM.from_module(source)
    for module in source, lstm:
        module(inputs)[0].data.sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()
    assert not lstm.bias_ih_l1.any()
    assert_near(lstm(inputs)[0].data, source(inputs)[0].data, allowed_for(inputs.data))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_frozen_parameters_stay_frozen_and_the_others_do_not(mode):
    stacked, flat = make("alternating"), make("flat")
    stacked.layer_1.state_linearity.requires_grad_(False)
    flat.bias.requires_grad_(False)
    for source, expected in (
        (stacked, ["weight_hh_l1", "bias_hh_l1"]),
        (flat, [f"bias_{side}_l{n}" for n in range(3) for side in ("ih", "hh")]),
    ):
        with mode():
            lstm = HighwayLSTM.from_module(source)
        assert [name for name, p in lstm.named_parameters() if not p.requires_grad] == expected


@pytest.mark.parametrize("kind", ALLENNLP)
@pytest.mark.parametrize("place", ["meta", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_parameters_keep_their_device_and_dtype(kind, place):
    lstm = HighwayLSTM.from_module(make(kind).to(place, torch.bfloat16))
    found = {(p.device.type, p.dtype, p.is_contiguous()) for p in lstm.parameters()}
    assert found == {(place, torch.bfloat16, True)}


def test_it_copies_keeps_ties_and_draws_no_random_numbers():
    source = nn.LSTM(6, 6, 2)
    source.weight_hh_l1 = source.weight_hh_l0
    before = torch.get_rng_state()
    lstm = HighwayLSTM.from_module(source)
    assert torch.equal(torch.get_rng_state(), before)
    assert lstm.weight_hh_l1 is lstm.weight_hh_l0
    nn.init.zeros_(lstm.weight_hh_l0)
    assert source.weight_hh_l0.all()


def test_what_it_cannot_express_is_refused():
    class Doubled(nn.LSTM):
        def forward(self, input):
            return super().forward(2 * input)

    class Halved(allennlp.StackedAlternatingLstm):
        def forward(self, inputs):
            return super().forward(inputs._replace(data=inputs.data / 2))

    normed, pruned, mixed, turned, grown, inside = (make("alternating") for _ in range(6))
    hooked = nn.LSTM(*SIZES)
    hooked.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    inside.layer_1.register_forward_hook(lambda *_: None)
    parametrizations.weight_norm(normed.layer_1.state_linearity)
    prune.l1_unstructured(pruned.layer_0.input_linearity, "weight", 0.5)
    mixed.layer_2.recurrent_dropout_probability = 0.5
    turned.layer_1.go_forward = True
    lone = allennlp.StackedAlternatingLstm(*SIZES, 1)
    lone.layer_0.go_forward = False
    grown.scale = nn.Parameter(torch.ones(1))
    for module, kind, message in [
        (nn.GRU(*SIZES), TypeError, "GRU'>, but an nn.LSTM, or AllenNLP's"),
        (normed.state_dict(), TypeError, "OrderedDict'>, but an nn.LSTM"),
        (make("stanza"), TypeError, "use highway_ext.compat.stanza"),
        (Doubled(*SIZES), TypeError, "but one with LSTM's forward"),
        (Halved(*SIZES, 2), TypeError, "but one with StackedAlternatingLstm's forward"),
        (hooked, ValueError, "module has hooks"),
        (inside, ValueError, "module.layer_1 has hooks"),
        (quantize_dynamic(make("augmented")), TypeError, "input_linearity's type is"),
        (nn.LSTM(*SIZES, proj_size=2), ValueError, "proj_size is 2, but 0"),
        (normed, ValueError, "layer_1.cell.state_linearity.weight is computed"),
        (pruned, ValueError, "layer_0.cell.input_linearity.weight is computed"),
        (mixed, ValueError, "recurrent_dropout_probability is [0.0, 0.0, 0.5]"),
        (turned, ValueError, "go_forward is [True, True, True]"),
        (lone, ValueError, "go_forward is [False]"),
        (grown, ValueError, "no place for the parameters ['scale']"),
    ]:
        with pytest.raises(kind, match="HighwayLSTM.from_module: .*" + re.escape(message)):
            HighwayLSTM.from_module(module)
