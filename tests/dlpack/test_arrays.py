"""Other libraries' arrays as arguments."""

import ctypes
import gc
import sys
import weakref

import numpy as np
import pytest
import torch

from highway_ext import (
    Histogram,
    HistogramLoss,
    HistogramMatching,
    Int8Conv2d,
    histogram,
    int8_conv2d,
    match_histograms,
    native,
    prepare_reference,
    quantized_conv2d,
)
from highway_ext._core.dlpack import borrow
from highway_ext.compat import scipy, skimage

from .producers import (
    CASES,
    Classic,
    Edited,
    Foreign,
    assert_same,
    eventually,
    gpu,
    jax_on,
    random_bytes,
)


def int64s(*values):
    return (ctypes.c_int64 * len(values))(*values)


def test_an_array_is_borrowed_where_it_lies(give):
    array = give(torch.randn(8, 16))
    borrowed, opened = borrow("x", array), torch.from_dlpack(array)
    assert (borrowed.device, borrowed.data_ptr()) == (opened.device, opened.data_ptr())


def test_every_argument_of_the_histogram_functions_may_be_an_array(give):
    x, reference = torch.randn(3, 50), torch.rand(3, 40)
    mask, reference_mask = torch.rand(50) > 0.3, torch.rand(3, 40) > 0.3

    def results(form):
        masks = {"mask": form(mask), "reference_mask": form(reference_mask)}
        prepared = prepare_reference(form(reference), dim=-1, mask=form(reference_mask))
        counts = histogram(form(x), 8, dim=-1, mask=form(mask)).counts
        built = Histogram(form(torch.tensor([1.0, 3.0])), form(torch.tensor(2.0)), 5)
        module = HistogramMatching(form(reference), dim=-1, reference_mask=form(reference_mask))
        return [
            match_histograms(form(x), form(reference), dim=-1, **masks),
            match_histograms(form(x), prepared, dim=-1),
            match_histograms(form(x), built),
            module(form(x), form(mask)),
            native.computeHistogram(form(x), 8),
            counts,
        ], HistogramLoss(form(reference), dim=-1)(form(x), form(mask))

    (found, loss), (expected, expected_loss) = results(give), results(torch.clone)
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)
        assert pair[0].device == torch.from_dlpack(give(x)).device
    torch.testing.assert_close(loss.cpu(), expected_loss)


def test_every_argument_of_the_int8_functions_may_be_an_array(give):
    sums = {
        "input": random_bytes(2, 4, 6, 6),
        "weight": random_bytes(5, 4, 3, 3),
        "bias": random_bytes(5, dtype=torch.int32),
        "input_zero_point": torch.tensor(50, dtype=torch.int8),
        "weight_zero_point": random_bytes(5),
    }
    requantized = sums | {
        "input_scale": torch.tensor(0.5),
        "weight_scale": torch.rand(5) / 100,
        "output_scale": torch.tensor([2.0]),
        "output_zero_point": torch.tensor(120, dtype=torch.uint8),
        "residual": random_bytes(2, 5, 4, 4),
        "residual_scale": torch.tensor(0.25),
        "residual_zero_point": torch.tensor(3, dtype=torch.int8),
    }
    for function, tensors in (int8_conv2d, sums), (quantized_conv2d, requantized):
        arrays = {name: give(tensor) for name, tensor in tensors.items()}
        assert_same(function(**arrays), function(**tensors))


def test_the_int8_layer_is_calibrated_on_an_array_and_takes_one(give):
    conv, x = torch.nn.Conv2d(3, 4, 3), torch.randn(2, 3, 6, 6)
    device = torch.from_dlpack(give(x)).device
    found = Int8Conv2d.from_float(conv, give(x)).to(device)(give(x))
    assert_same(found, Int8Conv2d.from_float(conv, x).to(device)(x.to(device)))


@pytest.mark.parametrize("case", CASES)
def test_awkward_dtypes_and_shapes_keep_their_values(give, case):
    tensor = CASES[case]()
    assert_same(borrow("x", give(tensor)), tensor)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "uint16"])
@pytest.mark.parametrize(
    "view", [np.s_[1:, 3::2], np.s_[::-1], np.s_[4:0:-2, ::-3], np.s_[2:1:-1], np.s_[:0, ::-1]]
)
def test_slices_and_negative_strides_keep_their_values(xp, dtype, view):
    values = np.arange(60).astype(dtype).reshape(6, 10)
    array, expected = xp.asarray(values)[view], torch.from_numpy(values[view].copy())
    for form in array, Foreign(array), Classic(array):
        assert_same(borrow("x", form), expected)
        assert_same(histogram(form, 7, dim=-1).counts, histogram(expected, 7, dim=-1).counts)


def test_a_negative_stride_that_was_divided_as_unsigned_keeps_its_values():
    array = np.arange(5, dtype=np.float32)[::-1]
    found = borrow("x", Edited(array, strides=int64s((2**64 - 4) // 4)))
    assert found.tolist() == [4, 3, 2, 1, 0]


def test_a_byte_offset_and_absent_strides_are_understood():
    array = np.arange(8, dtype=np.int32).reshape(4, 2)
    found = borrow("x", Edited(array, byte_offset=8, shape=int64s(2, 3), strides=None))
    assert found.tolist() == [[2, 3, 4], [5, 6, 7]]


def read_only(array):
    array.flags.writeable = False
    return array


def packed_field(values):
    records = np.zeros(len(values), [("flag", np.uint8), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def misaligned(values):
    return np.frombuffer(bytearray(b"\0" + values.tobytes()), values.dtype, offset=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (read_only, "is read-only"),
        (lambda values: values[::-1].copy()[::-1], "has a negative stride in dimension 0"),
        (lambda values: values.astype(">f4"), "has the foreign byte order of '>f4'"),
        (packed_field, "is not aligned"),
        (misaligned, "is not aligned"),
        (Classic, "comes in a capsule that cannot say if it is read-only"),
    ],
)
def test_an_array_that_cannot_be_written_in_place_can_still_be_read(form, reason):
    x, reference = torch.randn(20), torch.rand(30)
    array = form(x.numpy().copy())
    with pytest.raises(ValueError, match=f"match_histograms: out {reason}"):
        match_histograms(x, reference, out=array)
    with pytest.raises(ValueError, match=f"matchHistogram: features {reason}"):
        native.matchHistogram(array, torch.ones(4))
    assert_same(match_histograms(array, reference), match_histograms(x, reference))


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1.0")
def test_a_read_only_array_is_not_copied():
    array = np.broadcast_to(np.arange(3.0), (4, 3))
    assert borrow("x", array).data_ptr() == array.ctypes.data


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=gpu)])
def test_a_jax_array_is_never_written(platform):
    array = jax_on(platform)[1](torch.arange(4.0))
    with pytest.raises(ValueError, match=r"out .*read-only"):
        match_histograms(array, array, out=array)


def test_out_is_written_in_place_and_comes_back_as_a_tensor(xp):
    x, reference = torch.randn(4, 25), torch.rand(30)
    array, whole = xp.asarray(x.numpy().copy()), xp.zeros((4, 50), np.float32)
    for out in whole[:, 1::2], array:
        found = match_histograms(array, xp.asarray(reference.numpy()), out=out)
        assert_same(found, match_histograms(x, reference))
        assert_same(torch.from_dlpack(out), found)
        assert found.data_ptr() == torch.from_dlpack(out).data_ptr()
    assert not torch.from_dlpack(whole)[:, ::2].any()


@pytest.mark.parametrize("bins", [None, 64])
def test_out_may_lie_over_part_of_the_input(xp, bins):
    values, reference = torch.randn(9, 3000), torch.rand(500)
    expected = match_histograms(values[:-1], reference, dim=-1, bins=bins)
    for form in lambda out: out, torch.from_dlpack:
        array, target = xp.asarray(values.numpy().copy()), xp.asarray(reference.numpy())
        found = match_histograms(array[:-1], target, dim=-1, bins=bins, out=form(array[1:]))
        assert_same(found, expected)


def test_match_histogram_overwrites_an_array(xp):
    features, counts = torch.randn(3, 40), torch.rand(3, 8)
    array = xp.asarray(features.numpy().copy())
    native.matchHistogram(array, xp.asarray(counts.numpy()))
    native.matchHistogram(features, counts)
    assert_same(torch.from_dlpack(array), features)


def test_a_histogram_keeps_counts_of_its_own():
    counts = np.array([1, 2])
    kept = Histogram(counts, np.float32(0), 1)
    counts[0] = -1
    assert kept.counts.tolist() == [1, 2]


def test_a_range_may_be_an_array_on_the_host():
    found = histogram(torch.arange(4.0), 2, range=Foreign(np.array([0.0, 1.0])))
    assert found.counts.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"device_type": 8}, "its device type is 8"),
        ({"lanes": 4}, "its dtype has code 2, 64 bits and 4 lanes"),
        ({"code": 3}, "its dtype has code 3"),
        ({"byte_offset": 1}, "its address is 0x.*, but a multiple of 8"),
        ({"data": 0}, "its address is null"),
        ({"ndim": -1}, "its rank is -1"),
        ({"shape": int64s(-2)}, "its dimension 0 has size -2"),
        ({"strides": int64s(2**59)}, "its dimension 0 has size 4 and stride"),
    ],
)
def test_a_capsule_that_torch_cannot_hold_is_refused_and_freed(fields, message):
    array = np.zeros(4)
    references = sys.getrefcount(array)
    with pytest.raises(BufferError, match=f"histogram: x cannot be shared .*: {message}"):
        histogram(Edited(array, **fields))
    gc.collect()
    assert sys.getrefcount(array) == references


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.array(["a"]), TypeError, r"mask's dtype is dtype\('<U1'\), but one that DLPack has"),
        (np.array([None]), TypeError, r"mask's dtype is dtype\('O'\)"),
        (np.zeros(1, "datetime64[s]"), TypeError, "mask's dtype is"),
        (np.ma.array([True]), TypeError, "mask's type is .*MaskedArray"),
        (Foreign(np.zeros(1, ">f4")), BufferError, "mask cannot be shared .*byte order"),
        ([True], TypeError, "mask's type is <class 'list'>, but a Tensor or a DLPack array"),
    ],
)
def test_what_dlpack_cannot_describe_is_refused_by_name(value, error, message):
    with pytest.raises(error, match=f"histogram: {message}"):
        histogram(torch.ones(1), mask=value)


def test_an_array_is_not_kept_after_the_call(give):
    array = give(torch.randn(10))
    producer = getattr(array, "inner", array)
    alive = weakref.ref(producer)
    histogram(array)
    del array, producer
    assert eventually(lambda: alive() is None)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=gpu)])
def test_the_drop_ins_return_numpy_for_jax_and_a_tensor_for_the_bare_protocol(platform):
    image, kernel = random_bytes(6, 7), random_bytes(2, 2)
    to_jax = jax_on(platform)[1]
    for function in scipy.convolve2d, skimage.match_histograms:
        expected = function(image, kernel)
        found = function(to_jax(image), to_jax(kernel))
        assert type(found) is np.ndarray
        assert_same(torch.from_numpy(found), expected)
        assert_same(function(Foreign(to_jax(image)), Foreign(kernel)), expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_takes_arrays(device):
    def step(x, reference, out=None):
        return match_histograms(x, reference, out=out) * 2

    x, reference, out = torch.randn(20), torch.rand(30), torch.zeros(20, device=device)
    expected = step(x, reference)
    whole = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same(whole(x, reference), expected)
    assert_same(whole(x.numpy(), reference.numpy()), expected)
    arrays = (Foreign(tensor.to(device)) for tensor in (x, reference, out))
    assert_same(torch.compile(step, backend="aot_eager")(*arrays), expected)
    assert_same(out * 2, expected)
