"""The `stack` fixture. pytest finds it through an entry point, so this module must stay cheap to import."""

# Evaluating the annotation `testing.Stack` would import boto3 and moto.
from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pytest

from eachturn import testing

_STACK: pytest.StashKey[testing.Stack] = pytest.StashKey()
_RUNS_SHOWN = 10
_FAILURES_SHOWN = 5


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "stack(template, parameters, env, now): options for eachturn's stack fixture")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Adds to a failed test's report how its runs ended. The logs leave out errors' messages, which may hold data."""
    if call.when == "call" and call.excinfo and _STACK in item.stash:
        # The test may have broken the stack, and an error here would end the whole pytest session.
        with suppress(Exception):
            item.add_report_section("call", "eachturn runs", "\n".join(_outcomes(item.stash[_STACK])))


def _outcomes(stack: testing.Stack) -> Iterator[str]:
    for run in stack.runs()[-_RUNS_SHOWN:]:
        yield str(run)
        for failure in run.failures[:_FAILURES_SHOWN]:
            yield f"  row {failure.uid}: {failure.code}: {failure.message}"


@pytest.fixture
def stack(request: pytest.FixtureRequest) -> Iterator[testing.Stack]:
    """A fresh `Stack`, from the nearest template.yaml above the test. It needs `eachturn[testing]`, and no conftest.

    `@pytest.mark.stack(template=, parameters=, env=, now=)` gives options, for a test, a class or a module.
    If the test fails, its report ends with each run's status, error and first failed rows.
    """
    options: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("stack"))):
        options |= dict(zip(["template"], marker.args, strict=bool(marker.args))) | dict(marker.kwargs)
    name = options.pop("template", "template.yaml")
    above = (folder / name for folder in request.path.parents)
    template = next((path for path in above if path.is_file()), request.config.rootpath / name)
    with testing.Stack(template, **options) as made:
        request.node.stash[_STACK] = made
        yield made
    # pytest keeps each test's node until the session ends.
    del request.node.stash[_STACK]
