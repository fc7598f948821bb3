"""The rule that picks a path and cuts a layer up, on described cards. It needs no GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from highway_ext import native
from highway_ext._core.loader import BUILT
from highway_ext.rnn import _paths

from ..cuda import H100_CLUSTERS
from .harness import make_inputs, make_lstm, tf32

pytestmark = pytest.mark.skipif(not BUILT["architectures"], reason="needs a CUDA build")

GATES = {"highway": 5, "lstm": 4, "gru": 3}
CARDS = {
    "H100": ("hopper", 132, 232448, H100_CLUSTERS),
    "a slice of an H100": ("hopper", 14, 232448, [0, 14, 7, 4, 3, 2, 2, 2] + [1] * 7 + [0] * 2),
    "A100": ("ampere", 108, 166912, [0] * 17),
    "RTX 3060": ("ampere", 28, 101376, [0] * 17),
    "T4": ("basic", 40, 65536, [0] * 17),
}


def card(name):
    tier, multiprocessors, shared_bytes, clusters = CARDS[name]
    return native._Device(
        getattr(native._Tier, tier), multiprocessors, shared_bytes, True, clusters
    )


@pytest.mark.parametrize("pass_", _paths.PASSES)
@pytest.mark.parametrize(
    ("name", "hidden", "batch", "dtype", "path"),
    [
        ("H100", 1, 1, torch.float16, "row"),
        ("H100", 64, 1024, torch.float16, "block"),
        ("T4", 50, 32, torch.float32, "row"),
        ("H100", 320, 32, torch.bfloat16, "cluster"),
        ("H100", 512, 512, torch.bfloat16, "bulk"),
        ("H100", 513, 8, torch.float16, "grid"),
        ("H100", 1024, 64, torch.float16, "grid"),
        ("H100", 1024, 256, torch.float16, "bulk"),
        ("H100", 2048, 1, torch.float16, "grid"),
        ("H100", 1280, 1024, torch.float16, "tiled"),
        ("H100", 4097, 2, torch.float16, "tiled"),
        ("H100", 2**24, 1, torch.float16, "stepwise"),
        ("H100", 256, 32, torch.float32, "cluster"),
        ("H100", 512, 64, torch.float32, "grid"),
        ("H100", 64, 8, torch.float64, "stepwise"),
        ("a slice of an H100", 512, 8, torch.float16, "tiled"),
        ("A100", 256, 32, torch.float16, "grid"),
        ("RTX 3060", 512, 32, torch.float16, "grid"),
        ("RTX 3060", 1024, 32, torch.float16, "stepwise"),
        ("T4", 256, 32, torch.float16, "grid"),
        ("T4", 256, 32, torch.bfloat16, "stepwise"),
        ("T4", 256, 32, torch.float32, "stepwise"),
    ],
)
def test_a_layer_takes_the_path_that_suits_the_card(pass_, name, hidden, batch, dtype, path):
    assert _paths.plan(hidden, batch, dtype, pass_=pass_, device=card(name)).path.name == path


@pytest.mark.parametrize(
    ("name", "hidden", "batch", "steps", "path"),
    [
        ("H100", 128, 1, 1, "direct"),
        ("H100", 2048, 1, 1, "direct"),
        ("H100", 640, 32, 1, "direct"),
        ("H100", 256, 8, 3, "direct"),
        ("H100", 256, 8, 4, "cluster"),
        ("H100", 256, 4096, 1, "stepwise"),
        ("T4", 256, 4, 1, "direct"),
    ],
)
def test_a_few_steps_pack_no_weights(name, hidden, batch, steps, path):
    options = {"cell": "lstm", "steps": steps, "device": card(name)}
    assert _paths.plan(hidden, batch, torch.float32, **options).path.name == path


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("pass_", _paths.PASSES)
def test_a_small_layer_takes_one_block_and_no_exchange(name, pass_):
    options = {"pass_": pass_, "device": card(name)}
    for hidden in range(1, 129):
        plans = _paths.plans(hidden, 9, torch.half, path="block", **options)
        assert {(plan.blocks, plan.rows, plan.replicas) for plan in plans} == {(1, 4, 3), (1, 8, 2)}
        assert _paths.plan(hidden, 9, torch.half, **options).path.name != "stepwise"


@pytest.mark.parametrize(("name", "hidden", "batch"), [("A100", 256, 64), ("T4", 256, 32)])
def test_a_direction_leaves_half_of_the_card_to_the_other(name, hidden, batch):
    device = card(name)
    one, both = (
        _paths.plan(hidden, batch, torch.half, device=device, both_ways=b) for b in (False, True)
    )
    assert 2 * both.replicas * both.blocks <= device.multiprocessors < 2 * one.replicas * one.blocks


def test_a_card_without_tensor_cores_goes_step_by_step():
    assert (
        _paths.plan(256, 32, torch.half, device=card("T4"), has_mma=False).path.name == "stepwise"
    )


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("pass_", _paths.PASSES)
def test_float32_without_tf32_is_split_on_any_tensor_cores_that_it_uses(name, pass_):
    options = {"pass_": pass_, "device": card(name)}
    with tf32(False):
        plans = [
            p
            for path in _paths.PATHS
            for p in _paths.plans(200, 32, torch.float32, path=path, **options)
        ]
        best = _paths.plan(200, 32, torch.float32, **options)
    assert (best.path.name == "stepwise") == (name == "T4")
    for plan in plans:
        assert plan.path.name in ("block", "cluster", "grid", "stepwise", "direct")
        assert plan.mma_warps == 0 or (plan.is_split and plan.slices % 2 == 0)


@pytest.mark.parametrize("path", _paths.PATHS)
def test_every_path_can_be_asked_for_by_name(path):
    assert _paths.plan(64, 32, torch.half, path=path, device=card("H100")).path.name == path


@settings(max_examples=300)
@given(
    name=st.sampled_from(["H100", "a slice of an H100"]),
    pass_=st.sampled_from(_paths.PASSES),
    hidden=st.integers(2, 8192),
    share=st.floats(0, 0.99) | st.just(0),
    batch=st.integers(1, 300) | st.integers(1, 60000),
    dtype=st.sampled_from([torch.float16, torch.float32]),
)
def test_tiles_cover_both_products_and_every_split_has_work(
    name, pass_, hidden, share, batch, dtype
):
    device, proj_size = card(name), int(share * hidden)
    options = {"pass_": pass_, "cell": "lstm", "proj_size": proj_size, "device": device}
    plans = _paths.plans(hidden, batch, dtype, path="tiled", **options)
    written = hidden * (1 if pass_ == "forward" else 4)
    sizes = [(hidden, proj_size), (proj_size, written)] if proj_size else [(hidden, written)]
    assert plans
    for plan in plans:
        assert (plan.tiles - 1) * plan.rows < batch <= plan.tiles * plan.rows
        assert plan.shared_bytes <= device.shared_bytes and plan.stages >= 3
        for product, (units, terms) in zip(plan.products, sizes, strict=False):
            assert product.column_tiles * product.units >= units
            assert product.panels * 128 >= terms * dtype.itemsize
            assert (product.splits - 1) * -(-product.panels // product.splits) < product.panels
            assert product.splits <= plan.blocks <= device.multiprocessors


@settings(max_examples=1000)
@given(
    name=st.sampled_from(list(CARDS)),
    path=st.sampled_from(["block", "cluster", "grid", "bulk"]),
    pass_=st.sampled_from(_paths.PASSES),
    hidden=st.integers(1, 600) | st.integers(1, 5000),
    batch=st.integers(1, 1000) | st.integers(1, 2**31 - 1),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    cell=st.sampled_from(list(GATES)),
)
def test_a_plan_covers_the_layer_and_fits_the_card(name, path, pass_, hidden, batch, dtype, cell):
    device = card(name)
    options = {"pass_": pass_, "cell": cell, "device": device}
    candidates = _paths.plans(hidden, batch, dtype, both_ways=True, **options)
    persistent = [plan for plan in candidates if plan.path.name not in ("row", "stepwise", "tiled")]
    for plan in _paths.plans(hidden, batch, dtype, path=path, **options) + persistent:
        assert_covers_and_fits(plan, device, hidden, batch, dtype, cell)


def assert_covers_and_fits(plan, device, hidden, batch, dtype, cell):
    path = plan.path.name
    rows, holders = (64, plan.groups) if path == "bulk" else (plan.rows or 8, plan.mma_warps)
    assert batch <= rows * plan.tiles * plan.replicas * plan.rounds < 2**31
    held = plan.blocks * holders * plan.height * plan.slices * 512
    assert held >= GATES[cell] * hidden**2 * dtype.itemsize
    assert plan.mma_warps <= 8
    assert plan.shared_bytes <= device.shared_bytes
    if path == "cluster":
        assert 2 <= plan.blocks <= 16
    elif path != "block":
        assert plan.tiles <= (2 if path == "bulk" else 4) // plan.groups
        assert plan.replicas * plan.blocks <= device.multiprocessors


@pytest.mark.gpu
def test_a_forced_path_never_falls_back():
    lstm = make_lstm(4, 6, device="cuda", dtype=torch.float64)
    with _paths.force("grid"), pytest.raises(NotImplementedError, match="forced path cannot run"):
        lstm(*make_inputs(lstm, 5, 3))
