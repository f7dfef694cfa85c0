"""A run's pages, and its actions: pause, resume, cancel, retry and dismiss. All but pause ask first."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal

from starlette.responses import Response, StreamingResponse

from eachturn import AllowedActions, Explanation, Finding, Report
from eachturn._model.causes import cause_of, decline_in_words
from eachturn._model.exports import BYTE_ORDER_MARK, CONTENT_TYPES, Format
from eachturn._model.limits import MAX_CHOSEN
from eachturn._parallel import Readers
from eachturn.console._jobs import followers
from eachturn.console._paging import by_reading, with_total
from eachturn.console._request import Visit
from eachturn.console._start import previewed
from eachturn.console._templates import run_path
from eachturn.errors import Refused

Action = Literal["resume", "cancel", "retry_failed", "dismiss"]

# The refusals of an action that no longer fits its run. Those with no sentence here get one from the run's history.
_STALE = dict.fromkeys(("RUN_CHANGED", "WRONG_STATUS", "ALREADY_RETRIED", "NEEDS_APPROVAL", "STALE_APPROVAL"), "") | {
    "NO_SUCH_FAILURE": "Some of those rows have been finished or dismissed, or can no longer be retried.",
    "TOO_OLD": "This run is too old to go on. Start a new one.",
}
_DID = {event: event for event in ("paused", "resumed", "cancelled", "approved", "rejected")} | {
    "dismissed": "dismissed failed rows of",
    "dismissed_missed_steps": "gone on without the missed rows of",
    "dismissed_notices": "stopped trying to tell the owner of",
}
# `Report.only` names its causes first, and then its codes and rows.
_CHOSEN_CAUSES = re.compile(r"cause \w+(, cause \w+)*")
_NOW = {"partial": "has ended with failed rows", "completed": "has completed", "queued": "is under way"}


def only_for(visit: Visit, run: Report) -> str | None:
    """The rows that a run was limited to. A cause's id is replaced by its words, from the run that was retried."""
    if not (run.only and run.parent and (chosen := _CHOSEN_CAUSES.match(run.only))):
        return run.only
    words = {}
    # The retried run may have been deleted since.
    with suppress(Refused):
        for one in visit.client.explain(run.job, run.parent, org=visit.org, other_runs=False).causes:
            declined = one.decline_code and f"Declined: {decline_in_words(one.decline_code)}"
            words[one.id] = f"“{declined or cause_of(one.message, one.code)}”"
    causes = dict.fromkeys(words.get(one, "one chosen cause") for one in re.findall(r"cause (\w+)", chosen[0]))
    return f"Rows that failed with {' or '.join(causes)}{run.only[chosen.end() :]}"


def run_page(visit: Visit, job: str, run: str) -> Response:
    explained = visit.client.explain(job, run, org=visit.org, other_runs=False)
    return visit.render(
        "run.html",
        explained=explained,
        run=explained.report,
        only_for=only_for(visit, explained.report),
        allowed=visit.client.allowed_actions(explained.report),
        # The quota is the whole account's.
        quota=None if visit.org else explained.ses_quota,
    )


def failures_page(visit: Visit, job: str, run: str) -> Response:
    report, cause = visit.client.get(job, run, org=visit.org), visit.query.get("cause") or None
    page = visit.client.failures_page(report, cause=cause, start=visit.query.get("from"))
    allowed = visit.client.allowed_actions(report)
    return visit.render("failures.html", run=report, page=page, cause=cause, allowed=allowed, most=MAX_CHOSEN)


def failures_csv(visit: Visit, job: str, run: str) -> Response:
    report = visit.client.get(job, run, org=visit.org)
    pieces = visit.client.failures_csv(report, cause=visit.query.get("cause") or None)
    return _download(pieces, f"{job}-{report.run}-failures", "csv")


def results_file(visit: Visit, job: str, run: str) -> Response:
    report = visit.client.get(job, run, org=visit.org)
    file_format: Format = "jsonl" if visit.query.get("format") == "jsonl" else "csv"
    pieces = visit.client.results(report, step=visit.query.get("step") or None, format=file_format)
    return _download(pieces, f"{job}-{report.run}-results", file_format)


def _download(pieces: Iterator[str], name: str, file_format: Format) -> Response:
    # Read the first piece now, while an error can still become a page.
    body = chain([BYTE_ORDER_MARK * (file_format == "csv") + next(pieces)], pieces)
    filename = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name)}.{file_format}"
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return StreamingResponse(body, media_type=CONTENT_TYPES[file_format], headers=headers)


def effects_page(visit: Visit, job: str, run: str) -> Response:
    report = visit.client.get(job, run, org=visit.org)
    total = None

    def read(limit: int) -> tuple[Sequence[Finding], bool]:
        nonlocal total
        effects = visit.client.effects(report, limit=limit)
        total = effects.total
        return effects.found, effects.truncated

    paged = by_reading(visit, read)
    return visit.render("effects.html", run=report, paged=with_total(paged, total))


def pause(visit: Visit, job: str, run: str) -> Response:
    paused = visit.client.pause(job, run, org=visit.org, by=visit.by)
    return visit.redirect(run_path(job, paused.run))


def cancel(visit: Visit, job: str, run: str) -> Response:
    return _confirm_or_act(visit, "cancel", job, run)


def resume(visit: Visit, job: str, run: str) -> Response:
    ticked = {name: name in visit.form for name in ("force", "resend_in_doubt", "skip_row")}
    return _confirm_or_act(visit, "resume", job, run, **ticked, changed=_changed(visit))


def retry(visit: Visit, job: str, run: str) -> Response:
    ticked = {name: name in visit.form for name in ("force", "resend_in_doubt")}
    return _confirm_or_act(visit, "retry_failed", job, run, **ticked, changed=_changed(visit), **_chosen(visit))


def dismiss(visit: Visit, job: str, run: str) -> Response:
    if "notices" in visit.given:
        return _dismiss_notices(visit, job, run)
    if "missed_steps" not in visit.given:
        return _confirm_or_act(visit, "dismiss", job, run, **_chosen(visit))
    report, allowed = _require_allowed(visit, "dismiss_missed_steps", job, run)
    if visit.is_asking:
        return visit.render("missed_steps.html", run=report, allowed=allowed, followers=followers(visit, job))
    visit.client.dismiss(report, org=visit.org, missed_steps=True, by=visit.by, why=visit.why)
    return visit.redirect(run_path(job, report.run), notice="The missed rows no longer hold anything up.")


def _dismiss_notices(visit: Visit, job: str, run: str) -> Response:
    report, allowed = _require_allowed(visit, "dismiss_notices", job, run)
    if visit.is_asking:
        return visit.render("untold.html", run=report, allowed=allowed)
    visit.client.dismiss(report, org=visit.org, notices=True, by=visit.by, why=visit.why)
    return visit.redirect(run_path(job, report.run), notice="Those messages to the owner will not be sent.")


def preview_retry(visit: Visit, job: str, run: str) -> Response:
    report, allowed = _require_allowed(visit, "retry_failed", job, run)
    if visit.is_from_elsewhere:
        return _confirmation(visit, "retry_failed", report, allowed)
    answer = visit.client.try_retry(report, org=visit.org, **_chosen(visit))
    return visit.render("retry_preview.html", run=report, only=_chosen(visit), **previewed(answer))


def _confirm_or_act(visit: Visit, action: Action, job: str, run: str, **options: Any) -> Response:
    """A GET shows the confirmation. A POST calls the client's method that is named `action`."""
    report, allowed = _require_allowed(visit, action, job, run)
    if visit.is_asking:
        return _confirmation(visit, action, report, allowed)
    if action != "cancel":
        options["state"] = allowed.state
    try:
        changed = getattr(visit.client, action)(report, org=visit.org, by=visit.by, why=visit.why, **options)
    except Refused as error:
        if error.code != "NEEDS_FORCE":
            raise
        return _confirmation(visit, action, report, replace(allowed, warning=error.reason), status=409)
    notice = "Those rows no longer ask for attention." if action == "dismiss" else None
    return visit.redirect(run_path(job, changed.run), notice=notice)


def _require_allowed(visit: Visit, action: str, job: str, run: str) -> tuple[Report, AllowedActions]:
    """Also refuses a form that was shown before the run's last resume, retry or dismissal."""
    report = visit.client.get(job, run, org=visit.org)
    allowed = visit.client.allowed_actions(report)
    if action not in allowed.actions or not (visit.is_asking or visit.form.get("state") == allowed.state):
        raise Refused("The run has changed since that was offered.", code="RUN_CHANGED")
    return report, allowed


def or_back_to_run(view: Callable[..., Response]) -> Callable[..., Response]:
    """Wraps an action so that, if it no longer fits its run, it leads to the run's page and says what has changed.

    One with too many rows ticked, or none, leads back to the list of failed rows.
    """

    def guarded(visit: Visit, job: str, run: str) -> Response:
        rows = visit.given.getlist("row")
        if ("some" in visit.given and not rows) or len(rows) > MAX_CHOSEN:
            return _back_to_ticks(visit, job, run, rows)
        try:
            return view(visit, job, run)
        except Refused as error:
            if error.code not in _STALE:
                raise
            explained = visit.client.explain(job, run, org=visit.org, other_runs=False)
            notice = f"Nothing was done. {_STALE[error.code] or _what_changed(explained)}"
            return visit.turn_back(run_path(job, explained.report.run), notice)

    return guarded


def _back_to_ticks(visit: Visit, job: str, run: str, rows: list[str]) -> Response:
    place = {name: visit.given.get(f"list_{name}") for name in ("cause", "from", "seen")}
    reason = f"Nothing was done, since {len(rows):,} rows were ticked. Tick from 1 to {MAX_CHOSEN}."
    return visit.turn_back(f"{run_path(job, run)}/failures", reason, row=rows, **place)


def _what_changed(explained: Explanation) -> str:
    run = explained.report
    if run.latest_retry:
        return "The failed rows of this run have been retried since you were asked."
    now = "waits for a new approval" if run.approval else _NOW.get(run.status, f"is now {run.status}")
    if last := next((one for one in reversed(explained.history) if one.event in _DID and one.by), None):
        return f"{last.by} has {_DID[last.event]} this run, and it {now}."
    return f"This run has moved on since you were asked, and {now}."


def _changed(visit: Visit) -> str | None:
    return visit.form.get("changed") or None


def _chosen(visit: Visit) -> dict[str, Any]:
    rows, codes, causes = (visit.given.getlist(name) for name in ("row", "code", "cause"))
    return {"rows": rows or None, "codes": codes or None, "causes": causes or None}


def _confirmation(visit: Visit, action: Action, run: Report, allowed: AllowedActions, status: int = 200) -> Response:
    only = _chosen(visit)
    with Readers() as readers:
        explain = partial(visit.client.explain, run, org=visit.org, other_runs=False)
        explaining = readers.start(explain) if only["causes"] else None
        following = None if run.only and not run.parent else readers.start(followers, visit, run.job)
        impact = visit.client.impact(action, run, **only, estimate=True)
    causes = explaining.result().causes if explaining else ()
    return visit.render(
        "run_question.html",
        status=status,
        action=action.removesuffix("_failed"),
        run=run,
        allowed=allowed,
        only=only,
        causes=[one for one in causes if one.id in only["causes"]],
        impact=impact,
        followers=following.result() if following else [],
    )
