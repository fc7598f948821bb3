"""The LSTM and GRU modules: subclasses of PyTorch's, which run on its code or on ours."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core import torch_private
from .._core.arguments import Checks
from .._core.loader import native
from .._core.operators import untraced
from .._core.stored import Versioned
from . import _arguments, _call, _cells, _choice, _fx, _script
from ._arguments import Lengths
from ._network import Network
from ._stack import Direction

# Set on a converted layer that already had something of its own named `recurrent_dropout`.
FOREIGN_DROPOUT = "_has_foreign_recurrent_dropout"

_run_directly = native._rnn_run


class Standard(Versioned, _fx.Leaf):
    """What the two share. A user's subclass may come to inherit it, so it adds few names."""

    _rnn_check: ClassVar[Checks]
    _rnn_cell: ClassVar[_cells.Cell]

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        return _uncompiled(_fx.Leaf._call_impl)(self, *args, **kwargs)

    def __prepare_scriptable__(self) -> "Standard":
        if type(self).forward in (LSTM.forward, GRU.forward):
            vars(self)["__overloads__"] = {"forward": list(_script.OVERLOADS)}
            vars(self)["_script_dropout"] = recurrent_dropout_of(self)
        return self

    def extra_repr(self) -> str:
        probability = recurrent_dropout_of(self)
        return super().extra_repr() + (f", recurrent_dropout={probability}" if probability else "")


class LSTM(Standard, nn.LSTM):  # type: ignore[misc]
    """An `nn.LSTM` that runs on fused kernels wherever they are the faster.

    Its attributes, initialisation and state dict are those of `nn.LSTM`.

    Args:
        *args: those of `nn.LSTM`.
        recurrent_dropout: probability of dropping a unit of the state that is fed back. There is
            one mask for each row, layer and direction, held over time.
        **kwargs: those of `nn.LSTM`.

    Example:
        >>> lstm = LSTM(8, 16, 2, bidirectional=True, recurrent_dropout=0.1)
        >>> output, (h_n, c_n) = lstm(torch.randn(5, 3, 8), lengths=[2, 5, 3])
        >>> isinstance(lstm, nn.LSTM), output.shape
        (True, torch.Size([5, 3, 32]))
    """

    _rnn_check, _rnn_cell = Checks("LSTM"), _cells.LSTM
    _script_padded = _script.Overload(_script.lstm_padded)
    _script_packed = _script.Overload(_script.lstm_packed)

    def __init__(self, *args: Any, recurrent_dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.recurrent_dropout = _probability(self, recurrent_dropout)

    def forward(  # type: ignore[override]
        self,
        input: Tensor | PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Lengths | None = None,
        *,
        resets: Tensor | PackedSequence | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """Runs the stack, as `nn.LSTM` does.

        Args:
            input: as for `nn.LSTM`.
            hx: `(h_0, c_0)`, as for `nn.LSTM`.
            lengths: the number of tokens in each row of padded input, in any order.
            resets: a bool for each token, laid out like the input. Where it is true a new
                sequence starts: no state or gradient crosses from the step before.

        Returns:
            `output, (h_n, c_n)`. The output is zero past a row's length, and the states are those
            after each row's last step.
        """
        return _uncompiled(_forward)(self, input, hx, lengths, resets)


class GRU(Standard, nn.GRU):  # type: ignore[misc]
    """An `nn.GRU` that runs on fused kernels wherever they are the faster.

    Its attributes, initialisation and state dict are those of `nn.GRU`.

    Args:
        *args: those of `nn.GRU`.
        recurrent_dropout: probability of dropping a unit of the state that the recurrent weights
            read. There is one mask for each row, layer and direction, held over time.
        **kwargs: those of `nn.GRU`.

    Example:
        >>> gru, input = GRU(8, 16), torch.randn(5, 8)
        >>> output, h_n = gru(input, resets=torch.arange(5) == 3)
        >>> torch.allclose(output[3:], gru(input[3:])[0], atol=1e-6)
        True
    """

    _rnn_check, _rnn_cell = Checks("GRU"), _cells.GRU
    _script_padded = _script.Overload(_script.gru_padded)
    _script_packed = _script.Overload(_script.gru_packed)

    def __init__(self, *args: Any, recurrent_dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.recurrent_dropout = _probability(self, recurrent_dropout)

    def forward(  # type: ignore[override]
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        lengths: Lengths | None = None,
        *,
        resets: Tensor | PackedSequence | None = None,
    ) -> tuple[Any, Tensor]:
        """Runs the stack, as `nn.GRU` does.

        Args:
            input: as for `nn.GRU`.
            hx: as for `nn.GRU`.
            lengths: the number of tokens in each row of padded input, in any order.
            resets: a bool for each token, laid out like the input. Where it is true a new
                sequence starts: no state or gradient crosses from the step before.

        Returns:
            `output, h_n`. The output is zero past a row's length, and the state is that after
            each row's last step.
        """
        return _uncompiled(_forward)(self, input, hx, lengths, resets)


def recurrent_dropout_of(module: nn.Module) -> float:
    value = getattr(module, "recurrent_dropout", 0.0)
    if (isinstance(value, float) and value == 0) or getattr(module, FOREIGN_DROPOUT, False):
        return 0.0
    return _probability(module, value)


def _probability(module: Any, value: object) -> float:
    return module._rnn_check.fraction("recurrent_dropout", value, "a probability")


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """By default torch.compile leaves an nn.LSTM out, and fails on code that reads one."""
    if torch.compiler.is_dynamo_compiling() and not torch_private.dynamo_config.allow_rnn:
        return untraced(function)
    return function


def _forward(module: Any, input: Any, hx: Any, lengths: Any, resets: Any) -> Any:
    recurrent_dropout = recurrent_dropout_of(module) if module.training else 0.0
    attributes = None if lengths is not None or recurrent_dropout else _choice.attributes_of(module)
    is_plain = lengths is None and resets is None and not recurrent_dropout
    if is_plain:
        if attributes is None or (
            type(module) not in (LSTM, GRU) and _choice.overrides_checks(module)
        ):
            return _pytorchs_forward(module, input, hx)
        is_faster = _choice.is_faster(attributes, input)
        if is_faster is None:
            return _pytorchs_forward(module, input, hx)
        if not is_faster:
            return _pytorchs_operator(module, attributes, input, hx)
    module._update_flat_weights()
    # A function mode must see the operator, so it takes the longer way.
    if attributes is not None and not torch.overrides.has_torch_function_unary(input):
        result = _run_directly(attributes, input, module._flat_weights, hx, resets)
        if result is not None:
            return result
    if is_plain and not (attributes and _choice.is_ordinary(attributes, module, input, hx)):
        return _pytorchs_forward(module, input, hx)
    _fx.refuse_proxy(module._rnn_check, input)
    network = _network(module, recurrent_dropout, _choice.has_kernels(module, input))
    try:
        output, state = _call.run(network, input, hx, lengths, resets)
    except (TypeError, ValueError) as error:  # The operators know only one caller's name.
        error.args = (str(error).replace(_arguments.check.caller, network.check.caller, 1),)
        raise
    return output, state[0] if module.mode == "GRU" else state


def _pytorchs_forward(module: Any, input: Any, hx: Any) -> Any:
    _fx.refuse_proxy(module._rnn_check, input)
    return super(Standard, module).forward(input, hx)


def _pytorchs_operator(module: Any, attributes: tuple[Any, ...], input: Any, hx: Any) -> Any:
    """Does what `_pytorchs_forward` does, in less of the host's time."""
    is_packed = isinstance(input, PackedSequence)
    fields = input if is_packed else (input, None, None, None)
    if torch.overrides.has_torch_function(fields):
        return _pytorchs_forward(module, input, hx)
    module._update_flat_weights()
    result = native._rnn_run_on_torch(attributes, module._flat_weights, hx, *fields)
    if result is None:
        return _pytorchs_forward(module, input, hx)
    return (PackedSequence(result[0], *fields[1:]), result[1]) if is_packed else result


def _network(module: Any, recurrent_dropout: float, uses_kernels: bool) -> Network:
    weights, ways = module._flat_weights, 2 if module.bidirectional else 1
    count = (4 if module.bias else 2) + (module.proj_size > 0)
    directions = []
    for index in range(module.num_layers * ways):
        weight_ih, weight_hh, *rest = weights[index * count : (index + 1) * count]
        bias_ih, bias_hh = rest[:2] if module.bias else (None, None)
        weight_hr = rest[-1] if module.proj_size else None
        reverse = index % ways == 1
        directions.append(Direction(weight_ih, weight_hh, bias_ih, bias_hh, reverse, weight_hr))
    sizes = module.proj_size or module.hidden_size, module.hidden_size
    return Network(
        module._rnn_check,
        module._rnn_cell,
        [directions[first : first + ways] for first in range(0, len(directions), ways)],
        sizes=sizes[: len(module._rnn_cell.states)],
        batch_first=module.batch_first,
        dropout=module.dropout if module.training else 0.0,
        recurrent_dropout=recurrent_dropout,
        uses_kernels=uses_kernels,
    )
