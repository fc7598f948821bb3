"""The result is called as the float model is, and its Python keeps its meaning."""

import collections
import copy
import inspect
import math
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

from highway_ext import Int8Conv2d, load_quantized

from .harness import Net, closed, conv, converted, error, quantize_all, run_in_int8, steps
from .models import Branching, ResNet, conv_block, settled

Output = collections.namedtuple("Output", "logits features")


class Classifier(nn.Module):
    """A model with more to it than a forward."""

    doubles = False

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv_block(8, 8), conv_block(8, 8))
        self.head = nn.Linear(8, 5)
        self.names, self.config = ["cat", "dog"], types.SimpleNamespace(temperature=2.0)
        self.options = {"sign": 1}

    @property
    def width(self):
        return self.head.in_features

    def forward_features(self, x):
        return self.body(x)

    def forward(self, images, mask=None, *, flips=False):
        features = self.forward_features(images.flip(3) if flips else images)
        features = features if mask is None else features * mask
        logits = self.head(features.mean((2, 3))) / self.config.temperature * self.options["sign"]
        return Output(logits * 2 if self.doubles else logits, features)


@pytest.fixture
def both(device):
    x = torch.randn(4, 8, 10, 10)
    model, x = settled(Classifier(), x).requires_grad_(False).to(device), x.to(device)
    return model, quantize_all(model, [x]), x


def test_it_is_an_instance_of_the_models_class_with_its_signature_and_attributes(both):
    model, quantized, x = both
    twins = copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized))
    for each in quantized, load_quantized(model, quantized.state_dict()), *twins:
        assert isinstance(each, Classifier) and type(each).__name__ == "Classifier"
        assert inspect.signature(each.forward) == inspect.signature(model.forward)
        assert (each.names, each.width, each.body[0][0].out_channels) == (model.names, 8, 8)
        ran, output = run_in_int8(each, lambda each=each: each(images=x, mask=None))
        assert type(output) is Output and ran == ["body.0.0", "body.1.0", "head"]
        assert torch.equal(output.logits, quantized(x).logits)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.forward_features(x),
        lambda m, x: m(x, x[:, :1].sigmoid()).logits,
        lambda m, x: m(x, flips=True).features,
        lambda m, x: m.body[:2](x),
    ],
    ids=["method", "optional input", "keyword", "slice"],
)
def test_a_call_that_calibration_did_not_make_is_right_and_still_int8(both, call):
    model, quantized, x = both
    ran, found = run_in_int8(quantized, lambda: call(quantized, x))
    assert error(found, call(model, x)) < 0.03 and {"body.0.0", "body.1.0"} <= set(ran)


def test_a_layer_whose_batch_norm_was_folded_can_be_called_alone(both):
    model, quantized, x = both
    assert error(quantized.body[0][0](x), model.body[0][0](x)) < 0.02
    assert error(quantized.body[0][0](x[0]), model.body[0][0](x[0])) < 0.02


def test_a_call_that_the_float_model_refuses_is_refused(both):
    _, quantized, x = both
    for args, kwargs in ((), {}), ((x,), {"images": x}), ((x,), {"size": 1}), ((x, None, 1), {}):
        with pytest.raises(TypeError, match="forward"):
            quantized(*args, **kwargs)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.config, "temperature", 0.5),
        lambda m: setattr(m, "doubles", True),
        lambda m: m.options.update(sign=-1),
        lambda m: setattr(m, "head", nn.Identity()),
        lambda m: m.body[0].__setitem__(2, nn.Hardtanh(0, 0.5)),
        lambda m: m.body.append(nn.Sigmoid()),
        lambda m: setattr(m.body[1][1], "eps", 1.0),
        lambda m: m.body[0].register_forward_hook(lambda module, args, output: output / 2),
        lambda m: setattr(m.body[1], "forward", torch.tanh),
    ],
)
def test_a_later_change_to_the_model_takes_effect(both, change):
    model, quantized, x = both
    before = quantized(x).logits
    change(model), change(quantized)
    for each in quantized, copy.deepcopy(quantized):
        assert error(each(x).logits, model(x).logits) < 0.03
    assert not torch.equal(quantized(x).logits, before)


def test_a_hook_sees_a_blocks_float_output_and_can_be_removed(both):
    model, quantized, x = both
    before, seen = quantized(x).logits, []
    handle = quantized.body[0].register_forward_hook(lambda m, args, output: seen.append(output))
    quantized(x)
    handle.remove()
    assert error(seen[0], model.body[0](x)) < 0.03 and torch.equal(quantized(x).logits, before)


def test_it_stays_in_eval_mode_inside_a_model_that_trains(both):
    _, quantized, x = both
    before = quantized(x).logits
    nn.Sequential(quantized).train()
    assert torch.equal(quantized(x).logits, before)
    assert not any(module.training for module in quantized.modules())


def test_a_model_without_float_layers_still_says_its_device(device):
    quantized = converted(nn.Sequential(conv(), nn.ReLU(), conv()), device)
    assert next(quantized.parameters()).device.type == device
    assert next(quantized.half().parameters()).dtype == torch.float16


def sized(m, x):
    batch, channels, height, width = x.shape
    y = F.pad(m.a(x), (0, -width % 4, 0, math.ceil(height / 4) * 4 - height))
    ramp = torch.arange(y.size(-1), device=x.device, dtype=x.dtype) / y.shape[-1] ** 0.5
    first, second = (y + ramp).chunk(2, 1)
    y = m.b(
        torch.cat([second, first], 1) * x.new_ones(batch, 1, 1, 1).expand(batch, channels, 1, 1)
    )
    return y[..., :height, : min(width, 100)].reshape(x.shape[:2] + torch.Size([-1])) / x[0].numel()


def test_sizes_are_computed_in_each_call(device):
    model = Net(sized, a=conv(), b=conv())
    quantized, x = converted(model, device), torch.randn(3, 8, 9, 14, device=device)
    ran, found = run_in_int8(quantized, lambda: quantized(x))
    assert not closed(quantized) and ran == ["a", "b"] and error(found, model(x)) < 0.03
    assert torch.equal(quantized._program(quantized, (x,), {}), found)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x * int(x.shape[2]),
        lambda x: x / math.sqrt(x.shape[2]),
        lambda x: sum(x * i for i in range(x.shape[2])),
        lambda x: x * {12: 1, 7: -1}[x.shape[2]],
        lambda x: x * len([0] * x.shape[2]),
        lambda x: sum(x.unbind(2))[:, :, None],
        lambda x: -x if x.shape[2:] == (12, 12) else x,
        lambda x: x * float(f"{x.shape[2]}"),
        lambda x: x * x.shape[2:].numel(),
        lambda x: x * torch.tensor(x.shape[2:], device=x.device).sum(),
        lambda x: x * torch.Tensor([x.shape[2]]).to(x),
    ],
)
def test_python_that_needs_a_sizes_value_is_right_at_another_size(device, use):
    model = Net(lambda m, x: use(m.block(x)), block=conv_block(8, 8))
    quantized, x = converted(model, device), torch.randn(2, 8, 7, 7, device=device)
    ran, found = run_in_int8(quantized, lambda: quantized(x))
    assert error(found, model(x)) < 0.03 and set(ran) == {"block.0"}


@pytest.mark.parametrize("nested", [False, True])
def test_a_branch_on_a_size_is_taken_as_the_float_model_takes_it(device, nested):
    model = nn.Sequential(conv(), Branching()) if nested else Branching()
    quantized, small = converted(model, device), torch.randn(2, 8, 6, 6, device=device)
    assert not closed(quantized) and error(quantized(small), model(small)) < 0.03


def test_a_block_whose_path_varies_in_calibration_keeps_its_python():
    model = settled(nn.Sequential(conv(), Branching()), torch.randn(4, 8, 12, 12))
    data = [torch.randn(4, 8, size, size) for size in (12, 6)]
    quantized = quantize_all(model, data)
    assert list(closed(quantized)) == ["1"]
    ran, found = run_in_int8(quantized, lambda: quantized(data[1]))
    assert ran == ["0", "1.blocks.0.0", "1.last"] and error(found, model(data[1])) < 0.03


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x) if x.mean() > 0 else -m.a(x),
        lambda m, x: m.a(x) * x.mean().sign().item(),
        lambda m, x: m.a(x) * torch.from_numpy(x.numpy(force=True)).to(x).mean().sign(),
        lambda m, x: m.a(x) * len(x),
    ],
)
def test_a_forward_that_reads_values_keeps_its_python_and_converts_its_layers(device, forward):
    model = nn.Sequential(conv(), Net(forward, a=conv()))
    model[0].bias.data.zero_()
    quantized, x = converted(model, device), torch.rand(3, 8, 12, 12, device=device)
    assert list(closed(quantized)) == ["1"] and list(steps(quantized)) == ["0", "1.a"]
    assert all(error(quantized(each), model(each)) < 0.05 for each in (x, -x))


def test_a_forward_that_asks_for_its_inputs_type_is_converted_whole():
    asking = Net(lambda m, x: m.a(x if isinstance(x, torch.Tensor) else -x), a=conv_block(8, 8))
    quantized = converted(nn.Sequential(conv(), asking, conv()), "cpu")
    assert not closed(quantized) and not steps(quantized)["0"].writes_float


def test_a_graph_that_differs_from_its_forward_is_not_used():
    def noticing(m, x):
        return m.a(x) * (2 if type(x.shape[1]) is int else 1)

    quantized = converted(Net(noticing, a=conv()), "cpu")
    assert "computes something else" in closed(quantized)["(the model)"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.a(x) * (2 if isinstance(m.a, nn.Conv2d) else 1)),
        lambda m, x: m.b(m.a(x.to(m.a.weight.dtype))),
        lambda m, x: m.b(m.a(x) + m.a.bias.sum()),
        lambda m, x: m.b(m.a(x) * m.a.weight.shape[0]),
    ],
    ids=["class", "dtype", "bias", "shape"],
)
def test_a_layer_that_its_caller_inspects_stays_beside_its_8_bit_twin(forward):
    model = Net(forward, a=conv(), b=conv())
    quantized, x = converted(model, "cpu"), torch.randn(8, 6, 6)  # No program takes one image.
    assert list(steps(quantized)) == ["a.conv2d", "b"] and error(quantized(x), model(x)) < 0.03


@pytest.mark.parametrize(
    "read", [lambda a: a.bias.sum(), lambda a: a.stride[0], lambda a: a.weight.shape[1]]
)
def test_that_holds_for_a_caller_that_keeps_its_python(read):
    model = Net(lambda m, x: m.a(x) * read(m.a) * len(x), a=nn.ConvTranspose2d(8, 4, 2, 2))
    assert list(steps(converted(model, "cpu"))) == ["a.conv_transpose2d"]


def test_an_empty_batch_gives_an_empty_result(both):
    _, quantized, x = both
    assert quantized(x[:0]).logits.shape == (0, 5)


def test_a_repeated_layer_adds_no_child_to_a_module_that_calls_all_of_them():
    shared = conv()
    model = nn.Sequential(shared, nn.ReLU(), shared)
    assert list(steps(converted(model, "cpu"))) == ["0", "0.call_1"]

    def twice_each(m, x):
        for child in m.children():
            x = child(child(x))
        return x

    model, x = Net(twice_each, a=conv()), torch.randn(8, 6, 6)
    assert error(converted(model, "cpu")(x), model(x)) < 0.03


def test_python_may_reach_into_a_converted_block():
    def storing(m, x):
        m.features = m.a(x)
        return m.features.relu()

    block = conv_block(8, 8)
    converted(Net(lambda m, x: m.block(x) * m.block[0].groups * len(x), block=block), "cpu")
    converted(Net(lambda m, x: m.kept[0](m.block(x)) * len(x), block=block, kept=[block[0]]), "cpu")
    model = Net(lambda m, x: m.block(x) + m.block.features, block=Net(storing, a=conv()))
    quantized, x = converted(model, "cpu"), torch.randn(2, 8, 5, 5)
    assert error(quantized(x), model(x)) < 0.03


def test_a_block_may_change_the_list_that_it_is_given():
    def collecting(m, features):
        features.append(m.a(features[-1]))
        return features[-1]

    def forward(m, x):
        features = [m.stem(x)]
        return m.block(features) + features[1] * (2 if x.shape[2] < 8 else 1)

    model, x = Net(forward, stem=conv(), block=Net(collecting, a=conv())), torch.randn(2, 8, 5, 5)
    assert error(converted(model, "cpu")(x), model(x)) < 0.03


def test_state_and_chance_in_a_forward_are_not_frozen():
    def counting(m, x):
        m.calls += 1
        return x * (m.calls % 2)

    def accumulating(m, x):
        m.total += 1
        return x * m.total

    x = torch.randn(2, 8, 4, 4)
    parts = Net(counting, calls=0), Net(accumulating, total=torch.zeros(()))
    for part in *parts, Net(lambda m, x: x * torch.rand(8, 1, 1)):
        quantized = quantize_all(nn.Sequential(conv(), part), [x])
        assert not torch.equal(quantized(x), quantized(x)) and list(steps(quantized)) == ["0"]
    noisy = Net(lambda m, x: m.a(x + torch.randn_like(x)), a=conv())
    assert list(steps(quantize_all(noisy, [x]))) == ["a"]


def test_a_recording_leaves_plain_numbers_in_the_model():
    def counting(m, x):
        m.images += x.shape[0]
        return m.block(x)

    assert type(converted(Net(counting, block=conv_block(8, 8), images=0), "cpu").images) is int


def test_a_graph_module_is_converted_copied_and_pickled():
    quantized, x = (
        converted(fx.symbolic_trace(ResNet()), "cpu", (4, 3, 16, 16)),
        torch.randn(2, 3, 9, 9),
    )
    for twin in copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized)):
        assert torch.equal(twin(x), quantized(x)) and twin.report() == quantized.report()


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu", enabled=False)]
)
def test_a_forward_may_choose_its_own_mode(mode):
    def forward(m, x):
        with mode():
            y = m.a(x)
            y[:, :4].neg_()
            return m.b(y.tanh())

    assert list(steps(converted(Net(forward, a=conv_block(8, 8), b=conv()), "cpu"))) == ["a.0", "b"]


def test_no_program_holds_the_device_that_it_was_recorded_on():
    def forward(m, x):
        return m.a(x) + torch.ones(x.shape[-1], device=m.where(x))

    for where in lambda x: x.device, lambda x: torch.device(x.device):
        assert not closed(converted(Net(forward, a=conv(), where=where), "cpu"))
    for where in lambda x: x.device.type, lambda x: torch.device(str(x.device)):
        assert (
            "device" in closed(converted(Net(forward, a=conv(), where=where), "cpu"))["(the model)"]
        )


def test_a_method_that_has_replaced_forward_is_recorded():
    class Fusable(Net):
        def fused(self, x):
            return self.a(x).relu()

    model = nn.Sequential(Fusable(None, a=conv()), conv())
    model[0].forward = model[0].fused
    quantized = converted(model, "cpu")
    assert not closed(quantized) and steps(quantized)["0.a"].activation == "relu"


@pytest.mark.parametrize(
    "make",
    [
        ResNet,
        lambda: nn.Sequential(conv(3), nn.SiLU(), conv(groups=8), nn.MaxPool2d(2)),
        lambda: Net(lambda m, x: m.b(m.a(x).gt(0).float()), a=conv(3), b=conv()),
        lambda: Net(lambda m, x: m.a(x) * len(x), a=conv(3)),
        lambda: Int8Conv2d.from_float(conv(3), torch.randn(2, 3, 8, 8)),
    ],
    ids=["resnet", "crossings", "comparison", "closed", "Int8Conv2d"],
)
def test_an_image_that_holds_nan_gives_nan_and_spoils_no_other(device, make):
    model, x = make().to(device), torch.randn(3, 3, 16, 16, device=device)
    quantized = model if isinstance(model, Int8Conv2d) else quantize_all(model, [x])
    expected = quantized(x)
    x[1, 2, 3, 4] = torch.nan
    found = quantized(x)
    # A comparison hides NaN in the float model too.
    hides = isinstance(model, Net) and not model(x).isnan().any()
    assert torch.equal(found[::2], expected[::2]) and (hides or found[1].isnan().all())


def test_nan_reaches_every_output_that_depends_on_the_input(device):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = conv(), conv()

        def forward(self, left, right):
            first, second = self.a(left), self.b(right)
            return first, second.permute(1, 0, 2, 3), first + second

    x = torch.randn(2, 8, 4, 4, device=device)
    quantized, spoiled = quantize_all(Pair().to(device), [(x, x)]), x.clone()
    spoiled[0, 0, 0, 0] = torch.nan
    first, second, both = quantized(x, spoiled)
    assert first.isfinite().all() and second[:, 0].isnan().all()
    assert both[0].isnan().all() and both[1].isfinite().all()
