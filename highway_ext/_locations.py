"""Where a C++ build finds this package."""

from pathlib import Path

cmake_prefix_path = str(Path(__file__).parent / "share" / "cmake")
