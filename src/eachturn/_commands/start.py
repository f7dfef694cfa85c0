"""`fire` and `run_now`: creating a run exactly once, however often its event arrives."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from msgspec.structs import replace

from eachturn import events
from eachturn._api import loader
from eachturn._commands.take_turn import as_declared, take_turn
from eachturn._engine.deadlines import Time
from eachturn._maintenance import notices
from eachturn._maintenance.follow_up import follow_up
from eachturn._model.encoding.codec import digest, iso
from eachturn._model.entries import StartKey
from eachturn._model.run import Run, Selection, Status, Trigger, run_key
from eachturn._model.starts import deferred, firing_key, new_run, set_apart, stored_data
from eachturn._model.transitions import with_happening
from eachturn._store import starts
from eachturn._store.models import Put
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, StoreUnavailable, refusal

#: Operating: `run_now` takes up to {count} turns while its caller waits.
_TURNS_WHILE_WAITING = 20
# An answer this slow may be repeated. It is under the caller's 60 seconds, which include the function's cold start.
_SLOW = timedelta(seconds=45)
# A caller that gave up just before the answer backs off for up to 20 seconds, and may meet another cold start.
_LATE = timedelta(seconds=60)
# Lambda's longest timeout, with time to spare.
_LOOK_BACK = timedelta(minutes=35)
_TAKEN_AS_A_REPEAT = (
    "This run_now started nothing: it was taken for a repeat of the slow one that started this run. "
    "To start another run, give a `key` or a `window_start`."
)


def fire(runtime: Runtime, time: Time, event: events.Fire) -> Run:
    try:
        wanted = wanted_run(runtime, Trigger.SCHEDULE, event.scheduled_time, event)
        try:
            wanted = as_declared(runtime, wanted, time)
        except BadEvent:
            # If the firing already has a run, accept its repeat, even though the job's parameters have changed since.
            if starts.locate(runtime, wanted)[1] is None:
                raise
        run = _admit(runtime, wanted)
    except BadEvent as error:
        # Nobody reads the answer to a schedule's event, so tell the owner.
        notices.send_refused_firing(runtime, event.job, firing_key(event.scheduled_time, event.org), error.refusal)
        raise
    return run_first_turns(runtime, time, run, turns=1)


def run_now(runtime: Runtime, time: Time, event: events.RunNow) -> Run:
    wait, window_start, key, at = event.wait, event.window_start, event.key, event.at
    wanted = wanted_run(runtime, Trigger.RUN_NOW, window_start or at or runtime.now(), event)
    wanted = with_happening(_for_rows(wanted, event.rows), "started", runtime.now(), by=event.by, note=event.why)
    turns, is_for_now = _TURNS_WHILE_WAITING if wait else 0, not (window_start or at)
    keyed = _Keyed(runtime, wanted, key, [iso(moment) if moment else None for moment in (window_start, at)])
    if earlier := keyed.run():
        return run_first_turns(runtime, time, earlier, turns=turns)
    wanted = as_declared(runtime, wanted, time)
    if at:
        Overlap(runtime).register(wanted)
        wanted = deferred(wanted if window_start else set_apart(wanted, key or wanted.inputs), at)
    if key or not is_for_now:
        return run_first_turns(runtime, time, _admit(runtime, wanted, keyed, own_key=is_for_now), turns=turns)
    if earlier := _repeated_run(runtime, wanted):
        return earlier
    answered_at = datetime.fromtimestamp(int(time.until), UTC) if wait else runtime.now()
    run = run_first_turns(
        runtime, time, _admit(runtime, replace(wanted, answered_at=answered_at), own_key=True), turns=turns
    )
    return _record_answer(runtime, run) if wait else run


def _for_rows(run: Run, rows: Sequence[str]) -> Run:
    """Limits the run to these rows, and gives it its own key so that it is never taken for the scheduled firing."""
    return set_apart(replace(run, only=Selection(tuple(rows))), sorted(rows)) if rows else run


class _Keyed:
    """The `key` of a `run_now`, if it has one. It is stored together with its run, and never expires."""

    def __init__(self, runtime: Runtime, wanted: Run, key: str | None, times: list[str | None]) -> None:
        self._stores = runtime.stores
        self._job = wanted.job
        self._org = wanted.org
        self._key = key
        self._inputs = digest(*wanted.inputs, *times) if key else ""

    def run(self) -> Run | None:
        """The run that this key has started."""
        if self._key is None or (used := self._stores.locks.start_key(self._job, self._key)) is None:
            return None
        run = self._stores.runs.read(self._job, used.run)
        if run and self._org not in (None, run.org):
            reason = (
                f"The `key` {self._key!r} has already started a run of {self._job!r} that is not this organisation's."
            )
            raise refusal("KEY_REUSED", reason, "Put the organisation in the `key`.")
        if run is None or used.inputs != self._inputs:
            how = "with another handler, data, org or time" if run else "which has been deleted"
            reason = f"The `key` {self._key!r} has already started run {used.run} of {self._job!r}, {how}."
            raise refusal("KEY_REUSED", reason, "Give a new `key` to start another run.", [used.run])
        return run

    def puts(self, run: Run) -> list[Put]:
        used = StartKey(run=run.run, inputs=self._inputs)
        return [self._stores.locks.put_start_key(self._job, self._key, used)] if self._key else []


def run_first_turns(runtime: Runtime, time: Time, run: Run, *, turns: int) -> Run:
    """Takes a new run's first turns here, and leaves the rest to the queue. A run under way is left alone."""
    if run.version > 1:
        return run
    at_first = time.until - runtime.clock()
    for taken in range(turns):
        if run.status is not Status.QUEUED or (run.due_at and run.due_at > runtime.now()):
            break
        if taken and time.until - runtime.clock() < min(run.policy.timeout, at_first / 2):
            break
        released = take_turn(runtime, run, run.seq, Time(time.until, spare=taken > 0))
        if released is None:
            return runtime.stores.runs.read(run.job, run.run) or run
        run = released
    return follow_up(runtime, run)


def wanted_run(runtime: Runtime, trigger: Trigger, due: datetime, event: events.RunStart) -> Run:
    """The run that the event asks for, not yet stored."""
    job, handler = event.job, event.handler
    loader.require(runtime, handler or job)
    run = new_run(trigger, due, runtime.now(), job=job, handler=handler, data=stored_data(event.data), org=event.org)
    return replace(run, announces=starts.announces(runtime, run))


def _admit(runtime: Runtime, wanted: Run, keyed: _Keyed | None = None, *, own_key: bool = False) -> Run:
    """Creates the run, or returns the stored one if its event came twice.

    With `own_key`, a key that is taken means another run, so this one moves to the next free millisecond.
    """
    while True:
        placed, stored = starts.locate(runtime, wanted)
        if keyed and (earlier := keyed.run()):
            return earlier
        others = keyed.puts(placed) if keyed else []
        if stored is None:
            admit = partial(Overlap(runtime).admit, has_key=bool(others))
            create = partial(starts.create, runtime) if placed.gated else admit
            if created := create(placed, *others):
                return created
        elif stored.run_uid == wanted.run_uid:
            return stored
        elif own_key:
            later = wanted.window_start + timedelta(milliseconds=1)
            wanted = replace(wanted, window_start=later, run=firing_key(later, wanted.org))
            wanted = _for_rows(wanted, wanted.only.rows)
        elif stored.inputs != wanted.inputs:
            raise refusal(
                "RUN_EXISTS",
                f"The job {stored.job!r} already has a run for {stored.run}, with another handler or data.",
                'Give each schedule a `job` name of its own, and share the code with "handler".',
            )
        elif not (others and runtime.stores.log.write(others)):
            return stored


def is_repeat(began: datetime, answered: datetime, now: datetime) -> bool:
    """Whether an event that arrives `now` is probably the caller's repeat of an equal, slow one.

    boto3 and the AWS CLI give up on an invocation after 60 seconds and repeat it, while the first goes on running.
    Nothing in the repeat marks it as one, so it is known by its fields and its timing.
    """
    return began + _SLOW <= min(now, answered) and now <= answered + _LATE


def _repeated_run(runtime: Runtime, wanted: Run) -> Run | None:
    """The run that an earlier copy of this `run_now` started, with a warning for the answer."""
    for run in starts.newest_first(runtime, wanted.job, wanted.org, after=run_key(wanted.created_at - _LOOK_BACK)):
        if run.answered_at and run.inputs == wanted.inputs:
            answered = min(run.answered_at, run.ended_at or run.answered_at)
            if is_repeat(run.created_at, answered, wanted.created_at):
                return replace(run, warnings=(*run.warnings, _TAKEN_AS_A_REPEAT))
    return None


def _record_answer(runtime: Runtime, run: Run) -> Run:
    """Records when the caller got its answer, for `is_repeat`. A run that has ended has `ended_at` for that."""
    if run.ended_at is None:
        with suppress(StoreUnavailable):
            return runtime.stores.runs.change(run, lambda stored: replace(stored, answered_at=runtime.now())) or run
    return run
