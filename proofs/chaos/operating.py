"""One night's schedule and operator, who pauses, cancels, resumes, mends, retries, settles and releases."""

import random
from collections import Counter
from collections.abc import Callable

from proofs.chaos.account import RUNS_TABLE, Account
from proofs.chaos.delivery import Deliveries
from proofs.chaos.evidence import Claims, Night
from proofs.chaos.expected import PAYOUT, POST, TEXT
from proofs.chaos.firing import Firing
from proofs.chaos.workload import DYNAMODB, Item, Job

PAUSED, CANCELLED, ABANDONED = "runs paused and resumed", "runs cancelled and resumed", "runs cancelled for good"
RETRIED, STOPPED = "runs of retry_failed", "stops resumed"
OUTAGES = "stops for five unfinished rows in succession"
CONFIRMED, RELEASED = "calls and unfinished rows settled as made", "unfinished rows released"
# The chance of each order as a turn starts.
_ORDERS = {"pause": 0.06, "cancel": 0.04, None: 0.9}
# Seconds on the shared clock, in which an order follows the start of its turn.
_ORDER_WITHIN = 6
# The failures that a retry puts right with no mending, and how many retries they get.
_PASSING = ("JOB_ITEM_TIMEOUT", "STRIPE_IN_DOUBT")
_MOST_RETRIES = 6


class Operator:
    """Its events meet faults like any other, so it sends each again until the runs table shows the effect."""

    def __init__(
        self, seed: int, night: int, window: str, jobs: list[Job], account: Account, deliveries: Deliveries
    ) -> None:
        self.mended: set[str] = set()
        self.figures: Counter[str] = Counter()
        self.progress = 0
        self._night, self._window, self._account, self._deliveries = night, window, account, deliveries
        self._jobs = {job.name: job for job in jobs}
        self._chance = random.Random(f"{seed}:operator:{night}")
        self._noted: set[tuple[object, ...]] = set()

    def firings(self) -> dict[str, Firing]:
        runs = [run for run in self._account.scan(RUNS_TABLE) if run["run"].startswith(self._window)]
        return {name: Firing([run for run in runs if run["job"] == name]) for name in self._jobs}

    def uses_postgres(self, job: str) -> bool:
        return self._jobs[job].store != DYNAMODB

    def stops(self, job: str) -> int:
        return sum(seen[:2] == (STOPPED, job) for seen in self._noted)

    def look(self) -> bool:
        """Sends what each job needs next. Returns whether the night is over."""
        firings = self.firings()
        runs = [run for firing in firings.values() for run in firing.runs]
        self.progress = len(runs) + sum(run["done"] + run["failed"] for run in runs)
        over = [self._attend(self._jobs[name], firing) for name, firing in firings.items()]
        return all(over)

    def interrupt(self, job: str, run: str) -> None:
        """May pause or cancel a run whose turn is starting."""
        run = run.partition("#lane")[0]
        (order,) = self._chance.choices(list(_ORDERS), list(_ORDERS.values()))
        if self._abandons(job, run):
            order = "cancel"
        if order and run.startswith(self._window):
            self._deliveries.add({"action": order, "job": job, "run": run}, self._chance.uniform(0, _ORDER_WITHIN))

    def settle(self, night: Night, claims: dict[str, Claims], ask: Callable[[Item], object]) -> set[str]:
        """Works through what `status` lists once the night is over, and returns the rows that it has released.

        It confirms each call in doubt that its service did take. Of the other unfinished rows it releases a third,
        confirms a third and leaves a third. Only a release may let the next night call for the row again.
        """
        acts, released = night.acts(), set()
        for name, claim in claims.items():
            event = {"action": "settle", "job": name}
            for listed, kinds in (("unsettled_calls", {TEXT}), ("unsettled_http", {POST, PAYOUT})):
                for call in claim.status[listed]:
                    if any(act.kind in kinds for act in acts.get(call.get("row"), ())):
                        ask(event | {"key": call["key"], "happened": True})
                        self.figures[CONFIRMED] += 1
            doubted = (
                claim.listed("unsettled_calls") | claim.listed("unsettled_http") | claim.listed("unsettled_stripe")
            )
            guards = [guard for guard in claim.status["unfinished_payments"] if guard["row"] not in doubted]
            for guard in guards[0::3]:
                ask(event | {"key": guard["key"], "happened": True})
                self.figures[CONFIRMED] += 1
            for guard in guards[1::3]:
                ask(event | {"row": guard["row"], "release": True})
                released.add(guard["row"])
        self.figures[RELEASED] += len(released)
        return released

    def _abandons(self, job: str, run: str) -> bool:
        return run == self._window and self._jobs[job].abandoned_on == self._night

    def _attend(self, job: Job, firing: Firing) -> bool:
        if not firing.runs:
            fire = {"action": "fire", "job": job.name, "handler": "work", "scheduled_time": self._window}
            for _ in range(2):
                self._deliveries.add(fire | {"data": job.data})
            return False
        run = firing.chain[-1]
        for retry in firing.chain[1:]:
            self._note(RETRIED, retry)
        match run["status"]:
            case "cancelled" if self._abandons(job.name, run["run"]):
                self._note(ABANDONED, run)
                return not firing.restless
            case "cancelled":
                self._note(CANCELLED, run, run["ended_at"])
                self._send("resume", run, force=True)
            case "paused":
                self._note(PAUSED, run, run["updated_at"])
                self._send("resume", run)
            case "stopped":
                self._note(STOPPED, run, run["ended_at"])
                if run["error"]["code"] == "JOB_ROWS_UNFINISHED":
                    self._note(OUTAGES, run, run["ended_at"])
                self._send("resume", run)
            case "partial" if not firing.restless and _wants_a_retry(firing):
                self._mend(job, firing)
                self._send("retry_failed", run)
            case "completed" | "partial":
                return not firing.restless
        return False

    def _mend(self, job: Job, firing: Firing) -> None:
        mendable = {row["uid"] for rows in job.arrivals.values() for row in rows if row["mendable"]}
        for uid in mendable & firing.failed.keys() - self.mended:
            self._account.store_of(job).mend(job.name, uid)
            self.mended.add(uid)

    def _send(self, action: str, run: Item, **fields: bool) -> None:
        self._deliveries.add({"action": action, "job": run["job"], "run": run["run"], **fields})

    def _note(self, what: str, run: Item, when: str | None = None) -> None:
        if (seen := (what, run["job"], run["run"], when)) not in self._noted:
            self._noted.add(seen)
            self.figures[what] += 1


def _wants_a_retry(firing: Firing) -> bool:
    retries = len(firing.chain) - 1
    return not retries or (retries < _MOST_RETRIES and any(code in _PASSING for code in firing.failed.values()))
