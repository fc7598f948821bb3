"""The convolution layers that the benchmarks share."""

from typing import NamedTuple

FIELDS = "batch,in,size,out,filter,stride,groups"


class Layer(NamedTuple):
    """A square layer, padded by half its filter."""

    batch: int
    inputs: int
    size: int
    outputs: int
    filter: int
    stride: int
    groups: int = 1

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.outputs, self.inputs // self.groups, self.filter, self.filter

    @property
    def window(self) -> tuple[int, int, int, int]:
        """The stride, padding, dilation and groups."""
        return self.stride, self.filter // 2, 1, self.groups


Layers = dict[str, Layer]

RESNET_LAYERS = {
    "3x3-56": Layer(64, 64, 56, 64, 3, 1),
    "3x3-28": Layer(64, 128, 28, 128, 3, 1),
    "3x3-14": Layer(64, 256, 14, 256, 3, 1),
    "3x3-7": Layer(64, 512, 7, 512, 3, 1),
    "1x1-56": Layer(64, 256, 56, 64, 1, 1),
    "1x1-14": Layer(64, 256, 14, 1024, 1, 1),
    "3x3-s2": Layer(64, 128, 56, 128, 3, 2),
}
DEPTHWISE = Layer(64, 144, 56, 144, 3, 1, 144)
