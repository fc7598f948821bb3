"""torch.fx, TorchScript, torch.export and both ONNX exporters, on all three modules."""

import copy
import io

import pytest
import torch
from torch import Tensor, fx, nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence

from highway_ext import GRU, LSTM, HighwayLSTM, accelerate_rnns, restore_rnns

from .kinds import LENGTHS, make_input, pack
from .layers import (
    LAYERS,
    as_hx,
    assert_same,
    call,
    every_layer,
    make_arguments,
    make_layer,
    some_resets,
    with_gradients,
)

pytestmark = [pytest.mark.usefixtures("always_faster"), pytest.mark.filterwarnings("ignore")]
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
STANDARD = [name for name, make in LAYERS.items() if make.func in (LSTM, GRU)]
exporters = pytest.mark.parametrize("dynamo", [True, False])


class Model(nn.Module):
    """Takes the input, the state's parts, and then a tensor for each of `extras`."""

    def __init__(self, layer, *extras):
        super().__init__()
        self.layer, self.extras = layer, extras

    def forward(self, *values):
        count = len(values) - len(self.extras)
        options = dict(zip(self.extras, values[count:], strict=True))
        return tuple(call(self.layer, *values[:count], **options))

    def example(self, steps, batch):
        lengths = torch.tensor([steps - 2, steps, 0, 1][:batch])
        extras = {"lengths": lengths, "resets": some_resets(steps, batch)}
        arguments = make_arguments(self.layer, steps, batch)
        return *(each.detach() for each in arguments), *map(extras.get, self.extras)

    def axes(self, steps, batch):
        states = [{1: batch}] * (1 if isinstance(self.layer, nn.GRU) else 2)
        extras = {"lengths": {0: batch}, "resets": {0: steps, 1: batch}}
        return {0: steps, 1: batch}, *states, *map(extras.get, self.extras)


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, input, lengths, resets):
        return self.layer(input.relu(), lengths=lengths, resets=resets)[0]


@every_layer
def test_fx_keeps_the_layer_whole_with_its_hooks_and_its_mode(name):
    model, seen = Tagger(make_layer(name, recurrent_dropout=0.5)), []
    model.layer.register_forward_hook(lambda *_: seen.append(1))
    traced = fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["layer"]
    assert not seen
    arguments = make_input(), LENGTHS, some_resets()
    assert torch.equal(traced.eval()(*arguments), model.eval()(*arguments)) and len(seen) == 2


def test_fx_keeps_a_layer_whole_whose_input_is_a_constant():
    class Queries(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = LSTM(4, 6)

        def forward(self, scale):
            return scale * self.layer(torch.ones(5, 3, 4))[0]

    model = Queries()
    assert torch.equal(fx.symbolic_trace(model)(2), model(2))


@pytest.mark.parametrize("name", ["alternating", "lstm", "gru"])
def test_fx_says_that_the_layer_cannot_be_the_root(name):
    with pytest.raises(TypeError, match="trace a module that calls the layer"):
        fx.symbolic_trace(make_layer(name))


def reloaded(program):
    stored = io.BytesIO()
    torch.jit.save(program, stored)
    stored.seek(0)
    return torch.jit.load(stored)


@needs_script
@every_layer
@pytest.mark.parametrize("extras", [(), ("lengths",), ("lengths", "resets")], ids=str)
def test_a_trace_gives_results_and_gradients_for_other_values(name, extras):
    model = Model(make_layer(name), *extras)
    traced = reloaded(torch.jit.trace(model, model.example(5, 3)))
    is_unrolled = extras and name == "projected"
    input, *others = model.example(5 if is_unrolled else 7, 4)
    input.requires_grad_()
    found, expected = (with_gradients(m(input, *others), [input]) for m in (traced, model))
    assert_same(found, expected)
    if is_unrolled:
        with pytest.raises(RuntimeError, match="Expected 5 elements in a list but found 7"):
            traced(*model.example(7, 4))


@needs_script
def test_a_trace_of_a_highway_lstm_refuses_packed_input():
    layer = make_layer("alternating")
    with pytest.raises(NotImplementedError, match="PackedSequence cannot be exported or traced"):
        torch.jit.trace(lambda input: layer(pack(input))[0].data, make_input())


@needs_script
def test_a_converted_layer_with_a_python_hook_is_still_traced():
    model = Model(nn.LSTM(4, 6))
    model.layer.register_forward_pre_hook(lambda _, arguments: (2 * arguments[0], arguments[1]))
    example = accelerate_rnns(model).example(5, 3)
    assert_same(torch.jit.trace(model, example)(*example), model(*example))


class EveryLstmCall(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor], lengths: Tensor):
        packed = pack_padded_sequence(input, lengths, self.layer.batch_first, False)
        a, (b, c) = self.layer(input, hx)
        d, (e, f) = self.layer(packed, hx)
        g, (h, i) = self.layer(input[0], (hx[0][:, 0], hx[1][:, 0]))
        return [a, b, c, d.data, e, f, g, h, i, self.layer(input)[0], self.layer(packed)[0].data]


class EveryGruCall(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, input: Tensor, hx: Tensor, lengths: Tensor):
        packed = pack_padded_sequence(input, lengths, self.layer.batch_first, False)
        a, b = self.layer(input, hx)
        c, d = self.layer(packed, hx)
        e, f = self.layer(input[0], hx[:, 0])
        return [a, b, c.data, d, e, f, self.layer(input)[0], self.layer(packed)[0].data]


def every_call(layer):
    input, *state = make_arguments(layer)
    input = input.transpose(0, 1) if layer.batch_first else input
    model = (EveryGruCall if isinstance(layer, nn.GRU) else EveryLstmCall)(layer)
    return model, (input, as_hx(state), torch.tensor(LENGTHS))


@needs_script
@pytest.mark.parametrize("name", STANDARD)
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_scripted_model_runs_pytorchs_operator_and_the_model_stays_converted(name, batch_first):
    model, arguments = every_call(make_layer(name, batch_first=batch_first))
    layer, expected = model.layer, restore_rnns(copy.deepcopy(model))(*arguments)
    scripted = reloaded(torch.jit.script(model))
    assert "highway_ext::" not in str(scripted.inlined_graph)
    assert_same(scripted(*arguments), expected)
    assert model.layer is layer and type(layer) in (LSTM, GRU)
    assert_same(copy.deepcopy(model)(*arguments), expected)
    for convert in restore_rnns, accelerate_rnns:
        assert_same(torch.jit.script(convert(model))(*arguments), expected)


@needs_script
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_scripted_model_refuses_to_train_with_recurrent_dropout(name):
    model, arguments = every_call(make_layer(name, recurrent_dropout=0.5))
    scripted = torch.jit.script(model)
    with pytest.raises(torch.jit.Error, match=r"recurrent_dropout is 0\.5, but TorchScript cannot"):
        scripted(*arguments)
    assert_same(scripted.eval()(*arguments), model.eval()(*arguments))


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_plain_call_is_pytorchs_operator(name, strict):
    model = Model(make_layer(name))
    example = model.example(5, 3)
    program = torch.export.export(model, example, strict=strict)
    targets = " ".join(str(node.target) for node in program.graph.nodes)
    assert f"aten.{name}.input" in targets and "highway_ext" not in targets
    assert_same(program.module()(*example), model(*example))


@pytest.mark.parametrize("name", ["alternating", "lstm", "gru"])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_follows_lengths_and_resets_at_any_size(name, strict):
    model = Model(make_layer(name), "lengths", "resets")
    shapes = (model.axes(Dim.DYNAMIC, Dim.DYNAMIC),)
    program = torch.export.export(model, model.example(5, 3), dynamic_shapes=shapes, strict=strict)
    example = model.example(7, 4)
    assert_same(program.module()(*example), model(*example))


def through_onnx(model, dynamo, dynamic=True, **options):
    """Checks the exported model in ONNX Runtime, and returns its nodes' types."""
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    example = model.eval().example(5, 3)
    names = [f"input_{index}" for index in range(len(example))]
    if dynamo:
        pytest.importorskip("onnxscript")
        shapes = (model.axes(Dim.DYNAMIC, Dim.DYNAMIC),) if dynamic else None
        program = torch.onnx.export(model, example, input_names=names, dynamic_shapes=shapes)
        data = program.model_proto.SerializeToString()
    else:
        stored, axes = io.BytesIO(), dict(zip(names, model.axes("steps", "batch"), strict=True))
        options |= {"dynamo": False, "input_names": names, "dynamic_axes": axes}
        torch.onnx.export(model, example, stored, **options)
        data = stored.getvalue()
    example = model.example(7, 4) if dynamic else model.example(5, 3)
    feeds = {name: value.numpy() for name, value in zip(names, example, strict=True)}
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    assert_same(list(map(torch.from_numpy, session.run(None, feeds))), model(*example))
    return [node.op_type for node in onnx.load_from_string(data).graph.node]


@exporters
@pytest.mark.parametrize(
    ("name", "extras", "scans"),
    [
        ("alternating", (), 3),
        ("highway both ways", ("lengths", "resets"), 4),
        ("lstm", ("lengths",), 2),
        ("projected", ("resets",), 4),
        ("gru", ("lengths", "resets"), 2),
    ],
)
def test_onnx_gets_a_scan_for_each_direction_that_runs_at_any_size(dynamo, name, extras, scans):
    assert through_onnx(Model(make_layer(name), *extras), dynamo).count("Scan") == scans


class Downstream(Model):
    """Has no initial state, and reads the sizes of the layer's results."""

    def forward(self, *values):
        output, (h_n, _) = self.layer(values[0].transpose(0, 1))
        return output.reshape(output.size(0) * output.size(1), -1), h_n.view(-1, h_n.size(1))

    def example(self, steps, batch):
        return super().example(steps, batch)[:1]

    def axes(self, steps, batch):
        return super().axes(steps, batch)[:1]


@exporters
def test_what_follows_a_scan_sees_the_sizes_of_the_call(dynamo):
    model = Downstream(HighwayLSTM(4, 6, direction="backward", batch_first=True))
    assert "Scan" in through_onnx(model, dynamo)


def test_a_scan_holds_in_an_opset_whose_split_is_the_older_one():
    assert "Scan" in through_onnx(Model(make_layer("alternating")), False, opset_version=14)


@exporters
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_converted_model_gives_onnx_the_nodes_that_it_gave_before(dynamo, kind):
    model = Model(kind(4, 6, bidirectional=True))
    before = through_onnx(model, dynamo, dynamic=not dynamo)
    assert through_onnx(accelerate_rnns(model), dynamo, dynamic=not dynamo) == before
