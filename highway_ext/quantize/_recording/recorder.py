"""Records one call of a module as a graph, while the module computes its real result.

A TorchFunctionMode belongs to its thread, so other threads' models are not disturbed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._core import torch_private
from ..._core.models import tensors_in
from .._graphs.functions import is_selection, label_of, name_of
from .._graphs.graph import Form, Graph, Node, Scope, is_within
from .._graphs.templates import Opaque, Ref, mapped, template_of
from .symbols import Symbol, concrete, symbol

# These give a fact about a tensor that does not depend on its values.
_FACTS = {
    *("dim", "ndim", "ndimension", "dtype", "layout", "is_cuda", "is_cpu", "is_meta"),
    *("is_sparse", "is_nested", "is_quantized", "requires_grad", "is_contiguous"),
    *("is_floating_point", "is_complex", "element_size"),
}
_SIZES = frozenset(["shape", "size", "numel", "nelement", "len"])
_RANDOM = ("rand", "dropout", "normal", "bernoulli", "uniform", "poisson", "empty", "rrelu")


class _Binding(NamedTuple):
    number: int
    version: int


class Recording(NamedTuple):
    graph: Graph
    constants: dict[int, Tensor]  # the values that depend only on the model's own tensors
    # An 8-bit copy of these would miss a change in place that is made under another name.
    entangled: set[int]


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def _counting_versions() -> Iterator[None]:
    """Versions show the changes in place, and a tensor that is made in inference mode has none."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _with_versions(values: Any) -> Any:
    if not any(x.is_inference() for x in tensors_in(values)):
        return values
    return torch_private.tree_map_only(Tensor, Tensor.clone, values)


def _memory_of(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


class Recorder(TorchFunctionMode):
    """`refuse(path, reason)` learns of each module whose forward a graph cannot stand for.

    The call goes on after that, to find the other such modules, but its graph is of no use.
    """

    def __init__(self, stored: dict[int, list[str]], refuse: Callable[[str, str], None]) -> None:
        super().__init__()
        self._stored, self._refuse_at = stored, refuse  # each stored tensor's paths, by its id
        self._graph = Graph([], [], {})
        self._numbers = count()
        self._open: list[Scope] = []
        self._bindings = WeakIdKeyDictionary()
        self._devices: dict[int, tuple[torch.device, Ref]] = {}
        self._constants: dict[int, Tensor] = {}
        self._owners: dict[int, int] = {}  # the node that allocated each tensor's memory
        self._stale: set[int] = set()
        self._depths = [_autocast_depth()]  # at the start of each open scope
        self.inspected: set[str] = set()  # stored tensors that are used outside their modules

    def record(self, path: str, forward: Any, args: Any, kwargs: Any) -> tuple[Any, Recording]:
        with _counting_versions():
            args, kwargs = _with_versions((args, kwargs))
        inputs = tensors_in((args, kwargs))
        for tensor in inputs:
            if tensor not in self._bindings:
                self._bind(tensor, next(self._numbers), [])
        before = [self._bindings[tensor] for tensor in inputs]
        with self:
            output = self.inline(path, forward, args, kwargs)
        self._stale |= {
            b.number for b, x in zip(before, inputs, strict=True) if b.version != x._version
        }
        graph = self._graph
        if graph.scope.args is None:
            self._refuse_at(path, "its arguments or its result are not tensors in containers")
        elif not graph.can_give_up():
            self._refuse_at(path, "it changes its input, and then depends on a size")
        owners = {self._owners[number] for number in self._stale}
        entangled = {number for number, owner in self._owners.items() if owner in owners}
        entangled |= {node.number for node in graph.nodes if self._stale.intersection(node.reads)}
        return concrete(output), Recording(graph, self._constants, entangled)

    def inline(self, path: str, forward: Any, args: Any, kwargs: Any) -> Any:
        """Records the call of a module's forward, as a scope."""
        with self._paused():
            given = self._template_or_none((args, kwargs))
            held = self._identities((args, kwargs))
        self._require_no_autocast()
        scope = Scope(path, next(self._numbers))
        self._graph.scopes.append(scope)
        self._open.append(scope)
        self._depths.append(_autocast_depth())
        try:
            output = forward(*args, **kwargs)
            with self._paused():
                result = self._template_or_none([output])
                if given and result and held == self._identities((args, kwargs)):
                    (scope.args, scope.kwargs), (scope.output,) = given, result
        finally:
            self._open.pop()
            self._depths.pop()
        scope.end = next(self._numbers)
        return output

    def call(self, path: str, module: Any, args: Any, kwargs: Any) -> Any:
        """Records the call of a module as one node."""
        with self._paused():
            templates = self._template((args, kwargs))
            if not is_within(path, self._graph.scope.path):
                self._refuse("it calls a module that is not its own")
            self._require_no_autocast()
            args, kwargs = concrete((args, kwargs))
            held, sources = self._identities((args, kwargs)), self._sources((args, kwargs))
            with _counting_versions():
                output = module(*args, **kwargs)
                output = _with_versions(output)
            if held != self._identities((args, kwargs)):
                self._refuse("it passes a container to a module that changes it")
            node = self._add("module", path, *(templates or ((), {})))
            node.is_opaque = True
            return self._finish(node, output, sources)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # The results will be tensors of unknown origin.
            return func(*args, **kwargs)
        real_args, real_kwargs = concrete((args, kwargs))
        name = name_of(func)
        label = label_of(name or getattr(func, "__name__", ""))
        if label == "set_grad_enabled" or ("dropout" in label and kwargs.get("training") is False):
            return func(*real_args, **real_kwargs)
        if label == "assert" and not isinstance(args[0], Tensor):  # Its guard has been added.
            return func(*real_args, **real_kwargs)
        if func is torch.device:
            return args[0] if args and id(args[0]) in self._devices else func(*args, **kwargs)
        is_question = label in _FACTS or label in _SIZES or name == ".device"
        if is_question and args and isinstance(args[0], Tensor):
            return self._answer(name, label, args, kwargs, func(*real_args, **real_kwargs))
        templates, sources = self._template((args, kwargs)), self._sources((args, kwargs))
        with _counting_versions():
            result = func(*real_args, **real_kwargs)
        self._require_no_autocast()
        if is_selection(func, args):
            self._refuse(f"it selects elements by their values, with {label}")
        elif any(self._is_named_device(each) for each in (*args, kwargs.get("device"))):
            self._refuse("it names a device")  # The name may have come from a tensor's.
        elif name is None or not (tensors_in(result) or name == ".__setitem__"):
            self._refuse(f"it calls {label}")
        node = self._add("call", name, *(templates or ((), {})))
        if name == ".__setitem__":
            self._finish(node, args[0], sources)
            return None
        return self._finish(node, result, sources)

    def computed(self, target: str, args: tuple[Any, ...], value: Any) -> Any:
        if not self._open:
            return value
        node = self._add("call", target, self._template(args) or (), {})
        node.result, node.is_pure = Ref(node.number), True
        return symbol(self, node.result, value)

    def guard(self, symbol: Any) -> None:
        if self._open:
            self._add("guard", None, (symbol.ref, symbol.value), {})

    def _answer(self, name: Any, label: str, args: Any, kwargs: Any, value: Any) -> Any:
        """Answers a question about a tensor. The graph asks it again, or guards the answer."""
        tensor = args[0]
        subject = self._ref_of(tensor, is_read=False, is_inspected=name != ".device")
        assert subject is not None

        def ask(target: str, *others: Any, **named: Any) -> Ref:
            node = self._add("call", target, (subject, *others), named)
            node.result, node.is_pure = Ref(node.number), True
            return Ref(node.number)

        def require(target: str, *others: Any, answer: Any, **named: Any) -> Any:
            self._add("guard", None, (ask(target, *others, **named), answer), {})
            return answer

        if name == ".device":
            self._devices[id(value)] = value, ask(".device")
            return value
        if subject.number in self._constants and (label in _SIZES or "dim" in label):
            return value
        if "dim" in label:
            return require(".dim", answer=value)
        if label in _FACTS:
            return require(name, *args[1:], answer=value, **kwargs)
        if label == "len":
            return require(".size", 0, answer=value)
        if not isinstance(value, torch.Size):
            dims = self._template((*args[1:], *kwargs.values())) or ()
            return symbol(self, ask(".size" if label == "size" else ".numel", *dims), value)
        require(".dim", answer=len(value))
        sizes: Any = [symbol(self, ask(".size", dim), size) for dim, size in enumerate(value)]
        return torch.Size(sizes)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]

    def _refuse(self, reason: str) -> None:
        self._refuse_at((self._open or self._graph.scopes)[-1].path, reason)

    def _is_named_device(self, value: Any) -> bool:
        if isinstance(value, str):
            return value.partition(":")[0] in ("cpu", "cuda")
        return isinstance(value, torch.device) and id(value) not in self._devices

    def _require_no_autocast(self) -> None:
        if _autocast_depth() != self._depths[-1]:
            self._refuse("it has an autocast block")

    def _add(self, op: str, target: Any, args: Any, kwargs: Any) -> Node:
        self._graph.nodes.append(node := Node(next(self._numbers), op, target, args, kwargs))
        return node

    def _sources(self, values: Any) -> list[tuple[Tensor, int, int]]:
        """Returns each tensor that a call is given, with its version and its memory's owner."""
        found = []
        for tensor in tensors_in(values):
            binding = self._bindings.get(tensor)
            found.append((tensor, tensor._version, self._owners[binding.number] if binding else -1))
        return found

    def _bind(self, tensor: Tensor, number: int, sources: list[tuple[Tensor, int, int]]) -> Ref:
        memory = _memory_of(tensor)
        shared = (owner for source, _, owner in sources if memory and _memory_of(source) == memory)
        self._owners[number] = next(shared, number)
        self._bindings[tensor] = _Binding(number, tensor._version)
        self._note_form(tensor, number)
        return Ref(number)

    def _note_form(self, tensor: Tensor, number: int) -> None:
        is_last = tensor.layout == torch.strided and not tensor.is_contiguous()
        is_last = is_last and tensor.is_contiguous(memory_format=torch.channels_last)
        self._graph.forms[number] = Form(tuple(tensor.shape), tensor.dtype, is_last)

    def _finish(self, node: Node, result: Any, sources: list[tuple[Tensor, int, int]]) -> Any:
        """Binds the tensors of a node's result, and returns what the model is to see."""
        changed = [(x, owner) for x, version, owner in sources if x._version != version]
        node.changes = tuple(owner for _, owner in changed)
        if node.op == "call" and -1 in node.changes:
            self._refuse("it changes a stored tensor")
        is_constant = (
            node.op == "call"
            and not any(word in str(node.target) for word in _RANDOM)
            and all(n in self._constants and n not in self._stale for n in node.reads)
        )
        node.is_pure = is_constant and not changed
        values: dict[int, Tensor] = {}

        def bind(value: Any) -> Ref | None:
            if not isinstance(value, Tensor):
                return None
            number = node.number if value is result and node.op == "call" else next(self._numbers)
            # Another call may return a copy, so the result needs an identity of its own.
            is_old = value in self._bindings or id(value) in self._stored
            is_changed = any(value is tensor for tensor, _ in changed)
            values[number] = value.detach() if is_old and not is_changed else value
            if is_constant:
                self._constants[number] = value.clone()
            return self._bind(values[number], number, sources)

        is_sequence = node.op == "call" and isinstance(result, tuple)
        try:
            node.result = template_of(tuple(result) if is_sequence else result, bind)
        except Opaque as error:
            self._refuse(str(error))
            return result
        if {*map(id, values.values())} <= {*map(id, tensors_in(result))}:
            return result
        return mapped(node.result, lambda ref: values[ref.number], build=True)

    def _ref_of(self, value: Any, *, is_read: bool = True, is_inspected: bool = True) -> Ref | None:
        if isinstance(value, Symbol):
            if value.notes is not self:
                raise Opaque("it uses a size from another call")
            return value.ref
        if id(value) in self._devices:
            return self._devices[id(value)][1]
        if not isinstance(value, Tensor):
            return None
        if (binding := self._bindings.get(value)) is not None:
            if is_read and binding.version != value._version:
                self._stale.add(binding.number)
            return Ref(binding.number)
        caller = (self._open or self._graph.scopes)[-1].path
        paths = self._stored.get(id(value), [])
        paths = sorted(paths, key=lambda path: not is_within(path, caller))
        if not paths or not is_within(paths[0], self._graph.scope.path):
            self._refuse("it uses a tensor that is neither its own nor computed from its inputs")
            return self._bind(value, next(self._numbers), [])
        if is_inspected and paths[0].rpartition(".")[0] != caller:
            self.inspected.update(paths)
        node = self._add("tensor", paths[0], (), {})
        node.result, node.is_pure = Ref(node.number), True
        self._constants[node.number] = value
        self._note_form(value, node.number)
        return node.result  # type: ignore[no-any-return]

    def _template(self, value: Any) -> Any:
        try:
            return template_of(value, self._ref_of)
        except Opaque as error:
            self._refuse(str(error))
            return None

    def _template_or_none(self, value: Any) -> Any:
        try:
            return template_of(value, self._ref_of)
        except Opaque:
            return None

    @staticmethod
    def _identities(value: Any) -> Any:
        """Returns something that differs after a change to any container in `value`."""
        if isinstance(value, dict):
            return [(key, Recorder._identities(item)) for key, item in value.items()]
        if isinstance(value, (tuple, list)):
            return [Recorder._identities(item) for item in value]
        return id(value)
