"""Holds what eachturn says of a job against what SES, Stripe and the job's table hold."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from proofs.chaos.conductor import has_ended
from proofs.chaos.workload import Job

MUST_BE_ZERO = (
    "duplicate emails",
    "duplicate payments",
    "silent losses",
    "effects on the wrong row",
    "rows failed without cause",
    "wrong counts",
    "stops not told to the owner",
    "runs not at rest",
)
_PLANTED = ("ValueError", "card_declined")
# A freeze can take a row past its time limit, and a lost answer can leave its effect unknown.
_BY_A_FAULT = ("EMAIL_IN_DOUBT", "STRIPE_IN_DOUBT", "JOB_ITEM_TIMEOUT")


@dataclass(frozen=True)
class Evidence:
    """`emails` and `payments` count by row. `runs` has the job's run and its lanes."""

    emails: Counter[str]
    payments: Counter[str]
    table: list[dict[str, Any]]
    runs: list[dict[str, Any]]
    status: dict[str, Any]
    stops: int
    notices: int


@dataclass
class Audit:
    figures: Counter[str] = field(default_factory=Counter)
    failure_codes: Counter[str] = field(default_factory=Counter)
    broken: dict[str, list[str]] = field(default_factory=lambda: {promise: [] for promise in MUST_BE_ZERO})

    def add(self, job: Job, seen: Evidence) -> None:
        for promise, counted in (("duplicate emails", seen.emails), ("duplicate payments", seen.payments)):
            self.broken[promise] += (counted - Counter(set(counted))).elements()
        self.broken["stops not told to the owner"] += [job.name] * (seen.stops - seen.notices)
        self.broken["runs not at rest"] += [
            f"{job.name} {run['run']} is {run['status']}: {run.get('error')}" for run in seen.runs if not has_ended(run)
        ]
        if has_ended(seen.status):
            failed = {row["uid"]: row["code"] for run in seen.runs for row in run.get("failures", [])}
            self.failure_codes.update(failed.values())
            self._effects(job, seen, failed)
            self._counts(job, seen.status, failed)

    def _effects(self, job: Job, seen: Evidence, failed: dict[str, str]) -> None:
        broken, status, made = self.broken, seen.status, seen.emails + seen.payments
        doubts = {_row_of(entry) for entry in status["unsettled_emails"] + status["unsettled_stripe"]}
        self.figures["doubts that status lists"] += len(doubts)
        self.figures["  of which did take effect"] += len(doubts & made.keys())
        self.figures["doubts settled late"] += len(status["sent_after_all"])
        report = f"{job.name}-report"
        good = {uid for uid, row in job.matching.items() if not row["bad"]}
        broken["effects on the wrong row"] += made.keys() - good - {report}
        broken["silent losses"] += job.matching.keys() - made.keys() - failed.keys()
        broken["silent losses"] += {report} - made.keys() - doubts
        for uid, code in failed.items():
            if code not in _BY_A_FAULT and (uid in good or code not in _PLANTED):
                broken["rows failed without cause"].append(f"{uid}: {code}")
        for row in seen.table:
            uid, closed = row["uid"], row["status"] == "closed"
            if closed and uid in failed and uid not in made:
                broken["silent losses"].append(f"{uid} is closed, and nothing was sent or paid")
            if job.leaves and uid in good and uid not in failed and not closed:
                broken["silent losses"].append(f"{uid} was never closed")
            if job.bills and row.get("charges", 0) != closed:
                broken["wrong counts"].append(f"{uid} records {row.get('charges', 0)} charges")

    def _counts(self, job: Job, run: dict[str, Any], failed: dict[str, str]) -> None:
        """Exact, except that a run which warns of it may miss done rows that left the filter."""
        done = [row["cents"] for uid, row in job.matching.items() if uid not in failed]
        missed, cents_missed = len(done) - run["done"], sum(done) - run["counts"].get("cents", 0)
        warned = any("missing from the counts" in warning for warning in run.get("warnings", []))
        excused = job.leaves and warned and missed > 0 and cents_missed > 0
        self.figures["rows counted done"] += run["done"]
        self.figures["rows listed as failed"] += len(failed)
        self.figures["rows that left the filter uncounted, with a warning"] += missed if excused else 0
        if (missed or cents_missed) and not excused:
            self.broken["wrong counts"].append(f"{job.name} is short by {missed} rows and {cents_missed} cents")
        if run["failed"] != len(failed):
            self.broken["wrong counts"].append(f"{job.name} counts {run['failed']} failed and lists {len(failed)}")
        if run["result"] != {"done": run["done"], "failed": run["failed"]}:
            self.broken["wrong counts"].append(f"{job.name} is {run['summary']}, and its loop said {run['result']}")


def _row_of(entry: dict[str, Any]) -> str:
    return entry.get("row") or entry["recipients"][0].partition("@")[0]
