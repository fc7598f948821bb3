"""Runs a measurement on each tier of kernels, as the cards before Hopper would take them."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from highway_ext import native

from . import apart

TIERS = "hopper", "ampere", "basic"


def cap(tier: str) -> None:
    os.environ["HIGHWAY_EXT_TIER"] = tier
    found = native._current_device().tier.name
    assert found == tier, f"this card runs the {found} tier, and cannot stand in for {tier}"


def _capped(function: Callable[[], Any], tier: str) -> Any:
    cap(tier)
    return function()


def on_each(function: Callable[[], Any]) -> dict[str, Any]:
    """A process reads its tier once, so each has its own. They time in an `apart.turn`."""
    return dict(zip(TIERS, apart.each_apart(partial(_capped, function), TIERS), strict=True))
