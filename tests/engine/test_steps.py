"""Steps and positions: a handler is run from the top each turn, and must still fit what its run has recorded."""

import contextlib
from datetime import UTC, datetime

import pytest

from eachturn import job


def letters(cursor):
    start = 0 if cursor is None else cursor + 1
    return ((letter, n) for n, letter in enumerate("abcde"[start:], start))


def test_a_finished_step_is_skipped_and_the_next_begins_in_the_same_turn(stack):
    met, firsts = [], []

    @stack.define
    def work(data, ctx):
        first = ctx.job.each_in(letters, met.append, page_size=3)
        firsts.append((first.done, first.skipped, len(met)))
        ctx.job.each_in(letters, met.append, page_size=1)

    run = stack.run_to_end("work")
    assert "".join(met) == "abcdeabcde"
    assert firsts == [(5, False, 5), *((5, True, n) for n in range(6, 10))]
    assert [step.name for step in run.steps] == ["each_in.append", "each_in.append#2"]


@pytest.mark.parametrize("swallowed", [Exception, BaseException])
def test_a_loop_inside_a_try_does_every_row_and_then_one_summary(stack, swallowed):
    met = []

    @stack.define
    def work(data, ctx):
        with contextlib.suppress(swallowed):
            ctx.job.each_in(letters, met.append, page_size=2)
        ctx.sdk.send_email("billing", to="ana@example.com", subject=f"{len(met)} done", body="Done")

    assert stack.run_to_end("work").status == "completed"
    assert ("".join(met), [email.subject for email in stack.emails]) == ("abcde", ["5 done"])


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (lambda ctx: ctx.job.each("invoices", None, str, name="new"), "new step 'new'"),
        (lambda ctx: None, "returned"),
        (lambda ctx: ctx.job.next(1), "returned"),
        (lambda ctx: ctx.job.each("payments", {"status": "a"}, str, name="old"), "now reads"),
        (lambda ctx: ctx.job.each("invoices", None, str, name="old"), "by-created"),
        (lambda ctx: ctx.job.each("invoices", {"status": "b"}, str, name="old"), "now reads"),
        (lambda ctx: ctx.job.each_in(letters, str, name="old"), "own source"),
    ],
)
def test_a_handler_that_leaves_an_unfinished_step_fails_until_it_is_put_back(stack, changed, words):
    stack.fill("invoices", [{"status": "a"}] * 2)

    @stack.define
    def work(data, ctx):
        if stack.nudges and not ctx.job.attempt:
            return changed(ctx)
        return ctx.job.each("invoices", {"status": "a"}, str, page_size=1, name="old").done

    stack.fire("work")
    stack.take_turn()
    error = stack.run("work").error
    assert error.code == "JOB_STEP_CHANGED"
    assert all(part in error.message for part in (words, "'old'", "Deploy the handler as it was"))
    stack.settle()
    assert stack.run("work").result == 2


@pytest.mark.parametrize(
    ("loop", "done"),
    [
        (lambda ctx, day: ctx.job.each("invoices", {"day": day}, str), None),
        (lambda ctx, day: ctx.job.each_in(letters, str), None),
        (lambda ctx, day: ctx.job.each("invoices", {"day": day}, str, name=f"day-{day}"), 2),
        (lambda ctx, day: ctx.job.each("invoices", {"day": 0}, str), 1),
        (lambda ctx, day: ctx.job.each_in(letters, str, name="once"), 5),
    ],
)
def test_a_date_walk_must_name_its_steps(stack, loop, done):
    stack.fill("invoices", [{"day": 0}, {"day": 1}])

    @stack.define
    def work(data, ctx):
        loop(ctx, ctx.job.position or 0)
        return None if ctx.job.position else ctx.job.next(1)

    stack.fire("work")
    stack.take_turn()
    run = stack.run("work")
    assert (run.status, run.done) == ("completed", done) if done else run.error.code == "JOB_STEP_CHANGED"


def test_one_name_for_two_loops_is_refused(stack):
    @stack.define
    def work(data, ctx):
        for _ in range(2):
            ctx.job.each_in(letters, str, name="same")

    assert "Two loops in one turn have name='same'" in stack.fire("work").error.message


def test_a_run_cannot_pass_500_steps(stack):
    @stack.define
    def work(data, ctx):
        for n in range(501):
            ctx.job.each_in(lambda cursor: (), str, name=str(n))

    error = stack.try_job("work").error
    assert error.code == "JOB_TOO_MANY_STEPS"
    assert "step '500'" in error.message


def test_positions_come_back_equal_and_of_the_same_type(stack):
    positions, seen = [0, False, "", "007", 1.5, ["2026-01-02", 7], None, {"a": 1.0}], []

    @stack.define
    def work(data, ctx):
        seen.append(ctx.job.position)
        return ctx.job.next(positions[len(seen) - 1]) if len(seen) <= len(positions) else None

    assert stack.run_to_end("work").status == "completed"
    assert repr(seen) == repr([None, *positions])


@pytest.mark.parametrize("position", [object(), float("nan"), {1: len}, "x" * 16_000], ids=type)
def test_a_position_or_cursor_that_cannot_be_stored_is_refused_when_given(stack, position):
    met = []

    @stack.define
    def work(data, ctx):
        met.append(ctx.job.each_in(lambda cursor: [(1, position)], met.append) if data else ctx.job.next(position))

    assert {stack.try_job("work", data=data).error.code for data in ({}, [1])} == {"JOB_INVALID_CURSOR"}
    assert met == []


def test_a_failed_turn_is_retried_from_the_last_good_position_in_the_same_window(stack):
    seen, windows = [], set()

    @stack.define
    def work(data, ctx):
        seen.append((ctx.job.position, ctx.job.attempt))
        windows.add(ctx.job.window_start)
        ctx.job.count("good turns")
        more = ctx.job.next((ctx.job.position or 0) + 1) if len(seen) < 5 else None
        if len(seen) in (2, 3):
            raise RuntimeError
        return more

    run = stack.run_to_end("work")
    assert (seen, run.counts) == ([(None, 0), (1, 0), (1, 1), (1, 2), (2, 0)], {"good turns": 3})
    assert [(window, window.tzinfo) for window in windows] == [(datetime.fromisoformat(run.run), UTC)]


@pytest.mark.parametrize("delay", [600, 7_200])
def test_the_next_turn_waits_for_its_delay(stack, delay):
    times = []

    @stack.define
    def work(data, ctx):
        times.append(datetime.now(UTC))
        return None if ctx.job.position else ctx.job.next(1, delay=delay)

    stack.run_to_end("work")
    assert delay - 1 <= (times[1] - times[0]).total_seconds() < delay + 120


@pytest.mark.parametrize(
    ("stuck", "words"),
    [
        (lambda ctx: ctx.job.next("same"), "max_turns"),
        (lambda ctx: ctx.job.each_in(lambda cursor: [(1, "same")] * 9, str), "the cursor it already had"),
        (lambda ctx: ctx.job.each_in(lambda cursor: letters(None), str, page_size=2), "the cursor it already had"),
    ],
)
def test_a_job_that_never_moves_stops_visibly(stack, stuck, words):
    @stack.define
    @job(max_turns=5)
    def work(data, ctx):
        return stuck(ctx)

    run = stack.run_to_end("work")
    assert (run.status, len(stack.notices), stack.queued) == ("stopped", 1, [])
    assert words in run.error.message


def test_previous_is_the_last_run_that_finished(stack):
    seen = []

    @stack.define
    def work(data, ctx):
        seen.append(ctx.job.previous)
        return ctx.job.next(1, delay=60) if len(seen) == 2 else {"mark": len(seen)}

    first = stack.fire("work")
    stack.fire("work")
    stack.cancel("work")
    stack.fire("work")
    assert seen[0] is None
    assert (seen[2].window_start, seen[2].result) == (datetime.fromisoformat(first.run), {"mark": 1})


@pytest.mark.parametrize(("pause", "wait"), [(False, 250), (True, 6)])
def test_interrupted_tells_of_a_pause_or_of_time_nearly_up(stack, pause, wait):
    seen = []

    @stack.define
    def work(data, ctx):
        seen.append(ctx.job.interrupted)
        if pause:
            stack.faults.run_before(lambda: stack.pause("work"), table="vendors")
            ctx.sdk.read("vendors", "any")
        stack.advance(wait)
        seen.extend([ctx.job.interrupted, 0 < ctx.job.time_left <= 300 - wait])

    stack.fire("work")
    assert seen == [False, True, True]
