"""`concurrency=` and `rate=`: every promise holds on threads."""

import itertools
import threading
import time
from collections import Counter

import pytest

from eachturn import Add, Hold, job
from eachturn.enumerators import sequence
from invoicing import fill

PATIENCE = 30


def numbers(count):
    return lambda cursor: sequence(range(count), cursor=cursor)


def test_rows_really_run_side_by_side_and_each_is_counted_once(stack):
    together, seen = threading.Barrier(4), []

    @stack.define
    def wide(data, ctx):
        def handle(n):
            together.wait(PATIENCE)
            seen.append(n)
            ctx.job.count("sum", n)
            assert n != 5

        ctx.job.each_in(numbers(16), handle, concurrency=4, page_size=8)

    run = stack.run_to_end("wide")
    assert (run.summary, run.turns, run.counts, sorted(seen)) == ("15 done, 1 failed", 2, {"sum": 115}, [*range(16)])


@pytest.mark.parametrize("then", [1, 3])
def test_rows_finished_beyond_an_unfinished_one_are_not_run_or_counted_again(stack, then):
    seen, last_ran = Counter(), threading.Event()

    @stack.define
    def gappy(data, ctx):
        def handle(n):
            seen[n] += 1
            if n == 1 and seen[n] == 1:
                last_ran.wait(PATIENCE)
                raise Hold(60)
            if n == 5:
                last_ran.set()
            assert n != 3

        ctx.job.each_in(numbers(6), handle, concurrency=then if seen else 3)

    held = stack.fire("gappy")
    assert (held.status, held.summary, '"$id":0' in held.steps[0].c) == ("held", "4 done, 1 failed", True)
    stack.settle()
    assert stack.run("gappy").summary == "5 done, 1 failed"
    assert seen == {0: 1, 1: 2, 2: 1, 3: 1, 4: 1, 5: 1}


def test_a_row_past_its_limit_is_abandoned_and_its_later_calls_fail(stack):
    wake, woke, refused = threading.Event(), threading.Event(), []

    @stack.define
    @job(row_timeout=10)
    def stuck(data, ctx):
        def handle(n):
            if n == 0:
                stack.advance(11)
                wake.wait(PATIENCE)
                try:
                    ctx.sdk.send_email("billing", to="late@example.com", subject="Late", body="Late")
                except BaseException as error:
                    refused.append(error)
                woke.set()

        ctx.job.each_in(numbers(1), handle, concurrency=2)
        wake.set()
        woke.wait(PATIENCE)

    run = stack.run_to_end("stuck")
    assert (run.status, run.failures[0].code, len(refused), stack.emails) == ("partial", "JOB_ITEM_TIMEOUT", 1, [])


def test_a_row_is_not_abandoned_while_its_claimed_call_is_unsettled(stack):
    @stack.define
    @job(row_timeout=5)
    def slow(data, ctx):
        def send(n):
            ctx.sdk.send_email("billing", to="a@example.com", subject="Hello", body="Hello")

        ctx.job.each_in(numbers(1), send, concurrency=2)

    stack.faults.run_after(lambda: (stack.advance(6), time.sleep(0.2)), operation="SendEmail")
    assert stack.run_to_end("slow").summary == "1 done, 0 failed"
    assert stack.status("slow").unsettled_emails == []


@pytest.mark.parametrize("kill", ["kill_before", "kill_after"])
@pytest.mark.slow
def test_a_kill_at_any_call_emails_nobody_twice_and_leaves_one_doubt_a_thread_at_most(stack, kill):
    everyone = {row.billing_email: row.uid for row in stack.fill("invoices", fill.invoices(3))}

    @stack.define
    def mail(data, ctx):
        def remind(invoice):
            ctx.sdk.send_email("billing", to=invoice["billing_email"], subject="Overdue", body="Please pay.")

        ctx.job.each("invoices", {"status": "overdue"}, remind, concurrency=2)

    for nth in itertools.count(1):
        earlier = len(stack.recipients)
        fault = getattr(stack.faults, kill)(nth, where=lambda call: call.uid is not None, optional=True)
        run = stack.run_to_end("mail")
        mailed, doubts = stack.recipients[earlier:], {failure.uid for failure in run.failures}
        assert len(mailed) == len(set(mailed))
        assert {everyone[address] for address in mailed} | doubts == set(everyone.values())
        assert (len(doubts) <= 2, run.done + run.failed) == (True, 3)
        if not fault.hits:
            break
    # Each row has a claim and a send at least. How many outcomes share a commit depends on the threads.
    assert nth > 6


def test_a_pause_is_noticed_and_the_rows_in_hand_finish(stack):
    seen = []

    @stack.define
    def pausing(data, ctx):
        def handle(n):
            seen.append(n)
            if n == 0:
                stack.pause("pausing")
                stack.advance(6)
                paused.set()
            paused.wait(PATIENCE)

        ctx.job.each_in(numbers(50), handle, concurrency=3)

    paused = threading.Event()
    run = stack.fire("pausing")
    assert (run.status, run.done) == ("paused", len(seen))
    assert run.done <= 3
    stack.resume("pausing")
    stack.settle()
    assert sorted(seen) == [*range(50)]


def test_a_source_that_raises_fails_the_turn_and_keeps_the_rows_in_hand(stack):
    @stack.define
    def dry_source(data, ctx):
        def source(cursor):
            yield from [(1, 1), (2, 2)]
            raise OSError("gone")

        ctx.job.each_in(source, lambda n: time.sleep(0.05), concurrency=4)

    run = stack.fire("dry_source")
    assert (run.status, run.error.code, run.done, run.steps[0].c) == ("retrying", "OSError", 2, "2")


@pytest.mark.parametrize(("rate", "options"), [(2, {"page_size": 2}), (2, {"concurrency": 3}), (0.01, {})])
def test_rate_spaces_rows_out_across_turns_and_threads(stack, rate, options):
    started = time.time()

    @stack.define
    def paced(data, ctx):
        ctx.job.each_in(numbers(7), lambda n: None, rate=rate, **options)

    run = stack.run_to_end("paced")
    assert run.done == 7
    assert time.time() - started >= 6 / rate
    if rate < 0.2:
        assert run.turns == 7, "a long wait is spent in the queue"


def test_threads_share_the_send_rate(stack):
    @stack.define
    def burst(data, ctx):
        def send(n):
            ctx.sdk.send_email("billing", to=[f"a{n}{m}@example.com" for m in range(14)], subject="Hi", body="Hi")

        ctx.job.each_in(numbers(6), send, concurrency=6)

    started = time.time()
    stack.run_to_end("burst")
    assert (len(stack.emails), time.time() - started >= 6) == (6, True)


@pytest.mark.parametrize(
    ("option", "value", "remedy"),
    [
        ("concurrency", 0, "from 1 to 64"),
        ("concurrency", 65, "from 1 to 64"),
        ("concurrency", 2.5, "whole number"),
        ("rate", 0, "from 0.001"),
        ("rate", float("nan"), "from 0.001"),
        ("lanes", 65, "from 1 to 64"),
        ("lanes", 2, "Use concurrency="),
        ("max_failures", 1.0, "a count"),
        ("max_failures", -1, "a count"),
    ],
)
def test_an_option_out_of_range_is_refused_before_any_row(stack, option, value, remedy):
    seen = []
    stack.define(lambda data, ctx: ctx.job.each_in(numbers(3), seen.append, **{option: value}), name="bad")
    error = stack.fire("bad").error
    assert (seen, option in error.message, str(value) in error.message, remedy in error.message) == (
        [],
        True,
        True,
        True,
    )


def test_rows_ahead_are_counted_once_however_often_the_first_is_held(stack):
    seen = Counter()

    @stack.define
    def gappy(data, ctx):
        last = threading.Event()

        def handle(n):
            seen[n] += 1
            if n == 0 and seen[0] <= 2:
                last.wait(PATIENCE if seen[0] == 1 else 0.5)
                raise Hold(30)
            if n in (999, 1998):
                last.set()

        ctx.job.each_in(lambda c: sequence(range(2100), cursor=c), handle, concurrency=2, page_size=1000)

    assert stack.run_to_end("gappy").summary == "2100 done, 0 failed"


@pytest.mark.usefixtures("still_clock")
def test_one_send_whose_share_is_longer_than_a_turn_is_made(stack):
    @stack.define
    @job(timeout=3, max_turns=5)
    def many(data, ctx):
        ctx.sdk.send_email("billing", to=[f"a{n}@example.com" for n in range(50)], subject="Hi", body="Hi")

    run = stack.run_to_end("many")
    assert (run.status, len(stack.emails)) == ("completed", 1), run.error


@pytest.mark.usefixtures("real_waits")
def test_threads_queued_past_the_deadline_do_not_starve_those_before_them(stack, monkeypatch):
    monkeypatch.setenv("EACHTURN_SES_SEND_RATE", "1")

    @stack.define
    @job(timeout=4, max_turns=1)
    def burst(data, ctx):
        def send(n):
            ctx.sdk.send_email("billing", to=f"a{n}@example.com", subject="Hi", body="Hi")

        ctx.job.each_in(lambda c: sequence(range(20), cursor=c), send, concurrency=8)

    run = stack.run_to_end("burst")
    assert stack.emails, (run.summary, run.error)


@pytest.fixture
def real_waits(stack, monkeypatch):
    """The harness's sleep jumps the clock, which hides that threads wait side by side."""
    monkeypatch.setattr(stack._clock, "sleep_until", lambda when: threading.Event().wait(max(0, when - time.time())))


def test_a_row_whose_send_falls_after_the_turn_is_not_timed_out_for_waiting(stack, monkeypatch):
    both, jump = threading.Barrier(2), stack._clock.sleep_until

    def wait_together(when):
        both.wait(PATIENCE)
        jump(when)
        # Long enough for the turn's own thread to look for overdue rows.
        threading.Event().wait(0.3)

    monkeypatch.setattr(stack._clock, "sleep_until", wait_together)
    monkeypatch.setenv("EACHTURN_SES_SEND_RATE", "0.005")

    @stack.define
    @job(timeout=300, row_timeout=60, max_turns=1)
    def burst(data, ctx):
        def send(n):
            ctx.sdk.send_email("billing", to=f"a{n}@example.com", subject="Hi", body="Hi")

        ctx.job.each_in(numbers(2), send, concurrency=2)

    run = stack.fire("burst")
    assert (run.error.code, run.failures) == ("JOB_MAX_TURNS", [])


@pytest.mark.usefixtures("real_waits")
def test_a_row_waits_for_the_thread_that_is_sending_under_its_key(stack):
    sending = threading.Event()
    stack.faults.run_before(lambda: (sending.set(), threading.Event().wait(1)), operation="SendEmail")
    answers = []

    @stack.define
    def shared(data, ctx):
        def send(n):
            if n:
                sending.wait(PATIENCE)
            answers.append(ctx.sdk.send_email("billing", to="a@example.com", subject="Hi", body="Hi", key="one"))

        ctx.job.each_in(numbers(2), send, concurrency=2)

    assert stack.run_to_end("shared").summary == "2 done, 0 failed"
    assert (stack.recipients, sorted(answer.duplicate for answer in answers)) == (["a@example.com"], [False, True])


def test_a_row_that_has_left_the_filter_is_counted_though_another_holds_the_turn(stack):
    first, _ = stack.fill("invoices", fill.invoices(2))
    updated, held = threading.Event(), threading.Event()

    @stack.define
    def suspend(data, ctx):
        def handle(invoice):
            if invoice["uid"] != first.uid and not held.is_set():
                updated.wait(PATIENCE)
                held.set()
                raise Hold(5, "Busy.")
            ctx.sdk.update("invoices", invoice["uid"], {"status": "suspended"})
            updated.set()
            held.wait(PATIENCE)
            threading.Event().wait(0.3)
            ctx.job.count("suspended")

        ctx.job.each("invoices", {"status": "overdue"}, handle, concurrency=2)

    run = stack.run_to_end("suspend")
    assert (run.summary, run.counts, run.warnings) == ("2 done, 0 failed", {"suspended": 2}, [])


def test_with_no_page_size_a_slow_row_holds_the_others_back_so_that_a_checkpoint_can_name_them_all(stack):
    started, passed = [], []

    def take(number):
        started.append(number)
        if number == 0:
            seen = 0
            while seen != (seen := len(started)) or seen < 1_000:
                threading.Event().wait(0.2)
            passed.append(seen)

    def work(data, ctx):
        ctx.job.each_in(lambda _: ((n, n) for n in range(1_500)), take, page_size=None, concurrency=4)

    stack.define(work)
    run = stack.run_to_end("work")
    assert (passed, run.done, run.turns) == ([1_000], 1_500, 1)


def test_threads_that_add_to_one_row_wait_for_each_other(stack):
    [total] = stack.fill("invoices", [{}])
    together, changed = threading.Barrier(4), threading.Condition()
    under_way, most = [], []

    def begin():
        # DynamoDB cancels a transaction that meets another on its row. Give one the time to arrive.
        with changed:
            under_way.append(1)
            most.append(len(under_way))
            changed.notify_all()
            changed.wait_for(lambda: len(under_way) > 1, 0.2)

    @stack.define
    def adding(data, ctx):
        def handle(n):
            together.wait(PATIENCE)
            ctx.sdk.update("invoices", total, {"paid": Add(n)})

        ctx.job.each_in(numbers(4), handle, concurrency=4)

    adds = {"operation": "TransactWriteItems", "table": "invoices", "times": None}
    stack.faults.run_before(begin, **adds)
    stack.faults.run_after(under_way.pop, **adds)
    run = stack.run_to_end("adding")
    assert (run.summary, stack.rows("invoices")[0].paid, most) == ("4 done, 0 failed", 6, [1] * 4)
