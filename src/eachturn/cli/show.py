"""`show` and `watch`: one run in full, and following it until it can go no further by itself."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from eachturn import CauseReport, Explanation, Finding, HistoryEntry, NextStep, ProgressReport, Report
from eachturn._model.causes import step_label, with_step_labels
from eachturn.cli import Exit
from eachturn.cli.deployed import Deployed
from eachturn.cli.terminal import compact, console, heading, in_utc, print_json, span, state, table, text
from eachturn.errors import counted, inert

_SHOWN = 10
_EXITS = {"completed": Exit.OK, "partial": Exit.PARTIAL}
_BASES = {"bytes": "by the file's size", "table": "by the table's item count", "last_firing": "by the last run"}


def show(deployed: Deployed, job: str, run: str | None, *, org: str | None = None, as_json: bool) -> Exit:
    explained = deployed.client.explain(job, run, org=org)
    if as_json:
        print_json(_as_json(deployed, explained))
    else:
        draw(console(), deployed, explained)
    if explained.report.status == "completed" and explained.report.missed_steps:
        return Exit.PARTIAL
    return _EXITS.get(explained.report.status, Exit.PROBLEM) if explained.report.ended else Exit.UNFINISHED


def watch(
    deployed: Deployed, job: str, run: str | None, *, org: str | None = None, timeout: float | None, as_json: bool
) -> Exit:
    out, last, steered = console(), None, run
    spinner, display = Spinner("dots", style="cyan"), Live(console=out, transient=True, refresh_per_second=8)
    try:
        for report in deployed.client.watch(job, run, org=org, timeout=timeout):
            run, steered = report.run, report.run if report.lane is None else report.parent
            if as_json or report.ended:
                continue
            line = _one_line(report)
            if out.is_interactive:
                spinner.update(text=line)
                display.update(Group(_title(report), spinner, *(["", _steps(report)] if report.steps else [])))
                display.start(refresh=True)
            elif line.plain != last:
                out.print(text(f"{datetime.now(UTC):%H:%M:%S}  ") + line)
                last = line.plain
    except KeyboardInterrupt:
        pause = deployed.command("pause", job, *filter(None, [steered]))
        print(inert(f"The run goes on unwatched. To halt it: {pause}"), file=sys.stderr)
        return Exit.INTERRUPTED
    finally:
        display.stop()
    return show(deployed, job, run, as_json=as_json)


def draw(out: Console, deployed: Deployed, explained: Explanation) -> None:
    run = explained.report
    for part in (
        _title(run),
        *_firing(run),
        _totals(run),
        *_summary(explained),
        *_sections(deployed, explained),
        heading("Next"),
    ):
        out.print(part)
    for step in explained.next:
        out.print(text(step.text))
        if command := _command(deployed, step):
            out.print(text(f"  {command}", "cyan"), soft_wrap=True)


def effect_as_json(effect: Finding) -> dict[str, Any]:
    fields = asdict(effect)
    details = fields.pop("details")
    return fields | dict(details)


def progress_in_words(progress: ProgressReport | None) -> str:
    """Whatever is an estimate says "about"."""
    if not progress:
        return ""
    parts, about = [], "about " * progress.estimated
    if progress.total is not None:
        basis = f" ({_BASES[str(progress.basis)]})" if progress.estimated else ""
        parts.append(f"{about}{progress.percent}% of {about}{progress.total:,} rows{basis}")
    if progress.outgrown is not None:
        parts.append(f"{progress.rows:,} rows, past the {progress.outgrown:,} expected")
    if (speed := progress.rows_a_second) is not None:
        parts.append(f"{speed:,.1f} rows a second" if speed >= 0.05 else f"{speed * 3_600:,.1f} rows an hour")
    if progress.seconds_left is not None:
        parts.append(f"about {span(progress.seconds_left)} left")
    if progress.limited_by:
        parts.append(f"limited by {progress.limited_by}")
    return ", ".join(parts)


def _as_json(deployed: Deployed, explained: Explanation) -> dict[str, Any]:
    run = explained.report
    return run.record | {
        "firing": run.firing,
        "stall": run.stall and asdict(run.stall),
        "limits": run.limits,
        "waits_for": run.approval and asdict(run.approval),
        "unfinished_payments": [effect_as_json(one) for one in explained.unfinished_payments],
        "unsettled_in_other_runs": [effect_as_json(one) for one in explained.unsettled_in_other_runs],
        "history": explained.history,
        "ses_quota": explained.ses_quota,
        "rows_in_hand": explained.rows_in_hand,
        "warnings": _warnings(explained),
        "lanes": [lane.record for lane in run.lanes],
        "causes": explained.causes,
        "effects": [effect_as_json(one) for one in explained.effects.found],
        "effects_truncated": explained.effects.truncated,
        "next": [{"text": step.text, "command": _command(deployed, step)} for step in explained.next],
    }


def _command(deployed: Deployed, step: NextStep) -> str | None:
    return deployed.command(*step.command) if step.command else None


def _warnings(explained: Explanation) -> list[str]:
    warnings = list(explained.report.warnings)
    if explained.log_expired:
        warnings.append("The log has expired, so causes cover only the first failures.")
    elif explained.sample is not None:
        read = f"{explained.sample:,} of the failed rows"
        warnings.append(f"The causes' counts are estimated from {read}. `failures` lists every one.")
    return warnings


def _title(run: Report) -> Text:
    return Text("  ").join([text(run.job, "bold"), text(run.run)])


def _totals(run: Report) -> Text:
    asked = [text(f"({run.requested} requested)", "yellow")] if run.requested else []
    rows = run.summary if run.behind else f"{run.done:,} done, {run.failed:,} failed, {counted(run.turns, 'turn')}"
    if run.stall:
        asked.append(text(f"(no sign of life since {in_utc(run.stall.since)})", "yellow"))
    return Text("  ").join([state(run.status), text(rows), *asked])


def _firing(run: Report) -> Iterator[Text]:
    """After a retry, the totals of the whole firing come before those of the run."""
    if run.firing and run.lane is None and (run.latest_retry or run.firing["summary"] != run.summary):
        yield text("With its retries: ") + state(run.firing["status"]) + text(f"  {run.firing['summary']}")


def _one_line(run: Report) -> Text:
    parts = [_totals(run)]
    if run.status != "running" and run.due_at and run.due_at > datetime.now(UTC) + timedelta(seconds=1):
        parts.append(text(f"next turn at {in_utc(run.due_at)}"))
    if said := progress_in_words(run.progress):
        parts.append(text(said, "bold"))
    if run.error_code:
        parts.append(text(f"{run.error_code}: {with_step_labels(run.error_message or '')}", "red"))
    return Text("  ").join(parts)


def _steps(run: Report) -> RenderableType:
    rows: list[list[object]] = []
    for step in run.steps:
        passed_over = {f"passed over ({reason.replace('_', ' ')})": n for reason, n in step.passed_over.items()}
        counts = ", ".join(f"{name} {n:,}" for name, n in (step.counts | passed_over).items())
        progress = state("finished" if step.finished else "unfinished")
        rows.append([step_label(step.name), progress, step.done, step.failed, step.pages, counts])
        for lane in run.lanes:
            if (part := lane.steps[-1]).name == step.name:
                error = text(lane.error_code or "", "red")
                rows.append([f"  lane {lane.lane}", state(lane.status), part.done, part.failed, part.pages, error])
    return table(["step", "status", "done", "failed", "pages", ""], rows)


def _summary(explained: Explanation) -> Iterator[RenderableType]:
    run = explained.report
    took = f", took {span((run.ended_at - run.created_at).total_seconds())}" if run.ended_at else ""
    yield text(f"Started by {run.trigger} at {in_utc(run.created_at)}{took}", "dim")
    used = run.firing_usage if run.firing_usage is not None and run.lane is None else run.usage
    if used:
        yield text(f"Used: {used}" + f", with its retries and lanes. This run alone: {run.usage}" * (used != run.usage))
        if used.money:
            yield text("Money is what the job asked to move. It can include payments that were then declined.", "dim")
    if run.progressed_at and not run.ended_at:
        yield text(f"Last progress at {in_utc(run.progressed_at)}", "dim")
    if run.limits:
        yield text(f"Limits: {'; '.join(run.limits)}", "dim")
    if said := progress_in_words(run.progress):
        yield text(f"Step {step_label(run.steps[-1].name)}: {said}")
    if quota := explained.ses_quota:
        yield text(quota["text"], "yellow" if quota["lasts"] is False else "")
    if run.only:
        yield text(f"Only for {run.only}", "dim")
    if run.org is not None:
        yield text(f"For the organisation {run.org}", "dim")
    if run.started_by:
        yield text(f"It came from run {run.started_by[1]} of {run.started_by[0]}", "dim")
    if run.result is not None:
        yield text(f"Result: {compact(run.result)}", "dim")
    if run.error_code:
        title = f"Error, on attempt {run.attempt}" if run.attempt else "Error"
        if run.status == "running":
            title = "The last turn's error. Another turn has begun since"
        yield heading("Approval" if run.approval or run.error_code == "JOB_PLANNING" else title)
        yield text(run.error_code, "red") + text(f": {with_step_labels(run.error_message or '')}")
        if run.error_at and run.status != "held":
            yield text(f"Raised at {run.error_at}", "dim")
        if explained.rows_in_hand:
            yield text(f"In flight when it died: {', '.join(explained.rows_in_hand[:_SHOWN])}")


def _sections(deployed: Deployed, explained: Explanation) -> Iterator[RenderableType]:
    run = explained.report
    if run.steps:
        yield heading("Steps")
        yield _steps(run)
    if causes := explained.causes:
        yield heading("Failures by cause")
        rows = [[one.rows, text(one.code, "red"), _example(one, len(run.steps) > 1)] for one in causes[:_SHOWN]]
        yield table(["rows", "code", "for example"], rows)
        if rest := causes[_SHOWN:]:
            every = deployed.command("failures", run.job, run.run)
            yield text(f"And {counted(sum(cause.rows for cause in rest), 'row')} with other causes: {every}", "dim")
    if effects := explained.effects.found:
        yield heading("Emails and calls to look at")
        yield table(
            ["status", "row", "outcome", "what"],
            [[state(one.status), one.row, one.headline, one.what] for one in effects[:_SHOWN]],
        )
        if len(effects) > _SHOWN:
            yield text(f"There are more: {deployed.command('show', run.job, run.run, '--json')}", "dim")
    if still_open := explained.unfinished_payments[:_SHOWN] + explained.unsettled_in_other_runs[:_SHOWN]:
        yield heading("Still open in this job")
        yield table(
            ["status", "run", "row", "what"], [[state(it.status), it.run, it.row, it.what] for it in still_open]
        )
    if run.differences:
        yield heading("Not made, though it would now differ")
        yield from (text(difference, "yellow") for difference in run.differences)
    for word in explained.settlements:
        what = "happened" if word.happened else "did not happen"
        said = f"{word.by or 'Someone'} said at {in_utc(word.at)} that the call for {word.row or 'the handler'} {what}"
        if word.released:
            said = f"{word.by or 'Someone'} released {word.row or 'a row'} to later runs at {in_utc(word.at)}"
        yield text(f"{said}: {word.why}" if word.why else f"{said}.", "dim")
    if explained.history:
        yield heading("History, in UTC")
        yield table(["time", "what"], ([f"{one.at:%m-%d %H:%M:%S}", _happened(one)] for one in explained.history))
        if explained.history_dropped:
            yield text(f"{explained.history_dropped:,} entries after the fifth were dropped.", "dim")
    if warnings := [*_warnings(explained), *explained.problems]:
        yield heading("Warnings")
        yield from (text(warning, "yellow") for warning in warnings)


def _example(cause: CauseReport, with_step: bool) -> str:
    step = f"{cause.step}, " if with_step else ""
    done = f" [{cause.done_rows:,} no longer failed]" if cause.done_rows else ""
    return (
        f"{step}{cause.uid}: {cause.message}"
        + (f" ({cause.where})" if cause.where else "")
        + f"{done} [cause {cause.id}]"
    )


def _happened(one: HistoryEntry) -> str:
    what = one.what
    if one.event == "deployed":
        what = "a deploy fell in mid-run" + ("" if one.lane is None else f" in lane {one.lane}")
    times = f" {one.times:,} times until {one.last_at:%m-%d %H:%M:%S}" if one.last_at else ""
    facts = [
        one.version and f"code version {one.version}",
        one.by and f"by {one.by}",
        one.code,
        one.where and f"at {one.where}",
    ]
    return ", ".join([what + times, *filter(None, facts)]) + (f": {one.note}" if one.note else "")
