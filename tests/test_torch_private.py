"""PyTorch's private names stand in one module, and a rename breaks one feature."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import fx, nn

from highway_ext._core import torch_private

PACKAGE = Path(torch_private.__file__).parents[1]
# The second is copied into NVBitFI folders, where it must outlive any move of ours.
EXEMPT = "torch_private.py", "_run_model.py"
SOURCE = "".join(p.read_text() for p in sorted(PACKAGE.rglob("*.py")) if p.name not in EXEMPT)


@pytest.mark.parametrize("name", torch_private.NAMES)
def test_this_torch_has_the_name_and_a_torch_without_it_gives_a_clear_error(name, monkeypatch):
    assert getattr(torch_private, name) is not None
    entry = torch_private.NAMES[name]
    monkeypatch.delattr(torch_private, name)
    monkeypatch.setitem(torch_private.NAMES, name, entry._replace(path=f"{entry.path}_renamed"))
    with pytest.raises(NotImplementedError, match=f"{entry.feature} needs torch.*_renamed"):
        getattr(torch_private, name)


@pytest.mark.parametrize(
    ("kind", "name"), [(k, name) for k, names in torch_private.ATTRIBUTES.items() for name in names]
)
def test_this_torchs_objects_have_the_attribute(kind, name):
    examples = {"Tensor": torch.ones(1), "Conv2d": nn.Conv2d(1, 1, 1), "Tracer": fx.Tracer()}
    examples["LSTM"] = nn.LSTM(1, 1)
    assert hasattr(examples[kind], name) and name in SOURCE


def test_no_other_file_names_a_private_part_of_torch():
    dotted = r"(?<![\"\w.])(?:torch|nn|fx|F)(?:\.\w+)*\._(?!_)\w+"
    assert not re.findall(rf"{dotted}|from torch\S* import .*\b_\w+", SOURCE)


WITHOUT_ANY = """
import pkgutil, torch

def resolve(name, resolve=pkgutil.resolve_name):
    return resolve(name + "_renamed" * name.startswith("torch"))

pkgutil.resolve_name = resolve
import highway_ext as hx
from highway_ext.faults import Fault

x = torch.ones(1, 1, 2, 2)
assert hx.conv2d(x, x).item() == 4
hx.conv2d(x, x, faults=Fault(None, "output", (0, 0, 0), bits=0))
"""


def test_the_package_imports_on_a_torch_that_has_none_of_them():
    command = [sys.executable, "-c", WITHOUT_ANY]
    done = subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True)
    assert "fault injection needs torch._disable_dynamo" in done.stderr.splitlines()[-1]
