"""The notice that goes with the package's copy of NVIDIA's CUDA runtime."""

import json
from collections.abc import Iterator
from pathlib import Path

_NOTICE = """\
{name}, in this folder, is an unmodified copy of the CUDA runtime from NVIDIA's CUDA Toolkit.
Copyright (c) NVIDIA Corporation. All rights reserved.

The Apache license of highway_ext does not cover it. Its use and redistribution are governed by the
CUDA Toolkit End User License Agreement: https://docs.nvidia.com/cuda/eula/
"""
# Relative to a folder above the library: for NVIDIA's installer, its packages, pip's and Debian's.
_AGREEMENTS = (
    "EULA.txt",
    "nvidia_cuda_runtime*.dist-info/**/License.txt",
    "dist-info/nvidia_cuda_runtime*/**/License.txt",
    "share/doc/cuda-cudart-{major}-*/copyright",
    "share/doc/libcudart{major}/copyright",
)


def _agreements(runtime: Path) -> Iterator[Path]:
    major = runtime.name.rpartition(".")[2]
    for folder in runtime.parents[:-1]:
        for pattern in _AGREEMENTS:
            yield from sorted(folder.glob(pattern.format(major=major)))
        # conda keeps a package's licenses in its cache.
        for record in sorted(folder.glob("conda-meta/cuda-cudart-[0-9]*.json")):
            if package := json.loads(record.read_bytes()).get("extracted_package_dir"):
                yield from sorted(Path(package).glob("info/licenses/LICENSE*"))


def for_runtime(runtime: Path) -> bytes:
    """The agreement's own text follows the notice, if the toolkit has it."""
    notice = _NOTICE.format(name=runtime.name).encode()
    agreement = next(_agreements(runtime), None)
    return notice + b"\n" + agreement.read_bytes() if agreement else notice
