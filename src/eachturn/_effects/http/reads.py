"""Reading over HTTP. A row that runs again gets the answers that it got before."""

from __future__ import annotations

import itertools

from eachturn._effects import pace
from eachturn._effects.http.answers import (
    Answer,
    NoAnswer,
    Request,
    asks_to_wait,
    service_trouble,
    throttled,
)
from eachturn._effects.protocol import count_unanswered
from eachturn._engine.scope import RowScope

_TRIES = 3


class _Row:
    had_a_failure = False


def read(scope: RowScope, request: Request, *, keep: bool) -> Answer | NoAnswer:
    journal = scope.journal
    name = journal.name("http", request.method, request.path, request.fingerprint)
    is_kept, kept = journal.recall(name)
    if is_kept:
        return NoAnswer(**kept) if isinstance(kept, dict) else Answer.of_plain(*kept)
    answer = _ask(scope, request)
    if isinstance(answer, NoAnswer):
        journal.record(name, {"cause": answer.cause, "left": answer.left, "code": answer.code})
    elif keep and journal.recording:
        plain = answer.as_plain()
        journal.record(name, plain, compared=[plain[0], plain[2]], path=request.path)
    # One row's address may be all that is wrong, so a row counts once towards an outage.
    row = scope.state(_Row)
    if not request.is_customers and not (row.had_a_failure and _failed(answer)):
        row.had_a_failure |= _failed(answer)
        count_unanswered(scope, f"{request.connection!r}, for a read", unanswered=_failed(answer))
    return answer


def _failed(answer: Answer | NoAnswer) -> bool:
    return answer.code is None if isinstance(answer, NoAnswer) else answer.status >= 500


def _ask(scope: RowScope, request: Request) -> Answer | NoAnswer:
    clock = scope.control.clock
    for tries in itertools.count(1):
        pace.wait_for_slot(scope, request.pace, request.rate)
        answer = request.send(None, "")
        trouble = service_trouble(request, answer)
        if isinstance(answer, Answer) and asks_to_wait(request, answer):
            trouble = throttled(request, answer)
        if trouble is None:
            if not _failed(answer) or tries >= _TRIES or clock() + request.patience > scope.deadline:
                break
        elif tries >= trouble[0]:
            raise scope.end_turn(trouble[1])
        asked = answer.retry_after if trouble and isinstance(answer, Answer) else None
        scope.wait_until(clock() + (asked or 0.25 * 2**tries))
    return answer
