"""Tools that instrument binaries can find the kernels, hook their launches and count their work."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import highway_ext
from highway_ext import conv2d
from highway_ext._build.graph import KERNELS
from highway_ext._core.loader import BUILT

from ..binaries import output_of, tool

pytestmark = pytest.mark.skipif(not BUILT["architectures"], reason="needs a CUDA build")

PACKAGE = Path(highway_ext.__file__).parent


def test_a_kernel_has_a_plain_name_line_information_and_only_the_chains_products(tmp_path):
    output_of(tool("cuobjdump"), "-xelf", "all", PACKAGE / KERNELS, cwd=tmp_path)
    cubins = [
        path for path in tmp_path.iterdir() if b"highway_conv_f32_64x128" in path.read_bytes()
    ]
    # An older disassembler knows the oldest architecture at least.
    cubin = min(cubins, key=lambda path: int(re.search(r"sm_(\d+)", path.name)[1]))
    code = output_of(tool("cuobjdump"), "-sass", "-fun", "highway_conv_f32_64x128", cubin)
    # A thread has 64 chains. There is a stage of 16 steps, and a loop of one for what is left.
    assert len(re.findall(r"\bFFMA\b", code)) == 64 * (16 + 1)
    assert b".debug_line" in cubin.read_bytes()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_launches_are_plain_and_in_a_fixed_order():
    input, weight = torch.randn(1, 16, 8, 8, device="cuda"), torch.randn(16, 16, 3, 3).cuda()
    last = input.contiguous(memory_format=torch.channels_last)
    conv2d(input, weight)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        conv2d(input, weight)
        conv2d(last, weight)
        conv2d(input, weight[:, :1], groups=16)
        torch.cuda.synchronize()
    events = sorted(trace.events(), key=lambda event: event.time_range.start)
    tiled = ["highway_pack_f32", "highway_conv_f32_64x64"]
    expected = [*tiled, "highway_planes_f32", *tiled, "highway_conv_f32_direct"]
    assert [event.name for event in events if event.device_type.name == "CUDA"] == expected
    assert [event.name for event in events if "Launch" in event.name] == ["cudaLaunchKernel"] * 6


@pytest.mark.gpu
def test_nsight_compute_counts_one_ffma_for_each_product_of_the_definition():
    program = (
        "import torch, highway_ext; x, w = torch.ones(2, 5, 16, 16), torch.ones(128, 5, 3, 3);"
        "highway_ext.conv2d(x.cuda(), w.cuda(), padding=1); torch.cuda.synchronize()"
    )
    metric = "smsp__sass_thread_inst_executed_op_ffma_pred_on.sum"
    options = "--clock-control", "none", "--csv", "--kernel-name", "regex:highway_conv"
    command = tool("ncu"), *options, "--metrics", metric, sys.executable, "-c", program
    done = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    if "ERR_NVGPUCTRPERM" in done.stdout:
        pytest.skip("needs leave to read the GPU's counters")
    (row,) = csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"'))
    assert row["Kernel Name"].startswith("highway_conv_f32_64x64")
    assert int(row["Metric Value"].replace(",", "")) == (2 * 128 * 16 * 16) * (5 * 3 * 3)
