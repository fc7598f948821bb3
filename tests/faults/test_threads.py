"""inject and detected belong to their thread, and to the backward passes that it starts."""

import copy
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from highway_ext import instrument, quantize_model
from highway_ext.faults import Fault, add_checksums, detected, inject
from tests.conv.reference import assert_same_bits

from .test_inject import anatomy, by_hand, on_call, thrice

pytestmark = pytest.mark.filterwarnings(
    "ignore:inject.*only inside", "error:instrument", "error:quantize"
)

KINDS = {
    "plain": lambda model, images: model,
    "instrumented": lambda model, images: instrument(model),
    "checksums": lambda model, images: add_checksums(model),
    "int8": lambda model, images: quantize_model(model, [images]),
}


@pytest.fixture
def workers():
    """Two functions, each of which runs a call on a thread of its own and waits for it."""
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        yield [lambda *call, pool=pool: pool.submit(*call).result(60) for pool in (first, second)]


def built(kind, device="cpu"):
    """Its chains are long, so our bits differ from PyTorch's."""
    convolution = nn.Conv2d(
        32, 8, 3, padding=1, padding_mode="zeros" if kind == "int8" else "reflect"
    )
    model = nn.Sequential(convolution, nn.ReLU(), nn.Flatten(), nn.Linear(128, 4))
    images = torch.randn(2, 32, 4, 4).to(device)
    return KINDS[kind](model.to(device).eval().requires_grad_(False), images), images


def faults_in(channel):
    return [
        Fault("0", "input", (channel, 1, 1), value=50),
        Fault("3", "weight", (channel, 0), bits=6),
    ]


def alone(model, images, channel):
    with inject(model, faults_in(channel)):
        return model(images)


@pytest.mark.parametrize("kind", KINDS)
def test_each_thread_sees_its_own_faults_as_blocks_begin_and_end(device, workers, kind):
    model, images = built(kind, device)
    clean, faulty = model(images), [alone(model, images, n) for n in range(2)]
    assert not any(torch.equal(*pair) for pair in itertools.combinations([clean, *faulty], 2))
    before = anatomy(model)
    for order in set(itertools.permutations([0, 0, 1, 1])):
        blocks = {}
        for n in order:
            if n in blocks:
                workers[n](blocks.pop(n).close)
            else:
                blocks[n] = ExitStack()
                workers[n](blocks[n].enter_context, inject(model, faults_in(n)))
            for other, worker in enumerate(workers):
                assert_same_bits(worker(model, images), faulty[other] if other in blocks else clean)
            assert_same_bits(model(images), clean)
            assert [type(m) for m in model.modules()] == [kind for kind, _ in before]
        assert anatomy(model) == before


@pytest.mark.parametrize("kind", KINDS)
def test_threads_that_race_get_what_they_get_alone(kind):
    model, images = built(kind)
    jobs = [lambda: model(images), *(lambda n=n: alone(model, images, n) for n in range(3))]
    expected, before, interval = [job() for job in jobs], anatomy(model), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda job: job(), jobs * 30))
    finally:
        sys.setswitchinterval(interval)
    assert_same_bits(torch.stack(found), torch.stack(expected * 30))
    assert anatomy(model) == before


def test_threads_count_their_own_calls():
    barrier, (model, input) = threading.Barrier(2, timeout=60), thrice()
    model.wrap = lambda layer, x: (barrier.wait(), layer(x))[1]

    def run(call):
        with inject(model, on_call(call)):
            return model(input)

    with ThreadPoolExecutor(2) as pool:
        for call, found in enumerate(pool.map(run, range(2))):
            assert_same_bits(found, by_hand(model, input, [on_call(call)]))


def test_a_block_may_end_on_another_thread(workers):
    model, images = built("plain")
    clean, before, stack = model(images), anatomy(model), ExitStack()
    workers[0](stack.enter_context, inject(model, faults_in(0)))
    stack.close()
    assert_same_bits(workers[0](model, images), clean)
    assert anatomy(model) == before and torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("kind", ["plain", "instrumented"])
@pytest.mark.usefixtures("fresh_compiler")
def test_another_thread_compiles_traces_and_copies_as_if_there_were_no_block(workers, kind):
    model, images = built(kind)
    clean, ours = model(images), instrument(model)(images)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same_bits(compiled(images), clean)
    workers[0]((stack := ExitStack()).enter_context, inject(model, faults_in(0)))
    for run in compiled, torch.fx.symbolic_trace(model), copy.deepcopy(model):
        assert_same_bits(run(images), clean)
    assert_same_bits(instrument(model)(images), ours)
    assert_same_bits(model[3](torch.eye(128).to_sparse()), model[3].weight.T + model[3].bias)
    workers[0](stack.close)


def test_code_compiled_beside_a_block_does_not_hide_its_faults(workers, fresh_compiler):
    model, images = built("instrumented")
    clean, faulty = model(images), alone(model, images, 0)
    compiled = torch.compile(model, backend="eager")
    with inject(model, faults_in(0)):
        for _ in range(2):
            assert_same_bits(workers[0](compiled, images), clean)
            assert_same_bits(compiled(images), faulty)


@pytest.mark.parametrize("make", [lambda: nn.Conv2d(2, 2, 1), lambda: nn.Linear(2, 2)])
def test_a_plain_layer_may_be_parametrized_and_have_a_forward_of_its_own(make):
    layer, input = parametrizations.weight_norm(make()), torch.randn(1, 2, 2, 2)
    fault = Fault("", "accumulator", (1, 0, 1), bits=31, step=0)
    with inject(twin := instrument(layer), fault):
        expected = twin(input)
    forward = layer.forward
    layer.forward = lambda input: -forward(input)
    with inject(layer, fault):
        assert_same_bits(layer(input=input), -expected)


def gradient(model, input):
    model(input := input.detach().requires_grad_()).square().sum().backward()
    return input.grad


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["plain", "instrumented"])
def test_each_backward_pass_recomputes_with_its_threads_faults(device, workers, kind, reentrant):
    model, input = thrice(device, wrap=lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    if kind == "plain":
        model.layer.__class__ = nn.Conv2d
    faults = [on_call(1)], [Fault("layer", "bias", 0, value=2)], []
    expected = [gradient(lambda x, own=own: by_hand(model, x, own), input) for own in faults]
    stacks = ExitStack(), ExitStack()
    for worker, stack, own in zip(workers, stacks, faults, strict=False):
        worker(stack.enter_context, inject(model, own))
    found = [*(worker(gradient, model, input) for worker in workers), gradient(model, input)]
    for worker, stack in zip(workers, stacks, strict=True):
        worker(stack.close)
    torch.testing.assert_close(found, expected)


def test_backward_stays_on_the_blocks_thread_until_its_last_block_ends(device):
    (model, input), threads = thrice(device), []
    input.register_hook(lambda _: threads.append(threading.get_ident()))
    first, second = ExitStack(), ExitStack()
    for stack in first, second:
        stack.enter_context(inject(model, on_call(0)))
    model(input)
    first.close()
    assert not torch.autograd.is_multithreading_enabled()
    with torch.inference_mode(False):
        model(input).sum().backward()
    second.close()
    assert threads == [threading.get_ident()] and torch.autograd.is_multithreading_enabled()


def test_each_thread_has_its_own_alarms(device, workers):
    model, images = built("checksums", device)
    workers[0](alone, model, images[:1], 0)
    with pytest.raises(ValueError, match="not run yet in this thread"):
        detected(model)
    workers[1](model, images)
    model(images * torch.tensor([1, torch.nan], device=device).view(2, 1, 1, 1))
    assert [worker(detected, model).tolist() for worker in workers] == [[True], [False, False]]
    assert detected(model).tolist() == [False, True]
