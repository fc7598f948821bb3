"""The compilers' and the linker's flags."""

from pathlib import Path

from .sources import fingerprint
from .tools import CudaFiles, Torch, words_of

# Without OpenMP, at::parallel_for runs on one thread, in silence.
_CXX = ["-fPIC", "-fopenmp", "-fno-strict-overflow", "-DNDEBUG"]
_WARNINGS = ["-Wall", "-Wno-psabi", "-Wno-subobject-linkage"]
# cpp_extension passes these to nvcc, so with them every way of building compiles the same code.
_AS_TORCH_DOES = [
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
]
# The first card with the warp match instruction. No later card's instructions are in shared PTX.
_VOLTA = 70


def system_includes(*folders: Path) -> list[str]:
    # Naming the compiler's own folder would change the order that its headers rely on.
    return [f"-isystem{folder}" for folder in folders if folder != Path("/usr/include")]


def cxx(torch: Torch, level: str) -> list[str]:
    standard = 17 if torch.release < (2, 12) else 20
    users = words_of("CPPFLAGS", "CFLAGS", "CXXFLAGS")
    return [level, *_CXX, *_WARNINGS, *users, f"-std=c++{standard}"]


def bindings(torch: Torch, with_cuda: bool) -> list[str]:
    # A file's date does not tell ninja that torch has changed, but a flag does.
    stamp = f"-DHIGHWAY_EXT_TORCH={fingerprint(torch.version, torch.cuda)}"
    if not with_cuda:
        return [stamp]
    return [
        stamp,
        "-DHIGHWAY_EXT_WITH_CUDA",
        *system_includes(*CudaFiles.for_torch(torch).includes),
    ]


def _oldest_alike(card: str, cards: list[str]) -> int:
    """Returns the oldest of `cards` whose PTX has every instruction that `card` would use."""
    numbers = [int(name.rstrip("af")) for name in (card, *cards)]
    start = _VOLTA if numbers[0] >= _VOLTA else 0
    return min(number for number in numbers if number >= start)


def nvcc(version: str, architectures: list[str], share_ptx: bool = False) -> list[str]:
    """With `share_ptx`, one PTX serves several cards, which saves about a third of the time."""
    targets = [target.split("_") for target in architectures]
    cards = [card for _, card in targets]
    gencodes = []
    for kind, card in targets:
        # nvcc makes code for a whole family, such as 120f, only from PTX of that family.
        ptx = _oldest_alike(card, cards) if share_ptx and not card.endswith("f") else card
        gencodes.append(f"-gencode=arch=compute_{ptx},code={kind}_{card if kind == 'sm' else ptx}")
    lines = [] if version == "12.0" else ["-lineinfo"]  # That assembler can crash on it.
    code = ["-std=c++17", "-O3", *lines, "-Xfatbin=-compress-all", "-Xcompiler=-fPIC"]
    # Shared launch bounds may ask for more threads than a Turing card holds. It ignores them.
    quiet = ["-Xptxas=--disable-warnings"] if share_ptx else []
    return [*code, *quiet, *_AS_TORCH_DOES, *dict.fromkeys(gencodes)]


def link(torch: Torch, with_cuda: bool) -> list[str]:
    files = CudaFiles.for_torch(torch)
    libraries = [files.library(name, torch.cuda) for name in ("cublas", "cudart") if with_cuda]
    return ["-fopenmp", *words_of("LDFLAGS"), *map(str, libraries)]
