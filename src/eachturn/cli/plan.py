"""`plan`: start a whole dry run, follow it, and print what a run would do."""

import sys
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from eachturn._model.declared_limits import EMAILS, ROWS
from eachturn._model.encoding.codec import attributes
from eachturn._model.money import money_text
from eachturn._model.plans import PlanReport
from eachturn._model.usage import figure_text
from eachturn.cli import Exit
from eachturn.cli.deployed import Deployed, user_name
from eachturn.cli.params import with_params
from eachturn.cli.terminal import compact, heading, in_utc, print_json, show, table, text
from eachturn.cli.try_run import email_panel
from eachturn.errors import counted, inert

_FAILURES_SHOWN = 10


def plan(
    deployed: Deployed,
    job: str,
    *,
    key: str | None,
    follow: bool,
    timeout: float | None,
    as_json: bool,
    data: Any,
    param: list[str] | None,
    **options: Any,
) -> Exit:
    client = deployed.client
    if key is None:
        params = with_params(deployed, job, options["handler"], data, param)
        report = client.plan(job, params, by=user_name(), **options)
    else:
        report = client.get_plan(job, key, org=options["org"])
    said = None
    try:
        for report in client.watch_plan(report, timeout=timeout) if follow else ():  # noqa: B020
            if not report.ended and (line := _progress(report)) != said:
                print(inert(said := line), file=sys.stderr)
    except KeyboardInterrupt:
        print(inert(_goes_on(deployed, report)), file=sys.stderr)
        return Exit.INTERRUPTED
    if as_json:
        print_json(attributes(report))
    else:
        show(*_parts(deployed, report))
    return Exit.OK if report.is_clear else Exit.PROBLEM if report.ended else Exit.UNFINISHED


def _progress(report: PlanReport) -> str:
    how_far = f", about {report.percent}% of this step" if report.percent else ""
    waits = f" It is {report.status}: {report.error.message}" if report.error else ""
    return f"Planning {report.job}: {counted(report.totals.rows, 'row')} so far{how_far}.{waits}"


def _goes_on(deployed: Deployed, report: PlanReport) -> str:
    see, end = (
        deployed.command("plan", report.job, "--show", report.plan),
        deployed.command("cancel", report.job, report.plan),
    )
    return f"The plan goes on. To see it: {see}  To end it: {end}"


def _parts(deployed: Deployed, report: PlanReport) -> Iterator[RenderableType]:
    for email in report.emails:
        yield email_panel({"reply_to": (), "attachments": (), "headers": {}} | attributes(email))
    if report.largest:
        yield heading("Largest rows")
        yield table(["row", "amount"], ([one.label, money_text(one.amount, one.currency)] for one in report.largest))
    if failures := report.failures[:_FAILURES_SHOWN]:
        yield heading("Rows that would fail" + f" (the first {len(failures)})" * (report.failed > len(failures)))
        yield table(["row", "code", "message"], ([one.uid, text(one.code, "red"), one.message] for one in failures))
    for title, lines in (("Warnings", report.warnings), ("What the plan could not foresee", report.unforeseen)):
        if lines:
            yield heading(title)
            yield from (text(line, "yellow") for line in lines)
    yield heading("Totals")
    columns = {"this plan": report.totals, "usually": report.usual, "last time": report.last}
    known = {name: usage for name, usage in columns.items() if usage is not None}
    figures = [ROWS, EMAILS, *sorted({currency for usage in known.values() for currency in usage.money})]
    yield table(list(known), ([figure_text(one, usage[one]) for usage in known.values()] for one in figures))
    given = "" if report.params is None else f", with {compact(report.params)}"
    version = f", version {report.code_version}" if report.code_version else ""
    yield text(f"{report.plan}, for {in_utc(report.window_start)}{given}{version}", "dim")
    yield heading(f"{'' if report.finished else 'So far, '}{report.job} {report.summary}.")
    yield from (text(line, "red") for line in report.limits_passed)
    if not report.ended:
        yield text(_goes_on(deployed, report))
    elif not report.finished:
        why = f"{report.error.code}: {report.error.message}" if report.error else "It was cancelled."
        yield text(f"The plan did not finish. {why}", "red")
    yield text("Nothing was sent, charged or written.")
