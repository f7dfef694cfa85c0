"""docs/guides/postgresql.md, followed as it is written: its files are saved, and its commands are run."""

import os
import re
import subprocess
import sys
from pathlib import Path

from examples import ROOT, blocks, run_example, write_examples

GUIDE = "docs/guides/postgresql.md"
# The first line of the schema and of each template is a comment that holds its path.
FILES = {block.split()[1]: block for block in blocks(GUIDE, "sql") + blocks(GUIDE, "jinja")}


def test_the_guide_leads_from_nothing_to_a_passing_crash_test(tmp_path):
    def run(commands, folder):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        ran = subprocess.run(
            ["sh", "-ec", commands], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
        )
        assert ran.returncode == 0, (ran.stdout + ran.stderr)[-4_000:]
        return ran.stdout

    begin, finish = blocks(GUIDE, "sh")
    run(begin, tmp_path)
    template = tmp_path / "shop/template.yaml"
    template.write_text(re.sub(r"  CustomersTable:\n(    .*\n)+", "", template.read_text()))
    write_examples("docs/guides/postgresql.md", tmp_path / "shop")
    for name, text in FILES.items():
        (tmp_path / "shop" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "shop" / name).write_text(text)

    printed = run(finish, tmp_path / "shop")

    assert "No problems." in printed
    assert f" {(ROOT / GUIDE).read_text().count('def test_')} passed in " in printed


def test_the_guides_sql_job_closes_only_what_adds_up(stack):
    stack.deploy_app(run_example(GUIDE, "src/shop/__init__.py")["app"])
    stack.create_schema("main", FILES["schema/main.sql"])
    stack.define(run_example(GUIDE, "src/shop/jobs/close_paid.py")["handler"], name="close_paid")
    stack.fill("customers", [{"id": 1, "paid_cents": 5}, {"id": 2, "paid_cents": 5}])
    stack.fill("invoices", [{"customer_id": id, "cents": cents, "status": "paid"} for id, cents in ((1, 5), (2, 7))])

    assert stack.run_to_end("close_paid").status == "completed"
    assert [invoice.status for invoice in stack.rows("invoices")] == ["closed", "paid"]
