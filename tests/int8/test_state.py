"""A layer computes with the state that it shows, however that came to be there."""

import copy
import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call

from highway_ext import Int8Conv2d, int8_conv2d
from highway_ext.int8 import _operators
from highway_ext.int8._prepared import PreparedConv2d

from ..cuda import assert_device_refuses, assert_host_does_not_wait, capture
from .cases import draw
from .reference import assert_same
from .test_errors import raises
from .test_prepared import make_layer


def make(device="cpu", scale=0.02, channels=48):
    """With 48 channels, the weight is too large to be compared with a copy."""
    return Int8Conv2d.from_float(nn.Conv2d(channels, 48, 3), input_scale=scale).to(device)


@pytest.fixture
def x(device):
    return torch.randn(2, 48, 5, 5, device=device)


@pytest.fixture
def preparations(monkeypatch):
    calls, prepare = [], _operators.prepare
    monkeypatch.setattr(_operators, "prepare", lambda *given: calls.append(1) or prepare(*given))
    return calls


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


def in_inference_mode(layer, name, new):
    with torch.inference_mode():
        getattr(layer, name).copy_(new)


EDITS = {
    "in place": lambda layer, name, new: getattr(layer, name).copy_(new),
    "data": lambda layer, name, new: getattr(layer, name).data.copy_(new),
    "new data": lambda layer, name, new: setattr(getattr(layer, name), "data", new.clone()),
    "state dict": lambda layer, name, new: layer.state_dict()[name].data.copy_(new),
    "storage": lambda layer, name, new: (
        getattr(layer, name).untyped_storage().copy_(new.untyped_storage())
    ),
    "inference mode": in_inference_mode,
    "assignment": lambda layer, name, new: setattr(layer, name, new.clone()),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("way", EDITS)
def test_an_edit_shows_in_the_next_call(device, x, way, inference):
    with torch.inference_mode(inference):
        layer = make(device)
        for scale in 0.03, None, 0.01:
            layer(x)
            other = make(device, scale)
            for name, new in other.named_buffers():
                EDITS[way](layer, name, new)
            assert_same(layer(x), other(x))
            assert_same(layer(x), other(x))
            assert layer.calibrated == (scale is not None)


def test_each_buffer_is_watched(device):
    layer, x = make_layer().to(device), draw(torch.uint8, 2, 8, 5, 5).to(device)
    for name, buffer in layer.named_buffers():
        if name != "format":
            before = layer(x, x)
            buffer.data.copy_(buffer * 0.5)
            twin = make_layer()
            twin.load_state_dict(layer.state_dict())
            assert_same(layer(x, x), twin(x.cpu(), x.cpu()), name)
            assert not torch.equal(layer(x, x), before), name


def test_an_unchanged_layer_is_not_prepared_again(device, x, preparations):
    source, edited, loaded = make(device), make(device), make(device)
    edited.weight.neg_()
    edited(x)
    loaded.load_state_dict(source.state_dict())
    layers = (
        source,
        edited,
        loaded,
        copy.deepcopy(source),
        reloaded(make(device)),
        make(device).half(),
    )
    held = [layer.state_dict() for layer in layers]
    preparations.clear()
    for layer in layers * 2:
        layer(x.requires_grad_()).sum().backward()
    assert held and not preparations


@pytest.mark.parametrize("lend", [torch.Tensor.numpy, np.from_dlpack, torch.from_dlpack])
def test_an_array_that_is_kept_may_be_written_at_any_time(lend, preparations):
    layer, x = make(), torch.randn(48, 5, 5)
    array = lend(layer.weight)
    for other in make(), make():
        layer(x)
        array[...] = lend(other.weight)
        layer.weight_scale, layer.float_bias = other.weight_scale, other.float_bias
        assert_same(layer(x), other(x))
        array[0] = 0
        assert_same(layer(x)[0], layer.float_bias[0].expand(3, 3))
    preparations.clear()
    layer(x)
    assert not preparations


@pytest.mark.gpu
def test_a_lent_buffer_on_the_gpu_is_read_at_every_call_and_replay():
    layer, x = make("cuda"), torch.randn(2, 48, 5, 5, device="cuda")
    lent = torch.from_dlpack(layer.weight)
    graph, output = capture(lambda: layer(x))
    for channel in range(3):
        lent[channel] = 0
        graph.replay()
        for found in output, layer(x):
            assert_same(found[:, channel], layer.float_bias[channel].expand(2, 3, 3))


def test_layers_that_share_a_buffer_both_see_an_edit(device, x):
    first, second = make(device), make(device)
    second.weight = first.weight
    for _ in range(2):
        first.weight.data.neg_()
        for layer in first, second:
            assert_same(layer(x), copy.deepcopy(layer)(x))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_edit_by_another_process_shows():
    layer, x = make().share_memory(), torch.randn(48, 5, 5)
    weight = layer.weight.numpy()
    layer(x)
    if not (child := os.fork()):
        weight[0] = 0
        os._exit(0)
    os.waitpid(child, 0)
    del weight
    assert_same(layer(x)[0], layer.float_bias[0].expand(3, 3))


def zero_a_filter(requests, answers):
    weight = requests.get()
    requests.get()
    weight[0] = 0
    torch.cuda.synchronize()
    del weight
    answers.put(None)


@pytest.mark.gpu
def test_an_edit_through_cuda_ipc_shows():
    context = torch.multiprocessing.get_context("spawn")
    requests, answers = context.SimpleQueue(), context.Queue()
    child = context.Process(target=zero_a_filter, args=(requests, answers), daemon=True)
    child.start()
    layer, x = make("cuda"), torch.randn(48, 5, 5, device="cuda")
    requests.put(layer.weight)
    layer(x).cpu()
    requests.put(None)
    answers.get(timeout=120)
    child.join()
    assert_same(layer(x)[0], layer.float_bias[0].expand(3, 3))


def test_swapped_state_brings_its_own_scaling_and_then_leaves(device, x):
    unsigned = Int8Conv2d.from_float(nn.Conv2d(48, 48, 3), x.abs().cpu()).to(device)
    for layer in make(device), make(device, None), Int8Conv2d(48, 48, 3, device="meta"):
        before = None if layer.weight.is_meta else layer(x)
        for other in make(device), make(device, None), unsigned:
            assert_same(functional_call(layer, other.state_dict(), x), other(x))
        assert before is None or torch.equal(layer(x), before)


def test_torch_func_leaves_no_wrapper_in_the_layer():
    layer, x = make(), torch.randn(48, 5, 5)
    layer.weight.neg_()
    found = torch.func.grad(lambda x: layer(x).square().sum())(x)
    assert_same(found, *torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x))


def test_a_new_geometry_takes_effect(device, x):
    conv = nn.Conv2d(48, 48, 3, padding=2, dilation=2, stride=2, groups=48, padding_mode="reflect")
    expected, layer = Int8Conv2d.from_float(conv).to(device), Int8Conv2d(48, 48, 3, groups=48)
    layer.to(device).load_state_dict(expected.state_dict())
    layer.stride, layer.dilation, layer.padding, layer.padding_mode = 2, 2, (2, 2), "reflect"
    assert_same(layer(x), expected(x))


def test_a_state_dict_that_lacks_an_entry_keeps_the_layers_own(device, x):
    layer, other = make(device), make(device, 0.03)
    state = {k: v for k, v in other.state_dict().items() if k not in ("input_scale", "format")}
    assert layer.load_state_dict(state, strict=False).missing_keys == ["input_scale", "format"]
    other.input_scale.fill_(0.02)
    assert_same(layer(x), other(x))


def test_a_damaging_edit_is_refused_until_it_is_undone():
    layer, x = make(), torch.randn(48, 5, 5)
    expected = layer(x)
    for kind, message, name, value in [
        (ValueError, "weight_scale[0] is -1", "weight_scale", -torch.ones(48)),
        (ValueError, "input_scale is nan", "input_scale", torch.tensor(torch.nan)),
        (ValueError, "input_zero_point is 3", "input_zero_point", torch.tensor(3).char()),
        (ValueError, "format[1] is 2", "format", torch.tensor([1, 2])),
        (ValueError, "weight's shape is [48, 48, 1, 9]", "weight", layer.weight.view(48, 48, 1, 9)),
        (TypeError, "weight's dtype is torch.uint8", "weight", layer.weight.byte()),
    ]:
        with raises(kind, message):
            functional_call(layer, {name: value}, x)
        with raises(kind, message):
            layer.load_state_dict({name: value}, strict=False)
        assert_same(layer(x), expected)
    with raises(ValueError, "a value of float_bias is inf"):
        layer.load_state_dict(layer.state_dict() | {"float_bias": torch.full((48,), torch.inf)})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("weight_scale[3] = torch.nan", "weight_scale must be positive"),
        ("input_scale.neg_()", "input_scale must be positive"),
        ("input_zero_point.fill_(3)", "input_zero_point must be 0"),
    ],
)
def test_a_damaging_edit_is_asserted_on_the_gpu(edit, message):
    code = f"""
        layer = Int8Conv2d.from_float(torch.nn.Conv2d(4, 4, 1), input_scale=1).cuda()
        layer.{edit}
        layer(torch.ones(4, 1, 1, device="cuda"))
    """
    assert_device_refuses(code, message)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_and_exported_code_see_edits_and_swaps(device, x):
    layer = make(device, None)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(nn.Sequential(copy.deepcopy(layer)), (x,)).module()
    for other in make(device, 0.03), make(device, None):
        for version, owner in (compiled, layer), (exported, exported.get_submodule("0")):
            version(x)
            for name, new in other.named_buffers():
                getattr(owner, name).data.copy_(new)
            assert_same(version(x), other(x))
    layer.weight = -layer.weight
    assert_same(compiled(x), layer(x))


@pytest.mark.usefixtures("fresh_compiler")
def test_code_that_was_compiled_with_a_fixed_scale_refuses_to_lose_it():
    layer, other, x = make(), make(scale=None), torch.randn(48, 5, 5)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    compiled(x)
    for name, new in other.named_buffers():
        getattr(layer, name).copy_(new)
    with raises(RuntimeError, "it was compiled with a fixed scale"):
        compiled(x)
    assert_same(layer(x), other(x))
    assert_same(compiled(x), other(x))


def test_the_operator_that_compiled_code_calls_lends_a_current_block(device):
    layer = make(device)
    layer.prepared.fill_(7)  # Preparing it again would not give this.
    state = layer._buffers
    for _ in range(2):
        lent = layer._prepare(state, layer._dtypes(state))
        assert (lent == 7).all()
        assert not lent.zero_().any()
    layer.weight.data.neg_()
    assert not (layer._prepare(state, layer._dtypes(state)) == 7).all()


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
def test_the_compilers_own_graphs_see_an_edit():
    layer, x = make("cuda"), torch.randn(2, 48, 5, 5, device="cuda")
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        found = compiled(x).clone()
        assert_same(found, copy.deepcopy(layer)(x))
        layer.weight.data.neg_()


@pytest.mark.gpu
def test_a_graph_sees_an_edit_after_one_call_and_never_sees_a_swap():
    layer, other, x = make("cuda"), make("cuda"), torch.randn(2, 48, 5, 5, device="cuda")
    graph, output = capture(lambda: layer(x))
    layer.weight.neg_()
    expected = layer(x)
    functional_call(layer, other.state_dict(), x)
    torch.full_like(other.prepared, 255)  # It would take the graph's block, were that let go.
    graph.replay()
    assert_same(output, expected)


@pytest.mark.gpu
def test_the_host_does_not_wait_after_an_edit():
    layer, x = make("cuda"), torch.randn(2, 48, 5, 5, device="cuda")

    def step():
        layer.weight.neg_()
        layer(x)

    for _ in range(3):  # Allocating pinned memory for the first time may wait.
        step()
        torch.cuda.synchronize()
    assert_host_does_not_wait(step)


@pytest.mark.gpu
def test_another_stream_waits_for_a_block_that_is_being_prepared():
    layer, x, side = make("cuda"), torch.randn(2, 48, 5, 5, device="cuda"), torch.cuda.Stream()
    for _ in range(3):  # The first calls in a stream may wait for its memory.
        layer.weight.neg_()
        expected = copy.deepcopy(layer)(x)
        torch.cuda.synchronize()
        torch.cuda._sleep(1 << 27)
        layer(x)
        with torch.cuda.stream(side):
            assert_same(layer(x), expected)


@pytest.mark.gpu
def test_moving_and_loading_leave_no_work_in_the_stream():
    layer, state = make(), make("cuda").state_dict()
    for step in layer.cuda, lambda: layer.load_state_dict(state), lambda: copy.deepcopy(layer):
        torch.cuda._sleep(1 << 25)
        step()
        assert torch.cuda.current_stream().query()


def test_threads_that_meet_an_edit_together_all_get_its_result(device, x):
    layer = make(device)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            layer.weight.data.neg_()
            expected = copy.deepcopy(layer)(x)
            for found in pool.map(layer, [x] * 8):
                assert_same(found, expected)


def test_a_convolution_may_be_a_threads_first_cuda_call(gpu):
    x = draw(torch.uint8, 2, 5, 5, 32).cuda().permute(0, 3, 1, 2)
    weight = draw(torch.int8, 8, 32, 3, 3).cuda()
    layer = PreparedConv2d(
        weight, input_dtype=torch.uint8, input_scale=1, weight_scale=1, out_dtype=torch.float32
    )
    for step in lambda: layer(x), lambda: int8_conv2d(x, weight):
        expected = step()
        step()  # The allocator now has blocks, so the thread needs no cudaMalloc.
        with ThreadPoolExecutor(1) as pool:
            assert_same(pool.submit(step).result(), expected)
