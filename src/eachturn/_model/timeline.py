"""A run's timeline: its changes of status, and who asked for them. It is stored in the field `history`."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from msgspec.structs import replace

from eachturn._model.encoding.codec import cut
from eachturn._model.run import Happening, Run, Status

MAX_HISTORY = 30
_FIRST_KEPT = 5
_NOTE_BYTES = 200
_NOTED = frozenset({Status.PAUSED, Status.STOPPED, Status.CANCELLED, Status.COMPLETED, Status.PARTIAL, Status.SKIPPED})


def with_happening(run: Run, what: str, now: datetime, *, note: str | None = None, **facts: Any) -> Run:
    """Adds an entry. A hold or a failure that repeats with the same code is one entry, with a count."""
    facts = {name: value and cut(value, _NOTE_BYTES // 2) for name, value in facts.items()}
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
    if before.status is Status.RUNNING and run.error and run.error is not before.error:
        what, error = "held" if run.held_since and run.status is not Status.STOPPED else "turn failed", run.error
        facts = {"code": error.code, "where": run.error_at if what != "held" else None, "request_id": run.request_id}
        run = with_happening(run, what, now, note=error.message, **facts)
    if run.status is not before.status and run.status in _NOTED and not is_explained:
        run = with_happening(run, run.status, now, code=run.error and run.error.code)
    return run


def with_options(what: str, **options: bool | str | None) -> str:
    """Words an entry with the options that were set, as in "resumed with force and changed=same"."""
    given = [name if value is True else f"{name}={value}" for name, value in options.items() if value]
    return f"{what} with {' and '.join(given)}" if given else what
