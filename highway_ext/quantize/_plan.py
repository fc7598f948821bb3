"""Every decision that converting a model makes, in the form that is stored with its weights.

A plan holds the graphs themselves. Loading never records a model, recognises a layer or chooses a
scale, so a checkpoint does not change when the quantizer learns more.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from .._core.stored import require_version
from ..int8._activations import is_curve
from ..int8._layers import Encoding
from ._graphs.graph import Graph
from ._graphs.templates import from_plain, to_plain

FORMAT_VERSION = 2
KEY = "_quantization"  # in the state dict


@dataclass
class Step:
    """The float `nodes` that one 8-bit layer replaces. It runs at the place of the first.

    With the option "tokens", its tensors have their channels last, whatever their rank.
    """

    kind: str  # that of its rule
    nodes: list[int]
    inputs: list[int]  # A convolution's second input is its residual.
    options: dict[str, Any] = field(default_factory=dict)  # templates
    activation: str | None = None
    writes_float: bool = False
    name: str = ""  # If it has weights, this is the path of its module.
    replaces: bool = False  # whether that module takes the place of a float one

    @property
    def output(self) -> int:
        return self.nodes[-1]

    @property
    def outputs(self) -> list[int]:
        """A split has several, which are not nodes."""
        return [*self.options.get("parts", self.nodes[-1:])]

    @property
    def has_tokens(self) -> bool:
        return "tokens" in self.options

    @property
    def is_curved(self) -> bool:
        """Whether its activation is applied to real values, and not as the output's bounds."""
        return is_curve(self.activation) or "residual_last" in self.options


@dataclass
class RegionPlan:
    """The plan for one recorded module.

    An 8-bit tensor that has gains holds its float values times a gain for each channel. `gains`
    says which tensors have the same ones. The layers that read or write them hold their values.
    """

    graph: Graph
    steps: list[Step]
    encodings: dict[int, Encoding] = field(default_factory=dict)
    gains: dict[int, int] = field(default_factory=dict)

    def byte_outputs(self) -> set[int]:
        return {n for step in self.steps if not step.writes_float for n in step.outputs}

    def tokens(self) -> set[int]:
        """Returns the steps' tensors whose channels are their last dimension."""
        return {n for s in self.steps if s.has_tokens for n in (*s.inputs, s.output)}


@dataclass
class Summary:
    """What the report says."""

    # Each 8-bit layer's name, work, output and effect, which is None if it has no weights.
    converted: list[list[Any]] = field(default_factory=list)
    left_float: list[list[str]] = field(default_factory=list)  # name, class or function, reason
    closed: list[list[str]] = field(default_factory=list)  # the same, of modules that run Python
    error: float = 0.0
    # The multiply-adds in int8 and in all, of layers with weights, and then of convolutions alone.
    multiply_adds: list[int] | None = None
    crossings: list[int] | None = None  # from float, and to float


@dataclass
class Plan:
    """The plan for a whole model."""

    regions: list[RegionPlan]
    layers: dict[str, Any]  # describes the float model's layers, by path
    wrapped: bool  # whether the model was a lone layer, and was put in a Sequential
    responses: dict[str, list[float]] = field(default_factory=dict)  # also describe its layers
    summary: Summary = field(default_factory=Summary)

    def to_json(self) -> bytes:
        regions = [
            {
                "graph": region.graph.to_plain(),
                "steps": [to_plain(vars(step)) for step in region.steps],
                "encodings": [to_plain((n, *each)) for n, each in region.encodings.items()],
                "gains": list(region.gains.items()),
            }
            for region in self.regions
        ]
        stored = vars(self) | {"regions": regions, "summary": asdict(self.summary)}
        return json.dumps({"version": FORMAT_VERSION} | stored, separators=(",", ":")).encode()

    @staticmethod
    def from_json(caller: str, text: bytes) -> "Plan":
        require_version(f"{caller}: the state dict", version_of(caller, text), FORMAT_VERSION)
        with reporting_damage(caller, ValueError):
            stored = json.loads(text)
            regions = [_region_from(region) for region in stored["regions"]]
            rest = (stored[name] for name in ("layers", "wrapped", "responses"))
            return Plan(regions, *rest, Summary(**stored["summary"]))  # type: ignore[call-arg]


def version_of(caller: str, text: bytes) -> Any:
    with reporting_damage(caller, ValueError):
        return json.loads(text)["version"]


def _region_from(stored: dict[str, Any]) -> RegionPlan:
    return RegionPlan(
        Graph.from_plain(stored["graph"]),
        [Step(**step) for step in from_plain(stored["steps"])],
        {number: Encoding(*each) for number, *each in from_plain(stored["encodings"])},
        dict(stored["gains"]),
    )


@contextmanager
def reporting_damage(caller: str, *also: type[Exception]) -> Iterator[None]:
    """Turns the errors that a malformed plan causes into one that says so."""
    errors: tuple[type[Exception], ...] = (AttributeError, LookupError, StopIteration, TypeError)
    try:
        yield
    except (*errors, *also) as error:
        raise ValueError(f"{caller}: the state dict's {KEY!r} is damaged") from error
