"""AOTInductor calls our operators by its own means, which must bring every argument across."""

import pytest
import torch
from torch import nn

from highway_ext import HighwayLSTM, HistogramMatching, quantized_conv2d
from highway_ext._core.operators import as_dtype

from ..matching.reference import FLOATS, INTEGERS


class Families(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = HighwayLSTM(8, 8, 2, direction="alternating")
        self.matching = HistogramMatching(torch.randint(99, (4, 30)), dim=-1, dtype=torch.uint8)
        self.register_buffer("weight", torch.randint(-9, 9, (2, 5, 1, 1), dtype=torch.int8))

    def forward(self, x, resets):
        output = self.lstm(x, resets=resets)[0]
        image = self.matching(output)[None]
        return output, image, quantized_conv2d(image, self.weight, input_scale=1, weight_scale=1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_package_gives_the_modules_bits(device, tmp_path):
    module = Families().to(device).eval()
    inputs = torch.randn(5, 4, 8, device=device), torch.rand(5, 4, device=device) < 0.3
    with torch.no_grad():
        program = torch.export.export(module, inputs)
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/a.pt2")
        found = torch._inductor.aoti_load_package(path)(*inputs)
        torch.testing.assert_close(list(found), list(module(*inputs)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_a_dtypes_number_leads_back_to_it(dtype):
    assert as_dtype(torch.ops.prim.dtype(torch.empty(0, dtype=dtype))) == dtype
