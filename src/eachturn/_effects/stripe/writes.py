"""Which key a Stripe write carries, when it is asked again, and when the log answers in Stripe's place."""

from __future__ import annotations

import json
import re
from datetime import datetime, timedelta

from msgspec import Struct, field
from msgspec.structs import replace

from eachturn._effects.dry import DryExecutor
from eachturn._effects.keys import idempotency_key, stripe_key
from eachturn._effects.kind import EffectKind, Verdict, mark_followed, may_be_a_repeat, new_entry, refuse_if_forgotten
from eachturn._effects.protocol import EXECUTOR
from eachturn._effects.stripe import dry_answers, proof
from eachturn._effects.stripe.answers import Answer, NoAnswer, Request, is_mismatch, service_trouble
from eachturn._effects.stripe.given_keys import GivenKey
from eachturn._effects.unfinished import Guard
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import cut
from eachturn._model.encoding.values import amount_of
from eachturn._model.entries import Entry, State
from eachturn._model.journal import Act
from eachturn._model.limits import MESSAGE_BYTES
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime
from eachturn.errors import EachturnError, RowDiverged, SetupError, StripeInDoubt, StripeMismatch

# Stripe may forget a key after 24 hours.
_KEY_MEMORY = timedelta(hours=23)
_ANSWER_BYTES = 300_000
_DECLINED = 402
_REPLAYED = "Idempotent-Replayed"
# Every other POST counts as a payment, since Stripe has many ways to move money or to start billing.
_MOVES_NO_MONEY = re.compile(
    r"/v1/(customers(/[^/]+)?|(products|prices|plans|coupons|promotion_codes|tax_rates|shipping_rates|payment_methods"
    r"|setup_intents|files|file_links|webhook_endpoints|account_links|billing_portal)(/.*)?)"
)


class _History(Struct):
    """The Stripe writes of one row so far."""

    ordinals: dict[str, int] = field(default_factory=dict)
    # The last write, if it was refused, and the with_idempotency key that it was made under.
    refusal: tuple[Entry, str | None] | None = None


def write(scope: RowScope, request: Request) -> Answer | NoAnswer:
    history, block = scope.state(_History), scope.block.key if scope.block else None
    ordinals = scope.block.ordinals if scope.block else history.ordinals
    ordinal = ordinals.get(str(request), 0)
    # In a retry, an earlier call may have been found under a later ordinal's key.
    answered = set() if block or not scope.journal.resumed else {a.key for a in scope.journal.acts if a.is_settled}
    while (key := stripe_key(scope, str(request), ordinal)) in answered:
        ordinal += 1
    # Two blocks are two payments, so a refusal in one can be asked again whatever the other did.
    if history.refusal and history.refusal[0].key != key and (not block or history.refusal[1] in (None, block)):
        mark_followed(scope, history.refusal[0], code="STRIPE_BUSY")
    history.refusal = None
    asking = StripeWrite(scope, request, key)
    entry = asking.entry()
    if may_be_a_repeat(scope, entry):
        raise SetupError(
            f"The retry came to {request} outside any row, at a position where it cannot tell whether the run made "
            "that call before. Skip the call, or cancel the retry. In future, put it inside with_idempotency."
        )
    try:
        settled, _ = EXECUTOR.get().perform(asking, entry)
        if asking.mismatched:
            raise asking.mismatch()
    except EachturnError as error:
        if error.code.startswith(("STRIPE_", "ROW_")):
            # The job may catch this and pay another way, so the row fails and makes nothing more.
            scope.fail(error)
        raise
    refuse_if_forgotten(scope, settled)
    if not settled.unsettled:
        # Only now, so that the job's own retry after a time-out or a 500 uses the same key.
        ordinals[str(request)] = ordinal + 1
        history.refusal = (settled, block) if (settled.status or 0) >= 400 and not settled.followed else None
    return asking.answer or Answer(settled.status or 500, settled.answer or "{}", {_REPLAYED: "true"})


class StripeWrite(EffectKind):
    name = "stripe"
    service = "Stripe"
    noun = "Stripe write"
    try_list = "stripe_calls"
    unsettled_list = "unsettled_stripe"
    details = ("request",)
    advice = "An unsettled Stripe write may have been made. Look for it in Stripe's dashboard"
    settles_by_id = True
    doubt_blocks_row = True

    def __init__(self, scope: RowScope, request: Request, key: str) -> None:
        self.scope = scope
        self.request = request
        self.answer: Answer | NoAnswer | None = None
        self.mismatched = False
        self._key = key
        self._pays = request.method == "POST" and not _MOVES_NO_MONEY.fullmatch(request.path)
        self._guard = Guard(scope, str(request)) if self._pays and scope.step else None
        self._given = GivenKey(scope, request) if request.given_key else None

    @staticmethod
    def describe(entry: Entry) -> str:
        return str(entry.request)

    @staticmethod
    def settled(runtime: Runtime, entry: Entry, *, happened: bool, service_id: str | None) -> Entry:
        if not happened:
            # Stripe may have kept a 500 under the old key.
            cleared = replace(entry, status=None, answer=None, asked_at=None, followed=False)
            return replace(cleared, state=State.FAILED, generation=entry.generation + 1)
        return replace(entry, state=State.SENT, status=200, answer=_kept(proof.fetch(runtime, entry, service_id)))

    @staticmethod
    def service_id(entry: Entry) -> str | None:
        """A declined card's answer names the payment that it left behind."""
        body = Answer(200, entry.answer or "{}").parsed()
        error = body["error"] if isinstance(body.get("error"), dict) else {}
        found = body.get("id") or (error.get("payment_intent") or {}).get("id") or error.get("charge")
        return found if isinstance(found, str) else None

    @staticmethod
    def can_be_asked_again(entry: Entry, now: datetime) -> bool:
        return entry.status is None and now - (entry.asked_at or entry.at) < _KEY_MEMORY

    def entry(self) -> Entry:
        request = self.request
        return new_entry(
            self.scope,
            self.name,
            self._key,
            request=cut(str(request), MESSAGE_BYTES),
            params=request.fingerprint,
            connection=request.connection,
            account=request.account,
            checks=proof.checks(request.params),
            amount=amount_of(request.params),
        )

    def act(self, entry: Entry) -> Act:
        guards = self._guard.candidates if self._guard else ()
        to = cut(str(self.request), MESSAGE_BYTES)
        return Act(self.name, entry.key, to, self.request.fingerprint[:16] + to, pays=self._pays, guards=guards)

    def prepare(self) -> None:
        self.answer = None

    def check_same(self, found: Entry) -> None:
        if found.params != self.request.fingerprint:
            raise self.mismatch()

    def take_over(self, found: Entry, fresh: Entry) -> Entry | None:
        # Stripe keeps a refusal under its key, so asking again after one takes a new key.
        again = replace(fresh, generation=found.generation + (found.status is not None))
        if found.state is State.FAILED and not found.followed:
            return again
        is_another_call = found.run_uid != fresh.run_uid or found.params != fresh.params
        if found.status == _DECLINED and not found.followed and is_another_call:
            return again
        self.check_same(found)
        if found.status is not None:
            return None
        asked_at = found.asked_at or found.at
        if fresh.at - asked_at > _KEY_MEMORY:
            raise self.doubt(found)
        return replace(again, asked_at=asked_at)

    def companions(self, claim: Entry) -> list[Put]:
        if self._pays and claim.asked_at is None:
            self._refuse_new_payment(claim)
        # A call that is asked again already has its key, whichever one the job gives this time.
        given = self._given if claim.asked_at is None else None
        return [one.put(claim) for one in (given, self._guard) if one]

    def _refuse_new_payment(self, claim: Entry) -> None:
        journal, log = self.scope.journal, self.scope.runtime.stores.log
        if journal.left_filter:
            raise RowDiverged(
                f"The row left its loop's filter while it was unfinished, so {self.request} was not made. Check "
                "whether it is still owed; to make it, put the row back in the filter and send retry_failed."
            )
        met = {act.key for act in journal.acts}
        for act in journal.earlier.unmet.values() if self.scope.step else ():
            if act.pays and act.key not in met and not (act.blocks and journal.blocks):
                found = log.read(act.kind, act.key)
                if found and (found.made or found.unsettled):
                    raise StripeMismatch(
                        f"{self.request} was not made: the row made {found.request} before it failed, and has not "
                        "come to that call again. If they are separate payments, give each call a key with "
                        "with_idempotency, and retry."
                    )

    def reconsider(self, claim: Entry) -> str:
        if self._given and claim.asked_at is None and (key := self._given.first_use(claim)):
            return key
        if self._guard:
            self._guard.reconsider()
        return claim.key

    def guards_held(self) -> tuple[tuple[str, str], ...] | None:
        return self._guard.candidates[:1] if self._guard else None

    def call(self, claim: Entry) -> Verdict:
        request = self.request
        self.answer = answer = request.send(idempotency_key(claim.key, claim.generation))
        in_doubt = replace(claim, state=State.IN_DOUBT)
        # A refusal frees the claim, but says nothing of an earlier call that went unanswered.
        freed = in_doubt if claim.asked_at else replace(claim, state=State.FAILED)
        if trouble := service_trouble(request, answer):
            in_flight = isinstance(answer, Answer) and answer.status == 409
            return Verdict(in_doubt if in_flight else freed, *trouble)
        # In v2, a request that failed is run again under its key, so a 500 can be asked again like any other 5xx.
        worst_kept = 499 if request.path.startswith("/v2/") else 500
        if isinstance(answer, NoAnswer) or answer.status > worst_kept or not answer.parsed():
            return Verdict(in_doubt, 3, unanswered=True)
        if is_mismatch(request, answer):
            self.mismatched = True
            return Verdict(freed)
        if request.method == "DELETE" and claim.asked_at and answer.error.get("code") == "resource_missing":
            # A key does nothing on a DELETE. The object is gone, so the unanswered call deleted it.
            self.answer = answer = Answer(200, json.dumps({"id": request.path.rpartition("/")[2], "deleted": True}))
        kept = _kept(answer)
        if answer.status == 500:
            # Stripe replays a 500 without saying whether the write happened.
            return Verdict(replace(in_doubt, status=500, answer=kept), unanswered=True)
        state = State.SENT if answer.status < 400 or answer.status == _DECLINED else State.FAILED
        if state is State.FAILED and claim.asked_at and answer.headers.get(_REPLAYED) != "true":
            # Stripe validates before it looks the key up, so this is not the earlier call's answer.
            return Verdict(in_doubt)
        return Verdict(replace(claim, state=state, status=answer.status, answer=kept))

    def dry_run(self, dry: DryExecutor, entry: Entry) -> tuple[Entry, bool]:
        request = self.request
        call = {"row": self.scope.uid, "method": request.method, "path": request.path, "params": request.params}
        dry.note(self.try_list, call)
        self.answer = dry_answers.made_up(self.scope, request, len(dry.lists[self.try_list]))
        return replace(entry, state=State.SENT), True

    def doubt(self, entry: Entry) -> StripeInDoubt:
        search = f"search Stripe's logs for the key {idempotency_key(entry.key, entry.generation)}, and send settle"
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
            "sdk.uuid(). If they are separate payments, give each call a key with with_idempotency."
        )


def _kept(answer: Answer) -> str:
    """Returns an answer as the log keeps it: whole if it fits, and otherwise its short fields."""
    body = answer.parsed()
    kept = json.dumps(body, separators=(",", ":"))
    if len(kept) > _ANSWER_BYTES:
        return json.dumps({name: value for name, value in body.items() if len(json.dumps(value)) < 1_000})
    return kept
