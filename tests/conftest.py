"""Settings for this project's tests. The `stack` fixture comes from eachturn's own pytest plugin."""

import gc
import os
import time
from pathlib import Path

import pytest
from aws_lambda_powertools import Logger

from club import Club
from command_line import CommandLine
from eachturn.testing.postgres_server import GIVEN_URL, find_pg_ctl
from grants import not_granted
from gym import Gym
from quick_moto import speed_up

# moto and botocore keep millions of objects alive, and by default the collector walks them again and again.
gc.set_threshold(100_000, 10, 100)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks all of tests/postgres, and skips every marked test if there is no server."""
    has_server = os.environ.get(GIVEN_URL) or find_pg_ctl()
    for item in items:
        if item.path.is_relative_to(Path(__file__).with_name("postgres")):
            item.add_marker("postgres")
        if item.get_closest_marker("postgres") and not has_server:
            item.add_marker(pytest.mark.skip(f"needs PostgreSQL: install its server, or set {GIVEN_URL}"))


@pytest.fixture(scope="session", autouse=True)
def log_to_pytests_stdout():
    """Makes eachturn's logger before any test does.

    Powertools keeps the stdout that it sees first. If that were a command-line test's, which is closed afterwards,
    every later log line would fail.
    """
    Logger(service="eachturn")


@pytest.fixture(scope="session", autouse=True)
def quick_moto():
    with pytest.MonkeyPatch.context() as monkeypatch:
        speed_up(monkeypatch)
        yield


@pytest.fixture
def still_clock(stack):
    """Stops the stack's clock between its moves, so that a slow machine takes nothing from a time limit."""
    stack._clock._traveller.move_to(time.time(), tick=False)


@pytest.fixture
def club(stack):
    return Club(stack)


@pytest.fixture
def gym(stack):
    return Gym(stack)


@pytest.fixture
def cli(stack):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield CommandLine(stack, monkeypatch)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fails any test in which the function made a call that its role would refuse."""
    result = yield
    if stack := item.funcargs.get("stack"):
        assert not_granted(stack.calls) == [], "Add these to the grants in _deploy/engine.yaml."
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    # pytest-xdist dies on a report whose captured log holds half a character, as a test of bad text may leave.
    report.sections = [(name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections]
    return report
