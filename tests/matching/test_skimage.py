"""The scikit-image drop-in against scikit-image, on real photographs."""

import numpy as np
import pytest
import torch
from skimage import data, exposure

from highway_ext.compat.skimage import match_histograms

DTYPES = ["uint8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64"]


def photographs(dtype):
    pair = data.astronaut()[::2, ::2], data.coffee()[::3, ::3]
    return [(p / 255 if "float" in dtype else p).astype(dtype) for p in pair]


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channel_axis", [None, -1, 0])
def test_values_and_dtypes_are_scikit_images(device, dtype, channel_axis):
    pair = [
        np.moveaxis(p, -1, channel_axis or 0) if channel_axis == 0 else p
        for p in photographs(dtype)
    ]
    expected = exposure.match_histograms(*pair, channel_axis=channel_axis)
    assert_same(match_histograms(*pair, channel_axis=channel_axis), expected)
    tensors = [torch.from_numpy(p).to(device) for p in pair]
    found = match_histograms(*tensors, channel_axis=channel_axis)
    assert found.device == tensors[0].device
    assert_same(found.cpu().numpy(), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_counted_images_are_truncated_as_scikit_images_are(dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    image = random.integers(limits.min, limits.max, (150, 140, 2), dtype, endpoint=True)
    reference = random.integers(limits.min, limits.max, (9, 11, 2), dtype)
    expected = exposure.match_histograms(image, reference, channel_axis=-1)
    assert_same(match_histograms(image, reference, channel_axis=-1), expected)

    framed = np.ma.masked_array(np.pad(image, [(0, 9), (0, 0), (0, 0)], constant_values=7))
    framed[150:] = np.ma.masked
    found = match_histograms(framed, reference, channel_axis=-1)
    assert_same(found.data[:150], expected)
    assert (found.data[150:] == 7).all() and found.mask[150:].all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_cupy_arrays_come_back_as_cupy_arrays(dtype):
    cupy = pytest.importorskip("cupy")
    image, reference = photographs(dtype)
    with cupy.cuda.Stream(non_blocking=True):
        found = match_histograms(cupy.asarray(image)[::-1], reference, channel_axis=-1)
        assert isinstance(found, cupy.ndarray)
        assert_same(found.get(), exposure.match_histograms(image[::-1], reference, channel_axis=-1))


def test_flipped_read_only_and_big_endian_arrays_work():
    image, reference = photographs("float32")
    expected = exposure.match_histograms(image[::-1], reference)
    reference.flags.writeable = False
    assert_same(match_histograms(image[::-1], reference), expected)
    assert_same(match_histograms(image[::-1].astype(">f4"), reference), expected)


def test_mismatched_images_are_refused():
    image, reference = photographs("uint8")
    with pytest.raises(ValueError, match="reference's rank is 2, but the image's 3"):
        match_histograms(image, reference[0])
    with pytest.raises(ValueError, match="reference's number of channels is 2"):
        match_histograms(image, reference[..., :2], channel_axis=-1)
    with pytest.raises(ValueError, match="channel_axis is 3"):
        match_histograms(image, reference, channel_axis=3)
