"""An eager call replays a tape, which gives the operators' own bits and hides no change."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.profiler import ProfilerActivity, profile

from highway_ext.faults import Fault, inject
from highway_ext.quantize import _taping

from ..cuda import capture
from .harness import Net, conv, quantize_all
from .models import Modern, ResNet, UNet, settled

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def built(make, device, shape=(4, 3, 32, 32)):
    x = torch.randn(shape)
    return quantize_all(settled(make(), x), [x]).to(device), x.to(device)


def by_operators(quantized, x):
    with BaseTorchFunctionMode():
        return quantized(x)


def operators_run(quantized, x):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        quantized(x)
    return {event.name for event in profiler.events() if "int8_" in event.name}


def tapes_of(quantized):
    stretches = quantized._program._taped.__globals__.values()
    kept = [each._kept[1] for each in stretches if isinstance(each, _taping.Taped)]
    return [tape for tapes in kept for tape, _ in tapes.values()]


@pytest.mark.sanitize
@pytest.mark.parametrize("make", [ResNet, UNet, Modern])
def test_a_tape_gives_the_operators_bits_for_each_form_of_input(device, make):
    quantized, x = built(make, device)
    off_alignment = torch.randn(x.numel() + 1, device=device)[1:].view(x.shape)
    last = x.contiguous(memory_format=torch.channels_last)
    inputs = x, x[:1], x[:, :, :24], last, x.flip(0), off_alignment, x[1:3]
    for each in inputs * 2:
        assert torch.equal(quantized(each), by_operators(quantized, each))
    assert operators_run(quantized, x) <= {"highway_ext::int8_restore_nan"} or make is Modern


def test_results_are_fresh_tensors(device):
    quantized, x = built(ResNet, device)
    first, second = [quantized(each) for each in (x, x, x.flip(0))][1:]
    assert torch.equal(first, second.flip(0)) and not torch.equal(first, second)


def dense_block(m, x):
    features = [m.first(x).relu()]
    for layer in m.grow:
        features.append(layer(torch.cat(features, 1)).clamp(0, 6))
    return m.last(torch.cat(features, 1))


def cross_stage(m, x):
    parts = list(m.first(x).relu().chunk(2, 1))
    return m.last(torch.cat([*parts, m.grow[0](torch.cat(parts, 1)).relu(), m.side(x).relu()], 1))


@pytest.mark.sanitize
@pytest.mark.parametrize("forward", [dense_block, cross_stage])
def test_concatenations_are_written_in_place(device, forward):
    def make():
        grow = nn.ModuleList([conv(32, 16), conv(48, 16)])
        model = Net(forward, first=conv(3, 32), grow=grow, side=conv(3, 16), last=conv(64, 4))
        model.first.weight *= 3  # Its range is then the concatenations'.
        return model

    quantized, x = built(make, device)
    expected = by_operators(quantized, x)
    assert torch.equal(quantized(x), expected) and torch.equal(quantized(x), expected)
    (tape,) = tapes_of(quantized)
    assert tape.calls == 2 + 4  # Two for the input, and one for each convolution.


def test_a_tensor_may_be_joined_twice_and_returned_too(device):
    def forward(m, x):
        a, b = m.a(x).relu(), m.b(x).relu()
        return m.c(torch.cat([a, b, a], 1)), m.d(torch.cat([b, F.max_pool2d(a, 3, 1, 1)], 1)), a

    layers = {"a": conv(3, 16), "b": conv(3, 16), "c": conv(48, 4), "d": conv(32, 4)}
    quantized, x = built(lambda: Net(forward, **layers), device)
    for _ in range(2):
        assert all(map(torch.equal, quantized(x), by_operators(quantized, x)))


def edit(quantized):
    quantized.blocks[0].conv1.weight.data[:4] = 0


def assign(quantized):
    quantized.fc.weight_scale = quantized.fc.weight_scale * 2


def hook(quantized):
    quantized.blocks[1].conv1.register_forward_hook(lambda *call: call[2] // 2)


def override(quantized):
    layer = quantized.blocks[1].conv1
    layer.forward = lambda x: type(layer).forward(layer, x) // 2


def change_a_setting(quantized):
    quantized.fc.activation = "relu"


@pytest.mark.parametrize("change", [edit, assign, hook, override, change_a_setting])
def test_a_change_after_recording_takes_effect(device, change):
    quantized, x = built(ResNet, device)
    before = [quantized(x), quantized(x)][1]
    change(quantized)
    for _ in range(3):
        found = quantized(x)
        assert torch.equal(found, by_operators(quantized, x)) and not torch.equal(found, before)


def test_faults_and_global_hooks_see_the_calls(device):
    quantized, x = built(ResNet, device)
    clean, seen = [quantized(x), quantized(x)][1], []
    with inject(quantized, [Fault("fc", "weight", (0, 0, 0, 0), bits=7)]):
        assert not torch.equal(quantized(x), clean)
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        quantized(x)
    assert quantized.fc in seen and torch.equal(quantized(x), clean)


def test_tapes_are_few_and_keep_nothing_alive(monkeypatch):
    monkeypatch.setattr(_taping, "MOST_TAPES", 3)
    quantized, x = built(ResNet, "cpu")
    for width in range(20, 28):
        quantized(x[..., :width])
    assert len(tapes_of(quantized)) == 3
    block = weakref.ref(quantized.fc.prepared)
    quantized.fc.activation = "relu"
    gc.collect()
    assert block() is None


def test_threads_share_a_tape(device):
    quantized, x = built(UNet, device)
    inputs = [x.roll(i, 0) for i in range(4)]
    expected, agreed = [by_operators(quantized, each) for each in inputs], []
    torch.get_device_module(device).synchronize()

    def work(x, expected):
        with (
            torch.no_grad(),
            torch.get_device_module(device).stream(torch.get_device_module(device).Stream()),
        ):
            agreed.append(all(torch.equal(quantized(x), expected) for _ in range(8)))

    threads = [
        threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 4


@pytest.mark.gpu
def test_a_captured_tape_has_memory_of_its_own():
    quantized, x = built(Modern, "cuda")
    graph, found = capture(lambda: quantized(x))
    x.copy_(x.flip(0))
    other = quantized(x * 2)
    graph.replay()
    assert torch.equal(found, by_operators(quantized, x)) and not torch.equal(found, other)
