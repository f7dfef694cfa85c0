"""The events that the function takes, and their parsing.

The stack's one Lambda function, `JobsFunction`, takes each of these as a JSON object with an `action`. The repository's
[events/](../../events) folder has samples. An event that takes `run` and is given none [chooses one, or is
refused](commands.md#which-run).

## Repeated events

boto3 and the AWS CLI wait 60 seconds for an answer, and then send the event again. So an event counts as a repeat if
one with the same job, `handler`, `data` and `org` went unanswered for 45 seconds or more, and is still unanswered or
was answered within the last 60.

The repeat of a `run_now` gets the first one's run, with a warning. To start another run in that time, give a
`window_start`. The repeat of a live `try` fails with `JOB_TRY_REPEATED`, before its first email, call or write.

## Refusals

An event that cannot be carried out changes nothing. The function fails with the error type `BadEvent`, and a message
that names the cause. In a test, read the error's `refusal`.

A program can ask for the refusal as data, by invoking with the ClientContext `{"custom": {"eachturn_refusal": "1"}}`.
The answer's `eachturn_refusal` then has a [`code`](codes.md#a-request-is-refused), `reason`, `remedy`, `choices` and
`faults`. For `BAD_PARAMS`, `faults` pairs each parameter with what is wrong with it.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import MAXYEAR, MINYEAR, datetime
from typing import Annotated, Any

import msgspec

from eachturn._effects.email.ses_events import KEY_TAG, read_event
from eachturn._model.limits import MAX_CHOSEN, MAX_FOUND, MAX_PAGE_SIZE
from eachturn._model.run import Changed
from eachturn.errors import BadEvent, refusal

_Name = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_][A-Za-z0-9_.:-]{0,99}\Z")]
_Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-\x1f\ud800-\udfff]{1,200}\Z")]
_Uid = Annotated[str, msgspec.Meta(pattern=r"\A[^\ud800-\udfff]{1,400}\Z")]
# An empty list is refused, so that it is never mistaken for "all rows".
_Some = Annotated[list[_Uid], msgspec.Meta(min_length=1, max_length=MAX_CHOSEN)]
_Moment = Annotated[datetime, msgspec.Meta(tz=True)]

# A caller that puts this key in the `custom` part of Invoke's ClientContext gets a refusal as an answer, under this
# same key. Any other caller gets a `BadEvent` error, of which Lambda passes on only the message.
REFUSAL = "eachturn_refusal"

#: Operating: One backfill may cover {count} scheduled times.
MAX_FIRINGS = 1_000

_TIME = "a time with its zone, such as 2026-12-25T09:00:00Z"
_EXPECTED = {
    "job": "the job's name: up to 100 letters, digits and _ . : -",
    "handler": "the name of a module in the app's jobs package",
    "org": "the organisation's id, as text",
    "run": "the run id, such as 2026-12-25T09:00:00.000Z",
    "scheduled_time": f'{_TIME}. In a schedule, write "<aws.scheduler.scheduled-time>"; by hand, use run_now',
    "window_start": _TIME,
    "at": _TIME,
    "plan": "the plan's id, as the plan event answered it",
    "run_now.key": "one line of up to 200 characters, such as an order's id",
    "firings": f"a list of up to {MAX_FIRINGS:,} objects, each with `time` ({_TIME}) and, if it has any, `data`",
    "row": "the row's uid, as `status` lists it",
    "key": "the first 8 or more characters of a `key` that `status` lists",
    "id": "Stripe's id, such as pi_123",
    "pause": "the `pause_id` that the notice or `status` gives, so that only the pause which you saw is answered",
    "limits": 'the new limits, such as {"emails": 9000} or {"money": {"usd": 500000}}',
    "changed": '"same" if what has changed is the earlier one, or "new" if it is another',
    "by": "your name, as one line of up to 200 characters",
    "why": "the reason, as one line of up to 200 characters",
    "rows": f"a list of 1 to {MAX_CHOSEN} uids of rows, as `failures` shows them, or leave it out to mean all",
    "codes": f"a list of 1 to {MAX_CHOSEN} error codes, such as card_declined, or leave it out to mean all",
    "causes": f"a list of 1 to {MAX_CHOSEN} ids of causes, as `eachturn show` lists them, or leave it out to mean all",
    "state": "the `state` that `Client.impact` gave, or leave it out",
    "term": "an address, a row's uid, or an id from Stripe or SES",
    "limit": f"a whole number from 1 to {MAX_PAGE_SIZE:,}",
}


class Action(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="action"):
    pass


class RunStart(Action, frozen=True, kw_only=True):
    job: _Name
    #: The module in the app's `jobs` package. By default it has the job's name.
    handler: _Name | None = None
    #: The job's parameters.
    data: Any = None
    org: _Text | None = None


class Fire(RunStart, frozen=True, kw_only=True, tag="fire"):
    """Starts the run for a scheduled time, unless it already exists, and takes its first turn. A schedule sends it."""

    scheduled_time: _Moment


class RunNow(RunStart, frozen=True, kw_only=True, tag="run_now"):
    """Starts a run, and takes its first turns while the caller waits. Any further turns come through the queue.

    Sending it again starts no second run if it has a `window_start` or a `key`, or is the [repeat of a slow
    one](#repeated-events).
    """

    #: With false, the run is only queued.
    wait: bool = True
    #: The time that the run is for, with its zone. By default, when it starts.
    window_start: _Moment | None = None
    #: Text of up to 200 characters, such as an order's id. One run is started, however often it is given.
    key: _Text | None = None
    #: When to start, as a time with its zone.
    at: _Moment | None = None
    rows: _Some = []
    by: _Text | None = None
    why: _Text | None = None


class Try(RunStart, frozen=True, kw_only=True, tag="try"):
    """Takes one turn with no run record, and answers with what it would send, write and bill."""

    #: Really send, write and bill.
    live: bool = False
    #: Refuse even the reads that the job makes by itself, outside `ctx.sdk`.
    strict: bool = False
    #: How many rows each loop takes. By default, its first page.
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_PAGE_SIZE)] | None = None
    #: The time that the run is for, with its zone. By default, when it starts.
    window_start: _Moment | None = None
    rows: _Some = []


class StartPlan(RunStart, frozen=True, kw_only=True, tag="plan"):
    """Starts a whole dry run, and answers with the fields of a `PlanReport`.

    With no `data` it takes that of the job's declared schedules, if they agree. To cancel a plan, give its id to
    `cancel` as `run`.
    """

    #: The time that the run is for, with its zone. By default, when it starts.
    window_start: _Moment | None = None
    rows: _Some = []
    by: _Text | None = None


class PlanStatus(Action, frozen=True, kw_only=True, tag="plan_status"):
    """Returns a plan, as far as it has got."""

    job: _Name
    plan: _Text
    org: _Text | None = None


class OnRun(Action, frozen=True, kw_only=True):
    job: _Name
    run: _Text | None = None
    org: _Text | None = None


class RunChange(OnRun, frozen=True, kw_only=True):
    by: _Text | None = None
    why: _Text | None = None


class Resume(RunChange, frozen=True, kw_only=True, tag="resume"):
    """Carries on a stopped, paused, retrying or held run."""

    state: _Text | None = None
    #: Needed for a cancelled run, or if another run was started after this one.
    force: bool = False
    #: Send the emails and calls in doubt again. They may arrive twice.
    resend_in_doubt: bool = False
    #: Record the row that the run is stuck on as failed, and go on.
    skip_row: bool = False
    changed: Changed | None = None


class RetryFailed(RunChange, frozen=True, kw_only=True, tag="retry_failed"):
    """Runs a partial run's failed rows again."""

    #: Needed if a run that started later may have handled the rows.
    force: bool = False
    #: Send the emails and calls in doubt again. They may arrive twice.
    resend_in_doubt: bool = False
    rows: _Some = []
    codes: _Some = []
    causes: _Some = []
    state: _Text | None = None
    #: Change nothing, and answer as a try does.
    dry: bool = False
    changed: Changed | None = None


class Dismiss(RunChange, frozen=True, kw_only=True, tag="dismiss"):
    """Closes failed rows that nobody will mend."""

    rows: _Some = []
    codes: _Some = []
    causes: _Some = []
    state: _Text | None = None
    #: Close no rows, but accept that steps have missed some.
    missed_steps: bool = False
    #: Close no rows, but give up the run's notices that could not be sent to the owner.
    notices: bool = False


class Pause(RunChange, frozen=True, kw_only=True, tag="pause"):
    """Pauses a run: at once or, if a turn is running, within about a second."""


class Cancel(RunChange, frozen=True, kw_only=True, tag="cancel"):
    """Cancels a run: at once or, if a turn is running, within about a second."""


class Approve(RunChange, frozen=True, kw_only=True, tag="approve"):
    """Carries on a run that waits for approval. At a limit it needs `limits`: new totals for the whole run."""

    pause: _Text
    limits: dict[str, Any] = {}


class Reject(RunChange, frozen=True, kw_only=True, tag="reject"):
    """Cancels a run that waits for approval."""

    pause: _Text


class StatusQuery(OnRun, frozen=True, kw_only=True, tag="status"):
    """Returns the [run's record](#the-runs-record), and more.

    `firing` has the status and totals of the first run and its retries together. `stall` says that the run should be
    moving and is not. A run that waits for approval has `waits_for`, and its `limits` in words. There are also `lanes`,
    `ses_quota` and `rows_in_hand`.

    It lists up to 100 each of `unsettled_emails`, `unsettled_stripe`, `unsettled_calls`, `unsettled_http`,
    `unsettled_transactions`, `unsettled_starts`, `unsettled_files`, `sent_after_all`, `bounces` and `unsubscribed`. For
    the whole job it adds the unfinished rows of any service, as `unfinished_payments`, and `unsettled_in_other_runs`
    from up to 10 other runs.
    """


class Settle(RunChange, frozen=True, kw_only=True, tag="settle"):
    """Says whether a call in doubt happened, or releases an unfinished row. It needs a `row` or a `key`."""

    #: Whether the call took effect.
    happened: bool | None = None
    #: In place of `happened`: let later runs repeat the unfinished row's calls.
    release: bool = False
    row: str | None = None
    key: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{8,64}\Z")] | None = None
    id: Annotated[str, msgspec.Meta(pattern=r"\A[\w-]{1,255}\Z")] | None = None
    #: The `at` of the attempt that was checked. The event is refused if there has been another since.
    made_at: _Moment | None = None


class Jobs(Action, frozen=True, kw_only=True, tag="jobs"):
    """Lists every job, with its `schedules`, its `last` run and what it `needs` of a person."""

    org: _Text | None = None


class Unsettled(Action, frozen=True, kw_only=True, tag="unsettled"):
    """Lists the calls in doubt and the unfinished rows."""

    job: _Name | None = None
    org: _Text | None = None


class _AboutOne(Action, frozen=True, kw_only=True):
    term: _Uid
    job: _Name | None = None
    org: _Text | None = None


class Find(_AboutOne, frozen=True, kw_only=True, tag="find"):
    """Lists what was attempted for an address, a row or an id, with the failures and totals."""

    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_FOUND)] = 50


class Forget(_AboutOne, frozen=True, kw_only=True, tag="forget"):
    """Erases what eachturn holds about an address or a row. If its answer says `more`, send it again."""

    #: Only say what would be erased.
    dry: bool = False


class Describe(Action, frozen=True, kw_only=True, tag="describe"):
    """Returns each job's docstring, JSON Schema, schedules, `after` and `has_overlap_key`."""

    job: _Name | None = None
    handler: _Name | None = None
    #: Parameters to check, as a start would.
    data: Any = msgspec.UNSET


class BackfillFiring(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    time: _Moment
    data: Any = None

    def __post_init__(self) -> None:
        _check_year(self.time)


class Backfill(Action, frozen=True, kw_only=True, tag="backfill"):
    """Starts a run for each of the scheduled times that has none, one after another."""

    job: _Name
    handler: _Name | None = None
    org: _Text | None = None
    firings: Annotated[list[BackfillFiring], msgspec.Meta(max_length=MAX_FIRINGS)]
    #: Only list them.
    dry_run: bool = False
    #: Also run a time whose run was cancelled part-way, from its start. Rows that still match are done again.
    again: bool = False
    by: _Text | None = None


class CancelBackfill(Action, frozen=True, kw_only=True, tag="cancel_backfill"):
    """Drops the backfill's runs that have not begun, and cancels the present one."""

    job: _Name
    org: _Text | None = None
    #: Leave the present run to finish.
    let_run_finish: bool = False


class Sweep(Action, frozen=True, kw_only=True, tag="sweep"):
    """Recovers runs whose turn was killed or whose queue message was lost. The stack sends it each minute.

    Once a day it also deletes the databases' expired markers.
    """


class CheckDatabases(Action, frozen=True, kw_only=True, tag="check_databases"):
    """Returns what `eachturn doctor` says of the app's databases."""


class _Message(msgspec.Struct, frozen=True, rename="camel"):
    message_id: str
    body: str


class Messages(msgspec.Struct, frozen=True, rename="pascal"):
    records: list[_Message]


class SesEvent(msgspec.Struct, frozen=True):
    """SES's report on an email, such as a bounce. `key` is None for one that is not in the log, such as a notice."""

    key: str | None
    message_id: str
    note: str | None
    about: list[str]


class _Mail(msgspec.Struct, rename="camel"):
    message_id: str
    tags: dict[str, list[str]] = {}


class _SesDetail(msgspec.Struct, rename="camel"):
    event_type: str
    mail: _Mail
    bounce: dict[str, Any] = {}
    complaint: dict[str, Any] = {}
    subscription: dict[str, Any] = {}


_KINDS = (
    *(
        Fire,
        RunNow,
        Try,
        StartPlan,
        PlanStatus,
        Resume,
        Pause,
        Cancel,
        StatusQuery,
        RetryFailed,
        Settle,
        Sweep,
        Describe,
    ),
    *(Backfill, CancelBackfill, Dismiss, Jobs, Unsettled, Find, Forget, CheckDatabases, Approve, Reject),
)
ACTIONS = {str(kind.__struct_config__.tag): kind for kind in _KINDS}


def parse(event: Any) -> Action | Messages | SesEvent:
    fields = event if isinstance(event, Mapping) else {}
    try:
        if "Records" in fields:
            return msgspec.convert(fields, Messages)
        if fields.get("source") == "aws.ses":
            return _ses_event(msgspec.convert(fields.get("detail"), _SesDetail))
    except msgspec.ValidationError as error:
        raise BadEvent(f"The event is not from eachturn's queue or from SES: {error}. Remove its trigger.") from None
    action = fields.get("action")
    if not isinstance(action, str) or action not in ACTIONS:
        found = f"is {action!r:.80}" if "action" in fields else "is missing"
        remedy = f"Send a JSON object whose action is one of {', '.join(ACTIONS)}."
        raise refusal("UNKNOWN_ACTION", f"The event's `action` {found}.", remedy, ACTIONS)
    return _action(action, fields)


def _action(action: str, fields: Mapping[str, Any]) -> Action:
    kind = ACTIONS[action]
    if unknown := [name for name in fields if name not in ("action", *kind.__struct_fields__)]:
        takes = ", ".join(kind.__struct_fields__) or "no other fields"
        raise BadEvent(f"The {action} event has the field {unknown[0]!r:.80}. Remove it: {action} takes {takes}.")
    values = {}
    for field in msgspec.structs.fields(kind):
        if field.required or field.name in fields:
            try:
                values[field.name] = _value(fields[field.name], field.type)
            except (KeyError, ValueError, msgspec.ValidationError):
                found = f"is {fields[field.name]!r:.80}" if field.name in fields else "is missing"
                remedy = f"Give {expected(action, field.name)}."
                raise BadEvent(f"The {action} event's `{field.name}` {found}. {remedy}") from None
    return kind(**values)


def expected(action: str, field: str) -> str:
    """What a field of the event takes, in words. Errors and the reference both use them."""
    return _EXPECTED.get(f"{action}.{field}") or _EXPECTED.get(field, "true or false")


def _value(given: Any, kind: Any) -> Any:
    value = msgspec.convert(given, kind)
    _check_year(value)
    return value


def _check_year(value: object) -> None:
    if isinstance(value, datetime) and value.year in (MINYEAR, MAXYEAR):
        raise ValueError("Its time in UTC may be out of range.")


def _ses_event(detail: _SesDetail) -> SesEvent:
    note, about = read_event(detail.event_type, detail.bounce, detail.complaint, detail.subscription)
    return SesEvent(next(iter(detail.mail.tags.get(KEY_TAG, [])), None), detail.mail.message_id, note, about)
