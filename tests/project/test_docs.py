"""The manual stays true: its examples run, its links lead somewhere and it stays short."""

import re
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

from docgen.pages import PAGES as GENERATED
from docgen.pages import anchor

from examples import blocks, examples, name_of

ROOT = Path(__file__).parents[2]
FOLDERS = ("benchmarks", "demo", "docs", "proofs", "src")
TEXT_SUFFIXES = {".py", ".html", ".yaml", ".toml", ".tmpl", ".txt"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_pytest_plugin_loads_nothing_heavy_and_names_the_extra_when_it_is_missing():
    script = """
import sys, eachturn.testing.plugin
print(sorted({"boto3", "botocore", "moto", "stripe", "yaml", "requests", "msgspec"} & set(sys.modules)))
sys.modules["time_machine"] = None
from eachturn.testing import Stack
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stdout == "[]\n"
    assert "needs 'time_machine', which is not installed. Install `eachturn[testing]`" in ran.stderr


def test_every_link_and_anchor_in_every_markdown_file_resolves():
    in_folders = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.md*")]
    pages = [*ROOT.glob("*.md"), *in_folders]
    links = [(page, link) for page in pages for link in links_in(page)]

    assert len(links) > 100
    assert any("starter" in page.parts for page in pages)
    assert [f"{page.relative_to(ROOT)}: {link}" for page, link in links if not resolves(link, page)] == []


def test_every_page_that_a_message_or_a_comment_names_exists():
    files = [ROOT / "Makefile", ROOT / "template.yaml"]
    files += [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in TEXT_SUFFIXES]
    page = re.compile(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?")
    named = [(path, name) for path in files for name in page.findall(path.read_text())]

    assert len(named) > 3
    assert [f"{path.relative_to(ROOT)}: {name}" for path, name in named if not resolves(name, ROOT / "README.md")] == []


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_in(page):
    """The targets of the page's relative links and images, whether inline, by reference or in HTML."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    found = re.findall(r'(?:\]\(|^\[[^\]]+\]: |\b(?:href|src)=")([^)\s"]+)', text, re.MULTILINE)
    return [link for link in found if not re.match(r"[a-z]+:", link)]


@cache
def anchors(page):
    """The page's anchors as GitHub makes them: a repeated heading gets -1, -2 and so on."""
    headings = Counter(map(anchor, re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)))
    numbered = {f"{name}-{number}" for name, count in headings.items() for number in range(1, count)}
    return {*headings, *numbered, *re.findall(r'<a id="([^"]+)"', prose(page))}


def resolves(link, page):
    path, _, fragment = link.partition("#")
    target = (page.parent / path).resolve() if path else page
    return target.exists() and (not fragment or fragment in anchors(target))


def test_every_python_example_is_run_by_a_test():
    run = examples_that_tests_run()
    written = [page.relative_to(ROOT).as_posix() for page in PAGES if not is_generated(page)]
    tested = [code for page in written for name, code in examples(page).items() if {(page, name), (page, None)} & run]
    programs = [*(ROOT / "src/invoicing").rglob("*.py"), *(ROOT / "src/eachturn/cli/starter").rglob("*.py.txt")]
    tested += [path.read_text() for path in (*programs, *(ROOT / "tests").rglob("*.py"))]

    def is_run(page, block):
        if name := name_of(block):
            if {(page, name), (page, None)} & run:
                return True
            block = block.partition("\n")[2]
        return any(is_fragment(block, code) for code in tested)

    found = [(page, block) for page in written for block in blocks(page, "python")]
    assert len(found) > 10
    unrun = [f"{page}: {block.splitlines()[0]}" for page, block in found if not is_run(page, block)]
    assert unrun == [], "See tests/helpers/examples.py."


def is_generated(page):
    return page.parent == ROOT / "docs/reference" and page.name in GENERATED


def examples_that_tests_run():
    """The page and the name in each call of the helper. The name is None where a test takes all of the page's."""
    texts = [path.read_text() for path in (ROOT / "tests").rglob("*.py")]
    one = re.compile(r'\b(?:run_)?example\(\s*"([^"]+)",\s*"([^"]+)"')
    whole = re.compile(r'\bwrite_examples\(\s*"([^"]+)"')
    return {pair for text in texts for pair in (*one.findall(text), *((page, None) for page in whole.findall(text)))}


def is_fragment(block, code):
    """Whether each line of the block stands in the code, in the same order, at any indentation."""
    wanted = [line.strip() for line in block.splitlines() if line.strip()]
    if wanted[0] not in code:
        return False
    remaining = map(str.strip, code.splitlines())
    return all(line in remaining for line in wanted)


def test_the_manual_keeps_to_its_word_budgets():
    words = {page.relative_to(ROOT).as_posix(): len(page.read_text().split()) for page in PAGES}
    outside_the_reference = {page: count for page, count in words.items() if not page.startswith("docs/reference/")}

    assert words["docs/tutorial.md"] + words["docs/concepts.md"] <= 3_500
    assert sum(outside_the_reference.values()) <= 18_000, outside_the_reference
