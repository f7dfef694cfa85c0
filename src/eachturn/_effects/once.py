"""`sdk.once`: any function as an effect."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from eachturn._effects.effect import Effect, Verdict
from eachturn._effects.keys import call_key, chosen_call_key
from eachturn._effects.protocol import made_call
from eachturn._engine.job_errors import explain, raised_by_job, refuse_deferred
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import cut
from eachturn._model.encoding.objects import parts_of
from eachturn._model.encoding.sets import with_sorted_sets
from eachturn._model.encoding.values import pack, pack_without_secrets, unpack
from eachturn._model.entries import Entry, State
from eachturn._model.journal import Act, named_once
from eachturn._model.limits import MARK_RESULT_BYTES, NAME_BYTES
from eachturn._store.runtime import Runtime
from eachturn.errors import InvalidValue, NotMade, SetupError, Signal, TimeUp

Errors = type[BaseException] | tuple[type[BaseException], ...]

# A request that timed out may still be on its way, so `check` is asked only after this long.
_SETTLING_TIME = timedelta(seconds=10)
_MOST_CALLS_WITH_CHECK = 2
_UNSET = object()


class Once(Effect):
    name = "once"
    service = "sdk.once"
    noun = "call"
    try_list = "calls"
    unsettled_list = "unsettled_calls"
    advice = "A call of sdk.once that is in doubt may have been made, and is not made again"

    def __init__(
        self,
        scope: RowScope,
        name: str,
        fn: Callable[..., Any],
        *,
        key: object,
        idempotent: bool,
        repeatable: bool,
        not_made: Errors,
        check: Callable[[], Any] | None,
    ) -> None:
        _check_arguments(name, fn, not_made, check)
        super().__init__(scope, name, key)
        self.token_window = math.inf if idempotent else None
        self.guarded = not repeatable
        self.fn = fn
        self._key = key
        self._not_made = (NotMade, *(not_made if isinstance(not_made, tuple) else [not_made]))
        self._check = check
        self._calls = 0
        self._dry: Any = None
        self._result: Any = _UNSET
        self._raised: BaseException | None = None

    @property
    def callee(self) -> str:
        return self.label

    @staticmethod
    def settled(runtime: Runtime, entry: Entry, *, happened: bool, service_id: str | None) -> Entry:
        if happened:
            return replace(entry, state=State.SENT, answer=pack(service_id))
        return replace(entry, state=State.FAILED, followed=False)

    def act(self) -> Act:
        scope, name = self.scope, self.label
        if self.chosen is not None:
            return self._act(chosen_call_key(self.name, name, self.chosen), name, what=f"sdk.once({name!r})")
        key = self._unused(partial(call_key, scope, self.name, name))
        return self._act(key, name, series=(named_once(name),), what=f"sdk.once({name!r})")

    def shown(self) -> dict[str, Any]:
        return {"name": self.label, "key": self._key}

    def run(self, dry: Any) -> Any:
        scope, self._dry = self.scope, dry
        try:
            entry = made_call(self)
        except Exception as error:
            raise error from self._raised
        finally:
            # The outcome is stored, so the row's time limit or the job's own mistake can now take its course.
            if isinstance(self._raised, TimeUp | SetupError):
                raise self._raised
        if entry.state is State.FAILED:
            raise NotMade(entry.error or f"{self.label} was not made.", code=entry.answer) from self._raised
        if scope.turn.info.is_dry and entry.answer is None:
            return dry
        if self._result is not _UNSET:
            return self._result
        if (entry.origin, entry.row) == (scope.turn.info.origin, scope.logged_uid) and self._is_first_use(entry):
            scope.count(entry.counts)
        with suppress(ValueError):
            if entry.answer is not None:
                return unpack(entry.answer)
        return _NotKept(self.label)

    def _is_first_use(self, entry: Entry) -> bool:
        return all(act.key != entry.key for act in self.scope.history.met[:-1])

    def is_busy(self, found: Entry) -> bool:
        is_settling = found.unsettled and self.scope.runtime.now() - found.at < _SETTLING_TIME
        return super().is_busy(found) or (self._check is not None and is_settling)

    def may_ask_again(self, claim: Entry) -> bool:
        return self._check is not None or super().may_ask_again(claim)

    def prepare(self) -> None:
        if self._check and self._calls:
            self.scope.wait_until(self.scope.control.clock() + _SETTLING_TIME.total_seconds())

    def call(self, claim: Entry) -> Verdict:
        scope, counted, transport = self.scope, self.scope.counts or {}, self.scope.runtime.transport
        if claim.asked_at and self._check:
            try:
                found = self._as_job(claim, partial(transport.check_once, self._check))
                if not (found or found is None or found is False):
                    raise SetupError(
                        f"The check of sdk.once({self.label!r}) returned {found!r:.40}, which could mean either. "
                        "Return None if the call did not happen, and True or its result if it did."
                    )
            except BaseException as error:
                return self._judge(claim, error, may_be_made=True)
            if found:
                return Verdict(self._with_result(claim, found))
            claim = replace(claim, asked_at=None)
            if self._calls >= _MOST_CALLS_WITH_CHECK:
                return replace(self._judge(claim, self._raised or NotMade(), may_be_made=False), unanswered=True)
        self._calls += 1
        arguments = () if self.token_window is None else (claim.token or self.token(claim),)
        try:
            result = self._as_job(
                claim, lambda: transport.call_once(self.label, partial(self.fn, *arguments), self._dry)
            )
        except BaseException as error:
            return self._judge(claim, error, may_be_made=not self._says_not_made(error))
        counts = scope.counted_since(counted)
        try:
            return Verdict(
                replace(self._with_result(claim, refuse_deferred(result, "The function of once")), counts=counts)
            )
        except SetupError as error:
            return self._judge(claim, error, may_be_made=False)

    def _as_job(self, claim: Entry, fn: Callable[[], Any]) -> Any:
        """Runs the job's code under the row's time limit. What it reads is set apart, since a replay skips it."""
        scope, listed_row = self.scope, self.scope.listed_row
        try:
            with scope.history.inside(claim.key), scope.calling(self.label), scope.unshielded():
                return fn()
        finally:
            scope.listed_row = listed_row

    def _says_not_made(self, error: BaseException) -> bool:
        cause = error.__cause__ or error.__context__ if isinstance(error, Signal) else None
        return not isinstance(error, TimeUp) and any(isinstance(one, self._not_made) for one in (error, cause))

    def _judge(self, claim: Entry, error: BaseException, *, may_be_made: bool) -> Verdict:
        if not raised_by_job(error):
            raise error
        self._raised = error
        code, message = explain(error)
        said = message if isinstance(error, NotMade) else f"{type(error).__name__}: {message}"
        if not may_be_made:
            own_code = cut(code, NAME_BYTES) if isinstance(error, NotMade) else None
            verdict = Verdict(self.refused(claim, said, answer=own_code))
        else:
            # The time before a check counts from here.
            verdict = self.unanswered(replace(claim, at=self.scope.runtime.now()) if self._check else claim, said)
        if isinstance(error, Signal | SetupError):
            trouble = error if isinstance(error, Signal) and not isinstance(error, TimeUp) else None
            return replace(verdict, tries=1, trouble=trouble)
        return verdict

    def _with_result(self, claim: Entry, result: Any) -> Entry:
        self._result, self._raised = with_sorted_sets(result), None
        try:
            kept = pack_without_secrets(result, parts=parts_of)
            if len(kept) > MARK_RESULT_BYTES:
                raise ValueError(f"it takes more than {MARK_RESULT_BYTES:,} bytes")
        except (ValueError, RecursionError) as error:
            self.scope.turn.warn(
                f"The result of sdk.once({self.label!r}) is not stored: {error}. A row that runs again and uses it "
                "will fail. Return an id or a small dict."
            )
            return self.made(claim)
        return self.made(claim, answer=kept)


class _NotKept:
    """Stands for a result that could not be stored. Most jobs never look at it, so only using it fails the row."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise InvalidValue(
            f"sdk.once({self._name!r}) was made earlier, and its result could not be stored. Finish the row without "
            "it. In future, have the function return an id or a small dict."
        )

    __getattr__ = __getitem__ = __iter__ = __bool__ = __str__ = _refuse


def _check_arguments(name: object, fn: object, not_made: object, check: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= NAME_BYTES or not name.isprintable():
        # A name may be built from a row's value, as in f"sms:{phone}".
        error = InvalidValue if isinstance(name, str) else SetupError
        raise error(f"sdk.once was given the name {name!r:.80}. Give a short, fixed one, such as 'sms'.")
    if not callable(fn) or not (check is None or callable(check)):
        raise SetupError(
            f"sdk.once({name!r}) was given a value in place of a function, so the call may have been made already, "
            "unprotected. Put `lambda:` before it."
        )
    errors = not_made if isinstance(not_made, tuple) else (not_made,)
    if not all(isinstance(one, type) and issubclass(one, BaseException) for one in errors):
        raise SetupError(f"not_made is {not_made!r:.80}. Give an exception's class, or a tuple of them.")
