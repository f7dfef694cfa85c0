"""What a job declares with `@job`: the policy that its runs store, and how it is started."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from datetime import timedelta
from types import FunctionType
from typing import Any, Literal, Never, TypeVar, cast, get_args

from eachturn._model.app import check_range
from eachturn._model.declared_limits import Limits, check_limits
from eachturn._model.limits import DAY, MAX_TIMEOUT, RUN_LIFETIME, STATE_TTL
from eachturn._model.schedules import Schedule
from eachturn.errors import SetupError

Overlap = Literal["skip", "queue", "allow"]
Occasion = Literal["stopped", "partial", "skipped", "completed", "all_failed", "empty"]
Approver = bool | Literal["second_person"]
T = TypeVar("T")
# The name of the built-in job of `eachturn doctor --live`. No module can have it.
PROBE = "eachturn.doctor"


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The options of `@job` that each run stores."""

    timeout: float = 300
    row_timeout: float = 60
    overlap: Overlap = "skip"
    max_turns: int = 10_000
    notify: tuple[Occasion, ...] = ("stopped", "skipped", "all_failed")
    expect_within: float | None = None
    has_overlap_key: bool = False
    # In a run, these are the job's own over the App's.
    limits: Limits | None = None
    approval: Approver = False
    # Under a day, so that a daily job's unanswered run has ended before its next firing.
    approve_within: float = 23 * 3_600
    canary: int | None = None

    @property
    def lets_runs_share_rows(self) -> bool:
        """Whether two runs may be at one row at once. Different organisations' runs have different rows."""
        return self.overlap == "allow" or self.has_overlap_key


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """How a job is started. It is read from the code each time, and never stored."""

    schedules: tuple[Schedule, ...] = ()
    params: type | None = None
    after: tuple[str, ...] = ()
    overlap_key: Callable[..., Any] | None = None
    # The module that defines the function or class which `@job` was put on.
    module: str = ""


def job(
    *misused: Never,
    schedule: Schedule | Sequence[Schedule] = (),
    params: type | None = None,
    after: str | Sequence[str] = (),
    overlap_key: Callable[..., Any] | None = None,
    timeout: float = 300,
    row_timeout: float = 60,
    overlap: Overlap = "skip",
    max_turns: int = 10_000,
    notify: Sequence[Occasion] = Policy.notify,
    expect_within: float | timedelta | None = None,
    limits: Limits | None = None,
    approval: Approver = False,
    approve_within: float | timedelta = Policy.approve_within,
    canary: int | None = None,
) -> Callable[[T], T]:
    """Declares how a handler or an `IterableJob` is started, and sets its policy.

    `schedule` is a `Cron`, an `Every`, or several. `params` is a dataclass or a Pydantic model. `after` names the jobs
    that start this one when a run of theirs has completed, with any retries.

    Times are in seconds. `timeout` is for each turn, from 1 to 3,600. If the Lambda function's own timeout is shorter,
    loops take shorter turns. `row_timeout` is for each row, and waiting for a throttled service does not count.
    `max_turns` stops a run that might never end, after that many turns that succeeded or made progress. A resume
    allows as many again.

    `overlap` says what happens if the job is started while its last run for the same organisation is still under way.
    "skip" records a skipped run, "queue" lets one run wait and skips any more, and "allow" runs both. A paused run
    counts as under way, and a stopped one does not. If a retry or a run with other parameters is in the way, a
    scheduled run waits instead of being skipped. `overlap_key(params, org)` replaces the organisation in this test:
    runs overlap if it gives them equal values, and a run for which it gives None overlaps every other.

    `notify` says when the owner is emailed: when a run is "stopped", "partial", "skipped" or "completed"; when every
    row of a step has failed ("all_failed"); or when a job that usually has 100 rows or more finds none ("empty"). The
    owner is also told of a run that takes longer than `expect_within`.

    `limits` bounds the job's rows, emails and money: see `Limits`. `canary=50` pauses each run before its 51st row,
    until it is approved.

    With `approval=True` every run, however it was started, plans first and then pauses until a person approves it.
    The plan's totals and 10% more become its limits, beside the job's own. The approval covers that run's parameters
    and the code that was planned, for `approve_within` after the plan: by default 23 hours, and at most 29 days. The
    owner is reminded when a quarter of that is left, and a run that nobody approves is cancelled. If there is a deploy
    or the approval expires before the run begins, it plans again. A run that has begun pauses for a new approval,
    under the same limits, after a deploy, and before a retry once the approval has expired. A live try is refused.
    A deploy is known by EACHTURN_VERSION, or else by every file in the app's package and the versions of the libraries
    beside it or in a layer. Set it if other code or settings decide what a run does, or to spare each cold start
    reading a large package.

    `approval="second_person"` also refuses an approval whose `by` is missing, or is the `by` that started the run.
    In a console behind your sign-in, `by` is the signed-in user. Anywhere else it is whatever the caller says, so it
    only prevents a slip: whoever may invoke the function can give any name. A run that a schedule or another job
    started has no `by`, so any named person may approve it.
    """
    if misused:
        raise SetupError(
            "@job takes only keyword arguments, and needs its parentheses: write @job() or @job(timeout=60)."
        )
    check_range("timeout", timeout, 1, MAX_TIMEOUT, whole=False)
    check_range("row_timeout", row_timeout, 0.01, MAX_TIMEOUT, whole=False)
    check_range("max_turns", max_turns, 1, 1_000_000_000)
    within = expect_within.total_seconds() if isinstance(expect_within, timedelta) else expect_within
    if within is not None:
        check_range("expect_within, in seconds,", within, 1, RUN_LIFETIME, whole=False)
    check_limits(limits)
    if not isinstance(approval, bool) and approval != "second_person":
        raise SetupError(f'approval is {approval!r:.80}. Give True, False or "second_person".')
    approve_within = approve_within.total_seconds() if isinstance(approve_within, timedelta) else approve_within
    check_range("approve_within, in seconds,", approve_within, 60, STATE_TTL - DAY, whole=False)
    if canary is not None:
        check_range("canary", canary, 1, 1_000_000_000)
    if overlap not in get_args(Overlap):
        raise SetupError(f"overlap is {overlap!r}. Use one of {', '.join(get_args(Overlap))}.")
    if not isinstance(notify, Collection) or any(occasion not in get_args(Occasion) for occasion in notify):
        raise SetupError(f"notify is {notify!r}. Give a tuple of any of {', '.join(get_args(Occasion))}.")
    if params is not None and not (
        isinstance(params, type) and (is_dataclass(params) or hasattr(params, "model_validate_json"))
    ):
        raise SetupError(f"params is {params!r:.80}. Give the class itself: a dataclass, or a Pydantic 2 model.")
    leaders = (after,) if isinstance(after, str) else after
    if not isinstance(leaders, Collection) or not all(isinstance(name, str) and name for name in leaders):
        raise SetupError(f"after is {after!r:.80}. Give a job's name, such as after='bill', or a list of names.")
    if overlap_key is not None and not callable(overlap_key):
        raise SetupError(f"overlap_key is {overlap_key!r:.80}. Give a function, such as `lambda params, org: org`.")
    policy = Policy(
        timeout=timeout,
        row_timeout=row_timeout,
        overlap=overlap,
        max_turns=max_turns,
        notify=tuple(notify),
        expect_within=within,
        has_overlap_key=overlap_key is not None,
        limits=limits,
        approval=approval,
        approve_within=approve_within,
        canary=canary,
    )
    declaration = Declaration(
        schedules=tuple(schedule) if isinstance(schedule, list | tuple) else (schedule,),  # type: ignore[arg-type]
        params=params,
        after=tuple(leaders),
        overlap_key=overlap_key,
    )

    def declare(handler: T) -> T:
        # Declare a copy of a function, so that two jobs can each put their own `@job` on the same one.
        declared: Any = _copy(handler) if isinstance(handler, FunctionType) else handler
        declared._eachturn_declaration = replace(declaration, module=getattr(handler, "__module__", None) or "")
        declared._eachturn_policy = policy
        return cast(T, declared)

    return declare


def _copy(fn: FunctionType) -> Callable[..., Any]:
    copy = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return functools.update_wrapper(copy, fn)


def is_declared(handler: object) -> bool:
    return hasattr(handler, "_eachturn_declaration")


def policy_of(handler: object) -> Policy:
    return getattr(handler, "_eachturn_policy", Policy())


def followers_setting(declarations: Mapping[str, Declaration]) -> str:
    """The value of EACHTURN_FOLLOWERS for these jobs. It lets a run find its followers without importing every job."""
    return ",".join(sorted({f"{leader}>{name}" for name, one in declarations.items() for leader in one.after}))


def declaration_of(handler: object) -> Declaration:
    return getattr(handler, "_eachturn_declaration", Declaration())
