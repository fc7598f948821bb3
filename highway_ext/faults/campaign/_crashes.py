"""Tells a model that a fault has crashed from a machine, or a campaign, that has failed."""

import re

import torch

_NO_MEMORY = re.compile("out of memory|allocate memory|ALLOC_FAILED|bad_alloc")


class Misfit(ValueError):
    """A layer's call is not the one that its faults were drawn for."""


def wait_for(device: torch.device) -> None:
    """Raises whatever has gone wrong on a GPU."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def has_asserted(device: torch.device) -> bool:
    """Whether a kernel's assertion has failed, after which this process cannot use the device."""
    try:
        wait_for(device)
    except RuntimeError as error:
        return "device-side assert" in str(error)
    return False


def may_be_a_crash(error: Exception, device: torch.device) -> bool:
    """Whether the model's values may have caused the error. It raises if the device has failed."""
    wait_for(device)
    return not any(
        isinstance(each, (Misfit, MemoryError, OSError, torch.OutOfMemoryError))
        or (isinstance(each, RuntimeError) and _NO_MEMORY.search(str(each)))
        for each in (error, error.__cause__)
    )
