"""The report of a failed test says why its runs went wrong."""

from pathlib import Path

import pytest

TEMPLATE = Path(__file__).parents[2] / "template.yaml"
FAILING = f"""
import pytest

@pytest.mark.stack(template={str(TEMPLATE)!r})
def test_it(stack):
    def divide(invoice):
        return 1 / 0

    @stack.define
    def fails_a_row(data, ctx):
        ctx.job.each("invoices", None, divide)

    @stack.define
    def stops(data, ctx):
        ctx.job.each("invoyces", None, divide)

    stack.fill("invoices", [dict(uid="a")])
    stack.run_to_end("stops")
    assert stack.run_to_end("fails_a_row").status == "completed"
"""


def test_a_failed_test_shows_each_runs_error_and_failed_rows(tmp_path, capsys):
    (tmp_path / "test_it.py").write_text(FAILING)

    assert pytest.main([str(tmp_path), "-q", "--import-mode=importlib"]) == pytest.ExitCode.TESTS_FAILED

    _, section = capsys.readouterr().out.split("Captured eachturn runs")
    assert "is partial: 0 done, 1 failed\n  row a: " in section
    assert "division by zero" in section
    assert "is stopped: " in section
    assert "invoyces" in section


def test_a_run_prints_as_one_line_and_its_repr_has_every_field(stack):
    @stack.define
    def stops(data, ctx):
        raise ValueError("No such\nledger.")

    run = stack.run_to_end("stops")

    assert str(run).startswith(f"stops {run.run} is stopped: {run.summary}. {run.error.code}: ")
    assert "No such ledger." in str(run)
    assert "run_uid" not in str(run)
    assert (repr(run), str(run.error)) == (repr(dict(run)), str(dict(run.error)))
