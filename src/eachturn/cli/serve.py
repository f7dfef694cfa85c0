"""`console` and `dev`: serving the web console on loopback, for a deployed stack or an emulated one."""

import gc
import json
import logging
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from eachturn.cli import Exit, fail
from eachturn.cli.deployed import Deployed, user_name
from eachturn.cli.project import reading
from eachturn.errors import SetupError, check_names, inert


def console(
    deployed: Deployed, *, org: str | None, read_only: bool, port: int | None, open_browser: bool, as_json: bool
) -> None:
    check_names(org=org)
    deployed.client.job_names()  # Fails now, and not in the browser, if the stack cannot be reached.
    try:
        from eachturn.console import User, create_app
        from eachturn.console._serving import serving
    except ImportError as error:
        fail(str(error))
    log = logging.getLogger("eachturn.console")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    user, stack = User(user_name() or "console", read_only=read_only), deployed.client.stack
    try:
        with (
            suppress(KeyboardInterrupt),
            serving(lambda hook: create_app(deployed.client, authorize=hook, org=org), user, port=port) as url,
        ):
            said = f"The console of {inert(stack)} is at {url}\nWhoever has this link acts as you. Ctrl-C ends it."
            print(json.dumps({"stack": stack, "url": url}) if as_json else said, flush=True)
            if open_browser:
                webbrowser.open(url)
            threading.Event().wait()
    except SetupError as error:
        fail(str(error))


_EXTRAS = {"testing": ("moto", "time_machine"), "console": ("jinja2", "starlette", "uvicorn")}


def dev(
    template: Path,
    *,
    seed: Path | None,
    port: int | None,
    open_browser: bool,
    as_json: bool,
    now: datetime | None = None,
    prepare: Callable[[Any], object] = lambda _: None,
) -> None:
    """`prepare` is given the stack, whose clock starts at `now`, before any page is served."""
    if missing := [extra for extra, needed in _EXTRAS.items() if not all(map(find_spec, needed))]:
        lacking = f"the {' and '.join(f'`{extra}`' for extra in missing)} extra{'s' * (len(missing) > 1)}"
        fail(f"eachturn dev needs {lacking}. Install eachturn again, as eachturn[cli,console,testing].", Exit.PROBLEM)
    # moto and botocore keep millions of objects alive, and by default the collector walks them again and again.
    gc.set_threshold(100_000, 10, 100)
    from eachturn._dev.local_app import LocalApp
    from eachturn._dev.pages import serve

    output = sys.stdout

    def announce(url: str) -> None:
        name = local.stack.package
        said = f"The console of {inert(name)} is at {url}\nNothing is really sent or charged. Ctrl-C ends it."
        print(json.dumps({"app": name, "url": url}) if as_json else said, file=output, flush=True)
        if open_browser:
            # A browser in the terminal would not return, and the runs would wait for it.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    with suppress(KeyboardInterrupt), redirect_stdout(sys.stderr if as_json else output):
        with reading(template):
            # It is never closed. A job's thread can outlive Ctrl-C, and must not find the real services again.
            local = LocalApp(template, seed, now=now).__enter__()
        prepare(local.stack)
        try:
            serve(local, user_name() or "dev", port=port, announce=announce)
        except SetupError as error:
            fail(str(error))
    # Otherwise the exit would spend seconds collecting the emulated account.
    gc.freeze()
