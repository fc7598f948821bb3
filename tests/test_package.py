"""The build recipe, the loader, and `python -m highway_ext`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import cpp_extension

import highway_ext
from highway_ext import _build, _loader

ROOT = Path(__file__).parents[1]


def test_the_report_names_versions_architectures_and_kernels():
    report = subprocess.check_output([sys.executable, "-m", "highway_ext"], cwd=ROOT, text=True)
    assert f"torch {torch.__version__}" in report
    assert " ".join(_loader.BUILT["architectures"] or ["CPU only"]) in report
    if torch.cuda.is_available():
        assert torch.cuda.get_device_name() in report and "HighwayLSTM, torch.float16" in report
    else:
        assert "GPU: none found" in report


@pytest.mark.parametrize(
    ("listed", "targets"),
    [
        ("9.0", ["sm_90a"]),
        ("9.0a+PTX", ["sm_90a", "compute_90"]),
        ("8.0;8.6  8.0", ["sm_80", "sm_86"]),
        ("Turing 12.0+ptx", ["sm_75", "compute_75", "sm_120", "compute_120"]),
    ],
)
def test_architectures_are_read_as_pytorch_lists_them(listed, targets):
    assert _build.parse_architectures(listed) == targets


def test_a_bad_architecture_is_refused():
    with pytest.raises(ValueError, match="TORCH_CUDA_ARCH_LIST holds 'sm80'"):
        _build.parse_architectures("7.5 sm80")


def test_without_nvcc_the_recipe_is_for_the_cpu_alone(monkeypatch):
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    recipe = _build.recipe(ROOT / "csrc")
    assert recipe.record["why_cpu_only"] == "nvcc was not found"
    assert ROOT / "csrc/lstm/ops.cpp" in recipe.library_sources
    assert ROOT / "csrc/python/module.cpp" in recipe.python_sources
    sources = recipe.library_sources + recipe.python_sources
    assert not [path for path in sources if "cuda" in str(path.relative_to(ROOT))]


def test_a_cpu_only_build_says_so_when_handed_a_cuda_tensor(monkeypatch):
    monkeypatch.setitem(_loader.BUILT, "why_cpu_only", "nvcc was not found")
    lstm = highway_ext.HighwayLSTM(4, 6)
    message = "input is on cuda:0, but highway_ext was built for the CPU only, because nvcc was not"
    with FakeTensorMode(), pytest.raises(RuntimeError, match=message):
        lstm(torch.empty(5, 3, 4, device="cuda:0"))


def test_an_unbuilt_checkout_says_how_to_build_it(tmp_path):
    with pytest.raises(ImportError, match=r"has not been built.*pip install"):
        _loader._read_record(tmp_path)


def test_a_build_for_another_torch_says_how_to_rebuild_it(tmp_path):
    (tmp_path / "_built.json").write_text(json.dumps({"torch": "1.0.0"}))
    with pytest.raises(ImportError, match=r"built for torch 1\.0\.0.*--no-build-isolation"):
        _loader._read_record(tmp_path)


def test_the_package_ships_the_public_headers_which_include_nothing_private():
    shipped = Path(highway_ext.__file__).parent / "include" / "highway_ext"
    names = {path.name for path in shipped.iterdir()}
    assert names == {path.name for path in (ROOT / "csrc/include/highway_ext").iterdir()}
    included = {
        name: re.findall(r'#include "(.*)"', (shipped / name).read_text()) for name in names
    }
    assert set(included["highway_ext.h"]) == names - {"highway_ext.h"}
    assert all(set(headers) <= names for headers in included.values())


def test_a_copy_of_the_package_loads_its_own_library(tmp_path):
    copy = shutil.copytree(Path(highway_ext.__file__).parent, tmp_path / "highway_ext")
    program = "import highway_ext; print(open('/proc/self/maps').read())"
    mapped = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert set(re.findall(r"/.*libhighway_ext\.so", mapped)) == {f"{copy}/lib/libhighway_ext.so"}
