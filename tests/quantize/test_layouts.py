"""Float code gets channels-last tensors, unless it depends on their layout."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .harness import Net, conv, converted, quantize_all


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).cos().view(x.shape)


def written_through_a_view(x):
    x = x.cos()
    x.flatten(1)[:, ::2] = 0
    return x


def read_through_a_view(x):
    x = x.cos()
    flat = x.reshape(x.shape[0], -1)
    x.mul_(3)
    return flat.view(x.shape)


def copies_in(quantized):
    return sum(node.target == ".contiguous" for node in quantized._program.graph.nodes)


def around(function):
    return Net(lambda m, x: m.b(m.f(m.a(x))), a=conv(), f=function, b=conv())


@pytest.mark.parametrize(
    "function",
    [
        nn.Sequential(nn.GroupNorm(2, 8), nn.ELU(inplace=True)),
        lambda x: x.softmax(1) * x.amax((2, 3), keepdim=True),
        lambda x: x.view(x.shape[0], 2, -1).softmax(2).view_as(x),
    ],
)
def test_only_the_callers_result_is_laid_out_again(device, function):
    assert copies_in(converted(around(function), device, within=0.05)) == 1


@pytest.mark.parametrize(
    "function",
    [
        Viewing(),
        written_through_a_view,
        read_through_a_view,
        lambda x: x.cos().as_strided(x.shape, (1152, 144, 1, 12)),
        lambda x: x.cos() if x.is_contiguous() else x.sin(),
    ],
)
def test_code_that_depends_on_strides_gets_the_float_models(device, function):
    quantized = converted(around(function), device)
    assert any(node.target == ".contiguous" for node in quantized._program.graph.nodes[:-3])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_the_caller_gets_the_layout_of_calibration(device, layout):
    def forward(m, x):
        y = m.a(x.contiguous(memory_format=layout)).relu()
        return y, m.b(y).cos(), F.interpolate(m.c(y), scale_factor=2, mode="bicubic")

    x = torch.randn(2, 8, 6, 6, device=device)
    quantized = quantize_all(Net(forward, a=conv(), b=conv(), c=conv()).to(device), [x])
    assert all(each.is_contiguous(memory_format=layout) for each in quantized(x))
