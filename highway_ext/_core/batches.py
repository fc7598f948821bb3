"""Reads the calibration data that the tools which convert whole models take."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .arguments import Checks


def require_iterable(check: Checks, data: Any, *batch_types: type) -> None:
    """`batch_types` are any that stand for one batch, as a Tensor does."""
    if isinstance(data, (Tensor, str, bytes, *batch_types)) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        expected = "an iterable of batches, such as [batch] or a DataLoader,"
        raise TypeError(check.complaint("calibration_data's type", type(data), expected))


def refuse_lone_image(check: Checks, name: str, x: Tensor, model: nn.Module) -> None:
    """A data set gives single images, which most layers would take, and none would convert."""
    if x.dim() != 3:
        return
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
    if first is not None and len(x) == first.in_channels:
        expected = "a batch, [batch, channels, height, width],"
        raise ValueError(check.complaint(f"{name}'s shape", list(x.shape), expected))


def refuse_values(check: Checks, name: str, x: Tensor, is_bad: Tensor) -> None:
    if is_bad.any():
        raise ValueError(check.complaint(f"a value in {name}", x[is_bad][0].item(), "a finite one"))


def batches(check: Checks, data: Any, model: nn.Module) -> Iterator[Tensor]:
    """Yields a copy of each input in `data`, with the model's device and dtype."""
    require_iterable(check, data)
    like = next((p for p in model.parameters() if p.is_floating_point()), None)
    for index, item in enumerate(data):
        name = f"calibration_data[{index}]"
        item = item[0] if isinstance(item, (tuple, list)) and item else item
        batch = check.tensor(name, item, "a Tensor or an (input, label) pair").detach()
        refuse_lone_image(check, name, batch, model)
        refuse_values(check, name, batch, ~batch.isfinite())
        if like is not None:
            batch = batch.to(like.device, like.dtype if batch.is_floating_point() else None)
        if batch.numel() > 0:
            yield batch.clone()  # A loader may use its buffer again.
