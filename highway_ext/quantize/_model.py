"""What the result of `quantize_model` has besides all that the float model has."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn

from .._core import migrations
from .._core.operators import untraced
from .._core.stored import Versioned, stored_as
from ..int8._prepared import PreparedLayer
from ._plan import KEY, Plan, Summary, reporting_damage, version_of
from ._report import format_report


@stored_as("Planned")
class Planned(Versioned, nn.Module):
    """An int8 model. Its state dict has one entry more than its layers have: the plan.

    The plan holds the programs, and the scales of the layers that have no weights, and cannot
    change. So `load_state_dict` refuses another calibration, and so does a call after one has been
    copied or swapped in.
    """

    _plan_json: bytes = b""  # A slice of a Sequential has the model's class, but no plan.
    # The plan as the state dict shows it, under its key. It is made when it is first asked for.
    _quantization: Tensor | None = None
    _own: Tensor | None = None  # the same, unless another has been swapped in

    def report(self) -> str:
        """Says what was converted, at what cost, and why the rest was not.

        Returns:
            Tables of the 8-bit layers with their effects on the model's output, and of the float
            layers with the reasons. Then the share of the work in int8, and the error.

        Example:
            >>> from highway_ext import quantize_model
            >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU())
            >>> report = quantize_model(model, [torch.randn(4, 3, 16, 16)]).report()
            >>> "Multiply-adds in int8: 100.0%" in report
            True
        """
        text = self._plan_json
        if version_of("report", text) == migrations.QUANTIZED_VERSION:
            return format_report(Summary(**migrations.quantized_summary(text)))
        return format_report(Plan.from_json("report", text).summary)

    def _require_own_plan(self) -> None:
        shown = self._quantization
        # Compiled code can tell a swap, but cannot read the tensor.
        unread = torch.compiler.is_compiling() and shown is self._own
        if not (shown is None or unread or torch.compiler.is_exporting()):
            untraced(self._require_plan)("the quantized model", shown)

    def _require_plan(self, caller: str, shown: Any) -> None:
        if type(shown) is Tensor and _bytes_of(shown) == self._plan_json:
            return
        if json_in(caller, shown) != self._plan_json:
            raise ValueError(
                f"{caller}: the state dict is from another model or another calibration, so its "
                "layers and scales are not this one's. Use load_quantized(float_model, state_dict)."
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._quantization is None and self._plan_json:
            with torch.inference_mode(False):
                shown = torch.frombuffer(bytearray(self._plan_json), dtype=torch.uint8).clone()
            self._quantization = self._own = shown
        if self._quantization is not None:
            destination[prefix + KEY] = self._quantization
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in (KEY, "_own")}

    def _check_layers(self, state: Any, prefix: str, assign: bool) -> None:
        """Checks every layer before any is loaded, so that damaged state changes nothing."""
        for name, module in self.named_modules(prefix=prefix.removesuffix(".")):
            start = f"{name}." if name else ""
            if isinstance(module, PreparedLayer):
                if any(start + key in state for key in module._buffers):
                    module.state_after_loading(state, start, assign)
                continue
            for key, own in (module._parameters | module._buffers).items():
                stored = state.get(start + key, own)
                if own is not None and (shape := getattr(stored, "shape", None)) != own.shape:
                    raise RuntimeError(
                        f"load_state_dict: {start}{key} has shape {shape}, but {own.shape} is "
                        "expected"
                    )

    def _load_from_state_dict(
        self,
        state: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        if prefix + KEY in state:
            self._require_plan("load_state_dict", state[prefix + KEY])
        elif self._plan_json:
            missing.append(prefix + KEY)
        self._check_layers(state, prefix, metadata.get("assign_to_params_buffers", False))
        if prefix + KEY in state:
            self._quantization = self._own = None
        own = {key: value for key, value in state.items() if key != prefix + KEY}
        super()._load_from_state_dict(own, prefix, metadata, strict, missing, unexpected, errors)


def json_in(caller: str, entry: Any) -> bytes:
    """Returns the text of the plan in a state dict's entry."""
    with reporting_damage(caller):
        text: bytes = entry.cpu().numpy().tobytes()
    return text


def _bytes_of(tensor: Tensor) -> bytes:
    """Reads a CPU tensor's bytes without an operator, whose result torch.func would wrap."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.cpu().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
