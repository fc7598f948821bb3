"""Stacks whose layers overlap, chunk by chunk, against the reference and against whole layers."""

import pytest
import torch

from highway_ext import HighwayLSTM, native
from highway_ext.rnn import _paths

from ..cuda import capture, finish
from .cells import CELLS, assert_matches, build, resets_for
from .harness import assert_near, make_inputs, make_lstm, ragged, tolerance_for
from .kinds import on_paths
from .layers import call, with_gradients

pytestmark = pytest.mark.usefixtures("always_faster")

on_each_path = on_paths("row", "block", "cluster", "grid")


@on_each_path
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("dtype", "layers", "lanes", "steps"),
    [
        pytest.param(torch.float16, 2, 2, 5, marks=pytest.mark.sanitize),
        (torch.float32, 5, 2, 14),
        (torch.bfloat16, 5, 3, 12),
        (torch.float16, 9, 8, 3),
    ],
    ids=str,
)
def test_a_wavefront_matches_the_reference(everywhere, cell, dtype, layers, lanes, steps):
    layer = build(cell, 5, 70, layers, recurrent_dropout=0.25, device=everywhere, dtype=dtype)
    with _paths.force_wavefront(lanes, 4):
        assert_matches(
            layer, steps, 9, lengths=ragged(steps, 9), resets=resets_for(steps, 9, everywhere)
        )
        assert_matches(layer, steps, 9, has_state=False)


@on_each_path
@pytest.mark.parametrize("given", [None, "lengths", "resets"])
def test_a_stack_that_runs_backward_matches_the_reference(everywhere, given):
    layer = make_lstm(5, 21, 3, direction="backward", device=everywhere, dtype=torch.float16)
    options = {"lengths": ragged(14, 9), "resets": resets_for(14, 9, everywhere)}
    with _paths.force_wavefront(3, 4):
        assert_matches(layer, 14, 9, **({given: options[given]} if given else {}))


@on_each_path
@pytest.mark.parametrize("frozen", [0, 1, 3])
@pytest.mark.parametrize(
    "options", [{"dropout": 0.3}, {"recurrent_dropout": 0.3, "mask_output": True}], ids=str
)
def test_dropout_and_frozen_layers_give_what_whole_layers_do(everywhere, frozen, options):
    layer = make_lstm(24, 21, 4, device=everywhere, **options)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(int(name[-1]) >= frozen)
    input = make_inputs(layer, 11, 3)[0].requires_grad_(frozen == 0)
    sources, found = [each for each in (input, *layer.parameters()) if each.requires_grad], []
    for lanes in 1, 3:
        with _paths.force_wavefront(lanes, 4):
            torch.manual_seed(2)
            found.append(with_gradients(call(layer, input), sources))
            torch.manual_seed(2)
            with torch.no_grad():
                assert torch.equal(layer(input)[0], found[-1][0])
    for pair in zip(*found, strict=True):
        assert_near(*pair, tolerance_for(layer, input))


@on_each_path
def test_the_cell_state_stays_in_float32_from_chunk_to_chunk(everywhere):
    # Each chunk adds 2 to c. bfloat16 could not count past 512 that way.
    lstm = HighwayLSTM(1, 1, 2, highway=False, device=everywhere, dtype=torch.bfloat16)
    state = {name: torch.zeros_like(value) for name, value in lstm.state_dict().items()}
    lstm.load_state_dict(state | {"bias_hh_l1": torch.tensor([0.0, 50, 50, 0])})
    with _paths.force_wavefront(2, 4):
        _, (_, c_n) = lstm(torch.zeros(1280, 1, device=everywhere, dtype=torch.bfloat16))
    assert c_n[1].item() == 640


@pytest.mark.parametrize(
    ("layers", "room", "steps", "lanes"),
    [
        (4, 15, 512, 4),
        (2, 15, 2000, 2),
        (9, 15, 2000, 5),
        (4, 3, 2000, 2),
        (1, 15, 2000, 1),
        (4, 1, 2000, 1),
        (2, 15, 128, 1),
    ],
)
def test_layers_overlap_only_where_the_card_saves_more_than_the_host_pays(
    layers, room, steps, lanes
):
    plan = native._rnn_plan_wavefront(layers, room, steps, 0.75)
    assert plan.lanes == lanes
    assert lanes == 1 or (0 < plan.chunk_steps < steps and plan.chunk_steps % 4 == 0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
def test_a_long_narrow_stack_overlaps_and_repeats_in_a_graph_and_beside_other_work():
    layer = build("lstm", 16, 64, 3, device="cuda", dtype=torch.float16)
    input, grad = make_inputs(layer, 2000, 2)[0], torch.randn(2000, 2, 64, device="cuda").half()

    def step():
        return torch.autograd.grad(layer(input)[0], [input, *layer.parameters()], grad)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        expected = step()
        torch.cuda.synchronize()
    assert len({e.device_resource_id for e in profile.events() if "rnn_" in e.name}) == 3
    graph, replayed = capture(step)
    busy, matrix = torch.cuda.Stream(), torch.randn(4096, 4096, device="cuda").half()
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        for _ in range(50):
            matrix @ matrix
    graph.replay()
    beside = step()
    finish(busy, torch.cuda.current_stream())
    assert all(map(torch.equal, [*replayed, *beside], 2 * expected))
