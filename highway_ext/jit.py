"""Builds the pybind11 module from the sources, with `torch.utils.cpp_extension.load`.

It needs no earlier build, and works in a checkout that was never installed. The module has the
functions of `highway_ext.native`, and registers no operators.
"""

import os
import shutil
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

from ._build import cache, flags, sources, tools
from ._build.architectures import wanted_architectures, what_is_left_out
from ._build.graph import for_ninja
from ._build.tools import Nvcc, Torch

__all__ = ["arguments", "load"]

# Each family's folder in csrc. The one for faults has only operators, so the JIT never builds it.
_FOLDERS = {"conv": "conv", "histogram": "histogram", "int8": "int8", "lstm": "rnn"}

_loaded: dict[str, ModuleType] = {}


def _chosen(caller: str, families: tuple[str, ...]) -> list[str]:
    known = list(_FOLDERS)
    for family in families:
        if not isinstance(family, str) or family.lower() not in known:
            raise ValueError(f"{caller}: a family is {family!r}, but one of {known} is expected")
    return sorted({family.lower() for family in families}) or known


def _architectures(torch: Torch, nvcc: Nvcc | None) -> tuple[list[str], str | None]:
    """Returns the architectures to compile for, or an empty list and the reason for that."""
    why_none = tools.why_cpu_only(torch, nvcc)
    if why_none or nvcc is None:
        return [], why_none
    if nvcc.major != torch.cuda:  # One module has room for one CUDA runtime.
        return [], f"nvcc is version {nvcc.version}, but torch was built with CUDA {torch.cuda}"
    return wanted_architectures(nvcc.cards, nvcc.version), None


def _write_units(families: list[str], with_cuda: bool) -> list[str]:
    left_out = {"libtorch", *sources.families()} - {_FOLDERS[name] for name in families}
    units = sources.units(
        path
        for path in sources.compiled(with_cuda)
        # A process that registered an operator twice would abort.
        if sources.owner(path) not in left_out and not sources.registers_operators(path)
    )

    def write(place: Path) -> Path:
        (place / "units").mkdir()
        for name, text in units.items():
            (place / "units" / name).write_text(text)
        return place / "units"

    folder = cache.root() / f"jit-sources-{sources.fingerprint(units)}"
    cache.build_once(folder, "python.cpp", write, quiet=True)
    return [str(folder / name) for name in units]


def _arguments(
    torch: Torch, nvcc: Nvcc | None, families: list[str], architectures: list[str]
) -> dict[str, Any]:
    with_cuda = bool(architectures)
    # With this, a module that was built from other sources is never taken to be up to date.
    marks = [f"-DHIGHWAY_EXT_JIT={sources.fingerprint_of_sources()}"]
    cxx = [*flags.cxx(torch, "-O3"), *flags.bindings(torch, with_cuda), *marks]
    # Hidden, so that the library's functions never stand in for the module's, or the reverse.
    hidden = "-fvisibility=hidden"
    cuda = []
    if nvcc and with_cuda:
        cuda = [*flags.nvcc(nvcc.version, architectures), *marks, f"-Xcompiler={hidden}"]
    return {
        "sources": _write_units(families, with_cuda),
        "extra_cflags": [for_ninja([flag]) for flag in (*cxx, hidden)],
        "extra_cuda_cflags": cuda,
        "extra_ldflags": [for_ninja([flag]) for flag in flags.link(torch, with_cuda)],
        "extra_include_paths": [str(sources.CSRC)],
        "with_cuda": with_cuda,
    }


def _prepare_to_compile(torch: Torch, architectures: list[str], why_cpu_only: str | None) -> None:
    tools.compiler()
    tools.python_headers()
    if shutil.which("ninja") is None:  # cpp_extension looks nowhere else.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(tools.ninja(torch).parent)])
    if why_cpu_only:
        tools.announce(f"building for the CPU only: {why_cpu_only}")
    if left_out := what_is_left_out(architectures):
        tools.announce(left_out)


def arguments(*families: str) -> dict[str, Any]:
    """Gives the keyword arguments of `torch.utils.cpp_extension.load`, other than `name`.

    Args:
        families: any of "conv", "histogram", "int8" and "lstm". By default, all are built.

    Returns:
        The sources and flags, to be passed with `**`.

    Example:
        >>> "sources" in jit.arguments("histogram")
        True
    """
    torch, chosen = Torch.imported(), _chosen("jit.arguments", families)
    nvcc = Nvcc.find()
    architectures, why_cpu_only = _architectures(torch, nvcc)
    _prepare_to_compile(torch, architectures, why_cpu_only)
    return _arguments(torch, nvcc, chosen, architectures)


def load(*families: str, verbose: bool = False) -> ModuleType:
    """Builds the module that `arguments` describes, unless that has been done, and returns it.

    Processes that call this together build once, and a build that was killed does not hold up the
    next.

    Args:
        families: as for `arguments`.
        verbose: whether to show the compilers' commands and output.

    Returns:
        The module, which has those families' functions of `highway_ext.native`.

    Example:
        >>> cpp = jit.load("histogram")  # doctest: +SKIP
    """
    torch, chosen = Torch.imported(), _chosen("jit.load", families)
    nvcc = Nvcc.find()
    architectures, why_cpu_only = _architectures(torch, nvcc)
    options = _arguments(torch, nvcc, chosen, architectures)
    key = sources.fingerprint(options, sysconfig.get_config_var("SOABI"))
    folder = cache.root() / f"jit-{key}"

    def build(place: Path) -> Path:
        from torch.utils import cpp_extension  # It is slow to import.

        _prepare_to_compile(torch, architectures, why_cpu_only)
        tools.announce(f"building {', '.join(chosen)} in {folder}. This happens once.")
        name = f"highway_ext_{key}"
        _loaded[key] = cpp_extension.load(
            name, build_directory=str(place), verbose=verbose, **options
        )
        (place / "module").mkdir()
        (library,) = place.glob("*.so")
        library.rename(place / "module" / library.name)
        return place / "module"

    cache.build_once(folder, "*.so", build)
    (path,) = folder.glob("*.so")
    if key not in _loaded:
        _loaded[key] = cache.import_file(path.stem, path)
    return _loaded[key]
