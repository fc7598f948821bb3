"""What every family's GPU tests need."""

import pytest
import torch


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
