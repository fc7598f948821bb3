"""What only the GPU kernels have: generations, rings that wrap, slabs and overlapping launches."""

import pytest
import torch

from highway_ext import int8_conv2d, quantized_conv2d
from highway_ext.int8 import _paths

from ..cuda import capture, require_memory
from .cases import KINDS, draw, to
from .reference import assert_same
from .test_random import assert_cases_match

pytestmark = pytest.mark.gpu


def require(generation):
    if generation not in _paths.generations():
        pytest.skip(f"needs a card that runs {generation}'s kernels")
    return generation


@pytest.fixture(params=_paths.GENERATIONS)
def generation(request):
    return require(request.param)


@pytest.fixture
def hopper():
    require("hopper")


def layer(
    batch, inputs, size, outputs, filter, stride=1, groups=1, residual=None, dtype=torch.uint8
):
    """The arguments of a channels-last layer whose outputs use their whole range."""

    def images(dtype, channels, size):
        return draw(dtype, batch, size, size, channels).permute(0, 3, 1, 2)

    weight = draw(torch.int8, outputs, inputs // groups, filter, filter)
    arguments = {
        "input": images(dtype, inputs, size),
        "weight": weight,
        "bias": torch.randint(-9999, 9999, (outputs,), dtype=torch.int32),
        "stride": stride,
        "padding": filter // 2,
        "groups": groups,
        "input_scale": 0.008 / weight[0].numel() ** 0.5,
        "weight_scale": torch.rand(outputs) + 0.5,
        "output_scale": 1.0,
        "out_dtype": dtype,
    }
    if residual:
        size = (size - 1) // stride + 1
        arguments |= {"residual": images(residual, outputs, size), "residual_scale": 0.37}
    return arguments


def assert_gpu_equals_cpu(arguments):
    assert_same(quantized_conv2d(**to("cuda", arguments)), quantized_conv2d(**arguments))


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((1, 64, 9, 64, 3), "dense"),
        ((1, 24, 9, 10, 1), "dense"),
        ((1, 64, 9, 64, 3, 1, 16), "dense"),
        ((1, 3, 20, 64, 7, 2), "stem"),
        ((1, 3, 30, 64, 11, 4), "stem"),
        ((1, 1, 9, 1, 3), "stem"),
        ((1, 3, 20, 64, 7, 3), "dense"),
        ((1, 24, 9, 24, 5, 2, 24), "depthwise"),
        ((1, 24, 9, 48, 3, 1, 24), "dense"),
    ],
)
def test_a_layer_takes_its_own_kernel_on_the_forced_generation(shape, kind, generation):
    with _paths.force(generation):
        assert_gpu_equals_cpu(layer(*shape))
    assert _paths.last_taken() == (kind, "pascal" if kind == "depthwise" else generation)


@pytest.mark.sanitize
@pytest.mark.parametrize(("inputs", "patch"), [(3, 16), (3, 14), (1, 32), (9, 5)])
@pytest.mark.parametrize("cramped", [False, True])
def test_a_patch_embedding_is_folded_whatever_its_padding(generation, inputs, patch, cramped):
    arguments = layer(3, inputs, 70, 40, patch, patch) | {"input_zero_point": 77}
    with _paths.force(generation, cramped=cramped):
        assert_gpu_equals_cpu(arguments | {"padding": 0, "input": arguments["input"].contiguous()})
        assert_gpu_equals_cpu(arguments | {"padding": (1, 3, 0, 20), "stride": (2, patch)})
        assert_gpu_equals_cpu(arguments | {"weight_zero_point": 5})


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shape",
    [
        *((11, 16, 9, 70, 3), (9, 3, 12, 24, 3), (7, 22, 10, 22, 3, 1, 22)),
        *((12, 16, 9, 16, 3), (10, 32, 8, 32, 3, 1, 32), (13, 32, 9, 33, 3)),
    ],
)
def test_planes_are_transposed_by_way_of_the_unwritten_output(generation, shape):
    arguments = layer(*shape)
    with _paths.force(generation, cramped=True):
        assert_gpu_equals_cpu(arguments | {"input": arguments["input"].contiguous()})


@pytest.mark.parametrize("changes", [{"stride": 9}, {"padding": 128}, {"dilation": 64}])
def test_what_the_copy_engine_cannot_walk_goes_to_the_next_generation(hopper, changes):
    assert_gpu_equals_cpu(layer(1, 16, 130, 16, 3) | changes)
    assert _paths.last_taken() == ("dense", "ampere")


@pytest.mark.parametrize("right", [127, 128, 135])
def test_spare_positions_stay_within_the_copy_engines_reach(hopper, right):
    assert_gpu_equals_cpu(layer(1, 16, 40, 16, 9) | {"padding": (0, 0, 0, right)})
    assert _paths.last_taken() == ("dense", "hopper")


@pytest.mark.parametrize("kind", KINDS)
def test_a_cramped_card_gives_the_same_bits(kind, generation):
    with _paths.force(generation, cramped=True):
        assert_cases_match("cuda", kind, range(40))


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("residual", [None, torch.int8, torch.uint8])
def test_rings_wrap_with_resident_and_with_streamed_weights(hopper, columns, dtype, residual):
    tiles = [(tile.generation.name, tile.columns) for tile in _paths.tiles()]
    with _paths.force("hopper", tile=tiles.index(("hopper", columns)), cramped=True):
        for shape in (3, 32, 15, 272, 1), (2, 384, 13, 256, 3):
            arguments = layer(*shape, residual=residual, dtype=dtype)
            assert_gpu_equals_cpu(arguments)
            assert_gpu_equals_cpu(arguments | {"output_zero_point": 9, "activation": "relu"})
            shifted = arguments | {"input_zero_point": 5}
            assert_gpu_equals_cpu(shifted)
            assert_gpu_equals_cpu(shifted | {"weight_zero_point": -7})
            assert_gpu_equals_cpu(shifted | {"activation": "silu", "output_zero_point": 9})


@pytest.mark.parametrize(
    "shape",
    [
        (16, 64, 56, 64, 3),
        (37, 512, 7, 512, 3),
        (33, 256, 14, 1024, 1, 1, 1, torch.uint8),
        (16, 128, 55, 128, 3, 2),
        (1, 16, 7, 40000, 1),
        (9, 3, 224, 64, 7, 2),
        (9, 4, 224, 80, 7, 2),
        (24, 144, 56, 144, 3, 1, 144),
    ],
)
def test_layers_that_fill_the_card_equal_the_cpus(gpu, shape):
    arguments = layer(*shape)
    assert_gpu_equals_cpu(arguments)
    assert_gpu_equals_cpu(arguments | {"input_zero_point": 99, "activation": "gelu"})
    assert_gpu_equals_cpu(
        arguments | {"input": arguments["input"].contiguous(), "weight_zero_point": 3}
    )


def test_a_chain_of_overlapping_launches_waits_for_each_result():
    """Each layer starts while the one before it runs, and the allocator reuses their memory."""
    shapes = [(8, 64, 28, 64, 3), (8, 64, 28, 64, 3, 1, 64), (8, 64, 28, 64, 1)] * 4
    layers = [layer(*shape, dtype=torch.int8) for shape in shapes]

    def run(layers):
        x = layers[0]["input"]
        for arguments in layers:
            x = quantized_conv2d(**arguments | {"input": x, "residual": x, "residual_scale": 0.3})
        return x

    expected, on_gpu = run(layers), [to("cuda", arguments) for arguments in layers]
    graph, found = capture(lambda: run(on_gpu))
    for _ in range(50):
        graph.replay()
        assert_same(found, expected)


@pytest.mark.parametrize(
    "shape",
    [
        (8, 64, 112, 64, 3),
        (8, 64, 112, 48, 1),
        (1, 64, 256, 64, 3),
        (5, 5, 512, 16, 3),
        (8, 3, 512, 16, 7),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_working_memory_is_less_than_the_input(shape, layout):
    arguments = to("cuda", layer(*shape))
    input = arguments["input"] = arguments["input"].contiguous(memory_format=layout)
    torch.cuda.reset_peak_memory_stats()
    output = quantized_conv2d(**arguments)
    working = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert working < input.numel() and output.is_contiguous(memory_format=layout)


@pytest.mark.parametrize(("inputs", "groups"), [(64, 1), (4, 1), (64, 64)])
def test_tensors_may_have_more_than_2_to_the_32_elements(gpu, inputs, groups):
    require_memory(12e9)
    arguments = to("cuda", layer(1, inputs, 256, 64, 3, 1, groups))
    alone = quantized_conv2d(**arguments)
    batch = arguments["input"].permute(0, 2, 3, 1).repeat(1030, 1, 1, 1).permute(0, 3, 1, 2)
    output = quantized_conv2d(**arguments | {"input": batch})
    assert output.numel() > 2**32
    assert all(torch.equal(output[i], alone[0]) for i in (0, 511, 512, 1023, 1024, 1029))


def test_a_view_of_some_channels_is_read_in_place(gpu):
    wide = draw(torch.int8, 4, 128, 128, 96).cuda().permute(0, 3, 1, 2)
    input, weight = wide[:, 16:80, 3:, :-5], draw(torch.int8, 16, 64, 3, 3).cuda()
    torch.cuda.reset_peak_memory_stats()
    found = int8_conv2d(input, weight, padding=1)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < input.numel() / 16
    assert_same(found, int8_conv2d(input.cpu(), weight.cpu(), padding=1))
