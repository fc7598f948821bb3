"""An argument that holds samples, as a tensor and a mask."""

import numpy as np
from torch import Tensor

from .._core.arguments import ARRAY, Checks
from .._core.loader import require_support


def with_mask(
    check: Checks, name: str, value: object, mask_name: str, mask: object, expected: str = ARRAY
) -> tuple[Tensor, Tensor | None]:
    """Returns the samples, and one mask that combines `mask` with a `numpy.ma` array's own."""
    given = None if mask is None else check.array(mask_name, mask)
    if isinstance(value, np.ma.MaskedArray):
        tensor = check.array(name, value.data)
        if np.ma.is_masked(value):
            given = both_masks(check.array(name, np.asarray(~value.mask)), given)
    else:
        tensor = check.array(name, value, expected)
    require_support(f"{check.caller}: {name}", tensor)
    return tensor, given


def both_masks(unmasked: Tensor, mask: Tensor | None) -> Tensor:
    """Combines the two. A `mask` that does not fit is returned, so that the operator refuses it."""
    if mask is None:
        return unmasked
    sizes = zip(reversed(mask.shape), reversed(unmasked.shape), strict=False)
    fits = mask.device == unmasked.device and all(own in (1, size) for own, size in sizes)
    return mask * unmasked if fits else mask
