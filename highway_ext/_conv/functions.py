"""conv2d."""

from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from .._arguments import Checks
from .._integers import integer
from .._loader import require_support
from .._operators import operators
from . import arguments
from .arguments import Integers

_check = Checks("conv2d")
OPERATOR = operators.conv2d.default


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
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

    Example:
        >>> conv2d(torch.ones(1, 2, 2), torch.ones(1, 1, 3, 3), padding="same").tolist()
        [[[4.0, 4.0], [4.0, 4.0]]]
    """
    if isinstance(input, Proxy) or isinstance(weight, Proxy):  # torch.fx records one call.
        given = input, weight, bias, stride, padding, dilation, groups
        return handle_torch_function(conv2d, (input, weight), *given)
    require_support("conv2d: input", _check.tensor("input", input))
    return OPERATOR(
        input,
        _check.tensor("weight", weight),
        _check.optional_tensor("bias", bias),
        arguments.integers(_check, "stride", stride),
        arguments.padding(_check, padding),
        arguments.integers(_check, "dilation", dilation),
        integer(_check, "groups", groups),
    )
