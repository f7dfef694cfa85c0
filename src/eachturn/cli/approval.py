"""`approve` and `reject`. Each answers one pause: the one that `--pause` names, or one that it shows and asks about."""

import re
from typing import Any

from eachturn import ApprovalRequest, Limits, Report, SetupError, Usage
from eachturn._model.usage import figure_text
from eachturn.cli import Exit, fail
from eachturn.cli.deployed import Deployed
from eachturn.cli.run_actions import change
from eachturn.cli.terminal import announce, compact, is_terminal


def approve(
    deployed: Deployed,
    job: str,
    *,
    run: str | None,
    pause: str | None,
    rows: int | None,
    emails: int | None,
    money: list[str] | None,
    growth: float | None,
    bounces: float | None,
    complaints: float | None,
    yes: bool,
    **options: Any,
) -> Exit:
    amounts = dict(map(_amount, money or ()))
    try:
        limits = Limits(
            rows=rows, emails=emails, money=amounts or None, growth=growth, bounces=bounces, complaints=complaints
        )
    except SetupError as error:
        fail(str(error))
    report, asked = _waiting(deployed, job, run, options["org"], pause, yes=yes)
    stated = Usage(rows or 0, emails or 0, {currency.lower(): n for currency, n in amounts.items()})
    said = [figure_text(figure, n) for figure, n in stated.figures.items()]
    said += [f"{growth:g} times the usual figures"] if growth else []
    said += [f"{rate:.2%} {name}" for name, rate in (("bounces", bounces), ("complaints", complaints)) if rate]
    under = f" The new limit: {', '.join(said)}." * bool(said)
    given = f" Its parameters are {compact(report.params)}." if report.params else ""
    given += f" It is only for {report.only}." if report.only else ""
    announce(f"Run {report.run} of {job} waits for approval.{given} {asked.text} {asked.effect}{under}", yes=yes)
    return change(deployed, "approve", job, run=report.run, pause=asked.pause, limits=limits, **options)


def reject(deployed: Deployed, job: str, *, run: str | None, pause: str | None, yes: bool, **options: Any) -> Exit:
    report, asked = _waiting(deployed, job, run, options["org"], pause, yes=yes)
    announce(f"Run {report.run} of {job} waits for approval. {asked.text} This ends it.", yes=yes)
    return change(deployed, "reject", job, run=report.run, pause=asked.pause, **options)


def _amount(given: str) -> tuple[str, int]:
    if not (found := re.fullmatch("([A-Za-z]{3})=([0-9]{1,18})", given)):
        fail(f"--money is {given!r:.80}. Give a currency and a whole number of its smallest unit, as in usd=50000.")
    return found[1], int(found[2])


def _waiting(
    deployed: Deployed, job: str, run: str | None, org: str | None, pause: str | None, *, yes: bool
) -> tuple[Report, ApprovalRequest]:
    """The run and its pause. Without `pause`, a person must be there to see which pause that is."""
    waiting = [] if run else deployed.client.awaiting_approval(job, org=org)
    waiting = [one for one in waiting if one.approval and pause in (None, one.approval.pause)]
    if len(waiting) > 1:
        fail(f"Several runs wait: {', '.join(one.run for one in waiting[:10])}. Give one as RUN, after the job's name.")
    report = waiting[0] if waiting else deployed.client.get(job, run, org=org)
    look = deployed.command("show", job, report.run)
    if report.approval is None:
        fail(f"Run {report.run} of {job} is {report.status}, and does not wait for approval. Nothing was changed.")
    if pause is None and (yes or not is_terminal()):
        fail(f"Give --pause, so that only a pause which you have seen is answered. This gives the command: {look}")
    if pause not in (None, report.approval.pause):
        fail(f"Run {report.run} of {job} waits at another pause than {pause:.80}. Nothing was changed. See: {look}")
    return report, report.approval
