"""The generated reference leaves nothing out. `make lint` checks that its pages are up to date."""

import re
from collections import Counter

import pytest
from docgen import api, pages, source
from docgen.__main__ import write

from eachturn import events
from eachturn.cli import Exit
from eachturn.settings import Settings
from examples import ROOT
from invoicing import fill


def test_every_error_code_has_one_sentence_and_no_other_code_has():
    sources = [path for path in (ROOT / "src/eachturn").rglob("*.py") if not {"testing", "cli"} & set(path.parts)]
    calls = r"(?:Error(?:\.of)?|refusal|_refused)\(\s*|refusal_for\([\w.]+, "
    pattern = rf'(?:code(?:: str)? ?= ?|{calls}|due\[)"([A-Z][A-Z_]+)"'
    raised = {code for path in sources for code in re.findall(pattern, path.read_text())}

    explained = [code for code, _ in pages.codes_in(source.module_doc("eachturn._model.codes"))]

    assert sorted(explained) == sorted(raised), "Give each code one line in src/eachturn/_model/codes.py."


def test_every_shared_limit_has_a_sentence_with_its_figure():
    constants = source.definitions("eachturn._model.limits")
    unstated = {name for name, one in constants.items() if not re.search("{count}|{period}", one.comment("#:"))}
    assert unstated == {"DAY", "FORMAT", "OTHER_COUNTS"}


def test_every_action_setting_and_exit_code_is_explained():
    actions = [source.find("eachturn.events", kind.__name__) for kind in events.ACTIONS.values()]
    fields = [one for kind in (Settings, Exit) for one in source.members(kind).values() if one.is_assignment]
    assert [one.name for one in (*actions, *fields) if not one.doc] == []
    assert "| True or false. |" not in pages.pages()["events.md"], "Put a `#:` comment above the event's field."


def test_a_run_has_each_attribute_that_the_page_lists(stack):
    stack.fill("invoices", fill.invoices(1))
    stack.run_to_end("remind_overdue")
    section = pages.pages()["events.md"].partition("## The run's record")[2]
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"^- (.*?):", section, re.MULTILINE))))

    record = stack.invoke({"action": "status", "job": "remind_overdue"})

    assert len(listed) > 30
    assert listed - set(record) == set()


def test_the_check_names_a_page_that_is_out_of_date_and_the_generator_mends_it(tmp_path):
    fresh = pages.pages()
    for name, text in (fresh | {"limits.md": "# Limits\n"}).items():
        (tmp_path / name).write_text(text)

    with pytest.raises(SystemExit, match=r"^Out of date: limits\.md\. Run: make docs$"):
        write(tmp_path, only_check=True)
    write(tmp_path, only_check=False)

    assert (tmp_path / "limits.md").read_text() == fresh["limits.md"]
    write(tmp_path, only_check=True)


def test_every_public_name_has_a_docstring():
    entries = [entry for section in api.sections().values() for entry in section]
    assert {"ctx.job.each", "Client.start", "Stack.fill", "csv_rows", "create_app"} <= {one.name for one in entries}
    assert [entry.name for entry in entries if not entry.doc] == []


def test_no_two_names_share_an_anchor():
    for name, text in pages.pages().items():
        anchors = Counter(map(pages.anchor, re.findall(r"^#+ (.*)", text, re.MULTILINE)))
        assert [anchor for anchor, count in anchors.items() if count > 1] == [], name
