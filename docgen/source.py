"""Reads signatures, docstrings and comments from the source text, which is the same on every version of Python."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from importlib import import_module
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

from eachturn.errors import counted

Function = ast.FunctionDef | ast.AsyncFunctionDef
_WIDTH = 100


@dataclass(frozen=True)
class Definition:
    """A class, function or assignment, with the module that it stands in and the statement after it."""

    name: str
    node: ast.stmt
    module: str
    following: ast.stmt | None = None

    @property
    def is_assignment(self) -> bool:
        return isinstance(self.node, ast.Assign | ast.AnnAssign)

    @property
    def decorators(self) -> list[str]:
        return [ast.unparse(one) for one in getattr(self.node, "decorator_list", [])]

    @property
    def doc(self) -> str:
        """The docstring. For an assignment it is the string below it, or else the comment above it, as one line."""
        if not self.is_assignment:
            return ast.get_docstring(self.node) or ""
        match self.following:
            case ast.Expr(ast.Constant(str(text))):
                return " ".join(text.split())
        return self.comment("#")

    def comment(self, marker: str) -> str:
        """The comment lines directly above that start with `marker`, as one line."""
        found = []
        for line in reversed(_file(self.module)[1][: self.node.lineno - 1]):
            if not line.strip().startswith("#"):
                break
            if line.strip().startswith(marker):
                found.insert(0, line.strip().removeprefix("#").removeprefix(":").strip())
        return " ".join(found)

    def members(self) -> dict[str, "Definition"]:
        """What a class defines, and the attributes that its `__init__` sets."""
        found = _definitions(self.node.body, self.module)
        if init := found.get("__init__"):
            for node, following in pairwise([*init.node.body, None]):
                for target in _targets(node):
                    if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                        found.setdefault(target.attr, Definition(target.attr, node, self.module, following))
        return found

    def parameter(self, name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
        text = f"{name}: {ast.unparse(annotation)}" if annotation else name
        return f"{text} = {self._default(default)}" if default else text

    def _default(self, node: ast.expr) -> str:
        """The default as written, but the value of a named constant, and what a call of `field` holds."""
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("field"):
            given = {one.arg: ast.unparse(one.value) for one in node.keywords}
            return given.get("default") or (f"{given['default_factory']}()" if "default_factory" in given else "...")
        if isinstance(node, ast.Name | ast.Attribute):
            value = attrgetter(ast.unparse(node))(import_module(self.module))
            if isinstance(value, int | float | tuple | timedelta):
                return repr(value)
        return ast.unparse(node)

    def signature(self, name: str) -> str:
        """A function's signature, without `self`."""
        given = self.node.args

        def shown(one: ast.arg, default: ast.expr | None = None) -> str:
            return self.parameter(one.arg, one.annotation, default)

        positional = [*given.posonlyargs, *given.args]
        parts = list(map(shown, positional, [None] * (len(positional) - len(given.defaults)) + given.defaults))
        if given.posonlyargs:
            parts.insert(len(given.posonlyargs), "/")
        if parts[:1] in (["self"], ["cls"]):
            parts = parts[2:] if parts[1:2] == ["/"] else parts[1:]
        if given.vararg or given.kwonlyargs:
            # `*args: Never` is there only to explain a misuse.
            takes_more = given.vararg and ast.unparse(given.vararg.annotation) != "Never"
            parts.append("*" + (shown(given.vararg) if takes_more else ""))
        parts += map(shown, given.kwonlyargs, given.kw_defaults)
        if given.kwarg:
            parts.append("**" + shown(given.kwarg))
        return call(name, parts, ast.unparse(self.node.returns) if self.node.returns else "None")


def call(name: str, parameters: list[str], returns: str = "None") -> str:
    """A signature on one line or, if that is long, with a line for each parameter."""
    end = ")" if returns == "None" else f") -> {returns}"
    line = f"{name}({', '.join(parameters)}{end}"
    return line if len(line) <= _WIDTH else "\n".join([f"{name}(", *(f"    {one}," for one in parameters), end])


def _targets(node: ast.stmt) -> Iterator[ast.expr]:
    if isinstance(node, ast.AnnAssign):
        yield node.target
    elif isinstance(node, ast.Assign):
        for target in node.targets:
            yield from target.elts if isinstance(target, ast.Tuple) else [target]


def _definitions(body: list[ast.stmt], module: str) -> dict[str, Definition]:
    """Of a function's overloads this keeps the implementation, and of a property its getter."""
    found = {}
    for node, following in pairwise([*body, None]):
        if isinstance(node, ast.ClassDef | Function):
            definition = Definition(node.name, node, module)
            if f"{node.name}.setter" not in definition.decorators:
                found[node.name] = definition
        for name in (target.id for target in _targets(node) if isinstance(target, ast.Name)):
            found[name] = Definition(name, node, module, following)
    return found


@cache
def _file(module: str) -> tuple[ast.Module, list[str]]:
    text = Path(inspect.getfile(import_module(module))).read_text("utf-8")
    return ast.parse(text), text.split("\n")


def definitions(module: str) -> dict[str, Definition]:
    return _definitions(_file(module)[0].body, module)


def find(module: str, name: str) -> Definition:
    """The definition of a module's name, wherever the module gets it from."""
    if name in (own := definitions(module)):
        return own[name]
    for node in ast.walk(_file(module)[0]):
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return find(node.module, name)
    raise LookupError(f"{module} neither defines nor imports {name}.")


def members(kind: type) -> dict[str, Definition]:
    """The members of a class and of its bases in eachturn."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("eachturn"):
            found |= find(base.__module__, base.__name__).members()
    return found


def module_doc(module: str) -> str:
    """A module's docstring after its first paragraph, which is for those who read the code."""
    return (ast.get_docstring(_file(module)[0]) or "").partition("\n\n")[2]


def limit(constant: Definition) -> tuple[str, str]:
    """The topic and sentence of the comment `#: Topic: A sentence.`, with the value for `{count}` or `{period}`."""
    topic, _, sentence = constant.comment("#:").partition(": ")
    value = getattr(import_module(constant.module), constant.name)
    figure = {"period": _period(value)} if "{period}" in sentence else {"count": f"{value:,}"}
    return topic, sentence.format(**figure)


def _period(value: float | timedelta) -> str:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    units = {"day": 86_400, "hour": 3_600, "minute": 60, "second": 1}
    return next(counted(int(seconds // size), unit) for unit, size in units.items() if seconds % size == 0)
