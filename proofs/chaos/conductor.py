"""Plays Lambda, the schedules and the operator until every run has ended. Faults never let up."""

import random
import signal
import time
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from proofs.chaos.clock import Clock
from proofs.chaos.delivery import Deliveries, Delivery
from proofs.chaos.faults import FREEZE_AFTER, FREEZE_BEFORE, KILL_AFTER, KILL_BEFORE
from proofs.chaos.pool import Pool, Worker
from proofs.chaos.ses import Ses
from proofs.chaos.workload import RUNS_TABLE, Job, scan

KILL_ANY_TIME = "SIGKILL at any moment"
WORKERS = 4
_KILL_SHARE = 0.08
# Seconds on the shared clock. A lease is the handler's timeout and eachturn's margin.
_LEASE = 360
_SWEEP_EVERY = 60
_OPERATOR_EVERY = 300
# Real seconds.
_TICK = 0.01
_STALLED = 120


class Conductor:
    def __init__(
        self,
        seed: int,
        jobs: list[Job],
        pool: Pool,
        clock: Clock,
        ses: Ses,
        dynamodb: Any,
        deliveries: Deliveries,
        faults: Counter[tuple[str, str]],
    ) -> None:
        self.stops: set[tuple[str, str]] = set()
        self.raised: Counter[str] = Counter()
        self.trouble: list[str] = []
        self.overtaken = 0
        self._jobs, self._pool, self._clock, self._ses = jobs, pool, clock, ses
        self._dynamodb, self._deliveries, self._faults = dynamodb, deliveries, faults
        self._chance = random.Random(f"{seed}:conductor")
        self._window = datetime.fromtimestamp(int(clock.now()), UTC).isoformat()
        self._sweep_at = self._operate_at = clock.now()
        self._ended = False
        self._progress: tuple[Any, float] = (None, 0)

    def conduct(self) -> None:
        pool, clock, waiting = self._pool, self._clock, self._deliveries.waiting
        while not self._ended or waiting or pool.working or pool.frozen:
            if time.monotonic() - self._progress[1] > _STALLED and self._progress[0] is not None:
                self.trouble.append(f"No run got any further in {_STALLED} real seconds.")
                return
            self._keep_schedules()
            self._signal_workers()
            while len(pool.working) < WORKERS and (delivery := self._deliveries.take_due()):
                self._start(delivery)
            if not pool.working:
                wakings = [worker.wake_at for worker in pool.frozen]
                clock.jump_to(min([self._sweep_at, *wakings, *(first.due for first in waiting[:1])]))
            for worker, message in pool.news(_TICK if pool.working else 0):
                self._hear(worker, message)

    def _keep_schedules(self) -> None:
        now = self._clock.now()
        if now >= self._operate_at:
            self._operate_at = now + _OPERATOR_EVERY
            self._operate()
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_EVERY
            if not self._ended:
                self._deliveries.add({"action": "sweep"})

    def _operate(self) -> None:
        """Fires, twice over, each job that has no run yet, and resumes each run that has stopped."""
        runs = scan(self._dynamodb, RUNS_TABLE)
        parents = {run["job"]: run for run in runs if not run.get("parent")}
        for job in self._jobs:
            run = parents.get(job.name)
            if run is None:
                fire = {"action": "fire", "job": job.name, "handler": "work", "scheduled_time": self._window}
                for _ in range(2):
                    self._deliveries.add(fire | {"data": job.data})
            elif run["status"] == "stopped":
                self.stops.add((job.name, run["ended_at"]))
                self._deliveries.add({"action": "resume", "job": job.name, "run": run["run"]})
        self._ended = len(parents) == len(self._jobs) and all(map(has_ended, runs))
        if (progress := sum(run["done"] + run["failed"] + has_ended(run) for run in runs)) != self._progress[0]:
            self._progress = progress, time.monotonic()

    def _start(self, delivery: Delivery) -> None:
        now, chance = self._clock.now(), self._chance
        started = self._pool.start(delivery, faults=True)
        if delivery.run is None:
            return
        if chance.random() < _KILL_SHARE:
            started.kill_at = now + chance.uniform(0, 6)
        # The worst time for a frozen worker to wake is just as its successor starts.
        for worker in self._pool.frozen:
            if worker.delivery.run == delivery.run and now > worker.frozen_at + _LEASE:
                worker.wake_at = min(worker.wake_at, now + chance.uniform(0, 3))

    def _signal_workers(self) -> None:
        now = self._clock.now()
        for worker in self._pool.frozen:
            if now >= worker.wake_at:
                successors = [other.delivery.run for other in self._pool.working if not other.was_woken]
                self.overtaken += worker.delivery.run is not None and worker.delivery.run in successors
                worker.frozen_at, worker.kill_at, worker.was_woken = None, None, True
        for worker in self._pool.working:
            if worker.kill_at is not None and now >= worker.kill_at and not worker.doomed:
                worker.doomed = True
                worker.signal(signal.SIGKILL)
                self._faults[KILL_ANY_TIME, "-"] += 1
            elif worker.was_woken and not worker.connection.poll():
                # Again and again, as a worker reports its freeze a moment before it stops.
                worker.signal(signal.SIGCONT)

    def _hear(self, worker: Worker, message: tuple[Any, ...]) -> None:
        match message:
            case "fault", fault, service:
                self._note(worker, fault, service)
                return
            case "answered", answer:
                succeeded = not answer.get("batchItemFailures")
            case "raised", name:
                succeeded = False
                self.raised[name] += 1
            case _:
                succeeded = False
                if not worker.doomed:
                    self.trouble.append(f"Worker {worker.pid} died, and no fault killed it.")
        if not succeeded and worker.delivery:
            self._deliveries.failed(worker.delivery)
        # One that answered just as it was killed keeps its place until it is seen to die.
        if not worker.doomed:
            worker.delivery = worker.frozen_at = None
        self._deliveries.poll()

    def _note(self, worker: Worker, fault: str, service: str) -> None:
        now, chance = self._clock.now(), self._chance
        self._faults[fault, service] += 1
        if fault in (KILL_BEFORE, KILL_AFTER):
            worker.doomed = True
        elif fault in (FREEZE_BEFORE, FREEZE_AFTER) and worker.delivery:
            worker.frozen_at, worker.wake_at = now, now + _LEASE + chance.uniform(0, 1_200)
        # SES's own events come for some of the emails near a fault, so some doubts are settled and some stay.
        if service == "ses" and chance.random() < 0.5:
            for email in self._ses.accepted[-3:]:
                self._deliveries.add(email.event(), chance.choice((0, chance.uniform(0, 900))))


def has_ended(run: dict[str, Any]) -> bool:
    return run["status"] in ("completed", "partial") and not run.get("notices")
