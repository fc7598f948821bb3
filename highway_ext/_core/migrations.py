"""Opens what the first release stored. No other code exists for the sake of the past.

It works on plain data and knows today's classes by their public paths alone, so it imports no
family. Its parts are the paths that pickles name, the hooks that they hold, their state, histogram
matching's references, campaigns' results files, and quantized models. "Version 1" is always
that release's format.
"""

import dataclasses
import importlib
import json
import math
import operator
import os
import pkgutil
import sys
import zlib
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from itertools import zip_longest
from statistics import NormalDist
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

from . import torch_private
from .models import copy_of, device_of

State = dict[str, Any]


def _stored(name: str) -> Any:
    return pkgutil.resolve_name(f"highway_ext.stored:{name}")


# Pickles: the private paths

# Whatever a pickle names in these modules is now in `_REPLACED`, or else in one of `_HOMES`, under
# its own name or the one that `_RENAMED` gives.
_MOVED = (
    *("_conv.faults", "_conv.functions", "_conv.gradients", "_conv.instrument", "_conv.linear"),
    *("_conv.module", "_conv.subclasses", "_histogram.functions", "_histogram.modules"),
    *("_int8.functions", "_int8.layers", "_int8.module", "_int8.prepared", "lstm._module"),
    *("_quantize.functions", "_quantize.in_place", "_quantize.layers", "_quantize.model"),
    *("_quantize.plan", "_quantize.program", "faults._passes"),
    *("faults._campaign.campaign", "faults._campaign.rates", "faults._campaign.rows"),
    *("faults._campaign.statistics", "faults._protections.checksums", "faults._protections.ranges"),
)
# A pickled Campaign also names these, for its plan and for working parts that are made again.
_GONE = (
    *("_conv.sites", "_quantize.tracing", "faults._table", "faults._campaign.draws"),
    *("faults._campaign.full_passes", "faults._campaign.outcomes", "faults._campaign.plan"),
    *("faults._campaign.space", "faults._sweep.boxes", "faults._sweep.graph"),
    *("faults._sweep.runner", "faults._sweep.steps"),
)
_HOMES = "highway_ext.stored", "highway_ext.faults", "highway_ext"
_RENAMED = {"_new_instance": "new_instrumented_layer", "_Code": "Code"}


def _moved(name: str) -> Any:
    if name in _REPLACED:
        return _REPLACED[name]
    for home in _HOMES:
        found = getattr(importlib.import_module(home), _RENAMED.get(name, name), None)
        if callable(found) and not name.startswith("__"):
            return found
    raise AttributeError(name)


class _Attributes:
    """Stands in for any class of `_GONE`. It keeps the pickled attributes, and does nothing."""

    def __init__(self, *_: Any) -> None:
        pass


def _gone(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return int if name == "Site" else _Attributes


class _OldModules:
    """Imports the old modules and their packages. Python asks it after the real files."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if any(f"highway_ext.{old}.".startswith(f"{name}.") for old in (*_MOVED, *_GONE)):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        is_gone = module.__name__.removeprefix("highway_ext.") in _GONE
        vars(module)["__getattr__"] = _gone if is_gone else _moved


sys.meta_path.append(_OldModules())  # type: ignore[arg-type]


# Pickles: the hooks


def _own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A model that was pickled inside an `inject` block has this as its forward."""
    return type(module).forward(module, *args, **kwargs)


class _Bounds:
    """The forward hook of `restrict_ranges`, which held the bounds as two numbers.

    An instrumented layer exchanges it for buffers when it is unpickled. Other layers keep it.
    """

    _clamps_each_value = True  # A campaign may apply it to patches of the output.

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return output
        most = torch.finfo(output.dtype).max
        low, high = (min(max(bound, -most), most) for bound in (self.low, self.high))
        return output.nan_to_num().clamp_(low, high)


class _AlarmHooks:
    """A model from `add_checksums` marked each pass with two hooks, which were these methods."""

    def __init__(self) -> None:
        self.alarms = _stored("Alarms")()

    def begin(self, *_: Any) -> None:
        self.alarms.begin()

    def end(self, *_: Any) -> None:
        self.alarms.end()


def _checksum(hooks: _AlarmHooks, tolerance: float) -> Any:
    return _stored("Checksum")(hooks.alarms, tolerance)


_REPLACED: State = {"_own_forward": _own_forward, "Alarms": _AlarmHooks, "Checksum": _checksum}
# A model keeps these after it is loaded, so they need names in `highway_ext.stored` to be saved by.
KEPT: State = {"own_forward": _own_forward, "Bounds": _Bounds, "AlarmHooks": _AlarmHooks}


# Pickles: the state, which had no version


def _of_lstm(lstm: Any) -> None:
    for option in "variational_dropout", "mask_output":
        vars(lstm).setdefault(option, False)


def _of_stanza_layer(layer: Any) -> None:
    if type(layer.lstm) is nn.Module:
        layer.lstm.__class__ = pkgutil.resolve_name("highway_ext.stored:StanzaCells")


def _of_int8_layer(layer: Any) -> None:
    """It held the block's empty place, and beside the buffers what they already say."""
    state = vars(layer)
    if "was_prepared" not in state:
        return
    state["_buffers"].pop("prepared", None)
    state["_non_persistent_buffers_set"] = set()
    state["_out_dtype"], state["_residual_dtype"] = state["out_dtype"], state["residual_dtype"]
    for name in "was_prepared", "input_dtype", "out_dtype", "residual_dtype", "calibrated":
        state.pop(name, None)


def _of_instrumented_layer(layer: Any) -> None:
    """The bounds of `restrict_ranges` were in its hook, and are now the layer's buffers."""
    hooks = layer._forward_hooks
    for key, hook in hooks.items():
        if isinstance(hook, _Bounds):
            dtype = next((p.dtype for p in layer.parameters()), torch.float32)
            device = device_of(layer, torch.device("cpu"))
            bounds = _stored("BufferBounds")(hook.low, hook.high)
            bounds.add_buffers(layer, dtype, device)
            bounds.handle = RemovableHandle.__new__(RemovableHandle)
            bounds.handle.__setstate__((hooks, key))
            hooks[key] = bounds


def _of_matching_module(module: Any) -> None:
    """It had fewer options. Its `dim` counts as given, since it may have been."""
    vars(module).update(nodata=None, empty="error", dtype=None, dim_is_default=False)


def _of_rates(rates: Any) -> None:
    """No trial could crash. The new rate gets an interval of the same confidence as the others."""
    known, trials = rates.harmful, rates.trials
    end = known.high if known.count < trials else known.low
    # Wilson's interval ends where the observed share is z standard errors away.
    z_squared = trials * (known.value - end) ** 2 / (end * (1 - end))
    high = z_squared / (trials + z_squared)
    vars(rates)["crashed"] = dataclasses.replace(known, count=0, low=0.0, high=high)


_UPGRADES: dict[str, Callable[[Any], None]] = {
    "highway_ext:HighwayLSTM": _of_lstm,
    "highway_ext:HistogramLoss": _of_matching_module,
    "highway_ext:HistogramMatching": _of_matching_module,
    "highway_ext:InstrumentableConv2d": _of_instrumented_layer,
    "highway_ext:InstrumentableLinear": _of_instrumented_layer,
    "highway_ext:Int8Conv2d": _of_int8_layer,
    "highway_ext.faults:Rates": _of_rates,
    "highway_ext.stored:PreparedConv2d": _of_int8_layer,
    "highway_ext.stored:StanzaLayer": _of_stanza_layer,
}


def upgrade(unpickled: object) -> None:
    """Brings an object whose pickle had no version up to date, in place."""
    for kind in type(unpickled).__mro__:
        if step := _UPGRADES.get(f"{kind.__module__}:{kind.__qualname__}"):
            step(unpickled)


# Histogram matching: version 1 did not record the dtype of a reference's samples. Version 2 had no
# counts of 16-bit values and no lists, and all that it could hold means the same in version 3.

_SORTED, _BINNED, _LEVELS = _FORMS = range(3)


def _sample_dtype(table: Tensor, summary: Tensor, form: int) -> torch.dtype:
    """Guesses it from the values. Samples that are all whole numbers are taken for integers."""
    if table.is_meta:
        return table.dtype
    if form == _LEVELS:
        return torch.int8 if (summary < 0).any() else torch.uint8
    if form == _SORTED and not table.frac().nan_to_num(0).any():
        return torch.int32
    return table.dtype


def matching_reference(state: State) -> State:
    """Returns the state of a pickled Histogram or PreparedReference, brought up to date."""
    if state.get("version") == 2:
        return state | {"version": 3}
    if state.get("version") != 1:
        return state
    dtype = torch.float64
    if "counts" not in state:
        dtype = _sample_dtype(state["_table"], state["_summary"], state["_form"])
    return state | {"version": 3, "_dtype": dtype, "_nodata": None, "_trusted": True}


def matching_format(
    table: Tensor, summary: Tensor, format: Tensor, encode: Callable[..., Tensor]
) -> Tensor:
    """Returns a matching module's `format` buffer, brought up to date. It was `[1, form]`."""
    if format.shape != (2,):
        return format
    version, form = (1, _SORTED) if format.is_meta else format.tolist()
    if version != 1 or form not in _FORMS:
        return format
    return encode(int(form), _sample_dtype(table, summary, form), format.device)


def matching_version(format: Tensor) -> Tensor:
    """Returns a `format` buffer of version 2 as one of version 3."""
    if format.is_meta or format.dim() != 1 or format[:1].tolist() != [2]:
        return format
    return torch.cat([format[:1] + 1, format[1:]])


# Campaigns: in version 1, a weight or bias fault lasted for one call, and rows were in frames

_ROW_BYTES, _FRAME_BYTES = 9, 12


def campaign_header(stored: State) -> State:
    """Returns a results file's header, as JSON, brought up to date."""
    if "lasting" not in stored["plan"]:
        stored = stored | {"plan": stored["plan"] | {"lasting": []}, "class_dim": 1, "version": 1}
    if "has_accuracy" in stored:
        return stored
    # Until version 3 there was no metric, and labels were always classes.
    found = stored["fingerprints"] | {"metric_definition": None}
    return stored | {"fingerprints": found, "has_accuracy": found["labels"] is not None}


def campaign_frames(
    header: State, file: int, offset: int, frame_at: Callable[[int, int], tuple[bytes | None, int]]
) -> Iterator[State]:
    """Yields the fields of a record for each sound frame of rows. Resuming adds records after them.

    Frames do not number their rows, so none can be placed after one whose length is lost.
    """
    first = 0
    while header.get("version") == 1:
        payload, end = frame_at(file, offset)
        if end == offset:
            return
        rows = range(first, first + (end - offset - _FRAME_BYTES) // _ROW_BYTES)
        if payload is not None:
            checksum = zlib.crc32(os.pread(file, end - offset, offset))
            place = {"start": offset, "end": end, "checksum": checksum}
            yield {"rows": rows, "are_suspects": False, **place}
        first, offset = rows.stop, end


def _repeats_a_weight(plan: State) -> bool:
    """Whether a weight or bias that takes faults is read by more than one call."""
    layers = [plan["targets"][number]["layer"] for number in plan["layers"]]
    is_repeated = len(set(layers)) < len(layers) and bool({"weight", "bias"} & {*plan["sites"]})
    return is_repeated or any("tied" in target for target in plan["lasting"])


def campaign_harmless_differences(first: State, second: State) -> set[str]:
    """Returns the entries in which two headers may differ and still draw the same faults."""
    plans = first["plan"], second["plan"]
    is_mixed = (first["version"] == 1) != (second["version"] == 1)
    is_harmless = is_mixed and not any(map(_repeats_a_weight, plans))
    return {"lasting"} if is_harmless else set()


def campaign_notes(header: State) -> list[str]:
    """Returns what the reader of a file's results must be told about its version."""
    if header["version"] == 1 and _repeats_a_weight(header["plan"]):
        return ["In this file of version 1, a weight or bias fault lasts for one call."]
    return []


def _are_as_calibrated(bounds: Any, layer: nn.Module) -> bool:
    now = torch.stack([layer.get_buffer("range_low"), layer.get_buffer("range_high")]).cpu()
    first = torch.tensor([bounds.low, bounds.high], dtype=torch.float64, device="cpu").nan_to_num()
    return now.equal(first.to(now.dtype)) or now.equal(first.float().to(now.dtype))


def _with_bounds_in_hooks(model: nn.Module) -> nn.Module:
    """Returns the model as version 1 fingerprinted it. Changed bounds stay in their buffers."""
    kind = _stored("BufferBounds")
    if not any(isinstance(h, kind) for m in model.modules() for h in m._forward_hooks.values()):
        return model
    twin = copy_of(model)
    for layer in twin.modules():
        for key, hook in layer._forward_hooks.items():
            if isinstance(hook, kind) and _are_as_calibrated(hook, layer):
                layer._forward_hooks[key] = _Bounds(hook.low, hook.high)
                del layer.range_low, layer.range_high
    return twin


def _checksum_constants(checksum: Any, call: Any, output: Tensor) -> list[Tensor]:
    expected, slack, constants = checksum._remembered_filters(call, output.dtype)
    channels, runs = output.shape[-3], len(expected)
    run = max(run for run in range(1, 17) if channels % run == 0)
    ones, (bias, floor, narrowing) = slack.new_ones(channels // run, run, 1, 1), constants.split(1)
    signs = slack.new_ones(1, runs + len(ones), 1, 1)
    signs[:, runs:] = -1
    return [expected, ones, signs, bias, slack[None], floor, narrowing.repeat(1, len(ones), 1, 1)]


def _check_by_convolutions(checksum: Any, call: Any, output: Tensor) -> None:
    """Runs the operations by which version 1 checked a layer, since its fingerprint has them."""
    if not call.weight.numel():
        return
    known = vars(checksum).setdefault("_constants", {})  # They are made before the recorded pass.
    if output.dtype not in known:
        known[output.dtype] = _checksum_constants(checksum, call, output)
    expected, ones, signs, bias, slack, floor, narrowing = known[output.dtype]
    conv, runs = torch.ops.highway_ext.conv2d.default, len(expected)
    window, pointwise = (call.stride, call.padding, call.dilation), ((1,), (0,), (1,))
    with torch.no_grad(), torch.autocast(output.device.type, enabled=False):
        input, found = call.input.to(output.dtype).to(ones.dtype), output.to(ones.dtype)
        if input.dim() == 3:
            input, found = input[None], found[None]
        of_input = conv(input, expected, None, *window, runs)
        both = torch.cat([of_input, conv(found, ones, None, *pointwise, len(ones))], 1)
        excess = conv(both, signs, bias, *pointwise, 1).abs_()
        peaks = torch.linalg.vector_norm(input.unflatten(1, (runs, -1)), math.inf, 2)
        excess -= conv(peaks, slack, floor, *window, 1)
        if output.dtype != ones.dtype:
            sizes = conv(found.abs_(), ones, None, *pointwise, len(ones))
            excess -= conv(sizes, narrowing, None, *pointwise, 1)
        excess.amax((1, 2, 3))


def _with_checksums_by_convolutions(model: nn.Module) -> nn.Module:
    kind = _stored("Checksum")

    def checksums_in(root: nn.Module) -> list[Any]:
        return [c for m in root.modules() if isinstance(c := vars(m).get("_checksum"), kind)]

    twin = copy_of(model) if checksums_in(model) else model
    for checksum in checksums_in(twin):
        checksum.__class__ = type("Checksum", (kind,), {"__call__": _check_by_convolutions})
    return twin


class EarlierCampaign(NamedTuple):
    """Says what version 1 would have stored for a campaign, so that its files can be resumed."""

    model: nn.Module
    first_targets: list[Any]  # the calls that the first input makes; version 1 surveyed no other
    plan_of: Callable[..., Any]  # the campaign's planner, with its options filled in
    fingerprints_of: Callable[[nn.Module], dict[str, str]]

    def plan(self) -> Any:
        """Version 1 knew a layer by its first name alone, and gave each call weights of its own.

        It struck only the layers that run on our kernels, where they were called on a batch.
        """
        targets = [
            target
            for target in self.first_targets
            if not target.is_stored
            and hasattr(self.model.get_submodule(target.layer), "_offer_call")
        ]
        return self.plan_of(targets, aliases={}, lasting_of=lambda calls, site: [])

    def header(self, todays: Any, stored: Any) -> Any:
        """Returns the header that the campaign has in the version of the `stored` one."""
        if stored.version != 1:
            return todays
        model = _with_checksums_by_convolutions(_with_bounds_in_hooks(self.model))
        found = todays.fingerprints | self.fingerprints_of(model)
        return dataclasses.replace(todays, fingerprints=found, plan=self.plan(), version=1)


# Campaigns: a pickle held the plan and the working parts, where it now holds the arguments

_SITES = "weight", "bias", "input", "output", "accumulator", "input_operand", "weight_operand"


def _population(plan: Any, name: str) -> int:
    """Counts the faults that the site of that name can take, over all images."""
    site, size = _SITES.index(name), 0
    for target in (plan.targets[number] for number in plan.layers):
        if site in target.shapes:
            steps = max(target.steps, 1) if site >= _SITES.index("accumulator") else 1
            bits = sum(bit < target.widths[site] for bit in plan.bits)
            size += math.prod(target.shapes[site]) * steps * math.comb(bits, plan.bits_per_fault)
    return size * plan.images


def _size_option(plan: Any) -> State:
    """Returns a `samples` or a `margin` that gives each site the planned number of trials."""
    most = max(plan.samples)
    sites = [(n, _population(plan, site)) for n, site in zip(plan.samples, plan.sites, strict=True)]
    if all(count in (most, population) for count, population in sites):
        return {"samples": most}
    # Solving `sample_size` for the trials that an endless population would need gives a range.
    low = max((n - 1) * (size - 1) / (size - n + 1) for n, size in sites)
    high = min(n * (size - 1) / (size - n) for n, size in sites if n < size)
    z = -NormalDist().inv_cdf((1 - plan.confidence) / 2)
    return {"margin": z / 2 / math.sqrt((low + high) / 2)}


def campaign_pickle(state: State) -> State:
    """Returns the state of a pickled Campaign, brought up to date."""
    if "version" in state:
        return state
    plan, runner = state["_plan"], vars(state["_runner"])
    scores = next(t for t in torch_private.tree_leaves(state["_clean"]) if isinstance(t, Tensor))
    needs_dim = scores.is_floating_point() and scores.dim() == 3 and scores.shape[1] > 1
    has_every_layer = len(plan.layers) == len(plan.targets)
    arguments = {
        **{n: state[f"_{n}"] for n in ("model", "inputs", "critical", "shard", "progress")},
        **{n: getattr(plan, n) for n in ("sites", "seed", "kind", "confidence", "bit_error_rate")},
        **_size_option(plan),
        "labels": state["_labels"],
        "layers": None if has_every_layer else [plan.targets[n].layer for n in plan.layers],
        "bits": plan.bits or None,
        "bits_per_fault": plan.bits_per_fault or 1,
        "value": None if plan.value is None else float.fromhex(plan.value),
        "class_dim": 1 if needs_dim else None,
        "shortcuts": "steps" in runner,
        "batch_size": runner.get("batch_size") or runner["_batch_size"],
    }
    return {"version": 2, "arguments": arguments, "autocast": state["_autocast"]}


# Quantized models: the recogniser
#
# Version 1 stored one line of text for each node of a float graph, in the terms of that release's
# recogniser, and stored neither the 8-bit layers' options nor their wiring. So a copy of that
# recogniser is frozen here. It reads descriptions of the nodes, in which a tuple is `[...]`, a list
# `{"list": [...]}`, a node `{"node": its position}` and a tensor `{"shape": [...]}`.

QUANTIZED_VERSION = 1
# A name from one of these packages is prefixed with it.
_PACKAGES = {"_operator": "operator"} | {name: name for name in ("torch", "torchvision", "timm")}


def _plain(value: Any, numbers: dict[fx.Node, int]) -> Any:
    if value is None or isinstance(value, (int, float, str)):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, fx.Node):
        return {"node": numbers[value]}
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        return {"shape": list(value.shape)}
    if isinstance(value, (tuple, list)):
        items = [_plain(item, numbers) for item in value]
        return items if isinstance(value, tuple) else {"list": items}
    plain: State = {"type": type(value).__name__}
    if isinstance(value, (np.integer, np.floating, np.bool_)):
        plain["value"] = value.item()
    elif isinstance(value, slice):
        plain["parts"] = _plain((value.start, value.stop, value.step), numbers)
    elif isinstance(value, dict):
        plain["parts"] = _plain(tuple(value.items()), numbers)
    return plain


def _from_plain(plain: Any, node_at: Callable[[int], Any]) -> Any:
    if (items := _items(plain)) is not None:
        return (tuple if isinstance(plain, list) else list)(_from_plain(i, node_at) for i in items)
    return node_at(plain["node"]) if _has(plain, "node") else _number(plain)


def _name_of(named: Any) -> str:
    name = getattr(named, "__name__", type(named).__name__)
    module = getattr(named, "__module__", None) or ""
    if module == "highway_ext.stored":  # an augmented assignment
        return f"operator.i{name}"
    if module.startswith("torch._ops"):
        return f"torch.ops.{name}"
    package = _PACKAGES.get(module.partition(".")[0])
    return f"{package}.{name}" if package else name


def _described_class(module: nn.Module) -> State:
    """Names the module's own class, and the most basic public class that has the same forward."""
    computing: type = type(module)
    for base in type(module).__mro__:
        if issubclass(base, nn.Module) and not base.__name__.startswith("_"):
            computing = base
        if "forward" in vars(base) or "_conv_forward" in vars(base):
            break
    return {"class": type(module).__name__, "computes": _name_of(computing)}


def _attribute(root: nn.Module, path: Any) -> Any:
    owner, _, name = path.rpartition(".")
    return getattr(root.get_submodule(owner), name)


def _described(node: fx.Node, root: nn.Module, numbers: dict[fx.Node, int]) -> State:
    described = {
        "op": node.op,
        "target": node.target if isinstance(node.target, str) else _name_of(node.target),
        "args": _plain(tuple(node.args), numbers),
        "kwargs": {name: _plain(value, numbers) for name, value in node.kwargs.items()},
    }
    if node.op == "get_attr":
        described["value"] = _plain(_attribute(root, node.target), numbers)
    elif node.op == "call_module":
        layer = _attribute(root, node.target)
        described |= _described_class(layer)
        names = _CLASSES[described["computes"]][1].split() if _is_known(described) else []
        described["settings"] = {name: _plain(getattr(layer, name), {}) for name in names}
    return described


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


# Quantized models: state dicts
#
# Each converted region was replaced by a module that ran its torch.fx graph.

_LAYERS = {"requantize": "Requantize", "cat": "Cat", "max_pool": "MaxPool", "avg_pool": "AvgPool"}
_LAYERS |= {"adaptive_pool": "AdaptiveAvgPool", "upsample": "Upsample", "pad": "Pad"}
_BYTES = {"int8": torch.int8, "uint8": torch.uint8}


class _Program(nn.Module):
    """`attributes` holds the modules and tensors that the graph names, by their paths."""

    _code: Any

    def __init__(self, graph: fx.Graph, attributes: State) -> None:
        super().__init__()
        for node in graph.nodes:
            # fx writes a number as its repr, which for NumPy's names a module that the code lacks.
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda x: x.item() if isinstance(x, np.generic) else x
            )
            if node.op in ("call_module", "get_attr"):
                self._place(node.target, attributes)
        code = graph.python_code("self")
        imports = {k: v.__name__ for k, v in code.globals.items() if isinstance(v, ModuleType)}
        objects = {k: v for k, v in code.globals.items() if k not in imports}
        self._code = _Code(code.src, imports, objects)

    def _place(self, path: str, attributes: State) -> None:
        owner: Any = self
        names = path.split(".")
        for depth, name in enumerate(names, 1):
            value = attributes.get(".".join(names[:depth]), nn.Module())
            if isinstance(value, nn.Module):
                if name not in owner._modules:
                    owner.add_module(name, value)
                owner = owner._modules[name]
            elif hasattr(owner, name):
                return
            elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                owner.register_buffer(name, value)
            else:
                setattr(owner, name, value)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self._code.function(self, *inputs, **named)


class _Rewriter:
    """Rewrites a region's graph around its steps. A value may exist as floats, bytes, or both."""

    def __init__(self, module: nn.Module, graph: fx.Graph, part: State) -> None:
        self.module, self.part, self.nodes = module, part, list(graph.nodes)
        self.numbers = {node: number for number, node in enumerate(self.nodes)}
        self.described = [_described(node, module, self.numbers) for node in self.nodes]
        self.encodings = {
            int(number): _stored("Encoding")(float(scale), int(zero_point), _BYTES[dtype])
            for number, (scale, zero_point, dtype) in part["encodings"].items()
        }
        self.written = {step["nodes"][-1] for step in part["steps"] if not step["writes_float"]}
        self.graph, self.attributes = fx.Graph(), State()
        self.floats, self.bytes, self.shapes, self.dtypes = (dict[Any, Any]() for _ in range(4))

    def program(self) -> _Program:
        lines = [_line_of(node, self.described) for node in self.described]
        for found, stored in zip_longest(lines, self.part["description"]):
            if found != stored:
                within = f"in {self.part['path']}, " if self.part["path"] else ""
                raise _another_architecture(f"{within}it has {found}, but state_dict has {stored}")
        starting = {step["nodes"][0]: step for step in self.part["steps"]}
        for number, node in enumerate(self.nodes):
            is_query = node.op == "call_method" and node.target in ("size", "dim", "numel")
            if node.target is getattr:
                is_query = node.args[1] in ("shape", "ndim", "device", "dtype")
            if number in starting:
                self._add_step(starting[number])
            elif node in self.shapes or node.op == "get_attr":
                continue
            elif not (is_query and node.args[0] in self.shapes):
                self.floats[node] = self._copy(node, self._as_floats)
            elif node.args[1:] == ("dtype",):
                self.floats[node] = self.dtypes[node.args[0]]
            else:
                self.floats[node] = self._copy(
                    node, lambda n: self.shapes.get(n) or self._as_floats(n)
                )
        for dtype in {dtype for dtype in self.dtypes.values() if not dtype.users}:
            self.graph.erase_node(dtype)
        return _Program(self.graph, self.attributes)

    def _copy(self, node: fx.Node, convert: Any) -> fx.Node:
        if node.op in ("call_module", "get_attr"):
            self.attributes[str(node.target)] = _attribute(self.module, node.target)
        return self.graph.node_copy(node, convert)

    def _cross(self, layer: nn.Module, node: fx.Node, source: fx.Node, **options: Any) -> fx.Node:
        name = f"{type(layer).__name__.lower()}_{node.name}"
        while hasattr(self.module, name):
            name += "_"
        self.attributes[name] = layer
        return self.graph.call_module(name, (source,), options)

    def _as_floats(self, node: fx.Node) -> Any:
        if node not in self.floats and node.op == "get_attr":
            self.floats[node] = self._copy(node, None)
        elif node not in self.floats:
            number = self.numbers[node]
            layer = _stored("Dequantize")([self.encodings[number]], None)
            last = number in self.part["channels_last"]
            self.floats[node] = self._cross(
                layer, node, self.bytes[node], out_dtype=self.dtypes[node], channels_last=last
            )
        return self.floats[node]

    def _as_bytes(self, node: fx.Node) -> Any:
        if node not in self.bytes:
            floats = self._as_floats(node)
            layer = _stored("Quantize")([], self.encodings[self.numbers[node]])
            self.dtypes[node] = self.graph.call_function(getattr, (floats, "dtype"))
            self.bytes[node] = self._cross(layer, node, floats)
        return self.bytes[node]

    def _add_step(self, step: State) -> None:
        nodes, kind, output = self.nodes, step["kind"], step["nodes"][-1]
        head, first = nodes[step["nodes"][0]], nodes[step["inputs"][0]]
        encodings = [
            self.encodings[n] if kind != "conv" or not place or n in self.written else None
            for place, n in enumerate(step["inputs"])
        ]
        inputs = [
            (self._as_bytes if encoding else self._as_floats)(nodes[n])
            for n, encoding in zip(step["inputs"], encodings, strict=True)
        ]
        if kind == "flatten":
            result = self._copy(head, lambda n: inputs[0] if n is first else self._as_floats(n))
        else:
            result = self._add_layer(step, inputs, encodings)
        if kind == "linear":
            result = self.graph.call_method("flatten", (result, 1))
        elif step["writes_float"] and output not in self.part["channels_last"]:
            result = self.graph.call_method("contiguous", (result,))
        (self.floats if step["writes_float"] else self.bytes)[nodes[output]] = result
        for number in step["nodes"]:
            self.shapes[nodes[number]], self.dtypes[nodes[number]] = result, self.dtypes[first]

    def _add_layer(self, step: State, inputs: list[Any], encodings: list[Any]) -> fx.Node:
        kind, name = step["kind"], step["name"]
        # fx writes a module's name into Python source without escaping it.
        if not name.isprintable() or {'"', "\\"} & set(name):
            raise LookupError(name)
        operation: Any = _recognised(self.described[step["nodes"][0]], self.described)
        output = None if step["writes_float"] else self.encodings[step["nodes"][-1]]
        options = {
            key: _from_plain(value, lambda number: self._as_floats(self.nodes[number]))
            for key, value in operation.options.items()
        }
        if kind in ("conv", "linear"):
            options["activation"] = step["activation"]
            self.attributes[name], options = self._convolution(options, encodings, output), {}
        else:
            self.attributes[name] = _stored(_LAYERS[kind])(encodings, output, step["activation"])
        if output is None:
            options["out_dtype"] = self.dtypes[self.nodes[step["inputs"][0]]]
        if kind == "linear":
            as_images = slice(None), slice(None), None, None
            inputs = [self.graph.call_function(operator.getitem, (inputs[0], as_images))]
        return self.graph.call_module(name, tuple(inputs), options)

    def _convolution(self, options: State, inputs: list[Any], output: Any) -> Any:
        device = device_of(self.module, torch.device("cpu"))
        weight = torch.zeros(options.pop("weight")["shape"], dtype=torch.int8, device=device)
        options |= {"bias": weight.new_zeros(len(weight), dtype=torch.int32), "weight_scale": 1}
        owners = [*zip(("input", "residual"), inputs, strict=False), ("output", output)]
        for owner, encoding in owners:
            dtype = "out_dtype" if owner == "output" else f"{owner}_dtype"
            options[dtype] = encoding.dtype if encoding else torch.float32
            if encoding:
                options[f"{owner}_scale"], options[f"{owner}_zero_point"] = encoding[:2]
        return _stored("PreparedConv2d")(weight, **options)


def _another_architecture(detail: str) -> ValueError:
    return ValueError(f"load_quantized: float_model is of another architecture: {detail}")


def quantized_model(
    model: nn.Module, text: bytes, trace: Callable[..., fx.Graph], untraceable: type[Exception]
) -> nn.Module:
    """Turns a private copy of the float model into the 8-bit one, with blank weights."""

    def is_leaf(module: nn.Module) -> bool:
        is_torchs = fx.Tracer.is_leaf_module(None, module, "")  # type: ignore[arg-type]
        return is_torchs or _is_known(_described_class(module))

    def module_at(path: str) -> nn.Module:
        try:
            return model.get_submodule(path)
        except AttributeError:
            raise _another_architecture(f"it has no module {path!r}") from None

    plan, programs = json.loads(text), []
    model = nn.Sequential(model).eval() if _is_known(_described_class(model)) else model
    closed = set(map(module_at, plan["closed"]))
    for part in plan["regions"]:
        module = module_at(part["path"])
        try:
            graph = trace(module, part["arity"], closed, is_leaf)
        except untraceable as error:
            raise _another_architecture(f"it cannot be traced: {error}") from None
        programs.append((module, _Rewriter(module, graph, part).program()))
    for module, program in reversed(programs):  # Inner regions come first.
        if module is model:
            return program.eval()
        # The forward that calls the module is not traced, and may read its settings.
        settings = {k: v for k, v in vars(module).items() if not hasattr(program, k)}
        vars(program).update({k: v for k, v in settings.items() if not k.startswith("_")})
        module.__class__, module.__dict__ = _Program, vars(program)
    return model.eval()


def quantized_summary(text: bytes) -> State:
    """Returns what the report says. Each layer's error was its own, and not its effect."""
    plan, rows = json.loads(text), []
    for part in plan["regions"]:
        for step in (step for step in part["steps"] if step["kind"] != "flatten"):
            name = f"{part['path']}.{step['name']}".removeprefix(".")
            encoding = None if step["writes_float"] else part["encodings"][str(step["nodes"][-1])]
            work = " + ".join(filter(None, [step["kind"], step["activation"]]))
            rows.append([name, work, encoding[2] if encoding else "float", step["error"]])
    return {"converted": rows, "left_float": plan["left_float"], "error": plan["error"]}


# Quantized models: pickles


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


class _QuantizedModel(nn.Module):
    """It wrapped the converted model, and held its plan as objects. It becomes that model."""

    def __setstate__(self, state: State) -> None:
        def plain(value: Any) -> Any:
            return (
                vars(value) if isinstance(value, _PlanPart) else str(value).removeprefix("torch.")
            )

        body, plan = state.pop("_body"), {"version": QUANTIZED_VERSION, **vars(state.pop("_plan"))}
        for name, table in vars(body).items():
            if "hooks" in name and isinstance(table, dict):
                state.setdefault(name, table).update(table)
        self.__class__ = type(_stored("new_block")(type(body), True))
        nn.Module.__setstate__(self, vars(body) | state)
        vars(self)["_plan_json"] = json.dumps(plan, default=plain).encode()


KEPT |= {"Code": _Code, "Program": _Program}
_REPLACED |= {"Plan": _PlanPart, "RegionPlan": _PlanPart, "Step": _PlanPart}
_REPLACED["QuantizedModel"] = _QuantizedModel
