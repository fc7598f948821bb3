"""plot_error_rates."""

from collections.abc import Iterable
from typing import Any

from ..._core.arguments import Checks
from .._files import PathLike
from ._plot import known_rates, label_of, numbers_of, save
from ._rates import Rates
from ._results import Results
from ._tables import optional

_check = Checks("plot_error_rates")


def _curves(results: Any) -> dict[str, dict[float, Rates]]:
    """Returns each site's rates at each bit error rate."""
    if not isinstance(results, Iterable) or isinstance(results, (str, Results)):
        raise TypeError(_check.complaint("results' type", type(results), "a list of Results"))
    curves: dict[str, dict[float, Rates]] = {}
    for number, each in enumerate(results):
        if not isinstance(each, Results):
            raise TypeError(_check.complaint(f"results[{number}]'s type", type(each), "Results"))
        name, error_rate = f"results[{number}].bit_error_rate", each.bit_error_rate
        if not error_rate:
            raise ValueError(_check.complaint(name, error_rate, "one above 0"))
        for site, rates in each.rates().items():
            if curves.setdefault(site, {}).setdefault(error_rate, rates) is not rates:
                raise ValueError(_check.complaint(name, error_rate, f"each rate once for {site!r}"))
    if not curves:
        raise ValueError("plot_error_rates: there are no trials to plot")
    return curves


def plot_error_rates(
    results: Iterable[Results], path: PathLike | None = None, rate: str = "accuracy"
) -> Any:
    """Draws one rate against the bit error rate, with a curve for each site. It needs matplotlib.

    Args:
        results: of campaigns at different bit error rates.
        path: where to save the figure, if anywhere. Its extension chooses the format.
        rate: the name of one of the rates or means in `Rates`. A dashed line shows the clean
            accuracy or metric.

    Returns:
        The matplotlib Figure.

    Example:
        >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
        >>> options = {"sites": "weight", "samples": 9, "per": "dataset", "progress": False}
        >>> runs = [Campaign(model, images, bit_error_rate=r, **options).run() for r in (0.01, 0.1)]
        >>> plot_error_rates(runs, rate="harmful").axes[0].get_xscale()
        'log'
    """
    file = None if path is None else Results._destination(path)
    figure = optional("plot_error_rates", "matplotlib.figure").Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    for site, curve in _curves(results).items():
        places = sorted(curve)
        for rates in curve.values():
            rate = _check.choice("rate", rate, known_rates(rates))
        values, low, high = numbers_of([getattr(curve[place], rate) for place in places])
        axes.errorbar(
            places, values, [values - low, high - values], fmt="o-", capsize=3, label=site
        )
        if (clean := getattr(curve[places[0]], f"clean_{rate}", None)) is not None:
            axes.axhline(numbers_of([clean])[0, 0], color="#444444", linestyle="--", linewidth=0.8)
    axes.set(xscale="log", xlabel="bit error rate", ylabel=label_of(rate))
    axes.legend()
    if file is not None:
        save(figure, file)
    return figure
