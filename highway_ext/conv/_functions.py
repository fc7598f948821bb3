"""conv2d."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from .._core.arguments import Checks
from .._core.loader import require_support
from .._core.operators import operators
from .._core.torch_private import never_compiled
from .._sites.fault import Fault, listed
from . import _arguments
from ._arguments import Integers
from ._strikes import Call, strike

_check = Checks("conv2d")
OPERATOR = operators.conv2d.default


def operands(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Integers,
    padding: Integers | str,
    dilation: Integers,
    groups: int,
) -> tuple[Any, ...]:
    """conv2d's arguments, as the operator takes them."""
    require_support("conv2d: input", _check.tensor("input", input))
    return (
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
        stride, padding, dilation, groups: as in `F.conv2d`.
        faults: any number of `highway_ext.faults.Fault`s. Their `layer` and `call` are ignored.

    Example:
        >>> conv2d(torch.ones(1, 2, 2), torch.ones(1, 1, 3, 3), padding="same").tolist()
        [[[4.0, 4.0], [4.0, 4.0]]]
    """
    given = input, weight, bias, stride, padding, dilation, groups
    if isinstance(input, Proxy) or isinstance(weight, Proxy):  # torch.fx records one call.
        if faults is not None:
            raise TypeError(_check.complaint("faults", faults, "None, under torch.fx,"))
        return handle_torch_function(conv2d, (input, weight), *given)
    if faults is None:
        return OPERATOR(*operands(*given))
    return _with_faults(given, faults)


@never_compiled
def _with_faults(given: tuple[Any, ...], faults: Any) -> Tensor:
    found = listed(_check, faults)
    return strike("conv2d", Call(*operands(*given)), lambda places: places.rows("conv2d", found))
