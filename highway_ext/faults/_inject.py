"""`inject`, which applies Faults to a model's layers for the length of a `with` block."""

import difflib
import functools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
from torch import nn

from .._core.arguments import Checks
from .._sites.fault import STORED_SITES, Fault, listed
from .._sites.protocol import OffersSites
from ..conv._instrument import uncalled_layers
from ._forward_passes import Passes
from ._places import Places
from .targets import has_kind, kind_of, why_no_faults

_check = Checks("inject")
_WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to a name


def _unknown_layer(name: str | None, modules: dict[str, nn.Module]) -> ValueError:
    def bare(path: str) -> str:
        return ".".join(part for part in path.lower().split(".") if part not in _WRAPPERS)

    names = [path for path, module in modules.items() if has_kind(module)]
    near = [path for path in names if bare(path) == bare(name or "")]
    near = near or difflib.get_close_matches(name or "", names) or names[:3]
    hint = f", such as {' or '.join(map(repr, near))}," if near else ""
    return ValueError(_check.complaint("layer", name, f"a name from model.named_modules(){hint}"))


def _layer_named(
    name: str | None, modules: dict[str, nn.Module], uncalled: set[nn.Module]
) -> nn.Module:
    if name not in modules:
        raise _unknown_layer(name, modules)
    layer = modules[name]
    reason = "MultiheadAttention never calls it" if layer in uncalled else why_no_faults(layer)
    if reason:
        raise ValueError(f"inject: layer {name!r} cannot take faults, since {reason}")
    return layer


def sharers(model: nn.Module, layer: nn.Module, site: str) -> dict[nn.Module, str]:
    """Maps each other module that holds the layer's "weight" or "bias" to its name for it."""
    stored = layer._parameters.get(site)
    return {
        module: name
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if stored is not None and parameter is stored and module is not layer
    }


class _Injection:
    """Holds each layer's faults, and records which of them have struck."""

    def __init__(self, faults: dict[nn.Module, list[Fault]]) -> None:
        self.faults = faults
        self._calls = {layer: {fault.call for fault in own} for layer, own in faults.items()}
        self._rows: dict[tuple[nn.Module, int | None], tuple[Places, np.ndarray]] = {}
        # These faults have neither struck nor been reported. One in a tied weight counts as having
        # struck when any layer that holds the weight is called.
        self._idle = {
            (f.layer, f.site, f.call): (layer, f) for layer in faults for f in faults[layer]
        }

    def numbered(self) -> set[nn.Module]:
        """Returns the layers whose faults differ from call to call."""
        return {layer for layer, calls in self._calls.items() if calls != {None}}

    def aim(self, layer: nn.Module, call: int, places: Places) -> np.ndarray:
        key = layer, call if call in self._calls[layer] else None
        known = self._rows.get(key)
        if known is None or known[0] != places:
            faults = [fault for fault in self.faults[layer] if fault.call in (None, call)]
            for fault in faults:
                self._idle.pop((fault.layer, fault.site, fault.call), None)
            known = self._rows[key] = places, places.rows("inject", faults)
        return known[1]

    def finished(self, counts: Counter[nn.Module]) -> None:
        """Refuses a fault whose `call` is past the number of calls that its layer has just made.

        A layer that this pass did not call at all is excused, since another pass may call it.
        """
        for layer, fault in self._idle.values():
            if fault.call is not None and 0 < counts[layer] <= fault.call:
                self._idle.clear()
                raise IndexError(
                    f"inject: call is {fault.call}, but the layer's calls in a forward pass are 0 "
                    f"to {counts[layer] - 1}, in {fault!r}"
                )

    def require_all_struck(self) -> None:
        for _, fault in self._idle.values():
            raise ValueError(
                f"inject: {fault!r} never struck, since no forward pass in the block made that "
                "call of the layer, or the layer did not use our convolution"
            )


def _faults_by_layer(model: nn.Module, faults: Sequence[Fault]) -> dict[nn.Module, list[Fault]]:
    """Groups the faults. One that lasts in a tied weight or bias goes to each layer holding it."""
    modules, uncalled = dict(model.named_modules(remove_duplicate=False)), uncalled_layers(model)

    @functools.cache
    def layers_struck(name: str | None, stored_site: str | None) -> list[nn.Module]:
        layers = [_layer_named(name, modules, uncalled)]
        tied = sharers(model, layers[0], stored_site) if stored_site else {}
        for other, attribute in tied.items():
            if attribute == stored_site and has_kind(other) and other not in uncalled:
                layers.append(other)
            else:
                warnings.warn(
                    f"inject: the {stored_site} of {name!r} is tied to {other!r}, which takes no "
                    "faults and reads the clean values",
                    stacklevel=5,
                )
        return layers

    found: dict[nn.Module, list[Fault]] = {}
    for fault in faults:
        is_lasting = fault.call is None and fault.site in STORED_SITES
        for layer in layers_struck(fault.layer, fault.site if is_lasting else None):
            found.setdefault(layer, []).append(fault)
    return found


@contextmanager
def _injecting(model: nn.Module, faults: Sequence[Fault]) -> Iterator[None]:
    layers = _faults_by_layer(model, faults)
    for layer, own in layers.items():
        if (foreseen := kind_of(layer).foresee(layer)) is not None:
            for fault in own:
                foreseen.check("inject", fault)
    if plain := [
        n for n, m in model.named_modules() if m in layers and not isinstance(m, OffersSites)
    ]:
        warnings.warn(
            f"inject: {plain} run on our convolution only inside the block, so even without "
            "faults the bits differ from this model's outside it, and from an instrumented "
            "model's. Pass instrument(model) to compare bits.",
            stacklevel=3,
        )
    injection = _Injection(layers)
    passes = Passes(
        "inject", model, layers, injection.aim, injection.finished, injection.numbered()
    )
    with passes.installed() if faults else nullcontext():
        yield
    if passes.has_run:
        injection.require_all_struck()


def inject(model: nn.Module, faults: Fault | Iterable[Fault]) -> AbstractContextManager[None]:
    """Applies the faults in every forward pass of `model` that this thread makes in a `with` block.

    No weight is changed, and afterwards the model is as it was. Faults on one value apply in their
    order, and those of an enclosing block first. A fault that never strikes is an error.

    Args:
        model: from `instrument` or `quantize_model`. In any other, the layers that the faults name
            run on our convolution until the block ends, in this thread alone.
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
