"""A borrowed GPU array among its producer's streams, and how long its memory is kept."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from highway_ext import histogram, match_histograms
from highway_ext._core.dlpack import borrow

from ..cuda import assert_host_does_not_wait, capture
from .producers import NAP, Foreign, assert_same, eventually, gpu, jax_on, nap

pytestmark = gpu


def count(array):
    return histogram(array, 4, range=(0, 4)).counts


@pytest.fixture(params=["default", "side"])
def our_stream(request):
    """Runs the test in this stream. Its kernels are loaded, since loading one may wait for all."""
    stream = torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        count(Foreign(torch.zeros(1000, device="cuda").fill_(1)))
        torch.cuda.synchronize()
        yield stream
        torch.cuda.synchronize()


def test_kernels_wait_for_a_side_stream_of_torchs(our_stream):
    x, theirs = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    nap(theirs)
    with torch.cuda.stream(theirs):
        x.fill_(2)
    assert count(Foreign(x, theirs)).tolist() == [0, 0, 1000, 0]


def test_kernels_wait_for_cupys_stream(cupy, our_stream):
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        x, twos = (cupy.asarray(np.full(1000, value, np.float32)) for value in (0, 2))
        torch.cuda.synchronize()
        nap(torch.cuda.ExternalStream(theirs.ptr))
        x.data.copy_from_device_async(twos.data, x.nbytes, theirs)
        assert count(x).tolist() == [0, 0, 1000, 0]


def test_kernels_wait_for_jax(our_stream):
    jax, to_jax = jax_on("gpu")

    @jax.jit
    def slowly(identity, x):
        for _ in range(32):
            x = jax.numpy.dot(identity, x, precision="highest")
        return x[0, :1000] + 1

    identity = to_jax(torch.eye(4096))
    zeros, ones = (to_jax(torch.full((4096, 4096), value)) for value in (0.0, 1.0))
    slowly(identity, zeros).block_until_ready()
    assert count(slowly(identity, ones)).tolist() == [0, 0, 1000, 0]


def test_memory_that_the_caller_drops_is_not_reused_before_the_kernels_run(our_stream):
    theirs = torch.cuda.Stream()
    with torch.cuda.stream(theirs):
        spare = torch.full((1000,), 3.0, device="cuda")
        array = Foreign(torch.full((1000,), 2.0, device="cuda"), theirs)
    nap(our_stream)
    counts = count(array)
    del array
    with torch.cuda.stream(theirs):
        later = [spare.clone() for _ in range(64)]
    assert counts.tolist() == [0, 0, 1000, 0]
    del later


def test_cupys_memory_is_kept_until_the_kernels_have_run_and_no_longer(cupy, our_stream):
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        array = cupy.asarray(np.full(1000, 2, np.float32))
    torch.cuda.synchronize()
    nap(our_stream)
    counts = count(array)
    del array
    assert pool.used_bytes() > 0
    assert counts.tolist() == [0, 0, 1000, 0]
    assert eventually(lambda: pool.used_bytes() == 0)


def test_jaxs_memory_is_not_reused_before_the_kernels_run(our_stream):
    jax, to_jax = jax_on("gpu")
    add, ones = jax.jit(lambda x, step: x + step), to_jax(torch.ones(1000))
    array = add(ones, 1.0).block_until_ready()
    nap(our_stream)
    counts = count(array)
    del array
    jax.block_until_ready([add(ones, 2.0) for _ in range(16)])
    assert counts.tolist() == [0, 0, 1000, 0]


def test_cupys_next_write_to_an_input_comes_after_the_kernels(cupy, our_stream):
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        x, zeros = (cupy.asarray(np.full(1000, value, np.float32)) for value in (2, 0))
        torch.cuda.synchronize()
        nap(our_stream)
        counts = count(x)
        x.data.copy_from_device_async(zeros.data, x.nbytes, theirs)
        assert counts.tolist() == [0, 0, 1000, 0]


def test_cupys_next_read_of_out_comes_after_the_kernels(cupy, our_stream):
    x, reference = torch.randn(1000, device="cuda"), torch.rand(300, device="cuda")
    expected = match_histograms(x, reference).cpu()
    with cupy.cuda.Stream(non_blocking=True):
        out = cupy.asarray(np.zeros(1000, np.float32))
        torch.cuda.synchronize()
        nap(our_stream)
        returned = match_histograms(x, reference, out=out)
        assert_same(torch.from_numpy(out.get()), expected)
        assert_same(returned, expected)


def test_borrowing_does_not_make_the_host_wait(cupy):
    array = cupy.asarray(np.ones(1000, np.float32))
    assert_host_does_not_wait(lambda: count(array))


def test_a_call_on_an_array_can_be_captured_in_a_graph():
    x = torch.zeros(1000, device="cuda")
    graph, counts = capture(lambda: count(Foreign(x)))
    x.fill_(2)
    graph.replay()
    assert counts.tolist() == [0, 0, 1000, 0]


def test_cupys_managed_memory_is_borrowed_too(cupy):
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        array = cupy.asarray(np.full(1000, 2, np.float32))
    assert borrow("x", array).data_ptr() == array.data.ptr
    assert count(array).tolist() == [0, 0, 1000, 0]


def test_a_program_may_end_while_its_array_is_on_loan(cupy):
    program = (
        "import cupy, torch, highway_ext; x = cupy.asarray([1.0]); highway_ext.histogram(x);"
        f"torch.cuda._sleep({NAP}); highway_ext.histogram(x); del x"
    )
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True
    )
    assert ended.returncode == 0 and b"Traceback" not in ended.stderr, ended.stderr.decode()
