"""Shipped code uses no other library's underscore names, since any release of that library may change them."""

import ast
import importlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"
TREES = {path.relative_to(SOURCE): ast.parse(path.read_text()) for path in sorted(SOURCE.glob("eachturn/**/*.py"))}
# These are the documented interface of a named tuple.
PUBLIC = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return bool(re.fullmatch(r"_+[a-zA-Z]\w*", name)) and not name.endswith("__") and name not in PUBLIC


def names_defined(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name(), name, ast.Store()):
                yield name


OURS = {name for tree in TREES.values() for name in names_defined(tree)}


def private_uses(tree):
    """Yields each underscore name that is imported from a library, reached through one, or not defined by us."""
    foreign = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
                if parts[0] != "eachturn":
                    foreign.add(alias.asname or alias.name.partition(".")[0])
                    yield from filter(is_private, parts)
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name):
                pass
            case ast.Call(func, [owner, ast.Constant(str(name)), *_]) if re.search("attr$|object$", ast.unparse(func)):
                pass
            case ast.Call(ast.Name("patch"), [ast.Constant(str(target)), *_]):
                yield from filter(is_private, target.split("."))
                continue
            case _:
                continue
        if is_private(name) and (name not in OURS or re.match(r"\w*", ast.unparse(owner))[0] in foreign):
            yield name


def test_no_underscore_name_of_a_library_is_used():
    assert [f"{path}: {name}" for path, tree in TREES.items() for name in private_uses(tree)] == []


def test_no_underscore_method_of_a_library_is_overridden():
    overridden = []
    for path, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and node.bases:
                module = importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
                bases = [one for one in getattr(module, node.name).__mro__ if not one.__module__.startswith("eachturn")]
                methods = [one.name for one in node.body if isinstance(one, ast.FunctionDef) and is_private(one.name)]
                overridden += [f"{path}: {name}" for name in methods if any(name in vars(base) for base in bases)]
    assert overridden == []


@pytest.mark.parametrize(
    "code",
    [
        "from botocore.endpoint import Endpoint\nEndpoint._send",
        "from botocore.endpoint import Endpoint\npatch.object(Endpoint, '_send', ours)",
        "patch('botocore.endpoint.Endpoint._send')",
        "model._get_connection()",
        "from stripe._api_requestor import request",
    ],
)
def test_each_way_to_use_one_is_noticed(code):
    assert list(private_uses(ast.parse(code)))
