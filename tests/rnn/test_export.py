"""torch.export, and torch.compile with lengths that change."""

import io

import pytest
import torch
from torch.export import Dim

from .harness import assert_identical, make_inputs, make_lstm, ragged, results_and_gradients
from .kinds import assert_all_near, make, make_input, pack


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_gives_results_and_gradients_at_any_size(device, strict):
    lstm = make_lstm(4, 6, 2, direction="bidirectional", recurrent_dropout=0.3, device=device)
    steps, batch = Dim("steps"), Dim("batch")
    shapes = {0: steps, 1: batch}, ({1: batch}, {1: batch}), {0: batch}
    example = *make_inputs(lstm, 5, 3), torch.tensor([2, 5, 3], device=device)
    stored = io.BytesIO()
    torch.export.save(
        torch.export.export(lstm, example, dynamic_shapes=shapes, strict=strict), stored
    )
    stored.seek(0)

    (input, hx), lengths = make_inputs(lstm, 7, 4), torch.tensor(ragged(7, 4), device=device)
    found = []
    for module in lstm, torch.export.load(stored).module():
        torch.manual_seed(2)
        found.append(results_and_gradients(lambda m, x, s: m(x, s, lengths), module, input, hx))
    assert_identical(*found)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_without_gradients_still_has_them(strict):
    lstm, input = make_lstm(4, 6), torch.randn(5, 3, 4)
    with torch.no_grad():
        program = torch.export.export(lstm, (input,), strict=strict).module()
    output, _ = program(input)
    assert torch.equal(output, lstm(input)[0])
    found, expected = (
        torch.autograd.grad(module(input)[0].sum(), list(module.parameters()))
        for module in (program, lstm)
    )
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("kind", ["own", "alternating", "stanza"])
def test_exporting_packed_input_is_refused(kind):
    with pytest.raises(NotImplementedError, match="a PackedSequence cannot be exported"):
        torch.export.export(make(kind), (pack(make_input().detach()),))


@pytest.mark.parametrize("form", [None, list, torch.tensor], ids=["none", "list", "tensor"])
@pytest.mark.usefixtures("fresh_compiler")
def test_padded_input_is_not_compiled_anew_for_each_length(device, form):
    lstm = make_lstm(4, 6, 2, direction="alternating", device=device)
    backend = "inductor" if form is torch.tensor else "aot_eager"
    compiled = torch.compile(lstm, fullgraph=True, backend=backend)
    for steps in range(7, 13):
        input, hx = make_inputs(lstm, steps, 3)
        lengths = form and form([steps - 1, steps, steps - 5 if steps < 11 else 12 - steps])
        expected = results_and_gradients(lambda m, *a, n=lengths: m(*a, n), lstm, input, hx)
        # The first call is compiled for its own sizes, and the second for all.
        with torch.compiler.set_stance("fail_on_recompile" if steps > 8 else "default"):
            found = results_and_gradients(lambda _, *a, n=lengths: compiled(*a, n), lstm, input, hx)
        assert_all_near(found, expected)
