"""The operators' derivative and fake kernels, and how a layer's directions are run on them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._core import torch_private
from .._core.operators import call_untracked, is_tracked, operators, require_one_device, untraced
from ._pairs import fit_side_by_side, side_by_side
from ._rows import Rows

_forward = operators.lstm_forward.default
_backward = operators.lstm_backward.default
prepare_lengths = operators.lstm_lengths.default
plan_joining = operators.lstm_joining.default

_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "h_0", "c_0", "lengths", "mask"
_ALIGNMENT = 16  # kAlignment in csrc/lstm/args.h


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the cell state and of the dropout mask."""
    return torch.float64 if dtype == torch.float64 else torch.float32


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


def _refuse_onnx() -> None:
    if torch.onnx.is_in_onnx_export():
        raise NotImplementedError(
            "HighwayLSTM cannot be exported to ONNX, which has no operator for its cell. "
            "torch.export takes it."
        )


class _Gradients(torch.autograd.Function):
    """The backward pass, when that is itself being recorded."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return call_untracked(_backward, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise NotImplementedError("HighwayLSTM has no second derivative")

    @staticmethod
    def vmap(*arguments: Any) -> tuple[Any, int]:
        return _map_slices(_Gradients.apply, *arguments)


def _keep(inputs: Sequence[Any], output: Sequence[Tensor]) -> tuple[list[Any], tuple[Any, ...]]:
    """The tensors, and the other values, that the backward pass of a call needs."""
    input, weight_ih, weight_hh, *_, lengths, mask, highway, reverse, saved, starts, longest = (
        inputs
    )
    sequence, _, _, gates, cells = output
    tensors = [input, weight_ih, weight_hh, lengths, mask, sequence, gates, cells, starts]
    return tensors, (highway, reverse, saved, longest)


def _gradients(
    tensors: Sequence[Any], options: tuple[Any, ...], needed: Sequence[bool], grads: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """One for each of the call's inputs, from what `_keep` gave."""
    highway, reverse, saved, longest = options
    if not saved:
        raise RuntimeError(
            "HighwayLSTM: this graph was traced without gradients, so it saved nothing for a "
            "backward pass. Trace or export it again with gradients enabled."
        )
    wanted = [needed[0], needed[1], needed[2], needed[3] or needed[4]]
    inputs = *grads[:3], *tensors[:-1], highway, reverse, wanted, tensors[-1], longest
    results = (_Gradients.apply if torch.is_grad_enabled() else _Gradients.forward)(*inputs)
    others = [None] * (len(needed) - len(results))
    return *(grad if needed[i] else None for i, grad in enumerate(results)), *others


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return call_untracked(_forward, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        tensors, ctx.options = _keep(inputs, output)
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*output[3:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx.saved_tensors, ctx.options, ctx.needs_input_grad, grads)

    @staticmethod
    def vmap(*arguments: Any) -> tuple[Any, int]:
        return _map_slices(_Layer.apply, *arguments)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        raise NotImplementedError("HighwayLSTM has no forward mode, and no second derivative")


class _EagerLayer(torch.autograd.Function):
    """_Layer outside torch.func. With a `setup_context`, each `apply` would inspect a signature."""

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
        ctx.mark_non_differentiable(*(saved for half in _halves(output) for saved in half[3:]))
        ctx.set_materialize_grads(False)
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
    calls: list[tuple[list[Any], Tensor | None, bool]], rows: Rows, highway: bool
) -> list[Sequence[Tensor]]:
    """Runs a layer's one or two directions, and returns each one's output, h_n and c_n.

    A call is a list of input, weight_ih, weight_hh, bias_ih, bias_hh, h_0 and c_0; a mask; and
    whether it runs backward.
    """
    saves = [is_tracked(*tensors) for tensors, _, _ in calls]
    is_transformed = torch_private.are_transforms_active()
    if is_transformed and torch.is_grad_enabled():
        # Under vmap, a tensor does not tell whether the one behind it requires gradients.
        saves = [True] * len(calls)
    inputs = [
        (*tensors, rows.lengths, mask, highway, reverse, save, rows.starts, rows.longest)
        for (tensors, mask, reverse), save in zip(calls, saves, strict=True)
    ]
    if is_transformed:  # Here the compiler would give gradients of zero.
        return [untraced(_Layer.apply)(*each)[:3] for each in inputs]
    if torch.compiler.is_compiling():  # A strict export would keep only a Function's forward pass.
        return [_forward(*each)[:3] for each in inputs]
    input, _, weight_hh = calls[0][0][:3]
    if torch.jit.is_tracing():
        _refuse_onnx()
    elif saves in ([True] * 2, [False] * 2) and fit_side_by_side(input, weight_hh, rows, highway):
        both = (_EagerPair.apply if saves[0] else _forward_pair)(*inputs[0], *inputs[1])
        return [half[:3] for half in _halves(both)]
    runs = (_EagerLayer.apply if save else _Layer.forward for save in saves)
    return [run(*each)[:3] for run, each in zip(runs, inputs, strict=True)]


torch.library.register_autograd(_forward, _Layer.backward, setup_context=_Layer.setup_context)
torch.library.register_autograd(_backward, _Gradients.backward)
torch.library.register_vmap(prepare_lengths, partial(_map_slices, prepare_lengths))


@torch.library.register_fake(prepare_lengths)
def _fake_lengths(lengths: Tensor, input: Tensor) -> Tensor:
    if lengths.is_meta:
        require_one_device("HighwayLSTM", "the input", input, lengths=lengths)
    return input.new_empty(input.shape[1], dtype=torch.int32)


@torch.library.register_fake(_forward)
def _fake_forward(
    input: Tensor, weight_ih: Tensor, weight_hh: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    _refuse_onnx()  # The exporter tries several ways to trace, and each of them comes here.
    *optional, highway, _, save = others[:9]
    tensors = dict(zip(_NAMES, (weight_ih, weight_hh, *optional), strict=True))
    require_one_device("HighwayLSTM", "the input", input, **tensors)
    (steps, width, _), hidden = input.shape, weight_hh.shape[1]
    batch = Rows(None, *others[9:10]).count(input)
    padded = (hidden + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    tokens = steps * width if save else 0
    wide = wide_dtype(input.dtype)
    computed = wide if input.device.type == "cpu" else input.dtype
    return (
        input.new_empty(steps, width, hidden),
        input.new_empty(batch, hidden),
        input.new_empty(batch, hidden),
        input.new_empty(tokens, (6 if highway else 5) * padded, dtype=computed),
        input.new_empty(tokens, padded, dtype=wide),
    )


@torch.library.register_fake(_backward)
def _fake_backward(*inputs: Any) -> tuple[Tensor, ...]:
    input, weight_ih, weight_hh = inputs[3:6]
    wanted = inputs[13]
    shapes = input.shape, weight_ih.shape, weight_hh.shape, weight_ih.shape[:1], weight_hh.shape[:1]
    state = Rows(None, *inputs[14:15]).count(input), weight_hh.shape[1]
    return (
        *(input.new_empty(shape if wanted[min(i, 3)] else 0) for i, shape in enumerate(shapes)),
        input.new_empty(state),
        input.new_empty(state),
    )
