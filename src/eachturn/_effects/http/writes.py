"""An HTTP write as an effect: what each answer proves."""

from __future__ import annotations

import json
from typing import Any

from msgspec.structs import replace

from eachturn._effects import pace
from eachturn._effects.calls import ServiceCall
from eachturn._effects.dry import DryExecutor
from eachturn._effects.http.answers import (
    Answer,
    NoAnswer,
    Request,
    asks_to_wait,
    cause_of,
    service_trouble,
    throttled,
)
from eachturn._effects.keys import call_token
from eachturn._effects.kind import Verdict
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import cut
from eachturn._model.entries import Entry, State
from eachturn._store.runtime import Runtime
from eachturn.errors import NotMade

_JSON = {"Content-Type": "application/json"}
_SHOWN_BYTES = 10_000
# After a form or a script has done its work, it sends the caller on with one of these.
_SEE_ELSEWHERE = (302, 303)


class HttpWrite(ServiceCall):
    name = "http"
    service = "HTTP"
    noun = "HTTP write"
    try_list = "http_calls"
    unsettled_list = "unsettled_http"
    advice = "An unsettled HTTP write may have been made. Look for it at its service"

    def __init__(self, scope: RowScope, request: Request, key: object, dry: Any) -> None:
        to = f"{request.method} {request.path}"
        window = request.token_window
        super().__init__(scope, label=str(request), to=to, content=request.fingerprint, key=key, token_window=window)
        self.request = request
        self._dry = dry
        self._answer: Answer | NoAnswer | None = None

    @property
    def callee(self) -> str | None:
        return None if self.request.is_customers else repr(self.request.connection)

    @staticmethod
    def settled(runtime: Runtime, entry: Entry, *, happened: bool, service_id: str | None) -> Entry:
        if not happened:
            return replace(entry, state=State.FAILED, status=None, answer=None, followed=False)
        body = json.dumps({"id": service_id} if service_id else {}).encode()
        return replace(entry, state=State.SENT, status=200, answer=Answer(200, _JSON, body).kept())

    @staticmethod
    def forgotten_answer(entry: Entry) -> str | None:
        return None if entry.status is None else Answer(entry.status, body=None).kept()

    def shown(self) -> dict[str, Any]:
        body = cut(self.request.body[: _SHOWN_BYTES + 1].decode(errors="replace"), _SHOWN_BYTES)
        return {"connection": self.request.connection, "request": self.label, "body": body}

    def run(self) -> tuple[Entry, Answer]:
        entry = self.make()
        if entry.status is None or (self.request.is_customers and not entry.made):
            code = entry.answer if entry.status is None else None
            raise NotMade(f"{self.label} was not made: {entry.error}.", code=code)
        return entry, self._answer if isinstance(self._answer, Answer) else Answer.of_kept(str(entry.answer))

    def dry_run(self, dry: DryExecutor, entry: Entry) -> tuple[Entry, bool]:
        found, listed = super().dry_run(dry, entry)
        if listed:
            made_up = {"id": f"dry_run_{len(dry.lists[self.try_list])}", "dry_run": True}
            answer = Answer(200, _JSON, json.dumps(made_up if self._dry is None else self._dry).encode())
            dry.entries[entry.key] = found = replace(found, status=200, answer=answer.kept())
        return found, listed

    def token(self, entry: Entry) -> str:
        if self.request.is_customers:
            return _webhook_id(entry)
        return self.request.given_token or super().token(entry)

    def prepare(self) -> None:
        scope, last, self._answer = self.scope, self._answer, None
        if isinstance(last, Answer) and last.retry_after and not self.request.is_customers:
            scope.wait_until(scope.control.clock() + last.retry_after)
        pace.wait_for_slot(scope, self.request.pace, self.request.rate)

    def not_called(self) -> None:
        pace.give_back(self.scope, self.request.pace, self.request.rate)

    def call(self, claim: Entry) -> Verdict:
        request, scope = self.request, self.scope
        with scope.calling(self.label):
            self._answer = answer = request.send(claim.token, _webhook_id(claim))
        cause = cause_of(answer)
        if trouble := service_trouble(request, answer):
            return Verdict(self.refused(claim, cause), *trouble)
        if isinstance(answer, NoAnswer) and not answer.left:
            return Verdict(self.refused(claim, cause, answer=answer.code))
        # With a token, a 409 is the service still working on the same call.
        if isinstance(answer, NoAnswer) or answer.status >= 500 or (answer.status == 409 and claim.asked_at):
            verdict = self.unanswered(claim, cause)
            if isinstance(answer, Answer) and asks_to_wait(request, answer):
                tries, hold = throttled(request, answer)
                return replace(verdict, tries=min(tries, verdict.tries), trouble=hold)
            has_time = scope.control.clock() + request.patience < scope.deadline
            return verdict if has_time else replace(verdict, tries=1)
        outcome = {"status": answer.status, "answer": answer.kept()}
        if answer.status < 300 or (answer.status in _SEE_ELSEWHERE and not request.is_customers):
            return Verdict(self.made(claim, **outcome))
        # The job never gets a customer's refusal, so only its status is kept.
        return Verdict(self.refused(claim, cause, **({"status": answer.status} if request.is_customers else outcome)))


def _webhook_id(entry: Entry) -> str:
    return f"msg_{call_token(entry.key, 0).replace('-', '')}"
