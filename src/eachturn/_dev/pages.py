"""The pages that `eachturn dev` adds to the console, and serving them while the main thread works the runs."""

import signal
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from email.header import decode_header, make_header
from pathlib import Path
from typing import Any
from urllib.parse import quote

from markupsafe import Markup
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from eachturn._dev.local_app import LocalApp
from eachturn._dev.stack import OUTSIDE, SERVICES
from eachturn._engine.job_errors import explain
from eachturn._model.encoding.codec import when
from eachturn.console._app import Extras, build_app
from eachturn.console._middleware import Authorize
from eachturn.console._paging import by_number
from eachturn.console._request import User, Visit, page
from eachturn.console._serving import serving
from eachturn.testing.mailbox import NOTICE_TAG, AcceptedEmail

_HERE = Path(__file__).parent
_STEPS = {
    "1 minute": timedelta(minutes=1),
    "15 minutes": timedelta(minutes=15),
    "1 hour": timedelta(hours=1),
    "1 day": timedelta(days=1),
    "1 week": timedelta(weeks=1),
}
_LONGEST_MOVE = timedelta(days=400)
_DUE_SHOWN = 20


class Pages:
    """The pages that show what the jobs did: the inbox, the calls and the tables."""

    def __init__(self, local: LocalApp) -> None:
        self._local, self._stack = local, local.stack

    def routes(self) -> list[Route]:
        return [
            page("/inbox", self.inbox),
            page("/inbox/{message_id}", self.inbox),
            page("/inbox/{message_id}/files/{number:int}", self.attachment),
            page("/calls", self.calls),
            page("/tables", self.table),
            page("/tables/{name:path}", self.table),
        ]

    def inbox(self, visit: Visit, message_id: str | None = None) -> Response:
        kind, term = visit.query.get("kind", ""), _term(visit)
        sent = [*(self._stack.emails * (kind != "notices")), *(self._stack.notices * (kind != "emails"))]
        found = [one for one in sent if term in " ".join([*one.recipients, one.subject, one.text or ""]).casefold()]
        paged = by_number(visit, sorted(found, key=lambda one: one.time)[::-1])
        email = self._email(message_id) if message_id else next(iter(paged.shown), None)
        origin = email and self._stack.wire.senders.get(email.message_id)
        return visit.render(
            "inbox.html", paged=paged, email=email, origin=origin, notice_tag=NOTICE_TAG, addresses=_addresses
        )

    def attachment(self, visit: Visit, message_id: str, number: int) -> Response:
        files = self._email(message_id).attachments
        if number >= len(files):
            raise HTTPException(404, "That email has no such attachment.")
        # Always a download: shown in place, a file could run as one of the console's pages.
        saved_as = f"attachment; filename*=UTF-8''{quote(files[number].filename or 'file', safe='')}"
        return Response(files[number].content, 200, {"Content-Disposition": saved_as}, "application/octet-stream")

    def calls(self, visit: Visit) -> Response:
        service, term = visit.query.get("service", ""), _term(visit)
        made = [one for one in reversed(self._stack.wire.made.copy()) if service in ("", one.service)]
        found = [one for one in made if term in f"{one.operation} {one.origin.row} {one.params}".casefold()]
        return visit.render(
            "calls.html", paged=by_number(visit, found), services={one: SERVICES[one] for one in OUTSIDE}
        )

    def table(self, visit: Visit, name: str | None = None) -> Response:
        names, term = self._stack.tables(), _term(visit)
        if name is not None and name not in names:
            raise HTTPException(404, f"The app has no table {name!r:.60}. Add it to App(tables=...).")
        name = name or next(iter(names), None)
        key = self._stack.key(name) if name else None
        rows = self._stack.rows(name) if name and key is not None else []
        texts = [{column: _cell(value) for column, value in row.items()} for row in rows]
        paged = by_number(visit, [row for row in texts if term in " ".join(row.values()).casefold()])
        columns = list(dict.fromkeys([*(key or ()), *(column for row in paged.shown for column in row)]))
        seed, database = self._local.seed_path.name, name and self._stack._declared(name).database
        table: dict[str, Any] = {"name": name, "key": key, "columns": columns, "database": database}
        return visit.render("tables.html", paged=paged, names=names, seed=seed, **table)

    def _email(self, message_id: str) -> AcceptedEmail:
        for email in (*self._stack.emails, *self._stack.notices):
            if email.message_id == message_id:
                return email
        raise HTTPException(404, "There is no such email. The inbox is empty each time that eachturn dev starts.")


def _term(visit: Visit) -> str:
    return visit.query.get("q", "").strip().casefold()


def _addresses(encoded: Sequence[str]) -> str:
    """Decodes the display names that were MIME-encoded for SES because they are not ASCII."""
    return ", ".join(str(make_header(decode_header(one))) for one in encoded)


def _cell(value: Any, *, is_inner: bool = False) -> str:
    match value:
        case str():
            return f'"{value}"' if is_inner else value
        case bool() | None:
            return {True: "true", False: "false", None: "null"}[value]
        case bytes():
            return "(binary)"
        case dict():
            return f"{{{', '.join(f'{name}: {_cell(inner, is_inner=True)}' for name, inner in value.items())}}}"
        case list() | set():
            members = [_cell(inner, is_inner=True) for inner in value]
            return f"[{', '.join(sorted(members) if isinstance(value, set) else members)}]"
    return str(value)


class Controls:
    """The page that moves the clock and breaks things, and the banner that says what state they are in."""

    def __init__(self, local: LocalApp) -> None:
        self._local, self._stack, self._worker = local, local.stack, local.worker

    def routes(self) -> list[Route]:
        changes = {"clock": self.clock, "due": self.due, "kill": self.kill, "service": self.service, "seed": self.seed}
        posts = [page(f"/controls/{name}", view, methods=["POST"]) for name, view in changes.items()]
        return [page("/controls", self.show), page("/controls/seed", self.ask_about_seed), *posts]

    def banner(self, visit: Visit) -> str:
        down = [label for service, label in SERVICES.items() if service in self._stack.wire.down]
        template = visit.site.templates.get_template("banner.html")
        return Markup(template.render(visit=visit, url=visit.url, local=self._local, down=down))

    def show(self, visit: Visit, *, error: str | None = None) -> Response:
        return visit.render(
            "controls.html",
            status=400 if error else 200,
            error=error,
            local=self._local,
            steps=_STEPS,
            services=self._stack.services,
            coming=self._stack.coming()[:_DUE_SHOWN],
            failures=dict.fromkeys(map(explain, reversed(self._stack.errors.copy()))),
        )

    def clock(self, visit: Visit) -> Response:
        now = self._stack.now
        if "stop" in visit.form:
            self._worker.move_clock(now)
            return visit.redirect("/controls", notice="The clock runs at its usual speed again.")
        if step := _STEPS.get(visit.form.get("by", "")):
            return self._move(visit, (self._worker.moving_to or now) + step)
        try:
            to = datetime.fromisoformat(visit.form.get("to", "").strip())
        except ValueError:
            return self.show(visit, error=f"That is not a date and time. Write one as {now:%Y-%m-%d %H:%M}.")
        to = to if to.tzinfo else to.replace(tzinfo=UTC)
        if not now < to <= now + _LONGEST_MOVE:
            reason = f"The clock only goes forward, by up to {_LONGEST_MOVE.days} days at once."
            return self.show(visit, error=f"{reason} Give a time after {now:%Y-%m-%d %H:%M} UTC.")
        return self._move(visit, to)

    def due(self, visit: Visit) -> Response:
        if not (coming := self._stack.coming()):
            return visit.redirect("/controls", notice="Nothing is due, so the clock was not moved.")
        return self._move(visit, coming[0].time + timedelta(seconds=1))

    def kill(self, visit: Visit) -> Response:
        wire, when = self._stack.wire, visit.form.get("when")
        if when == "now":
            said = "The turn dies at its next call." if self._worker.kill() else "No turn was under way."
        else:
            wire.kills_after_next_effect = when == "after"
            said = "The worker will die after its next email, payment or call." if when == "after" else "Called off."
        return visit.redirect("/controls", notice=said)

    def service(self, visit: Visit) -> Response:
        down, is_down = self._stack.wire.down, "down" in visit.form
        service = visit.form.get("down" if is_down else "up", "")
        if service not in SERVICES:
            raise HTTPException(400, f"There is no such service. Choose from: {', '.join(SERVICES)}.")
        (down.add if is_down else down.discard)(service)
        return visit.redirect("/controls", notice=f"{SERVICES[service]}: {'down' if is_down else 'up'}.")

    def ask_about_seed(self, visit: Visit) -> Response:
        return visit.render("seed_question.html", seed=self._local.seed_path.name, tables=self._stack.tables())

    def seed(self, visit: Visit) -> Response:
        self._local.load_seed_again()
        return visit.redirect("/tables", notice=f"The tables hold the rows of {self._local.seed_path.name}.")

    def _move(self, visit: Visit, to: datetime) -> Response:
        self._worker.move_clock(to)
        return visit.redirect("/controls", notice=f"The clock moves to {when(to.astimezone(UTC))}.")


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
