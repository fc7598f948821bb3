"""`resets` and `lengths` on all three modules, on each engine that can run them."""

import re

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from highway_ext import LSTM, HighwayLSTM
from highway_ext.rnn import _call, _tracing

from ..cuda import capture
from .kinds import LENGTHS, pack
from .layers import (
    as_hx,
    assert_matches_segments,
    assert_same,
    call,
    every_layer,
    make_arguments,
    make_layer,
    some_resets,
    tensors_of,
)

pytestmark = pytest.mark.usefixtures("always_faster")


@pytest.fixture(params=["as usual", "step by step"])
def engine(request, monkeypatch):
    """The second is that of forward mode and of ONNX."""
    if request.param == "step by step":
        monkeypatch.setattr(_tracing, "needs_plain_operations", lambda: True)
    else:
        monkeypatch.setattr(_call, "run_in_steps", lambda *_: pytest.fail("it went step by step"))


@every_layer
@pytest.mark.parametrize("lengths", [None, [5, 0, 3, 1]], ids=str)
@pytest.mark.parametrize("share", [None, 0, 0.3, 1])
@pytest.mark.usefixtures("engine")
def test_each_sequence_runs_as_if_alone(device, name, lengths, share):
    layer = make_layer(name, device)
    resets = None if share is None else torch.rand(5, 4, device=device) < share
    assert_matches_segments(layer, make_arguments(layer, 5, 4), lengths=lengths, resets=resets)


@every_layer
def test_one_step_drops_only_a_forward_layers_hx_and_reads_nothing(device, name, monkeypatch):
    monkeypatch.setattr(_call, "_plan", lambda *_: pytest.fail("it read the resets"))
    layer, resets = make_layer(name, device), torch.tensor([[True, False, True]], device=device)
    assert_matches_segments(layer, make_arguments(layer, 1), resets=resets)


@every_layer
def test_rows_that_are_all_empty_return_their_hx(name):
    layer = make_layer(name)
    input, *state = make_arguments(layer)
    output, *final = call(layer, input, *state, lengths=[0, 0, 0], resets=some_resets())
    assert not output.any() and all(map(torch.equal, final, state))


@every_layer
def test_resets_are_laid_out_like_the_input(device, name):
    layer, resets = make_layer(name, device), some_resets(device=device)
    input, *state = make_arguments(layer)
    expected = call(layer, input, *state, resets=resets)
    alone = call(layer, input[:, 0], *(part[:, 0] for part in state), resets=resets[:, 0].cpu())
    assert_same(alone, [each[:, 0] for each in expected])
    layer.batch_first = True
    output, *final = call(layer, input.transpose(0, 1), *state, resets=resets.t())
    assert_same([output.transpose(0, 1), *final], expected)


@every_layer
@pytest.mark.parametrize("lengths", [LENGTHS, [5, 3, 2], [5, 5, 5]], ids=str)
@pytest.mark.parametrize("as_data", [False, True])
def test_packed_input_takes_packed_resets(device, name, lengths, as_data):
    def run_packed(layer, input, *state, lengths, resets):
        flags = pack(resets, lengths)
        result = layer(pack(input, lengths), as_hx(state), resets=flags.data if as_data else flags)
        return [pad_packed_sequence(result[0])[0], *tensors_of(result)[1:]]

    layer, resets = make_layer(name, device), some_resets(device=device)
    arguments = make_arguments(layer)
    assert_matches_segments(layer, arguments, run_packed, lengths=lengths, resets=resets)


@every_layer
@pytest.mark.usefixtures("engine")
def test_no_hx_is_zeros(name):
    layer, resets = make_layer(name), some_resets()
    input, *state = make_arguments(layer)
    zeros = map(torch.zeros_like, state)
    assert_same(call(layer, input, resets=resets), call(layer, input, *zeros, resets=resets))


@every_layer
@pytest.mark.usefixtures("engine")
def test_not_even_nan_crosses_a_reset(device, name):
    layer, resets = make_layer(name, device), torch.zeros(5, 3, dtype=torch.bool)
    resets[2] = True
    input, *state = make_arguments(layer)
    for spoiled, clean in (slice(2), slice(2, 5)), (slice(2, 5), slice(2)):
        values = input.detach().clone()
        values[spoiled] = torch.nan
        output = call(layer, values.requires_grad_(), *state, resets=resets)[0][clean]
        assert output.isfinite().all()
        assert torch.autograd.grad(output.sum(), values)[0][clean].isfinite().all()


@every_layer
@pytest.mark.parametrize("steps", [1, 5])
def test_resets_work_under_autocast(device, name, steps):
    layer, resets = make_layer(name, device), some_resets(steps, device=device)
    arguments = make_arguments(layer, steps)
    with torch.autocast(device, torch.bfloat16):
        found = call(layer, *arguments, resets=resets)
    assert_same([each.bfloat16() for each in found], call(layer, *arguments, resets=resets))
    found[0].sum().backward()
    assert all(parameter.grad.dtype == torch.float32 for parameter in layer.parameters())


@pytest.mark.parametrize(
    "layer",
    [
        lambda: HighwayLSTM(
            4,
            6,
            2,
            direction="bidirectional",
            dropout=0.4,
            recurrent_dropout=0.4,
            variational_dropout=True,
            mask_output=True,
        ),
        lambda: LSTM(4, 6, 2, recurrent_dropout=0.4),
    ],
)
def test_a_row_keeps_its_dropout_masks_across_its_resets(layer, monkeypatch, kernel_calls):
    layer, resets, found = layer(), some_resets(), []
    arguments = make_arguments(layer)
    for is_plain in False, True:
        monkeypatch.setattr(_tracing, "needs_plain_operations", lambda answer=is_plain: answer)
        torch.manual_seed(2)
        found.append(call(layer, *arguments, lengths=LENGTHS, resets=resets))
    assert len(kernel_calls) == 1
    assert_same(*found)


@pytest.mark.parametrize("name", ["alternating", "lstm", "gru"])
@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"resets": [[True] * 3] * 5}, TypeError, "resets's type is <class 'list'>, but a bool"),
        ({"resets": torch.ones(5, 3)}, TypeError, "dtype is torch.float32, but torch.bool"),
        ({"resets": torch.ones(3, 5).bool()}, ValueError, "resets's shape is [3, 5], but [5, 3]"),
        ({"resets": torch.ones(5, 3, 1).bool()}, ValueError, "resets's shape is [5, 3, 1], but"),
        ({"resets": torch.ones(5, 3).bool().to("meta")}, ValueError, "resets is on meta"),
        ({"resets": pack(torch.ones(5, 3).bool())}, TypeError, "PackedSequence'>, but a bool"),
        ({"lengths": [2, 61, 3]}, ValueError, "lengths[1] is 61, but the input has 5 steps"),
        ({"lengths": [2, 3]}, ValueError, "lengths has shape [2], but the input has 3 rows"),
        ({"lengths": LENGTHS, "input": torch.ones(5, 3, 2)}, ValueError, "input has 2 features"),
        ({"lengths": LENGTHS, "hx": 1}, TypeError, "hx"),
        (
            {"input": pack(torch.ones(5, 3, 4)), "resets": pack(torch.ones(5, 3) > 0, [5, 2, 3])},
            ValueError,
            "resets.sorted_indices is [0, 2, 1], but the input's, [1, 2, 0],",
        ),
    ],
)
def test_a_bad_argument_is_refused_in_the_layers_own_name(name, options, kind, message):
    layer = make_layer(name)
    with pytest.raises(kind, match=f"^{type(layer).__name__}: .*{re.escape(message)}"):
        layer(**{"input": torch.ones(5, 3, 4)} | options)


@every_layer
def test_resets_and_lengths_work_on_the_meta_device(name):
    layer = make_layer(name)
    expected = call(layer, *make_arguments(layer))
    options = {"lengths": LENGTHS, "resets": some_resets(device="meta")}
    found = call(layer.to("meta"), *make_arguments(layer), **options)
    assert [each.shape for each in found] == [each.shape for each in expected]


@pytest.mark.parametrize("name", ["alternating", "lstm", "gru"])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_layer_follows_resets_that_change(name):
    def run(layer, *arguments, **options):
        return call(compiled, *arguments, **options)

    layer = make_layer(name)
    compiled = torch.compile(layer, backend="aot_eager")
    for steps in 5, 5, 7:
        assert_matches_segments(layer, make_arguments(layer, steps), run, resets=some_resets(steps))


@pytest.mark.gpu
@every_layer
@torch.no_grad()
def test_a_cuda_graph_follows_resets_that_change(name):
    layer, resets = make_layer(name, "cuda"), some_resets(device="cuda")
    arguments = make_arguments(layer)
    graph, captured = capture(lambda: call(layer, *arguments, resets=resets))
    resets.logical_not_()
    graph.replay()
    assert_same(captured, call(layer, *arguments, resets=resets))


def test_pack_padded_sequence_packs_resets_in_the_inputs_order():
    layer, resets, lengths = make_layer("lstm"), some_resets(), [3, 5, 3]
    input = make_arguments(layer)[0]
    packed, flags = (pack_padded_sequence(t, lengths, False, False) for t in (input, resets))
    output = pad_packed_sequence(layer(packed, resets=flags)[0])[0]
    assert_same([output], call(layer, input, lengths=lengths, resets=resets)[:1])
