"""What eachturn raises, and what a job raises to steer its turn."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from types import MappingProxyType
from typing import Any, NamedTuple

# Controls, the marks that reorder text, line and paragraph separators, and lone surrogates.
_STEERING = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NAME = re.compile(r"[^\x00-\x1f\ud800-\udfff]{1,200}")


class EachturnError(Exception):
    """The base of eachturn's errors. `code` is what a run records."""

    code = "JOB_ERROR"

    def __init__(self, message: str, *, code: str | None = None) -> None:
        super().__init__(message)
        if code is not None:
            self.code = code


class Refusal(NamedTuple):
    """Why an event was refused. `code`, `choices` and `faults` are for programs, and the rest for people.

    `remedy` is separate only if it mentions an event's fields, so that the command line can replace it with its own.
    """

    code: str
    reason: str
    remedy: str = ""
    choices: tuple[str, ...] = ()
    # For BAD_PARAMS: each parameter at fault, such as "period.start", with what is wrong with it.
    faults: tuple[tuple[str, str], ...] = ()


class BadEvent(EachturnError):
    """An event that cannot be carried out. Nothing was changed, and `refusal` says why."""

    code = "BAD_EVENT"

    def __init__(self, message: str, *, code: str | None = None, refusal: Refusal | None = None) -> None:
        super().__init__(message, code=code)
        self.refusal = refusal or Refusal(self.code, message)


def refusal(code: str, reason: str, remedy: str = "", choices: Iterable[str] = ()) -> BadEvent:
    return BadEvent(f"{reason} {remedy}".rstrip(), refusal=Refusal(code, reason, remedy, tuple(choices)))


def suggestion(name: str, choices: Iterable[str], spell: str = "{}") -> str:
    """Returns " Did you mean x?" for the choice closest to `name`, or an empty string if none is close."""
    return "".join(f" Did you mean {spell.format(match)}?" for match in get_close_matches(name, list(choices), n=1))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def inert(value: object) -> str:
    """The value as one line of text, with each character that could control a terminal written as an escape."""
    return _STEERING.sub(lambda found: found[0].encode("unicode_escape").decode(), str(value))


def check_names(**names: object) -> None:
    """Raises `Refused` for a name that could not be part of a table's key. Any name but `job` may be None."""
    for what, name in names.items():
        if not (name is None and what != "job") and not (isinstance(name, str) and _NAME.fullmatch(name)):
            thing = "an organisation" if what == "org" else f"a {what}"
            remedy = "Give one line of text, of up to 200 characters."
            raise Refused(f"{name!r:.80} cannot name {thing}.", remedy, code="BAD_NAME")


class SetupError(EachturnError):
    """A mistake in the job or its settings. It fails the turn, never a row."""

    code = "JOB_SETUP"


class InvalidCursor(SetupError):
    """A cursor or position that cannot be stored."""

    code = "JOB_INVALID_CURSOR"


class StepChanged(SetupError):
    """The handler no longer matches the steps that its run has recorded."""

    code = "JOB_STEP_CHANGED"


class NewerFormat(SetupError):
    """A record that a later release wrote. It is left as it is."""

    code = "NEWER_FORMAT"


class JournalDamaged(SetupError):
    """A run's journal cannot be read, so nothing says which calls its last turn made."""

    code = "JOURNAL_DAMAGED"

    def __init__(self) -> None:
        super().__init__(
            "Part of this run's journal has been changed or deleted in the log table, so calls of its last turn may be "
            "unrecorded. Check its latest rows by hand, then cancel it and start a new run."
        )


def remedy_for(error: BaseException, otherwise: str) -> str:
    """The remedy for a failed call to AWS: `eachturn sync` if IAM denied it, and `otherwise` for any other failure."""
    if "AccessDenied" in str(error):
        return "The function's role lacks a grant for this. Run `eachturn sync`, and deploy."
    return otherwise


class StoreUnavailable(EachturnError):
    """One of eachturn's own tables could not be read or written. It fails the turn, never a row."""

    code = "LOG_UNAVAILABLE"

    def __init__(self, error: BaseException) -> None:
        remedy = remedy_for(error, "Check that RunsTable and LogTable exist, and that the function can reach DynamoDB.")
        super().__init__(f"eachturn could not use its own tables: {error}. {remedy}")
        self.cause = getattr(error, "cause", None) or error


class InvalidValue(EachturnError):
    """A key or value that cannot be stored."""

    code = "INVALID_VALUE"


class ConditionFailed(EachturnError):
    """A write found its primary key in use, its row missing or its `where` unmet. Nothing was written."""

    code = "CONDITION_FAILED"


class OutOfReach(EachturnError):
    """The job asked for something that belongs to another organisation, or changed a `fixed` column."""

    code = "OUT_OF_REACH"


class InvalidTransaction(EachturnError):
    """A transaction that cannot be made, such as one that writes to two databases. Nothing was written."""

    code = "TRANSACTION_INVALID"


class InvalidEmail(EachturnError):
    """An email that was not sent, because of its addresses or content."""

    code = "EMAIL_INVALID"


class EmailInDoubt(EachturnError):
    """An email that SES may have accepted. It is not sent again."""

    code = "EMAIL_IN_DOUBT"


class StripeInDoubt(EachturnError):
    """A Stripe write went unanswered, and Stripe may since have forgotten its idempotency key."""

    code = "STRIPE_IN_DOUBT"


class StripeMismatch(EachturnError):
    """A Stripe write that was repeated with different parameters."""

    code = "STRIPE_MISMATCH"


class EffectInDoubt(EachturnError):
    """A call of `sdk.once` or `sdk.http` that may have taken effect. It is not made again."""

    code = "EFFECT_IN_DOUBT"


class NotMade(EachturnError):
    """A call that certainly had no effect, so a retry may make it. The function given to `sdk.once` can raise it."""

    code = "NOT_MADE"

    def __init__(self, message: object = "The call was not made.", *, code: str | None = None) -> None:
        super().__init__(str(message), code=code)


class RowDiverged(EachturnError):
    """A row that ran again did not do what it did the first time. It makes nothing more."""

    code = "ROW_DIVERGED"


class RowUnfinished(EachturnError):
    """An earlier run paid for this row, or may have, and did not finish it."""

    code = "ROW_UNFINISHED"


class RequestError(EachturnError):
    """The base of what `Client` raises. [`code`](codes.md) is for programs, and `reason` and `remedy` for people."""

    def __init__(self, reason: str, remedy: str = "", *, code: str | None = None) -> None:
        super().__init__(f"{reason} {remedy}".rstrip(), code=code)
        self.reason = reason
        self.remedy = remedy


class Refused(RequestError):
    """A request that cannot be carried out. Nothing was changed. `choices` are the values that would do, if any."""

    def __init__(self, reason: str, remedy: str = "", *, code: str | None = None, choices: Iterable[str] = ()) -> None:
        super().__init__(reason, remedy, code=code)
        self.choices = tuple(choices)


class NotFound(Refused):
    """No such job, run, schedule or backfill."""


class InvalidParams(Refused):
    """Parameters that the job does not take. `faults` says what is wrong with each, by a name like "period.start".

    A fault of the parameters as a whole, or an unknown name, is under "".
    """

    faults: Mapping[str, str] = MappingProxyType({})


class NoAnswer(RequestError):
    """There are no credentials or no permission, or AWS or the function did not answer.

    `in_doubt` says that a change may have taken effect all the same. If Lambda throttles the function, the client first
    sends the request again for up to a minute.
    """

    def __init__(self, reason: str, remedy: str = "", *, code: str | None = None, in_doubt: bool = False) -> None:
        super().__init__(reason, remedy, code=code)
        self.in_doubt = in_doubt


class StillRunning(RequestError):
    """`Client.wait` ran out of time. `report` is the run as it then stood."""

    code = "STILL_RUNNING"

    def __init__(self, reason: str, remedy: str = "", *, report: Any = None) -> None:
        super().__init__(reason, remedy)
        self.report = report


class ProcessEnded(BaseException):
    """Simulates the death of the process, in the test harness. Nothing catches it."""


class Signal(BaseException):
    """Ends a row or a turn. Not an `Exception`, so that neither `except Exception` nor botocore's retries catch it."""


class FailTurn(Signal):
    """Fails the turn without failing the row in flight, which runs again at the next attempt."""

    def __init__(self, message: object = "The job failed its turn.", *, code: str = "JOB_TURN_FAILED") -> None:
        super().__init__(message)
        self.code = code


class Hold(Signal):
    """Holds the run for `seconds` without using up an attempt. The row in flight runs again afterwards."""

    def __init__(self, seconds: float, reason: str = "The job asked to wait.", *, code: str = "JOB_HELD") -> None:
        if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
            raise SetupError(f"Hold was given {seconds!r}. Give it a number of seconds, such as Hold(300).")
        super().__init__(reason)
        self.seconds = seconds
        self.code = code


class Interrupted(Signal):
    """Ends the turn without a failure. The row in flight runs again in the next one."""


class TurnEnd(Signal):
    """A loop has more rows, for a turn that starts in `delay` seconds."""

    def __init__(self, delay: float = 0) -> None:
        super().__init__("The turn is over and the next one carries on. Let this pass: use `except Exception`.")
        self.delay = delay


class AwaitLanes(TurnEnd):
    """Ends the turn so that lanes can do the loop."""


class LaneEnd(TurnEnd):
    """Ends a lane's turn when its step is finished. The parent runs the rest of the handler."""


class StopRun(FailTurn):
    """Stops the run at once, for a failure that another attempt would not cure."""


class LeaseLost(FailTurn):
    """Another turn has taken over the run, so this one must do nothing more."""

    def __init__(self) -> None:
        super().__init__("Another turn has taken over the run.", code="JOB_LEASE_LOST")


class Vanish(Signal):
    """Ends a turn as a crash would, with nothing reported, to prove that the sweep recovers it."""


class PassOver(Signal):
    """Another writer has deleted the row, or taken it out of its loop's filter, before it made any call."""

    def __init__(self, reason: str) -> None:
        super().__init__("The row is passed over. Let this pass: use `except Exception`.")
        self.reason = reason


class TimeUp(Signal):
    """A row has passed its time limit."""
