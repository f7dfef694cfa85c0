"""docs/guides/testing.md, whose tests are run on the job of the guide to PostgreSQL."""

import subprocess
import sys

import pytest

from examples import blocks, example, write_examples


@pytest.mark.slow
@pytest.mark.postgres
def test_its_tests_pass_in_a_project_with_no_conftest_and_no_settings(tmp_path):
    write_examples("docs/guides/postgresql.md", tmp_path)
    for block in blocks("docs/guides/postgresql.md", "sql") + blocks("docs/guides/postgresql.md", "jinja"):
        path = tmp_path / block.split()[1]
        path.parent.mkdir(exist_ok=True)
        path.write_text(block)
    tests = example("docs/guides/testing.md", "tests/test_bill.py")
    (tmp_path / "tests/test_bill.py").write_text(tests)
    (tmp_path / "template.yaml").write_text("Transform: AWS::Serverless-2016-10-31\n")
    subprocess.run([sys.executable, "-m", "eachturn.cli", "sync"], cwd=tmp_path, check=True, capture_output=True)

    command = [sys.executable, "-m", "pytest", "-q", "tests/test_bill.py"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert f"{tests.count('def test_')} passed in" in ran.stdout, ran.stdout[-3_000:]
