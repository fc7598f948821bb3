"""The operators' derivative and fake kernels, and how a layer's directions are run on them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._core import torch_private
from .._core.operators import call_untracked, is_tracked, operators, require_one_device, untraced
from ._cells import wide_dtype
from ._pairs import fit_side_by_side, side_by_side
from ._rows import Rows
from ._second_order import HELD, Held, differentiate_gradients

_forward = operators.lstm_forward.default
_backward = operators.lstm_backward.default
prepare_lengths = operators.lstm_lengths.default
plan_joining = operators.lstm_joining.default

_ALIGNMENT = 16  # kAlignment in csrc/rnn/args.h


class ForwardArguments(NamedTuple):
    """What `lstm_forward` takes, for one direction of one layer. csrc/rnn/ops.h has the shapes."""

    input: Tensor
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    h_0: Tensor | None
    c_0: Tensor | None
    lengths: Tensor | None
    mask: Tensor | None
    highway: bool
    reverse: bool
    save: bool = False
    starts: Tensor | None = None
    longest: int = 0


class _Results(NamedTuple):
    """What `lstm_forward` returns. The last two are only for the backward pass."""

    output: Tensor
    h_n: Tensor
    c_n: Tensor
    gates: Tensor
    cells: Tensor


class _BackwardArguments(NamedTuple):
    """What `lstm_backward` takes."""

    grad_output: Tensor | None
    grad_h_n: Tensor | None
    grad_c_n: Tensor | None
    input: Tensor
    weight_ih: Tensor
    weight_hh: Tensor
    lengths: Tensor | None
    mask: Tensor | None
    output: Tensor
    gates: Tensor
    cells: Tensor
    highway: bool
    reverse: bool
    wanted: list[bool]  # the gradients of the input, weight_ih, weight_hh and the biases
    starts: Tensor | None = None
    longest: int = 0


class _Options(NamedTuple):
    """The values other than tensors that a backward pass needs."""

    highway: bool
    reverse: bool
    saved: bool
    longest: int
    held: Held


def _map_slices(
    function: Callable[..., Any], info: Any, dims: Any, *inputs: Any
) -> tuple[Any, int]:
    """The rule for `vmap`: one call for each slice."""
    if not info.batch_size:
        raise NotImplementedError("HighwayLSTM cannot vmap over an empty dimension")
    pairs = list(zip(inputs, dims, strict=True))
    results = [
        function(*(x.select(dim, index) if isinstance(dim, int) else x for x, dim in pairs))
        for index in range(info.batch_size)
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), 0


# What `_Gradients` takes: the operator's arguments, and then what `Held.arguments` gives.
_GRADIENTS_ARGUMENTS = *_BackwardArguments._fields, *HELD, "changed"


class _Gradients(torch.autograd.Function):
    """The backward pass as a Function, for when autograd records the backward pass too."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return call_untracked(_backward, *inputs[: len(_BackwardArguments._fields)])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        values = dict(zip(_GRADIENTS_ARGUMENTS, inputs, strict=True))
        del values["output"], values["gates"], values["cells"]  # They are computed again.
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        ctx.names, ctx.others = list(tensors), values | dict.fromkeys(tensors)
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        values = ctx.others | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        return tuple(map(differentiate_gradients(values, grads).get, _GRADIENTS_ARGUMENTS))

    @staticmethod
    def vmap(*arguments: Any) -> tuple[Any, int]:
        return _map_slices(_Gradients.apply, *arguments)


def _keep(inputs: Sequence[Any], output: Sequence[Tensor]) -> tuple[list[Any], _Options]:
    """Returns the tensors and the options that the backward pass of a call needs."""
    call, results = ForwardArguments(*inputs), _Results(*output)
    tensors = [call.input, call.weight_ih, call.weight_hh, call.lengths, call.mask, call.starts]
    tensors += results.output, results.gates, results.cells
    held = Held.of(call.bias_ih, call.bias_hh, call.h_0, call.c_0)
    return tensors, _Options(call.highway, call.reverse, call.save, call.longest, held)


def _gradients(
    tensors: Sequence[Any], options: _Options, needs_grad: Sequence[Any], grads: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """Returns a gradient or None for each of a call's arguments, given what `_keep` returned."""
    if not options.saved:
        raise RuntimeError(
            "HighwayLSTM: this graph was traced without gradients, so it saved nothing for a "
            "backward pass. Trace or export it again with gradients enabled."
        )
    input, weight_ih, weight_hh, lengths, mask, starts, output, gates, cells = tensors
    needed: Any = ForwardArguments(*needs_grad)
    incoming = _Results(*grads)
    arguments = _BackwardArguments(
        grad_output=incoming.output,
        grad_h_n=incoming.h_n,
        grad_c_n=incoming.c_n,
        input=input,
        weight_ih=weight_ih,
        weight_hh=weight_hh,
        lengths=lengths,
        mask=mask,
        output=output,
        gates=gates,
        cells=cells,
        highway=options.highway,
        reverse=options.reverse,
        wanted=[needed.input, needed.weight_ih, needed.weight_hh, needed.bias_ih or needed.bias_hh],
        starts=starts,
        longest=options.longest,
    )
    if torch.is_grad_enabled():
        results = _Gradients.apply(*arguments, *options.held.arguments())
    else:
        results = call_untracked(_backward, *arguments)
    return tuple(
        grad if is_needed else None for grad, is_needed in zip_longest(results, needs_grad)
    )


def _mark_saved(ctx: Any, *outputs: Sequence[Tensor]) -> None:
    """Tells autograd that the saved gates and cells have no gradient."""
    results = [_Results(*output) for output in outputs]
    ctx.mark_non_differentiable(*(saved for each in results for saved in (each.gates, each.cells)))
    ctx.set_materialize_grads(False)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return call_untracked(_forward, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        tensors, ctx.options = _keep(inputs, output)
        ctx.save_for_backward(*tensors)
        _mark_saved(ctx, output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx.saved_tensors, ctx.options, ctx.needs_input_grad, grads)

    @staticmethod
    def vmap(*arguments: Any) -> tuple[Any, int]:
        return _map_slices(_Layer.apply, *arguments)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        raise NotImplementedError("The drop-ins have no forward mode. highway_ext.HighwayLSTM has.")


class _EagerLayer(torch.autograd.Function):
    """A quicker _Layer for use outside torch.func, since a `setup_context` slows each call down."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _Layer.forward(*inputs)
        _Layer.setup_context(ctx, inputs, output)
        return output

    backward = staticmethod(_Layer.backward)
    jvp = staticmethod(_Layer.jvp)


def _halves(values: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    return values[: len(values) // 2], values[len(values) // 2 :]


def _forward_pair(*inputs: Any) -> tuple[Tensor, ...]:
    return side_by_side(inputs[0], *(partial(_Layer.forward, *half) for half in _halves(inputs)))


class _EagerPair(torch.autograd.Function):
    """Two _EagerLayers at once. Its inputs and outputs are the first one's, then the second's."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _forward_pair(*inputs)
        tensors, ctx.options = zip(*map(_keep, _halves(inputs), _halves(output)), strict=True)
        ctx.save_for_backward(*tensors[0], *tensors[1])
        _mark_saved(ctx, *_halves(output))
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        parts = _halves(tensors), ctx.options, _halves(ctx.needs_input_grad), _halves(grads)
        return side_by_side(
            tensors[0], *(partial(_gradients, *p) for p in zip(*parts, strict=True))
        )

    jvp = staticmethod(_Layer.jvp)


def run_directions(
    calls: list[ForwardArguments], rows: Rows
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Runs a layer's one or two directions, and returns each one's output, h_n and c_n."""
    return [(output, h_n, c_n) for output, h_n, c_n, _, _ in _run(calls, rows)]


def needs_saving(*tensors: Tensor | None) -> bool:
    """Whether a call on these tensors must save its gates for a backward pass."""
    # Under vmap, a tensor does not tell whether the one behind it requires gradients.
    return is_tracked(*tensors) or (
        torch_private.are_transforms_active() and torch.is_grad_enabled()
    )


def _run(calls: list[ForwardArguments], rows: Rows) -> Sequence[Sequence[Tensor]]:
    if torch_private.are_transforms_active():  # Here the compiler would give gradients of zero.
        return [untraced(_Layer.apply)(*call) for call in calls]
    if torch.compiler.is_compiling():  # A strict export would keep only a Function's forward pass.
        return [_forward(*call) for call in calls]
    if torch.jit.is_tracing():  # It checks a trace under no_grad, and must find the same calls.
        return [_forward(*call._replace(save=True)) for call in calls]
    first, last = calls[0], calls[-1]
    is_pair = len(calls) == 2 and first.save == last.save
    if is_pair and fit_side_by_side(first.input, first.weight_hh, rows, first.highway):
        return _halves((_EagerPair.apply if first.save else _forward_pair)(*first, *last))
    return [(_EagerLayer.apply if call.save else _Layer.forward)(*call) for call in calls]


def _refuse_derivative(ctx: Any, *grads: Tensor) -> NoReturn:
    raise NotImplementedError("lstm_backward has no derivative: differentiate lstm_forward twice")


torch.library.register_autograd(_forward, _Layer.backward, setup_context=_Layer.setup_context)
torch.library.register_autograd(_backward, _refuse_derivative)
torch.library.register_vmap(prepare_lengths, partial(_map_slices, prepare_lengths))


@torch.library.register_fake(prepare_lengths)
def _fake_lengths(lengths: Tensor, input: Tensor) -> Tensor:
    if lengths.is_meta:
        require_one_device("HighwayLSTM", "the input", input, lengths=lengths)
    return input.new_empty(input.shape[1], dtype=torch.int32)


@torch.library.register_fake(_forward)
def _fake_forward(*inputs: Any) -> tuple[Tensor, ...]:
    call = ForwardArguments(*inputs)
    input = call.input
    tensors = {name: value for name, value in call._asdict().items() if isinstance(value, Tensor)}
    require_one_device("HighwayLSTM", "the input", input, **tensors)
    (steps, width, _), hidden = input.shape, call.weight_hh.shape[1]
    batch = Rows(starts=call.starts).count(input)
    padded = (hidden + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    tokens = steps * width if call.save else 0
    wide = wide_dtype(input.dtype)
    computed = wide if input.device.type == "cpu" else input.dtype
    return (
        input.new_empty(steps, width, hidden),
        input.new_empty(batch, hidden),
        input.new_empty(batch, hidden),
        input.new_empty(tokens, (6 if call.highway else 5) * padded, dtype=computed),
        input.new_empty(tokens, padded, dtype=wide),
    )


@torch.library.register_fake(_backward)
def _fake_backward(*inputs: Any) -> tuple[Tensor, ...]:
    call = _BackwardArguments(*inputs)
    wants_input, wants_weight_ih, wants_weight_hh, wants_biases = call.wanted
    state = Rows(starts=call.starts).count(call.input), call.weight_hh.shape[1]
    shapes = (
        call.input.shape if wants_input else 0,
        call.weight_ih.shape if wants_weight_ih else 0,
        call.weight_hh.shape if wants_weight_hh else 0,
        call.weight_ih.shape[:1] if wants_biases else 0,
        call.weight_hh.shape[:1] if wants_biases else 0,
        state,
        state,
    )
    return tuple(call.input.new_empty(shape) for shape in shapes)
