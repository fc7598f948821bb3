"""Runs each family on every device that the build supports, and prints the build's record."""

import json

import torch
import torch.nn.functional as F

import highway_ext
from highway_ext._core.loader import BUILT

torch.manual_seed(0)
for device in ["cpu", *(["cuda"] if torch.cuda.is_available() and BUILT["architectures"] else [])]:
    lstm = highway_ext.HighwayLSTM(3, 4, 2, device=device, dtype=torch.float64)
    tokens = torch.randn(3, 2, 3, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, lstm=lstm: lstm(x)[0], tokens, fast_mode=True)

    samples, reference = torch.randperm(50_000).double(), torch.randn(50_000, dtype=torch.float64)
    matched = highway_ext.match_histograms(samples.to(device), reference.to(device))
    torch.testing.assert_close(matched.cpu(), reference.sort().values[samples.long()])

    # Small integers, so that every sum is exact.
    image, weight = torch.randint(-8, 8, (2, 8, 9, 9)), torch.randint(-8, 8, (16, 8, 3, 3))
    sums = F.conv2d(image.double(), weight.double())
    for function, dtype in (highway_ext.int8_conv2d, torch.int8), (highway_ext.conv2d, torch.half):
        assert (
            function(image.to(device, dtype), weight.to(device, dtype)).cpu().double().equal(sums)
        )

    grads = sums.to(device)
    gradient = highway_ext.conv_backward_weight(
        image.to(grads), weight.shape, grads, allow_tf32=False
    )
    torch.testing.assert_close(
        gradient.cpu(), torch.nn.grad.conv2d_weight(image.double(), weight.shape, sums)
    )

print(json.dumps(BUILT | {"package": highway_ext.__path__[0]}))
