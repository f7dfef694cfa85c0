"""The first property's checks: a run against the oracle, and then its retry and the next night's run."""

import itertools
from collections import Counter
from collections.abc import Iterator

from eachturn.testing import Record

from .jobs import Job
from .oracle import Doubt, Oracle
from .outcomes import CALLS, Outcome, differences, most_times, repeats, without_ids
from .running import DOUBTS, THREADS, Case, Operator, doubts_in, failed_row

ROWS_UNFINISHED, MOST_UNFINISHED = "JOB_ROWS_UNFINISHED", 5


def check_run(job: Job, case: Case, operator: Operator, tallies: Counter[str], run: Record) -> list[str]:
    """A row in doubt is not excused. The oracle cuts it off at one call, and everything must follow from that."""
    found = operator.outcome(run)
    doubted = sorted(((row, code) for row, code in found.failures if code in DOUBTS), key=_order_of_steps)
    oracles = _oracles(job, found, doubted, {}, operator.vendor.set_orders)
    lines, oracle = min(((differences(one.outcome, found), one) for one in oracles), key=lambda pair: len(pair[0]))
    tallies.update(f"rows in doubt: {code}" for _, code in doubted)
    tallies.update(f"acts: {kind}" for kind, _ in found.times_made().elements())
    tallies.update({"rows done": found.done, "rows failed": found.failed, "runs: with a doubt": bool(doubted)})

    listed = doubts_in(run)
    most = sum(fault.most_doubts(THREADS if case.width == "threads" else 1) for fault in operator.struck)
    doubts = len({row.partition("/")[2] for row, _ in doubted}) + sum(operator.stops[code] for code in DOUBTS)
    if doubts > most:
        lines.append(f"doubt: there were {doubts}, and these faults explain {most}")
    unlisted = [row for row, _ in doubted if row.partition("/")[2] not in {entry.row for entry in listed}]
    lines += [f"doubt: {row} is not listed by `status`" for row in unlisted]

    named = {*DOUBTS, *[ROWS_UNFINISHED] * (oracle.unfinished_rows >= MOST_UNFINISHED)}
    # Four failed turns in a row stop a run, whatever failed them.
    if sum(fault.times for fault in operator.struck) < 4:
        lines += [f"stop: {code} has no cause" for code in operator.stops.keys() - named]
    if all(fault.only_delays for fault in operator.struck):
        history = [one for record in operator.stack.runs() for one in record.get("history", ())]
        failed = [one.code for one in history if one.what == "turn failed" and one.code not in named - {*DOUBTS}]
        lines += [f"delay: it failed a turn with {code}" for code in failed]
    orders = [set(orders) for orders in operator.vendor.set_orders.values()]
    return lines + [f"set: it came in each of the orders {sorted(seen)}" for seen in orders if len(seen) > 1]


def _order_of_steps(failure: tuple[str, str]) -> tuple[str, str]:
    loop, _, position = failure[0].partition("/")[0].partition("@")
    return position, loop


def _oracles(job: Job, found: Outcome, doubted: list, doubts: dict[str, Doubt], set_orders: dict) -> Iterator[Oracle]:
    """The oracle for each way to cut off the `doubted` rows that gives them the effects that were found."""
    if not doubted:
        yield Oracle(job, doubts, set_orders)
        return
    (row, code), *others = doubted

    def effects(outcome: Outcome) -> list[str]:
        return sorted(without_ids(str(effect)) for effect in outcome.effects if effect.mark.startswith(f"{row}/"))

    fitting = []
    for nth, happened in ((nth, happened) for nth in itertools.count() for happened in (False, True)):
        tried = {**doubts, row: Doubt(code, nth, happened)}
        outcome = Oracle(job, tried, set_orders).outcome
        if (row, code) not in outcome.failures:
            break
        if effects(outcome) == effects(found):
            fitting.append(tried)
    for tried in fitting or [doubts]:
        yield from _oracles(job, found, others, tried, set_orders)


def check_aftermath(job: Job, operator: Operator, tallies: Counter[str], run: Record, mended: list[str]) -> list[str]:
    """Mends some rows, retries all that failed, and fires the next night's run."""
    for uid in mended:
        operator.mend(uid)
    retry = operator.retry(run)
    retried = operator.outcome(retry)
    lines = [f"retry: {line}" for line in repeats(retried)]
    tallies.update({"retries": 1, "retries: rows done": retry.done})
    tallies.update(f"retries: rows failed with {failure.code}" for failure in retry.failures)
    # A retry changes the firing's totals. If they decide whether a loop runs, it may miss that loop's failed rows.
    if retry.status == "stopped" and retry.error.code == "JOB_STEP_CHANGED" and job.branches_on_totals:
        return lines
    if retry.status not in ("completed", "partial"):
        return [*lines, f"retry: it is {retried.status}"]

    unfinished = tuple(f"{failed_row(failure)}/" for failure in retry.failures)
    for failure in retry.failures:
        operator.mend(failure.uid)
    operator.stack.advance(18 * 3_600)
    second = operator.fire(night=1)
    before, after = retried.times_made(), operator.outcome(second).times_made()
    guarded = [(kind, mark) for kind, mark in before if kind in CALLS and mark.startswith(unfinished)]
    tallies.update({"second nights": 1, "second nights: calls of unfinished rows": len(guarded)})
    tallies.update(f"second nights: rows failed with {failure.code}" for failure in second.failures)
    return lines + [
        f"second night: {kind} {mark} was made again for an unfinished row"
        for kind, mark in guarded
        if after[kind, mark] > max(before[kind, mark], most_times(mark))
    ]
