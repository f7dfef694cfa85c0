"""The one way in which any effect is made: ask the history, store a claim, call, and record the outcome.

A *claim* is the record of an effect that is stored before its call. If only this row can have used the effect's key,
the journal's commit is the whole claim. Any other claim is also put in the log, in one transaction with its commit:
one with a `key=` or in a block, a Stripe POST, an act outside the loops, and an act of a row that can come twice, as in
a retry or under a `key=` of `each_in`. A Stripe POST is among them because Stripe's SDK gives each an Idempotency-Key,
and nothing public tells that from one that the job chose.
"""

from __future__ import annotations

import random
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from msgspec.structs import replace

from eachturn._effects.effect import Effect, Verdict
from eachturn._effects.spending import Spend
from eachturn._engine.deadlines import TurnControl
from eachturn._engine.guards import Guard
from eachturn._engine.history import Course
from eachturn._engine.job_errors import raised_by_job
from eachturn._engine.recovery import require_in_filter
from eachturn._engine.scope import RowScope
from eachturn._engine.writer import CommitRequest
from eachturn._model.commits import Logged
from eachturn._model.encoding.codec import digest
from eachturn._model.encoding.values import pack, unpack
from eachturn._model.entries import MARK, Entry, State, new_id
from eachturn._model.journal import Act, Result
from eachturn._store.models import Put
from eachturn.errors import EachturnError, FailTurn, Hold, OutOfReach, PassOver, StoreUnavailable, TurnEnd

MAX_UNANSWERED = 3
_LOOK_AGAIN = 0.25
_BLOCK_WAIT = 5
# The fields of an entry from which a job's answer is made.
_ANSWER = ("status", "answer", "error", "message_id", "run", "counts", "origin", "row", "money", "recounted", "period")
_MOST_BLOCK_CHARACTERS = 300_000


def perform(effect: Effect) -> tuple[Entry | None, bool]:
    """Makes an effect unless it has been made. Returns its outcome, and whether this run's row made it.

    The outcome is None for an email or a start that is left out. A call that is left out gets an empty success.
    """
    scope, history, executor = effect.scope, effect.scope.history, EXECUTOR.get()
    scope.runtime.observer.effect_asked(effect, history.next_place)
    executor.before_act(scope)
    act = effect.act()
    if _sets_guard(scope, act):
        act = replace(act, guards=(Guard.of(scope).held,))
    is_unused = act.key not in history.keys
    course = scope.begin(act, lambda: _logged_result(scope, act))
    if course is Course.LEFT_OUT:
        return _empty_success(effect, act) if effect.is_call else None, False
    act = history.met[-1]
    effect.is_unlogged = is_unused and course is Course.NEW and not history.is_asking_again and _comes_once(effect)
    entry = effect.entry(act.key)
    outcome = _recorded(effect, act, entry) if course is Course.RECORDED else None
    try:
        settled, is_own = outcome or executor.make(effect, entry, is_new=course is Course.NEW)
    except (EachturnError, PassOver) as error:
        # These two come before any claim. After another error, the log must say whether the effect was made.
        if course is Course.NEW and (error is history.failure or isinstance(error, OutOfReach)):
            _not_made(scope)
        raise
    if is_own and act.guarded and history.met[-1].may_be_made:
        scope.own_calls += (act,)
    return settled, is_own


def made_call(effect: Effect) -> Entry:
    """Performs a call, and returns its outcome. Raises if that is unknown."""
    settled, _ = perform(effect)
    assert settled is not None
    if settled.unsettled:
        raise effect.doubt(settled)
    return settled


def _empty_success(effect: Effect, act: Act) -> Entry:
    entry = replace(effect.entry(act.key), state=State.SENT, status=200)
    return replace(entry, answer=effect.forgotten_answer(entry))


def _sets_guard(scope: RowScope, act: Act) -> bool:
    """A key or a block says which call it is in any run, and so needs no guard.

    A guard would also keep a later run from continuing an open block.
    """
    return act.guarded and scope.step is not None and not (act.keyed or scope.block)


def _comes_once(effect: Effect) -> bool:
    """Whether only this row's history can have used the effect's key, so that its claim need not look in the log."""
    scope, step = effect.scope, effect.scope.step
    if step is None or step.may_repeat or scope.block or effect.is_shared:
        return False
    return step.rows.gives_once(scope.home) and not (step.may_repeat_emails and effect.name == "email")


def _logged_result(scope: RowScope, act: Act) -> Result | None:
    found = scope.turn.journal.entry(act.kind, act.key)
    if found is None or found.expires <= scope.runtime.clock() or found.belongs_to_another(scope.turn.info.org):
        return None
    if found.made or found.unsettled:
        return Result.DUPLICATE if found.made else Result.IN_DOUBT
    return None if found.status is None else Result.REFUSED


def _recorded(effect: Effect, act: Act, entry: Entry) -> tuple[Entry, bool] | None:
    """Returns the outcome that the function got before, or None if the log no longer bears the history out."""
    scope = effect.scope
    if act.outcome is not None:
        state = State.SENT if act.may_be_made else State.FAILED
        return replace(entry, state=state, **unpack(act.outcome)), act.result is Result.MADE
    stored = scope.turn.journal.entry(act.kind, act.key)
    if stored is not None and act.result is Result.IN_DOUBT:
        # The function went on from this doubt, so it gets it again even if it has been settled since.
        _open_or_close_doubt(effect, stored)
        return stored if stored.unsettled else replace(stored, state=State.IN_DOUBT, status=None), True
    if stored is None or stored.unsettled or stored.made != act.may_be_made:
        return None
    scope.history.end(act.result or Result.DUPLICATE, outcome=_kept_answer(scope, act, stored))
    return stored, act.result is Result.MADE


def _kept_answer(scope: RowScope, act: Act, settled: Entry) -> str | None:
    """A refusal is kept in the history if a later try under the same key may replace it in the log."""
    is_needed = scope.history.keeps_answers or (not settled.made and (act.keyed or not act.is_call))
    if is_needed and not (settled.unsettled or settled.forgotten):
        return pack({name: value for name in _ANSWER if (value := getattr(settled, name))})
    return None


def _open_or_close_doubt(effect: Effect, settled: Entry) -> None:
    doubt = effect.doubt(settled) if settled.unsettled else None
    effect.scope.doubt(settled.key, doubt)
    if effect.is_call:
        effect.scope.history.doubt(doubt, blocks_all=effect.doubt_blocks_row)


class _Checked:
    """What has been checked for a row in this call of its function."""

    filter = guards = False


def admit(effect: Effect) -> None:
    """Raises if a row may make no new call: another writer has taken it away, or another run left it unfinished."""
    scope = effect.scope
    if scope.step and effect.is_call:
        checked = scope.state(_Checked)
        if scope.turn.info.stores_guards_at_once and not checked.guards and _sets_guard(scope, scope.history.met[-1]):
            # Before the re-read, which then sees the writes of a run that has finished the row and lifted its guard.
            Guard.of(scope).refuse_if_another_run_is_at_it()
        # After a write_sql, it may be the row itself that has left the filter.
        if not (checked.filter or scope.history.has_written_sql):
            require_in_filter(scope)
            checked.filter = True
        if effect.guarded and not checked.guards:
            Guard.of(scope).refuse_if_unfinished()
            checked.guards = scope.block is None


class Executor:
    """Makes a turn's effects. A dry try has a `DryExecutor` in its place."""

    is_dry = False

    def before_act(self, scope: RowScope) -> None:
        """Is called before each effect and each write."""

    def make(self, effect: Effect, entry: Entry, *, is_new: bool) -> tuple[Entry, bool]:
        scope, runtime = effect.scope, effect.scope.runtime
        tries: Counter[bool] = Counter()
        look_first = not is_new or scope.history.resumed
        spend: Spend | None = None
        while True:
            effect.prepare()
            spend = spend or Spend(effect)
            is_unlogged, effect.is_unlogged = effect.is_unlogged, False
            if is_new and not is_unlogged:
                admit(effect)
            # Shield, then check: a row is abandoned only while it is unshielded and past the deadline.
            with scope.shielded():
                scope.check()
                if is_new:
                    _stop_if_halted(scope)
                fresh = replace(entry, claim=new_id(), at=runtime.now())
                # Claim first: dying here leaves one effect in doubt, whereas claiming afterwards could make it twice.
                if is_unlogged:
                    claim = _commit_claim(effect, spend, effect.claimed(fresh))
                else:
                    claim = _claim(effect, spend, fresh, look_first=look_first, is_new=is_new, is_repeat=bool(tries))
                entry, look_first = replace(entry, key=claim.key), True
                if claim.claim == fresh.claim:
                    verdict = effect.call(claim)
                    runtime.observer.call_answered(verdict.entry)
                    tries[verdict.unanswered] += 1
                    is_last = tries[verdict.unanswered] >= verdict.tries
                    settled = _settle(effect, spend, verdict, is_last=is_last, is_shared=not is_unlogged)
                    if is_last or settled.state is State.SENT:
                        break
                    wait, is_new = 0.25 * 2 ** (tries.total() - 1) * random.uniform(1, 1.5), False
                else:
                    effect.not_called()
                    is_own = not is_new and _is_own_claim(scope, claim)
                    if is_own or not effect.is_busy(claim):
                        _record(effect, claim, is_own=is_own)
                        if is_new:
                            _warn_if_key_was_used(effect, claim, fresh)
                        return claim, is_own
                    wait = _LOOK_AGAIN
            scope.wait_until(runtime.clock() + wait)
        if verdict.trouble is not None:
            raise scope.end_turn(verdict.trouble)
        if effect.callee:
            count_unanswered(scope, effect.callee, unanswered=verdict.unanswered)
        return settled, True

    def read_mark(self, scope: RowScope, key: str) -> Entry | None:
        return scope.runtime.stores.log.read(MARK, key)

    def watching(self, control: TurnControl) -> AbstractContextManager[None]:
        """Surrounds the handler of a try."""
        return nullcontext()

    def answer(self) -> dict[str, Any]:
        """What the executor adds to the answer of a try."""
        return {}


EXECUTOR: ContextVar[Executor] = ContextVar("eachturn_executor")


def _stop_if_halted(scope: RowScope) -> None:
    """Ends the turn at a pause or a cancel, if this would be the first act of its row. A resume runs the row again."""
    if scope.step is None or not scope.control.halts_rows():
        return
    history = scope.history
    if not any(act.may_be_made for act in history.acts() if act is not history.met[-1]):
        _not_made(scope)
        raise scope.end_turn(TurnEnd())


def _is_own_claim(scope: RowScope, entry: Entry) -> bool:
    """Whether the entry comes from this same act, in a call of the function that was cut off."""
    is_first = all(act.key != entry.key for act in scope.history.met[:-1])
    return is_first and (entry.run_uid, entry.row) == (scope.turn.info.run_uid, scope.logged_uid)


def _update_guard(scope: RowScope) -> None:
    if _sets_guard(scope, scope.history.met[-1]):
        Guard.of(scope).update()


def _not_made(scope: RowScope) -> None:
    scope.history.end(Result.NOT_MADE)
    _update_guard(scope)


def _commit_claim(effect: Effect, spend: Spend, claim: Entry) -> Entry:
    """Claims an effect that can come only once. The commit is the claim, and its log entry follows later."""
    scope, journal = effect.scope, effect.scope.turn.journal
    request = CommitRequest(claim)
    try:
        if no_room := spend.take(claim, None):
            # A row that may make no call anyway has reached no limit.
            admit(effect)
            raise spend.stop(no_room)
        request.spends = spend.taken
        _update_guard(scope)
        journal.keep(scope.history)
        if not (effect.is_call and scope.table) or scope.state(_Checked).filter:
            admit(effect)
            journal.writer.commit(request)
            return claim
        # The row is read again while the commit is on its way.
        journal.writer.submit(request)
        try:
            admit(effect)
        finally:
            journal.writer.wait(request)
    except BaseException as error:
        if raised_by_job(error):
            is_stored = request.done and not request.error
            if not is_stored:
                spend.not_claimed()
            _not_made(scope)
            if is_stored:
                # Under the lock, so that no commit holds the claim without its amount.
                with journal.lock:
                    spend.not_made()
                    journal.withdraw(claim)
                journal.store()
        raise
    return claim


def _claim(effect: Effect, spend: Spend, fresh: Entry, *, look_first: bool, is_new: bool, is_repeat: bool) -> Entry:
    """Returns our claim, stored in the log together with a commit, or else the entry that stands in its way.

    With `is_repeat`, the call has just been tried and is tried again, which counts as the same attempt.
    """
    scope, claim, seen = effect.scope, fresh, None
    log, journal = scope.runtime.stores.log, scope.turn.journal
    try:
        while True:
            seen = journal.entry(fresh.kind, fresh.key) if look_first else journal.outbox.made(fresh.kind, fresh.key)
            claim, has_looked, look_first = effect.claimed(fresh), look_first, True
            kept: list[Put] = []
            if seen is not None and seen.claim == fresh.claim:
                return seen
            if seen is not None and seen.expires > fresh.at.timestamp():
                if key := _other_key(effect, seen, fresh, is_new=is_new):
                    fresh = replace(fresh, key=key)
                    continue
                if (taken := effect.take_over(seen, fresh)) is None:
                    return seen
                is_new_attempt = not is_repeat and effect.is_new_attempt(seen, taken)
                claim = replace(taken, attempt=seen.attempt + is_new_attempt)
                # The claim overwrites the earlier attempt, so a copy of that is stored with it, for `find`.
                kept = [log.put(replace(seen, replaced=True))] if is_new_attempt and not seen.forgotten else []
            if no_room := spend.take(claim, seen):
                if not has_looked:
                    # The log may show that it was made before, and then it needs no room.
                    continue
                if claim.asked_at is None:
                    _not_made(scope)
                raise spend.stop(no_room)
            # The history must name the key that is claimed, and say that its outcome is unknown.
            scope.history.end(None, key=claim.key)
            _update_guard(scope)
            block = _open_mark(scope)
            puts = [log.put_if_unchanged(claim, seen), *block, *effect.companions(claim), *kept]
            # A try has no journal from which its references could be made later.
            puts += [] if journal.is_stored else scope.references(claim)
            if not (unmet := journal.commit(scope.history, CommitRequest(claim, puts, spend.taken))):
                return claim
            spend.not_claimed()
            if block and 1 in unmet:
                # The row must see what the other worker has made before it makes anything more.
                if is_new:
                    _not_made(scope)
                reason = "Another worker is in the same with_idempotency block."
                raise scope.end_turn(Hold(_BLOCK_WAIT, reason, code="JOB_HELD"))
            if 0 not in unmet:
                fresh = replace(fresh, key=effect.reconsider(claim))
    except StoreUnavailable:
        spend.not_claimed()
        # The claim may have been stored all the same. Nothing was called, so try to leave no doubt behind.
        if claim.asked_at is None:
            journal.writer.write_first(log.put_if_unchanged(replace(claim, state=State.FAILED), claim))
            if is_new:
                _not_made(scope)
        raise


def _other_key(effect: Effect, seen: Entry, fresh: Entry, *, is_new: bool) -> str | None:
    """Looks at an entry under the key that the history does not know. Returns another key if it is not this effect."""
    if seen.belongs_to_another(fresh.org):
        raise OutOfReach("Another organisation has used this key=. Put the organisation in it.")
    is_asked_again = not (seen.made or seen.unsettled or seen.followed)
    if is_new and effect.is_call and effect.chosen is None and not is_asked_again and effect.differs_from(seen, fresh):
        changed = effect.scope.turn.info.changed
        if changed is None:
            raise effect.scope.history.fail(effect.mismatch())
        return digest(seen.key, changed) if changed == "new" else None
    return effect.other_key(seen)


def _open_mark(scope: RowScope) -> list[Put]:
    """The write that keeps an open block's history under its key, so that a later run can continue it."""
    if (block := scope.block) is None:
        return []
    text = scope.history.block_as_text()
    if len(text) > _MOST_BLOCK_CHARACTERS:
        said = "A with_idempotency block has made more calls than its record holds, about 700. Use a block for each."
        raise scope.history.fail(EachturnError(said, code="BLOCK_TOO_LARGE"))
    return [
        scope.runtime.stores.log.put_unless_taken_over(replace(block.mark, answer=text, token=new_id()), block.seen)
    ]


def _settle(effect: Effect, spend: Spend, verdict: Verdict, *, is_last: bool, is_shared: bool) -> Entry:
    """Sends a call's outcome to the log and, unless the call is to be tried again, records it in the history."""
    journal, entry, is_answer = effect.scope.turn.journal, verdict.entry, verdict.trouble is None
    with journal.lock:
        journal.outbox.answered(logged := Logged(entry))
        if is_refused := not (entry.made or entry.unsettled):
            spend.not_made()
    if is_refused:
        # A commit comes before the log. A row cut off here would otherwise take its own refusal for a free key, and ask
        # anew. And a turn that was taken over must not erase the doubt from which its successor has gone on.
        if is_last:
            _record(effect, entry, is_own=True, is_answer=is_answer)
        journal.store()
        return journal.outbox.settle(logged, is_shared=is_shared)
    settled = journal.outbox.settle(logged, is_shared=is_shared)
    if is_last or settled.state is State.SENT:
        _record(effect, settled, is_own=True, is_answer=is_answer)
    return settled


def _record(effect: Effect, settled: Entry, *, is_own: bool, is_answer: bool = True) -> None:
    """Records an outcome in the history. Without `is_answer`, it ends the turn and the function never gets it."""
    scope, act = effect.scope, effect.scope.history.met[-1]
    _open_or_close_doubt(effect, settled)
    if settled.made or settled.unsettled:
        result = Result.IN_DOUBT if settled.unsettled else Result.MADE if is_own else Result.DUPLICATE
    else:
        result = Result.REFUSED if is_answer else Result.NOT_MADE
    scope.history.end(result, key=settled.key, outcome=_kept_answer(scope, act, settled))
    if not scope.history.met[-1].may_be_made or settled.key != act.key:
        _update_guard(scope)


def _warn_if_key_was_used(effect: Effect, found: Entry, fresh: Entry) -> None:
    """Says so if the log has answered a new effect with one that another job, or another item, made under its key."""
    scope, step = effect.scope, effect.scope.step
    if effect.chosen is not None and found.job != fresh.job and effect.differs_from(found, fresh):
        scope.turn.warn(
            f"The job {found.job!r} has used the same key= for another {effect.noun}, so this one was not made. A key= "
            "counts for the whole stack: put the job or the purpose in it."
        )
    elif step and step.is_keyed and not (scope.block or scope.history.resumed):
        is_first = all(act.key != found.key for act in scope.history.met[:-1])
        if is_first and (found.origin, found.step, found.row) == (fresh.origin, fresh.step, fresh.row):
            scope.turn.warn(
                f"An item of step {step.name!r} had the same key= as an earlier item, so its call ({found.kind}) was "
                "not made. If they are not the same item, give a key= that is unique."
            )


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
