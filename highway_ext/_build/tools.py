"""Finds torch's files, CUDA's, and the programs that build."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .architectures import why_no_card_is_wanted

_OLDEST_TORCH = 2, 10
_OLDEST_CUDA = 12
# What torch's CUDA headers include, with the PyPI package for any that torch does not bring.
_CUDA_HEADERS = {
    "cuda_runtime_api.h": "nvidia-cuda-runtime",
    "crt/host_defines.h": "triton",
    "nv/target": "nvidia-cuda-cccl",
    "cublas_v2.h": "nvidia-cublas",
    "cusparse.h": "nvidia-cusparse",
    "cusolverDn.h": "nvidia-cusolver",
}


class BuildError(RuntimeError):
    """Its message says what is missing or went wrong, and what to do."""


def announce(message: str) -> None:
    print(f"highway_ext: {message}", file=sys.stderr, flush=True)


def _search(path: Path, pattern: str) -> str | None:
    match = re.search(pattern, path.read_text(errors="replace"), re.M) if path.is_file() else None
    return match[1] if match else None


def _first(folders: Iterable[Path], name: str) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).exists()), None)


@dataclass(frozen=True)
class Torch:
    """A torch package, or an unpacked libtorch."""

    folder: Path
    version: str
    cuda: int | None  # the major version

    @classmethod
    def at(cls, folder: Path) -> "Torch":
        config = folder / "share/cmake/Torch/TorchConfigVersion.cmake"
        version = (
            _search(folder / "version.py", r"^__version__ = '(.*)'")
            or _search(folder / "build-version", r"(\S+)")
            or _search(config, r'PACKAGE_VERSION "(.*)"')
        )
        if version is None:
            raise BuildError(f"{folder} holds no torch")
        cuda = _search(folder / "version.py", r"^cuda\b.*'(\d+)\.") or _search(
            folder / "build-version", r"\+cu(\d+)\d"
        )
        torch = cls(folder.absolute(), version, int(cuda) if cuda else None)
        if torch.release < _OLDEST_TORCH:
            raise BuildError(f"torch is version {version}, but 2.10 or later is expected")
        return torch

    @classmethod
    def imported(cls) -> "Torch":
        import torch

        return cls.at(Path(torch.__file__).parent)

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def headers(self) -> Path:
        """The folder of torch's headers, which conda keeps outside the package."""
        elsewhere = (self.folder / "lib/libc10.so").resolve().parents[1]
        found = _first([self.folder, elsewhere], "include/ATen")
        if found is None:
            raise BuildError(f"the torch in {self.folder} has no C++ headers")
        return found.parent


def _toolkit() -> Path | None:
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(named).absolute()
    nvcc = shutil.which("nvcc")
    homes = [Path(nvcc).resolve().parents[1]] if nvcc else []
    found = _first([*homes, Path("/usr/local/cuda")], "bin/nvcc")
    return found.parents[1] if found else None


@dataclass(frozen=True)
class CudaFiles:
    """Finds CUDA's headers and libraries. Each root has an `include`, a `lib` or both."""

    roots: list[Path]

    @classmethod
    def of_toolkit(cls) -> "CudaFiles":
        home = _toolkit()
        return cls([home, *sorted(home.glob("targets/*"))] if home else [])

    @classmethod
    def for_torch(cls, torch: Torch) -> "CudaFiles":
        """Prefers the toolkit if it has torch's major version, and else pip's CUDA packages."""
        site, toolkit = torch.folder.parent, cls.of_toolkit()
        if torch.cuda == 12:  # Its packages have a folder each. Later ones share one.
            names = "cuda_runtime", "cuda_cccl", "cublas", "cusparse", "cusolver"
            packages = [site / "nvidia" / name for name in names]
        else:
            packages = [site / "nvidia" / f"cu{torch.cuda}"]
        if toolkit.major == torch.cuda:
            roots = [*toolkit.roots, *packages]
        else:
            roots = [*packages, *toolkit.roots]
        return cls([*roots, site / "triton/backends/nvidia"])

    @property
    def major(self) -> int | None:
        header = self.header("cuda_runtime_api.h")
        number = header and _search(header, r"^#define\s+CUDART_VERSION\s+(\d+)")
        return int(number) // 1000 if number else None

    @property
    def includes(self) -> list[Path]:
        """Only the folders that supply a needed header, so that versions are seldom mixed."""
        needed = {self._include_with(name) for name in _CUDA_HEADERS}
        return [root / "include" for root in self.roots if root / "include" in needed]

    def _include_with(self, name: str) -> Path | None:
        folders = (root / "include" for root in self.roots)
        return next((folder for folder in folders if (folder / name).exists()), None)

    def header(self, name: str) -> Path | None:
        return _first((root / "include" for root in self.roots), name)

    def library(self, name: str, major: int | None) -> Path | None:
        places = "lib64", "lib", f"lib/{sysconfig.get_config_var('MULTIARCH')}"
        folders = (root / place for root in self.roots for place in places)
        return _first(folders, f"lib{name}.so.{major}")


def why_bindings_lack_cuda(torch: Torch) -> str | None:
    if torch.cuda is None:
        return f"torch {torch.version} has no CUDA support"
    files = CudaFiles.for_torch(torch)
    missing = {name: package for name, package in _CUDA_HEADERS.items() if not files.header(name)}
    if files.major != torch.cuda or not files.library("cudart", torch.cuda):
        missing["cuda_runtime_api.h"] = "nvidia-cuda-runtime"
    if not files.library("cublas", torch.cuda):
        missing["cublas_v2.h"] = "nvidia-cublas"
    if not missing:
        return None
    suffix = "-cu12" if torch.cuda == 12 else f"=={torch.cuda}.*"
    packages = [name + suffix if name.startswith("nvidia") else name for name in missing.values()]
    return (
        f"CUDA {torch.cuda}'s {', '.join(missing)} could not be found "
        f"(set CUDA_HOME, or run `pip install {shlex.join(packages)}`)"
    )


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str
    cards: list[int]  # that it can compile for, such as 90

    @classmethod
    def find(cls) -> "Nvcc | None":
        home = _toolkit()
        if home is None or not (path := home / "bin" / "nvcc").is_file():
            return None

        def ask(option: str) -> str:
            return subprocess.run([path, option], capture_output=True, text=True).stdout

        release = re.search(r"release (\d+\.\d+)", ask("--version"))
        cards = [int(card) for card in re.findall(r"compute_(\d+)", ask("--list-gpu-arch"))]
        return cls(path, release[1], cards) if release else None

    @property
    def major(self) -> int:
        return int(self.version.split(".")[0])


def why_cpu_only(torch: Torch, nvcc: Nvcc | None) -> str | None:
    """Returns the reason why the GPU kernels will not be built, or None if they will."""
    if torch.cuda is not None and nvcc is None:
        return "nvcc was not found"
    if torch.cuda is not None and nvcc is not None and nvcc.major < _OLDEST_CUDA:
        return f"nvcc is version {nvcc.version}, but {_OLDEST_CUDA} or later is needed"
    return why_bindings_lack_cuda(torch) or why_no_card_is_wanted()


def words_of(*variables: str) -> list[str]:
    return [word for name in variables for word in shlex.split(os.environ.get(name, ""))]


def compiler() -> list[str]:
    command = words_of("CXX") or ["c++"]
    if shutil.which(command[0]) is None:
        raise BuildError(
            f"the C++ compiler {command[0]} was not found. Install one, as with `apt install g++`, "
            "or name it in CXX"
        )
    return command


def python_headers() -> Path:
    folder = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (folder / "Python.h").exists():
        raise BuildError(
            f"Python.h is not in {folder}. Install Python's headers, as with "
            f"`apt install python{sysconfig.get_python_version()}-dev`"
        )
    return folder


def ninja(torch: Torch) -> Path:
    """Finds ninja on the PATH, or in an environment that has not been activated."""
    beside = [Path(sys.executable).parent, *(above / "bin" for above in torch.folder.parents[3:4])]
    found = shutil.which("ninja") or _first(beside, "ninja")
    if found is None:
        raise BuildError("ninja was not found. Install it with `pip install ninja`")
    return Path(found).absolute()
