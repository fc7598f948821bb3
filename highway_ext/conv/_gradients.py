"""conv_backward_weight and conv_backward_input."""

from collections.abc import Sequence

from torch import Tensor

from .._core.arguments import Checks
from .._core.operators import operators
from . import _arguments
from ._arguments import Integers, integers, shape

_weight_check = Checks("conv_backward_weight")
_input_check = Checks("conv_backward_input")
_backward_weight = operators.conv_backward_weight.default
_backward_input = operators.conv_backward_input.default


def conv_backward_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
    *,
    benchmark: bool | None = None,
    deterministic: bool | None = None,
    allow_tf32: bool | None = None,
) -> Tensor:
    """Computes the gradient of a 1-D, 2-D or 3-D convolution with respect to its weight.

    Args:
        input: [batch, in_channels, *sizes], or without the batch.
        weight_size: [out_channels, in_channels / groups, *filter sizes], the result's shape.
        grad_output: the gradient with respect to the convolution's output.
        stride: the convolution's: a number, or one for each dimension.
        padding: likewise, or "same" or "valid".
        dilation: the convolution's: a number, or one for each dimension.
        groups: the convolution's number of groups.
        benchmark: whether cuDNN times its algorithms first. None takes PyTorch's current setting.
        deterministic: whether cuDNN must give repeatable bits. None takes the current setting.
        allow_tf32: whether cuDNN may round float32 to TF32. None takes the current setting.

    Returns:
        The gradient, of shape `weight_size`.

    Example:
        >>> conv_backward_weight(torch.tensor([[[1.0, 2, 4]]]), (1, 1, 2), torch.ones(1, 1, 2))
        tensor([[[3., 6.]]])
    """
    check = _weight_check
    return _backward_weight(
        check.tensor("input", input),
        shape(check, "weight_size", weight_size),
        check.tensor("grad_output", grad_output),
        integers(check, "stride", stride),
        _arguments.padding(check, padding),
        integers(check, "dilation", dilation),
        check.integer("groups", groups),
        check.optional_flag("benchmark", benchmark),
        check.optional_flag("deterministic", deterministic),
        check.optional_flag("allow_tf32", allow_tf32),
    )


def conv_backward_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
    *,
    benchmark: bool | None = None,
    deterministic: bool | None = None,
    allow_tf32: bool | None = None,
) -> Tensor:
    """Computes the gradient of a 1-D, 2-D or 3-D convolution with respect to its input.

    Args:
        input_size: [batch, in_channels, *sizes], or without the batch: the result's shape.
        weight: [out_channels, in_channels / groups, *filter sizes].
        grad_output: the gradient with respect to the convolution's output.
        stride: the convolution's: a number, or one for each dimension.
        padding: likewise, or "same" or "valid".
        dilation: the convolution's: a number, or one for each dimension.
        groups: the convolution's number of groups.
        benchmark: whether cuDNN times its algorithms first. None takes PyTorch's current setting.
        deterministic: whether cuDNN must give repeatable bits. None takes the current setting.
        allow_tf32: whether cuDNN may round float32 to TF32. None takes the current setting.

    Returns:
        The gradient, of shape `input_size`.

    Example:
        >>> conv_backward_input((1, 1, 3), torch.tensor([[[1.0, 2]]]), torch.ones(1, 1, 2))
        tensor([[[1., 3., 2.]]])
    """
    check = _input_check
    return _backward_input(
        shape(check, "input_size", input_size),
        check.tensor("weight", weight),
        check.tensor("grad_output", grad_output),
        integers(check, "stride", stride),
        _arguments.padding(check, padding),
        integers(check, "dilation", dilation),
        check.integer("groups", groups),
        check.optional_flag("benchmark", benchmark),
        check.optional_flag("deterministic", deterministic),
        check.optional_flag("allow_tf32", allow_tf32),
    )
