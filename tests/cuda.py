"""What every family's GPU tests need."""

import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent

import pytest
import torch

# How many clusters of each size an H100 runs at once.
H100_CLUSTERS = [0, 132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7]


def capture(step):
    """Returns a CUDA graph of `step`, and the tensors that each replay writes."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        return graph, step()


def assert_host_does_not_wait(step):
    step()  # Loading a kernel for the first time may wait.
    torch.cuda.synchronize()
    torch.cuda._sleep(1 << 29)
    asleep = torch.cuda.current_stream().record_event()
    step()
    assert not asleep.query()


def require_memory(size):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < size:
        pytest.skip(f"needs {size / 1e9:.0f} GB of free GPU memory")


def assert_device_refuses(code, message):
    """`code` gets a process of its own, since an assertion on the device ends its CUDA context."""
    program = f"import torch\nfrom highway_ext import *\n{dedent(code)}\ntorch.cuda.synchronize()"
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=200,
    )
    failures = [line for line in (done.stdout + done.stderr).splitlines() if "Assertion" in line]
    assert done.returncode and any(message in line for line in failures), done.stderr[-2000:]


def finish(*streams):
    """Like a synchronisation, but a hang fails the test."""
    deadline = time.monotonic() + 60
    while not all(stream.query() for stream in streams):
        assert time.monotonic() < deadline, "the GPU hangs"
        time.sleep(0.001)
