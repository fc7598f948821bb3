"""Every decision that converting a model makes, in the form that is stored with its weights.

A node is named by its position in its region's graph. Loading reads a region's `description` and
`leaves` to check the float model, and builds its `layers` and its `program`. It never recognises a
layer or plans a step, so it does not change when the quantizer learns more.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import torch

from .._core import migrations
from .._core.stored import require_version
from ..int8._layers import Encoding

FORMAT_VERSION = 2
KEY = "_quantization"  # in the state dict
FRONT_END = "fx"

WEIGHTED = ("conv", "linear")
# These move or pick values, so their output is encoded as their input is.
TRANSPARENT = ("max_pool", "upsample", "pad", "flatten")


class Operand(NamedTuple):
    node: int
    is_8_bit: bool


@dataclass
class Step:
    """The float `nodes` that one 8-bit layer replaces. It runs at the place of the first."""

    kind: str
    nodes: list[int]
    inputs: list[int]  # A convolution's second input is its residual.
    activation: str | None = None
    writes_float: bool = False
    name: str = ""  # of its module, within the region
    error: float = 0.0  # relative to its float output, given float inputs

    @property
    def output(self) -> int:
        return self.nodes[-1]

    @property
    def byte_inputs(self) -> list[int]:
        """The inputs that must be 8-bit. A residual may be either 8-bit or float."""
        return self.inputs[:1] if self.kind == "conv" else self.inputs


@dataclass
class LayerPlan:
    """All that is needed to build one 8-bit module, apart from the values of its weights."""

    kind: str
    node: int  # the first float node that it replaces, or the node whose value it converts
    inputs: list[Encoding | None]  # None stands for a float tensor.
    output: Encoding | None
    activation: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # its constructor's, in plain form


@dataclass
class Instruction:
    """One line of a converted region. `reads` holds the positions of earlier instructions.

    | op | what it does |
    | --- | --- |
    | "float" | runs the float graph's node `target`, with `reads` in place of the nodes it read |
    | "layer" | calls the 8-bit layer named `target`, with `options` as keywords |
    | "dtype" | gives a tensor's dtype |
    | "as_images", "flatten" | turn [batch, features] into images of one pixel, and back |
    | "contiguous" | lays a tensor out in row-major order |
    """

    op: str
    reads: list[int]
    target: Any = None
    options: dict[str, Any] = field(default_factory=dict)  # Here a node is an instruction.


@dataclass
class RegionPlan:
    """The plan for one traced module."""

    path: str
    arity: int  # the number of tensors that it is called with
    description: list[Any]  # of each node of its float graph
    steps: list[Step]
    channels_last: list[int]  # the steps' outputs that were channels-last in the float model
    encodings: dict[int, Encoding] = field(default_factory=dict)
    front_end: str = FRONT_END  # what made the graph, and must make it again to check a model
    leaves: list[str] = field(default_factory=list)  # the layers that tracing did not enter
    layers: dict[str, LayerPlan] = field(default_factory=dict)
    program: list[Instruction] = field(default_factory=list)

    def byte_outputs(self) -> set[int]:
        return {step.output for step in self.steps if not step.writes_float}

    def operands(self, step: Step) -> list[Operand]:
        """Says how a step reads each input. `x + conv(x)` may read x both as 8-bit and as float."""
        written, required = self.byte_outputs(), len(step.byte_inputs)
        return [Operand(n, place < required or n in written) for place, n in enumerate(step.inputs)]


@dataclass
class Plan:
    """The plan for a whole model."""

    regions: list[RegionPlan]
    closed: list[str]  # the modules that keep their own Python, and that no graph enters
    left_float: list[list[str]]  # each float layer's name, class or function, and reason
    error: float = 0.0  # of the whole model's output
    wrapped: bool = False  # whether the model was a lone layer, and was put in a Sequential
    version: int = FORMAT_VERSION

    def to_json(self) -> bytes:
        stored = {"version": self.version} | asdict(self)
        return json.dumps(stored, separators=(",", ":"), default=_dtype_name).encode()

    @staticmethod
    def from_json(caller: str, text: bytes) -> "Plan":
        with reporting_damage(caller, ValueError):
            stored = json.loads(text)
            version = stored["version"]
        if version != migrations.QUANTIZED_VERSION:
            require_version(f"{caller}: the state dict", version, FORMAT_VERSION)
        with reporting_damage(caller, ValueError):
            return Plan(**stored | {"regions": [*map(_region_from, stored["regions"])]})


@contextmanager
def reporting_damage(caller: str, *also: type[Exception]) -> Iterator[None]:
    """Turns the errors that a malformed plan causes into one that says so."""
    errors: tuple[type[Exception], ...] = (
        AttributeError,
        LookupError,
        StopIteration,
        TypeError,
        *also,
    )
    try:
        yield
    except errors as error:
        raise ValueError(f"{caller}: the state dict's {KEY!r} is damaged") from error


def _dtype_name(dtype: torch.dtype) -> str:
    return {torch.int8: "int8", torch.uint8: "uint8"}[dtype]


def _encoding_from(stored: list[Any]) -> Encoding:
    scale, zero_point, dtype = stored
    return Encoding(
        float(scale), int(zero_point), {"int8": torch.int8, "uint8": torch.uint8}[dtype]
    )


def _layer_from(stored: dict[str, Any]) -> LayerPlan:
    encodings = [*stored["inputs"], stored["output"]]
    *inputs, output = (None if each is None else _encoding_from(each) for each in encodings)
    return replace(LayerPlan(**stored), inputs=inputs, output=output)


def _region_from(stored: dict[str, Any]) -> RegionPlan:
    return replace(
        RegionPlan(**stored),
        steps=[Step(**step) for step in stored["steps"]],
        encodings={int(node): _encoding_from(each) for node, each in stored["encodings"].items()},
        layers={name: _layer_from(layer) for name, layer in stored.get("layers", {}).items()},
        program=[Instruction(**instruction) for instruction in stored.get("program", [])],
    )
