"""Ways to spoil a valid call. Each is a label, and a function that makes the spoilt value."""

import math
from functools import partial

import torch
from torch import Tensor

from .arguments import LAYOUTS

# Around the limits of a grid, of our own checks, and of int32 and int64.
INTEGERS = [0, 1, -1, 2, 3, 7, 255, -129, 2**16 + 1, 2**20, 2**20 + 1, 2**24 + 1]
INTEGERS += [2**30, 2**31 - 1, 2**31, -(2**31), 2**32 + 1, 2**62, 2**63 - 1, -(2**62)]
SIZES = [0, 1, 2, 17, 2**16 + 1, 2**31 + 1, 2**40]  # 2^16 + 1 is valid, and higher than a grid.
FLOATS = [0.0, -0.0, -1.0, 0.5, 1e-45, 1e-320, 3e38, 1e300, -1e300, math.inf, -math.inf, math.nan]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16]
DTYPES += [torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES += [torch.complex64, torch.float8_e4m3fn]


def devices():
    return ["cpu", "meta", *(["cuda"] if torch.cuda.is_initialized() else [])]


def resized(tensor, dim, size):
    if size < 2**10 and tensor.shape[dim]:
        return tensor.index_select(
            dim, torch.arange(size, device=tensor.device) % tensor.shape[dim]
        )
    shape = list(tensor.shape)
    shape[dim] = size
    return tensor.narrow(dim, 0, 1).expand(shape)


def with_random_bits(tensor):
    bits = torch.randint(256, (tensor.numel() * tensor.itemsize,), dtype=torch.uint8)
    return bits.view(tensor.dtype).view(tensor.shape).to(tensor.device)


def with_one(tensor, value):
    copy = tensor.clone(memory_format=torch.contiguous_format)
    copy.view(-1)[int(torch.randint(copy.numel(), ()))] = value
    return copy


def of_tensor(tensor):
    yield "a scalar", lambda: tensor.new_ones(())
    yield "flat", tensor.flatten
    yield "its first row", lambda: tensor[0]
    yield "one more dimension", lambda: tensor[None]
    yield "seventy more dimensions", lambda: tensor.view(*tensor.shape, *[1] * 70)
    yield "reversed dimensions", lambda: tensor.permute(*reversed(range(tensor.dim())))
    for dim, old in enumerate(tensor.shape):
        for size in sorted({*SIZES, old + 1, max(old - 1, 0)} - {old}):
            yield f"size {size} in {dim}", partial(resized, tensor, dim, size)
    for target in *DTYPES, *devices():
        yield f"to {target}", partial(tensor.to, target)
    for layout in LAYOUTS:
        yield layout.__name__, partial(layout, tensor)
    yield "one repeated element", lambda: tensor.flatten()[0].clone().expand_as(tensor)
    yield "overlapping", lambda: tensor.contiguous().as_strided(tensor.shape, [1] * tensor.dim())
    yield "sparse", tensor.to_sparse
    yield "compressed", tensor.to_sparse_csr
    yield "oneDNN's", tensor.to_mkldnn
    yield "nested", lambda: torch.nested.nested_tensor([tensor[0], tensor[0]])
    yield "quantized", lambda: torch.quantize_per_tensor(tensor.float(), 1, 0, torch.qint8)
    yield (
        "zeros with no memory",
        lambda: torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype, device=tensor.device),
    )
    yield "requiring a gradient", lambda: tensor.clone().requires_grad_()
    yield "random bits", partial(with_random_bits, tensor)
    for value in FLOATS if tensor.is_floating_point() else INTEGERS:
        yield f"all {value}", partial(torch.full_like, tensor, value)
        yield f"one {value}", partial(with_one, tensor, value)


def _constants(values):
    return ((repr(value), partial(lambda value: value, value)) for value in values)


def of_list(kind, values):
    yield "empty", list
    yield "shorter", lambda: values[:-1]
    yield "longer", lambda: values + values[-1:]
    yield "reversed", lambda: values[::-1]
    for index, value in enumerate(values):
        for label, make in of_value(kind, value):
            yield (
                f"[{index}] {label}",
                partial(lambda i, make: replaced(values, i, make), index, make),
            )
    if isinstance(kind, (torch.IntType, torch.SymIntType, torch.FloatType)):
        for label, make in of_value(kind, None):
            yield f"all {label}", partial(lambda make: [make()] * len(values), make)


def of_value(kind, value, is_dtype=False):
    """`kind` is the type in the operator's schema."""
    if value is not None:
        yield "None", lambda: None
    if isinstance(kind, torch.OptionalType):
        kind = kind.getElementType()
    if isinstance(kind, torch.ListType):
        yield from of_list(kind.getElementType(), [1, 1] if value is None else list(value))
    elif isinstance(value, Tensor):
        yield from of_tensor(value)
    elif isinstance(kind, torch.TensorType):
        for dtype in torch.float32, torch.int32, torch.bool:
            for device in devices():
                yield f"{dtype} on {device}", partial(torch.ones, 1, dtype=dtype, device=device)
    elif isinstance(kind, torch.BoolType):
        yield from _constants([True, False])
    elif isinstance(kind, torch.FloatType):
        yield from _constants(FLOATS)
    elif isinstance(kind, torch.StringType):
        yield from _constants(["", "relu6", "%s%n{}", "é" * 999])
    elif isinstance(kind, torch.DeviceObjType):
        yield from _constants(map(torch.device, [*devices(), "xpu"]))
    elif is_dtype:
        yield from _constants([*DTYPES, torch.qint8, torch.bits8])
    else:
        assert str(kind) in ("int", "SymInt"), kind
        yield from _constants(INTEGERS)


def replaced(values, index, make):
    return [*values[:index], make(), *values[index + 1 :]]


def _throughout(values, change):
    return [_throughout(v, change) if isinstance(v, list) else change(v) for v in values]


def _resized_throughout(values, old, new):
    def change(value):
        if not isinstance(value, Tensor):
            return new if type(value) is int and value == old else value
        for dim in range(value.dim()):
            value = resized(value, dim, new) if value.shape[dim] == old else value
        return value

    return _throughout(values, change)


def _moved_throughout(values, is_moved, target):
    return _throughout(
        values, lambda v: v.to(target) if isinstance(v, Tensor) and is_moved(v) else v
    )


def of_argument(schema, values, index):
    argument = schema.arguments[index]
    for label, make in of_value(argument.real_type, values[index], argument.name.endswith("dtype")):
        yield f"{argument.name}: {label}", partial(replaced, values, index, make)


def of_call(schema, values):
    """Changes to one argument, and then to all that must agree, which get past the checks."""
    for index in range(len(schema.arguments)):
        yield from of_argument(schema, values, index)
    tensors = [value for value in values if isinstance(value, Tensor)]
    for old in sorted({size for tensor in tensors for size in tensor.shape}):
        for new in SIZES:
            yield f"every {old} is {new}", partial(_resized_throughout, values, old, new)
    for old in sorted({tensor.dtype for tensor in tensors}, key=str):
        for new in DTYPES:
            is_old = partial(lambda old, tensor: tensor.dtype == old, old)
            yield f"every {old} is {new}", partial(_moved_throughout, values, is_old, new)
    yield "all on meta", partial(_moved_throughout, values, lambda _: True, "meta")
