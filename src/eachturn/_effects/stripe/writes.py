"""A Stripe write: which key it carries, when it is asked again, and when the log answers in Stripe's place.

When an operator says that a write in doubt happened, that is checked here against the object that Stripe has.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from msgspec.structs import replace

from eachturn._effects.effect import Effect, Verdict, refuse_if_forgotten
from eachturn._effects.keys import idempotency_key, stripe_key
from eachturn._effects.protocol import perform
from eachturn._effects.stripe import amounts, dry_answers
from eachturn._effects.stripe.answers import NoStripeAnswer, StripeAnswer, StripeRequest, is_mismatch, service_trouble
from eachturn._engine.limiter import Limiter
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import digest
from eachturn._model.entries import ALIAS, Entry, State, term_digests
from eachturn._model.journal import STRIPE, Act
from eachturn._model.limits import DAY
from eachturn._model.money import amount_of
from eachturn._model.usage import Usage
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime
from eachturn.errors import StripeInDoubt, StripeMismatch, refusal

# Parameters that come back unchanged on the object that they made.
_ECHOED = re.compile(r"amount|currency|customer|destination|charge|payment_intent|description|metadata\[[^]]*\]")
# The fields that say whom, or which earlier payment, a write concerns, and the ids in a path that do.
_NAMING = ("customer", "receipt_email", "customer_email", "email", "payment_intent", "charge")
_IN_PATH = re.compile(r"/((?:cus|pi|ch|in|sub)_\w+)")
_DID_NOT_PAY = ("canceled", "failed", "requires_payment_method")
_CLOCK_SKEW = 300


def checks(params: Mapping[str, Any]) -> dict[str, str]:
    """Returns a digest of each parameter to compare later, so that the log need not hold a customer's details."""
    return {name: _digest(value) for name, value in params.items() if _ECHOED.fullmatch(name) and value != ""}


def is_for_another(entry: Entry, customer: str) -> bool:
    """Whether a write named a Stripe customer other than this one, in its parameters or its answer."""
    if named := customer_of(entry):
        return named != customer
    return entry.checks.get("customer") not in (None, _digest(customer))


def customer_of(entry: Entry) -> str | None:
    subject = answer_of(entry).subject if entry.kind == STRIPE else {}
    found = subject if subject.get("object") == "customer" else subject.get("customer")
    uid = found.get("id") if isinstance(found, dict) else found
    return uid if isinstance(uid, str) else None


def answer_of(entry: Entry) -> StripeAnswer:
    return StripeAnswer(entry.status or 200, entry.answer or "{}")


def _terms(fields: Mapping[str, Any], path: str = "") -> tuple[str, ...]:
    """The digests of the customer, addresses and payment that a call's parameters, its path or its answer name."""
    values = [value.get("id") if isinstance(value := fields.get(name), dict) else value for name in _NAMING]
    return term_digests([*values, *_IN_PATH.findall(path)])


def _with_answer(entry: Entry, state: State, answer: StripeAnswer) -> Entry:
    """The answer may name a customer that the call did not, as when an invoice is paid."""
    terms = tuple(dict.fromkeys((*entry.own_terms, *_terms(answer.subject))))
    return replace(entry, state=state, status=answer.status, answer=_kept(answer), own_terms=terms)


def _digest(value: Any) -> str:
    return digest(str(value).lower())[:8]


def fetch(runtime: Runtime, entry: Entry, service_id: str | None) -> StripeAnswer:
    """Returns the object with this id, or raises if it cannot be what the entry's call made."""
    from eachturn._effects.stripe.connection import get

    method, _, path = str(entry.request).partition(" ")
    if method == "DELETE":
        return StripeAnswer(200, json.dumps({"id": path.rpartition("/")[2], "deleted": True}))
    if not service_id:
        reason = f"Settling {entry.request} as having happened needs Stripe's id of what it made or changed."
        raise refusal("NOT_THAT_CALL", reason, "Give it as `id`.")
    before, named, _ = f"{path}/".partition(f"/{service_id}/")
    answer = get(runtime, entry.connection, entry.account, f"{before.rstrip('/')}/{service_id}")
    if fault := _fault(entry, answer, is_new=not named):
        raise refusal(
            "NOT_THAT_CALL",
            f"{service_id} cannot be what {entry.request} made: {fault}. Nothing was settled. Check the id.",
        )
    return answer


def _fault(entry: Entry, answer: StripeAnswer, *, is_new: bool) -> str | None:
    if answer.status >= 400:
        return f"Stripe answers {answer.status} when asked for it"
    found = answer.parsed()
    if entry.made and found.get("id") != (made := StripeAnswer(200, entry.answer or "").parsed().get("id")):
        return f"Stripe answered that call with {made}"
    fields = found | {f"metadata[{name}]": value for name, value in (found.get("metadata") or {}).items()}
    for name, wanted in entry.checks.items():
        if (name in fields or name.startswith("metadata")) and _digest(fields.get(name)) != wanted:
            return f"its {name} is not what the call gave"
    created = found.get("created")
    if is_new and isinstance(created, int) and created < (entry.asked_at or entry.at).timestamp() - _CLOCK_SKEW:
        return "it is older than the call"
    if is_new and found.get("status") in _DID_NOT_PAY and found.get("last_payment_error", True):
        return f"its status is {found['status']}, so settle the call as not having happened"
    return None


# Stripe may forget a key after 24 hours.
#: Calls: An unanswered Stripe write is sent again with its idempotency key for {period}. After that it is in doubt.
_KEY_MEMORY = timedelta(hours=23)
_ANSWER_BYTES = 300_000
_DECLINED = 402
_REPLAYED = "Idempotent-Replayed"


def write(scope: RowScope, request: StripeRequest) -> StripeAnswer | NoStripeAnswer:
    asking = StripeWrite(scope, request)
    settled, _ = perform(asking)
    assert settled is not None
    # The job may catch an error and pay another way, so these fail the row, and it makes nothing more.
    if asking.mismatched:
        raise scope.history.fail(asking.mismatch())
    if settled.unsettled and settled.status is None and asking.answer is None:
        raise scope.history.fail(asking.doubt(settled))
    refuse_if_forgotten(scope, settled)
    amounts.remember(scope, request, settled)
    return asking.answer or StripeAnswer(settled.status or 500, settled.answer or "{}", {_REPLAYED: "true"})


class StripeWrite(Effect):
    name = STRIPE
    service = "Stripe"
    noun = "Stripe write"
    try_list = "stripe_calls"
    unsettled_list = "unsettled_stripe"
    details = ("request",)
    advice = "A Stripe write in doubt may have been made. Look for it in Stripe's dashboard"
    resendable = False
    settles_by_id = True
    doubt_blocks_row = True

    def __init__(self, scope: RowScope, request: StripeRequest) -> None:
        super().__init__(scope, str(request))
        self.request = request
        self.guarded = not scope.runtime.app.stripe[request.connection].repeatable
        self.answer: StripeAnswer | NoStripeAnswer | None = None
        self.mismatched = False
        self._spends = Usage()
        # The log's record of the write that last used the job's own `idempotency_key`.
        self._alias: Entry | None = None

    @staticmethod
    def settled(runtime: Runtime, entry: Entry, *, happened: bool, service_id: str | None) -> Entry:
        if not happened:
            # Stripe may have kept a 500 under the old key.
            cleared = replace(entry, status=None, answer=None, asked_at=None, followed=False)
            return replace(cleared, state=State.FAILED, generation=entry.generation + 1)
        return _with_answer(entry, State.SENT, fetch(runtime, entry, service_id))

    @staticmethod
    def can_be_asked_again(entry: Entry, now: datetime) -> bool:
        return entry.status is None and now - (entry.asked_at or entry.at) < _KEY_MEMORY

    def act(self) -> Act:
        request = self.request
        key = self._unused(partial(stripe_key, self.scope, str(request)))
        return self._act(key, self.label, via=request.connection, content=request.fingerprint[:16] + self.label)

    def logged(self) -> dict[str, Any]:
        request = self.request
        said: dict[str, Any] = {
            "request": self.label,
            "params": request.fingerprint,
            "amount": amount_of(request.params),
        }
        said["own_terms"] = _terms(request.params, request.path)
        return said | {"connection": request.connection, "account": request.account, "checks": checks(request.params)}

    def prepare(self) -> None:
        self.answer = None

    def spends(self) -> Usage:
        self._spends, self.recounted = amounts.money_asked(self.scope, self.request)
        return self._spends + self.recounted

    def claimed(self, fresh: Entry) -> Entry:
        period = self.scope.turn.state(Limiter).period
        return replace(fresh, money=self._spends.money, recounted=self.recounted.money, period=period)

    def take_over(self, found: Entry, fresh: Entry) -> Entry | None:
        """A write that is asked again was counted the first time, and may have changed its object's amount since."""
        return super().take_over(
            found, replace(fresh, money=found.money, recounted=found.recounted, period=found.period)
        )

    def generation_after(self, refused: Entry) -> int:
        """Stripe keeps a refusal under its key, but nothing of a request that it did not start on."""
        return refused.generation + (refused.status is not None)

    def may_ask_again(self, claim: Entry) -> bool:
        return claim.at - (claim.asked_at or claim.at) <= _KEY_MEMORY

    @property
    def is_shared(self) -> bool:
        return self.request.given_key is not None

    def alias(self, claim: Entry) -> str | None:
        """Stripe gets eachturn's key, and the log remembers which write used the job's own."""
        request = self.request
        # A call that is asked again already has its key, whichever one the job gives this time.
        if request.given_key and claim.asked_at is None:
            return digest(ALIAS, request.connection, request.account, str(request), request.given_key)
        return None

    def companions(self, claim: Entry) -> list[Put]:
        if (key := self.alias(claim)) is None:
            return []
        alias = self.scope.new_entry(ALIAS, key, state=State.SENT, claim=claim.key, effects=(claim.key,), row=None)
        log = self.scope.runtime.stores.log
        return [log.put_if_unchanged(alias, self._alias) if self._alias else log.put_if_absent_or_held(alias)]

    def reconsider(self, claim: Entry) -> str:
        """The write that first used the job's key has it for 24 hours, and for as long as it is in doubt."""
        log, key = self.scope.runtime.stores.log, self.alias(claim)
        self._alias = alias = log.read(ALIAS, key) if key else None
        if alias is None or alias.effects[0] == claim.key or (first := log.read(claim.kind, alias.effects[0])) is None:
            return claim.key
        return (
            first.key if first.unsettled or (first.made and (claim.at - alias.at).total_seconds() < DAY) else claim.key
        )

    def call(self, claim: Entry) -> Verdict:
        request = self.request
        self.answer = answer = request.send(idempotency_key(claim.key, claim.generation))
        in_doubt = replace(claim, state=State.IN_DOUBT)
        # A refusal frees the claim, but says nothing of an earlier call that went unanswered.
        freed = in_doubt if claim.asked_at else replace(claim, state=State.FAILED)
        if trouble := service_trouble(request, answer):
            in_flight = isinstance(answer, StripeAnswer) and answer.status == 409
            return Verdict(in_doubt if in_flight else freed, *trouble)
        # In v2, a request that failed is run again under its key, so a 500 can be asked again like any other 5xx.
        worst_kept = 499 if request.path.startswith("/v2/") else 500
        if isinstance(answer, NoStripeAnswer) or answer.status > worst_kept or not answer.parsed():
            return Verdict(in_doubt, 3, unanswered=True)
        if is_mismatch(request, answer):
            self.mismatched = True
            return Verdict(freed)
        if answer.should_retry:
            return Verdict(in_doubt, 3, unanswered=True)
        if request.method == "DELETE" and claim.asked_at and answer.error.get("code") == "resource_missing":
            # A key does nothing on a DELETE. The object is gone, so the unanswered call deleted it.
            self.answer = answer = StripeAnswer(
                200, json.dumps({"id": request.path.rpartition("/")[2], "deleted": True})
            )
        if answer.status == 500:
            # Stripe replays a 500 without saying whether the write happened.
            return Verdict(replace(in_doubt, status=500, answer=_kept(answer)), unanswered=True)
        state = State.SENT if answer.status < 400 or answer.status == _DECLINED else State.FAILED
        if state is State.FAILED and claim.asked_at and answer.headers.get(_REPLAYED) != "true":
            # Stripe validates before it looks the key up, so this is not the earlier call's answer.
            return Verdict(in_doubt)
        return Verdict(_with_answer(claim, state, answer))

    def shown(self) -> dict[str, Any]:
        return {"method": self.request.method, "path": self.request.path, "params": self.request.params}

    def dry_answer(self, entry: Entry, number: int) -> Entry:
        self.answer = answer = dry_answers.made_up(self.scope, self.request, number)
        return replace(self.claimed(entry), state=State.SENT, status=answer.status, answer=answer.body)

    def doubt(self, entry: Entry) -> StripeInDoubt:
        sent_with = idempotency_key(entry.key, entry.generation)
        search = f"search Stripe's logs for the idempotency key {sent_with}, and send settle"
        if entry.status is not None:
            return StripeInDoubt(f"Stripe answered {entry.request} with a 500. To learn whether it was made, {search}.")
        return StripeInDoubt(
            f"Stripe never said what came of {entry.request}. For 23 hours retry_failed can safely ask again; after "
            f"that, {search}."
        )

    def mismatch(self) -> StripeMismatch:
        return StripeMismatch(
            f"{self.request} was made before for this row or idempotency_key, with other parameters, so it was not "
            "made again. Look at the first in Stripe. Build parameters from the row, window_start, sdk.now() and "
            "sdk.uuid(). If they are separate payments, give each its own with_idempotency block."
        )


def _kept(answer: StripeAnswer) -> str:
    """Returns an answer as the log keeps it: whole if it fits, and otherwise its short fields."""
    body = answer.parsed()
    kept = json.dumps(body, separators=(",", ":"))
    if len(kept) > _ANSWER_BYTES:
        return json.dumps({name: value for name, value in body.items() if len(json.dumps(value)) < 1_000})
    return kept
