"""Int8Conv2d."""

from collections.abc import Iterable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core import torch_private
from .._core.arguments import Checks
from .._core.dlpack import Array
from . import _arguments, _float_layers, _layers, _operators
from ._arguments import BYTES, FLOATS, Value
from ._blocks import Block
from ._operators import Call, Operands
from ._prepared import PreparedLayer
from ._state import FORMAT_VERSION, State

_check = Checks("Int8Conv2d")
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_LARGEST = {torch.int8: 127, torch.uint8: 255}


def _scale_for(peak: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the scale that maps `peak` to the dtype's largest value, or 1 for a peak of 0."""
    return torch.where(peak > 0, (peak / _LARGEST[dtype]).clamp(min=_SMALLEST_SCALE), 1)


def _one_scale(value: Value) -> Tensor:
    """Returns `input_scale` as one float32. Its value is checked later, when the layer loads it."""
    scale = _arguments.value_tensor(_check, "input_scale", value)
    if scale.dtype == torch.bool or scale.is_complex():
        raise TypeError(_check.complaint("input_scale", value, "a real number"))
    if scale.numel() != 1:
        raise ValueError(_check.complaint("input_scale's shape", list(scale.shape), "one value"))
    return scale.detach().reshape(()).float()


class Int8Conv2d(PreparedLayer):
    """`nn.Conv2d` in int8: float in, float out. Make one with `from_float`.

    Call it as `layer(input)`, with [batch, in_channels, height, width] or without the batch, in
    float16, bfloat16 or float32. The gradient passes straight through the rounding to the input;
    the weights are not trained.

    The constructor takes the arguments of `nn.Conv2d`, and gives a layer of zeros to load a state
    dict into.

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
        device: where the buffers are made.

    Returns:
        A call returns [batch, out_channels, output height, output width], or without the batch, in
        the input's dtype and memory format.

    Example:
        >>> conv, x = torch.nn.Conv2d(3, 8, 3), torch.rand(2, 3, 10, 10)
        >>> layer = Int8Conv2d.from_float(conv, x)
        >>> torch.allclose(layer(x), conv(x), atol=0.02)
        True
    """

    # The input's zero point is always 0, so it is left out. The host cannot read one on a GPU, and
    # would assume the worst value when it checks that the sums fit in int32.
    _sources = tuple(None if n == "input_zero_point" else n for n in PreparedLayer._sources)
    _format_size = 2
    # Compiled code cannot read `format`, so it relies on this copy of `calibrated` to skip the
    # pass that finds the input's scale.
    _was_calibrated = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: int | str | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: torch.device | str | int | None = None,
    ) -> None:
        geometry = stride, padding, dilation, groups
        like = nn.Conv2d(
            in_channels, out_channels, kernel_size, *geometry, bias, padding_mode, "meta"
        )
        super().__init__(
            torch.zeros(like.weight.shape, dtype=torch.int8, device="cpu"),
            None,
            *geometry,
            input_dtype=torch.int8,
            input_scale=1,
            weight_scale=1,
            out_dtype=torch.float32,
            float_bias=torch.zeros(out_channels, device="cpu") if bias else None,
        )
        self._caller = _check.caller
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = like.kernel_size
        self.padding: Any = like.padding
        self.padding_mode = padding_mode
        self.to(torch.get_default_device() if device is None else device)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("padding", "padding_mode", "dilation") and "padding" in vars(self):
            self._border, self._sides = None, _arguments.sides(_check, self.padding)
            if self.padding_mode != "zeros":
                sides = self._sides or _operators.same_sides(self.kernel_size, self.dilation)
                top, left, bottom, right = sides
                self._border, self._sides = (left, right, top, bottom), [0] * 4

    @property
    def calibrated(self) -> bool:
        """Whether the input's scale is fixed, and not found per call. It waits for the GPU."""
        return self._was_calibrated if self.format.is_meta else bool(self.format[1])

    @classmethod
    def from_float(
        cls,
        conv: nn.Conv2d,
        calibration_data: Array | Iterable[Any] | None = None,
        *,
        input_scale: Value | None = None,
        input_dtype: torch.dtype | None = None,
    ) -> "Int8Conv2d":
        """Rounds the weights of `conv` to int8, with a scale for each output channel.

        The weights are those that its next call would use, after any parametrization,
        `weight_norm`, `spectral_norm` or pruning. A layer with any other forward hook, or with a
        forward of its own, is refused. `conv` is left as it was.

        Without `calibration_data` or `input_scale`, each call finds the scale of its own input.

        Args:
            conv: the float layer.
            calibration_data: typical inputs of `conv`: a batch, or an iterable of batches or of
                `(input, label)` pairs. Later inputs are clipped to their largest magnitude.
            input_scale: what one step of the 8-bit input is worth.
            input_dtype: int8, or uint8, which is twice as fine but clips negative inputs to 0. By
                default it is uint8 only if `calibration_data` has no negative value.

        Returns:
            The int8 layer, on the device of `conv`.

        Example:
            >>> Int8Conv2d.from_float(torch.nn.Conv2d(3, 8, 3), input_scale=0.05).calibrated
            True
        """
        weight, bias = _float_layers.weights_of(conv)
        if input_dtype not in (None, *BYTES):
            expected = "torch.int8, torch.uint8 or None"
            raise TypeError(_check.complaint("input_dtype", input_dtype, expected))
        layer = cls(**_float_layers.options_of(conv, weight), bias=bias is not None)
        if calibration_data is not None:
            if input_scale is not None:
                expected = "None, when calibration_data is given,"
                raise ValueError(_check.complaint("input_scale", input_scale, expected))
            extremes = _float_layers.extremes(calibration_data, layer._check_fits)
            input_dtype = input_dtype or (torch.uint8 if extremes.min() >= 0 else torch.int8)
            peak = (extremes if input_dtype == torch.uint8 else extremes.abs()).max()
            input_scale = _scale_for(peak, input_dtype)

        weight = _arguments.finite(_check, "conv.weight", weight)
        weight_scale = _scale_for(weight.abs().amax((1, 2, 3)), torch.int8)
        state = {
            "weight": (weight / weight_scale[:, None, None, None]).round().to(torch.int8),
            "weight_scale": weight_scale,
            "input_scale": _one_scale(1 if input_scale is None else input_scale),
            "input_zero_point": torch.zeros((), dtype=input_dtype or torch.int8, device="cpu"),
            "format": torch.tensor([FORMAT_VERSION, input_scale is not None], device="cpu"),
        }
        if bias is not None:
            state["float_bias"] = _arguments.finite(_check, "conv.bias", bias)
        layer.load_state_dict(state)
        return layer.train(conv.training)

    def _check_fits(self, name: str, shape: torch.Size) -> None:
        sides = self._sides or _operators.same_sides(self.kernel_size, self.dilation)
        left, right, top, bottom = self._border or (sides[1], sides[3], sides[0], sides[2])
        spans = [
            (size - 1) * gap + 1 for size, gap in zip(self.kernel_size, self.dilation, strict=True)
        ]
        height, width = spans[0] - top - bottom, spans[1] - left - right
        fits = len(shape) in (3, 4) and shape[-3] == self.in_channels
        if not (fits and shape[-2] >= height and shape[-1] >= width):
            expected = (
                f"that of an input of conv, [batch, {self.in_channels}, height, width] with at "
                f"least {max(height, 1)} x {max(width, 1)} pixels,"
            )
            raise ValueError(_check.complaint(f"{name}'s shape", list(shape), expected))

    def forward(self, input: Array) -> Tensor:
        input = _check.array("input", input)
        if input.dtype not in FLOATS:
            expected = "float16, bfloat16 or float32"
            raise TypeError(_check.complaint("input's dtype", input.dtype, expected))
        if input.dim() not in (3, 4):
            expected = "[batch, channels, height, width] or [channels, height, width]"
            raise ValueError(_check.complaint("input's shape", list(input.shape), expected))
        buffers: State = self._buffers
        weight, weight_scale = buffers["weight"], buffers["weight_scale"]
        if input.device != weight.device:
            raise ValueError(
                f"Int8Conv2d: input is on {input.device}, but the layer is on {weight.device}"
            )

        x = input if input.dim() == 4 else input[None]
        layout = None
        if self._border:
            layout = _operators.is_channels_last(x)  # F.pad may lose it.
            x = F.pad(x, self._border, self.padding_mode)
        block = self._block()
        calibrated = self._is_calibrated(block)
        scale, gain = self._scale_and_gain(x, calibrated)
        quantized, found = _layers.quantize_finding_nan(x.detach(), scale, 0, self.input_dtype)
        if self._must_offer_call():
            operands = self._with_operands(Operands, quantized, None, gain, x.dtype, layout, block)
            output = self._offer_call(Call(operands, weight, weight_scale, source=x))
        else:
            convolve = _operators.straight_through(x, weight, weight_scale)
            output = self._with_operands(convolve, quantized, None, gain, x.dtype, layout, block)
        if calibrated is not False:  # Otherwise the gain carries a NaN.
            output = _layers.with_nan(output, found)
        return output if input.dim() == 4 else output[0]

    def _is_calibrated(self, block: Block) -> bool | None:
        """Returns whether the scale is fixed, or None if the host would have to wait to tell."""
        if block.watch is not None:
            format = block.known_format()
            if format is not None and not format[1]:
                vars(self)["_was_calibrated"] = False
            return None if format is None else format[1] == 1
        if not torch.compiler.is_compiling():
            return None
        self._assert_values(self._buffers, self._was_calibrated)
        return True if self._was_calibrated else None

    def _scale_and_gain(self, x: Tensor, calibrated: bool | None) -> tuple[Tensor, Tensor | None]:
        """Returns the scale to quantize `x` with, and its ratio to the block's, or None for 1."""
        buffers = cast(State, self._buffers)
        if calibrated or not x.numel():
            return buffers["input_scale"], None
        peak = torch.linalg.vector_norm(x.detach(), torch.inf, dtype=torch.float32)
        # A GPU would turn a division into a product and round differently, so both multiply.
        scale = gain = (peak * (1 / _LARGEST[self.input_dtype])).clamp(min=_SMALLEST_SCALE)
        # A NaN in the input reaches the output through the gain. The scale must not be NaN, since
        # the CPU's kernel would refuse it.
        if x.is_cpu:
            scale = gain.nan_to_num(nan=1)
        if calibrated is None:
            fixed = buffers["format"][1] == 1
            return torch.where(fixed, buffers["input_scale"], scale), torch.where(fixed, 1, gain)
        return scale, gain

    def _input_origin(self) -> int:
        return 0

    def _check_values(self, state: State, prefix: str = "") -> None:
        super()._check_values(state, prefix)
        calibrated, zero_point = state["format"][1].item(), state["input_zero_point"].item()
        if calibrated not in (0, 1):
            raise ValueError(_check.complaint(f"{prefix}format[1]", calibrated, "0 or 1"))
        if zero_point != 0:
            raise ValueError(_check.complaint(f"{prefix}input_zero_point", zero_point, "0"))
        if not calibrated and (scale := state["input_scale"].item()) != 1:
            expected = "1, in a layer that is not calibrated,"
            raise ValueError(_check.complaint(f"{prefix}input_scale", scale, expected))

    def _assert_values(self, state: State, relies_on_scale: bool = False) -> None:
        version, calibrated = state["format"].unbind()
        sound, expected = calibrated == 1, "[1, 1], since it was compiled with a fixed scale"
        if not relies_on_scale:
            sound = sound | (calibrated == 0) & (state["input_scale"] == 1)
            expected = "[1, 1], or [1, 0] with an input_scale of 1"
        torch_private.assert_async(
            sound & (version == FORMAT_VERSION) & (state["input_zero_point"] == 0),
            f"Int8Conv2d: input_zero_point must be 0, and format {expected}",
        )

    def _settle(self, prepared: Tensor | None = None) -> None:
        super()._settle(prepared)
        latest = self._blocks.latest
        self._was_calibrated = latest is not None and self._is_calibrated(latest) is True

    def extra_repr(self) -> str:
        options = "" if self.float_bias is not None else ", bias=False"
        options += f", padding_mode={self.padding_mode!r}" if self._border else ""
        return (
            f"{self._describe_geometry(self.padding)}{options}, input_dtype={self.input_dtype}, "
            f"calibrated={self.calibrated}"
        )
