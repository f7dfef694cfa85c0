"""The `stack` fixture. Enable it with `pytest_plugins = ["eachturn.testing.plugin"]` in conftest.py."""

from collections.abc import Iterator

import pytest

from eachturn.testing import Stack


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "stack(template, parameters, env, now): options for the stack fixture")


@pytest.fixture
def stack(request: pytest.FixtureRequest) -> Iterator[Stack]:
    """A fresh stack from the template.yaml in pytest's root directory. `@pytest.mark.stack(...)` passes options."""
    marker = request.node.get_closest_marker("stack")
    options = dict(marker.kwargs) if marker else {}
    with Stack(request.config.rootpath / options.pop("template", "template.yaml"), **options) as made:
        yield made
