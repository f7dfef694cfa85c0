"""Reading over HTTP. A row that runs again gets the answers that it got before."""

from __future__ import annotations

import itertools
import json
from typing import Any
from urllib.parse import parse_qsl

from msgspec.structs import asdict

from eachturn._effects import pace
from eachturn._effects.dry import DryExecutor
from eachturn._effects.http.answers import (
    HttpAnswer,
    HttpRequest,
    NoHttpAnswer,
    asks_to_wait,
    service_trouble,
    throttled,
)
from eachturn._effects.protocol import EXECUTOR, count_unanswered
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import digest
from eachturn.errors import RowDiverged, SetupError

_TRIES = 3


class _Row:
    had_a_failure = False


def read(scope: RowScope, request: HttpRequest) -> HttpAnswer | NoHttpAnswer:
    live: list[HttpAnswer | NoHttpAnswer] = []

    def fetch() -> Any:
        live.append(answer := _counted(scope, request))
        return asdict(answer) if isinstance(answer, NoHttpAnswer) else answer.as_plain()

    name = scope.history.name("http", request.method, request.path, request.fingerprint)
    # An answer's headers differ each time, as its date does.
    kept = scope.history.read(
        name, fetch, path=request.path, compared=lambda one: (one if isinstance(one, dict) else [one[0], one[2]], "")
    )
    return live[0] if live else NoHttpAnswer(**kept) if isinstance(kept, dict) else HttpAnswer.of_plain(*kept)


def ask_for_token(
    scope: RowScope, request: HttpRequest, grant: dict[str, Any], dry_answer: Any
) -> HttpAnswer | NoHttpAnswer:
    """Makes OAuth's request for an access token. Its answer is never stored, since it is a secret and expires."""
    spent, history = grant.get("refresh_token") or grant.get("code"), scope.history
    if spent and isinstance(dry := EXECUTOR.get(), DryExecutor):
        dry.note(
            "http_calls",
            {"row": scope.logged_uid, "connection": request.connection, "request": str(request), "body": ""},
        )
        made_up = {"access_token": "dry_run", "token_type": "Bearer", "expires_in": 3600, "refresh_token": spent}
        return HttpAnswer(200, {"Content-Type": "application/json"}, json.dumps(dry_answer or made_up).encode())
    name = f"token {request.path}"
    was_replaced, old = history.recall(name) if spent else (False, None)
    said = f"{request} has replaced the refresh token or code that it was given, so it was not sent again."
    if was_replaced and scope.step is None:
        raise SetupError(f"{said} Read the token, ask and store the new one inside ctx.job.every_turn, and resume.")
    if was_replaced and (history.is_replay or old == digest(spent)):
        raise history.fail(RowDiverged(f"{said} Read the stored token with live=True, and send retry_failed."))
    answer = _counted(scope, request)
    if (
        spent
        and isinstance(answer, HttpAnswer)
        and answer.status < 300
        and ("code" in grant or _replaces(answer, spent))
    ):
        history.note(name, digest(spent), lasts="always")
        with scope.shielded():
            scope.turn.journal.commit(history)
    return answer


def _replaces(answer: HttpAnswer, refresh_token: str) -> bool:
    text = (answer.body or b"").decode(errors="replace")
    fields = json.loads(text) if text.lstrip().startswith("{") else dict(parse_qsl(text))
    return fields.get("refresh_token") not in (None, refresh_token)


def _counted(scope: RowScope, request: HttpRequest) -> HttpAnswer | NoHttpAnswer:
    answer = _ask(scope, request)
    # One row's address may be all that is wrong, so a row counts once towards an outage.
    row = scope.state(_Row)
    if not request.is_customers and not (row.had_a_failure and _failed(answer)):
        row.had_a_failure |= _failed(answer)
        count_unanswered(scope, f"{request.connection!r}, for a read", unanswered=_failed(answer))
    return answer


def _failed(answer: HttpAnswer | NoHttpAnswer) -> bool:
    return answer.code is None if isinstance(answer, NoHttpAnswer) else answer.status >= 500


def _ask(scope: RowScope, request: HttpRequest) -> HttpAnswer | NoHttpAnswer:
    clock = scope.control.clock
    for tries in itertools.count(1):
        pace.wait_for_slot(scope, request.pace, request.rate)
        answer = request.send(None, "")
        trouble = service_trouble(request, answer)
        if isinstance(answer, HttpAnswer) and asks_to_wait(request, answer):
            trouble = throttled(request, answer)
        if trouble is None:
            if not _failed(answer) or tries >= _TRIES or clock() + request.patience > scope.deadline:
                break
        elif tries >= trouble[0]:
            raise scope.end_turn(trouble[1])
        asked = answer.retry_after if trouble and isinstance(answer, HttpAnswer) else None
        scope.wait_until(clock() + (asked or 0.25 * 2**tries))
    return answer
