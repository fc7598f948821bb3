"""Fault."""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from .._core.arguments import Checks
from .._core.stored import Versioned
from .sites import Kind, Site

SITES = tuple(site.name.lower() for site in Site)
KINDS = tuple(kind.name.lower() for kind in Kind)
STORED_SITES = ("weight", "bias")  # whose values outlast a call
WHOLE_KINDS = ("value", "random")  # which replace a value, and so name no bits
_check = Checks("Fault")


def _default_call(site: str) -> int | None:
    return None if site in STORED_SITES else 0


def _natural(name: str, value: Any) -> int:
    if getattr(value, "ndim", None) == 0:
        value = value.tolist()
    if (number := _check.integer(name, value)) < 0:
        raise ValueError(_check.complaint(name, value, "0 or more"))
    return number


def _naturals(name: str, value: Any) -> tuple[int, ...]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (str, bytes)) or not isinstance(value, Iterable):
        return (_natural(name, value),)
    return tuple(_natural(f"{name}[{i}]", item) for i, item in enumerate(value))


def _entry(name: str, value: Any) -> int | slice:
    """Returns a number, or a slice in the one spelling that equal slices share."""
    if not isinstance(value, slice):
        return _natural(name, value)
    start, stop, stride = (
        None if part is None else _natural(f"{name}.{field}", part)
        for field, part in [("start", value.start), ("stop", value.stop), ("step", value.step)]
    )
    if stride == 0 or (stop is not None and stop <= (start or 0)):
        raise ValueError(_check.complaint(name, value, "a slice that is not empty"))
    return slice(start or None, stop, None if stride == 1 else stride)


def _index(value: Any) -> tuple[int | slice, ...]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (str, bytes)) or not isinstance(value, Iterable):
        return (_entry("index", value),)
    return tuple(_entry(f"index[{i}]", item) for i, item in enumerate(value))


def plain(entry: Any) -> Any:
    """Returns a slice's three parts, which can be hashed and stored, and anything else as it is."""
    return (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else entry


def _literal(value: float) -> str:
    sign = "-" if math.copysign(1, value) < 0 else ""
    return repr(value) if math.isfinite(value) else f"float('{sign}{abs(value)}')"


@dataclass(frozen=True, eq=False, repr=False)
class Fault(Versioned):
    """One corruption of a value, or of a slice of values, in one layer.

    Args:
        layer: a name from `model.named_modules()`. `conv2d` ignores it, so there it may be None.
        site: "weight", "bias", "input", "output", "accumulator", "input_operand" or
            "weight_operand". The last three are in the sum behind one output.
        index: the value's position, without the batch. For the last three sites it is the
            output's position. Any entry may be a slice.
        bits: one or several, counted from the least significant, 0.
        kind: "flip", "stuck_at_0", "stuck_at_1", "random", or "value", which `value` implies.
        value: what replaces the value, in place of `bits`.
        seed: decides the values of kind "random", which replaces every bit. The default is 0.
        step: the multiply, from 0, whose operand or whose result is struck, or a slice of them.
        parameter: the name of the weight or bias, in a layer that has several.
        image: the struck image's position in the batch, or None for every image.
        call: which of the layer's calls in a forward pass, from 0, or None for every call. The
            default is None for a weight or a bias, and 0 for any other site.
        forward: which forward pass of the `inject` block, from 0, or None for every pass.

    Returns:
        An immutable, hashable description, to pass to `inject` or to `conv2d`.

    Example:
        >>> Fault("conv1", "accumulator", (5, 0, 3), bits=30, step=17)
        Fault('conv1', 'accumulator', (5, 0, 3), bits=(30,), step=17)
    """

    layer: str | None
    site: str
    index: Any
    _: KW_ONLY
    bits: Any = None
    kind: str = "flip"
    value: float | None = None
    seed: int | None = None
    step: Any = None
    parameter: str | None = None
    image: int | None = None
    call: Any = ...
    forward: int | None = None

    def __post_init__(self) -> None:
        if self.layer is not None and not isinstance(self.layer, str):
            raise TypeError(_check.complaint("layer's type", type(self.layer), "a module's name"))
        site, kind = (
            _check.choice("site", self.site, SITES),
            _check.choice("kind", self.kind, KINDS),
        )
        bits = () if self.bits is None else tuple(sorted(_naturals("bits", self.bits)))
        if self.value is not None and kind == "flip" and not bits:
            kind = "value"
        self._check_effect(kind, bits)
        if site.endswith("operand") and self.step is None:
            raise ValueError(_check.complaint("step", None, f"a number, for site {site!r},"))
        if Site[site.upper()] < Site.ACCUMULATOR and self.step is not None:
            raise ValueError(_check.complaint("step", self.step, f"None, for site {site!r},"))
        if self.parameter is not None and not isinstance(self.parameter, str):
            raise TypeError(_check.complaint("parameter's type", type(self.parameter), "a name"))
        if self.parameter is not None and site not in STORED_SITES:
            expected = f"None, for site {site!r},"
            raise ValueError(_check.complaint("parameter", self.parameter, expected))
        seed = 0 if self.seed is None else _natural("seed", self.seed)
        call = _default_call(site) if self.call is ... else self.call
        vars(self).update(
            layer=None if self.layer is None else str(self.layer),
            site=site,
            index=_index(self.index),
            bits=bits,
            kind=kind,
            value=None if self.value is None else _check.number("value", self.value),
            seed=seed if kind == "random" else None,
            step=None if self.step is None else _entry("step", self.step),
            parameter=None if self.parameter is None else str(self.parameter),
            image=None if self.image is None else _natural("image", self.image),
            call=None if call is None else _natural("call", call),
            forward=None if self.forward is None else _natural("forward", self.forward),
        )

    def _check_effect(self, kind: str, bits: tuple[int, ...]) -> None:
        if kind != "random" and self.seed is not None:
            raise ValueError(_check.complaint("seed", self.seed, f"None, for kind {kind!r},"))
        if kind in WHOLE_KINDS and bits:
            raise ValueError(_check.complaint("bits", self.bits, f"None, for kind {kind!r},"))
        if kind == "value":
            if self.value is None:
                raise ValueError(_check.complaint("value", None, "a number, for kind 'value',"))
        elif self.value is not None:
            raise ValueError(_check.complaint("value", self.value, f"None, for kind {kind!r},"))
        elif kind != "random" and (not bits or bits[-1] > 63 or len(set(bits)) < len(bits)):
            raise ValueError(
                _check.complaint("bits", self.bits, "one bit from 0 to 63, or several distinct")
            )

    def _key(self) -> tuple[Any, ...]:
        """A value counts by its bits, so NaN equals itself, and -0 differs from 0."""
        where = self.layer, self.site, self.parameter, tuple(map(plain, self.index)), self.image
        return *where, self.forward, self.call, plain(self.step), self.kind, operand_of(self)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Fault) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        parts = [repr(self.layer), repr(self.site), repr(self.index)]
        parts += [f"bits={self.bits}"] if self.bits else []
        parts += [f"kind={self.kind!r}"] if self.kind != "flip" else []
        parts += [f"value={_literal(self.value)}"] if self.value is not None else []
        for name in "seed", "step", "parameter", "image":
            parts += [f"{name}={getattr(self, name)!r}"] if getattr(self, name) is not None else []
        parts += [f"call={self.call}"] if self.call != _default_call(self.site) else []
        parts += [f"forward={self.forward}"] if self.forward is not None else []
        return f"Fault({', '.join(parts)})"


def operand_of(fault: Fault) -> int:
    """Returns the fault's mask of bits, its seed, or the bits of its float64 value, signed."""
    if fault.seed is not None:
        return fault.seed
    if fault.value is not None:
        packed = struct.pack("d", fault.value)
    else:
        packed = struct.pack("Q", sum(1 << bit for bit in fault.bits))
    return struct.unpack("q", packed)[0]


def effect_of(kind: Kind, operand: int) -> dict[str, Any]:
    """Undoes `operand_of`: returns the keywords that give a Fault this kind and operand."""
    if kind == Kind.RANDOM:
        return {"kind": "random", "seed": operand}
    if kind == Kind.VALUE:
        return {"kind": "value", "value": struct.unpack("d", struct.pack("q", operand))[0]}
    return {"kind": KINDS[kind], "bits": [bit for bit in range(64) if operand >> bit & 1]}


def listed(check: Checks, faults: Any) -> Sequence[Fault]:
    if isinstance(faults, Fault):
        return [faults]
    if isinstance(faults, (str, bytes)) or not isinstance(faults, Iterable):
        expected = "a Fault, or an iterable of them,"
        raise TypeError(check.complaint("faults's type", type(faults), expected))
    found = list(faults)
    for number, fault in enumerate(found):
        if not isinstance(fault, Fault):
            raise TypeError(check.complaint(f"faults[{number}]'s type", type(fault), "a Fault"))
    return found
