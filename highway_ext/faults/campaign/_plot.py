"""Draws one rate: for each site, by layer, by bit and by both."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._files import whole
from ._rates import Rates
from ._row_types import METRICS
from ._statistics import Mean, Rate
from ._tables import optional

Groups = dict[tuple[Any, ...], Rates]

_INCHES_A_LAYER = 0.2
_MOST_INCHES = 100


def known_rates(rates: Rates) -> tuple[str, ...]:
    return tuple(name for name, each in vars(rates).items() if isinstance(each, (Rate, Mean)))


def label_of(rate: str) -> str:
    return rate if rate in METRICS else f"{rate}, %"


def numbers_of(rates: Sequence[Rate | Mean | None]) -> np.ndarray:
    """Returns the values, the lower ends and the upper ends. A rate's are percentages."""
    scale = 1 if any(isinstance(each, Mean) for each in rates) else 100
    return (
        scale * np.array([(r.value, r.low, r.high) if r else [np.nan] * 3 for r in rates], float).T
    )


def save(figure: Any, path: str) -> None:
    with whole(path) as scratch:
        figure.savefig(scratch, format=os.path.splitext(path)[1][1:].lower() or "png")


def _bars(axes: Any, rates: Sequence[Rate | Mean | None], places: Any, upright: bool) -> None:
    values, low, high = numbers_of(rates)
    style = {"color": "#c0504d", "ecolor": "#444444", "error_kw": {"linewidth": 0.8}}
    if upright:
        axes.bar(places, values, yerr=[values - low, high - values], **style)
    else:
        axes.barh(places, values, xerr=[values - low, high - values], **style)


def _name_layers(axes: Any, names: list[str]) -> None:
    # Dollar signs would start a formula.
    axes.set_yticks(range(len(names)), [n or "(model)" for n in names], parse_math=False, size=8)
    axes.set_ylim(len(names) - 0.5, -0.5)


def _draw_site(panel: Any, site: str, rate: str, rates_by: Callable[..., dict[Any, Rate]]) -> None:
    layers, bits = rates_by(site, "layer"), rates_by(site, "bit")
    names, span = list(layers), range(min(bits), max(bits) + 1)
    heights = 1.2, max(1, _INCHES_A_LAYER * len(names))
    (by_bit, key), (by_both, by_layer) = panel.subplots(
        2, 2, sharex="col", sharey="row", width_ratios=(3, 1), height_ratios=heights
    )
    cells = np.full((len(names), len(span)), np.nan)
    for (layer, bit), each in rates_by(site, "layer", "bit").items():
        cells[names.index(layer), bit - span.start] = numbers_of([each])[0, 0]
    extent = span.start - 0.5, span.stop - 0.5, len(names) - 0.5, -0.5
    limits = {} if rate in METRICS else {"vmin": 0, "vmax": max(1, np.nan_to_num(cells).max())}
    image = by_both.imshow(cells, "OrRd", aspect="auto", extent=extent, **limits)
    by_both.set(xlabel="bit (grey: no trial)", facecolor="#d9d9d9")
    by_both.set_xticks(span[:: 1 + len(span) // 33], span[:: 1 + len(span) // 33], size=8)
    _name_layers(by_both, names)
    _bars(by_bit, [bits.get(bit) for bit in span], span, upright=True)
    _bars(by_layer, list(layers.values()), range(len(names)), upright=False)
    by_bit.set(ylabel=label_of(rate), title=f"{site} faults")
    by_layer.set(xlabel=label_of(rate))
    key.axis("off")
    scale = key.inset_axes((0, 0.5, 1, 0.12))
    panel.colorbar(image, scale, orientation="horizontal", label=label_of(rate))


def figure_of(rate: str, groups: dict[tuple[str, ...], Groups]) -> Any:
    """`groups` holds the groupings that the campaign allows: (), and any of layer and bit."""
    figure = optional("Results.plot", "matplotlib.figure").Figure

    def rates_by(site: str, *by: str) -> dict[Any, Rate]:
        own = {key[1:]: getattr(each, rate) for key, each in groups[by].items() if key[0] == site}
        return {key[0] if len(key) == 1 else key: each for key, each in own.items()}

    sites = [site for (site,) in groups[()]]
    if ("layer", "bit") in groups:
        heights = [2.4 + _INCHES_A_LAYER * max(5, len(rates_by(site, "layer"))) for site in sites]
        drawn = figure((10, min(sum(heights), _MOST_INCHES)), layout="constrained")
        panels = drawn.subfigures(len(sites), squeeze=False, height_ratios=heights)
        for site, panel in zip(sites, panels.flat, strict=True):
            _draw_site(panel, site, rate, rates_by)
        return drawn
    finest = groups.get(("layer",), groups[()])
    height = min(1.5 + _INCHES_A_LAYER * len(finest), _MOST_INCHES)
    drawn = figure((7, height), layout="constrained")
    axes = drawn.subplots()
    _bars(axes, [getattr(each, rate) for each in finest.values()], range(len(finest)), False)
    _name_layers(axes, [", ".join(key) for key in finest])
    axes.set(xlabel=label_of(rate))
    return drawn
