"""`conv2d`, and the operands of one call of its operator."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from .._core.arguments import Checks
from .._core.loader import require_support
from .._core.operators import operators
from .._core.torch_private import never_compiled
from .._sites.fault import Fault, listed
from .._sites.protocol import run_with_faults
from . import _arguments
from ._arguments import Integers

_Result = TypeVar("_Result")

_check = Checks("conv2d")
OPERATOR = operators.conv2d.default


class Call(NamedTuple):
    """The operator's arguments. This is what an instrumented layer offers to a fault hook."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int] | None  # None stands for "same".
    dilation: Sequence[int]
    groups: int
    # For a Linear layer, these are its input's sizes between the batch and the features.
    tokens: Sequence[int] = ()

    def run(self) -> Tensor:
        return OPERATOR(
            self.input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
        )


def with_operands(
    receiver: Callable[..., _Result],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Integers,
    padding: Integers | str,
    dilation: Integers,
    groups: int,
) -> _Result:
    """Checks and converts `conv2d`'s arguments, and passes them to `OPERATOR` or to `Call`."""
    require_support("conv2d: input", _check.tensor("input", input))
    return receiver(
        input,
        _check.tensor("weight", weight),
        _check.optional_tensor("bias", bias),
        _arguments.integers(_check, "stride", stride),
        _arguments.padding(_check, padding),
        _arguments.integers(_check, "dilation", dilation),
        _check.integer("groups", groups),
    )


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
    *,
    faults: Fault | Iterable[Fault] | None = None,
) -> Tensor:
    """`F.conv2d`, with bits that depend on neither the device, the layout nor the batch.

    Each output is one chain of fused multiply-adds over the input channels, the filter's rows and
    its columns, in that order. The bias is added last.

    Args:
        input: [batch, in_channels, height, width] or [in_channels, height, width]; float16,
            bfloat16, float32 or float64. The 16-bit types are summed in float32.
        weight: [out_channels, in_channels / groups, filter height, filter width].
        bias: [out_channels].
        stride: the filter's step: a number, or (height, width).
        padding: zeros on each side: a number, (height, width), "same" or "valid".
        dilation: the distance between the filter's taps: a number, or (height, width).
        groups: the number of groups that the channels are split into.
        faults: any number of `highway_ext.faults.Fault`s. Their `layer`, `call` and `forward` are
            ignored.

    Returns:
        [batch, out_channels, output height, output width], or without the batch if `input` has
        none. It is differentiable.

    Example:
        >>> conv2d(torch.ones(1, 2, 2), torch.ones(1, 1, 3, 3), padding="same").tolist()
        [[[4.0, 4.0], [4.0, 4.0]]]
    """
    if isinstance(input, Proxy) or isinstance(weight, Proxy):  # torch.fx records one call.
        if faults is not None:
            raise TypeError(_check.complaint("faults", faults, "None, under torch.fx,"))
        return handle_torch_function(
            conv2d, (input, weight), input, weight, bias, stride, padding, dilation, groups
        )
    if faults is None:
        return with_operands(OPERATOR, input, weight, bias, stride, padding, dilation, groups)
    call = with_operands(Call, input, weight, bias, stride, padding, dilation, groups)
    return _with_faults(call, faults)


@never_compiled
def _with_faults(call: Call, faults: Any) -> Tensor:
    return run_with_faults(call, listed(_check, faults))
