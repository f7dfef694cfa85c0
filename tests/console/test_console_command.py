"""`eachturn console`, on a real socket."""

import logging
import socket
import subprocess
import sys
import webbrowser
from urllib.parse import urlsplit

import httpx2
import pytest

from command_line import CommandLine
from eachturn._deploy.bundle import library


@pytest.fixture
def launch(stack, monkeypatch):
    """Runs the command with `browse` in the browser's place, and then presses Ctrl-C."""

    monkeypatch.setattr(logging.getLogger("eachturn.console"), "handlers", [])

    def launched(browse, *words):
        def opened(url):
            with httpx2.Client(base_url=url.partition("/?")[0], follow_redirects=True, trust_env=False) as browser:
                browse(browser, url)
            raise KeyboardInterrupt

        monkeypatch.setattr(webbrowser, "open", opened)
        return CommandLine(stack, monkeypatch)("console", *words)

    return launched


def test_only_the_printed_link_signs_in_and_no_address_is_logged(launch, caplog):
    links = []
    caplog.set_level("INFO", "uvicorn")

    def browse(browser, url):
        links.append(url)
        refused = [browser.get(path) for path in ("/", "/?token=", "/?token=guëss")]
        refused.append(browser.get("/", headers={"Cookie": f"eachturn_token_{urlsplit(url).port}=guess"}))
        assert [answer.status_code for answer in refused] == [403] * 4
        home = browser.get(url)
        assert (home.status_code, home.url.query, "remind_overdue" in home.text) == (200, b"", True)
        assert url.partition("=")[2] not in home.text
        assert browser.get("/find?q=ana@example.com").status_code == 200

    ran = launch(browse, "--port", "0")
    assert (ran.exit_code, links[0] in ran.stdout, urlsplit(links[0]).hostname) == (0, True, "127.0.0.1")
    logged = [record.getMessage() for record in caplog.records if record.name.startswith("uvicorn")]
    assert [line for line in logged if "token" in line or "ana" in line] == []
    launch(lambda browser, url: links.append(url), "--port", "0")
    assert links[0].partition("=")[2] != links[1].partition("=")[2]


def test_it_can_be_read_only_and_held_to_an_organisation(launch):
    pages = []

    def browse(browser, url):
        pages.extend([browser.get(url), browser.get("/jobs/remind_overdue/new")])

    launch(browse, "--port", "0", "--read-only", "--org", "org-7")
    assert ("org-7" in pages[0].text, pages[1].status_code) == (True, 403)


def test_a_port_that_is_taken_is_named(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        ran = launch(None, "--port", str(port))
    assert (ran.exit_code, f"Port {port} cannot be used" in ran.stderr) == (2, True)


def test_the_function_neither_ships_nor_imports_the_console():
    assert [path for path in library() if path.startswith(("console/", "_dev/"))] == []
    script = """
import sys, eachturn.handler
print(sorted({"starlette", "jinja2", "uvicorn", "eachturn.console"} & set(sys.modules)))
sys.modules["starlette"] = None
import eachturn.console
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stdout == "[]\n"
    assert "Install `eachturn[console]`" in ran.stderr
