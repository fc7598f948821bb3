"""Builds the native module. The sources and flags are described in highway_ext/_build.py."""

import json
import runpy
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

ROOT = Path(__file__).resolve().parent

# Run by path: importing the package would load the very module that is being built.
RECIPE = runpy.run_path(str(ROOT / "highway_ext" / "_build.py"))["recipe"](ROOT / "csrc")


def relative(paths: list[Path]) -> list[str]:
    return [str(path.relative_to(ROOT)) for path in paths]


class BuildAndRecord(BuildExtension):
    """Leaves a record of the build beside the module, for the loader to check."""

    def finalize_options(self) -> None:
        super().finalize_options()
        # Leave it to ninja to say what is stale: unlike setuptools, it sees a new torch or new
        # flags. An editable install would otherwise start from an empty folder each time.
        self.force = True
        self.build_temp = str(ROOT / "build" / "objects")

    def run(self) -> None:
        super().run()
        module = Path(self.get_ext_fullpath("highway_ext.native"))
        record = json.dumps({"version": self.distribution.get_version(), **RECIPE.record})
        module.with_name("_built.json").write_text(record)


setup(
    ext_modules=[
        (CUDAExtension if RECIPE.architectures else CppExtension)(
            "highway_ext.native",
            sources=relative(RECIPE.sources),
            depends=relative(RECIPE.headers),
            include_dirs=[str(ROOT / "csrc")],
            libraries=RECIPE.libraries,
            extra_compile_args={"cxx": RECIPE.cxx_flags, "nvcc": RECIPE.nvcc_flags},
            extra_link_args=RECIPE.link_flags,
        )
    ],
    cmdclass={"build_ext": BuildAndRecord},
)
