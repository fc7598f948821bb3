"""The recurrent operators, their fake kernels, and the derivatives that C++ cannot give.

The first derivative is a C++ autograd node. torch.func takes none of those, so under its transforms
`_Transformed` stands in for it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.loader import native
from .._core.operators import call_untracked, is_tracked, operators, require_one_device, untraced
from ._cells import CELLS
from ._invocation import Incoming, Invocation, split_arguments
from ._second_order import differentiate_gradients, gradients_in_plain_operations

_rnn = operators.rnn.default
_forward = operators.rnn_forward.default
_backward = operators.rnn_backward.default
prepare_lengths = operators.lstm_lengths.default
plan_joining = operators.lstm_joining.default


def run(call: Invocation) -> tuple[Tensor, ...]:
    """Returns the output, h_n and c_n."""
    if torch_private.are_transforms_active():  # Here the compiler would give gradients of zero.
        return untraced(_Transformed.apply)(*_flat(call, torch.is_grad_enabled()))[:3]
    return _rnn(*call)


def _flat(call: Invocation, *others: Any) -> tuple[Any, ...]:
    """A Function's inputs. Autograd sees no tensor in a list, so the weights come last."""
    return *call._replace(weights=len(call.weights)), *others, *call.weights  # type: ignore[arg-type]


def _unflat(inputs: Sequence[Any]) -> tuple[Invocation, Sequence[Any]]:
    call, rest = split_arguments(inputs)
    others = len(rest) - call.weights  # type: ignore[operator]
    return call._replace(weights=list(rest[others:])), rest[:others]


def _flat_gradients(sources: Sequence[Any], *others: Any) -> tuple[Any, ...]:
    """Lays out the gradients of an Invocation's sources, and of the others, as `_flat` does."""
    nothing: Any = Invocation._make([None] * len(Invocation._fields))
    gradients = nothing.with_sources(sources)
    return *gradients._replace(weights=None), *others, *gradients.weights


def _save_inputs(ctx: Any, inputs: Sequence[Any]) -> None:
    ctx.plain = [None if isinstance(value, Tensor) else value for value in inputs]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
    ctx.set_materialize_grads(False)


def _saved_inputs(ctx: Any) -> list[Any]:
    pairs = zip(ctx.plain, ctx.saved_tensors, strict=True)
    return [plain if tensor is None else tensor for plain, tensor in pairs]


def _map_slices(
    function: Callable[..., Any], info: Any, dims: Any, *inputs: Any
) -> tuple[Any, int]:
    """The rule for `vmap`: one call for each slice."""
    if not info.batch_size:
        raise NotImplementedError("HighwayLSTM cannot vmap over an empty dimension")

    def slice_of(value: Any, dim: Any, index: int) -> Any:
        if isinstance(value, list) and dim is not None:
            return [slice_of(*pair, index) for pair in zip(value, dim, strict=True)]
        return value.select(dim, index) if isinstance(dim, int) else value

    results = [function(*slice_of(list(inputs), dims, index)) for index in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return type(results[0])(map(torch.stack, zip(*results, strict=True))), 0


class _Transformed(torch.autograd.Function):
    """Takes an Invocation, and whether to save for a backward pass."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        call, (save,) = _unflat(inputs)
        return call_untracked(_forward, *call, save)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        output, _, _, saved = results
        reads_output = CELLS[_unflat(inputs)[0].cell].reads_output
        _save_inputs(ctx, (output if reads_output else None, saved, *inputs))
        ctx.mark_non_differentiable(saved)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        output, saved, *inputs = _saved_inputs(ctx)
        call, _ = _unflat(inputs)
        needs, rest = split_arguments(ctx.needs_input_grad)
        wanted = [int(need) for need in needs._replace(weights=list(rest[1:])).sources()]
        grad_output, grad_h_n, grad_c_n, _ = grads
        grad_c_n = grad_c_n if len(CELLS[call.cell].states) == 2 else None
        incoming = Incoming(grad_output, grad_h_n, grad_c_n, output, saved, wanted, "")
        found = iter(_Gradients.apply(*_flat(call, *incoming)))
        return _flat_gradients([next(found) if need else None for need in wanted], None)

    @staticmethod
    def vmap(*arguments: Any) -> tuple[Any, int]:
        return _map_slices(_Transformed.apply, *arguments)


class _Gradients(torch.autograd.Function):
    """The backward pass as a Function, for when autograd records the backward pass too."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        call, incoming = _unflat(inputs)
        return tuple(call_untracked(_backward, *call, *incoming))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        call, incoming = _unflat(inputs)
        # The forward pass is done again, so what it saved is not kept.
        _save_inputs(ctx, _flat(call, *Incoming(*incoming)._replace(output=None, saved=None)))  # type: ignore[arg-type]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, incoming = _unflat(_saved_inputs(ctx))
        of_sources, of_incoming = differentiate_gradients(call, Incoming(*incoming), grads)
        return _flat_gradients(
            of_sources, *of_incoming, *[None] * (len(incoming) - len(of_incoming))
        )

    @staticmethod
    def vmap(*arguments: Any) -> tuple[Any, int]:
        return _map_slices(_Gradients.apply, *arguments)


def _recorded_backward(*arguments: Any) -> list[Tensor]:
    call, rest = split_arguments(arguments)
    if is_tracked(*call.sources(), *Incoming(*rest).grads()):
        return list(_Gradients.apply(*_flat(call, *rest)))
    with torch_private.below_autograd():  # Even while compiling, or the call would come back here.
        return _backward(*arguments)


def _batched_backward(*arguments: Any) -> list[Tensor]:
    """For `is_grads_batched`, whose own loop over the slices takes no lists."""
    call, rest = split_arguments(arguments)
    return gradients_in_plain_operations(call, Incoming(*rest))


_library = torch.library.Library("highway_ext", "FRAGMENT")
_library.impl(_backward, _recorded_backward, "AutogradCPU")
_library.impl(_backward, _recorded_backward, "AutogradCUDA")
_library.impl(_backward, _batched_backward, "Batched")
torch.library.register_vmap(_backward, partial(_map_slices, _backward))
torch.library.register_vmap(prepare_lengths, partial(_map_slices, prepare_lengths))


@torch.library.register_fake(prepare_lengths)
def _fake_lengths(lengths: Tensor, input: Tensor) -> Tensor:
    if lengths.is_meta:
        require_one_device("HighwayLSTM", "the input", input, lengths=lengths)
    return input.new_empty(input.shape[1], dtype=torch.int32)


def _saved_bytes_per_token(call: Invocation) -> int:
    (directions, _, h_size), (_, _, hidden) = call.state_shapes()
    proj_size = h_size if call.has_weight_hr else 0
    on_cpu = call.input.device.type == "cpu"
    sizes = map(int, (hidden, proj_size, call.ways, directions // call.ways, len(call.scales)))
    return native._rnn_saved_bytes_per_token(call.cell, call.result_dtype(), on_cpu, *sizes)


@torch.library.register_fake(_forward)
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call, (save,) = split_arguments(arguments)
    tensors = {name: value for name, value in call._asdict().items() if isinstance(value, Tensor)}
    for weight in call.weights:
        require_one_device(
            "HighwayLSTM", "the input", call.input, **tensors, **{"a weight": weight}
        )
    (steps, columns, _), (h, c) = call.input.shape, call.state_shapes()
    shapes = (
        (steps, columns, call.ways * h[2]),
        h,
        c if len(CELLS[call.cell].states) == 2 else (0,),
    )
    saved = steps * columns if save else 0, _saved_bytes_per_token(call)
    results = [call.input.new_empty(shape, dtype=call.result_dtype()) for shape in shapes]
    return *results, call.input.new_empty(saved, dtype=torch.uint8)


@torch.library.register_fake(_backward)
def _fake_backward(*arguments: Any) -> list[Tensor]:
    call, rest = split_arguments(arguments)
    h, c = (call.input.new_empty(shape, dtype=call.result_dtype()) for shape in call.state_shapes())
    sources = call._replace(h_0=h, c_0=c).sources()
    pairs = zip(sources, Incoming(*rest).wanted, strict=True)
    return [source.new_empty(source.shape) for source, is_wanted in pairs if is_wanted]
