"""What SES and Stripe receive never passes a limit, whatever the job, its width and its faults.

Each time a run pauses at a limit, the operator raises that limit a little. So a limit is met at many points of one run,
which must still end as one plain call of its handler would. A run pauses only if its next act really has no room, and
its recorded totals are what the services received, calls in doubt aside. `reports.py` says how to run other seeds.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import pytest

from eachturn import Limits
from eachturn.testing import Record

from .comparing import check_run
from .faults import KINDS, draw_plan
from .jobs import OUTSIDE, Job, draw_job
from .oracle import Oracle
from .reports import check_seed, seeds
from .running import JOB, PACKAGE, THREADS, Case, Operator

FIGURES = ("rows", "emails", "usd")
MOST_APPROVALS = 40
MOSTLY_KILLS = KINDS | {"kill_before": 6, "kill_after": 10}


def as_limits(figures: dict[str, int], **more) -> Limits:
    money = {"usd": figures["usd"]} if "usd" in figures else None
    return Limits(rows=figures.get("rows"), emails=figures.get("emails"), money=money, **more)


def figures_of(usage: Record) -> Counter[str]:
    return Counter(rows=usage.get("rows", 0), emails=usage.get("emails", 0), **usage.get("money", {}))


def needs_of(oracle: Oracle) -> dict[str, int]:
    """About what the job uses with no limits and no faults. Refunds are left out."""
    effects, rows = oracle.outcome.effects, oracle.outcome.done + oracle.outcome.failed
    paid = sum(int(effect.content.split()[0]) for effect in effects if effect.kind == "payment")
    return {"rows": rows, "emails": sum(effect.kind == "email" for effect in effects), "usd": paid}


def deploy(operator: Operator, limits: Limits) -> None:
    package = sys.modules[PACKAGE]
    package.app = replace(package.app, limits=limits)
    operator.stack.cold_start()


class Approver:
    """Compares the limits and totals with the services whenever a run is at rest, and raises a limit that is met."""

    def __init__(self, operator: Operator, case: Case, needs: dict[str, int], draw: random.Random) -> None:
        self.lines: list[str] = []
        self.met: list[str] = []
        self._operator, self._stack, self._needs, self._draw = operator, operator.stack, needs, draw
        self._threads = THREADS if case.width == "threads" else 1
        limited = [figure for figure in FIGURES if draw.random() < (0.3 if figure == "rows" else 0.85)]
        # One run in three has just the room that it needs.
        is_tight = draw.random() < 0.67
        self._most = {figure: draw.randint(0, needs[figure]) if is_tight else needs[figure] for figure in limited}
        self._raised: dict[str, int] = {}
        self.per = draw.choice(("firing", "firing", "day", "month"))
        self._declared = as_limits(self._most, per=self.per)
        deploy(operator, self._declared)
        operator.approves = self._approves

    def _wrong(self, line: str) -> None:
        self.lines.append(f"{line}, under {self._declared} raised to {self._raised}")

    def _approves(self, status: Record) -> bool:
        received = Counter(emails=len(self._stack.recipients), **self._stack.stripe.money)
        runs = [run for run in self._stack.runs(JOB) if run.get("lane") is None]
        recorded = sum((figures_of(run.usage) for run in runs), Counter())
        received["rows"] = sum(run.done + run.failed for run in runs if not run.get("parent"))
        for figure, most in (self._most | self._raised).items():
            if received[figure] > most:
                self._wrong(f"limit: {received[figure]} {figure} were received")
        self._compare_totals(status, recorded, received)
        if status.status != "paused" or not status.get("breach"):
            return False
        return self._raise(status, recorded)

    def _compare_totals(self, status: Record, recorded: Counter[str], received: Counter[str]) -> None:
        doubts = sum(fault.most_doubts(self._threads) for fault in self._operator.struck)
        # A payment in doubt is asked about again, so one is left only in a run that has not ended or has failed rows.
        may_be_open = doubts and (status.status != "completed" or self._operator.stops)
        slack = {"emails": doubts, "usd": recorded["usd"] if may_be_open else 0}
        for figure, most in slack.items():
            if not 0 <= recorded[figure] - received[figure] <= most:
                self._wrong(f"totals: {recorded[figure]} {figure} were recorded, and {received[figure]} received")

    def _raise(self, status: Record, recorded: Counter[str]) -> bool:
        figure = status.breach["figure"]
        least = recorded[figure] + figures_of(status.breach["needed"])[figure]
        most = (self._most | self._raised).get(figure)
        self.met.append(figure)
        if most is None or least <= most or len(self.met) > MOST_APPROVALS:
            self._wrong(f"pause: number {len(self.met)} came with room for {least} {figure}: {status.error.message}")
        if most is None or len(self.met) > MOST_APPROVALS:
            return False
        self._raised[figure] = max(least, most + 1) + self._draw.randint(0, self._needs[figure] // 2)
        client = self._stack.client
        client.approve(client.get(JOB, status.run), limits=as_limits(self._raised))
        return True


def cases(seed: int, job: Job, oracle: Oracle) -> Iterator[Case]:
    draw = random.Random(f"limited cases {seed}")
    for width in draw.sample(job.widths, min(2, len(job.widths))):
        plan = draw_plan(oracle.calls, draw, draw.choice((0, 1, 1, 2, 3)), MOSTLY_KILLS)
        yield Case(draw.choice((1, 2, 1_000, 1_000)), width, plan)


@pytest.mark.parametrize(("seed", "store"), seeds(quick=range(2), slow=range(2, 12)))
def test_no_limit_is_passed_and_an_approved_run_ends_as_it_would_with_none(seed, store, request):
    job = draw_job(seed)
    oracle = Oracle(job)

    def check(job, case, operator, tallies):
        approver = Approver(operator, case, needs_of(oracle), random.Random(f"limits {seed} {case}"))
        run = operator.fire()
        lines = check_run(job, case, operator, tallies, run)
        tallies.update([f"limits: for a {approver.per}", *["limits: runs that met none"] * (not approver.met)])
        if run.failed and not lines:
            for uid in {failure.uid for failure in run.failures}:
                operator.mend(uid)
            operator.retry(run)
            tallies["retries"] += 1
        tallies.update(f"limits: pauses at {figure}" for figure in approver.met)
        return [*dict.fromkeys(approver.lines), *lines]

    check_seed(request, seed, job, cases(seed, job, oracle), check)


def money_by_row(operator: Operator) -> Counter[str]:
    """What each row of each step has moved, by the start of its marks: `loop_1/ana`."""
    stripe, moved = operator.stack.stripe, Counter()
    paid = [one for one in stripe.objects("payment_intents") if one.status == "succeeded"]
    for one in (*paid, *stripe.objects("refunds")):
        moved["/".join(one.metadata.mark.split("/")[:2])] += one.amount
    return Counter({row: amount for row, amount in moved.items() if not row.endswith(OUTSIDE)})


@pytest.mark.parametrize(("seed", "store"), seeds(quick=[0], slow=range(1, 8)))
def test_no_row_passes_money_per_row_through_its_faults_and_its_retry(seed, store, request):
    # Most jobs charge no row, so take the first from here on that does.
    for job in map(draw_job, range(seed * 100, seed * 100 + 100)):
        oracle = Oracle(job)
        paid = [one for one in oracle.outcome.effects if one.kind == "payment" and not one.mark.startswith(OUTSIDE)]
        if len(paid) > len({one.mark.split("/")[1] for one in paid}):
            break

    def check(job, case, operator, tallies):
        draw = random.Random(f"row limit {seed} {case}")
        most = sum(int(one.content.split()[0]) for one in draw.sample(paid, draw.choice((1, 2)))) - draw.choice((0, 1))
        deploy(operator, Limits(money_per_row={"usd": most}))
        run = operator.fire()
        tallies["rows over their limit"] += sum(failure.code == "ROW_OVER_LIMIT" for failure in run.failures)
        if run.status == "partial":
            for uid in {failure.uid for failure in run.failures}:
                operator.mend(uid)
            operator.retry(run)
        return [f"limit: {row} moved {n}, and may move {most}" for row, n in money_by_row(operator).items() if n > most]

    check_seed(request, seed, job, list(cases(seed, job, oracle))[:1], check)
