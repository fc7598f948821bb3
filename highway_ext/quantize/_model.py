"""The module that `quantize_model` and `load_quantized` return."""

import ctypes
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.operators import untraced
from .._core.stored import Versioned, stored_as
from .._graph.marks import Wrapper
from ..int8._prepared import PreparedLayer
from ._plan import KEY, Plan
from ._report import format_report


@stored_as("QuantizedModel")
class QuantizedModel(Versioned, Wrapper):
    """Adds the plan to the converted model's state dict.

    It shares the body's tables of children and tensors, so that their names gain no prefix.

    The plan holds the scales of the layers that have no weights, and cannot change. So a call is
    refused if another has been copied or swapped in, along with weights that would not suit them.
    """

    # The plan as the state dict shows it, under its key. It is made when it is first asked for.
    _quantization: Tensor | None = None
    _own: Tensor | None = None  # the same, unless another has been swapped in

    def __init__(self, body: nn.Module, plan: Plan) -> None:
        super().__init__()
        for table in "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set":
            vars(self)[table] = vars(body)[table]
        vars(self).update(_body=body.eval(), _plan=plan)
        self.eval()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        shown = self._quantization
        # Compiled code can tell a swap, but cannot read the tensor.
        unread = torch.compiler.is_compiling() and shown is self._own
        if not (shown is None or unread or torch.compiler.is_exporting()):
            untraced(self._require_plan)("QuantizedModel", shown)
        return self._body(*inputs, **named)  # type: ignore[operator]

    def report(self) -> str:
        """Two tables: the 8-bit layers with their errors, and the float layers with the reasons."""
        return format_report(vars(self)["_plan"])

    def _traced_body(self) -> nn.Module:
        body: nn.Module = vars(self)["_body"]
        return body

    @cached_property
    def _plan_bytes(self) -> bytes:
        with torch_private.without_transforms():
            return _bytes_of(vars(self)["_plan"].to_tensor())

    def _require_plan(self, caller: str, shown: Any) -> None:
        if type(shown) is Tensor and _bytes_of(shown) == self._plan_bytes:
            return
        if _bytes_of(Plan.from_tensor(caller, shown).to_tensor()) != self._plan_bytes:
            raise ValueError(
                f"{caller}: the state dict is from another model or another calibration, so its "
                "layers and scales are not this one's. Use load_quantized(float_model, state_dict)."
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._quantization is None:
            with torch.inference_mode(False):
                self._quantization = self._own = vars(self)["_plan"].to_tensor()
            self._plan_bytes = _bytes_of(self._own)  # now, so that no call has to
        destination[prefix + KEY] = self._quantization
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def __getstate__(self) -> dict[str, Any]:
        derived = KEY, "_own", "_plan_bytes"
        return {
            name: value for name, value in super().__getstate__().items() if name not in derived
        }

    def _check_layers(self, state: Any, prefix: str, assign: bool) -> None:
        """Before any is loaded, so that damaged state leaves the whole model as it was."""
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
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *others: Any
    ) -> None:
        if prefix + KEY in state:
            self._require_plan("load_state_dict", state[prefix + KEY])
        else:
            missing.append(prefix + KEY)
        self._check_layers(state, prefix, metadata.get("assign_to_params_buffers", False))
        if prefix + KEY in state:
            self._quantization = self._own = None
        own = {key: value for key, value in state.items() if key != prefix + KEY}
        super()._load_from_state_dict(own, prefix, metadata, strict, missing, *others)


def _bytes_of(tensor: Tensor) -> bytes:
    """Without an operator, in the usual case: torch.func would wrap its result."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.cpu().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
