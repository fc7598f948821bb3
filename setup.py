"""Builds the shared library, and the pybind11 module that is linked against it.

The sources and flags are described in highway_ext/_build.py.
"""

import json
import runpy
import shutil
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

ROOT = Path(__file__).resolve().parent

# Run by path: importing the package would load the very module that is being built.
RECIPE = runpy.run_path(str(ROOT / "highway_ext" / "_build.py"))["recipe"](ROOT / "csrc")

# What the build adds to the package, beside the module.
LIBRARY = Path("lib", "libhighway_ext.so")
RECORD = Path("_built.json")
HEADERS = {header.relative_to(ROOT / "csrc"): header for header in RECIPE.public_headers}
PRODUCTS = [LIBRARY, RECORD, *HEADERS]


def relative(paths: list[Path]) -> list[str]:
    return [str(path.relative_to(ROOT)) for path in paths]


class BuildPackage(BuildExtension):
    """Compiles every source in one run of ninja, and shares the objects between two links."""

    def finalize_options(self) -> None:
        super().finalize_options()
        # Leave it to ninja to say what is stale: unlike setuptools, it sees a new torch or new
        # flags. An editable install would otherwise start from an empty folder each time.
        self.force = True
        self.build_temp = str(ROOT / "build" / "objects")

    @property
    def staged(self) -> Path:
        return Path(self.build_lib, "highway_ext")

    def build_extension(self, ext: Extension) -> None:
        objects = self.compiler.compile(
            ext.sources,
            output_dir=self.build_temp,
            include_dirs=ext.include_dirs,
            debug=self.debug,
            extra_postargs=ext.extra_compile_args,
        )
        object_of = dict(zip(ext.sources, objects, strict=True))

        def link(sources: list[Path], output: Path, libraries: list[str], *flags: str) -> None:
            self.compiler.link_shared_object(
                [object_of[source] for source in relative(sources)],
                str(output),
                libraries=libraries,
                library_dirs=[str(self.staged / LIBRARY.parent), *ext.library_dirs],
                extra_postargs=[*ext.extra_link_args, *flags],
                target_lang="c++",
            )

        link(
            RECIPE.library_sources,
            self.staged / LIBRARY,
            [name for name in ext.libraries if name != "torch_python"],
            f"-Wl,-soname,{LIBRARY.name}",
            "-Wl,--no-undefined",  # So a use of Python fails here, and not in a user's program.
        )
        link(
            RECIPE.python_sources,
            Path(self.get_ext_fullpath(ext.name)),
            ["highway_ext", *ext.libraries],
            f"-Wl,-rpath,$ORIGIN/{LIBRARY.parent}",
        )

    def run(self) -> None:
        super().run()
        record = {"version": self.distribution.get_version(), **RECIPE.record}
        if self.inplace:  # An installed package has torch beside it. A checkout does not.
            record["torch_folder"] = str(Path(torch.__file__).parent)
        (self.staged / RECORD).write_text(json.dumps(record))
        self.copy_into(self.staged, HEADERS)
        if self.inplace:
            self.copy_into(ROOT / "highway_ext", {path: self.staged / path for path in PRODUCTS})

    def copy_into(self, package: Path, files: dict[Path, Path]) -> None:
        shutil.rmtree(package / "include", ignore_errors=True)
        for path, source in files.items():
            (package / path).parent.mkdir(parents=True, exist_ok=True)
            # Writing over a library would crash the processes that have it loaded.
            (package / path).unlink(missing_ok=True)
            shutil.copy2(source, package / path)

    def get_output_mapping(self) -> dict[str, str]:
        products = {str(self.staged / path): str("highway_ext" / path) for path in PRODUCTS}
        return super().get_output_mapping() | (products if self.inplace else {})

    def get_outputs(self) -> list[str]:
        return sorted({*super().get_outputs(), *(str(self.staged / path) for path in PRODUCTS)})


setup(
    ext_modules=[
        (CUDAExtension if RECIPE.architectures else CppExtension)(
            "highway_ext.native",
            sources=relative(RECIPE.library_sources + RECIPE.python_sources),
            include_dirs=[str(ROOT / "csrc")],
            libraries=RECIPE.libraries,
            extra_compile_args={"cxx": RECIPE.cxx_flags, "nvcc": RECIPE.nvcc_flags},
            extra_link_args=RECIPE.link_flags,
        )
    ],
    cmdclass={"build_ext": BuildPackage},
)
