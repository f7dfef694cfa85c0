"""`show`: one run, in full."""

from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.text import Text

from eachturn._effects.registry import KINDS, kind_of
from eachturn._model.encoding.codec import attributes
from eachturn._model.run import ACTIVE, Happening, Run, Status, Step
from eachturn._queries.failure_causes import Cause
from eachturn._queries.next_actions import Advice, when
from eachturn._queries.runs import RunReport, effect_fields, fate
from eachturn._queries.unsettled import LISTED
from eachturn.cli import progress
from eachturn.cli.deployed import Deployed
from eachturn.cli.drawings import ALWAYS_NAMED
from eachturn.cli.exits import Exit
from eachturn.cli.target import Target
from eachturn.cli.terminal import (
    compact,
    console,
    counted,
    heading,
    listed,
    print_json,
    span,
    state,
    table,
    text,
    titled,
)

_SHOWN = 10
_EXITS = {Status.COMPLETED: Exit.OK, Status.PARTIAL: Exit.PARTIAL} | dict.fromkeys(ACTIVE, Exit.UNFINISHED)


def show(deployed: Deployed, job: str, run: str | None, *, org: str | None = None, as_json: bool) -> Exit:
    target, report = deployed.target, deployed.report(job, run, org)
    if as_json:
        grouped = report.causes()
        causes, warnings = grouped.causes, grouped.warnings
        parts = {
            "warnings": report.run.warnings + warnings,
            "lanes": [lane.attributes() for lane in report.lanes],
            "causes": attributes(causes),
            "effects": [effect_fields(entry) for entry in report.notable_effects[:LISTED]],
            "effects_truncated": len(report.notable_effects) > LISTED,
            "next": [{"text": advice.said, "command": _command(target, advice)} for advice in report.advice()],
        }
        print_json(report.attributes() | report.open_in_job_fields() | report.particulars() | parts)
    else:
        draw(console(), target, report)
    return _EXITS.get(report.run.status, Exit.PROBLEM)


def draw(out: Console, target: Target, report: RunReport) -> None:
    for part in (title(report.run), totals(report.run), *_details(target, report), heading("Next")):
        out.print(part)
    for advice in report.advice():
        out.print(text(advice.said))
        if command := _command(target, advice):
            out.print(text(f"  {command}", "cyan"), soft_wrap=True)


def _command(target: Target, advice: Advice) -> str | None:
    return advice.action and target.command(*advice.words)


def title(run: Run) -> Text:
    return Text("  ").join([text(run.job, "bold"), text(run.run)])


def totals(run: Run) -> Text:
    asked = [text(f"({run.request} requested)", "yellow")] if run.request else []
    rows = run.summary if run.behind else f"{run.done:,} done, {run.failed:,} failed, {counted(run.turns, 'turn')}"
    return Text("  ").join([state(run.status), text(rows), *asked])


def steps(run: Run, lanes: list[Run]) -> RenderableType:
    rows: list[list[object]] = []
    for step in run.own_steps:
        counts = ", ".join(f"{name} {n:,}" for name, n in (step.counts | _passed_over(step)).items())
        progress = state("finished" if step.finished else "unfinished")
        rows.append([step.name, progress, step.done, step.failed, step.pages, counts])
        for lane in lanes:
            if (part := lane.steps[-1]).name == step.name:
                error = text(lane.error.code if lane.error else "", "red")
                rows.append([f"  lane {lane.lane}", state(lane.status), part.done, part.failed, part.pages, error])
    return table(["step", "status", "done", "failed", "pages", ""], rows)


def _passed_over(step: Step) -> dict[str, int]:
    return {f"passed over ({reason.replace('_', ' ')})": n for reason, n in step.passed_over.items()}


def _details(target: Target, report: RunReport) -> Iterator[RenderableType]:
    run, grouped = report.run, report.causes()
    causes, unread = grouped.causes, grouped.warnings
    took = f", took {span((run.ended_at - run.created_at).total_seconds())}" if run.ended_at else ""
    yield text(f"Started by {run.trigger} at {when(run.created_at)}{took}", "dim")
    if said := progress.in_words(run.progress):
        yield text(f"Step {run.steps[-1].name}: {said}")
    if quota := report.quota:
        yield text(quota["text"], "yellow" if quota["lasts"] is False else "")
    if run.only:
        yield text(f"Only for {run.only}", "dim")
    if run.org is not None:
        yield text(f"For the organisation {run.org}", "dim")
    if run.started_by:
        yield text(f"It came from run {run.started_by[1]} of {run.started_by[0]}", "dim")
    if (firing := report.firing).summary != run.summary and run.lane is None:
        yield text("The firing as a whole: ") + state(firing.status) + text(f"  {firing.summary}")
    if run.result is not None:
        yield text(f"Result: {compact(run.result)}", "dim")
    if run.error:
        yield heading(f"Error, on attempt {run.attempt}" if run.attempt else "Error")
        yield text(run.error.code, "red") + text(f": {run.error.message}")
        if run.error_at and run.status is not Status.HELD:
            yield text(f"Raised at {run.error_at}", "dim")
        if report.rows_in_hand:
            yield text(f"In hand when it died: {', '.join(report.rows_in_hand[:_SHOWN])}")
    if run.steps:
        yield heading("Steps")
        yield steps(run, report.lanes)
    if causes:
        yield heading("Failures by cause")
        rows = [[cause.rows, text(cause.code, "red"), _example(cause)] for cause in causes[:_SHOWN]]
        if len(run.own_steps) > 1:
            rows = [[*row[:2], f"{cause.step}, {row[2]}"] for row, cause in zip(rows, causes, strict=False)]
        yield table(["rows", "code", "for example"], rows)
        if rest := causes[_SHOWN:]:
            every = target.command("failures", run.job, run.run)
            yield text(f"And {counted(sum(cause.rows for cause in rest), 'row')} with other causes: {every}", "dim")
    if effects := report.notable_effects:
        present = {entry.kind for entry in effects}
        kinds = [kind for kind in KINDS if kind.try_list in ALWAYS_NAMED or kind.name in present]
        yield titled(f"{listed([f'{kind.noun}s' for kind in kinds if kind.try_list != 'writes'])} to look at")
        rows = [[state(fate(entry)), entry.row, kind_of(entry).describe(entry)] for entry in effects[:_SHOWN]]
        yield table(["status", "row", "what"], rows)
        if len(effects) > _SHOWN:
            yield text(f"There are more: {target.command('show', run.job, run.run, '--json')}", "dim")
    guards, earlier = report.open_in_job
    if guards or earlier:
        yield heading("Still open in this job")
        rows = [[state("unfinished"), one.run, one.row, one.request] for one in guards[:_SHOWN]]
        rows += [[state(fate(one)), one.run, one.row, kind_of(one).describe(one)] for one in earlier[:_SHOWN]]
        yield table(["status", "run", "row", "what"], rows)
    for word in run.settlements:
        what = "happened" if word.happened else "did not happen"
        said = f"{word.by or 'Someone'} said at {when(word.at)} that the call for {word.row or 'the handler'} {what}"
        yield text(f"{said}: {word.why}" if word.why else f"{said}.", "dim")
    if report.history:
        yield heading("History, in UTC")
        yield table(["time", "what"], ([f"{one.at:%m-%d %H:%M:%S}", _happened(one)] for one in report.history))
        yield from [text(f"{run.history_dropped:,} entries after the fifth were dropped.", "dim")] * bool(
            run.history_dropped
        )
    if warnings := [*run.warnings, *unread, *filter(None, [run.stuck and run.stuck.message, run.notice_error])]:
        yield heading("Warnings")
        yield from (text(warning, "yellow") for warning in warnings)


def _example(cause: Cause) -> str:
    return f"{cause.uid}: {cause.message}" + (f" ({cause.where})" if cause.where else "")


def _happened(one: Happening) -> str:
    what = one.what.replace("deployed", "a deploy fell in mid-run")
    times = f" {one.times:,} times until {one.last_at:%m-%d %H:%M:%S}" if one.last_at else ""
    facts = [
        one.version and f"code version {one.version}",
        one.by and f"by {one.by}",
        one.code,
        one.where and f"at {one.where}",
    ]
    return ", ".join([what + times, *filter(None, facts)]) + (f": {one.note}" if one.note else "")
