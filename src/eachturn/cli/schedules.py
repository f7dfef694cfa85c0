"""`schedules` and `backfill`: listing schedules, turning one off or on, and running the firings that one missed."""

from contextlib import suppress
from dataclasses import asdict
from datetime import date, datetime
from typing import Any

from eachturn import BackfillReport, ScheduleReport
from eachturn._model.firings import is_called, missed_in_words
from eachturn._model.schedules import Cron
from eachturn.cli import fail
from eachturn.cli.deployed import Deployed, require_force, user_name
from eachturn.cli.params import with_params
from eachturn.cli.terminal import agrees, compact, is_terminal, local, print_json, show, state, table, text
from eachturn.errors import SetupError, counted

_AFTER_A_DEPLOY = (
    "It stays so until a deploy changes this schedule, which sets it as its `enabled` says. To make it last, change "
    "`enabled` in the job's code too, and run `eachturn sync`."
)


def schedules(
    deployed: Deployed, job: str | None, *, org: str | None, name: str | None, pause: bool, resume: bool, as_json: bool
) -> None:
    if pause and resume:
        fail("--pause and --resume were both given. Choose one.")
    if pause or resume:
        if job is None:
            fail(f"Name the job whose schedule is meant, as {deployed.command('schedules')} lists it.")
        switch = deployed.client.schedules.pause if pause else deployed.client.schedules.resume
        _switched(switch(job, org=org, name=name), as_json=as_json)
        return
    found = [one for one in deployed.client.schedules.list(job, org=org) if name is None or is_called(one, name)]
    if as_json:
        print_json([asdict(one) for one in found])
    elif found:
        show(table(["job", "org", "name", "status", "when", "zone", "next", "made", "params"], map(_row, found)))
    else:
        show(text(f"There is no {'such ' if job or org or name else ''}schedule in the stack's group."))


def _row(one: ScheduleReport) -> list[object]:
    status, made = state("paused" if one.paused else "on"), "in code" if one.declared else "at run time"
    params = None if one.params is None else compact(one.params)
    return [
        one.job,
        one.org,
        one.name,
        status,
        one.expression,
        one.tz,
        off_since(one) if one.paused else one.next_at and local(one.next_at),
        made,
        params,
    ]


def off_since(one: ScheduleReport) -> str:
    return f"since {local(one.paused_since)}, {missed_in_words(one)}" if one.paused_since else ""


def _switched(one: ScheduleReport, *, as_json: bool) -> None:
    if as_json:
        print_json(asdict(one))
        return
    which = f"The schedule {one.name} of {one.job}{f' for {one.org}' if one.org else ''} is "
    coming = f" It fires next at {local(one.next_at)}." if one.next_at else ""
    show(text(which) + state("paused" if one.paused else "on") + text(f".{coming}"))
    if one.declared:
        show(text(_AFTER_A_DEPLOY, "dim"))


def backfill(
    deployed: Deployed, job: str, *, org: str | None, start: str | None, cancel: bool, as_json: bool, **options: Any
) -> None:
    if cancel and (start is not None or any(value for name, value in options.items() if name != "force")):
        fail("--cancel ends the job's whole backfill, and takes only --org and --force. Leave the other options out.")
    if cancel:
        _cancel(deployed, job, org, force=options["force"], as_json=as_json)
    elif start is not None:
        _fill(deployed, job, org, start, as_json=as_json, **options)
    elif any(options.values()):
        fail("Say where the backfill starts, as in --from 2026-11-01.")
    elif as_json:
        print_json(asdict(deployed.client.get_backfill(job, org=org)))
    else:
        show_progress(deployed, deployed.client.get_backfill(job, org=org))


def _cancel(deployed: Deployed, job: str, org: str | None, *, force: bool, as_json: bool) -> None:
    """Drops the firings that have not begun. A run that has begun is stopped only with `force`, or after asking."""
    client = deployed.client
    dropped = client.cancel_backfill(job, org=org, let_run_finish=not force)
    current = None if force else client.get_backfill(job, org=org).current
    if current:
        run = client.get(job, current, org=org)
        question = f"Its run {current} has done {counted(run.done, 'row')}. Stop it too, leaving its other rows undone?"
        is_stopped = not run.begun or (is_terminal() and agrees(question))
        if is_stopped:
            client.cancel(run, org=org, by=user_name())
            current = None
    if as_json:
        print_json({"job": job, "org": org, "dropped": dropped, "left_to_finish": current})
        return
    show(text(f"The backfill of {job} is cancelled, with {counted(dropped, 'run')} not begun."))
    if current:
        show(text("Its run is left to finish. To stop it: ") + text(deployed.command("cancel", job, current), "cyan"))


def _fill(
    deployed: Deployed,
    job: str,
    org: str | None,
    start: str,
    *,
    end: str | None,
    yes: bool,
    force: bool,
    dry_run: bool,
    again: bool,
    as_json: bool,
    **which: Any,
) -> None:
    first, last = _time("--from", start), None if end is None else _time("--to", end)
    schedule = _schedule(deployed, job, **which)
    report = deployed.client.backfill(job, first, last, org=org, schedule=schedule, dry_run=True, again=again)
    missing = sum(one.missing for one in report.firings)
    if not as_json:
        _list(report, missing)
    wanted = bool(missing) and not dry_run
    require_force(report.warning if wanted else None, force=force)
    if report.warning and not as_json:
        show(text(report.warning, "yellow"))
    unasked = wanted and not yes and not is_terminal()
    started = wanted and not unasked and (yes or agrees(f"Start {counted(missing, 'run')} of {job}, oldest first?"))
    if started:
        # End at the last firing that was listed, in case another has fallen due since.
        report = deployed.client.backfill(
            job, first, report.firings[-1].time, org=org, schedule=schedule, again=again, by=user_name()
        )
    if as_json:
        print_json(asdict(report) | {"started": started})
    elif wanted and not (started or unasked):
        show(text("Nothing was started."))
    elif report.current:
        show_progress(deployed, report)
    if unasked:
        fail("Nothing was started, as there is no terminal to ask on. Add --yes.")


def _time(option: str, given: str) -> date:
    with suppress(ValueError):
        return date.fromisoformat(given)
    try:
        return datetime.fromisoformat(given)
    except ValueError:
        fail(f"{option} is {given!r:.80}. Give a date or a time, such as 2026-11-01 or 2026-11-01T09:00:00Z.")


def _schedule(
    deployed: Deployed, job: str, *, name: str | None, cron: str | None, tz: str | None, data: Any, param: Any
) -> Cron | str | None:
    if cron is None:
        if tz is not None or data is not None or param:
            fail("--tz, --data and --param go with --cron. A schedule of the job has its own zone and parameters.")
        return name
    if name is not None:
        fail("--name and --cron were both given. Choose one.")
    try:
        return Cron(cron, tz="UTC" if tz is None else tz, params=with_params(deployed, job, None, data, param))
    except SetupError as error:
        fail(str(error))


def _list(report: BackfillReport, missing: int) -> None:
    if not report.firings:
        show(text("The schedule was never due in that time."))
        return
    rows = [
        [
            local(one.time),
            state("missing" if one.missing else one.status or "pending"),
            one.run,
            None if one.params is None else compact(one.params),
        ]
        for one in report.firings
    ]
    said = f"{counted(len(rows), 'scheduled time')}: {len(rows) - missing:,} with a run, {missing:,} missing."
    show(table(["time", "status", "run", "params"], rows), text(said, "bold"))
    for one in report.firings:
        if one.cancelled_after is not None:
            cut = f"Run {one.run} was cancelled with {counted(one.cancelled_after, 'row')} done."
            rerun = "Starting it again" if one.missing else "Resume it within 3 days, or add --again, which"
            show(text(f"{cut} {rerun} repeats any of those that still match.", "yellow"))


def show_progress(deployed: Deployed, report: BackfillReport) -> None:
    job, org = report.job, ("--org", report.org) if report.org else ()
    if not (report.current or report.pending):
        show(text(f"No backfill of {job} is under way."))
        return
    at = text(
        f"The backfill of {job} has run {report.ended:,}, and has {counted(report.pending, 'run')} still to begin."
    )
    if report.current:
        at += (
            text(f" Its run {report.current} is ") + state(deployed.client.get(job, report.current).status) + text(".")
        )
    show(
        at,
        text("To see how far it is: ") + text(deployed.command("backfill", job, *org), "cyan"),
        text("To end it: ") + text(deployed.command("backfill", job, *org, "--cancel"), "cyan"),
    )
