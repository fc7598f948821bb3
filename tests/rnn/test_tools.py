"""HighwayLSTM and every drop-in, under the tools of a real training script."""

import copy
import datetime
import pickle
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from ..cuda import assert_host_does_not_wait, capture
from .harness import assert_identical, assert_near
from .kinds import (
    KINDS,
    LENGTHS,
    allowed_for,
    assert_all_near,
    every_kind,
    make,
    make_input,
    pack,
    results,
    run,
)


def loss_of(module, input):
    return module(pack(input))[0].data.float().square().mean()


def gradients_of(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def train(module, inputs):
    """Two steps on the mean loss of the inputs. DDP finds an unused parameter in the second."""
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        (sum(loss_of(module, input) for input in inputs) / len(inputs)).backward()
        optimizer.step()


def train_as_one_of_two(rank, folder):
    address, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", address, timeout, world_size=2, rank=rank)
    modules, inputs = torch.load(folder / "start.pt", weights_only=False)
    for module in modules.values():
        train(nn.parallel.DistributedDataParallel(module), [inputs[rank]])
    torch.save({kind: m.state_dict() for kind, m in modules.items()}, folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


def test_two_processes_under_ddp_train_as_one_does_on_both_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    modules, inputs = {kind: make(kind) for kind in KINDS}, [make_input(), make_input()]
    torch.save((modules, inputs), tmp_path / "start.pt")
    torch.multiprocessing.spawn(train_as_one_of_two, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for kind, module in modules.items():
        train(module, inputs)
        assert_identical(first[kind], second[kind])
        for name, value in module.state_dict().items():
            assert_near(first[kind][name], value, allowed_for(value), f"{kind}'s {name}")


@every_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_same_dropout_masks(device, kind, reentrant):
    module, input, found = make(kind, 0.3, device), make_input(device), []
    for call in loss_of, partial(checkpoint, loss_of, use_reentrant=reentrant):
        module.zero_grad()
        input.grad = None
        torch.manual_seed(2)
        call(module, input).backward()
        found.append(gradients_of(module) | {"input": input.grad})
    assert_identical(*found)


@every_kind
def test_a_grad_scaler_skips_an_overflow_and_then_steps_on_unscaled_gradients(device, kind):
    module, input = make(kind, device=device), make_input(device)
    plain = copy.deepcopy(module)
    loss_of(plain, input).backward()
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-32)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            output = module(pack(input))[0].data
        assert output.dtype == torch.float16
        scaler.scale(output.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    assert_identical(module.state_dict(), plain.state_dict())
    step()
    assert scaler.get_scale() == 2**8
    for stepped, start in zip(module.parameters(), plain.parameters(), strict=True):
        assert stepped.grad.dtype == torch.float32
        scale = start.grad.abs().max()
        assert_near((start - stepped) / scale, start.grad / scale, allowed_for(input.half()))


@every_kind
def test_torch_func_grad_gives_the_parameters_gradients(device, kind):
    module, input = make(kind, device=device), make_input(device).detach()

    def loss(parameters, inputs):
        return torch.func.functional_call(module, parameters, (inputs,))[0].data.square().mean()

    parameters = {name: value.detach() for name, value in module.named_parameters()}
    found = torch.func.grad(loss)(parameters, pack(input))
    loss_of(module, input).backward()
    for name, value in gradients_of(module).items():
        assert_near(found[name], value, allowed_for(value), name)


@every_kind
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"]
)
def test_a_copy_gives_the_same_results_from_parameters_of_its_own(device, kind, duplicate):
    module, input = make(kind, 0.3, device), make_input(device)
    expected = results(module, input)
    twin = duplicate(module)
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    assert_identical(results(twin, input), expected)


@every_kind
def test_it_is_built_and_run_on_the_meta_device_and_then_filled(kind):
    source, input = make(kind, 0.3), make_input()
    expected = results(source, input)
    with torch.device("meta"):
        module = KINDS[kind](0.3)
    packed = pack(input.detach()).to("meta")
    output, _ = module(packed)
    output.data.sum().backward()
    assert output.data.is_meta and output.data.shape == (10, expected["output"].shape[2])
    assert all(p.grad.is_meta and p.grad.shape == p.shape for p in module.parameters())

    for parameter in module.to_empty(device="cpu").parameters():
        nn.init.constant_(parameter, torch.nan)
    module.apply(lambda part: getattr(part, "reset_parameters", lambda: None)())
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    module.load_state_dict(source.state_dict())
    assert_identical(results(module, input), expected)


REPARAMETRIZATIONS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "tanh": lambda holder, name: parametrize.register_parametrization(holder, name, nn.Tanh()),
    "older weight_norm": nn.utils.weight_norm,
    "older spectral_norm": nn.utils.spectral_norm,
    "pruning": partial(prune.l1_unstructured, amount=0.5),
}


@every_kind
@pytest.mark.parametrize("method", REPARAMETRIZATIONS)
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_a_computed_weight_is_computed_anew_for_each_call(kind, method):
    module, input = make(kind).eval(), make_input()
    plain = copy.deepcopy(module)
    key = next(key for key, _ in module.named_parameters() if "weight" in key)
    path, _, name = key.rpartition(".")
    holder = module.get_submodule(path)
    REPARAMETRIZATIONS[method](holder, name)
    module.eval()
    sources = [p for other, p in module.named_parameters() if other not in plain.state_dict()]
    for _ in range(2):
        with torch.no_grad():
            for source in sources:
                source.add_(torch.randn_like(source), alpha=0.1)
        loss = loss_of(module, input)
        for hook in holder._forward_pre_hooks.values():
            hook(holder, ())
        weight = getattr(holder, name)
        plain.get_parameter(key).detach().copy_(weight.detach())
        expected = loss_of(plain, input)
        (chained,) = torch.autograd.grad(expected, plain.get_parameter(key))
        assert torch.equal(loss, expected)
        gradients = (
            torch.autograd.grad(loss, sources),
            torch.autograd.grad(weight, sources, chained),
        )
        for found, wanted in zip(*gradients, strict=True):
            assert_near(found, wanted, allowed_for(found))


class Gradients(TorchDispatchMode):
    """Records which of the input, two weights and two biases each backward pass differentiates."""

    def __init__(self):
        super().__init__()
        self.computed = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.highway_ext.rnn_backward.default:
            self.computed.append(len(result))
        return result


@pytest.mark.parametrize(
    ("kind", "trained", "computed"),
    [
        ("own", "weight_hh_l1", [2]),
        ("own", "bias_ih_l0_reverse", [1]),
        ("augmented", "input_linearity.weight", [1]),
        ("alternating", "layer_1", [4]),
        ("bidirectional", "backward_layer_1", [3]),
        ("flat", "bias", [3]),
        ("stanza", "gate.0", [1]),
    ],
)
def test_frozen_parameters_gradients_are_not_computed(device, kind, trained, computed):
    module, input = make(kind, device=device), make_input(device).detach()
    everything = copy.deepcopy(module)
    loss_of(everything, input).backward()
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(trained in name)
    loss = loss_of(module, input)
    with Gradients() as recorded:
        loss.backward()
    assert recorded.computed == computed
    for name, grad in gradients_of(module).items():
        expected = gradients_of(everything)[name]
        assert torch.equal(grad, expected) if trained in name else grad is None


@every_kind
def test_a_second_derivative_agrees_with_finite_differences(device, kind):
    module, input = make(kind, 0.3, device).double(), make_input(device).double()

    def output_of(input):
        torch.manual_seed(2)
        return module(pack(input))[0].data

    assert torch.autograd.gradgradcheck(output_of, input, fast_mode=True)


@every_kind
@pytest.mark.parametrize("lengths", [[5, 5, 5], LENGTHS], ids=str)
def test_packed_data_may_be_changed_in_place_after_the_call(kind, lengths):
    module, packed = make(kind), pack(make_input().detach(), lengths)
    weight = next(module.parameters())
    (expected,) = torch.autograd.grad(2 * module(packed)[0].data.sum(), weight)
    output = module(packed)[0].data.mul_(2)
    if kind != "stanza":  # Its nn.Linear layers keep their input.
        packed.data.zero_()
    assert torch.equal(torch.autograd.grad(output.sum(), weight)[0], expected)


@every_kind
def test_what_new_memory_holds_reaches_no_result(kind):
    module, input = make(kind, 0.3), make_input()
    expected = results(module, input)
    torch.use_deterministic_algorithms(True)  # It fills every new tensor with NaN.
    try:
        assert_identical(results(module, input), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@every_kind
@pytest.mark.usefixtures("fresh_compiler")
def test_packed_input_is_not_compiled_anew_for_each_length(kind):
    module = make(kind, 0.3)
    compiled = torch.compile(module, backend="aot_eager")
    for steps in range(5, 11):
        input, lengths = torch.randn(steps, 3, 4, requires_grad=True), [2, steps, steps - 2]
        expected = results(module, input, None, partial(run, lengths=lengths))
        # The first call is compiled for its own sizes, and the second for all.
        with torch.compiler.set_stance("fail_on_recompile" if steps > 6 else "default"):
            found = results(module, input, None, lambda _, x, s, n=lengths: run(compiled, x, s, n))
        assert_all_near(found, expected)


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("lengths", [[5, 3, 2], LENGTHS], ids=str)
def test_packed_input_never_makes_the_host_wait_and_can_be_captured(kind, lengths):
    module, packed = make(kind, 0.3, "cuda"), pack(make_input("cuda").detach(), lengths)
    parameters = list(module.parameters())

    def step():
        output = module(packed)[0].data
        return output.detach(), *torch.autograd.grad(output.square().sum(), parameters)

    assert_host_does_not_wait(step)
    module.eval()
    graph, captured = capture(step)
    packed.data.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))
