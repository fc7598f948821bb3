"""Every decision that converting a model makes, in a form that can be stored with its weights.

Nodes are named by their positions in their region's graph.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._core.stored import require_version, stored_as
from ..int8._layers import Encoding

FORMAT_VERSION = 1
KEY = "_quantization"  # in the state dict

WEIGHTED = ("conv", "linear")
# These move or pick values, so their output is encoded as their input is.
TRANSPARENT = ("max_pool", "upsample", "pad", "flatten")


@stored_as("Step")
@dataclass
class Step:
    """One 8-bit layer. It does the work of `nodes`, at the place of the first."""

    kind: str
    nodes: list[int]
    inputs: list[int]  # a convolution's second is its residual
    activation: str | None = None
    writes_float: bool = False
    name: str = ""  # of its module, within the region
    error: float = 0.0  # relative to its float output, given float inputs

    @property
    def output(self) -> int:
        return self.nodes[-1]

    @property
    def byte_inputs(self) -> list[int]:
        """The inputs that must be 8-bit. A residual may be either."""
        return self.inputs[:1] if self.kind == "conv" else self.inputs


@stored_as("RegionPlan")
@dataclass
class RegionPlan:
    path: str
    arity: int
    description: list[str]
    steps: list[Step]
    channels_last: list[int]  # the steps' outputs that were so in the float model
    encodings: dict[int, Encoding] = field(default_factory=dict)

    def byte_outputs(self) -> set[int]:
        return {step.output for step in self.steps if not step.writes_float}

    def operands(self, step: Step) -> list[tuple[int, bool]]:
        """Each input, and whether it is read as 8-bit. `x + conv(x)` may read x both ways."""
        written = self.byte_outputs()
        required = len(step.byte_inputs)
        return [(n, place < required or n in written) for place, n in enumerate(step.inputs)]


@stored_as("Plan")
@dataclass
class Plan:
    regions: list[RegionPlan]
    closed: list[str]  # the modules that tracing does not enter
    left_float: list[list[str]]  # name, class or function, and reason
    error: float = 0.0  # of the whole model's output

    def to_tensor(self) -> Tensor:
        stored = {"version": FORMAT_VERSION, **asdict(self)}
        text = json.dumps(stored, default=lambda dtype: str(dtype).removeprefix("torch."))
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()

    @staticmethod
    def from_tensor(caller: str, tensor: Any) -> "Plan":
        try:
            stored = json.loads(tensor.cpu().numpy().tobytes())
            version = stored.pop("version")
            if version == FORMAT_VERSION:
                plan = Plan(**stored | {"regions": [*map(_region_from, stored["regions"])]})
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{caller}: the state dict's {KEY!r} is damaged") from error
        require_version(f"{caller}: the state dict", version, FORMAT_VERSION)
        return plan


def _region_from(stored: dict[str, Any]) -> RegionPlan:
    steps = [Step(**step) for step in stored["steps"]]
    encodings = {
        int(node): Encoding(scale, zero_point, {"int8": torch.int8, "uint8": torch.uint8}[dtype])
        for node, (scale, zero_point, dtype) in stored["encodings"].items()
    }
    return replace(RegionPlan(**stored), steps=steps, encodings=encodings)
