"""A convolution whose int8 weights are prepared once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import Checks
from .._conv.places import Places
from .._conv.taps import Tappable
from .._loader import require_support
from .._stored import FixedDtypes, require_version
from . import arguments, operators, strikes
from .arguments import BYTES, FLOATS, Padding, Pair, Value

FORMAT_VERSION = 1

State = dict[str, Any]


class PreparedLayer(Tappable, FixedDtypes):
    """Keeps a filter in buffers that suit any device, and beside them the block for this one.

    The weight is int8 with zero point 0, `bias` is int32 in the sums' units, and `float_bias` is in
    the units of a float output. As in ONNX, a zero point is stored in the dtype of the tensor that
    it describes, so a state dict also says which of int8 and uint8 each tensor is.

    Building, moving and loading check every value, and so wait for the GPU.
    """

    weight: Tensor
    bias: Tensor | None
    float_bias: Tensor | None
    weight_scale: Tensor  # [out_channels]
    input_scale: Tensor
    input_zero_point: Tensor
    output_scale: Tensor | None
    output_zero_point: Tensor | None
    residual_scale: Tensor | None
    residual_zero_point: Tensor | None
    format: Tensor  # the stored format's version, and then whatever a subclass adds
    prepared: Tensor | None  # never stored; None until there are values to prepare
    # The operator pads with zeros alone. This is what F.pad adds beforehand, in its order.
    _border: tuple[int, int, int, int] | None = None
    padding_mode: Any = "zeros"

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Pair = 1,
        padding: Padding = 0,
        dilation: Pair = 1,
        groups: int = 1,
        *,
        input_dtype: torch.dtype,
        input_scale: Value,
        input_zero_point: Value = 0,
        weight_scale: Value,
        output_scale: Value | None = None,
        output_zero_point: Value = 0,
        out_dtype: torch.dtype,
        activation: str | None = None,
        residual_dtype: torch.dtype | None = None,
        residual_scale: Value | None = None,
        residual_zero_point: Value = 0,
        float_bias: Tensor | None = None,
        channels_last: bool = True,
    ) -> None:
        super().__init__()
        self._caller = type(self).__name__
        check = Checks(self._caller)
        self.stride = tuple(arguments.pair(check, "stride", stride))
        self._sides = arguments.sides(check, padding)
        self.dilation = tuple(arguments.pair(check, "dilation", dilation))
        self.groups = check.integer("groups", groups)
        self.activation = arguments.activation(check, activation)
        self.channels_last = check.flag("channels_last", channels_last)
        self.input_dtype = check.dtype("input_dtype", input_dtype)
        self.out_dtype = check.dtype("out_dtype", out_dtype)
        if residual_dtype is not None:
            check.dtype("residual_dtype", residual_dtype)
        self.residual_dtype = residual_dtype
        given: State = {
            "weight": check.tensor("weight", weight),
            "bias": check.optional_tensor("bias", bias),
            "float_bias": check.optional_tensor("float_bias", float_bias),
            "weight_scale": weight_scale,
            "input_scale": input_scale,
            "input_zero_point": input_zero_point,
            "output_scale": output_scale,
            "output_zero_point": output_zero_point,
            "residual_scale": residual_scale,
            "residual_zero_point": residual_zero_point,
        }
        prepared = self._prepare(given, self._dtypes())

        self._weight_shape = list(weight.shape)
        for name, value in given.items():
            self.register_buffer(name, self._canonical(name, value, weight.device))
        self.register_buffer("format", torch.tensor([FORMAT_VERSION], device=weight.device))
        self.register_buffer("prepared", prepared, persistent=False)

    def _dtypes(self) -> State:
        """The dtypes of the tensors that the zero points describe."""
        return {
            "input_zero_point": self.input_dtype,
            "output_zero_point": self.out_dtype,
            "residual_zero_point": self.residual_dtype,
        }

    def _canonical(self, name: str, value: Any, device: torch.device) -> Tensor | None:
        """A copy, since loading a state dict writes into it."""
        dtype = self._dtypes().get(name, {"weight": torch.int8, "bias": torch.int32}.get(name))
        if value is None or (name.endswith("zero_point") and dtype not in BYTES):
            return None
        tensor = arguments.value_tensor(Checks(self._caller), name, value).detach()
        if name == "weight_scale":
            tensor = tensor.flatten().expand(self._weight_shape[0])
        elif name in arguments.VALUES:
            tensor = tensor.reshape(())
        dtype = dtype or torch.float32
        return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _prepare(self, state: State, dtypes: State) -> Tensor:
        """Checks the values in `state`, and returns their block. It changes nothing."""
        check = Checks(self._caller)
        weight, float_bias = state["weight"], state["float_bias"]
        require_support(f"{check.caller}: weight", weight)
        # The operator can check only what is on the host.
        values = [state.get(name) for name in arguments.VALUES]
        values = [value.detach().cpu() if isinstance(value, Tensor) else value for value in values]
        prepared = operators.prepare(
            check.caller,
            weight,
            state["bias"],
            self.stride,
            self.dilation,
            self.groups,
            dtypes["input_zero_point"],
            dtypes["residual_zero_point"],
            *arguments.values(check, *values),
            dtypes["output_zero_point"],
            self.activation,
        )
        if float_bias is not None:
            if dtypes["output_zero_point"] in BYTES:
                expected = "a float type, to go with float_bias,"
                raise ValueError(check.complaint("out_dtype", self.out_dtype, expected))
            if float_bias.shape != weight.shape[:1]:
                shape, expected = list(float_bias.shape), f"[{len(weight)}]"
                raise ValueError(check.complaint("float_bias's shape", shape, expected))
        return prepared

    def _arguments(
        self,
        input: Tensor,
        residual: Tensor | None,
        gain: Tensor | None,
        out_dtype: torch.dtype,
        channels_last: bool | None,
    ) -> tuple[Any, ...]:
        """What `operators.convolve` takes."""
        buffers = self._buffers  # Reading them as attributes takes a microsecond each.
        if buffers["prepared"] is None:
            raise RuntimeError(f"{self._caller} has no weights yet: load a state dict first")
        return (
            self._caller,
            input,
            buffers["prepared"],
            residual,
            gain,
            buffers["float_bias"],
            self._weight_shape,
            self.stride,
            self._sides,
            self.dilation,
            self.groups,
            out_dtype,
            channels_last,
        )

    def _input_origin(self) -> Tensor | int:
        """The input's zero point, without waiting for the GPU."""
        return self.input_zero_point

    def _foreseen_places(self) -> Places:
        widest = self.out_dtype if self.out_dtype in BYTES else torch.float32
        return strikes.places_of(self, (None, None), (None, None), widest, None)

    def _refresh(self) -> None:
        empty = self.weight.is_meta
        self.prepared = None if empty else self._prepare(self._buffers, self._dtypes())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self.weight.device
        super()._apply(fn, recurse)
        if self.weight.device != before and self.prepared is not None:
            self._refresh()
        return self

    def __getstate__(self) -> State:
        state = super().__getstate__()
        buffers = self._buffers | {"prepared": None}
        return state | {"_buffers": buffers, "was_prepared": self.prepared is not None}

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        if vars(self).pop("was_prepared"):
            self._check_format(self.format)
            self._refresh()

    def _check_format(self, stored: Tensor) -> None:
        version = stored.flatten()[:1].tolist()
        require_version(self._caller, version[0] if version else None, FORMAT_VERSION)

    def _checked_state(self, stored: State, prefix: str) -> State:
        """The entries that belong to this layer, if they are of the right kinds."""
        check = Checks(self._caller)
        if prefix + "format" in stored:
            self._check_format(check.tensor(prefix + "format", stored[prefix + "format"]))
        state = dict.fromkeys(self._buffers.keys() - {"prepared"})
        for name in sorted(state):
            key, own = prefix + name, self._buffers[name]
            if (own is None) == (key in stored):
                found, expected = ("has", "has none") if own is None else ("lacks", "needs it")
                raise ValueError(
                    f"{check.caller}: the state dict {found} {key}, but this layer {expected}"
                )
            if own is None:
                continue
            tensor = state[name] = check.tensor(key, stored[key])
            dtypes = BYTES if name.endswith("zero_point") else (own.dtype,)
            if tensor.dtype not in dtypes:
                expected = " or ".join(map(str, dtypes))
                raise TypeError(check.complaint(f"{key}'s dtype", tensor.dtype, expected))
            if tensor.shape != own.shape:
                shape, expected = list(tensor.shape), str(list(own.shape))
                raise ValueError(check.complaint(f"{key}'s shape", shape, expected))
        return state

    def _load_from_state_dict(
        self, stored: State, prefix: str, metadata: State, *others: Any
    ) -> None:
        """Loads all of the layer or none of it."""
        if not any(prefix + name in stored for name in self._buffers):
            return super()._load_from_state_dict(stored, prefix, metadata, *others)
        state = self._checked_state(stored, prefix)
        assign = metadata.get("assign_to_params_buffers", False)
        device = (state["weight"] if assign else self.weight).device
        if device.type == "meta":
            return super()._load_from_state_dict(stored, prefix, metadata, *others)
        state = {
            name: value if value is None else value.to(device) for name, value in state.items()
        }
        dtypes = {
            name: dtype if state[name] is None else state[name].dtype
            for name, dtype in self._dtypes().items()
        }
        prepared = self._prepare(state, dtypes)

        self.input_dtype, self.out_dtype, self.residual_dtype = dtypes.values()
        for name in dtypes:
            if state[name] is not None:
                setattr(self, name, getattr(self, name).view(state[name].dtype))
        super()._load_from_state_dict(stored, prefix, metadata, *others)
        # In place, as the other buffers are loaded, so that a CUDA graph sees the new weights.
        if self.prepared is None or assign:
            self.prepared = prepared
        else:
            self.prepared.copy_(prepared)

    def _describe_geometry(self, padding: object) -> str:
        outputs, inputs, *kernel_size = self._weight_shape
        return (
            f"{inputs * self.groups}, {outputs}, kernel_size={tuple(kernel_size)}, "
            f"stride={self.stride}, padding={padding!r}, dilation={self.dilation}, "
            f"groups={self.groups}"
        )


class PreparedConv2d(PreparedLayer):
    """`quantized_conv2d` with fixed weights, scales and zero points.

    The output is channels-last, or with `channels_last=False` laid out as the input is. Where
    `out_dtype` or `residual_dtype` is a float type, a call may use any of the three. `gain` is a
    float32 tensor of one element that multiplies the input's scale, for a float output alone.
    """

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        gain: Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        out_dtype = out_dtype or self.out_dtype
        self._require("input's dtype", input.dtype, self.input_dtype)
        self._require("out_dtype", out_dtype, self.out_dtype)
        residual_dtype = None if residual is None else residual.dtype
        self._require("residual's dtype", residual_dtype, self.residual_dtype)
        layout = self.channels_last or None
        others = self._arguments(input, residual, gain, out_dtype, layout)
        return operators.convolve(*others) if self._tap is None else strikes.strike(self, others)

    def _require(self, name: str, found: object, prepared_for: torch.dtype | None) -> None:
        if found != prepared_for and not (found in FLOATS and prepared_for in FLOATS):
            raise TypeError(Checks(self._caller).complaint(name, found, str(prepared_for)))

    def extra_repr(self) -> str:
        fused = f", residual={self.residual_dtype}" if self.residual_dtype else ""
        fused += f", activation={self.activation!r}" if self.activation else ""
        geometry = self._describe_geometry("same" if self._sides is None else tuple(self._sides))
        return f"{geometry}, {self.input_dtype} to {self.out_dtype}{fused}"
