"""Plays Lambda and the sweep's schedule until a night's runs have ended. Faults never let up."""

import math
import random
import signal
import time
from collections import Counter
from typing import Any

from proofs.chaos.clock import Clock
from proofs.chaos.database import Database
from proofs.chaos.delivery import Deliveries, Delivery
from proofs.chaos.faults import FREEZE_AFTER, FREEZE_BEFORE, KILL_AFTER, KILL_BEFORE
from proofs.chaos.operating import Operator
from proofs.chaos.pool import Pool, Worker
from proofs.chaos.ses import NOTES, Accepted, Ses

KILL_ANY_TIME = "SIGKILL at any moment"
EARLY_EVENT = "SES event at once"
RESTART = "server restarted"
WORKERS = 4
_KILL_SHARE = 0.08
_EARLY_EVENT_SHARE = 0.1
# Of the turns of the jobs on PostgreSQL.
_RESTART_SHARE = 0.03
_SWEEP = {"action": "sweep"}
# Seconds on the shared clock. A lease is the handler's timeout and eachturn's margin.
_LEASE = 360
_SWEEP_EVERY = 60
_OPERATOR_EVERY = 300
_LAST_SWEEP_AFTER = 3_600
# Real seconds.
_TICK = 0.01
_STALLED = 120


class Conductor:
    def __init__(
        self,
        seed: int,
        pool: Pool,
        clock: Clock,
        ses: Ses,
        database: Database,
        deliveries: Deliveries,
        faults: Counter[tuple[str, str]],
    ) -> None:
        self.raised: Counter[str] = Counter()
        self.trouble: list[str] = []
        self.overtaken = 0
        # Each event that SES has sent, by its email and its kind.
        self.events: list[tuple[Accepted, str]] = []
        self._emails_seen = 0
        self._restart_at = math.inf
        self._pool, self._clock, self._ses, self._database = pool, clock, ses, database
        self._deliveries, self._faults = deliveries, faults
        self._chance = random.Random(f"{seed}:conductor")

    def conduct(self, operator: Operator) -> bool:
        """Returns False if the night stalled."""
        pool, clock, waiting = self._pool, self._clock, self._deliveries.waiting
        sweep_at = look_at = clock.now()
        over, progress, progressed_at = False, 0, time.monotonic()
        # An order that arrives late can set a run going again, so the operator has the last look.
        while not over or waiting or pool.working or pool.frozen or not (over := operator.look()):
            if operator.progress != progress:
                progress, progressed_at = operator.progress, time.monotonic()
            elif time.monotonic() - progressed_at > _STALLED:
                self.trouble.append(f"No run got any further in {_STALLED} real seconds.")
                return False
            if clock.now() >= look_at:
                look_at, over = clock.now() + _OPERATOR_EVERY, operator.look()
            if clock.now() >= sweep_at:
                sweep_at = clock.now() + _SWEEP_EVERY
                if not over:
                    self._deliveries.add(_SWEEP)
            self._signal_workers()
            self._restart_if_due()
            self._send_early_events()
            while len(pool.working) < WORKERS and (delivery := self._deliveries.take_due()):
                self._start(delivery)
                if delivery.run:
                    operator.interrupt(*delivery.run)
                    if operator.uses_postgres(delivery.run[0]) and self._chance.random() < _RESTART_SHARE:
                        self._restart_at = min(self._restart_at, clock.now() + self._chance.uniform(0, 6))
            if not pool.working:
                wakings = [worker.wake_at for worker in pool.frozen]
                clock.jump_to(min([sweep_at, *wakings, *(first.due for first in waiting[:1])]))
            for worker, message in pool.news(_TICK if pool.working else 0):
                self._hear(worker, message)
        clock.jump_to(clock.now() + _LAST_SWEEP_AFTER)
        pool.ask(_SWEEP)
        return True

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

    def _restart_if_due(self) -> None:
        if self._clock.now() >= self._restart_at:
            self._restart_at = math.inf
            self._faults[RESTART, "pg"] += 1
            self._database.restart()

    def _send_early_events(self) -> None:
        """Reports some emails as soon as SES has them, ahead of the queue, so that the event races the log entry."""
        new = self._ses.accepted[self._emails_seen :]
        self._emails_seen += len(new)
        for email in new:
            if email.key and self._chance.random() < _EARLY_EVENT_SHARE:
                self._faults[EARLY_EVENT, "ses"] += 1
                self._start(Delivery(self._clock.now(), self._event_for(email), from_ses=True))

    def _event_for(self, email: Accepted) -> dict[str, Any]:
        kind = self._chance.choice(("Send", "Delivery", *NOTES))
        if email.key:
            self.events.append((email, kind))
        return email.event(kind)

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
                wait = chance.choice((0, chance.uniform(0, 900)))
                self._deliveries.add(self._event_for(email), wait, from_ses=True)
