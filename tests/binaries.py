"""Looks inside the built kernels."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from highway_ext._build.graph import KERNELS


def tool(name):
    """Triton, which comes with torch, has the disassemblers too."""
    triton = find_spec("triton")
    spare = triton and str(Path(triton.origin).parent / "backends" / "nvidia" / "bin")
    return (
        shutil.which(name)
        or (spare and shutil.which(name, path=spare))
        or pytest.skip(f"needs {name}")
    )


def output_of(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def architectures_in(package):
    """Such as sm_90a for machine code, and compute_120 for the newest PTX."""
    listing = output_of(tool("cuobjdump"), package / KERNELS)
    found = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", listing)
    # Kernels that are the same in every tier may hold an older card's PTX, which serves as well.
    ptx = sorted((card for kind, card in found if kind == "ptx"), key=lambda c: int(c.rstrip("af")))
    machine_code = {f"sm_{card}" for kind, card in found if kind == "elf"}
    return machine_code | {f"compute_{card}" for card in ptx[-1:]}
