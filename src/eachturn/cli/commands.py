"""The commands and their options. Each imports its work when it is called, which keeps `--help` quick."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from eachturn.cli import fail
from eachturn.errors import inert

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


def _parsed(data: str | None) -> Any:
    try:
        parsed = None if data is None else json.loads(data)
        json.dumps(parsed, allow_nan=False)
    except (ValueError, RecursionError) as error:
        fail(f"""--data is {data!r:.80}, which is not JSON: {error}. Write it as in --data '{{"days": 7}}'.""")
    return parsed


def _moment(given: str | None) -> datetime | None:
    if given is None:
        return None
    moment = None
    with suppress(ValueError):
        moment = datetime.fromisoformat(given)
    if moment is None or moment.tzinfo is None:
        fail(f"{given!r:.80} is not a time with its zone. Write it as in 2026-12-25T09:00:00Z.")
    return moment


Job = Annotated[str, Argument(metavar="JOB", help="The job's name.")]
AnyJob = Annotated[str | None, Argument(metavar="JOB", help="By default, every job.")]
Key = Annotated[
    str | None, Argument(metavar="RUN", help="A run id, or its uid. By default, the one under way, or the newest.")
]
Name = Annotated[Path, Argument(metavar="NAME", help="The app's folder. It names the package and stack.")]
Template = Annotated[Path, Option("--template", "-t", metavar="FILE", help="The SAM template.")]
Pairs = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="A template parameter, in place of its default.")]
Stack = Annotated[str | None, Option(metavar="NAME", help="By default, EACHTURN_STACK or samconfig.toml's stack.")]
Profile = Annotated[str | None, Option("--profile", metavar="NAME", help="The AWS profile.")]
Region = Annotated[str | None, Option("--region", metavar="NAME", help="The AWS region.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Csv = Annotated[bool, Option("--csv", help="Print all of them as CSV that is safe in a spreadsheet.")]
OfStep = Annotated[str | None, Option(metavar="NAME", help="The step, if more than one collects.")]
Senders = Annotated[list[str] | None, Option(metavar="ADDRESS", help="Another sender to check.")]
Rows = Annotated[int | None, Option(metavar="N", help="Rows for each loop. By default, its first page.")]
Live = Annotated[bool, Option("--live", help="Really send, write and bill.")]
Strict = Annotated[bool, Option("--strict", help="Refuse even the reads that the job makes by itself.")]
Data = Annotated[str | None, Option(metavar="JSON", callback=_parsed, help="The job's data.")]
Handler = Annotated[str | None, Option(metavar="NAME", help="The handler, if it is not named as the job is.")]
Org = Annotated[str | None, Option(metavar="ID", help="Reach only this organisation's rows.")]
Start = Annotated[
    str | None, Option(metavar="TIME", callback=_moment, help="The run's time, such as 2026-12-25T09:00:00Z.")
]
Follow = Annotated[bool, Option("--watch/--no-watch", help="Follow the run to its end.")]
Timeout = Annotated[int | None, Option(min=0, metavar="SECONDS", help="Stop watching after this long.")]
Word = Annotated[str | None, Option(metavar="WORD", help="Only runs with this status, such as stopped.")]
Runs = Annotated[int | None, Option(min=1, max=10_000, metavar="N", help="Of each job: 3, or 20 of one.")]
To = Annotated[str | None, Option(metavar="TEXT", help="Only those to an address that holds this text.")]
Unsettled = Annotated[bool, Option("--unsettled", help="Only those whose fate is unknown.")]
Every = Annotated[bool, Option("--all", help="All of them, and not only 100.")]
Force = Annotated[bool, Option("--force", help="Even after a cancel, or a newer run that may have had the same rows.")]
Early = Annotated[bool, Option("--force", help="Even now, for a --window-start that is in the future.")]
FarBack = Annotated[bool, Option("--force", help="Even the times from before the job's first run.")]
Resend = Annotated[bool, Option("--resend-in-doubt", help="Repeat emails and calls in doubt. They may arrive twice.")]
Skip = Annotated[bool, Option("--skip-row", help="List the row that the run is stuck on as failed, and go on.")]
Row = Annotated[str | None, Option(metavar="UID", help="The row that the call was made for.")]
Entry = Annotated[
    str | None, Option("--key", metavar="KEY", help="The call, by the start of its `key` in show --json.")
]
Happened = Annotated[bool | None, Option("--happened/--did-not-happen", help="What you found out.")]
Release = Annotated[bool, Option("--release", help="Let later runs repeat an unfinished row's calls, a charge too.")]
Changed = Annotated[
    Literal["same", "new"] | None,
    Option(
        metavar="same|new",
        help="Say that a changed email, call or write is the same one as before, or a new one to make.",
    ),
]
MissedSteps = Annotated[bool, Option("--missed-steps", help="Close no rows. Go on although steps have missed some.")]
Notices = Annotated[bool, Option("--notices", help="Close no rows. Give up the notices that did not reach the owner.")]
Id = Annotated[str | None, Option("--id", metavar="ID", help="Stripe's id of what the call made. It is checked.")]
By = Annotated[str | None, Option(metavar="NAME", help="Who says so. By default, your user name.")]
Why = Annotated[str | None, Option(metavar="TEXT", help="How you know.")]
Params = Annotated[
    list[str] | None, Option("--param", metavar="NAME=VALUE", help="A parameter. After JOB, --help lists them.")
]
Whose = Annotated[str | None, Option("--org", metavar="ID", help="Only this organisation's.")]
Once = Annotated[str | None, Option("--key", metavar="TEXT", help="Start one run, however often this text is given.")]
At = Annotated[
    str | None, Option(metavar="TIME", callback=_moment, help="Start later, such as at 2026-12-25T09:00:00Z.")
]
MadeAt = Annotated[
    str | None, Option(metavar="TIME", callback=_moment, help="The attempt that you checked. A later one is refused.")
]
FollowNow = Annotated[
    bool | None, Option("--watch/--no-watch", help="Follow the run to its end. By default, unless --at is given.")
]
Planned = Annotated[str | None, Option("--show", metavar="PLAN", help="Show this earlier plan, and start none.")]
Which = Annotated[str | None, Option("--name", metavar="NAME", help="The schedule, if there are several.")]
Off = Annotated[bool, Option("--pause", help="Turn the job's schedule off.")]
On = Annotated[bool, Option("--resume", help="Turn the job's schedule on.")]
From = Annotated[str | None, Option("--from", metavar="DATE", help="The first day in the schedule's zone, or a time.")]
Until = Annotated[str | None, Option("--to", metavar="DATE", help="The last day, or a time. By default, now.")]
Times = Annotated[str | None, Option("--cron", metavar="CRON", help="These times, in place of the job's schedule.")]
Zone = Annotated[str | None, Option("--tz", metavar="ZONE", help="The zone of --cron. By default, UTC.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]
OnlyList = Annotated[bool, Option("--dry-run", help="Only list the scheduled times.")]
Abandon = Annotated[bool, Option("--cancel", help="Drop the runs not yet begun. With --force, the current one too.")]
Again = Annotated[bool, Option("--again", help="Also start again the runs that were cancelled part-way.")]
Term = Annotated[str, Argument(metavar="WHO", help="An address, a row's uid, or an id from Stripe or SES.")]
OfJob = Annotated[str | None, Option("--job", metavar="JOB", help="Only in this job.")]
AlsoOld = Annotated[
    str | None, Option("--job", metavar="JOB", help="Only in this job, and also in its runs that `find` cannot see.")
]
Found = Annotated[int, Option(min=1, max=1_000, metavar="N", help="How many.")]
Lines = Annotated[int, Option(min=1, metavar="N", help="How many lines.")]
OfRow = Annotated[str | None, Option("--row", metavar="UID", help="Only this row's.")]
Tail = Annotated[bool, Option("--follow", "-f", help="Print new lines until the run is at rest.")]
Chosen = Annotated[list[str] | None, Option("--row", metavar="UID", help="Only this row. Repeat it for more.")]
Codes = Annotated[list[str] | None, Option("--code", metavar="CODE", help="Only rows that failed with this code.")]
Causes = Annotated[list[str] | None, Option("--cause", metavar="ID", help="Only rows that failed for this cause.")]
Dry = Annotated[bool, Option("--dry", help="Only show what would be done.")]
Reason = Annotated[str | None, Option("--why", metavar="TEXT", help="Your reason, for the run's history.")]
Who = Annotated[str | None, Option("--by", metavar="NAME", help="For the run's history. By default, your user name.")]
Pause = Annotated[
    str | None, Option(metavar="ID", help="The pause, as the notice or show gives it. A terminal can ask instead.")
]
MostRows = Annotated[int | None, Option("--rows", min=0, metavar="N", help="The new limit on rows, in all.")]
MostEmails = Annotated[int | None, Option(min=0, metavar="N", help="The new limit on emails, in all.")]
MostMoney = Annotated[
    list[str] | None, Option(metavar="CURRENCY=N", help="The new limit in the smallest unit: usd=50000 is 500.00 USD.")
]
Growth = Annotated[float | None, Option(min=1, max=1e6, metavar="X", help="The new factor over the usual figures.")]
Share = Annotated[float | None, Option(metavar="SHARE", help="The new share of the emails, as 0.06 for 6%.")]
Prove = Annotated[bool, Option("--live", help="Also take a built-in job through the stack, in about four minutes.")]
Seed = Annotated[Path | None, Option(metavar="FILE", help="Rows and files to begin with.")]
Port = Annotated[int | None, Option(min=0, max=65_535, metavar="N", help="By default 8321, or any that is free.")]
Open = Annotated[bool, Option("--open/--no-open", help="Open the console in a browser.")]
ReadOnly = Annotated[bool, Option("--read-only", help="Refuse every change.")]
Schema = Annotated[str, Option(metavar="NAME", help="The database's markers_schema.")]
Role = Annotated[str | None, Option(metavar="NAME", help="Also grant the table to the role that jobs log in as.")]
Whole = Annotated[
    bool, Option("--print", help="Write nothing, and print the whole template with its includes in place.")
]


class _WithParams(TyperCommand):
    """A command whose help, when it is asked for together with a job, lists that job's parameters."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # --help is answered before the other options are read, so they are noted here first.
        ctx.meta["given"] = self.make_parser(ctx).parse_args(args=list(args))[0]
        return super().parse_args(ctx, args)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        given = ctx.meta.get("given", {})
        if not (job := given.get("job") and (given.get("handler") or given["job"])):
            return
        # If the stack cannot be reached, the reason has been printed. Show the rest of the help anyway.
        with formatter.section(f"Parameters of {inert(job)}"):
            try:
                rows = _load("params.described")(job, *map(given.get, ("stack", "profile", "region")))
            except SystemExit:
                formatter.write_text("They could not be read from the stack.")
            else:
                formatter.write_dl(rows) if rows else formatter.write_text("It declares none.")


# Each of these functions is only a signature: a group of arguments and options that commands share.
def _a_stack(as_json: Json = False, stack: Stack = None, profile: Profile = None, region: Region = None) -> None: ...
def _a_run(job: Job, run: Key = None, org: Whose = None) -> None: ...
def _a_start(
    job: Job,
    param: Params = None,
    data: Data = None,
    handler: Handler = None,
    org: Org = None,
    window_start: Start = None,
    rows: Chosen = None,
) -> None: ...
def _going_on(force: Force = False, resend_in_doubt: Resend = False, yes: Yes = False) -> None: ...
def _some_failures(rows: Chosen = None, codes: Codes = None, causes: Causes = None) -> None: ...
def _signed(why: Reason = None, by: Who = None) -> None: ...
def _watching(follow: Follow = True, timeout: Timeout = None) -> None: ...


def _on_a_stack(work: str, *groups: Callable[..., None], **fixed: Any) -> Callable[[Callable[..., None]], None]:
    """Makes a command with the decorated function's name, help and options, and the options of `groups`.

    It reaches the stack, and passes that and the options to `work`: a function of this package, as "module.name".
    """

    def register(declared: Callable[..., None]) -> None:
        def command(stack: str | None, profile: str | None, region: str | None, **options: Any) -> None:
            with _load("deployed.reach")(stack, profile, region, options.get("job")) as deployed:
                raise typer.Exit(_load(work)(deployed, **options, **fixed) or 0)

        parts = [inspect.signature(group).parameters.values() for group in (*groups, declared, _a_stack)]
        command.__signature__ = inspect.Signature([one for part in parts for one in part])  # type: ignore[attr-defined]
        # Typer would prefer these to the signature's, which have the help.
        command.__annotations__ = {}
        kind = _WithParams if any(one.name == "param" for part in parts for one in part) else TyperCommand
        app.command(declared.__name__.strip("_").replace("_", "-"), cls=kind, help=declared.__doc__)(command)

    return register


def _load(work: str) -> Any:
    module, name = work.split(".")
    return getattr(import_module(f"eachturn.cli.{module}"), name)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"eachturn {version('eachturn')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def init(
    name: Name,
    postgres: Annotated[
        bool, Option("--postgres", help="Start from a job that bills rows of PostgreSQL, and make no DynamoDB sample.")
    ] = False,
) -> None:
    """Make a new app, with a job and its test."""
    _load("project.init")(name, postgres=postgres)


@app.command()
def check(template: Template = Path("template.yaml"), parameter: Pairs = None, as_json: Json = False) -> None:
    """Check the template, schedules and handlers, offline.

    It prints each schedule's next five times, and does not read samconfig.toml. It exits with 1 if `sync` would change
    something, or if it finds a fault in a schedule, an `after`, a handler, the App's settings and grants, a database's
    settings, the function or the bundle's requirements. Each fault comes with its remedy. Modules whose names start
    with `_` are not handlers.

    It also checks AWS's limits on the role's policies, the environment, names and the template. Names that a deploy
    will choose are estimated, so give long parameters with `--parameter`.

    The check is partial. Of a database it judges only the values that the app or the template spells out. With a layer,
    an image or a build of your own, an import that requirements.txt does not install is only a note. It ignores IAM
    conditions and denials, and cannot know which tables a job writes to. So for each table it requires only
    `DescribeTable`, one action that reads or writes, and `Query` on each index.
    """
    _load("project.check")(template, parameter or [], as_json=as_json)


@app.command()
def sync(template: Template = Path("template.yaml"), whole: Whole = False) -> None:
    """Write the schedules, grants and resources that follow from the app and its jobs."""
    _load("project.sync")(template, whole=whole)


@app.command()
def markers_sql(schema: Schema = "public", role: Role = None) -> None:
    """Print the SQL that creates eachturn's table in PostgreSQL, for a migration."""
    _load("project.markers_sql")(schema, role)


@app.command()
def dev(
    template: Template = Path("template.yaml"),
    seed: Seed = None,
    port: Port = None,
    open_browser: Open = True,
    as_json: Json = False,
) -> None:
    """Run the app on an emulated stack, and open the console."""
    _load("serve.dev")(template, seed=seed, port=port, open_browser=open_browser, as_json=as_json)


@_on_a_stack("serve.console")
def console(org: Whose = None, read_only: ReadOnly = False, port: Port = None, open_browser: Open = True) -> None:
    """Open the web console on a deployed stack."""


@_on_a_stack("lists.doctor")
def doctor(sender: Senders = None, live: Prove = False) -> None:
    """Look for trouble in a deployed stack.

    It checks the senders in the function's environment variables whose names hold SENDER, and the contact lists in
    EACHTURN_CONTACT_LISTS, which `sync` writes.
    """


@_on_a_stack("try_run.try_once", _a_start)
def try_(limit: Rows = None, live: Live = False, strict: Strict = False, force: Early = False) -> None:
    """Show what one turn would send, write and bill."""


@_on_a_stack("plan.plan", _a_start, _watching)
def plan(key: Planned = None) -> None:
    """Add up what a whole run would send and bill.

    It changes nothing. It exits with 1 if the run would pass a limit or the plan could not finish.
    """


@_on_a_stack("run_actions.start", _a_start, _signed)
def run(
    key: Once = None,
    at: At = None,
    follow: FollowNow = None,
    timeout: Timeout = None,
    force: Early = False,
    yes: Yes = False,
) -> None:
    """Start a run, now or later.

    Each `--param NAME=VALUE` is read by the type that the deployed job declares for it, and is laid over `--data`. A
    job that declares no parameters takes only `--data`.

    Write text, dates, numbers and choices as they are: `id=007` keeps its zeros if it is text. Write a boolean as true,
    false, yes or no. For a list, give the name once for each item, and for a nested object a dotted name, as in
    `window.days=7`. JSON does for both. `null` is None, except for a text parameter, where you need `--data`.
    """


@_on_a_stack("lists.jobs")
def jobs(org: Whose = None) -> None:
    """List every job, and what needs a person."""


@_on_a_stack("lists.runs")
def runs(job: AnyJob = None, org: Whose = None, status: Word = None, limit: Runs = None) -> None:
    """List runs, newest first.

    Lanes are not listed.
    """


@_on_a_stack("show.show", _a_run)
def show() -> None:
    """Show a run's steps, its failures and what to do next."""


@_on_a_stack("show.watch", _a_run)
def watch(timeout: Timeout = None) -> None:
    """Follow a run until it ends, stops or is paused."""


@_on_a_stack("lists.failures", _a_run)
def failures(as_csv: Csv = False) -> None:
    """List a run's failed rows.

    It lists the first 100, or all of them as CSV or JSON. The CSV is UTF-8, with the columns step, uid, key, code,
    message, where, dismissed and since. The last is what a later retry made of the row: `done`, `done_or_passed_over`
    or `failed_again`. A cell that a spreadsheet would take for a formula gets an apostrophe before it.
    """


@_on_a_stack("lists.results", _a_run)
def results(step: OfStep = None) -> None:
    """Print what a run has collected, as CSV that is safe in a spreadsheet, or with --json as JSON Lines."""


@_on_a_stack("lists.emails", _a_run)
def emails(to: To = None, unsettled: Unsettled = False, every: Every = False) -> None:
    """List a run's emails, doubts and bounces first."""


@_on_a_stack("lists.logs", _a_run)
def logs(row: OfRow = None, follow: Tail = False, limit: Lines = 1_000) -> None:
    """Print a run's lines from CloudWatch."""


@_on_a_stack("lists.find")
def find(term: Term, job: OfJob = None, org: Whose = None, limit: Found = 50) -> None:
    """List what one customer was sent and charged, in any job."""


@_on_a_stack("lists.unsettled")
def unsettled(job: AnyJob = None, org: Whose = None) -> None:
    """List every call in doubt and unfinished row."""


@_on_a_stack("run_actions.change", _a_run, _signed, method="pause")
def pause() -> None:
    """Halt a run until it is resumed."""


@_on_a_stack("run_actions.resume", _a_run, _going_on, _signed, _watching)
def resume(skip_row: Skip = False, changed: Changed = None) -> None:
    """Carry on a stopped, paused, retrying or held run."""


@_on_a_stack("run_actions.change", _a_run, _signed, method="cancel")
def cancel() -> None:
    """End a run, leaving its other rows unhandled."""


@_on_a_stack("approval.approve", _a_run, _signed, _watching)
def approve(
    pause: Pause = None,
    rows: MostRows = None,
    emails: MostEmails = None,
    money: MostMoney = None,
    growth: Growth = None,
    bounces: Share = None,
    complaints: Share = None,
    yes: Yes = False,
) -> None:
    """Carry on a run that waits at a limit, after a canary or with its plan."""


@_on_a_stack("approval.reject", _a_run, _signed)
def reject(pause: Pause = None, yes: Yes = False) -> None:
    """End a run that waits for approval."""


@_on_a_stack("run_actions.retry_failed", _a_run, _some_failures, _going_on, _signed, _watching)
def retry_failed(changed: Changed = None, dry: Dry = False) -> None:
    """Run the failed rows again, repeating no email or payment."""


@_on_a_stack("run_actions.dismiss", _a_run, _some_failures, _signed)
def dismiss(missed_steps: MissedSteps = False, notices: Notices = False, yes: Yes = False) -> None:
    """Close failed rows that nobody will mend."""


@_on_a_stack("run_actions.forget")
def forget(term: Term, job: AlsoOld = None, org: Whose = None, dry: Dry = False, yes: Yes = False) -> None:
    """Erase what eachturn holds about one person."""


@_on_a_stack("run_actions.settle", _a_run)
def settle(
    row: Row = None,
    key: Entry = None,
    happened: Happened = None,
    release: Release = False,
    id: Id = None,
    made_at: MadeAt = None,
    by: By = None,
    why: Why = None,
) -> None:
    """Say whether a call happened, or release an unfinished row."""


@_on_a_stack("schedules.schedules")
def schedules(
    job: AnyJob = None, org: Whose = None, name: Which = None, pause: Off = False, resume: On = False
) -> None:
    """List schedules, or turn one off or on without a deploy.

    It lists those that jobs declare and those made at run time, but not hand-written ones outside the stack's schedule
    group. A deploy that edits a declared schedule can undo its pause or resume.
    """


@_on_a_stack("schedules.backfill")
def backfill(
    job: Job,
    start: From = None,
    end: Until = None,
    org: Whose = None,
    name: Which = None,
    cron: Times = None,
    tz: Zone = None,
    param: Params = None,
    data: Data = None,
    yes: Yes = False,
    force: FarBack = False,
    dry_run: OnlyList = False,
    again: Again = False,
    cancel: Abandon = False,
) -> None:
    """Start the runs that a schedule missed, in order. Without --from, show how far that is.

    It lists the times that the schedule would have had, each with its run if it has one, and asks whether to run the
    missing ones. The stack then runs them with the schedule's parameters, so the command need not stay open, and is
    safe to repeat.

    `--from` and `--to` are both included, and nothing later than now is run. By default it uses the schedules that are
    on or, if none is, all of them. Use `--cron` for a hand-written schedule, or an interval with no fixed times.

    It starts nothing, and exits with 2, if it has neither `--yes` nor a terminal, or if some times come before the
    job's first run and it has no `--force`.
    """
