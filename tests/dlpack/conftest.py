import pytest
import torch

from .producers import Classic, Foreign, as_numpy, gpu, jax_on


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(
    params=[
        *("numpy", "foreign-cpu", "classic-cpu", "jax-cpu"),
        *(pytest.param(name, marks=gpu) for name in ("cupy", "foreign-cuda", "jax-gpu")),
    ]
)
def give(request):
    """Makes a producer's array from a tensor on the CPU."""
    producer, _, place = request.param.partition("-")
    if producer == "numpy":
        return as_numpy
    if producer == "jax":
        return jax_on(place)[1]
    if producer == "cupy":
        cupy = request.getfixturevalue("cupy")

        def to_cupy(tensor):
            if tensor.dtype == torch.bfloat16 and int(cupy.__version__.split(".")[0]) < 14:
                pytest.skip("this CuPy has no bfloat16")
            return cupy.asarray(as_numpy(tensor))

        return to_cupy
    return lambda tensor: (Foreign if producer == "foreign" else Classic)(tensor.to(place))


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=gpu)])
def xp(request):
    """A library whose arrays can be written, and have any strides."""
    return pytest.importorskip(request.param)
