"""What docs/internals.md says of the code stays true."""

import inspect
import re
from collections import Counter
from pathlib import Path

import eachturn
from invoicing import fill

PACKAGE = Path(eachturn.__file__).parent
INTERNALS = (Path(__file__).parents[2] / "docs/internals.md").read_text()


def test_a_row_crosses_the_files_of_the_trace_on_its_way_to_ses(stack):
    paths = []

    def note_frames(call):
        paths.extend(Path(frame.filename) for frame in reversed(inspect.stack(0)))

    stack.fill("invoices", fill.invoices(1))
    stack.run_now("remind_overdue", wait=False)
    stack.faults.kill_before(operation="SendEmail", where=note_frames, optional=True)
    stack.settle()

    ours = [path.relative_to(PACKAGE).as_posix() for path in paths if path.is_relative_to(PACKAGE)]
    files = list(dict.fromkeys(name for name in ours if not name.startswith("testing/")))
    assert files == re.findall(r"^\d\. \*\*`(\S+)`", INTERNALS, re.MULTILINE)
    assert len(files) <= 8


def test_the_end_of_a_turn_the_deadlines_and_the_shield_are_assigned_in_one_file():
    assigns = re.compile(r"\.(end_signal|_?(row_)?deadline|last_row_start_at|shield)\b(, [\w.]+)* [-+|]?= ")
    engine = [path for path in PACKAGE.rglob("*.py") if "testing" not in path.parts]
    assert [path.name for path in engine if assigns.search(path.read_text())] == ["deadlines.py"]


def test_every_file_that_the_page_names_exists():
    named = set(re.findall(r"`(_\w+/[\w/]*(?:\.py)?)`", INTERNALS))
    assert len(named) > 20
    assert [name for name in named if not (PACKAGE / name).exists()] == []


def test_a_class_name_names_one_class():
    names = Counter(
        name for path in PACKAGE.rglob("*.py") for name in re.findall(r"^class (\w+)", path.read_text(), re.M)
    )
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
