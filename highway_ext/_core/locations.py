"""Where a C++ build finds this package."""

from pathlib import Path

from .._build.graph import LIBRARY, RECORD
from .._build.sources import CSRC

_PACKAGE = Path(__file__).parents[1]

cmake_prefix_path = str(_PACKAGE / "share" / "cmake")


def is_built() -> bool:
    return (_PACKAGE / RECORD).exists()


def include_paths() -> list[str]:
    """The folders to search for `<highway_ext/highway_ext.h>`, as well as torch's own."""
    return [str((_PACKAGE if is_built() else CSRC) / "include")]


def library_paths() -> list[str]:
    """The folders to search for `-lhighway_ext`. The library there suits the running torch."""
    from .loader import FOLDER

    return [str(FOLDER / LIBRARY.parent)]
