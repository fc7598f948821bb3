"""Whatever a raw operator is given, it returns or raises, and the process lives."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from highway_ext._core.operators import operators

from .mutations import resized
from .recorded import record, registered

# Each run has a process. A GPU's calls take longer, so they come in parts, to run side by side.
RUNS = [pytest.param("cpu", registered(), 500, id="cpu")] + [
    pytest.param("cuda", registered()[part::3], 150, id=f"cuda-{part}", marks=pytest.mark.gpu)
    for part in range(3)
]
# The arguments that are on the host even in a call on the GPU.
HOST_TABLES = {"batch_sizes", "faults", "lengths", "versions"}


def test_every_registered_operator_has_a_valid_call_to_start_from():
    assert sorted(record("cpu")) == registered()


@pytest.mark.parametrize(("device", "names", "calls"), RUNS)
def test_spoilt_calls_return_or_raise(device, names, calls):
    options = [f"--device={device}", f"--calls={calls}", *names]
    # Under AddressSanitizer large calls are very slow. This still leaves room for 2^20 bins.
    limit = os.environ.get("ASAN_OPTIONS", "") + ":max_allocation_size_mb=32"
    done = subprocess.run(
        [sys.executable, "-m", "tests.contract.fuzz", *options],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"ASAN_OPTIONS": limit},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, f"{done.stdout.splitlines()[-1:]}\n{done.stderr}"
    counts = re.findall(r"(\w+) accepted (\d+) and refused \d+", done.stderr)
    assert [name for name, accepted in counts if int(accepted)] == names


def test_every_operator_that_writes_steps_round_the_fallback_for_negative_views():
    writers = [name for name in registered() if getattr(operators, name).default._schema.is_mutable]
    assert writers
    for name in writers:
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"highway_ext::{name}", "Negative")


def test_nan_is_restored_in_a_negative_view(device):
    x = torch.ones(2, 3, device=device)._neg_view()
    operators.int8_restore_nan(x, torch.tensor([False, True], device=device))
    assert x[0].tolist() == [-1] * 3 and x[1].isnan().all()


@pytest.mark.parametrize("rows", [2**31 + 1, 2**40])
def test_a_vast_table_on_the_host_is_refused_before_it_is_copied(rows):
    """The host may grant the memory, and then kill the process when that is used."""
    tried = set()
    for name, calls in record("cpu").items():
        operator = getattr(operators, name).default
        for index, argument in enumerate(operator._schema.arguments):
            if argument.name in HOST_TABLES and calls[0][index] is not None:
                values = list(calls[0])
                values[index] = resized(values[index], 0, rows)
                with pytest.raises(ValueError, match=argument.name):
                    operator(*values)
                tried.add(argument.name)
    assert tried == HOST_TABLES
