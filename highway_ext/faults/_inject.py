"""`inject`, which applies Faults to a model's layers for the length of a `with` block."""

import difflib
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from .._core.arguments import Checks
from .._sites.fault import SITES, STORED_SITES, Fault, listed
from .._sites.protocol import OffersSites
from .._sites.sites import IN_CHAIN, Site
from ..conv._instrument import uncalled_layers
from ._forward_passes import Passes, When
from ._own_kernels import parameter_places
from ._parameters import site_of, stored_names
from ._places import Places
from .targets import can_share, has_kind, kind_of, module_kind_of, multiplies, why_no_faults

_check = Checks("inject")
_WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to a name


def _unknown_layer(check: Checks, name: str | None, modules: dict[str, nn.Module]) -> ValueError:
    def bare(path: str) -> str:
        return ".".join(part for part in path.lower().split(".") if part not in _WRAPPERS)

    names = [path for path, module in modules.items() if multiplies(module)]
    near = [path for path in modules if bare(path) == bare(name or "")]
    near = near or difflib.get_close_matches(name or "", names) or names[:3]
    hint = f", such as {' or '.join(map(repr, near))}," if near else ""
    return ValueError(check.complaint("layer", name, f"a name from model.named_modules(){hint}"))


def layer_named(check: Checks, name: str | None, modules: dict[str, nn.Module]) -> nn.Module:
    if name not in modules:
        raise _unknown_layer(check, name, modules)
    if reason := why_no_faults(modules[name]):
        raise ValueError(f"{check.caller}: layer {name!r} cannot take faults, since {reason}")
    return modules[name]


def sharers(model: nn.Module, layer: nn.Module, name: str) -> dict[nn.Module, str]:
    """Maps each other module that holds the layer's parameter to its own name for it."""
    stored = layer._parameters.get(name)
    return {
        module: own
        for module in model.modules()
        for own, parameter in module._parameters.items()
        if stored is not None and parameter is stored and module is not layer
    }


def located(check: Checks, fault: Fault, modules: dict[str, nn.Module]) -> tuple[str, str | None]:
    """Returns the name of the fault's layer, and of its parameter if the site is a stored one."""
    name, layer = fault.layer or "", layer_named(check, fault.layer, modules)
    if fault.site not in STORED_SITES:
        return name, None
    inner, _, parameter = (fault.parameter or "").rpartition(".")
    if inner and (path := f"{name}.{inner}".lstrip(".")) in modules:
        name, layer = path, layer_named(check, path, modules)
    elif inner:
        parameter = fault.parameter or ""
    own = [fault.site] if has_kind(layer) else stored_names(layer)
    fitting = [each for each in own if SITES[site_of(each)] == fault.site]
    if not fitting:
        problem = f"site is {fault.site!r}, but the layer's own parameters are {own}"
        raise ValueError(f"{check.caller}: {problem}, in {fault!r}")
    parameter = parameter or (fitting[0] if len(fitting) == 1 else fault.site)
    if parameter not in fitting:
        complaint = check.complaint("parameter", fault.parameter, f"one of {fitting}")
        raise ValueError(f"{complaint}, in {fault!r}")
    return name, parameter


class _Aimed(NamedTuple):
    fault: Fault
    parameter: str | None  # as this layer names it
    key: tuple[Any, ...]  # the same for all faults that strike together, in any of the tied layers

    def is_due(self, when: When, places: Places) -> bool:
        fault = self.fault
        if when.call is None and fault.image is not None:  # A reader's batch is not known.
            return False
        is_here = places.holds(Site[fault.site.upper()], self.parameter)
        return is_here and when.matches(fault.forward, fault.call)


class _Injection:
    """Holds each layer's faults, and records which of them have struck."""

    def __init__(self, faults: dict[nn.Module, list[_Aimed]]) -> None:
        self.faults = faults
        self._calls = {layer: {each.fault.call for each in own} for layer, own in faults.items()}
        self._passes = {
            layer: {each.fault.forward for each in own} for layer, own in faults.items()
        }
        self._rows: dict[tuple[Any, ...], tuple[Places, np.ndarray]] = {}
        # These faults have neither struck nor been reported. One in a tied weight counts as having
        # struck when any layer that holds the weight is called.
        self._idle = {each.key: (layer, each.fault) for layer in faults for each in faults[layer]}

    def passes(self, model: nn.Module) -> Passes:
        numbered = {layer for layer, calls in self._calls.items() if calls != {None}}
        by_pass = {layer for layer, passes in self._passes.items() if passes != {None}}
        read = [layer for layer, own in self.faults.items() if any(each.parameter for each in own)]
        return Passes(
            "inject",
            model,
            self.faults,
            self.aim,
            self.finished,
            numbered,
            by_pass=by_pass,
            read=read,
        )

    def aim(self, layer: nn.Module, when: When, places: Places) -> np.ndarray:
        forward = when.forward if when.forward in self._passes[layer] else None
        call = when.call if when.call in self._calls[layer] else None
        key = layer, forward, call, when.call is None, places.parameter, *places.shapes
        known = self._rows.get(key)
        if known is None or known[0] != places:
            due = [each for each in self.faults[layer] if each.is_due(when, places)]
            for each in due:
                self._idle.pop(each.key, None)
            known = self._rows[key] = places, places.rows("inject", [each.fault for each in due])
        return known[1]

    def finished(self, counts: Counter[nn.Module]) -> None:
        """Refuses a fault whose `call` is past the number of calls that its layer has just made.

        A layer that this pass did not call at all is excused, since another pass may call it.
        """
        for layer, fault in self._idle.values():
            if fault.forward is None and fault.call is not None and 0 < counts[layer] <= fault.call:
                self._idle.clear()
                raise IndexError(
                    f"inject: call is {fault.call}, but the layer's calls in a forward pass are 0 "
                    f"to {counts[layer] - 1}, in {fault!r}"
                )

    def require_all_struck(self, passes: int) -> None:
        for _, fault in self._idle.values():
            if fault.forward is not None and fault.forward >= passes:
                raise IndexError(
                    f"inject: forward is {fault.forward}, but the block's forward passes were 0 to "
                    f"{passes - 1}, in {fault!r}"
                )
            raise ValueError(
                f"inject: {fault!r} never struck, since no forward pass in the block made that "
                "call of the layer, or the call had no such site"
            )


def _faults_by_layer(model: nn.Module, faults: Sequence[Fault]) -> dict[nn.Module, list[_Aimed]]:
    """Groups the faults. One that lasts in a tied weight or bias goes to each layer holding it."""
    modules, uncalled = dict(model.named_modules(remove_duplicate=False)), uncalled_layers(model)

    def layers_struck(fault: Fault) -> dict[nn.Module, str | None]:
        name, parameter = located(_check, fault, modules)
        layer, is_lasting = modules[name], parameter is not None and fault.call is None
        if layer in uncalled and not (is_lasting and fault.image is None):
            raise ValueError(
                f"inject: layer {name!r} takes only weight and bias faults with no call and no "
                f"image, since MultiheadAttention never calls it, in {fault!r}"
            )
        layers = {layer: parameter}
        for other, own in (sharers(model, layer, parameter or "") if is_lasting else {}).items():
            if can_share(other, own, Site[fault.site.upper()]):
                layers[other] = own
            else:
                warnings.warn(
                    f"inject: the {parameter} of {name!r} is tied to {other!r}, which takes no "
                    "faults there and reads the clean values",
                    stacklevel=5,
                )
        return layers

    known: dict[tuple[Any, ...], dict[nn.Module, str | None]] = {}
    found: dict[nn.Module, list[_Aimed]] = {}
    for fault in faults:
        key = (
            fault.layer,
            fault.site,
            fault.parameter,
            fault.call,
            fault.forward,
            fault.image is None,
        )
        if key not in known:
            known[key] = layers_struck(fault)
        for layer, parameter in known[key].items():
            found.setdefault(layer, []).append(_Aimed(fault, parameter, key))
    return found


def _check_early(layer: nn.Module, faults: list[_Aimed]) -> None:
    """Checks whatever can be known before the layer is called."""
    foreseen = kind_of(layer).foresee(layer) if has_kind(layer) else None
    for fault, parameter, _ in faults:
        places = foreseen
        if not has_kind(layer) and parameter is not None:
            places = parameter_places(parameter, layer._parameters.get(parameter), images=None)
        if places is not None:
            places.check("inject", fault)
        in_chain = Site[fault.site.upper()] in IN_CHAIN
        if in_chain and not has_kind(layer) and module_kind_of(layer).sums(layer) is None:
            raise ValueError(
                f"inject: site is {fault.site!r}, but the sums of a {type(layer).__name__} take no "
                f"faults, so one of {SITES[: Site.ACCUMULATOR]} is expected, in {fault!r}"
            )


@contextmanager
def _injecting(model: nn.Module, faults: Sequence[Fault]) -> Iterator[None]:
    layers = _faults_by_layer(model, faults)
    for layer, own in layers.items():
        _check_early(layer, own)
    moved = {layer for layer in layers if has_kind(layer)} - uncalled_layers(model)
    if plain := [
        n for n, m in model.named_modules() if m in moved and not isinstance(m, OffersSites)
    ]:
        warnings.warn(
            f"inject: {plain} run on our convolution only inside the block, so even without "
            "faults the bits differ from this model's outside it, and from an instrumented "
            "model's. Pass instrument(model) to compare bits.",
            stacklevel=3,
        )
    injection = _Injection(layers)
    passes = injection.passes(model)
    with passes.installed() if faults else nullcontext():
        yield
    if passes.has_run:
        injection.require_all_struck(passes.count)


def inject(model: nn.Module, faults: Fault | Iterable[Fault]) -> AbstractContextManager[None]:
    """Applies the faults in every forward pass of `model` that this thread makes in a `with` block.

    No weight is changed, and afterwards the model is as it was. Faults on one value apply in their
    order, and those of an enclosing block first. A fault that never strikes is an error.

    Args:
        model: from `instrument` or `quantize_model`. In any other, each Conv2d or Linear that the
            faults name runs on our convolution until the block ends, in this thread alone.
        faults: one `Fault`, or an iterable of them.

    Returns:
        A context manager. The faults apply from entering it until leaving it.

    Example:
        >>> model = instrument(torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.Flatten()))
        >>> with inject(model, Fault("0", "output", (0, 0, 0), value=7, image=1)):
        ...     model(torch.randn(2, 1, 1, 1))[1].item()
        7.0
    """
    _check.module("model", model)
    return _injecting(model, listed(_check, faults))
