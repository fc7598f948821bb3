"""Second derivatives, forward mode and torch.func, on all three modules."""

import pytest
import torch

from .kinds import LENGTHS, make, make_input, pack
from .layers import assert_same, call, every_layer, make_arguments, make_layer, some_resets

pytestmark = pytest.mark.usefixtures("always_faster")


def as_function(layer, **options):
    """Of the input, the state and the parameters, with the same dropout masks in every call."""
    arguments, parameters = make_arguments(layer), dict(layer.named_parameters())

    def function(*values):
        named = dict(zip(parameters, values[len(arguments) :], strict=True))

        def run(*args, **kwargs):
            return torch.func.functional_call(layer, named, args, kwargs)

        torch.manual_seed(2)
        return tuple(call(run, *values[: len(arguments)], **options))

    return function, [*arguments, *(p.detach().requires_grad_() for p in parameters.values())]


@every_layer
@pytest.mark.parametrize("extra", ["nothing", "lengths", "resets"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_second_derivatives_agree_with_finite_differences(name, extra, dropout):
    options = {"lengths": {"lengths": [2, 5, 0]}, "resets": {"resets": some_resets()}}
    layer = make_layer(name, recurrent_dropout=dropout).double()
    function, values = as_function(layer, **options.get(extra, {}))
    assert torch.autograd.gradgradcheck(function, values, fast_mode=True)


@pytest.mark.parametrize("name", ["alternating", "lstm both ways"])
def test_a_gradient_penalty_has_the_gradient_that_float64_gives(device, name, kernel_calls):
    layer, found = make_layer(name, device), []
    input = make_arguments(layer)[0]
    for dtype in torch.float32, torch.float64:
        values = input.detach().to(dtype).requires_grad_()
        output = layer.to(dtype)(values)[0]
        (slope,) = torch.autograd.grad(output.mean(), values, create_graph=True)
        found.append(torch.autograd.grad(slope.norm(), [values, *layer.parameters()]))
    assert len(kernel_calls) == 2
    assert_same(*found)


def test_a_gradient_penalty_works_under_autocast(device):
    layer, found = make_layer("alternating", device), []
    input = make_arguments(layer)[0]
    for enabled in True, False:
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            (slope,) = torch.autograd.grad(layer(input)[0].sum(), input, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), list(layer.parameters())))
    assert_same([each.bfloat16() for each in found[0]], found[1])


def test_a_third_derivative_agrees_with_finite_differences():
    layer = make_layer("alternating").double()

    def slope(input):
        return torch.autograd.grad(layer(input)[0].square().sum(), input, create_graph=True)

    assert torch.autograd.gradgradcheck(slope, make_arguments(layer, 3, 2)[0], fast_mode=True)


@pytest.mark.parametrize("name", ["alternating", "lstm", "gru"])
def test_forward_mode_agrees_with_finite_differences(name):
    layer = make_layer(name).double()
    function, values = as_function(layer, lengths=LENGTHS, resets=some_resets())
    checks = {"check_forward_ad": True, "check_backward_ad": False, "check_undefined_grad": False}
    assert torch.autograd.gradcheck(function, values, fast_mode=True, **checks)


@pytest.mark.parametrize("name", ["alternating", "lstm"])
def test_every_way_to_a_hessian_agrees(name):
    layer = make_layer(name).double()
    input = make_arguments(layer, 2, 1)[0].detach()

    def loss(values):
        return layer(values, lengths=[2])[0].square().sum()

    expected = torch.func.hessian(loss)(input)
    torch.testing.assert_close(torch.func.jacrev(torch.func.jacrev(loss))(input), expected)
    for vectorize in False, True:
        found = torch.autograd.functional.hessian(loss, input, vectorize=vectorize)
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["alternating", "lstm", "gru"])
def test_vmap_gives_each_slice_its_own_resets(name):
    layer, inputs, resets = make_layer(name), torch.randn(2, 5, 3, 4), torch.rand(2, 5, 3) < 0.4

    def run(input, flags):
        return layer(input, resets=flags)[0]

    assert_same(torch.func.vmap(run)(inputs, resets), list(map(run, inputs, resets)))


def test_a_state_that_was_changed_in_place_stops_only_a_second_derivative():
    layer = make_layer("alternating")
    input, *state = make_arguments(layer)
    state = [part.detach() for part in state]
    output = call(layer, input, *state)[0]
    (expected,) = torch.autograd.grad(output.sum(), input, retain_graph=True)
    state[1].zero_()
    (slope,) = torch.autograd.grad(output.sum(), input, create_graph=True)
    assert torch.equal(slope, expected)
    with pytest.raises(RuntimeError, match="c_0 was changed in place after the forward pass"):
        slope.sum().backward()


def test_a_drop_in_has_forward_mode():
    module, packed = make("alternating").double(), pack(make_input().detach().double())

    def run(data):
        return module(packed._replace(data=data))[0].data

    checks = {"check_forward_ad": True, "check_backward_ad": False, "check_undefined_grad": False}
    assert torch.autograd.gradcheck(run, packed.data.requires_grad_(), fast_mode=True, **checks)
