"""docs/guides/postgresql.md, followed as it is written: its commands are run, and make the files that it shows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from examples import ROOT, blocks, example, run_example

GUIDE = "docs/guides/postgresql.md"
SCHEMA = ROOT / "src/eachturn/cli/starter/postgres/schema/main.sql.txt"


def test_the_guide_leads_from_nothing_to_a_passing_crash_test(tmp_path):
    def run(commands, folder):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        ran = subprocess.run(
            ["sh", "-ec", commands], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert ran.returncode == 0, (ran.stdout + ran.stderr)[-4_000:]
        return ran.stdout

    [commands] = blocks(GUIDE, "sh")
    printed = run(commands, tmp_path)

    assert "No problems." in printed
    assert " 4 passed in " in printed
    for name in ("src/shop/__init__.py", "src/shop/jobs/bill.py"):
        assert (tmp_path / "shop" / name).read_text().endswith(example(GUIDE, name))


def test_the_guides_sql_job_closes_only_what_adds_up(stack):
    stack.deploy_app(run_example("docs/guides/postgresql.md", "src/shop/__init__.py")["app"])
    stack.create_schema("main", SCHEMA.read_text())
    handler = run_example("docs/guides/postgresql.md", "src/shop/jobs/close_paid.py")["handler"]
    stack.define(handler, name="close_paid")
    stack.fill("customers", [{"id": 1, "paid_cents": 5}, {"id": 2, "paid_cents": 5}])
    stack.fill("invoices", [{"customer_id": id, "cents": cents, "status": "paid"} for id, cents in ((1, 5), (2, 7))])

    assert stack.run_to_end("close_paid").status == "completed"
    assert [invoice.status for invoice in stack.rows("invoices")] == ["closed", "paid"]


def test_filling_a_table_that_the_app_does_not_declare_says_how_to_name_it(stack):
    stack.deploy_app(run_example(GUIDE, "src/shop/__init__.py")["app"])

    with pytest.raises(LookupError, match=r"Choose from: invoices, customers\. .* as in 'main\.plans'"):
        stack.fill("plans", [{"id": 1}])
