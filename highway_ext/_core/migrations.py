"""Opens what the first release stored. No other code exists for the sake of the past.

It knows today's classes by their public paths alone, so it imports no family.
"""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

# Pickles: the private paths

# Whatever a pickle names in these modules is now in `_HOMES`, under its own name or `_RENAMED`'s.
_MOVED = (
    *("_conv.faults", "_conv.functions", "_conv.gradients", "_conv.instrument", "_conv.linear"),
    *("_conv.module", "_conv.subclasses", "_histogram.functions", "_histogram.modules"),
    *("_int8.functions", "_int8.layers", "_int8.module", "_int8.prepared", "lstm._module"),
    *("_quantize.functions", "_quantize.in_place", "_quantize.layers", "_quantize.model"),
    *("_quantize.plan", "_quantize.program", "faults._passes"),
    *("faults._campaign.campaign", "faults._campaign.rates", "faults._campaign.rows"),
    *("faults._campaign.statistics", "faults._protections.checksums", "faults._protections.ranges"),
)
_HOMES = "highway_ext.stored", "highway_ext.faults", "highway_ext"
_RENAMED = {"_new_instance": "new_instrumented_layer", "_Code": "Code"}


def _own_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A model that was pickled inside an `inject` block has this as its forward."""
    return type(module).forward(module, *args, **kwargs)


def _moved(name: str) -> Any:
    if name == "_own_forward":
        return _own_forward
    for home in _HOMES:
        found = getattr(importlib.import_module(home), _RENAMED.get(name, name), None)
        if callable(found) and not name.startswith("__"):
            return found
    raise AttributeError(name)


class _OldModules:
    """Imports the modules of `_MOVED`, and their packages. Python asks it after the real files."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if any(f"highway_ext.{old}.".startswith(f"{name}.") for old in _MOVED):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _moved


sys.meta_path.append(_OldModules())  # type: ignore[arg-type]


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
        if hasattr(type(hook), "_upgraded_for"):
            hooks[key] = hook._upgraded_for(layer)


_UPGRADES: dict[str, Callable[[Any], None]] = {
    "highway_ext:HighwayLSTM": _of_lstm,
    "highway_ext:InstrumentableConv2d": _of_instrumented_layer,
    "highway_ext:InstrumentableLinear": _of_instrumented_layer,
    "highway_ext:Int8Conv2d": _of_int8_layer,
    "highway_ext.stored:PreparedConv2d": _of_int8_layer,
    "highway_ext.stored:StanzaLayer": _of_stanza_layer,
}


def upgrade(unpickled: object) -> None:
    """Brings an object whose pickle had no version up to date, in place."""
    for kind in type(unpickled).__mro__:
        if step := _UPGRADES.get(f"{kind.__module__}:{kind.__qualname__}"):
            step(unpickled)
