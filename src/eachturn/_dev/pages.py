"""The pages that show what the jobs did: the inbox, the calls and the tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from email.header import decode_header, make_header
from math import ceil
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Route

from eachturn._dev.local_app import LocalApp
from eachturn._dev.wire import OUTSIDE, SERVICES
from eachturn.console._request import Visit, page
from eachturn.testing.mailbox import NOTICE_TAG, AcceptedEmail

T = TypeVar("T")

_PAGE_SIZE = 50


@dataclass(frozen=True)
class Paged(Generic[T]):
    shown: Sequence[T]
    total: int
    number: int
    last: int


class Pages:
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
        paged = _paged(visit, sorted(found, key=lambda one: one.time)[::-1])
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
        return visit.render("calls.html", paged=_paged(visit, found), services={one: SERVICES[one] for one in OUTSIDE})

    def table(self, visit: Visit, name: str | None = None) -> Response:
        names, term = list(self._stack.app.tables), _term(visit)
        if name is not None and name not in names:
            raise HTTPException(404, f"The app has no table {name!r:.60}. Add it to App(tables=...).")
        name = name or next(iter(names), None)
        shape = self._stack.shape(name) if name else None
        rows = self._stack.rows(name) if name and shape else []
        texts = [{column: _cell(value) for column, value in row.items()} for row in rows]
        paged = _paged(visit, [row for row in texts if term in " ".join(row.values()).casefold()])
        key = shape.key if shape else []
        columns = list(dict.fromkeys([*key, *(column for row in paged.shown for column in row)]))
        seed = self._local.seed_path.name
        return visit.render("tables.html", paged=paged, names=names, name=name, key=key, columns=columns, seed=seed)

    def _email(self, message_id: str) -> AcceptedEmail:
        for email in (*self._stack.emails, *self._stack.notices):
            if email.message_id == message_id:
                return email
        raise HTTPException(404, "There is no such email. The inbox is empty each time that eachturn dev starts.")


def _term(visit: Visit) -> str:
    return visit.query.get("q", "").strip().casefold()


def _paged(visit: Visit, found: Sequence[T]) -> Paged[T]:
    asked, last = visit.query.get("page", ""), max(1, ceil(len(found) / _PAGE_SIZE))
    number = min(max(int(asked), 1), last) if asked.isdecimal() and len(asked) < 10 else 1
    return Paged(found[(number - 1) * _PAGE_SIZE : number * _PAGE_SIZE], len(found), number, last)


def _addresses(encoded: Sequence[str]) -> str:
    """SES is given a display name that is not ASCII in MIME's encoding."""
    return ", ".join(str(make_header(decode_header(one))) for one in encoded)


def _cell(value: Any, *, is_inner: bool = False) -> str:
    match value:
        case str():
            return f'"{value}"' if is_inner else value
        case bool() | None:
            return {True: "true", False: "false", None: "null"}[value]
        case int() | Decimal():
            return str(value)
        case dict():
            return f"{{{', '.join(f'{name}: {_cell(inner, is_inner=True)}' for name, inner in value.items())}}}"
        case list() | set():
            members = [_cell(inner, is_inner=True) for inner in value]
            return f"[{', '.join(sorted(members) if isinstance(value, set) else members)}]"
    return "(binary)"
