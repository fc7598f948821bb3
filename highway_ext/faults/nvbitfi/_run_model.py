"""Runs the model that is stored beside this file, once. NVBitFI starts it through run.sh."""

import json
import logging
import sys
import warnings
from pathlib import Path


def main() -> None:
    folder = Path(__file__).parent
    sys.path[:] = json.loads((folder / "python_path.json").read_text())
    # Their times and paths would differ from the golden run's.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    import torch
    from torch.utils._pytree import tree_leaves

    import highway_ext  # noqa: F401  It registers the operators.

    if (folder / "model.pt").exists():
        model = torch.load(folder / "model.pt", weights_only=False)
    else:
        with open(folder / "model.pt2", "rb") as file:
            model = torch.export.load(file).module()
    with torch.no_grad():
        output = model(torch.load(folder / "input.pt"))

    # The rest is done on the CPU, so that every kernel that can be struck is the model's.
    tensors = [leaf.cpu() for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    with open("output.bin", "wb") as file:
        for tensor in tensors:
            flat = tensor.flatten().clone(memory_format=torch.contiguous_format)
            file.write(flat.view(torch.uint8).numpy().tobytes())
    others = sum(int((~tensor.isfinite()).sum()) for tensor in tensors)
    print("finite:", f"all but {others}" if others else True)
    if (class_dim := json.loads(sys.argv[1])) is not None:
        print("top classes:", tensors[0].argmax(class_dim).tolist())
    else:
        print("values:", tensors[0].tolist())


if __name__ == "__main__":
    main()
