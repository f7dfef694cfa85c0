"""Follows the tutorial, and the guide to deploying, as a reader would, up to the deploy."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import examples
from adopting import eachturn, edit
from dev_command import running
from examples import example
from local_shop import until

DOCS = Path(__file__).parents[2] / "docs"
USERS_TABLE = """\
  UsersTable:
    Type: AWS::DynamoDB::Table
    Properties:
      AttributeDefinitions: [{AttributeName: uid, AttributeType: S}]
      KeySchema: [{AttributeName: uid, KeyType: HASH}]
"""


def blocks(page, first, last):
    text = (DOCS / page).read_text()
    return re.findall(r"```(\w+)\n(.*?)```", text[text.index(f"## {first}.") : text.index(f"## {last}")], re.DOTALL)


def follow(steps, monkeypatch):
    """Does each step, and returns what the last command printed."""
    printed = None
    for kind, code in steps:
        first, *rest = code.splitlines(keepends=True)
        if kind == "python":
            Path(first.split()[1]).write_text(code)
        elif kind == "diff":
            old, new = ("".join(line[1:] for line in rest if line[0] != sign) for sign in "+-")
            edit(first.split()[1], old, new)
        else:
            for line in code.splitlines():
                printed = run(shlex.split(line, comments=True), monkeypatch)
    return printed


def run(command, monkeypatch):
    match command:
        case ["cd", folder]:
            return monkeypatch.chdir(folder)
        case ["rm", *_]:
            return subprocess.check_output(command)
        case ["eachturn", "dev"]:
            with running() as pages:
                return until(lambda: "No email yet" not in (inbox := pages.text("/inbox")) and inbox)
        case ["eachturn", *arguments]:
            result = eachturn(*arguments)
            assert result.exit_code == 0, result.output
            return result.output
        case ["python", *arguments]:
            environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
            done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout
    raise AssertionError(f"This test cannot follow {command}.")


@pytest.mark.slow
def test_the_tutorial_ends_with_a_tested_job_on_the_readers_own_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start, declare, job, *templates = blocks("tutorial.md", 2, 5)
    assert "2 passed" in follow([start], monkeypatch)
    follow([declare], monkeypatch)
    assert "Run: eachturn sync" in eachturn("check").stdout
    paths = re.findall(r"`(src/shop/emails/\S+)`:", (DOCS / "tutorial.md").read_text())
    for path, (_, text) in zip(paths, templates, strict=True):
        Path(path).write_text(text)
    assert job[1].endswith(example("docs/tutorial.md", "src/shop/jobs/ask_for_review.py"))
    assert "How was order 1?" in follow([job, *blocks("tutorial.md", 5, 6)], monkeypatch)
    test, *commands = blocks("tutorial.md", 6, 8)
    assert test[1].endswith(example("docs/tutorial.md", "tests/test_ask_for_review.py"))
    assert "5 passed" in follow([test, *commands], monkeypatch)
    assert "cron(30 10 ? * MON-FRI *) in Europe/London" in eachturn("check").stdout


@pytest.mark.slow
def test_eachturn_joins_an_existing_template_and_its_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    existing = f"Transform: AWS::Serverless-2016-10-31\nResources:\n{USERS_TABLE}"
    Path("template.yaml").write_text(existing)
    assert "2 passed" in follow(blocks("guides/deploying.md", 1, "Check the"), monkeypatch)
    assert len(Path("template.yaml").read_text().splitlines()) < 60
    assert "2 passed" in follow([("sh", examples.blocks("docs/guides/deploying.md", "sh")[0])], monkeypatch)
