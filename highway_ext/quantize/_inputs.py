"""Turns what a loader gives into calls of a model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.arguments import Checks
from .._core.batches import refuse_lone_image, refuse_values, require_iterable
from .._core.models import tensors_in

ForwardFn = Callable[[nn.Module, Any], Any]

_LABELS = {
    *("label", "labels", "target", "targets", "y", "gt", "annotations", "data_samples"),
}
_IMAGES = "image", "images", "img", "imgs", "pixel_values", "input", "inputs", "x", "data"


def _copied(values: Any, convert: Callable[[Tensor], Tensor] = Tensor.clone) -> Any:
    if isinstance(values, Mapping) and not isinstance(values, dict):
        return type(values)(_copied(dict(values), convert))  # type: ignore[call-arg]
    return torch_private.tree_map_only(Tensor, convert, values)


class Batch(NamedTuple):
    """One call. Each run gets a copy, since the model may change its input in place."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    forward_fn: ForwardFn | None = None
    is_seeded: bool = False  # A model that draws numbers then draws the same ones in every run.

    def __call__(self, model: nn.Module) -> Any:
        if not self.is_seeded:
            return self._run(model)
        cards = sorted({x.get_device() for x in self.tensors() if x.is_cuda})
        with torch.random.fork_rng(cards):
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in cards),
            ):
                generator.manual_seed(0)
            return self._run(model)

    def _run(self, model: nn.Module) -> Any:
        args = [_copied(each) for each in self.args]
        if self.forward_fn is not None:
            return self.forward_fn(model, *args)
        return model(*args, **_copied(self.kwargs))

    def tensors(self) -> list[Tensor]:
        values = [dict(each) if isinstance(each, Mapping) else each for each in self.args]
        return tensors_in((values, self.kwargs))

    def size(self) -> int | None:
        """Returns the number of rows that its tensors have, or None if they do not agree."""
        sizes = {len(x) if x.dim() else None for x in self.tensors()}
        is_stacked = any(x.dim() > 3 for x in self.tensors())
        return sizes.pop() if len(sizes) == 1 and is_stacked else None

    def rows(self, numbers: Iterable[int]) -> "Batch":
        picked = list(numbers)

        def pick(x: Tensor) -> Tensor:
            is_last = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
            layout = torch.channels_last if is_last and not x.is_contiguous() else None
            return x[picked].contiguous(memory_format=layout or torch.contiguous_format)

        return self.mapped(pick)

    def mapped(self, convert: Callable[[Tensor], Tensor]) -> "Batch":
        args = tuple(_copied(each, convert) for each in self.args)
        return self._replace(args=args, kwargs=_copied(self.kwargs, convert))

    def bytes(self) -> int:
        return sum(x.nbytes for x in self.tensors())


class _Signature:
    """Tells inputs from labels. Each reading picks the arguments of a call out of an item."""

    def __init__(self, model: nn.Module) -> None:
        found = inspect.signature(model.forward).parameters.values()
        self.positional = [p for p in found if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.required = [p for p in self.positional if p.default is p.empty]
        self.names = {p.name for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.takes_more = any(p.kind is p.VAR_POSITIONAL for p in found) and not self.required
        self.takes_any_name = any(p.kind is p.VAR_KEYWORD for p in found)

    def readings(self, item: Any) -> Iterator[Batch]:
        """Yields the calls that the item may stand for, the likeliest first."""
        if isinstance(item, Tensor):
            yield Batch((item,), {})
        elif isinstance(item, Mapping):
            yield from self._of_mapping(item)
        elif isinstance(item, (tuple, list)) and item:
            yield from self._of_sequence(item)

    def _of_mapping(self, item: Mapping[Any, Any]) -> Iterator[Batch]:
        required = {p.name for p in self.required}
        inputs = {k: v for k, v in item.items() if k not in _LABELS or k in required}
        named = {name: value for name, value in inputs.items() if name in self.names}
        if named and required <= named.keys():
            yield Batch((), named)
        if self.takes_any_name and not required:
            yield Batch((), inputs)
        if len(required) <= 1:
            images = [item[name] for name in _IMAGES if name in item]
            floats = [x for x in inputs.values() if isinstance(x, Tensor) and x.dim() > 2]
            yield from (
                Batch((x,), {}) for x in (images or floats)[:1] if images or len(floats) == 1
            )
            yield Batch((item,), {})

    def _of_sequence(self, item: Any) -> Iterator[Batch]:
        first, needed = item[0], max(len(self.required), 1)
        if isinstance(first, (tuple, list)) and len(item) <= 2 and len(first) >= needed > 1:
            yield Batch(tuple(first), {})
        if isinstance(first, Mapping) and len(item) <= 2:
            yield from self._of_mapping(first)
        is_images = all(
            isinstance(x, Tensor) and x.dim() == 3 and x.is_floating_point() for x in item
        )
        wants_list = self.positional and "list[" in str(self.positional[0].annotation).lower()
        if needed == 1 and isinstance(first, Tensor) and (is_images or wants_list):
            yield Batch((list(item),), {})
        count = needed
        while count < len(item) and self._is_optional_input(count, item[count]):
            count += 1
        for taken in range(min(count, len(item)), needed - 1, -1):
            yield Batch(tuple(item[:taken]), {})
        if needed == 1 and isinstance(first, (tuple, list)):
            yield Batch(tuple(first), {})
        if needed == 1 and len(item) > 1:
            yield Batch((item,), {})

    def _is_optional_input(self, place: int, value: Any) -> bool:
        """Class numbers, and anything but a tensor, are labels."""
        if not isinstance(value, Tensor) or value.dim() < 2:
            return False
        if place >= len(self.positional):
            return self.takes_more
        parameter = self.positional[place]
        is_like_input = value.is_floating_point() or value.dtype == torch.bool
        return is_like_input and parameter.default is None and parameter.name not in _LABELS


def batches(
    check: Checks, data: Any, model: nn.Module, forward_fn: ForwardFn | None
) -> Iterator[Batch]:
    """Yields a copy of each batch that is not empty, on the model's device and in its dtype."""
    require_iterable(check, data, np.ndarray, Mapping)
    like = next(
        (x for x in chain(model.parameters(), model.buffers()) if x.is_floating_point()), None
    )

    def moved(x: Tensor) -> Tensor:
        if like is not None:
            x = x.to(like.device, like.dtype if x.is_floating_point() and not forward_fn else None)
        return x.detach().clone()  # A loader may use its buffer again.

    signature, choice = _Signature(model), None
    for index, item in enumerate(data):
        name = f"calibration_data[{index}]"
        if forward_fn is None:
            options = list(signature.readings(_with_tensors(item)))
            if not options:
                expected = "a Tensor, an array, a tuple, a list or a dict (or forward_fn),"
                raise TypeError(check.complaint(f"{name}'s type", type(item), expected))
        else:
            options = [Batch((item,), {}, forward_fn)]
        if options[0].tensors() and not any(x.numel() for x in options[0].tensors()):
            continue
        if choice is None or choice[0] != len(options):
            tried = (each.mapped(moved) for each in options)
            choice = len(options), _first_that_runs(check, name, model, tried)
        yield _checked(check, name, options[choice[1]].mapped(moved))


def _with_tensors(item: Any) -> Any:
    def convert(array: Any) -> Any:
        if array.dtype.kind not in "biuf":
            return array
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))

    item = dict(item) if isinstance(item, Mapping) else item
    return torch_private.tree_map_only(np.ndarray, convert, item)


def _checked(check: Checks, name: str, batch: Batch) -> Batch:
    tensors = batch.tensors() if batch.forward_fn is None else []
    for x in tensors:
        # An additive mask may hold infinity.
        refuse_values(check, name, x, ~x.isfinite() if x is tensors[0] else x.isnan())
    return batch


def _first_that_runs(check: Checks, name: str, model: nn.Module, options: Iterable[Batch]) -> int:
    errors = []
    for number, batch in enumerate(options):
        x = batch.args[0] if batch.args and not batch.forward_fn else None
        if isinstance(x, Tensor):
            refuse_lone_image(check, name, x, model)
        for trial in [batch.rows(range(2)), batch] if (batch.size() or 0) > 2 else [batch]:
            try:
                trial(model)
                return number
            except Exception as error:
                failure = error
        errors.append(failure)
    raise ValueError(
        f"{check.caller}: the model fails on {name}: {errors[0]!r}. If it is to be called in "
        "another way, pass forward_fn=lambda model, batch: ..."
    ) from errors[0]
