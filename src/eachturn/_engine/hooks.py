"""Calls the App's hooks for failures and spans. No hook can change a run, and none is given an error's text unasked."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType, TracebackType
from typing import Any

from eachturn._engine.job_errors import explain, frames, raised_by_job
from eachturn._engine.scope import RowScope, TurnScope
from eachturn._model.app import App, FailureReport, HookPlace
from eachturn.errors import Signal, TimeUp

CallRow = Callable[[Callable[[Any], Any], RowScope, Any], BaseException | None]


class Hooks:
    """One turn's hooks. A try never sets `app`, and so calls none."""

    app = App()
    _turn_error: Exception | None = None

    def row_failed(self, scope: RowScope, uid: str, code: str, raised: BaseException) -> None:
        if hook := self.app.on_row_failed:
            with _logged(scope.turn, "on_row_failed"):
                place = _place(scope.turn, scope, uid)
                hook(FailureReport(place=place, code=code, error=_bare(raised, code), raised=raised))

    def turn_failed(self, turn: TurnScope, code: str, raised: BaseException) -> None:
        with _logged(turn, "on_turn_failed"):
            self._turn_error = _bare(raised, code)
            if hook := self.app.on_turn_failed:
                hook(FailureReport(place=_place(turn), code=code, error=_bare(raised, code), raised=raised))

    @contextmanager
    def turn_span(self, turn: TurnScope) -> Iterator[None]:
        span = _Span(turn, "around_turn", self.app.around_turn)
        try:
            yield
        finally:
            span.end(self._turn_error)

    def in_row_span(self, call_row: CallRow) -> CallRow:
        """Wraps `call_row` in `around_row`. Without that hook it is returned as it is, so that a row costs no more."""
        if (hook := self.app.around_row) is None:
            return call_row

        def call(fn: Callable[[Any], Any], scope: RowScope, value: Any) -> BaseException | None:
            span = _Span(scope.turn, "around_row", hook, scope)
            raised = call_row(fn, scope, value)
            # A signal only says that the turn is over.
            is_error = not isinstance(raised, Signal) or isinstance(raised, TimeUp)
            span.end(_bare(raised, explain(raised)[0]) if raised is not None and is_error else None)
            return raised

        return call


class _Span:
    """Enters and exits a hook's context apart from the job's code, so that it cannot swallow or replace an error."""

    def __init__(
        self,
        turn: TurnScope,
        name: str,
        hook: Callable[[HookPlace], AbstractContextManager[object]] | None,
        row: RowScope | None = None,
    ) -> None:
        self._turn, self._name = turn, name
        self._entered: AbstractContextManager[object] | None = None
        if hook:
            with _logged(turn, name):
                context = hook(_place(turn, row))
                context.__enter__()
                self._entered = context

    def end(self, error: Exception | None) -> None:
        if self._entered is not None:
            with _logged(self._turn, self._name):
                kind, stack = (type(error), error.__traceback__) if error else (None, None)
                self._entered.__exit__(kind, error, stack)


@contextmanager
def _logged(turn: TurnScope, hook: str) -> Iterator[None]:
    """Logs what a hook raises, and goes on."""
    try:
        yield
    except BaseException as error:
        if not raised_by_job(error):
            raise
        facts = {"job": turn.info.job, "run": turn.info.run, "hook": hook, "code": type(error).__name__}
        turn.runtime.log.warning("hook.failed", extra=facts | {"at": frames(error)})


def _place(turn: TurnScope, row: RowScope | None = None, uid: str | None = None) -> HookPlace:
    info = turn.info
    step, uid = (row.step.name, uid or row.logged_uid) if row and row.step else (None, None)
    return HookPlace(job=info.job, run=str(info.run), turn=info.turn, org=info.org, step=step, row=uid)


def _bare(raised: BaseException, code: str) -> Exception:
    """Copies an error's type name and stack. Reporting tools would send its message, causes and frames' variables."""
    kind = type(type(raised).__name__, (Exception,), {"__module__": type(raised).__module__})
    stack = None
    for frame, line in reversed(list(traceback.walk_tb(raised.__traceback__))):
        real, names = frame.f_code, {"__name__": frame.f_globals.get("__name__")}
        body = _no_variables.__code__.replace(
            co_filename=real.co_filename, co_name=real.co_name, co_firstlineno=line or 1
        )
        # A generator that has not started gives a frame with no variables and no caller.
        stack = TracebackType(stack, FunctionType(body, names)().gi_frame, -1, line or 1)
    error: Exception = kind(code)
    return error.with_traceback(stack)


def _no_variables() -> Iterator[None]:
    yield
