"""Every way in which the tiled path cuts a product up, and a proj_size on the GPU."""

import pytest
import torch
from torch import nn

from highway_ext import LSTM
from highway_ext.rnn import _paths

from ..cuda import assert_host_does_not_wait
from .cells import CELLS, DTYPES, assert_matches, build, resets_for
from .harness import make_inputs, ragged, tf32
from .kinds import pack
from .layers import assert_same, call, make_arguments, twins, with_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("always_faster")]

on_each_path = pytest.mark.parametrize("gpu_path", ["tiled", "stepwise"], indirect=True)


def assert_each_cut_matches(layer, cell, steps, batch, few_blocks, cuts=slice(None)):
    """Each pass takes every one of its plans."""
    sizes = layer.hidden_size, batch, layer.weight_hh_l0.dtype
    options = {"path": "tiled", "cell": cell, "proj_size": getattr(layer, "proj_size", 0)}
    counts = [len(_paths.plans(*sizes, pass_=pass_, **options)) for pass_ in _paths.PASSES]
    if not all(counts):
        pytest.skip("this card has no tiled path")
    for cut in range(max(counts))[cuts]:
        with _paths.force("tiled", cut=cut, one_replica=few_blocks):
            assert_matches(
                layer,
                steps,
                batch,
                lengths=ragged(steps, batch),
                resets=resets_for(steps, batch, "cuda"),
            )


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    ("dtype", "hidden", "batch", "few_blocks"),
    [
        (torch.float16, 530, 33, False),
        (torch.bfloat16, 1030, 300, True),
        (torch.float32, 1100, 700, False),
    ],
    ids=str,
)
def test_each_cut_matches_the_reference(cell, dtype, hidden, batch, few_blocks):
    layer = build(cell, 5, hidden, recurrent_dropout=0.25, device="cuda", dtype=dtype)
    assert_each_cut_matches(layer, cell, 4, batch, few_blocks)


@pytest.mark.sanitize
@pytest.mark.parametrize("proj_size", [0, 40])
def test_a_few_blocks_that_take_many_splits_match_the_reference(proj_size):
    layer = build("lstm", 5, 150, proj_size=proj_size, device="cuda", dtype=torch.float16)
    assert_each_cut_matches(layer, "lstm", 2, 130, True, slice(-1, None))


@pytest.mark.parametrize(("hidden", "proj_size", "batch"), [(1024, 256, 32), (700, 330, 150)])
def test_each_cut_of_a_projection_matches_the_reference(hidden, proj_size, batch):
    layer = build("lstm", 5, hidden, proj_size=proj_size, device="cuda", dtype=torch.float16)
    assert_each_cut_matches(layer, "lstm", 4, batch, False)


@on_each_path
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("hidden", "proj_size", "batch", "steps"), [(2, 1, 1, 1), (33, 7, 9, 6), (300, 130, 140, 17)]
)
def test_a_projection_of_an_awkward_size_matches_the_reference(
    gpu_path, dtype, hidden, proj_size, batch, steps
):
    options = {"proj_size": proj_size, "device": "cuda", "dtype": dtype}
    layer = build("lstm", 13, hidden, 2, True, recurrent_dropout=0.25, **options)
    assert_matches(
        layer, steps, batch, lengths=ragged(steps, batch), resets=resets_for(steps, batch, "cuda")
    )
    for has_state in False, True:
        assert_matches(build("lstm", 13, hidden, 3, bias=False, **options), steps, batch, has_state)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_projection_in_full_precision_goes_step_by_step(dtype):
    layer = build("lstm", 5, 32, proj_size=16, device="cuda", dtype=dtype)
    with tf32(False):
        assert_matches(layer, 4, 3, lengths=[4, 0, 2], resets=resets_for(4, 3, "cuda"))
    assert _paths.last_taken("forward") == _paths.last_taken("backward") == "stepwise"


@on_each_path
@pytest.mark.parametrize("packed", [False, True])
def test_a_projection_gives_pytorchs_results_on_the_kernels(gpu_path, packed, kernel_calls):
    options = {"proj_size": 3, "bidirectional": True, "dropout": 1.0, "device": "cuda"}
    layers, found = twins(LSTM, nn.LSTM, 4, 6, 2, **options), []
    input, *state = sources = make_arguments(layers[0])
    for layer in layers:
        layer.dropout = 0.0 if packed else 1.0
        layer.to("cpu" if type(layer) is nn.LSTM else "cuda")
        own = [each.to(layer.weight_hh_l0.device) for each in (input, *state)]
        results = call(layer, pack(own[0]) if packed else own[0], *own[1:])
        found.append(with_gradients(results, [*sources, *layer.parameters()]))
    assert_same(*found)
    assert kernel_calls == ["LSTM"]


@on_each_path
def test_a_projection_under_autocast_repeats_and_never_waits(gpu_path):
    layer = build("lstm", 16, 200, 2, proj_size=48, device="cuda")
    assert_matches(layer, 9, 20, autocast=torch.bfloat16)
    input, resets = make_inputs(layer, 9, 20)[0], resets_for(9, 20, "cuda")
    first, second = (with_gradients(call(layer, input), [input, *layer.parameters()]) for _ in "12")
    assert all(map(torch.equal, first, second))
    with torch.no_grad():
        assert torch.equal(layer(input)[0], first[0])
    assert_host_does_not_wait(lambda: layer(input, resets=resets))
