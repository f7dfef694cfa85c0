"""IterableJob: its hooks, its state, and what a failure, an interruption or a cancel does to it."""

import json
import sys
from contextlib import contextmanager
from types import ModuleType

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eachturn import Hold, Interrupted, IterableJob, SetupError, job
from eachturn.enumerators import sequence, table_rows
from invoicing import fill


@pytest.fixture
def traced(stack):
    """Defines the job `walk` over 10, 20, 30, 40, and returns what it does. `act(job, item)` runs for each item."""

    def traced(act=lambda job, item: None, **policy):
        trace = []

        @stack.define
        @job(**policy)
        class Walk(IterableJob):
            def build_enumerator(self, *, cursor):
                return sequence([10, 20, 30, 40], cursor=cursor)

            def each_iteration(self, item):
                trace.append(item)
                act(self, item)

        for hook in ("on_start", "on_resume", "on_stop", "on_cancel", "on_complete"):
            setattr(Walk, hook, lambda self, hook=hook: trace.append(hook))
        return trace

    return traced


def once(at, action):
    left = set(at)

    def act(job, item):
        if item in left:
            left.remove(item)
            action(job)

    return act


def raising(error):
    def action(job):
        raise error

    return action


def test_a_job_that_fits_one_turn_starts_and_completes(stack, traced):
    trace = traced()
    run = stack.run_to_end("walk")
    assert trace == ["on_start", 10, 20, 30, 40, "on_complete"]
    assert (run.status, run.summary, run.turns) == ("completed", "4 done, 0 failed", 1)


def test_an_interrupted_job_goes_back_on_the_queue_at_once(stack, traced):
    trace = traced(once([30], raising(Interrupted)))
    run = stack.fire("walk")
    assert (run.status, run.attempt) == ("queued", 0)
    assert stack.take_turn()
    assert trace == ["on_start", 10, 20, 30, "on_stop", "on_resume", 30, 40, "on_complete"]


def test_an_item_that_raises_fails_the_turn_and_the_retry_begins_at_it(stack, traced):
    trace = traced(once([30], raising(ValueError("no"))))
    failed = stack.fire("walk")
    assert (failed.status, failed.attempt, failed.error.code, failed.failed) == ("retrying", 1, "ValueError", 0)
    stack.settle()
    assert trace == ["on_start", 10, 20, 30, "on_stop", "on_resume", 30, 40, "on_complete"]
    assert stack.run("walk").summary == "4 done, 0 failed"


def test_a_hold_stops_and_resumes_the_job(stack, traced):
    trace = traced(once([10], raising(Hold(600))))
    assert stack.fire("walk").status == "held"
    stack.settle()
    assert trace == ["on_start", 10, "on_stop", "on_resume", 10, 20, 30, 40, "on_complete"]


def test_a_cancel_from_another_process_is_noticed_at_the_next_flush(stack, traced):
    def act(job, item):
        if item == 10:
            stack.cancel("walk")
        if item == 20:
            stack.advance(job.STATE_FLUSH_INTERVAL)

    trace = traced(act)
    run = stack.fire("walk")
    assert trace == ["on_start", 10, 20, "on_cancel", "on_stop"]
    assert (run.status, run.done, stack.queued) == ("cancelled", 2, [])
    assert run.steps[0].cancelled > 0


def test_asking_whether_it_is_cancelled_reads_once_in_a_flush_interval(stack, traced):
    answers = []

    def action(job):
        stack.cancel("walk")
        stack.calls.clear()
        answers.extend(job.cancelled for _ in range(50))
        stack.advance(job.STATE_FLUSH_INTERVAL)
        answers.extend(job.cancelled for _ in range(50))
        answers.append(len(stack.calls))

    traced(once([10], action))
    stack.fire("walk")
    assert answers == [False] * 50 + [True] * 50 + [1]


@pytest.mark.parametrize("last", [20, 40])
def test_a_job_can_cancel_itself_and_never_completes(stack, traced, last):
    recorded = []
    trace = traced(once([last], lambda job: recorded.extend([job.cancel(), job.cancelled])))
    run = stack.fire("walk")
    assert trace == ["on_start", *range(10, last + 1, 10), "on_cancel", "on_stop"]
    assert run.status == "cancelled"
    assert recorded == [run.steps[0].cancelled, True]


def test_a_jobs_own_cancel_survives_a_crash(stack, traced):
    trace = traced(once([20], lambda job: (job.cancel(), stack.kill())))
    assert stack.run_to_end("walk").status == "cancelled"
    assert 30 not in trace


def test_a_cancel_between_turns_calls_no_hook_and_can_be_forced_back(stack, traced):
    trace = traced(once([20], raising(Interrupted)))
    stack.fire("walk")
    trace.clear()
    assert stack.cancel("walk").steps[0].cancelled > 0
    stack.drain()
    assert trace == []
    assert "cancelled" not in stack.resume("walk", force=True).steps[0]
    stack.settle()
    assert trace == ["on_resume", 20, 30, 40, "on_complete"]


def test_a_lost_first_lease_then_three_turns_start_once_and_resume_twice(stack, traced):
    trace = traced(once([20, 40], raising(Interrupted)))
    stack.faults.kill_after(operation="PutItem", table="RunsTable")
    stack.deliver_twice = True
    assert stack.run_to_end("walk").turns == 3
    assert [trace.count(hook) for hook in ("on_start", "on_resume", "on_complete")] == [1, 2, 1]


def test_a_crash_after_on_start_does_not_start_again(stack, traced):
    trace = traced(once([10], lambda job: stack.kill()))
    stack.run_to_end("walk")
    assert trace == ["on_start", 10, "on_resume", 10, 20, 30, 40, "on_complete"]


def test_a_turn_runs_until_its_time_is_nearly_up_and_keeps_its_state(stack, traced):
    trace = traced(lambda job, item: stack.advance(45), timeout=100, row_timeout=50)
    first = stack.fire("walk")
    assert trace == ["on_start", 10, 20, "on_stop"]
    (step,) = first.steps
    assert (first.status, step.name, step.ex, json.loads(step.c)["$id"]) == ("queued", f"it-{first.run_uid}", 1, 1)
    assert 90 <= step.rt < 100
    stack.settle()
    run = stack.run("walk")
    assert (run.status, run.attempt, trace.count("on_complete")) == ("completed", 0, 1)
    assert run.steps[0].rt >= 180


def test_state_is_saved_once_in_each_flush_interval(stack):
    @stack.define
    class Slow(IterableJob):
        def build_enumerator(self, *, cursor):
            return sequence(range(100), cursor=cursor)

        def each_iteration(self, item):
            if item == 0:
                stack.calls.clear()
            stack.advance(1)

    stack.fire("slow")
    # 100 seconds, then the step's end, the release, a look at the lock, the event of the end and its note.
    # In each of the other seconds, it looks for a pause or a cancel.
    looks = [call for call in stack.calls if call.operation == "GetItem" and "run" in call.params["Key"]]
    assert 78 <= len(looks) <= 82
    assert 19 + 5 <= len(stack.calls) - len(looks) <= 21 + 5


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({}, []),
        ({"data": ["a", 2]}, ["a", 2]),
        ({"data": {"a": 1}}, [{"a": 1}]),
        ({"data": 0}, [0]),
        ({"data": []}, []),
    ],
)
def test_data_gives_the_arguments(stack, fields, arguments):
    seen = []

    @stack.define
    class Echo(IterableJob):
        def build_enumerator(self, *given, cursor):
            seen.append(list(given))
            yield "item", "after"

        def each_iteration(self, item, *given):
            seen.extend([list(given), self.arguments, self.current_object, self.cursor, self.iteration_key])

        def on_complete(self):
            return {"at": self.cursor, "jid": self.jid}

    run = stack.run_now("echo", **fields)
    assert seen == [arguments, arguments, arguments, "item", "after", f"it-{run.run_uid}"]
    assert run.result == {"at": "after", "jid": run.run_uid}


def test_around_iteration_surrounds_each_item(stack):
    trace = []

    @stack.define
    class Wrapped(IterableJob):
        def build_enumerator(self, *, cursor):
            return sequence(["a", "b"], cursor=cursor)

        @contextmanager
        def around_iteration(self):
            trace.append(f"<{self.current_object}")
            yield
            trace.append(">")

        def each_iteration(self, item):
            trace.append(item)

    stack.run_now("wrapped")
    assert trace == ["<a", "a", ">", "<b", "b", ">"]


def test_items_and_hooks_send_each_email_once_through_a_crash(stack):
    @stack.define
    class Greet(IterableJob):
        def build_enumerator(self, *, cursor):
            return sequence(["ana", "ana", "bo"], cursor=cursor)

        def each_iteration(self, name):
            self.say(name)
            if name == "bo":
                self.cancel()

        def on_cancel(self):
            self.say("ops")

        def say(self, name):
            self.sdk.send_email("billing", to=f"{name}@example.com", subject="Hello", body="Hello")

    stack.crash(after_emails=2)
    assert stack.run_to_end("greet").status == "cancelled"
    assert stack.recipients == [f"{name}@example.com" for name in ("ana", "ana", "bo", "ops")]


def test_a_hook_that_raises_fails_the_turn_and_hides_no_earlier_failure(stack):
    errors = [Interrupted(), KeyError("first")]

    @stack.define
    class Fragile(IterableJob):
        def build_enumerator(self, *, cursor):
            return sequence([1], cursor=cursor)

        def each_iteration(self, item):
            raise errors.pop(0)

        def on_stop(self):
            raise ValueError("in the hook")

    assert stack.fire("fragile").error.code == "ValueError"
    stack.advance(61)
    stack.take_turn()
    assert stack.run("fragile").error.code == "KeyError"


def test_an_on_start_that_failed_is_called_again(stack):
    starts = []

    @stack.define
    class Starter(IterableJob):
        def build_enumerator(self, *, cursor):
            return sequence([1], cursor=cursor)

        def each_iteration(self, item):
            pass

        def on_start(self):
            starts.append(self.ctx.job.attempt)
            assert self.ctx.job.attempt

    assert stack.run_to_end("starter").status == "completed"
    assert starts == [0, 1]


@pytest.mark.parametrize(("cursors", "ran"), [([object()], 0), ([1, 1], 1)])
def test_a_cursor_that_cannot_resume_is_refused_before_its_item(stack, cursors, ran):
    items = []

    @stack.define
    class Stuck(IterableJob):
        def build_enumerator(self, *, cursor):
            return (("item", one) for one in cursors)

        def each_iteration(self, item):
            items.append(item)

    assert stack.fire("stuck").error.code == "JOB_INVALID_CURSOR"
    assert len(items) == ran


def test_perform_is_refused_when_the_class_is_made():
    with pytest.raises(SetupError, match=r"Old defines perform.*each_iteration"):

        class Old(IterableJob):
            def perform(self):
                pass


def test_a_missing_override_and_a_second_job_are_named(stack, monkeypatch):
    # A module of its own, since `define` names the handler and leaves nothing to search for.
    module = ModuleType("invoicing.jobs.half")
    monkeypatch.setitem(sys.modules, module.__name__, module)

    class Half(IterableJob):
        __module__ = module.__name__

        def build_enumerator(self, *, cursor):
            return []

    module.Half = Half
    assert "Half has no each_iteration" in stack.try_job("half").error.message
    module.Other = type("Other", (IterableJob,), {"__module__": module.__name__})
    assert "several jobs: Half, Other" in stack.try_job("half").error.message


def test_a_try_handles_the_first_items_only(stack, traced):
    trace = traced()
    assert stack.try_job("walk", limit=2).done == 2
    assert trace == ["on_start", 10, 20, "on_complete"]
    assert stack.runs() == []


@settings(max_examples=6, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(stops=st.sets(st.integers(0, 5)), filters=st.sampled_from([{"status": "overdue"}, {"org_uid": {"ne": "x"}}]))
def test_table_rows_gives_each_row_once_in_order_wherever_it_is_interrupted(stack, stops, filters):
    rows, seen, stops = stack.fill("invoices", fill.invoices(6)), [], set(stops)

    @stack.define
    class Rows(IterableJob):
        def build_enumerator(self, *, cursor):
            return table_rows("invoices", filters, cursor=cursor)

        def each_iteration(self, row):
            if len(seen) in stops:
                stops.remove(len(seen))
                raise Interrupted
            seen.append(row["uid"])

    assert stack.run_to_end("rows").status == "completed"
    assert seen == [row.uid for row in rows]


def test_table_rows_keeps_its_seal_and_refuses_another_partition(stack):
    stack.fill("invoices", fill.invoices(3))
    wanted, seen = {"status": "overdue"}, []

    @stack.define
    class Rows(IterableJob):
        def build_enumerator(self, *, cursor):
            return table_rows("invoices", wanted, cursor=cursor)

        def each_iteration(self, row):
            if self.ctx.job.attempt == 0:
                raise ValueError
            seen.append(row["uid"])

    stack.fire("rows")
    stack.fill("invoices", fill.invoices(5))
    wanted["status"] = "paid"
    stack.advance(61)
    stack.take_turn()
    assert stack.run("rows").error.code == "JOB_STEP_CHANGED"
    wanted["status"] = "overdue"
    stack.settle()
    assert len(seen) == 3
