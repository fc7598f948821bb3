"""The one description of the native sources and flags. It imports nothing from this package."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

# Built when no card is visible. Each also runs on the later cards of its major version.
_DEFAULT_ARCHITECTURES = "7.5 8.0 9.0 10.0 12.0+PTX"
_NAMED_ARCHITECTURES = {
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
}


@dataclass(frozen=True)
class Recipe:
    library_sources: list[Path]  # of libhighway_ext.so, which has no Python in it
    python_sources: list[Path]  # of the pybind11 module
    public_headers: list[Path]
    cxx_flags: list[str]
    nvcc_flags: list[str]
    link_flags: list[str]
    libraries: list[str]
    architectures: list[str]  # such as sm_90a and compute_120; empty in a CPU-only build
    record: dict[str, Any]  # for the loader, the CMake package and `python -m highway_ext`


def parse_architectures(listed: str) -> list[str]:
    """Turns a value of TORCH_CUDA_ARCH_LIST into nvcc's names for the code to generate."""
    targets = []
    for word in listed.replace(";", " ").split():
        for entry in _NAMED_ARCHITECTURES.get(word.lower(), word).split():
            match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+ptx)?", entry.lower())
            if not match:
                raise ValueError(
                    f"TORCH_CUDA_ARCH_LIST holds {entry!r}, "
                    "but entries such as 8.6, 9.0+PTX or Hopper are expected"
                )
            number = match[1] + match[2]
            # Plain sm_90 lacks instructions that the Hopper kernels need.
            targets.append(f"sm_{number}{'a' if number == '90' else match[3]}")
            if match[4]:
                targets.append(f"compute_{number}")
    return list(dict.fromkeys(targets))


def _wanted_architectures() -> str:
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if listed and listed.lower() != "native":
        return listed
    cards = sorted({torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())})
    if not cards:
        return _DEFAULT_ARCHITECTURES
    return " ".join(f"{major}.{minor}" for major, minor in cards) + "+PTX"


def _nvcc_version() -> str | None:
    if cpp_extension.CUDA_HOME is None:
        return None
    nvcc = Path(cpp_extension.CUDA_HOME, "bin", "nvcc")
    if not nvcc.exists():
        return None
    match = re.search(
        r"release (\d+\.\d+)", subprocess.check_output([nvcc, "--version"], text=True)
    )
    return match[1] if match else None


def _why_cpu_only(nvcc: str | None) -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA support"
    if nvcc is None:
        return "nvcc was not found"
    if nvcc.split(".")[0] != torch.version.cuda.split(".")[0]:
        return f"nvcc is version {nvcc}, but torch was built with CUDA {torch.version.cuda}"
    return None


def _needs_cuda(path: Path) -> bool:
    return path.suffix == ".cu" or path.parent.name == "cuda" or path.stem.endswith("_cuda")


def recipe(csrc: Path) -> Recipe:
    """Describes the build that suits this machine and the installed torch."""
    nvcc = _nvcc_version()
    why_cpu_only = _why_cpu_only(nvcc)
    sources = sorted([*csrc.rglob("*.cpp"), *csrc.rglob("*.cu")])
    # Without OpenMP, at::parallel_for runs on one thread, in silence.
    cxx_flags = ["-O3", "-g0", "-fopenmp", "-Wall", "-Wno-psabi"]
    if why_cpu_only:
        print(f"highway_ext: building for the CPU only: {why_cpu_only}", file=sys.stderr)
        sources = [path for path in sources if not _needs_cuda(path)]
        architectures = []
    else:
        cxx_flags.append("-DHIGHWAY_EXT_WITH_CUDA")
        architectures = parse_architectures(_wanted_architectures())
    gencodes = [
        f"-gencode=arch=compute_{target.split('_')[1]},code={target}" for target in architectures
    ]
    return Recipe(
        library_sources=[path for path in sources if not path.is_relative_to(csrc / "python")],
        python_sources=[path for path in sources if path.is_relative_to(csrc / "python")],
        public_headers=sorted((csrc / "include").rglob("*.h")),
        cxx_flags=cxx_flags,
        nvcc_flags=["-O3", "-lineinfo", "-Xfatbin=-compress-all", *gencodes],
        link_flags=["-fopenmp"],
        libraries=["cublas"] if architectures else [],
        architectures=architectures,
        record={
            "torch": str(torch.__version__),
            "nvcc": nvcc,
            "architectures": architectures,
            "why_cpu_only": why_cpu_only,
        },
    )
