"""Opens quantized models of format version 1, as state dicts and as pickles.

Version 1 stored one line of text for each node of a float graph, in the terms of that release's
recogniser, and stored neither the 8-bit layers' options nor their wiring. So a copy of that
recogniser is frozen here. It reads descriptions, the plain data of `_graph/description.py`.
"""

import importlib
import json
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

from torch import nn

from .._core.models import copy_of

QUANTIZED_VERSION = 1

# The recogniser


class _Operation(NamedTuple):
    kind: str
    inputs: list[Any]
    options: dict[str, Any]


class _NotRecognised(Exception):
    pass


def _need(condition: object) -> None:
    if not condition:
        raise _NotRecognised


def _has(plain: Any, key: str) -> bool:
    return isinstance(plain, dict) and key in plain


def _number(plain: Any) -> Any:
    return plain["value"] if _has(plain, "value") else plain


def _items(plain: Any) -> Any:
    """Returns the items of a tuple or a list, and None for anything else."""
    return plain["list"] if _has(plain, "list") else plain if isinstance(plain, list) else None


def _nodes_in(plain: Any) -> list[int]:
    if _has(plain, "node"):
        return [plain["node"]]
    parts = plain["parts"] if _has(plain, "parts") else _items(plain) or []
    return [number for part in parts for number in _nodes_in(part)]


def _conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> _Operation:
    options = {"weight": weight, "bias": bias, "stride": stride, "padding": padding}
    options |= {"dilation": dilation, "groups": groups}
    _need(not _nodes_in(list(options.values())))
    return _Operation("conv", [input], options)


def _linear(input: Any, weight: Any, bias: Any = None) -> _Operation:
    _need(not _nodes_in([weight, bias]) and len(weight["shape"]) == 2)
    filters = {"shape": [*weight["shape"], 1, 1]}
    return _Operation("linear", [input], {"weight": filters, "bias": bias})


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = None,
    eps: Any = 1e-5,
) -> _Operation:
    tensors = {"mean": running_mean, "var": running_var, "weight": weight, "bias": bias}
    _need(running_mean is not None and not training and not _nodes_in(list(tensors.values())))
    return _Operation("batch_norm", [input], tensors | {"eps": eps})


def _clamp(input: Any, min: Any = None, max: Any = None) -> _Operation:
    _need(min == 0 and max in (None, 6))
    return _Operation("relu" if max is None else "relu6", [input], {})


def _add(input: Any, other: Any, *, alpha: Any = 1) -> _Operation:
    _need(_number(alpha) == 1)
    return _Operation("add", [input, other], {})


def _cat(tensors: Any, dim: Any = 0, *, axis: Any = None) -> _Operation:
    _need(_number(dim if axis is None else axis) in (1, -3) and _items(tensors) is not None)
    return _Operation("cat", _items(tensors), {})


def _window(kernel_size: Any, stride: Any, padding: Any) -> dict[str, Any]:
    stride = stride if stride and _items(stride) != [] else kernel_size
    return {"kernel_size": kernel_size, "stride": stride, "padding": padding}


def _max_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> _Operation:
    _need(not return_indices)
    options = _window(kernel_size, stride, padding) | {"dilation": dilation, "ceil_mode": ceil_mode}
    return _Operation("max_pool", [input], options)


def _avg_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> _Operation:
    options = _window(kernel_size, stride, padding) | {"ceil_mode": ceil_mode}
    options |= {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _Operation("avg_pool", [input], options)


def _mean(input: Any, dim: Any = None, keepdim: Any = False) -> _Operation:
    dims = _items(dim) or []
    _need(all(isinstance(d, int) for d in dims) and sorted(d % 4 for d in dims) == [2, 3])
    return _Operation("adaptive_pool", [input], {"size": 1, "keepdim": keepdim})


def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: Any = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: Any = False,
) -> _Operation:
    _need(mode in ("nearest", "nearest-exact"))
    sizes = {"size": size, "scale_factor": scale_factor, "recompute": bool(recompute_scale_factor)}
    return _Operation("upsample", [input], sizes | {"exact": mode != "nearest"})


def _pad(input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> _Operation:
    _need(mode == "constant" and _number(value) in (None, 0))
    return _Operation("pad", [input], {"sides": pad})


def _conv_layer(input: Any, padding_mode: str, **settings: Any) -> _Operation:
    _need(padding_mode == "zeros")
    return _conv(input, **settings)


_Reader = Callable[..., _Operation]

# Each reader, with the names of the functions of torch's and then of the methods that it read.
_SPELLINGS: list[tuple[_Reader, str, str]] = [
    (_conv, "conv2d", ""),
    (_linear, "linear", ""),
    (_batch_norm, "batch_norm", ""),
    (lambda input, inplace=False: _clamp(input, 0), "relu relu_", "relu relu_"),
    (lambda input, inplace=False: _clamp(input, 0, 6), "relu6", ""),
    (
        lambda input, min_val=-1, max_val=1, inplace=False: _clamp(input, min_val, max_val),
        "hardtanh hardtanh_",
        "",
    ),
    (_clamp, "clamp clip clamp_min", "clamp clamp_ clip clamp_min"),
    (_add, "add", "add add_"),
    (_cat, "cat concat concatenate", ""),
    (_max_pool, "max_pool2d", ""),
    (_avg_pool, "avg_pool2d", ""),
    (
        lambda input, output_size: _Operation("adaptive_pool", [input], {"size": output_size}),
        "adaptive_avg_pool2d",
        "",
    ),
    (_mean, "mean", "mean"),
    (_interpolate, "interpolate", ""),
    (_pad, "pad", ""),
    (
        lambda input, *sizes, **options: _Operation("flatten", [input], {}),
        "flatten reshape",
        "flatten reshape view",
    ),
]
_FUNCTIONS = {f"torch.{name}": read for read, names, _ in _SPELLINGS for name in names.split()}
_FUNCTIONS |= {"operator.add": _add, "operator.iadd": _add}
_METHODS = {name: read for read, _, names in _SPELLINGS for name in names.split()}
_LABELS = {f"operator.i{name}": name for name in ("add", "sub", "mul", "div")}

_NORM = _batch_norm, "running_mean running_var weight bias eps"
# Each class's reader, and the settings that it takes by name.
_CLASSES: dict[str, tuple[_Reader, str]] = {
    "torch.Conv2d": (_conv_layer, "padding_mode weight bias stride padding dilation groups"),
    "torch.Linear": (_linear, "weight bias"),
    "torch.BatchNorm2d": _NORM,
    "torch.SyncBatchNorm": _NORM,
    "torchvision.FrozenBatchNorm2d": _NORM,
    "timm.FrozenBatchNorm2d": _NORM,
    "torch.ReLU": (_FUNCTIONS["torch.relu"], ""),
    "torch.Hardtanh": (_FUNCTIONS["torch.hardtanh"], "min_val max_val"),
    "torch.MaxPool2d": (_max_pool, "kernel_size stride padding dilation ceil_mode return_indices"),
    "torch.AvgPool2d": (
        _avg_pool,
        "kernel_size stride padding ceil_mode count_include_pad divisor_override",
    ),
    "torch.AdaptiveAvgPool2d": (_FUNCTIONS["torch.adaptive_avg_pool2d"], "output_size"),
    "torch.Upsample": (_interpolate, "size scale_factor mode recompute_scale_factor"),
    "torch.ConstantPad2d": (
        lambda x, padding, value: _pad(x, padding, value=value),
        "padding value",
    ),
    "torch.Flatten": (_METHODS["flatten"], ""),
}


def _is_known(layer: dict[str, Any]) -> bool:
    """A subclass of a library's frozen batch norm was not known, though other subclasses were."""
    package, _, name = layer["computes"].partition(".")
    return layer["computes"] in _CLASSES and (package == "torch" or layer["class"] == name)


def _recognised(node: dict[str, Any], graph: list[dict[str, Any]]) -> _Operation | None:
    def resolved(plain: Any) -> Any:
        """Puts each stored tensor in the place of the node that fetches it."""
        if (items := _items(plain)) is not None:
            items = [resolved(item) for item in items]
            return items if isinstance(plain, list) else {"list": items}
        return graph[plain["node"]].get("value", plain) if _has(plain, "node") else plain

    arguments = resolved(node["args"])
    keywords = {name: resolved(value) for name, value in node["kwargs"].items()}
    try:
        if node["op"] == "call_module":
            _need(_is_known(node) and len(arguments) + len(keywords) == 1)
            read, names = _CLASSES[node["computes"]]
            settings = {name: node["settings"][name] for name in names.split()}
            operation = read(*arguments, *keywords.values(), **settings)
        else:
            table = _METHODS if node["op"] == "call_method" else _FUNCTIONS
            _need(node["target"] in table)
            operation = table[node["target"]](*arguments, **keywords)
    except (_NotRecognised, TypeError):
        return None
    return operation if all(_has(each, "node") for each in operation.inputs) else None


def _shown(plain: Any) -> str:
    if (items := _items(plain)) is not None:
        return f"({', '.join(map(_shown, items))})"
    if _has(plain, "node"):
        return f"%{plain['node']}"
    if _has(plain, "shape"):
        return "x".join(map(str, plain["shape"]))
    return str(plain["type"] if _has(plain, "type") else plain)


def _line_of(node: dict[str, Any], graph: list[dict[str, Any]]) -> str:
    """Returns the line of text that version 1 stored for a node."""
    op, target = node["op"], node["target"]
    if not op.startswith("call"):
        sources = ", ".join(f"%{number}" for number in dict.fromkeys(_nodes_in(node["args"])))
        return f"{target if op == 'get_attr' else op}({sources})"
    name = f"{target}: " if op == "call_module" else ""
    if (operation := _recognised(node, graph)) is None:
        label = node.get("class") or _LABELS.get(target) or target.removeprefix("torch.ops.")
        label = label if target.startswith("torch.ops.") else label.rpartition(".")[2]
        return f"{name}{label}{_shown(node['args'])}"
    options = [f"{key}={_shown(value)}" for key, value in operation.options.items()]
    return f"{name}{operation.kind}({', '.join([*map(_shown, operation.inputs), *options])})"


# State dicts


def complete_quantized_plan(
    plan: Any,
    model: nn.Module,
    describe_class: Callable[[nn.Module], dict[str, Any]],
    trace: Callable[..., Any],
    differing: Callable[..., Exception],
    wire: Callable[..., None],
) -> None:
    """Adds to a plan what version 2 stores, from a copy of the float model.

    `trace` gives a region of the model, `differing` the error for a line that does not match, and
    `wire` writes a region's layers and program.
    """

    def is_known(module: nn.Module) -> bool:
        return _is_known(describe_class(module))

    plan.wrapped = is_known(model)
    model = copy_of(nn.Sequential(model) if plan.wrapped else model)
    for part in plan.regions:
        region = trace(model, plan, part, is_known)
        graph = region.description()
        for found, stored in zip_longest(
            [_line_of(node, graph) for node in graph], part.description
        ):
            if found != stored:
                raise differing(part, found, stored)
        part.description, part.leaves = graph, region.leaves()
        heads: Any = {
            step.nodes[0]: _recognised(graph[step.nodes[0]], graph) for step in part.steps
        }
        wire(region, part, {number: operation.options for number, operation in heads.items()})


def plan_in_version_1(text: bytes) -> bytes:
    """Returns the bytes that version 1 would have stored for a plan of either version."""
    plan = json.loads(text)
    kept = "path", "arity", "description", "steps", "channels_last", "encodings"
    regions = [{name: region[name] for name in kept} for region in plan["regions"]]
    if plan["version"] != QUANTIZED_VERSION:
        for region in regions:
            graph = region["description"]
            region["description"] = [_line_of(node, graph) for node in graph]
    rest = {name: plan[name] for name in ("closed", "left_float", "error")}
    return json.dumps({"version": QUANTIZED_VERSION, "regions": regions, **rest}).encode()


def are_one_plan(first: bytes, second: bytes) -> bool:
    """Whether one is a plan of version 1, and the other says the same in either version."""
    versions = {json.loads(text)["version"] for text in (first, second)}
    return QUANTIZED_VERSION in versions and plan_in_version_1(first) == plan_in_version_1(second)


# Campaign files, whose digest of a model covers the plan in its state dict


def with_plans_in_version_1(model: nn.Module) -> nn.Module:
    """Returns the model, or a copy whose quantized parts have version 1's state dicts."""
    if not any("_plan_json" in vars(module) for module in model.modules()):
        return model
    twin = copy_of(model)
    for state in map(vars, twin.modules()):
        if "_plan_json" in state:
            state["_plan_json"] = plan_in_version_1(state["_plan_json"])
    return twin


# Pickles


class _Code:
    """A region's forward, which version 1 pickled as source."""

    def __init__(self, source: str, imports: dict[str, str], objects: dict[str, Any]) -> None:
        self._parts = source, imports, objects
        names = objects | {name: importlib.import_module(path) for name, path in imports.items()}
        exec(compile(source, "<quantized model>", "exec"), names)
        self.function = names["forward"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Code, self._parts


class _PlanPart:
    """Takes the attributes of a pickled Plan, RegionPlan or Step."""


# The classes that such a pickle names, by their names in `highway_ext.stored`.
PICKLED_CLASSES = {"Code": _Code, "Plan": _PlanPart, "RegionPlan": _PlanPart, "Step": _PlanPart}


def upgrade_unpickled(model: nn.Module) -> None:
    """A QuantizedModel held its plan as objects, and now holds it as JSON."""

    def plain(value: Any) -> Any:
        return vars(value) if isinstance(value, _PlanPart) else str(value).removeprefix("torch.")

    state = vars(model)
    if "_plan" in state:
        stored = {"version": QUANTIZED_VERSION, **vars(state.pop("_plan"))}
        state["_plan_json"] = json.dumps(stored, default=plain).encode()
