"""What becomes of a row that fails, is slow or meets trouble that is not its own."""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from eachturn import App, FailTurn, Hold, Table, job


def numbers(count):
    return lambda cursor: ((n, n) for n in range(0 if cursor is None else cursor + 1, count))


def test_failed_rows_are_listed_skipped_and_left_out_of_the_counts(stack):
    @stack.define
    def work(data, ctx):
        def one(n):
            ctx.job.count("cents", 0.1)
            if n in (0, 99, 199):
                raise ValueError(f"bad {n}")

        result = ctx.job.each_in(numbers(200), one, key=lambda n: f"n{n}", page_size=70)
        return [result.done, result.failed, result.pages, result.counts, [failure.uid for failure in result.failures]]

    run = stack.run_to_end("work")
    assert (run.status, run.summary, run.failures_truncated) == ("partial", "197 done, 3 failed", False)
    assert (run.failures[1].code, run.failures[1].message) == ("ValueError", "bad 99")
    assert stack.status("work").result == [197, 3, 3, {"cents": 19.7}, ["n0", "n99", "n199"]]


def test_each_step_returns_its_own_first_hundred_failures(stack):
    results = {}

    @stack.define
    def work(data, ctx):
        for name in "ab":
            results.setdefault(name, ctx.job.each_in(numbers(120), lambda n: 1 / 0, page_size=70, name=name))

    run = stack.run_to_end("work")
    assert (run.failed, len(run.failures), run.failures_truncated) == (240, 100, True)
    for result in results.values():
        assert ([failure.key for failure in result.failures], result.failures_truncated) == (list(range(100)), True)


def stored_bytes(value):
    """By DynamoDB's rules, which charge for each part of a list or map."""
    if isinstance(value, dict):
        return 3 + sum(1 + stored_bytes(name) + stored_bytes(inner) for name, inner in value.items())
    if isinstance(value, list):
        return 3 + sum(1 + stored_bytes(inner) for inner in value)
    return len(value.encode()) if isinstance(value, str) else 2 + len(str(value)) // 2


@pytest.mark.parametrize("key", [lambda n: f"{n}{'k' * 200}", lambda n: [n, *[[[[[]]]]] * 100]], ids=["text", "parts"])
def test_a_run_with_every_budget_spent_fits_in_an_item(stack, key):
    @stack.define
    def work(data, ctx):
        def count(n):
            for name in range(50):
                ctx.job.count(f"{name:0100}", 10**17)

        def fail(n):
            raise ValueError("\udc80é" * 20_000)

        if ctx.job.position is None:
            return ctx.job.next("p" * 15_990)
        ctx.job.each_in(numbers(101), fail, key=key, name="first")
        for step in range(15):
            ctx.job.each_in(numbers(1), count, name=str(step))
        ctx.job.each_in(lambda cursor: ((n, f"{n}{'c' * 15_900}") for n in range(102)), fail, key=key, page_size=101)
        return None

    stack.fire("work", data={"d": "d" * 31_900})
    stack.take_turn()
    run = stack.run("work")
    assert (run.status, run.failed) == ("queued", 202)
    # Leaves room for a result, warnings and notices.
    assert 200_000 < stored_bytes(run) < 350_000


class UnreadableError(Exception):
    def __str__(self):
        raise RuntimeError


def test_no_error_can_stop_its_own_recording(stack):
    errors = [UnreadableError(), ValueError("\x00\ud800" * 99_999), SystemExit(0), StopIteration()]
    errors += [asyncio.CancelledError(), BaseExceptionGroup("tasks", [SystemExit()])]

    @stack.define
    def work(data, ctx):
        def one(n):
            raise errors[n]

        ctx.job.each_in(numbers(len(errors)), one)

    assert [failure.code for failure in stack.fire("work").failures] == [type(error).__name__ for error in errors]


@pytest.mark.parametrize("swallowed", [(), (BaseException,)])
@pytest.mark.usefixtures("still_clock")
def test_a_row_past_its_limit_fails_even_if_it_swallows_the_alarm(stack, swallowed):
    @stack.define
    @job(row_timeout=0.3)
    def work(data, ctx):
        def one(n):
            with contextlib.suppress(*swallowed):
                if n == 1:
                    stack.advance(1)
                    time.sleep(20)

        ctx.job.each_in(numbers(3), one)

    run = stack.run_to_end("work")
    assert (run.done, [(failure.key, failure.code) for failure in run.failures]) == (2, [(1, "JOB_ITEM_TIMEOUT")])


def test_a_row_past_its_limit_can_send_nothing(stack):
    @stack.define
    def work(data, ctx):
        def one(n):
            stack.advance(61)
            ctx.sdk.send_email("billing", to="ana@example.com", subject="Late", body="Late")

        ctx.job.each_in(numbers(1), one)

    assert (stack.run_to_end("work").failures[0].code, stack.emails) == ("JOB_ITEM_TIMEOUT", [])


def test_slow_rows_end_turns_cleanly_and_one_cut_short_by_the_turn_gets_another(stack):
    attempts = set()

    @stack.define
    @job(timeout=100, row_timeout=90)
    def work(data, ctx):
        def one(n):
            stack.advance([30, 80, 30, 30, 30][n])
            ctx.job.count("rows")

        attempts.add(ctx.job.attempt)
        ctx.job.each_in(numbers(5), one)

    run = stack.run_to_end("work")
    assert (run.status, run.done, run.counts, run.turns, attempts) == ("completed", 5, {"rows": 5}, 4, {0})


@pytest.mark.parametrize(("signal", "status", "attempt"), [(FailTurn("down"), "retrying", 1), (Hold(60), "held", 0)])
def test_a_swallowed_signal_burns_no_row_and_shuts_the_sdk(stack, signal, status, attempt):
    signals = [signal]

    @stack.define
    def work(data, ctx):
        def one(n):
            if n == 1 and signals:
                raise signals.pop()

        with contextlib.suppress(BaseException):
            ctx.job.each_in(numbers(3), one)
        with contextlib.suppress(BaseException):
            ctx.sdk.create("vendors", {})

    run = stack.fire("work")
    assert (run.status, run.attempt, run.summary, stack.rows("vendors")) == (status, attempt, "1 done, 0 failed", [])
    stack.settle()
    assert (stack.run("work").summary, len(stack.rows("vendors"))) == ("3 done, 0 failed", 1)


# The look for a pause is only put off, whereas `previous` has no answer without the table.
@pytest.mark.parametrize(("asked", "status"), [("interrupted", "completed"), ("previous", "retrying")])
def test_an_unreachable_runs_table_does_not_fail_the_row_that_asked(stack, asked, status):
    @stack.define
    def work(data, ctx):
        def one(n):
            stack.advance(6)
            stack.faults.refuse("AccessDeniedException", table="RunsTable")
            getattr(ctx.job, asked)

        ctx.job.each_in(numbers(1), one)

    run = stack.fire("work")
    assert (run.status, run.failed) == (status, 0)


async def coroutine(n):
    pass


def generator(n):
    yield n


def in_a_thread(ctx):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ctx.sdk.create, "vendors", {}).result()


def nested(ctx):
    with contextlib.suppress(Exception):
        ctx.job.each_in(numbers(1), str)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda ctx: coroutine, "(coroutine) is a coroutine function"),
        (lambda ctx: lambda n: coroutine(n + 1), "(coroutine) is a coroutine function"),
        (lambda ctx: generator, "(generator) is a generator function"),
        (lambda ctx: lambda n: in_a_thread(ctx), "a thread of the job's own"),
        (lambda ctx: lambda n: nested(ctx), "inside another loop"),
        (lambda ctx: ctx.job.next, "in a row's function"),
    ],
)
def test_a_function_that_cannot_work_fails_the_turn_and_no_row(stack, make, words):
    @stack.define
    def work(data, ctx):
        ctx.job.each_in(numbers(2), make(ctx))

    run = stack.fire("work")
    assert (run.status, run.summary, stack.rows("vendors")) == ("retrying", "0 done, 0 failed", [])
    assert words in run.error.message


def test_the_log_says_where_each_line_was_written(stack):
    lines = []
    keep = logging.Handler()
    keep.emit = lines.append

    @stack.define
    def work(data, ctx):
        ctx.log.addHandler(keep)
        try:
            ctx.job.each_in(numbers(2), lambda n: ctx.log.warning("mine"), page_size=1, name="count")
            ctx.log.warning("mine")
        finally:
            ctx.log.removeHandler(keep)

    run = stack.run_to_end("work").run
    places = [[vars(line).get(key) for key in ("job", "run", "turn", "step", "row")] for line in lines]
    assert places == [["work", run, 1, "count", "0"], ["work", run, 2, "count", "1"], ["work", run, 2, None, None]]


def test_with_no_page_size_a_turn_ends_by_its_time(stack):
    stack.fill("vendors", [{}] * 450)
    stack.define(
        lambda data, ctx: ctx.job.each("vendors", {}, lambda _: stack.advance(1), page_size=None).done, name="walk"
    )

    assert 200 < stack.fire("walk").done < 300
    stack.settle()
    assert (stack.run("walk").result, stack.run("walk").turns) == (450, 2)


def test_counts_under_more_names_than_a_run_keeps_are_summed_and_warned_of(stack):
    @stack.define
    def work(data, ctx):
        def one(n):
            ctx.job.count(f"org-{n % 60}")
            if n < 2:
                raise ValueError("Its name is not stored, and must not make room for one that has been summed.")

        ctx.job.each_in(numbers(120), one, page_size=55)

    run = stack.run_to_end("work")
    assert (run.done, run.counts) == (118, {f"org-{n}": 2 for n in range(2, 50)} | {"(other names)": 22})
    assert ["(other names)" in warning for warning in run.warnings] == [True]


def test_a_value_that_a_count_or_a_filter_cannot_take_fails_only_its_row(stack):
    stack.deploy_app(App(tables={"notes": Table("notes")}))
    stack.create_table("notes")
    stack.fill("notes", [{"uid": "a"}])
    uses = [
        *(lambda ctx, odd=odd: ctx.job.count(odd) for odd in ("", None, 7, "x" * 101, ["a"])),
        *(
            lambda ctx, odd=odd: list(ctx.sdk.read_list("notes", {"uid": odd}))
            for odd in (7, True, ["a"], {}, {"street": "Elm"}, {"gt": None}, {"in": "a"}, {"between": ["b", "a"]})
        ),
        lambda ctx: list(ctx.sdk.read_list("notes", {"uid": ""}, descending=True)),
        lambda ctx: ctx.sdk.once("sms:555\n", dict),
        lambda ctx: ctx.sdk.update_where("notes", {"uid": 7}, {"n": 1}),
        lambda ctx: ctx.sdk.update("notes", "a", {"n": 1}, where={"n": {"lt": None}}),
        lambda ctx: ctx.sdk.delete("notes", "a", where={"n": {"in": list(range(101))}}),
    ]

    @stack.define
    def work(data, ctx):
        ctx.job.each_in(numbers(len(uses) + 1), lambda n: n == len(uses) or uses[n](ctx))

    run = stack.run_to_end("work")
    assert (run.done, [failure.code for failure in run.failures]) == (1, ["INVALID_VALUE"] * len(uses))
