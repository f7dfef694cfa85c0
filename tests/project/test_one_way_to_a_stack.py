"""The command line and the console can do only what a user's program can. import-linter holds their imports."""

import ast
import re
from pathlib import Path

import eachturn

SOURCE = Path(eachturn.__file__).parent


def private_attributes(path):
    """Each underscore attribute that a module or a template takes from anything but `self`."""
    if path.suffix == ".html":
        return re.findall(r"[\w)\]]\.(_\w+)", path.read_text(encoding="utf-8"))
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    taken = (node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self")
    return [ast.unparse(node) for node in taken if re.match("_[^_]", node.attr)]


def test_the_command_line_and_the_console_use_no_private_attribute():
    paths = [*SOURCE.glob("cli/*.py"), *SOURCE.glob("console/*.py"), *SOURCE.glob("console/templates/*.html")]

    assert len(paths) > 30
    assert [(path.name, found) for path in paths if (found := private_attributes(path))] == []
