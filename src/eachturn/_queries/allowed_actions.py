"""Which changes a run would accept now, and how many rows each concerns."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from eachturn._commands.control import APPLIES
from eachturn._effects.registry import kind_of
from eachturn._model.run import HaltRequest, Run, Selection, Status
from eachturn._queries.lookup import may_resume
from eachturn._queries.next_actions import next_steps
from eachturn._queries.retryable_rows import Mendable
from eachturn._queries.runs import RunReport
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent


class Offers(NamedTuple):
    """`actions` are events' actions. `warning` is why going on needs `force`, if it does."""

    actions: frozenset[str] = frozenset()
    warning: str | None = None
    # Changes with each resume and each retry, so that what was agreed to before one is not done again after it.
    state: str = ""


class Rows(NamedTuple):
    """`number` is None if it is not known."""

    number: int | None
    estimated: bool = False


def offers(runtime: Runtime, run: Run) -> Offers:
    if run.lane is not None:
        return Offers()
    advised = {one.action: one for one in next_steps(runtime, run) if one.run == run.run}
    actions = {
        request.value for request in HaltRequest if run.status in APPLIES[request] and run.request is not request
    }
    if run.status is Status.PAUSED or run.request:
        actions.discard(HaltRequest.PAUSE.value)
    # A run that stopped in doubt is first to be settled, but can also be resumed with `resend_in_doubt`.
    is_in_doubt = run.status is Status.STOPPED and "settle" in advised
    if "resume" in advised or is_in_doubt or (run.status is Status.WAITING and may_resume(runtime, run)):
        actions.add("resume")
    retries = 0
    if run.status is Status.PARTIAL:
        with suppress(BadEvent):
            mendable = Mendable(runtime, run.job, run.run, run.org, "retry_failed")
            retries = len(mendable.retries)
            actions |= {"retry_failed", "dismiss"} if mendable.run.run == run.run else set()
    warning = next((one.text for one in advised.values() if one.force), None)
    return Offers(frozenset(actions), warning, f"{run.resumes}.{retries}")


def rows_left(run: Run) -> Rows:
    """Of the step in hand."""
    progress = run.progress
    if not progress or progress["total"] is None:
        return Rows(None)
    return Rows(max(0, progress["total"] - progress["rows"]), progress["estimated"])


def rows_chosen(report: RunReport, only: Selection) -> Rows:
    """How many failed rows a retry or a dismissal would take, without reading them all."""
    if only.rows:
        return Rows(len(set(only.rows)))
    if not only.codes:
        return Rows(report.run.failed - report.run.dismissed)
    found = report.causes(with_dismissed=False)
    return Rows(sum(one.rows for one in found.causes if one.code in only.codes), found.sample is not None)


def resendable(report: RunReport, only: Selection) -> int:
    """How many calls `resend_in_doubt` would make again, as far as they are listed."""
    chosen = (entry for entry in report.notable_effects if not only.rows or entry.row in only.rows)
    return sum(entry.unsettled and kind_of(entry).resendable for entry in chosen)
