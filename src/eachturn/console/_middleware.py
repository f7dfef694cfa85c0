"""What every request passes through: who may ask, from where, how often, and what a page may load."""

import hashlib
import inspect
import secrets
import traceback
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import Response

from eachturn.console._request import CSRF_COOKIE, LOG, Site, User, Visit
from eachturn.errors import NoAnswer, NotFound, Refused, SetupError

_TITLES = {403: "Not allowed", 404: "Not found", 500: "The console failed", 503: "No answer from the stack"}
_NO_ANSWERS = {
    "BAD_CREDENTIALS": ("The AWS credentials have expired", "Sign in to AWS again, then reload this page."),
    "NO_CREDENTIALS": ("No AWS credentials", "Sign in to AWS, and start the console again."),
    "ACCESS_DENIED": ("A permission is missing", None),
}


def problem_page(request: Request, error: Exception) -> Response:
    visit: Visit = request.state.eachturn_visit
    # An error's own remedy is written for a developer, so the page folds it away.
    title, remedy, theirs = None, None, None
    match error:
        case HTTPException(status_code=404, detail="Not Found"):
            status, reason = 404, "There is no page at this address."
        case HTTPException():
            status, reason = error.status_code, error.detail
        case NoAnswer():
            title, remedy = _NO_ANSWERS.get(error.code, (None, None))
            status, reason, theirs = 503, error.reason, None if remedy else error.remedy
        case NotFound():
            status, reason = 404, error.reason
        case Refused(code="BAD_PAGE"):
            status, reason, remedy = 400, error.reason, error.remedy
        case Refused():
            # A remedy puts an event's fields in backquotes. A page has no such fields to set.
            status, reason, theirs = 409, error.reason, None if "`" in error.remedy else error.remedy
        case SetupError():
            status, reason = 409, str(error)
        case _:
            status, reason = 500, f"It met a {type(error).__name__}. Its log says where."
    title = title or _TITLES.get(status, "That cannot be done")
    return visit.render(
        "problem.html", status=status, title=title, reason=reason, remedy=remedy, for_a_developer=theirs
    )


Answer = User | Response | None
Authorize = Callable[[Request], Answer | Awaitable[Answer]]

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'{styles}; img-src 'self' data:; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_LARGEST_FORM = 1_000_000
_FORMS_REMEMBERED = 1_000


@dataclass
class _Submission:
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    # The headers of the redirect that answered it, once it has been carried out.
    headers: list[tuple[bytes, bytes]] | None = None


class Gatekeeper:
    """Checks each request's host, user and CSRF token, and turns any error into a page."""

    def __init__(self, site: Site, authorize: Authorize, hosts: Collection[str]) -> None:
        self._site, self._authorize, self._hosts = site, authorize, hosts
        self._submissions: OrderedDict[bytes, _Submission] = OrderedDict()

    async def __call__(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        visit = request.state.eachturn_visit = Visit(self._site, request)
        try:
            response = await self._answer(visit, call_next)
        except Exception as error:
            response = await run_in_threadpool(problem_page, request, error)
            if response.status_code == 500:
                # The error's message may quote a row, so only its type and its frames are logged.
                LOG.error("A page failed with %s.\n%s", type(error), "".join(traceback.format_tb(error.__traceback__)))
        # An email's frame inherits its page's policy, and email is styled inline.
        policy = _POLICY.format(styles=" 'unsafe-inline'" * visit.shows_email)
        response.headers.update(_HEADERS | {"Content-Security-Policy": policy})
        response.headers["Cache-Control"] = "no-cache" if visit.path.startswith("/static/") else "no-store"
        if visit.user and CSRF_COOKIE not in request.cookies:
            visit.set_cookie(response, CSRF_COOKIE, visit.csrf)
        return response

    async def _answer(self, visit: Visit, call_next: RequestResponseEndpoint) -> Response:
        request = visit.request
        host = request.headers.get("host", "").lower()
        if host not in self._hosts and host.rpartition(":")[0] not in self._hosts:
            raise HTTPException(400, "The console does not answer to this host name. If it should, add it to `hosts`.")
        is_reading = request.method in ("GET", "HEAD")
        if is_reading and visit.path.startswith("/static/"):
            return await call_next(request)
        answer = await run_in_threadpool(self._authorize, request)
        answer = await answer if inspect.isawaitable(answer) else answer
        if isinstance(answer, Response):
            return answer
        if not isinstance(answer, User):
            raise HTTPException(403, "You are not signed in, or may not use this console.")
        if self._site.org and answer.org not in (None, self._site.org):
            raise HTTPException(403, "This console belongs to another organisation.")
        visit.user = answer
        if is_reading:
            return await call_next(request)
        visit.require_change()
        self._check_origin(request, host)
        body = await _form_body(request)
        visit.form = QueryParams(body)
        if not secrets.compare_digest(visit.form.get("csrf", "").encode(), visit.csrf.encode()):
            raise HTTPException(403, "This form is out of date, so nothing was changed. Go back, and reload its page.")
        return await self._once(hashlib.sha256(repr((answer, visit.path, body)).encode()).digest(), request, call_next)

    def _check_origin(self, request: Request, host: str) -> None:
        """A proxy may rewrite Host, so a name in `hosts` is accepted too."""
        origin = request.headers.get("origin")
        is_ours = origin is None or origin.lower().partition("://")[2] == host
        is_ours = is_ours or str(origin).lower().removeprefix("https://") in self._hosts
        if not is_ours or request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
            raise HTTPException(403, "This form was sent from another site, so nothing was changed.")

    async def _once(self, key: bytes, request: Request, call_next: RequestResponseEndpoint) -> Response:
        """Answers a repeat of a form as the first was answered. Each rendering of a form has its own `once` field."""
        submission = self._submissions.setdefault(key, _Submission())
        if len(self._submissions) > _FORMS_REMEMBERED:
            self._submissions.popitem(last=False)
        async with submission.lock:
            if submission.headers is not None:
                repeat = Response(status_code=303)
                repeat.raw_headers = list(submission.headers)
                return repeat
            response = await call_next(request)
            if response.status_code == 303:
                submission.headers = list(response.raw_headers)
            return response


async def _form_body(request: Request) -> bytes:
    length = request.headers.get("content-length", "")
    if not (length.isdecimal() and len(length) < 10 and int(length) <= _LARGEST_FORM):
        raise HTTPException(413, "A form must give its length, and may hold up to 1 MB. Send less.")
    return await request.body()
