"""What to do about a run. The command line shows it as commands, and the owner's notice as commands and events."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from eachturn._effects.registry import KINDS, kind_of
from eachturn._model.children import retry_prefix
from eachturn._model.encoding.codec import from_json
from eachturn._model.entries import GUARD, Entry
from eachturn._model.limits import CANCELLATION_PERIOD
from eachturn._model.run import ACTIVE, Run, Status, Trigger
from eachturn._queries import unsettled
from eachturn._queries.health import OVERDUE
from eachturn._queries.lookup import follower
from eachturn._store.runtime import Runtime

SETTLING = (
    "What is in doubt or unfinished stays listed by `eachturn unsettled` until its row is finished or you settle it. "
    "Until then, no later run pays for that row."
)

_COMMANDS = {"status": "show", "run_now": "run", "retry_failed": "retry-failed"}
# The run's place is lost, or it can hold no more, so no resume could help.
_CANNOT_GO_ON = ("FILE_CHANGED", "JOB_TOO_MANY_STEPS")


class Advice(msgspec.Struct, frozen=True):
    """`action` is an event's action or a command's name, and `job`, `run`, `force` and `fields` go with it.

    `unless` names a field that would change what `text` says. Each reader spells it in its own way.
    """

    text: str
    action: str | None = None
    job: str | None = None
    run: str | None = None
    force: bool = False
    fields: dict[str, Any] = {}
    unless: str | None = None
    # The row that a stopped run had in hand.
    stuck_on: str | None = None

    def about_skipping(self, option: str) -> str:
        """Names that row, if there is one. `option` is the reader's spelling of `skip_row`."""
        said = f"The row in hand was {self.stuck_on}. To list it as failed and go on, resume with {option}. "
        return "" if self.stuck_on is None else said

    @property
    def said(self) -> str:
        """The text, for a reader of the command line."""
        said = self.about_skipping("--skip-row") + self.text
        return f"{said} unless you add --{self.unless.replace('_', '-')}." if self.unless else said

    @property
    def words(self) -> list[str]:
        """The command's words after `eachturn`."""
        if self.action is None:
            return []
        words = [_COMMANDS.get(self.action, self.action), *filter(None, [self.job, self.run, "--force" * self.force])]
        for name, value in self.fields.items():
            if name == "happened":
                words.append("--happened" if value else "--did-not-happen")
            elif name == "row":
                words += [word for uid in value for word in ("--row", uid)]
            else:
                words += [f"--{name}", json.dumps(value) if name == "data" else value]
        return words


def when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def about_doubts(run: Run, effects: Iterable[Entry]) -> Iterator[Advice]:
    if run.lane is None and run.status not in (Status.RUNNING, Status.WAITING):
        kinds = {entry.kind for entry in effects if entry.unsettled}
        for kind in KINDS:
            if kind.name in kinds:
                may_resend = kind.resendable and run.status in (Status.PARTIAL, Status.STOPPED)
                yield Advice(kind.advice, unless="resend_in_doubt") if may_resend else Advice(f"{kind.advice}.")


def next_steps(runtime: Runtime, run: Run) -> list[Advice]:
    """What to do first, and then any other way to go on. Each command is one that the run would accept now."""
    job, now = run.job, runtime.now()
    if run.lane is not None:
        return [Advice("A lane follows its parent.", "status", job, run.parent)]
    if run.status in (Status.PARTIAL, Status.STOPPED, Status.CANCELLED):
        retries = runtime.stores.runs.starting_with(job, retry_prefix(run))
        if later := [retry for retry in retries if retry.run > run.run and retry.status is not Status.CANCELLED]:
            said = f"Its failed rows were retried. The last retry is {later[-1].status}: {later[-1].summary}."
            return [Advice(said, "status", job, later[-1].run)]
    undo_until = min(run.lapses_at, (run.ended_at or now) + timedelta(seconds=CANCELLATION_PERIOD))
    match run.status:
        case Status.SKIPPED:
            return [Advice("See the run that was in its way.", "status", job, run.behind)]
        case Status.PARTIAL if run.dismissed >= run.failed:
            return [Advice("Nothing to do: its failed rows have been dismissed.")]
        case Status.PARTIAL if run.expires_at > now:
            return _for_failed_rows(runtime, run)
        case Status.STOPPED | Status.PAUSED if run.lapses_at > now:
            return _for_halted(runtime, run)
        case Status.PARTIAL | Status.STOPPED | Status.PAUSED:
            return [_anew(runtime, run, "It is too old to go on. Start a new run.")]
        case Status.CANCELLED if undo_until > now:
            said = f"Nothing to do. If the cancel was a mistake, it can be undone until {when(undo_until)}."
            return [_unless_followed(runtime, run, said, "resume")]
        case Status.COMPLETED | Status.CANCELLED:
            return [Advice("Nothing to do.")]
    return [_for_going(runtime, run)]


def _for_going(runtime: Runtime, run: Run) -> Advice:
    job, now = run.job, runtime.now()
    if run.due_at and run.due_at + OVERDUE < now:
        return Advice(f"It should have moved on at {when(run.due_at)}. Check the stack.", "doctor")
    if run.status in (Status.RETRYING, Status.HELD) and run.due_at:
        said = f"It goes on by itself at {when(run.due_at)}. If the cause is fixed, it need not wait."
        return _unless_followed(runtime, run, said, "resume")
    if run.behind:
        return Advice("It starts when the run before it ends.", "status", job, run.behind)
    if run.status is Status.QUEUED and run.due_at and run.due_at > now:
        return Advice(f"Its next turn is at {when(run.due_at)}.", "watch", job, run.run)
    return Advice("It is under way.", "watch", job, run.run)


def _for_failed_rows(runtime: Runtime, run: Run) -> list[Advice]:
    said = "Fix the causes, then retry the failed rows. No email or payment is repeated."
    retry = _unless_followed(runtime, run, said, "retry_failed")
    codes = {failure.code for failure in run.failures}
    if doubts := _for_a_person(runtime, run, codes):
        others = run.failed - run.dismissed > len({entry.row for entry in doubts})
        said = "A retry cannot finish a row in doubt, but takes the other failed rows once their causes are fixed."
        return [*settling(run, doubts), *([replace(retry, text=retry.text if retry.force else said)] * others)]
    if "ROW_UNFINISHED" in codes:
        guards = runtime.stores.log.open_in_job(run.job, GUARD)
        if guard := next((one for one in guards if one.origin != run.origin and one.org == run.org), None):
            said = (
                f"An earlier run paid for {guard.row}, or may have, and did not finish it. Finish or settle it there."
            )
            return [Advice(said, "status", run.job, guard.run), *[retry] * (len(codes) > 1)]
    # No command is given for this, so that a script which follows the advice never closes what it could mend.
    return [retry, Advice("Rows that nobody will mend can be closed with dismiss.")]


def _for_halted(runtime: Runtime, run: Run) -> list[Advice]:
    if run.error and run.error.code in _CANNOT_GO_ON:
        cancel = Advice("It cannot go on from where it is. Cancel it.", "cancel", run.job, run.run)
        return [cancel, _anew(runtime, run, "Then mend the cause and start a new run, which begins at the first row.")]
    is_doubt = run.error is not None and run.error.code.endswith("IN_DOUBT")
    if is_doubt and (doubts := _for_a_person(runtime, run, {"IN_DOUBT"})):
        return settling(run, doubts)
    said = "Fix the error, then resume it." if run.error else "Resume it: until then it counts as unfinished."
    stuck_on = run.stuck_row.uid if run.error and run.stuck_row else None
    return [replace(_unless_followed(runtime, run, said, "resume"), stuck_on=stuck_on)]


def _for_a_person(runtime: Runtime, run: Run, codes: set[str]) -> list[Entry]:
    """The firing's doubts that going on would not settle. If a retry has asked again in vain, so would the next."""
    if not (run.doubts or any(code.endswith("IN_DOUBT") for code in codes)):
        return []
    now, was_asked = runtime.now(), run.trigger is Trigger.RETRY_FAILED
    return [
        entry
        for entry in unsettled.doubts(runtime, run.origin)
        if (was_asked and entry.asked_at) or not kind_of(entry).can_be_asked_again(entry, now)
    ]


def settling(run: Run, doubts: list[Entry]) -> list[Advice]:
    """Both answers for the oldest doubt. Only a person can know which is true."""
    entry = min(doubts, key=lambda one: one.at)
    kind, more = kind_of(entry), f" It is one of {len(doubts)} in doubt." * (len(doubts) > 1)
    whose, which = f" for {entry.row}" if entry.row else "", {"key": entry.key[:12]}
    said = f"Find out whether this {kind.noun}{whose} was made: {kind.describe(entry)}.{more} If it was not:"
    made = which | {"happened": True} | ({"id": "ID"} if kind.settles_by_id else {})
    proof = f", give {kind.service}'s id of it" * kind.settles_by_id
    return [
        Advice(said, "settle", run.job, run.first_run, fields=which | {"happened": False}),
        Advice(f"If it was{proof}:", "settle", run.job, run.first_run, fields=made),
    ]


def _anew(runtime: Runtime, run: Run, said: str) -> Advice:
    given = {"handler": run.handler if run.handler != run.job else None, "org": run.org, "data": from_json(run.data)}
    first = runtime.stores.runs.read(run.job, run.first_run) if run.parent else run
    given["row"] = list(first.only.rows) if first and first.only else None
    return Advice(said, "run_now", run.job, fields={name: value for name, value in given.items() if value is not None})


def _unless_followed(runtime: Runtime, run: Run, said: str, action: str) -> Advice:
    if (newer := follower(runtime, run)) is None:
        return Advice(said, action, run.job, run.run, force=run.status is Status.CANCELLED)
    if newer.status in ACTIVE and run.policy.overlap != "allow":
        return Advice(f"A newer run is {newer.status}, and must end first.", "status", run.job, newer.run)
    said = "A newer run may have handled the same rows, which could be emailed or billed again. If you are sure:"
    return Advice(said, action, run.job, run.run, force=True)
