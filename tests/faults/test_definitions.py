"""A results file answers for its own experiment, in any process, and for no other."""

import argparse
import collections
import dataclasses
import enum
import functools
import logging
import operator
import os
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from .campaigns import Around, campaign, images, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore:Campaign")


@dataclasses.dataclass(slots=True)
class Limit:
    value: float

    def __call__(self):
        return self.value


class Level(enum.Enum):
    LOW, HIGH = 2, 3


def from_source(source, **scope):
    exec(source, scope)
    return scope["number"]


def python_module(n):
    module = types.ModuleType("settings")
    module.LIMIT = n
    return module


def counted(n):
    state = [0, n]

    def number():
        state[0] += 1
        return state[1]

    return number


# Each gives a function that returns n, or acts on it in some way.
HIDING_PLACES = {
    "closure": lambda n: lambda: n,
    "global": lambda n: from_source("number = lambda: LIMIT", LIMIT=n),
    "helper's global": lambda n: from_source("f = lambda: N; number = lambda: f()", N=n),
    "literal": lambda n: from_source(f"number = lambda: [{n} for _ in 'a'][0]"),
    "operator": lambda n: from_source(f"number = lambda a=1: a {'+-'[n - 2]} a"),
    "keyword": lambda n: from_source(f"number = lambda: dict({'ab'[n - 2]}=1).get('a', 0)"),
    "default": lambda n: lambda value=n: value,
    "keyword default": lambda n: lambda *, value=n: value,
    "partial": lambda n: functools.partial(operator.add, n, 0),
    "callable object": Limit,
    "bound method": lambda n: Limit(n).__call__,
    "built-in method": lambda n: n.__float__,
    "class attribute": lambda n: type("A", (), {"x": n, "__call__": lambda self: self.x})(),
    "property": lambda n: lambda a=type("A", (), {"x": property(lambda _: n)})(): a.x,  # noqa: B008
    "constructor": lambda n: from_source(
        f"class A:\n  def __init__(self): self.x = {n}\nnumber = lambda: A().x"
    ),
    "computed name": lambda n: lambda a=argparse.Namespace(x1=n): getattr(a, f"x{1}"),  # noqa: B008
    "python module": lambda n: from_source("number = lambda: s.LIMIT", s=python_module(n)),
    "array": lambda n: lambda a=np.array([0, n]): a[1],  # noqa: B008
    "tensor": lambda n: lambda a=torch.tensor(n): a.item(),  # noqa: B008
    "nested": lambda n: lambda a={"b": [collections.deque([{n}])]}: min(a["b"][0][0]),
    "enum": lambda n: lambda a=Level(n): a.value,  # noqa: B008
    "library object": lambda n: functools.partial(np.poly1d([n]), 0),
    "cached": lambda n: functools.cache(lambda: n),
    "decorated": lambda n: torch.no_grad()(lambda: n),
    "beside a counter": counted,
}


def critical_with(number):
    return lambda a, b: np.abs(a.numpy() - b.numpy()).max(1) > number()


class RareBranch(nn.Module):
    """No clean pass takes the branch."""

    def __init__(self, rescue):
        super().__init__()
        self.model, self.rescue = small_cnn(), rescue
        self.eval()

    def forward(self, x):
        scores = self.model(x)
        return scores if scores.isfinite().all() else self.rescue(scores.nan_to_num())


def assert_only_the_same_resumes(path, options_for, message):
    def run(n):
        return campaign(
            inputs=images(2), samples=1, batch_size=1, shortcuts=False, **options_for(n)
        ).run(path)

    assert list(run(2)) == list(run(2))
    with pytest.raises(ValueError, match=message):
        run(3)


@pytest.mark.parametrize("name", HIDING_PLACES)
def test_a_threshold_of_critical_is_noticed_wherever_it_is_kept(tmp_path, name):
    def options_for(n):
        return {"critical": critical_with(HIDING_PLACES[name](n))}

    assert_only_the_same_resumes(tmp_path / "results", options_for, "another critical function")


def hooked(n):
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, output: output * n)
    return layer


def with_a_replaced_forward(n):
    layer = nn.Identity()
    layer.forward = lambda x: x * n
    return layer


def with_an_unstored_buffer(n):
    layer = Around(lambda model, x: x * model.gain, nn.Identity())
    layer.model.register_buffer("gain", torch.tensor(n), persistent=False)
    return layer


@pytest.mark.parametrize(
    "rescue_for",
    [
        lambda n: lambda x: x * n,
        lambda n: nn.LeakyReLU(n),
        lambda n: [nn.Tanh(), nn.Sigmoid()][n - 2],
        lambda n: [torch.tanh, torch.sigmoid][n - 2],
        lambda n: torch.fx.symbolic_trace(Around(lambda _, x: x * n)),
        hooked,
        with_a_replaced_forward,
        with_an_unstored_buffer,
    ],
    ids=["closure", "attribute", "class", "function", "graph", "hook", "forward", "buffer"],
)
def test_a_change_in_a_branch_that_only_faults_take_is_noticed(tmp_path, rescue_for):
    def options_for(n):
        return {"model": RareBranch(rescue_for(n))}

    assert_only_the_same_resumes(tmp_path / "results", options_for, "another model")


def test_a_change_between_two_runs_of_one_campaign_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setenv("CAMPAIGN_LIMIT", "1")
    made = campaign(critical=critical_with(lambda: float(os.environ["CAMPAIGN_LIMIT"])))
    made.run(tmp_path / "results")
    monkeypatch.setenv("CAMPAIGN_LIMIT", "2")
    with pytest.raises(ValueError, match="another critical function"):
        made.run(tmp_path / "results")


def test_a_run_uses_the_values_that_it_is_filed_under():
    gain = [1.0]
    made = campaign(Around(lambda model, x: model(x) * gain[0]))
    gain[0] = -1.0
    assert list(made.run()) == list(campaign(Around(lambda model, x: -model(x))).run())


class Busy(nn.Module):
    """It keeps all kinds of state that decide nothing."""

    def __init__(self, args):
        super().__init__()
        self.model, self.args, self.device = small_cnn(), args, args.device
        self.made_by, self.calls, self.alarms, self.cache = os.getpid(), args.rank, 0, None
        self.names = dict.fromkeys({"a", "b", "c", "d", "e"})
        self.eval()

    def forward(self, x):
        with LOCK:
            LOG.debug("%s %s", self.device, set(self.names) & {"a", "b", "c"})
            HISTORY.append(len(x))
        self.calls += 1
        if self.cache is None:
            self.cache = torch.ones(5, device=x.device)
        self.scores = self.model(x) * self.cache * self.args.gain
        if self.scores.abs().max() > 1e20:
            self.alarms += 1
        return self.scores


LOCK, LOG, HISTORY = threading.Lock(), logging.getLogger("busy"), []


def busy(device, rank):
    model = Busy(argparse.Namespace(gain=2, device=device, rank=rank, folder=f"run{rank}"))
    critical = critical_with(HIDING_PLACES["nested"](2))
    return campaign(model, bits=30, samples=10, critical=critical)


def test_the_same_experiment_resumes_in_the_same_campaign_and_in_a_new_process(tmp_path):
    path, made = tmp_path / "results", busy("cpu", 0)
    expected = list(made.run(path))
    assert made._model.alarms and list(made.run(path)) == expected
    path.write_bytes(path.read_bytes()[:-3])
    # pytest has rewritten only this file's assertions, and the experiment has none.
    program = f"from {__name__} import busy; busy('cuda:1', 7).run({str(path)!r})"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", program], cwd=root, env=environment, check=True)
    assert list(made.run(path)) == expected


@pytest.mark.gpu
def test_a_model_with_code_of_its_own_resumes_on_the_gpu(tmp_path):
    def run(device):
        model = Busy(argparse.Namespace(gain=2, device=device, rank=0)).to(device)
        return list(campaign(model, samples=10).run(tmp_path / "results"))

    assert run("cpu") == run("cuda")
