"""Valid calls of every operator in torch.ops.highway_ext."""

from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import highway_ext as hx
from highway_ext._core.operators import operators

from .calls import call, draw
from .operators import OPERATORS


def registered():
    names = torch._C._dispatch_get_all_op_names()
    return sorted(name.split("::")[1] for name in names if name.startswith("highway_ext::"))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = defaultdict(dict)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "highway_ext":
            defaults = (
                argument.default_value for argument in operator._schema.arguments[len(args) :]
            )
            values = tree_map_only(torch.Tensor, torch.Tensor.detach, [*args, *defaults])
            self.calls[operator._opname].setdefault(describe(values), values)
        return operator(*args, **(kwargs or {}))


def describe(value):
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(describe, value))}]"
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.is_nested:
        return f"<nested {value.dtype}>"
    strides = value.stride() if value.layout == torch.strided else value.layout
    return f"<{value.dtype} {list(value.shape)} {strides} {value.device}>"


def _call_the_rest(device):
    """What the table does not reach."""
    x = torch.randn(3, 4, 5, 7, device=device)
    hx.match_histograms(x, x[0].clone(), dim=-1, nodata=0.5, out=torch.empty_like(x))
    hx.histogram(x, 5, range=(-1, 1), mask=x > 0)
    whole = hx.prepare_reference(x, dim=-1)
    hx.match_histograms(x, whole, source=whole, dim=-1, strength=torch.rand(5, device=device))
    lstm = hx.HighwayLSTM(7, 6, highway=False, recurrent_dropout=0.5, device=device)
    lstm.double()(x[0].double())
    gru = hx.GRU(7, 6, 2, dropout=0.5, bidirectional=True, device=device)
    output, _ = gru(x[0], resets=x[0, ..., 0] > 0)
    if output.requires_grad:
        output.sum().backward()

    operators.corrupt("corrupt", x, torch.tensor([[2, 0, -1, -1, 1, 2, 3, 0, 256]]))
    sliced = [4, 0, -1, 1, 1, 0, 0, 0, 256, 1, 2, 0, 0, 5, 15, 1, 0, 0, 3]
    operators.conv2d_with_faults(
        "conv2d", x, x[..., :3, :3], None, [1], [0], [1], 1, torch.tensor([sliced])
    )
    quantized = operators.int8_quantize(x, 0.1, None, 0, torch.int8)
    operators.int8_dequantize(quantized, 0.1, 0, torch.float16, False)
    operators.int8_prepared_bytes("prepare", x.device, [8, 4, 3, 3], [1, 1], [1, 1], 2, True)
    operators.int8_upsample_bilinear2d(quantized, [9, 4], None, False)
    operators.int8_rearrange(quantized, [2, 1], [1, 0, -1, 2], 5)
    encoding, ones = (0.2, 0, torch.int8), torch.ones(8, device=device)
    operators.int8_layer_norm(x.repeat(1, 2, 1, 1), ones, ones, 1e-5, *encoding)
    operators.int8_requantize(quantized, 0.1, 0, None, 1.0, 0, 9, *encoding, x[:, :, :1, :1])
    operators.int8_cat([quantized] * 2, [0.1] * 2, [0] * 2, *encoding, 2, *[ones] * 4, 1e-5, 3, 0.1)
    operators.int8_restore_nan(x.clone(), torch.ones(3, dtype=torch.bool, device=device))
    # Each row is an image, then a held and a wanted box: top, left, height, width, first pixel.
    versions = torch.tensor([[0, 1, 1, 2, 2, 0, 0, 0, 3, 3, 0], [2, 0, 2, 1, 3, 4, 1, 1, 2, 4, 9]])
    patches = x, torch.randn(1, 4, 1, 8, device=device), versions.int()
    operators.patches_gather(*patches, [3, 3, 1, 1, 1, 1, 1, 1], 0.0, 8)
    operators.patches_compare(*patches)
    clean = x.flatten(1).view(torch.uint8)
    rows = clean, clean.flip(0), torch.tensor([[0, 1], [2, -1], [1, 1]], dtype=torch.int32)
    operators.rows_gather(*rows)
    operators.rows_compare(*rows)
    filters = x[:2, :2, :3, :3], x[0, :2, :3, :3].abs(), ones[:3]
    operators.checksum_alarms(x, x.flip(1), *filters, 2, [1], [1], [1])


def record(device):
    """By operator: its distinct calls, each a list of all its arguments."""
    recorder = _Recorder()
    for operator in OPERATORS:
        call(operator, draw(operator, device))  # So that building a model is not recorded.
    # Only inference mode shows the operators that are made of others.
    for mode in torch.enable_grad, torch.inference_mode:
        with mode(), recorder:
            for operator in OPERATORS:
                call(operator, draw(operator, device, 3))
            _call_the_rest(device)
    return {name: list(calls.values()) for name, calls in recorder.calls.items()}
