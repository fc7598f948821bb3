"""Loads the native module: the package's own, or one rebuilt for the running torch.

Loading it also registers the operators.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from .._build.cache import import_file
from .._build.graph import RECORD
from .._build.rebuild import Rebuild
from .._build.tools import BuildError, Torch

_PACKAGE = Path(__file__).parents[1]
_NAME = "highway_ext.native"
_REINSTALL = "pip install --no-build-isolation --no-deps --force-reinstall <highway_ext's source>"


def _read_record() -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads((_PACKAGE / RECORD).read_text())
    except FileNotFoundError:
        raise ImportError(
            f"highway_ext at {_PACKAGE} has not been built. If this is a source checkout, build it "
            "in place with `pip install --no-build-isolation -e .`, or start Python in another "
            "folder to use an installed copy."
        ) from None
    return record


def _load() -> tuple[ModuleType, dict[str, Any], Path]:
    built = _read_record()
    trouble = f"was built for torch {built['torch']}, but torch {torch.__version__} is installed"
    if built["torch"] == str(torch.__version__):
        try:
            return import_module(_NAME), built, _PACKAGE
        except ImportError as error:  # conda's builds of a release, for one, all bear one version.
            trouble = f"did not load ({error})"
    try:
        rebuild = Rebuild(built, Torch.imported())
        module = import_file(_NAME, rebuild.module())
    except BuildError as error:
        raise ImportError(
            f"highway_ext {trouble}, and the bindings could not be rebuilt: {error}"
        ) from None
    sys.modules[_NAME] = module
    return module, rebuild.record, rebuild.folder


# FOLDER holds the `lib` that is in use.
_module, BUILT, FOLDER = _load()

if TYPE_CHECKING:
    from .. import native
else:
    native = _module

__all__ = ["BUILT", "FOLDER", "native", "require_support"]


def require_support(name: str, tensor: torch.Tensor) -> None:
    """Refuses a CUDA tensor in a CPU-only build, with the reason that the build recorded."""
    if tensor.is_cuda and BUILT["why_cpu_only"]:
        raise RuntimeError(
            f"{name} is on {tensor.device}, but highway_ext was built for the CPU only, because "
            f"{BUILT['why_cpu_only']}. Put that right, then rebuild it with `{_REINSTALL}`."
        )
