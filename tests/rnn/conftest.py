import pytest
import torch

from highway_ext import native
from highway_ext.rnn import _call, _choice, _paths, _standard

from .harness import tf32

GPU_PATHS = [pytest.param(path, marks=pytest.mark.gpu) for path in _paths.PATHS]
HAS_NO_ROOM, PATH = pytest.StashKey[bool](), pytest.StashKey[str]()


def is_a_lesser_card():
    """A whole H100 runs every layer that these tests force, but for the row and block paths."""
    device = native._current_device()
    return device.tier.name != "hopper" or device.multiprocessors < 132


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A fixture cannot know which sizes and dtypes its test will use."""
    try:
        return (yield)
    except NotImplementedError as error:
        is_small = item.stash.get(PATH, None) in ("row", "block")
        if "forced path cannot run" not in str(error) or not (is_small or is_a_lesser_card()):
            raise
        item.stash[HAS_NO_ROOM] = True
        pytest.skip(str(error))


def on_path(request, value):
    """float32 uses TF32 on every path but the stepwise one. test_float32.py tries the others."""
    path, hidden = request.param, request.node.callspec.params.get("hidden", 16)
    if not all(_paths.plan(hidden, 1, torch.half, pass_=p, path=path) for p in _paths.PASSES):
        pytest.skip(f"this card has no {path} path for hidden size {hidden}")
    request.node.stash[PATH] = path
    with _paths.force(path), tf32(path != "stepwise"):
        yield value
        assert HAS_NO_ROOM in request.node.stash or _paths.last_taken("forward") == path


@pytest.fixture(params=GPU_PATHS)
def gpu_path(request):
    """Runs the test on each GPU path, and gives the path."""
    yield from on_path(request, request.param)


@pytest.fixture(params=["cpu", *GPU_PATHS])
def everywhere(request):
    """Runs the test on the CPU and on each GPU path, and gives the device."""
    yield from ["cpu"] if request.param == "cpu" else on_path(request, "cuda")


@pytest.fixture
def kernel_calls(monkeypatch):
    """A list that gains an entry whenever a module's stack runs on the kernels."""
    calls, run, run_directly = [], _call.run_on_kernels, _standard._run_directly

    def counted(network, *arguments):
        calls.append(network.check.caller)
        return run(network, *arguments)

    def counted_directly(attributes, *arguments):
        result = run_directly(attributes, *arguments)
        calls.extend([] if result is None else ["GRU" if attributes[0] else "LSTM"])
        return result

    monkeypatch.setattr(_call, "run_on_kernels", counted)
    monkeypatch.setattr(_standard, "_run_directly", counted_directly)
    return calls


@pytest.fixture
def always_faster(monkeypatch):
    """Makes any size worth the kernels, so that small calls on the CPU take a GPU's route."""
    monkeypatch.setattr(_choice, "is_packing_faster", lambda _: True)
    with _paths.prefer_kernels():
        yield
