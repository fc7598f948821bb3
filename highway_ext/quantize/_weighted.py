"""The 8-bit layer that has weights, and how it is made from a step."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.stored import stored_as
from ..int8._activations import activated
from ..int8._operators import same_sides
from ..int8._prepared import PreparedConv2d
from . import _onnx
from ._calibration import Statistics
from ._graphs.code import Miss
from ._plan import RegionPlan, Step
from ._planning import Recogniser
from ._weights import Weights, for_each_filter, for_each_input, rounded
from .rules import RULES


@stored_as("QuantizedLayer")
class QuantizedLayer(PreparedConv2d):
    """An int8 convolution in a quantized model. Programs call it with 8-bit tensors.

    If it has replaced a float layer, the model's own Python may call it with floats. It then runs
    its own program, if it has one. Otherwise it computes what the float layer did, in floats, with
    the rounded weights: `unfolding` has the inverse of the gain that was folded into each filter,
    and the shift.
    """

    _program: Any = None
    _replaced: Any = None  # the float layer without its tensors, and the step's kind and options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The program calls this layer again, and hooks are to see that call alone.
        if self._program is not None and _holds_floats(args, kwargs):
            output = self._program(self, args, kwargs)
            if not isinstance(output, Miss):
                return output
        return super().__call__(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._replaced is None or not _holds_floats(args, kwargs):
            return super().forward(*args, **kwargs)
        shell, kind, options = self._replaced
        dtype = (*args, *kwargs.values())[0].dtype
        rule: Any = RULES[kind]
        inverse, shift = self.unfolding
        filters = self.weight * (self.weight_scale * inverse).view(-1, 1, 1, 1)
        bias = (self.get_buffer("bias") * self.weight_scale * self.input_scale - shift) * inverse
        if (gain := self._buffers.get("input_gain")) is not None:
            filters = filters * for_each_input(gain, filters)
        weight, bias = (each.to(dtype) for each in rule.float_weights(options, filters, bias))
        twin: Any = object.__new__(type(shell))
        vars(twin).update(vars(shell), weight=weight, bias=bias)
        output = twin.forward(*args, **kwargs)
        self._decline_call("the model's Python has called it with a float tensor", output)
        return output

    def in_onnx(
        self, x: Tensor, residual: Tensor | None = None, *, out_dtype: Any = None
    ) -> Tensor:
        state: Any = self._buffers
        encoding = state["input_scale"], state["input_zero_point"]
        x = _onnx.dequantized(x, *encoding)
        zeros = torch.zeros_like(state["bias"], dtype=torch.int8)
        weight = _onnx.dequantized(state["weight"], state["weight_scale"], zeros)
        bias = _onnx.dequantized(state["bias"], state["weight_scale"] * state["input_scale"])
        top, left, bottom, right = self._sides or same_sides(self._weight_shape[2:], self.dilation)
        if (top, left) != (bottom, right):
            padded, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
            x = _onnx.dequantized(_onnx.quantized(padded, *encoding), *encoding)
        output = F.conv2d(x, weight, bias, self.stride, (top, left), self.dilation, self.groups)
        if residual is not None and state["residual_scale"] is not None:
            encoding = state["residual_scale"], state["residual_zero_point"]
            residual = _onnx.dequantized(residual, *encoding)
        if residual is not None and not self.residual_last:
            output = output + residual
        output = activated(output, self.activation, state.get("negative_slope"))
        if "curve_gain" in state:
            output = output * state["curve_gain"].view(-1, 1, 1)
        if residual is not None and self.residual_last:
            output = output + residual
        if state["output_scale"] is None:
            return output.to(out_dtype)
        return _onnx.quantized(output, state["output_scale"], state["output_zero_point"])

    def __getattr__(self, name: str) -> Any:
        """It has the float layer's settings too, such as `out_channels`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or self._replaced is None:
                raise
            return getattr(self._replaced[0], name)

    def replace(self, module: nn.Module, step: Step) -> None:
        """Turns `module` itself into this layer, since the model may also hold it in a list."""
        shell = object.__new__(type(module))
        vars(shell).update(vars(module), _parameters={}, _buffers={})
        self._replaced = shell, step.kind, step.options
        module.__class__, module.__dict__ = type(self), vars(self)


def _holds_floats(args: Any, kwargs: Any) -> bool:
    first = args[0] if args else next(iter(kwargs.values()), None)
    return isinstance(first, Tensor) and first.is_floating_point()


def blank_tensors(plan: RegionPlan, step: Step, device: torch.device) -> Any:
    """Returns what `rounded_tensors` does, for a state dict to fill."""
    weights, forms = Weights.blank(step.options["filters"], device), plan.graph.forms
    shapes = {
        name: (forms[number].shape[1], 1, 1)
        for name, number in (("input_gain", step.inputs[0]), ("output_gain", step.output))
        if number in plan.gains
    }
    extras = {name: torch.ones(shape, device=device) for name, shape in shapes.items()}
    if step.replaces:
        extras["unfolding"] = torch.ones(2, len(weights.weight), device=device)
    if step.activation == "prelu":
        extras["negative_slope"] = torch.ones(len(weights.weight), device=device)
    return weights, extras


def rounded_tensors(
    recogniser: Recogniser,
    step: Step,
    input_scale: float,
    statistics: Statistics,
    gains: dict[int, Tensor],
) -> tuple[Weights, dict[str, Tensor]]:
    """Returns a step's 8-bit weights, and the further buffers of its layer."""
    own, *fused = (recogniser.operation(recogniser.nodes[number]) for number in step.nodes)
    rule: Any = RULES[step.kind]
    filters = rule.filters(step.options, own.constants["weight"]).double()
    bias = for_each_filter(0 if own.constants["bias"] is None else own.constants["bias"], filters)
    scalings = [each.constants for each in fused if each.kind == "scaling"]
    extras = {}
    if step.output in gains:
        scalings += [] if step.is_curved else [{"gain": gains[step.output], "shift": 0}]
        extras["output_gain"] = gains[step.output].view(-1, 1, 1)
    for each in fused:
        if each.activation == "prelu":
            extras["negative_slope"] = for_each_filter(
                each.constants["negative_slope"], filters
            ).float()
    folded, shifted = for_each_filter(1, filters), for_each_filter(0, filters)
    for scaling in scalings:
        gain, shift = (for_each_filter(scaling[name], filters) for name in ("gain", "shift"))
        folded, shifted = folded * gain, shifted * gain + shift
    bias = bias * folded + shifted
    filters, means = filters * folded.view(-1, 1, 1, 1), statistics.channel_means()
    if (input_gain := gains.get(step.inputs[0])) is not None:
        filters, means = filters / for_each_input(input_gain, filters), means * input_gain
        extras["input_gain"] = input_gain.view(-1, 1, 1)
    if step.replaces:
        extras["unfolding"] = torch.stack([(1 / folded).float().nan_to_num(0, 0, 0), shifted])
    rounding: Any = Tensor.round
    if covariance := statistics.covariances.get(step.nodes[0]):
        rounding = partial(covariance.rounded, input_gain=input_gain)
    return rounded(filters, bias, input_scale, means, rounding), extras


def layer_of(
    plan: RegionPlan, step: Step, weights: Weights, extras: dict[str, Tensor]
) -> QuantizedLayer:
    source, rule = plan.encodings[step.inputs[0]], RULES[step.kind]
    options: dict[str, Any] = rule.geometry(step) | {"out_dtype": torch.float32}  # type: ignore[attr-defined]
    if not step.writes_float:
        names = "output_scale", "output_zero_point", "out_dtype"
        options |= zip(names, plan.encodings[step.output], strict=True)
    for residual in step.inputs[1:]:
        options["residual_dtype"] = torch.float32
        if residual in plan.byte_outputs():
            names = "residual_scale", "residual_zero_point", "residual_dtype"
            options |= zip(names, plan.encodings[residual], strict=True)
    extras = dict(extras)
    options["negative_slope"] = extras.pop("negative_slope", step.options.get("negative_slope"))
    if step.is_curved and "output_gain" in extras:
        options["curve_gain"] = for_each_filter(extras["output_gain"], weights.weight).float()
    layer = QuantizedLayer(
        weights.weight,
        weights.bias,
        input_dtype=source.dtype,
        input_scale=source.scale,
        input_zero_point=source.zero_point,
        weight_scale=weights.scale,
        activation=step.activation,
        residual_last="residual_last" in step.options,
        **options,
    )
    for name, tensor in extras.items():
        layer.register_buffer(name, tensor.to(torch.float32, copy=True))
    return layer.eval()
