"""The manual stays true: its examples run, its links lead somewhere and it stays short."""

import re
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from docgen.pages import anchor

from invoicing import fill

ROOT = Path(__file__).parents[2]
FOLDERS = ("benchmarks", "demo", "docs", "proofs", "src")
TEXT_SUFFIXES = {".py", ".html", ".yaml", ".toml", ".tmpl", ".txt"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
JOBS = {
    name: code
    for page in PAGES
    for name, code in re.findall(r"```python\n# src/invoicing/jobs/(\w+)\.py\n(.*?)```", page.read_text(), re.DOTALL)
}
# What each job does to three invoices, vendors and orders: rows done, emails, payments.
EXPECTED = {
    "remind": (3, 3, 0),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_job_in_the_manual_runs(stack, name):
    stack.fill("invoices", [invoice | {"due_date": "2027-01-03"} for invoice in fill.invoices(3)])
    stack.fill("payments", fill.payments(6))
    stack.fill("orders", fill.orders(3))
    module = {}
    exec(JOBS[name], module)
    stack.define(list(module.values())[-1], name=name)

    run = stack.run_to_end(name)

    assert (run.status, run.warnings) == ("completed", [])
    assert (run.done, len(stack.emails), len(stack.stripe.payments)) == EXPECTED[name]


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
