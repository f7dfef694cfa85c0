"""The `stack` fixture. pytest finds it through an entry point, so this module must stay cheap to import."""

# Evaluating the annotation `testing.Stack` would import boto3 and moto.
from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pytest

from eachturn import testing


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "stack(template, parameters, env, now): options for eachturn's stack fixture")


@pytest.fixture
def stack(request: pytest.FixtureRequest) -> Iterator[testing.Stack]:
    """A fresh `Stack`, from the nearest template.yaml above the test. It needs `eachturn[testing]`, and no conftest.

    `@pytest.mark.stack(template=, parameters=, env=, now=)` gives options, for a test, a class or a module.
    """
    options: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("stack"))):
        options |= dict(zip(["template"], marker.args, strict=bool(marker.args))) | dict(marker.kwargs)
    name = options.pop("template", "template.yaml")
    above = (folder / name for folder in request.path.parents)
    template = next((path for path in above if path.is_file()), request.config.rootpath / name)
    with testing.Stack(template, **options) as made:
        yield made
