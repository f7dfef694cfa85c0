"""Counts a firing's hard bounces and complaints, and pauses its run before they put the SES account under review.

SES's events are counted as they arrive, apart from any turn. Each address of each email leaves a marker, in one
transaction with the count, so an event that comes twice counts once. A firing has several counts, so that none is a
hot key.

A turn that is sending mail reads the counts once in a flush interval, and not at all while the sample is too small.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from msgspec.structs import replace

from eachturn._engine.scope import RowScope
from eachturn._model.declared_limits import EMAILS, Limits
from eachturn._model.encoding.codec import digest
from eachturn._model.entries import REPORTS, Entry, State, new_id
from eachturn._model.limits import FORMAT, STATE_FLUSH_INTERVAL
from eachturn._model.run import Error, Run
from eachturn._model.transitions import AtLimit
from eachturn._model.usage import LEAST_SAMPLE, MAIL_LIMITS, Breach, LimitName, Usage, amount_in
from eachturn._store.runtime import Runtime
from eachturn._store.starts import SesReport
from eachturn.errors import TurnEnd

_LIMIT_OF_NOTE = {"bounced": "bounces", "complained": "complaints"}
_SHARDS = "0123456789abcdef"


def count_report(runtime: Runtime, email: Entry, report: SesReport) -> None:
    """Adds a hard bounce or a complaint to the counts of the firing that sent the email."""
    if (name := _LIMIT_OF_NOTE.get(report.note or "")) is None:
        return
    log = runtime.stores.log
    firing: dict[str, Any] = {"job": email.job, "origin": email.origin, "run_uid": email.run_uid, "claim": ""}
    for address in report.about or email.recipients:
        key = digest(REPORTS, email.origin, email.key, name, address.lower())
        marker = Entry(
            format=FORMAT, kind=REPORTS, key=key, state=State.SENT, at=runtime.now(), expires=email.expires, **firing
        )
        shard = f"{email.origin}#{key[0]}"
        while log.read(REPORTS, key) is None:
            seen = log.read(REPORTS, shard)
            counts = seen.counts if seen else {}
            raised = replace(marker, key=shard, claim=new_id(), counts=counts | {name: counts.get(name, 0) + 1})
            if not log.write([log.put_if_unchanged(marker, None), log.put_if_unchanged(raised, seen)]):
                break


class HarmfulMail(TurnEnd):
    """Ends the turn before an email, and pauses the run."""

    def __init__(self, breach: Breach) -> None:
        super().__init__()
        self.outcome = AtLimit(breach, Error.of("JOB_LIMIT_REACHED", str(breach)))


class MailWatch:
    """One for each turn. It checks nothing until `begin`, which a try and a plan never call."""

    def __init__(self) -> None:
        self._next_look = math.inf

    def begin(self, run: Run, parent: Run | None, limits: Limits | None) -> None:
        self._run, self._limits = run, limits or Limits()
        # What the firing had sent before this run, as far as it decides whether to look.
        self._earlier = 0 if parent is None else LEAST_SAMPLE if parent.parent else parent.usage.emails
        if any(self._most(name, run) < math.inf for name in MAIL_LIMITS):
            self._next_look = 0

    def _most(self, name: LimitName, approved: Run) -> float:
        declared = amount_in(getattr(self._limits, name), name) or MAIL_LIMITS[name].rate
        return max(declared, amount_in(getattr(approved.raised, name, None), name) or 0)

    def check(self, scope: RowScope, recipients: int) -> None:
        """Ends the turn if the firing's bounces or complaints have reached their limit."""
        turn, now = scope.turn, scope.control.clock()
        if now < self._next_look:
            return
        own = turn.journal.writer.spent.emails
        with turn.lock:
            if now < self._next_look or self._earlier + own * turn.info.lanes < LEAST_SAMPLE:
                return
            self._next_look = now + STATE_FLUSH_INTERVAL
        with scope.shielded():
            if breach := self._breach(scope.runtime, own, Usage(emails=recipients)):
                raise scope.end_turn(HarmfulMail(breach))

    def _breach(self, runtime: Runtime, own: int, needed: Usage) -> Breach | None:
        run = self._run
        reported: Counter[str] = Counter()
        for shard in runtime.stores.log.read_many(REPORTS, [f"{run.origin}#{one}" for one in _SHARDS]):
            reported.update({name: int(n) for name, n in shard.counts.items()})
        if not (enough := [name for name, limit in MAIL_LIMITS.items() if reported[name] >= limit.least]):
            return None
        firing = [one for one in runtime.stores.runs.starting_with(run.job, run.first_run) if one.origin == run.origin]
        sent = own + sum(one.spent.emails for one in firing if one.run != run.run)
        # A lane's approvals are its parent's.
        approved = next((one for one in firing if run.lane is not None and one.run == run.parent), run)
        for name in enough:
            most = self._most(name, approved)
            if sent >= LEAST_SAMPLE and reported[name] >= round(most * sent, 6):
                return Breach(
                    name, EMAILS, sent, so_far=Usage(emails=sent), needed=needed, reported=reported[name], rate=most
                )
        return None
