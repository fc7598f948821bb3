"""Times histogram matching beside its peers: `python -m benchmarks.histogram`."""

from collections.abc import Callable
from functools import partial

import torch
from skimage import data, exposure
from torch import Tensor

from highway_ext import match_histograms, prepare_reference
from tests.histogram.reference import draw

from .measure import cpu_ms, graph_ms, peak_megabytes, print_comparison, print_table, run_suites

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


def sort_recipe(x: Tensor, reference: Tensor) -> Tensor:
    return torch.empty_like(x).scatter_(1, x.sort().indices, reference.sort().values)


def exact_by_search(x: Tensor, reference: Tensor) -> Tensor:
    """Gives equal values the last of their ranks: exact, wherever the reference has no tie."""
    ranks = torch.searchsorted(x.sort().values, x, right=True)
    return reference.sort().values.gather(1, ranks - 1)


def check_near(found: Tensor, x: Tensor, reference: Tensor, ranks: float) -> None:
    """Checks two rows, which may be off by this many ranks and by the reference's ties."""
    found, x, reference = found[:2].float(), x[:2].float(), reference[:2].float()
    in_order = reference.sort().values
    expected = torch.searchsorted(in_order, exact_by_search(x, reference), right=True)
    lowest = torch.searchsorted(in_order, found)
    highest = torch.searchsorted(in_order, found, right=True)
    ties = expected - torch.searchsorted(in_order, exact_by_search(x, reference))
    assert ((lowest - ranks <= expected) & (expected <= highest + ties + ranks)).all()


def pair(shape: tuple[int, ...], distribution: str, device: str = "cuda") -> list[Tensor]:
    torch.manual_seed(0)
    return [draw(distribution, *shape, device=device) for _ in range(2)]


def exact(shapes: Shapes) -> None:
    times = {}
    for name, shape in shapes.items():
        for distribution in DATA:
            x, reference = pair(shape, distribution)
            ours = partial(match_histograms, x, reference, dim=1)
            check_near(ours(), x, reference, 0)
            times[f"{name}, {distribution}"] = {
                "ours": graph_ms(ours, _REPEATS),
                "sort recipe": graph_ms(partial(sort_recipe, x, reference), _REPEATS),
                "ours, ties split": graph_ms(partial(ours, ties="split"), _REPEATS),
            }
    print_comparison("exact, float32", "ms", times)


def against_copy(x: Tensor, ours: Callable[[], Tensor]) -> dict[str, float]:
    """In a graph, `clone` becomes a memcpy node, which an elementwise kernel can outrun."""
    copy = min(graph_ms(x.clone, _REPEATS), graph_ms(x.neg, _REPEATS))
    return {"copy": copy, "ours": graph_ms(ours, _REPEATS)}


def binned(shapes: Shapes) -> None:
    times = {}
    for name, shape in shapes.items():
        for distribution in DATA:
            x, reference = pair(shape, distribution)
            ours = partial(
                match_histograms, x, prepare_reference(reference, dim=1, bins=256), dim=1
            )
            # Three bins of normal data: one of each side, and one of interpolation.
            check_near(ours(), x, reference, 3 * 0.02 * shape[1])
            times[f"{name}, {distribution}"] = against_copy(x, ours)
    print_comparison("256 bins, float32, prepared reference", "ms", times)


def photographs(_: Shapes) -> None:
    def tiled(photograph: object) -> Tensor:
        return torch.as_tensor(photograph).cuda().repeat(10, 12, 1)[:4000, :6000].contiguous()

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
    print_comparison("exact, uint8, 3 x 24,000,000", "ms", times)


def awkward(shapes: Shapes) -> None:
    kinds = "constant", "sorted", "heavy-tailed", "few values"
    rows = []
    for name, shape in shapes.items():
        for bins in None, 256:
            normal = pair(shape, "normal")
            megabytes = peak_megabytes(partial(match_histograms, *normal, dim=1, bins=bins))
            working = (megabytes * 1e6 / normal[0].nbytes - 1) / 2
            times = [
                graph_ms(partial(match_histograms, *pair(shape, kind), dim=1, bins=bins))
                for kind in ("normal", *kinds)
            ]
            ratios = (f"{time / times[0]:.2f}x" for time in times[1:])
            rows.append([f"{name}, {'binned' if bins else 'exact'}", *ratios, f"{working:.3f}x"])
    title = "time against normal data, and working memory against both tensors"
    print_table(title, ["", *kinds, "memory"], rows)


def on_cpu(shapes: Shapes) -> None:
    threads, times = torch.get_num_threads(), {}
    torch.set_num_threads(1)
    for name, shape in shapes.items():
        for distribution in DATA:
            x, reference = pair(shape, distribution, "cpu")
            ours = partial(match_histograms, x, reference, dim=1)
            theirs = partial(
                exposure.match_histograms, x.numpy(), reference.numpy(), channel_axis=0
            )
            assert torch.equal(ours(), torch.from_numpy(theirs()))
            times[f"{name}, {distribution}"] = {
                "ours": cpu_ms(ours, samples=1, warm_up=False),
                "scikit-image": cpu_ms(theirs, samples=1, warm_up=False),
            }
    torch.set_num_threads(threads)
    print_comparison("CPU, exact, float32, one thread", "ms", times)


SUITES = {
    "exact": exact,
    "binned": binned,
    "photographs": photographs,
    "awkward": awkward,
    "cpu": on_cpu,
}


def main() -> None:
    run_suites(__doc__, SUITES, SHAPES, "rows,samples", lambda *sizes: sizes)


if __name__ == "__main__":
    main()
