"""Runs two nights of jobs on real worker processes under random faults, and fails if any promise is broken."""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from eachturn.testing import StripeServer
from eachturn.testing.postgres_server import PostgresServer
from proofs import ministack
from proofs.chaos import operating, pool, services, ses, workload
from proofs.chaos.account import LOG_TABLE, RUNS_TABLE, Account
from proofs.chaos.audit import DOUBTS, KEPT_FROM_PAYING, KEPT_FROM_PAYOUT, Audit
from proofs.chaos.clock import Clock
from proofs.chaos.conductor import RESTART, Conductor
from proofs.chaos.database import Database
from proofs.chaos.delivery import Deliveries
from proofs.chaos.evidence import Claims, Night, World
from proofs.chaos.faults import UNPROCESSED
from proofs.chaos.log_audit import RECEIPTS, Log
from proofs.tools import TOOLS

# Rows, and the fewest faults that make a pass.
_FULL, _SHORT = (10_000, 1_000), (320, 50)
# A pass says nothing about one of these unless it happened.
_MUST_HAPPEN = (
    *(operating.PAUSED, operating.CANCELLED, operating.ABANDONED, operating.RETRIED),
    *(operating.CONFIRMED, operating.RELEASED, KEPT_FROM_PAYING, KEPT_FROM_PAYOUT, RECEIPTS),
)
_SAFEGUARDS = ("claim", "stripe-key", "handler-history", "marker")
_DAY = 86_400


def main() -> int:
    options = _options()
    rows, least_faults = _SHORT if options.short else _FULL
    jobs = workload.plan(options.seed, rows, options.shapes)
    print(f"Seed {options.seed}: {len(jobs)} jobs, as {', '.join(options.shapes)}. Log: {options.log}", flush=True)
    faults: Counter[tuple[str, str]] = Counter()
    audit, trouble = _run(options, jobs, faults)
    _show_faults(faults)
    _show("What happened", audit.figures)
    _show("Rows still failed, by code", audit.failure_codes)
    _show("Must be 0", {promise: len(cases) for promise, cases in audit.broken.items()})
    trouble += [f"{promise}: {'; '.join(sorted(set(cases))[:5])}" for promise, cases in audit.broken.items() if cases]
    needed = [*_MUST_HAPPEN, *([operating.OUTAGES] if "serial" in options.shapes else [])]
    trouble += [f"There were no {what}, and a pass needs some." for what in needed if not audit.figures[what]]
    if not faults[UNPROCESSED, "log"]:
        trouble.append("No batch was left partly unprocessed, and a pass needs some.")
    if not faults[RESTART, "pg"]:
        trouble.append("PostgreSQL was never restarted, and a pass needs that.")
    if faults.total() < least_faults:
        trouble.append(f"Only {faults.total():,} faults were injected, and a pass needs {least_faults:,}.")
    if audit.figures[DOUBTS] > faults.total():
        trouble.append("There are more doubts than faults to explain them.")
    print("", *trouble, f"{'FAILED' if trouble else 'Passed'} with seed {options.seed}.", sep="\n")
    return int(bool(trouble))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m proofs.chaos", description=__doc__)
    add, shapes = parser.add_argument, list(workload.SHAPES)
    add("--seed", type=int, default=random.randrange(1_000_000), help="default: a new one")
    add("--short", action="store_true", help=f"{_SHORT[0]} rows instead of {_FULL[0]:,}")
    add("--shapes", nargs="+", choices=shapes, default=shapes, help="how the loops run")
    add("--without", nargs="+", choices=_SAFEGUARDS, default=[], help="remove a safeguard, to see it fail")
    add("--log", type=Path, default=TOOLS / "chaos.log", help="where the workers' output goes")
    return parser.parse_args()


def _run(options: argparse.Namespace, jobs: list[workload.Job], faults: Counter[Any]) -> tuple[Audit, list[str]]:
    began, audit = time.monotonic(), Audit()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
        aws = stack.enter_context(ministack.running())
        mail, stripe = stack.enter_context(ses.serving()), stack.enter_context(StripeServer())
        database = Database(stack.enter_context(PostgresServer()))
        others, account = stack.enter_context(services.serving()), Account(aws, database)
        settings = account.deploy(jobs) | {"AWS_ENDPOINT_URL_SESV2": mail.url, "EACHTURN_STRIPE_URL": stripe.url}
        clock = Clock(scratch / "clock")
        # Stripe forgets idempotency keys by the same clock.
        stack.enter_context(patch("time.time", clock.now))
        environment = aws.environment | settings | {"SERVICES_URL": others.url}
        workers = stack.enter_context(pool.running(scratch, options.log, environment, options.seed, options.without))
        deliveries = Deliveries(aws.client("sqs"), settings["EACHTURN_QUEUE_URL"], clock, options.seed, faults)
        conductor = Conductor(options.seed, workers, clock, mail, database, deliveries, faults)

        for night in workload.NIGHTS:
            for job in jobs:
                account.prepare(job, night)
            before, window = _world(account, jobs, mail, stripe, others), clock.window()
            operator = operating.Operator(options.seed, night, window, jobs, account, deliveries)
            if not conductor.conduct(operator):
                conductor.trouble += _unended(operator)
                break
            claims = {
                job: Claims(firing, workers.ask({"action": "status", "job": job, "run": window}), operator.stops(job))
                for job, firing in operator.firings().items()
            }
            happened = Night(before, _world(account, jobs, mail, stripe, others), operator.mended)
            audit.add(happened, jobs, claims)
            audit.add_log(Log(account.scan(LOG_TABLE)), happened.after, conductor.events)
            if night != workload.NIGHTS[-1]:
                audit.release(operator.settle(happened, claims, workers.ask))
            audit.figures.update(operator.figures)
            clock.jump_to(clock.now() + _DAY)
        if conductor.trouble or any(audit.broken.values()):
            _keep_for_study(account, options.log.with_suffix(".json"))

    audit.figures["frozen workers woken beside a successor"] = conductor.overtaken
    audit.figures.update({f"invocations that raised {name}": n for name, n in conductor.raised.items()})
    audit.figures["real seconds"] = round(time.monotonic() - began)
    return audit, conductor.trouble


def _world(
    account: Account, jobs: list[workload.Job], mail: ses.Ses, stripe: StripeServer, others: services.Services
) -> World:
    def in_both_stores(table: str) -> dict[str, workload.Item]:
        return {str(row["uid"]): row for store in (account, account.database) for row in store.scan(table)}

    return World(
        rows={row["uid"]: row for job in jobs for row in account.store_of(job).scan(job.name)},
        credits={uid: row["credit"] for uid, row in in_both_stores("accounts").items()},
        totals=in_both_stores("totals"),
        ledger=in_both_stores("ledger"),
        emails=list(mail.accepted),
        payments=stripe.payments,
        calls=list(others.taken),
    )


def _keep_for_study(account: Account, file: Path) -> None:
    file.write_text(json.dumps({table: account.scan(table) for table in (RUNS_TABLE, LOG_TABLE)}, default=repr))
    print(f"What eachturn's tables held at the end: {file}")


def _unended(operator: operating.Operator) -> list[str]:
    runs = [run for firing in operator.firings().values() if firing.runs for run in firing.restless]
    return [f"{run['job']} {run['run']} is {run['status']}: {run.get('error')}" for run in runs]


def _show_faults(faults: Counter[tuple[str, str]]) -> None:
    struck = ("ses", "stripe", "other", "runs", "log", "tables", "pg", "sqs", "secrets")
    print(f"\n{'Faults injected':26}", *(f"{service:>7}" for service in (*struck, "all")))
    for kind in sorted({kind for kind, _ in faults}):
        total = sum(n for (other, _), n in faults.items() if other == kind)
        print(f"  {kind:24}", *(f"{faults[kind, service] or '':>7}" for service in struck), f"{total:7,}")
    print(f"  {'all':96} {faults.total():7,}")


def _show(title: str, figures: Mapping[str, int]) -> None:
    print(f"\n{title}")
    for name, figure in figures.items():
        print(f"  {name:52} {figure:7,}")


if __name__ == "__main__":
    sys.exit(main())
