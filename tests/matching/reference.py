"""Test data, and matching by scikit-image: for the tests and for the benchmarks' checks."""

import torch
from skimage import exposure

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32, torch.int64]

DISTRIBUTIONS = {
    "normal": lambda normal: normal,
    "relu": torch.relu,
    "constant": torch.ones_like,
    "sorted": lambda normal: normal.sort().values,
    "heavy-tailed": lambda normal: normal / normal.roll(1, -1),
    "few values": lambda normal: (3 * normal).round(),
    "narrow": lambda normal: 1000 + normal / 1000,
}


def draw(distribution, *shape, device="cpu"):
    return DISTRIBUTIONS[distribution](torch.randn(shape, device=device))


def draw_as(dtype, *shape):
    """Values that reach both ends of an integer dtype, or for int64 well past those of int32."""
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64).to(dtype)
    low, high = max(torch.iinfo(dtype).min, -(2**40)), min(torch.iinfo(dtype).max, 2**40)
    values = torch.randint(low, high + 1, shape)
    values[..., 0], values[..., -1] = high, low
    return values.to(dtype)


def by_skimage(x, reference):
    """Matches [rows, samples] tensors row by row, in float64."""
    rows = zip(x.cpu().double().numpy(), reference.cpu().double().numpy(), strict=True)
    return torch.stack([torch.from_numpy(exposure.match_histograms(*pair)) for pair in rows])


def assert_same(actual, expected):
    """Equal in dtype, shape and every value, where NaN equals NaN."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)
