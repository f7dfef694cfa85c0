"""The console's ASGI app, and its routes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import BaseRoute, Mount
from starlette.staticfiles import StaticFiles

from eachturn import Client
from eachturn.console import _approval, _find, _jobs, _plans, _runs, _start
from eachturn.console._middleware import Authorize, Gatekeeper, problem_page
from eachturn.console._request import Site, Visit, change, check_org, page
from eachturn.console._runs import or_back_to_run
from eachturn.console._templates import environment
from eachturn.errors import SetupError

_JOB = "/jobs/{job}"
_RUN = "/jobs/{job}/runs/{run}"

ROUTES = [
    page("/", _jobs.overview_page),
    page("/find", _find.find),
    page("/unsettled", _find.unsettled),
    change("/unsettled/{job}/{kind}/{key}", _find.settle),
    page(_JOB, _jobs.job_page),
    change(f"{_JOB}/new", _start.form_page, methods=["GET"]),
    change(f"{_JOB}/preview", _start.preview, methods=["GET"]),
    change(f"{_JOB}/start", _start.start),
    change(f"{_JOB}/plan", _plans.start),
    page(f"{_JOB}/plans/{{plan}}", _plans.plan_page),
    change(f"{_JOB}/plans/{{plan}}/cancel", _plans.cancel, methods=["POST"]),
    change(f"{_JOB}/schedule/off", _jobs.pause, methods=["POST"]),
    change(f"{_JOB}/schedule/on", _jobs.resume),
    change(f"{_JOB}/backfill", _jobs.backfill),
    change(f"{_JOB}/backfill/cancel", _jobs.cancel_backfill),
    page(_RUN, _runs.run_page),
    page(f"{_RUN}/failures", _runs.failures_page),
    page(f"{_RUN}/failures.csv", _runs.failures_csv),
    page(f"{_RUN}/results", _runs.results_file),
    page(f"{_RUN}/effects", _runs.effects_page),
    change(f"{_RUN}/pause", or_back_to_run(_runs.pause), methods=["POST"]),
    change(f"{_RUN}/resume", or_back_to_run(_runs.resume)),
    change(f"{_RUN}/approve", or_back_to_run(_approval.approve)),
    change(f"{_RUN}/reject", or_back_to_run(_approval.reject)),
    change(f"{_RUN}/cancel", or_back_to_run(_runs.cancel)),
    change(f"{_RUN}/retry", or_back_to_run(_runs.retry)),
    change(f"{_RUN}/retry/preview", or_back_to_run(_runs.preview_retry), methods=["GET"]),
    change(f"{_RUN}/dismiss", or_back_to_run(_runs.dismiss)),
]


LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What `eachturn dev` adds. Its routes pass the same checks as the console's own.

    Make each route with `_visit.page`. Its template extends `base.html` and imports `parts.html`, which lists the
    macros. A POST form holds `parts.guard()`, and its view ends in `visit.redirect`, which makes it act once.
    """

    routes: Sequence[BaseRoute] = ()
    # Each is a label and a path.
    links: Sequence[tuple[str, str]] = ()
    templates: Path | None = None
    # Returns markup for the top of every page. It is escaped unless it is a `Markup`.
    banner: Callable[[Visit], str] | None = None


def create_app(
    client: Client,
    *,
    authorize: Authorize | None = None,
    org: str | None = None,
    hosts: Sequence[str] = LOOPBACK,
    name: str | None = None,
) -> Starlette:
    """The console of the client's stack, as an ASGI app.

    `authorize` is given each request, except those for the style sheet, script and icon, and may be async. It returns
    a `User`, None to refuse, or a response such as a redirect to your sign-in.

    `hosts` are the names that the console is reached by, by default only loopback's. Any other `Host` is refused. `org`
    holds everyone to one organisation. `name` is what the pages call the stack, by default the client's name for it.

    Schedules and backfills belong to no run's timeline, so who changed one is logged at INFO, under `eachturn.console`.
    """
    return build_app(client, authorize, org=org, hosts=hosts, name=name)


def build_app(
    client: Client,
    authorize: Authorize | None,
    extras: Extras | None = None,
    *,
    org: str | None = None,
    hosts: Sequence[str] = LOOPBACK,
    name: str | None = None,
) -> Starlette:
    if not isinstance(client, Client):
        raise SetupError(f"create_app was given a {type(client).__name__}. Give it a client, as in Client('shop').")
    if not callable(authorize):
        raise SetupError(
            "The console shows customers' data and can email and charge them, so it needs `authorize`. Give a "
            "function that takes the request, and returns an eachturn.console.User, or None to refuse."
        )
    check_org(org)
    names = {host.lower() for host in ([hosts] if isinstance(hosts, str) else hosts)}
    if not names or any(not host or "/" in host or "*" in host for host in names):
        raise SetupError(f"hosts is {hosts!r:.80}. List whole host names, as in ['admin.example.com'].")
    extras = extras or Extras()
    site = Site(
        client=client,
        name=name or client.stack or "eachturn",
        org=org,
        templates=environment(extras.templates),
        links=extras.links,
        banner=extras.banner,
    )
    return Starlette(
        routes=[*extras.routes, *ROUTES, Mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=Gatekeeper(site, authorize, names))],
        exception_handlers={HTTPException: problem_page},
    )
