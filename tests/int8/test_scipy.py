"""compat.scipy.convolve2d."""

import itertools
import re

import numpy as np
import pytest
import torch

from highway_ext.compat.scipy import convolve2d

signal = pytest.importorskip("scipy.signal")

MODES = "full", "same", "valid"


def assert_equals_scipy(device, image, kernel, mode):
    expected = signal.convolve2d(image.astype(np.int64), kernel.astype(np.int64), mode)
    found = convolve2d(torch.tensor(image, device=device), kernel, mode)
    assert found.device.type == device
    np.testing.assert_array_equal(found.cpu().numpy(), expected, f"{image.shape}, {kernel.shape}")


def test_a_float_image_and_a_kernel_of_ones(everywhere):
    image = (np.arange(224 * 224) % 128).astype(np.float32).reshape(224, 224)
    assert_equals_scipy(everywhere, image, np.ones((3, 3), np.float32), "valid")


@pytest.mark.parametrize("mode", MODES)
def test_it_equals_scipy_whichever_array_is_larger(everywhere, mode):
    rng = np.random.default_rng(0)
    shapes = [((9, 12), small) for small in [(1, 1), (2, 2), (3, 3), (4, 5), (9, 2), (9, 12)]]
    if mode != "valid":
        shapes += [((3, 8), (6, 2)), ((4, 7), (11, 3))]
    for first, second in shapes:
        signed, unsigned = rng.integers(-128, 128, first), rng.integers(0, 256, second)
        assert_equals_scipy(everywhere, signed, unsigned, mode)
        assert_equals_scipy(everywhere, unsigned.astype(np.uint8), signed.astype(np.int8), mode)


@pytest.mark.parametrize("mode", ["same", "valid"])
def test_a_large_picture_may_be_the_kernel(mode):
    picture = np.random.default_rng(0).integers(0, 256, (300, 300))
    assert_equals_scipy("cpu", np.array([[1, 2], [3, 200]]), picture, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "outside",
    [("fill", -3), ("pad", [[1000]]), ("wrap", 5), ("symm", 0), ("symmetric", 0)],
    ids=str,
)
def test_it_has_scipys_boundaries_however_wide_the_kernel_is(device, mode, outside):
    rng = np.random.default_rng(0)
    shapes = [((6, 7), (3, 3)), ((6, 7), (4, 2)), ((2, 3), (7, 12)), ((1, 1), (2, 5))]
    for first, second in shapes + [((5, 2), (2, 9))] * (mode != "valid"):
        in1, in2 = rng.integers(0, 256, first), rng.integers(-128, 128, second)
        options = {"in2": in2, "mode": mode, "boundary": outside[0], "fillvalue": outside[1]}
        found = convolve2d(in1=torch.tensor(in1, device=device), **options).cpu().numpy()
        np.testing.assert_array_equal(found, signal.convolve2d(in1, **options), strict=True)


def test_the_result_has_scipys_dtype_where_that_holds_the_sums():
    dtypes = "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">f4", "f8"
    for first, second in [*itertools.product(dtypes, repeat=2), ("?", "i1"), ("i2", "f2")]:
        given = np.array([[1, 0]], first)[:, ::-1], np.array([[1, 2], [3, 4]], second)
        np.testing.assert_array_equal(convolve2d(*given), signal.convolve2d(*given), strict=True)


@pytest.mark.parametrize(
    ("dtype", "value", "size", "result"),
    [
        ("?", 1, 2, "i4"),
        ("u1", 15, 1, "u1"),
        ("u1", 16, 1, "i4"),
        ("i2", -128, 2, "i4"),
        ("f2", 45, 1, "f2"),
        ("f2", 47, 1, "f4"),
        ("f2", 255, 2, "f4"),
        ("f4", 255, 17, "f8"),
    ],
)
def test_a_sum_that_would_wrap_or_be_rounded_gets_a_wider_dtype(dtype, value, size, result):
    square = np.full((size, size), value, dtype)
    found = convolve2d(square, square, "valid")
    assert found.dtype == result and found.item() == (value * size) ** 2


def test_a_fill_may_take_a_sum_past_int32():
    found = convolve2d(np.int32([[1]]), np.int32([[255, 255]]), fillvalue=2**24)
    assert found.dtype == np.int64 and found.tolist() == [[255 * (2**24 + 1)] * 2]


def test_float64_holds_a_sum_past_two_to_the_24():
    image = np.full((17, 17), 255.0)
    assert convolve2d(image, image.tolist(), "valid").item() == 255 * 255 * 289


@pytest.mark.gpu
def test_cupy_arrays_come_back_as_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    image, kernel = np.arange(30.0).reshape(5, 6), np.array([[1, 2], [3, 4]])
    found = convolve2d(cupy.asarray(image), cupy.asarray(kernel))
    assert isinstance(found, cupy.ndarray)
    np.testing.assert_array_equal(found.get(), signal.convolve2d(image, kernel))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ([[1, 0.5]], "in1[0, 1] is 0.5, but a whole number"),
        ([[1 + 1e-12]], "in1[0, 0] is 1.000000000001"),
        ([[np.nan]], "in1[0, 0] is nan"),
        ([[0], [256]], "in1[1, 0] is 256"),
        ([[-129]], "in1[0, 0] is -129"),
        ([[2**40 + 1]], "in1[0, 0] is 1099511627777"),
        ([[-1, 128]], "in1's range is (-1, 128)"),
        ([1, 2], "in1's shape is [2]"),
        ([[]], "in1's shape is [1, 0]"),
    ],
)
def test_it_refuses_what_is_not_a_matrix_of_8_bit_values(device, image, message):
    tensor = torch.tensor(np.array(image), device=device)
    with pytest.raises(ValueError, match=re.escape(f"convolve2d: {message}")):
        convolve2d(tensor, [[1]])
    with pytest.raises(ValueError, match=re.escape(message.replace("in1", "in2"))):
        convolve2d([[1]], tensor)


def test_it_refuses_other_bad_arguments():
    with pytest.raises(ValueError, match="mode is 'wrap'"):
        convolve2d([[1]], [[1]], "wrap")
    with pytest.raises(ValueError, match="boundary is 'reflect'"):
        convolve2d([[1]], [[1]], boundary="reflect")
    for fill in 0.5, np.nan, 1j, None, 2**24 + 1, [], [1, 2]:
        with pytest.raises(ValueError, match="`fillvalue`"):
            convolve2d([[1]], [[1, 2]], fillvalue=fill)
    with pytest.raises(ValueError, match="'valid' expects one to be at least as large"):
        convolve2d(np.ones((2, 5)), np.ones((3, 3)), "valid")
    with pytest.raises(ValueError, match="convolve2d: the filter is too deep for int32"):
        convolve2d(*np.full((2, 200, 200), 255))
    with pytest.raises(ValueError, match="convolve2d: in2 is not an array"):
        convolve2d([[1]], [[1], [1, 2]])
    for image in [[1j]], torch.tensor([[1j]]), [["a"]]:
        with pytest.raises(TypeError, match="in1's dtype"):
            convolve2d(image, [[1]])
