"""inject."""

import difflib
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import nn

from .._arguments import Checks
from .._conv.faults import Fault, listed
from .._conv.instrument import uncalled_layers, why_unsuited
from .._conv.places import NO_ROWS, Places
from .._conv.subclasses import swap, swap_back
from .._conv.taps import Tappable
from ._passes import Passes

_check = Checks("inject")
_WRAPPERS = ("module", "_orig_mod")  # what DataParallel and torch.compile add to a name


def takes_faults(module: nn.Module) -> bool:
    """Whether it is an instrumented or an int8 layer."""
    return isinstance(module, Tappable) and not why_unsuited(module)


def _could_take_faults(module: nn.Module) -> bool:
    return isinstance(module, (Tappable, nn.Conv2d, nn.Linear))


def _unknown_layer(name: str | None, modules: dict[str, nn.Module]) -> ValueError:
    def bare(path: str) -> str:
        return ".".join(part for part in path.lower().split(".") if part not in _WRAPPERS)

    names = [path for path, module in modules.items() if _could_take_faults(module)]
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
    if layer in uncalled:
        reason: str | None = "MultiheadAttention never calls it"
    elif _could_take_faults(layer):
        reason = why_unsuited(layer)
    else:
        reason = f"it is a {type(layer).__name__}, and not a Conv2d, a Linear or an int8 layer"
    if reason:
        raise ValueError(f"inject: layer {name!r} cannot take faults, since {reason}")
    return layer


class _Injection:
    """Faults by layer and call, and the record of which have struck."""

    def __init__(self) -> None:
        self.faults: dict[tuple[nn.Module, int], list[Fault]] = {}
        self._rows: dict[tuple[nn.Module, int], tuple[Places, np.ndarray]] = {}
        self._settled: set[tuple[nn.Module, int]] = set()  # struck, or reported

    def aim(self, layer: nn.Module, call: int, places: Places) -> np.ndarray:
        key = layer, call
        if key not in self.faults:
            return NO_ROWS
        self._settled.add(key)
        known = self._rows.get(key)
        if known is None or known[0] != places:
            known = self._rows[key] = places, places.rows("inject", self.faults[key])
        return known[1]

    def finished(self, counts: Counter[nn.Module]) -> None:
        """A layer that this pass has skipped may have its turn in another."""
        missed = [key for key in self._idle() if 0 < counts[key[0]] <= key[1]]
        if missed:
            self._settled.update(self.faults)
            layer, call = missed[0]
            raise IndexError(
                f"inject: call is {call}, but the layer's calls in a forward pass are 0 to "
                f"{counts[layer] - 1}, in {self.faults[missed[0]][0]!r}"
            )

    def require_all_struck(self) -> None:
        if idle := self._idle():
            raise ValueError(
                f"inject: {self.faults[idle[0]][0]!r} never struck, since no forward pass in the "
                "block made that call of the layer, or the layer did not use our convolution"
            )

    def _idle(self) -> list[tuple[nn.Module, int]]:
        return [key for key in self.faults if key not in self._settled]


@contextmanager
def _instrumented_meanwhile(layer: nn.Module) -> Iterator[None]:
    before = type(layer)
    swap(layer)
    during = type(layer)
    try:
        yield
    finally:
        if type(layer) is during:
            layer.__class__ = before
        else:  # It was lazy, or its parametrizations have changed.
            swap_back(layer)


@contextmanager
def _injecting(model: nn.Module, faults: Sequence[Fault]) -> Iterator[None]:
    modules, uncalled = dict(model.named_modules(remove_duplicate=False)), uncalled_layers(model)
    names = dict.fromkeys(fault.layer for fault in faults)
    named = {name: _layer_named(name, modules, uncalled) for name in names}
    layers: dict[Any, Any] = {layer: name for name, layer in named.items()}
    plain = [layer for layer in layers if not isinstance(layer, Tappable)]
    injection = _Injection()
    with ExitStack() as stack:
        for layer in plain:
            stack.enter_context(_instrumented_meanwhile(layer))
        foreseen = {layer: layer._foreseen_places() for layer in layers}
        for fault in faults:
            layer = named[fault.layer]
            if foreseen[layer] is not None:
                foreseen[layer].check("inject", fault)
            injection.faults.setdefault((layer, fault.call), []).append(fault)
        if plain:
            warnings.warn(
                f"inject: {[layers[layer] for layer in plain]} run on our convolution only inside "
                "the block, so even without faults the bits differ from this model's outside it, "
                "and from an instrumented model's. Pass instrument(model) to compare bits.",
                stacklevel=3,
            )
        passes = Passes("inject", model, layers, injection.aim, injection.finished)
        if faults:
            stack.enter_context(passes.installed())
        yield
        if passes.has_run:
            injection.require_all_struck()


def inject(model: nn.Module, faults: Fault | Iterable[Fault]) -> AbstractContextManager[None]:
    """Applies the faults in every forward pass of `model` inside a `with` block.

    No weight is changed, and afterwards the model is as it was. Faults on one value apply in their
    order, and those of an enclosing block first. A fault that never strikes is an error.

    Args:
        model: from `instrument` or `quantize_model`. In any other, the layers that the faults name
            are instrumented until the block ends.

    Example:
        >>> model = instrument(torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.Flatten()))
        >>> with inject(model, Fault("0", "output", (0, 0, 0), value=7, image=1)):
        ...     model(torch.randn(2, 1, 1, 1))[1].item()
        7.0
    """
    _check.module("model", model)
    return _injecting(model, listed(_check, faults))
