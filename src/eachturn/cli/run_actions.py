"""The commands that start or change a run, and `forget`. One that may send or charge again first says how much."""

import sys
from dataclasses import asdict
from typing import Any

from eachturn import Erasure, Impact, Report
from eachturn.cli import Exit, fail, try_run
from eachturn.cli.deployed import Deployed, require_force, user_name
from eachturn.cli.params import with_params
from eachturn.cli.show import watch
from eachturn.cli.terminal import agrees, announce, in_utc, is_terminal, print_json, show, state, text
from eachturn.errors import counted

_FORCED = " With --force, rows that a newer run has handled may be emailed or billed again."
_AS_NEW = " With --changed new, an email, call or write that has changed is made as well as the earlier one."


def start(
    deployed: Deployed,
    job: str,
    *,
    data: Any,
    param: list[str] | None,
    follow: bool | None,
    force: bool,
    yes: bool,
    **options: Any,
) -> Exit:
    params = with_params(deployed, job, options["handler"], data, param)
    which = {name: options[name] for name in ("org", "at", "rows", "handler", "window_start")}
    review = deployed.client.review_start(job, params, **which)
    require_force(review.warning, force=force)
    if run := review.same_rows:
        said = f"Run {run.run} of {job}, started at {in_utc(run.created_at)}, may have covered the same rows."
        announce(f"{said} It is {run.status} ({run.summary}). A new run may email or bill them again.", yes=yes)
    follow = options["at"] is None if follow is None else follow
    return change(deployed, "start", job, params=params, follow=follow, **options)


def resume(deployed: Deployed, job: str, *, yes: bool, **options: Any) -> Exit:
    # Without these options a resume repeats nothing, so there is nothing to confirm.
    if options["force"] or options["resend_in_doubt"] or options["changed"] == "new":
        impact = deployed.client.impact("resume", job, options["run"], org=options["org"])
        run, left = impact.report, "the rest" if impact.rows is None else f"about {counted(impact.rows, 'row')}"
        handled = run.done + run.failed + sum(run.passed_over.values())
        said = f"This carries run {run.run} on after {counted(handled, 'row')}, for {left}."
        if options["resend_in_doubt"]:
            said += f" {counted(impact.in_doubt, 'call')} in doubt may be made twice."
        announce(said + _risks(options), yes=yes)
        options |= _as_asked(impact)
    return change(deployed, "resume", job, **options)


def retry_failed(deployed: Deployed, job: str, *, dry: bool, yes: bool, **options: Any) -> Exit:
    which = {name: options[name] for name in ("run", "org", "rows", "codes", "causes")}
    if dry:
        answer = deployed.client.try_retry(
            job, resend_in_doubt=options["resend_in_doubt"], changed=options["changed"], **which
        )
        return try_run.shown(answer, as_json=options["as_json"])
    impact = deployed.client.impact("retry_failed", job, **which)
    said = f"This runs {impact.rows:,} of the {counted(impact.report.failed, 'failed row')} of {job} again."
    if options["resend_in_doubt"]:
        said += f" For the {impact.in_doubt:,} in doubt, a call may be made twice."
    announce(said + _risks(options), yes=yes)
    return change(deployed, "retry_failed", job, **options | _as_asked(impact))


def _as_asked(impact: Impact) -> dict[str, Any]:
    """Holds an action to the run and the state that its question described."""
    return {"run": impact.report.run, "state": impact.state}


def _risks(options: dict[str, Any]) -> str:
    return _FORCED * bool(options["force"]) + _AS_NEW * bool(options["changed"] == "new")


def dismiss(deployed: Deployed, job: str, *, missed_steps: bool, notices: bool, yes: bool, **options: Any) -> Exit:
    if notices:
        announce(f"The notices about this run of {job} that did not reach the owner will never be sent.", yes=yes)
        return change(deployed, "dismiss", job, notices=True, missed_steps=missed_steps, **options)
    if not missed_steps:
        _dismiss_rows(deployed, job, yes=yes, **options)
        return Exit.OK
    announce(f"This goes on without the rows that steps of {job} have missed. Jobs that follow it may start.", yes=yes)
    return change(deployed, "dismiss", job, missed_steps=True, **options)


def _dismiss_rows(
    deployed: Deployed, job: str, *, yes: bool, as_json: bool, why: str | None, by: str | None, **which: Any
) -> None:
    impact = deployed.client.impact("dismiss", job, **which)
    said = f"This closes {impact.rows:,} of the {counted(impact.report.failed, 'failed row')} of {job}."
    announce(said + " Any job that follows it then starts." * impact.leaves_none, yes=yes)
    with deployed.changing(job) as client:
        report = client.dismiss(job, by=by or user_name(), why=why, **which | _as_asked(impact))
    if as_json:
        print_json(report.record)
        return
    undo = deployed.command("retry-failed", job, report.run, "--row", "UID")
    show(text(f"Run {report.run} of {job}: {report.summary}."), text(f"One can still be retried: {undo}", "dim"))
    if impact.in_doubt or deployed.client.unsettled(job, org=which["org"], limit=1):
        show(text(f"Calls in doubt and unfinished rows stay open: {deployed.command('unsettled', job)}", "yellow"))


def change(
    deployed: Deployed,
    method: str,
    job: str,
    *,
    as_json: bool,
    by: str | None,
    follow: bool = False,
    timeout: int | None = None,
    **options: Any,
) -> Exit:
    """Calls the client's `method`, says where the run then stands, and with `follow` watches it."""
    with deployed.changing(job) as client:
        report: Report = getattr(client, method)(job, by=by or user_name(), **options)
    asked = f" It will {report.requested} at its next checkpoint." if report.requested else ""
    said = text(f"Run {report.run} of {job} is ") + state(report.status) + text(f" ({report.summary}).{asked}")
    # Print this before watching. If the watch then fails, the user still knows that the change was made.
    if not as_json:
        show(said)
    elif follow:
        print(said.plain, file=sys.stderr)
    else:
        print_json(report.record)
    if follow:
        return watch(deployed, job, report.run, timeout=timeout, as_json=as_json)
    return Exit.PROBLEM if report.status == "skipped" else Exit.OK


def settle(
    deployed: Deployed, job: str, *, as_json: bool, happened: bool | None, by: str | None, **options: Any
) -> None:
    if (happened is not None) == options["release"]:
        fail("Give one of --happened, --did-not-happen and --release.")
    with deployed.changing(job) as client:
        settled = client.settle(job, happened=happened, by=by or user_name(), **options)
    if as_json:
        print_json(settled)
        return
    what = "having happened" if happened else "not having happened"
    said = f"The call for {settled.row or 'the handler'} is settled as {what}."
    show(text(f"{settled.row or 'The row'} is released." if settled.released else said), text(settled.next))
    if settled.run:
        show(text(f"  {deployed.command('show', job, settled.run)}", "cyan"))


def forget(
    deployed: Deployed, term: str, *, job: str | None, org: str | None, dry: bool, yes: bool, as_json: bool
) -> Exit:
    if not (dry or yes):
        if not is_terminal():
            fail("Erasing cannot be undone, and there is no terminal to ask on. Add --yes, or --dry to only look.")
        planned = deployed.client.forget(term, job=job, org=org, dry=True)
        if (planned.effects or planned.failures or planned.runs or planned.values) and not agrees(
            f"{_said(planned)} Go ahead?"
        ):
            fail("Nothing was erased.")
    erased = deployed.client.forget(term, job=job, org=org, dry=dry)
    if as_json:
        print_json(asdict(erased))
    else:
        show(text(_said(erased)), *(text(f"Kept: {why}", "yellow") for why in erased.kept))
    return Exit.PROBLEM if erased.kept or erased.more else Exit.OK


def _said(erasure: Erasure) -> str:
    what = f"{counted(erasure.effects, 'log entry', 'log entries')}, {counted(erasure.failures, 'failure')}"
    what += f", {counted(erasure.values, 'collected value')}" * bool(erasure.values)
    rows = f" The rows: {', '.join(erasure.rows[:10])}{' and more' * (len(erasure.rows) > 10)}." * bool(erasure.rows)
    final = " A forgotten failure cannot be retried." * bool(erasure.failures)
    verb, more = "This would erase" if erasure.dry_run else "Erased", " There is more." * erasure.more
    return f"{verb} {what} and texts in {counted(erasure.runs, 'run')}.{rows}{final}{more}"
