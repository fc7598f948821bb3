"""The drop-in for Stanza's HighwayLSTM."""

import re

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from highway_ext.compat.stanza import HighwayLSTM

from ..cuda import assert_host_does_not_wait
from . import reference
from .harness import assert_identical
from .kinds import (
    HIDDEN,
    LENGTHS,
    SIZES,
    assert_matches,
    make,
    make_input,
    make_state,
    masks_of_seed_2,
    on_paths_without_tf32,
    pack,
    randomised,
    results,
    run,
)


def formula(masks=None):
    return lambda m, x, s: reference.stanza(m, x, s, x.new_tensor(LENGTHS), masks)


@pytest.mark.parametrize("rec_dropout", [0, 0.3])
@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"bidirectional": True, "highway_func": torch.tanh}], ids=len
)
@on_paths_without_tf32
def test_it_matches_the_reference(everywhere, rec_dropout, options):
    module = randomised(HighwayLSTM(*SIZES, 2, rec_dropout=rec_dropout, **options)).to(everywhere)
    entries = 2 * module.num_directions
    (masks,) = masks_of_seed_2(rec_dropout, everywhere, (entries, 3, HIDDEN))
    assert_matches(formula(masks), module, make_input(everywhere), make_state(entries, everywhere))


def test_eval_mode_has_no_dropout(device):
    assert_matches(formula(), make("stanza", 0.5, device).eval(), make_input(device))


def test_dropout_feeds_all_three_terms_of_each_layer_but_the_first():
    module, input = randomised(HighwayLSTM(*SIZES, 2, dropout=1)), make_input()
    (output, (h_n, _)), (other, (other_h_n, _)) = run(module, input), run(module, -input)
    assert torch.equal(output, other) and output[0].all()
    assert not torch.equal(h_n[0], other_h_n[0])


@pytest.mark.parametrize("lengths", [[5, 3, 2], [2, 5, 2], [5, 5, 5]], ids=str)
@pytest.mark.parametrize(("batch_first", "pad"), [(False, False), (False, True), (True, True)])
def test_padded_input_equals_packed_input(device, lengths, batch_first, pad):
    module, input, hx = make("stanza", device=device), make_input(device), make_state(4, device)
    order = torch.tensor(lengths).argsort(descending=True, stable=True)

    def run_packed(module, input, hx):
        packed = pack(input[:, order], sorted(lengths, reverse=True))
        if lengths != sorted(lengths, reverse=True):
            indices = order.to(device), order.argsort().to(device)
            packed = type(packed)(*packed[:2], *indices)
        output, state = module(packed, lengths, hx)
        return pad_packed_sequence(output)[0], state

    def run_padded(module, input, hx):
        longer = torch.cat([input, torch.full_like(input[:2], torch.nan)])
        output, state = module(longer.transpose(0, 1) if batch_first else longer, lengths, hx)
        if not pad:
            return pad_packed_sequence(output)[0], state
        return output.transpose(0, 1) if batch_first else output, state

    expected = results(module, input, hx, run_packed)
    module.batch_first, module.pad = batch_first, pad
    assert_identical(results(module, input, hx, run_padded), expected)


@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor, torch.IntTensor])
def test_every_form_of_seqlens_gives_the_same_result(form):
    module, input = make("stanza"), make_input()
    assert torch.equal(module(input, form(LENGTHS))[0].data, module(input, LENGTHS)[0].data)


def test_highway_func_sees_the_packed_tokens_alone():
    seen = []
    module = HighwayLSTM(*SIZES, highway_func=lambda tokens: seen.append(tokens.shape) or tokens)
    module(make_input(), LENGTHS)
    assert seen == [(sum(LENGTHS), HIDDEN)]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("rec_dropout", "patterns"),
    [(0, ["{}_l0", "{}_l0_reverse"]), (0.1, ["cells.0.{}", "cells.1.{}"])],
)
def test_parameters_have_stanzas_names(bias, rec_dropout, patterns):
    module = HighwayLSTM(*SIZES, 2, bias, bidirectional=True, rec_dropout=rec_dropout)
    names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"][: 4 if bias else 2]
    expected = [f"lstm.{n}.lstm.{p.format(s)}" for n in (0, 1) for p in patterns for s in names]
    for part in "highway", "gate":
        expected += [f"{part}.{n}.{name}" for n in (0, 1) for name in ("weight", "bias")]
    assert list(dict(module.named_parameters())) == list(module.state_dict()) == expected


@pytest.mark.parametrize("rec_dropout", [0, 0.1])
def test_it_starts_as_nn_lstm_does_with_zero_biases_on_the_highway(rec_dropout):
    torch.manual_seed(1)
    module = HighwayLSTM(*SIZES, bidirectional=True, rec_dropout=rec_dropout)
    torch.manual_seed(1)
    plain = torch.nn.LSTM(*SIZES, bidirectional=True)
    for ours, theirs in zip(module.lstm.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours, theirs)
    assert not module.gate[0].bias.any() and not module.highway[0].bias.any()


def test_bad_arguments_are_refused():
    module, input = make("stanza"), make_input()
    for call, kind, message in [
        (lambda: HighwayLSTM(*SIZES, rec_dropout=2), ValueError, "rec_dropout is 2"),
        (lambda: HighwayLSTM(*SIZES, highway_func="tanh"), TypeError, "highway_func is 'tanh'"),
        (lambda: module(input), TypeError, "seqlens is None, but a list or a tensor"),
        (lambda: module(input, [2, 0, 3]), ValueError, "seqlens is [2, 0, 3], but at least one"),
        (lambda: module(input, [2, 6, 3]), ValueError, "[1] is 6, but the input has 5 steps"),
        (lambda: module(input, [2, 3]), ValueError, "shape [2], but the input has 3 rows"),
        (lambda: module(input, torch.tensor(LENGTHS).to("meta")), ValueError, "but the CPU"),
        (lambda: module(input[0], [3]), ValueError, "shape is [3, 4], but a 3-D tensor"),
        (lambda: module(input[..., :3], LENGTHS), ValueError, "input has 3 features"),
        (lambda: module(input, LENGTHS, make_state(2)), ValueError, "but [4, 3, 6] is expected"),
        (lambda: module(pack_sequence([input[0]]), None, input), TypeError, "a pair of tensors"),
    ]:
        with pytest.raises(kind, match="HighwayLSTM: .*" + re.escape(message)):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[5, 3, 2], [2, 5, 3]], ids=str)
def test_padded_input_does_not_make_the_host_wait(lengths):
    module, input = make("stanza", 0.1, "cuda"), make_input("cuda")
    module.pad = True
    assert_host_does_not_wait(lambda: module(input, lengths)[0].sum().backward())
