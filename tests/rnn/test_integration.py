"""The layer among PyTorch's machinery: the compiler, graphs, streams and devices."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from highway_ext.rnn import _paths, _standard
from highway_ext.rnn._rows import Rows
from highway_ext.rnn._stack import invocation

from ..cuda import assert_host_does_not_wait, capture
from .harness import (
    assert_identical,
    assert_near,
    make_inputs,
    make_lstm,
    results_and_gradients,
    tolerance_for,
)
from .layers import LAYERS, some_resets

ops = torch.ops.highway_ext


def run(lstm, input, hx):
    return lstm(input, hx, [2, 5, 3])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["alternating", "lstm both ways", "gru"])
def test_operators_pass_opcheck(device, dtype, name):
    # Full rows and a whole number of groups, so that no byte of what is saved is left unwritten.
    layer = LAYERS[name].func(5, 16, 2, **LAYERS[name].keywords, device=device, dtype=dtype)
    network = layer._network() if name == "alternating" else _standard._network(layer, 0, True)
    network = network._replace(dropout=0.5, recurrent_dropout=0.5)
    input = torch.randn(4, 3, 5, device=device, dtype=dtype, requires_grad=True)
    state = [part.normal_().requires_grad_() for part in network.zero_state(input, 3)]
    rows = Rows(torch.full((3,), 4, dtype=torch.int32, device=device))
    drawn, resets = network.draw(input, rows), some_resets(4, device=device)
    call = invocation(network.cell, network.layers, input, state, rows, *drawn, resets)
    torch.library.opcheck(ops.lstm_lengths, (torch.tensor([4, 0, 2]), input.detach()))
    torch.library.opcheck(ops.rnn, tuple(call))
    call = call.with_sources([s if s is None else s.detach() for s in call.sources()])
    for save in False, True:
        torch.library.opcheck(ops.rnn_forward, (*call, save))
    output, h_n, _, saved = ops.rnn_forward(*call, True)
    everything = [int(source is not None) for source in call.sources()]
    for wanted in everything, [0] * (len(everything) - 1) + [1]:
        torch.library.opcheck(
            ops.rnn_backward, (*call, output, h_n, None, output, saved, wanted, "")
        )


@pytest.mark.parametrize("lengths", [None, [2, 5, 3], torch.tensor([2, 5, 3])], ids=repr)
@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_into_one_graph(device, lengths):
    lstm = make_lstm(4, 6, 2, direction="bidirectional", batch_first=True, device=device)
    input, hx = make_inputs(lstm, 5, 3)

    def call(lstm, input, hx):
        return lstm(input.transpose(0, 1), hx, lengths)

    compiled = results_and_gradients(torch.compile(call, fullgraph=True), lstm, input, hx)
    for name, value in results_and_gradients(call, lstm, input, hx).items():
        assert_near(compiled[name], value, tolerance_for(lstm, input), name)


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_with_dropout_and_autocast(device):
    lstm = make_lstm(4, 6, 2, dropout=0.2, recurrent_dropout=0.3, device=device)
    input, hx = make_inputs(lstm, 5, 3)

    def call(lstm, input, hx):
        with torch.autocast(device, torch.bfloat16):
            return run(lstm, input, hx)

    found = []
    for version in call, torch.compile(call, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(0)
        found.append(results_and_gradients(version, lstm, input, hx))
    assert_identical(*found)


@pytest.mark.parametrize("lengths_on_gpu", [False, True])
def test_a_cuda_graph_replays_both_passes_on_new_data(gpu_path, lengths_on_gpu):
    lstm = make_lstm(5, 40, 2, direction="alternating", device="cuda", dtype=torch.float16)
    input, hx = make_inputs(lstm, 5, 3)
    lengths = torch.tensor([2, 5, 3], device="cuda") if lengths_on_gpu else [2, 5, 3]
    grads = [input.new_empty(5, 3, 40).normal_(), *map(torch.randn_like, hx)]

    def step():
        found = results_and_gradients(lambda m, x, s: m(x, s, lengths), lstm, input, hx, grads)
        return {name: value.detach() for name, value in found.items()}

    graph, captured = capture(step)
    for _ in range(2):
        input.detach().normal_()
        if lengths_on_gpu:
            lengths.random_(6)
        graph.replay()
        assert_identical(captured, step())
    assert _paths.last_taken("backward") == gpu_path.replace("direct", "stepwise")


@pytest.mark.gpu
def test_a_cuda_graph_draws_a_new_mask_on_each_replay():
    lstm = make_lstm(4, 32, recurrent_dropout=0.5, device="cuda")
    input, hx = make_inputs(lstm, 5, 3)
    graph, output = capture(lambda: lstm(input, hx)[0].detach())
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not torch.equal(output, first)


@pytest.mark.parametrize("form", ["list", "cpu", "cuda", "packed"])
def test_the_host_never_waits_for_the_gpu(gpu_path, form):
    lstm = make_lstm(5, 40, 2, recurrent_dropout=0.1, device="cuda", dtype=torch.float16)
    (input, hx), lengths = make_inputs(lstm, 5, 3), [2, 5, 3]
    if form == "packed":
        input, lengths = pack_padded_sequence(input.detach(), lengths, enforce_sorted=False), None
    elif form != "list":
        lengths = torch.tensor(lengths, device=form)

    def step():
        output, _ = lstm(input, hx, lengths)
        (output.data if form == "packed" else output).sum().backward()

    assert_host_does_not_wait(step)


def test_it_runs_on_the_current_stream(gpu_path):
    lstm = make_lstm(5, 40, 2, device="cuda", dtype=torch.float16)
    input, hx = make_inputs(lstm, 5, 3)
    expected = {n: v.detach() for n, v in results_and_gradients(run, lstm, input, hx).items()}
    late = torch.zeros_like(input).requires_grad_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 26)
        late.detach().copy_(input.detach())
        assert_identical(results_and_gradients(run, lstm, late, hx), expected)
