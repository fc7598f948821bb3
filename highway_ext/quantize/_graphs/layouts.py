"""Which calls compute the same whatever the strides of their tensors.

A call "computes" if it gives new tensors or changes its first in place, and "views" if its result
may be another name for memory that it was given. A call that is neither may depend on strides.
"""

from typing import TYPE_CHECKING

import torch

from .functions import label_of
from .templates import refs_in

if TYPE_CHECKING:
    from .graph import Node

_COMPUTING = """
    add radd iadd sub rsub isub subtract mul rmul imul multiply div truediv rtruediv idiv itruediv
    divide pow rpow neg abs sqrt rsqrt exp log log1p expm1 square reciprocal sin cos erf sign floor
    ceil round clamp clip clamp_min clamp_max maximum minimum where lerp addcmul addcdiv
    masked_fill eq ne lt le gt ge relu relu6 hardtanh leaky_relu prelu elu selu celu gelu silu mish
    sigmoid tanh hardsigmoid hardswish softplus softsign logsigmoid glu softmax log_softmax
    batch_norm group_norm instance_norm layer_norm rms_norm normalize local_response_norm norm
    vector_norm mean sum amax amin max min var std var_mean std_mean cumsum max_pool1d max_pool2d
    avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d
    adaptive_max_pool2d interpolate pad pixel_shuffle pixel_unshuffle channel_shuffle grid_sample
    cat concat concatenate stack roll flip repeat clone conv1d conv2d conv_transpose1d
    conv_transpose2d linear matmul bmm einsum scaled_dot_product_attention
"""
_VIEWING = """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim
    swapaxes t T mT expand expand_as getitem narrow select chunk split unbind contiguous to type_as
    float half bfloat16 detach
"""
_USES = dict.fromkeys(_COMPUTING.split(), "computes") | dict.fromkeys(_VIEWING.split(), "views")
_FACTS = frozenset(["size", "dim", "numel", "device", "dtype", "is_cuda", "is_cpu", "is_meta"])
_FACTS |= {"requires_grad", "is_floating_point", "is_nested", "is_sparse", "is_complex"}
# These fail on some strides. On any, the other function gives the same values.
_FORGIVING = {".view": ".reshape", ".view_as": ".reshape_as"}


def use_of(node: "Node") -> str | None:
    """A call of `view` counts as the function that `forgiving` puts in its place."""
    if node.op == "module":
        return node.layout_use
    if node.op != "call" or node.target.startswith("number.") or label_of(node.target) in _FACTS:
        return "computes"
    reads_bits = node.target == ".view" and (node.kwargs or isinstance(node.args[-1], torch.dtype))
    return None if reads_bits or "out" in node.kwargs else _USES.get(label_of(node.target))


def forgiving(target: str) -> str:
    return _FORGIVING.get(target, target)


def layout_use_of(nodes: list["Node"], outputs: list[int]) -> str | None:
    """Returns the use of a module that runs these nodes, as its own Python has them."""
    own = {node.number for node in nodes if node.op == "tensor"}  # made of its own tensors alone
    views: set[int] = set()
    for node in nodes:
        use, results = use_of(node), refs_in(node.result)
        if node.op == "call" and own.issuperset(node.reads):
            own.update(results)
        elif use is None or node.target in _FORGIVING or (node.changes and views):
            return None
        elif use == "views":
            views.update(results)
    return "computes" if views.isdisjoint(outputs) else "views"
