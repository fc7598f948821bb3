"""What is fused, what stays float, and that the model's meaning survives."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .harness import (
    Net,
    conv,
    converted,
    error,
    float_layers,
    plan_of,
    quantize_all,
    steps,
)
from .models import ResNet, UNet, conv_block


def test_a_resnet_is_8_bit_throughout_and_keeps_its_names(device):
    model = ResNet()
    quantized = converted(model, device, (4, 3, 32, 32))
    assert not float_layers(quantized)
    for name, module in model.named_modules():
        if isinstance(module, (nn.Conv2d, nn.Linear)):
            assert quantized.get_submodule(name).weight.dtype == torch.int8
    # A sum belongs to the later of its two producers.
    adding = [name for name, step in steps(quantized).items() if len(step.inputs) == 2]
    assert adding == ["blocks.0.conv2", "blocks.1.downsample.0"]
    assert quantized.blocks.get_submodule("1.conv1").out_dtype == torch.uint8
    assert quantized.blocks.get_submodule("1.conv2").out_dtype == torch.int8
    assert not any(v.any() for k, v in quantized.state_dict().items() if k.endswith("zero_point"))


def test_a_unet_is_8_bit_throughout_at_any_size(device):
    model = UNet()
    quantized = converted(model, device, (4, 3, 32, 32), within=0.08)
    assert not float_layers(quantized) and steps(quantized)["head"].writes_float
    x = torch.randn(3, 3, 21, 38, device=device)
    assert error(quantized(x), model(x)) < 0.08


# Each goes between two convolutions.
BETWEEN = {
    "ReLU": nn.ReLU(inplace=True),
    "ReLU6": nn.ReLU6(),
    "Hardtanh": nn.Hardtanh(0, 6),
    "relu": F.relu,
    "relu method": lambda x: x.relu_(),
    "relu by keyword": lambda x: torch.relu(input=x),
    "relu6": lambda x: F.relu6(x, inplace=True),
    "clamp": lambda x: x.clamp(0, 6),
    "Identity": nn.Identity(),
    "Dropout": nn.Dropout2d(),
    "dropout": lambda x: F.dropout(x, 0.5, False),
    "MaxPool2d": nn.MaxPool2d(3, 2, ceil_mode=True),
    "NumPy's sizes": nn.Sequential(nn.MaxPool2d(np.int64(2)), nn.ZeroPad2d(np.int32(1))),
    "max_pool2d, then relu": lambda x: F.relu(F.max_pool2d(x, 2)),
    "AvgPool2d": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "avg_pool2d of the whole": lambda x: F.avg_pool2d(x, x.size()[2:]),
    "AdaptiveAvgPool2d": nn.AdaptiveAvgPool2d((None, 5)),
    "mean": lambda x: x.mean((-2, -1), keepdim=True),
    "Upsample": nn.Upsample(scale_factor=2),
    "UpsamplingNearest2d": nn.UpsamplingNearest2d((17, 30)),
    "interpolate": lambda x: F.interpolate(x, scale_factor=1.6, mode="nearest-exact"),
    "recomputed": lambda x: F.interpolate(x, scale_factor=1.6, recompute_scale_factor=True),
    "ZeroPad2d": nn.ZeroPad2d((0, 1, 2, 0)),
    "pad": lambda x: F.pad(x, [x.shape[3] % 5, 1]),
    "add": lambda x: torch.add(x, x.relu()).relu(),
    "doubled": lambda x: x + x,
}


@pytest.mark.parametrize("name", BETWEEN)
def test_each_spelling_stays_8_bit(device, name):
    model = Net(lambda m, x: m.b(m.between(m.a(x))), a=conv(), between=BETWEEN[name], b=conv())
    model.a.weight.data *= 6  # Enough for ReLU6 to clip.
    assert not float_layers(converted(model, device))


@pytest.mark.parametrize(
    "head",
    [
        lambda x: x.mean([2, 3]),
        lambda x: torch.flatten(F.adaptive_avg_pool2d(x, 1), 1),
        lambda x: F.adaptive_avg_pool2d(x, (1, 1)).reshape(-1, 8),
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()),
    ],
)
def test_a_linear_layer_after_global_pooling_is_8_bit(device, head):
    model = Net(lambda m, x: m.fc(m.head(m.a(x))), a=conv(), head=head, fc=nn.Linear(8, 5))
    assert not float_layers(converted(model, device))


def test_pooled_features_may_go_to_the_caller_too(device):
    def forward(m, x):
        features = m.a(x).mean((2, 3))
        return torch.cat([features, m.fc(features)], 1)

    assert "fc" in steps(converted(Net(forward, a=conv(), fc=nn.Linear(8, 5)), device))


def test_functional_layers_with_stored_weights_are_converted(device):
    def forward(m, x):
        x = F.conv2d(x, m.a.weight, m.a.bias, padding="same", groups=2)
        return F.batch_norm(x, m.mean, m.var, m.gain).relu()

    stored = {name: nn.Parameter(torch.rand(8) + 0.5, False) for name in ("mean", "var", "gain")}
    quantized = converted(Net(forward, a=conv(kernel_size=4, groups=2), **stored), device)
    assert not float_layers(quantized) and quantized.conv2d.weight.dtype == torch.int8


def test_a_module_that_only_wraps_the_function_keeps_its_name():
    wrapper = Net(lambda m, x: F.conv2d(x, m.weight), weight=nn.Parameter(torch.randn(8, 8, 1, 1)))
    assert list(steps(converted(nn.Sequential(conv(), wrapper), "cpu"))) == ["0", "1"]


def test_a_module_called_twice_gets_scales_for_each_call(device):
    model = Net(lambda m, x: m.a(m.norm(m.a(x)).relu()), a=conv(), norm=nn.BatchNorm2d(8))
    quantized = converted(model, device)
    assert list(steps(quantized)) == ["a", "a_1"] and not float_layers(quantized)


def test_an_output_with_two_readers_is_not_fused_into_either(device):
    def forward(m, x):
        shared = m.a(x)
        return m.b(shared.relu()) + m.c(shared) + m.norm(shared)

    model = Net(forward, a=conv(), b=conv(), c=conv(), norm=nn.BatchNorm2d(8))
    quantized = converted(model, device)
    assert steps(quantized)["a"].activation is None and steps(quantized)["norm"].kind == "scaling"


def unnamed_relu(m, x):
    y = m.a(x)
    early = m.b(y)
    m.relu(y)
    return early + m.c(y)


def sum_under_two_names(m, x):
    y = other_name = m.a(x)
    y += m.b(x)
    return m.c(other_name) + y


def relu_behind_identity(m, x):
    y = m.a(x)
    return m.b(m.relu(m.identity(y))) + y


def change_through_a_view(m, x):
    y = m.a(x)
    early = m.b(y)
    y[:, :4].mul_(-3)
    return early + m.c(y)


def change_under_a_view(m, x):
    y = m.a(x)
    view = y.transpose(2, 3)
    y.relu_()
    return m.b(view) + m.c(y)


def change_under_a_list_of_views(m, x):
    y = m.a(x)
    halves = y.chunk(2, 2)
    return m.b(y.relu_())[:, :, :6] + halves[0]


def change_of_a_float_copy(m, x):
    y = m.a(x)
    early = m.b(y)
    y.sigmoid_()
    return early + m.c(y)


@pytest.mark.parametrize(
    "forward",
    [
        unnamed_relu,
        sum_under_two_names,
        relu_behind_identity,
        change_through_a_view,
        change_under_a_view,
        change_under_a_list_of_views,
        change_of_a_float_copy,
    ],
)
def test_a_change_in_place_reaches_every_later_reader(device, forward):
    def with_stem(m, x):
        return forward(m, m.stem(x))

    layers = {name: conv() for name in ("stem", "a", "b", "c")}
    converted(Net(with_stem, **layers, relu=nn.ReLU(True), identity=nn.Identity()), device)


def test_a_size_that_is_added_to_keeps_its_old_value_elsewhere(device):
    def forward(m, x):
        height = width = x.shape[2]
        height += 3
        return F.interpolate(m.a(x), (height, width))

    converted(Net(forward, a=conv()), device)


def test_questions_about_a_tensor_do_not_stop_fusion(device):
    def forward(m, x):
        y = m.a(x)
        offset = torch.ones(y.shape, dtype=y.dtype, device=y.device)
        return y.relu() * offset

    assert steps(converted(Net(forward, a=conv()), device))["a"].activation == "relu"


def test_a_residual_may_be_float(device):
    quantized = converted(Net(lambda m, x: (x.sin() + m.a(x)).relu(), a=conv()), device)
    assert quantized.a.residual_dtype == torch.float32


def test_a_term_that_every_image_shares_is_not_taken_for_a_residual(device):
    model = Net(lambda m, x: 2 * m.shift + m.a(x), a=conv())
    model.shift = nn.Parameter(torch.randn(1, 8, 6, 6))
    quantized = converted(model, device, (1, 8, 6, 6))
    x = torch.randn(3, 8, 6, 6, device=device)
    assert error(quantized(x), model(x)) < 0.03


@pytest.mark.parametrize("reader", [conv, nn.Tanh])
def test_a_concatenation_shares_its_scale_unless_another_reader_would_suffer(device, reader):
    def forward(m, x):
        large, small, private = m.a(x), m.b(x), m.c(x)
        return m.d(torch.cat([large, small, private], 1)) + m.e(small)

    model = Net(forward, a=conv(), b=conv(), c=conv(), d=conv(24), e=reader())
    model.a.weight.data *= 3
    quantized = converted(model, device)
    cat, encodings = steps(quantized)["cat"], plan_of(quantized).regions[0].encodings
    large, small, private = map(encodings.get, cat.inputs)
    assert large == private == encodings[cat.output] and small.scale < large.scale / 2


def test_a_concatenation_quantizes_a_float_input_for_its_convolution(device):
    def forward(m, x):
        skip = m.a(x)
        return m.b(torch.concat((m.up(F.max_pool2d(skip, 2)), skip), dim=1))

    model = Net(forward, a=conv(), up=nn.Upsample(None, 2, "bicubic"), b=conv(16))
    assert list(float_layers(converted(model, device))) == ["up"]


def test_only_a_lopsided_float_tensor_gets_a_zero_point(device):
    model = nn.Sequential(*conv_block(8, 8, activation=nn.SiLU), conv())
    first, second = map(converted(model, device).get_submodule, "03")
    assert first.input_zero_point == 0 and second.input_zero_point > 0


def hooked(layer):
    layer.register_forward_hook(lambda module, inputs, output: -output)
    return layer


class Doubling(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, 2 * self.weight, self.bias)


class Modulated(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, x.std() * self.weight, self.bias)


def test_weights_that_are_computed_from_stored_ones_are_converted(device):
    quantized = converted(nn.Sequential(Doubling(8, 8, 1), nn.ReLU(), conv()), device)
    assert list(steps(quantized)) == ["0.conv2d", "2"] and not float_layers(quantized)


@pytest.mark.parametrize(
    "scale",
    [
        lambda m, y: y * m.gain.view(1, -1, 1, 1) + m.shift[:, None, None],
        lambda m, y: (y - m.shift.view(-1, 1, 1)) / m.gain.view(-1, 1, 1).sqrt(),
        lambda m, y: 1 + np.sqrt(2) * y,
        lambda m, y: y.mul_(-2).add_(m.shift.view(-1, 1, 1)),
    ],
)
def test_arithmetic_with_constants_is_folded(device, scale):
    stored = {name: nn.Parameter(torch.rand(8) + 0.5) for name in ("gain", "shift")}
    model = Net(lambda m, x: m.b(scale(m, m.a(x)).relu()), a=conv(), b=conv(), **stored)
    quantized = converted(model, device)
    assert list(steps(quantized)) == ["a", "b"] and not float_layers(quantized)


@pytest.mark.parametrize("seed", range(12))
def test_a_transposed_convolution_of_any_geometry_is_converted(device, seed):
    draw = random.Random(seed)
    size, stride = ([draw.randint(1, most) for _ in "hw"] for most in (5, 3))
    padding, extra = [draw.randint(0, 3) for _ in "hw"], [draw.randrange(step) for step in stride]
    up = nn.ConvTranspose2d(8, 6, size, stride, padding, extra, bias=seed % 2)
    model = nn.Sequential(up, nn.BatchNorm2d(6), nn.ReLU(), *[conv(6)] * (seed % 3 > 0))
    # Calibration sees many more values than x has, so that none of x's saturates.
    quantized, x = converted(model, device, (64, 8, 9, 12)), torch.randn(2, 8, 8, 7).to(device)
    assert not float_layers(quantized) and error(quantized(x), model(x)) < 0.03
    assert error(quantized[0](x), up(x)) < 0.03


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: conv(padding_mode="reflect"), "it does not pad with zeros"),
        (lambda: nn.ConvTranspose2d(8, 8, 2, 2, groups=2), "transposed, with groups or dilation"),
        (lambda: hooked(conv()), "it has forward hooks"),
        (lambda: Modulated(8, 8, 1), "its weights are computed per call"),
        (lambda: nn.BatchNorm2d(8, track_running_stats=False), "each batch's own statistics"),
        (lambda: nn.Upsample(scale_factor=2, mode="bicubic"), "its mode is 'bicubic'"),
        (lambda: nn.Hardtanh(), "its bounds are not those of ReLU"),
        (lambda: nn.ELU(), "it has no 8-bit form"),
        (lambda: nn.Linear(12, 12), "the channels of its input in another dimension"),
        (lambda: lambda x: x + x.mean((2, 3), keepdim=True), "it broadcasts"),
        (lambda: lambda x: torch.cat([x, x], 2), "it does not join channels"),
        (lambda: lambda x: x.add(x, alpha=2), "it scales its second operand"),
        (lambda: lambda x: x + torch.ones(12, 12, device=x.device), "an operand is a constant"),
        (lambda: lambda x: x.relu() * -2, "it is not the only reader of an int8 convolution"),
        (lambda: lambda x: torch.cat([x, x[:, :0]], 1), "its input is empty"),
    ],
)
def test_what_cannot_be_converted_stays_float_with_a_reason(device, make, reason):
    model = Net(lambda m, x: m.b(m.between(m.a(x))), a=conv(), between=make(), b=conv())
    quantized = converted(model, device)
    assert reason in quantized.report() and {"a", "b"} <= steps(quantized).keys()


def test_a_filter_too_deep_for_int32_stays_float():
    model = nn.Sequential(nn.Conv2d(1, 300, 1), nn.Conv2d(300, 1, 15))
    assert "too deep" in float_layers(converted(model, "cpu", (8, 1, 16, 16)))["1"]


@pytest.mark.parametrize(
    ("exclude", "names"),
    [
        ("stem.0", {"stem.0", "stem.1", "stem.2", "pool"}),
        (["blocks.1", "fc"], {"blocks.1", "average", "view", "fc"}),
        (nn.Linear, {"view", "fc"}),
    ],
    ids=["name", "names", "class"],
)
def test_excluded_modules_stay_float(device, exclude, names):
    quantized = converted(ResNet(), device, (4, 3, 32, 32), exclude=exclude)
    assert float_layers(quantized).keys() == names


@pytest.mark.parametrize("source", [nn.Identity(), nn.LeakyReLU()], ids=str)
def test_a_float_tensor_may_be_a_convolutions_input_and_its_residual(device, source):
    converted(nn.Sequential(source, Net(lambda m, x: x + m.a(x), a=conv())), device)


def test_other_arguments_keep_their_defaults_and_outputs_their_structure(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = conv()

        def forward(self, images, mask=None):
            y = self.a(images)
            return {"raw": y, "pooled": [F.max_pool2d(y if mask is None else y * mask, 2)]}

    model, x = Model().to(device), torch.randn(2, 8, 6, 6, device=device)
    found, expected = quantize_all(model, [x])(images=x), model(x)
    assert error(found["raw"], expected["raw"]) < 0.03
    assert error(found["pooled"][0], expected["pooled"][0]) < 0.03


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("last", [nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d(2)], ids=str)
def test_float_tensors_are_laid_out_as_the_float_models_were(device, layout, last):
    model = nn.Sequential(conv(), last).to(device, memory_format=layout)
    x = torch.randn(2, 8, 6, 6, device=device).contiguous(memory_format=layout)
    assert quantize_all(model, [x])(x).stride() == model(x).stride()


def test_float_code_may_view_an_8_bit_layers_output(device):
    def forward(m, x):
        return m.fc(F.max_pool2d(m.a(x), 2).view(x.size(0), -1))

    converted(Net(forward, a=conv(), fc=nn.Linear(8 * 36, 4)), device)


@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("torchvision", "resnet18"),
        ("torchvision", "mobilenet_v2"),
        ("timm", "resnet10t"),
        ("timm", "mobilenetv2_035"),
    ],
)
def test_published_architectures_are_8_bit_throughout(device, library, name):
    package = pytest.importorskip(library)
    model = package.create_model(name) if library == "timm" else package.models.get_model(name)
    # Random weights amplify errors from layer to layer, which trained ones do not.
    quantized = converted(model, device, (8, 3, 64, 64), within=0.25)
    assert not float_layers(quantized)
