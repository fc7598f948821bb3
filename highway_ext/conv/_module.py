"""InstrumentableConv2d."""

import torch.nn.functional as F
from torch import Tensor, nn

from ._layer import InstrumentableLayer


class InstrumentableConv2d(InstrumentableLayer, nn.Conv2d):
    """`nn.Conv2d`, with the same arguments and state dict, computed by `highway_ext.conv2d`.

    Call it as `layer(input)`, with [batch, in_channels, height, width] or without the batch. Its
    bits depend on neither the device nor the batch, and `faults.inject` can give it faults.

    Args:
        in_channels: the number of channels in the input.
        out_channels: the number of channels in the output.
        kernel_size: the filter's size: a number, or (height, width).
        stride: the filter's step: a number, or (height, width).
        padding: what is added on each side: a number, (height, width), "same" or "valid".
        dilation: the distance between the filter's taps: a number, or (height, width).
        groups: the number of groups that the channels are split into.
        bias: whether the layer adds a bias.
        padding_mode: "zeros", "reflect", "replicate" or "circular".
        device: where the parameters are made.
        dtype: float16, bfloat16, float32 or float64.

    Returns:
        A call returns [batch, out_channels, output height, output width], or without the batch.

    Example:
        >>> layer = InstrumentableConv2d(3, 8, 3, padding=1, padding_mode="reflect")
        >>> layer(torch.randn(2, 3, 16, 16)).shape
        torch.Size([2, 8, 16, 16])
    """

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode == "zeros":
            return self._run_chains(
                input, weight, bias, self.stride, self.padding, self.dilation, self.groups
            )
        padded = self._pad_by_mode(input)
        self._report_padding(padded, input, self._pad_by_mode)
        return self._run_chains(padded, weight, bias, self.stride, 0, self.dilation, self.groups)

    def _pad_by_mode(self, input: Tensor) -> Tensor:
        return F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
