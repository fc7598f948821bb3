"""Reads every module's imports, and holds the package to dependencies that run one way."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "highway_ext"
FAMILIES = {"rnn", "matching", "int8", "conv"}

# The parts that each part of the package may import besides itself, the lowest part first.
MAY_IMPORT = {
    "_build": set(),
    "_core": {"_build"},  # The loader rebuilds the bindings when torch has changed.
    "_graph": {"_core"},
    "_sites": {"_core"},
    **{family: {"_core", "_sites"} for family in FAMILIES},
    "quantize": {"_core", "_graph", "int8"},
    # Its targets and protections need the families whose layers they strike and guard.
    "faults": {"_core", "_graph", "_sites", "conv", "int8"},
    "compat": {"_core", *FAMILIES},
    "stored": {"_core"},
    "jit": {"_core", "_build"},
    "__main__": {"_core", "_build", *FAMILIES},
}
EXCEPTIONS = {
    ("_core/loader.py", "highway_ext.native"),  # The compiled module lies below everything.
    ("faults/nvbitfi/_run_model.py", "highway_ext"),  # It is copied out, and run as a program.
}


def imports_of(source, package):
    """Yields the dotted name of all that is imported, even inside a function or for types alone."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def our_imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    names = imports_of(path.read_text(), package)
    return {name for name in names if name.partition(".")[0] == "highway_ext"}


def part_of(name):
    """The package itself counts as `__init__`, which imports everything."""
    return [*name.split("."), "__init__"][1]


def files_of(part):
    return [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]


def test_every_spelling_of_an_import_is_seen():
    source = """
import highway_ext.rnn
from .. import conv
from . import _state
def later():
    from ..faults._inject import inject
"""
    found = {part_of(name) for name in imports_of(source, "highway_ext.int8")}
    assert found == {"rnn", "conv", "int8", "faults"}


def test_every_part_has_a_rule():
    parts = {Path(path.relative_to(PACKAGE).parts[0]).stem for path in PACKAGE.rglob("*.py")}
    assert parts == {"__init__", *MAY_IMPORT}


def test_the_rules_allow_no_cycle():
    above = set(MAY_IMPORT)
    for part, below in MAY_IMPORT.items():
        assert not below & above, part
        above.remove(part)


@pytest.mark.parametrize("part", sorted(MAY_IMPORT))
def test_a_part_imports_only_what_lies_below_it(part):
    violations = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in files_of(part)
        for name in our_imports(path)
        if part_of(name) not in {part, *MAY_IMPORT[part]}
        and (path.relative_to(PACKAGE).as_posix(), name) not in EXCEPTIONS
    ]
    assert not violations


def test_a_layer_knows_only_the_protocol_and_the_fault_class():
    """`forwards` tells `instrument` which replaced forwards are ours."""
    paths = [path for family in FAMILIES for path in files_of(family)]
    names = {name for path in paths for name in our_imports(path) if part_of(name) == "_sites"}
    assert {name.split(".")[2] for name in names} == {"protocol", "fault", "forwards"}
