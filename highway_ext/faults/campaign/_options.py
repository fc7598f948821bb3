"""Checks a campaign's options, and turns them into a plan."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ..._core.arguments import Checks
from ..._sites.fault import KINDS, SITES, STORED_SITES, WHOLE_KINDS
from ..._sites.sites import Site
from .._table import Target
from ._plan import Plan
from ._statistics import open_fraction, sample_size

MOST_TRIALS = 2**48
MOST_IN_A_SPACE = 2**62
MOST_IN_A_TRIAL = 2**22

check = Checks("Campaign")


def lasting_copy(option: Any) -> Any:
    """Copies an option that lists things, so that it can be read again later."""
    return list(option) if isinstance(option, (Iterator, list, set)) else option


def items_of(name: str, value: Any) -> list[Any]:
    """Returns the option as a list. A single item stands for a list of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not items:
        raise ValueError(check.complaint(name, value, "at least one"))
    return items


def _bits(bits: Any, width: int) -> list[int]:
    if bits is None:
        return list(range(width))
    listed = items_of("bits", bits[: width + 1] if isinstance(bits, range) else bits)
    chosen = {check.integer("a bit in bits", bit) for bit in listed}
    for bit in sorted(chosen):
        if not 0 <= bit < width:
            raise ValueError(check.complaint("a bit in bits", bit, f"one from 0 to {width - 1}"))
    return sorted(chosen)


def at_most_one(**given: bool) -> None:
    names = [name for name, is_given in given.items() if is_given]
    if len(names) > 1:
        raise ValueError(f"Campaign: {names[0]} and {names[1]} cannot be given together")


def _samples(plan: Plan, site: str, samples: int | None, margin: float, exhaustive: bool) -> int:
    size, rate = plan.space(site).size, plan.bit_error_rate
    images = plan.images if plan.per == "image" else 1
    if size == 0:
        raise ValueError(
            f"Campaign: the site {site!r} has no fault that takes {plan.bits_per_fault} of the "
            f"bits {plan.bits}{', side by side' * plan.adjacent}: too few lie in its format"
        )
    if size > MOST_IN_A_SPACE:
        name = f"the number of possible {site} faults on an image"
        raise ValueError(check.complaint(name, size, "at most 2^62"))
    if rate is not None:
        if rate * size > MOST_IN_A_TRIAL:
            expected = f"at most {MOST_IN_A_TRIAL / size:.3g}, or 2^22 {site} faults a trial,"
            raise ValueError(check.complaint("bit_error_rate", rate, expected))
        count = samples or sample_size(margin, plan.confidence)
    elif exhaustive:
        count = size * images
    else:
        population = size * images
        count = min(population, samples or sample_size(margin, plan.confidence, population))
    if count > MOST_TRIALS:
        raise ValueError(check.complaint(f"the number of {site} trials", count, "at most 2^48"))
    return count


def plan_of(
    targets: list[Target],
    *,
    aliases: dict[str, list[str]],
    choose: Callable[[list[Target], dict[str, list[str]]], list[int]],
    lasting_of: Callable[[list[Target], Site], list[Target]],
    images: int,
    per: str,
    sites: Any,
    samples: Any,
    seed: Any,
    margin: Any,
    confidence: Any,
    exhaustive: Any,
    bit_error_rate: Any,
    bits: Any,
    bits_per_fault: Any,
    adjacent: Any,
    kind: Any,
    value: Any,
) -> Plan:
    """Plans a campaign over the calls in `targets`. The unchecked options are those of `Campaign`.

    `choose(targets, aliases)` gives the places of those in the chosen layers.
    `lasting_of(calls, site)` lists the weights or the biases that the calls read, each once.
    """
    named = {check.choice("a site in sites", site, SITES) for site in items_of("sites", sites)}
    kind, exhaustive = check.choice("kind", kind, KINDS), check.flag("exhaustive", exhaustive)
    bits_per_fault = check.count("bits_per_fault", bits_per_fault, 64)
    has_rate, has_value = bit_error_rate is not None, value is not None
    kind = "value" if has_value and kind == "flip" else kind  # as in Fault
    if has_value != (kind == "value"):
        expected = "a number" if kind == "value" else f"None, since kind is {kind!r},"
        raise ValueError(check.complaint("value", value, expected))
    at_most_one(samples=samples is not None, margin=margin is not None, exhaustive=exhaustive)
    at_most_one(bit_error_rate=has_rate, exhaustive=exhaustive)
    whole = {"value": has_value, "kind='random'": kind == "random"}
    at_most_one(bit_error_rate=has_rate, bits_per_fault=bits_per_fault > 1, **whole)
    at_most_one(bits=bits is not None, **whole)
    if (adjacent := check.flag("adjacent", adjacent)) and bits_per_fault == 1:
        raise ValueError(check.complaint("bits_per_fault", 1, "2 or more, since adjacent is True,"))
    samples = None if samples is None else check.count("samples", samples, MOST_TRIALS)
    margin = 0.01 if margin is None else open_fraction(check, "margin", margin)

    chosen = choose(targets, aliases)
    widths = [(s.name.lower(), w) for n in chosen for s, w in targets[n].widths.items()]
    present = tuple(site for site in SITES if site in dict(widths))
    for site in sorted(named.difference(present)):
        expected = f"one that the chosen layers have, {present},"
        raise ValueError(check.complaint("a site in sites", site, expected))
    calls = [targets[number] for number in chosen]
    stored = [Site[site.upper()] for site in STORED_SITES if site in named]
    lasting = [target for site in stored for target in lasting_of(calls, site)]
    plan = Plan(
        targets=targets,
        images=images,
        seed=check.integer("seed", seed),
        sites=[site for site in SITES if site in named],
        layers=chosen,
        kind=kind,
        value=check.number("value", value).hex() if has_value else None,
        bits=[]
        if kind in WHOLE_KINDS
        else _bits(bits, max(w for site, w in widths if site in named)),
        bits_per_fault=0 if kind in WHOLE_KINDS else bits_per_fault,
        bit_error_rate=check.fraction("bit_error_rate", bit_error_rate) if has_rate else None,
        confidence=open_fraction(check, "confidence", confidence),
        samples=[],
        lasting=lasting,
        per=per,
        adjacent=adjacent,
    )
    return replace(
        plan, samples=[_samples(plan, site, samples, margin, exhaustive) for site in plan.sites]
    )
