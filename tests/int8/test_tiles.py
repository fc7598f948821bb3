"""Every tile of the dense GPU kernels gives the CPU's bits, whether by rule or by the clock."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from highway_ext import Int8Conv2d, quantized_conv2d
from highway_ext._core.loader import BUILT
from highway_ext.faults import Campaign
from highway_ext.int8 import _paths

from ..cuda import assert_host_does_not_wait, capture
from .cases import to
from .reference import assert_same
from .test_gpu import assert_gpu_equals_cpu, layer, require
from .test_random import assert_cases_match

pytestmark = pytest.mark.gpu

TILES = _paths.tiles() if BUILT["architectures"] else []


def forced(index):
    """On a cramped card a block takes many tiles. The split kernel would not be offered there."""
    tile = TILES[index]
    return _paths.force(require(tile.generation.name), tile=index, cramped=tile.splits == 0)


@pytest.mark.sanitize
@pytest.mark.parametrize("index", range(len(TILES)))
def test_a_tile_covers_shallow_deep_strided_and_grouped_layers(index):
    layers = [
        layer(3, 32, 15, 272, 1, residual=torch.uint8) | {"activation": "relu"},
        layer(3, 192, 13, 144, 3, residual=torch.int8, dtype=torch.int8),
        layer(2, 256, 17, 128, 3, 2) | {"input_zero_point": 5, "output_zero_point": 9},
        layer(2, 96, 13, 160, 3, 1, 2) | {"input_zero_point": 200, "dilation": 2},
    ]
    if TILES[index].general:
        layers += [
            layers[1] | {"activation": "silu", "output_zero_point": 9},
            layers[2] | {"weight_zero_point": -7},
        ]
    with forced(index):
        for arguments in layers:
            assert_gpu_equals_cpu(arguments)
            assert _paths.last_tile() == index


@pytest.mark.parametrize("index", range(len(TILES)))
def test_random_layers_give_the_same_bits_with_a_tile_preferred(index):
    with forced(index):
        assert_cases_match("cuda", "dense", range(40))
        assert_cases_match("cuda", "grouped", range(20))


@pytest.fixture
def benchmark_mode(gpu):
    _paths.take_timings()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        yield


@pytest.mark.parametrize("generation", ["turing", "ampere", "hopper"])
def test_benchmark_mode_times_a_shape_once_and_takes_a_quick_tile(generation):
    arguments = layer(2, 128, 14, 256, 3, residual=torch.uint8)
    on_gpu = to("cuda", arguments)
    _paths.take_timings()
    with _paths.force(require(generation)):
        quantized_conv2d(**on_gpu)
        assert not _paths.take_timings()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            assert_gpu_equals_cpu(arguments)
            assert_host_does_not_wait(lambda: quantized_conv2d(**on_gpu))
    (timings,) = _paths.take_timings()
    assert len(timings) > 1 and {TILES[tile].generation.name for tile in timings} == {generation}
    assert 0 < 0.97 * timings[_paths.last_tile()] < min(timings.values())


@pytest.mark.parametrize("kind", ["dense", "grouped"])
def test_benchmark_mode_gives_the_same_bits(benchmark_mode, kind):
    assert_cases_match("cuda", kind, range(20))


def test_benchmark_mode_leaves_a_new_shape_to_the_rule_while_a_graph_is_captured(benchmark_mode):
    arguments = layer(2, 64, 14, 64, 3)
    on_gpu = to("cuda", arguments)

    def step():
        _paths.take_timings()
        return quantized_conv2d(**on_gpu)

    graph, found = capture(step)
    assert not _paths.take_timings()
    graph.replay()
    assert_same(found, quantized_conv2d(**arguments))


def test_threads_may_time_the_same_shape_at_once(benchmark_mode):
    arguments = layer(2, 64, 14, 64, 3)

    def run(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return quantized_conv2d(**to("cuda", arguments)).cpu()

    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(run, range(4)):
            assert_same(found, quantized_conv2d(**arguments))


def test_benchmark_mode_stops_timing_a_layer_whose_batch_keeps_changing(benchmark_mode):
    with _paths.force(require("turing")):
        for batch in range(1, 12):
            assert_gpu_equals_cpu(layer(batch, 64, 6, 64, 1))
    assert len(_paths.take_timings()) == 8


def test_a_campaign_times_none_of_its_trials(benchmark_mode):
    images = torch.randn(4, 64, 6, 6, device="cuda")
    conv = Int8Conv2d.from_float(torch.nn.Conv2d(64, 64, 3).cuda(), input_scale=0.03)
    model = torch.nn.Sequential(conv, torch.nn.Flatten()).eval()
    with _paths.force(require("turing")):
        campaign = Campaign(model, images, sites="input", samples=50, progress=False)
        _paths.take_timings()
        campaign.run()
        assert len(_paths.take_timings()) == 1  # The model's fingerprint takes one plain call.
        model(images)
        assert _paths.take_timings()
