"""Serving the console, with the pages of `eachturn dev`, while the main thread works the runs."""

from __future__ import annotations

import signal
from collections.abc import Callable
from pathlib import Path

from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from eachturn._dev.controls import Controls
from eachturn._dev.local_app import LocalApp
from eachturn._dev.pages import Pages
from eachturn.console._app import Extras, build_app
from eachturn.console._middleware import Authorize
from eachturn.console._request import User
from eachturn.console._serving import serving

_HERE = Path(__file__).parent


def console_of(local: LocalApp, authorize: Authorize) -> ASGIApp:
    controls = Controls(local)
    styles = Mount("/static/dev", StaticFiles(directory=_HERE / "static"))
    extras = Extras(
        routes=[*Pages(local).routes(), *controls.routes(), styles],
        links=[("Inbox", "/inbox"), ("Calls", "/calls"), ("Tables", "/tables"), ("Controls", "/controls")],
        templates=_HERE / "templates",
        banner=controls.banner,
    )
    return build_app(local.stack.client, authorize, extras, name=f"{local.stack.package} (emulated)")


def serve(local: LocalApp, user: str, *, port: int | None, announce: Callable[[str], object]) -> None:
    """Gives `announce` the link that signs in, and goes on until Ctrl-C, which may raise KeyboardInterrupt."""

    def interrupt(*_: object) -> None:
        # A job could catch the exception, so the turn is also killed and the loop told to end.
        local.worker.stop()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    with serving(lambda hook: console_of(local, hook), User(user), port=port) as url:
        announce(url)
        local.worker.run()
