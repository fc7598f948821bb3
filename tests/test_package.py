"""The built package, the loader, and `python -m highway_ext`."""

import ast
import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import highway_ext
from highway_ext._build import sources
from highway_ext._build.graph import KERNELS, MODULE
from highway_ext._core import loader

from .binaries import architectures_in, output_of, tool

ROOT = Path(__file__).parents[1]


def test_the_report_names_versions_architectures_and_kernels():
    report = subprocess.check_output([sys.executable, "-m", "highway_ext"], cwd=ROOT, text=True)
    assert f"torch {torch.__version__}" in report
    assert " ".join(loader.BUILT["architectures"] or ["CPU only"]) in report
    if torch.cuda.is_available():
        assert torch.cuda.get_device_name() in report and "HighwayLSTM, torch.float16" in report
    else:
        assert "GPU: none found" in report


def test_a_cpu_only_build_says_so_when_handed_a_cuda_tensor(monkeypatch):
    monkeypatch.setitem(loader.BUILT, "why_cpu_only", "nvcc was not found")
    lstm = highway_ext.HighwayLSTM(4, 6)
    message = "input is on cuda:0, but highway_ext was built for the CPU only, because nvcc was not"
    with FakeTensorMode(), pytest.raises(RuntimeError, match=message):
        lstm(torch.empty(5, 3, 4, device="cuda:0"))


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """Of the built package, with its sources. A Python that starts here imports it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    shutil.copytree(sources.CSRC, tmp_path / "csrc")
    return shutil.copytree(sources.PACKAGE, tmp_path / "highway_ext")


def failure_of(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr[done.stderr.rindex("ImportError: ") :]


def test_an_unbuilt_checkout_offers_the_jit_and_says_how_to_build_the_rest(copy):
    (copy / "_built.json").unlink()
    program = "import highway_ext; highway_ext.jit.arguments(); highway_ext.conv2d"
    assert re.search(r"has not been built.*pip install", failure_of(program))
    subprocess.run([sys.executable, "-c", program.rpartition(";")[0]], check=True)


@pytest.mark.parametrize(
    ("compiler", "edited", "advice"),
    [
        ("no-such-g++", False, "compiler no-such-g++ was not found. Install one, as with `apt"),
        ("sh -c 'echo out of memory; exit 1'", False, "\nout of memory"),
        ("c++", True, "are not those that the kernels were built from. Build them all with `pip"),
    ],
)
def test_a_rebuild_that_cannot_be_done_says_why(copy, monkeypatch, compiler, edited, advice):
    digest = "of other sources" if edited else sources.fingerprint_of_sources()
    record = loader.BUILT | {"torch": "1.0.0", "sources": digest}
    (copy / "_built.json").write_text(json.dumps(record))
    monkeypatch.setenv("CXX", compiler)
    message = failure_of("import highway_ext")
    assert f"built for torch 1.0.0, but torch {torch.__version__} is installed" in message
    assert advice in message


def test_a_module_that_does_not_load_is_rebuilt_though_the_versions_agree(copy, monkeypatch):
    (copy / MODULE).write_bytes(b"")
    monkeypatch.setenv("CXX", "no-such-g++")
    message = failure_of("import highway_ext")
    assert re.search(
        r"did not load \(.*too short\), and the bindings could not be rebuilt", message
    )


def test_the_kernels_need_nothing_of_torch():
    needed = output_of(
        tool("readelf"), "--dynamic", "--dyn-syms", "--wide", loader.FOLDER / KERNELS
    )
    assert "libstdc++" in needed
    assert not re.findall(r"lib(?:torch|c10)\S*|UND _ZN\w?(?:2at|3c10|5torch)\S*", needed)


@pytest.mark.skipif(not loader.BUILT["architectures"], reason="needs a CUDA build")
def test_the_kernels_hold_code_for_the_recorded_architectures():
    assert architectures_in(loader.FOLDER) == set(loader.BUILT["architectures"])


def test_the_import_neither_starts_cuda_nor_loads_the_slow_modules():
    program = """
import json, sys, torch
before = set(sys.modules)
import highway_ext
assert not torch.cuda.is_initialized()
assert not (torch.cuda.is_available() and torch._C._cuda_hasPrimaryContext(0))
print(json.dumps(list(set(sys.modules) - before)))
"""
    added = json.loads(output_of(sys.executable, "-c", program, cwd=ROOT))
    installed = set(packages_distributions()) - {"highway_ext", "torch", "numpy"}
    assert "highway_ext.native" in added
    assert not installed & set(added)
    assert not {"torch._dynamo", "torch._inductor", "torch.utils.cpp_extension"} & set(added)


def test_the_native_modules_hints_have_its_functions_and_their_parameters():
    stub = ast.parse((sources.PACKAGE / "native.pyi").read_text())
    hinted = {
        node.name: [argument.arg for argument in node.args.args]
        for node in stub.body
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
    }
    assert hinted == {
        name: re.findall(r"(\w+): ", function.__doc__.splitlines()[0])
        for name, function in vars(highway_ext.native).items()
        if not name.startswith("_")
    }


def test_the_package_ships_the_public_headers_which_include_nothing_private():
    shipped = Path(*highway_ext.include_paths(), "highway_ext")
    names = {path.name for path in shipped.iterdir()}
    assert names == {path.name for path in (ROOT / "csrc/include/highway_ext").iterdir()}
    included = {
        name: re.findall(r'#include "(.*)"', (shipped / name).read_text()) for name in names
    }
    assert set(included["highway_ext.h"]) == names - {"highway_ext.h"}
    assert all(set(headers) <= names for headers in included.values())


def test_a_copy_of_the_package_loads_its_own_libraries(copy):
    program = "import highway_ext as h; print(open('/proc/self/maps').read(), *h.library_paths())"
    printed = output_of(sys.executable, "-c", program)
    loaded = set(re.findall(r"/.*libhighway_\w+\.so", printed))
    assert loaded == {f"{copy}/lib/libhighway_ext.so", f"{copy}/{KERNELS}"}
    assert printed.endswith(f" {copy}/lib\n")


@pytest.mark.parametrize("seed", [1])
def test_a_test_with_a_seed_of_its_own_still_starts_from_seeded_generators(seed):
    assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(0)))
    assert np.random.rand() == np.random.RandomState(0).rand()
