"""InstrumentableConv2d."""

import torch.nn.functional as F
from torch import Tensor, nn

from ._layer import InstrumentableLayer
from ._strikes import Padded


class InstrumentableConv2d(InstrumentableLayer, nn.Conv2d):
    """`nn.Conv2d`, with the same arguments and state dict, computed by `highway_ext.conv2d`.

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
        options = self.stride, 0, self.dilation, self.groups
        padded = None if self._fault_sources is None else Padded(input, self._pad_by_mode)
        return self._run_chains(self._pad_by_mode(input), weight, bias, *options, padded=padded)

    def _pad_by_mode(self, input: Tensor) -> Tensor:
        return F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
