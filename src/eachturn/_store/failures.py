"""Stores all of a run's failed rows in the log table, in batches. The run's own record lists only the first 100."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from eachturn._model.children import lane_prefix
from eachturn._model.encoding.codec import size
from eachturn._model.entries import FAILURE, FailedRows, Reference, StoredFailure, log_expiry, term_digest
from eachturn._model.limits import FORMAT
from eachturn._model.run import Run
from eachturn._store.runtime import Runtime
from eachturn.errors import SetupError

_BATCH_BYTES = 100_000
_AT_ONCE = 100


def save(runtime: Runtime, run: Run, batches: int, rows: Sequence[StoredFailure]) -> int:
    """Appends the rows to the run's `batches` stored batches, with their references. Returns the new count."""
    parts: list[list[StoredFailure]] = []
    log, room = runtime.stores.log, 0
    for row in rows:
        if (room := room - size(row)) < 0:
            parts.append([])
            room = _BATCH_BYTES
        parts[-1].append(row)
    for number, part in enumerate(parts, batches):
        stored = FailedRows(seq=run.seq, expires=log_expiry(run.expires_at), rows=part)
        reference = Reference(
            format=FORMAT,
            job=run.job,
            run=run.run,
            org=run.org,
            kind=FAILURE,
            key=str(number),
            at=runtime.now(),
            expires=stored.expires,
        )
        puts = [log.put_failures(run.run_uid, number, stored)]
        terms = [term for row in part if not row.forgotten for term in (term_digest(row.failure.uid), *row.row_terms)]
        puts += runtime.stores.references.puts(reference, terms)
        for first in range(0, len(puts), _AT_ONCE):
            log.write(puts[first : first + _AT_ONCE])
    return batches + len(parts)


def batch(runtime: Runtime, run: Run, number: int) -> list[StoredFailure]:
    stored = runtime.stores.log.failures(run.run_uid, number)
    if stored is None:
        raise _expired(run)
    return stored.rows


def _expired(run: Run) -> SetupError:
    return SetupError(f"The failed rows of run {run.run} have expired from the log table. Start a new run.")


def holders(runtime: Runtime, run: Run) -> list[Run]:
    """The runs whose batches hold this one's failed rows: itself and its lanes."""
    has_lanes = run.lane is None and any(step.lanes > 1 for step in run.steps)
    return [run, *(runtime.stores.runs.starting_with(run.job, lane_prefix(run, every_step=True)) if has_lanes else [])]


def every(runtime: Runtime, run: Run) -> Iterator[StoredFailure]:
    for holder in holders(runtime, run):
        left = holder.failure_batches
        for stored in runtime.stores.log.first_failures(holder.run_uid, left) if left else ():
            left -= 1
            yield from stored.rows
        if left:
            raise _expired(holder)


def rewrite(
    runtime: Runtime, run: Run, number: int, change: Callable[[StoredFailure], StoredFailure]
) -> list[StoredFailure]:
    """Changes each row of one batch, and returns the rows. It keeps their order, on which a retry's cursor depends."""
    log = runtime.stores.log
    while seen := log.failures(run.run_uid, number):
        changed = replace(seen, seq=seen.seq + 1, rows=list(map(change, seen.rows)))
        if changed.rows == seen.rows or not log.write([log.put_failures(run.run_uid, number, changed, seen)]):
            return changed.rows
    return []
