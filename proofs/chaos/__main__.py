"""Runs jobs on real worker processes under random faults, and fails if any promise is broken."""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

from eachturn.testing import StripeServer
from proofs import ministack
from proofs.chaos import pool, ses, workload
from proofs.chaos.audit import Audit, Evidence
from proofs.chaos.clock import Clock
from proofs.chaos.conductor import Conductor
from proofs.chaos.delivery import Deliveries
from proofs.tools import TOOLS

# Rows, and the fewest faults that make a pass.
_FULL, _SHORT = (10_000, 1_000), (800, 50)


def main() -> int:
    options = _options()
    rows, least_faults = _SHORT if options.short else _FULL
    jobs = workload.plan(options.seed, rows, options.shapes)
    print(f"Seed {options.seed}: {len(jobs)} jobs, as {', '.join(options.shapes)}. Log: {options.log}", flush=True)
    faults: Counter[tuple[str, str]] = Counter()
    audit, trouble = _run(options, jobs, faults)
    _show_faults(faults)
    _show("What happened", audit.figures)
    _show("Failed rows, by code", audit.failure_codes)
    _show("Must be 0", {promise: len(cases) for promise, cases in audit.broken.items()})
    trouble += [f"{promise}: {'; '.join(sorted(cases)[:5])}" for promise, cases in audit.broken.items() if cases]
    if faults.total() < least_faults:
        trouble.append(f"Only {faults.total():,} faults were injected, and a pass needs {least_faults:,}.")
    print("", *trouble, f"{'FAILED' if trouble else 'Passed'} with seed {options.seed}.", sep="\n")
    return int(bool(trouble))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m proofs.chaos", description=__doc__)
    add, shapes = parser.add_argument, list(workload.SHAPES)
    add("--seed", type=int, default=random.randrange(1_000_000), help="default: a new one")
    add("--short", action="store_true", help=f"{_SHORT[0]} rows instead of {_FULL[0]:,}")
    add("--shapes", nargs="+", choices=shapes, default=shapes, help="how the loops run")
    add("--without", nargs="+", choices=("claim", "stripe-key"), default=[], help="remove a safeguard, to see it fail")
    add("--log", type=Path, default=TOOLS / "chaos.log", help="where the workers' output goes")
    return parser.parse_args()


def _run(options: argparse.Namespace, jobs: list[workload.Job], faults: Counter[Any]) -> tuple[Audit, list[str]]:
    began = time.monotonic()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
        aws = stack.enter_context(ministack.running())
        mail, stripe = stack.enter_context(ses.serving()), stack.enter_context(StripeServer())
        settings = workload.deploy(aws, jobs) | {"AWS_ENDPOINT_URL_SESV2": mail.url, "EACHTURN_STRIPE_URL": stripe.url}
        clock = Clock(scratch / "clock")
        # Stripe forgets idempotency keys by the same clock.
        stack.enter_context(patch("time.time", clock.now))
        environment = aws.environment | settings
        workers = stack.enter_context(pool.running(scratch, options.log, environment, options.seed, options.without))
        dynamodb, first_moment = aws.client("dynamodb"), clock.now()
        deliveries = Deliveries(aws.client("sqs"), settings["EACHTURN_QUEUE_URL"], clock, options.seed, faults)
        conductor = Conductor(options.seed, jobs, workers, clock, mail, dynamodb, deliveries, faults)
        conductor.conduct()

        runs = workload.scan(dynamodb, workload.RUNS_TABLE)
        emails = [email.to.partition("@")[0] for email in mail.accepted if email.to != workload.OWNER]
        payments = [payment.metadata.row for payment in stripe.payments]
        notices = Counter(email.subject for email in mail.accepted if email.to == workload.OWNER)
        audit = Audit()
        audit.figures.update(
            {
                "real seconds": round(time.monotonic() - began),
                "minutes on the shared clock": round((clock.now() - first_moment) / 60),
                "runs, with their lanes": len(runs),
                "stops resumed": len(conductor.stops),
                "frozen workers woken beside a successor": conductor.overtaken,
                "rows": sum(len(job.matching) for job in jobs),
                "emails that SES took": len(emails),
                "payments that Stripe took": len(payments),
            }
        )
        for job in jobs:
            own_runs = [run for run in runs if run["job"] == job.name]
            evidence = Evidence(
                emails=_of(job, emails),
                payments=_of(job, payments),
                table=workload.scan(dynamodb, job.name),
                runs=own_runs,
                status=workers.ask({"action": "status", "job": job.name, "run": min(run["run"] for run in own_runs)}),
                stops=sum(name == job.name for name, _ in conductor.stops),
                notices=notices[f"[eachturn] {job.name} stopped"],
            )
            audit.add(job, evidence)
        audit.figures.update({f"invocations that raised {name}": n for name, n in conductor.raised.items()})
        return audit, conductor.trouble


def _of(job: workload.Job, rows: Iterable[str]) -> Counter[str]:
    return Counter(row for row in rows if row.rpartition("-")[0] == job.name)


def _show_faults(faults: Counter[tuple[str, str]]) -> None:
    services = ("ses", "stripe", "runs", "tables", "sqs", "secrets")
    print(f"\n{'Faults injected':26}", *(f"{service:>7}" for service in (*services, "all")))
    for kind in sorted({kind for kind, _ in faults}):
        total = sum(n for (other, _), n in faults.items() if other == kind)
        print(f"  {kind:24}", *(f"{faults[kind, service] or '':>7}" for service in services), f"{total:7,}")
    print(f"  {'all':72} {faults.total():7,}")


def _show(title: str, figures: Mapping[str, int]) -> None:
    print(f"\n{title}")
    for name, figure in figures.items():
        print(f"  {name:52} {figure:7,}")


if __name__ == "__main__":
    sys.exit(main())
