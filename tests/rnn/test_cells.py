"""Every cell on every path, with resets and dropout, against the reference in float64."""

import copy
import math

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from highway_ext import HighwayLSTM, restore_rnns
from highway_ext.rnn import _paths
from highway_ext.rnn._rows import Rows

from . import reference
from .cells import CELLS, DTYPES, assert_matches, build, resets_for
from .harness import (
    assert_near,
    make_inputs,
    ragged,
    tolerance_for,
    widened,
)
from .layers import call, with_gradients

pytestmark = pytest.mark.usefixtures("always_faster")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("hidden", "batch"), [(1, 1), (33, 9), (128, 70), (300, 20), (496, 5)])
def test_a_gru_of_an_awkward_size_matches_the_reference(everywhere, dtype, hidden, batch):
    layer = build(
        "gru", 13, hidden, 2, True, recurrent_dropout=0.25, device=everywhere, dtype=dtype
    )
    assert_matches(layer, 6, batch, lengths=ragged(6, batch))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("dtype", "batch"),
    [(torch.float16, 70), pytest.param(torch.float32, 3, marks=pytest.mark.sanitize)],
    ids=str,
)
def test_resets_match_the_reference(everywhere, cell, dtype, batch):
    layer = build(cell, 5, 20, 1, True, device=everywhere, dtype=dtype)
    assert_matches(
        layer, 4, batch, lengths=ragged(4, batch), resets=resets_for(4, batch, everywhere)
    )


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("hidden", "batch"), [(5, 3), (20, 70)])
@pytest.mark.parametrize("cut", [1, 2])
def test_padded_units_carry_no_nan_past_a_reset(everywhere, cell, hidden, batch, cut):
    layer = build(cell, 5, hidden, 2, True, device=everywhere, dtype=torch.float16)
    resets = (torch.arange(3, device=everywhere) == cut)[:, None].repeat(1, batch)
    for spoiled, clean in (slice(cut), slice(cut, 3)), (slice(cut, 3), slice(cut)):
        input = make_inputs(layer, 3, batch)[0].detach()
        input[spoiled] = torch.nan
        output = layer(input.requires_grad_(), resets=resets)[0][clean]
        assert output.isfinite().all()
        assert torch.autograd.grad(output.sum(), input)[0][clean].isfinite().all()


@pytest.mark.parametrize("cell", CELLS)
def test_resets_in_a_long_batch_of_full_rows_match_the_reference(everywhere, cell):
    layer = build(cell, 16, 64, 2, True, recurrent_dropout=0.2, device=everywhere, dtype=torch.half)
    assert_matches(layer, 20, 150, resets=resets_for(20, 150, everywhere))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("features", "hidden"), [(16, 32), (5, 21)])
def test_autocast_reads_float32_parameters_and_gives_their_gradients(
    everywhere, cell, features, hidden
):
    layer = build(cell, features, hidden, 2, True, device=everywhere)
    assert_matches(layer, 5, 6, autocast=torch.bfloat16, lengths=ragged(5, 6))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("features", "hidden", "batch", "steps"),
    [(128, 128, 1, 1), (7, 50, 4, 2), (1000, 64, 37, 1), (8, 640, 32, 3), (256, 256, 2000, 1)],
)
@pytest.mark.parametrize("has_state", [False, True])
def test_a_few_steps_match_the_reference(
    device, cell, dtype, features, hidden, batch, steps, has_state
):
    batch = batch if device == "cuda" else min(batch, 5)
    layer = build(cell, features, hidden, 2, device=device, dtype=dtype)
    assert_matches(layer, steps, batch, has_state, resets=resets_for(steps, batch, device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("hidden", "batch"), [(513, 20), (1024, 64), (1000, 250), (2048, 3)])
def test_a_wide_gru_matches_the_reference(dtype, hidden, batch):
    layer = build("gru", 5, hidden, device="cuda", dtype=dtype)
    assert_matches(layer, 5, batch, resets=resets_for(5, batch, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("cell", CELLS)
@torch.no_grad()
def test_one_step_sees_a_weight_that_has_just_changed(cell):
    layer = build(cell, 32, 32, device="cuda")
    input = make_inputs(layer, 1, 2)[0]
    before = layer(input)[0]
    layer.weight_ih_l0.data.neg_()  # Its version does not change.
    assert torch.equal(layer(-input)[0], before)
    assert _paths.last_taken("forward") == "direct"


@pytest.mark.parametrize("variational", [False, True])
@pytest.mark.parametrize("highway", [False, True])
@pytest.mark.parametrize("mask_output", [False, True])
def test_dropout_between_layers_matches_the_reference(device, variational, highway, mask_output):
    options = {"variational_dropout": variational, "highway": highway, "mask_output": mask_output}
    layer = build("highway", 5, 21, 3, True, dropout=0.3, recurrent_dropout=0.2, **options)
    input = make_inputs(layer.to(device), 5, 4)[0]
    torch.manual_seed(2)
    masks, dropout = layer._network().draw(input, Rows())
    assert 0.4 < dropout.keep[0].float().mean() < 0.85
    assert torch.equal(dropout.keep[:, 0], dropout.keep[:, 1]) == variational
    torch.manual_seed(2)
    actual = with_gradients(call(layer, input), [input, *layer.parameters()])

    wide, wide_input = copy.deepcopy(layer).cpu().double(), widened(input, "cpu")
    between = dropout.keep[:2].cpu().double() / 0.7
    output, final = reference.stack(wide, wide_input, masks=masks.cpu(), between=between)
    expected = with_gradients([output, *final], [wide_input, *wide.parameters()])
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, tolerance_for(layer, input))


@pytest.mark.sanitize
def test_a_packed_stack_that_drops_all_between_its_layers_matches_pytorchs(everywhere):
    layer = build("gru", 5, 20, 2, True, dropout=1.0, dtype=torch.float16)
    wide, input = restore_rnns(copy.deepcopy(layer)).double(), torch.randn(4, 11, 5).half()
    lengths = [max(length, 1) for length in ragged(4, 11)]
    found = []
    for module, like in (layer.to(everywhere), input.to(everywhere)), (wide, input.double()):
        packed = pack_padded_sequence(like, lengths, enforce_sorted=False)
        sources = [packed.data.requires_grad_(), *module.parameters()]
        found.append(with_gradients(call(module, packed), sources))
    for pair in zip(*found, strict=True):
        assert_near(*pair, tolerance_for(layer, input.to(everywhere)))


def kernels_in_a_training_step(layer, steps):
    input = make_inputs(layer, steps, 8)[0]
    grad = torch.ones_like(layer(input)[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.autograd.grad(layer(input)[0], [input, *layer.parameters()], grad)
        torch.cuda.synchronize()
    return [event for event in profile.events() if "rnn_" in event.name and event.device_time]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
def test_a_hidden_size_that_is_no_multiple_of_16_costs_no_launch():
    layers = [HighwayLSTM(64, hidden, 8, device="cuda").half() for hidden in (300, 304)]
    # Each layer has two recurrences and a launch for its small jobs, and each pass has one more.
    assert [len(kernels_in_a_training_step(layer, 10)) for layer in layers] == [26, 26]


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_the_backward_arena_does_not_grow_with_the_layers(device, cell, both_ways):
    def arena_bytes(layers):
        layer = build(cell, 40, 40, layers, both_ways, device=device)
        input, (h_0, c_0) = make_inputs(layer, 30, 8)
        output = layer(input, h_0 if cell == "gru" else (h_0, c_0))[0]
        with torch.profiler.profile(record_shapes=True) as profile:
            output.backward(torch.ones_like(output))
        shapes = [e.concrete_inputs[0] for e in profile.events() if e.name == "aten::empty"]
        return max(math.prod(shape) for shape in shapes)

    assert arena_bytes(6) == arena_bytes(3)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
def test_the_two_directions_of_a_small_layer_have_a_stream_each():
    layer = build("lstm", 16, 40, 1, True, device="cuda", dtype=torch.float16)
    assert len({event.device_resource_id for event in kernels_in_a_training_step(layer, 40)}) == 2


@pytest.mark.parametrize("cell", CELLS)
def test_a_whole_stack_is_one_autograd_node(cell):
    layer = build(cell, 4, 6, 3, True, dropout=0.5)
    input = make_inputs(layer, 5, 3)[0]
    sources = [node.variable for node, _ in layer(input)[0].grad_fn.next_functions]
    assert list(map(id, sources)) == list(map(id, [input, *layer.parameters()]))
