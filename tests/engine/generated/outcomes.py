"""What a run left behind, row by row, and how that differs from an unbroken run."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from eachturn.testing import Record, Stack

from .jobs import OUTSIDE, UIDS, WEIGHT

RUN = "run"
DOUBTS = ("EMAIL_IN_DOUBT", "STRIPE_IN_DOUBT", "EFFECT_IN_DOUBT")
GENERATED = re.compile(r"\b(?:pi|re)_\d+\b|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")

Texts = dict[object, tuple[str, str]]


class Fact(NamedTuple):
    topic: str
    row: str
    what: str


@dataclass
class Outcome:
    in_doubt: set[str]
    """The rows that the run listed as in doubt, and `OUTSIDE` for an effect outside its loop."""
    times: Counter[Fact] = field(default_factory=Counter)
    """How often each thing happened."""
    values: dict[Fact, Any] = field(default_factory=dict)

    @property
    def failures(self) -> dict[str, str]:
        return {fact.row: code for fact, code in self.values.items() if fact.what == "failure"}


def rows_in_doubt(status: Record) -> set[str]:
    entries = (*status.unsettled_emails, *status.unsettled_stripe, *status.unsettled_calls, *status.unsettled_http)
    listed = {entry.row or OUTSIDE for entry in entries}
    return listed | {failure.uid for failure in status.failures if failure.code in DOUBTS}


def read_outcome(stack: Stack, status: Record, settled_rows: set[str], texts: Texts) -> Outcome:
    """`settled_rows` were in doubt until the operator settled them."""
    outcome = Outcome(rows_in_doubt(status) | (settled_rows - {OUTSIDE}))
    names = _names(stack)

    def named(text: str) -> str:
        return GENERATED.sub(lambda found: names.get(found[0], "<an id that nothing has>"), text)

    run = stack.run(status.job, status.run)
    _read_run(outcome, run)
    for email in stack.emails:
        (row,) = (address.partition("@")[0] for address in email.recipients)
        if email.subject == "Totals":
            outcome.times[Fact("emails", row, "email 'Totals'")] += 1
            _read_summary(outcome, json.loads(email.text), run)
        else:
            outcome.times[Fact("emails", row, named(f"email {email.subject!r}, {email.text!r}"))] += 1
    # The CRM knows a repeat by its key.
    posts = {call.headers.get("Key", number): call for number, call in enumerate(stack.http.calls)}
    for call in posts.values():
        outcome.times[Fact("calls", call.json.row, named(f"post to {call.url}, {call.json.said!r}"))] += 1
    for row, said in texts.values():
        outcome.times[Fact("calls", row, named(f"SMS {said!r}"))] += 1
    for made in (*stack.stripe.objects("payment_intents"), *stack.stripe.objects("refunds")):
        outcome.times[Fact("payments", made.metadata.row, names[made.id])] += 1
    for table in ("orders", "accounts", "notes", "totals"):
        for item in stack.rows(table):
            row, name = item.get("owner", item.uid), f"{table}[{named(item.uid)}]"
            outcome.times[Fact("rows", row, name)] += 1
            for column in item.keys() - {"uid", "owner", "created_at"}:
                fact, value = Fact("rows", row, f"{name}.{column}"), item[column]
                if row == "shared":
                    _share_out(outcome, fact, value)
                elif column.startswith("add_"):
                    outcome.times[fact] += value
                else:
                    outcome.values[fact] = named(value) if isinstance(value, str) else value
    return outcome


def _names(stack: Stack) -> dict[str, str]:
    """For each generated id, a name that is the same in every run. So quoting the wrong one is a difference."""
    names = {note.uid: f"<{note.owner}'s note of step {note.get('step')}>" for note in stack.rows("notes")}
    for paid in stack.stripe.objects("payment_intents"):
        names[paid.id] = f"<{paid.metadata.row}'s payment of {paid.amount} by {paid.payment_method}, {paid.status}>"
    for refund in stack.stripe.objects("refunds"):
        names[refund.id] = f"<refund of {names.get(refund.payment_intent)}>"
    return names


def _read_run(outcome: Outcome, run: Record) -> None:
    ended = run.status == ("partial" if run.failed else "completed")
    outcome.values[Fact("status", RUN, "status")] = "finished" if ended else f"{run.status}: {run.error}"
    # With the failures themselves, these two fix `done` and `failed`, and they hold whichever rows are in doubt.
    outcome.values[Fact("totals", RUN, "done + failed")] = run.done + run.failed
    outcome.values[Fact("totals", RUN, "failed, less the failures listed")] = run.failed - len(run.failures)
    for failure in run.failures:
        outcome.values[Fact("failures", failure.uid, "failure")] = failure.code
        outcome.times[Fact("failures", failure.uid, "listed as failed")] += 1
    for name, total in _exact(run.counts).items():
        _share_out(outcome, Fact("counts", RUN, f"count {name}"), total * 100 if name.startswith("money") else total)


def _read_summary(outcome: Outcome, quoted: dict[str, Any], run: Record) -> None:
    """The email must quote the run's own totals, which are compared in their turn."""
    for name, read in (("done", int), ("failed", int), ("counts", _exact)):
        if read(quoted[name]) != read(run[name]):
            outcome.values[Fact("emails", RUN, f"{name}, misquoted in 'Totals'")] = quoted[name]


def _exact(counts: Mapping[str, Any]) -> dict[str, Decimal]:
    return {name: Decimal(str(total)) for name, total in counts.items()}


def _share_out(outcome: Outcome, fact: Fact, total: Decimal | int) -> None:
    """Splits a sum of the rows' weights into how often each row added its own."""
    whole = round(total)
    if whole != total:
        outcome.values[Fact("rounding", RUN, f"rounding error in {fact.what}")] = total - whole
    for row in UIDS:
        whole, times = divmod(whole, WEIGHT)
        outcome.times[fact._replace(row=row)] += times


def differences(unbroken: Outcome, broken: Outcome, *, most_doubts: int = 0) -> list[str]:
    """One line for each. A row in doubt may have done less than in the unbroken run, but nothing twice."""
    lines = []
    if len(broken.in_doubt) > most_doubts:
        lines.append(f"doubts: {sorted(broken.in_doubt)} are in doubt, and these faults explain {most_doubts}")
    for fact in sorted(unbroken.times.keys() | broken.times.keys()):
        found, expected = broken.times[fact], unbroken.times[fact]
        if found > max(expected, 1) if fact.row in broken.in_doubt else found != expected:
            lines.append(f"{fact.topic}: {fact.row}: {fact.what}: {found} times, not {expected}")
    for fact in sorted(unbroken.values.keys() | broken.values.keys()):
        found, expected = (outcome.values.get(fact, "absent") for outcome in (broken, unbroken))
        if found != expected and fact.row not in broken.in_doubt:
            lines.append(f"{fact.topic}: {fact.row}: {fact.what} is {found}, not {expected}")
    return sorted(lines)
