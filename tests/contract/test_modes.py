"""Every operator works in PyTorch's modes, in threads, in any stream and in a CUDA graph."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from ..cuda import assert_host_does_not_wait, capture
from .calls import assert_same, bind, call, draw, every
from .operators import OPERATORS


def overwrite(tensors, values):
    for key, tensor in tensors.items():
        tensor.copy_(values[key])


@every()
def test_deterministic_mode_changes_nothing(operator, device):
    tensors = draw(operator, device)
    expected = call(operator, tensors)
    torch.use_deterministic_algorithms(True)  # It also fills every new tensor with NaN.
    try:
        assert_same(call(operator, tensors), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@every()
def test_inference_mode_changes_nothing(operator, device):
    tensors = draw(operator, device)
    expected, step = call(operator, tensors), bind(operator, tensors)
    with torch.inference_mode():
        made_inside = bind(operator, {key: tensor.clone() for key, tensor in tensors.items()})
        results = [step(), made_inside()]
    with torch.no_grad():
        results.append(made_inside())
    for found in results:
        assert found
        assert_same(found, {name: expected[name] for name in found})


@every()
def test_threads_get_their_own_results(operator, device):
    """Two threads share each module. On a GPU, each thread has a stream of its own."""
    steps = [bind(operator, draw(operator, device, batch)) for batch in (3, 6)] * 2
    expected = [{name: result.cpu() for name, result in step().items()} for step in steps]
    start = threading.Barrier(len(steps))

    def repeat(step, expected):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            results = [step() for _ in range(20)]
            assert_same(
                {name: torch.stack([each[name] for each in results]) for name in expected},
                {name: torch.stack([expected[name]] * len(results)) for name in expected},
            )

    with ThreadPoolExecutor(len(steps)) as pool:
        list(pool.map(repeat, steps, expected))


def call_in_forked_children():
    torch.set_num_threads(2)
    for operator in OPERATORS:
        tensors = draw(operator, "cpu", 64)
        with torch.no_grad():  # PyTorch itself refuses a backward pass after a fork.
            expected = call(operator, tensors)
            assert_same(expected, expected)  # Or each child would spend seconds on its imports.

            def again(operator=operator, tensors=tensors, expected=expected):
                assert torch.ones(1 << 20).sum() == 1 << 20
                assert_same(call(operator, tensors), expected)

            torch.ones(1 << 20).sum()  # The parent has used its threads.
            child = multiprocessing.get_context("fork").Process(target=again, daemon=True)
            child.start()
            child.join(60)
        assert child.exitcode == 0, operator.name


def test_every_operator_works_in_a_forked_child():
    """In a process of its own, since this one may have used CUDA."""
    code = f"import {__name__} as modes; modes.call_in_forked_children()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.gpu
@every()
def test_it_works_as_a_threads_first_cuda_call(operator):
    step = bind(operator, draw(operator, "cuda"))
    expected = step()
    step()  # The allocator now has blocks to spare, so the thread needs no cudaMalloc.
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(step).result(), expected)


@pytest.mark.gpu
@every()
def test_it_runs_in_the_current_stream(operator):
    tensors, late = draw(operator, "cuda"), draw(operator, "cuda")
    expected, step = call(operator, late), bind(operator, tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()  # A stream's first allocations may wait.
        torch.cuda._sleep(1 << 25)
        overwrite(tensors, late)
        assert_same(step(), expected)


@pytest.mark.gpu
@every()
def test_a_cuda_graph_replays_on_new_data(operator):
    tensors = draw(operator, "cuda")
    step = bind(operator, tensors)  # It keeps alive the weights that the graph reads.
    graph, captured = capture(step)
    for _ in range(2):
        values = draw(operator, "cuda")
        overwrite(tensors, values)
        graph.replay()
        assert_same(captured, call(operator, values))


@pytest.mark.gpu
@every()
def test_the_host_never_waits(operator):
    assert_host_does_not_wait(bind(operator, draw(operator, "cuda")))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
@every()
def test_it_runs_on_its_tensors_device_and_not_the_current_one(operator):
    tensors = draw(operator, "cuda:0")
    moved = {key: tensor.to("cuda:1") for key, tensor in tensors.items()}
    assert_same(call(operator, moved), call(operator, tensors))
