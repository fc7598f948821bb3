"""Throws spoilt calls at torch.ops.highway_ext: python -m tests.contract.fuzz --help.

Each call is printed before it is made, so the last line names the one that crashed.
"""

import argparse
import contextlib
import faulthandler
import random
import re
import sys
import warnings

import torch
from torch.utils._pytree import tree_map_only

from highway_ext._core.operators import operators

from . import mutations
from .memory import UNDER_ASAN, only_spare
from .recorded import describe, record, registered

SPARE = 2**28  # A call that is valid but enormous runs out of memory, and so ends quickly.
SECONDS_FOR_AN_OPERATOR = 1200  # Then a call is taken to hang.
# Such an error means that a check is missing, though nothing has crashed.
UNCHECKED = "CUDA error|CUBLAS_STATUS|INTERNAL ASSERT"
# By operator, the errors that the GPU gives as an assertion, which would end the run.
_MATCHING = r"every sample of|would flatten|made without|float64 would round|strength(\[| is)"
_INT8 = "positive and finite|0 is expected unless|a whole number from|sums that fit int32"
ASSERTED = {
    "lstm_lengths": r"lengths\[",
    "int8_conv2d": _INT8,
    "int8_prepare": _INT8,
    "histogram_match": _MATCHING,
    "histogram_match_out": _MATCHING,
    "histogram_count": "float64 would round",
    "histogram_prepare": "float64 would round",
    "histogram_accumulate": "a finite|at least low",
}


def is_plain(value):
    """Whether it can be changed again, quickly."""
    if isinstance(value, list):
        return all(map(is_plain, value))
    return not isinstance(value, torch.Tensor) or (not value.is_nested and value.numel() < 2**24)


def spoil(rng, schema, valid, count):
    """Yields calls with one change, and a third as many with two."""
    changes = [change for values in valid for change in mutations.of_call(schema, values)]
    for label, make in rng.sample(changes, min(count, len(changes))):
        try:
            values = make()
            yield label, values
            if rng.random() < 1 / 3 and all(map(is_plain, values)):
                index = rng.randrange(len(values))
                second, make = rng.choice(list(mutations.of_argument(schema, values, index)))
                if "cpu" not in label + second:  # A run on the GPU has no limit on the host.
                    yield f"{label}, then {second}", make()
        except (RuntimeError, IndexError, TypeError, ValueError, OverflowError, MemoryError):
            continue  # PyTorch has no such tensor.


def may_assert(name, operator, values):
    """Asks the CPU. A call that is too large for that is not risked."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if name not in ASSERTED or any(tensor.is_nested for tensor in tensors):
        return False
    if not is_plain(values):
        return True
    try:
        operator(*tree_map_only(torch.Tensor, torch.Tensor.cpu, values))
    except Exception as error:
        return re.search(ASSERTED[name], str(error)) is not None
    return False


def try_operator(name, valid, device, seed, count):
    """Returns how many calls were accepted, how many refused, and the errors of missing checks."""
    operator, accepted, refused, faults = getattr(operators, name).default, 0, 0, []
    torch.manual_seed(seed)
    faulthandler.dump_traceback_later(SECONDS_FOR_AN_OPERATOR, exit=True)
    for label, values in spoil(random.Random(f"{name} {seed}"), operator._schema, valid, count):
        if device == "cuda" and may_assert(name, operator, values):
            continue
        print(f"{name}, {label}: {describe(values)}", flush=True)
        try:
            operator(*values)
        except Exception as error:
            refused += 1
            if re.search(UNCHECKED, str(error)):
                faults.append(f"{name}, {label}: {describe(values)}\n  {str(error)[:300]}")
        else:
            accepted += 1
            if device == "cuda":
                torch.cuda.synchronize()
    faulthandler.cancel_dump_traceback_later()
    return accepted, refused, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=registered(), help="by default, all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=10**9, help="for each operator")
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.manual_seed(options.seed)
    valid, all_faults = record(options.device), []
    for name in options.names:
        with contextlib.nullcontext() if UNDER_ASAN else only_spare(options.device, SPARE):
            accepted, refused, faults = try_operator(
                name, valid[name], options.device, options.seed, options.calls
            )
        print(f"{name} accepted {accepted} and refused {refused}", file=sys.stderr)
        all_faults += faults
    sys.exit("\n".join(all_faults) or 0)


if __name__ == "__main__":
    main()
