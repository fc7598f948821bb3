"""Times int8 convolution beside its peers: `python -m benchmarks.int8`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from highway_ext import int8_conv2d, quantized_conv2d
from highway_ext.int8 import _paths
from highway_ext.int8._prepared import PreparedConv2d
from tests.int8 import reference

from . import cudnn_int8, int8_models, measure
from .layers import DEPTHWISE, FIELDS, RESNET_LAYERS, Layer, Layers
from .suites import Suite, command
from .tables import TIMES, Table, comparison, ratio

SHAPES = RESNET_LAYERS | {
    "image": Layer(1, 64, 224, 64, 3, 1),
    "unet": Layer(8, 640, 32, 640, 3, 1),
    "vae": Layer(1, 256, 512, 256, 3, 1),
    "stem": Layer(64, 4, 224, 64, 7, 2),
    "depthwise": DEPTHWISE,
}
# Calls in one graph. A layer takes about as long as the host needs to launch a graph.
_REPEATS = 20
_COPIED_FLOATS = 1 << 28


class Case:
    """Random channels-last data for a layer, and a multiplier that uses the output's range."""

    def __init__(self, layer: Layer, device: str) -> None:
        def draw(*shape: int) -> Tensor:
            return torch.randint(-127, 128, shape, dtype=torch.int8, device=device)

        self.input = draw(layer.batch, layer.size, layer.size, layer.inputs).permute(0, 3, 1, 2)
        self.weight = draw(*layer.weight_shape)
        self.geometry = None, *layer.window
        self.multiplier = 0.008 / self.weight[0].numel() ** 0.5
        self.options: dict[str, Any] = {
            "input_scale": self.multiplier,
            "weight_scale": 1.0,
            "output_scale": 1.0,
            "out_dtype": torch.int8,
        }

    def prepared(self) -> Callable[[], Tensor]:
        """A layer whose weights are packed once, as in a quantized model."""
        layer = PreparedConv2d(self.weight, *self.geometry, input_dtype=torch.int8, **self.options)
        return self.checked(partial(layer, self.input), self.options)

    def function(self, input: Tensor | None = None, **changes: Any) -> Callable[[], Tensor]:
        options = {k: v for k, v in (self.options | changes).items() if v is not None}
        input = self.input if input is None else input
        work = partial(quantized_conv2d, input, self.weight, *self.geometry, **options)
        return self.checked(work, options)

    def unchecked(self, **changes: Any) -> Tensor:
        return quantized_conv2d(self.input, self.weight, *self.geometry, **self.options | changes)

    def sums(self) -> Callable[[], Tensor]:
        work = partial(int8_conv2d, self.input, self.weight, *self.geometry)
        return self.checked(work, {}, reference.int8_conv2d)

    def checked(
        self,
        work: Callable[[], Tensor],
        options: dict[str, Any],
        plain: Callable[..., Tensor] = reference.quantized_conv2d,
    ) -> Callable[[], Tensor]:
        """Checks the last image's first outputs."""
        extent = self.geometry[1] + self.weight.shape[2]  # Two outputs reach no further.
        corner = self.input[-1:, :, :extent, :extent]
        expected = plain(corner, self.weight, *self.geometry, **options)
        reference.assert_same(work()[-1:, :, :2, :2], expected[:, :, :2, :2])
        return work


def microseconds(work: Callable[[], object]) -> float:
    return 1000 * measure.graph_ms(work, _REPEATS)


def copied_bytes_per_microsecond(device: str) -> float:
    """By a kernel: in a graph, a plain copy becomes a slower transfer."""
    source = torch.randn(_COPIED_FLOATS, device=device)
    return 2 * source.nbytes / (1000 * measure.graph_ms(source.neg))


def against_cudnn(layers: Layers, device: str) -> Iterator[Table]:
    rate = copied_bytes_per_microsecond(device)
    dense, thin = {}, []
    for name, layer in layers.items():
        case = Case(layer, device)
        work = case.prepared()
        output = work()
        engine = cudnn_int8.best_engine(
            case.input, case.weight, layer.stride, case.multiplier, output
        )
        ours, function, peer = measure.graphs_in_turns(
            work, case.function(), engine, repeats=_REPEATS
        )
        if layer.inputs // layer.groups > 4:
            dense[name] = {"cuDNN": peer, "packed once": ours, "quantized_conv2d": function}
        else:
            bound = (case.input.numel() + output.numel()) / rate
            cells = f"{peer:.0f} ({peer / ours:.0f}{TIMES})", f"{bound:.1f} ({ratio(ours / bound)})"
            thin.append([name, f"{ours:.1f}", f"{function:.1f}", *cells])
    if dense:
        yield Table("int8.layers", "Dense layers", *comparison("µs", dense, inverse=True))
    if thin:
        header = "µs", "packed once", "quantized_conv2d", "cuDNN", "memory bound"
        yield Table("int8.layers-thin", "Stems and depthwise layers", header, thin)


def variations(layers: Layers, device: str) -> Iterator[Table]:
    rows = []
    for name, layer in layers.items():
        case = Case(layer, device)
        works: dict[str, Callable[[], Tensor]] = {
            "plain": case.function(),
            "input zero point": case.function(input_zero_point=3),
            "weight zero point": case.function(weight_zero_point=3),
            "float16 out": case.function(out_dtype=torch.float16, output_scale=None),
            "int32 out": case.sums(),
            "NCHW": case.function(case.input.contiguous()),
        }
        times = {title: microseconds(work) for title, work in works.items()}
        for generation in "ampere", "turing", "pascal":
            with _paths.force(generation):
                times[f"as {generation.title()}"] = microseconds(case.function())
        rows.append([name, *(f"{time:.0f}" for time in times.values())])
    yield Table("int8.variations", "The functions, with one thing changed", ["µs", *times], rows)


def on_cpu(layers: Layers, device: str) -> Iterator[Table]:
    times = {}
    for name, layer in layers.items():
        case = Case(layer._replace(batch=1), device)
        weight = case.weight.float().contiguous(memory_format=torch.channels_last)
        peer = partial(F.conv2d, case.input.float(), weight, *case.geometry)
        times[name] = {
            "ours": measure.cpu_ms(case.prepared(), 9),
            "float32": measure.cpu_ms(peer, 9),
        }
    yield Table("int8.cpu", "CPU, one image", *comparison("ms", times))
    yield int8_models.on_cpu()


SUITES: dict[str, Suite] = {
    "layers": against_cudnn,
    "variations": variations,
    "models": lambda _, device: int8_models.against_float16(device),
    "throughput": lambda _, device: int8_models.throughput(device),
    "tiers": lambda _, device: int8_models.on_each_tier(device),
    "cpu": on_cpu,
}


def main() -> None:
    command(__doc__, SUITES, SHAPES, FIELDS, Layer)


if __name__ == "__main__":
    main()
