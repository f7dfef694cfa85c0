"""Whatever happens to a job's runs, in whatever order, through the real entry point, transitions and store."""

import itertools
import os
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from eachturn import BadEvent, FailTurn, Hold, job
from eachturn._model.encoding.codec import from_item
from eachturn.testing.invocation import as_record
from eachturn.testing.snapshot import Snapshot

ROWS = 5
# For a longer search: STATE_MACHINE_SCALE=20 pytest tests/commands/test_state_machine.py
SCALE = int(os.environ.get("STATE_MACHINE_SCALE", 1))
AT_REST = {"paused", "stopped", "cancelled", "completed", "partial", "skipped"}
CALLS = st.integers(1, 4)
SECONDS = st.sampled_from([6, 61, 400, 1_000, 31 * 86_400])
ACTIONS = st.sampled_from(["pause", "cancel", "resume"])


def writes(call):
    return call.operation not in ("GetItem", "Query")


def cursor(run):
    return next((ROWS if step.finished else int(step.get("c", 0)) for step in run.steps), 0)


class Runs(RuleBasedStateMachine):
    """`history` is every version of each run that the table ever held, read after each of the function's writes."""

    def __init__(self, stack, loop, seen):
        super().__init__()
        self.stack, self.loop, self.seen = stack, loop, seen
        self.offered = {}
        self.start = Snapshot(stack)
        self.history, self.met, self.trouble, self.faults = {}, defaultdict(set), None, 0
        self.watch()

    def watch(self):
        self.stack.faults.clear()
        self.stack.faults.run_after(self.look, table="RunsTable", where=self.note, times=None, optional=True)

    def note(self, call):
        puts = [call.params, *(action.get("Put", {}) for action in call.params.get("TransactItems", ()))]
        for item in (put["Item"] for put in puts if "write_id" in put.get("Item", {})):
            self.offered[item["write_id"]["S"]] = item
        return writes(call)

    def look(self):
        """Only the ids are read back, as whole records are slow to come out of moto."""
        table = self.stack.table_name("RunsTable")
        for found in self.stack.client("dynamodb").scan(TableName=table, ProjectionExpression="write_id")["Items"]:
            write_id = found["write_id"]["S"]
            if write_id not in {run.write_id for run in self.latest()}:
                run = as_record(from_item(self.offered[write_id]))
                self.history.setdefault(run.run, []).append(run)

    def latest(self):
        return [versions[-1] for versions in self.history.values()]

    def deliver(self):
        if self.stack.queued:
            self.stack.advance(max(0, min(m.due_at for m in self.stack.queued) - self.stack.now.timestamp()) + 0.01)
            self.stack.take_turn()

    def go(self):
        """The next turn, of a new run if none is on its way."""
        self.deliver() if self.stack.queued else self.stack.fire("work")

    @initialize(overlap=st.sampled_from(["skip", "queue", "allow"]), max_turns=st.sampled_from([2, 100]))
    def deploy(self, overlap, max_turns):
        self.overlap = overlap

        @self.stack.define
        @job(overlap=overlap, max_turns=max_turns)
        def work(data, ctx):
            def handle(row):
                if self.trouble:
                    raise self.trouble
                self.met[ctx.job.window_start].add(str(row["number"]))
                ctx.job.count(str(row["number"]))
                self.stack.advance(3)

            def rows(cursor):
                return (({"number": number}, number + 1) for number in range(cursor or 0, ROWS))

            if self.loop == "lanes":
                ctx.job.each("invoices", None, handle, page_size=2, lanes=2)
            else:
                ctx.job.each_in(rows, handle, page_size=2, concurrency=2 if self.loop == "threads" else 1)

        self.stack.fire("work")

    @rule(again=st.booleans())
    def fire(self, again):
        self.stack.fire("work", max(self.history).partition("#")[0] if again else None)

    @rule()
    def claim(self):
        self.deliver()

    @rule(which=st.integers(0, 9))
    def repeat_a_nudge(self, which):
        if nudges := self.stack.nudges:
            body = nudges[-1 - which % len(nudges)].body
            self.stack.invoke({"Records": [{"messageId": "again", "body": body}]})

    @rule()
    def lose_the_nudges(self):
        self.stack.queued.clear()

    @rule(fault=st.sampled_from(["kill_before", "kill_after", "lose_answer"]), nth=CALLS)
    def crash(self, fault, nth):
        armed = getattr(self.stack.faults, fault)(nth, where=writes, optional=True)
        self.go()
        self.seen[fault] += len(armed.hits)
        self.faults += len(armed.hits)
        self.watch()

    @rule(trouble=st.sampled_from(["hold", "fail"]), turns=st.sampled_from([1, 4]))
    def have_trouble(self, trouble, turns):
        for _ in range(turns):
            self.trouble = Hold(100) if trouble == "hold" else FailTurn("The database is down.")
            self.go()
        self.trouble = None

    @rule(nth=st.integers(1, 3), turns=st.integers(0, 2))
    def wake_a_zombie(self, nth, turns):
        """A worker freezes before one of its writes, and makes it after the sweep has given its run to others."""

        def meanwhile():
            self.stack.advance(1_000)
            self.stack.sweep()
            for _ in range(turns):
                self.deliver()

        woken = self.during_a_turn(meanwhile, nth)
        self.seen["zombie"] += woken
        self.faults += woken

    @rule(action=ACTIONS, nth=st.integers(1, 3))
    def act_during_a_turn(self, action, nth):
        self.during_a_turn(lambda: self.act(action), nth)

    def during_a_turn(self, callback, nth):
        armed = self.stack.faults.run_before(callback, nth, table="RunsTable", where=writes, optional=True)
        self.go()
        self.watch()
        return len(armed.hits)

    @rule(action=ACTIONS)
    def act(self, action):
        with suppress(BadEvent):
            getattr(self.stack, action)("work", **({"force": True} if action == "resume" else {}))

    @rule(seconds=SECONDS, sweep=st.booleans())
    def wait(self, seconds, sweep):
        self.stack.advance(seconds)
        if sweep:
            self.stack.sweep()

    @rule()
    def sweep(self):
        self.stack.sweep()

    def changes(self):
        return [pair for versions in self.history.values() for pair in itertools.pairwise(versions)]

    @invariant()
    def only_the_worker_with_the_lease_moves_a_run(self):
        for before, after in self.changes():
            sums_lanes = self.loop == "lanes" and after.lane is None
            assert after.version == before.version + 1
            assert not (before.lease and after.lease) or before.lease == after.lease
            assert after.done == before.done or before.status == "running" or sums_lanes
            assert before.status not in ("completed", "partial", "skipped") or after.status == before.status
        for versions in self.history.values():
            leases = [lease for lease, _ in itertools.groupby(run.lease for run in versions) if lease]
            assert len(leases) == len(set(leases))

    @invariant()
    def the_cursor_never_goes_back_and_each_row_counts_once(self):
        for before, after in self.changes():
            assert set(before.counts) <= set(after.counts) <= self.met[datetime.fromisoformat(after.window_start)]
            assert list(after.counts.values()) == [1] * after.done
            if self.loop != "lanes":
                assert cursor(before) <= cursor(after)
                assert {str(number) for number in range(cursor(after))} <= set(after.counts)

    @invariant()
    def runs_overlap_only_if_allowed(self):
        live = [run for run in self.latest() if run.status not in AT_REST - {"paused"}]
        assert sum(run.lane is None and not run.behind for run in live) <= 1 or self.overlap == "allow"

    def teardown(self):
        try:
            self.come_to_rest()
        finally:
            self.stack.faults.clear()
            self.start.restore()

    def come_to_rest(self):
        self.trouble = None
        self.watch()
        if any(run.status == "waiting" and run.behind for run in self.latest()):
            # A run may rightly wait for a month behind a paused one, so an operator lets that go.
            for run in self.latest():
                if run.lane is None and (run.status == "paused" or run.request == "pause"):
                    self.stack.cancel("work", run=run.run)
        self.stack.settle(limit=100)
        self.only_the_worker_with_the_lease_moves_a_run()
        self.the_cursor_never_goes_back_and_each_row_counts_once()
        assert self.stack.errors == []
        for key, versions in self.history.items():
            statuses = [status for status, _ in itertools.groupby(run.status for run in versions)]
            self.seen.update(statuses)
            assert statuses[-1] in AT_REST
            if versions[-1].lane is not None:
                continue
            assert statuses[-1] != "completed" or versions[-1].done == ROWS
            # A notice of a skipped run also names the run that was in its way.
            told = sum(key in notice.text for notice in self.stack.notices if not notice.subject.endswith("skipped"))
            assert statuses.count("stopped") <= told <= statuses.count("stopped") + self.faults


@pytest.mark.parametrize(("loop", "examples"), [("plain", 6), ("threads", 2), ("lanes", 3)])
@pytest.mark.slow
def test_one_worker_counts_no_cursor_goes_back_runs_come_to_rest_and_each_stop_is_told(stack, loop, examples):
    stack.fill("invoices", [{"number": number} for number in range(ROWS)])
    seen = Counter()
    seeded = settings(
        max_examples=examples * SCALE,
        stateful_step_count=10,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Runs(stack, loop, seen), settings=seeded)
    assert seen["running"] > examples, seen
