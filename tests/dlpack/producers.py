"""Producers of DLPack arrays, and what the tests of them share."""

import ctypes
import os
import time

import pytest
import torch

# Otherwise JAX takes most of the GPU's memory, in every process that runs tests.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

gpu = pytest.mark.gpu
NAP = 1 << 29  # cycles: about a quarter of a second


class Foreign:
    """Offers nothing but the protocol. Around a tensor, it may work on a stream of its own."""

    def __init__(self, inner, stream=None):
        self.inner, self.stream = inner, stream

    def __dlpack__(self, **options):
        if self.stream is None:
            return self.inner.__dlpack__(**options)
        with torch.cuda.stream(self.stream):
            return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()


class Classic(Foreign):
    """A producer from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__(stream=stream)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def contents(capsule):
    """Fails unless the capsule is a classic one, and unused."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    return DLTensor.from_address(get_pointer(capsule, b"dltensor"))


class Edited(Foreign):
    """A producer whose description of a NumPy array has other values in some fields."""

    def __init__(self, inner, **fields):
        self.inner, self.fields = inner, fields

    def __dlpack__(self):
        capsule = self.inner.__dlpack__()
        for name, value in self.fields.items():
            setattr(contents(capsule), name, value)
        return capsule


def as_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(pytest.importorskip("ml_dtypes").bfloat16)
    return tensor.numpy()


def jax_on(platform):
    """JAX, and a function that makes its array on that platform from a tensor on the CPU."""
    jax = pytest.importorskip("jax")
    try:
        device = jax.devices(platform)[0]
    except RuntimeError:
        pytest.skip(f"JAX has no {platform} backend")
    return jax, lambda tensor: jax.device_put(as_numpy(tensor), device)


def assert_same(found, expected):
    assert type(found) is torch.Tensor
    torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=0, atol=0)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def random_bytes(*shape, dtype=torch.int8):
    return torch.randint(0, 100, shape, dtype=dtype)


CASES = {
    "bool": lambda: torch.rand(3, 5) > 0.5,
    "bfloat16": lambda: torch.randn(3, 5).bfloat16(),
    "uint8": lambda: random_bytes(7, dtype=torch.uint8),
    "empty": lambda: torch.empty(2, 0, 3),
    "scalar": lambda: torch.tensor(2.5),
}


def nap(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(NAP)
