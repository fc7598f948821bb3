"""Runs PyTorch's own module samples for nn.LSTM and nn.GRU on our classes, on a given device."""

import itertools
import re
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db
from torch.utils._pytree import tree_leaves

from highway_ext import GRU, LSTM, native
from highway_ext.rnn import _standard

from .layers import assert_same, tensors_of, with_gradients

OURS = {nn.LSTM: LSTM, nn.GRU: GRU}


def build(kind, sample, device, dtype):
    torch.manual_seed(0)
    return kind(*sample.constructor_input.args, **sample.constructor_input.kwargs).to(device, dtype)


def check_results(info, device, dtype, training):
    samples = info.module_inputs_func(info, device, dtype, True, training)
    assert samples
    for sample in samples:
        args, kwargs, found = sample.forward_input.args, sample.forward_input.kwargs, []
        inputs = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.requires_grad]
        for kind in OURS[info.module_cls], info.module_cls:
            layer = build(kind, sample, device, dtype).train(training)
            results = tensors_of(layer(*args, **kwargs))
            found.append(with_gradients(results, [*inputs, *layer.parameters()]))
        assert_same(*found)
        if sample.reference_fn is not None:
            layer = build(OURS[info.module_cls], sample, device, dtype).train(training)
            expected = sample.reference_fn(layer, *args, **kwargs)
            assert_same(tensors_of(layer(*args, **kwargs)), tensors_of(expected))


def check_errors(info, device):
    cases = info.module_error_inputs_func(info, device, torch.float32, False, False)
    assert cases
    for case in cases:
        sample = case.module_error_input
        with pytest.raises(case.error_type, match=re.compile(case.error_regex)):
            layer = build(OURS[info.module_cls], sample, device, torch.float32)
            if case.error_on != ModuleErrorEnum.CONSTRUCTION_ERROR:
                layer(*sample.forward_input.args, **sample.forward_input.kwargs)


def main(device):
    infos = [info for info in module_db if info.module_cls in OURS]
    assert len(infos) == len(OURS)
    for is_faster in False, True:
        native._rnn_prefer_kernels(is_faster)
        with mock.patch.object(_standard, "_run_directly", wraps=native._rnn_run) as kernels:
            for info in infos:
                check_errors(info, device)
                for options in itertools.product([torch.float32, torch.float64], [False, True]):
                    check_results(info, device, *options)
        assert kernels.called or not is_faster


if __name__ == "__main__":
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):  # It has no eval gradients.
        main(sys.argv[1])
