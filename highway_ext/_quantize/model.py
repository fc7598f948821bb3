"""The module that `quantize_model` and `load_quantized` return."""

from typing import Any

from torch import nn

from .plan import KEY, Plan
from .report import format_report


class QuantizedModel(nn.Module):
    """Adds the plan to the converted model's state dict.

    It shares the body's tables of children and tensors, so that their names gain no prefix.
    """

    def __init__(self, body: nn.Module, plan: Plan) -> None:
        super().__init__()
        for table in "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set":
            vars(self)[table] = vars(body)[table]
        vars(self).update(_body=body.eval(), _plan=plan)
        self.eval()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self._body(*inputs, **named)  # type: ignore[operator]

    def report(self) -> str:
        """Two tables: the 8-bit layers with their errors, and the float layers with the reasons."""
        return format_report(vars(self)["_plan"])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + KEY] = vars(self)["_plan"].to_tensor()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *others: Any
    ) -> None:
        if prefix + KEY not in state:
            missing.append(prefix + KEY)
        elif not _same(
            Plan.from_tensor("load_state_dict", state[prefix + KEY]), vars(self)["_plan"]
        ):
            raise ValueError(
                "load_state_dict: the state dict is from another model or another calibration, so "
                "its layers and scales are not this one's. Use load_quantized(float_model, "
                "state_dict)."
            )
        own = {key: value for key, value in state.items() if key != prefix + KEY}
        super()._load_from_state_dict(own, prefix, metadata, strict, missing, *others)


def _same(first: Plan, second: Plan) -> bool:
    return first.to_tensor().equal(second.to_tensor())
