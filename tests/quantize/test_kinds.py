"""Each kind of layer beyond a ReLU network's stays 8-bit, however it is spelled."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from highway_ext.faults import Fault, inject

from .harness import Net, conv, converted, error, float_layers, plan_of, quantize_all, steps
from .models import Modern, settled, shuffled


def between(function, outputs=8, **layers):
    return Net(lambda m, x: m.b(function(m, m.a(x))), a=conv(), b=conv(outputs), **layers)


def assert_stays_in_bytes(quantized):
    assert not float_layers(quantized) and plan_of(quantized).summary.crossings == [1, 1]


ACTIVATIONS = {
    "silu": [nn.SiLU(inplace=True), lambda x: x * x.sigmoid(), lambda x: torch.sigmoid(x).mul(x)],
    "hardswish": [nn.Hardswish(), F.hardswish],
    "hardsigmoid": [nn.Hardsigmoid(inplace=True)],
    "leaky_relu": [nn.LeakyReLU(0.3), lambda x: F.leaky_relu_(x, -0.5)],
    "prelu": [nn.PReLU(), nn.PReLU(8)],
    "gelu": [nn.GELU()],
    "gelu_tanh": [nn.GELU("tanh")],
    "mish": [nn.Mish()],
    "sigmoid": [nn.Sigmoid(), torch.Tensor.sigmoid_],
    "tanh": [nn.Tanh(), F.tanh],
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_fused_with_a_sum_on_either_side(device, name):
    forms = [lambda m, x: m.f(m.c(x)), lambda m, x: m.f(m.c(x) + x), lambda m, x: x + m.f(m.c(x))]
    for function in ACTIVATIONS[name]:
        if isinstance(function, nn.PReLU):
            nn.init.normal_(function.weight)
        for form in forms:
            quantized = converted(between(form, c=conv(), f=copy.deepcopy(function)), device)
            assert [*steps(quantized)] == ["a", "c", "b"]
            assert steps(quantized)["c"].activation == name
            assert_stays_in_bytes(quantized)


@torch.no_grad()
def test_a_narrow_channel_has_its_gain_after_the_curve(device):
    model = nn.Sequential(conv(), nn.SiLU(), conv(groups=8))
    model[0].weight[0] *= 30
    model[2].weight[0] /= 30
    assert converted(model, device, within=0.05)[0].curve_gain.max() > 2


def squeeze_and_excite(m, x):
    return x * m.excite(m.squeeze(F.adaptive_avg_pool2d(x, 1)).relu()).sigmoid()


def gated_by_linear_layers(m, x):
    gate = m.up(m.down(x.mean((2, 3))).relu()).sigmoid()
    return (gate.view(*gate.shape, 1, 1) * x + x).relu()


SPELLINGS = {
    "gate": squeeze_and_excite,
    "chunk": lambda m, x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "split": lambda m, x: torch.cat([m.c(x.split([3, 5], dim=1)[1]), x[:, :3]], 1),
    "narrow": lambda m, x: torch.cat([m.c(x.narrow(1, 2, 5)), x[:, -3:, ...].contiguous()], 1),
    "norm": lambda m, x: F.relu(m.norm(F.max_pool2d(x, 2))),
    "joined norm": lambda m, x: F.silu(m.norm(torch.cat([x[:, :3], m.c(x[:, 3:])], 1))),
    "shuffle": lambda m, x: shuffled(x, 4),
    "shuffle module": lambda m, x: m.shuffle(torch.cat(x.chunk(2, 1), 1)),
    "bilinear": lambda m, x: F.interpolate(x, (7, 19), mode="bilinear", align_corners=True),
    "factor": lambda m, x: x + F.max_pool2d(x, 3, 1, 1) * 0.2,
    "curve": lambda m, x: F.gelu(F.max_pool2d(x, 2)),
}


def with_layers(function):
    layers = {"squeeze": conv(8, 3, 1), "excite": conv(3, 8, 1), "c": conv(5, 5)}
    layers |= {"down": nn.Linear(8, 4), "up": nn.Linear(4, 8), "shuffle": nn.ChannelShuffle(2)}
    return between(function, norm=nn.BatchNorm2d(8), **layers)


@pytest.mark.parametrize("name", SPELLINGS)
def test_it_stays_in_bytes_between_two_convolutions(device, name):
    quantized = converted(with_layers(SPELLINGS[name]), device)
    assert set(float_layers(quantized).values()) <= {"it was not called in calibration"}
    assert plan_of(quantized).summary.crossings == [1, 1 + (name == "gate")]


def test_a_gate_may_come_from_linear_layers_and_have_a_sum(device):
    quantized = converted(with_layers(gated_by_linear_layers), device)
    (gate,) = (step for step in steps(quantized).values() if step.kind == "gate")
    assert len(gate.inputs) == 3 and gate.activation == "relu"
    assert {"down", "up"} <= steps(quantized).keys() and not steps(quantized)["down"].writes_float


@pytest.mark.parametrize("name", ["chunk", "bilinear", "norm", "curve"])
def test_nothing_is_rounded_for_a_layer_that_only_float_code_reads(device, name):
    def forward(m, x):
        x = m.a(x)
        return {
            "chunk": x.chunk(2, 1)[0],
            "bilinear": m.up(x),
            "norm": m.norm(x),
            "curve": x.tanh(),
        }[name]

    model = Net(forward, a=conv(), norm=nn.BatchNorm2d(8), up=nn.Upsample(5, mode="bilinear"))
    quantized = converted(model, device)
    assert [*steps(quantized)] == ["a"] and steps(quantized)["a"].writes_float


@torch.no_grad()
def test_a_norm_that_stands_alone_computes_with_its_own_tensors(device):
    model = with_layers(SPELLINGS["norm"])
    quantized, x = converted(model, device), torch.randn(2, 8, 12, 12, device=device)
    before = [quantized(x), quantized(x)][1]
    for each in model, quantized:
        each.norm.weight.mul_(0.5)
    assert error(quantized(x), model(x)) < 0.05 < error(before, model(x))


@pytest.mark.parametrize("shape", [(4, 9, 16), (2, 3, 5, 16)])
def test_linear_layers_on_tokens_keep_the_residual_stream_in_float(device, shape):
    def forward(m, x):
        return m.last(x + m.mlp(m.norm(x)))

    mlp = nn.Sequential(nn.Linear(16, 40), nn.GELU(), nn.Linear(40, 16))
    model = Net(
        forward, norm=nn.LayerNorm(16), mlp=mlp, last=nn.Sequential(nn.ELU(), nn.Linear(16, 16))
    )
    quantized = converted(model, device, shape)
    assert [*steps(quantized)] == ["norm", "mlp.0", "mlp.2"]
    assert [step.writes_float for step in steps(quantized).values()] == [False, False, True]
    assert float_layers(quantized)["last.1"] == "it is too small to pay for its crossings"
    x = torch.randn(3, *shape[1:], device=device)[:, 1:]
    x[1, 0, ..., 3] = torch.nan
    with torch.no_grad():
        found = quantized(x)
        assert found[1].isnan().all() and error(found[::2], model(x[::2])) < 0.03


@pytest.mark.parametrize(
    "options", [{"padding": 2, "dilation": 2}, {"padding": "same"}, {"stride": 3}]
)
def test_conv1d_is_fused_as_conv2d_is(device, options):
    first = nn.Conv1d(8, 32, 3, **options)
    model = nn.Sequential(first, nn.BatchNorm1d(32), nn.SiLU(), nn.Conv1d(32, 4, 5, groups=2))
    quantized, x = converted(model, device, (4, 8, 40)), torch.randn(2, 8, 33, device=device)
    assert_stays_in_bytes(quantized)
    with torch.no_grad():
        assert error(quantized(x), model(x)) < 0.05 and quantized(x).is_contiguous()
        assert error(quantized[0](x), first(x)) < 0.03


@pytest.fixture
def modern():
    x = torch.randn(4, 3, 32, 32)
    return quantize_all(settled(Modern(), x), [x]), x


@pytest.mark.usefixtures("fresh_compiler")
@torch.no_grad()
def test_every_kind_is_copied_pickled_and_compiled(device, modern):
    quantized, x = (each.to(device) for each in modern)
    expected = quantized(x)
    compiled = torch.compile(quantized, fullgraph=True, backend="aot_eager")
    for twin in copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized)), compiled:
        assert torch.equal(twin(x), expected) and torch.equal(twin(x), expected)
    assert error(quantized.half()(x.half()).float(), expected) < 0.05


@pytest.mark.gpu
@torch.no_grad()
def test_the_8_bit_layers_give_the_same_bits_on_both_devices(modern):
    quantized, x = modern
    seen = []
    quantized.embed.register_forward_hook(lambda *call: seen.append(call[2].cpu()))
    quantized(x), quantized.cuda()(x.cuda())
    assert torch.equal(*seen)


@pytest.mark.parametrize("name", ["stem.0", "depthwise.0", "inner.0", "mlp.0", "head.0"])
@torch.no_grad()
def test_a_weight_fault_in_a_curved_layer_equals_a_stored_one(device, modern, name):
    quantized, x = (each.to(device) for each in modern)
    clean, index = quantized(x), (1, 0, 0, 0)
    with inject(quantized, [Fault(name, "weight", index, bits=7, image=2)]):
        found = quantized(x)
    quantized.get_submodule(name).weight[index] ^= -128
    assert torch.equal(found[2], quantized(x)[2]) and not torch.equal(found[2], clean[2])
    assert torch.equal(found[:2], clean[:2])
