"""The operators under autocast, the compiler, export and torch.func."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from highway_ext import conv2d, conv_backward_input, conv_backward_weight, instrument

from .cases import laid_out
from .reference import assert_same_bits, chain

operators = torch.ops.highway_ext


def leaves(*shapes, device="cpu", dtype=torch.float64):
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
def test_autocast_lowers_all_but_float64(device, dtype):
    tensors = leaves((2, 3, 6, 6), (4, 3, 3, 3), (4,), device=device, dtype=torch.float32)
    with torch.autocast(device, dtype):
        output = conv2d(tensors[0].to(dtype), *tensors[1:])
        assert conv2d(*(tensor.double() for tensor in tensors)).dtype == torch.float64
    assert_same_bits(output, chain(*(tensor.to(dtype) for tensor in tensors)))
    assert torch.autograd.grad(output.sum(), tensors)[2].tolist() == [32] * 4


@pytest.mark.parametrize(
    ("batch", "layout", "stride", "padding"),
    [((2,), "contiguous", [2, 1], [1]), ((), "channels_last", [1], None)],
    ids=["strided", "same"],
)
def test_conv2d_passes_opcheck(device, batch, layout, stride, padding):
    tensors = leaves((*batch, 4, 6, 5), (6, 2, 2, 3), (6,), device=device)
    tensors[:2] = (laid_out(tensor.detach(), layout).requires_grad_() for tensor in tensors[:2])
    torch.library.opcheck(operators.conv2d.default, (*tensors, stride, padding, [1], 2))


@pytest.mark.parametrize("deterministic", [None, True])
def test_the_gradient_functions_pass_opcheck(device, deterministic):
    input, weight, grad = leaves((2, 3, 6, 5), (4, 3, 3, 3), (2, 4, 3, 3), device=device)
    rest = grad, [2], [1], [1], 1, None, deterministic, None
    torch.library.opcheck(operators.conv_backward_weight.default, (input, weight.shape, *rest))
    torch.library.opcheck(operators.conv_backward_input.default, (input.shape, weight, *rest))


def test_one_compiled_graph_trains_at_every_size(device):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 2, 2, padding="same"))
    model = instrument(model).to(device, torch.float64)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shape in ("default", (2, 3, 9, 11)), ("fail_on_recompile", (5, 3, 14, 12)):
        (input,) = leaves(shape, device=device)
        with torch.compiler.set_stance(stance):
            outputs = compiled(input), model(input)
        assert_same_bits(*outputs)
        grads = [
            torch.autograd.grad(o.square().sum(), [input, *model.parameters()]) for o in outputs
        ]
        torch.testing.assert_close(*grads)


def test_a_users_backward_that_calls_the_gradient_functions_compiles(device):
    class Convolution(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, weight):
            ctx.save_for_backward(input, weight)
            return conv2d(input, weight, stride=2)

        @staticmethod
        def backward(ctx, grad):
            input, weight = ctx.saved_tensors
            of_input = conv_backward_input(input.shape, weight, grad, 2)
            return of_input, conv_backward_weight(input, weight.shape, grad, 2)

    tensors = leaves((2, 3, 7, 7), (4, 3, 3, 3), device=device)
    compiled = torch.compile(lambda *t: Convolution.apply(*t), fullgraph=True, backend="aot_eager")
    outputs = compiled(*tensors), conv2d(*tensors, stride=2)
    torch.testing.assert_close(*(torch.autograd.grad(o.square().sum(), tensors) for o in outputs))


def test_compiled_code_still_names_a_sparse_argument():
    compiled = torch.compile(conv2d, backend="eager")
    with pytest.raises(TypeError, match=r"input's layout is torch\.sparse_coo"):
        compiled(torch.ones(1, 1, 3, 3).to_sparse(), torch.ones(1, 1, 1, 1))


def test_inductor_keeps_the_bits(device):
    input = laid_out(torch.randn(2, 17, 6, 6, device=device), "channels_last")
    weight = torch.randn(4, 17, 3, 3, device=device)
    assert_same_bits(torch.compile(conv2d, fullgraph=True)(input, weight), chain(input, weight))


def test_flags_survive_tracing():
    class Gradients(nn.Module):
        def forward(self, input, weight, grad):
            return (
                conv_backward_weight(input, weight.shape, grad, deterministic=True),
                conv_backward_input(input.shape, weight, grad, allow_tf32=False),
            )

    tensors = tuple(torch.randn(shape) for shape in [(2, 3, 6), (4, 3, 3), (2, 4, 4)])
    program = torch.export.export(Gradients(), tensors, strict=True).run_decompositions()
    calls = program.graph.find_nodes(
        op="call_function", target=operators.conv_flagged_gradient.default
    )
    assert [call.args[-3:] for call in calls] == [(None, True, None), (None, None, False)]
    torch.testing.assert_close(program.module()(*tensors), Gradients()(*tensors))


def test_an_exported_model_takes_any_batch_and_keeps_its_gradients():
    model = instrument(nn.Conv2d(3, 4, 3, padding=1))
    shapes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(
        model, (torch.randn(2, 3, 6, 6),), dynamic_shapes=shapes
    ).module()
    (input,) = leaves((5, 3, 6, 6), dtype=torch.float32)
    outputs = exported(input), model(input)
    assert_same_bits(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), input) for output in outputs))


@pytest.mark.parametrize("dims", [(0, None, None), (None, 0, 0), (0, 0, None)], ids=str)
def test_vmap_equals_a_loop(dims):
    stacks = leaves((3, 2, 4, 5, 5), (3, 6, 2, 3, 3), (3, 6))

    def function(*tensors):
        return conv2d(*tensors, padding=1, groups=2)

    def pick(index):
        return [s[0] if dim is None else s[index] for s, dim in zip(stacks, dims, strict=True)]

    outputs = (
        torch.vmap(function, dims)(*pick(slice(None))),
        torch.stack([function(*pick(index)) for index in range(3)]),
    )
    assert_same_bits(*outputs)
    grads = [torch.autograd.grad(output.square().sum(), stacks) for output in outputs]
    torch.testing.assert_close(*grads)


def test_func_grad_and_forward_mode_are_refused():
    input, weight = torch.randn(2, 5, 5), torch.randn(3, 2, 3, 3)
    with pytest.raises(NotImplementedError, match=r"conv2d: .*torch\.func"):
        torch.func.grad(lambda weight: conv2d(input, weight).sum())(weight)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="conv2d: forward-mode"):
        conv2d(forward_ad.make_dual(input, input), weight)
