"""A convolution whose int8 weights are prepared once."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core import torch_private
from .._core.arguments import Checks
from .._core.loader import native, require_support
from .._core.stored import FixedDtypes, are_tensors_unread, stored_as
from .._sites.protocol import OffersSites
from . import _arguments, _operators
from ._arguments import BYTES, FLOATS, Padding, Pair, Value, finite
from ._blocks import Block, Blocks, Names, are_plain
from ._operators import Call, Operands
from ._state import (
    DTYPES,
    FORMAT_VERSION,
    State,
    check_forms,
    check_version,
)

_Result = TypeVar("_Result")

# Besides the buffers, a block depends on these attributes.
_SETTINGS = ("stride", "dilation", "groups", "activation", "residual_last")


class PreparedLayer(OffersSites, FixedDtypes):
    """A convolution that keeps its filter in two forms: as buffers, and as a prepared block.

    The buffers suit any device, and are what is stored. The block holds the same weights and scales
    packed for the current device's kernel.

    The weight is int8 with zero point 0, `bias` is int32 in the sums' units, and `float_bias` is in
    the units of a float output. As in ONNX, a zero point is stored in the dtype of the tensor that
    it describes, so a state dict also says which of int8 and uint8 each tensor is.

    An activation other than ReLU and ReLU6 may have a `negative_slope`, and a `curve_gain` that
    multiplies its result, each with a value for every output channel. So may any activation if
    `residual_last`, which adds the residual after it.

    A call prepares the block again if the buffers may have changed. Building, moving and loading
    check every value on the host, and so wait for the GPU.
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
    # These are the buffers that `prepare` takes, in its order. None marks an argument left out.
    _sources: Names = ("weight", "bias", *_arguments.ALL_VALUES)
    _format_size = 1
    # The operator pads only with zeros. For another mode, F.pad first adds this border, which is
    # left, right, top and bottom.
    _border: tuple[int, int, int, int] | None = None
    padding_mode: Any = "zeros"
    residual_last = False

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
        residual_last: bool = False,
        negative_slope: Value | None = None,
        curve_gain: Value | None = None,
    ) -> None:
        super().__init__()
        self._caller = type(self).__name__
        check = Checks(self._caller)
        self.stride: Any = stride
        self._sides = _arguments.sides(check, padding)
        self.dilation: Any = dilation
        self.groups = check.integer("groups", groups)
        self.activation = _arguments.activation(check, activation)
        self.channels_last = check.flag("channels_last", channels_last)
        if check.flag("residual_last", residual_last):
            self.residual_last = True
        check.dtype("input_dtype", input_dtype)
        self._out_dtype = check.dtype("out_dtype", out_dtype)
        if residual_dtype is not None:
            check.dtype("residual_dtype", residual_dtype)
        self._residual_dtype = residual_dtype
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
        curve = {"negative_slope": negative_slope, "curve_gain": curve_gain}
        given |= {name: value for name, value in curve.items() if value is not None}
        dtypes = {
            "input_zero_point": input_dtype,
            "output_zero_point": out_dtype,
            "residual_zero_point": residual_dtype,
        }
        prepared = self._prepare_on_host(given, dtypes)

        self._weight_shape = list(weight.shape)
        for name, value in given.items():
            self.register_buffer(name, self._canonical(name, value, dtypes, weight.device))
        format = [FORMAT_VERSION] + [0] * (self._format_size - 1)
        self.register_buffer("format", torch.tensor(format, device=weight.device))
        self._blocks = self._new_blocks()
        self._settle(prepared)

    def _new_blocks(self) -> Blocks:
        return Blocks((*self._sources, "input_zero_point", "format", "float_bias"))

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype of the quantized input: int8 or uint8."""
        return self._dtype_of(self._buffers["input_zero_point"], None)

    @property
    def out_dtype(self) -> torch.dtype:
        """The output dtype that the block is prepared for. A float type serves for all three."""
        return self._dtype_of(self._buffers["output_zero_point"], self._out_dtype)

    @property
    def residual_dtype(self) -> torch.dtype | None:
        """The dtype of the residual that each call adds, or None if there is none."""
        return self._dtype_of(self._buffers["residual_zero_point"], self._residual_dtype)

    @staticmethod
    def _dtype_of(zero_point: Tensor | None, otherwise: Any) -> Any:
        return otherwise if zero_point is None else zero_point.dtype

    @property
    def prepared(self) -> Tensor | None:
        """The block that a call would use now. It is never stored."""
        return None if self.weight.is_meta else self._block().bytes

    def _dtypes(self, state: State) -> State:
        """Returns the dtypes of the tensors that the zero points describe."""
        declared = {"input": None, "output": self._out_dtype, "residual": self._residual_dtype}
        named = {f"{owner}_zero_point": dtype for owner, dtype in declared.items()}
        return {name: self._dtype_of(state[name], dtype) for name, dtype in named.items()}

    def _canonical(
        self, name: str, value: Any, dtypes: State, device: torch.device
    ) -> Tensor | None:
        """Returns the value as a buffer. It is a copy, since loading a state dict writes to it."""
        if value is None or (name in dtypes and dtypes[name] not in BYTES):
            return None
        tensor = _arguments.value_tensor(Checks(self._caller), name, value).detach()
        if name in ("weight_scale", *_arguments.CURVE_VALUES):
            tensor = tensor.flatten().expand(self._weight_shape[0])
        elif name in _arguments.VALUES:
            tensor = tensor.reshape(())
        dtype = (DTYPES | dtypes).get(name, torch.float32)
        return tensor.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _prepare(self, state: State, dtypes: State) -> Tensor:
        """Returns the block for `state`. The operator checks each value on that value's device."""
        check = Checks(self._caller)
        # The layer has no weight_zero_point, since its weights' zero point is 0.
        values = {n: state.get(n) for n in _arguments.ALL_VALUES if n in self._sources}
        require_support(f"{check.caller}: weight", state["weight"])
        return _operators.prepare(
            check.caller,
            state["weight"],
            state["bias"],
            self.stride,
            self.dilation,
            self.groups,
            dtypes["input_zero_point"],
            dtypes["residual_zero_point"],
            *_arguments.values(check, **values),
            dtypes["output_zero_point"],
            self.activation,
            self.residual_last,
        )

    def _prepare_on_host(self, state: State, dtypes: State) -> Tensor:
        """Returns the block for `state`, and raises an error for a bad value even on the GPU."""
        check = Checks(self._caller)
        values = {
            name: value.detach().cpu()
            for name, value in state.items()
            if name in _arguments.ALL_VALUES and isinstance(value, Tensor)
        }
        prepared = self._prepare(state | values, dtypes)
        if (float_bias := state["float_bias"]) is not None:
            if dtypes["output_zero_point"] in BYTES:
                expected = "a float type, to go with float_bias,"
                raise ValueError(check.complaint("out_dtype", self._out_dtype, expected))
            if float_bias.shape != state["weight"].shape[:1]:
                shape, expected = list(float_bias.shape), f"[{len(state['weight'])}]"
                raise ValueError(check.complaint("float_bias's shape", shape, expected))
        return prepared

    def _check_forms(self, state: State, prefix: str = "") -> None:
        check_forms(Checks(self._caller), state, self._weight_shape, self._format_size, prefix)

    def _check_values(self, state: State, prefix: str = "") -> None:
        """Checks the values that the operator does not check. It waits for the GPU."""
        check_version(self._caller, state["format"])

    def _assert_values(self, state: State) -> None:
        """Makes the checks of `_check_values` on the device, without waiting for it."""
        message = f"{self._caller}: format[0] must be {FORMAT_VERSION}: load a state dict"
        torch_private.assert_async(state["format"][0] == FORMAT_VERSION, message)

    def _block(self) -> Block:
        """Returns the block for the current buffers, and prepares it again if they have changed."""
        buffers = self._buffers  # Reading them as attributes takes a microsecond each.
        if not torch.compiler.is_compiling():
            blocks = self._blocks
            latest = blocks.latest
            if latest is not None and latest.watch.serves(buffers, blocks.names):
                return latest
            if are_plain(buffers):
                return self._renew(self._prepare_again, wait=False)
        # When compiled code runs, the operator finds the layer's block if that is current.
        self._check_forms(buffers)
        return Block(self._prepare(buffers, self._dtypes(buffers)))

    def _prepare_again(self) -> Tensor:
        state: State = self._buffers
        self._check_forms(state)
        (self._assert_values if state["format"].is_cuda else self._check_values)(state)
        return self._prepare(state, self._dtypes(state))

    def _renew(self, prepare: Callable[[], Tensor], wait: bool) -> Block:
        settings = native._Int8Settings(
            input_dtype=self.input_dtype,
            residual_dtype=self.residual_dtype,
            out_dtype=self.out_dtype,
            **{name: getattr(self, name) for name in _SETTINGS},
        )
        return self._blocks.renew(self._buffers, settings, prepare, wait)

    def _checked_block(self, state: State, prefix: str = "") -> Tensor:
        self._check_forms(state, prefix)
        self._check_values(state, prefix)
        return self._prepare_on_host(state, self._dtypes(state))

    def _settle(self, prepared: Tensor | None = None) -> None:
        """Renews the block and waits for it, so that any stream can use it.

        `prepared` is the block for the current buffers, if the caller has already made it.
        """
        if not are_plain(self._buffers):
            return self._blocks.forget()
        self._renew(
            lambda: self._checked_block(self._buffers) if prepared is None else prepared, wait=True
        )
        if self.weight.is_cuda:
            torch.cuda.current_stream(self.weight.device).synchronize()

    def _with_operands(
        self,
        receiver: Callable[..., _Result],
        input: Tensor,
        residual: Tensor | None,
        gain: Tensor | None,
        out_dtype: torch.dtype,
        channels_last: bool | None,
        block: Block | None = None,
    ) -> _Result:
        """Passes the arguments of one call to `receiver`, which is the operator or `Operands`."""
        return receiver(
            self._caller,
            input,
            (self._block() if block is None else block).bytes,
            residual,
            gain,
            self._buffers["float_bias"],
            self._weight_shape,
            self.stride,
            self._sides,
            self.dilation,
            self.groups,
            out_dtype,
            channels_last,
        )

    def _input_origin(self) -> Tensor | int:
        """Returns the input's zero point, without waiting for the GPU."""
        return self.input_zero_point

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("stride", "dilation"):
            value = tuple(_arguments.pair(Checks(self._caller), name, value))
        super().__setattr__(name, value)
        if name in (*_SETTINGS, "channels_last") and "_blocks" in vars(self):
            self._blocks.forget()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_empty = self.weight.is_meta
        super()._apply(fn, recurse)
        if was_empty:
            self.format.zero_()
        self._settle_if_sound()
        return self

    def _settle_if_sound(self) -> None:
        """Renews the block if the buffers are valid.

        A layer that is empty or damaged can still be moved and copied. Only its calls are refused.
        """
        latest = self._blocks.latest
        if latest is not None and latest.watch.serves(self._buffers, self._blocks.names):
            return
        self._blocks.forget()
        with suppress(TypeError, ValueError):
            self._settle()

    def __getstate__(self) -> State:
        return {name: value for name, value in super().__getstate__().items() if name != "_blocks"}

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state)
        self._blocks = self._new_blocks()
        if are_tensors_unread():
            return  # The first call checks the values and prepares the block.
        if not self.format.is_meta and self.format[0] != 0:
            check_version(self._caller, self.format)
        self._settle_if_sound()

    def state_after_loading(
        self, stored: State, prefix: str, assign: bool
    ) -> tuple[State, Tensor | None]:
        """Checks a state dict without loading it, so that a model can load all of it or none.

        Args:
            stored: the state dict.
            prefix: what the names of this layer's entries start with.
            assign: as in `load_state_dict`.

        Returns:
            The buffers that loading would give, and their block, or None if they hold no values.
        """
        check = Checks(self._caller)
        state: State = dict(self._buffers)
        for name in [name for name in state if prefix + name in stored]:
            if state[name] is None:
                raise ValueError(
                    f"{check.caller}: the state dict has {prefix}{name}, but this layer has none"
                )
            state[name] = check.tensor(prefix + name, stored[prefix + name])
        if prefix + "format" in stored and not state["format"].is_meta:
            check_version(self._caller, state["format"])  # Another version may have other forms.
        self._check_forms(state, prefix)
        device = (state["weight"] if assign else self.weight).device
        if device.type == "meta" or not are_plain(state):
            return state, None
        if (bias := state["float_bias"]) is not None:
            finite(check, prefix + "float_bias", bias)
        moved = {name: t if t is None else t.to(device) for name, t in state.items()}
        return state, self._checked_block(moved, prefix)

    def _load_from_state_dict(
        self, stored: State, prefix: str, metadata: State, *reporting: Any
    ) -> None:
        """Loads all that `stored` has for the layer, or none of it."""
        if not any(prefix + name in stored for name in self._buffers):
            return super()._load_from_state_dict(stored, prefix, metadata, *reporting)
        assign = metadata.get("assign_to_params_buffers", False)
        state, prepared = self.state_after_loading(stored, prefix, assign)
        for name in self._dtypes(state):
            if state[name] is not None and state[name].dtype != getattr(self, name).dtype:
                setattr(self, name, getattr(self, name).view(state[name].dtype).detach())
        super()._load_from_state_dict(stored, prefix, metadata, *reporting)
        self._settle(prepared)

    def _describe_geometry(self, padding: object) -> str:
        outputs, inputs, *kernel_size = self._weight_shape
        return (
            f"{inputs * self.groups}, {outputs}, kernel_size={tuple(kernel_size)}, "
            f"stride={self.stride}, padding={padding!r}, dilation={self.dilation}, "
            f"groups={self.groups}"
        )


@stored_as("PreparedConv2d")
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
        # Reading the buffers directly is quicker than going through the dtype properties.
        buffers: State = self._buffers
        output, added = buffers["output_zero_point"], buffers["residual_zero_point"]
        if input.dtype != buffers["input_zero_point"].dtype:
            self._require("input's dtype", input.dtype, self.input_dtype)
        if out_dtype is None:
            out_dtype = self._out_dtype if output is None else output.dtype
        else:
            self._require("out_dtype", out_dtype, self.out_dtype)
        residual_dtype = None if residual is None else residual.dtype
        if residual_dtype != (self._residual_dtype if added is None else added.dtype):
            self._require("residual's dtype", residual_dtype, self.residual_dtype)
        layout = self.channels_last or None
        if self._must_offer_call():
            operands = self._with_operands(Operands, input, residual, gain, out_dtype, layout)
            return self._offer_call(Call(operands, buffers["weight"], buffers["weight_scale"]))
        convolve = _operators.convolver(input, residual)
        return self._with_operands(convolve, input, residual, gain, out_dtype, layout)

    def _require(self, name: str, found: object, prepared_for: torch.dtype | None) -> None:
        if found != prepared_for and not (found in FLOATS and prepared_for in FLOATS):
            raise TypeError(Checks(self._caller).complaint(name, found, str(prepared_for)))

    def extra_repr(self) -> str:
        fused = f", residual={self.residual_dtype}" if self.residual_dtype else ""
        fused += f", activation={self.activation!r}" if self.activation else ""
        geometry = self._describe_geometry("same" if self._sides is None else tuple(self._sides))
        return f"{geometry}, {self.input_dtype} to {self.out_dtype}{fused}"
