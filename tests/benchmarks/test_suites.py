"""Every suite at tiny sizes. On the CPU, what only a GPU can do is stood in for."""

import contextlib
import importlib
import re
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from benchmarks import (
    apart,
    conv,
    cub_recipe,
    cudnn_int8,
    cudnn_rnn,
    faults,
    histogram,
    int8,
    int8_models,
    int8_zoo,
    lstm,
    measure,
    rnn,
    rnn_flash,
    rnn_models,
    tiers,
)
from benchmarks import page as pages
from benchmarks.__main__ import FAMILIES, ORDER
from benchmarks.layers import Layer
from benchmarks.summary import HEADLINES
from benchmarks.tables import TIMES
from tests.quantize.models import ResNet, UNet

SMALL, THIN = Layer(2, 32, 6, 32, 3, 1), Layer(2, 32, 7, 32, 3, 2, 32)
SHAPES = {
    "lstm": {"small": lstm.Shape(2, 3, 8, 20, 4)},
    "rnn": {"small": rnn.Shape(2, 4, 3, 12)},
    "histogram": {"small": (3, 2000)},
    "int8": {"small": SMALL, "thin": THIN},
    "conv": {"small": SMALL},
    "faults": dict.fromkeys(faults.SHAPES, faults.Shape(18, 3, 8)),
}


def family(name):
    return importlib.import_module(f"benchmarks.{name}")


def once(work, *_, **__):
    work()
    return 1.0


@pytest.fixture
def tiny(monkeypatch, fresh_compiler):
    def change(module, **values):
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)

    change(lstm, HIDDEN_SIZES=(4, 8), BATCH_SIZES=(2,))
    change(lstm, SHAPES=SHAPES["lstm"])
    change(
        rnn,
        STEP_SIZES=[(8, 2, 3)],
        FLOAT32_HIDDEN_SIZES=(4,),
        PROJECTIONS=[(8, 3)],
        PROJECTED_TOKENS=(2, 5),
    )
    change(rnn_flash, SHAPES=[lstm.Shape(1, 64, 64, 8, 4)])
    padded, packed = (rnn_models.Model(3, 8, 2, True, n, 4, 20, n == 1) for n in (2, 1))
    change(rnn_models, MODELS={"padded": padded, "packed": packed})
    change(histogram, _PHOTOGRAPH=(30, 700), _SCAN=(20, 30, 3), _VGG_FEATURES=[(2, 3, 8, 8)])
    change(histogram, _SCENES={"scan": (torch.int16, (1, 900)), "scene": (torch.uint16, (2, 900))})
    change(int8, _COPIED_FLOATS=100)
    models = {"resnet50": int8_zoo.Model(ResNet, 32), "unet": int8_zoo.Model(UNet, 16)}
    pretrained = {"small": int8_zoo.Model(ResNet, 32, is_pretrained=True)}
    change(int8_models, MODELS=models, PRETRAINED=pretrained, BATCHES=(1, 9))
    change(int8_models, CPU_MODELS=["unet"], TIER_BATCHES=(2, 1))
    change(tiers, cap=lambda _: None)
    change(conv, USUAL=SMALL, DEPTHWISE=THIN, IMAGES=(2, 3, 32, 32))
    change(faults, IMAGE_SIZE=32, PEER_BATCHES=(16,), MAPS=2, DATA_SET=4, ERROR_RATE=1e-4)
    change(faults, MODELS={"ViT-S": "any"})
    change(faults.timm, create_model=lambda *_, **__: ResNet(8))
    change(apart, each_apart=lambda run, cases: [*map(run, cases)], turn=contextlib.nullcontext)
    change(torch, compile=partial(torch.compile, backend="eager"))
    yield change
    for cached in lstm._expected, faults.network:
        cached.cache_clear()


@pytest.fixture
def tables_of(tiny, device):
    if device == "cpu":
        tiny(measure, gpu_ms=once, peak_megabytes=once, captured=lambda work, _: work)
        tiny(measure, eager_ms=lambda *works: [*map(once, works)])
        tiny(cudnn_int8, best_engine=lambda *_: lambda: None)
        tiny(cudnn_rnn, static_ms=lambda *_: 1.0)
        tiny(cub_recipe, prepared=lambda *sides: partial(histogram.sort_recipe, *sides))
        tiny(lstm._paths, last_taken=lambda _: "stepwise")
        tiny(int8._paths, force=contextlib.nullcontext)

    def run(name):
        module, suite = name.split(".")
        return [*family(module).SUITES[suite](SHAPES[module], "cpu" if suite == "cpu" else device)]

    return run


def test_the_one_command_knows_every_suite():
    suites = [f"{name}.{suite}" for name in FAMILIES for suite in family(name).SUITES]
    assert sorted(ORDER) == sorted(suites)
    assert {table.split("-")[0] for table in pages.blocks(pages.PAGE)} == set(suites)


@pytest.mark.parametrize("name", ORDER)
def test_a_suite_fills_its_places_in_the_page_and_gives_the_chart_its_figures(
    tables_of, tiny, name, device
):
    if name == "rnn.flashrnn" and (device == "cpu" or not importlib.util.find_spec("flashrnn")):
        pytest.skip("needs FlashRNN, and a GPU")
    if name in ("faults.speed", "faults.cpu"):
        pytest.importorskip("pytorchfi")
    if name in (
        "rnn.models",
        "rnn.projected",
    ):  # Without AVX-512, PyTorch's LSTM fails in oneDNN under autocast.
        tiny(torch.backends.mkldnn, enabled=False)
    tables = {table.name: table for table in tables_of(name)}
    assert [*tables] == [t for t in pages.blocks(pages.PAGE) if t.split("-")[0] == name]
    for table in tables.values():
        assert table.rows and {len(row) for row in table.rows} == {len(table.header)}
    for headline in HEADLINES:
        if table := tables.get(headline.table):
            [row] = [row for row in table.rows if row[0] == headline.row]
            assert re.search(rf"\d{TIMES}", row[table.header.index(headline.column)])


def spoiled(function):
    def wrong(*arguments, **options):
        result = function(*arguments, **options)
        return result.flip(-1) if torch.is_tensor(result) else (result[0].flip(-1), *result[1:])

    return wrong


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("name", ORDER)
def test_a_wrong_result_stops_a_suite_before_it_times_anything(tables_of, tiny, name):
    def no_timing(*_, **__):
        pytest.fail("it timed a wrong result")

    tiny(measure, gpu_ms=no_timing, cpu_ms=no_timing, peak_megabytes=no_timing, eager_ms=no_timing)
    tiny(int8, copied_bytes_per_microsecond=lambda _: 1)
    tiny(lstm.Case, run=spoiled(lstm.Case.run))
    for kind in rnn.KINDS:
        tiny(kind, forward=spoiled(kind.forward))
    tiny(histogram, match_histograms=spoiled(histogram.match_histograms))
    tiny(histogram, HistogramLoss=lambda _: torch.mean)
    tiny(int8.PreparedConv2d, forward=spoiled(int8.PreparedConv2d.forward))
    tiny(int8, quantized_conv2d=spoiled(int8.quantized_conv2d))
    tiny(int8_zoo, quantize_model=lambda model, _, **__: lambda images: -model(images))
    tiny(conv, conv2d=spoiled(F.conv2d), conv_backward_weight=spoiled(conv.conv2d_weight))
    tiny(conv, instrument=lambda _: ResNet(8).eval())
    tiny(faults, instrument=spoiled, timed_campaign=no_timing)
    replay = faults.Campaign.replay
    tiny(faults.Campaign, replay=lambda campaign, row: replay(campaign, row ^ 1))
    with pytest.raises(AssertionError):
        tables_of(name)


@pytest.mark.gpu
def test_cudnn_gets_its_bfloat16_weights_in_one_piece():
    peer = lstm.Case(SHAPES["lstm"]["small"], "cuda", torch.bfloat16).plain
    assert len({weight.untyped_storage().data_ptr() for weight in peer.parameters()}) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", rnn.KINDS)
def test_cudnns_persistent_kernels_are_reached_in_both_passes(kind):
    pair = rnn.Pair(kind, lstm.Shape(1, 256, 256, 1, 64), "cuda", torch.float16)
    for grad in None, pair.grad:
        assert 0 < cudnn_rnn.static_ms(pair.theirs, pair.input, grad, 1000) < 1000


def test_a_wrong_gradient_fails_the_lstms_check():
    case = lstm.Case(SHAPES["lstm"]["small"], "cpu", torch.float32).check()
    case.lstm.weight_hh_l1.register_hook(lambda grad: 1.01 * grad)
    with pytest.raises(AssertionError, match="weight_hh_l1"):
        case.check()


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("lstm", "2,3,4,2,3"),
        ("rnn", "1,4,2,3"),
        ("histogram", "2,50"),
        ("int8", "1,8,9,8,3,1,1"),
        ("conv", "1,8,9,8,3,1,1"),
        ("faults", "18,2,8"),
    ],
)
def test_a_familys_command_prints_other_shapes_and_writes_nothing(
    tiny, monkeypatch, capsys, name, shape
):
    before = pages.PAGE.read_bytes()
    monkeypatch.setattr(sys, "argv", ["benchmark", "--suites", "cpu", "--shapes", shape])
    family(name).main()
    printed = capsys.readouterr().out
    assert f"| {shape}" in printed and f"torch {torch.__version__}" in printed
    assert pages.PAGE.read_bytes() == before
