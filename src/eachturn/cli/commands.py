"""The commands and their options. Each imports its work when it is called, which keeps `--help` quick."""

from __future__ import annotations

import json
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from eachturn.cli.check import check
from eachturn.cli.exits import fail
from eachturn.cli.init import init
from eachturn.cli.vendor import vendor

if TYPE_CHECKING:
    from eachturn.cli.deployed import Deployed

app = typer.Typer(
    help="Scheduled jobs that loop over many rows on AWS Lambda.",
    epilog="Exit codes: 0 all is well, 1 something needs attention, 2 bad input, 3 no answer from AWS, "
    "4 some rows failed, 5 the run is unfinished.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Job = Annotated[str, Argument(metavar="JOB", help="The job's name.")]
Key = Annotated[str | None, Argument(metavar="RUN", help="A run's key or uid. By default, the newest that fits.")]
Stack = Annotated[str | None, Option(metavar="NAME", help="By default, EACHTURN_STACK or samconfig.toml's stack.")]
Profile = Annotated[str | None, Option("--profile", metavar="NAME", help="The AWS profile.")]
Region = Annotated[str | None, Option("--region", metavar="NAME", help="The AWS region.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Data = Annotated[str | None, Option(metavar="JSON", help="The job's data.")]
Handler = Annotated[str | None, Option(metavar="NAME", help="The handler, if it is not named as the job is.")]
Org = Annotated[str | None, Option(metavar="ID", help="Reach only this organisation's rows.")]
Start = Annotated[str | None, Option(metavar="TIME", help="The run's time, such as 2026-12-25T09:00:00Z.")]
Follow = Annotated[bool, Option("--watch/--no-watch", help="Follow the run to its end.")]
Timeout = Annotated[int | None, Option(min=0, metavar="SECONDS", help="Stop watching after this long.")]
Force = Annotated[bool, Option("--force", help="Even if a newer run may have handled the same rows.")]
Resend = Annotated[bool, Option("--resend-in-doubt", help="Send emails in doubt again. They may arrive twice.")]


def _reach(stack: str | None, profile: str | None, region: str | None) -> AbstractContextManager[Deployed]:
    from eachturn.cli.deployed import reach

    return reach(stack, profile, region)


def _start(data: str | None, handler: str | None, org: str | None, window_start: str | None) -> dict[str, Any]:
    try:
        parsed = None if data is None else json.loads(data)
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError) as error:
        fail(f"""--data is {data!r:.80}, which is not JSON: {error}. Write it as in --data '{{"days": 7}}'.""")
    return {"data": parsed, "handler": handler, "org": org, "window_start": window_start}


app.command()(init)
app.command()(check)
app.command()(vendor)


@app.command()
def doctor(
    sender: Annotated[list[str] | None, Option(metavar="ADDRESS", help="Another sender to check.")] = None,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Look for trouble in a deployed stack."""
    from eachturn.cli.doctor import doctor

    with _reach(stack, profile, region) as deployed:
        raise typer.Exit(doctor(deployed, sender or [], as_json=as_json))


@app.command("try")
def try_(
    job: Job,
    limit: Annotated[int | None, Option(metavar="N", help="Rows for each loop. By default, its first page.")] = None,
    live: Annotated[bool, Option("--live", help="Really send, write and bill.")] = False,
    data: Data = None,
    handler: Handler = None,
    org: Org = None,
    window_start: Start = None,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Show what one turn would send, write and bill."""
    from eachturn.cli.trial import try_once

    fields = _start(data, handler, org, window_start)
    with _reach(stack, profile, region) as deployed:
        raise typer.Exit(try_once(deployed, job, as_json=as_json, live=live, limit=limit, **fields))


@app.command()
def run(
    job: Job,
    data: Data = None,
    handler: Handler = None,
    org: Org = None,
    window_start: Start = None,
    follow: Follow = True,
    timeout: Timeout = None,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Start a run now."""
    from eachturn.cli.changes import change

    fields = _start(data, handler, org, window_start) | {"wait": False}
    with _reach(stack, profile, region) as deployed:
        raise typer.Exit(change(deployed, "run_now", job, as_json=as_json, follow=follow, timeout=timeout, **fields))


@app.command()
def runs(
    job: Annotated[str | None, Argument(metavar="JOB", help="By default, every job.")] = None,
    status: Annotated[str | None, Option(metavar="WORD", help="Only runs with this status, such as stopped.")] = None,
    limit: Annotated[int | None, Option(min=1, max=10_000, metavar="N", help="Of each job: 3, or 20 of one.")] = None,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """List runs, newest first."""
    from eachturn.cli.lists import runs

    with _reach(stack, profile, region) as deployed:
        runs(deployed, job, status=status, limit=limit, as_json=as_json)


@app.command()
def show(
    job: Job,
    run: Key = None,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Show a run's steps, its failures and what to do next."""
    from eachturn.cli.show import show

    with _reach(stack, profile, region) as deployed:
        raise typer.Exit(show(deployed, deployed.find(job, run), as_json=as_json))


@app.command()
def watch(
    job: Job,
    run: Key = None,
    timeout: Timeout = None,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Follow a run until it ends, stops or is paused."""
    from eachturn.cli.watch import watch

    with _reach(stack, profile, region) as deployed:
        raise typer.Exit(watch(deployed, deployed.find(job, run), timeout=timeout, as_json=as_json))


@app.command()
def failures(
    job: Job,
    run: Key = None,
    as_csv: Annotated[bool, Option("--csv", help="Print all of them as CSV that is safe in a spreadsheet.")] = False,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """List a run's failed rows."""
    from eachturn.cli.lists import failures

    if as_csv and as_json:
        fail("--csv and --json were both given. Choose one.")
    with _reach(stack, profile, region) as deployed:
        failures(deployed, deployed.find(job, run), form="csv" if as_csv else "json" if as_json else "table")


@app.command()
def emails(
    job: Job,
    run: Key = None,
    to: Annotated[str | None, Option(metavar="TEXT", help="Only those to an address that holds this text.")] = None,
    unsettled: Annotated[bool, Option("--unsettled", help="Only those whose fate is unknown.")] = False,
    every: Annotated[bool, Option("--all", help="All of them, and not only 100.")] = False,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """List a run's emails, doubts and bounces first."""
    from eachturn.cli.lists import emails

    limit = None if every or as_json else 100
    with _reach(stack, profile, region) as deployed:
        emails(deployed, deployed.find(job, run), to=to, unsettled=unsettled, limit=limit, as_json=as_json)


@app.command()
def pause(
    job: Job,
    run: Key = None,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Halt a run until it is resumed."""
    from eachturn.cli.changes import change

    with _reach(stack, profile, region) as deployed:
        raise typer.Exit(change(deployed, "pause", job, run=run, as_json=as_json))


@app.command()
def resume(
    job: Job,
    run: Key = None,
    force: Annotated[bool, Option("--force", help="Even if it was cancelled, or a newer run has followed it.")] = False,
    resend: Resend = False,
    follow: Follow = True,
    timeout: Timeout = None,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Carry on a stopped, paused, retrying or held run."""
    from eachturn.cli.changes import change

    fields: dict[str, Any] = {"run": run, "force": force, "resend_in_doubt": resend}
    with _reach(stack, profile, region) as deployed:
        raise typer.Exit(change(deployed, "resume", job, as_json=as_json, follow=follow, timeout=timeout, **fields))


@app.command()
def cancel(
    job: Job,
    run: Key = None,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """End a run, leaving its other rows unhandled."""
    from eachturn.cli.changes import change

    with _reach(stack, profile, region) as deployed:
        raise typer.Exit(change(deployed, "cancel", job, run=run, as_json=as_json))


@app.command()
def retry_failed(
    job: Job,
    run: Key = None,
    force: Force = False,
    resend: Resend = False,
    follow: Follow = True,
    timeout: Timeout = None,
    as_json: Json = False,
    stack: Stack = None,
    profile: Profile = None,
    region: Region = None,
) -> None:
    """Run the failed rows again, repeating no email or payment."""
    from eachturn.cli.changes import change

    fields: dict[str, Any] = {"run": run, "force": force, "resend_in_doubt": resend}
    with _reach(stack, profile, region) as deployed:
        code = change(deployed, "retry_failed", job, as_json=as_json, follow=follow, timeout=timeout, **fields)
        raise typer.Exit(code)
