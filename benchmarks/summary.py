"""The chart and the README's figures. Both are read from the tables in docs/performance.md."""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import page
from .tables import MEAN, TIMES, Table, ratio


class Headline(NamedTuple):
    work: str
    peer: str
    table: str
    column: str
    row: str = MEAN
    in_readme: bool = False


_CUDNN_LSTM = "cuDNN's plain LSTM, in a CUDA graph"
_INT8 = "23 quantized models, batch 32"
# The README has those that are nearest to a user's whole call.
_whole = partial(Headline, in_readme=True)
HEADLINES = (
    _whole(
        "18 models' training steps, after accelerate_rnns",
        "nn.LSTM",
        "rnn.models",
        "float32: before",
    ),
    _whole(
        "6 highway stacks, float16, training", "nn.LSTM", "lstm.float16-eager", "training: nn.LSTM"
    ),
    _whole("The same", _CUDNN_LSTM, "lstm.float16", "training: cuDNN"),
    Headline("Highway stacks, float16, inference", _CUDNN_LSTM, "lstm.float16", "inference: cuDNN"),
    Headline("Highway stacks, packed rows, training", "nn.LSTM", "lstm.ragged", "nn.LSTM"),
    Headline("Highway stacks, TF32, training", _CUDNN_LSTM, "lstm.tf32", "training: cuDNN"),
    Headline("Highway stacks, no TF32, training", _CUDNN_LSTM, "lstm.float32", "training: cuDNN"),
    Headline(
        "GRU stacks, float16, training", "cuDNN, in a CUDA graph", "rnn.gru", "training: cuDNN"
    ),
    _whole(
        "Exact histogram matching", "torch.sort, in a CUDA graph", "histogram.exact", "sort recipe"
    ),
    _whole(
        "HistogramLoss, both passes",
        "torch.sort and mse_loss",
        "histogram.loss",
        "sort and mse_loss",
    ),
    Headline("int8 layers", "cuDNN's best int8 engine", "int8.layers", "packed once"),
    _whole(_INT8, "float16", "int8.models", "eager, batch 32"),
    _whole(
        "The same",
        "float16, compiled, in a CUDA graph",
        "int8.models",
        "graph, batch 32, peer compiled",
    ),
    Headline(_INT8, "float16, in a CUDA graph", "int8.models", "graph, batch 32"),
    Headline("Instrumentable conv2d", "cuDNN in float32", "conv.layers", "cuDNN"),
    Headline("Instrumentable conv2d", "cuDNN in float16", "conv.variations", "cuDNN", "float16"),
    _whole("Instrumented ResNet-50", "cuDNN without TF32", "conv.model", "cuDNN", "inference"),
    _whole("The same", "cuDNN with TF32, its default", "conv.model", "with TF32", "inference"),
    Headline("Fault campaign, ResNet-18", "PyTorchFI", "faults.speed", "ResNet-18", "output"),
    _whole("Fault campaign, ResNet-50", "PyTorchFI", "faults.speed", "ResNet-50", "output"),
)


class Result(NamedTuple):
    headline: Headline
    speed: float  # the peer's time over ours
    worst: tuple[float, str]  # the lowest speed in its column, and that row's name
    card: str

    @property
    def figure(self) -> str:
        return ratio(self.speed)


def results(root: Path) -> list[Result]:
    """Those that have been measured."""
    found = []
    for headline in HEADLINES:
        if measured := page.read(root / "docs" / "performance.md", headline.table):
            table, stamp = measured
            column = table.header.index(headline.column)
            speeds = {
                row[0]: float(speed)
                for row in table.rows
                for speed in re.findall(rf"([\d.]+){TIMES}", row[column])
            }
            worst = min(speeds, key=speeds.__getitem__)
            card = stamp.split(": ", 1)[1].split(", ")[0]
            found.append(Result(headline, speeds[headline.row], (speeds[worst], worst), card))
    return found


def figures(found: list[Result]) -> str:
    rows = [
        [r.headline.work, r.headline.peer, r.figure, f"{ratio(r.worst[0])} ({r.worst[1]})", r.card]
        for r in found
        if r.headline.in_readme
    ]
    return Table("", "", ["work", "against", "our speed", "at worst", "on"], rows).markdown()


def _chart(found: list[Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    cards = {result.card for result in found}
    speeds, places = [result.speed for result in found], range(len(found))
    figure = Figure((11.5, 0.9 + 0.3 * len(found)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b7bba" if speed >= 1 else "#d9622b" for speed in speeds]
    axes.barh(places, [speed - 1 for speed in speeds], 0.65, left=1, color=colours)
    axes.axvline(1, color="black", linewidth=1)
    for place, result in enumerate(found):
        side, shift = ("left", 4) if result.speed >= 1 else ("right", -4)
        at = result.speed, place
        axes.annotate(result.figure, at, (shift, 0), "data", "offset points", ha=side, va="center")
    axes.set_xscale("log")
    low, high = min(0.5, *speeds), max(2, *speeds)
    room = (high / low) ** 0.25  # for the figures
    axes.set(xlim=(low / room, high * room), ylim=(len(found) - 0.5, -0.5))
    axes.set_xticks([1], [f"1{TIMES}: as fast as the peer"])
    axes.minorticks_off()
    axes.set_yticks(places, [result.headline.work for result in found])
    peers = axes.secondary_yaxis("right")
    names = [r.headline.peer + (f" ({r.card})" if len(cards) > 1 else "") for r in found]
    peers.set_yticks(places, [f"against {name}" for name in names], color="#555555")
    for each in axes, peers:
        each.tick_params(length=0)
        each.spines[:].set_visible(False)
    figure.suptitle(f"The peer's time over ours, on a log scale: {', '.join(sorted(cards))}")
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw(root: Path) -> None:
    found = results(root)
    page.replace(root / "README.md", "headlines", figures(found))
    _chart(found, root / "docs" / "speed.svg")
