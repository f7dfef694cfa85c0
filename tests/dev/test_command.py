"""`eachturn dev` and `make dev`, from their start to Ctrl-C."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from adopting import edit
from dev_command import DEV, ENVIRONMENT, Pages, running, started
from local_shop import until, write

WELCOME = "src/shop/jobs/welcome.py"


def test_a_new_app_opens_the_browser_on_a_console_whose_inbox_gets_a_first_email(shop):
    write("browser", '#!/bin/sh\necho "$1" >opened')
    Path("browser").chmod(0o755)
    with started([*DEV, "--port", "0"], BROWSER=str(Path("browser").absolute())) as process:
        link = re.search(r"http://127\.0\.0\.1:\S+", process.stdout.readline())[0]
        assert until(lambda: Path("opened").exists() and Path("opened").read_text()).strip() == link
        pages = Pages(link)
        until(lambda: "Welcome, Ana" in pages.text("/inbox"))


def test_ctrl_c_ends_a_turn_that_swallows_it_and_a_thread_that_outlives_it_reaches_nothing_real(shop):
    job = """\
        import os, threading, time

        def linger():
            threading.main_thread().join()
            open("key", "w").write(os.environ["AWS_ACCESS_KEY_ID"])

        def handler(data, ctx):
            print("This is not JSON.")
            threading.Thread(target=linger).start()
            try:
                open("waiting", "w").close()
                time.sleep(600)
            except BaseException:
                pass
    """
    write(WELCOME, job)
    with running(["env", "AWS_ACCESS_KEY_ID=real", *DEV]) as pages:
        until(Path("waiting").exists)
        assert "in a turn" in pages.text("/controls")
        assert pages.get("/").status_code == 200
    assert Path("key").read_text() == "testing"


def refused(command):
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=60)
    assert done.returncode
    return done.stderr


def test_a_missing_extra_is_named(shop):
    script = "import sys; sys.modules['uvicorn'] = None; from eachturn.cli.main import main; main()"
    assert refused([sys.executable, "-c", script, "dev"]) == (
        "Error: eachturn dev needs the `console` extra. Install eachturn again, as eachturn[cli,console,testing].\n"
    )


def test_an_app_that_cannot_be_imported_is_refused_in_one_line(shop):
    edit("src/shop/__init__.py", "app = App(", "app = Ap(")
    assert refused(DEV) == (
        "Error: The app cannot be loaded at src/shop/__init__.py:5. NameError: name 'Ap' is not defined. "
        "Mend that, and start again.\n"
    )


@pytest.mark.slow
def test_make_dev_has_good_nights_declined_cards_a_doubt_and_a_stopped_run(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    with running([sys.executable, "-m", "demo.dev"]) as pages:
        assert pages.text("/tables/orders?q=pi_").count(" billed ") == 12
        assert pages.text("/calls?q=Declined").count(" 402 ") == 2
        assert "import_prices stopped" in pages.text("/inbox?kind=notices")
        assert "invoice-000004" in pages.text("/unsettled")
        assert "A run waits for approval. This run would email 12 people" in pages.text("/")
