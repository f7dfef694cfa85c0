"""What a page is given: who asks, what they sent, and the ways to answer."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urlencode

from jinja2 import Environment
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from eachturn import Client
from eachturn.errors import Refused, SetupError, check_names

LOG = logging.getLogger("eachturn.console")
CSRF_COOKIE = "eachturn_csrf"
_NOTICE_COOKIE = "eachturn_notice"
# Begins the cookie of a notice that is not a success.
_NOT_DONE = "!"


@dataclass(frozen=True)
class User:
    """A signed-in user. `name` goes into the timeline of each run that they change.

    With `read_only` they can change nothing. Nor can they preview a job, since that runs its code. They still see
    customers' addresses, subjects and amounts.

    With `org` they reach only that organisation's runs, schedules and customers, and every start is for it. They see
    each job's name and description, but not what a run for all organisations did to their customers. A job that reads
    anything but a table with an `org_column` must narrow it by `ctx.job.org`, or they preview and run everyone's rows.
    """

    name: str
    read_only: bool = False
    org: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and 0 < len(self.name.strip()) <= 100 and self.name.isprintable()):
            raise SetupError(f"A User's name is {self.name!r:.80}. Give one line of text, of up to 100 characters.")
        check_org(self.org)


def check_org(org: str | None) -> None:
    """Refuses a malformed name, so that an empty one is not taken to mean every organisation."""
    try:
        check_names(org=org)
    except Refused as error:
        raise SetupError(str(error)) from None


@dataclass(frozen=True, kw_only=True)
class Site:
    """What is the same for every request."""

    client: Client
    name: str
    org: str | None
    templates: Environment
    links: Sequence[tuple[str, str]]
    banner: Callable[[Visit], str] | None


class Visit:
    """One request. `user` is None only on the page that turns someone away."""

    def __init__(self, site: Site, request: Request) -> None:
        self.site, self.request, self.client = site, request, site.client
        self.query = request.query_params
        self.form = QueryParams()
        self.user: User | None = None
        self.csrf = request.cookies.get(CSRF_COOKIE) or secrets.token_urlsafe(24)
        self.root = quote(request.scope.get("root_path", "").rstrip("/"))
        self.shows_email = False

    @property
    def org(self) -> str | None:
        """The organisation that this request is held to."""
        return self.site.org or (self.user.org if self.user else None)

    @property
    def chosen_org(self) -> str | None:
        """The organisation that the request is held to, or else the one that it asks for."""
        org = self.org or self.given.get("org", "").strip() or None
        check_names(org=org)
        return org

    @property
    def by(self) -> str | None:
        return self.user.name if self.user else None

    @property
    def is_asking(self) -> bool:
        """True for a GET, which shows a change's confirmation page. A POST to the same address makes the change."""
        return self.request.method != "POST"

    @property
    def given(self) -> QueryParams:
        return self.query if self.is_asking else self.form

    @property
    def why(self) -> str | None:
        return " ".join(self.form.get("why", "").split())[:200] or None

    @property
    def is_update(self) -> bool:
        """True if this is a live update that the page's script requested."""
        return "x-eachturn-live" in self.request.headers

    @property
    def is_from_elsewhere(self) -> bool:
        """True if a link on another site led here. Such a request must not run a job's code, even dry."""
        return self.request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")

    def log(self, event: str, job: str) -> None:
        """Records who made a change that belongs to no run's history."""
        LOG.info("%s job=%r by=%r", event, job, self.by)

    @property
    def may_change(self) -> bool:
        return self.user is not None and not self.user.read_only

    def require_change(self) -> None:
        if not self.may_change:
            raise HTTPException(403, "You may only read here. Ask someone who may make changes.")

    @property
    def path(self) -> str:
        """The page's path, below where the console is mounted."""
        return quote(self.request.scope["path"]).removeprefix(self.root) or "/"

    def url(self, path: str, /, **query: Any) -> str:
        """A link to one of the console's paths. Empty values are left out."""
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, doseq=True)
        return f"{self.root}{path}{'?' * bool(given)}{given}"

    def render(self, template: str, /, *, status: int = 200, **context: Any) -> Response:
        # A live update must not use up a notice that is meant for the next page.
        notice = "" if self.is_update else unquote(self.request.cookies.get(_NOTICE_COOKIE, ""))
        given = {"visit": self, "url": self.url, "once": secrets.token_urlsafe(12)}
        given |= {"notice": notice.removeprefix(_NOT_DONE), "is_warning": notice.startswith(_NOT_DONE)}
        html = self.site.templates.get_template(template).render(given | context)
        response = HTMLResponse(html.encode(errors="backslashreplace"), status)
        if notice:
            response.delete_cookie(_NOTICE_COOKIE, path=self.root or "/")
        return response

    def redirect(self, path: str, /, *, notice: str | None = None, **query: Any) -> Response:
        """Ends a change. The next page shows `notice` once."""
        response = RedirectResponse(self.url(path, **query), 303)
        if notice:
            self.set_cookie(response, _NOTICE_COOKIE, quote(notice[:300], safe="", errors="replace"), max_age=30)
        return response

    def turn_back(self, path: str, reason: str, **query: Any) -> Response:
        """Ends a change that was not made. The next page shows `reason` once, as a warning."""
        return self.redirect(path, notice=f"{_NOT_DONE}{reason}", **query)

    def set_cookie(self, response: Response, name: str, value: str, max_age: int | None = None) -> None:
        secure = self.request.url.scheme == "https"
        response.set_cookie(name, value, max_age, path=self.root or "/", secure=secure, httponly=True, samesite="lax")


def page(path: str, view: Callable[..., Response], *, methods: Sequence[str] = ("GET",)) -> Route:
    """A route whose view runs in a thread, and is given the `Visit` and then the path's parameters by name."""

    def endpoint(request: Request) -> Response:
        return view(request.state.eachturn_visit, **request.path_params)

    return Route(path, endpoint, methods=list(methods))


def change(path: str, view: Callable[..., Response], *, methods: Sequence[str] = ("GET", "POST")) -> Route:
    """A route that makes or confirms a change. A read-only user is refused both."""

    def guarded(visit: Visit, **names: str) -> Response:
        visit.require_change()
        return view(visit, **names)

    return page(path, guarded, methods=methods)
