"""The drop-ins for AllenNLP's classes."""

import re

import pytest
import torch
from torch import nn

from highway_ext.compat import allennlp

from . import reference
from .harness import assert_identical, assert_near
from .kinds import (
    ALLENNLP,
    HIDDEN,
    LENGTHS,
    SIZES,
    assert_matches,
    make,
    make_input,
    make_state,
    masks_of_seed_2,
    on_paths_without_tf32,
    pack,
    randomised,
    results,
    run,
)

STATES = {"augmented": 1, "alternating": 3, "bidirectional": 2}


def layers_of(module):
    layers = getattr(module, "lstm_layers", [module])
    return [layer if isinstance(layer, list) else [layer] for layer in layers]


def assert_follows_the_formula(module, input, hx, lengths=LENGTHS, *masks):
    on_device = torch.tensor(lengths, device=input.device)
    assert_matches(
        lambda m, x, s: reference.allennlp(layers_of(m), x, s, on_device, *masks),
        module,
        input,
        hx,
        lambda m, x, s: run(m, x, s, lengths),
    )


@pytest.mark.parametrize("kind", STATES)
@pytest.mark.parametrize("lengths", [[5, 3, 2], [2, 5, 3], [5, 5, 5]], ids=str)
def test_rows_in_any_order_match_the_reference_and_eval_mode_has_no_dropout(device, kind, lengths):
    module = make(kind, 0.5, device).eval()
    assert_follows_the_formula(
        module, make_input(device), make_state(STATES[kind], device), lengths
    )


@pytest.mark.parametrize("highway", [True, False])
@pytest.mark.parametrize("bias", [True, False])
@on_paths_without_tf32
def test_the_highway_and_the_input_bias_can_be_left_out(everywhere, highway, bias):
    module = randomised(allennlp.StackedAlternatingLstm(*SIZES, 2, 0.0, highway, bias))
    assert (module.layer_1.input_linearity.bias is not None) == bias
    assert len(module.layer_1.state_linearity.weight) == (5 if highway else 4) * HIDDEN
    assert_follows_the_formula(module.to(everywhere), make_input(everywhere), None)


@pytest.mark.parametrize("kind", STATES)
def test_each_dropout_holds_its_mask_over_time(device, kind):
    module = make(kind, 0.3, device)
    directions = sum(map(len, layers_of(module)))
    masks = masks_of_seed_2(0.3, device, (directions, 3, HIDDEN), (1, 3, 2 * HIDDEN))
    masks = masks if kind == "bidirectional" else masks[:1]
    hx = make_state(STATES[kind], device)
    assert_follows_the_formula(module, make_input(device), hx, LENGTHS, *masks)


def test_each_layer_keeps_its_own_dropout_and_mode():
    module = make("alternating", 1.0)
    module.layer_0.eval()
    module.layer_2.recurrent_dropout_probability = 0.0
    masks = torch.tensor([1.0, 0.0, 1.0])
    assert_follows_the_formula(module, make_input(), make_state(3), LENGTHS, masks)


@pytest.mark.parametrize("training", [True, False])
@on_paths_without_tf32
def test_the_flat_class_masks_its_output_too(everywhere, training):
    module = make("flat", 0.3, everywhere).train(training)
    masks = masks_of_seed_2(0.3, everywhere, (3, 3, HIDDEN))[0] if training else None

    def formula(module, input, _):
        output = reference.flat_alternating(module, input, input.new_tensor(LENGTHS), masks)
        return output, (output[0], output[-1])

    assert_matches(formula, module, make_input(everywhere))


def test_the_flat_class_ignores_an_initial_state_and_returns_none():
    module, inputs = make("flat"), pack(make_input())
    output, state = module(inputs, initial_state=make_state(3))
    assert state is None and torch.equal(output.data, module(inputs)[0].data)
    shapes = {name: tuple(value.shape) for name, value in module.named_parameters()}
    assert shapes == {"weight": (4 * 36 + 2 * 6 * 36 + 3 * 6 * 30,), "bias": (90,)}


def test_a_state_may_take_any_form_that_allennlp_takes():
    module, inputs, (h_0, c_0) = make("augmented"), pack(make_input()), make_state(1)
    expected = module(inputs, (h_0, c_0))[0].data
    for options in (
        {"initial_state": [h_0, c_0]},
        {"states": (h_0, c_0)},
        {"states": (h_0[0], c_0[0])},
    ):
        assert torch.equal(module(inputs=inputs, **options)[0].data, expected)
    assert torch.equal(module(inputs, ())[0].data, module(inputs)[0].data)


@pytest.mark.parametrize("kind", STATES)
def test_a_states_further_rows_come_back_unchanged(kind):
    module, input, hx = make(kind), make_input(), make_state(STATES[kind], rows=5)
    output, state = run(module, input, hx)
    expected, expected_state = run(module, input, [part[:, :3] for part in hx])
    assert torch.equal(output, expected)
    for final, used, initial in zip(state, expected_state, hx, strict=True):
        spare = initial[:, 3:].repeat_interleave(len(final) // len(initial), dim=0)
        assert torch.equal(final, torch.cat([used, spare], dim=1))


@pytest.mark.parametrize(
    ("kind", "prefixes"),
    [
        ("augmented", [""]),
        ("alternating", ["layer_0.", "layer_1.", "layer_2."]),
        ("bidirectional", [f"{w}_layer_{n}." for n in (0, 1) for w in ("forward", "backward")]),
    ],
)
def test_parameters_have_the_names_of_allennlp_2(kind, prefixes):
    names = ["input_linearity.weight", "state_linearity.weight", "state_linearity.bias"]
    names[1:1] = [] if kind == "bidirectional" else ["input_linearity.bias"]
    module = make(kind)
    expected = [f"{prefix}cell.{name}" for prefix in prefixes for name in names]
    assert list(dict(module.named_parameters())) == list(module.state_dict()) == expected


@pytest.mark.parametrize("kind", STATES)
@pytest.mark.parametrize("cell", ["cell.", ""], ids=["2.10", "0.9"])
@pytest.mark.parametrize("assign", [False, True])
def test_either_versions_state_dict_loads_strictly_inside_a_model(kind, cell, assign):
    def model():
        return nn.ModuleDict({"encoder": nn.Sequential(make(kind)), "head": nn.Linear(2, 2)})

    source, target = model(), model()
    stored = {key.replace("cell.", cell): value for key, value in source.state_dict().items()}
    keys = list(stored)
    target.load_state_dict(stored, strict=True, assign=assign)
    assert_identical(target.state_dict(), source.state_dict())
    assert list(stored) == keys


def test_a_state_dict_that_does_not_fit_is_still_refused():
    module = make("augmented")
    new = module.state_dict()
    old = {key.removeprefix("cell."): value for key, value in new.items()}
    with pytest.raises(RuntimeError, match=r"Unexpected key.*\"input_linearity.weight"):
        module.load_state_dict(new | old)
    del old["state_linearity.bias"]
    with pytest.raises(RuntimeError, match=r"Missing key.*cell.state_linearity.bias"):
        module.load_state_dict(old)


def test_gates_start_orthogonal_with_a_forget_bias_of_one():
    layer, flat = allennlp.AugmentedLstm(9, 5), allennlp.AlternatingHighwayLSTM(9, 5)
    flat_ih, flat_hh = flat.weight[:270].view(9, 30).T, flat.weight[270:].view(5, 25).T
    for weight in layer.input_linearity.weight, layer.state_linearity.weight, flat_ih, flat_hh:
        for block in weight.split(5):
            assert_near(block @ block.T, torch.eye(5), 9 * torch.finfo().eps)
    assert layer.state_linearity.bias.tolist() == flat.bias.tolist() == [0] * 5 + [1] * 5 + [0] * 15
    assert 0 < layer.input_linearity.bias.abs().max() <= 9**-0.5  # As nn.Linear leaves it.


@pytest.mark.parametrize("kind", ALLENNLP)
def test_it_has_what_allennlps_wrappers_read(kind):
    module = make(kind)
    directions = 2 if getattr(module, "bidirectional", False) else 1
    assert getattr(module, "batch_first", True) and module.input_size == SIZES[0]
    assert results(module, make_input())["output"].shape[2] == module.hidden_size * directions


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "message"),
    [
        ("AugmentedLstm", (0, 6), ValueError, "input_size is 0"),
        ("AugmentedLstm", (4, 6, "no"), TypeError, "go_forward is 'no'"),
        ("StackedAlternatingLstm", (4, 6, 0), ValueError, "num_layers is 0"),
        ("StackedAlternatingLstm", (4, 6, 2, 1.5), ValueError, "recurrent_dropout_probability is"),
        ("StackedBidirectionalLstm", (4, 6, 2, 0, -1), ValueError, "layer_dropout_probability is"),
        ("AlternatingHighwayLSTM", (4, 6.5), TypeError, "hidden_size is 6.5"),
    ],
)
def test_a_bad_option_is_refused(name, arguments, kind, message):
    with pytest.raises(kind, match=f"{name}: {message}"):
        getattr(allennlp, name)(*arguments)


@pytest.mark.parametrize("kind", ALLENNLP)
def test_a_bad_call_is_refused(kind):
    module, input = make(kind), make_input()
    name, entries = type(module).__name__, STATES.get(kind)
    with pytest.raises(TypeError, match=f"{name}: inputs' type is .*Tensor.* a PackedSequence"):
        module(input)
    with pytest.raises(ValueError, match="input has 3 features, but input_size is 4"):
        module(pack(input[..., :3]))
    if entries:
        expected = re.escape(f"but [{entries}, 3, 6] is expected")
        for state in make_state(entries + 2), make_state(entries, rows=2):
            with pytest.raises(ValueError, match=f"{name}: h_0 has shape .*{expected}"):
                module(pack(input), state)
        with pytest.raises(TypeError, match=f"{name}: initial_state's type .* a pair of tensors"):
            module(pack(input), make_state(entries)[0])


def test_a_state_under_both_names_is_refused():
    with pytest.raises(TypeError, match="initial_state and states are both given"):
        make("augmented")(pack(make_input()), make_state(1), states=make_state(1))
