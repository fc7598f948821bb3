"""accelerate_rnns and restore_rnns: whatever worked before the call works after it."""

import abc
import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from highway_ext import GRU, LSTM, HighwayLSTM, accelerate_rnns, quantize_model, restore_rnns

from .kinds import make_input, pack
from .layers import assert_same, call, tensors_of, with_gradients
from .test_tools import REPARAMETRIZATIONS

pytestmark = pytest.mark.usefixtures("always_faster")


class Mixin(abc.ABC, nn.RNNBase):
    @abc.abstractmethod
    def scale(self): ...


class Scaled(Mixin, nn.LSTM):
    def scale(self):
        return 2

    def forward(self, input, hx=None):
        output, state = super().forward(input, hx=hx)
        return self.scale() * output, state


class Renamed(nn.GRU):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LSTM(4, 6, 2, bidirectional=True), nn.GRU(12, 5)
        self.more = nn.ModuleList([Scaled(5, 5), Renamed(5, 5), nn.RNN(5, 4)])
        self.again = self.first

    def forward(self, input):
        for layer in self.first, self.second, *self.more, self.again:
            input = layer(input)[0]
        return input


def results(model, input):
    result = model(input)
    outputs = [result] if torch.is_tensor(result) else tensors_of(result)
    return with_gradients(outputs, [input, *model.parameters()])


def types_of(model):
    return [type(module) for module in model.modules()]


def test_every_layer_is_converted_in_place_and_gives_the_same_results(device, kernel_calls):
    model, input = Model().to(device), make_input(device)
    modules, keys, text = list(model.modules()), list(model.state_dict()), repr(model)
    expected = results(model, input)
    assert accelerate_rnns(model) is model
    assert list(model.modules()) == modules and list(model.state_dict()) == keys
    assert repr(model) == text
    assert (type(model.first), type(model.second), type(model.more[2])) == (LSTM, GRU, nn.RNN)
    assert isinstance(model.more[0], Scaled) and isinstance(model.more[0], LSTM)
    assert isinstance(model.more[1], Renamed) and isinstance(model.more[1], GRU)
    assert_same(results(model, input), expected)
    assert len(kernel_calls) == 5


def test_an_optimizer_from_before_goes_on_as_if_nothing_had_happened(device):
    models, input = [Model().to(device)], make_input(device)
    models.append(copy.deepcopy(models[0]))
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
        for step in range(4):
            if step == 1 and model is models[0]:
                accelerate_rnns(model)
            optimizer.zero_grad()
            model(input).square().mean().backward()
            optimizer.step()
    assert_same(*(list(model.parameters()) for model in models))


def test_restoring_gives_back_the_classes_and_the_attributes():
    model = Model()
    before = types_of(model), [set(vars(module)) for module in model.modules()]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert restore_rnns(restore_rnns(accelerate_rnns(accelerate_rnns(model)))) is model
    assert (types_of(model), [set(vars(module)) for module in model.modules()]) == before
    assert b"highway_ext" not in pickle.dumps(model)


@pytest.mark.filterwarnings("ignore")
def test_quantize_dynamic_finds_the_layers_of_a_restored_model():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = quantization.quantize_dynamic(restore_rnns(accelerate_rnns(Model())))
    assert all("quantized" in type(each).__module__ for each in (model.first, model.second))


@pytest.mark.parametrize("convert", [accelerate_rnns, restore_rnns])
def test_nothing_to_convert_is_a_warning_and_no_module_is_an_error(convert):
    with pytest.warns(UserWarning, match=r"a Sequential, has no nn\.LSTM or nn\.GRU") as caught:
        convert(nn.Sequential(nn.RNN(2, 2), nn.LSTMCell(2, 2)))
    assert caught[0].filename == __file__
    with pytest.raises(TypeError, match=f"{convert.__name__}: model's type is <class 'list'>"):
        convert([nn.LSTM(2, 2)])


def test_restoring_warns_of_what_it_loses_and_of_what_it_leaves():
    class Derived(LSTM):
        pass

    with pytest.warns(UserWarning, match=r"model\.0 loses its recurrent_dropout of 0\.25"):
        assert type(restore_rnns(nn.Sequential(GRU(2, 2, recurrent_dropout=0.25)))[0]) is nn.GRU
    with pytest.warns(UserWarning, match="model stays as it is: its class, Derived"):
        assert type(restore_rnns(Derived(2, 2))) is Derived


def test_a_class_that_cannot_be_extended_leaves_the_whole_model_as_it_was():
    class Final(nn.LSTM):
        def __init_subclass__(cls):
            raise TypeError("Final is final")

    model = nn.ModuleList([nn.LSTM(2, 2), Final(2, 2)])
    with pytest.raises(TypeError, match="Final is final"):
        accelerate_rnns(model)
    assert types_of(model) == [nn.ModuleList, nn.LSTM, Final]


def test_hooks_stay(kernel_calls):
    layer, input, seen = nn.LSTM(4, 6), make_input(), []
    layer.register_forward_pre_hook(lambda _, arguments: (3 * arguments[0],))
    handle = layer.register_forward_hook(lambda _, __, result: (result[0] + 1, result[1]))
    layer.weight_hh_l0.register_hook(seen.append)
    expected = results(layer, input)
    assert_same(results(accelerate_rnns(layer), input), expected)
    handle.remove()
    assert_same([layer(input)[0] + 1], expected[:1])
    assert len(seen) == len(kernel_calls) == 2


@pytest.mark.parametrize("kind", [nn.LSTM, Scaled])
@pytest.mark.parametrize("method", REPARAMETRIZATIONS)
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_a_computed_weight_stays_computed(kind, method, kernel_calls):
    layers, input = [], make_input()
    for _ in range(2):
        torch.manual_seed(3)
        layers.append(kind(4, 6))
        REPARAMETRIZATIONS[method](layers[-1], "weight_hh_l0")
    for convert in accelerate_rnns, accelerate_rnns, restore_rnns:
        convert(layers[0])
        for layer in layers:
            for parameter in layer.parameters():
                parameter.detach().add_(0.1)
        assert_same(*(results(layer, input) for layer in layers))
    assert len(kernel_calls) == 2


def test_a_parametrization_can_be_removed_afterwards_and_a_copy_is_not_converted():
    layer = nn.utils.parametrizations.weight_norm(nn.LSTM(4, 6), "weight_hh_l0")
    twin, input = copy.deepcopy(layer), make_input()
    parametrize.remove_parametrizations(accelerate_rnns(layer), "weight_hh_l0")
    assert type(layer) is LSTM and not isinstance(twin, LSTM)
    assert_same(call(layer, input), call(twin, input))


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, *(lambda m, p=p: pickle.loads(pickle.dumps(m, p)) for p in (2, 5))],
    ids=["copy", "protocol 2", "protocol 5"],
)
def test_a_copy_is_converted_too_and_can_be_restored(duplicate):
    model, input = Model(), make_input()
    before = types_of(model)
    twin = duplicate(accelerate_rnns(model))
    assert types_of(twin) == types_of(model) and torch.equal(twin(input), model(input))
    assert types_of(restore_rnns(twin)) == before
    stored = pickle.dumps(model, 2)
    assert b"highway_ext.stored\nnew_accelerated_rnn" in stored and b"highway_ext.rnn" not in stored


class Rebuilt(nn.LSTM):
    def __reduce__(self):
        return type(self), (self.input_size, self.hidden_size)


def test_a_subclass_that_pickles_itself_still_does():
    twin = pickle.loads(pickle.dumps(accelerate_rnns(Rebuilt(4, 6))))
    assert type(twin) is Rebuilt and twin.hidden_size == 6


@pytest.mark.parametrize("own", [0.5, nn.Dropout(0.5)], ids=["number", "module"])
def test_a_subclasss_own_recurrent_dropout_is_not_taken_for_ours(own):
    layer, input = Scaled(4, 6), make_input()
    layer.recurrent_dropout = own
    expected = results(layer, input)
    assert_same(results(accelerate_rnns(layer), input), expected)
    assert layer.recurrent_dropout is own and restore_rnns(layer).recurrent_dropout is own


def test_a_subclass_that_changes_a_step_of_pytorchs_forward_keeps_that_forward(kernel_calls):
    class Unpermuted(nn.LSTM):
        def permute_hidden(self, hx, permutation):
            return hx

    layer, packed = Unpermuted(4, 6), pack(make_input())
    expected = call(layer, packed)
    assert_same(call(accelerate_rnns(layer), packed), expected)
    assert not kernel_calls


def test_weights_that_are_swapped_in_for_a_call_are_the_ones_used(kernel_calls):
    layer, other, input = accelerate_rnns(nn.LSTM(4, 6)), nn.LSTM(4, 6), make_input()
    own = call(layer, input)
    found = torch.func.functional_call(layer, dict(other.named_parameters()), (input,))
    assert_same(tensors_of(found), call(other, input))
    assert_same(call(layer, input), own)
    assert len(kernel_calls) == 3


@pytest.mark.parametrize("batch_first", [False, True])
def test_on_the_cpu_the_output_may_still_be_changed_in_place(batch_first, kernel_calls):
    layer, input = nn.LSTM(4, 6, batch_first=batch_first).double(), make_input().double()
    found = []
    for _ in range(2):
        found.append(with_gradients([layer(input)[0].relu_()], list(layer.parameters())))
        accelerate_rnns(layer)
    assert_same(*found)
    assert kernel_calls


def test_checkpointing_still_works(device):
    model, input = Model().to(device), make_input(device)
    expected = results(model, input)
    output = checkpoint(accelerate_rnns(model), input, use_reentrant=False)
    assert_same(with_gradients([output], [input, *model.parameters()]), expected)


@pytest.mark.parametrize("how", ["in a model", "alone", "its forward", "its own method"])
@pytest.mark.usefixtures("fresh_compiler")
def test_under_torch_compile_the_layer_keeps_its_kernels(how, kernel_calls):
    layer, input = nn.LSTM(4, 6), make_input()
    expected = call(layer, input)
    accelerate_rnns(layer)
    if how == "its own method":
        layer.compile(backend="aot_eager")
        compiled = layer
    else:
        whole = {"in a model": lambda x, hx: layer(x + 0, hx), "alone": layer}
        compiled = torch.compile(whole.get(how, layer.forward), backend="aot_eager")
    assert_same(call(compiled, input), expected)
    assert len(kernel_calls) == 1


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiler_that_is_allowed_rnns_still_makes_one_graph():
    layer, input = nn.LSTM(4, 6), make_input()
    expected = call(layer, input)
    accelerate_rnns(layer)
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(lambda x, hx: layer(x, hx), backend="eager", fullgraph=True)
        assert_same(call(compiled, input), expected)


def test_from_module_takes_a_converted_layer_and_its_recurrent_dropout():
    layer, input = accelerate_rnns(nn.LSTM(4, 6)).eval(), make_input()
    layer.recurrent_dropout = 0.25
    highway = HighwayLSTM.from_module(layer)
    assert highway.recurrent_dropout == 0.25
    assert_same(call(highway, input), call(layer, input))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv2d(1, 4, 3), nn.LSTM(4, 6)

    def forward(self, images):
        return self.lstm(self.conv(images).relu().flatten(2).permute(2, 0, 1))[0]


def test_quantize_model_gives_what_it_gave_before():
    model, images = Reader().eval(), torch.randn(2, 1, 5, 5)
    expected = quantize_model(model, [images])(images)
    assert_same([quantize_model(accelerate_rnns(model), [images])(images)], [expected])
