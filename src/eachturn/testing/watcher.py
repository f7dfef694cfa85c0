"""The observer of `assert_crash_safe`. It notes what replayed rows do differently, and which variables rows change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from eachturn._api.iterable import IterableJob
from eachturn._effects.email.send import EmailSend
from eachturn._effects.http.writes import HttpWrite
from eachturn._effects.once import Once
from eachturn._effects.stripe.writes import StripeWrite
from eachturn._engine.scope import RowScope
from eachturn._model.entries import Entry
from eachturn._store.runtime import ActPlace, Observer
from eachturn._tables.batch import WriteBatch
from eachturn.testing.snapshot import Trace, changed_fields


def variables_of(fn: object) -> dict[str, str]:
    """Returns the present value of each variable as text, by its name.

    They are the function's closure and defaults, its object's attributes, and the same of the functions among those.
    """
    return {name: _as_text(value) for name, value in _reached(fn, set()) if not _is_eachturns(type(value))}


def _reached(fn: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    if id(fn) in seen:
        return
    seen.add(id(fn))
    for name, value in _held_by(fn):
        if isinstance(value, FunctionType | MethodType | partial):
            yield from _reached(value, seen)
        elif not _is_eachturns(fn):
            yield name, value


def _held_by(fn: object) -> Iterator[tuple[str, object]]:
    if isinstance(fn, partial):
        yield "", fn.func
        names = fn.func.__code__.co_varnames if isinstance(fn.func, FunctionType) else ()
        yield from (*zip(names, fn.args, strict=False), *fn.keywords.items())
    elif isinstance(fn, MethodType):
        yield "", fn.__func__
        yield from _attributes(fn.__self__)
    elif isinstance(fn, FunctionType):
        code = fn.__code__
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            # A variable that has not been assigned yet has an empty cell.
            with suppress(ValueError):
                yield name, cell.cell_contents
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(fn.__defaults__ or ()), strict=False)
        yield from (fn.__kwdefaults__ or {}).items()
    else:
        yield from _attributes(fn)


def _attributes(instance: object) -> Iterator[tuple[str, object]]:
    """Leaves out what eachturn itself sets on an `IterableJob`."""
    own = IterableJob.__annotations__ if isinstance(instance, IterableJob) else {}
    return ((f"self.{name}", value) for name, value in getattr(instance, "__dict__", {}).items() if name not in own)


def _is_eachturns(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "eachturn"


def _as_text(value: object) -> str:
    try:
        return repr(getattr(value, "__dict__", value) if type(value).__repr__ is object.__repr__ else value)
    except Exception:
        # The job's own `__repr__` has failed. That must not fail the job, so this variable goes unnamed.
        return ""


class Watcher(Observer):
    """Compares each act of a replayed row with the act that the row first made at that place."""

    def __init__(self) -> None:
        self.differences: dict[tuple[str, ...], str] = {}
        """One example of each thing that differed."""
        self.outcomes: dict[str, Entry] = {}
        """The outcome of each claimed call that returned, by its claim."""
        self.first_acts: dict[tuple[object, ...], Trace] = {}
        self.changed_variables: set[str] = set()

    def effect_asked(self, effect: object, place: ActPlace) -> None:
        if isinstance(effect, EmailSend | StripeWrite | Once | HttpWrite) and effect.scope.step:
            self._see(effect.scope, effect.scope.step.name, place, _of_effect(effect))

    def writes_asked(self, scope: RowScope, writes: WriteBatch, place: ActPlace) -> None:
        if scope.step and not scope.step.repeatable:
            self._see(scope, scope.step.name, place, _of_writes(writes))

    def sql_asked(self, scope: RowScope, name: str, statement: Any, place: ActPlace) -> None:
        """What a function sends is not compared: it may rightly differ, as by an id that a rollback has used up."""
        if scope.step:
            sent = {"sql": statement.text, "params": statement.values} if statement else {}
            self._see(scope, scope.step.name, place, Trace.of(name, sent))

    def call_answered(self, outcome: Entry) -> None:
        self.outcomes[outcome.claim] = outcome

    @contextmanager
    def page_running(self, fn: Callable[[Any], Any]) -> Iterator[None]:
        before = variables_of(fn)
        try:
            yield
        finally:
            self.changed_variables |= {name for name, value in variables_of(fn).items() if before.get(name) != value}

    def _see(self, scope: RowScope, step: str, at: ActPlace, act: Trace) -> None:
        place = scope.turn.info.run_uid, step, scope.key, at.number
        if at.is_replayed and place in self.first_acts:
            self._compare(f"step {step}, row {scope.uid}", self.first_acts[place], act)
        else:
            self.first_acts[place] = act

    def _compare(self, row: str, was: Trace, now: Trace) -> None:
        if was.kind != now.kind:
            self.differences.setdefault((was.kind, now.kind), f"{row}: it came to {now.kind}, not {was.kind}")
            return
        for path, said in changed_fields(dict(was.fields), dict(now.fields)):
            self.differences.setdefault((now.kind, path), f"{row}: in {now.kind}, {said}")


def _of_effect(effect: EmailSend | StripeWrite | Once | HttpWrite) -> Trace:
    if isinstance(effect, EmailSend):
        return Trace.of("an email", effect.meant.shown() | {"key": effect.key})
    if isinstance(effect, Once | HttpWrite):
        return Trace.of(f"the call {effect.label}", effect.shown())
    return Trace.of(f"Stripe's {effect.request}", effect.request.params)


def _of_writes(batch: WriteBatch) -> Trace:
    writes: list[dict[str, Any]] = [{**write.key, **write.values} for write in batch.writes]
    if len(writes) == 1:
        return Trace.of(f"a write to {batch.writes[0].target.name}", writes[0])
    return Trace.of("a transaction", {"writes": writes})
