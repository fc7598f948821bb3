"""What is compiled, by what, and for which cards. Nothing is compiled here."""

import json
import platform
import re
import sys
from pathlib import Path

import pytest

from highway_ext import jit
from highway_ext._build import architectures, notice, sources, tools
from highway_ext._build.graph import Graph
from highway_ext._build.tools import BuildError, CudaFiles, Nvcc, Torch

CUDA_12_4 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
CUDA_12_8 = [*CUDA_12_4, 100, 101, 120]
CUDA_13 = [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121]


@pytest.mark.parametrize(
    ("listed", "targets"),
    [
        ("9.0", ["sm_90a"]),
        ("9.0a+PTX", ["sm_90a", "compute_90"]),
        ("8.0;8.6  8.0", ["sm_80", "sm_86"]),
        ("Turing 12.0+ptx", ["sm_75", "compute_75", "sm_120", "compute_120"]),
        ("Ampere+Tegra+PTX;Blackwell+Tegra", ["sm_87", "compute_87", "sm_110"]),
    ],
)
def test_architectures_are_read_as_pytorch_lists_them(monkeypatch, listed, targets):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert architectures.wanted_architectures(CUDA_13, "13.0") == targets


def test_every_name_that_torch_has_for_a_card_is_read():
    source = (Torch.imported().folder / "utils" / "cpp_extension.py").read_text()
    named = re.findall(r"\('([A-Z][\w+]+)', '(\d+\.\d)[^']*'\)", source)
    assert len(named) >= 14
    for name, oldest in named:
        assert architectures.parse_architectures(name)[0].startswith(
            f"sm_{oldest.replace('.', '')}"
        )


def test_thor_gets_the_number_that_the_toolkit_has_for_it(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Blackwell+Tegra")
    assert architectures.wanted_architectures(CUDA_12_8, "12.8") == ["sm_101"]


@pytest.mark.parametrize(("nvcc", "target"), [("12.0", "90"), ("12.2", "90"), ("12.3", "90a")])
def test_an_old_nvcc_leaves_out_the_hopper_tier_and_says_so(monkeypatch, nvcc, target):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 Hopper")
    targets = architectures.wanted_architectures(CUDA_12_4, nvcc)
    assert targets == ["sm_80", f"sm_{target}", "compute_90"]
    note = architectures.what_is_left_out(targets)
    assert (
        "hopper tier is left out, since it needs nvcc 12.3" in note if target == "90" else not note
    )


@pytest.mark.parametrize("visible", [[70], [70, 90]])
def test_a_visible_card_that_nvcc_has_dropped_stops_the_build(monkeypatch, visible):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "native")
    monkeypatch.setattr(architectures, "_visible_cards", lambda: visible)
    with pytest.raises(ValueError, match=r"capability 7.0, but .* starts at 7.5. Name a CUDA 12"):
        architectures.wanted_architectures(CUDA_13, "13.0")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert architectures.wanted_architectures(CUDA_13, "13.0") == ["sm_90a"]


@pytest.mark.parametrize(("known", "thor"), [(CUDA_12_8, "sm_101"), (CUDA_13, "sm_110")])
def test_the_default_on_arm_has_the_jetsons_too(monkeypatch, known, thor):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(architectures, "_visible_cards", list)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    expected = f"sm_75 sm_80 sm_87 sm_90a sm_100 {thor} sm_120 compute_120"
    assert architectures.wanted_architectures(known, "12.8") == expected.split()


def test_a_card_that_is_newer_than_nvcc_is_refused_by_name_with_its_toolkit(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Blackwell")
    with pytest.raises(ValueError, match=r"holds 10.0, .* CUDA 12.8 or later"):
        architectures.wanted_architectures(CUDA_12_4, "12.4")


@pytest.mark.parametrize(
    ("listed", "shown"),
    [("7.5 sm80", "'sm80'"), ("6.1", "6.1, but one that.* CUDA 12"), ("Kepler", "3.5.* No supp")],
)
def test_a_bad_architecture_is_refused(monkeypatch, listed, shown):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    with pytest.raises(ValueError, match=f"TORCH_CUDA_ARCH_LIST holds {shown}"):
        architectures.wanted_architectures(CUDA_13, "13.0")


@pytest.mark.parametrize(
    ("visible", "known", "targets"),
    [
        ([], CUDA_13, "sm_75 sm_80 sm_90a sm_100 sm_120 compute_120"),
        ([], CUDA_12_4, "sm_75 sm_80 sm_90a compute_90"),
        ([90, 86, 86], CUDA_13, "sm_86 sm_90a compute_90"),
        ([120], CUDA_12_4, "sm_90a compute_90"),
        ([103, 120], CUDA_12_8, "sm_100 compute_100 sm_120 compute_120"),
        ([60, 87], CUDA_12_4, "sm_60 sm_87 compute_87"),
    ],
)
def test_the_default_is_the_visible_cards_or_else_turing_to_blackwell(
    monkeypatch, visible, known, targets
):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(architectures, "_visible_cards", lambda: visible)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    assert architectures.wanted_architectures(known, "12.4") == targets.split()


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
    assert {Path("rnn/forward.cpp"), Path("python/module.cpp")} <= set(compiled)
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


@pytest.mark.parametrize(
    "place",
    [
        "toolkit/EULA.txt",
        "nvidia_cuda_runtime-13.0.dist-info/licenses/License.txt",
        "share/doc/libcudart13/copyright",
        "cache/info/licenses/LICENSE",
    ],
)
def test_the_runtimes_notice_holds_the_agreement_if_the_toolkit_has_it(tmp_path, place):
    runtime = tmp_path / "toolkit" / "lib" / "libcudart.so.13"
    record = json.dumps({"extracted_package_dir": str(tmp_path / "cache")})
    write(tmp_path, {"toolkit/conda-meta/cuda-cudart-13.0.json": record})
    alone = notice.for_runtime(runtime)
    assert alone.startswith(b"libcudart.so.13") and b"NVIDIA Corporation" in alone
    write(tmp_path, {place: "the terms"})
    assert notice.for_runtime(runtime) == alone + b"\nthe terms"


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
    assert {"rnn/forward.cpp", "conv/gradients.cpp", "int8/layers/pointwise_ops.cpp"} <= every
    assert not [name for name in every if name.endswith(("library.cpp", "autograd.cpp"))]


@pytest.mark.parametrize("function", [jit.arguments, jit.load])
@pytest.mark.parametrize("family", ["histograms", "python", ["conv"]], ids=str)
def test_the_jit_refuses_an_unknown_family(function, family):
    with pytest.raises(ValueError, match=r"a family is .*, but one of \['conv', 'histogram'"):
        function(family)
