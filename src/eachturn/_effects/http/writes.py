"""An HTTP write as an effect: what each answer proves."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from msgspec.structs import replace

from eachturn._effects.effect import Effect, Verdict, free_slot, wait_for_slot
from eachturn._effects.http.answers import (
    LONGEST_WAIT,
    HttpAnswer,
    HttpRequest,
    NoHttpAnswer,
    Throttle,
    asks_to_wait,
    cause_of,
    is_throttle,
    service_trouble,
    throttled,
)
from eachturn._effects.keys import call_key, call_token, chosen_call_key
from eachturn._effects.protocol import made_call
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import cut
from eachturn._model.encoding.values import fingerprint
from eachturn._model.entries import Entry, State
from eachturn._model.journal import Act
from eachturn._store.runtime import Runtime
from eachturn.errors import NotMade

_JSON = {"Content-Type": "application/json"}
_SHOWN_BYTES = 10_000
# After a form or a script has done its work, it sends the caller on with one of these.
_SEE_ELSEWHERE = (302, 303)


class HttpWrite(Effect):
    name = "http"
    service = "HTTP"
    noun = "HTTP write"
    try_list = "http_calls"
    unsettled_list = "unsettled_http"
    advice = "An HTTP write in doubt may have been made. Look for it at its service"

    def __init__(self, scope: RowScope, request: HttpRequest, key: object, dry: Any, *, repeatable: bool) -> None:
        super().__init__(scope, str(request), key)
        self.token_window = request.token_window
        # By HTTP's own rules, repeating a PUT or a DELETE does no harm.
        self.guarded = request.method not in ("PUT", "DELETE") and not (repeatable or request.is_customers)
        # The empty list is part of the stored form.
        self._content = fingerprint([request.fingerprint, []])
        self.request = request
        self._dry = dry
        self._throttle = Throttle(scope, request)
        self._answer: HttpAnswer | NoHttpAnswer | None = None

    @property
    def callee(self) -> str | None:
        return None if self.request.is_customers else repr(self.request.connection)

    @staticmethod
    def settled(runtime: Runtime, entry: Entry, *, happened: bool, service_id: str | None) -> Entry:
        if not happened:
            return replace(entry, state=State.FAILED, status=None, answer=None, followed=False)
        body = json.dumps({"id": service_id} if service_id else {}).encode()
        return replace(entry, state=State.SENT, status=200, answer=HttpAnswer(200, _JSON, body).kept())

    @staticmethod
    def forgotten_answer(entry: Entry) -> str | None:
        return None if entry.status is None else HttpAnswer(entry.status, body=None).kept()

    def shown(self) -> dict[str, Any]:
        body = cut(self.request.body[: _SHOWN_BYTES + 1].decode(errors="replace"), _SHOWN_BYTES)
        return {"connection": self.request.connection, "request": self.label, "body": body}

    def run(self) -> tuple[Entry, HttpAnswer]:
        entry = made_call(self)
        # requests takes a 3xx for a success, so the job could not tell from the response that nothing was made.
        if entry.status is None or (not entry.made and (self.request.is_customers or entry.status < 400)):
            code = entry.answer if entry.status is None else None
            raise NotMade(f"{self.label} was not made: {entry.error}.", code=code)
        return entry, self._answer if isinstance(self._answer, HttpAnswer) else HttpAnswer.of_kept(str(entry.answer))

    def act(self) -> Act:
        to = f"{self.request.method} {self.request.path}"
        if self.chosen is not None:
            return self._act(chosen_call_key(self.name, to, self.chosen), to, content=self._content)
        return self._act(self._unused(partial(call_key, self.scope, self.name, to)), to, content=self._content)

    def logged(self) -> dict[str, Any]:
        return {"request": self.label, "params": self._content}

    def dry_answer(self, entry: Entry, number: int) -> Entry:
        made_up = {"id": f"dry_run_{number}", "dry_run": True} if self._dry is None else self._dry
        return replace(
            entry, state=State.SENT, status=200, answer=HttpAnswer(200, _JSON, json.dumps(made_up).encode()).kept()
        )

    def token(self, entry: Entry) -> str:
        if self.request.is_customers:
            return _webhook_id(entry)
        return self.request.given_token or super().token(entry)

    def prepare(self) -> None:
        scope, last, self._answer = self.scope, self._answer, None
        if isinstance(last, HttpAnswer) and last.retry_after and not self.request.is_customers:
            scope.wait_until(scope.control.clock() + min(last.retry_after, LONGEST_WAIT))
        wait_for_slot(scope, self.request.pace, self.request.rate)

    def not_called(self) -> None:
        free_slot(self.scope, self.request.pace, self.request.rate)

    def call(self, claim: Entry) -> Verdict:
        request, scope = self.request, self.scope
        with scope.calling(self.label):
            self._answer = answer = request.send(claim.token, _webhook_id(claim))
        cause = cause_of(answer)
        if trouble := service_trouble(request, answer):
            return Verdict(self.refused(claim, cause), *trouble)
        if isinstance(answer, HttpAnswer) and is_throttle(request, answer):
            tries, hold = self._throttle.after(answer)
            if hold is None:
                # It counts towards an outage, so a service that throttles everyone does not fail row after row.
                return Verdict(self.refused(claim, Throttle.CAUSE, answer="HTTP_BUSY"), tries, unanswered=True)
            return Verdict(self.refused(claim, cause), tries, hold)
        if isinstance(answer, NoHttpAnswer) and not answer.left:
            return Verdict(self.refused(claim, cause, answer=answer.code))
        # With a token, a 409 is the service still working on the same call. A 1xx is no final answer.
        if (
            isinstance(answer, NoHttpAnswer)
            or not 200 <= answer.status < 500
            or (answer.status == 409 and claim.asked_at)
        ):
            verdict = self.unanswered(claim, cause)
            if isinstance(answer, HttpAnswer) and asks_to_wait(request, answer):
                tries, hold = throttled(request, answer)
                return replace(verdict, tries=min(tries, verdict.tries), trouble=hold)
            has_time = scope.control.clock() + request.patience < scope.deadline
            return verdict if has_time else replace(verdict, tries=1)
        outcome = {"status": answer.status, "answer": answer.without_secrets(request.secret_fields).kept()}
        if answer.status < 300 or (answer.status in _SEE_ELSEWHERE and not request.is_customers):
            return Verdict(self.made(claim, **outcome))
        # The job never gets a customer's refusal, so only its status is kept.
        return Verdict(self.refused(claim, cause, **({"status": answer.status} if request.is_customers else outcome)))


def _webhook_id(entry: Entry) -> str:
    return f"msg_{call_token(entry.key, 0).replace('-', '')}"
