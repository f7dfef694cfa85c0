import sys

import pytest

from adopting import eachturn


@pytest.fixture
def new_app(tmp_path, monkeypatch):
    """Makes a new app, and works in its folder."""
    eachturn("init", str(tmp_path / "shop"))
    monkeypatch.chdir(tmp_path / "shop")
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]
