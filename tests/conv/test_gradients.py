"""conv2d's derivatives, and the gradient functions."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from highway_ext import conv2d, conv_backward_input, conv_backward_weight, native

from .cases import DTYPES, SEEDS, name_of, random_case
from .reference import torch_conv2d

CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


def by_functions(input, weight, grad, stride, padding, dilation, groups, **flags):
    return (
        conv_backward_input(input.shape, weight, grad, stride, padding, dilation, groups, **flags),
        conv_backward_weight(input, weight.shape, grad, stride, padding, dilation, groups, **flags),
    )


def with_flags(*arguments):
    return by_functions(*arguments, benchmark=False, deterministic=True, allow_tf32=False)


def by_older_signatures(input, weight, grad, stride, padding, dilation, groups):
    rest = padding, stride, dilation, groups, False, True
    return (
        native.backward_input(input.shape, grad, weight, *rest),
        native.backward(weight.shape, grad, input, *rest, False),
    )


every_route = pytest.mark.parametrize("route", [by_functions, with_flags, by_older_signatures])


def whole_numbers(*shape, device="cpu"):
    """In float64 their sums are exact, in whatever order they are taken."""
    return torch.randint(-4, 5, shape, dtype=torch.float64).to(device)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_random_convolution_has_torchs_gradients(device, seed):
    case = random_case(seed)
    results = []
    for function, where in (conv2d, device), (torch_conv2d, "cpu"):
        tensors = [t for t in case.tensors(where, torch.float64) if t is not None]
        tensors = [tensor.mul_(4).round_().requires_grad_() for tensor in tensors]
        output = function(*tensors, **case.options)
        torch.manual_seed(seed)
        grads = torch.autograd.grad(output, tensors, whole_numbers(*output.shape, device=where))
        results.append([grad.cpu() for grad in grads])
    torch.testing.assert_close(*results)


@every_route
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("window", [(4,), (3, 3), (2, 5), (2, 1, 4)], ids=str)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_padding_may_be_given_by_name(device, route, padding, window):
    input = whole_numbers(2, 4, *[14] * len(window), device=device).requires_grad_()
    weight = whole_numbers(6, 2, *window, device=device).requires_grad_()
    output = CONVOLUTIONS[len(window)](input, weight, None, 1, padding, 3, 2)
    grad = whole_numbers(*output.shape, device=device)
    found = route(input.detach(), weight.detach(), grad, 1, padding.upper(), 3, 2)
    torch.testing.assert_close(found, torch.autograd.grad(output, (input, weight), grad))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_every_dtype_trains(device, dtype):
    shapes = (2, 2, 4, 4), (3, 2, 3, 3), (3,)
    exact = [whole_numbers(*shape).requires_grad_() for shape in shapes]
    tensors = [tensor.detach().to(device, dtype).requires_grad_() for tensor in exact]
    grads = torch.autograd.grad(conv2d(*tensors, stride=2, padding=1).sum(), tensors)
    expected = torch.autograd.grad(F.conv2d(*exact, stride=2, padding=1).sum(), exact)
    torch.testing.assert_close([grad.cpu() for grad in grads], [g.to(dtype) for g in expected])


@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1}, {"padding": "same"}], ids=str)
@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
def test_first_and_second_derivatives_match_finite_differences(options, batch):
    shapes = (*batch, 2, 4, 3), (4, 1, 2, 3), (4,)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(*tensors):
        return conv2d(*tensors, groups=2, **options)

    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("route", [by_functions, with_flags])
def test_the_gradient_functions_are_differentiable(route):
    shapes = (2, 2, 6), (4, 1, 2), (2, 4, 3)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *t: route(*t, 2, 1, 2, 2), tensors)


class Calls(TorchDispatchMode):
    """Records which gradients ATen is asked for, and of how many images."""

    def __init__(self):
        super().__init__()
        self.asked, self.batches = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution_backward.default:
            self.asked.append(args[-1])
            self.batches.append(args[0].shape[0])
        return func(*args, **(kwargs or {}))


def test_only_the_gradient_that_is_wanted_is_computed():
    input, weight, grad = torch.randn(1, 2, 4, 4), torch.randn(3, 2, 3, 3), torch.randn(1, 3, 2, 2)
    with Calls() as calls:
        by_functions(input, weight, grad, 1, 0, 1, 1)
        conv2d(input.clone().requires_grad_(), weight).backward(grad)
        conv2d(input, weight.clone().requires_grad_()).backward(grad)
    assert calls.asked == [[True, False, False], [False, True, False]] * 2


@every_route
@pytest.mark.parametrize("dims", CONVOLUTIONS)
@pytest.mark.parametrize(
    "options",
    [(1, 0, 1, 1), (2, 1, 2, 1), (3, 2, 1, 2), ((2, 1, 3), (0, 2, 1), (1, 2, 1), 4)],
    ids=["plain", "dilated", "grouped", "uneven"],
)
def test_the_gradient_functions_match_autograd_on_slices(device, route, dims, options):
    options = [option if isinstance(option, int) else option[:dims] for option in options]
    input = whole_numbers(2, 4, *(8, 7, 9)[:dims], 2, device=device)[..., 1]
    weight = whole_numbers(9, 4 // options[3], *(3, 2, 3)[:dims], device=device)[1:]
    leaves = [tensor.cpu().clone().requires_grad_() for tensor in (input, weight)]
    output = CONVOLUTIONS[dims](*leaves, None, *options)
    grad = whole_numbers(*output.shape, 2, device=device)[..., 0]
    expected = torch.autograd.grad(output, leaves, grad.cpu())
    torch.testing.assert_close([t.cpu() for t in route(input, weight, grad, *options)], expected)


@every_route
@pytest.mark.parametrize(
    ("filters", "image", "options", "dtype"),
    [
        ((16, 3, 1, 1), (3, 64, 64), (2, 0, 1, 1), torch.float32),
        ((16, 15, 1, 1), (15, 64, 64), (2, 0, 1, 1), torch.float32),
        ((3, 7, 1, 1), (7, 72, 72), (2, 0, 1, 1), torch.bfloat16),
        ((128, 3, 1, 1), (6, 72, 42), (1, 0, 2, 2), torch.bfloat16),
        ((16, 17, 3, 3), (17, 44, 71), (1, 2, 3, 1), torch.bfloat16),
        ((64, 32, 1, 1), (32, 72, 42), (1, 0, 2, 1), torch.bfloat16),
        ((16, 16, 3, 3), (16, 9, 1), (3, 1, 1, 1), torch.bfloat16),
        ((40, 8, 3, 3), (16, 72, 2), (3, 1, 1, 2), torch.bfloat16),
        ((2**16 + 1, 3, 3, 3), (3, 11, 11), (2, 1, 1, 1), torch.float32),
    ],
    ids=str,
)
def test_the_gradients_that_onednn_fails_on_are_exact(route, filters, image, options, dtype):
    input = whole_numbers(4, *image).to(memory_format=torch.channels_last)
    weight = whole_numbers(*filters).sign()  # In bfloat16, partial sums are exact only up to 256.
    leaves = input.requires_grad_(), weight.requires_grad_()
    output = F.conv2d(*leaves, None, *options)
    grad = whole_numbers(*output.shape).to(memory_format=torch.channels_last)
    expected = [gradient.to(dtype) for gradient in torch.autograd.grad(output, leaves, grad)]
    tensors = [tensor.detach().to(dtype) for tensor in (*leaves, grad)]
    torch.testing.assert_close(route(*tensors, *options), expected, rtol=0, atol=0)


@every_route
def test_the_gradient_functions_take_unbatched_and_empty_tensors(device, route):
    shapes = (2, 3, 5, 5), (4, 3, 3, 3), (2, 4, 3, 3)
    input, weight, grad = (whole_numbers(*shape, device=device) for shape in shapes)
    of_input, of_weight = route(input[:1], weight, grad[:1], 1, 0, 1, 1)
    unbatched = route(input[0], weight, grad[0], 1, 0, 1, 1)
    torch.testing.assert_close(unbatched, (of_input[0], of_weight))
    empty = route(input[:0], weight, grad[:0], 1, 0, 1, 1)
    torch.testing.assert_close(empty, (input[:0], torch.zeros_like(weight)))


@every_route
def test_a_grouped_weight_gradient_sums_over_the_batch(device, route):
    input = torch.tensor([1.0, 2, 3, 4], device=device).view(2, 2, 1, 1)
    _, grad = route(input, input.new_ones(2, 1, 1, 1), torch.ones_like(input), 1, 0, 1, 2)
    assert grad.flatten().tolist() == [4, 6]


@every_route
@pytest.mark.parametrize("channels", [1, 3])
def test_a_strided_depthwise_weight_gradient_counts_each_tap(device, route, channels):
    shapes = (1, channels, 6, 6), (channels, 1, 3, 3), (1, channels, 3, 3)
    _, grad = route(*(torch.ones(shape, device=device) for shape in shapes), 2, 1, 1, channels)
    assert grad.tolist() == [[[[4, 6, 6], [6, 9, 9], [6, 9, 9]]]] * channels


@every_route
def test_rows_left_over_after_the_last_stride_get_no_gradient(device, route):
    shapes = (1, 1, 6, 6), (1, 1, 3, 3), (1, 1, 2, 2)
    grad, _ = route(*(torch.ones(shape, device=device) for shape in shapes), 2, 0, 1, 1)
    windows = torch.tensor([1.0, 1, 2, 1, 1, 0])
    assert torch.equal(grad[0, 0].cpu(), torch.outer(windows, windows))


@pytest.mark.parametrize("channels", [(64, 8), (8, 64)])
@pytest.mark.parametrize(
    ("batch", "side", "parts"),
    [(2**21 - 1, 4, [2**21 - 1]), (2**21 + 1, 4, [2**20 + 1, 2**20]), (3, 2**13, [1, 1, 1])],
)
def test_cudnn_gets_a_batch_of_over_2_to_the_31_elements_in_parts(channels, batch, side, parts):
    with FakeTensorMode(), torch.device("cuda"), Calls() as calls:
        input, grad = (torch.empty(batch, count, side, side) for count in channels)
        weight = torch.empty(*reversed(channels), 1, 1)
        found = by_functions(input, weight, grad, 1, 0, 1, 1)
    assert [gradient.shape for gradient in found] == [input.shape, weight.shape]
    assert calls.batches == parts * 2
