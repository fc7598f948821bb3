"""Where a C++ build finds this package."""

from pathlib import Path

from .._build.graph import LIBRARY, RECORD
from .._build.sources import CSRC

_PACKAGE = Path(__file__).parents[1]

cmake_prefix_path = str(_PACKAGE / "share" / "cmake")
"""The folder to put in `CMAKE_PREFIX_PATH`, for `find_package(highway_ext)`."""


def is_built() -> bool:
    return (_PACKAGE / RECORD).exists()


def include_paths() -> list[str]:
    """Finds the C++ headers, for building an extension of your own.

    Returns:
        The folders to search for `<highway_ext/highway_ext.h>`, besides torch's own.

    Example:
        >>> import os
        >>> os.listdir(include_paths()[0])
        ['highway_ext']
    """
    return [str((_PACKAGE if is_built() else CSRC) / "include")]


def library_paths() -> list[str]:
    """Finds the C++ library that suits the running torch, for linking an extension of your own.

    Returns:
        The folders to search for `-lhighway_ext`.

    Example:
        >>> import os
        >>> "libhighway_ext.so" in os.listdir(library_paths()[0])
        True
    """
    from .loader import FOLDER

    return [str(FOLDER / LIBRARY.parent)]
