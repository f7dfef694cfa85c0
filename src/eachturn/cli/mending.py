"""The commands that may send or charge again, and `dismiss`. Each says first how many rows it concerns."""

from typing import Any

from eachturn._client.connection import check_names
from eachturn._model.run import Selection
from eachturn._queries.retryable_rows import Count, RetryableRows
from eachturn.cli import trial
from eachturn.cli.asking import announce
from eachturn.cli.changes import change
from eachturn.cli.deployed import Deployed
from eachturn.cli.exits import Exit
from eachturn.cli.terminal import counted, print_json, show, text

_FORCED = " With --force, rows that a newer run has handled may be emailed or billed again."


def _counted(deployed: Deployed, job: str, action: str, fields: dict[str, Any]) -> tuple[RetryableRows, Count]:
    check_names(job=job, run=fields["run"], org=fields["org"])
    mendable = RetryableRows(deployed.runtime, job, fields["run"], fields["org"], action)
    return mendable, mendable.count(Selection(tuple(fields["rows"] or ()), tuple(fields["codes"] or ())))


def retry_failed(deployed: Deployed, job: str, *, dry: bool, yes: bool, **fields: Any) -> Exit:
    if dry:
        asked = {name: fields[name] for name in ("run", "org", "rows", "codes", "resend_in_doubt")}
        return trial.shown(deployed.send("retry_failed", job, dry=True, **asked), as_json=fields["as_json"])
    mendable, count = _counted(deployed, job, "retry_failed", fields)
    said = f"This runs {count.chosen:,} of the {counted(mendable.run.failed, 'failed row')} of {job} again."
    if fields["resend_in_doubt"]:
        said += f" For the {count.in_doubt:,} in doubt, a call may be made twice."
    announce(said + _FORCED * fields["force"], yes=yes)
    return change(deployed, "retry_failed", job, **fields)


def resume(deployed: Deployed, job: str, *, yes: bool, **fields: Any) -> Exit:
    """Without these two options, a resume repeats nothing."""
    if fields["force"] or fields["resend_in_doubt"]:
        report = deployed.connection.report(job, fields["run"], fields["org"], to_resume=True)
        run, progress = report.run, report.run.progress
        left = (
            f"about {counted(progress['total'] - progress['rows'], 'row')}" if progress and progress["total"] else None
        )
        said = f"This carries run {run.run} on after {counted(run.rows_finished, 'row')}, for {left or 'the rest'}."
        if fields["resend_in_doubt"]:
            said += (
                f" {counted(sum(one.unsettled for one in report.notable_effects), 'call')} in doubt may be made twice."
            )
        announce(said + _FORCED * fields["force"], yes=yes)
    return change(deployed, "resume", job, **fields)


def dismiss(deployed: Deployed, job: str, *, yes: bool, as_json: bool, **fields: Any) -> None:
    mendable, count = _counted(deployed, job, "dismiss", fields)
    said = f"This closes {count.chosen:,} of the {counted(mendable.run.failed, 'failed row')} of {job}."
    is_last = count.chosen + count.left_dismissed >= mendable.run.failed
    announce(said + " Any job that follows it then starts." * is_last, yes=yes)
    answer = deployed.send_as_user("dismiss", job, **fields)
    if as_json:
        print_json(answer)
        return
    undo = deployed.target.command("retry-failed", job, answer["run"], "--row", "UID")
    show(text(f"Run {answer['run']} of {job}: {answer['summary']}."), text(f"One can still be retried: {undo}", "dim"))
    if count.in_doubt:
        show(text(f"Their calls in doubt stay open: {deployed.target.command('unsettled', job)}", "yellow"))
