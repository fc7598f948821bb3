"""Describes a model or a function by its code, and by every value that this code can read.

Running it would show only the branches that one input takes. A description maps the path to each
value, such as a module, its class, a method and a global, to a label that is the same in every
process and on every device. How far it goes depends on whose code it meets:

| code | known by |
| --- | --- |
| Python's, PyTorch's, NumPy's and ours | its name, and the state of its objects |
| another installed package's | also its bytecode, closures and defaults |
| the user's own | also its globals. An object's attribute counts once any code has named it. |

So a setting that nothing reads, such as `args.output_folder`, may change.
"""

import argparse
import dis
import enum
import functools
import hashlib
import os
import re
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from ..._sites.forwards import Forward

Path = tuple[Any, ...]
Items = Iterable[tuple[Any, Any]]

_OURS = __name__.partition(".")[0]
_CORE = sys.stdlib_module_names | {"torch", "numpy", _OURS}
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_DEVICE = re.compile(r"(cpu|cuda)(:\d+)?")
_COMMONEST = frozenset([type(None), bool, int, float])
_PLAIN = int, float, complex, bytes, range, type(...), torch.dtype, np.dtype, np.generic
_HEAP_TYPE = 1 << 9  # a flag of a class that is not built into the interpreter
# Code that names one of these can read any attribute.
_REFLECTIVE = frozenset(["getattr", "attrgetter", "vars", "__dict__", "asdict", "astuple"])
_CONSTRUCTORS = "__new__", "__init__", "__post_init__"
_NEVER_RUN = *_CONSTRUCTORS, "__repr__", "__getstate__", "__setstate__", "__annotate_func__"
_BARE_MODULE = frozenset(vars(nn.Module()))
_PICKLED = "pickled"  # in a path, above values that may be made anew for each description
_EVERYTHING = "*"  # among the names


class _Code(NamedTuple):
    digest: str
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    names: tuple[str, ...]  # of the attributes that it reads, and its strings


def _label(value: Any) -> str | None:
    """Returns the label of a value that has no parts to follow, or else None."""
    if type(value) in _COMMONEST or isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, (str, torch.device)):
        return "a device" if _DEVICE.fullmatch(str(value)) else repr(value)
    # A short list is followed, since a counter may lie in it beside a setting.
    is_whole = type(value) in (tuple, torch.Size) or (type(value) is list and len(value) > 256)
    return repr(value) if is_whole and _COMMONEST.issuperset(map(type, value)) else None


def _rough_label(value: Any) -> str:
    """Labels a constant, or an item of a set, without following its parts."""
    if isinstance(value, (tuple, frozenset, set)):
        items = list(map(_rough_label, value))
        return repr(items if isinstance(value, tuple) else sorted(items))
    if isinstance(value, (enum.Enum, slice, os.PathLike)):
        return repr(value)
    return _label(value) or getattr(value, "__qualname__", type(value).__qualname__)


def _strings_in(constant: Any) -> list[str]:
    items = constant if isinstance(constant, (tuple, frozenset)) else [constant]
    return sorted(item for item in items if isinstance(item, str))


@functools.lru_cache(4096)
def _read(code: types.CodeType) -> _Code:
    """Summarizes bytecode, ignoring comments, docstrings and the names of local variables."""
    steps: list[Any] = [code.co_argcount, getattr(code, "co_exceptiontable", None)]
    used: list[str] = []
    imports: list[str] = []
    names: list[str] = []
    for step in dis.get_instructions(code):
        argument: Any = step.arg
        if isinstance(step.argval, types.CodeType):
            inner = _read(step.argval)
            argument = inner.digest
            used += inner.globals
            imports += inner.imports
            names += inner.names
        elif step.opname == "KW_NAMES" or step.opcode in dis.hasconst:
            constant = code.co_consts[argument]
            argument = _rough_label(constant)
            names += _strings_in(constant)
        elif step.opcode in dis.hasname:
            argument = step.argval
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                used.append(argument)
            elif step.opname == "IMPORT_NAME":
                imports.append(argument)
            elif not step.opname.startswith(("STORE", "DELETE")):
                names.append(argument)
        steps.append((step.opname, argument))
    digest = hashlib.sha256(repr(steps).encode()).hexdigest()
    return _Code(digest, *(tuple(dict.fromkeys(each)) for each in (used, imports, names)))


def _origin(module: str | None) -> str:
    """Returns whose code the module is: "core", "installed" or "own"."""
    if module and module.partition(".")[0] in _CORE:
        return "core"
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return "installed" if _INSTALLED.search(file or "") else "own"


@functools.lru_cache(4096)
def _origin_of_class(kind: type) -> str:
    is_from_exec = kind.__module__ == "builtins" and kind.__flags__ & _HEAP_TYPE
    return "own" if is_from_exec else _origin(kind.__module__)


@functools.lru_cache(4096)
def _origins_of_module(kind: type) -> set[str]:
    """Returns the origins of the class and of its bases, up to nn.Module."""
    return set(map(_origin_of_class, kind.__mro__[: kind.__mro__.index(nn.Module)]))


def _attributes(value: Any) -> dict[str, Any]:
    slots = {
        name: getattr(value, name)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
    }
    return slots | dict(getattr(value, "__dict__", {}))


def _cells(function: types.FunctionType) -> Items:
    for number, cell in enumerate(function.__closure__ or ()):
        if cell != types.CellType():  # It is empty until its variable is set.
            yield ("cell", number), cell.cell_contents


def _nodes(graph: fx.Graph) -> list[Any]:
    """Describes a graph by its nodes, since its generated code would name source files."""
    places = {node: f"node {number}" for number, node in enumerate(graph.nodes)}
    return [
        (node.op, node.target, fx.node.map_arg((node.args, node.kwargs), places.__getitem__))
        for node in graph.nodes
    ]


class Description:
    """Describes `root`, and the `state` that it makes when it is saved.

    `known` holds the ids of tensors that are accounted for elsewhere, and `digest` labels others.
    """

    def __init__(
        self, root: Any, state: Any, known: set[int], digest: Callable[[Tensor], str]
    ) -> None:
        self.labels: dict[Path, str] = {}
        self.tensors: dict[Path, Tensor] = {}
        self.has_own_code = False
        self._known, self._digest = known, digest
        self._seen: dict[int, tuple[Path, Any]] = {}  # Holding a value keeps its id from reuse.
        self._names = {"forward"}
        self._unnamed: dict[str, list[tuple[Path, Any, bool]]] = {}
        self._queue: deque[tuple[Path, Any]] = deque([(("root",), root), ((_PICKLED,), state)])
        while self._queue:
            path, value = self._queue.popleft()
            self.labels[path] = self._visit(path, value)

    @property
    def may_keep_notes(self) -> bool:
        """Whether a call may change what is described, as a counter or a cache does."""
        return self.has_own_code or bool(self.tensors)

    def without_changes(self, later: "Description") -> dict[Path, str]:
        """Returns the labels that a call between this description and `later` left alone."""
        changed = {
            path
            for path, label in self.labels.items()
            if later.labels.get(path) != label
            or (_PICKLED not in path and later.tensors.get(path) is not self.tensors.get(path))
        }
        return {
            path: label
            for path, label in self.labels.items()
            if changed.isdisjoint(path[:length] for length in range(len(path) + 1))
        }

    def _follow(self, path: Path, items: Items) -> None:
        for key, value in items:
            if type(value) in _COMMONEST:
                self.labels[(*path, key)] = repr(value)
            else:
                self._queue.append(((*path, key), value))

    def _follow_named(self, path: Path, items: Items, by_reflection: bool = True) -> None:
        """Follows each attribute once some code names it, now or later."""
        for name, value in items:
            if name in self._names or (by_reflection and _EVERYTHING in self._names):
                self._queue.append(((*path, name), value))
            else:
                self._unnamed.setdefault(name, []).append(((*path, name), value, by_reflection))

    def _name(self, names: Iterable[str]) -> None:
        for name in names:
            self._names.add(name)
            self._queue.extend((path, value) for path, value, _ in self._unnamed.pop(name, ()))

    def _name_everything(self) -> None:
        self._names.add(_EVERYTHING)
        for waiting in self._unnamed.values():
            self._queue.extend((path, value) for path, value, reached in waiting if reached)
            waiting[:] = [each for each in waiting if not each[2]]

    def _visit(self, path: Path, value: Any) -> str:
        if isinstance(value, str) and value.isidentifier():
            self._name([value])
        if (label := _label(value)) is not None:
            return label
        if isinstance(value, type) and path[-1:] != ("class",):  # The code may make instances.
            self._follow(path, self._constructors(value))
        if type(value) is not tuple:  # Whether equal tuples are one object is left to chance.
            if id(value) in self._seen:
                return f"as {self._seen[id(value)][0]}"
            self._seen[id(value)] = path, value
        if isinstance(value, Tensor):
            if id(value) in self._known:
                return "a tensor"
            self.tensors[path] = value
            return self._digest(value)
        if isinstance(value, nn.Module):
            return self._module(path, value)
        if isinstance(value, type):
            return self._class(path, value)
        if isinstance(value, types.FunctionType):
            return self._function(path, value)
        if isinstance(value, types.ModuleType):
            if _origin(value.__name__) != "own":
                return value.__name__
            self._follow_named(path, list(vars(value).items()), by_reflection=False)
            return "a Python module"
        return self._object(path, value)

    def _function(self, path: Path, function: types.FunctionType) -> str:
        origin = _origin(function.__globals__.get("__name__"))
        if origin == "core":  # It may wrap the user's code, as torch.no_grad() and vmap do.
            wrapped = types.FunctionType, types.MethodType, functools.partial, nn.Module
            cells = _cells(function)
            self._follow(path, ((k, v) for k, v in cells if isinstance(v, wrapped) or _label(v)))
            return function.__name__
        code = _read(function.__code__)
        self._name(code.names)
        self._follow(path, _cells(function))
        self._follow(path, [("defaults", (function.__defaults__, function.__kwdefaults__))])
        self._follow_named(path, vars(function).items())
        if origin == "own":
            self.has_own_code = True
            self._follow_globals(path, function.__globals__, code)
        return code.digest

    def _follow_globals(self, path: Path, scope: dict[str, Any], code: _Code) -> None:
        self._follow(path, ((("global", n), scope[n]) for n in code.globals if n in scope))
        self._follow(path, ((("import", n), sys.modules.get(n)) for n in code.imports))
        named = {*code.globals, *code.names}
        if named & {"environ", "getenv"}:
            self._follow(path, ((("variable", n), os.environ.get(n)) for n in code.names))
        if named & _REFLECTIVE:
            self._name_everything()

    @staticmethod
    def _constructors(kind: type) -> Items:
        for number, base in enumerate(kind.__mro__):
            if _origin_of_class(base) == "own":
                yield from (((number, n), vars(base)[n]) for n in _CONSTRUCTORS if n in vars(base))

    def _class(self, path: Path, kind: type) -> str:
        bases = [base for base in kind.__mro__ if _origin_of_class(base) != "core"]
        for number, base in enumerate(bases):
            for name, member in vars(base).items():
                if not name.startswith("__") or not name.endswith("__"):
                    self._follow_named((*path, number), [(name, member)])
                elif isinstance(member, types.FunctionType) and name not in _NEVER_RUN:
                    self._follow((*path, number), [(name, member)])
        core = next(base for base in kind.__mro__ if base not in bases)
        return core.__name__

    def _module(self, path: Path, module: nn.Module) -> str:
        children = dict(module._modules.items())
        self._follow(path, ((("child", name), child) for name, child in children.items()))
        tensors = [*module._parameters.items(), *module._buffers.items()]
        self._follow(path, [e for e in tensors if e[1] is not None and id(e[1]) not in self._known])
        for turn, hooks in enumerate([module._forward_pre_hooks, module._forward_hooks]):
            if hooks:
                self._follow(path, [(("hooks", turn), list(hooks.values()))])
        if isinstance(module, torch.jit.ScriptModule):
            return repr(getattr(module, "code", None))
        if isinstance(module, fx.GraphModule):
            self._follow(path, [("graph", _nodes(module.graph))])
        if "_orig_mod" not in children and not isinstance(module, nn.DataParallel):
            self.labels[(*path, ("settings",))] = self._settings(path, module)
        return repr(list(children))

    def _settings(self, path: Path, module: nn.Module) -> str:
        """A library's code may read any public attribute, without a name that was seen here."""
        kind: type = type(module)
        origins = _origins_of_module(kind)
        is_own, is_core = origins <= {"own"}, origins == {"core"}
        # Most modules are PyTorch's, and hold a few fixed numbers. One label for all is quicker.
        labels = [kind.__name__] if is_core else []
        if not is_core:
            self._follow(path, [("class", kind)])
        for name, value in vars(module).items():
            if name in _BARE_MODULE:
                continue
            is_read = not (is_own or name.startswith("_"))
            if is_read and is_core and (label := _label(value)) is not None:
                labels += name, label
            elif is_read or isinstance(value, nn.Module):
                self._follow(path, [(name, value)])
            elif not is_core:
                self._follow_named(path, [(name, value)])
        return " ".join(labels)

    def _object(self, path: Path, value: Any) -> str:
        kind: type = type(value)
        origin = _origin_of_class(kind)
        self._follow(path, [("class", kind)])
        if origin == "own" or kind in (argparse.Namespace, types.SimpleNamespace):
            self._follow_named((*path, "attribute"), _attributes(value).items())
        if isinstance(value, (tuple, list, deque)):
            self._follow(path, enumerate(value))
            return f"{len(value)} items"
        if isinstance(value, (dict, types.MappingProxyType)):
            return self._mapping(path, value)
        if isinstance(value, (set, frozenset)):
            return _rough_label(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            data = hashlib.sha256(np.ascontiguousarray(value).tobytes()).hexdigest()
            self._follow(path, [("mask", getattr(value, "mask", None))])
            return f"{value.dtype} {value.shape} {data}"
        if isinstance(value, torch.jit.ScriptFunction):
            return str(value.code)
        self._follow(path, self._parts(value))
        return "an object"

    def _mapping(self, path: Path, mapping: Mapping[Any, Any]) -> str:
        """The order of its keys may come from a set's, which differs between processes."""
        items = sorted(mapping.items(), key=lambda item: _rough_label(item[0]))
        self._follow(path, enumerate(items))
        if isinstance(mapping, defaultdict):
            self._follow(path, [("default", mapping.default_factory)])
        return f"{len(items)} items"

    @staticmethod
    def _parts(value: Any) -> Items:
        kind = type(value)
        if isinstance(value, types.MethodType):
            return [("function", value.__func__), ("self", value.__self__)]
        if isinstance(value, Forward):
            return [("function", value.replaced)]
        if isinstance(value, property):
            return [("function", value.fget)]
        if isinstance(value, weakref.ref):
            return [("value", value())]
        if isinstance(value, functools.partial):
            return [("function", value.func), ("arguments", (value.args, value.keywords))]
        if isinstance(value, (staticmethod, classmethod)) or "cache_info" in vars(kind):
            return [("function", value.__wrapped__)]
        libraries = [base for base in kind.__mro__[:-1] if _origin_of_class(base) != "own"]
        holds_no_state = ("abc", "typing", "argparse", "types", _OURS)
        if all(base.__module__.partition(".")[0] in holds_no_state for base in libraries):
            return []
        try:
            state = value.__reduce_ex__(4)
        except Exception:  # A file, a lock or a stream is known by its class alone.
            return [("name", getattr(value, "__name__", None))]
        return [(_PICKLED, state if isinstance(state, str) else state[1:3])]
