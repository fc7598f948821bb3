"""The three ways of computing an activation's versions from those of its sources."""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ...._core.arguments import FLOAT_DTYPES
from ...._core.operators import operators
from ...._sites.forwards import has_foreign_forward
from ...._sites.sites import Site
from ....conv._functions import conv2d
from ....conv._linear import InstrumentableLinear
from ....conv._module import InstrumentableConv2d
from ....int8._arguments import BYTES
from ....int8._prepared import PreparedConv2d
from ..._inject_table import call_with_faults
from ..._own_kernels import corrupted
from ..._table import Target
from ...targets import takes_faults
from .._crashes import may_be_a_crash
from . import boxes
from .boxes import Window
from .graph import Graph
from .versions import Clean, Patches, Rows, Versions, boxes_round, memory_order, padded, united

# cuDNN takes at most 65,535 blocks. Counting each pixel as this many values keeps below that.
_FEWEST_CHANNELS = 32


class Crowded(Exception):
    """A step would make too large a tensor. `cut` splits the faults into halves of like cost."""

    def __init__(self, cut: int) -> None:
        self.cut = cut


class Raised(Exception):
    """The model's own code has raised on the version of one or more of these faults."""

    def __init__(self, faults: np.ndarray) -> None:
        self.faults = faults


def require_room(room: int, faults: np.ndarray, values: np.ndarray | int) -> None:
    """`values` is what each fault needs. A single fault always has room."""
    needs = np.broadcast_to(values, faults.shape)
    if len(faults) > 1 and needs.sum() > room:
        sums = np.cumsum(needs)
        raise Crowded(faults[max(np.searchsorted(sums, sums[-1] // 2), 1)])


@dataclass(frozen=True)
class Call:
    """What a step is given."""

    sources: list[Versions]
    clean: Clean  # its own output
    struck: np.ndarray  # the faults that strike in this step
    table: np.ndarray  # every fault's row
    room: int  # the most values in a tensor
    is_last_reader: bool  # of all its sources

    def rows_of(self, faults: np.ndarray, images: np.ndarray) -> np.ndarray:
        rows = self.table[faults]
        rows["image"] = images
        return rows


def is_planar(sample: Tensor) -> bool:
    """Whether an activation's versions are Patches."""
    return (
        sample.dim() == 4
        and sample.dtype in FLOAT_DTYPES
        and sample.is_contiguous()
        and sample[0, 0].numel() > 1
    )


def is_one_kernel(graph: Graph, node: fx.Node) -> bool:
    """Whether the node is one of our layers, which computes its convolution and nothing else."""
    layer = getattr(node.target, "__self__", graph.module_of(node))
    if isinstance(layer, PreparedConv2d):  # If it is given floats, it may compute in floats.
        return getattr(graph.samples[node.all_input_nodes[0]], "dtype", None) in BYTES
    return type(layer) in (InstrumentableConv2d, InstrumentableLinear)


def versions_of(clean: Clean, sample: Tensor, faults: np.ndarray, batch: Tensor) -> Versions:
    if is_planar(sample):
        return Patches.of_batch(clean, faults, batch)
    return Rows.of_batch(clean, faults, batch)


class Step:
    def __init__(self, graph: Graph, node: fx.Node, may_mask: bool) -> None:
        self.graph, self.node = graph, node
        self.sources = graph.sources[node]
        self.sample = graph.activations[node]
        self.may_mask = may_mask  # so that its versions are worth comparing with the clean ones

    def evaluate(self, tensors: list[Tensor], are_spare: bool = False, call: Any = None) -> Tensor:
        """Runs the node once. Only tensors that `are_spare` may be changed."""
        if self.node in self.graph.changes_its_input and not are_spare:
            tensors = [tensor.clone() for tensor in tensors]
        return self.graph.evaluate(self.node, dict(zip(self.sources, tensors, strict=True)), call)

    def on_batch(self, tensors: list[Tensor], are_spare: bool = False) -> Tensor:
        return self.evaluate(tensors, are_spare)

    def run(self, call: Call) -> Versions:
        raise NotImplementedError


class Whole(Step):
    """Any operation, on whole images, at most `chunk` at a time.

    If it `pads`, it is always given just so many, so that a library has no occasion to pick a
    kernel other than the one that was checked.
    """

    def __init__(
        self,
        graph: Graph,
        node: fx.Node,
        chunk: int,
        target: Target | None,
        *,
        pads: bool = True,
        may_mask: bool = True,
    ) -> None:
        super().__init__(graph, node, may_mask)
        self.chunk, self.target, self.pads = chunk, target, pads
        self._usual = self.sample.shape[1:], self._new_batch(1, "meta").stride()

    def on_batch(
        self, tensors: list[Tensor], are_spare: bool = False, rows: np.ndarray | None = None
    ) -> Tensor:
        """`rows` are faults, in order of their image."""
        count, device = len(tensors[0]), self.sample.device
        if count <= self.chunk:
            chunk = [self._chunk_of(tensor, 0) for tensor in tensors]
            result = self.evaluate(chunk, are_spare, self._with_faults(rows, 0))
            is_mostly_padding, result = len(result) > 2 * count, result[:count]
            if not is_mostly_padding and self._can_keep(result, [] if are_spare else tensors):
                return result
            return self._new_batch(count, device).copy_(result)
        output = self._new_batch(count, device)
        for first in range(0, count, self.chunk):
            chunk = [self._chunk_of(tensor, first) for tensor in tensors]
            result = self.evaluate(chunk, are_spare, self._with_faults(rows, first))
            output[first : first + self.chunk] = result[: count - first]
        return output

    def _new_batch(self, count: int, device: torch.device | str) -> Tensor:
        shape, order = (count, *self.sample.shape[1:]), memory_order(self.sample)
        return torch.empty_permuted(shape, order, dtype=self.sample.dtype, device=device)

    def _can_keep(self, result: Tensor, given: list[Tensor]) -> bool:
        """Whether a result needs no copy: it is laid out as a new batch, and shares no Patches."""
        if (
            (result.shape[1:], result.stride()) != self._usual
            or result.is_conj()
            or result.is_neg()
        ):
            return False
        # Patches are written in place, so neither they nor a view of them may be kept twice.
        address = result.untyped_storage().data_ptr()
        is_view = any(each.untyped_storage().data_ptr() == address for each in given)
        samples = (self.graph.activations[node] for node in (self.node, *self.sources))
        return not (is_view and any(map(is_planar, samples)))

    def _chunk_of(self, tensor: Tensor, first: int) -> Tensor:
        part = tensor[first : first + self.chunk]
        if not self.pads:
            return part
        if len(part) < self.chunk:
            return padded(part, self.chunk)
        # The order of a sum may depend on its alignment.
        return part if part.data_ptr() % 64 == 0 else part.clone()

    def _with_faults(self, rows: np.ndarray | None, first: int) -> Any:
        if rows is None or self.target is None:
            return None
        own = rows[slice(*np.searchsorted(rows["image"], [first, first + self.chunk]))].copy()
        own["image"] -= first
        layer = self.graph.module_of(self.node)
        return partial(call_with_faults, layer, self.target, own) if len(own) else None

    def run(self, call: Call) -> Versions:
        faults = united([call.struck, *(source.faults for source in call.sources)])
        sizes = [math.prod(source.clean.tensor.shape[1:]) for source in call.sources]
        require_room(call.room, faults, max(self.sample.numel(), *sizes))
        is_late = call.table["site"][call.struck] == Site.OUTPUT
        if not is_late.any() or not self._shows_the_layers_output():
            batch = self._computed(call, faults, call.struck)
        else:
            # The layer need not run for a fault that only changes one value of its clean output.
            early = call.struck[~is_late]
            others = np.setdiff1d(faults, call.struck[is_late], assume_unique=True)
            batch = self._computed(call, others, early) if len(others) else call.clean.tensor[:0]
            batch = Rows.of_batch(call.clean, others, batch).copied(faults)
            self._strike(
                batch,
                np.searchsorted(faults, call.struck[is_late]),
                call.table[call.struck[is_late]],
            )
        return versions_of(call.clean, self.sample, faults, batch)

    def _computed(self, call: Call, faults: np.ndarray, struck: np.ndarray) -> Tensor:
        rows = call.rows_of(struck, np.searchsorted(faults, struck)) if len(struck) else None
        tensors = [source.whole(faults) for source in call.sources]
        try:
            return self.on_batch(tensors, rows=rows)
        except Exception as error:
            if not may_be_a_crash(error, self.sample.device):
                raise
            raise Raised(faults) from error

    def _shows_the_layers_output(self) -> bool:
        """Whether the activation is the very tensor that an output fault's index lies in."""
        layer: Any = self.graph.module_of(self.node)
        places = self.target.places if self.target else None
        return (
            places is not None
            and not (layer._forward_hooks or has_foreign_forward(layer))
            and (is_one_kernel(self.graph, self.node) or not takes_faults(layer))
            and places.shapes.get(Site.OUTPUT) == self.sample.shape[1:]
            and places.dtypes[Site.OUTPUT] == self.sample.dtype
        )

    def _strike(self, batch: Tensor, images: np.ndarray, rows: np.ndarray) -> None:
        """Applies one output fault to each of these images, in place."""
        assert self.target is not None and self.target.places is not None
        index = np.stack([images, *np.unravel_index(rows["place"], self.sample.shape[1:])])
        where = torch.from_numpy(index).to(batch.device, non_blocking=True).unbind()
        rows["image"] = np.arange(len(rows))
        rows = self.target.places.drawn(rows)
        rows["place"] = 0
        batch[where] = corrupted(batch[where], 0, rows, self.target.places)


class Pointwise(Step):
    """An operation in which each pixel depends on that pixel alone."""

    def run(self, call: Call) -> Versions:
        sources: Any = call.sources
        first: Patches = sources[0]
        if len(sources) == 1 and first.is_packed():
            pixels = self.evaluate([first.pixels], call.is_last_reader)
            return Patches(call.clean, first.faults, first.dirty, first.held, pixels)

        faults = united([source.faults for source in sources])
        dirty = boxes_round(sources, faults)
        if any(each.is_spread_batch() and len(each.faults) == len(faults) for each in sources):
            are_spare = call.is_last_reader and not any(each.is_shared for each in sources)
            batch = self.evaluate([each.whole(faults) for each in sources], are_spare)
            return replace(Patches.of_batch(call.clean, faults, batch), dirty=dirty)
        require_room(
            call.room, faults, boxes.areas(dirty) * max(self.sample.shape[1], _FEWEST_CHANNELS)
        )
        tensors = [
            each.pixels if each.holds_just(faults, dirty) else each.gather(faults, dirty)
            for each in sources
        ]
        are_spare = call.is_last_reader or all(
            tensor is not each.pixels for tensor, each in zip(tensors, sources, strict=True)
        )
        return Patches.of_boxes(call.clean, faults, dirty, self.evaluate(tensors, are_spare))


class Windowed(Step):
    """An operation in which each pixel depends on a window of one source."""

    def __init__(self, graph: Graph, node: fx.Node, may_mask: bool, window: Window) -> None:
        super().__init__(graph, node, may_mask)
        self.window = window

    def reached_from(self, source: Patches) -> tuple[np.ndarray, np.ndarray]:
        """Returns the faults that the window sees, and their boxes in the output."""
        dirty = boxes.reached(source.dirty, self.window, *self.sample.shape[2:])
        seen = boxes.areas(dirty) > 0
        return (
            (source.faults, dirty) if seen.all() else (source.faults[seen], dirty.compress(seen, 1))
        )

    def hooked(self, pixels: Tensor) -> Tensor:
        """Applies the module's forward hooks, which are pointwise."""
        module = self.graph.module_of(self.node)
        for hook in () if module is None else module._forward_hooks.values():
            pixels = hook(module, (), pixels)
        return pixels

    def values_a_pixel(self, source: Patches) -> int:
        gathered = source.pixels.shape[1] * self.window.taps
        return max(gathered, self.sample.shape[1], _FEWEST_CHANNELS)


class MaxPool(Windowed):
    def run(self, call: Call) -> Versions:
        source: Any = call.sources[0]
        faults, dirty = self.reached_from(source)
        if not len(faults):
            return Patches.none(call.clean)
        require_room(call.room, faults, boxes.areas(dirty) * self.values_a_pixel(source))
        taps = self.window.taps
        columns = source.gather(faults, dirty, self.window, outside=-np.inf)
        # It meets the taps in the same order, which decides between zeros and between NaNs.
        pixels = F.max_pool2d(columns.view(len(columns), -1, taps, call.clean.block), (taps, 1))
        return Patches.of_boxes(call.clean, faults, dirty, self.hooked(pixels))


class Convolution(Windowed):
    def __init__(self, graph: Graph, node: fx.Node, layer: nn.Conv2d, target: Target) -> None:
        size, stride, dilation = (
            _pair(value) for value in (layer.kernel_size, layer.stride, layer.dilation)
        )
        left, _, top, _ = layer._reversed_padding_repeated_twice
        super().__init__(graph, node, False, Window(size, stride, (top, left), dilation))
        self.layer, self.target = layer, target
        self.weight = layer.weight.flatten(1)[:, :, None, None]

    def run(self, call: Call) -> Versions:
        given: Any = call.sources[0]
        if given.is_spread_batch() and not len(call.struck):
            return self._on_whole_images(call, given)
        sites = call.table["site"][call.struck]
        # A weight or bias that an earlier call has read meets an input that it has already changed.
        is_again = len(call.struck) and len(given.faults) and call.struck[0] <= given.faults[-1]
        source = given.only(~np.isin(given.faults, call.struck)) if is_again else given
        faults, dirty = self.reached_from(source)
        image = max(source.clean.tensor[0].numel(), self.sample.numel())
        pixel = self.values_a_pixel(source)
        joining = np.where(sites >= Site.INPUT, pixel * self.window.taps, image)
        needs = np.concatenate([boxes.areas(dirty) * pixel, joining])
        everyone = np.concatenate([faults, call.struck])
        order: Any = np.argsort(everyone) if is_again else slice(None)
        require_room(call.room, everyone[order], needs[order])

        parts = [self._convolve(call, source, faults, dirty, call.struck[sites >= Site.OUTPUT])]
        if len(struck := call.struck[sites == Site.INPUT]):
            # Only this layer reads the struck value.
            dirty, table = self._in_pixels(call, struck, Site.INPUT, first=0)
            pixels = operators.corrupt(self.target.layer, source.gather(struck, dirty), table)
            own = Patches.of_boxes(source.clean, struck, dirty, pixels)
            parts.append(self._convolve(call, own, *self.reached_from(own), struck[:0]))
        if len(struck := call.struck[sites < Site.INPUT]):
            rows = call.rows_of(struck, np.arange(len(struck)))
            inputs = given.whole(struck) if is_again else given.clean.rows(struck)
            batch = call_with_faults(self.layer, self.target, rows, inputs)
            parts.append(Patches.of_batch(call.clean, struck, batch).repacked())
        return reduce(Patches.joined, [part for part in parts if len(part.faults)] or parts[:1])

    def _on_whole_images(self, call: Call, source: Patches) -> Patches:
        """Spares the windows' copy, which a depthwise layer would read only once."""
        require_room(call.room, source.faults, self.sample.numel())
        batch = self.layer(source.whole(source.faults))
        dirty = boxes.reached(source.dirty, self.window, *self.sample.shape[2:])
        result = replace(Patches.of_batch(call.clean, source.faults, batch), dirty=dirty)
        seen = boxes.areas(dirty) > 0
        return result if seen.all() else result.only(seen)

    def _in_pixels(
        self, call: Call, struck: np.ndarray, site: Site, first: int
    ) -> tuple[np.ndarray, Tensor]:
        """Returns each fault's pixel as a box, and their table once laid out from `first`."""
        rows = call.rows_of(struck, first + np.arange(len(struck)))
        _, y, x = np.unravel_index(rows["place"], self.target.shapes[site])
        assert self.target.places is not None
        rows = self.target.places.drawn(rows)
        channel, _, _ = np.unravel_index(rows["place"], self.target.shapes[site])
        block, pixel = np.divmod(rows["image"], call.clean.block)
        zero = np.zeros_like(block)
        columns = rows["site"], rows["kind"], block, rows["step"], channel, zero, pixel, zero
        return boxes.single(y, x), torch.from_numpy(np.stack([*columns, rows["operand"]], axis=1))

    def _convolve(
        self, call: Call, source: Patches, faults: np.ndarray, dirty: np.ndarray, struck: np.ndarray
    ) -> Patches:
        """Each of `struck` changes one output, and is numbered after all earlier faults."""
        weight, bias, groups = self.weight, self.layer.bias, self.layer.groups
        if len(struck):
            own, table = self._in_pixels(call, struck, Site.OUTPUT, boxes.areas(dirty).sum())
            faults, dirty = np.concatenate([faults, struck]), np.hstack([dirty, own])
            columns = source.gather(faults, dirty, self.window)
            pixels = operators.conv2d_with_faults(
                self.target.layer, columns, weight, bias, [1], [0], [1], groups, table
            )
        elif not len(faults):
            return Patches.none(call.clean)
        elif self.window == Window() and source.is_packed():
            pixels = conv2d(source.pixels, weight, bias, groups=groups)
            return Patches(call.clean, faults, dirty, source.held, self.hooked(pixels))
        else:
            pixels = conv2d(source.gather(faults, dirty, self.window), weight, bias, groups=groups)
        return Patches.of_boxes(call.clean, faults, dirty, self.hooked(pixels))


def _pair(value: Any) -> tuple[int, int]:
    first, second = np.broadcast_to(value, 2).tolist()
    return first, second


def pooling_window(options: dict[str, Any]) -> Window:
    return Window(
        *(_pair(options[name]) for name in ("kernel_size", "stride", "padding", "dilation"))
    )
