"""Carrying a run to rest, and showing each thing that happens to it."""

from datetime import UTC, datetime

from rich.console import Console
from rich.text import Text

console = Console(highlight=False, markup=False)

_COLOURS = {"completed": "green", "partial": "yellow", "retrying": "yellow", "stopped": "red", "running": "red"}


def say(text, style=""):
    console.print(text, style=style)


def show(what, run):
    line = Text(f"  {datetime.now(UTC):%H:%M:%S}  {what:<9}", style="dim")
    line.append(f"{run.status:<10}", style=_COLOURS.get(run.status, "cyan"))
    line.append(run.summary)
    if run.status == "running":
        line.append(" at the last checkpoint: the process was killed", style="red")
    elif run.status == "retrying":
        line.append(f"; failure {run.attempt} ({run.error.code}), again at {run.due_at[11:19]}")
    elif run.status == "stopped":
        line.append(f"; failure {run.attempt} ({run.error.code})")
    console.print(line)


def follow(stack, job):
    """Deliver nudges and sweeps, moving the clock over the waits, until the run can go no further."""
    while (run := stack.run(job)).status in ("queued", "running", "retrying", "held"):
        wait = datetime.fromisoformat(run.due_at) - datetime.now(UTC)
        stack.advance(max(0, wait.total_seconds()) + 1)
        if run.status == "running":
            stack.sweep()
            show("sweep", stack.run(job))
        elif stack.take_turn():
            show("turn", stack.run(job))
    return run


def expect(what, found, wanted):
    say(f"  {what}: {found}", "bold green" if found == wanted else "bold red")
    if found != wanted:
        raise SystemExit(f"The demo expected {wanted}.")
