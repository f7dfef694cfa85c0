"""`find`, `unsettled` and `forget`."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from eachturn._commands.erase import Erasure
from eachturn._queries.effects import Finding
from eachturn._queries.next_actions import when
from eachturn.cli.asking import agrees, is_terminal
from eachturn.cli.deployed import Deployed
from eachturn.cli.exits import Exit, fail
from eachturn.cli.terminal import counted, print_json, show, state, text

_UNSEEN = (
    "It looks for a whole address, a row's uid, or an id from Stripe or SES, in the last 97 days. It cannot see what a "
    "release without `find` wrote: for that, use `emails` and `failures`."
)


def find(deployed: Deployed, term: str, *, job: str | None, org: str | None, limit: int, as_json: bool) -> Exit:
    findings = deployed.client.find(term, job=job, org=org, limit=limit)
    if as_json:
        print_json(asdict(findings))
    elif findings.found:
        show(*_drawn(findings.found))
        show(*[text("There are more. Raise --limit, or give --job.", "dim")] * findings.truncated)
    else:
        show(text(f"Nothing was found for {term}."), text(_UNSEEN, "dim"))
    return Exit.OK if findings.found else Exit.PROBLEM


def unsettled(deployed: Deployed, job: str | None, *, org: str | None, as_json: bool) -> Exit:
    found = deployed.client.unsettled(job, org=org)
    if as_json:
        print_json([asdict(one) for one in found])
    elif found:
        show(*_drawn(found, with_keys=True))
        show(
            text(f"For what to do, see: {deployed.target.command('show', found[0].job, *filter(None, [found[0].run]))}")
        )
    else:
        show(text("Nothing is in doubt or unfinished."))
    return Exit.PROBLEM if found else Exit.OK


def _drawn(found: Iterable[Finding], *, with_keys: bool = False) -> Iterator[RenderableType]:
    for one in found:
        yield Text("  ").join([text(when(one.at)), state(one.status), text(one.kind, "bold")])
        facts = [one.what, *filter(None, [one.error if one.kind != "failure" else None, one.id])]
        place = f"{one.job} {one.run or '(a live try)'}" + (f", row {one.row}" if one.row else "")
        place += f", key {one.key[:12]}" if with_keys and one.key else ""
        yield from (Padding(line, (0, 0, 0, 2), expand=False) for line in (*map(text, facts), text(place, "dim")))


def forget(
    deployed: Deployed, term: str, *, job: str | None, org: str | None, dry: bool, yes: bool, as_json: bool
) -> Exit:
    if not (dry or yes):
        if not is_terminal():
            fail("Erasing cannot be undone, and there is no terminal to ask on. Add --yes, or --dry to only look.")
        planned = deployed.client.forget(term, job=job, org=org, dry=True)
        if (planned.effects or planned.failures or planned.runs) and not agrees(f"{_said(planned)} Go ahead?"):
            fail("Nothing was erased.")
    erased = deployed.client.forget(term, job=job, org=org, dry=dry)
    if as_json:
        print_json(asdict(erased))
    else:
        show(text(_said(erased)), *(text(f"Kept: {why}", "yellow") for why in erased.kept))
    return Exit.PROBLEM if erased.kept or erased.more else Exit.OK


def _said(erasure: Erasure) -> str:
    what = f"{counted(erasure.effects, 'log entry', 'log entries')}, {counted(erasure.failures, 'failure')}"
    rows = f" The rows: {', '.join(erasure.rows[:10])}{' and more' * (len(erasure.rows) > 10)}." * bool(erasure.rows)
    final = " A forgotten failure cannot be retried." * bool(erasure.failures)
    verb, more = "This would erase" if erasure.dry_run else "Erased", " There is more." * erasure.more
    return f"{verb} {what} and texts in {counted(erasure.runs, 'run')}.{rows}{final}{more}"
