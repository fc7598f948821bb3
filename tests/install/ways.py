"""Every way of installing, each in a fresh environment. scripts/installs runs this file.

It downloads torch and compiles, so pytest collects it only when it is named.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from highway_ext import jit
from highway_ext._build.architectures import wanted_architectures
from highway_ext._build.graph import NOTICE, Graph
from highway_ext._build.tools import Nvcc, Torch

from ..binaries import architectures_in
from .environment import NEWEST, NO_NVCC, OLDEST, UV, Environment, micromamba

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "guide" / "extensions.md").read_text()
JIT_EXAMPLE, LOAD_EXAMPLE, EXTENSION_EXAMPLE = re.findall(r"```python\n(.*?)```", GUIDE, re.S)
NVCC = Nvcc.find()
CARD = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
# With the cards of the build in the checkout, the compiler's cache serves these builds too.
LISTED = os.environ.get("TORCH_CUDA_ARCH_LIST") or "{}.{}".format(*CARD)
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("TORCH_CUDA_ARCH_LIST", LISTED)
    ARCHITECTURES = wanted_architectures(NVCC.cards, NVCC.version) if NVCC else []

slow = pytest.mark.slow
needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs nvcc")


@pytest.fixture(scope="session")
def variables(tmp_path_factory):
    unwanted = "VIRTUAL_ENV", "PYTHONPATH"
    chosen = {name: value for name, value in os.environ.items() if name not in unwanted}
    folders = [folder for folder in os.get_exec_path() if Path(folder) != Path(sys.prefix, "bin")]
    if ccache := shutil.which("ccache"):  # Most of the builds repeat another.
        launchers = tmp_path_factory.mktemp("ccache")
        (launchers / "c++").symlink_to(ccache)
        folders.insert(0, str(launchers))
        chosen.setdefault("CCACHE_DIR", str(launchers / "cache"))
        chosen["CCACHE_NOHASHDIR"] = "1"
        if NVCC:
            chosen.setdefault("PYTORCH_NVCC", f"ccache {NVCC.path}")
    return chosen | {
        "PATH": os.pathsep.join(folders),
        "TORCH_CUDA_ARCH_LIST": LISTED,
    }


@pytest.fixture
def fresh(tmp_path, variables):
    yield Environment(tmp_path, variables)
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree as one commit, without anything that was built in it."""
    folder = tmp_path_factory.mktemp("repository")
    listing = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ["init"], ["add", "."], [*author, "commit", "--message", "test"]:
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def checkout(repository, tmp_path):
    return shutil.copytree(repository, tmp_path / "a checkout")


def distribution(kind, source, factory, variables):
    builder = Environment(factory.mktemp(kind), variables)
    builder.run(UV, "build", "--python", sys.executable, f"--{kind}", "--out-dir", "dist", source)
    return next(builder.folder.glob("dist/highway_ext*"))


@pytest.fixture(scope="session")
def sdist(repository, tmp_path_factory, variables):
    source = shutil.copytree(repository, tmp_path_factory.mktemp("source") / "checkout")
    return distribution("sdist", source, tmp_path_factory, variables)


@pytest.fixture(scope="session")
def wheel(sdist, tmp_path_factory, variables):
    """For the newest torch, and with GPU kernels if there is an nvcc."""
    return distribution("wheel", sdist, tmp_path_factory, variables)


def test_the_wheel_holds_the_type_hints_and_every_source(wheel):
    names = {name.removeprefix("highway_ext/") for name in zipfile.ZipFile(wheel).namelist()}
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/**/*.*")}
    assert names >= {"py.typed", "native.pyi", *sources}
    assert (str(NOTICE) in names) == any("libcudart" in name for name in names) == bool(NVCC)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_wheel_runs_with_no_compiler(fresh, wheel, installer):
    fresh.create(NEWEST).install(installer, wheel)
    built = fresh.run_families(rebuilds=0, PATH="/nonexistent", **NO_NVCC)
    assert Path(built["package"]).is_relative_to(fresh.prefix)
    assert built["architectures"] == ARCHITECTURES
    if NVCC:
        assert architectures_in(Path(built["package"])) == set(ARCHITECTURES)


@pytest.fixture(params=["sdist", "git", "editable"])
def source(request, sdist, checkout):
    """The arguments that name it."""
    ways = {"sdist": [sdist], "git": [f"git+{checkout.as_uri()}"], "editable": ["-e", checkout]}
    return ways[request.param]


def is_installed_from(source, built, environment):
    place = source[1] if source[0] == "-e" else environment.prefix
    return Path(built["package"]).is_relative_to(place)


@pytest.mark.parametrize(
    ("installer", "release"), [("pip", OLDEST), pytest.param("uv", NEWEST, marks=slow)]
)
def test_a_source_builds_beside_torch_with_no_nvcc(fresh, source, installer, release):
    fresh.create(release, "an environment")
    fresh.install(installer, "--no-build-isolation", *source, **NO_NVCC)
    built = fresh.run_families(rebuilds=0)
    assert built["why_cpu_only"] == "nvcc was not found"
    assert is_installed_from(source, built, fresh)


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=slow)])
def test_a_source_builds_in_isolation_for_another_torch_than_the_users(fresh, source, installer):
    fresh.create(OLDEST).install(installer, *source)
    built = fresh.run_families(rebuilds=1)
    assert built["torch"].startswith("2.10.") and built["architectures"] == ARCHITECTURES
    assert is_installed_from(source, built, fresh)


def test_a_downgrade_of_torch_rebuilds_the_bindings_once(fresh, wheel):
    fresh.create(NEWEST).install("uv", wheel)
    fresh.install("uv", OLDEST)
    printed = fresh.execute("import highway_ext", succeeds=False, PATH="/nonexistent")
    assert "the C++ compiler c++ was not found. Install one, as with `apt install g++`" in printed

    # With no nvcc to call, a build of any GPU kernel would fail.
    with fresh.killed_while_compiling("import highway_ext"):
        built = fresh.run_families(rebuilds=1, copies=8, PYTORCH_NVCC="false")
    assert built["torch"].startswith("2.10.") and built["architectures"] == ARCHITECTURES
    assert fresh.run_families(rebuilds=0, PATH="/nonexistent", **NO_NVCC) == built
    fresh.execute(EXTENSION_EXAMPLE, PATH=f"{fresh.python.parent}:{fresh.variables['PATH']}")

    # Some of CUDA 12's packages have overwritten files of CUDA 13's, which torch itself needs.
    fresh.install("uv", "--upgrade", "--reinstall", NEWEST)
    assert not fresh.run_families(rebuilds=0)["torch"].startswith("2.10.")


@slow
@needs_nvcc
def test_an_upgrade_of_torch_keeps_the_gpu_kernels_even_with_no_toolkit(fresh, sdist):
    fresh.create(OLDEST).install("pip", "--no-build-isolation", sdist)
    assert fresh.run_families(rebuilds=0)["architectures"] == ARCHITECTURES
    fresh.install("uv", "--upgrade-package", "torch", NEWEST)
    assert fresh.run_families(rebuilds=1, **NO_NVCC)["architectures"] == ARCHITECTURES


def build_example_with_cmake(environment, *, configure):
    """Returns what the build printed."""
    printed = ""
    if configure:
        (prefix,) = environment.prefix.glob("lib/python3.??/site-packages/highway_ext/share/cmake")
        source = ROOT / "examples" / "libtorch"
        printed = environment.run("cmake", "-S", source, "-B", "b", f"-DCMAKE_PREFIX_PATH={prefix}")
    printed += environment.run("cmake", "--build", "b")
    assert "held-out accuracy" in environment.run(environment.folder / "b" / "train_cnn")
    return printed


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_a_cmake_project_follows_a_change_of_torch(fresh, wheel):
    fresh.create(NEWEST).install("uv", wheel)
    assert "rebuilding" not in build_example_with_cmake(fresh, configure=True)
    fresh.install("uv", OLDEST)
    assert "rebuilding the bindings" in build_example_with_cmake(fresh, configure=False)
    (library,) = fresh.folder.glob("a cache/highway_ext/*/lib/libhighway_ext.so")
    assert str(library) in fresh.run("ldd", "b/train_cnn")
    made = library.stat().st_mtime_ns
    fresh.run_families(rebuilds=1)  # Only the Python module is left to build.
    assert library.stat().st_mtime_ns == made


@slow
@pytest.mark.parametrize("kind", ["sdist", "wheel"])
def test_a_cpu_only_torch_works(fresh, kind, request):
    fresh.create_with_cpu_torch()
    fresh.install("pip", "--no-build-isolation", request.getfixturevalue(kind))
    built = fresh.run_families(rebuilds=int(kind == "wheel"))
    assert built["architectures"] == []
    assert built["why_cpu_only"].endswith("has no CUDA support") or not NVCC
    if shutil.which("cmake"):
        build_example_with_cmake(fresh, configure=True)


@pytest.mark.parametrize(
    ("release", "listed", "expected"),
    [
        ("12.0", "5.0 9.0", {"sm_50", "sm_90"}),
        pytest.param("12.2", "6.0 8.7", {"sm_60", "sm_87"}, marks=slow),
        pytest.param("12.4", "9.0", {"sm_90a"}, marks=slow),
    ],
)
def test_the_kernels_compile_with_an_old_nvcc(
    fresh, variables, monkeypatch, release, listed, expected
):
    """The bindings do not pass through nvcc, so they are left out."""
    cuda = fresh.folder / "cuda"
    micromamba(cuda, f"cuda-nvcc={release}.*")
    (accepted,) = cuda.glob("bin/*-g++")  # The system's may be too new for this nvcc.
    own = {"CUDA_HOME": cuda, "CC": accepted, "PYTORCH_NVCC": "", "TORCH_CUDA_ARCH_LIST": listed}
    for name, value in (variables | own).items():
        monkeypatch.setenv(name, str(value))
    nvcc, graph = Nvcc.find(), Graph(fresh.folder / "build", Torch.imported(), with_cuda=True)
    assert nvcc.version == release
    graph.add_kernels(nvcc, wanted_architectures(nvcc.cards, nvcc.version))
    graph.run(quiet=True)
    micromamba(fresh.folder / "reader", "cuda-cuobjdump=12.4.*")  # CUDA 13's refuses some of it.
    monkeypatch.setenv("PATH", str(fresh.folder / "reader" / "bin"), prepend=os.pathsep)
    assert architectures_in(graph.products) == expected


@slow
def test_the_kernels_compile_for_pascal_under_cuda_12(fresh, sdist):
    cuda = fresh.folder / "cuda"
    micromamba(cuda, "cuda-nvcc=12.*")
    options = {"CUDA_HOME": cuda, "PYTORCH_NVCC": "", "TORCH_CUDA_ARCH_LIST": "6.1"}
    fresh.create(OLDEST).install("pip", "--no-build-isolation", sdist, **options)
    built = fresh.run_families(rebuilds=0, CUDA_VISIBLE_DEVICES="")
    assert built["nvcc"].startswith("12.")
    assert architectures_in(Path(built["package"])) == {"sm_61"}


def test_the_jit_works_in_a_checkout_that_was_never_installed(fresh, checkout):
    loaded = "\nassert 'libhighway' not in open('/proc/self/maps').read()"
    fresh.create(OLDEST).execute(JIT_EXAMPLE + loaded, PYTHONPATH=checkout, **NO_NVCC)


@slow
def test_the_jit_builds_the_whole_module_beside_the_loaded_library(fresh, wheel):
    fresh.create(NEWEST).install("uv", wheel)
    whole = JIT_EXAMPLE.replace('arguments("conv", "histogram")', "arguments()")
    fresh.execute(whole + "\nassert dir(cpp) == dir(highway_ext.native)")


def test_eight_jit_loads_of_one_family_build_once_after_a_killed_build(fresh, wheel):
    fresh.create(OLDEST).install("uv", wheel)
    fresh.variables |= NO_NVCC
    fresh.execute("import highway_ext")
    program = LOAD_EXAMPLE + "assert not hasattr(cpp, 'backward')\n"
    program += "from highway_ext import jit\n" + doctest.script_from_examples(jit.load.__doc__)
    program += "assert highway_ext.jit.load('HISTOGRAM') is cpp"
    with fresh.killed_while_compiling(program):
        assert fresh.execute(program, copies=8).count("building histogram") == 1
    assert "building" not in fresh.execute(program, PATH="/nonexistent")
