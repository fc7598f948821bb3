"""What a campaign is timed against: faults injected by hand, in the user's own model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import measure

_BITS = {2: torch.int16, 4: torch.int32}


def _layers_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, (nn.Conv2d, nn.Linear))]


def _masks(bits: np.ndarray, like: Tensor) -> Tensor:
    return (
        torch.from_numpy(1 << bits)
        .to(_BITS[like.element_size()])
        .to(like.device, non_blocking=True)
    )


def _a_second(count: int, work: Callable[[], int]) -> float:
    """`work` returns how many outputs its faults have changed."""
    assert sum(work() for _ in range(3)) > 0, "the faults by hand changed nothing"
    return 1000 * count / min(measure.cpu_ms(work, 1, warm_up=False) for _ in range(2))


@torch.no_grad()
def hook_rate(model: nn.Module, images: Tensor) -> float:
    """Faults a second, by a forward hook that flips one bit of one output in each image."""
    random, layers, sizes = np.random.default_rng(0), _layers_of(model), {}
    due: dict[nn.Module, np.ndarray] = {}

    def hook(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        sizes[layer] = output[0].numel()
        if len(rows := due.get(layer, np.empty(0))):
            places = np.unravel_index(
                random.integers(sizes[layer], size=len(rows)), output.shape[1:]
            )
            index = torch.from_numpy(np.stack([rows, *places])).to(output.device, non_blocking=True)
            masks = _masks(random.integers(8 * output.element_size(), size=len(rows)), output)
            output.view(masks.dtype)[tuple(index)] ^= masks

    def run() -> int:
        chosen = random.choice(len(sizes), len(images), p=shares)
        due.update({layer: np.flatnonzero(chosen == n) for n, layer in enumerate(sizes)})
        return int((model(images) != clean).any(1).sum())

    handles = [layer.register_forward_hook(hook) for layer in layers]
    try:
        clean = model(images)
        shares = np.array(list(sizes.values())) / sum(sizes.values())
        return _a_second(len(images), run)
    finally:
        for handle in handles:
            handle.remove()


@torch.no_grad()
def map_rate(model: nn.Module, images: Tensor, error_rate: float) -> float:
    """Images a second, with a new map of flipped weights for each batch."""
    random, clean = np.random.default_rng(0), model(images)
    weights = [layer.weight.view(-1).view(torch.int32) for layer in _layers_of(model)]

    def run() -> int:
        undo = []
        for weight in weights:
            if count := random.binomial(32 * len(weight), error_rate):
                places = torch.from_numpy(random.integers(len(weight), size=count)).to(
                    weight.device, non_blocking=True
                )
                undo.append((weight, places, weight[places]))
                weight[places] ^= _masks(random.integers(32, size=count), weight)
        changed = (model(images) != clean).any(1).sum()
        for weight, places, values in undo:
            weight[places] = values
        return int(changed)

    return _a_second(len(images), run)


@torch.no_grad()
def clean_rate(model: nn.Module, images: Tensor) -> float:
    """Images a second, with no fault."""
    return 1000 * len(images) / measure.cpu_ms(lambda: model(images).argmax(1).cpu())
