"""Sends notices to the owner, by email and to the stack's SNS topic.

A run's notice is leased, sent, then cleared, so it is never lost and repeats only after a crash.
"""

from __future__ import annotations

import json
import shlex
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from botocore.exceptions import BotoCoreError, ClientError
from msgspec.structs import replace

from eachturn._model.causes import with_step_labels
from eachturn._model.encoding.codec import cut
from eachturn._model.entries import Beat, MissedFiring, new_id
from eachturn._model.limits import ERROR_BYTES, MESSAGE_BYTES, RUN_LIFETIME
from eachturn._model.run import Notice, Run, Status
from eachturn._model.transitions import MAX_NAMED
from eachturn._store.aws_errors import AWS_ERRORS
from eachturn._store.runtime import Runtime
from eachturn.errors import Refusal, SetupError

# Most turns owe no notice, so the code for advice and for email is imported only when one is sent.
if TYPE_CHECKING:
    from eachturn._queries.next_actions import Advice

_FIRST_LEASE = 120
_LONGEST_LEASE = 6 * 3_600
BETWEEN_REFUSALS = timedelta(hours=1)
_SNS_SUBJECT = 99
# The word in the subject, for a notice that is not about a change of status.
_ALERTS = {
    "JOB_STUCK": "stuck",
    "JOB_LATE": "late",
    "JOB_LEFT_WAITING": "left waiting",
    "JOB_ALL_FAILED": "all failed",
    "JOB_EMPTY": "empty",
    "JOB_FOLLOWERS_WAIT": "holds up other jobs",
    "JOB_RETRY_DIFFERS": "differs after a retry",
    "JOB_STEPS_MISSED": "missed rows",
    "JOB_LIMIT_REACHED": "reached a limit",
    "JOB_CANARY": "needs approval",
    "JOB_NEEDS_APPROVAL": "needs approval",
    "JOB_APPROVAL_LAPSED": "needs approval",
    "JOB_APPROVAL_DUE": "still needs approval",
    "JOB_APPROVAL_EXPIRED": "was not approved",
}


def send_owed(runtime: Runtime, run: Run) -> Run:
    for notice in run.notices:
        run = _send(runtime, run, notice.id)
    return run


def _send(runtime: Runtime, run: Run, number: int) -> Run:
    store, lease, now = runtime.stores.runs, new_id(), runtime.now()
    leased = store.change(run, lambda stored: _leased(stored, number, lease, now))
    if leased is None:
        return run
    notice = next(notice for notice in leased.notices if notice.id == number)
    sent_to, errors = _tell_owner(runtime, run.job, *_worded(runtime, leased, notice), skip=notice.sent_to)
    if not errors:
        runtime.log.info("notice.sent", job=run.job, run=run.run, status=notice.status)
        return store.change(leased, lambda stored: _settled(stored, number, None, None)) or leased
    fault = "has been told only in part" if sent_to else "has not been told"
    said = cut(f"The owner {fault}, and this will be tried again: {errors[0]}", MESSAGE_BYTES)
    runtime.log.error("notice.refused", job=run.job, run=run.run, tries=notice.tries)
    given_up = now > run.expires_at + timedelta(seconds=RUN_LIFETIME)
    return store.change(leased, lambda stored: _settled(stored, number, None if given_up else sent_to, said)) or leased


def _leased(run: Run, number: int, lease: str, now: datetime) -> Run | None:
    notice = next((notice for notice in run.notices if notice.id == number), None)
    if notice is None or notice.due_at > now:
        return run if notice and notice.lease == lease else None
    until = now + timedelta(seconds=min(_FIRST_LEASE * 2 ** min(notice.tries, 10), _LONGEST_LEASE))
    taken = replace(notice, lease=lease, due_at=until, tries=notice.tries + 1)
    return replace(run, notices=tuple(taken if other is notice else other for other in run.notices))


def _settled(run: Run, number: int, sent_to: tuple[str, ...] | None, error: str | None) -> Run:
    """Records the channels that the notice has gone to. With `sent_to` None, removes the notice."""
    if sent_to is None:
        kept = tuple(one for one in run.notices if one.id != number)
    else:
        kept = tuple(replace(one, sent_to=sent_to) if one.id == number else one for one in run.notices)
    return replace(run, notices=kept, notice_error=error)


def _worded(runtime: Runtime, run: Run, notice: Notice) -> tuple[str, list[str]]:
    """Returns the word for the notice's subject, such as "stopped", and the paragraphs of its body."""
    from eachturn._queries.next_actions import SETTLING, Advice, next_steps

    alert, settings = _ALERTS.get(notice.error.code if notice.error else ""), runtime.settings
    paragraphs = [f"Run {run.run} of {run.job}, in the stack {settings.stack}, is {notice.status}: {notice.summary}."]
    if (alert or notice.status is Status.STOPPED) and notice.error:
        paragraphs.append(f"{notice.error.code}: {notice.error.message}")
    if notice.error and notice.error.code == "JOB_RETRY_DIFFERS":
        paragraphs.append("\n".join(run.differences))
    if notice.status is Status.STOPPED and run.error_at:
        paragraphs.append(f"It was raised at {run.error_at}.")
    if notice.status is Status.SKIPPED:
        paragraphs.append(
            "`eachturn backfill` makes up for a skipped run. If the same cause skips more runs, you will not be "
            "told of each. To hear of none, leave `skipped` out of the job's `notify`."
        )
    if notice.status is Status.PARTIAL:
        paragraphs.append("\n".join(f"{row.uid}: {row.code}: {row.message}" for row in run.failures[:10]))
    if notice.unsettled:
        more = ["And more."] * (len(notice.unsettled) > MAX_NAMED)
        paragraphs.append("\n".join(["These need a person:", *notice.unsettled[:MAX_NAMED], *more]))
        paragraphs.append(SETTLING)
    if run.awaits_approval and run.seq != notice.id and run.error:
        # A reminder repeats what the first notice said.
        paragraphs.append(run.error.message)
    breach = run.breach if run.awaits_approval else None
    if breach and breach.needed and not breach.reported and breach.usual is None:
        paragraphs.append("There are no usual figures yet, since the job has no finished run to compare with.")
    steps = next_steps(runtime, run)
    if alert == "empty":
        steps = [Advice("See what its loops would meet now.", "try", run.job)]
    paragraphs += [_as_command(runtime, advice) for advice in steps if advice.action or advice is steps[0]]
    # Offer only resume and retry_failed as events to paste. One that starts a run or settles a doubt is too risky.
    first = steps[0]
    acts = first.action in ("resume", "retry_failed")
    event = {"action": first.action if acts else "status", "job": run.job, "run": run.run}
    skipping = ' To skip the row, add "skip_row": true.' * bool(first.stuck_on)
    purpose = "Without the command line, send" if acts else "To see the whole run, send"
    paragraphs.append(f"{purpose} this test event in the Lambda console.{skipping}")
    paragraphs.append(json.dumps(event | ({"force": True} if first.force else {})))
    return alert or notice.status.value, paragraphs


def _as_command(runtime: Runtime, advice: Advice) -> str:
    command = shlex.join(["eachturn", *advice.words, "--stack", runtime.settings.stack])
    return f"{advice.said}\n{command}" if advice.action else advice.said


def send_missed_firings(runtime: Runtime, job: str, missed: list[MissedFiring]) -> bool:
    """Tells the owner of missed firings. Returns whether the email or the topic took the notice."""
    from eachturn._queries.next_actions import backfill_advice

    # The alarm on this metric goes by SNS, and so arrives even if the email does not.
    runtime.measure(RunsStopped=1)
    paragraphs = [
        f"FIRING_MISSED: In the stack {runtime.settings.stack}, {len(missed):,} of the schedules of {job} should have "
        "fired, and no run was started. `eachturn doctor` looks for the cause. Each command runs what was missed.",
        *(_as_command(runtime, backfill_advice(runtime, job, one)) for one in missed[:MAX_NAMED]),
        "You will not be told of these schedules again until they have fired.",
    ]
    return bool(_tell_owner(runtime, job, "missed", paragraphs)[0])


def send_sweep_failures(runtime: Runtime, codes: dict[tuple[str, str], str]) -> bool:
    """Tells the owner of runs that the sweep keeps failing on, and returns whether SES took the email."""
    paragraphs = [
        f"JOB_STUCK: In the stack {runtime.settings.stack}, the sweep has been failing on these runs for hours:",
        "\n".join(f"Run {run} of {job}: {code}" for (job, run), code in list(codes.items())[:20]),
        "They cannot move until that is fixed. See sweep.failed in the function's logs, and check that the function "
        "may read and write RunsTable, and that it is no older than the release that wrote them.",
    ]
    return bool(_tell_owner(runtime, "runs", "stuck", paragraphs)[0])


def send_refused_firing(runtime: Runtime, job: str, firing: str, refused: Refusal) -> None:
    """Tells the owner that a schedule started nothing. Many may fire together, so a job gets one email in an hour."""
    log, now = runtime.stores.log, runtime.now()
    runtime.log.error("firing.refused", job=job, run=firing, code=refused.code)
    # The alarm on this metric goes by SNS, and so arrives even if the email does not.
    runtime.measure(RunsStopped=1)
    paragraphs = [
        f"The scheduled run {firing} of {job}, in the stack {runtime.settings.stack}, was refused and did not start.",
        cut(f"{refused.code}: {refused.reason} {refused.remedy}".rstrip(), ERROR_BYTES),
        "Fix the schedule or the job. `eachturn backfill` then starts the runs that were missed. "
        "For the next hour, further refusals of this job are only logged, as firing.refused.",
    ]
    try:
        is_due = (last := log.last_refusal_told(job)) is None or now >= last.at + BETWEEN_REFUSALS
        if is_due and _tell_owner(runtime, job, "refused", paragraphs)[0]:
            log.refusal_told(job, Beat(at=now))
    except AWS_ERRORS:
        runtime.measure(NoticesRefused=1)


def _tell_owner(
    runtime: Runtime, about: str, word: str, paragraphs: list[str], *, skip: tuple[str, ...] = ()
) -> tuple[tuple[str, ...], list[Exception]]:
    """Sends by email, and to the stack's topic if it has one. Returns the channels that worked, and the errors."""
    subject, text = f"[{runtime.settings.stack}] {about} {word}", with_step_labels("\n\n".join(paragraphs))
    ways = {"email": _email} | ({"topic": _publish} if runtime.settings.notice_topic else {})
    sent_to, errors = skip, list[Exception]()
    for way, send in ways.items():
        try:
            if way not in skip:
                send(runtime, subject, text, word)
                sent_to += (way,)
        except (BotoCoreError, ClientError, SetupError) as error:
            runtime.measure(NoticesRefused=1)
            errors.append(error)
    return sent_to, errors


def _email(runtime: Runtime, subject: str, text: str, word: str) -> None:
    from eachturn._effects.email import ses
    from eachturn._effects.email.message import ComposedEmail, configured

    settings = runtime.settings
    message = ComposedEmail(
        sender=configured(settings.notice_sender, "EACHTURN_NOTICE_SENDER"),
        to=[configured(settings.owner_email, "EACHTURN_OWNER_EMAIL")],
        subject=subject,
        text=text,
    )
    runtime.client("sesv2").send_email(**ses.request(settings, message, {"eachturn-notice": word.replace(" ", "-")}))


def _publish(runtime: Runtime, subject: str, text: str, word: str) -> None:
    runtime.client("sns").publish(
        TopicArn=runtime.settings.notice_topic,
        Subject=subject[:_SNS_SUBJECT],
        Message=text,
        MessageAttributes={"notice": {"DataType": "String", "StringValue": word}},
    )
