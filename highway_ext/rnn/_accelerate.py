"""Converts a model's nn.LSTM and nn.GRU layers to ours and back, by changing only their classes."""

import copyreg
import functools
import types
import warnings
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from .._core.arguments import Checks
from .._core.models import Model
from .._core.stored import stored_as
from ._standard import FOREIGN_DROPOUT, GRU, LSTM, Standard, recurrent_dropout_of

_OURS: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}
_ORIGINAL = "_class_before_acceleration"


def accelerate_rnns(model: Model) -> Model:
    """Converts every `nn.LSTM` and `nn.GRU` in a model to `LSTM` and `GRU`, in place.

    The layers remain the same objects, with the same parameters, hooks and parametrizations, so an
    optimizer that already exists goes on working. An instance of a subclass remains one. If the
    model has no such layer, there is a warning.

    Args:
        model: any module, or such a layer itself.

    Returns:
        The same model.

    Example:
        >>> model = accelerate_rnns(nn.ModuleDict({"encoder": nn.LSTM(8, 16)}))
        >>> type(model["encoder"]) is LSTM
        True
    """
    layers = _layers_of(Checks("accelerate_rnns"), model).values()
    # Every class is made first, so that a failure leaves the model as it was.
    changes = [(each, _converted(each)) for each in layers if not isinstance(each, Standard)]
    for layer, kind in changes:
        if hasattr(layer, "recurrent_dropout"):
            vars(layer)[FOREIGN_DROPOUT] = True
        else:
            vars(layer)["recurrent_dropout"] = 0.0
        layer.__class__ = kind
    return model


def restore_rnns(model: Model) -> Model:
    """Undoes `accelerate_rnns` in place, for tools that match a layer's exact type.

    A layer that was built as an `LSTM` or a `GRU` becomes PyTorch's too. There is a warning if one
    loses its `recurrent_dropout`, or is of your own subclass of these two and so has to stay.

    Args:
        model: any module, or such a layer itself.

    Returns:
        The same model.

    Example:
        >>> type(restore_rnns(accelerate_rnns(nn.GRU(8, 16)))) is nn.GRU
        True
    """
    changes = []
    for name, layer in _layers_of(Checks("restore_rnns"), model).items():
        if not isinstance(layer, Standard):
            continue
        kind = parametrize.type_before_parametrizations(layer)
        original = _THEIRS.get(kind) or vars(kind).get(_ORIGINAL)
        if original is None:
            message = f"{name} stays as it is: its class, {kind.__name__}, is derived from ours"
            warnings.warn(f"restore_rnns: {message}", stacklevel=2)
            continue
        if probability := recurrent_dropout_of(layer):
            message = f"{name} loses its recurrent_dropout of {probability}, which PyTorch lacks"
            warnings.warn(f"restore_rnns: {message}", stacklevel=2)
        changes.append((layer, _with_parametrizations(layer, original)))
    for layer, kind in changes:
        layer.__class__ = kind
        if not vars(layer).pop(FOREIGN_DROPOUT, False):
            vars(layer).pop("recurrent_dropout", None)
        for added in "__overloads__", "_script_dropout":
            vars(layer).pop(added, None)
    return model


def _layers_of(check: Checks, model: nn.Module) -> dict[str, nn.Module]:
    check.module("model", model)
    modules = model.named_modules(prefix="model")
    layers: dict[str, nn.Module] = {n: m for n, m in modules if isinstance(m, (nn.LSTM, nn.GRU))}
    if not layers:
        message = f"the model, a {type(model).__name__}, has no nn.LSTM or nn.GRU to convert"
        warnings.warn(f"{check.caller}: {message}", stacklevel=3)
    return layers


def _converted(layer: nn.Module) -> type:
    kind = parametrize.type_before_parametrizations(layer)
    return _with_parametrizations(layer, _OURS.get(kind) or _subclass_for(kind))


def _with_parametrizations(layer: nn.Module, kind: type) -> type:
    """PyTorch keeps them as properties of a class on top, and drops that class with the last."""
    if not parametrize.is_parametrized(layer):
        return kind
    return _new_class(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(layer))))


@functools.cache
def _subclass_for(original: type) -> Any:
    """Puts our class between a user's and PyTorch's, where `super().forward` finds it."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        """No name leads to the new class, so a pickle names the user's."""
        make, arguments, *rest = super(kind, self).__reduce_ex__(max(protocol, 2))
        if make is vars(copyreg)["__newobj__"]:
            return _new_accelerated, (original,), *rest
        make, *arguments = (original if each is kind else each for each in (make, *arguments))
        return make, tuple(arguments), *rest

    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    bases = original, LSTM if issubclass(original, nn.LSTM) else GRU
    members = names | {_ORIGINAL: original, "__reduce_ex__": reduce}
    kind: Any = _new_class(original.__name__, bases, members)
    return kind


@stored_as("new_accelerated_rnn")
def _new_accelerated(original: type) -> nn.Module:
    return object.__new__(_subclass_for(original))


def _new_class(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    return types.new_class(name, bases, exec_body=lambda body: body.update(members))
