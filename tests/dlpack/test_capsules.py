"""native.to_dlpack_with_device_id."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from highway_ext import histogram, native

from ..cuda import assert_host_does_not_wait
from .producers import CASES, assert_same, contents, gpu, nap

to_capsule = native.to_dlpack_with_device_id


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: np.ones(2), TypeError, "tensor's type is <class 'numpy.ndarray'>, but a Tensor"),
        (lambda: torch.eye(2).to_sparse(), TypeError, "tensor's layout is torch.sparse_coo"),
        (lambda: torch.ones(2, device="meta"), ValueError, "tensor is on meta, but a CPU or CUDA"),
        (lambda: FakeTensorMode().from_tensor(torch.ones(2)), TypeError, "tensor is a .*Fake"),
    ],
)
def test_a_tensor_without_plain_memory_has_no_capsule(make, error, message):
    with pytest.raises(error, match=f"to_dlpack_with_device_id: {message}"):
        to_capsule(make(), 0)


@pytest.mark.parametrize("device_id", [-1, torch.cuda.device_count(), 256, 2**32, 2**70])
def test_a_gpu_that_does_not_exist_is_refused(device, device_id):
    reason = "a GPU from 0 to" if torch.cuda.is_available() else "(no GPU is|.* for the CPU only)"
    with pytest.raises(ValueError, match=f"device_id is {device_id}, but {reason}"):
        to_capsule(torch.ones(2, device=device), device_id)


@pytest.mark.parametrize("device_id", [0.0, "cuda:0", None, False])
def test_a_device_id_is_an_integer(device_id):
    with pytest.raises(TypeError, match=f"device_id is {device_id!r}, but an integer"):
        to_capsule(torch.ones(2), device_id)


@gpu
def test_cupy_shares_a_tensor_that_is_already_on_the_gpu(cupy):
    tensor = torch.arange(24.0, device="cuda").view(4, 6).requires_grad_()[1:, 2::2]
    capsule = to_capsule(tensor, np.int64(0))
    assert (contents(capsule).device_type, contents(capsule).device_id) == (2, 0)
    array = cupy.from_dlpack(capsule)
    assert (array.data.ptr, array.strides) == (tensor.data_ptr(), (24, 8))
    assert array.get().tolist() == tensor.tolist()


@gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_cupy_gets_a_copy_of_a_tensor_on_the_cpu(cupy, pinned):
    tensor = torch.arange(6.0).pin_memory() if pinned else torch.arange(6.0)
    array = cupy.from_dlpack(to_capsule(tensor, 0))
    tensor.zero_()
    assert cupy.cuda.runtime.pointerGetAttributes(array.data.ptr).type == 2  # device memory
    assert array.get().tolist() == [0, 1, 2, 3, 4, 5]


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("source", "target"), [(0, 1), (1, 0), (1, 1)])
def test_cupy_opens_a_capsule_on_the_gpu_that_was_named(cupy, source, target):
    tensor = torch.arange(6.0, device=f"cuda:{source}")
    array = cupy.from_dlpack(to_capsule(tensor, target))
    assert (
        array.device.id == cupy.cuda.runtime.pointerGetAttributes(array.data.ptr).device == target
    )
    assert (array.data.ptr == tensor.data_ptr()) == (source == target)
    assert array.get().tolist() == tensor.tolist()
    assert histogram(array).counts.device.index == target


@gpu
@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_a_capsule_holds_the_tensors_values(source):
    waves = torch.tensor([1 + 2j, 3 - 4j], device=source)
    assert waves.conj().is_conj() and waves.conj().imag.is_neg()
    views = waves.conj(), waves.conj().imag, torch.arange(9, device=source)[3::2]
    for tensor in *views, *(make().to(source) for make in CASES.values()):
        opened = torch.from_dlpack(to_capsule(tensor, 0))
        assert opened.is_cuda
        assert_same(opened, tensor.resolve_conj().resolve_neg())


@gpu
def test_a_copy_is_complete_for_any_stream_but_sharing_does_not_wait():
    waves, stream = torch.ones(1000, dtype=torch.complex64, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert_host_does_not_wait(lambda: to_capsule(waves, 0))
        to_capsule(waves.conj(), 0)
        nap(stream)
        to_capsule(waves.conj(), 0)
        assert stream.query()


@gpu
@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize("consumed", [False, True])
def test_a_capsule_outlives_its_tensor_and_frees_the_memory_once(cupy, source, consumed):
    def is_allocated():
        return any(
            block["address"] == address and block["state"] == "active_allocated"
            for segment in torch.cuda.memory_snapshot()
            for block in segment["blocks"]
        )

    holder = to_capsule(torch.arange(1000.0, device=source), 0)
    address = contents(holder).data
    if consumed:
        holder = cupy.from_dlpack(holder)  # This drops the capsule.
        assert holder.get().tolist() == list(range(1000))
    assert is_allocated()
    del holder
    assert not is_allocated()
