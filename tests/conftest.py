"""Settings for this project's tests. The `stack` fixture comes from eachturn's own pytest plugin."""

import gc

import pytest
from aws_lambda_powertools import Logger

from club import Club
from command_line import CommandLine
from quick_moto import speed_up

# moto and botocore keep millions of objects alive, and by default the collector walks them again and again.
gc.set_threshold(100_000, 10, 100)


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
def club(stack):
    return Club(stack)


@pytest.fixture
def cli(stack):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield CommandLine(stack, monkeypatch)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """pytest-xdist dies on a report whose captured log holds half a character, as a test of bad text may leave."""
    report = yield
    report.sections = [(name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections]
    return report
