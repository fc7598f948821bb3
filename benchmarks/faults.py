"""Times fault campaigns beside PyTorchFI and plain hooks: `python -m benchmarks.faults`."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from torch import Tensor, nn

from highway_ext import instrument, quantize_model
from highway_ext.faults import Campaign, Results, add_checksums, detected, restrict_ranges

from . import fault_hooks, measure
from .suites import Suite, command
from .tables import TIMES, Table, comparison, ratio


class Shape(NamedTuple):
    depth: int  # of the ResNet
    images: int
    faults: int


SHAPES = {"ResNet-18": Shape(18, 32, 100_000), "ResNet-50": Shape(50, 32, 50_000)}
Shapes = dict[str, Shape]
IMAGE_SIZE = 224
PEER_BATCHES = 64, 256, 1024
SITES = "output", "accumulator", "input", "weight"
ONE_PERCENT = 9_604  # faults, for a margin of 1% at 95% confidence
PACKAGES = "timm", "pytorchfi"
MODELS = {
    "EfficientNet-B0": "efficientnet_b0",
    "MobileNetV3": "mobilenetv3_large_100",
    "ViT-S": "vit_small_patch16_224",
}
ERROR_RATE, MAPS, DATA_SET = 1e-5, 32, 2048


@cache
def network(shape: Shape, device: str, name: str | None = None) -> tuple[nn.Module, Tensor]:
    """Random weights, with the statistics of the inputs, so that each ReLU passes about half."""
    torch.manual_seed(0)
    # By default each block's last gain is zero, which would mask every fault in it.
    options: dict[str, Any] = {} if name else {"zero_init_last": False}
    model = timm.create_model(name or f"resnet{shape.depth}", **options).to(device)
    images = torch.randn(shape.images, 3, IMAGE_SIZE, IMAGE_SIZE, device=device)
    with torch.backends.cudnn.flags(enabled=False):
        torch.optim.swa_utils.update_bn([images], model)
    return model.eval(), images


def assert_replays(campaign: Campaign, results: Results, rows: int) -> None:
    """Rows across the results, each run alone by a whole pass."""
    for number in np.linspace(0, len(results) - 1, rows, dtype=int).tolist():
        assert campaign.replay(number).row == results[number], f"row {number} does not replay"


def check(
    model: nn.Module, images: Tensor, sites: tuple[str, ...], faults: int, **options: Any
) -> None:
    """A short campaign, which loads the kernels too."""
    campaign = Campaign(
        model, images, sites=sites, samples=max(faults // 50, 4), progress=False, **options
    )
    assert_replays(campaign, campaign.run(), 4 * len(sites))


class Timed(NamedTuple):
    set_up: float  # the seconds to make the campaign
    running: float  # those from then to its rates
    masked: float  # the share of its trials


def timed_campaign(
    model: nn.Module, images: Tensor, site: str, trials: int, replays: int = 3, **options: Any
) -> Timed:
    start = time.perf_counter()
    campaign = Campaign(model, images, sites=site, samples=trials, progress=False, **options)
    made = time.perf_counter()
    results = campaign.run()
    masked = results.rates()[site].masked.value
    timed = Timed(made - start, time.perf_counter() - made, masked)
    assert_replays(campaign, results, replays)
    return timed


def campaign_rate(model: nn.Module, images: Tensor, site: str, faults: int) -> tuple[float, float]:
    """Faults a second, set-up and results included, and the share of them that was masked."""
    set_up, running, masked = timed_campaign(model, images, site, faults)
    return faults / (set_up + running), masked


@torch.no_grad()
def peer_rate(model: nn.Module, images: Tensor, batch: int) -> float:
    """One output fault an image, by PyTorchFI's built-in hook, which writes a given value."""
    from pytorchfi.core import fault_injection  # The other suites run without it.

    random = np.random.default_rng(0)
    images = images[torch.arange(batch) % len(images)]
    injector = fault_injection(model, batch, list(images.shape[1:]), use_cuda=images.is_cuda)
    shapes = np.array(injector.get_output_size())[:, 1:]
    clean = model(images).argmax(1)

    def run() -> int:
        layers = random.choice(len(shapes), batch, p=shapes.prod(1) / shapes.prod(1).sum())
        places = dict(
            zip(("dim1", "dim2", "dim3"), random.integers(shapes[layers]).T.tolist(), strict=True)
        )
        faulty = injector.declare_neuron_fi(
            batch=list(range(batch)), layer_num=layers.tolist(), value=[1e4] * batch, **places
        )
        return int((faulty(images).argmax(1) != clean).sum())

    assert run() > 0, "PyTorchFI's faults changed nothing"
    return 1000 * batch / min(measure.cpu_ms(run, 1, warm_up=False) for _ in range(2))


def against_pytorchfi(shapes: Shapes, device: str) -> Iterator[Table]:
    cells: dict[str, list[str]] = {}
    for shape in shapes.values():
        model, images = network(shape, device)
        with measure.cudnn_at_its_best(tf32=False):
            check(model, images, SITES, shape.faults)
            runs = {site: (site, shape.faults) for site in SITES[:2]}
            few = min(ONE_PERCENT, shape.faults)
            runs |= {f"{site}, short": (site, few) for site in ("output", *SITES[2:])}
            rates = {name: campaign_rate(model, images, *run) for name, run in runs.items()}
            peer, batch = max((peer_rate(model, images, batch), batch) for batch in PEER_BATCHES)
        cells.setdefault("PyTorchFI, output", []).extend([f"{peer:,.0f} at batch {batch}", ""])
        for name, (speed, masked) in rates.items():
            figures = f"{speed:,.0f} ({speed / peer:.1f}{TIMES})", f"{masked:.0%}"
            cells.setdefault(name, []).extend(figures)
    header = ["faults a second", *(column for name in shapes for column in (name, "masked"))]
    rows = [[name, *row] for name, row in cells.items()]
    yield Table("faults.speed", "Campaigns, float32, TF32 off", header, rows, PACKAGES)


def _best(rate_of: Callable[[Tensor], float], images: Tensor) -> tuple[float, int]:
    return max((rate_of(images[torch.arange(n) % len(images)]), n) for n in PEER_BATCHES)


def _row(name: str, passes: int, timed: Timed, peer: float, batch: int) -> list[str]:
    ours, in_all = passes / timed.running, passes / (timed.set_up + timed.running)
    rates = f"{ours:,.0f}", f"{peer:,.0f} at batch {batch}"
    return [name, *rates, ratio(ours / peer), f"{timed.set_up:.1f} s", ratio(in_all / peer)]


def _output_faults(
    name: str,
    model: nn.Module,
    images: Tensor,
    faults: int,
    peer: Callable[..., float],
    **options: Any,
) -> list[str]:
    check(model, images, ("output",), faults, **options)
    ours = timed_campaign(model, images, "output", faults, **options)
    return _row(name, faults, ours, *_best(partial(peer, model), images))


def _weight_maps(name: str, model: nn.Module, images: Tensor, instrumented: bool) -> list[str]:
    options: dict[str, Any] = {"bit_error_rate": ERROR_RATE, "per": "dataset"}
    options["instrumented"] = instrumented
    timed_campaign(model, images[:4], "weight", 2, replays=2, **options)
    data = images[torch.arange(DATA_SET) % len(images)]
    ours = timed_campaign(model, data, "weight", MAPS, replays=0, **options)
    peer = _best(partial(fault_hooks.map_rate, model, error_rate=ERROR_RATE), images)
    return _row(f"{name}, weight maps, instrumented={instrumented}", MAPS * DATA_SET, ours, *peer)


def against_hooks(shapes: Shapes, device: str) -> Iterator[Table]:
    (resnet, shape), hook, rows = next(iter(shapes.items())), fault_hooks.hook_rate, []
    with measure.cudnn_at_its_best(tf32=False):
        for name, in_timm in MODELS.items():
            model, images = network(shape, device, in_timm)
            rows.append(_output_faults(name, model, images, shape.faults, hook))
        narrow = copy.deepcopy(model).bfloat16(), images.bfloat16()
        name = f"{name}, bfloat16, instrumented=False"
        rows.append(_output_faults(name, *narrow, shape.faults, hook, instrumented=False))
        model, images = network(shape, device)
        int8 = quantize_model(model, [images], max_error=None, progress=False), images
        rows.append(_output_faults(f"{resnet}, int8", *int8, shape.faults, fault_hooks.clean_rate))
        rows += [_weight_maps(resnet, model, images, each) for each in (True, False)]
    header = ["passes a second", "ours", "by hand", "ratio", "our set-up", "ratio with it"]
    yield Table("faults.hooks", "Campaigns and faults by hand, TF32 off", header, rows, ["timm"])


def memory(shapes: Shapes, device: str) -> Iterator[Table]:
    name, shape = next(iter(shapes.items()))
    model, images = network(shape, device)
    check(model, images, ("output",), shape.faults)
    rows = []
    for faults in shape.faults, 10 * shape.faults:
        work = partial(campaign_rate, model, images, "output", faults)
        with measure.HostMemory() as host:
            gpu = measure.peak_megabytes(work, warm_up=False)
        rows.append([f"{faults:,}", f"{gpu:,.0f}", f"{host.peak_megabytes:,.0f}"])
    header = [f"faults in {name}", "GPU MB", "host MB"]
    yield Table("faults.memory", "Peak memory of a campaign", header, rows, ["timm"])


@torch.no_grad()
def protections(shapes: Shapes, device: str) -> Iterator[Table]:
    times = {}
    for name, shape in shapes.items():
        model, images = network(shape, device)
        with measure.cudnn_at_its_best(tf32=False):
            twins = {
                "instrumented": instrument(model),
                "with ranges": restrict_ranges(model, images),
                "with checksums": add_checksums(model),
            }
            bare, *others = (twin(images) for twin in twins.values())
            assert all(torch.equal(other, bare) for other in others)
            assert not detected(twins["with checksums"]).any()
            times[name] = {how: measure.graph_ms(partial(m, images)) for how, m in twins.items()}
    title = "A forward pass of all the images, in a CUDA graph"
    yield Table("faults.protections", title, *comparison("ms", times), ["timm"])


def on_cpu(shapes: Shapes, device: str) -> Iterator[Table]:
    times = {}
    for name, shape in shapes.items():
        model, images = network(shape._replace(images=min(shape.images, 4)), device)
        faults = min(shape.faults, 1000)
        check(model, images, ("output",), faults)
        ours, _ = campaign_rate(model, images, "output", faults)
        times[name] = {"ours": 1000 / ours, "PyTorchFI": 1000 / peer_rate(model, images, 16)}
    title = "CPU, float32, output faults"
    yield Table("faults.cpu", title, *comparison("ms a fault", times), PACKAGES)


SUITES: dict[str, Suite] = {
    "speed": against_pytorchfi,
    "hooks": against_hooks,
    "memory": memory,
    "protections": protections,
    "cpu": on_cpu,
}


def main() -> None:
    command(__doc__, SUITES, SHAPES, "depth,images,faults", Shape)


if __name__ == "__main__":
    main()
