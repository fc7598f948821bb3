"""Reads another LSTM module by its attributes, for `HighwayLSTM.from_module`."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import Checks
from ._parts import has_hooks
from ._stack import Direction
from ._standard import LSTM, recurrent_dropout_of
from ._weights import augmented_direction, flat_directions, named_direction

_check = Checks("HighwayLSTM.from_module")
_KINDS = (
    "an nn.LSTM, or AllenNLP's AugmentedLstm, StackedAlternatingLstm, StackedBidirectionalLstm "
    "or AlternatingHighwayLSTM"
)

# HighwayLSTM's keyword options, and every direction of every layer, in the order of the states.
Description = tuple[dict[str, Any], list[Direction]]


def describe(module: Any) -> Description:
    """Returns the options and copies of the parameters with which a HighwayLSTM equals `module`."""
    if not isinstance(module, nn.Module):
        raise TypeError(_check.complaint("module's type", type(module), _KINDS))
    _refuse_computed_weights(module)
    _refuse_other_work(module)
    options, directions = _read(module)
    _refuse_other_parameters(module, directions)

    copies: dict[int, nn.Parameter] = {}  # Tied parameters stay tied.

    def copy(tensor: Any) -> Any:
        if tensor is not None and id(tensor) not in copies:
            values = tensor.detach().clone(memory_format=torch.contiguous_format)
            copies[id(tensor)] = nn.Parameter(values, _source_of(tensor).requires_grad)
        return copies.get(id(tensor))

    copied = []
    for *tensors, reverse, _ in directions:
        weight_ih, weight_hh, bias_ih, bias_hh = map(copy, tensors)
        if bias_ih is None and bias_hh is not None:
            bias_ih = nn.Parameter(bias_hh.new_zeros(len(weight_ih)), requires_grad=False)
        copied.append(Direction(weight_ih, weight_hh, bias_ih, bias_hh, reverse))
    return options, copied


def _read(module: Any) -> Description:
    if isinstance(module, nn.LSTM):
        return _read_torch(module)
    if _is_augmented(module):
        return _read_augmented([module], "forward" if module.go_forward else "backward")
    if _is_augmented(getattr(module, "layer_0", None)):
        layers = [getattr(module, f"layer_{n}") for n in range(module.num_layers)]
        return _read_augmented(layers, "alternating")
    if _is_augmented(getattr(module, "backward_layer_0", None)):
        ways = "forward", "backward"
        layers = [getattr(module, f"{w}_layer_{n}") for n in range(module.num_layers) for w in ways]
        options, directions = _read_augmented(layers, "bidirectional")
        dropout = module.layer_dropout.p
        return options | {"dropout": dropout, "variational_dropout": dropout > 0}, directions
    if all(hasattr(module, name) for name in ("weight", "bias", "recurrent_dropout_probability")):
        dropout = module.recurrent_dropout_probability
        options = {"direction": "alternating", "batch_first": True}
        options |= {"recurrent_dropout": dropout, "mask_output": dropout > 0}
        return options, flat_directions(module)
    expected = _KINDS
    if hasattr(module, "highway_func"):
        expected = f"{_KINDS} (for Stanza's cell, use highway_ext.compat.stanza)"
    raise TypeError(_check.complaint("module's type", type(module), expected))


def _read_torch(lstm: nn.LSTM) -> Description:
    if lstm.proj_size:
        raise ValueError(_check.complaint("module.proj_size", lstm.proj_size, "0"))
    suffixes = ["", "_reverse"] if lstm.bidirectional else [""]
    directions = [
        named_direction(lstm, f"_l{layer}{suffix}", bool(suffix))
        for layer in range(lstm.num_layers)
        for suffix in suffixes
    ]
    options = {name: getattr(lstm, name) for name in ("bias", "batch_first", "dropout")}
    if isinstance(lstm, LSTM):
        options["recurrent_dropout"] = recurrent_dropout_of(lstm)
    direction = "bidirectional" if lstm.bidirectional else "forward"
    return options | {"direction": direction, "highway": False}, directions


def _is_augmented(module: Any) -> bool:
    cell = getattr(module, "cell", module)
    return hasattr(module, "go_forward") and hasattr(cell, "state_linearity")


def _read_augmented(layers: list[Any], direction: str) -> Description:
    def shared(name: str) -> Any:
        values = [getattr(layer, name) for layer in layers]
        if len(set(values)) > 1:
            raise ValueError(_check.complaint(f"the layers' {name}", values, "one value for all"))
        return values[0]

    ways = [bool(layer.go_forward) for layer in layers]
    if direction != "backward" and ways != [index % 2 == 0 for index in range(len(ways))]:
        raise ValueError(_check.complaint("the layers' go_forward", ways, "True and False in turn"))
    options = {
        "direction": direction,
        "highway": shared("use_highway"),
        "batch_first": True,
        "recurrent_dropout": shared("recurrent_dropout_probability"),
    }
    return options, [augmented_direction(layer) for layer in layers]


def _refuse_computed_weights(module: nn.Module) -> None:
    for path, part in module.named_modules(prefix="module"):
        names = [name for name, value in vars(part).items() if isinstance(value, Tensor)]
        names += getattr(part, "parametrizations", [])
        for name in names:
            if name.startswith(("weight", "bias")):
                raise ValueError(
                    f"{_check.caller}: {path}.{name} is computed from other parameters. Remove its "
                    "parametrization or pruning, convert the module, and apply that to the result."
                )


def _refuse_other_work(module: nn.Module) -> None:
    for path, part in module.named_modules(prefix="module"):
        if has_hooks(part):
            raise ValueError(
                f"{_check.caller}: {path} has hooks, or a forward of its own, which a HighwayLSTM "
                "would not run. Remove them, convert the module, and add them to the result."
            )
        if path.endswith("_linearity") and type(part).forward is not nn.Linear.forward:
            raise TypeError(_check.complaint(f"{path}'s type", type(part), "an nn.Linear"))
        owners = [
            base
            for base in type(part).__mro__
            if "forward" in vars(base) and base not in (nn.Module, LSTM)
        ]
        if len(owners) > 1 and not isinstance(part, nn.Dropout):
            expected = f"one with {owners[-1].__name__}'s forward"
            raise TypeError(_check.complaint(f"{path}'s type", type(part), expected))


def _refuse_other_parameters(module: nn.Module, directions: list[Direction]) -> None:
    read = {
        id(_source_of(t)) for direction in directions for t in direction if isinstance(t, Tensor)
    }
    others = [name for name, parameter in module.named_parameters() if id(parameter) not in read]
    if others:
        raise ValueError(f"{_check.caller}: a HighwayLSTM has no place for the parameters {others}")


def _source_of(tensor: Tensor) -> Tensor:
    """The parameter that a tensor is, or is a view of."""
    return tensor if isinstance(tensor, nn.Parameter) or tensor._base is None else tensor._base
