"""Loads the native module, after checking that it was built for the running torch."""

import json
from pathlib import Path
from typing import Any

import torch

_REBUILD = "pip install --no-build-isolation --no-deps --force-reinstall <highway_ext's source>"


def _read_record(package: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads((package / "_built.json").read_text())
    except FileNotFoundError:
        raise ImportError(
            f"highway_ext at {package} has not been built. If this is a source checkout, build it "
            "in place with `pip install --no-build-isolation -e .`, or start Python in another "
            "folder to use an installed copy."
        ) from None
    # ATen's binary interface changes between releases: loading would end in an undefined symbol.
    if record["torch"] != torch.__version__:
        raise ImportError(
            f"highway_ext was built for torch {record['torch']}, but torch {torch.__version__} is "
            f"installed. Rebuild it with `{_REBUILD}`."
        )
    return record


BUILT = _read_record(Path(__file__).parent)

from . import native  # noqa: E402

__all__ = ["BUILT", "native", "require_support"]


def require_support(name: str, tensor: torch.Tensor) -> None:
    """Refuses a CUDA tensor in a CPU-only build, with the reason that the build recorded."""
    if tensor.is_cuda and BUILT["why_cpu_only"]:
        raise RuntimeError(
            f"{name} is on {tensor.device}, but highway_ext was built for the CPU only, because "
            f"{BUILT['why_cpu_only']}. Put that right, then rebuild it with `{_REBUILD}`."
        )
