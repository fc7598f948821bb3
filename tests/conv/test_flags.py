"""benchmark, deterministic and allow_tf32 hold for one call, and leave nothing behind."""

import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.backends import cudnn

from highway_ext import conv_backward_input, conv_backward_weight, native

NAMES = ("benchmark", "deterministic", "allow_tf32")
CHOICES = list(itertools.product([None, False, True], repeat=3))


def settings():
    return cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision == "tf32"


class Spy(torch.Tensor):
    """A gradient that runs `action` in the place of ATen's kernel, with the call's flags in force.

    That kernel is called below the operator that carries the flags, out of a dispatch mode's sight.
    """

    @staticmethod
    def __new__(cls, shape, action):
        spy = torch.Tensor._make_wrapper_subclass(cls, shape)
        spy.action = action
        return spy

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution_backward.default:
            args[0].action()
            return torch.zeros(args[1].shape), torch.zeros(args[2].shape), None
        if func is torch.ops.highway_ext.conv_flagged_gradient.default:
            return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        return func.decompose(*args)


def call(flags, action, route=0):
    ones, spy = torch.ones(1, 1, 1), Spy((1, 1, 1), action)
    named = dict(zip(NAMES, flags, strict=True))
    [
        lambda: conv_backward_weight(ones, ones.shape, spy, **named),
        lambda: conv_backward_input(ones.shape, ones, spy, **named),
        lambda: native.backward(ones.shape, spy, ones, [0], [1], [1], 1, *flags),
        lambda: native.backward_input(ones.shape, spy, ones, [0], [1], [1], 1, *flags),
    ][route]()


def seen_by(flags, route=0):
    seen = []

    def look():
        time.sleep(1e-4)  # Lets other threads run.
        seen.append(settings())

    call(flags, look, route)
    return seen


def overlaid(flags, base):
    return tuple(old if new is None else new for new, old in zip(flags, base, strict=True))


@pytest.mark.parametrize("route", range(4))
@pytest.mark.parametrize("base", [(False, False, True), (True, True, False)], ids=str)
def test_flags_hold_during_the_call_only(base, route):
    with cudnn.flags(enabled=True, **dict(zip(NAMES, base, strict=True))):
        for flags in CHOICES:
            assert seen_by(flags, route) == [overlaid(flags, base)]
            assert settings() == base


def test_an_error_leaves_the_settings_as_they_were():
    before = settings()
    with pytest.raises(ZeroDivisionError):
        call([not setting for setting in before], lambda: 1 / 0)
    assert settings() == before
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(seen_by, [None] * 3).result(timeout=60) == [before]


def test_calls_from_several_threads_each_get_their_own_flags():
    before, work = settings(), list(itertools.product(CHOICES, range(4))) * 3
    with ThreadPoolExecutor(6) as pool:
        seen = list(pool.map(lambda item: seen_by(*item), work, timeout=60))
    assert seen == [[overlaid(flags, before)] for flags, _ in work]
    assert settings() == before


@pytest.mark.parametrize("outer", [(None, None, None), (True, None, False)], ids=str)
def test_a_call_may_be_made_inside_another(outer):
    before, seen = settings(), []
    call(outer, lambda: seen.extend([*seen_by((None, True, None)), settings()]))
    assert seen == [overlaid((None, True, None), overlaid(outer, before)), overlaid(outer, before)]
    assert settings() == before


def test_the_older_tf32_setting_stays_readable_during_a_call():
    seen = []
    with cudnn.flags(enabled=True, allow_tf32=True):
        call((None, None, False), lambda: seen.append(cudnn.allow_tf32))
        assert seen == [False] and cudnn.allow_tf32


def test_an_inherited_precision_goes_on_being_inherited():
    # In a process of its own, since PyTorch has no way to put these settings back.
    script = """
import torch
from torch.backends import cudnn
from highway_ext import conv_backward_weight

ones = torch.ones(1, 1, 1)
cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = "none", "ieee"
for parent, other in ("tf32", "ieee"), ("ieee", "tf32"):
    torch.backends.fp32_precision = parent
    conv_backward_weight(ones, ones.shape, ones, allow_tf32=other == "tf32")
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == (parent, "ieee")
    torch.backends.fp32_precision = other
    assert cudnn.conv.fp32_precision == other
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_allow_tf32_false_keeps_cudnn_in_float32():
    # TF32 would round the input to 1.
    input = torch.full((8, 64, 16, 16), 1 + 2.0**-12, device="cuda")
    with cudnn.flags(enabled=True, allow_tf32=True):
        grad = conv_backward_weight(input, (64, 64, 1, 1), torch.ones_like(input), allow_tf32=False)
    assert ((grad - 2048.5).abs() < 0.125).all()
