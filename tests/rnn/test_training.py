"""Autograd, dropout and autocast, as a training script meets them."""

import copy

import pytest
import torch

from highway_ext.rnn._rows import Rows

from . import reference
from .harness import (
    assert_matches_reference,
    assert_near,
    make_inputs,
    make_lstm,
    results_and_gradients,
    tolerance_for,
)

LOSSES = {
    "output.sum(), whose gradient has stride 0": lambda output, state: output.sum(),
    "one step of the output": lambda output, state: output[1].square().sum(),
    "h_n alone": lambda output, state: state[0].sum(),
    "c_n alone": lambda output, state: state[1].sum(),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_on_one_result_reaches_the_short_rows(everywhere, loss):
    lstm = make_lstm(4, 6, 2, direction="alternating", device=everywhere)
    input, lengths = make_inputs(lstm, 5, 3)[0], [2, 5, 3]
    (actual,) = torch.autograd.grad(loss(*lstm(input, lengths=lengths)), input)
    wide = reference.stack(copy.deepcopy(lstm).double(), input.double(), lengths=lengths)
    assert_near(actual, torch.autograd.grad(loss(*wide), input)[0], tolerance_for(lstm, input))
    assert actual[0].all()


def test_eval_mode_has_gradients_and_no_dropout(device):
    lstm = make_lstm(4, 6, 2, dropout=0.5, recurrent_dropout=0.5, device=device).eval()
    assert_matches_reference(lstm, *make_inputs(lstm, 5, 3))


def test_backward_twice_gives_the_same_gradients(everywhere):
    lstm = make_lstm(4, 6, 2, recurrent_dropout=0.5, device=everywhere)
    input, hx = make_inputs(lstm, 5, 3)
    loss, sources = lstm(input, hx, [2, 5, 3])[0].square().sum(), [input, *hx, *lstm.parameters()]
    first = torch.autograd.grad(loss, sources, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, sources)))


def test_each_gradient_can_be_had_alone(device):
    lstm = make_lstm(4, 6, device=device)
    input, hx = make_inputs(lstm, 5, 3)
    sources = [input, *hx, *lstm.parameters()]
    together = torch.autograd.grad(lstm(input, hx)[0].sum(), sources)
    for source, expected in zip(sources, together, strict=True):
        for other in sources:
            other.requires_grad_(other is source)
        assert torch.equal(torch.autograd.grad(lstm(input, hx)[0].sum(), source)[0], expected)


def test_no_grad_saves_nothing(device):
    lstm = make_lstm(4, 6, 2, device=device)
    input, hx = make_inputs(lstm, 5, 3)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        with torch.no_grad():
            assert not lstm(input, hx)[0].requires_grad
        assert not saved
        lstm(input, hx)
        assert saved


def test_torch_func_grad_agrees_with_autograd(device):
    lstm = make_lstm(4, 6, 2, device=device)
    input, _ = make_inputs(lstm, 5, 3)

    def loss(input):
        return lstm(input, lengths=[2, 5, 3])[0].square().sum()

    assert torch.equal(torch.func.grad(loss)(input), torch.autograd.grad(loss(input), input)[0])


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap], ids=["grad", "vmap"])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_transform_agrees_with_the_eager_one(transform):
    lstm, input = make_lstm(4, 6, 2), torch.randn(5, 3, 4)
    transformed = transform(lambda x: lstm(x)[0].sum())
    assert torch.equal(torch.compile(transformed, backend="aot_eager")(input), transformed(input))


@pytest.mark.parametrize("kind", ["dropout", "recurrent_dropout"])
def test_dropout_follows_pytorchs_generator(device, kind):
    lstm = make_lstm(4, 16, 2, device=device, **{kind: 0.5})
    input, hx = make_inputs(lstm, 5, 3)
    torch.manual_seed(0)
    first, second = lstm(input, hx)[0], lstm(input, hx)[0]
    torch.manual_seed(0)
    assert torch.equal(lstm(input, hx)[0], first)
    assert not torch.equal(second, first)


def test_dropout_acts_between_layers_only(device):
    one = make_lstm(4, 6, dropout=0.9, device=device)
    assert_matches_reference(one, *make_inputs(one, 5, 3))
    two = make_lstm(4, 6, 2, dropout=1.0, device=device)
    input, _ = make_inputs(two, 5, 3)
    assert two(input)[0].all()
    assert torch.equal(two(input)[0], two(-input)[0])
    assert not torch.equal(two(input)[1][0][0], two(-input)[1][0][0])


def test_each_row_layer_and_direction_holds_one_mask_over_time(device):
    lstm = make_lstm(4, 200, 2, direction="bidirectional", recurrent_dropout=0.25, device=device)
    input, _ = make_inputs(lstm, 6, 2)
    output, _ = lstm(input)
    weights = [value for name, value in lstm.named_parameters() if "weight_hh" in name]
    (grad,) = torch.autograd.grad(output.sum(), weights[0], retain_graph=True)
    assert 0.02 < (grad == 0).all(dim=0).float().mean() < 0.12  # Dropped in both rows: 1 in 16.

    # A column of weight_hh has no gradient only if its unit is dropped at every step of the row.
    grads = torch.autograd.grad(output[:, 0].sum(), weights)
    dropped = torch.stack([(grad == 0).all(dim=0) for grad in grads])
    assert ((dropped.float().mean(dim=1) - 0.25).abs() < 0.12).all()  # Four standard deviations.
    assert len(dropped.unique(dim=0)) == 4


def test_kept_units_are_scaled_up():
    network = make_lstm(4, 50, recurrent_dropout=0.2)._network()
    masks = network.draw_masks(torch.empty(5, 3, 4).bfloat16(), Rows())
    assert masks.unique().tolist() == [0, 1.25]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_computes_in_its_dtype_and_gives_float32_gradients(device, dtype):
    lstm = make_lstm(4, 6, 2, direction="bidirectional", device=device)
    input, hx = make_inputs(lstm, 5, 3)
    with torch.autocast(device, dtype):
        output, state = lstm(input, hx, [2, 5, 3])
    output.sum().backward()

    narrow = copy.deepcopy(lstm).to(dtype)
    narrow.zero_grad()
    expected, _ = narrow(input.to(dtype), (hx[0].to(dtype), hx[1].to(dtype)), [2, 5, 3])
    expected.sum().backward()
    assert output.dtype == state[0].dtype == state[1].dtype == dtype
    assert torch.equal(output, expected)
    for wide, cast in zip(lstm.parameters(), narrow.parameters(), strict=True):
        assert wide.grad.dtype == torch.float32
        assert torch.equal(wide.grad, cast.grad.float())


@pytest.mark.parametrize("highway", [True, False])
def test_chunks_with_carried_state_equal_the_whole(everywhere, highway):
    lstm = make_lstm(4, 6, 3, highway=highway, device=everywhere)
    (input, hx), lengths = make_inputs(lstm, 9, 3), torch.tensor([3, 9, 6])

    def in_chunks(lstm, input, hx):
        outputs = []
        for start, end in (0, 4), (4, 5), (5, 9):
            output, hx = lstm(input[start:end], hx, (lengths - start).clamp(0, end - start))
            outputs.append(output)
        return torch.cat(outputs), hx

    whole = results_and_gradients(lambda m, x, s: m(x, s, lengths), lstm, input, hx)
    for name, value in results_and_gradients(in_chunks, lstm, input, hx).items():
        assert_near(value, whole[name], tolerance_for(lstm, input), name)


def test_mask_output_multiplies_each_directions_output_by_its_mask(device):
    options = {"direction": "bidirectional", "recurrent_dropout": 0.3, "mask_output": True}
    lstm = make_lstm(4, 6, 2, device=device, **options)
    assert_matches_reference(lstm, *make_inputs(lstm, 5, 3), [2, 5, 3])


@pytest.mark.parametrize("variational", [True, False])
def test_variational_dropout_drops_a_unit_at_every_step_or_at_none(device, variational):
    lstm = make_lstm(4, 200, 2, dropout=0.25, variational_dropout=variational, device=device)
    output, _ = lstm(make_inputs(lstm, 12, 2)[0])
    (grad,) = torch.autograd.grad(output[:, 0].sum(), lstm.weight_ih_l1)
    dropped = (grad == 0).all(dim=0).float().mean()
    assert abs(dropped - (0.25 if variational else 0)) < 0.12  # Four standard deviations.


def test_vmap_gives_each_samples_gradients(device):
    lstm = make_lstm(4, 6, 2, direction="bidirectional", device=device)
    parameters = dict(lstm.named_parameters())
    inputs, lengths = make_inputs(lstm, 5, 3)[0].detach(), torch.tensor([2, 5, 3], device=device)

    def loss(parameters, input, length):
        output, _ = torch.func.functional_call(lstm, parameters, (input, None, length))
        return output.square().sum()

    mapped = torch.vmap(torch.func.grad(loss), (None, 1, 0))(parameters, inputs, lengths)
    for row in range(3):
        alone = torch.autograd.grad(
            loss(parameters, inputs[:, row], lengths[row]), lstm.parameters()
        )
        for name, expected in zip(parameters, alone, strict=True):
            assert_near(mapped[name][row], expected, tolerance_for(lstm, inputs), name)


def test_gradients_pass_through_vmap_of_a_frozen_layer():
    lstm = make_lstm(4, 6, 2).requires_grad_(False)
    input, _ = make_inputs(lstm, 5, 3)
    mapped, batched = torch.vmap(lambda row: lstm(row)[0], 1, 1)(input), lstm(input)[0]
    assert_near(mapped, batched, tolerance_for(lstm, input))
    grads = (torch.autograd.grad(output.sum(), input)[0] for output in (mapped, batched))
    assert_near(*grads, tolerance_for(lstm, input))


def test_jacrev_gives_the_jacobian():
    lstm, input = make_lstm(2, 3), torch.randn(3, 2)
    expected = torch.autograd.functional.jacobian(
        lambda x: reference.stack(lstm, x)[0], input[:, None]
    )
    found = torch.func.jacrev(lambda x: lstm(x)[0])(input[:, None])
    assert_near(found, expected, tolerance_for(lstm, input[:, None]))
