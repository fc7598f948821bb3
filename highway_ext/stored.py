"""The names under which pickles find the parts of a model that have no public class.

Nothing here is meant to be called. The names never change, wherever their code moves.
"""

from typing import Any

from ._core.stored import PARTS as _PARTS

__all__: list[str] = []


def __getattr__(name: str) -> Any:
    if name not in _PARTS:
        raise AttributeError(
            f"highway_ext.stored has no {name!r}. If a pickle names it, upgrade highway_ext."
        )
    return _PARTS[name]
