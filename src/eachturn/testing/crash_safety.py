"""`assert_crash_safe`: kills a job before each effect in turn, and compares what it leaves with a clean run.

It also compares a run on pages of one row with a run on one page, and reports a row's function that asks for something
else when it is replayed with the same row and answers.
"""

import io
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from typing import Any

from msgspec.structs import replace

from eachturn._effects import socket_audit
from eachturn._effects.http.writes import HttpWrite
from eachturn._effects.once import Once
from eachturn._model.encoding import codec
from eachturn._model.entries import Entry, State
from eachturn._model.limits import MAX_PAGE_SIZE
from eachturn.errors import RowDiverged
from eachturn.testing.driver import Driver
from eachturn.testing.faults import Call, Faults, is_effect
from eachturn.testing.invocation import Record
from eachturn.testing.snapshot import Column, Snapshot, Trace, differences, generated, masked
from eachturn.testing.watcher import Watcher


class NotDeterministicWarning(UserWarning):
    """A row's function decides by something other than its row and what `ctx.sdk` returns."""


Hook = Callable[[], object] | None

_OWN_TABLES = ("RunsTable", "LogTable")
_MESSAGES = ("Send", "Publish", "PutEvents", "PutRecord")
_EMAIL_FIELDS = ("to", "cc", "bcc", "subject", "text", "html", "sender", "reply_to", "headers", "attachments")
# How much later the second clean run starts. It outlasts any lease, and is uneven so that every part of a time differs.
_LATER = 3_600 + 1_261.5
# How many values of each PostgreSQL sequence the second clean run skips, as a transaction that is killed skips some.
_SKIPPED = 1_013
_SHOWN = 10
_REMEDY = (
    "After a crash the rows in flight run again, and only what they did through ctx.sdk is not repeated. Make the call "
    "through ctx.sdk, or make it harmless twice, as with an idempotency key built from the row. In a Stripe call, "
    "take times and ids from sdk.now() and sdk.uuid(). A loop with repeatable=True repeats its writes, and may "
    "miscount."
)
_VARIABLES = (
    "Each page is a turn that calls the job anew, so a Python variable holds only what that turn's rows put in it. Add "
    "up with ctx.job.count and read the loop's `counts`, or write what the rows find to a table."
)
_EVERY_TURN = "If the difference is meant, as for an act in ctx.job.every_turn or on_stop, pass compare_pages=False."
_DETERMINISM = (
    "A row's function must decide by its row and by what ctx.sdk returns, or a crash can fail the row with "
    "ROW_DIVERGED or STRIPE_MISMATCH. Take times and ids from sdk.now() and sdk.uuid()."
)
_OWN_CONNECTIONS = (
    "A crash can repeat what is sent there, and a dry try really sends it. Make the call through sdk.http, or inside "
    "sdk.once."
)


class OwnConnectionWarning(UserWarning):
    """A job reaches the network, or AWS, outside `ctx.sdk`."""


@dataclass(frozen=True)
class _Outcome:
    run: Record
    traces: list[Trace]
    killed: str | None
    transaction_in_doubt: bool


class CrashCheck:
    def __init__(self, stack: Driver, job: str, fields: dict[str, Any], reset: Hook, observe: Hook) -> None:
        self._stack, self._job, self._reset, self._observe = stack, job, reset, observe
        self._event = {"scheduled_time": stack._next_occurrence(), **fields}
        self._start = Snapshot(stack)
        self._watcher = Watcher()
        # Where each line of the job connected to.
        self._connections: dict[str, str] = {}

    def own_connections(self) -> str | None:
        if not (lines := [f"{line} connects to {to}" for line, to in self._connections.items()]):
            return None
        return f"{self._job!r} makes calls outside ctx.sdk:\n{_listed(lines)}\n{_OWN_CONNECTIONS}"

    def nondeterminism(self) -> str | None:
        """Says what a row's function did differently when it was replayed. Call `report` first."""
        if not (lines := list(self._watcher.differences.values())):
            return None
        return f"{self._job!r} is not deterministic. When a row ran again:\n{_listed(lines)}\n{_DETERMINISM}"

    def report(self, *, compare_pages: bool) -> str | None:
        """Makes all the runs. Returns what is wrong with the job, or None if it is crash safe."""
        with self._watching():
            with socket_audit.watching(self._saw_connection):
                clean = self._play()
            if clean.run.status not in ("completed", "partial"):
                why = clean.run.get("error") or clean.run.summary
                return f"With no crash, {self._job!r} ends {clean.run.status}: {why}. Make a clean run finish first."
            if step := next((step for step in clean.run.steps if step["failed"] and not step["done"]), None):
                failures = (one for one in clean.run.failures if one.step == step["name"])
                causes = dict.fromkeys(f"{one.code}: {one.message}" for one in failures)
                return (
                    f"With no crash, every row of {self._job!r} fails in the step {step['name']!r}, so a crash cannot "
                    f"be judged:\n{_listed(list(causes))}\nMend the job, or add a row that it can finish."
                )
            if not clean.run.done and not differences(clean.traces, list(self._traces(clean.run, []))):
                return (
                    f"With no crash, {self._job!r} finishes no row and changes nothing, so there is nothing to check. "
                    "Fill its tables with a few rows that it can handle."
                )
            with _quiet():
                return self._compare(clean, compare_pages=compare_pages)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Gives the function the watcher, and sets aside the faults that the test has armed."""
        stack, armed = self._stack, self._stack.faults
        stack._wire.faults, stack._observer = Faults(), self._watcher
        stack.cold_start()
        try:
            yield
        finally:
            stack._wire.faults, stack._observer = armed, None
            stack.cold_start()

    def _saw_connection(self, call: socket_audit.OwnCall) -> None:
        if self._stack._wire.invocation:
            self._connections.setdefault(call.line, call.destination)

    def _compare(self, clean: _Outcome, *, compare_pages: bool) -> str | None:
        again = self._play(shifted=True)
        columns = generated(clean.traces, again.traces)
        if lines := differences(masked(clean.traces, columns), masked(again.traces, columns)):
            return (
                f"Two runs of {self._job!r} with no crash differ, so a crash cannot be judged:\n{_listed(lines)}\n"
                "Take the time from ctx.job.window_start, and pass `reset` for whatever it keeps outside the stack."
            )
        return (self._compare_pages(clean, columns) if compare_pages else None) or self._compare_kills(clean, columns)

    def _from_server_clock(self, clean: _Outcome) -> set[Column]:
        """Returns the fields that a database's own clock has changed since the first run.

        That clock cannot be moved, so a time in whole seconds may agree in two clean runs and differ in a later one.
        It only goes forward, so whatever it changed in some run also differs in a clean run that comes after them all.
        """
        return generated(clean.traces, self._play().traces) if self._stack._wire.databases else set()

    def _compare_pages(self, clean: _Outcome, columns: set[Column]) -> str | None:
        whole, paged = self._play(page_size=MAX_PAGE_SIZE), self._play(page_size=1)
        columns = columns | self._from_server_clock(clean)
        if not (lines := differences(masked(whole.traces, columns), masked(paged.traces, columns))):
            return None
        said = f"{self._job!r} depends on the size of its pages. On pages of one row, compared with one page:"
        return f"{said}\n{_listed(lines)}\n\n{self._changed_variables() or _VARIABLES} {_EVERY_TURN}"

    def _changed_variables(self) -> str | None:
        if not (names := [f"`{name}`" for name in sorted(self._watcher.changed_variables)]):
            return None
        return f"The rows change the {'variable' if len(names) == 1 else 'variables'} {', '.join(names)}. {_VARIABLES}"

    def _compare_kills(self, clean: _Outcome, columns: set[Column]) -> str | None:
        crashes: list[tuple[str, _Outcome]] = []
        while (outcome := self._play(kill_at=len(crashes) + 1)).killed:
            crashes.append((outcome.killed, outcome))
        columns = columns | self._from_server_clock(clean)
        expected = masked(clean.traces, columns)
        findings: dict[str, str] = {}
        unsafe = 0
        for moment, crashed in crashes:
            diverged = _diverged(crashed.run).items() - _diverged(clean.run).items()
            for (step, uid), cause in sorted(diverged):
                self._watcher.differences.setdefault((step, cause), f"step {step}, row {uid}: ROW_DIVERGED. {cause}")
            # Either of these fails its row and leaves the rest of it undone, so only repeats can be judged.
            cut_short = bool(diverged) or crashed.transaction_in_doubt
            lines = differences(expected, masked(crashed.traces, columns), only_repeats=cut_short)
            unsafe += bool(lines)
            for line in lines:
                findings.setdefault(line, moment)
        if not findings:
            return None
        parts = [f"{self._job!r} is not crash safe: {unsafe} of {len(crashes)} kills changed what it leaves behind."]
        for killed, group in itertools.groupby(list(findings)[:_SHOWN], findings.get):
            parts.append(f"Killed {killed}:\n{_listed(list(group))}")
        if len(findings) > _SHOWN:
            parts.append(f"And {len(findings) - _SHOWN} more differences.")
        return "\n\n".join(filter(None, [*parts, _REMEDY, self._changed_variables()]))

    def _play(self, *, kill_at: int | None = None, shifted: bool = False, page_size: int | None = None) -> _Outcome:
        """Runs the job, and puts the stack back. A `shifted` run meets other times and other serial ids."""
        stack = self._stack
        try:
            self._watcher.first_acts.clear()
            stack._page_size = page_size
            stack.cold_start()
            if shifted:
                stack.advance(_LATER)
                for database in stack._wire.databases.values():
                    with database.rows() as held:
                        held.skip_sequence_values(_SKIPPED)
            hits = stack.faults.kill_before(kill_at, where=_is_kill_point).hits if kill_at else []
            answer = stack.fire(self._job, **self._event)
            if answer is None:
                # As Lambda does with an event whose invocation died.
                self._lift_doubts()
                answer = stack.fire(self._job, **self._event)
            stack._settle(after_kill=self._lift_doubts)
            run = stack.run(self._job, answer and answer.run)
            calls = stack.calls[self._start.calls :]
            made = [call for call in calls if not any(call is hit for hit in hits)]
            killed = _moment(calls, hits[0]) if hits else None
            return _Outcome(run, list(self._traces(run, made)), killed, self._has_transaction_in_doubt(run))
        finally:
            stack._page_size = None
            stack.faults.clear()
            self._start.restore()
            if self._reset:
                self._reset()

    def _has_transaction_in_doubt(self, run: Record) -> bool:
        entries = (entry for entry in self._stack.log() if entry.get("origin") == run.origin)
        return any(one.get("kind") == "transaction" and one.state in ("sending", "in_doubt") for one in entries)

    def _lift_doubts(self) -> None:
        """Settles each open claim by what really happened. Left in doubt, it would fail its row and hide the rest."""
        stack, log = self._stack, self._stack._runtime().stores.log
        accepted = {tag: email for email in stack.emails for tag in email.tags.values()}
        for claim in self._open_claims():
            if claim.kind != "email" and (outcome := self._watcher.outcomes.get(claim.claim)):
                log.save(outcome)
            elif claim.key in accepted:
                log.save(claim)
                stack.deliver_ses_event(accepted[claim.key])
            else:
                log.save(replace(claim, state=State.FAILED))

    def _open_claims(self) -> Iterator[Entry]:
        """The claims with no outcome. Until a killed turn is taken over, its journal has some that the log lacks."""
        stack, stores = self._stack, self._stack._runtime().stores
        carried: dict[tuple[str, str], Entry] = {}
        for busy in stack._busy_runs():
            if run := stores.runs.read(busy.job, busy.run):
                carried |= {one.name: one.entry for one, _ in stores.journals.read_unfinished(run).logged.values()}
        stored = [(one.kind, one.key) for one in stack.log() if one.get("state") == "sending"]
        for kind, key in dict.fromkeys([*carried, *stored]):
            entry = stores.log.read(kind, key) or carried[kind, key]
            if kind in ("email", Once.name, HttpWrite.name) and entry.state is State.SENDING:
                yield entry

    def _traces(self, run: Record, calls: list[Call]) -> Iterator[Trace]:
        stack, start = self._stack, self._start
        yield Trace.of("the run", {"status": run.status, "error": (run.error or {}).get("code")}, name=self._job)
        yield Trace.of("the run's", {name: run[name] for name in ("done", "failed", "counts", "result")}, name="totals")
        for failure in run.failures:
            yield Trace.of("failed row", {"uid": failure.uid, "code": failure.code})
        yield from self._rows()
        yield from self._sql_rows()
        for email in stack.emails[start.emails :]:
            whole = asdict(email)
            fields = tuple((name, repr(whole[name])) for name in _EMAIL_FIELDS if whole[name])
            yield Trace("email", "", fields)
        for resource, objects in stack.stripe._objects.by_resource.items():
            for uid, held in objects.items():
                known = uid in start.stripe_objects.get(resource, {})
                yield Trace.of(f"Stripe {held.object}", held, name=uid if known else "")
        for (bucket, key), content in start.files_now().items():
            if (bucket, key) in start.files:
                yield Trace.of("file", {"content": content}, name=f"s3://{bucket}/{key}")
            else:
                yield Trace.of("new file", {"bucket": bucket, "key": key, "content": content})
        for call in calls:
            is_own = call.service == "sesv2" or call.params.get("QueueUrl") == stack._queue.url
            # The event of a run's end is sent at least once, by design.
            is_own |= call.operation == "PutEvents" and call.params["Entries"][0].get("Source") == "eachturn"
            if call.service in ("http", "once"):
                if call.claimed:
                    yield Trace.of(_in_words(call) or "", _without_boundary(call.params))
            elif call.operation.startswith(_MESSAGES) and not is_own:
                yield Trace.of(f"{call.service} {call.operation}", call.params)
        if self._observe:
            yield Trace.of("what", self._observe(), name="observe() returns")

    def _rows(self) -> Iterator[Trace]:
        for name, items in self._start.tables_now().items():
            table = self._stack._wire.table_names.get(name, name)
            if table in _OWN_TABLES:
                continue
            for key, item in items.items():
                known = key in self._start.tables.get(name, {})
                yield Trace.of(
                    f"{table} row" if known else f"new {table} row",
                    codec.from_item(item),
                    name="/".join(str(value) for _, value in key) if known else "",
                )

    def _sql_rows(self) -> Iterator[Trace]:
        for table, rows in self._start.sql_rows_now().items():
            known = {key for key, _ in self._start.sql_rows.get(table, ())}
            for key, row in rows:
                yield Trace.of(f"{table} row", row, name=key) if key in known else Trace.of(f"new {table} row", row)


def _is_kill_point(call: Call) -> bool:
    """Whether to kill before this call. A claimed call is skipped: a kill before its claim has the same result."""
    return is_effect(call) and not call.claimed and (call.service, call.operation) != ("sesv2", "SendEmail")


def _without_boundary(params: Mapping[str, Any]) -> dict[str, Any]:
    """Removes the random boundary of a multipart form, which would make the whole body count as generated."""
    return {name: re.sub(r"(?m)^--[0-9a-f]{32}", "--", value) for name, value in params.items()}


def _diverged(run: Record) -> dict[tuple[str, str], str]:
    """The first sentence of the message of each row that failed with ROW_DIVERGED."""
    failures = (failure for failure in run.failures if failure.code == RowDiverged.code)
    return {(failure.step, failure.uid): failure.message.partition(". ")[0] for failure in failures}


def _moment(calls: list[Call], hit: Call) -> str:
    if said := _in_words(hit):
        return f"before {said}"
    earlier = list(itertools.takewhile(lambda call: call is not hit, calls))
    said = next(filter(None, map(_in_words, reversed(earlier))), None)
    return f"after {said}" if said else "before the job's first effect"


def _in_words(call: Call) -> str | None:
    """Describes a call for the report. Returns None for a read, and for eachturn's own bookkeeping."""
    tables = ", ".join(table for table in call.tables if table not in _OWN_TABLES)
    if not is_effect(call) or (call.tables and not tables) or (call.service == "sqs" and not call.uid):
        return None
    if call.service == "postgres":
        tables = f"the database {call.params['database']}"
    what = f"a write to {tables}" if tables else "an email" if call.service == "sesv2" else None
    return f"{what or f'{call.service} {call.operation}'}, {f'for row {call.uid}' if call.uid else 'outside any row'}"


def _listed(lines: list[str]) -> str:
    return "\n".join(f"  {line}" for line in lines[:_SHOWN])


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences logs and prints, which would bury the report."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
