"""`runs`, `emails` and `failures`."""

import csv
import io
import sys
from collections.abc import Iterable
from itertools import islice

from eachturn._client.connection import check_names
from eachturn._effects.email.send import EmailSend
from eachturn._model.encoding.codec import attributes
from eachturn._model.run import Failure, Status
from eachturn._queries.failed_rows import as_text
from eachturn._queries.runs import effect_fields, fate, recent
from eachturn._queries.unsettled import LISTED
from eachturn.cli import progress
from eachturn.cli.deployed import Deployed
from eachturn.cli.exits import fail, inert
from eachturn.cli.terminal import compact, print_json, print_json_list, show, state, table, text

_BESIDE = ("where", "request_id", "dismissed")


def runs(
    deployed: Deployed, job: str | None, *, org: str | None, status: str | None, limit: int | None, as_json: bool
) -> None:
    if status is not None and status not in list(Status):
        fail(f"--status is {status!r:.80}. Choose one of: {', '.join(Status)}.")
    check_names(org=org)
    if job is not None:
        deployed.report(job, None)  # Refuses a job that has no runs.
    found = list(recent(deployed.runtime, job, status, limit or (20 if job else 3), org=org))
    if as_json:
        print_json([report.attributes() for report in found])
    elif found:
        rows = [[run.job, run.run, state(run.status), run.done, run.failed] for run in (one.run for one in found)]
        show(table(["job", "run", "status", "done", "failed"], rows))
        for run in (one.run for one in found):
            show(*[text(f"{run.job} {run.run}: {said}")] if (said := progress.in_words(run.progress)) else [])
        for run, firing in {one.run.origin: (one.run, one.firing) for one in found if one.firing.retried}.values():
            show(text(f"{run.job} {run.first_run} as a whole: ") + state(firing.status) + text(f", {firing.summary}"))
    else:
        start = f"No job has run yet. Start one with {deployed.target.command('run', 'JOB')}."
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
    report, limit = deployed.report(job, run, org), None if every or as_json else LISTED
    sent = (entry for entry in report.effects(only_unsettled=unsettled) if entry.kind == EmailSend.name)
    wanted = (entry for entry in sent if to is None or any(to.lower() in one.lower() for one in entry.recipients))
    found = sorted(islice(wanted, limit), key=lambda entry: (entry.rank, entry.at))
    if as_json:
        print_json([effect_fields(entry) for entry in found])
    elif found:
        rows = [[state(fate(entry)), entry.row, ", ".join(entry.recipients), entry.subject] for entry in found]
        show(table(["status", "row", "to", "subject"], rows))
    else:
        show(text(f"The log holds no {'such ' if to or unsettled else ''}email for run {report.run.run} of {job}."))
        if to and (elsewhere := [one for one in deployed.client.find(to, org=org).found if one.kind == EmailSend.name]):
            there = f"There {'is one' if len(elsewhere) == 1 else 'are others'}, the last {elsewhere[0].status}"
            show(text(f"{there}: {deployed.target.command('find', to)}", "yellow"))
    if next(wanted, None):
        print(f"These are only {len(found):,} of them. Add --all, or narrow them with --to.", file=sys.stderr)


def failures(deployed: Deployed, job: str, run: str | None, *, org: str | None, as_csv: bool, as_json: bool) -> None:
    if as_csv and as_json:
        fail("--csv and --json were both given. Choose one.")
    failed = (report := deployed.report(job, run, org)).failures()
    if as_csv:
        _write_csv(row.failure for row in failed)
    elif as_json:
        print_json_list(attributes(row.failure) | {name: getattr(row, name) for name in _BESIDE} for row in failed)
    elif rows := [
        [one.uid, text(one.code, "red"), one.message] for one in (row.failure for row in islice(failed, LISTED))
    ]:
        show(table(["row", "code", "message"], rows))
        if next(failed, None):
            print(f"These are the first {LISTED}. Add --csv or --json for all of them.", file=sys.stderr)
    else:
        show(text(f"No row has failed in run {report.run.run} of {job}."))


def _write_csv(failed: Iterable[Failure]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(["step", "uid", "key", "code", "message"])
    for one in failed:
        cells = one.step, one.uid, compact(one.key), one.code, one.message
        writer.writerow([as_text(inert(cell)) for cell in cells])
