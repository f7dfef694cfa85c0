"""`fire` and `run_now`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from msgspec.structs import replace

from eachturn._api import loader
from eachturn._commands import duplicate_events
from eachturn._commands.take_turn import as_declared, take_turn
from eachturn._engine.deadlines import Time
from eachturn._maintenance import notices
from eachturn._maintenance.follow_up import follow_up
from eachturn._model.encoding.codec import digest, iso
from eachturn._model.entries import StartKey
from eachturn._model.run import Run, Selection, Status, Trigger, run_key
from eachturn._model.starts import deferred, firing_key, new_run, set_apart, stored_data
from eachturn._model.timeline import with_happening
from eachturn._store import starts
from eachturn._store.models import Put
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, refusal

_TURNS_WHILE_WAITING = 20


def fire(runtime: Runtime, time: Time, *, scheduled_time: datetime, **what: Any) -> Run:
    try:
        wanted = wanted_run(runtime, Trigger.SCHEDULE, scheduled_time, **what)
        try:
            wanted = as_declared(runtime, wanted, time)
        except BadEvent:
            # A firing that has its run is no refusal, even if the job has since changed its parameters.
            if locate(runtime, wanted)[1] is None:
                raise
        run = _admit(runtime, wanted)
    except BadEvent as error:
        # Nobody reads the answer to a schedule's event.
        notices.send_refused_firing(runtime, what["job"], firing_key(scheduled_time, what["org"]), error.refusal)
        raise
    return run_first_turns(runtime, time, run, turns=1)


def run_now(
    runtime: Runtime,
    time: Time,
    *,
    wait: bool,
    window_start: datetime | None,
    key: str | None,
    at: datetime | None,
    rows: list[str],
    by: str | None,
    why: str | None,
    **what: Any,
) -> Run:
    wanted = wanted_run(runtime, Trigger.RUN_NOW, window_start or at or runtime.now(), **what)
    wanted = with_happening(_for_rows(wanted, rows), "started", runtime.now(), by=by, note=why)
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
    if earlier := duplicate_events.repeated_run(runtime, wanted):
        return earlier
    answered_at = datetime.fromtimestamp(int(time.until), UTC) if wait else runtime.now()
    run = run_first_turns(
        runtime, time, _admit(runtime, replace(wanted, answered_at=answered_at), own_key=True), turns=turns
    )
    return duplicate_events.answered(runtime, run) if wait else run


def _for_rows(run: Run, rows: Sequence[str]) -> Run:
    """A run for some rows has a key of its own, so that it never stands in the place of the firing at its time."""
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
                f"The key {self._key!r} has already started a run of {self._job!r} that is not this organisation's."
            )
            raise refusal("KEY_REUSED", reason, "Put the organisation in the `key`.")
        if run is None or used.inputs != self._inputs:
            how = "with another handler, data, org or time" if run else "which has been deleted"
            reason = f"The key {self._key!r} has already started run {used.run} of {self._job!r}, {how}."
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


def wanted_run(
    runtime: Runtime, trigger: Trigger, due: datetime, *, job: str, handler: str | None, data: Any, org: str | None
) -> Run:
    loader.require(runtime, handler or job)
    run = new_run(trigger, due, runtime.now(), job=job, handler=handler, data=stored_data(data), org=org)
    return replace(run, announces=starts.announces(runtime, run))


def locate(runtime: Runtime, wanted: Run) -> tuple[Run, Run | None]:
    """Returns the run under the key that its firing has, and the stored run that already has that key."""
    read: Callable[[str], Run | None] = partial(runtime.stores.runs.read, wanted.job)
    stored = read(wanted.run)
    if stored is None and wanted.org is not None and wanted.run == firing_key(wanted.window_start, wanted.org):
        # An earlier release keyed an organisation's run by its time alone.
        older = read(run_key(wanted.window_start))
        stored = older if older and older.org == wanted.org else None
    elif stored and stored.inputs != wanted.inputs:
        is_other_scope = None not in (stored.scope, wanted.scope) and stored.scope != wanted.scope
        if stored.org != wanted.org or is_other_scope:
            wanted = set_apart(wanted, wanted.scope)
            stored = read(wanted.run)
    return replace(wanted, run=stored.run) if stored else wanted, stored


def _admit(runtime: Runtime, wanted: Run, keyed: _Keyed | None = None, *, own_key: bool = False) -> Run:
    """Creates the run, or finds it if its event came twice. With `own_key`, it takes the next free millisecond."""
    while True:
        placed, stored = locate(runtime, wanted)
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
