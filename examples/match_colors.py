"""Gives one picture the colours of another, and draws both and the result with their histograms."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from skimage import data
from torch import Tensor

from highway_ext import histogram, match_histograms

PIXELS = (0, 1)  # of [height, width, channels]


def read_picture(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as picture:
            upright = ImageOps.exif_transpose(picture)
            if upright.mode.startswith("I;16"):  # Converting would clip it, not scale it.
                upright = Image.fromarray((np.array(upright) >> 8).astype(np.uint8))
            return np.array(upright.convert("RGB"))
    except OSError as error:
        sys.exit(f"{path}: {error.strerror or 'not a picture that can be read'}")


def draw(pictures: dict[str, Tensor]) -> Figure:
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    columns = figure.subplots(2, len(pictures), height_ratios=[2, 1]).T
    for (above, below), (title, picture) in zip(columns, pictures.items(), strict=True):
        above.imshow(picture.cpu().numpy())
        above.set_title(title)
        above.set_axis_off()
        counts = histogram(picture, 32, range=(0, 256), dim=PIXELS).counts.cpu().numpy()
        for channel, colour in zip(counts, ["red", "green", "blue"], strict=True):
            below.stairs(100 * channel / channel.sum(), range(0, 257, 8), color=f"tab:{colour}")
        below.set_xlabel("value")
        below.sharey(columns[0, 1])
    columns[0, 1].set_ylabel("% of pixels")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, help="default: scikit-image's cat")
    parser.add_argument("reference", nargs="?", type=Path, help="default: its cup of coffee")
    parser.add_argument("--output", type=Path, default="match_colors.png", help="the figure")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    source, reference = (
        torch.as_tensor(read_picture(path) if path else default(), device=device)
        for path, default in [(args.source, data.chelsea), (args.reference, data.coffee)]
    )
    matched = match_histograms(source, reference, dim=PIXELS)
    try:
        draw({"source": source, "reference": reference, "matched": matched}).savefig(args.output)
    except (OSError, ValueError) as error:
        sys.exit(f"{args.output}: {error}")
    print(f"matched on {device}, and wrote {args.output}")


if __name__ == "__main__":
    main()
