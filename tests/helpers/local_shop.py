"""A new app with jobs of a test's own, at work as `eachturn dev` has it."""

import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

import pytest

from adopting import eachturn
from eachturn._dev.local_app import LocalApp

PATIENCE = 60


def write(path, text):
    """Replaces the file in one step, since the worker may read it at any moment."""
    Path("draft").write_text(dedent(text), encoding="utf-8")
    Path("draft").replace(path)


def until(look):
    """Returns what `look` gives, once that is true."""
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.03)
    return found


@contextmanager
def opened(**options):
    try:
        with LocalApp(Path("template.yaml"), **options) as local:
            yield local
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
            del sys.modules[name]
        sys.path_importer_cache.clear()


def while_working(steps, **options):
    """Calls `steps` on another thread, as a page would be served, while this one works the runs."""
    assert threading.current_thread() is threading.main_thread()
    with opened(**options) as local, ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(steps, local)
        outcome.add_done_callback(lambda _: local.worker.stop())
        local.worker.run()
        outcome.result()


@pytest.fixture(scope="session")
def new_shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new") / "shop"
    eachturn("init", str(folder))
    return folder


@pytest.fixture
def shop(new_shop, tmp_path, monkeypatch):
    """Works in the folder of a new app, less the copy of eachturn that only a deploy needs."""
    monkeypatch.chdir(shutil.copytree(new_shop, tmp_path / "shop", ignore=shutil.ignore_patterns("eachturn")))
