"""Every way in which a turn can end and a run can change, as pure functions.

Each function returns the changed run, or None if the change does not apply to the run in its present state.
A run's timeline lists its changes of status, and who asked for them. It is stored in the field `history`.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from eachturn._model.declared_limits import Limits
from eachturn._model.encoding.codec import cut, digest
from eachturn._model.jobs import Policy
from eachturn._model.limits import MAX_DELAY, MESSAGE_BYTES
from eachturn._model.run import (
    ACTIVE,
    INDEX_LAG,
    READY,
    Approval,
    Changed,
    Error,
    HaltRequest,
    Happening,
    JournalState,
    Notice,
    Progress,
    Run,
    Status,
    rows_finished,
)
from eachturn._model.usage import MAIL_LIMITS, Breach

RETRY_WAITS = (60, 300, 900)
LONGEST_NUDGE = 900
LEASE_MARGIN = timedelta(seconds=60)
_CLOCK_SKEW = timedelta(seconds=1)
_NUDGE_GRACE = 120
_LONGEST_GRACE = 3_600
#: Runs: A run that is held for {period} stops, unless it has made progress.
_LONGEST_HOLD = timedelta(hours=48)
_MAX_NOTICES = 10
LOOK_AGAIN = timedelta(seconds=30)
_LONGEST_LOOK = timedelta(minutes=15)
_TELL_WITHIN = timedelta(hours=1)
_LOOK_FOR_DOUBTS_AGAIN = timedelta(minutes=5)
MAX_NAMED = 10
# The statuses in which a run can be paused, and those in which it can be cancelled.
HALTS_FROM = {HaltRequest.PAUSE: ACTIVE, HaltRequest.CANCEL: ACTIVE | {Status.STOPPED}}


class Returned(Struct, frozen=True):
    result: Any


class More(Struct, frozen=True):
    """There is more to do. `position` is JSON, if the handler gave a new one."""

    delay: float = 0
    position: str | None = None
    # For a retry, which goes straight to its next position: the count of `next` calls that its run had made there.
    nexts: int | None = None
    # False if the turn was cut off before it called the handler. It is then not counted, and the run has not begun.
    has_called: bool = True


class Split(Struct, frozen=True):
    """The run's last step is to be done by lanes."""


class Held(Struct, frozen=True):
    seconds: float
    reason: Error
    progressed: bool = False


class Failed(Struct, frozen=True):
    error: Error
    final: bool = False
    # The file and line of the job's code.
    at: str | None = None


class AtLimit(Struct, frozen=True):
    """The next act would pass a limit. `error` says so in words."""

    breach: Breach
    error: Error


class Planning(Struct, frozen=True):
    """The run waits for its plan, and looks again in `seconds`. Like `Unapproved`, this does not count as a turn."""

    approval: Approval
    seconds: float
    reason: Error


class Unapproved(Struct, frozen=True):
    """The handler may not run until a person approves. `error` says what they are asked."""

    error: Error
    approval: Approval | None
    defaults: str | None
    breach: Breach | None = None


Outcome = Returned | More | Split | Held | Failed | AtLimit | Planning | Unapproved


def ready(run: Run, status: Status, now: datetime, wait: float = 0) -> Run:
    """Schedules the run's next turn for `wait` seconds from now.

    Raising `seq` invalidates every earlier nudge, so repeated nudges cannot multiply under a backlog.
    """
    due_at = now + timedelta(seconds=round(wait, 3))
    # The sweep normally allows a nudge time to arrive before it sends another. SQS cannot delay a message for longer
    # than LONGEST_NUDGE, so after a longer wait there is no nudge to allow for, and the sweep sends one at once.
    grace = 0 if wait > LONGEST_NUDGE else _NUDGE_GRACE
    sweep_at = due_at + timedelta(seconds=grace)
    return replace(run, status=status, seq=run.seq + 1, lease=None, renudges=0, due_at=due_at, sweep_at=sweep_at)


def waiting(run: Run, now: datetime) -> Run:
    return replace(run, status=Status.WAITING, seq=run.seq + 1, lease=None, due_at=None, sweep_at=now + LOOK_AGAIN)


def in_wait_queue(run: Run, behind: Run, now: datetime) -> Run:
    """Puts the run in the wait queue behind another, whose end will start it."""
    return _looked_at(waiting(replace(run, behind=behind.run, patient=True, gated=True), now), now)


def _looked_at(run: Run, now: datetime) -> Run:
    """Sets the sweep's next look. A wait queue may hold thousands, so the gap grows with the time already waited."""
    waited = (now - run.checkpoint_at) / 4 if run.patient and run.behind else LOOK_AGAIN
    return replace(run, sweep_at=now + min(max(waited, LOOK_AGAIN), _LONGEST_LOOK))


def at_rest(run: Run, status: Status, now: datetime) -> Run:
    """Ends, stops or pauses the run. If the job's `notify` names that status, adds a notice to send to the owner."""
    paused = status is Status.PAUSED
    rested = replace(
        run,
        status=status,
        seq=run.seq + 1,
        lease=None,
        request=None,
        pause_id=None,
        # Keep sweeping a parent until every lane has been paused or cancelled with it.
        sweep_at=now + LOOK_AGAIN if run.awaits_lanes else None,
        due_at=run.due_at if paused and run.status is Status.QUEUED else None,
        ended_at=None if paused else now,
        paused_at=now if paused else None,
        # Set as the run ends, or a crash would lose its followers, its backfill's next run and its event.
        announce_at=now + LOOK_AGAIN if run.announces and run.lane is None and not paused else None,
    )
    is_notified = status.value in run.policy.notify and run.lane is None
    return with_notice(rested, rested.seq, run.error, now) if is_notified else rested


def with_notice(run: Run, notice_id: int, error: Error | None, now: datetime) -> Run:
    """Adds a notice of the run's present status for the owner. Only the latest few are kept, and a plan has none."""
    if run.is_plan:
        return run
    notice = Notice(id=notice_id, status=run.status, summary=run.summary, error=error, due_at=now)
    return replace(run, notices=(*run.notices, notice)[-_MAX_NOTICES:])


def stopped(run: Run, error: Error, now: datetime) -> Run:
    return at_rest(replace(run, error=error), Status.STOPPED, now)


def paused_at_limit(run: Run, breach: Breach | None, error: Error, now: datetime) -> Run:
    """Pauses the run and tells the owner, whatever the job's `notify` says. A lane leaves that to its parent."""
    paused = at_rest(replace(run, breach=breach, error=error), Status.PAUSED, now)
    paused = replace(paused, pause_id=digest(run.run_uid, paused.seq)[:8])
    return paused if run.lane is not None else with_notice(paused, paused.seq, error, now)


def approved(run: Run, raised: Limits | None, now: datetime) -> Run:
    """Carries a paused run on under higher limits, which hold for the rest of its firing. It also ends a canary.

    `raised` is added to earlier approvals, currency by currency. It lowers no limit of the job's, and its `per` is
    not used. If it is too low for the next act, the run pauses again.
    """
    earlier, raised = run.raised or Limits(), raised or Limits()
    for name in ("money", "money_per_row"):
        if isinstance(old := getattr(earlier, name), dict) and isinstance(new := getattr(raised, name), dict):
            fields: dict[str, Any] = vars(raised) | {name: old | new}
            raised = Limits(**fields)
    if run.breach and run.breach.limit in MAIL_LIMITS and getattr(raised, run.breach.limit) is None:
        doubled: dict[str, Any] = {run.breach.limit: run.breach.doubled_rate}
        raised = Limits(**vars(raised) | doubled)
    is_past_canary = run.canary_passed or (run.breach is not None and run.breach.limit == "canary")
    return resumed(replace(run, raised=raised.over(earlier), canary_passed=is_past_canary), now)


def is_due(run: Run, seq: int, now: datetime) -> bool:
    """Whether the nudge with this `seq` may start a turn."""
    return run.status in READY and run.seq == seq and (run.due_at or now) <= now + _CLOCK_SKEW and run.lapses_at > now


def claimed(run: Run, seq: int, lease: str, deadline: datetime, now: datetime) -> Run | None:
    if run.lease == lease:
        return run
    if not is_due(run, seq, now):
        return None
    ends = deadline + LEASE_MARGIN
    return replace(run, status=Status.RUNNING, lease=lease, gated=False, claimed_at=now, due_at=ends, sweep_at=ends)


def with_policy(run: Run, lease: str, policy: Policy, deadline: datetime) -> Run | None:
    ends = deadline + LEASE_MARGIN
    return replace(run, policy=policy, due_at=ends, sweep_at=ends) if run.lease == lease else None


def checkpointed(run: Run, lease: str, progress: Progress, now: datetime) -> Run | None:
    moves_on = _moves_on(run, progress)
    run = replace(run, advanced=run.advanced or moves_on)
    if moves_on or rows_finished(progress.steps) > run.rows_finished:
        run = replace(run, progressed_at=now)
    if run.lease != lease:
        return None
    return replace(doubted(run, now) if progress.doubts > run.doubts else run, checkpoint_at=now, **asdict(progress))


def _moves_on(run: Run, progress: Progress) -> bool:
    """Whether a row or a step was finished, or rows were read past. Rows that only fail are no progress."""
    stored = {step.name: step for step in run.steps}
    for step in progress.steps:
        was = stored.get(step.name, replace(step, done=0, finished=False))
        if (
            step.done > was.done
            or step.passed_over != was.passed_over
            or (step.failed == was.failed and (step.cursor, step.finished) != (was.cursor, was.finished))
        ):
            return True
    return False


def released(run: Run, lease: str, progress: Progress, outcome: Outcome, now: datetime) -> Run | None:
    saved = checkpointed(run, lease, progress, now)
    return saved and _honour(_after(saved, outcome, now), run.request, now)


def abandoned(run: Run, lease: str | None, outcome: Outcome, now: datetime, *, gave_up: bool = False) -> Run | None:
    """Ends a turn that was killed or could not save. The run keeps the progress of its last checkpoint."""
    if run.lease != lease:
        return None
    run = doubted(replace(run, journal=JournalState.KILLED, gave_up=gave_up), now)
    return _honour(_after(run, outcome, now), run.request, now)


def _after(run: Run, outcome: Outcome, now: datetime) -> Run:
    good = replace(run, turns=run.turns + 1, attempt=0, advanced=False, error=None, error_at=None, held_since=None)
    good = replace(good, changed=run.changed_by_retry)
    match outcome:
        case Returned(result):
            return at_rest(replace(good, result=result), Status.PARTIAL if run.failed else Status.COMPLETED, now)
        case More(has_called=False):
            return ready(replace(good, turns=run.turns), Status.QUEUED, now, outcome.delay)
        case More(delay, position, nexts):
            if position is not None:
                failed_here = next((step for step in run.steps if step.failed and step.nexts == run.nexts), None)
                steps = tuple(replace(step, at=run.position) if step is failed_here else step for step in run.steps)
                good = replace(good, steps=steps)
                good = replace(
                    good, position=position, nexts=nexts or run.nexts + 1, aligned_at=nexts or run.aligned_at
                )
            if _has_had_its_turns(good):
                return stopped(good, _out_of_turns(run), now)
            return ready(good, Status.QUEUED, now, delay)
        case Split():
            return waiting(good, now)
        case AtLimit(breach, error):
            return paused_at_limit(good, breach, error, now)
        case Planning(approval, seconds, reason):
            # What was approved for an earlier plan does not carry over.
            planning = replace(run, approval=approval, planned=None, raised=None, error=reason, held_since=now)
            return ready(planning, Status.HELD, now, seconds)
        case Unapproved(error, approval, defaults, breach):
            return paused_at_limit(
                replace(run, approval=approval, defaults=defaults, held_since=None), breach, error, now
            )
        case Held(seconds, reason, progressed):
            since = now if progressed else run.held_since or now
            if now - since >= _LONGEST_HOLD:
                message = f"The run was held for 48 hours without progress: {reason.message} Fix that, then resume."
                return stopped(run, Error.of("JOB_HELD_TOO_LONG", message), now)
            return ready(
                replace(run, error=reason, held_since=since), Status.HELD, now, min(max(seconds, 1), MAX_DELAY)
            )
        case Failed(error, final, at):
            run = replace(run, error_at=at)
            # Restart the count of attempts after progress, unless each new attempt would leave more effects in doubt.
            restarts = run.advanced and error.code != "CALLS_UNANSWERED"
            attempt, setbacks = (1, run.setbacks + bool(run.attempt)) if restarts else (run.attempt + 1, run.setbacks)
            failed = replace(run, attempt=attempt, setbacks=setbacks, advanced=False, error=error, held_since=None)
            if final or attempt > len(RETRY_WAITS):
                return stopped(failed, error, now)
            if restarts and _has_had_its_turns(failed):
                return stopped(failed, _out_of_turns(run), now)
            return ready(failed, Status.RETRYING, now, RETRY_WAITS[attempt - 1])


def _has_had_its_turns(run: Run) -> bool:
    """Whether `max_turns` is reached. Failed turns that made progress count, or a failing source might never stop."""
    return run.turns - run.turns_at_resume + run.setbacks >= run.policy.max_turns


def _out_of_turns(run: Run) -> Error:
    return Error(
        "JOB_MAX_TURNS",
        f"The run has taken its {run.policy.max_turns:,} turns and is not finished. If it is making progress, resume "
        "it for as many again, or raise max_turns. If its position never moves, fix the handler.",
    )


def _honour(run: Run, request: HaltRequest | None, now: datetime) -> Run:
    """Applies a pause or a cancel that arrived during the turn."""
    return run if request is None else requested(run, request, now) or run


def requested(run: Run, request: HaltRequest, now: datetime) -> Run | None:
    """Pauses or cancels the run. If a turn is running, only records the request, for that turn to act on."""
    if run.status is Status.RUNNING:
        cancelled_at = now if request is HaltRequest.CANCEL else None
        return run if run.request is HaltRequest.CANCEL else replace(run, request=request, cancelled_at=cancelled_at)
    if run.status is (Status.PAUSED if request is HaltRequest.PAUSE else Status.CANCELLED):
        return run
    if run.status not in HALTS_FROM[request]:
        return None
    if request is HaltRequest.PAUSE:
        return at_rest(run, Status.PAUSED, now)
    return at_rest(_cancelled_at(run, run.cancelled_at or now), Status.CANCELLED, now)


def _cancelled_at(run: Run, moment: datetime | None) -> Run:
    seconds = int(moment.timestamp()) if moment else None
    steps = tuple(replace(step, cancelled=seconds) if step.ex else step for step in run.steps)
    return replace(run, cancelled_at=moment, steps=steps)


def resumed(
    run: Run, now: datetime, *, resend_in_doubt: bool = False, skip_row: bool = False, changed: Changed | None = None
) -> Run:
    """Lets the run carry on, and restarts its counts of attempts, turns, failures and unfinished rows.

    If the run was paused during a delay that the handler asked for, it still waits for the rest of that delay.
    """
    wait = max(0, (run.due_at - now).total_seconds()) if run.status is Status.PAUSED and run.due_at else 0
    run = _cancelled_at(run, None)
    fresh = replace(
        run,
        steps=tuple(
            step
            if step.finished
            else replace(
                step, done_at_resume=step.done, failed_at_resume=step.failed, burst_from=None, unfinished_streak=0
            )
            for step in run.steps
        ),
        resumes=run.resumes + 1,
        skip_row=skip_row,
        changed=changed or run.changed_by_retry,
        attempt=0,
        setbacks=0,
        error=None,
        breach=None,
        pause_id=None,
        behind=None,
        ended_at=None,
        held_since=None,
        paused_at=None,
        alerts=tuple(code for code in run.alerts if code not in ("JOB_LEFT_WAITING", "JOB_APPROVAL_DUE")),
        unanswered=0,
        announce_at=None,
        checkpoint_at=now + timedelta(seconds=wait if run.gated else 0),
        turns_at_resume=run.turns,
        resend_before=now if resend_in_doubt else run.resend_before,
    )
    return waiting(fresh, now) if run.awaits_lanes else ready(fresh, Status.QUEUED, now, wait)


def swept(run: Run, now: datetime) -> Run | None:
    """Applies the sweep to one run. Returns None if the run needs no attention yet.

    A run that is too old to go on is stopped. A turn whose lease has expired is failed. A run whose nudge is overdue
    records that another is being sent, and allows that one longer to arrive. Any other is looked at again shortly.
    """
    if run.status in ACTIVE and run.status is not Status.RUNNING and run.lapses_at <= now:
        cause = "is 90 days old" if run.expires_at <= now else "has gone 30 days without saving its place"
        return stopped(run, Error("JOB_EXPIRED", f"The run {cause} and cannot go on. Start a new one."), now)
    if run.approve_by and run.approve_by <= now:
        return _unapproved(run, now)
    if run.sweep_at is None or run.sweep_at > now:
        return None
    if run.status is Status.RUNNING:
        return abandoned(run, run.lease, Failed(_killed(run)), now)
    if run.status in READY:
        grace = min(_NUDGE_GRACE * 2 ** min(run.renudges + 1, 10), _LONGEST_GRACE)
        return replace(run, renudges=run.renudges + 1, sweep_at=now + timedelta(seconds=grace))
    return _looked_at(run, now)


def _unapproved(run: Run, now: datetime) -> Run:
    """Cancels a run whose plan has expired, and tells the owner, whatever the job's `notify` says."""
    error = Error("JOB_APPROVAL_EXPIRED", "Nobody approved its plan in time, so the run has ended and did nothing.")
    ended = at_rest(replace(_cancelled_at(run, now), error=error), Status.CANCELLED, now)
    return with_notice(ended, ended.seq, error, now)


def _killed(run: Run) -> Error:
    """The error for a turn whose lease expired. eachturn stops before Lambda's timeout, so suspect memory."""
    said = "The turn never reported back: the function timed out, ran out of memory or crashed."
    if run.memory_used:
        said += f" Memory is the likely cause: it was {run.memory_used}% full when the run last saved its place."
    return Error("JOB_LEASE_EXPIRED", f"{said} See its logs, and lower page_size or raise the function's memory.")


def doubted(run: Run, now: datetime, *, tell_by: datetime | None = None) -> Run:
    """Notes that the run may have left a doubt or an unfinished row, so that the log gets checked."""
    return replace(run, doubted_at=now, tell_by=min(at for at in (run.tell_by, tell_by, now + _TELL_WITHIN) if at))


def reviewed(run: Run, seen: Run, found: list[str], now: datetime, *, certain: bool) -> Run | None:
    """Applies the result of checking the log for doubts, and adds a notice if any were found, once for each run.

    `seen` is the run as it was before the check. `certain` is False if some entries were too recent to judge.
    """
    if run.doubted_at is None or (run.doubted_at != seen.doubted_at and not found):
        return None
    if not found:
        if run.lane is None and not (certain and now >= run.doubted_at + INDEX_LAG):
            return replace(run, tell_by=now + _LOOK_FOR_DOUBTS_AGAIN) if run.is_going else None
        return replace(run, doubted_at=None, tell_by=None)
    # If some entries were too recent to judge, check again later: later runs must list them even with no new notice.
    run = replace(run, doubted_at=None, tell_by=None) if certain else replace(run, tell_by=now + _TELL_WITHIN)
    if run.told:
        return run
    # Add the doubts to a notice that has not been tried yet, if there is one, so that the owner gets one email.
    notices = list(run.notices)
    if not notices or notices[-1].tries:
        notices.append(Notice(id=-run.version, status=run.status, summary=run.summary, error=run.error, due_at=now))
    notices[-1] = replace(notices[-1], unsettled=tuple(cut(line, MESSAGE_BYTES) for line in found))
    return replace(run, notices=tuple(notices), told=True)


#: Operating: A run's timeline keeps {count} entries.
MAX_HISTORY = 30
_FIRST_KEPT = 5
_NOTE_BYTES = 200
BY_BYTES = 100
_NOTED = frozenset({Status.PAUSED, Status.STOPPED, Status.CANCELLED, Status.COMPLETED, Status.PARTIAL, Status.SKIPPED})


def with_happening(
    run: Run,
    what: str,
    now: datetime,
    *,
    event: str | None = None,
    options: Mapping[str, bool | str | None] | None = None,
    rows: int | None = None,
    note: str | None = None,
    **facts: Any,
) -> Run:
    """Adds an entry. A hold or a failure that repeats with the same code is one entry, with a count.

    Give `event` unless `what` is a fixed phrase, which is then its own code: "turn failed" is "turn_failed".
    The options that are set are added to the words, as in "resumed with force and changed=same".
    """
    facts = {name: value and cut(value, BY_BYTES) for name, value in facts.items()}
    given = tuple(name if value is True else f"{name}={value}" for name, value in (options or {}).items() if value)
    facts |= {"event": event or what.replace(" ", "_"), "options": given, "rows": rows}
    what = f"{what} with {' and '.join(given)}" if given else what
    new, entries = Happening(at=now, what=what, note=note and cut(note, _NOTE_BYTES), **facts), run.history
    if entries and new.code and (entries[-1].what, entries[-1].code) == (what, new.code):
        new, entries = replace(new, at=entries[-1].at, last_at=now, times=entries[-1].times + 1), entries[:-1]
    if len(entries) >= MAX_HISTORY:
        run = replace(run, history_dropped=run.history_dropped + 1)
        entries = (*entries[:_FIRST_KEPT], *entries[_FIRST_KEPT + 1 :])
    return replace(run, history=(*entries, new))


def noted(before: Run | None, run: Run, now: datetime) -> Run:
    """Adds an entry for each change since `before`. The store calls this on every write, so none is left out."""
    if before is None or before.run_uid != run.run_uid:
        run = run if run.history else with_happening(run, "started", now)
        return with_happening(run, run.status, now) if run.status in _NOTED else run
    is_explained = run.history != before.history
    if run.code_version != before.code_version:
        run = with_happening(run, "deployed" if before.code_version else "first turn", now, version=run.code_version)
    if before.status is Status.RUNNING and run.error and run.error is not before.error and not run.pause_id:
        what, error = "held" if run.held_since and run.status is not Status.STOPPED else "turn failed", run.error
        where = run.error_at if what != "held" else None
        run = with_happening(
            run, what, now, note=error.message, code=error.code, where=where, request_id=run.request_id
        )
    if run.status is not before.status and run.status in _NOTED and not is_explained:
        note = run.error.message if run.error and run.pause_id else None
        run = with_happening(run, run.status, now, note=note, code=run.error and run.error.code)
    return run
