"""Checks a campaign's options, and turns them into a plan."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..._core.arguments import Checks
from ..._sites.fault import KINDS, SITES, STORED_SITES
from ..._sites.sites import Site
from .._table import Target
from ._plan import Plan
from ._statistics import open_fraction, sample_size

MOST_TRIALS = 2**48
MOST_IN_A_SPACE = 2**62
MOST_IN_A_TRIAL = 2**22

check = Checks("Campaign")


def checked_inputs(inputs: Any) -> Tensor:
    tensor = check.array("inputs", inputs, "one Tensor or array that holds every image").detach()
    if tensor.dim() < 2 or tensor.numel() == 0:
        expected = "[images, ...], with at least one image,"
        raise ValueError(check.complaint("inputs' shape", list(tensor.shape), expected))
    return tensor if isinstance(inputs, Tensor) else tensor.clone()


def checked_labels(labels: Any, count: int) -> np.ndarray | None:
    if labels is None:
        return None
    try:
        found = np.asarray(labels.tolist() if hasattr(labels, "tolist") else labels)
    except ValueError:
        problem = "labels has items of different shapes, but a class for each input is expected"
        raise ValueError(f"Campaign: {problem}") from None
    if found.dtype.kind not in "iu":
        raise TypeError(check.complaint("labels' dtype", str(found.dtype), "an integer type"))
    if found.shape != (count,):
        expected = f"[{count}], with a class for each input,"
        raise ValueError(check.complaint("labels' shape", list(found.shape), expected))
    return found.astype(np.int64)


def lasting_copy(option: Any) -> Any:
    """Copies an option that lists things, so that it can be read again later."""
    return list(option) if isinstance(option, (Iterator, list, set)) else option


def _listed(name: str, value: Any) -> list[Any]:
    """Returns the option as a list. A single item stands for a list of one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not items:
        raise ValueError(check.complaint(name, value, "at least one"))
    return items


def aliases_in(model: nn.Module) -> dict[str, list[str]]:
    """Maps each module's first name to all of its names. A shared module has several."""
    first_names = {module: name for name, module in model.named_modules()}
    aliases: dict[str, list[str]] = {}
    for alias, module in model.named_modules(remove_duplicate=False):
        aliases.setdefault(first_names[module], []).append(alias)
    return aliases


def _layers(names: Any, targets: list[Target], aliases: dict[str, list[str]]) -> list[int]:
    """Returns the places in `targets` of the calls made by, or inside, the named modules."""
    if names is None:
        return list(range(len(targets)))
    aliases = {target.layer: aliases.get(target.layer, [target.layer]) for target in targets}
    chosen = set()
    for name in _listed("layers", names):
        if not isinstance(name, str):
            raise TypeError(check.complaint("a name in layers", name, "a string"))
        inside = f"{name}." if name else ""
        found = {
            number
            for number, target in enumerate(targets)
            if any(f"{alias}.".startswith(inside) for alias in aliases[target.layer])
        }
        if not found:
            known = list(dict.fromkeys(target.layer for target in targets))
            near = ", ".join(map(repr, difflib.get_close_matches(name, known, cutoff=0)))
            expected = f"a module that takes faults, such as {near}, or one that holds some,"
            raise ValueError(check.complaint("a name in layers", name, expected))
        chosen |= found
    return sorted(chosen)


def _bits(bits: Any, width: int) -> list[int]:
    if bits is None:
        return list(range(width))
    listed = _listed("bits", bits[: width + 1] if isinstance(bits, range) else bits)
    chosen = {check.integer("a bit in bits", bit) for bit in listed}
    for bit in sorted(chosen):
        if not 0 <= bit < width:
            raise ValueError(check.complaint("a bit in bits", bit, f"one from 0 to {width - 1}"))
    return sorted(chosen)


def _at_most_one(**given: bool) -> None:
    names = [name for name, is_given in given.items() if is_given]
    if len(names) > 1:
        raise ValueError(f"Campaign: {names[0]} and {names[1]} cannot be given together")


def _samples(plan: Plan, site: str, samples: int | None, margin: float, exhaustive: bool) -> int:
    size, rate = plan.space(site).size, plan.bit_error_rate
    if size == 0:
        raise ValueError(
            f"Campaign: the site {site!r} has no fault that takes {plan.bits_per_fault} of the "
            f"bits {plan.bits}, since its format is too narrow"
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
        count = size * plan.images
    else:
        population = size * plan.images
        count = min(population, samples or sample_size(margin, plan.confidence, population))
    if count > MOST_TRIALS:
        raise ValueError(check.complaint(f"the number of {site} trials", count, "at most 2^48"))
    return count


def plan_of(
    targets: list[Target],
    *,
    aliases: dict[str, list[str]],
    lasting_of: Callable[[list[Target], Site], list[Target]],
    images: int,
    sites: Any,
    samples: Any,
    seed: Any,
    margin: Any,
    confidence: Any,
    exhaustive: Any,
    bit_error_rate: Any,
    layers: Any,
    bits: Any,
    bits_per_fault: Any,
    kind: Any,
    value: Any,
) -> Plan:
    """Plans a campaign over the calls in `targets`. The unchecked options are those of `Campaign`.

    `lasting_of(calls, site)` lists the weights or the biases that the calls read, each once.
    """
    named = {check.choice("a site in sites", site, SITES) for site in _listed("sites", sites)}
    kind, exhaustive = check.choice("kind", kind, KINDS), check.flag("exhaustive", exhaustive)
    bits_per_fault = check.count("bits_per_fault", bits_per_fault, 64)
    has_rate, has_value = bit_error_rate is not None, value is not None
    kind = "value" if has_value and kind == "flip" else kind  # as in Fault
    if has_value != (kind == "value"):
        expected = "a number" if kind == "value" else f"None, since kind is {kind!r},"
        raise ValueError(check.complaint("value", value, expected))
    _at_most_one(samples=samples is not None, margin=margin is not None, exhaustive=exhaustive)
    _at_most_one(bit_error_rate=has_rate, exhaustive=exhaustive)
    _at_most_one(bit_error_rate=has_rate, bits_per_fault=bits_per_fault > 1, value=has_value)
    _at_most_one(bits=bits is not None, value=has_value)
    samples = None if samples is None else check.count("samples", samples, MOST_TRIALS)
    margin = 0.01 if margin is None else open_fraction(check, "margin", margin)

    chosen = _layers(layers, targets, aliases)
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
        bits=[] if has_value else _bits(bits, max(w for site, w in widths if site in named)),
        bits_per_fault=0 if has_value else bits_per_fault,
        bit_error_rate=check.fraction("bit_error_rate", bit_error_rate) if has_rate else None,
        confidence=open_fraction(check, "confidence", confidence),
        samples=[],
        lasting=lasting,
    )
    return replace(
        plan, samples=[_samples(plan, site, samples, margin, exhaustive) for site in plan.sites]
    )
