"""Reading a stored tape back, and deciding how much of it a new call of the function is bound by."""

from __future__ import annotations

from msgspec.structs import replace

from eachturn._engine.tape import parse
from eachturn._model.journal import START, WRITE, Act, Read, Result, Start, StoredRow
from eachturn._store.runtime import Runtime

Events = list[Read | Act]


def load(runtime: Runtime, stored: StoredRow) -> tuple[Start | None, Events]:
    """Returns a row's events up to the last act that it made, or may have. What came after that is done again."""
    parsed = parse(runtime.stores.journals.lines(stored.tape))
    events = [event for event in parsed if not isinstance(event, Start)]
    while events and not _binds(runtime, events[-1]):
        events.pop()
    return next((event for event in parsed if isinstance(event, Start)), None), events


def _binds(runtime: Runtime, event: Read | Act) -> bool:
    if isinstance(event, Read):
        return False
    if event.earlier or event.result is not None or event.kind == WRITE:
        return event.earlier or event.may_be_made
    entry = runtime.stores.log.read(event.kind, event.key)
    return entry is not None and (entry.made or entry.unsettled)


def by_identity(events: Events) -> Events:
    """Makes the acts known by their identity, and not by their place."""
    acts = [event for event in events if isinstance(event, Act)]
    met = {act.key for act in acts if not act.earlier}
    kept = [act for act in acts if not act.earlier] + [act for act in acts if act.earlier and act.key not in met]
    return [*(event for event in events if isinstance(event, Read)), *(replace(act, earlier=True) for act in kept)]


def without_reads(events: Events) -> Events:
    return [event for event in events if isinstance(event, Act) or event.generated]


def after_completed_turn(events: Events, *, is_retry: bool) -> Events:
    """Keeps what the code outside the loops must not repeat, once a turn has passed it and ended well.

    Its reads are made again in each turn. In a retry, an email is known again even if it now quotes other totals.
    A job's start always is, whatever its parameters.
    """
    events = by_identity(events)
    acts = [event for event in events if isinstance(event, Act) and _is_carried(event, is_retry=is_retry)]
    kept: Events = [event for event in events if isinstance(event, Read) and event.generated == "exact" and acts]
    for act in acts:
        act = replace(
            act, changes=(), carried=True, result=Result.DUPLICATE if act.result is Result.MADE else act.result
        )
        is_loose = act.kind == START or (is_retry and act.kind != WRITE)
        kept.append(act if is_loose else replace(act, outline="", context="", resembles=()))
    return kept


def _is_carried(act: Act, *, is_retry: bool) -> bool:
    if act.kind != WRITE:
        return act.may_be_made
    # After a loop, a retry's writes may hold its own totals, which are yet to be written.
    return act.may_be_made and not (act.marks or act.plain or act.refuses_itself or (is_retry and act.loops))
