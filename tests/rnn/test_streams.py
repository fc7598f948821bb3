"""Persistent kernels beside other work, and two directions side by side."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from highway_ext.rnn import _paths

from ..cuda import capture, finish
from .harness import assert_identical, make_inputs, make_lstm, results_and_gradients

pytestmark = pytest.mark.gpu


def training_step(hidden, batch, steps=40, **options):
    lstm = make_lstm(16, hidden, 2, device="cuda", dtype=torch.float16, **options)
    input, hx = make_inputs(lstm, steps, batch)
    output, state = lstm(input, hx)
    cotangents = [torch.randn_like(result) for result in (output, *state)]

    def step():
        found = results_and_gradients(lambda m, x, s: m(x, s), lstm, input, hx, cotangents)
        # A graph that lived on would tie the parameters to this stream, and spoil a capture.
        return {name: value.detach() for name, value in found.items()}

    return step


def test_a_layer_ends_beside_a_stream_that_fills_the_card(gpu_path):
    step, matrix = training_step(512, 512), torch.randn(4096, 4096, device="cuda").half()
    expected, busy = step(), torch.cuda.Stream()
    torch.cuda.synchronize()
    results = []
    for _ in range(5):
        with torch.cuda.stream(busy):
            torch.cuda._sleep(1 << 22)  # It holds one multiprocessor for a long time.
            for _ in range(20):
                matrix @ matrix
        results.append(step())
    finish(busy, torch.cuda.current_stream())
    for result in results:
        assert_identical(result, expected)


def test_two_layers_that_each_need_the_whole_card_end_on_two_streams(gpu_path):
    streams, steps, expected = [torch.cuda.Stream(), torch.cuda.Stream()], [], []
    for stream in streams:
        with torch.cuda.stream(stream):
            steps.append(training_step(512, 512))
            expected.append(steps[-1]())
    results = []
    for index in [0, 1] * 4:
        with torch.cuda.stream(streams[index]):
            if len(results) < 2:
                torch.cuda._sleep(1 << 27)  # Both queues fill before either starts.
            results.append((steps[index](), expected[index]))
    finish(*streams)
    for pair in results:
        assert_identical(*pair)


@pytest.mark.parametrize(("hidden", "batch"), [(512, 512), (1536, 64)])
def test_two_graphs_that_are_replayed_at_once_give_their_own_bits(hidden, batch):
    jobs = []
    for stream in torch.cuda.Stream(), torch.cuda.Stream():
        step, graph = training_step(hidden, batch), torch.cuda.CUDAGraph()
        expected = step()
        with torch.cuda.graph(graph):  # Both are captured in PyTorch's one stream for that.
            jobs.append((stream, graph, step(), expected, step))
    for stream, graph, *_ in jobs * 20:
        with torch.cuda.stream(stream):
            graph.replay()
    finish(jobs[0][0], jobs[1][0])
    for _, _, found, expected, _ in jobs:
        assert_identical(found, expected)


IN_A_PART_OF_THE_CARD = """
import pytest, torch
from torch.cuda.green_contexts import GreenContext
from highway_ext.rnn import _paths
from tests.rnn.harness import assert_matches_reference, make_inputs, make_lstm

torch.zeros(1, device="cuda")
context = GreenContext.create(num_sms=16, device_id=0)
with torch.cuda.stream(context.Stream()):
    for hidden, batch in (1024, 8), (512, 512), (512, 8):
        lstm = make_lstm(8, hidden, device="cuda", dtype=torch.float16)
        assert_matches_reference(lstm, *make_inputs(lstm, 5, batch))
        if hidden == 1024:
            assert _paths.last_taken("forward") == "stepwise"
            with _paths.force("grid"), pytest.raises(RuntimeError, match="launching a kernel"):
                lstm(*make_inputs(lstm, 5, batch))
"""


def test_another_path_takes_over_in_a_context_with_too_few_multiprocessors():
    green = pytest.importorskip("torch.cuda.green_contexts")
    if not hasattr(green.GreenContext, "Stream") or _paths.plan(1024, 8, torch.half).replicas == 0:
        pytest.skip("needs green contexts, and a card on which hidden size 1024 is persistent")
    command, root = [sys.executable, "-c", IN_A_PART_OF_THE_CARD], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=40)
    assert done.returncode == 0, done.stderr
    assert "no room for a persistent kernel" in done.stderr


@pytest.mark.parametrize("hidden", [40, 600])
def test_directions_side_by_side_give_the_bits_of_one_after_the_other(hidden):
    step = training_step(hidden, 5, direction="bidirectional")
    together = step()
    graph, replayed = capture(step)
    graph.replay()
    with _paths.force_in_turn():
        assert_identical(together, step())
    assert_identical(replayed, together)
