"""What is compiled, by what, and for which cards. Nothing is compiled here."""

import sys
from pathlib import Path

import pytest

from highway_ext import jit
from highway_ext._build import architectures, sources, tools
from highway_ext._build.graph import Graph
from highway_ext._build.tools import BuildError, CudaFiles, Nvcc, Torch

CUDA_12_4 = [50, 61, 70, 75, 80, 86, 89, 90]
CUDA_13 = [75, 80, 86, 89, 90, 100, 103, 110, 120, 121]


@pytest.mark.parametrize(
    ("listed", "targets"),
    [
        ("9.0", ["sm_90a"]),
        ("9.0a+PTX", ["sm_90a", "compute_90"]),
        ("8.0;8.6  8.0", ["sm_80", "sm_86"]),
        ("Turing 12.0+ptx", ["sm_75", "compute_75", "sm_120", "compute_120"]),
    ],
)
def test_architectures_are_read_as_pytorch_lists_them(monkeypatch, listed, targets):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert architectures.wanted_architectures(CUDA_13) == targets


@pytest.mark.parametrize(
    ("listed", "shown"), [("7.5 sm80", "'sm80'"), ("6.1", "6.1, but one that")]
)
def test_a_bad_architecture_is_refused(monkeypatch, listed, shown):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(ValueError, match=f"TORCH_CUDA_ARCH_LIST holds {shown}"):
        architectures.wanted_architectures(CUDA_13)


@pytest.mark.parametrize(
    ("visible", "known", "targets"),
    [
        ([], CUDA_13, "sm_75 sm_80 sm_90a sm_100 sm_120 compute_120"),
        ([], CUDA_12_4, "sm_75 sm_80 sm_90a compute_90"),
        ([90, 86, 86], CUDA_13, "sm_86 sm_90a compute_90"),
        ([120], CUDA_12_4, "sm_90a compute_90"),
    ],
)
def test_the_default_is_the_visible_cards_or_else_turing_to_blackwell(
    monkeypatch, visible, known, targets
):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(architectures, "_visible_cards", lambda: visible)
    assert architectures.wanted_architectures(known) == targets.split()


@pytest.mark.parametrize(
    ("listed", "visible", "cpu_only"),
    [("native", [], True), ("Native", [86], False), ("", [], False)],
)
def test_a_build_for_this_machine_is_cpu_only_if_it_has_no_card(
    tmp_path, torch_13, monkeypatch, listed, visible, cpu_only
):
    make_cuda(tmp_path / "toolkit", 13)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    monkeypatch.setattr(architectures, "_visible_cards", lambda: visible)
    why = tools.why_cpu_only(torch_13, Nvcc(Path("nvcc"), "13.0", CUDA_13))
    assert "no GPU was visible" in why if cpu_only else why is None


def test_without_cuda_its_sources_are_left_out():
    compiled = sources.compiled(with_cuda=False)
    assert {Path("rnn/ops.cpp"), Path("python/module.cpp")} <= set(compiled)
    assert not [path for path in compiled if "cuda" in str(path)]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def make_cuda(folder, major, without=()):
    names = [f"include/{name}" for name in tools._CUDA_HEADERS if name not in without]
    names += [f"lib/libcudart.so.{major}", f"lib/libcublas.so.{major}"]
    write(folder, dict.fromkeys(names, f"#define CUDART_VERSION  {major}020"))


@pytest.fixture
def torch_13(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    version = "__version__ = '2.11.0+cu130'\ncuda: Optional[str] = '13.0'"
    write(tmp_path, {"torch/version.py": version})
    return Torch.at(tmp_path / "torch")


@pytest.mark.parametrize(
    ("nvcc", "reason"), [(None, "nvcc was not found"), ("11.8", "version 11.8"), ("12.4", None)]
)
def test_any_nvcc_since_12_builds_the_kernels_for_any_torch(tmp_path, torch_13, nvcc, reason):
    make_cuda(tmp_path / "nvidia" / "cu13", 13)
    why = tools.why_cpu_only(torch_13, nvcc and Nvcc(Path("nvcc"), nvcc, []))
    assert reason in why if reason else why is None


@pytest.mark.parametrize(("toolkit", "first"), [(13, "toolkit"), (12, "nvidia/cu13")])
def test_the_bindings_take_the_cuda_of_torchs_version(tmp_path, torch_13, toolkit, first):
    make_cuda(tmp_path / "toolkit", toolkit)
    make_cuda(tmp_path / "nvidia" / "cu13", 13, without=["nv/target"])
    files = CudaFiles.for_torch(torch_13)
    assert files.includes[0] == tmp_path / first / "include"
    assert files.library("cublas", 13) == tmp_path / first / "lib" / "libcublas.so.13"


def test_a_missing_cuda_header_is_named_with_its_package(tmp_path, torch_13):
    make_cuda(tmp_path / "nvidia" / "cu13", 13, without=["nv/target"])
    why = tools.why_bindings_lack_cuda(torch_13)
    assert "nv/target could not be found" in why and "pip install 'nvidia-cuda-cccl==13.*'" in why


def test_an_unpacked_libtorch_is_recognised_and_an_old_one_refused(tmp_path):
    write(tmp_path, {"build-version": "2.12.1+cu128\n"})
    assert Torch.at(tmp_path) == Torch(tmp_path, "2.12.1+cu128", 12)
    write(tmp_path, {"build-version": "2.9.1+cpu\n"})
    with pytest.raises(BuildError, match=r"torch is version 2\.9\.1\+cpu, but 2\.10 or later"):
        Torch.at(tmp_path)


# It notes how many copies of itself are running, once its fellows have had time to start.
COUNTING_COMPILER = """
import os, sys, time
from pathlib import Path

running = Path("running")
running.mkdir(exist_ok=True)
(running / str(os.getpid())).touch()
deadline = time.monotonic() + 30
while len(os.listdir(running)) < int(os.environ["MAX_JOBS"]) and time.monotonic() < deadline:
    if os.path.exists("counts"):
        break
    time.sleep(0.01)
time.sleep(0.1)
print(len(os.listdir(running)), file=open("counts", "a"), flush=True)
(running / str(os.getpid())).unlink()
Path(sys.argv[sys.argv.index("-o") + 1]).touch()
"""


@pytest.mark.parametrize("jobs", [1, 5])
def test_max_jobs_is_how_many_compilers_run_at_once(tmp_path, monkeypatch, jobs):
    write(tmp_path, {"compiler.py": COUNTING_COMPILER, "products/lib/libhighway_kernels.so": ""})
    monkeypatch.setenv("CXX", f"'{sys.executable}' -S compiler.py")
    monkeypatch.setenv("MAX_JOBS", str(jobs))
    graph = Graph(tmp_path, Torch.imported(), with_cuda=False)
    graph.add_library()
    graph.run(quiet=True)
    assert max(map(int, (tmp_path / "counts").read_text().split())) == jobs


def jit_sources(*families):
    paths = [Path(path) for path in jit.arguments(*families)["sources"]]
    assert len({path.with_suffix("").name for path in paths}) == len(paths)
    return {line.split('"')[1] for path in paths for line in path.read_text().splitlines()}


def test_the_jit_takes_the_families_asked_for_and_registers_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    one, every = jit_sources("Histogram"), jit_sources()
    assert {"histogram/ops.cpp", "python/histogram.cpp", "python/module.cpp"} <= one < every
    assert not [name for name in one if "rnn" in name or "conv" in name or "int8" in name]
    assert {"rnn/ops.cpp", "conv/gradients.cpp", "int8/layers/ops.cpp"} <= every
    assert not [name for name in every if name.endswith(("library.cpp", "autograd.cpp"))]


@pytest.mark.parametrize("function", [jit.arguments, jit.load])
@pytest.mark.parametrize("family", ["histograms", "python", ["conv"]], ids=str)
def test_the_jit_refuses_an_unknown_family(function, family):
    with pytest.raises(ValueError, match=r"a family is .*, but one of \['conv', 'histogram'"):
        function(family)
