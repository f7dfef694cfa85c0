"""Reads signatures, docstrings and comments from the source text, which is the same on every version of Python."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path

Function = ast.FunctionDef | ast.AsyncFunctionDef
_WIDTH = 100


@dataclass(frozen=True)
class Definition:
    """A class, function or assignment, with the lines of the file that it stands in."""

    name: str
    node: ast.stmt
    lines: list[str]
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
        for line in reversed(self.lines[: self.node.lineno - 1]):
            if not line.strip().startswith("#"):
                break
            if line.strip().startswith(marker):
                found.insert(0, line.strip().removeprefix("#").removeprefix(":").strip())
        return " ".join(found)

    def members(self) -> dict[str, "Definition"]:
        """What a class defines, and the attributes that its `__init__` sets."""
        found = _definitions(self.node.body, self.lines)
        if init := found.get("__init__"):
            for node, following in pairwise([*init.node.body, None]):
                for target in _targets(node):
                    if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                        found.setdefault(target.attr, Definition(target.attr, node, self.lines, following))
        return found

    def signature(self, name: str) -> str:
        """A function's signature without `self`, with a line for each parameter if it is long."""
        given = self.node.args
        positional = [*given.posonlyargs, *given.args]
        defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
        parts = [_parameter(one, default) for one, default in zip(positional, defaults, strict=True)]
        if given.posonlyargs:
            parts.insert(len(given.posonlyargs), "/")
        if parts[:1] in (["self"], ["cls"]):
            parts = parts[2:] if parts[1:2] == ["/"] else parts[1:]
        if given.vararg or given.kwonlyargs:
            parts.append("*" + (_parameter(given.vararg, None) if given.vararg else ""))
        parts += map(_parameter, given.kwonlyargs, given.kw_defaults)
        if given.kwarg:
            parts.append("**" + _parameter(given.kwarg, None))
        returns = ast.unparse(self.node.returns) if self.node.returns else "None"
        end = ")" if returns == "None" else f") -> {returns}"
        line = f"{name}({', '.join(parts)}{end}"
        return line if len(line) <= _WIDTH else "\n".join([f"{name}(", *(f"    {part}," for part in parts), end])


def _parameter(given: ast.arg, default: ast.expr | None) -> str:
    annotation = f": {ast.unparse(given.annotation)}" if given.annotation else ""
    return given.arg + annotation + (f" = {ast.unparse(default)}" if default else "")


def _targets(node: ast.stmt) -> Iterator[ast.expr]:
    if isinstance(node, ast.AnnAssign):
        yield node.target
    elif isinstance(node, ast.Assign):
        for target in node.targets:
            yield from target.elts if isinstance(target, ast.Tuple) else [target]


def _definitions(body: list[ast.stmt], lines: list[str]) -> dict[str, Definition]:
    """Of a function's overloads this keeps the implementation, and of a property its getter."""
    found = {}
    for node, following in pairwise([*body, None]):
        if isinstance(node, ast.ClassDef | Function):
            definition = Definition(node.name, node, lines)
            if f"{node.name}.setter" not in definition.decorators:
                found[node.name] = definition
        for name in (target.id for target in _targets(node) if isinstance(target, ast.Name)):
            found[name] = Definition(name, node, lines, following)
    return found


@cache
def _parsed(path: Path) -> tuple[ast.Module, list[str]]:
    text = path.read_text("utf-8")
    return ast.parse(text), text.split("\n")


def _file(module: str) -> tuple[ast.Module, list[str]]:
    return _parsed(Path(inspect.getfile(import_module(module))))


def definitions(module: str) -> dict[str, Definition]:
    tree, lines = _file(module)
    return _definitions(tree.body, lines)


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
