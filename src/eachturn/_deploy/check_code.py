"""Checks that the function's handler leads to eachturn, and that the bundle would hold all that the code imports.

The source is read, and not run, so an import inside a function counts too.
"""

import ast
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

from packaging.utils import canonicalize_name

from eachturn._deploy.app_loading import Imported
from eachturn._deploy.bundle import installed_by_the_build
from eachturn._deploy.report import AppReport
from eachturn._deploy.template import Template

_ENTRY = "eachturn.handler"
_HANDLER = f"{_ENTRY}.handle"


def check_code(template: Template, package: str, imported: Imported, report: AppReport) -> None:
    code = template.code()
    # An image with no Command takes its handler from its Dockerfile, which is not read.
    handler = str(template.function("Handler") or template.function("ImageConfig", "Command", default=[_HANDLER])[0])
    # A vendor's wrapper, such as Datadog's, is given the real handler in a variable.
    if not any(_leads_to_eachturn(code, one) for one in (handler, *template.variables().values())):
        report.problems.append(
            f"JobsFunction's Handler is {handler!r}, which does not lead to eachturn. Write `Handler: {_HANDLER}`, "
            "or name a function of yours that imports and calls it."
        )
    if imported.is_whole:
        entries = [handler.replace("/", ".").rpartition(".")[0], *(f"{package}.jobs.{job}" for job in imported.jobs)]
        _check_imports(template, _imports_from(code, [package, *entries]), imported, report)


def _leads_to_eachturn(code: Path, handler: str) -> bool:
    """Whether the handler is eachturn's, or is named in a module of the app's that imports eachturn's."""
    module, _, name = handler.replace("/", ".").rpartition(".")
    if module == _ENTRY or not re.fullmatch(r"\w{1,100}(\.\w{1,100}){0,9}", module):
        return f"{module}.{name}" == _HANDLER
    file = _file_of(code, module)
    return (
        file is not None
        and name.encode() in re.findall(rb"\w+", file.read_bytes())
        and _ENTRY in _imports_from(code, [module])
    )


def _check_imports(template: Template, imports: dict[str, str], imported: Imported, report: AppReport) -> None:
    code = template.code()
    bundled, is_complete = installed_by_the_build(code, imported)
    outside = {
        top: place
        for name, place in imports.items()
        if (top := name.partition(".")[0]) not in (*sys.stdlib_module_names, "eachturn")
        if canonicalize_name(top) not in bundled and not (code / top).is_dir() and not any(code.glob(f"{top}.*"))
    }
    providers = packages_distributions() if outside else {}
    for top, place in sorted(outside.items()):
        if bundled.isdisjoint(map(canonicalize_name, providers.get(top, ()))):
            said = f"{place} imports {top}, which {os.path.relpath(code / 'requirements.txt')} does not install."
            if is_complete and not template.has_own_build():
                report.problems.append(f"{said} Add {providers.get(top, ['its distribution'])[0]} there.")
            else:
                report.notes.append(f"{said} A layer, the image or a requirement that cannot be read here may hold it.")


def _imports_from(code: Path, modules: Iterable[str]) -> dict[str, str]:
    """Each name that these modules import, directly or through others in `code`, with a file and line that does."""
    found: dict[str, str] = {}
    waiting, read = list(modules), set()
    while waiting:
        module = waiting.pop()
        if not module or module in read or module.partition(".")[0] == "eachturn":
            continue
        read.add(module)
        waiting.append(parent := module.rpartition(".")[0])
        if file := _file_of(code, module):
            # A file that cannot be parsed, or whose relative import leaves its package, fails when it is imported.
            with suppress(SyntaxError, ImportError):
                for name, line in _imports(ast.parse(file.read_bytes()), module if file.stem == "__init__" else parent):
                    found.setdefault(name, f"{os.path.relpath(file)}:{line}")
                    waiting.append(name)
    return found


def _imports(node: ast.AST, package: str) -> Iterator[tuple[str, int]]:
    """Yields each import's name and line. It skips those that Lambda never runs, and those whose failure is caught."""
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    match node:
        case ast.Import():
            yield from ((alias.name, node.lineno) for alias in node.names)
        case ast.ImportFrom():
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((name, node.lineno) for name in (module, *(f"{module}.{one.name}" for one in node.names)))
        case ast.If() if re.fullmatch(r"(\w+\.)?TYPE_CHECKING|__name__ == '__main__'", ast.unparse(node.test)):
            children = node.orelse
        case ast.Try() if _names_import_error(handler.type for handler in node.handlers):
            children = [*node.orelse, *node.finalbody]
        case ast.With() if _names_import_error(node.items):
            children = ()
    for child in children:
        yield from _imports(child, package)


def _names_import_error(nodes: Iterable[ast.AST | None]) -> bool:
    return any(node and re.search(r"\b(Import|ModuleNotFound)Error\b", ast.unparse(node)) for node in nodes)


def _file_of(code: Path, module: str) -> Path | None:
    path = code.joinpath(*module.split("."))
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)
