"""Erases the old values that a failed row keeps for its retry, once the row is done or dismissed."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from eachturn._engine.tape import as_stored
from eachturn._model.children import retry_prefix
from eachturn._model.entries import StoredFailure
from eachturn._model.journal import Act, Read
from eachturn._model.run import Run
from eachturn._store import failures
from eachturn._store.runtime import Runtime
from eachturn.errors import JournalDamaged


def erase_old_values(runtime: Runtime, run: Run) -> None:
    """Erases them in every run of the firing. `run` has finished, and lists the rows that are still failed.

    A retry lists again each row that stays failed, so no earlier run's list is needed. It is safe to repeat.
    """
    if run.expires_at <= runtime.now():
        return
    store, still_open = runtime.stores.runs, [row for row in failures.every(runtime, run) if not row.dismissed]
    open_rows = {(row.failure.step, row.row) for row in still_open}
    # The copies of a row in several lists share the parts of its history.
    needed = {part for row in still_open if row.journal for part in row.journal.tape.parts}
    first = store.read(run.job, run.first_run) if run.parent else run
    for one in filter(None, [first, *store.starting_with(run.job, retry_prefix(run))]):
        if one.run < run.run:
            _erase_in(runtime, one, lambda row: True, needed)
        elif one.run == run.run:
            _erase_in(runtime, one, lambda row: row.dismissed, needed)
        else:
            # A later retry was cancelled, and may yet be resumed.
            _erase_in(runtime, one, lambda row: (row.failure.step, row.row) not in open_rows, needed)


def _erase_in(runtime: Runtime, run: Run, is_closed: Callable[[StoredFailure], bool], needed: set[str]) -> None:
    log, journals = runtime.stores.log, runtime.stores.journals

    def erased(row: StoredFailure) -> StoredFailure:
        if not (row.journal and is_closed(row) and _has_old_values(runtime, row)):
            return row
        # The parts go first, since nothing leads to them once the batch is rewritten.
        log.write_batch([journals.part_removal(part) for part in row.journal.tape.parts if part not in needed])
        return replace(row, journal=None, history_erased=True)

    for holder in failures.holders(runtime, run):
        batches = log.first_failures(holder.run_uid, holder.failure_batches) if holder.failure_batches else ()
        for number in [n for n, batch in enumerate(batches) if any(r.journal and is_closed(r) for r in batch.rows)]:
            failures.rewrite(runtime, holder, number, erased)
        # A journal that cannot be read is deleted whole in its time, and must not hold up the run's followers.
        with suppress(JournalDamaged):
            for put in journals.failed_rows_erasure(holder):
                log.write([put])


def _has_old_values(runtime: Runtime, row: StoredFailure) -> bool:
    try:
        start, events = as_stored(runtime, row.journal) if row.journal else (None, [])
    except JournalDamaged:
        # Its parts are gone: an erasure was cut short, or has reached another copy.
        return True
    if start and start.value:
        return True
    changes = (change for event in events if isinstance(event, Act) for change in event.changes)
    return any(one.before != "{}" for one in changes) or any(isinstance(one, Read) and one.value for one in events)
