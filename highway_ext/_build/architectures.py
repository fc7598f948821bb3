"""Which cards to compile for. A card is its compute capability, as 86 for 8.6."""

import os
import platform
import re

# Built when no card is visible. Each also runs on the later cards of its major version.
_DEFAULT_CARDS = {75, 80, 90, 100, 120}
# A Jetson runs no other card's machine code, and only on Arm. Thor is 10.1 until CUDA 13.
_JETSONS = {53, 62, 72, 87, 101, 110}
_THORS_OTHER_NUMBER = {101: 110, 110: 101}
_NAMED_ARCHITECTURES = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+PTX",
}
_FIRST_NVCC = {100: "12.8", 101: "12.8", 120: "12.8", 103: "12.9", 121: "12.9", 110: "13.0"}
# The Hopper kernels load and store 128 bits atomically, which earlier ones cannot assemble.
_FIRST_NVCC_FOR_HOPPER = 12, 3


def _entries(word: str) -> list[str]:
    name = word.lower().removesuffix("+ptx")
    if name not in _NAMED_ARCHITECTURES:
        return [word]
    entries = _NAMED_ARCHITECTURES[name]
    return (entries if name == word.lower() else entries.removesuffix("+PTX") + "+PTX").split()


def parse_architectures(listed: str) -> list[str]:
    """Turns a value of TORCH_CUDA_ARCH_LIST into nvcc's names for the code to generate."""
    targets = []
    for word in listed.replace(";", " ").split():
        for entry in _entries(word):
            match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+ptx)?", entry.lower())
            if not match:
                raise ValueError(
                    f"TORCH_CUDA_ARCH_LIST holds {entry!r}, "
                    "but entries such as 8.6, 9.0+PTX or Hopper are expected"
                )
            number = match[1] + match[2]
            # Plain sm_90 lacks instructions that the Hopper kernels need.
            targets.append(f"sm_{number}{'a' if number == '90' else match[3]}")
            if match[4]:
                targets.append(f"compute_{number}")
    return list(dict.fromkeys(targets))


def _visible_cards() -> list[int]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    capabilities = map(torch.cuda.get_device_capability, range(count))
    return [10 * major + minor for major, minor in capabilities]


def why_no_card_is_wanted() -> str | None:
    """`native` asks for the visible cards alone, so without one it asks for a CPU-only build."""
    if (
        os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip().lower() == "native"
        and not _visible_cards()
    ):
        return "no GPU was visible, and the build was for this machine alone"
    return None


def _toolkit_for(card: int, known: list[int]) -> str:
    if card < 50:
        return "No supported toolkit compiles for that card"
    if card < min(known):
        return "Name a CUDA 12 toolkit in CUDA_HOME"
    if card in _FIRST_NVCC:
        return f"Name a toolkit of CUDA {_FIRST_NVCC[card]} or later in CUDA_HOME"
    return "If there is such a card, name a later toolkit in CUDA_HOME"


def _listed_targets(listed: str, known: list[int]) -> list[str]:
    targets = []
    for target in parse_architectures(listed):
        card = int(re.sub(r"\D", "", target))
        if card not in known and _THORS_OTHER_NUMBER.get(card) in known:
            target = target.replace(str(card), str(_THORS_OTHER_NUMBER[card]))
        elif card not in known:
            raise ValueError(
                f"TORCH_CUDA_ARCH_LIST holds {card / 10}, but one that this nvcc knows is "
                f"expected: {' '.join(str(number / 10) for number in sorted(known))}. "
                f"{_toolkit_for(card, known)}."
            )
        targets.append(target)
    return targets


def _entry_for_visible(card: int, known: list[int]) -> str:
    if card < min(known):
        raise ValueError(
            f"a visible GPU has compute capability {card / 10}, but this nvcc starts at "
            f"{min(known) / 10}. {_toolkit_for(card, known)}. To build without that card, name "
            "the others in TORCH_CUDA_ARCH_LIST."
        )
    if card in known:
        return str(card / 10)
    # A card that is newer than nvcc runs the PTX of an earlier one.
    return f"{max(other for other in set(known) - _JETSONS if other < card) / 10}+PTX"


def _unlisted_targets(known: list[int]) -> list[str]:
    cards = set(_visible_cards())
    if not cards:
        jetsons = {card for card in _JETSONS if card > min(_DEFAULT_CARDS)}
        on_arm = platform.machine() == "aarch64"
        cards = (_DEFAULT_CARDS | jetsons if on_arm else _DEFAULT_CARDS) & set(known)
    entries = " ".join(_entry_for_visible(card, known) for card in sorted(cards))
    return parse_architectures(entries.removesuffix("+PTX") + "+PTX")


def wanted_architectures(known: list[int], nvcc_version: str) -> list[str]:
    """Returns the targets to compile for, such as sm_90a and compute_120.

    `known` lists the cards that nvcc can compile for.
    """
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    is_listed = listed and listed.lower() != "native"
    targets = _listed_targets(listed, known) if is_listed else _unlisted_targets(known)
    if tuple(map(int, nvcc_version.split("."))) < _FIRST_NVCC_FOR_HOPPER:
        return ["sm_90" if target == "sm_90a" else target for target in targets]
    return targets


def what_is_left_out(targets: list[str]) -> str | None:
    """Says so if a card will not get its best tier."""
    if "sm_90" not in targets:
        return None
    return (
        "the hopper tier is left out, since it needs nvcc {}.{} or later. Hopper cards will run "
        "the ampere tier, which is slower."
    ).format(*_FIRST_NVCC_FOR_HOPPER)
