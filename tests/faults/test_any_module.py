"""Faults in modules that stay on their own kernels, against a model that is really changed."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from highway_ext import HighwayLSTM, conv2d, instrument
from highway_ext.compat import allennlp
from highway_ext.faults import Fault, inject

from .campaigns import Around

pytestmark = pytest.mark.filterwarnings("ignore:instrument")


def gpt2_layer():
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(5, 4)


def attending():
    layer = nn.MultiheadAttention(4, 2, batch_first=True)
    return Around(lambda layer, x: layer(x, x, x)[0], layer)


def first_output(layer):
    return Around(lambda layer, x: layer(x)[0], layer)


# Each has a model, the shape of a batch of three, and the parameter to strike.
MODULES = {
    "conv1d": (lambda: nn.Conv1d(2, 3, 2), (3, 2, 5), "weight"),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (3, 2, 3, 3, 3), "weight"),
    "transposed": (lambda: nn.ConvTranspose2d(2, 3, 2, 2), (3, 2, 3, 3), "weight"),
    "gpt2": (gpt2_layer, (3, 2, 4), "weight"),
    "layer norm": (lambda: nn.LayerNorm(4), (3, 2, 4), "weight"),
    "batch norm": (lambda: nn.BatchNorm2d(2), (3, 2, 2, 2), "weight"),
    "attention": (attending, (3, 2, 4), "model.in_proj_weight"),
    "lstm": (
        lambda: first_output(nn.LSTM(4, 3, batch_first=True)),
        (3, 2, 4),
        "model.weight_hh_l0",
    ),
    "gru cell": (lambda: nn.GRUCell(4, 3), (3, 4), "weight_ih"),
    "ours": (
        lambda: first_output(HighwayLSTM(4, 3, batch_first=True)),
        (3, 2, 4),
        "model.weight_hh_l0",
    ),
}


def negated(model, name, index):
    broken = copy.deepcopy(model)
    broken.get_parameter(name)[index] *= -1
    return broken


@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_a_weight_fault_is_a_changed_weight_for_all_images_or_for_one(device, name):
    make, shape, path = MODULES[name]
    model, x = make().to(device).eval(), torch.randn(shape, device=device)
    layer, _, parameter = path.rpartition(".")
    index = (1,) * model.get_parameter(path).dim()
    clean, expected = model(x), negated(model, path, index)(x)
    assert not clean[1].equal(expected[1])
    with inject(model, Fault(layer, "weight", index, bits=31, parameter=parameter)):
        assert model(x).equal(expected)
    with inject(model, Fault(layer, "weight", index, bits=31, parameter=parameter, image=1)):
        assert model(x).equal(torch.stack([clean[0], expected[1], clean[2]]))
    assert model(x).equal(clean)


@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_input_and_output_faults_change_one_value_of_one_image(device, name):
    make, shape, path = MODULES[name]
    model, x = make().to(device).eval(), torch.randn(shape, device=device)
    layer, changed, clean = path.rpartition(".")[0], x.clone(), model(x)
    index = (1,) * (x.dim() - 1)
    changed[(2, *index)] = 7
    with inject(model, Fault(layer, "input", index, value=7, image=2)):
        found = model(x)
    assert found.equal(model(changed)) and not x.equal(changed)
    clean[(2, *index)] = 7
    with inject(model, Fault(layer, "output", index, value=7, image=2)):
        assert model(x).equal(clean)


@torch.no_grad()
def test_a_sequence_first_layers_image_is_its_second_dimension():
    layer, x = nn.GRU(4, 3), torch.randn(5, 2, 4)
    expected = layer(x)[0]
    expected[4, 1, 2] = 7
    with inject(layer, Fault("", "output", (4, 2), value=7, image=1)):
        assert layer(x)[0].equal(expected)


@torch.no_grad()
def test_a_drop_in_with_one_flat_weight_takes_faults():
    model = allennlp.AlternatingHighwayLSTM(4, 3, 2).eval()
    x = nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    with inject(model, Fault("", "weight", (5,), bits=31)):
        found = model(x)[0].data
    assert found.equal(negated(model, "weight", 5)(x)[0].data)
    assert not found.equal(model(x)[0].data)


@pytest.mark.parametrize("prepare", [instrument, copy.deepcopy])
@torch.no_grad()
def test_a_projection_that_is_read_but_never_called_takes_weight_faults(device, prepare):
    model = prepare(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).to(device).eval())
    x, name = torch.randn(2, 3, 4, device=device), "self_attn.out_proj.weight"
    expected = negated(model, name, (1, 2))(x)
    for layer, parameter in ("self_attn.out_proj", None), ("self_attn", "out_proj.weight"):
        with inject(model, Fault(layer, "weight", (1, 2), bits=31, parameter=parameter)):
            assert model(x).equal(expected)
    assert not model(x).equal(expected)


@torch.no_grad()
def test_an_embeddings_fault_reaches_code_that_reads_its_weight_and_its_input_is_an_index():
    model = Around(lambda table, ids: F.linear(table(ids), table.weight), nn.Embedding(5, 3))
    ids = torch.tensor([[0, 2], [2, 4]])
    with inject(model, Fault("model", "weight", (2, 1), bits=31)):
        found = model(ids)
    assert found.equal(negated(model, "model.weight", (2, 1))(ids))
    for effect in {"bits": 0}, {"value": 3}:
        with inject(model, Fault("model", "input", (0,), image=1, **effect)):
            found = model(ids)
        assert found.equal(model(torch.tensor([[0, 2], [3, 4]])))


def test_an_activation_that_works_in_place_passes_its_fault_on_in_place():
    model = Around(lambda relu, x: (relu(x), x)[1], nn.ReLU(inplace=True))
    with inject(model, Fault("model", "output", (1,), value=-5)):
        assert model(torch.tensor([[-1.0, 2.0]])).tolist() == [[0, -5]]


@torch.no_grad()
def test_a_computed_weight_takes_the_fault_as_it_is_computed():
    layer, x = weight_norm(nn.Conv1d(2, 3, 2)), torch.randn(1, 2, 4)
    weight = layer.weight.clone()
    weight[1, 0, 1] = 9
    with inject(layer, Fault("", "weight", (1, 0, 1), value=9)):
        assert layer(x).equal(F.conv1d(x, weight, layer.bias))


@torch.no_grad()
def test_the_sums_of_a_conv1d_and_of_gpt2s_layer_are_those_of_our_convolution(device):
    layer, x = nn.Conv1d(2, 3, 2, padding=1).to(device), torch.randn(2, 2, 5, device=device)
    effect = {"bits": 31, "step": 2, "image": 1}
    fault, expected = Fault(None, "accumulator", (1, 0, 3), **effect), layer(x)
    ours = conv2d(x[:, :, None], layer.weight[:, :, None], layer.bias, 1, (0, 1), faults=fault)
    expected[1, 1, 3] = ours[1, 1, 0, 3]
    with inject(layer, Fault("", "accumulator", (1, 3), **effect)):
        assert layer(x).equal(expected)

    layer, x = gpt2_layer().to(device), torch.randn(2, 3, 4, device=device)
    linear, expected = instrument(nn.Linear(4, 5).to(device)), layer(x)
    linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
    fault = Fault("", "weight_operand", (2, 4), **effect)
    with inject(linear, fault), inject(layer, fault):
        expected[1, 2, 4] = linear(x)[1, 2, 4]
        assert layer(x).equal(expected)
    assert not layer(x).equal(expected)


def test_gradients_reach_the_real_parameter_and_other_threads_read_it_clean():
    layer, x = nn.LayerNorm(3), torch.randn(2, 3)
    clean = layer(x)
    with inject(layer, Fault("", "weight", (0,), value=5)), ThreadPoolExecutor(1) as other:
        layer(x).sum().backward()
        assert other.submit(layer, x).result().equal(clean)
        assert layer.state_dict()["weight"].tolist() == [1, 1, 1]
    torch.testing.assert_close(layer.weight.grad, clean.sum(0))
    assert type(layer._parameters) is dict and "forward" not in vars(layer)


@torch.no_grad()
def test_a_fault_can_strike_one_forward_pass_of_the_block():
    model, x = instrument(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))), torch.randn(1, 2)
    for layer, site, index in ("0", "weight", (0, 0)), ("1", "bias", (0,)), ("1", "output", (0,)):
        with inject(model, Fault(layer, site, index, value=torch.nan, forward=1)):
            assert [model(x).isnan().any() for _ in range(3)] == [False, True, False]
    expected = "forward is 1, but the block's forward passes were 0 to 0"
    fault = Fault("0", "output", (0,), bits=0, forward=1)
    with pytest.raises(IndexError, match=expected), inject(model, fault):
        model(x)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (Fault("0", "weight", (0, 0), bits=0), ValueError, "parameter is None.*weight_hh_l0"),
        (Fault("0", "bias", 0, bits=0, parameter="weight_hh_l0"), ValueError, "one of.*bias_ih"),
        (Fault("0", "bias", 12, bits=0, parameter="bias_ih_l0"), IndexError, r"shape \[12\]"),
        (Fault("0", "accumulator", (0, 0), bits=0, step=0), ValueError, "sums of a LSTM take no"),
        (Fault("1", "weight", 0, bits=0), ValueError, r"own parameters are \[\]"),
    ],
)
def test_a_fault_that_the_module_cannot_take_is_refused_on_entering(fault, error, message):
    with pytest.raises(error, match=message):
        inject(nn.Sequential(nn.LSTM(2, 3), nn.GELU()), fault).__enter__()


@pytest.mark.parametrize("width", [4, 16, 64])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_that_a_fault_leaves_as_it_was_gives_the_same_bits(device, width, mode):
    layer = nn.MultiheadAttention(width, 2).to(device).eval()
    x = torch.randn(2, 3, width, device=device).transpose(0, 1)
    value = layer.in_proj_weight[0, 0].item()
    fault = Fault("", "weight", (0, 0), kind="value", value=value, parameter="in_proj_weight")
    with mode():
        clean = layer(x, x, x)[0]
        with inject(layer, [fault]):
            assert torch.equal(layer(x, x, x)[0], clean)
