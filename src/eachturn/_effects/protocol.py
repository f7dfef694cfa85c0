"""Journal, claim, call, settle: the one way in which any effect is made."""

from __future__ import annotations

import random
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from eachturn._effects.kind import EffectKind, Verdict, references
from eachturn._engine.deadlines import TurnControl
from eachturn._engine.job_errors import explain
from eachturn._engine.scope import RowScope
from eachturn._model.entries import MARK, Entry, State, new_id
from eachturn._model.journal import Act, Ended, Result
from eachturn.errors import EachturnError, FailTurn, OutOfReach, StoreUnavailable

if TYPE_CHECKING:
    from eachturn._effects.dry import DryExecutor

MAX_UNANSWERED = 3
_LOOK_AGAIN = 0.25


class Writes(Protocol):
    """Writes to the app's tables that are made together."""

    def commit(self, scope: RowScope) -> bool:
        """Returns whether this call made them. If not, an earlier call of the row did, or another run's mark won."""

    def dry_run(self, dry: DryExecutor) -> None: ...

    def was_made(self, scope: RowScope) -> bool:
        """For a dry retry: whether the row made them before it failed."""


class Executor:
    """Makes a turn's effects and writes. A dry try has a `DryExecutor` in its place."""

    is_dry = False

    def perform(self, effect: EffectKind, entry: Entry) -> tuple[Entry, bool]:
        """Returns the entry as it ends up, and whether this row's call is the one that made the effect."""
        scope, runtime, journal = effect.scope, effect.scope.runtime, effect.scope.journal
        runtime.observer.effect_asked(effect)
        act = effect.act(entry)
        if journal.is_replaying and act.to == act.key and not journal.will_make(act.key):
            # A job that remembers across rows what it has sent under a key of its own forgets that in a new turn.
            stored = runtime.stores.log.read(entry.kind, entry.key)
            if stored and stored.made and not stored.belongs_to_another(entry.org):
                return stored, False
        known = scope.begin(act)
        entry = replace(entry, key=journal.acts[-1].key)
        if journal.is_replay and known and (stored := _replayed(effect, known)):
            return stored, known.result is Result.MADE
        look_first = bool(known or journal.earlier.unmet or journal.left_filter)
        tries: Counter[bool] = Counter()
        while True:
            effect.prepare()
            # Shield, then check: a row is abandoned only while it is unshielded and past the deadline.
            with scope.shielded():
                scope.check()
                fresh = replace(entry, claim=new_id(), at=runtime.now())
                settled = claim = _claim(effect, fresh, look_first=look_first)
                # Claim first: dying here leaves one effect in doubt, whereas claiming afterwards could make it twice.
                verdict = effect.call(claim) if claim.claim == fresh.claim else None
                if verdict:
                    runtime.observer.call_answered(verdict.entry)
                    settled = _settle(effect, claim, verdict.entry)
                else:
                    effect.not_called()
                made_here = verdict is not None or (journal.is_replay and _is_own_claim(scope, known, settled))
                is_busy = verdict is None and not made_here and effect.is_busy(settled)
                if not is_busy:
                    _record(effect, settled, made_here=made_here, first_call=known is None and verdict is not None)
                scope.turn.journal.writer.flush_soon()
            entry, look_first = replace(entry, key=claim.key), True
            if is_busy:
                scope.wait_until(runtime.clock() + _LOOK_AGAIN)
                continue
            if verdict is None:
                scope.warn_if_key_was_used(settled)
                return settled, made_here
            tries[verdict.unanswered] += 1
            if tries[verdict.unanswered] >= verdict.tries or settled.state is State.SENT:
                break
            scope.wait_until(runtime.clock() + 0.25 * 2 ** (tries.total() - 1) * random.uniform(1, 1.5))
        _end_turn_if_service_is_down(effect, verdict)
        return settled, True

    def commit(self, scope: RowScope, writes: Writes) -> bool:
        scope.runtime.observer.writes_asked(scope, writes)
        return writes.commit(scope)

    def read_mark(self, scope: RowScope, key: str) -> Entry | None:
        return scope.runtime.stores.log.read(MARK, key)

    def watching(self, control: TurnControl) -> AbstractContextManager[None]:
        """Surrounds the handler of a try."""
        return nullcontext()

    def answer(self) -> dict[str, Any]:
        """What the executor adds to the answer of a try."""
        return {}


EXECUTOR: ContextVar[Executor] = ContextVar("eachturn_executor")


def _replayed(effect: EffectKind, known: Act) -> Entry | None:
    """Returns the outcome that a replayed row got before. A refusal stands too, since the row went on from it."""
    if known.result in (None, Result.IN_DOUBT) or known.error:
        return None
    stored = effect.scope.runtime.stores.log.read(known.kind, known.key)
    if stored is None or stored.unsettled or (stored.settled and not stored.made):
        return None
    effect.check_same(stored)
    effect.scope.journal.end(Ended(known.result))
    return stored


def _is_own_claim(scope: RowScope, known: Act | None, entry: Entry) -> bool:
    """Whether the entry comes from this same act, in a call of the row that was cut off."""
    is_first = all(act.key != entry.key for act in scope.journal.acts[:-1])
    is_ours = (entry.run_uid, entry.row) == (scope.turn.info.run_uid, scope.logged_uid)
    return known is not None and known.result in (None, Result.IN_DOUBT) and is_first and is_ours


def _claim(effect: EffectKind, fresh: Entry, *, look_first: bool) -> Entry:
    """Returns our claim, stored together with the journal, or else the entry that stands in its way."""
    scope, claim, seen = effect.scope, fresh, None
    log, journal = scope.runtime.stores.log, scope.turn.journal
    try:
        while True:
            if look_first:
                journal.writer.flush()
                seen = log.read(fresh.kind, fresh.key)
            claim, look_first = effect.claimed(fresh), True
            if seen is not None and seen.claim == fresh.claim:
                return seen
            if seen is not None and seen.expires > fresh.at.timestamp():
                if seen.belongs_to_another(fresh.org):
                    raise OutOfReach("Another organisation has used this key. Put the organisation in the key.")
                if key := effect.other_key(seen):
                    fresh = replace(fresh, key=key)
                    continue
                if (taken := effect.take_over(seen, fresh)) is None:
                    return seen
                claim = taken
            puts = [log.put_if_unchanged(claim, seen), *effect.companions(claim)]
            unmet = journal.commit(scope.journal, puts + references(scope, claim, claim.row, *claim.recipients))
            if not unmet:
                return claim
            if 0 not in unmet:
                fresh = replace(fresh, key=effect.reconsider(claim))
    except StoreUnavailable:
        # The claim may have been stored all the same. Nothing was called, so try to leave no doubt behind.
        if claim.asked_at is None:
            journal.writer.queue(log.put_if_unchanged(replace(claim, state=State.FAILED), claim))
        raise
    except EachturnError as error:
        in_doubt = seen is not None and seen.unsettled and not isinstance(error, OutOfReach)
        scope.journal.end(
            Ended(Result.IN_DOUBT if in_doubt else Result.REFUSED, fresh.key, error=(explain(error)[0], ""))
        )
        raise


def _settle(effect: EffectKind, claim: Entry, outcome: Entry) -> Entry:
    """Stores a call's outcome. The row does not wait for a success to be stored: that joins the next commit."""
    scope = effect.scope
    log, writer = scope.runtime.stores.log, scope.turn.journal.writer
    writer.queue(log.put_if_unchanged(outcome, claim), *references(scope, outcome, effect.service_id(outcome)))
    if outcome.made:
        return outcome
    writer.flush()
    if not outcome.unsettled:
        return outcome
    # SES's own event may have proved a send whose answer never reached us.
    stored = log.read(claim.kind, claim.key)
    return stored if stored and stored.claim == claim.claim else outcome


def _record(effect: EffectKind, settled: Entry, *, made_here: bool, first_call: bool) -> None:
    doubt = effect.doubt(settled) if settled.unsettled else None
    effect.scope.doubt(settled.key, doubt)
    made = Result.MADE if made_here else Result.DUPLICATE
    result = Result.IN_DOUBT if doubt else made if settled.made else Result.REFUSED
    end = Ended(result, settled.key, effect.guards_held() if first_call else None)
    effect.scope.journal.end(end, blocking=doubt if effect.doubt_blocks_row else None)


def _end_turn_if_service_is_down(effect: EffectKind, verdict: Verdict) -> None:
    if verdict.trouble is not None:
        raise effect.scope.end_turn(verdict.trouble)
    if effect.callee:
        count_unanswered(effect.scope, effect.callee, unanswered=verdict.unanswered)


class _Silent:
    """The service that last left a call unanswered. Another's answers do not show that it is back."""

    callee: str | None = None


def count_unanswered(scope: RowScope, callee: str, *, unanswered: bool) -> None:
    turn, silent = scope.turn, scope.turn.state(_Silent)
    with turn.lock:
        if unanswered:
            turn.unanswered, silent.callee = turn.unanswered + 1, callee
        elif silent.callee in (None, callee):
            turn.unanswered = 0
        count = turn.unanswered
    if unanswered and count >= MAX_UNANSWERED:
        raise scope.end_turn(
            FailTurn(
                f"{count} calls in a row went unanswered, the last to {callee}. The turn stopped, so as to leave no "
                "more rows in doubt. Check the service's status and the function's network.",
                code="CALLS_UNANSWERED",
            )
        )
