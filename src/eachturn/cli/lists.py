"""The commands that list: `jobs`, `runs`, `failures`, `results`, `emails`, `find`, `unsettled`, `logs` and `doctor`."""

import io
import json
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from eachturn import FailedRow, Finding, JobOverview
from eachturn._model.encoding.codec import iso, jsonable
from eachturn._model.exports import BYTE_ORDER_MARK
from eachturn._model.views import RunStatus
from eachturn.cli import Exit, fail
from eachturn.cli.deployed import Deployed
from eachturn.cli.schedules import off_since, show_progress
from eachturn.cli.show import effect_as_json, progress_in_words
from eachturn.cli.terminal import (
    compact,
    console,
    heading,
    in_utc,
    print_json,
    print_json_list,
    show,
    state,
    table,
    text,
)

_LISTED = 100
_COLOURS = {"ERROR": "red", "WARNING": "yellow"}


def runs(
    deployed: Deployed, job: str | None, *, org: str | None, status: RunStatus | None, limit: int | None, as_json: bool
) -> None:
    found = deployed.client.runs(job, org=org, status=status, limit=limit or (20 if job else 3))
    if job is not None and not found:
        deployed.client.get(job)  # Refuses a job that has no runs.
    if as_json:
        print_json([run.record | {"firing": run.firing} for run in found])
    elif found:
        firings = {f"{run.job} {run.run.partition('#')[0]}": run.firing for run in found if run.latest_retry}
        for name, firing in firings.items():
            if firing:
                show(text(f"{name} as a whole: ") + state(firing["status"]) + text(f", {firing['summary']}"))
        rows = [[run.job, run.run, state(run.status), run.done, run.failed] for run in found]
        show(table(["job", "run", "status", "done", "failed"], rows))
        for run in found:
            silence = run.stall and f"no sign of life since {in_utc(run.stall.since)}"
            if said := silence or progress_in_words(run.progress):
                show(text(f"{run.job} {run.run}: {said}"))
    else:
        start = f"No job has run yet. Start one with {deployed.command('run', 'JOB')}."
        whose = f" of {org}" if org else ""
        show(text(f"No run{whose} is {status}." if status else f"There is no run{whose}." if org else start))


def emails(
    deployed: Deployed,
    job: str,
    run: str | None,
    *,
    org: str | None,
    to: str | None,
    unsettled: bool,
    every: bool,
    as_json: bool,
) -> None:
    client, limit = deployed.client, None if every or as_json else _LISTED
    report = client.get(job, run, org=org)
    sent = client.effects(report, kind="email", to=to, unsettled=unsettled, limit=limit)
    if as_json:
        print_json([effect_as_json(one) for one in sent.found])
    elif sent.found:
        rows = [
            [state(it.status), it.row, ", ".join(it.details["recipients"]), it.details["subject"]] for it in sent.found
        ]
        show(table(["status", "row", "to", "subject"], rows))
    else:
        show(text(f"The log holds no {'such ' if to or unsettled else ''}email for run {report.run} of {job}."))
        if to and (elsewhere := [one for one in client.find(to, org=org).found if one.kind == "email"]):
            there = f"There {'is one' if len(elsewhere) == 1 else 'are others'}, the last {elsewhere[0].status}"
            show(text(f"{there}: {deployed.command('find', to)}", "yellow"))
    if sent.truncated:
        print(f"These are only {len(sent.found):,} of them. Add --all, or narrow them with --to.", file=sys.stderr)


def failures(deployed: Deployed, job: str, run: str | None, *, org: str | None, as_csv: bool, as_json: bool) -> None:
    if as_csv and as_json:
        fail("--csv and --json were both given. Choose one.")
    if as_csv:
        _print_file(deployed.client.failures_csv(job, run, org=org), is_csv=True)
        return
    failed = deployed.client.failures(job, run, org=org)
    if as_json:
        print_json_list(failed)
    elif rows := [[one.uid, text(one.code, "red"), _with_fate(one)] for one in islice(failed, _LISTED)]:
        if (report := deployed.client.get(job, run, org=org)).latest_retry and report.firing:
            show(text(f"With its retries, the run is {report.firing['status']}: {report.firing['summary']}."))
        show(table(["row", "code", "message"], rows))
        if next(failed, None):
            print(f"These are the first {_LISTED}. Add --csv or --json for all of them.", file=sys.stderr)
    else:
        show(text(f"No row has failed in run {deployed.client.get(job, run, org=org).run} of {job}."))


def _with_fate(row: FailedRow) -> str:
    return f"[{row.since.replace('_', ' ')} on retry] {row.message}" if row.since else row.message


def results(deployed: Deployed, job: str, run: str | None, *, org: str | None, step: str | None, as_json: bool) -> None:
    report = deployed.client.get(job, run, org=org)
    _print_file(deployed.client.results(report, step=step, format="jsonl" if as_json else "csv"), is_csv=not as_json)
    if (firing := report.firing or {"status": report.status, "summary": report.summary})["status"] != "completed":
        print(
            f"Only done rows have results, and the run is {firing['status']}: {firing['summary']}.",
            file=sys.stderr,
        )


def _print_file(pieces: Iterable[str], *, is_csv: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    pieces = iter(pieces)
    # As in an attachment or a download, the mark keeps Excel from garbling names. A pipe's reader does not expect one.
    sys.stdout.write(BYTE_ORDER_MARK * (is_csv and _prints_to_new_file()) + next(pieces, ""))
    sys.stdout.writelines(pieces)


def _prints_to_new_file() -> bool:
    try:
        found = os.fstat(sys.stdout.fileno())
    except OSError:
        return False
    return stat.S_ISREG(found.st_mode) and found.st_size == 0


def find(deployed: Deployed, term: str, *, job: str | None, org: str | None, limit: int, as_json: bool) -> Exit:
    findings = deployed.client.find(term, job=job, org=org, limit=limit)
    if as_json:
        print_json(asdict(findings))
    else:
        show(*(text(warning, "yellow") for warning in findings.warnings))
        show(*(text(f"{one.customer}: " * bool(one.customer) + one.text, "bold") for one in findings.totals))
        show(*_drawn(findings.found) if findings.found else [text(f"Nothing was found for {term}.")])
        show(*[text("There are more. Raise --limit, or give --job.", "dim")] * findings.truncated)
        show(text(f"It cannot see: {'; '.join(findings.cannot_see)}.", "dim"))
    return Exit.OK if findings.found else Exit.PROBLEM


def unsettled(deployed: Deployed, job: str | None, *, org: str | None, as_json: bool) -> Exit:
    found = deployed.client.unsettled(job, org=org)
    if as_json:
        print_json([asdict(one) for one in found])
    elif found:
        show(*_drawn(found, with_keys=True))
        show(text(f"For what to do, see: {deployed.command('show', found[0].job, *filter(None, [found[0].run]))}"))
    else:
        show(text("Nothing is in doubt or unfinished."))
    for one in [] if as_json else deployed.client.awaiting_approval(job, org=org):
        show(text(f"A run waits for approval: {deployed.command('show', one.job, one.run)}", "yellow"))
    return Exit.PROBLEM if found else Exit.OK


def _drawn(found: Iterable[Finding], *, with_keys: bool = False) -> Iterator[RenderableType]:
    for one in found:
        yield Text("  ").join([text(in_utc(one.at)), text(one.headline, "bold"), state(one.status)])
        word = ": ".join(filter(None, [one.confirmed, one.why]))
        ids = ", ".join(dict.fromkeys(filter(None, [one.id, one.customer])))
        facts = [one.what, *filter(None, [one.error if one.kind != "failure" else None, word, ids])]
        facts += ["It was tried again later."] * one.replaced
        place = f"{one.job} {one.run or '(a live try)'}" + (f", row {one.row}" if one.row else "")
        place += f", --key {one.key[:12]} --made-at {iso(one.at)}" if with_keys and one.key else ""
        yield from (Padding(line, (0, 0, 0, 2), expand=False) for line in (*map(text, facts), text(place, "dim")))


def logs(
    deployed: Deployed,
    job: str,
    run: str | None,
    *,
    org: str | None,
    row: str | None,
    follow: bool,
    limit: int,
    as_json: bool,
) -> Exit:
    out, shown, lines = console(), 0, deployed.client.logs(job, run, org=org, row=row, follow=follow)
    try:
        for line in islice(lines, None if follow else limit):
            shown += 1
            if as_json:
                print(json.dumps(jsonable(asdict(line))), flush=True)
                continue
            fields = " ".join(f"{name}={compact(value)}" for name, value in line.fields.items() if value is not None)
            said = text(f"{line.at:%H:%M:%S} ", "dim") + text(line.message, _COLOURS.get(line.level or "", "bold"))
            out.print(said + text(f" {fields}".rstrip()))
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    if next(lines, None):
        print(f"These are the first {limit:,} lines. Raise --limit, or give --row.", file=sys.stderr)
    elif not shown:
        print(
            "CloudWatch has no such line. A new one can take some seconds to show, and old ones expire.",
            file=sys.stderr,
        )
    return Exit.OK


def jobs(deployed: Deployed, *, org: str | None, as_json: bool) -> Exit:
    overview = deployed.client.overview(org=org)
    needs = sorted(((one.job, need) for one in overview.jobs for need in one.needs), key=lambda one: one[1].rank)
    if as_json:
        print_json(asdict(overview, dict_factory=lambda fields: {name: it for name, it in fields if name != "record"}))
        return Exit.PROBLEM if needs else Exit.OK
    out = console()
    out.print(table(["job", "schedule", "next", "last run"], map(_row, overview.jobs)) if overview.jobs else "No jobs.")
    out.print(heading("Needs a person" if needs else "Nothing needs a person."))
    for job, need in needs:
        out.print(text(f"{job}: ", "bold") + text(need.text))
        out.print(text(f"  {deployed.command(*need.command)}", "cyan"), soft_wrap=True)
        if need.runs[1:]:
            out.print(text(f"  Also: {', '.join(need.runs[1:])}", "dim"))
    for backfill in (it for one in overview.jobs for it in one.backfills):
        show_progress(deployed, backfill)
    for note in overview.notes:
        out.print(text(note, "yellow"))
    return Exit.PROBLEM if needs else Exit.OK


def _row(one: JobOverview) -> list[object]:
    schedules = []
    for it in one.schedules:
        schedules.append(text(f"{it.expression} {it.tz} ") + state("off" if it.paused else "on"))
        schedules += [text(off_since(it), "dim")] if it.paused else []
    schedules += [text(f"after {leader}") for leader in one.after]
    coming = min((it.next_at for it in one.schedules if it.next_at), default=None)
    last = text("never ran", "dim")
    if one.last:
        far = one.last.progress
        percent = f", {'about ' * far.estimated}{far.percent}%" if far and far.percent else ""
        status = text("no rows", "dim") if one.last.found_no_rows else state(one.last.status)
        last = status + text(f" {one.last.created_at:%Y-%m-%d %H:%M}")
        last = Text("\n").join(
            [last, text((one.last.firing or {"summary": one.last.summary})["summary"] + percent, "dim")]
        )
    return [one.job, Text("\n").join(schedules) or text("none", "dim"), coming and f"{coming:%Y-%m-%d %H:%M %Z}", last]


def doctor(deployed: Deployed, sender: Sequence[str] | None, *, live: bool, as_json: bool) -> Exit:
    if live:
        print("Taking a built-in job through the stack. This takes about four minutes.", file=sys.stderr)
    found = deployed.client.doctor(senders=sender or (), live=live)
    rows = [
        (one.status, one.check, one.detail + (f" See: {deployed.command(*one.command)}" if one.command else ""))
        for one in found
    ]
    if as_json:
        print_json([{"check": check, "status": status, "detail": detail} for status, check, detail in rows])
    else:
        show(table(["status", "check", "detail"], [[state(status), check, detail] for status, check, detail in rows]))
    statuses = {one.status for one in found}
    return Exit.PROBLEM if "problem" in statuses else Exit.NO_ANSWER if "unknown" in statuses else Exit.OK
