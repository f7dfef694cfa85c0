"""`watch`: following a run until it can go no further by itself."""

import sys
from datetime import datetime, timedelta

from rich.console import Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from eachturn._model.run import Run, Status
from eachturn._queries.next_actions import when
from eachturn._queries.runs import RunReport
from eachturn.cli import progress, show
from eachturn.cli.deployed import Deployed
from eachturn.cli.exits import Exit, inert
from eachturn.cli.terminal import console, text

_POLL_SECONDS = 1


def watch(
    deployed: Deployed, job: str, run: str | None, *, org: str | None = None, timeout: float | None, as_json: bool
) -> Exit:
    report = deployed.report(job, run, org)
    try:
        report = _follow(deployed, report, timeout, quiet=as_json)
    except KeyboardInterrupt:
        pause = deployed.target.command(
            "pause", job, report.run.run if report.run.lane is None else str(report.run.parent)
        )
        print(inert(f"The run goes on unwatched. To halt it: {pause}"), file=sys.stderr)
        return Exit.INTERRUPTED
    return show.show(deployed, job, report.run.run, as_json=as_json)


def _follow(deployed: Deployed, report: RunReport, timeout: float | None, *, quiet: bool) -> RunReport:
    runtime, out, last = deployed.runtime, console(), None
    until = float("inf") if timeout is None else runtime.clock() + timeout
    spinner, display = Spinner("dots", style="cyan"), Live(console=out, transient=True, refresh_per_second=8)

    def draw_and_pause(seen: RunReport) -> None:
        nonlocal last
        run, lanes = seen.run, seen.lanes
        line = _progress(run, runtime.now())
        if out.is_interactive and not quiet:
            spinner.update(text=line)
            display.update(Group(show.title(run), spinner, *(["", show.steps(run, lanes)] if run.steps else [])))
            display.start(refresh=True)
        elif line.plain != last and not quiet:
            out.print(text(f"{runtime.now():%H:%M:%S}  ") + line)
            last = line.plain
        deployed.connection.sleep(max(0, min(_POLL_SECONDS, until - runtime.clock())))

    try:
        return deployed.connection.follow(report, until, draw_and_pause)
    finally:
        display.stop()


def _progress(run: Run, now: datetime) -> Text:
    parts = [show.totals(run)]
    if run.status is not Status.RUNNING and run.due_at and run.due_at > now + timedelta(seconds=_POLL_SECONDS):
        parts.append(text(f"next turn at {when(run.due_at)}"))
    if said := progress.in_words(run.progress):
        parts.append(text(said, "bold"))
    if run.error:
        parts.append(text(f"{run.error.code}: {run.error.message}", "red"))
    return Text("  ").join(parts)
