"""Trains a CNN on scikit-learn's digits, and writes the NVBitFI folder of `classify_digits`."""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from highway_ext.faults import write_nvbitfi_app

HELD_OUT, SHOWN, STEPS, BATCH = 300, 16, 200, 64


def trained(pictures: Tensor, digits: Tensor) -> nn.Module:
    """classify_digits.cpp has the same layers."""
    features = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU()
    model = nn.Sequential(*features, nn.Conv2d(32, 10, 4), nn.Flatten())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in torch.randint(len(pictures), (STEPS, BATCH)):
        optimizer.zero_grad()
        F.cross_entropy(model(pictures[batch]), digits[batch]).backward()
        optimizer.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="classify_digits, once CMake has built it")
    parser.add_argument("folder", type=Path, help="a new one. The weights go beside it, as .pt")
    args = parser.parse_args()
    weights = Path(f"{args.folder}.pt")
    if not args.program.is_file():
        sys.exit(f"{args.program}: there is no such program")
    if args.folder.exists() or weights.exists() or not args.folder.parent.is_dir():
        sys.exit(f"{args.folder} and {weights} must be new, in a folder that exists")

    torch.manual_seed(0)
    data = load_digits()
    pictures, digits = torch.tensor(data.images[:, None] / 16).float(), torch.tensor(data.target)
    model = trained(pictures[HELD_OUT:], digits[HELD_OUT:])
    classes = model(pictures[:HELD_OUT]).argmax(1)
    print(f"held-out accuracy {(classes == digits[:HELD_OUT]).float().mean():.3f}")
    print("classes", *classes[:SHOWN].tolist())

    # libtorch reads a plain dict, and not a state dict's own class.
    torch.save({**model.state_dict(), "pictures": pictures[:SHOWN].clone()}, weights)
    command = [args.program, weights]
    write_nvbitfi_app(
        args.folder, command=command, outputs="scores.bin", critical_lines="^(classes|finite)"
    )
    print(f"Paste {args.folder / 'params_entry.txt'} into NVBitFI's scripts/params.py.")


if __name__ == "__main__":
    main()
