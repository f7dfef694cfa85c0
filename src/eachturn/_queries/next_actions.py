"""What may be done to a run now, and what to advise its operator.

The commands refuse by these rules, the console offers what they allow, and the command line and the notices show the
advice.
"""

import json
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from eachturn._effects.registry import KINDS, kind_of
from eachturn._model.allowances import period_of
from eachturn._model.approvals import ApprovalRequest, request_of
from eachturn._model.causes import offers_changed
from eachturn._model.children import retry_prefix
from eachturn._model.declared_limits import EMAILS, ROWS
from eachturn._model.encoding.codec import digest, from_json, iso, when
from eachturn._model.entries import GUARD, Entry, MissedFiring
from eachturn._model.run import ACTIVE, FINISHED, HaltRequest, Run, Status, Trigger
from eachturn._model.transitions import HALTS_FROM
from eachturn._model.usage import figure_text
from eachturn._queries import unsettled
from eachturn._queries.lookup import follower, may_resume
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, refusal

# How late the sweep or a run's next turn may be before that counts as trouble.
OVERDUE = timedelta(minutes=10)
SETTLING = (
    "`eachturn unsettled` lists each call in doubt until you settle it, and each unfinished row until a retry finishes "
    "it or you release it with `eachturn settle --release`. Until then, later runs do not repeat that row's calls."
)

_COMMANDS = {"status": "show", "run_now": "run", "retry_failed": "retry-failed"}
# A resume cannot help with these errors: the run's place in its file is lost, or its record is full.
_CANNOT_GO_ON = ("FILE_CHANGED", "JOB_TOO_MANY_STEPS")
# These errors say that an act differs from the one made before. The operator can answer with `changed`.
_CHANGED = ("ROW_DIVERGED", "STRIPE_MISMATCH")


@dataclass(frozen=True)
class AllowedActions:
    """What a run would accept now.

    `actions` are the names of events, such as "resume", with "dismiss_missed_steps" and "dismiss_notices" for
    those forms of `dismiss`.
    `warning` says why going on needs `force`, if it does.
    """

    actions: frozenset[str] = frozenset()
    warning: str | None = None
    # Changes with each resume, retry and dismissal, so that a confirmation given before one is not accepted after it.
    state: str = ""
    # Whether the run may have met an act that has changed, so that `changed` is worth offering.
    takes_changed: bool = False


class Advice(msgspec.Struct, frozen=True):
    """One suggested step. `action` is an event or a command, and `job`, `run`, `force` and `fields` its arguments.

    `unless` names an option that would make `text` untrue, such as `resend_in_doubt`. The caller spells it as a flag or
    as an event's field.
    """

    text: str
    action: str | None = None
    job: str | None = None
    run: str | None = None
    force: bool = False
    fields: dict[str, Any] = {}
    unless: str | None = None
    # The row that was in flight when the run stopped.
    stuck_on: str | None = None
    # Why `action` needs `force`. It stands by itself, with no command after it.
    warning: str | None = None
    # Follows `text` where the command is printed next.
    lead_in: str = ""

    def about_skipping(self, option: str) -> str:
        """A sentence on how to skip the stuck row, if there is one. `option` is how the caller spells `skip_row`."""
        said = f"The row in flight was {self.stuck_on}. To list it as failed and go on, resume with {option}. "
        return "" if self.stuck_on is None else said

    @property
    def said(self) -> str:
        """The whole text, with options spelled as command-line flags."""
        said = self.about_skipping("--skip-row") + self.text + self.lead_in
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
            elif value is True:
                words.append(f"--{name.replace('_', '-')}")
            else:
                words += [f"--{name.replace('_', '-')}", json.dumps(value) if name == "data" else value]
        return words


def allowed_actions(runtime: Runtime, run: Run) -> AllowedActions:
    """The events that the run would accept now, without those that would achieve nothing, such as a second pause."""
    if run.lane is not None:
        return AllowedActions()
    actions = {request.value for request, statuses in HALTS_FROM.items() if run.status in statuses}
    if run.status is Status.PAUSED or run.request:
        actions -= {HaltRequest.PAUSE, run.request}
    retries = _retries(runtime, run)
    if not _why_no_retry(runtime, run, "retry", retries):
        actions |= {"retry_failed", "dismiss"}
    if run.status in FINISHED and run.open_missed_steps and not _later_retry(run, retries):
        actions.add("dismiss_missed_steps")
    if run.notice_error:
        actions.add("dismiss_notices")
    is_resumable = not (_why_no_resume(runtime, run, retries) or _cannot_go_on(run) or _needs_approval(runtime, run))
    if run.awaits_approval:
        actions |= {"approve", "reject"}
    if is_resumable and not _is_planning(run) and not _blocks(_newer_run(runtime, run), run):
        actions.add("resume")
    warning = next((one.warning for one in next_steps(runtime, run) if one.force and one.run == run.run), None)
    return AllowedActions(frozenset(actions), warning, state_of(run, retries), _may_have_met_a_change(run))


def state_of(run: Run, retries: list[Run]) -> str:
    """A token that changes whenever an action on the run would reach other rows than before."""
    retried = len(retries) if run.status is Status.PARTIAL else 0
    return digest(run.run, run.resumes, retried, run.dismissed, run.stuck_row and run.stuck_row.mark)[:12]


def _may_have_met_a_change(run: Run) -> bool:
    # The codes count too, since a long message is stored without the end of its remedy.
    messages = [*run.warnings, *(one.message for one in run.failures), run.error.message if run.error else ""]
    if any(map(offers_changed, messages)):
        return True
    if run.status is not Status.PARTIAL:
        return run.error is not None and run.error.code in _CHANGED
    # The run's record lists only the first of its failed rows.
    return run.failed > len(run.failures) or any(failure.code in _CHANGED for failure in run.failures)


def require_allowed(runtime: Runtime, run: Run, action: str, *, force: bool, state: str | None = None) -> None:
    """Raises the refusal, if the run does not accept `resume`, `retry_failed` or `dismiss` now.

    `state` is the run's state when the person was asked. Their answer holds for no other.
    """
    retries = _retries(runtime, run)
    if state not in (None, state_of(run, retries)):
        raise refusal_for(run, "RUN_CHANGED", "has changed since you were asked, so nothing was done.", "Look again.")
    if action == "resume":
        refused = _why_no_resume(runtime, run, retries)
    else:
        refused = _why_no_retry(runtime, run, action.partition("_")[0], retries)
    if refused := refused or (None if force else _why_force_is_needed(runtime, run, retries)):
        raise refused


def _needs_approval(runtime: Runtime, run: Run) -> bool:
    """Whether a resume would only pause again. That is not so once the day or month of its limit is over."""
    per, now = run.breach.per if run.breach else None, runtime.now()
    return run.awaits_approval and period_of(per, run.paused_at or now) == period_of(per, now)


def require_no_approval(runtime: Runtime, run: Run) -> None:
    """Refuses to resume a run that only `approve` can carry on, and gives that command."""
    if (request := request_of(run)) and _needs_approval(runtime, run):
        approve = _for_approval(run, request)[0]
        command = shlex.join(["eachturn", *approve.words])
        remedy = f"{approve.lead_in} Use: {command}".lstrip()
        why = f"waits for approval, which a resume cannot give. {request.text}"
        raise refusal_for(run, "NEEDS_APPROVAL", why, remedy)


def _for_approval(run: Run, request: ApprovalRequest) -> list[Advice]:
    """The two answers. The new limit is left for the person to fill in, so that no script approves by rote."""
    pause, limit, lead_in = {"pause": request.pause}, {}, ""
    if (figure := request.figure) and request.least is not None:
        is_money = figure not in (ROWS, EMAILS)
        limit = {"money": f"{figure}=N"} if is_money else {figure: "N"}
        unit = f", in the smallest unit: at least {request.least} ({figure_text(figure, request.least)})"
        lead_in = f" N is the new total{unit if is_money else f': at least {request.least}'}."
    who = f" It must be someone other than {request.not_by}." if request.not_by else ""
    until = f" It is cancelled at {when(request.expires_at)} if nobody does." if request.expires_at else ""
    said = f"If this is as it should be, approve it.{who}{until} {request.effect}"
    see = [
        Advice("The whole plan has its largest rows and sample emails.", "plan", run.job, fields={"show": request.plan})
    ]
    return [
        Advice(said, "approve", run.job, run.run, fields=pause | limit, lead_in=lead_in),
        Advice("If not, reject it. It then ends, and does nothing more.", "reject", run.job, run.run, fields=pause),
        *(see if request.plan else ()),
    ]


def refusal_for(run: Run, code: str, why: str, remedy: str = "", choices: Iterable[str] = ()) -> BadEvent:
    return refusal(code, f"Run {run.run} of {run.job!r} {why}", remedy, choices)


def _why_no_resume(runtime: Runtime, run: Run, retries: list[Run]) -> BadEvent | None:
    if not may_resume(runtime, run):
        why = f"is {run.status}. Resume is for a stopped, paused, retrying or held run."
        return refusal_for(run, "WRONG_STATUS", why)
    if run.lapses_at <= runtime.now():
        return refusal_for(run, "TOO_OLD", f"could be resumed only until {iso(run.lapses_at)}. Start a new run.")
    if run.status is Status.CANCELLED and _undo_until(run) <= runtime.now():
        why = "was cancelled more than 3 days ago and cannot be resumed. Start a new run."
        return refusal_for(run, "TOO_OLD", why)
    if run.trigger is Trigger.RETRY_FAILED and retries[-1].run != run.run:
        return _replaced_by(run, retries[-1])
    return None


def _why_no_retry(runtime: Runtime, run: Run, verb: str, retries: list[Run]) -> BadEvent | None:
    """Why the run's failed rows cannot be retried or dismissed."""
    if run.status is Status.COMPLETED:
        return refusal_for(run, "WRONG_STATUS", f"completed, so no failed rows are left to {verb}. Start a new run.")
    if run.status is not Status.PARTIAL:
        return refusal_for(run, "WRONG_STATUS", f"is {run.status}. Let it end, resuming it if need be; then {verb}.")
    if run.expires_at <= runtime.now():
        return refusal_for(run, "TOO_OLD", "began more than 90 days ago, so its log is gone. Start a new run.")
    later = _later_retry(run, retries)
    return _replaced_by(run, later) if later else None


def _why_force_is_needed(runtime: Runtime, run: Run, retries: list[Run]) -> BadEvent | None:
    remedy = 'To go ahead all the same, add "force": true.'
    if run.status is Status.CANCELLED:
        return refusal_for(run, "NEEDS_FORCE", "was cancelled.", remedy)
    if newer := _newer_run(runtime, run):
        risk = "which may have handled the same rows: they would be emailed or billed again."
        return refusal_for(run, "NEEDS_FORCE", f"was followed by run {newer.run}, {risk}", remedy)
    if begun := next((retry for retry in reversed(retries) if retry.run > run.run and retry.done), None):
        risk = "A new retry would repeat their writes, though no email or payment. You can resume that run instead."
        if any(step.batched for step in begun.steps):
            risk = "A new retry could repeat the calls of its batches. You can resume that run instead."
        return refusal_for(begun, "NEEDS_FORCE", f"was cancelled with {begun.done:,} rows done. {risk}", remedy)
    return None


def _replaced_by(run: Run, retry: Run) -> BadEvent:
    return refusal_for(run, "ALREADY_RETRIED", f"has been replaced by the retry {retry.run}. Act on that one.")


def _retries(runtime: Runtime, run: Run) -> list[Run]:
    """The retries of the run's firing, oldest first. A first run has none until it has ended as partial."""
    may_have_any = run.status is Status.PARTIAL or run.trigger is Trigger.RETRY_FAILED
    return runtime.stores.runs.starting_with(run.job, retry_prefix(run)) if may_have_any else []


def _later_retry(run: Run, retries: list[Run]) -> Run | None:
    return next((one for one in reversed(retries) if one.run > run.run and one.status is not Status.CANCELLED), None)


def _newer_run(runtime: Runtime, run: Run) -> Run | None:
    """A later run that may have handled this one's rows. A run that has yet to get its lock has no rows to repeat."""
    return None if run.patient and run.gated and run.began_at is None else follower(runtime, run)


def _blocks(newer: Run | None, run: Run) -> bool:
    """Whether `newer` holds the lock that `run` needs."""
    return newer is not None and newer.status in ACTIVE and run.policy.overlap != "allow"


def _cannot_go_on(run: Run) -> bool:
    return run.status in (Status.STOPPED, Status.PAUSED) and run.error is not None and run.error.code in _CANNOT_GO_ON


def _undo_until(cancelled: Run) -> datetime:
    return min(cancelled.lapses_at, cancelled.journal_needed_until)


def about_doubts(run: Run, effects: Iterable[Entry]) -> Iterator[Advice]:
    """Advice for each kind of effect that the run has in doubt."""
    if run.lane is None and run.status not in (Status.RUNNING, Status.WAITING):
        kinds = {entry.kind for entry in effects if entry.unsettled}
        for kind in KINDS:
            if kind.name in kinds:
                may_resend = kind.resendable and run.status in (Status.PARTIAL, Status.STOPPED)
                yield Advice(kind.advice, unless="resend_in_doubt") if may_resend else Advice(f"{kind.advice}.")


def next_steps(runtime: Runtime, run: Run) -> list[Advice]:
    """What to do first, and then any other way to go on. Each command is one that the run would accept now."""
    job = run.job
    if run.lane is not None:
        return [Advice("A lane follows its parent.", "status", job, run.parent)]
    if not run.is_going and (later := _later_retry(run, _retries(runtime, run))):
        said = f"Its failed rows were retried. The last retry is {later.status}: {later.summary}."
        return [Advice(said, "status", job, later.run)]
    return [*_for_status(runtime, run), *_for_outdated_results(run)]


def _for_status(runtime: Runtime, run: Run) -> list[Advice]:
    job, now = run.job, runtime.now()
    if run.status in FINISHED and run.open_missed_steps:
        has_rows_to_retry = run.dismissed < run.failed and run.expires_at > now
        return [*(_for_failed_rows(runtime, run) if has_rows_to_retry else ()), *_for_missed_steps(runtime, run)]
    if run.differences and run.leaves_firing_whole:
        return [Advice("The retry left out what would now differ outside the loops. Put that right by hand.")]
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
            return [_start_again(runtime, run, "It is too old to go on. Start a new run.")]
        case Status.CANCELLED if run.error and run.error.code == "JOB_APPROVAL_EXPIRED":
            return [_start_again(runtime, run, "If it is still wanted, start a new run, which plans again.")]
        case Status.CANCELLED if _undo_until(run) > now:
            undo = f"If the cancel was a mistake, it can be undone until {when(_undo_until(run))}."
            return [_go_on(runtime, run, f"Nothing to do. {undo}", "resume", warning=undo)]
        case Status.COMPLETED | Status.CANCELLED:
            return [Advice("Nothing to do.")]
    return [_for_going(runtime, run)]


def _is_planning(run: Run) -> bool:
    return run.status is Status.HELD and run.error is not None and run.error.code == "JOB_PLANNING"


def _for_going(runtime: Runtime, run: Run) -> Advice:
    job, now = run.job, runtime.now()
    if run.due_at and run.due_at + OVERDUE < now:
        return Advice(f"It should have moved on at {when(run.due_at)}. Check the stack.", "doctor")
    if _is_planning(run):
        return Advice("It is making its plan. The owner is told when that is ready to approve.", "watch", job, run.run)
    if run.status in (Status.RETRYING, Status.HELD) and run.due_at:
        said = f"It goes on by itself at {when(run.due_at)}. If the cause is fixed, it need not wait."
        return _go_on(runtime, run, said, "resume")
    if run.behind:
        return Advice("It starts when the run before it ends.", "status", job, run.behind)
    if run.status is Status.QUEUED and run.due_at and run.due_at > now:
        return Advice(f"Its next turn is at {when(run.due_at)}.", "watch", job, run.run)
    return Advice("It is under way.", "watch", job, run.run)


def _for_failed_rows(runtime: Runtime, run: Run) -> list[Advice]:
    said = "Fix the causes, then retry the failed rows. No email or payment is repeated."
    retry = _go_on(runtime, run, said, "retry_failed")
    codes = {failure.code for failure in run.failures}
    if doubts := _doubts_to_settle(runtime, run, codes):
        others = run.failed - run.dismissed > len({entry.row for entry in doubts})
        said = "A retry cannot finish a row in doubt, but takes the other failed rows once their causes are fixed."
        return [*_how_to_settle(run, doubts), *([replace(retry, text=retry.text if retry.force else said)] * others)]
    if "ROW_UNFINISHED" in codes:
        guards = runtime.stores.log.open_in_job(run.job, GUARD)
        if guard := next((one for one in guards if one.origin != run.origin and one.org == run.org), None):
            said = (
                f"An earlier run made a call for {guard.row or 'one of these rows'}, or may have, and did not finish "
                "it. Finish or release it there."
            )
            return [Advice(said, "status", run.job, guard.run), *[retry] * (len(codes) > 1)]
    changed = next((failure for failure in run.failures if failure.code in _CHANGED), None)
    answers = _how_to_answer_a_change(replace(retry, fields={"row": [changed.uid]}), changed.uid) if changed else []
    # Dismissing gets no command, so that a script which follows the advice never dismisses a row that can be fixed.
    return [retry, *answers, Advice("Rows that nobody will mend can be dismissed.")]


def _how_to_answer_a_change(go_on: Advice, who: str) -> list[Advice]:
    """`go_on` with each value of `changed`. There are none while a newer run keeps this one from going on."""
    if go_on.action not in ("resume", "retry_failed"):
        return []
    same = (
        f"What {who} would do has changed since it first acted, and the error names both. "
        "You can say that it is the same email, call or write, which must not be made again."
    )
    new = "Or you can say that it is a new one, to be made as well as the first."
    return [
        replace(go_on, text=text, lead_in="", fields=go_on.fields | {"changed": word})
        for word, text in (("same", same), ("new", new))
    ]


def _for_outdated_results(run: Run) -> list[Advice]:
    """It is given while rows are still failed too, since some may never be mended."""
    if not (run.differences and run.status in FINISHED):
        return []
    said = "A file or email that was made from the results lacks the retried rows. Download the whole CSV, and send it."
    steps = [step.name for step in run.steps if step.collected and step.whole.retried]
    return [Advice(said, "results", run.job, run.run, fields={"step": name}) for name in steps]


def _for_missed_steps(runtime: Runtime, run: Run) -> list[Advice]:
    said = (
        f"These steps have missed rows: {', '.join(run.missed_steps)}. A new run takes them, if its filters find them. "
        "It also emails and bills again any other row that they find."
    )
    accept = "Or go on without those rows, which lets any job that follows this one start."
    return [
        _start_again(runtime, run, said),
        Advice(accept, "dismiss", run.job, run.run, fields={"missed_steps": True}),
    ]


def _for_halted(runtime: Runtime, run: Run) -> list[Advice]:
    if request := request_of(run):
        answers = _for_approval(run, request)
        if not _needs_approval(runtime, run):
            answers.insert(
                0, _go_on(runtime, run, "Its limit has started afresh since it paused. Resume it.", "resume")
            )
        return answers
    if _cannot_go_on(run):
        cancel = Advice("It cannot go on from where it is. Cancel it.", "cancel", run.job, run.run)
        return [
            cancel,
            _start_again(runtime, run, "Then mend the cause and start a new run, which begins at the first row."),
        ]
    is_doubt = run.error is not None and run.error.code.endswith("IN_DOUBT")
    if is_doubt and (doubts := _doubts_to_settle(runtime, run, {"IN_DOUBT"})):
        return _how_to_settle(run, doubts)
    said = "Fix the error, then resume it." if run.error else "Resume it: until then it counts as unfinished."
    if run.error and run.error.code == "JOB_ROWS_UNFINISHED":
        said = (
            "Row after row made a call and then failed. Fix the cause, which their failures give, and resume it. "
            "Once it has ended, retry the failed rows: that finishes them without repeating their calls."
        )
    stuck_on = run.stuck_row.uid if run.error and run.stuck_row else None
    resume = _go_on(runtime, run, said, "resume")
    answers = _how_to_answer_a_change(resume, "the job") if _may_have_met_a_change(run) else []
    return [replace(resume, stuck_on=stuck_on), *answers]


def _doubts_to_settle(runtime: Runtime, run: Run, codes: set[str]) -> list[Entry]:
    """The firing's doubts that only a person can resolve: the service cannot be asked again, or a retry already has."""
    if not (run.doubts or any(code.endswith("IN_DOUBT") for code in codes)):
        return []
    now, was_asked = runtime.now(), run.trigger is Trigger.RETRY_FAILED
    return [
        entry
        for entry in unsettled.doubts(runtime, run.origin)
        if (was_asked and entry.asked_at) or not kind_of(entry).can_be_asked_again(entry, now)
    ]


def _how_to_settle(run: Run, doubts: list[Entry]) -> list[Advice]:
    """The two `settle` commands for the oldest doubt: one for if it was made, and one for if it was not."""
    entry = min(doubts, key=lambda one: one.at)
    kind, more = kind_of(entry), f" It is one of {len(doubts)} in doubt." * (len(doubts) > 1)
    whose, which = f" for {entry.row}" if entry.row else "", {"key": entry.key[:12], "made_at": iso(entry.at)}
    said = f"Find out whether this {kind.noun}{whose} was made: {kind.describe(entry)}.{more} If it was not:"
    made = which | {"happened": True} | ({"id": "ID"} if kind.settles_by_id else {})
    proof = f", give {kind.service}'s id of it" * kind.settles_by_id
    return [
        Advice(said, "settle", run.job, run.first_run, fields=which | {"happened": False}),
        Advice(f"If it was{proof}:", "settle", run.job, run.first_run, fields=made),
    ]


def _start_again(runtime: Runtime, run: Run, said: str) -> Advice:
    given = {"handler": run.handler if run.handler != run.job else None, "org": run.org, "data": from_json(run.data)}
    first = runtime.stores.runs.read(run.job, run.first_run) if run.parent else run
    given["row"] = list(first.only.rows) if first and first.only else None
    return Advice(said, "run_now", run.job, fields={name: value for name, value in given.items() if value is not None})


def _go_on(runtime: Runtime, run: Run, said: str, action: str, *, warning: str | None = None) -> Advice:
    """Advises `action`, with `force` if it needs that, or advises waiting for a newer run that holds the lock."""
    if (newer := _newer_run(runtime, run)) is None:
        return Advice(said, action, run.job, run.run, force=warning is not None, warning=warning)
    if _blocks(newer, run):
        return Advice(f"A newer run is {newer.status}, and must end first.", "status", run.job, newer.run)
    warning = "A newer run may have handled the same rows, which could be emailed or billed again."
    return Advice(warning, action, run.job, run.run, force=True, warning=warning, lead_in=" If you are sure:")


def backfill_advice(runtime: Runtime, job: str, firing: MissedFiring) -> Advice:
    """Advises a backfill, with `force` if the missed time is before the job's first run, since it then needs that."""
    whose = {"org": firing.org} if firing.org else {}
    said = f"The scheduled run for {when(firing.time)}{f' of {firing.org}' if firing.org else ''} never started."
    first = runtime.stores.runs.earliest(job)
    if force := first is None or firing.time < first.window_start:
        said += " The job has no earlier run, so make sure that no other system has done that work."
    return Advice(said, "backfill", job, force=force, fields={"from": iso(firing.time)} | whose)
