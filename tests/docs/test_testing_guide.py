"""docs/guides/testing.md, whose tests are run on the job of the guide to PostgreSQL."""

import subprocess
import sys

import pytest

from examples import example


@pytest.mark.slow
@pytest.mark.postgres
def test_its_tests_pass_in_a_project_with_no_conftest_and_no_settings(tmp_path):
    app = tmp_path / "shop"
    subprocess.run([sys.executable, "-m", "eachturn.cli", "init", app, "--postgres"], check=True, capture_output=True)
    tests = example("docs/guides/testing.md", "tests/test_bill.py")
    (app / "tests/test_bill.py").write_text(tests)

    command = [sys.executable, "-m", "pytest", "-q", "tests/test_bill.py"]
    ran = subprocess.run(command, cwd=app, capture_output=True, text=True)

    assert f"{tests.count('def test_')} passed in" in ran.stdout, ran.stdout[-3_000:]
