"""Reads the calibration data that the tools which convert whole models take."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .arguments import Checks


def batches(check: Checks, data: Any, model: nn.Module) -> Iterator[Tensor]:
    """Yields a copy of each input in `data`, with the model's device and dtype."""
    if isinstance(data, (Tensor, str, bytes)) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        expected = "an iterable of batches, such as [batch] or a DataLoader,"
        raise TypeError(check.complaint("calibration_data's type", type(data), expected))
    like = next((p for p in model.parameters() if p.is_floating_point()), None)
    first = next((m for m in model.modules() if isinstance(m, nn.Conv2d)), None)
    for index, item in enumerate(data):
        name = f"calibration_data[{index}]"
        item = item[0] if isinstance(item, (tuple, list)) and item else item
        batch = check.tensor(name, item, "a Tensor or an (input, label) pair").detach()
        # A data set gives single images, which most layers would take, and none would convert.
        if batch.dim() == 3 and first is not None and len(batch) == first.in_channels:
            expected = "a batch, [batch, channels, height, width],"
            raise ValueError(check.complaint(f"{name}'s shape", list(batch.shape), expected))
        if not batch.isfinite().all():
            value = batch[~batch.isfinite()][0].item()
            raise ValueError(check.complaint(f"a value in {name}", value, "a finite one"))
        if like is not None:
            batch = batch.to(like.device, like.dtype if batch.is_floating_point() else None)
        if batch.numel() > 0:
            yield batch.clone()  # A loader may use its buffer again.
