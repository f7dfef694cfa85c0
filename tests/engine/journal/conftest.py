import pytest

from command_line import CommandLine


@pytest.fixture
def cli(stack):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield CommandLine(stack, monkeypatch)
