"""Which source goes where. It all follows from a file's place and name."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# An installed package has its own copy.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

_SHARED_FOLDERS = "common", "include", "libtorch", "python"
# These two include the same headers of torch, so one unit saves compiling them twice.
_UNIT_OF_FOLDER = {"faults": "conv"}


def _files(*suffixes: str) -> list[Path]:
    return sorted(path.relative_to(CSRC) for path in CSRC.rglob("*") if path.suffix in suffixes)


def everything() -> list[Path]:
    """The sources and the headers. Like every path here, they are relative to CSRC."""
    return _files(".cpp", ".cu", ".h", ".cuh")


def compiled(with_cuda: bool) -> list[Path]:
    return [path for path in _files(".cpp", ".cu") if with_cuda or not needs_cuda(path)]


def needs_cuda(path: Path) -> bool:
    return path.suffix == ".cu" or "cuda" in path.parts or path.stem.endswith("_cuda")


def is_kernel(path: Path) -> bool:
    """A kernel links to nothing in torch, so it outlives a change of torch."""
    return path.suffix == ".cu" or "cuda" in path.parts or "cpu" in path.parts


def is_untiered(path: Path) -> bool:
    """Whether a GPU kernel is the same in every tier, so that cards can share its PTX."""
    return path.parts[0] == "histogram"


def is_python(path: Path) -> bool:
    return path.parts[0] == "python"


def registers_operators(path: Path) -> bool:
    return re.search(rb"^TORCH_LIBRARY", (CSRC / path).read_bytes(), re.M) is not None


def families() -> list[str]:
    return sorted({path.parts[0] for path in compiled(with_cuda=False)} - set(_SHARED_FOLDERS))


def owner(path: Path) -> str:
    """Its top folder; or for one of the Python module's files, the first word of its name."""
    return path.stem.split("_")[0] if is_python(path) else path.parts[0]


def units(paths: Iterable[Path]) -> dict[str, str]:
    """The name and text of each file to compile.

    torch's headers take far longer to compile than our code, so all the bindings under one top
    folder are one unit. The names are unique, since cpp_extension names objects by them alone.
    """
    texts: dict[str, str] = {}
    for path in paths:
        unit = _UNIT_OF_FOLDER.get(path.parts[0], path.parts[0])
        name = "-".join(path.parts) if is_kernel(path) else f"{unit}.cpp"
        texts[name] = texts.get(name, "") + f'#include "{path.as_posix()}"\n'
    return texts


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def fingerprint_of_sources() -> str:
    return fingerprint([(path.as_posix(), (CSRC / path).read_bytes()) for path in everything()])
