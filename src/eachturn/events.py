"""The events that the function takes, and their parsing."""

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

# The most firings in one backfill event.
MAX_FIRINGS = 1_000

_TIME = "a time with its zone, such as 2026-12-25T09:00:00Z"
_EXPECTED = {
    "job": "the job's name: up to 100 letters, digits and _ . : -",
    "handler": "the name of a module in the app's jobs package",
    "org": "the organisation's id, as text",
    "run": "the run's key, such as 2026-12-25T09:00:00.000Z",
    "scheduled_time": f'{_TIME}. In a schedule, write "<aws.scheduler.scheduled-time>"; by hand, use run_now',
    "window_start": _TIME,
    "at": _TIME,
    "plan": "the plan's key, as the plan event answered it",
    "run_now.key": "one line of up to 200 characters, such as an order's id",
    "firings": f"a list of up to {MAX_FIRINGS:,} objects, each with `time` ({_TIME}) and, if it has any, `data`",
    "row": "the row's uid, as `status` lists it",
    "key": "the first 8 or more characters of a key that `status` lists",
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
    handler: _Name | None = None
    data: Any = None
    org: _Text | None = None


class Fire(RunStart, frozen=True, kw_only=True, tag="fire"):
    scheduled_time: _Moment


class RunNow(RunStart, frozen=True, kw_only=True, tag="run_now"):
    wait: bool = True
    window_start: _Moment | None = None
    key: _Text | None = None
    at: _Moment | None = None
    rows: _Some = []
    by: _Text | None = None
    why: _Text | None = None


class Try(RunStart, frozen=True, kw_only=True, tag="try"):
    live: bool = False
    strict: bool = False
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_PAGE_SIZE)] | None = None
    window_start: _Moment | None = None
    rows: _Some = []


class StartPlan(RunStart, frozen=True, kw_only=True, tag="plan"):
    window_start: _Moment | None = None
    rows: _Some = []
    by: _Text | None = None


class PlanStatus(Action, frozen=True, kw_only=True, tag="plan_status"):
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
    state: _Text | None = None
    force: bool = False
    resend_in_doubt: bool = False
    skip_row: bool = False
    changed: Changed | None = None


class RetryFailed(RunChange, frozen=True, kw_only=True, tag="retry_failed"):
    force: bool = False
    resend_in_doubt: bool = False
    rows: _Some = []
    codes: _Some = []
    causes: _Some = []
    state: _Text | None = None
    dry: bool = False
    changed: Changed | None = None


class Dismiss(RunChange, frozen=True, kw_only=True, tag="dismiss"):
    rows: _Some = []
    codes: _Some = []
    causes: _Some = []
    state: _Text | None = None
    missed_steps: bool = False


class Pause(RunChange, frozen=True, kw_only=True, tag="pause"):
    pass


class Cancel(RunChange, frozen=True, kw_only=True, tag="cancel"):
    pass


class Approve(RunChange, frozen=True, kw_only=True, tag="approve"):
    pause: _Text
    limits: dict[str, Any] = {}


class Reject(RunChange, frozen=True, kw_only=True, tag="reject"):
    pause: _Text


class StatusQuery(OnRun, frozen=True, kw_only=True, tag="status"):
    pass


class Settle(RunChange, frozen=True, kw_only=True, tag="settle"):
    happened: bool | None = None
    release: bool = False
    row: str | None = None
    key: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{8,64}\Z")] | None = None
    id: Annotated[str, msgspec.Meta(pattern=r"\A[\w-]{1,255}\Z")] | None = None


class Jobs(Action, frozen=True, kw_only=True, tag="jobs"):
    org: _Text | None = None


class Unsettled(Action, frozen=True, kw_only=True, tag="unsettled"):
    job: _Name | None = None
    org: _Text | None = None


class _AboutOne(Action, frozen=True, kw_only=True):
    term: _Uid
    job: _Name | None = None
    org: _Text | None = None


class Find(_AboutOne, frozen=True, kw_only=True, tag="find"):
    limit: Annotated[int, msgspec.Meta(ge=1, le=MAX_FOUND)] = 50


class Forget(_AboutOne, frozen=True, kw_only=True, tag="forget"):
    dry: bool = False


class Describe(Action, frozen=True, kw_only=True, tag="describe"):
    job: _Name | None = None
    handler: _Name | None = None
    data: Any = msgspec.UNSET


class BackfillFiring(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    time: _Moment
    data: Any = None

    def __post_init__(self) -> None:
        _check_year(self.time)


class Backfill(Action, frozen=True, kw_only=True, tag="backfill"):
    job: _Name
    handler: _Name | None = None
    org: _Text | None = None
    firings: Annotated[list[BackfillFiring], msgspec.Meta(max_length=MAX_FIRINGS)]
    dry_run: bool = False
    again: bool = False
    by: _Text | None = None


class CancelBackfill(Action, frozen=True, kw_only=True, tag="cancel_backfill"):
    job: _Name
    org: _Text | None = None
    let_run_finish: bool = False


class Sweep(Action, frozen=True, kw_only=True, tag="sweep"):
    pass


class CheckDatabases(Action, frozen=True, kw_only=True, tag="check_databases"):
    pass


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
_ACTIONS = {str(kind.__struct_config__.tag): kind for kind in _KINDS}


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
    if not isinstance(action, str) or action not in _ACTIONS:
        found = f"is {action!r:.80}" if "action" in fields else "is missing"
        remedy = f"Send a JSON object whose action is one of {', '.join(_ACTIONS)}."
        raise refusal("UNKNOWN_ACTION", f"The event's `action` {found}.", remedy, _ACTIONS)
    return _action(action, fields)


def _action(action: str, fields: Mapping[str, Any]) -> Action:
    kind = _ACTIONS[action]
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
                expected = _EXPECTED.get(f"{action}.{field.name}") or _EXPECTED.get(field.name, "true or false")
                raise BadEvent(f"The {action} event's `{field.name}` {found}. Give {expected}.") from None
    return kind(**values)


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
