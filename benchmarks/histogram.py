"""Times histogram matching beside its peers: `python -m benchmarks.histogram`."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from skimage import data, exposure
from torch import Tensor

from highway_ext import HistogramLoss, match_histograms, prepare_reference
from highway_ext.compat import skimage
from tests.matching.reference import assert_same, draw

from . import cub_recipe, measure
from .suites import Suite, command
from .tables import TIMES, Table, comparison, figure, ratio

Shapes = dict[str, tuple[int, ...]]

SHAPES: Shapes = {
    "features": (128, 368_640),
    "early layer": (64, 262_144),
    "late layer": (512, 4096),
    "instances": (16_384, 3136),
    "photograph": (3, 24_000_000),
}
DATA = "normal", "relu"
# Calls in one graph. The shortest take less time than the host needs to launch a graph.
_REPEATS = 10
_PHOTOGRAPH = 4000, 6000
_SCAN = 1000, 1000, 3
_SCENES = {
    "scene, uint16": (torch.uint16, (4, 6000 * 6000)),
    "volume, int16": (torch.int16, (1, 512 * 512 * 300)),
}
_VGG_FEATURES = (1, 64, 512, 512), (1, 256, 128, 128), (1, 512, 64, 64), (8, 512, 32, 32)
_CUB_ROWS = 8  # It sorts one row at a time, so it is a peer only where there are few.


def sort_recipe(x: Tensor, reference: Tensor) -> Tensor:
    return torch.empty_like(x).scatter_(1, x.sort().indices, reference.sort().values)


def exact_by_search(x: Tensor, reference: Tensor) -> Tensor:
    """Gives equal values the last of their ranks: exact, wherever the reference has no tie."""
    ranks = torch.searchsorted(x.sort().values, x, right=True)
    return reference.sort().values.gather(1, ranks - 1)


def check_near(found: Tensor, x: Tensor, reference: Tensor, ranks: float) -> None:
    """Checks two rows, which may be off by this many ranks and by the reference's ties."""
    found, x, reference = (each[:2].float().contiguous() for each in (found, x, reference))
    in_order = reference.sort().values
    wanted = exact_by_search(x, reference)
    expected = torch.searchsorted(in_order, wanted, right=True)
    lowest = torch.searchsorted(in_order, found)
    highest = torch.searchsorted(in_order, found, right=True)
    ties = expected - torch.searchsorted(in_order, wanted)
    assert ((lowest - ranks <= expected) & (expected <= highest + ties + ranks)).all()


def check_split(found: Tensor, x: Tensor, reference: Tensor) -> None:
    """Checks that two rows hold the reference's samples, in the order of `x`."""
    found, by_result = found[:2].sort()
    assert torch.equal(found, reference[:2].sort().values)
    by_input = x[:2].gather(1, by_result).argsort(stable=True)
    assert torch.equal(found.gather(1, by_input), found)


def pair(shape: tuple[int, ...], distribution: str, device: str) -> list[Tensor]:
    torch.manual_seed(0)
    return [draw(distribution, *shape, device=device) for _ in range(2)]


def cases(shapes: Shapes, device: str) -> Iterator[tuple[str, Tensor, Tensor]]:
    for name, shape in shapes.items():
        for distribution in DATA:
            x, reference = pair(shape, distribution, device)
            yield f"{name}, {distribution}", x, reference


def exact(shapes: Shapes, device: str) -> Iterator[Table]:
    times = {}
    for name, x, reference in cases(shapes, device):
        ours = partial(match_histograms, x, reference, dim=1)
        others = {
            "sort recipe": partial(sort_recipe, x, reference),
            "ours, ties split": partial(ours, ties="split"),
        }
        check_near(ours(), x, reference, 0)
        for work in others.values():
            check_split(work(), x, reference)
        repeats = _REPEATS if x.numel() < 10_000_000 else 1
        times[name] = {
            who: measure.graph_ms(w, repeats) for who, w in {"ours": ours, **others}.items()
        }
    yield Table("histogram.exact", "exact, float32", *comparison("ms", times))


def against_cub(shapes: Shapes, device: str) -> Iterator[Table]:
    times = {}
    few_rows = {name: shape for name, shape in shapes.items() if shape[0] <= _CUB_ROWS}
    for name, x, reference in cases(few_rows, device):
        ours = partial(match_histograms, x, reference, dim=1)
        theirs = cub_recipe.prepared(x, reference)
        check_near(ours(), x, reference, 0)
        check_split(theirs(), x, reference)
        times[name] = {"ours": measure.graph_ms(ours), "CUB recipe": measure.graph_ms(theirs)}
    if times:
        yield Table("histogram.cub", "exact, float32, a few long rows", *comparison("ms", times))


def against_copy(x: Tensor, ours: Callable[[], Tensor]) -> dict[str, float]:
    """In a graph, `clone` becomes a memcpy node, which an elementwise kernel can outrun."""
    copy = min(measure.graph_ms(x.clone, _REPEATS), measure.graph_ms(x.neg, _REPEATS))
    return {"copy": copy, "ours": measure.graph_ms(ours, _REPEATS)}


def binned(shapes: Shapes, device: str) -> Iterator[Table]:
    times = {}
    for name, x, reference in cases(shapes, device):
        ours = partial(match_histograms, x, prepare_reference(reference, dim=1, bins=256), dim=1)
        # Three bins of normal data: one of each side, and one of interpolation.
        check_near(ours(), x, reference, 3 * 0.02 * x.shape[1])
        times[name] = against_copy(x, ours)
    title = "256 bins, float32, prepared reference"
    yield Table("histogram.binned", title, *comparison("ms", times))


def in_layouts(values: Tensor) -> dict[str, Tensor]:
    """The rows as the channels of one image, or if they are too many, of several."""
    rows = len(values)
    images = values.unflatten(0, (-1, rows if rows <= 512 else math.gcd(rows, 256)))
    return {
        "float32": images,
        "float16": images.half(),
        "bfloat16": images.bfloat16(),
        "channels-last": images.mT.contiguous().mT,
    }


def layouts(shapes: Shapes, device: str) -> Iterator[Table]:
    for mode, bins in {"binned": 256, "exact": None}.items():
        times: dict[str, dict[str, float]] = {}
        for name, shape in shapes.items():
            inputs, references = map(in_layouts, pair(shape, "normal", device))
            times[name] = {}
            for layout, x in inputs.items():
                reference = prepare_reference(references[layout], dim=-1, bins=bins)
                ours = partial(match_histograms, x, reference, dim=-1)
                check_near(ours()[0], x[0], references[layout][0], 3 * 0.02 * shape[1])
                last = (each[-1, -1].cpu() for each in (x, references[layout]))
                assert_same(ours()[-1, -1], match_histograms(*last, bins=bins))
                if bins is None:
                    times[name][layout] = measure.graph_ms(ours, _REPEATS)
                else:
                    own = against_copy(x, ours)
                    times[name].setdefault("copy", own["copy"])
                    times[name][layout] = own["ours"]
        title = f"{mode}, other dtypes and layouts, prepared reference"
        yield Table(f"histogram.layouts-{mode}", title, *comparison("ms", times))


def scenes(_: Shapes, device: str) -> Iterator[Table]:
    times, megabytes = {}, []
    for name, (dtype, shape) in _SCENES.items():
        for bits in 12, 16:
            middle = 0 if dtype.is_signed else 2 ** (bits - 1)
            x, reference = (
                (middle + 2**bits * share * values.clamp(-4, 4)).int().to(dtype)
                for share, values in zip((0.1, 0.12), pair(shape, "normal", device), strict=True)
            )
            ours = partial(match_histograms, x, prepare_reference(reference, dim=1), dim=1)
            check_near(ours(), x, reference, 0)
            times[f"{name}, {bits} bits used"] = against_copy(x.view(torch.int16), ours)
            megabytes.append(figure(measure.peak_megabytes(ours) - x.nbytes / 1e6))
    header, rows = comparison("ms", times)
    rows = [[*row, cell] for row, cell in zip(rows, [*megabytes, ""], strict=True)]
    title = "exact, 16 bits, prepared reference"
    yield Table("histogram.scenes", title, [*header, "working memory, MB"], rows)


def loss(_: Shapes, device: str) -> Iterator[Table]:
    def gradient(x: Tensor, of: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.autograd.grad(of(x), x)[0]

    def by_sorting(style: Tensor, x: Tensor) -> Tensor:
        return F.mse_loss(x.flatten(2).sort().values, style)

    times = {}
    for shape in _VGG_FEATURES:
        x, style = pair(shape, "relu", device)
        losses = HistogramLoss(style), partial(by_sorting, style.flatten(2).sort().values)
        torch.testing.assert_close(*(each(x) for each in losses), rtol=1e-4, atol=0)
        x.requires_grad_()
        medians = measure.eager_ms(*(partial(gradient, x, each) for each in losses))
        name = f" {TIMES} ".join(map(str, shape))
        times[name] = dict(zip(["ours", "sort and mse_loss"], medians, strict=True))
    yield Table("histogram.loss", "HistogramLoss, eager, both passes", *comparison("ms", times))


def photographs(_: Shapes, device: str) -> Iterator[Table]:
    def tiled(photograph: object) -> Tensor:
        (height, width), tile = _PHOTOGRAPH, torch.as_tensor(photograph).to(device)
        repeats = height // tile.shape[0] + 1, width // tile.shape[1] + 1, 1
        return tile.repeat(repeats)[:height, :width].contiguous()

    interleaved = [tiled(data.astronaut()), tiled(data.coffee())]
    planar = [image.permute(2, 0, 1).reshape(3, -1).contiguous() for image in interleaved]
    ours = partial(match_histograms, *planar, dim=1)
    expected = exposure.match_histograms(*(image[0].cpu().numpy() for image in planar))
    assert torch.equal(ours()[0].cpu(), torch.from_numpy(expected).round().byte())
    others = partial(match_histograms, *interleaved, dim=(0, 1))
    assert torch.equal(others().permute(2, 0, 1).flatten(1), ours())
    times = {
        "channels first": against_copy(planar[0], ours),
        "channels last": against_copy(interleaved[0], others),
    }
    yield Table("histogram.photographs", "exact, uint8, 24 megapixels", *comparison("ms", times))


def checked(x: Tensor, reference: Tensor, bins: int | None) -> Callable[[], Tensor]:
    """A bin of awkward data may hold any share of it, so binned results are held to the CPU's."""
    work = partial(match_histograms, x, reference, dim=1, bins=bins)
    if bins is None:
        check_near(work(), x, reference, 0)
    else:
        assert_same(work()[-1], match_histograms(x[-1].cpu(), reference[-1].cpu(), bins=bins))
    return work


def awkward(shapes: Shapes, device: str) -> Iterator[Table]:
    kinds = "constant", "sorted", "heavy-tailed", "few values"
    rows = []
    for name, shape in shapes.items():
        pairs = [pair(shape, kind, device) for kind in ("normal", *kinds)]
        for bins in None, 256:
            works = [checked(x, reference, bins) for x, reference in pairs]
            working = (measure.peak_megabytes(works[0]) * 1e6 / pairs[0][0].nbytes - 1) / 2
            normal, *times = map(measure.graph_ms, works)
            cells = *(ratio(time / normal) for time in times), f"{working:.3f}{TIMES}"
            rows.append([f"{name}, {'binned' if bins else 'exact'}", *cells])
    title = "time against normal data, and working memory against both tensors"
    yield Table("histogram.awkward", title, ["", *kinds, "memory"], rows)


def integer_images() -> dict[str, dict[str, list[np.ndarray]]]:
    """By dtype and name, a channels-last image and its reference."""
    random = np.random.default_rng(0)
    astronaut, coffee = data.astronaut(), data.coffee()

    def scan(mean: int, deviation: int) -> np.ndarray:
        return random.normal(mean, deviation, _SCAN).clip(0, 2**16 - 1).astype(np.uint16)

    return {
        "uint8": {"astronaut": [astronaut, coffee], "coffee": [coffee, astronaut]},
        "uint16": {
            "12 bits used": [scan(1500, 400), scan(2000, 600)],
            "16 bits used": [scan(24_000, 6400), scan(32_000, 9600)],
        },
    }


def integers_on_cpu() -> Iterator[Table]:
    for dtype, images in integer_images().items():
        times = {}
        for name, arrays in images.items():
            ours, theirs = (
                partial(module.match_histograms, *arrays, channel_axis=-1)
                for module in (skimage, exposure)
            )
            np.testing.assert_array_equal(ours(), theirs(), strict=True)
            medians = measure.processor_ms_in_turns(ours, theirs)
            times[name] = dict(zip(["ours", "scikit-image"], medians, strict=True))
        title = f"CPU, {dtype} images, through compat.skimage"
        yield Table(f"histogram.cpu-{dtype}", title, *comparison("ms", times), ["scikit-image"])


def on_cpu(shapes: Shapes, device: str) -> Iterator[Table]:
    threads, times = torch.get_num_threads(), {}
    torch.set_num_threads(1)
    try:
        for name, x, reference in cases(shapes, device):
            ours = partial(match_histograms, x, reference, dim=1)
            arrays = x.numpy(), reference.numpy()
            theirs = partial(exposure.match_histograms, *arrays, channel_axis=0)
            assert torch.equal(ours(), torch.from_numpy(theirs()))
            works = {"ours": ours, "scikit-image": theirs}
            times[name] = {
                who: measure.cpu_ms(work, 1, warm_up=False) for who, work in works.items()
            }
        title = "CPU, exact, float32"
        yield Table("histogram.cpu", title, *comparison("ms", times), ["scikit-image"])
        yield from integers_on_cpu()
    finally:
        torch.set_num_threads(threads)


SUITES: dict[str, Suite] = {
    "exact": exact,
    "cub": against_cub,
    "binned": binned,
    "layouts": layouts,
    "scenes": scenes,
    "loss": loss,
    "photographs": photographs,
    "awkward": awkward,
    "cpu": on_cpu,
}


def main() -> None:
    command(__doc__, SUITES, SHAPES, "rows,samples", lambda *sizes: sizes)


if __name__ == "__main__":
    main()
