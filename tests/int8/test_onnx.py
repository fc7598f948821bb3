"""ONNX's conformance cases, and ONNX Runtime."""

import functools
import importlib

import numpy as np
import pytest
import torch

from highway_ext import int8_conv2d, quantized_conv2d

from .cases import KINDS, describe, random_case, to
from .reference import BYTES, assert_same

onnx = pytest.importorskip("onnx")

# Each operator's inputs, by our names.
INPUTS = {
    "ConvInteger": ["input", "weight", "input_zero_point", "weight_zero_point"],
    "QLinearConv": [
        *("input", "input_scale", "input_zero_point"),
        *("weight", "weight_scale", "weight_zero_point"),
        *("output_scale", "output_zero_point", "bias"),
    ],
}
ATTRIBUTES = {"strides": "stride", "pads": "padding", "dilations": "dilation", "group": "groups"}
FUNCTIONS = {"ConvInteger": int8_conv2d, "QLinearConv": quantized_conv2d}


@pytest.mark.parametrize("operator", INPUTS)
def test_it_passes_the_conformance_cases(everywhere, operator):
    # Importing an operator's module makes its cases. `collect_testcases` would make everyone's.
    importlib.import_module(f"onnx.backend.test.case.node.{operator.lower()}")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    cases = [case for case in cases if case.model.graph.node[0].op_type == operator]
    assert cases
    for case in cases:
        ((inputs, (expected,)),) = case.data_sets
        arguments = dict(zip(INPUTS[operator], inputs, strict=False))
        for name in "input", "weight":
            arguments[name] = torch.tensor(arguments[name], device=everywhere)
        for attribute in case.model.graph.node[0].attribute:
            arguments[ATTRIBUTES[attribute.name]] = onnx.helper.get_attribute_value(attribute)
        assert_same(FUNCTIONS[operator](**arguments), torch.tensor(expected), case.name)


def run_onnx_runtime(operator, arguments):
    runtime, helper = pytest.importorskip("onnxruntime"), onnx.helper
    names = [name for name in INPUTS[operator] if arguments[name] is not None]
    feeds = {name: arguments[name].contiguous().numpy() for name in names}
    attributes = {theirs: arguments[ours] for theirs, ours in ATTRIBUTES.items()}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    node = helper.make_node(operator, names, ["y"], **attributes)
    graph = helper.make_graph([node], operator, inputs, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return torch.from_numpy(np.array(session.run(None, feeds)[0]))


def as_uint8(arguments, name):
    """The same numbers in uint8: without VNNI, ONNX Runtime saturates on int8 weights."""
    shift = 128 if arguments[name].dtype == torch.int8 else 0
    zero_point = torch.as_tensor(arguments[f"{name}_zero_point"]).flatten()[0]
    return {
        name: (arguments[name].int() + shift).byte(),
        f"{name}_zero_point": (zero_point.int() + shift).byte(),
    }


@functools.cache
def onnx_case(operator, kind, seed):
    """A random case, less what ONNX Runtime refuses, with ONNX Runtime's result."""
    _, (case, _) = random_case(kind, seed)
    case = case | as_uint8(case, "input") | as_uint8(case, "weight")
    if case["out_dtype"] not in BYTES:
        case["output_scale"] = 0.05
    case["output_zero_point"] = torch.tensor(100 + seed, dtype=torch.uint8)
    for name in "input_scale", "weight_scale", "output_scale":
        case[name] = torch.as_tensor(case[name], dtype=torch.float32)
    arguments = {name: case[name] for name in (*INPUTS[operator], *ATTRIBUTES.values())}
    return arguments, run_onnx_runtime(operator, arguments)


@pytest.mark.parametrize("operator", INPUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_onnx_runtimes_bits(everywhere, operator, kind):
    for seed in range(15):
        arguments, expected = onnx_case(operator, kind, seed)
        assert_same(FUNCTIONS[operator](**to(everywhere, arguments)), expected, describe(arguments))
