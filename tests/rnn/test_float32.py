"""float32 without TF32, which tensor cores multiply in halves, and the settings for it."""

import pytest
import torch

from highway_ext.compat import allennlp, stanza
from highway_ext.rnn import _operators, _paths

from .cells import CELLS, assert_matches, build, resets_for
from .harness import make_inputs, ragged, tf32
from .kinds import KINDS, make, make_input, run
from .layers import errors_from_float64

pytestmark = pytest.mark.usefixtures("always_faster")

# Ours may be this many times cuDNN's.
MOST_ERROR = 3
WAYS = [("cluster", 0), ("cluster", 1), *(("grid", cut) for cut in range(5)), ("stepwise", None)]


@pytest.fixture(autouse=True)
def no_tf32():
    with tf32(False):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize(("path", "cut"), WAYS)
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("hidden", "batch"), [(70, 3), (200, 90), (330, 17)])
def test_each_way_matches_the_reference(path, cut, cell, hidden, batch):
    for pass_ in _paths.PASSES:
        plans = _paths.plans(hidden, batch, torch.float32, pass_=pass_, path=path, cell=cell)
        wanted = 0 if pass_ == "backward" and (cut == 4 or path == "cluster") else cut
        if not any(wanted in (None, plan.cut) for plan in plans):
            pytest.skip(f"this card has no such plan for hidden size {hidden}")
    layer = build(cell, 5, hidden, recurrent_dropout=0.25, device="cuda")
    with _paths.force(path, cut=cut):
        assert_matches(
            layer, 6, batch, lengths=ragged(6, batch), resets=resets_for(6, batch, "cuda")
        )


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("path", "hidden", "cut"),
    [("cluster", 230, None), ("grid", 150, 3), ("grid", 70, 4)],
)
def test_split_weights_in_shared_memory_and_in_runs_match_the_reference(path, hidden, cut):
    layer = build("highway", 5, hidden, device="cuda")
    with _paths.force(path, cut=cut):
        assert_matches(layer, 3, 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("features", "hidden", "batch", "steps", "layers"),
    [
        pytest.param(200, 100, 750, 4, 1, marks=pytest.mark.sanitize),
        (300, 1100, 70, 5, 2),
        (1500, 1200, 33, 4, 1),
        (530, 260, 301, 70, 1),
    ],
)
def test_large_products_of_awkward_sizes_match_the_reference(
    features, hidden, batch, steps, layers
):
    layer = build("lstm", features, hidden, layers, layers > 1, device="cuda")
    with _paths.force("stepwise"):
        assert_matches(layer, steps, batch)


def assert_as_exact_as_cudnn(layer, input, grad, *state):
    ours, theirs = errors_from_float64(layer, input, grad, *state)
    assert all(a <= MOST_ERROR * b for a, b in zip(ours, theirs, strict=True)), (ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    ("hidden", "batch", "steps"),
    [(64, 8, 50), (256, 32, 100), (512, 300, 40), (1024, 16, 30), (1500, 64, 20)],
)
@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_errors_are_within_three_times_cudnns_at_any_magnitude(
    cell, hidden, batch, steps, magnitude
):
    layer = build(cell, hidden, hidden, 2, device="cuda")
    input = make_inputs(layer, steps, batch)[0]
    assert_as_exact_as_cudnn(layer, input, magnitude * torch.randn_like(input))


@pytest.mark.gpu
def test_a_row_of_tiny_gradients_loses_nothing_beside_large_ones():
    layer = build("lstm", 256, 256, device="cuda")
    input, grad = make_inputs(layer, 64, 32)[0], torch.randn(64, 32, 256, device="cuda")
    scales = 2.0 ** torch.linspace(-90, 90, 32, device="cuda").round()[:, None]
    output = layer(input)[0]
    plain, scaled = (torch.autograd.grad(output, input, g, True)[0] for g in (grad, grad * scales))
    assert (scaled / scales - plain).abs().max() <= 2**-22 * plain.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_inputs_states_and_weights_outside_float16s_range_work(scale):
    layer = build("lstm", 256, 256, device="cuda")
    input, (h_0, c_0) = make_inputs(layer, 64, 32)
    with torch.no_grad():
        layer.weight_ih_l0 /= scale
        layer.weight_hh_l0 /= max(scale, 1)
    assert_as_exact_as_cudnn(layer, input * scale, torch.randn_like(input), h_0 * scale, c_0)


@pytest.mark.gpu
@torch.no_grad()
def test_a_huge_feature_spoils_no_other_and_an_infinite_one_saturates_the_gates():
    layer = build("lstm", 256, 256, device="cuda")
    input = make_inputs(layer, 64, 32)[0].detach()
    plain = layer(input)[0]
    input[..., 7] *= 2.0**30
    layer.weight_ih_l0[:, 7] /= 2.0**30
    assert (layer(input)[0] - plain).abs().max() < 2e-6
    input[5, 3, 0] = -torch.inf
    assert layer(input)[0].isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_drop_in_follows_the_setting_that_its_original_does(kind, dropout, monkeypatch):
    calls, run_operator = [], _operators.run
    monkeypatch.setattr(_operators, "run", lambda call: calls.append(call) or run_operator(call))
    run(make(kind, dropout).eval(), make_input())
    is_nn_lstm = kind == "own" or (kind == "stanza" and not dropout)
    assert {call.follows_matmul for call in calls} == {not is_nn_lstm}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "build_module",
    [lambda: allennlp.AugmentedLstm(4, 256), lambda: stanza.HighwayLSTM(4, 256, rec_dropout=0.1)],
    ids=["allennlp", "stanza"],
)
@torch.no_grad()
def test_only_the_matmul_setting_gives_those_drop_ins_tf32(build_module, monkeypatch):
    if _paths.plan(256, 3, torch.bfloat16).path.name == "stepwise":
        pytest.skip("this card has no TF32")
    module, input = build_module().cuda().eval(), make_input("cuda")
    exact = run(module, input)[0]
    with tf32(True):
        assert torch.equal(run(module, input)[0], exact)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-6 < (run(module, input)[0] - exact).abs().max() < 1e-2
