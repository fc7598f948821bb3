"""InstrumentableLinear, and what instrument does with Linear layers."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations

from highway_ext import InstrumentableLinear, instrument, load_quantized, quantize_model

from .cases import DTYPES, name_of
from .reference import assert_same_bits, chain

pytestmark = pytest.mark.filterwarnings("error:instrument")


def chained(input, weight, bias):
    rows = input.reshape(-1, input.shape[-1], 1, 1)
    return chain(rows, weight[:, :, None, None], bias).view(*input.shape[:-1], -1)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("leading", [(), (3,), (2, 5), (2, 1, 3, 2)], ids=str)
def test_each_output_is_one_chain_over_the_features(device, dtype, leading):
    layer = instrument(nn.Linear(37, 9, device=device, dtype=dtype))
    input = torch.randn(37, *leading, device=device, dtype=dtype).movedim(0, -1)
    output = layer(input)
    assert type(layer) is InstrumentableLinear and output.is_contiguous()
    assert_same_bits(output, chained(input, layer.weight, layer.bias))


@pytest.mark.parametrize("bias", [True, False])
def test_the_layer_trains_as_torchs_does(device, bias):
    theirs = nn.Linear(6, 4, bias, device=device, dtype=torch.float64)
    input = torch.randn(2, 3, 6, device=device, dtype=torch.float64, requires_grad=True)

    def results(layer):
        output = layer(input).relu_()
        return output, *torch.autograd.grad(output.square().sum(), [input, *layer.parameters()])

    torch.testing.assert_close(results(instrument(theirs)), results(theirs))


def test_autocast_lowers_it(device):
    layer, input = InstrumentableLinear(8, 3, device=device), torch.randn(2, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        output = layer(input)
    assert_same_bits(output, chained(*(t.bfloat16() for t in (input, layer.weight, layer.bias))))


class Normalised(nn.Linear):
    def forward(self, input):
        return F.linear(input, F.normalize(self.weight), bias=self.bias)


class Negated(nn.Linear):
    def forward(self, input):
        return -super().forward(input)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (Normalised, lambda x, layer: chained(x, F.normalize(layer.weight), layer.bias)),
        (Negated, lambda x, layer: -chained(x, layer.weight, layer.bias)),
    ],
)
def test_a_subclass_keeps_its_behaviour_through_copying_and_saving(kind, expected):
    twin, input, file = instrument(kind(70, 4)), torch.randn(3, 70), io.BytesIO()
    torch.save(twin, file)
    file.seek(0)
    for each in twin, copy.deepcopy(twin), torch.load(file, weights_only=False):
        assert isinstance(each, kind) and isinstance(each, InstrumentableLinear)
        assert_same_bits(each(input), expected(input, twin))


@pytest.mark.parametrize(
    "make", [lambda: nn.LazyLinear(4), lambda: parametrizations.weight_norm(nn.Linear(70, 4))]
)
def test_lazy_and_parametrized_layers_are_ours(make):
    twin, input = instrument(make()), torch.randn(3, 70)
    assert_same_bits(twin(input), chained(input, twin.weight, twin.bias))
    assert isinstance(twin, InstrumentableLinear)


@pytest.mark.parametrize("kind", [nn.Linear, Normalised, Negated])
@pytest.mark.usefixtures("fresh_compiler")
def test_it_can_be_traced_compiled_and_exported_for_any_batch(kind):
    twin, input = instrument(nn.Sequential(kind(70, 4))), torch.randn(5, 3, 70)
    sizes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}]
    for each in (
        torch.fx.symbolic_trace(twin),
        torch.compile(twin, fullgraph=True, backend="eager"),
        torch.export.export(twin, (torch.randn(2, 4, 70),), dynamic_shapes=sizes).module(),
    ):
        assert_same_bits(each(input), twin(input))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("inputs", "outputs", "dtype"),
    [(3, 2, torch.cfloat), (0, 2, torch.float), (3, 0, torch.float), (2**20 + 1, 1, torch.float)],
)
def test_a_layer_that_conv2d_cannot_take_is_named_and_still_works(inputs, outputs, dtype):
    model, input = nn.Sequential(nn.Linear(inputs, outputs, dtype=dtype)), torch.randn(2, inputs)
    with pytest.warns(UserWarning, match=r"not instrumented: 0 \(its weight"):
        twin = instrument(model)
    assert torch.equal(twin(input.to(dtype)), model(input.to(dtype)))


def test_a_class_that_cannot_be_extended_is_named_and_still_works():
    class Final(nn.Linear):
        def __init_subclass__(cls):
            raise TypeError("Final is final")

    layer, input = Final(3, 2), torch.randn(3)
    with pytest.warns(UserWarning, match="cannot be extended: Final is final"):
        assert torch.equal(instrument(layer)(input), layer(input))


def test_calls_that_conv2d_cannot_take_are_torchs():
    layer = nn.Linear(4, 3)
    twin, input = instrument(layer), torch.randn(2, 4)
    nested = torch.nested.nested_tensor([input, input[:1]], layout=torch.jagged)
    for run in (
        lambda f: f(torch.zeros(2, 0, 4)),
        lambda f: f(torch.zeros(0, 4)),
        lambda f: f(input.to_sparse()),
        lambda f: f(nested).values(),
        lambda f: torch.func.grad(lambda x: f(x).sum())(input),
        lambda f: torch.func.jvp(f, (input,), (input,)),
    ):
        torch.testing.assert_close(run(twin), run(layer), rtol=0, atol=0)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(twin(forward_ad.make_dual(input, input))).tangent is not None
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        twin(torch.zeros(2, 5))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_works_and_calls_our_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    twin, input = instrument(model), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        for mask in None, padding:
            torch.testing.assert_close(
                *(m(input, src_key_padding_mask=mask) for m in (twin, model))
            )
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            twin(input)
    assert [event.name for event in profile.events()].count("highway_ext::conv2d") == 2


@pytest.mark.parametrize("kind", [nn.Linear, Negated])
def test_an_instrumented_linear_is_quantized_as_a_plain_one(kind):
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.Flatten(), kind(8, 4))
    input = torch.randn(6, 2, 3, 3)
    twin = nn.Sequential(*model[:2], instrument(model[2]))
    expected = quantize_model(model, [input])
    assert torch.int8 in [v.dtype for k, v in expected.state_dict().items() if k[0] == "2"]
    for each in quantize_model(twin, [input]), load_quantized(twin, expected.state_dict()):
        assert torch.equal(each(input), expected(input))
    assert isinstance(twin[2], InstrumentableLinear)


def test_an_instrumented_linear_turns_back_into_the_class_that_it_had():
    class Plain(nn.Linear):
        pass

    class OurSubclass(InstrumentableLinear):
        pass

    model = nn.Sequential(nn.Linear(2, 2), Plain(2, 2), OurSubclass(2, 2))
    for layer, original in zip(instrument(model), model, strict=True):
        assert layer._computes_as is nn.Linear
        layer._uninstrumented()
        assert type(layer) is type(original)
