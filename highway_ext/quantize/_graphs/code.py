"""Turns a graph into a Python function, which torch.compile and torch.export can trace.

A graph may come from a file. So the source holds only numbers, the reprs of strings, and names that
have been checked. Every other object reaches it as a global.
"""

import inspect
import keyword
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from .functions import PROPERTIES, function_named, is_method
from .graph import Graph, Node, is_within, without_unread
from .stretches import Stretch, with_stretches
from .templates import PRIMITIVES, Instance, Ref, class_at, refs_in

Purpose = Literal["run", "fx", "onnx"]


class Miss:
    """What a graph returns for a call that is unlike the recorded one. A guard may have said so."""

    def __init__(self, node: int) -> None:
        self.node = node


class Parameters(NamedTuple):
    """Names the arguments of a forward, so that it does not matter how a call spells them."""

    names: tuple[str, ...]  # of those that may be positional
    defaults: dict[str, Any]

    @staticmethod
    def of(forward: Callable[..., Any]) -> "Parameters":
        found = inspect.signature(forward).parameters.values()
        names = tuple(p.name for p in found if p.kind <= p.POSITIONAL_OR_KEYWORD)
        return Parameters(
            names, {p.name: p.default for p in found if type(p.default) in PRIMITIVES}
        )

    def bind(self, args: Any, kwargs: Any) -> dict[Any, Any]:
        named = {**self.defaults, **kwargs}
        for place, value in enumerate(args):
            is_named = place < len(self.names) and self.names[place] not in kwargs
            named[self.names[place] if is_named else place] = value
        return named


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("the quantized model was traced for inputs of another size or dtype")


def _as_node(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that torch.fx records as one call of `function`."""

    def record(*args: Any, **kwargs: Any) -> Any:
        proxy = next((each for each in args if isinstance(each, fx.Proxy)), None)
        if proxy is None:
            return function(*args, **kwargs)
        return proxy.tracer.create_proxy("call_function", function, args, kwargs)

    return record


def _identifier(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise LookupError(f"{name!r} is not a name")
    return name


class _Writer:
    def __init__(self, graph: Graph, purpose: Purpose) -> None:
        self.graph, self.for_fx, self.for_onnx = graph, purpose == "fx", purpose == "onnx"
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"Tensor": Tensor}
        self.bound: set[int] = set()

    def shared(self, value: Any) -> str:
        self.names[name := f"g{len(self.names)}"] = value
        return name

    def shown(self, template: Any) -> str:
        kind = type(template)
        if kind is Ref:
            if template.number not in self.bound:
                raise LookupError(f"value {template.number} is read before it is made")
            return f"v{template.number:d}"
        if kind in (tuple, list):
            items = "".join(f"{self.shown(item)}, " for item in template)
            return f"({items})" if kind is tuple else f"[{items}]"
        if kind is dict:
            pairs = (f"{self.shown(key)}: {self.shown(item)}" for key, item in template.items())
            return f"{{{', '.join(pairs)}}}"
        if kind is slice:
            return f"slice{self.shown((template.start, template.stop, template.step))}"
        if kind is Instance:
            made = class_at(template.path)
            is_spread = made is not torch.Size and template.path != "collections:OrderedDict"
            stars = ("**" if isinstance(template.items, dict) else "*") * is_spread
            if made is torch.Size and self.for_fx:
                return self.shown(template.items)
            return f"{self.shared(made)}({stars}{self.shown(template.items)})"
        is_literal = kind in PRIMITIVES and (kind is not float or math.isfinite(template))
        return repr(template) if is_literal else self.shared(template)

    def guard(self, condition: str, number: int, *, asks_type: bool = False) -> None:
        if not self.for_fx:
            self.lines.append(f"if not ({condition}): return {self.shared(Miss(number))}")
        elif not asks_type:
            self.lines.append(f"{self.shared(_as_node(_require))}({condition})")

    def match(self, source: str, template: Any, number: int) -> None:
        """Takes the value of the expression `source` apart, and checks that it fits."""
        kind = type(template)
        if kind is Ref:
            form = self.graph.forms.get(template.number)
            if template.number in self.bound:
                relation = "is" if form else "=="
                return self.guard(f"{source} {relation} {self.shown(template)}", number)
            self.bound.add(template.number)
            self.lines.append(f"{(name := self.shown(template))} = {source}")
            self.guard(
                f"{'' if form else 'not '}isinstance({name}, Tensor)", number, asks_type=True
            )
            if form:
                self.guard(f"{name}.dim() == {len(form.shape)}", number)
        elif kind in (tuple, list, dict, Instance):
            items = template.items if kind is Instance else template
            expected = self.shared(class_at(template.path) if kind is Instance else kind)
            fits = f"isinstance({source}, {expected}) and len({source}) == {len(items)}"
            if isinstance(items, dict):
                fits += f" and list({source}.keys()) == {self.shown(list(items))}"
            self.guard(fits, number, asks_type=True)
            for key, item in items.items() if isinstance(items, dict) else enumerate(items):
                self.match(f"{source}[{self.shown(key)}]", item, number)
        elif template is None or kind is bool:
            self.guard(f"{source} is {template}", number)
        else:
            self.guard(f"not isinstance({source}, Tensor)", number, asks_type=True)
            self.guard(f"{source} == {self.shown(template)}", number)

    def module_at(self, path: str) -> str:
        own = self.graph.scope.path
        if not is_within(path, own):
            raise LookupError(f"{path} is not within {own}")
        names = filter(None, path[len(own) :].split("."))
        return "self" + "".join(f"._modules[{name!r}]" for name in names)

    def expression(self, node: Node) -> str:
        args = [self.shown(each) for each in node.args]
        args += [f"{_identifier(name)}={self.shown(each)}" for name, each in node.kwargs.items()]
        target = node.target
        if node.op == "tensor":
            owner, _, name = target.rpartition(".")
            if name.startswith("__"):
                raise LookupError(f"{name!r} is not a tensor")
            return f"getattr({self.module_at(owner)}, {name!r})"
        if node.op == "module":
            module = self.module_at(target)
            module = f"getattr({module}, 'in_onnx', {module})" if self.for_onnx else module
            return f"{module}({', '.join(args)})"
        if node.op != "call":
            raise LookupError(f"{node.op!r} is not an op")
        if not isinstance(target, str):
            function = getattr(target, "in_onnx" if self.for_onnx else "forward", target)
        elif target in PROPERTIES:
            return f"{args[0]}{target}"
        elif is_method(target):
            return f"{args[0]}{target}({', '.join(args[1:])})"
        else:
            function = function_named(target)
        return f"{self.shared(_as_node(function) if self.for_fx else function)}({', '.join(args)})"

    def write(self, node: Node) -> None:
        if node.op == "guard":
            found, expected = map(self.shown, node.args)
            return self.guard(f"{found} == {expected}", node.number)
        expression = self.expression(node)
        if node.op == "call" and type(node.result) is Ref and node.target == ".__setitem__":
            self.lines.append(expression)
            expression = self.shown(node.args[0])
        if type(node.result) is Ref and node.result.number == node.number:
            self.bound.add(node.number)
            self.lines.append(f"{(name := self.shown(node.result))} = {expression}")
            if node.op == "tensor":
                self.guard(f"isinstance({name}, Tensor)", node.number, asks_type=True)
        else:
            self.lines.append(f"result = {expression}")
            self.match("result", node.result, node.number)
            self.lines.append("del result")

    def write_stretch(self, stretch: Stretch, wrap: Callable[..., Any]) -> None:
        inner = _Writer(self.graph, "run")
        inner.bound.update(stretch.inputs)
        inner.write_all(stretch.nodes, stretch.outputs)
        inputs, outputs = ("".join(f"v{n:d}, " for n in each) for each in stretch[1:])
        function = wrap(inner.function(f"self, {inputs}", f"({outputs})"))
        layers = "".join(f"{self.module_at(n.target)}, " for n in stretch.nodes if n.op == "module")
        self.lines.append(f"result = {self.shared(function)}(self, ({layers}), {inputs})")
        self.lines.append(f"if type(result) is {self.shared(Miss)}: return result")
        self.lines += [f"({outputs}) = result", "del result"]
        self.bound.update(stretch.outputs)

    def observe(self, template: Any, observed: Container[int]) -> None:
        for number in filter(observed.__contains__, dict.fromkeys(refs_in(template))):
            self.lines.append(f"v{number:d} = observe({number:d}, v{number:d})")

    def write_all(
        self,
        parts: Sequence[Node | Stretch],
        kept: list[int],
        observed: Container[int] = (),
        wrap: Any = None,
    ) -> None:
        """Each value that is not `kept` is deleted after its last use."""
        reads = [part.inputs if isinstance(part, Stretch) else part.reads for part in parts]
        last_reads = {n: place for place, numbers in enumerate(reads) for n in numbers}
        last_reads |= dict.fromkeys(kept, -1)
        for place, part in enumerate(parts):
            if isinstance(part, Stretch):
                self.write_stretch(part, wrap)
            else:
                self.write(part)
                self.observe(part.result, observed)
            if done := {f"v{n:d}" for n in reads[place] if last_reads[n] == place}:
                self.lines.append(f"del {', '.join(sorted(done))}")

    def function(self, parameters: str, result: str) -> Callable[..., Any]:
        source = "\n    ".join([f"def run({parameters}):", *self.lines, f"return {result}"])
        exec(compile(source, "<quantized model>", "exec"), self.names)
        run: Callable[..., Any] = self.names["run"]
        return run


def compiled(
    graph: Graph,
    parameters: Parameters,
    observed: Container[int] = (),
    purpose: Purpose = "run",
    wrap: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Returns `run(module, arguments, observe=None)`, which gives the output or a Miss.

    `arguments` come from `parameters.bind`. Each of the `observed` values is replaced by
    `observe(number, value)`. For "fx" the arguments are proxies, and a guard is an assertion.
    For "onnx" each 8-bit layer runs its `in_onnx`. With `wrap`, each stretch of 8-bit layers is a
    function of its own, which is called as `wrap(function)(module, its layers, *its inputs)`.
    """
    writer, scope = _Writer(graph, purpose), graph.scope
    nodes, results = without_unread(graph.nodes, scope.output), refs_in(scope.output)
    arguments = parameters.bind(scope.args, scope.kwargs)
    fits = [f"len(arguments) == {len(arguments)}"]
    fits += [f"{writer.shown(name)} in arguments" for name in arguments]
    writer.guard(" and ".join(fits), scope.first)
    for name, template in arguments.items():
        writer.match(f"arguments[{writer.shown(name)}]", template, scope.first)
    writer.observe(arguments, observed)
    writer.write_all(with_stretches(nodes, results) if wrap else nodes, results, observed, wrap)
    return writer.function("self, arguments, observe=None", writer.shown(scope.output))
