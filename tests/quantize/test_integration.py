"""A quantized model among PyTorch's machinery: storing, moving, compiling and capturing."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

from highway_ext import load_quantized, quantize_model

from .harness import Net, conv, converted, steps
from .models import Branching, ResNet, UNet, settled

MODELS = {
    "resnet": ResNet,
    "unet": lambda: UNet(width=16, depth=1),
    "untraceable": lambda: nn.Sequential(conv(3), Branching()),
}


def quantized_copy(make, **options):
    x = torch.randn(4, 3, 24, 24)
    return quantize_model(settled(make(), x), [x], **options), x


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("name", MODELS)
def test_a_stored_or_copied_model_gives_the_same_bits(device, name):
    quantized, x = quantized_copy(MODELS[name])
    expected = quantized.to(device)(x := x.to(device))
    state = reloaded(quantized.state_dict(), weights_only=True)
    restored = load_quantized(MODELS[name]().to(device), state)
    twins = restored, copy.deepcopy(quantized), reloaded(quantized, weights_only=False)
    report = quantized.report()
    quantized.half()  # A twin shares nothing with it.
    for twin in twins:
        assert torch.equal(twin(x), expected) and twin.report() == report
        torch.testing.assert_close(twin.state_dict(), state, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["resnet", "unet"])
def test_the_cpu_and_the_gpu_give_the_same_bits(name):
    quantized, x = quantized_copy(MODELS[name])
    expected = quantized(x)
    restored = load_quantized(MODELS[name]().cuda(), quantized.state_dict())
    assert torch.equal(restored(x.cuda()).cpu(), expected)
    assert torch.equal(quantized.cuda()(x.cuda()).cpu(), expected)
    assert torch.equal(restored.cpu()(x), expected)


def test_a_state_dict_of_format_version_1_still_loads(device):
    stored = torch.load(Path(__file__).with_name("state_dict_v1.pt"), weights_only=True)
    restored = load_quantized(ResNet(width=2, classes=3).to(device), stored["state_dict"])
    assert torch.equal(restored(stored["input"].to(device)).cpu(), stored["output"])


def test_load_state_dict_takes_its_own_plan_and_no_other():
    (quantized, x), (other, _) = quantized_copy(ResNet), quantized_copy(ResNet)
    expected, outer = quantized(x), nn.Sequential(quantized)
    outer.load_state_dict(outer.state_dict())
    with pytest.raises(ValueError, match=r"another calibration.*Use load_quantized"):
        quantized.load_state_dict(other.state_dict())
    assert torch.equal(quantized(x), expected)


def changed(path, layer):
    model = ResNet()
    model.set_submodule(path, layer)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            UNet,
            "another architecture: it has no module 'stem.0'",
        ),
        (lambda: ResNet(width=8), "it has .*weight=8x3x7x7.*, but state_dict has .*=16x3x7x7"),
        (lambda: changed("stem.2", nn.ReLU6()), "it has stem.2: ReLU6.*has stem.2: ReLU"),
        (
            lambda: changed("pool", nn.MaxPool2d(3, 2)),
            "padding=0.*, but state_dict has .*padding=1",
        ),
        (lambda: changed("blocks", Branching()), "it has no module 'blocks.0.conv1'"),
    ],
)
def test_another_architecture_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        load_quantized(make(), quantized_copy(ResNet)[0].state_dict())


def test_a_state_dict_that_does_not_fit_is_refused():
    state = quantized_copy(ResNet, exclude="fc")[0].state_dict()
    text = bytes(state["_quantization"])
    newer = torch.tensor(list(text.replace(b'"version":2', b'"version":3')), dtype=torch.uint8)
    for bad, message in [
        (ResNet().state_dict(), "state_dict has no '_quantization'"),
        (
            state | {"_quantization": newer},
            "format version 3, but this highway_ext reads version 2",
        ),
        (state | {"_quantization": newer[:50]}, "'_quantization' is damaged"),
        (state | {"fc.weight": torch.ones(3)}, "(?s)does not fit float_model.*fc.weight"),
        ({k: v for k, v in state.items() if not k.startswith("stem")}, "Missing.*stem.0.weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_quantized(ResNet(), bad)
    with pytest.raises(TypeError, match="state_dict's type is <class 'str'>"):
        load_quantized(ResNet(), "model.pt")


@pytest.mark.parametrize("name", ["resnet", "unet"])
@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_into_one_graph_for_any_size(device, name):
    quantized = quantized_copy(MODELS[name])[0].to(device)
    compiled = torch.compile(quantized, fullgraph=True)
    for shape in (4, 3, 24, 24), (3, 3, 37, 20), (5, 3, 18, 29):
        x = torch.randn(shape, device=device)
        assert torch.equal(compiled(x), quantized(x))


def test_an_images_result_does_not_depend_on_its_batch_or_layout(device):
    quantized, x = quantized_copy(ResNet)
    expected = quantized.to(device)(x := x.to(device))
    assert torch.equal(quantized(x[1:2]), expected[1:2])
    assert torch.equal(quantized(x.contiguous(memory_format=torch.channels_last)), expected)


def test_it_converts_and_runs_in_any_autograd_mode(device):
    x = torch.randn(2, 3, 24, 24, device=device)
    model = ResNet().to(device)
    expected = quantize_model(model, [x])(x.clone().requires_grad_())
    assert not expected.requires_grad
    with torch.inference_mode():
        assert torch.equal(quantize_model(model, [x.clone()])(x), expected)


def test_wrappers_and_reparametrized_weights_are_seen_through():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(conv()), conv())
    data, compiled = [torch.randn(1, 8, 4, 4)], torch.compile(model)
    for wrapped in compiled, nn.DataParallel(model).cpu(), nn.DataParallel(compiled).cpu():
        assert list(steps(quantize_model(wrapped, data))) == ["0", "1"]
        for name in "1", list(dict(wrapped.named_modules()))[-1]:
            assert list(steps(quantize_model(wrapped, data, exclude=name))) == ["0"]


def test_a_compiled_part_stays_float_and_is_restored_with_its_own_weights():
    def make():
        return nn.Sequential(conv(3), torch.compile(nn.Sequential(conv()), backend="eager"))

    quantized, x = quantized_copy(make)
    assert torch.equal(load_quantized(make(), quantized.state_dict())(x), quantized(x))
    assert list(steps(quantized)) == ["0"]


@pytest.mark.usefixtures("fresh_compiler")
def test_a_forward_may_call_a_compiled_function():
    gate = torch.compile(lambda x: x * x.sigmoid(), backend="eager", fullgraph=True)
    model = Net(lambda m, x: m.b(gate(m.a(x))), a=conv(), b=conv())
    assert list(steps(converted(model, "cpu"))) == ["a", "b"]


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_sees_a_change_that_was_made_before_it():
    quantized, x = quantized_copy(small_cnn)
    before = quantized(x)
    quantized[2].kernel_size = quantized[2].stride = 3
    found = torch.compile(quantized, backend="eager")(x)
    assert found.shape != before.shape and torch.equal(found, quantized(x))


def test_a_model_may_hold_tensors_with_a_history():
    model = nn.Sequential(conv())
    model.register_buffer("average", model[0].weight / 2)
    model.history = [{"loss": model[0].weight.sum()}]
    assert list(steps(quantize_model(model, [torch.randn(1, 8, 4, 4)]))) == ["0"]


def small_cnn():
    return nn.Sequential(conv(3), nn.ReLU(), nn.AvgPool2d(2), conv(), nn.PReLU())


@pytest.mark.usefixtures("fresh_compiler")
def test_it_computes_with_edited_and_swapped_buffers(device):
    quantized, x = quantized_copy(small_cnn)
    before = quantized.to(device)(x := x.to(device))
    compiled = torch.compile(quantized, fullgraph=True, backend="aot_eager")
    compiled(x)
    original = copy.deepcopy(quantized.state_dict())
    for name in "0.weight", "0.input_scale", "3.bias":
        buffer = quantized.get_buffer(name)
        buffer.data.copy_(buffer / 2)
        expected = load_quantized(small_cnn().to(device), quantized.state_dict())(x)
        assert torch.equal(compiled(x), expected) and torch.equal(quantized(x), expected)
    assert not torch.equal(expected, before)
    assert torch.equal(torch.func.functional_call(quantized, original, x), before)
    assert torch.equal(torch.export.export(quantized, (x,)).module()(x), expected)


def test_another_calibration_is_refused_however_it_arrives():
    (quantized, x), (other, _) = quantized_copy(small_cnn), quantized_copy(small_cnn)
    expected, state = quantized(x), copy.deepcopy(quantized.state_dict())
    with pytest.raises(ValueError, match="another calibration"):
        torch.func.functional_call(quantized, other.state_dict(), x)
    shown = quantized.state_dict()["_quantization"]
    shown[bytes(shown).index(b'"encodings":[[0,0.0') + 20] += 1
    with pytest.raises(ValueError, match="another calibration"):
        quantized(x)
    quantized.load_state_dict(state)
    assert torch.equal(quantized(x), expected)


@pytest.mark.parametrize(
    ("name", "value"), [("3.weight_scale", -torch.ones(8)), ("4.weight", torch.ones(2))]
)
def test_damage_to_a_late_layer_leaves_the_early_ones_as_they_were(name, value):
    quantized, x = quantized_copy(small_cnn)
    expected, state = quantized(x), quantized.state_dict()
    with pytest.raises((ValueError, RuntimeError), match=name[2:]):
        quantized.load_state_dict(state | {"0.weight": -state["0.weight"], name: value})
    assert torch.equal(quantized(x), expected)
