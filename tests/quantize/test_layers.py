"""The layers between convolutions, against plain PyTorch on the CPU. Every match is exact."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from highway_ext.int8 import _layers
from highway_ext.int8._layers import Encoding

from ..cuda import require_memory
from ..int8 import cases
from ..int8.reference import BYTES, FLOATS

ops = torch.ops.highway_ext

CHANNELS = [3, 20, 32]  # runs of 1, 4 and 16 bytes
# Between them, these reach every way of tiling a float tensor.
SHAPES = [(2, 3, 4, 8), (2, 4, 2, 16), (2, 3, 5, 7), (1, 1, 3, 3), (2, 128, 2, 6), (3, 48, 3, 3)]

# Small enough to run under the sanitizer, and together they reach every kernel.
sanitize = pytest.mark.sanitize


def draw(dtype, *shape):
    return cases.draw(dtype, *shape).contiguous(memory_format=torch.channels_last)


def encoding(dtype, scale=0.37):
    return Encoding(scale, {torch.int8: -3, torch.uint8: 131}.get(dtype, 0), dtype)


def layouts(x, device):
    """`x` as NCHW and channels-last, each also off its alignment and cut from a larger tensor."""
    x = x.to(device)
    for layout in torch.contiguous_format, torch.channels_last:
        dense = x.clone(memory_format=layout)
        yield dense
        yield x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, dense.stride()).copy_(x)
        yield F.pad(x, (0, 16, 0, 1, 0, 1)).contiguous(memory_format=layout)[:, :-1, :-1, :-16]
    if x.dtype in BYTES:
        yield cases.padded(x)
        yield cases.padded(F.pad(x, (0, 0, 0, 0, 16, 16)))[:, 16:-16]


def ratio(source, output):
    return torch.tensor(source.scale) / torch.tensor(output.scale)


def rescaled(x, source, output):
    return (x.float() - source.zero_point) * ratio(source, output)


def stored(values, output):
    if output.dtype.is_floating_point:
        return values.to(output.dtype)
    limits = torch.iinfo(output.dtype)
    return (values.round() + output.zero_point).clamp(limits.min, limits.max).to(output.dtype)


def assert_same(found, expected, layout=torch.channels_last):
    if found.dtype in BYTES:
        assert (
            found.stride() == cases.padded(expected).stride()
            or found.shape[1] < 3
            or 0 in found.shape
        )
    else:
        assert found.is_contiguous(memory_format=layout)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0)


@sanitize
@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_quantize_reads_any_layout(device, source, shape):
    x = (30 * torch.randn(shape)).to(source)
    for output in map(encoding, BYTES):
        expected = stored(x.float() / torch.tensor(output.scale), output)
        for view in layouts(x, device):
            assert_same(_layers.quantize(view, *output), expected)
        scale = torch.tensor(output.scale, device=device)
        assert_same(_layers.quantize(x.to(device), scale, *output[1:]), expected)


def test_quantize_divides_exactly_beside_every_tie(device):
    scales = torch.cat([torch.rand(100) + 1e-3, 2 ** (torch.rand(100) * 267 - 140)])
    for scale in [*scales, torch.tensor(0.5), torch.tensor(2 - 2**-23)]:
        ties = (torch.arange(-130, 130) + 0.5) * scale
        x = (ties.view(torch.int32) + torch.arange(-3, 4, dtype=torch.int32)[:, None]).view(
            ties.dtype
        )
        x = x.nan_to_num()[None, None]
        output = Encoding(scale.item(), 1, torch.int8)
        assert_same(_layers.quantize(x.to(device), *output), stored(x / scale, output))


def test_quantize_saturates_and_sends_nan_to_the_bottom(device):
    x = torch.tensor([torch.inf, 3e38, -torch.inf, -3e38, torch.nan, -0.0], device=device)
    found = _layers.quantize(x.view(1, 1, 1, -1), 1e-3, 5, torch.int8)
    assert found.flatten().tolist() == [127, 127, -128, -128, -128, 5]


@sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_dequantize_writes_either_layout(device, dtype, shape):
    for source, channels_last in itertools.product(map(encoding, BYTES), [False, True]):
        x = draw(source.dtype, *shape)
        expected = rescaled(x, source, Encoding(1.0, 0, dtype)).to(dtype)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        for view in layouts(x, device):
            assert_same(
                _layers.dequantize(view, *source[:2], dtype, channels_last), expected, layout
            )


@sanitize
@pytest.mark.parametrize("activation", [None, "relu", "relu6"])
@pytest.mark.parametrize("channels", CHANNELS)
def test_requantize_rounds_a_sum_once(device, channels, activation):
    for first, second, dtype in itertools.product(BYTES, [None, *BYTES], BYTES + FLOATS):
        sources = [encoding(first, 0.11)] + ([encoding(second, 0.07)] if second else [])
        output = encoding(dtype, 0.09)
        tensors = [draw(source.dtype, 3, channels, 5, 7) for source in sources]
        total = sum(rescaled(x, s, output) for x, s in zip(tensors, sources, strict=True))
        if activation:
            top = torch.tensor(6.0) / torch.tensor(output.scale)
            total = total.clamp(0, top.item() if activation == "relu6" else None)
        found = _layers.requantize([x.to(device) for x in tensors], sources, output, activation)
        assert_same(found, stored(total, output))


def test_an_activation_applies_even_if_the_encoding_stays(device):
    x, same = draw(torch.int8, 1, 16, 4, 4), Encoding(0.1, 0, torch.int8)
    assert_same(_layers.requantize([x.to(device)], [same], same, "relu"), x.relu())


@sanitize
@pytest.mark.parametrize("channels", [(32, 16, 48), (4, 16, 12), (3, 16, 5), (16, 0, 16)], ids=str)
def test_cat_copies_or_rescales_each_input(device, channels):
    sources = [encoding(torch.uint8), encoding(torch.int8, 0.2), encoding(torch.uint8)]
    tensors = [draw(s.dtype, 2, count, 5, 3) for s, count in zip(sources, channels, strict=True)]
    for output in sources[0], sources[1], Encoding(1.0, 0, torch.float16):
        parts = [rescaled(x, s, output) for x, s in zip(tensors, sources, strict=True)]
        found = _layers.cat([x.to(device) for x in tensors], sources, output)
        assert_same(found, stored(torch.cat(parts, 1), output))


WINDOWS = [  # kernel_size, stride, padding
    ((3, 3), (2, 2), (1, 1)),
    ((3, 3), (2, 2), (0, 0)),
    ((2, 2), (2, 2), (0, 0)),
    ((2, 2), (3, 3), (1, 1)),
    ((5, 2), (1, 3), (2, 0)),
]


@sanitize
@pytest.mark.parametrize("dtype", BYTES, ids=str)
@pytest.mark.parametrize("channels", CHANNELS)
def test_max_pooling_equals_pytorchs(device, dtype, channels):
    x = draw(dtype, 2, channels, 11, 8)
    for window, dilation, ceil_mode in itertools.product(WINDOWS, [(1, 1), (2, 3)], [False, True]):
        expected = F.max_pool2d(x.float(), *window, dilation, ceil_mode).to(dtype)
        for view in layouts(x, device):
            assert_same(_layers.max_pool2d(view, *window, dilation, ceil_mode), expected)


def averaged(sums, counts, source, output):
    return stored(sums.float() * (ratio(source, output) / counts.round().float()), output)


@sanitize
@pytest.mark.parametrize("dtype", BYTES, ids=str)
@pytest.mark.parametrize("channels", CHANNELS)
def test_average_pooling_has_pytorchs_windows_and_divisors(device, dtype, channels):
    x, source = draw(dtype, 2, channels, 11, 8), encoding(dtype)
    outputs = itertools.cycle([encoding(dtype, 0.2) for dtype in BYTES + FLOATS])
    flags = [False, True]
    for window, ceil_mode, *counting in itertools.product(WINDOWS, flags, flags, [None, 5]):
        options, output = (*window, ceil_mode), next(outputs)
        ones = torch.ones_like(x, dtype=torch.float64)
        counts = F.avg_pool2d(ones, *options, True, 1) / F.avg_pool2d(ones, *options, *counting)
        sums = F.avg_pool2d(x.double() - source.zero_point, *options, True, 1)
        found = _layers.avg_pool2d(x.to(device), source, output, *options, *counting)
        assert_same(found, averaged(sums, counts, source, output))


@sanitize
@pytest.mark.parametrize("size", [(1, 1), (3, 5), (1, 2), (9, 13)], ids=str)
@pytest.mark.parametrize("channels", CHANNELS)
def test_adaptive_pooling_has_pytorchs_windows(device, channels, size):
    def lengths(inputs, outputs):
        index = torch.arange(outputs)
        return -(-(index + 1) * inputs // outputs) - index * inputs // outputs

    counts = torch.outer(lengths(7, size[0]), lengths(11, size[1])).double()
    for source, dtype in itertools.product(map(encoding, BYTES), BYTES + FLOATS):
        x, output = draw(source.dtype, 2, channels, 7, 11), encoding(dtype, 0.2)
        sums = (F.adaptive_avg_pool2d(x.double() - source.zero_point, size) * counts).round()
        found = _layers.adaptive_avg_pool2d(x.to(device), source, output, size)
        assert_same(found, averaged(sums, counts, source, output))


@sanitize
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("channels", CHANNELS)
def test_upsampling_picks_pytorchs_pixels(device, channels, mode):
    x = draw(torch.int8, 2, channels, 5, 7)
    for size, factor in [((10, 14), None), ((13, 4), None), (None, (2.0, 3.0)), (None, (1.7, 2.5))]:
        expected = F.interpolate(x.float(), size, factor, mode).to(x.dtype)
        found = _layers.upsample_nearest2d(
            x.to(device), expected.shape[2:], factor, mode != "nearest"
        )
        assert_same(found, expected)


def calls(x, y):
    """Every operator, with arguments for a float tensor and an 8-bit one."""
    window, output = ((2, 2), (3, 3), (1, 1)), (0.2, 0, torch.int8)
    return [
        (ops.int8_quantize, (x, 0.1, None, 0, torch.uint8)),
        (ops.int8_quantize, (x, 1.0, x.new_tensor(0.1), 0, torch.uint8)),
        (ops.int8_dequantize, (y, 0.1, 0, torch.float16, False)),
        (ops.int8_dequantize, (y, 0.1, 0, torch.float32, True)),
        (ops.int8_requantize, (y, 0.1, 0, y, 0.3, 1, 1, *output)),
        (ops.int8_cat, ([y, y], [0.1, 0.2], [0, 0], *output)),
        (ops.int8_max_pool2d, (y, *window, (1, 1), True)),
        (ops.int8_avg_pool2d, (y, 0.1, 0, *window, False, True, None, *output)),
        (ops.int8_adaptive_avg_pool2d, (y, 0.1, 0, (1, 1), 1.0, 0, torch.float32)),
        (ops.int8_upsample_nearest2d, (y, (9, 4), None, False)),
        (ops.int8_upsample_bilinear2d, (y, (9, 4), None, True)),
        (ops.int8_rearrange, (y, (1, 3), (1, 0, -1, 2), 5)),
        (ops.int8_layer_norm, (x.repeat(1, 8, 1, 1), x.new_ones(24), None, 1e-5, *output)),
        (ops.int8_requantize, (y, 0.1, 0, None, 1.0, 0, 9, *output, x[:, :, :1, :1])),
        (ops.int8_cat, ([y], [0.1], [0], *output, 3, x.new_ones(3), x.new_ones(3))),
    ]


def test_operators_pass_opcheck(device):
    x = torch.randn(2, 3, 5, 6, device=device)
    for operator, arguments in calls(x, x.to(torch.int8)):
        torch.library.opcheck(operator, arguments)
    torch.library.opcheck(ops.int8_quantize_finding_nan, (x, 0.1, None, 0, torch.int8))
    torch.library.opcheck(ops.int8_restore_nan, (x, x.new_zeros(2, dtype=torch.bool)))


def test_an_empty_batch_gives_an_empty_result(device):
    x = torch.randn(0, 3, 5, 6, device=device)
    for operator, arguments in calls(x, x.to(torch.int8)):
        assert operator(*arguments).shape[0] == 0


@pytest.mark.gpu
def test_a_batch_may_pass_two_billion_elements():
    require_memory(8e9)
    x = torch.randn(9, 16, 1, 4096, device="cuda")
    small = _layers.quantize(x, 0.05, 0, torch.int8)
    large = _layers.quantize(x.expand(-1, -1, 4096, -1), 0.05, 0, torch.int8)
    pooled = _layers.max_pool2d(large, (2, 1), (2048, 1), (0, 0), (1, 1), False)
    assert large.numel() > 2**31 and torch.equal(pooled, small.expand_as(pooled))


X, Y, E = torch.zeros(1, 2, 3, 3), torch.zeros(1, 2, 3, 3, dtype=torch.int8), encoding(torch.int8)
ONE = (1, 1)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (_layers.quantize, (X, 0.0, 0, torch.int8), "scale is 0, but a positive"),
        (_layers.quantize, (X, torch.inf, 0, torch.int8), "scale is inf"),
        (_layers.quantize, (X, torch.tensor(-1.0), 0, torch.int8), "scale is -1"),
        (_layers.quantize, (X, torch.ones(2), 0, torch.int8), r"float32\[2\], but one float32"),
        (
            _layers.quantize,
            (X, 1.0, -1, torch.uint8),
            "zero_point is -1, but a value from 0 to 255",
        ),
        (_layers.quantize, (X, 1.0, 0, torch.int32), "dtype is torch.int32, but torch.int8"),
        (_layers.quantize, (X.double(), *E), "x's dtype is torch.float64, but float16"),
        (_layers.quantize, (X[0], *E), r"x has shape \[2, 3, 3\], but \[batch"),
        (_layers.quantize, (X[:, :, :1, :1].expand(1, 2, 1 << 15, 1 << 15), *E), "elements an"),
        (_layers.dequantize, (X, 1.0, 0, torch.float32), "x's dtype is torch.float32, but"),
        (_layers.requantize, ([Y, Y[:, :1]], [E, E], E), r"residual has shape \[1, 1, 3, 3\]"),
        (_layers.cat, ([Y, Y[:, :, :1]], [E, E], E), r"tensors\[1\] has shape \[1, 2, 1, 3\]"),
        (_layers.cat, ([Y, Y], [E], E), "2 tensors, 1 scales"),
        (_layers.max_pool2d, (Y, (4, 4), ONE, (0, 0), ONE, False), "the window spans 4 pixels"),
        (_layers.max_pool2d, (Y, ONE, (0, 1), (0, 0), ONE, False), r"stride is \[0, 1\]"),
        (_layers.avg_pool2d, (Y, E, E, ONE, ONE, ONE), "at most half of kernel_size"),
        (_layers.adaptive_avg_pool2d, (Y[:, :, :0], E, E, ONE), "at least one pixel"),
        (_layers.upsample_nearest2d, (Y, (6, 6), (2.0, 3.0)), r"scale_factor is \[2, 3\]"),
    ],
)
def test_bad_input_is_refused(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments)
