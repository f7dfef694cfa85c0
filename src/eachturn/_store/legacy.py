"""Reading what releases 0.1.0 and 0.2.0 stored, where that differs from what is stored today."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from eachturn._model import journal
from eachturn._model.encoding.codec import digest
from eachturn._model.encoding.values import fingerprint, pack, unpack
from eachturn._model.entries import Entry
from eachturn._model.journal import STRIPE, WRITE, Act, Change, Event, Note, Read, Result, Start, StoredRow
from eachturn._model.limits import FORMAT
from eachturn._model.run import Commits, Happening, Run, Step, run_key
from eachturn._model.starts import firing_key
from eachturn._store.runtime import Runtime

_EVENTS = {
    "started on": "retry_started",
    "resumed": "resumed",
    "dismissed its missed steps": "dismissed_missed_steps",
    "dismissed": "dismissed",
    "released": "released",
}


def run_keyed_by_time(runtime: Runtime, wanted: Run) -> Run | None:
    """The stored run of an organisation's firing, if 0.1.0 made it. That release keyed the run by its time alone."""
    if wanted.org is None or wanted.run != firing_key(wanted.window_start, wanted.org):
        return None
    stored = runtime.stores.runs.read(wanted.job, run_key(wanted.window_start))
    return stored if stored and stored.org == wanted.org else None


def unlisted_runs(runtime: Runtime, job: str, org: str, *, before: str | None, after: str | None) -> Iterator[Run]:
    """An organisation's runs from 0.1.0, newest first. They are searched for, since no item lists them."""
    # They are all older than the first run that took an organisation's lock.
    if (lock := runtime.stores.locks.read(job)) and lock.split_at:
        before = min(before or "~", f"{run_key(lock.split_at)}~")
    if before and after and before <= after:
        return iter(())
    found = runtime.stores.runs.having(job, "org", org, before=before, after=after)
    return (run for run in found if run.lane is None and "@" not in run.run)


def lock_may_omit_runs(run: Run, latest: Sequence[Run], since: datetime) -> bool:
    """Whether runs later than `since` may be missing from `latest`, the runs that the lock of `run` names.

    A lock that 0.1.0 wrote names no runs. It can be trusted once it names two, or one that is not later than `since`.
    """
    return run.lock_name is None and len(latest) < 2 and all(other.created_at > since for other in latest)


def has_unlisted_doubts(run: Run) -> bool:
    """True for a run of 0.1.0, which kept no history, with a row in doubt. Nothing lists it under its job."""
    return not run.history and any(failure.code.endswith("IN_DOUBT") for failure in run.failures)


def event_of(happening: Happening) -> str:
    """The code of a timeline's entry. Release 0.2.0 stored only words, whose beginnings are fixed."""
    if happening.event:
        return happening.event
    what = happening.what
    if what.startswith("settled call"):
        return "settled_as_not_made" if what.endswith("not made") else "settled_as_made"
    return next((event for words, event in _EVENTS.items() if what.startswith(words)), what.replace(" ", "_"))


def runs_without_references(runtime: Runtime, job: str, org: str | None) -> Iterator[Run]:
    """The runs to read in order to find a row's failures from 0.1.0, to which no reference leads: all of the job's."""
    return (run for run in runtime.stores.runs.newest_first(job) if org in (None, run.org))


def stripe_connections(runtime: Runtime, stored: str | None) -> list[str]:
    """The connections that a Stripe entry's call may have used. An entry from 0.1.0 names none, so it could be any."""
    return [stored] if stored else list(runtime.app.stripe)


def history_of(stored: StoredRow, text: str) -> tuple[Start | None, list[Event]]:
    """Converts a history of format 1. Each act's `stretch` is how many loops the handler had passed in that turn."""
    start = None
    events: list[dict[str, Any]] = []
    for line in msgspec.json.Decoder().decode_lines(text):
        if line["type"] == "s":
            start = msgspec.convert(line | {"type": "S"}, Start)
        elif line["type"] == "e":
            next(one for one in reversed(events) if one["type"] == "a").update({"error": None} | line | {"type": "a"})
        else:
            events.append(line)
    converted: list[Event] = []
    # An act that a retry had met is listed twice: as an earlier one, and as it then was.
    met = {one["key"] for one in events if one["type"] == "a" and not one.get("earlier")}
    for number, one in enumerate(events, 1):
        if one["type"] == "a" and not (one.get("earlier") and one["key"] in met):
            converted.append(_act(one, number, stored, is_handlers=start is None))
        elif one.get("generated") == "exact":
            name = {str: "uuid", datetime: "now", tuple: "create"}[type(unpack(one["value"]))]
            stretch = next((later.get("loops", 0) for later in events[number:] if later["type"] == "a"), 0)
            converted.append(Note(name, one["value"], number, stretch, lasts="act"))
        elif one["type"] == "r" and start and not one.get("generated"):
            converted.append(Read(one["name"], number, 0, one.get("value"), one["digest"], path=one.get("path", "")))
    return start, converted


def _act(old: dict[str, Any], number: int, stored: StoredRow, *, is_handlers: bool) -> Act:
    kind, is_keyed = old["kind"], old["to"] == old["key"]
    changes = tuple(_change(one, number) for one in old.get("changes", ()))
    content, detail, series = old["content"], "", []
    if kind in (WRITE, "transaction"):
        content, detail = "", old["content"]
        for change in () if old.get("plain") else changes:
            series += [journal.added_to(change.row, column) for column in change.after]
            if change.action == "create" and not old.get("refuses_itself"):
                series.append(journal.created_in(change.table))
    elif kind == "email":
        content, detail = old.get("outline") or None, "" if is_keyed else old["content"]
    elif kind == "once":
        content, series = "", [] if is_keyed else [journal.named_once(old["to"])]
    elif kind == "http" and is_handlers and not old.get("blocks"):
        # Its content also hashed its place in the handler.
        content = None
    result, outcome = Result(old["result"]) if old.get("result") else None, None
    if kind == WRITE and old.get("error"):
        outcome = pack([*old["error"], None])
    elif result is Result.REFUSED and (kind == WRITE or old.get("error")):
        result = Result.NOT_MADE
    return Act(
        kind,
        old["key"],
        old["to"],
        None,
        content,
        detail,
        tuple(series),
        old.get("context", ""),
        what=old["to"][:80] if kind in (STRIPE, "once") and not is_keyed else f"an act ({kind})",
        number=number,
        stretch=old.get("loops", 0),
        is_call=kind in (STRIPE, "http", "once"),
        keyed=is_keyed,
        guarded=old.get("pays", False),
        guards=tuple((key, holder) for key, holder in old.get("guards", ())),
        blocks=tuple(old.get("blocks", ())),
        marks=tuple(old.get("marks", ())),
        plain=old.get("plain", False) and all(change.action == "update" for change in changes),
        changes=changes,
        result=result,
        outcome=outcome,
        earlier=old.get("earlier", False) or stored.afresh,
        optional=old.get("carried", False) or stored.completed_turn is not None,
    )


def _change(old: dict[str, Any], number: int) -> Change:
    known, after = tuple(old.get("columns", ())), unpack(old.get("after", "{}"))
    digests = dict.fromkeys(old.get("written", ()), journal.UNKNOWN)
    digests |= {name: journal.value_digest(after, name) for name in known}
    where = old["row"], old["action"], old["table"], old["key"]
    return Change(*where, number, old.get("before", "{}"), None if old["action"] == "delete" else known, digests)


def is_marked_item(item: Any, mark: str) -> bool:
    """Whether this is a failed item with no key that 0.2.0 kept by a digest of its `uid` or `id`."""
    found = (item.get("uid") or item.get("id")) if isinstance(item, dict) else None
    return isinstance(found, str | int) and fingerprint(found) == mark


def is_guard_of_block(guard: Entry, block: str) -> bool:
    """Whether 0.2.0 set this guard for a payment in the with_idempotency block with this key. A block now sets none."""
    return guard.claim == digest(["block", block])[:32]


def guarded_calls(guard: Entry) -> list[tuple[str, str]]:
    """The kind and key of each call under a guard. One from 0.2.0 gives a single kind for all of them."""
    prefix = f"{guard.effect_kind}#" if guard.effect_kind else ""
    return [(kind, key) for kind, _, key in (f"{prefix}{one}".partition("#") for one in guard.effects)]


def awaits_on_start(step: Step) -> bool:
    """Whether this is an IterableJob's step that was stored before its on_start ended. A step now begins after that."""
    return step.name.startswith("it-") and not (step.recorded or step.finished or step.ex or step.done or step.failed)


def converted(run: Run) -> Run:
    """Returns a run of format 1 as one of today's, which an earlier release refuses to open."""
    if run.format > 1:
        return run
    return replace(run, format=FORMAT, converted=True, commits=Commits(0, 0, 1) if run.journal else Commits())
