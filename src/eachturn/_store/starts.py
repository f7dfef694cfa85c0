"""Setting runs going: storing a new run, starting a backfill's runs, and the nudge that brings each turn.

A nudge is a message in the turn queue. Losing or repeating one does no harm.

A backfill's firings are kept in one item for each job and organisation. Each of its runs is created in the transaction
that takes its firing off that item, and the next is created when it ends.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from eachturn._model.allowances import period_of
from eachturn._model.children import retry_prefix
from eachturn._model.entries import PendingBackfill, new_id
from eachturn._model.limits import FORMAT
from eachturn._model.run import ACTIVE, FINISHED, READY, Run, Status, Trigger, run_key
from eachturn._model.starts import deferred, new_run, plan_key, set_apart
from eachturn._model.tally import Tally
from eachturn._model.transitions import LONGEST_NUDGE, ready, with_happening
from eachturn._model.usage import Usage, median
from eachturn._store import legacy
from eachturn._store.aws_errors import AWS_ERRORS
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, NewerFormat

# The usual figures are those of this many firings, found among this many runs.
_USUAL_FIRINGS, _SEARCHED_FOR_USUAL = 7, 100
_FIRINGS = frozenset({Trigger.SCHEDULE, Trigger.RUN_NOW, Trigger.JOB, Trigger.AFTER, Trigger.BACKFILL})
_LOOK_BACK = 15
# A backfill waits for a run with one of these statuses.
UNFINISHED = ACTIVE | {Status.STOPPED}


class _Formatted(msgspec.Struct, frozen=True):
    format: int


class SesReport(msgspec.Struct, frozen=True):
    """What SES has said of an email. `waits` counts how often it has waited in the queue for the email's entry."""

    key: str
    message_id: str
    note: str | None
    about: list[str]
    waits: int = 0


class Nudge(_Formatted, frozen=True, omit_defaults=True):
    """A queue message: it asks for a run's next turn, or brings a report from SES again."""

    job: str
    run: str
    seq: int
    report: SesReport | None = None


def bring_again(runtime: Runtime, report: SesReport) -> None:
    body = Nudge(FORMAT, "", "", 0, replace(report, waits=report.waits + 1))
    runtime.client("sqs").send_message(
        QueueUrl=runtime.settings.queue_url,
        MessageBody=msgspec.json.encode(body).decode(),
        DelaySeconds=min(60 * 2**report.waits, LONGEST_NUDGE),
    )


def nudge(runtime: Runtime, run: Run) -> None:
    """Queues the run's next turn. If that is due later than SQS can delay a message, the sweep nudges it then."""
    if run.status not in READY or run.due_at is None:
        return
    delay = max(0, math.ceil((run.due_at - runtime.now()).total_seconds()))
    if delay <= LONGEST_NUDGE:
        runtime.client("sqs").send_message(
            QueueUrl=runtime.settings.queue_url,
            MessageBody=msgspec.json.encode(Nudge(FORMAT, run.job, run.run, run.seq)).decode(),
            DelaySeconds=delay,
            MessageGroupId=run.job,
        )


def nudge_or_leave_to_sweep(runtime: Runtime, run: Run) -> None:
    """Sends a nudge, and ignores a failure to: the sweep notices the run and sends another."""
    with suppress(*AWS_ERRORS):
        nudge(runtime, run)


def parse_nudge(body: str) -> Nudge:
    try:
        if (found := msgspec.json.decode(body, type=_Formatted).format) > FORMAT:
            raise NewerFormat(
                f"A queue message has format {found}, and this release reads {FORMAT}. Deploy the newer release."
            )
        return msgspec.json.decode(body, type=Nudge)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadEvent(
            f"A queue message does not ask for a turn: {error}. Only eachturn should write to its queue."
        ) from None


def announces(runtime: Runtime, run: Run) -> bool:
    """Whether this run's end must send an event, start a follower, continue a backfill or erase old values."""
    settings = runtime.settings
    if run.is_plan:
        return False
    return bool(settings.event_bus or settings.followers_of(run.job)) or run.trigger in (
        Trigger.BACKFILL,
        Trigger.RETRY_FAILED,
    )


def create(runtime: Runtime, run: Run, *others: Put, in_place_of: Run | None = None) -> Run | None:
    """Stores the run in one transaction with the other writes. None means that one of their conditions failed."""
    listing = [] if run.org is None else [runtime.stores.locks.put_listing(run)]
    return runtime.stores.runs.save_if_unchanged(run, in_place_of, *listing, *others)


def locate(runtime: Runtime, wanted: Run) -> tuple[Run, Run | None]:
    """Returns `wanted` with the key that it must be stored under, and the run that already has that key, if any."""
    read: Callable[[str], Run | None] = partial(runtime.stores.runs.read, wanted.job)
    stored = read(wanted.run)
    if stored is None:
        stored = legacy.run_keyed_by_time(runtime, wanted)
    elif stored.inputs != wanted.inputs:
        is_other_lock = None not in (stored.lock_name, wanted.lock_name) and stored.lock_name != wanted.lock_name
        if stored.org != wanted.org or is_other_lock:
            wanted = set_apart(wanted, wanted.lock_name)
            stored = read(wanted.run)
    return replace(wanted, run=stored.run) if stored else wanted, stored


def start_once(runtime: Runtime, run: Run) -> None:
    """Stores and nudges a deferred run. It does nothing if a run with that key already exists."""
    if created := create(runtime, replace(run, announces=announces(runtime, run))):
        nudge_or_leave_to_sweep(runtime, created)


def start_plan(runtime: Runtime, like: Run, *, uid: str | None = None) -> Run:
    """Stores and nudges a plan of what `like` would do. The same `uid` starts one plan, which it returns."""
    now, is_stored = runtime.now(), like.version > 0
    plan = new_run(
        Trigger.PLAN, like.window_start, now, job=like.job, handler=like.handler, data=like.data, org=like.org
    )
    firings = [] if like.only else recent_usage(runtime, like)
    period = like.policy.limits and period_of(like.policy.limits.per, now)
    ledger = runtime.stores.log.ledger(like.job, period) if period else None
    plan = replace(
        plan,
        run=plan_key(uid or plan.run_uid),
        started_by=(like.job, like.run) if is_stored else None,
        defaults=like.defaults,
        policy=like.policy,
        lock_name=like.lock_name,
        only=like.only,
        warnings=like.warnings,
        history=() if is_stored else like.history,
        usual=median(firings) if firings else None,
        has_read_usual=True,
        tally=Tally(last=next(iter(firings), None), used_in_period=ledger.settled if ledger else Usage()),
    )
    stored = runtime.stores.runs.create_if_absent(ready(plan, Status.QUEUED, now))
    assert stored is not None
    nudge_or_leave_to_sweep(runtime, stored)
    return stored


def newest_first(
    runtime: Runtime, job: str, org: str | None, *, before: str | None = None, after: str | None = None
) -> Iterator[Run]:
    """An organisation's runs and their retries, without lanes. With `org=None`, the runs for all organisations."""
    store, locks = runtime.stores.runs, runtime.stores.locks
    if org is None:
        return (run for run in store.having(job, "org", None, before=before, after=after) if run.lane is None)
    listed = _with_retries(runtime, job, locks.listed(job, org, before=before, after=after))
    unlisted = legacy.unlisted_runs(runtime, job, org, before=before, after=after)
    return heapq.merge(listed, unlisted, key=lambda run: run.run, reverse=True)


def earlier_firings(runtime: Runtime, run: Run) -> Iterator[Run]:
    """The finished runs with the same inputs among the last few before this one, newest first, without retries."""
    earlier = islice(newest_first(runtime, run.job, run.org, before=run_key(run.window_start)), _LOOK_BACK)
    return (one for one in earlier if one.status in FINISHED and one.parent is None and one.inputs == run.inputs)


def usual_usage(runtime: Runtime, run: Run) -> Usage | None:
    """The median usage of the job's last finished firings for the run's organisation, or None if it has had none."""
    return median(firings) if (firings := recent_usage(runtime, run)) else None


def recent_usage(runtime: Runtime, run: Run) -> list[Usage]:
    """What each of the job's last finished firings for the run's organisation used, newest first.

    Runs for some rows are left out, and so are the runs of earlier releases, which recorded no usage.
    """
    firings: list[Usage] = []
    retries: dict[str, Usage] = {}
    for one in islice(newest_first(runtime, run.job, run.org), _SEARCHED_FOR_USUAL):
        is_whole = one.status in FINISHED and one.trigger in _FIRINGS and not one.only
        if one.parent:
            retries[one.first_run] = retries.get(one.first_run, Usage()) + one.usage
        elif is_whole and one.origin != run.origin and one.format > 1 and not one.converted:
            firings.append(one.usage + retries.get(one.run, Usage()))
            if len(firings) == _USUAL_FIRINGS:
                break
    return firings


def _with_retries(runtime: Runtime, job: str, keys: Iterator[str]) -> Iterator[Run]:
    store = runtime.stores.runs
    for run in filter(None, (store.read(job, key) for key in keys)):
        if run.failed:
            yield from (one for one in reversed(store.starting_with(job, retry_prefix(run))) if one.lane is None)
        yield run


def continue_backfill(runtime: Runtime, job: str, org: str | None) -> None:
    """Starts the backfill's next run, if its last one has finished."""
    while (stored := runtime.stores.locks.backfill(job, org)) and stored.pending:
        if (current := backfill_run(runtime, stored)) and current.status not in FINISHED:
            return
        start_next_firing(runtime, stored, stored)


def start_next_firing(runtime: Runtime, wanted: PendingBackfill, seen: PendingBackfill | None) -> bool:
    """Creates the run of the first firing that is still missing, and stores the rest. False if it lost a race."""
    for number, firing in enumerate(wanted.pending):
        what: dict[str, Any] = {"job": wanted.job, "handler": firing.handler, "data": firing.data, "org": wanted.org}
        run = replace(new_run(Trigger.BACKFILL, firing.time, runtime.now(), **what), run=firing.run, announces=True)
        run, stored = locate(runtime, replace(run, lock_name=firing.overlap_key or run.lock_name))
        if not firing_needs_run(stored):
            continue
        if stored:
            run = replace(run, version=stored.version, seq=stored.seq, notices=stored.notices)
        run = with_happening(run, "started", runtime.now(), by=firing.by)
        rest = replace(wanted, claim=new_id(), current=run.run, pending=wanted.pending[number + 1 :])
        rest = replace(rest, started=wanted.started + 1)
        put = runtime.stores.locks.put_backfill_if_unchanged(rest, seen)
        if created := create(runtime, deferred(run), put, in_place_of=stored):
            nudge_or_leave_to_sweep(runtime, created)
        return created is not None
    return save_backfill_if_unchanged(runtime, replace(wanted, current=None, pending=()), seen)


def save_backfill_if_unchanged(runtime: Runtime, wanted: PendingBackfill, seen: PendingBackfill | None) -> bool:
    put = runtime.stores.locks.put_backfill_if_unchanged(replace(wanted, claim=new_id()), seen)
    return not runtime.stores.log.write([put])


def backfill_run(runtime: Runtime, stored: PendingBackfill | None) -> Run | None:
    return runtime.stores.runs.read(stored.job, stored.current) if stored and stored.current else None


def backfill_progress(runtime: Runtime, job: str, org: str | None) -> dict[str, Any]:
    """The key of the backfill's unfinished run, how many firings come after it, and how many came before."""
    stored = runtime.stores.locks.backfill(job, org)
    run = backfill_run(runtime, stored)
    pending = len(stored.pending) if stored and not (run and run.status is Status.CANCELLED) else 0
    current = run.run if run and run.status in UNFINISHED else None
    ended = max(stored.started - bool(current), 0) if stored and (current or pending) else 0
    return {"current": current, "pending": pending, "ended": ended}


def firing_needs_run(run: Run | None) -> bool:
    """Whether a firing needs a run: it has none, it was skipped, or its backfill run was cancelled before any turn."""
    if run is None or run.status is Status.SKIPPED:
        return True
    return run.trigger is Trigger.BACKFILL and run.status is Status.CANCELLED and run.gated and not run.resumes
