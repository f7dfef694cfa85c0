"""The function's calls to AWS, Stripe and other services, and what a test can make go wrong with them."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypedDict, Unpack

_BATCHES = ("BatchGetItem", "BatchWriteItem")
_READS = ("GET ", "HEAD ", "OPTIONS ", "Get", "BatchGet", "TransactGet", "Query", "Scan", "Describe", "List", "Head")


@dataclass(frozen=True)
class Call:
    """One request on the wire. A request that an SDK retries is a call each time it is sent."""

    service: str
    """As boto3 names it ("dynamodb", "sesv2", "sqs"), or "postgres", "stripe", "http" or "once"."""
    operation: str
    """Such as "UpdateItem", "POST /v1/payment_intents", "POST https://api.example.com/sms", or a `once`'s name.

    PostgreSQL has "read", "write" for a whole transaction and, inside that, "commit".
    """
    tables: tuple[str, ...] = ()
    """By their names in the App, else by logical id ("RunsTable", "LogTable").

    Where declared tables share a DynamoDB table or a database, these are all that the request may be about.
    """
    uid: str | None = None
    """The row for which the call was made."""
    params: Mapping[str, Any] = field(default_factory=dict, repr=False)
    claimed: bool = field(default=False, repr=False)
    """Whether it is a write of `sdk.http`, an `sdk.once`, or made by the function of one."""

    @property
    def table(self) -> str | None:
        """The first of `tables`, or None."""
        return self.tables[0] if self.tables else None


def table_parts(params: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each part of a request to DynamoDB, after the name that DynamoDB has for its table."""
    actions = [params, *(action for item in params.get("TransactItems", ()) for action in item.values())]
    named = [(action["TableName"], action) for action in actions if "TableName" in action]
    return [*named, *params.get("RequestItems", {}).items()]


def is_effect(call: Call) -> bool:
    if call.service == "postgres":
        return call.operation == "commit"
    return call.service == "once" or not call.operation.startswith(_READS)


@dataclass(frozen=True)
class ErrorAnswer:
    """What a service answers when it refuses a call."""

    code: str
    status: int
    message: str
    fields: Mapping[str, Any] = field(default_factory=dict)


class UnstruckFaultWarning(UserWarning):
    """A test armed a fault that struck no call, so it did not test what it says."""


class Kind(Enum):
    KILL_BEFORE = auto()
    KILL_AFTER = auto()
    LOSE_ANSWER = auto()
    FAIL_TO_CONNECT = auto()
    REFUSE = auto()
    LEAVE_UNPROCESSED = auto()
    RUN_BEFORE = auto()
    RUN_AFTER = auto()


class Match(TypedDict, total=False):
    service: str
    operation: str
    table: str
    where: Callable[[Call], object]
    times: int | None
    optional: bool


@dataclass(frozen=True)
class Fault:
    """An armed fault. `hits` holds the calls that it struck, so a test can check that it happened."""

    hits: list[Call]


@dataclass
class Armed:
    kind: Kind
    nth: int
    service: str | None = None
    operation: str | None = None
    table: str | None = None
    where: Callable[[Call], object] | None = None
    times: int | None = 1
    optional: bool = False
    armed_at: str = ""
    refusal: ErrorAnswer | None = None
    callback: Callable[[], object] | None = None
    hits: list[Call] = field(default_factory=list)
    _matched: list[Call] = field(default_factory=list)

    def __str__(self) -> str:
        given = {"code": self.refusal and self.refusal.code, "nth": self.nth}
        given |= {"service": self.service, "operation": self.operation, "table": self.table}
        shown = [f"{name}={value!r}" for name, value in given.items() if value is not None]
        return f"{self.kind.name.lower()}({', '.join(shown + ['where=...'] * bool(self.where))})"

    def _strikes(self, call: Call) -> bool:
        if (
            len(self.hits) == self.times
            or (self.kind is Kind.LEAVE_UNPROCESSED and call.operation not in _BATCHES)
            or self.service not in (None, call.service)
            or self.operation not in (None, call.operation)
            or self.table not in (None, *call.tables)
            or (self.where is not None and not self.where(call))
        ):
            return False
        self._matched.append(call)
        if len(self._matched) >= self.nth:
            self.hits.append(call)
        return len(self._matched) >= self.nth


class Faults:
    """Each method arms a fault at the `nth` matching call from now, counting from 1.

    `service`, `operation`, `table` and `where` (a predicate on the `Call`) narrow the match. The fault strikes `times`
    matching calls in a row: once by default, and for ever with `None`. A fault that has struck nothing when the stack
    closes is reported in an `UnstruckFaultWarning`, unless it is `optional`.

    A call to a database has `service="postgres"`, and `table` matches every call to that table's database. Where
    several declared tables share one DynamoDB table, `table` matches a call that holds that table's `fixed` values. A
    call that holds none of theirs, such as a read by primary key, counts for all of them.
    """

    def __init__(self) -> None:
        self._armed: list[Armed] = []
        self._expected: list[Armed] = []

    def kill_before(self, nth: int = 1, **match: Unpack[Match]) -> Fault:
        """The process dies and the call is never made."""
        return self._arm(Armed(Kind.KILL_BEFORE, nth, **match))

    def kill_after(self, nth: int = 1, **match: Unpack[Match]) -> Fault:
        """The call takes effect and the process dies before it hears so."""
        return self._arm(Armed(Kind.KILL_AFTER, nth, **match))

    def lose_answer(self, nth: int = 1, **match: Unpack[Match]) -> Fault:
        """The call takes effect and its answer times out."""
        return self._arm(Armed(Kind.LOSE_ANSWER, nth, **match))

    def fail_to_connect(self, nth: int = 1, **match: Unpack[Match]) -> Fault:
        """The call never reaches its service."""
        return self._arm(Armed(Kind.FAIL_TO_CONNECT, nth, **match))

    def refuse(
        self,
        code: str,
        status: int = 400,
        message: str = "Refused by the test.",
        *,
        nth: int = 1,
        fields: Mapping[str, Any] | None = None,
        **match: Unpack[Match],
    ) -> Fault:
        """The call has no effect and is answered with this error. `fields` join the error's body.

        For PostgreSQL, `code` is a SQLSTATE, such as "40P01" for a deadlock.
        """
        return self._arm(Armed(Kind.REFUSE, nth, refusal=ErrorAnswer(code, status, message, fields or {}), **match))

    def leave_unprocessed(self, nth: int = 1, **match: Unpack[Match]) -> Fault:
        """DynamoDB does half of a batch, rounded down, and returns the rest as unprocessed. Only batches match."""
        return self._arm(Armed(Kind.LEAVE_UNPROCESSED, nth, **match))

    def run_before(self, callback: Callable[[], object], nth: int = 1, **match: Unpack[Match]) -> Fault:
        """The worker freezes before the call while `callback` runs, which may move the clock or invoke the function."""
        return self._arm(Armed(Kind.RUN_BEFORE, nth, callback=callback, **match))

    def run_after(self, callback: Callable[[], object], nth: int = 1, **match: Unpack[Match]) -> Fault:
        """As `run_before`, once the call has taken effect and before its answer arrives."""
        return self._arm(Armed(Kind.RUN_AFTER, nth, callback=callback, **match))

    def clear(self) -> None:
        """Disarms every fault."""
        self._armed.clear()

    def _arm(self, fault: Armed) -> Fault:
        if fault.nth < 1:
            raise ValueError(f"nth={fault.nth} names no call. Calls count from 1.")
        self._armed.append(fault)
        if not fault.optional:
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            caller = next(frame for frame in frames if Path(frame.f_code.co_filename).parent != Path(__file__).parent)
            fault.armed_at = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
            self._expected.append(fault)
        return Fault(fault.hits)

    def _unstruck(self) -> Iterator[str]:
        for fault in self._expected:
            if not fault.hits:
                matched = len(fault._matched)
                yield (
                    f"The fault {fault}, armed at {fault.armed_at}, never struck: {matched} calls matched it. "
                    "Compare it with `stack.calls`, or pass optional=True if it need not strike."
                )

    def _striking(self, call: Call) -> list[Armed]:
        return [fault for fault in self._armed if fault._strikes(call)]

    def _discount(self, call: Call) -> None:
        """Makes a call that has failed by itself count for no fault, except one that has already run its callback."""
        for fault in self._armed:
            if fault.kind is not Kind.RUN_BEFORE or not any(hit is call for hit in fault.hits):
                for counted in (fault._matched, fault.hits):
                    counted[:] = [other for other in counted if other is not call]
