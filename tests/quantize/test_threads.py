"""Tracing one model disturbs no other."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from highway_ext import quantize_model
from highway_ext.faults import Campaign

from .harness import Net, conv, steps

TOOLS = {
    "quantize_model": lambda model, x: quantize_model(model, [x]),
    "Campaign": lambda model, x: Campaign(
        model, x, sites="weight", samples=5, progress=False
    ).run(),
}


def scaled(m, x):
    return m.a(x) / math.sqrt(x.shape[1]) + m.a.bias.sum()


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_another_thread_runs_its_models_in_the_middle_of_a_trace(tool):
    x, other, found = torch.randn(2, 8, 4, 4), Net(scaled, a=conv()), []
    compiled = torch.compile(other, backend="eager", fullgraph=True)
    expected = compiled(x)

    def pausing(m, x):
        if torch.overrides.has_torch_function((x,)):  # It is being traced or recorded.
            with ThreadPoolExecutor(1) as pool:
                found.extend(pool.submit(lambda: [other(images), compiled(images)]).result())
        return m.a(x)

    images = x
    TOOLS[tool](Net(pausing, a=conv()).eval(), x)
    assert found and all(torch.equal(each, expected) for each in found)


def test_threads_quantize_one_model_at_once_and_leave_nothing_patched():
    x, root = torch.randn(2, 8, 4, 4), math.sqrt
    model = nn.Sequential(*[Net(scaled, a=conv()) for _ in range(10)])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: quantize_model(model, [x]), range(8)))
    assert all(len(steps(each)) == 10 and torch.equal(each(x), results[0](x)) for each in results)
    assert math.sqrt is root
