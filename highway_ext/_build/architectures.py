"""Which cards to compile for."""

import os
import re

# Built when no card is visible. Each also runs on the later cards of its major version.
_DEFAULT_CARDS = [75, 80, 90, 100, 120]
_NAMED_ARCHITECTURES = {
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
}


def parse_architectures(listed: str) -> list[str]:
    """Turns a value of TORCH_CUDA_ARCH_LIST into nvcc's names for the code to generate."""
    targets = []
    for word in listed.replace(";", " ").split():
        for entry in _NAMED_ARCHITECTURES.get(word.lower(), word).split():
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
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip().lower() == "native" and not _visible_cards():
        return "no GPU was visible, and the build was for this machine alone"
    return None


def wanted_architectures(known: list[int]) -> list[str]:
    """Returns the targets to compile for, such as sm_90a and compute_120.

    `known` lists the cards that nvcc can compile for, such as 90 and 120.
    """
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if listed and listed.lower() != "native":
        targets = parse_architectures(listed)
        for target in targets:
            card = int(re.sub(r"\D", "", target))
            if card not in known:
                raise ValueError(
                    f"TORCH_CUDA_ARCH_LIST holds {card / 10}, but one that this nvcc knows is "
                    f"expected: {' '.join(str(number / 10) for number in sorted(known))}"
                )
        return targets
    # A card that is newer than nvcc runs the PTX of the newest that nvcc knows.
    cards = {min(card, max(known)) for card in _visible_cards()} & set(known)
    cards = cards or set(_DEFAULT_CARDS) & set(known)
    return parse_architectures(" ".join(str(card / 10) for card in sorted(cards)) + "+PTX")
