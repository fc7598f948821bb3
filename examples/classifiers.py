"""What the examples on image classifiers share: timm's models, photographs, and a timer."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
import timm
import torch
import torch.nn.functional as F
from skimage import data
from sklearn.datasets import load_sample_image
from torch import Tensor, nn

Classifier = Callable[[Tensor], Tensor]

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
BATCH = 8
CALIBRATION_PHOTOGRAPHS = ["astronaut", "coffee", "rocket", "china.jpg", "brick"]


def photograph(name: str) -> Tensor:
    """[3, height, width], normalized as ImageNet's were."""
    pixels = load_sample_image(name) if name.endswith(".jpg") else getattr(data, name)()
    pixels = np.atleast_3d(pixels[0] if isinstance(pixels, tuple) else pixels)
    return (torch.tensor(pixels).permute(2, 0, 1) / 255 - MEAN) / DEVIATION


def crops(names: list[str], count: int, size: int) -> Iterator[Tensor]:
    """Batches of square crops at random places and scales: the same ones each time."""
    photographs, random = [photograph(name) for name in names], np.random.default_rng(0)

    def crop(image: Tensor) -> Tensor:
        side = int(min(image.shape[1:]) * random.uniform(0.3, 1))
        top, left = (random.integers(extent - side + 1) for extent in image.shape[1:])
        square = image[None, :, top : top + side, left : left + side]
        square = F.interpolate(square, size, mode="bilinear", antialias=True)
        return square.flip(3) if random.random() < 0.5 else square

    for first in range(0, count, BATCH):
        indices = range(first, min(first + BATCH, count))
        yield torch.cat([crop(photographs[i % len(photographs)]) for i in indices])


def milliseconds(model: Classifier, x: Tensor) -> float:
    """The median time of a call. On a GPU, that is a CUDA graph's replay."""
    for _ in range(3 if x.is_cuda else 1):
        model(x)
    if x.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            model(x)
    times = []
    for _ in range(9 if x.is_cuda else 3):
        start = time.perf_counter()
        if x.is_cuda:
            for _ in range(10):
                graph.replay()
            torch.cuda.synchronize()
        else:
            model(x)
        times.append((time.perf_counter() - start) * (100 if x.is_cuda else 1000))
    return statistics.median(times)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parser_for(description: str) -> argparse.ArgumentParser:
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", nargs="?", default="resnet18.a1_in1k", help="its name in timm")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--size", type=positive, default=224, help="a crop's side, in pixels")
    parser.add_argument("--device", choices=devices, default=devices[0])
    return parser


def model_for(args: argparse.Namespace) -> nn.Module:
    try:
        model = timm.create_model(args.model, pretrained=not args.random_weights).eval()
    except (OSError, RuntimeError) as error:
        sys.exit(f"{args.model}: {error}\nWith no network, try --random-weights.")
    if args.random_weights:
        for module in model.modules():  # timm starts each residual branch at zero.
            if isinstance(module, nn.BatchNorm2d):
                nn.init.uniform_(module.weight, 0.5, 1)
    return model
