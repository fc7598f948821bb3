"""Builds the kernels, the library of operators around them, and the pybind11 module.

The sources and flags are described in highway_ext/_build/.
"""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent

# By itself: importing the whole package would load the very module that is being built.
sys.path.append(str(ROOT / "highway_ext"))
architectures, graph, sources, tools = (
    import_module(f"_build.{name}") for name in ("architectures", "graph", "sources", "tools")
)


def build_products(folder: Path, version: str, in_place: bool) -> dict[Path, Path]:
    """Maps each product's place in the package to where it now lies."""
    torch, nvcc = tools.Torch.imported(), tools.Nvcc.find()
    why_cpu_only = tools.why_cpu_only(torch, nvcc)
    if why_cpu_only:
        tools.announce(f"building for the CPU only: {why_cpu_only}")
    targets = [] if why_cpu_only else architectures.wanted_architectures(nvcc.cards, nvcc.version)
    if left_out := architectures.what_is_left_out(targets):
        tools.announce(left_out)
    record = {
        "version": version,
        "torch": torch.version,
        "nvcc": nvcc and nvcc.version,
        "architectures": targets,
        "why_cpu_only": why_cpu_only,
        "sources": sources.fingerprint_of_sources(),
    }
    if in_place:  # An installed package has torch beside it. A checkout does not.
        record["torch_folder"] = str(torch.folder)

    build = graph.Graph(folder, torch, with_cuda=not why_cpu_only)
    build.add_module(libraries=str(graph.LIBRARY.parent))
    build.add_library()
    kernels = build.add_kernels(nvcc, targets)
    build.run(quiet=False)
    record["kernels"] = sources.fingerprint((build.products / graph.KERNELS).read_bytes())
    (build.products / graph.RECORD).write_text(json.dumps(record))

    made = [*kernels, graph.LIBRARY, graph.MODULE, graph.RECORD]
    products = {path: build.products / path for path in made}
    for path in sources.everything():
        if path.parts[0] == "include":
            products[path] = sources.CSRC / path
        if not in_place:
            products["csrc" / path] = sources.CSRC / path
    return products


def copy_into(package: Path, products: dict[Path, Path]) -> None:
    # Removed first, since writing over a library would crash the processes that have it loaded.
    for name in {path.parts[0] for path in products}:
        if (package / name).is_dir():
            shutil.rmtree(package / name)
        (package / name).unlink(missing_ok=True)
    for path, source in products.items():
        (package / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, package / path)


class BuildPackage(build_ext):
    def finalize_options(self) -> None:
        # An editable install would otherwise start from an empty folder each time.
        self.build_temp: str = self.build_temp or str(ROOT / "build" / "objects")
        self.products: dict[Path, Path] = {}
        super().finalize_options()

    def run(self) -> None:
        folder, version = Path(self.build_temp).resolve(), self.distribution.get_version()
        try:
            self.products = build_products(folder, version, self.inplace)
        except (tools.BuildError, ValueError) as error:
            sys.exit(f"highway_ext: {error}")
        copy_into(Path(ROOT if self.inplace else self.build_lib, "highway_ext"), self.products)

    def get_outputs(self) -> list[str]:
        return [str(Path(self.build_lib, "highway_ext", path)) for path in self.products]

    def get_output_mapping(self) -> dict[str, str]:
        in_checkout = [str("highway_ext" / path) for path in self.products]
        return dict(zip(self.get_outputs(), in_checkout, strict=True)) if self.inplace else {}


setup(ext_modules=[Extension("highway_ext.native", [])], cmdclass={"build_ext": BuildPackage})
