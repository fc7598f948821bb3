"""LSTM and GRU against PyTorch's classes, and which calls go to the kernels."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from highway_ext import GRU, LSTM, native
from highway_ext.rnn import _call, _choice, _standard

from . import reference
from .harness import assert_identical
from .kinds import LENGTHS, make_input, masks_of_seed_2, pack
from .layers import (
    assert_same,
    call,
    make_arguments,
    make_layer,
    some_resets,
    twins,
    with_gradients,
)

PAIRS = pytest.mark.parametrize(("ours", "theirs"), [(LSTM, nn.LSTM), (GRU, nn.GRU)])


@PAIRS
def test_it_is_built_as_pytorchs_class_is(ours, theirs):
    layer, twin = twins(ours, theirs, 4, 6, 2, False, True, 0.5, True, dtype=torch.float64)
    assert isinstance(layer, theirs) and repr(layer) == repr(twin)
    assert_identical(layer.state_dict(), twin.state_dict())
    assert vars(layer).keys() - vars(twin).keys() == {"recurrent_dropout"}
    assert layer.all_weights[3][1] is layer.weight_hh_l1_reverse
    assert repr(ours(4, 6, recurrent_dropout=0.5)).endswith("(4, 6, recurrent_dropout=0.5)")
    assert list(inspect.signature(layer.forward).parameters)[:2] == ["input", "hx"]


@pytest.mark.parametrize("kind", [LSTM, GRU])
@pytest.mark.parametrize(("value", "error"), [(1.5, ValueError), ("0.1", TypeError)])
def test_a_bad_recurrent_dropout_is_refused_even_if_it_is_set_later(kind, value, error):
    message = re.escape(f"{kind.__name__}: recurrent_dropout is {value!r}, but a")
    with pytest.raises(error, match=message):
        kind(4, 6, recurrent_dropout=value)
    layer = kind(4, 6)
    layer.recurrent_dropout = value
    with pytest.raises(error, match=message):
        layer(make_input())


@pytest.mark.parametrize("form", ["time-major", "batch-first", "unbatched", "packed"])
@pytest.mark.parametrize("options", [{}, {"bias": False, "bidirectional": True}], ids=str)
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.usefixtures("always_faster")
@PAIRS
def test_the_kernels_give_pytorchs_results_and_gradients(
    device, ours, theirs, form, options, has_state, kernel_calls
):
    options = options | {"batch_first": form == "batch-first", "device": device}
    layers, found = twins(ours, theirs, 4, 6, 2, **options), []
    input, *state = sources = make_arguments(layers[0])
    for layer in layers:
        forms = {"batch-first": input.transpose(0, 1), "unbatched": input[:, 0]}
        given = pack(input) if form == "packed" else forms.get(form, input)
        parts = [
            part[:, 0].contiguous() if form == "unbatched" else part for part in state if has_state
        ]
        found.append(with_gradients(call(layer, given, *parts), [*sources, *layer.parameters()]))
    assert_same(*found)
    assert len(kernel_calls) == 1


@pytest.mark.parametrize("form", ["time-major", "batch-first", "unbatched", "packed"])
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [(LSTM, nn.LSTM, {}), (LSTM, nn.LSTM, {"proj_size": 3}), (GRU, nn.GRU, {})],
)
def test_a_call_left_to_pytorch_gets_its_very_bits_without_its_python(
    device, ours, theirs, options, form, has_state, training, kernel_calls, monkeypatch
):
    options = options | {
        "batch_first": form != "time-major",
        "bidirectional": True,
        "device": device,
    }
    options["dropout"] = 0.5 if device == "cpu" else 0  # cuDNN's has a generator of its own.
    layers, found = twins(ours, theirs, 4, 6, 2, dtype=torch.float64, **options), []
    input, *state = sources = make_arguments(layers[0])
    forms = {"batch-first": input.transpose(0, 1), "unbatched": input[:, 0]}
    parts = [part[:, 0].contiguous() if form == "unbatched" else part for part in state]
    monkeypatch.setattr(_standard, "_pytorchs_forward", None)
    for layer in layers:
        given = pack(input) if form == "packed" else forms.get(form, input)
        torch.manual_seed(2)
        results = call(layer.train(training), given, *parts[: 2 * has_state])
        differentiated = [*sources, *layer.parameters()]
        found.append(with_gradients(results, differentiated) if training else results)
    for actual, expected in zip(*found, strict=True):
        assert torch.equal(actual, expected) and actual.stride() == expected.stride()
    assert not kernel_calls


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.ones(5, 3, 2),),
        (torch.ones(4),),
        (torch.ones(0, 3, 4),),
        (torch.ones(5, 3, 4).double(),),
        (torch.ones(5, 3, 4).long(),),
        (torch.ones(5, 3, 4), torch.ones(1, 3, 6)),
        (torch.ones(5, 3, 4), (torch.ones(1, 2, 6),) * 2),
        (torch.ones(5, 3, 4), (torch.ones(1, 3, 6).half(),) * 2),
        (torch.ones(5, 4), (torch.ones(1, 1, 6),) * 2),
        ([1.0],),
    ],
)
@pytest.mark.parametrize("is_faster", [False, True])
def test_a_bad_plain_call_gets_pytorchs_own_error(arguments, is_faster, monkeypatch):
    choose = _choice.is_faster
    monkeypatch.setattr(_choice, "is_faster", lambda *given: choose(*given) and is_faster)
    errors = []
    for layer in twins(LSTM, nn.LSTM, 4, 6):
        with pytest.raises((RuntimeError, ValueError, IndexError, AttributeError)) as caught:
            layer(*arguments)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


class Marked(torch.Tensor):
    pass


PYTORCHS = {
    "proj_size": ({"proj_size": 3}, lambda layer, input: call(layer, input)),
    "no rows": ({}, lambda layer, input: call(layer, input[:, :0])),
    "a subclass of Tensor": ({}, lambda layer, input: call(layer, input.as_subclass(Marked))),
    "a stacked hx": ({}, lambda layer, input: [layer(input[0], torch.ones(2, 1, 6))[0]]),
    "complex": ({"dtype": torch.cfloat}, lambda layer, input: call(layer, input.cfloat())),
    "torch.func": ({}, lambda layer, x: [torch.func.grad(lambda y: layer(y)[0].sum())(x)]),
    "forward mode": (
        {"dtype": torch.float64},
        lambda layer, x: torch.func.jvp(lambda y: layer(y)[0], (x.double(),), (x.double(),)),
    ),
}


@pytest.mark.parametrize("case", PYTORCHS)
@pytest.mark.usefixtures("always_faster")
@pytest.mark.filterwarnings("ignore")
def test_what_the_kernels_cannot_do_gets_pytorchs_very_bits(case, kernel_calls):
    (options, run), input = PYTORCHS[case], make_input().detach()
    found, expected = (run(layer, input) for layer in twins(LSTM, nn.LSTM, 4, 6, **options))
    assert all(map(torch.equal, found, expected)) and not kernel_calls


@PAIRS
def test_another_device_is_left_to_pytorch(ours, theirs, kernel_calls):
    output = ours(4, 6, device="meta")(make_input("meta"))[0]
    assert output.is_meta and output.shape == (5, 3, 6) and not kernel_calls


def test_pytorchs_own_samples_pass(device):
    """They run apart, since importing them changes torch's settings for the whole process."""
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "tests.rnn.samples", device]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["lstm both ways", "gru both ways"])
def test_recurrent_dropout_masks_what_the_recurrent_weights_read(device, name):
    layer = make_layer(name, device, recurrent_dropout=0.4)
    input, *state = make_arguments(layer)
    (masks,) = masks_of_seed_2(0.4, device, (4, 3, 6))
    torch.manual_seed(2)
    found = call(layer, input, *state, lengths=LENGTHS)
    layer.direction, layer.mask_output = "bidirectional", False
    cell = reference.gru_cell if isinstance(layer, GRU) else reference.cell
    output, final = reference.stack(layer, input, (state[0], state[-1]), LENGTHS, masks, cell)
    sources = [input, *state, *layer.parameters()]
    expected = [output, *final[: len(state)]]
    assert_same(with_gradients(found, sources), with_gradients(expected, sources))
    assert not torch.equal(layer(input)[0], layer(input)[0])
    assert torch.equal(layer.eval()(input)[0], layer(input)[0])


@pytest.mark.parametrize("name", ["lstm", "projected", "gru"])
@pytest.mark.parametrize("options", [{}, {"lengths": LENGTHS}], ids=str)
@pytest.mark.usefixtures("always_faster")
def test_dropout_falls_between_layers_in_training_only(name, options):
    layer, input = make_layer(name, dropout=1.0), make_input()
    assert torch.equal(layer(input, **options)[0], layer(2 * input, **options)[0])
    assert not torch.equal(layer.eval()(input, **options)[0], layer(2 * input, **options)[0])


USUAL = {"is_gru": False, "hidden": 256, "batch": 32, "steps": 128, "dtype": torch.float16}
USUAL |= {
    "trains": True,
    "is_ragged": False,
    "has_projection": False,
    "tf32": True,
}
SERVED = {"trains": False}
STRICT = {"dtype": torch.float32, "tf32": False}
LONG_GRU = SERVED | STRICT | {"is_gru": True, "hidden": 100, "batch": 1, "steps": 1024}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"is_gru": True}, True),
        ({"dtype": torch.float32}, True),
        (STRICT, True),
        (STRICT | {"hidden": 64}, True),
        ({"dtype": torch.float64}, False),
        ({"hidden": 2048, "batch": 100}, True),
        ({"hidden": 2048, "batch": 256}, True),
        ({"hidden": 2048, "batch": 256, "is_ragged": True}, False),
        ({"hidden": 2048, "batch": 256, "has_projection": True}, False),
        ({"hidden": 2048, "batch": 1024}, True),
        ({"hidden": 3072, "batch": 1024}, False),
        ({"hidden": 3072, "batch": 1024, "dtype": torch.bfloat16}, True),
        ({"hidden": 768, "batch": 1024}, True),
        ({"hidden": 768, "batch": 1024, "is_ragged": True}, False),
        (SERVED, True),
        (SERVED | {"hidden": 64, "batch": 1}, True),
        (LONG_GRU, False),
        (LONG_GRU | {"is_gru": False}, True),
        (LONG_GRU | {"hidden": 96}, True),
        (LONG_GRU | {"hidden": 129}, True),
        (LONG_GRU | {"batch": 200}, True),
        (LONG_GRU | {"steps": 64}, True),
        (LONG_GRU | {"trains": True}, True),
        (LONG_GRU | {"is_ragged": True}, True),
        (LONG_GRU | {"tf32": True}, True),
        (SERVED | {"hidden": 128, "batch": 1024}, True),
        (SERVED | {"hidden": 1024, "batch": 16}, True),
        (SERVED | {"hidden": 2048, "batch": 1024}, True),
    ],
    ids=str,
)
def test_a_gpu_keeps_cudnn_where_the_kernels_were_measured_to_lose(changes, expected):
    assert native._rnn_is_faster_on_gpu(**USUAL | changes) == expected


@pytest.mark.parametrize(
    ("hidden", "steps", "lengths", "options", "expected"),
    [
        (6, 1, None, {}, ["LSTM", "GRU"]),
        (6, 70, None, {}, ["GRU"]),
        (6, 70, [70, 70], {}, ["GRU"]),
        (6, 70, [70, 3], {}, ["LSTM", "GRU"]),
        (6, 70, None, {"lengths": [70, 3]}, ["LSTM", "GRU"]),
        (6, 70, None, {"resets": torch.ones(70, 2, dtype=torch.bool)}, ["LSTM", "GRU"]),
        (256, 3, None, {}, ["LSTM"]),
        (6, 11, [11, 2], {}, []),
        (512, 12, [12, 2], {}, []),
    ],
)
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_cpu_keeps_pytorchs_code_where_the_kernels_gain_nothing(
    hidden, steps, lengths, options, expected, kernel_calls
):
    input = torch.randn(steps, 2, 4)
    for kind in LSTM, GRU:
        kind(4, hidden)(input if lengths is None else pack(input, lengths), **options)
    assert kernel_calls == expected


def test_on_the_cpu_a_projected_lstm_with_resets_is_packed_only_without_gradients(monkeypatch):
    layer, input, resets = make_layer("projected"), make_input(), some_resets()
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(_call, "run_in_steps", None)
        expected = call(layer, input, lengths=LENGTHS, resets=resets)
    monkeypatch.setattr(_call, "run_on_torch", None)
    assert_same(call(layer, input, lengths=LENGTHS, resets=resets), expected)
