"""Runs a stretch of 8-bit layers from a tape, which csrc/int8/tape.h describes."""

from collections.abc import Callable
from itertools import repeat
from operator import attrgetter, contains
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.loader import native
from ..int8._blocks import Block
from ._graphs.code import Miss
from ._weighted import QuantizedLayer

MOST_TAPES = 32  # of one stretch. Each takes a few kilobytes a layer.
_SCALARS = frozenset([int, float, bool, torch.dtype, torch.device])
_onlookers = attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_fault_hook", "_checksum", "_compiled_call_impl"
)
_latest, _buffers = attrgetter("_blocks.latest"), attrgetter("_buffers")
_watch, _serial = attrgetter("watch"), attrgetter("serial")


def _current_blocks(layers: tuple[Any, ...]) -> list[Block] | None:
    """Returns the layers' blocks, unless one is out of date or something has to see a call."""
    if not layers:
        return []
    if (
        {*map(type, layers)} != {QuantizedLayer}
        or torch_private.global_hooks
        or torch_private.global_pre_hooks
        or any(map(any, map(_onlookers, layers)))
        or any(map(contains, map(vars, layers), repeat("forward")))
        or not all(blocks := [*map(_latest, layers)])
    ):
        return None
    watches, buffers = [*map(_watch, blocks)], [*map(_buffers, layers)]
    return blocks if native._int8_all_serve(watches, buffers, layers[0]._blocks.names) else None


class Taped:
    """Stands for `function(module, *inputs)`, which calls `layers` and returns a tuple or a Miss.

    The first call with inputs of some form runs the function, and records a tape for later ones.
    Any result that is not a tensor follows from that form.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # The blocks' serials, and by form each tape with its results, or None if there can be none.
        self._kept: tuple[list[int], dict[Any, Any]] = [], {}

    def __call__(self, module: nn.Module, layers: tuple[Any, ...], *inputs: Any) -> Any:
        tensors = [x for x in inputs if type(x) not in _SCALARS]
        form = native._int8_form_of(tensors)
        # Holding the blocks keeps them alive while the tape runs.
        if form is None or (blocks := _current_blocks(layers)) is None:
            return self._function(module, *inputs)
        serials, tapes = self._kept
        if serials != (serials := [*map(_serial, blocks)]):
            self._kept = _, tapes = serials, {}
        key = form, *[x for x in inputs if type(x) in _SCALARS]
        if (found := tapes.get(key)) is None:
            return self._record(tapes, key, tensors, module, inputs)
        tape, scalars = found
        if tape is None:
            return self._function(module, *inputs)
        outputs = tape.run(tensors)
        for place, value in scalars:
            outputs.insert(place, value)
        return outputs

    def _record(
        self, tapes: dict[Any, Any], key: Any, tensors: list[Tensor], module: nn.Module, inputs: Any
    ) -> Any:
        results: Any = ()

        def run() -> list[Tensor]:
            nonlocal results
            results = self._function(module, *inputs)
            return (
                [] if isinstance(results, Miss) else [x for x in results if isinstance(x, Tensor)]
            )

        tape = native._int8_record(tensors, run)
        for old in [*tapes][: 1 - MOST_TAPES]:
            tapes.pop(old, None)
        others = (
            [pair for pair in enumerate(results) if not isinstance(pair[1], Tensor)] if tape else []
        )
        tapes[key] = tape, others
        return results
