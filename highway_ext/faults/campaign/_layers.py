"""Which layers a campaign's `layers` chooses."""

import difflib
from collections.abc import Collection
from typing import Any

from torch import nn

from .._table import Target
from ..targets import multiplies, why_no_faults
from ._options import check, items_of


def aliases_in(model: nn.Module) -> dict[str, list[str]]:
    """Maps each module's first name to all of its names. A shared module has several."""
    first_names = {module: name for name, module in model.named_modules()}
    aliases: dict[str, list[str]] = {}
    for alias, module in model.named_modules(remove_duplicate=False):
        aliases.setdefault(first_names[module], []).append(alias)
    return aliases


class Choice:
    """A module stands for the layers in it that multiply by weights, or else for itself.

    Attributes:
        others: the chosen modules that stand for themselves.
    """

    def __init__(self, model: nn.Module, layers: Any, default: Collection[nn.Module]) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._default = {name for name, module in self._modules.items() if module in default}
        self._entries = None if layers is None else items_of("layers", layers)
        names = [name for entry in self._entries or () for name in self._names_of(entry)]
        self.others = {
            module
            for module in map(self._modules.get, names)
            if module is not None
            and not any(map(multiplies, module.modules()))
            and not why_no_faults(module)
        }

    def _names_of(self, entry: Any) -> list[str]:
        if isinstance(entry, str):
            return [entry]
        if not isinstance(entry, type) or not issubclass(entry, nn.Module):
            raise TypeError(
                check.complaint("an entry of layers", entry, "a module's name or class")
            )
        return [name for name, module in self._modules.items() if isinstance(module, entry)]

    def of(self, targets: list[Target], aliases: dict[str, list[str]]) -> list[int]:
        """Returns the places in `targets` of the chosen layers' calls."""
        if self._entries is None:
            return [n for n, target in enumerate(targets) if target.layer in self._default]
        layers = list(dict.fromkeys(target.layer for target in targets))
        chosen = set()
        for entry in self._entries:
            names = self._names_of(entry)
            holders = tuple(f"{name}." if name else "" for name in names)
            found = {
                layer
                for layer in layers
                for alias in aliases.get(layer, [layer])
                if (f"{alias}.".startswith(holders) if layer in self._default else alias in names)
            }
            if not found:
                raise self._unknown(entry, layers)
            chosen |= found
        return [number for number, target in enumerate(targets) if target.layer in chosen]

    def _unknown(self, entry: Any, layers: list[str]) -> ValueError:
        if not isinstance(entry, str):
            expected = "the class of a module that the model calls"
            return ValueError(check.complaint("a class in layers", entry, expected))
        near = ", ".join(map(repr, difflib.get_close_matches(entry, layers, cutoff=0)))
        expected = f"a module that the model calls, such as {near}, or one that holds some,"
        return ValueError(check.complaint("a name in layers", entry, expected))
