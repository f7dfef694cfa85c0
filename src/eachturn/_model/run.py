"""What a run holds. This is stored data: add fields with defaults, and never rename or drop one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from decimal import Context, Decimal
from enum import StrEnum
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from eachturn._model import measures
from eachturn._model.declared_limits import Limits
from eachturn._model.encoding.codec import added_exactly, attributes, cut, digest, from_json, iso, size
from eachturn._model.jobs import Policy
from eachturn._model.limits import (
    CANCELLATION_PERIOD,
    ERROR_BYTES,
    FAILURES_BYTES,
    FORMAT,
    MAX_CHAIN,
    MAX_FAILURES_LISTED,
    NAME_BYTES,
    STATE_TTL,
)
from eachturn._model.tally import Tally
from eachturn._model.usage import Bounds, Breach, Usage, total

# A fractional max_failures is measured against at least this many rows.
_SAMPLE = 50
# A series of rows may have this many more failures than a fractional max_failures allows it.
_BURST = 50
# As many digits as DynamoDB holds. Counts use this, whatever decimal context the job has set.
SUMS = Context(prec=38)
# The longest that an index takes to show a write.
INDEX_LAG = timedelta(seconds=60)
# After this long, an unfinished run has blocked one nightly firing and is about to block the next.
LEFT_TOO_LONG = timedelta(hours=36)

# An operator's word on an act or a list item that has changed: it is the same one as before, or a new one.
Changed = Literal["same", "new"]


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    RETRYING = "retrying"
    HELD = "held"
    WAITING = "waiting"
    PAUSED = "paused"
    STOPPED = "stopped"
    CANCELLED = "cancelled"
    COMPLETED = "completed"
    PARTIAL = "partial"
    SKIPPED = "skipped"


READY = frozenset({Status.QUEUED, Status.RETRYING, Status.HELD})
ACTIVE = READY | {Status.RUNNING, Status.WAITING, Status.PAUSED}
FINISHED = frozenset({Status.COMPLETED, Status.PARTIAL})


class HaltRequest(StrEnum):
    """A pause or a cancel that a running turn has yet to act on."""

    PAUSE = "pause"
    CANCEL = "cancel"


class Trigger(StrEnum):
    SCHEDULE = "schedule"
    RUN_NOW = "run_now"
    TRY = "try"
    RETRY_FAILED = "retry_failed"
    LANE = "lane"
    JOB = "job"
    AFTER = "after"
    BACKFILL = "backfill"
    PLAN = "plan"


class JournalState(StrEnum):
    # The journal holds rows in flight, or what the handler did outside its loops.
    OPEN = "open"
    # A turn never reported back, so the journal may also hold rows that no checkpoint has counted.
    KILLED = "killed"
    # As KILLED, and it could not be read. Only a resume tries again.
    DAMAGED = "damaged"


class PassedOver(StrEnum):
    """Why a row that the run had met was neither done nor failed."""

    DELETED = "deleted"
    NO_LONGER_MATCHES = "no_longer_matches"
    NOT_IN_SOURCE = "not_in_source"


class Error(msgspec.Struct, frozen=True):
    code: str
    message: str

    @classmethod
    def of(cls, code: str, message: str) -> Error:
        return cls(cut(code, NAME_BYTES), cut(message, ERROR_BYTES))


# The parts of a message that differ from row to row: a word with a digit or an @, and a quotation after other words.
_PARTICULAR = re.compile(r"""(?<=\s)'[^']*'|(?<=\s)"[^"]*"|(?<!\S)\S*[\d@]\S*""")


class Failure(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row that failed. `uid` is its primary key as text, and `key` is the whole primary key.

    `decline_code` is Stripe's reason for declining a card, such as "insufficient_funds".
    """

    step: str
    uid: str
    key: Any
    code: str
    message: str
    decline_code: str | None = None

    @property
    def cause(self) -> str:
        """An id that failures share if they differ only in a message's particulars, such as a number or an address."""
        return digest(self.step, self.code, self.decline_code, _PARTICULAR.sub("*", self.message))[:12]


class Carried(msgspec.Struct, frozen=True):
    """A step's totals from the first run and the earlier retries, which a retry carries forward."""

    done: int
    retried: int
    counts: dict[str, Any]
    passed_over: dict[str, int]
    pages: int = 0


class Selection(msgspec.Struct, frozen=True, omit_defaults=True):
    """The rows that an operator chose, by uid, error code or cause. If empty, all that are not dismissed."""

    rows: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.rows or self.codes or self.causes)

    def __str__(self) -> str:
        chosen = {"cause": self.causes, "code": self.codes, "row": self.rows}
        return ", ".join(f"{kind} {one}" for kind, given in chosen.items() for one in given)


class StuckRow(msgspec.Struct, frozen=True):
    """The row that was in flight when a turn failed. `resumes` is how often the run had been resumed by then."""

    mark: str
    uid: str
    resumes: int


class CarriedChunk(msgspec.Struct, frozen=True):
    """A step's last chunk of values, which the run's record carries until the log table has it."""

    # The turn that collected it.
    seq: int
    body: bytes


class Collected(msgspec.Struct, frozen=True):
    """Under `collect=True`: how many done rows were asked for a value, and how many values and chunks are stored."""

    rows: int = 0
    values: int = 0
    chunks: int = 0
    # It is counted in `values` and `chunks`.
    last_chunk: CarriedChunk | None = None


class Step(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    finished: bool
    # Counts are stored as totals and never added, since a write that botocore sends again would count twice.
    done: int
    failed: int
    pages: int
    counts: dict[str, Any] = {}
    passed_over: dict[str, int] = {}
    carried: Carried | None = None
    # What this run or lane has collected itself, without its lanes or the runs that it retries.
    collected: Collected | None = None
    order: str | None = None
    # `rt` is the seconds that it has run. An IterableJob also has its executions, `ex`, and the epoch time of a cancel.
    rt: float = 0
    ex: int = 0
    cancelled: int | None = None
    # The loop's arguments when the step began, to detect a changed loop in a later turn.
    filters: str | None = None
    position: str | None = None
    nexts: int = 0
    lanes: int = 1
    table: str | None = None
    named: bool = False
    batched: bool = False
    captured: str | None = None
    # The handler's history holds all that came before it. That is not so for a step that 0.2.0 or 0.1.0 began.
    recorded: bool = False
    # If it has failed rows and the run has moved on: the position at which a retry takes them up.
    at: str | None = None
    # The rest is dropped when the step finishes, but for an IterableJob's cursor.
    source: str | None = None
    cursor: str | None = msgspec.field(default=None, name="c")
    # The step's first failures that did not fit in the run's own list.
    failures: tuple[Failure, ...] = ()
    # Digests of the rows that threads finished beyond the cursor. They are counted, and are not run again.
    ahead: tuple[str, ...] = ()
    stuck_row: StuckRow | None = None
    # An earlier cursor, for cycle detection. A source that yields it again would never end.
    landmark: str | None = None
    # A digest of the first item's cursor, to detect a source that ignores its cursor and starts from the top.
    first: str | None = None
    # Under `rate`, the epoch seconds before which no row may start.
    next_row_at: float = 0
    # The limit that a parent tests its lanes' failures against, and the totals at the last resume, where it restarts.
    max_failures: int | float | None = None
    done_at_resume: int = 0
    failed_at_resume: int = 0
    # Under a fractional max_failures: `done` and `failed` when rows last began to fail faster than the fraction allows.
    burst_from: tuple[int, int] | None = None
    # How many rows in succession made a call and then did not finish. A resume sets it back to 0.
    unfinished_streak: int = 0
    # Every lane has ended, and the totals are final.
    joined: bool = False
    # Until then, the lanes that have told the parent of their end.
    lanes_ended: tuple[int, ...] = ()
    measure: measures.Measure | None = None
    # What its lanes have used.
    lanes_usage: Usage | None = None

    @property
    def whole(self) -> Carried:
        """The step's totals with those that it carries."""
        if self.carried is None:
            return Carried(self.done, 0, dict(self.counts), dict(self.passed_over), self.pages)
        before = self.carried
        counts, passed_over = added(before.counts, self.counts), added(before.passed_over, self.passed_over)
        return Carried(before.done + self.done, before.retried + self.done, counts, passed_over, before.pages)

    def _since(self, done: int, failed: int) -> tuple[int, int]:
        """How many rows have failed since the step had these totals, and out of how many."""
        return self.failed - failed, self.failed - failed + self.done - done

    def burst_after_failure(self, fraction: float) -> tuple[int, int]:
        """The new `burst_from`, just after a row has failed. This is a CUSUM test, which needs no list of rows.

        The burst goes on if its earlier rows are still over the fraction. Otherwise a new one begins with this row.
        """
        if self.burst_from:
            failed, rows = self._since(*self.burst_from)
            if failed - 1 > fraction * (rows - 1):
                return self.burst_from
        return self.done, self.failed - 1

    def failing(self, limit: float | None, last: Failure) -> Error | None:
        """Why the run must stop, if more rows have failed than `limit`: a count, or a fraction."""
        if limit is None:
            return None
        failed, rows = self._since(self.done_at_resume, self.failed_at_resume)
        which = ""
        if failed <= (limit if isinstance(limit, int) else limit * max(rows, _SAMPLE)):
            if self.burst_from is None or isinstance(limit, int):
                return None
            (failed, rows), which = self._since(*self.burst_from), "the last "
            if failed <= limit * rows + _BURST:
                return None
        return Error.of(
            "JOB_MAX_FAILURES",
            f"In step {self.name!r}, {failed:,} of {which}{rows:,} rows failed, past max_failures={limit}. "
            "Fix the cause and resume; then retry_failed runs the failed rows again. "
            f"One of them: {last.code}: {last.message}",
        )


class Notice(msgspec.Struct, frozen=True, kw_only=True):
    """A message that has yet to be sent to the owner."""

    id: int
    status: Status
    summary: str
    error: Error | None
    due_at: datetime
    tries: int = 0
    lease: str | None = None
    # The run's first calls in doubt and unfinished rows, a line for each.
    unsettled: tuple[str, ...] = ()
    # Where it has gone so far: "email", "topic".
    sent_to: tuple[str, ...] = ()


class Settlement(msgspec.Struct, frozen=True, kw_only=True):
    """An operator's answer to whether a call happened, or their release of an unfinished row.

    In a release, `happened` is whether the log showed that one of the row's calls was made.
    """

    key: str
    row: str | None
    happened: bool
    released: bool = False
    by: str | None
    why: str | None
    at: datetime


class Happening(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One entry in a run's timeline. `note` is an error's message, or the reason that `by` gave.

    `what` is for people, and `event` is its code. Release 0.2.0 stored no code.
    """

    at: datetime
    what: str
    event: str | None = None
    # The options that an operator set, such as "force" or "changed=same", and how many rows they chose.
    options: tuple[str, ...] = ()
    rows: int | None = None
    note: str | None = None
    by: str | None = None
    code: str | None = None
    # The file and line of the job's code, and Lambda's id of the invocation.
    where: str | None = None
    request_id: str | None = None
    version: str | None = None
    times: int = 1
    last_at: datetime | None = None


class Approval(msgspec.Struct, frozen=True, kw_only=True):
    """Where a firing of a job with `approval` stands. It holds for one `version` of the code."""

    # The key of the plan's run. None if the firing had begun before the job required approval.
    plan: str | None
    version: str
    # These are set when the plan has ended. `allows` is its totals with their margin.
    allows: Usage | None = None
    expires_at: datetime | None = None
    is_given: bool = False
    # Why an earlier plan was dropped, and how often the run had been resumed when this one began.
    again: str | None = None
    resumes: int = 0


class Commits(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a run's journal stands, by the numbers of its commits. Number 0 is a journal of format 1."""

    # The first that is not deleted yet, the first that a turn needs, and the next to be stored.
    oldest: int = 1
    base: int = 1
    next: int = 1
    # A fence is never deleted, so that a frozen turn can never take its number.
    fences: tuple[int, ...] = ()
    # The parts that only the commits before `base` name.
    parts: tuple[str, ...] = ()

    @property
    def has_waste(self) -> bool:
        return self.oldest < self.base or bool(self.parts)


class Progress(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint saves, all in one write."""

    steps: tuple[Step, ...] = ()
    failures: tuple[Failure, ...] = ()
    failure_batches: int = 0
    counts_outside_rows: dict[str, Any] = {}
    warnings: tuple[str, ...] = ()
    unanswered: int = 0
    journal: JournalState | None = None
    commits: Commits = Commits()
    # The rows that were in the journal at this checkpoint.
    in_hand: tuple[str, ...] = ()
    # How many members the batches among them have, besides one each.
    more_in_hand: int = 0
    # How often a turn has left something in doubt or unfinished.
    doubts: int = 0
    # The percentage of the function's memory that the turn had used, if that was nearly all.
    memory_used: int | None = None
    # In a retry: a sentence for each act outside the loops that would now differ, and so was not made.
    differences: tuple[str, ...] = ()
    # The steps that have missed rows: later ones than those in which a retry finished rows, any that never ran, and,
    # if other jobs follow this one, any that `limit` cut short.
    missed_steps: tuple[str, ...] = ()
    # The emails and money of the run's own acts, without its lanes'. People read `Run.usage`.
    spent: Usage = Usage()
    # What a plan has found.
    tally: Tally | None = None


class Run(Progress, frozen=True, kw_only=True):
    format: int = FORMAT
    # An earlier release began its firing, so the log may hold effects that no history knows.
    converted: bool = False
    job: str
    run: str
    run_uid: str
    origin: str
    window_start: datetime
    trigger: Trigger
    handler: str
    data: str | None = None
    # The values of the parameters that `data` leaves out, as its first turn found them. See `params.Defaults`.
    defaults: str | None = None
    org: str | None = None
    policy: Policy = Policy()
    # For a child run: the run whose failed rows it retries, or whose last step it takes a lane of.
    parent: str | None = None
    lane: int | None = None
    # In a retry: the count of `next` calls at which effects outside rows have the keys that they had at first.
    aligned_at: int | None = None
    # Its lock: the organisation or overlap key. None is the whole job's lock, which excludes every other.
    lock_name: str | None = msgspec.field(default=None, name="scope")
    # If its lock is taken, it joins the wait queue instead of being skipped.
    patient: bool = False
    # The job and key of the run that started it or that it follows, and the jobs that have followed each other so far.
    started_by: tuple[str, str] | None = None
    chain: tuple[str, ...] = ()
    # How many starts in succession led to it, by `ctx.job.start` or `after`.
    depth: int = 0
    # The rows that it is limited to. In a retry, these are chosen from the failed ones.
    only: Selection = Selection()

    status: Status = Status.QUEUED
    turns: int = 0
    attempt: int = 0
    position: str | None = None
    nexts: int = 0
    error: Error | None = None
    result: Any = None
    request: HaltRequest | None = None
    # The unfinished run that this one was skipped for, or is waiting behind.
    behind: str | None = None
    # Before its next turn, it must take or confirm its lock, and check that no conflicting lock is held.
    gated: bool = False
    # When its firing's first run got its lock.
    began_at: datetime | None = None
    # Whether its end starts other runs or sends an event, and when the sweep should do that if it is still undone.
    announces: bool = False
    announce_at: datetime | None = None
    notices: tuple[Notice, ...] = ()
    notice_error: str | None = None
    # When a turn last may have left a doubt, when the owner must hear of it at the latest, and whether they have.
    doubted_at: datetime | None = None
    tell_by: datetime | None = None
    told: bool = False
    settlements: tuple[Settlement, ...] = ()
    # The codes of the alerts that have been dealt with, so that the owner hears of each once.
    alerts: tuple[str, ...] = ()
    # How many of its failed rows have been dismissed.
    dismissed: int = 0
    # An operator has said that the firing may count as whole in spite of `missed_steps`.
    missed_steps_dismissed: bool = False
    # A later run has taken over its failed rows or missed steps, so they no longer make it need a person.
    is_superseded: bool = False
    # The timeline, and how many entries were dropped from it to keep it short.
    history: tuple[Happening, ...] = ()
    history_dropped: int = 0
    # Of its latest turn: the version of the app's code, Lambda's id of the invocation, and where the job raised.
    code_version: str | None = None
    request_id: str | None = None
    error_at: str | None = None

    created_at: datetime
    updated_at: datetime
    checkpoint_at: datetime
    expires_at: datetime
    # When its latest turn began, and when a checkpoint last found that a row or a step had been finished.
    claimed_at: datetime | None = None
    progressed_at: datetime | None = None
    ended_at: datetime | None = None
    cancelled_at: datetime | None = None
    held_since: datetime | None = None
    paused_at: datetime | None = None
    resend_before: datetime | None = None
    # When the next turn may start or, while one is running, when its lease ends.
    due_at: datetime | None = None
    sweep_at: datetime | None = None

    version: int = 0
    write_id: str = ""
    seq: int = 0
    lease: str | None = None
    renudges: int = 0
    turns_at_resume: int = 0
    resumes: int = 0
    # The last resume said to fail the row that the run was stuck on.
    skip_row: bool = False
    # Its last turn could not save, and was ended with no takeover of its journal: by itself, or because that failed.
    gave_up: bool = False
    # The operator's word that is in force. A resume's word lasts until a turn ends well, or until the next resume.
    changed: Changed | None = None
    # The word that `retry_failed` gave. It lasts for the whole retry: `changed` goes back to it after a resume's word.
    changed_by_retry: Changed | None = None
    # Whether a checkpoint has moved the run on since its last attempt, and how many turns failed after doing so.
    advanced: bool = False
    setbacks: int = 0
    # Why the run cannot move, once that has lasted for hours.
    stuck: Error | None = None
    # When the caller of `run_now` got its answer. Until it has, the invocation's deadline.
    answered_at: datetime | None = None

    # The limit at which it is paused.
    breach: Breach | None = None
    # The median of the job's recent firings, which `growth` reads once. It stays None if there were none.
    usual: Usage | None = None
    has_read_usual: bool = False
    # What people have approved for its firing: higher limits, a plan's totals with their margin, and going on past the
    # canary. A retry takes these from the run that it retries, and a lane reads its parent's.
    raised: Limits | None = None
    planned: Usage | None = None
    canary_passed: bool = False
    approval: Approval | None = None
    # Names a pause that only `approve` or `reject` ends. Each such pause has a new one.
    pause_id: str | None = None

    @property
    def awaits_approval(self) -> bool:
        return self.status is Status.PAUSED and self.pause_id is not None and self.lane is None

    @property
    def approve_by(self) -> datetime | None:
        """When a run that waits with its plan is cancelled."""
        is_asking = self.awaits_approval and self.error and self.error.code == "JOB_NEEDS_APPROVAL"
        return self.approval.expires_at if is_asking and self.approval else None

    @property
    def usage(self) -> Usage:
        """What the run and its lanes have used."""
        return self.own_usage + total(step.lanes_usage for step in self.own_steps if step.lanes_usage)

    @property
    def own_usage(self) -> Usage:
        """What the run has used without its lanes. Rows in flight count if they have acted, and retried rows do not."""
        steps = [step for step in self.own_steps if step.carried is None]
        in_flight = len(self.in_hand) + self.more_in_hand if any(not step.finished for step in steps) else 0
        rows = sum(step.done + step.failed for step in steps if step.lanes_usage is None) + in_flight
        return self.spent + Usage(rows)

    @property
    def bounds(self) -> Bounds:
        return Bounds(
            limits=self.policy.limits or Limits(),
            canary=None if self.canary_passed or self.trigger is Trigger.RETRY_FAILED else self.policy.canary,
            usual=self.usual,
            needs_plan=bool(self.policy.approval),
            planned=self.planned,
            raised=self.raised,
        )

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The handler, data and organisation, and any chosen rows. Two runs with equal inputs do the same work."""
        return self.handler, from_json(self.data), self.org, *([self.only.rows] if self.is_for_some_rows else [])

    @property
    def is_plan(self) -> bool:
        """True for a whole dry run. It is stored apart from its job's runs, and tells the owner nothing."""
        return self.trigger is Trigger.PLAN

    @property
    def is_for_some_rows(self) -> bool:
        """Whether it was started with `rows`. Such a run starts no followers, and is never a job's previous run."""
        return bool(self.only) and self.parent is None

    @property
    def next_depth(self) -> int:
        """The `depth` of a run that this one starts. A run past the limit has been resumed, so the count restarts."""
        return 1 if self.depth > MAX_CHAIN else self.depth + 1

    @property
    def stuck_row(self) -> StuckRow | None:
        return next((step.stuck_row for step in self.steps if step.stuck_row), None)

    @property
    def own_steps(self) -> tuple[Step, ...]:
        """The steps that count towards its totals. A lane holds its parent's earlier steps only to skip them."""
        return self.steps if self.lane is None else self.steps[-1:]

    @property
    def replays_only(self) -> bool:
        """True in a retry whose effects outside rows may have other keys than at first, and so must not be made."""
        return self.trigger is Trigger.RETRY_FAILED and self.nexts != self.aligned_at

    @property
    def awaits_lanes(self) -> bool:
        return self.lane is None and any(step.lanes > 1 and not (step.finished or step.joined) for step in self.steps)

    @property
    def done(self) -> int:
        return sum(step.done for step in self.own_steps)

    @property
    def failed(self) -> int:
        return sum(step.failed for step in self.own_steps)

    @property
    def passed_over(self) -> dict[str, int]:
        return added(*(step.passed_over for step in self.own_steps))

    @property
    def rows_finished(self) -> int:
        return rows_finished(self.steps)

    @property
    def open_missed_steps(self) -> tuple[str, ...]:
        """The steps that have missed rows, unless an operator has dismissed them."""
        return () if self.missed_steps_dismissed else self.missed_steps

    @property
    def leaves_firing_whole(self) -> bool:
        """True if it has ended with no failed row or missed step that is not dismissed. Its followers may start."""
        return self.status in FINISHED and self.dismissed >= self.failed and not self.open_missed_steps

    @property
    def found_no_rows(self) -> bool:
        """True if it is a first run that has loops, and has completed without meeting a row."""
        return self.status is Status.COMPLETED and self.parent is None and bool(self.steps) and not self.rows_finished

    @property
    def is_troubled(self) -> bool:
        """True if it has ended with failed rows or missed steps that nobody has dismissed or taken over."""
        is_own = self.lane is None and not (self.is_plan or self.is_superseded)
        return is_own and self.status in FINISHED and not self.leaves_firing_whole

    @property
    def first_run(self) -> str:
        """The key of the first run, which its lanes and retries share."""
        return first_run_key(self.run)

    @property
    def has_begun(self) -> bool:
        """False while it waits for its time or for another run, and if it was skipped."""
        return self.behind is None and not (self.gated and self.began_at is None)

    @property
    def is_going(self) -> bool:
        return self.status in ACTIVE and self.status is not Status.PAUSED

    @property
    def owes_guards(self) -> bool:
        """Whether its journal may hold guards that the log lacks. Until they are stored, it keeps its lock.

        Those of a damaged journal never will be, so that run keeps its lock until a person cancels it.
        """
        if self.journal is JournalState.DAMAGED:
            return self.status is Status.STOPPED
        return self.gave_up and self.journal is JournalState.KILLED

    @property
    def review_at(self) -> datetime | None:
        """When to check the log for doubts that the owner should be told of."""
        if self.is_plan:
            return None
        return self.doubted_at and (self.tell_by if self.is_going else self.doubted_at + INDEX_LAG)

    @property
    def journal_needed_until(self) -> datetime:
        """For a run at rest: until when a resume or a retry could use its journal."""
        ended = self.ended_at or self.updated_at
        if self.is_plan:
            return ended
        if self.status is Status.PARTIAL and self.lane is None:
            return self.expires_at
        if self.status is Status.CANCELLED:
            return ended + timedelta(seconds=CANCELLATION_PERIOD)
        return ended if self.status in FINISHED else self.lapses_at

    @property
    def summary(self) -> str:
        if self.status is Status.SKIPPED:
            return f"skipped: run {self.behind} was unfinished"
        dismissed = f", {self.dismissed} of them dismissed" if self.dismissed else ""
        return f"{self.done} done, {self.failed} failed{dismissed}"

    @property
    def progress(self) -> dict[str, Any] | None:
        """How far the current step is. None for a lane, whose progress is summed into its parent's."""
        step = self.steps[-1] if self.steps and self.lane is None else None
        if step is None or step.finished or step.measure is None:
            return None
        is_moving = self.is_going and self.status not in (Status.RETRYING, Status.HELD) and not self.behind
        return measures.shown(
            step.measure,
            step=step.name,
            rows=rows_finished([step]),
            at=self.checkpoint_at if is_moving else None,
            limit=f"a hold: {self.error.code}" if self.status is Status.HELD and self.error else None,
        )

    @property
    def alerts_due(self) -> dict[str, datetime]:
        """The code of each alert that the owner will get if the run stays as it is, and when."""
        due: dict[str, datetime] = {}
        if self.is_plan:
            return due
        began = self.began_at if self.patient else self.created_at
        if (within := self.policy.expect_within) and began and self.status in ACTIVE | FINISHED:
            late_at = began + timedelta(seconds=within)
            if (self.ended_at or late_at) >= late_at:
                due["JOB_LATE"] = late_at
        since = {Status.PAUSED: self.paused_at, Status.HELD: self.held_since}.get(self.status)
        if self.approve_by:
            due["JOB_APPROVAL_DUE"] = self.approve_by - timedelta(seconds=self.policy.approve_within / 4)
        elif since and not self.stuck:
            due["JOB_LEFT_WAITING"] = since + LEFT_TOO_LONG
        if self.status in FINISHED and self.ended_at and self.parent is None and not self.only:
            if "all_failed" in self.policy.notify and any(step.failed and not step.done for step in self.steps):
                due["JOB_ALL_FAILED"] = self.ended_at
            if "empty" in self.policy.notify and not self.rows_finished:
                due["JOB_EMPTY"] = self.ended_at
        if self.status in FINISHED and self.ended_at:
            if self.differences:
                due["JOB_RETRY_DIFFERS"] = self.ended_at
            if self.open_missed_steps:
                due["JOB_STEPS_MISSED"] = self.ended_at
        return {code: at for code, at in due.items() if code not in self.alerts and self.lane is None}

    @property
    def lapses_at(self) -> datetime:
        """When the run can no longer go on or be resumed."""
        return min(self.expires_at, self.checkpoint_at + timedelta(seconds=STATE_TTL))

    @property
    def carries_values(self) -> bool:
        return any(step.collected and step.collected.last_chunk for step in self.steps)

    def without_values(self) -> Run:
        steps = (
            replace(one, collected=one.collected and replace(one.collected, last_chunk=None)) for one in self.steps
        )
        return replace(self, steps=tuple(steps))

    @property
    def watch_at(self) -> datetime | None:
        """When the sweep should next look at the run."""
        times = [*(notice.due_at for notice in self.notices), *self.alerts_due.values()]
        times += [at for at in (self.sweep_at, self.review_at, self.announce_at, self.approve_by) if at]
        if (self.commits.has_waste or self.carries_values) and not self.is_going:
            times.append(self.updated_at)
        if self.journal and not self.is_going:
            times.append(self.updated_at if self.journal is JournalState.KILLED else self.journal_needed_until)
        if self.status in ACTIVE and self.status is not Status.RUNNING:
            times.append(self.lapses_at)
        return min(times, default=None)

    def attributes(self) -> dict[str, Any]:
        """The record as people read it, with its totals worked out.

        A run is an item in `RunsTable`, with the primary key `job` and `run`. It is deleted only under the `App`'s
        `keep_runs_days`. Attributes that are not listed here are eachturn's own bookkeeping.

        - `run`, `window_start`: the run id, and when the run was due. The id ends in `@<org>` for one organisation's
          run, and in `+<digest>` for one that was started for later, for some rows or by another job.
        - `run_uid`, `format`, `trigger`: its unique id, the stored format, and what started it.
        - `origin`: the uid of the first run. Its lanes and retries share it, and so recognise its emails and calls.
        - `parent`, `lane`: for a retry or a lane, the run that it came from, and for a lane its number.
        - `status`, `summary`: its state, and words such as "197 done, 3 failed".
        - `turns`, `attempt`: the turns that succeeded, and those that have failed since the run last made progress.
        - `done`, `failed`, `passed_over`, `pages`, `counts`: totals over all steps.
        - `pause_id`: set while the run waits for approval, and new for each such pause.
        - `usage`: the rows begun, the recipients of its emails, and its money by currency in the smallest unit, with
          those of its lanes. A call in doubt counts, and a refused one does not.
        - `breach`, `raised`: the limit at which it is paused, with its figures, and the higher limits that were
          approved.
        - `progress`, `progressed_at`: how far the current step is, as in [ProgressReport](api.md#progressreport), and
          when the run last finished a row.
        - `history`: its timeline of what happened.
        - `code_version`, `request_id`, `error_at`: of the last turn, the code's version, Lambda's id and the line that
          raised.
        - `only`, `dismissed`: the rows or codes that the run is for, and how many of its failed rows are closed.
        - `differences`, `missed_steps`, `missed_steps_dismissed`: what a retry left out, and whether an operator has
          accepted the missed steps.
        - `settlements`: the last `settle` events, with what was said, by whom, when and why.
        - `failures`, `failures_truncated`: the first failed rows, and whether there are more.
        - `steps`: each step's name, totals and order and, while it is unfinished, its cursor.
        - `error`, `warnings`, `notice_error`: why it is not running, what to look into, and why the owner was not told.
        - `stuck`: why the run has been unable to move for hours, if it has.
        - `result`: what the handler returned.
        - `created_at`, `updated_at`, `checkpoint_at`, `ended_at`: times in UTC.
        - `due_at`: when the next turn may start, or the present lease ends.
        """
        stored: dict[str, Any] = attributes(self.without_values() if self.carries_values else self)
        return stored | {
            "summary": self.summary,
            "done": self.done,
            "failed": self.failed,
            "passed_over": self.passed_over,
            "pages": sum(step.pages for step in self.own_steps),
            "counts": added(self.counts_outside_rows, *(step.counts for step in self.own_steps)),
            "failures_truncated": self.failed > len(self.failures),
            "progress": attributes(self.progress),
            "usage": msgspec.structs.asdict(self.usage),
        }


def run_key(window_start: datetime) -> str:
    return iso(window_start)


def first_run_key(key: str) -> str:
    """The key of a firing's first run, from the key of that run or of one of its lanes or retries."""
    return key.partition("#")[0]


def rows_finished(steps: Iterable[Step]) -> int:
    return sum(step.done + step.failed + sum(step.passed_over.values()) for step in steps)


def added(*counts: Mapping[str, Any]) -> dict[str, Any]:
    """Adds up counts, name by name. In the function's JSON answers, a Decimal has become a float or text."""
    total: dict[str, Any] = {}
    for part in counts:
        for name, n in part.items():
            total[name] = added_exactly(total.get(name, 0), n if type(n) is int else Decimal(str(n)))
    return total


def first_failures(failures: Iterable[Failure]) -> tuple[Failure, ...]:
    """The first failures, up to the number and the size that one stored list may hold."""
    kept: list[Failure] = []
    room = FAILURES_BYTES
    for failure in failures:
        room -= size(failure)
        if room < 0 or len(kept) == MAX_FAILURES_LISTED:
            break
        kept.append(failure)
    return tuple(kept)
