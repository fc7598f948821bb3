"""The compilers keep the properties that our speed and our exactness rest on."""

import platform
import re

import pytest

from highway_ext._build.graph import KERNELS
from highway_ext._build.sources import CSRC
from highway_ext._core.loader import BUILT, FOLDER

from .binaries import output_of, tool


@pytest.mark.skipif("sm_90a" not in BUILT["architectures"], reason="needs a build for Hopper")
def test_hoppers_products_overlap(tmp_path):
    """If anything but a wgmma writes to its sums, ptxas makes the kernel wait after every one."""
    output_of(tool("cuobjdump"), "-xelf", "sm_90", FOLDER / KERNELS, cwd=tmp_path)
    names = rb"rnn_bulk_forward|rnn_bulk_backward|hopper_kernel|stem_kernel"
    cubins = [path for path in tmp_path.iterdir() if re.search(names, path.read_bytes())]
    assert len(cubins) == 4
    for cubin in cubins:
        kernels = output_of(tool("cuobjdump"), "-sass", cubin).split("Function : ")
        kernels = [kernel for kernel in kernels if "GMMA" in kernel]
        assert kernels, cubin.name
        for kernel in kernels:  # Only a product that names a scoreboard can be waited for.
            assert any("gsb" not in line for line in re.findall("GMMA.*", kernel)), kernel[:200]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize(
    ("header", "value", "fused"),
    [
        ("int8/arithmetic.h", "a * b + c", True),
        ("int8/arithmetic.h", "highway_ext::int8::scale_sum(a, b) + c", False),
        ("histogram/arithmetic.h", "highway_ext::histogram::between(a, b, c)", False),
        ("histogram/arithmetic.h", "highway_ext::histogram::between<double>(a, b, c)", False),
    ],
)
def test_a_users_fma_flag_fuses_none_of_the_shared_arithmetic(tmp_path, header, value, fused):
    source = tmp_path / "probe.cpp"
    source.write_text(
        f'#include "{header}"\nauto f(float a, float b, float c) {{ return {value}; }}'
    )
    flags = "-std=c++17", "-O2", "-mfma", "-ffp-contract=fast", f"-I{CSRC}"
    assert ("vfmadd" in output_of(tool("c++"), *flags, "-S", "-o", "-", source)) == fused
