"""How tests get at the examples in the manual.

An example is a Python block whose first line is a comment that names it, such as `# src/shop/jobs/bill.py`. The blocks
of a page that have the same name are one example. Give the page and the name as literal strings, since
tests/project/test_docs.py reads these calls to see that every example is run.
"""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    """The text of each of the page's fenced blocks in that language."""
    fenced = re.findall(r"^ *```(\w*)\n(.*?)^ *```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(text) for its_language, text in fenced if its_language == language]


def name_of(block):
    named = re.match(r"# (\S+)\n", block)
    return named and named[1]


def examples(page):
    found = {}
    for block in blocks(page, "python"):
        if name := name_of(block):
            found[name] = found.get(name, "") + block.partition("\n")[2]
    return found


def example(page, name):
    """The example's code, without the line that names it."""
    found = examples(page)
    assert name in found, f"{page} has no example named {name}. It has: {', '.join(found)}"
    return found[name]


def run_example(page, name, /, **names):
    """Runs the example with these global names, and returns them together with those that it defines."""
    exec(compile(example(page, name), f"{page}: {name}", "exec"), names)
    return names


def write_examples(page, folder):
    """Writes each of the page's examples to the file in `folder` that it names, for a test that then runs them."""
    for name, code in examples(page).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code)
