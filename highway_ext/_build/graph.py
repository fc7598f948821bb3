"""Compiles and links, with ninja.

The compilers see the sources and torch through links in the build folder. So no command holds
those paths, which may have any character in them, and a compiler cache serves every folder.
"""

import os
import shlex
import subprocess
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from . import flags, notice, sources, tools
from .tools import BuildError, CudaFiles, Nvcc, Torch

# The products, by their places in the package.
KERNELS = Path("lib", "libhighway_kernels.so")
LIBRARY = Path("lib", "libhighway_ext.so")
MODULE = Path(f"native{sysconfig.get_config_var('EXT_SUFFIX')}")
RECORD = Path("_built.json")
NOTICE = Path("lib", "NVIDIA-NOTICE.txt")

_RULES = """
rule compile
  command = $words -MMD -MF $out.d -c $in -o $out
  description = compiling $in
  depfile = $out.d
  deps = gcc

rule link
  command = $compiler -shared -Wl,--as-needed $in -o $out $words
  description = linking $out
"""
_TORCH_INCLUDES = ["-isystemtorch-include", "-isystemtorch-include/torch/csrc/api/include"]


def for_ninja(words: Iterable[object]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


class Graph:
    """Each `add` gives it a product to make in `products`. `run` makes those that are stale."""

    def __init__(self, folder: Path, torch: Torch, with_cuda: bool) -> None:
        self.folder, self.products = folder, folder / "products"
        self._torch, self._with_cuda = torch, with_cuda
        self._compiler, self._ninja = tools.compiler(), tools.ninja(torch)
        self._sources = sources.compiled(with_cuda)
        self._lines = [f"compiler = {for_ninja(self._compiler)}", _RULES]
        for made in folder / "units", self.products / LIBRARY.parent:
            made.mkdir(parents=True, exist_ok=True)
        links = {
            "sources": sources.CSRC,
            "torch-include": torch.headers,
            "torch-lib": torch.folder / "lib",
        }
        for name, target in links.items():
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(target)

    def add_kernels(self, nvcc: Nvcc | None, architectures: list[str]) -> list[Path]:
        """Returns the products: the kernels' library, and any that it needs with its notice."""
        toolkit = CudaFiles.of_toolkit()
        host = [*self._compiler, *flags.cxx(self._torch, "-O3")]
        objects, products = [], [KERNELS]
        for path in filter(sources.is_kernel, self._sources):
            if not sources.needs_cuda(path):  # It takes Half and such from torch's headers.
                command = [*host, *_TORCH_INCLUDES]
            elif nvcc and path.suffix == ".cu":
                command = [*(tools.words_of("PYTORCH_NVCC") or [str(nvcc.path)])]
                command += [f"-ccbin={name}" for name in tools.words_of("CC")[-1:]]
                command += flags.nvcc(nvcc.version, architectures, sources.is_untiered(path))
            else:
                command = [*host, *flags.system_includes(*toolkit.includes)]
            objects.append(self._compile(Path("sources", path), command))
        words = ["-Wl,--no-undefined", "-Wl,-Bsymbolic-functions", *tools.words_of("LDFLAGS")]
        if nvcc and self._with_cuda:
            # The kernels use torch's CUDA runtime. This copy serves if that is of another version.
            runtime = toolkit.library("cudart", nvcc.major)
            if runtime is None:
                raise BuildError(f"libcudart.so.{nvcc.major} is not beside {nvcc.path}")
            copy = KERNELS.with_name(runtime.name)
            _write_if_changed(self.products / copy, runtime.read_bytes())
            objects.append("products" / copy)
            _write_if_changed(self.products / NOTICE, notice.for_runtime(runtime))
            products += [copy, NOTICE]
        self._link(KERNELS, objects, words)
        return products

    def add_library(self) -> None:
        paths = [p for p in self._sources if not (sources.is_kernel(p) or sources.is_python(p))]
        # With --no-undefined, a use of Python fails here, and not in a user's program.
        words = [*self._torch_libraries(), "-Wl,--no-undefined"]
        self._link(LIBRARY, [*self._bindings(paths), Path("products", KERNELS)], words)

    def add_module(self, libraries: str) -> None:
        """`libraries` is the folder that will hold them, relative to the module's."""
        extra = ["-DTORCH_EXTENSION_NAME=native", *flags.system_includes(tools.python_headers())]
        objects = self._bindings(filter(sources.is_python, self._sources), *extra)
        words = [*self._torch_libraries(), "-ltorch_python", f"-Wl,-rpath,$ORIGIN/{libraries}"]
        ours = [Path("products", LIBRARY), Path("products", KERNELS)]
        self._link(MODULE, [*objects, *ours], words)

    def run(self, quiet: bool) -> None:
        (self.folder / "build.ninja").write_text("\n".join(self._lines) + "\n")
        jobs = os.environ.get("MAX_JOBS", "").strip()
        done = subprocess.run(
            [self._ninja, *(["-j", jobs] if jobs.isdigit() else [])],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if quiet else None,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if done.returncode != 0:
            raise BuildError(f"the compiler failed:\n{done.stdout or 'see above'}")

    def _torch_libraries(self) -> list[str]:
        names = ["c10", "torch_cpu", *(["c10_cuda", "torch_cuda"] if self._with_cuda else [])]
        libraries = [f"-l{name}" for name in names]
        return ["-Ltorch-lib", *libraries, *flags.link(self._torch, self._with_cuda)]

    def _bindings(self, paths: Iterable[Path], *extra: str) -> list[Path]:
        command = [*self._compiler, *flags.cxx(self._torch, "-O2"), *_TORCH_INCLUDES]
        command += [*flags.bindings(self._torch, self._with_cuda), *extra]
        objects = []
        for name, text in sources.units(paths).items():
            _write_if_changed(self.folder / "units" / name, text.encode())
            objects.append(self._compile(Path("units", name), command))
        return objects

    def _compile(self, source: Path, command: list[str]) -> Path:
        output = Path("objects", *source.parts[1:-1], f"{source.name}.o")
        words = for_ninja([*command, "-Isources"])
        self._lines.append(f"build {output}: compile {source}\n  words = {words}")
        return output

    def _link(self, product: Path, inputs: list[Path], words: list[str]) -> None:
        if product != MODULE:
            words = [*words, f"-Wl,-soname,{product.name}", "-Wl,-rpath,$ORIGIN"]
        edge = f"build products/{product}: link {' '.join(map(str, inputs))}"
        self._lines.append(f"{edge}\n  words = {for_ninja(words)}")


def _write_if_changed(path: Path, content: bytes) -> None:
    if not path.exists() or path.read_bytes() != content:
        path.write_bytes(content)
