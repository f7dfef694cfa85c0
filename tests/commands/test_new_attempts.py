"""A failed turn that had moved the run on earns it new attempts."""

import pytest

from eachturn import FailTurn, Hold, job


def numbers(last):
    return lambda after: ((n, n) for n in range((after or 0) + 1, last + 1))


@pytest.mark.parametrize("trouble", ["error", "kill"])
def test_failures_far_apart_never_stop_a_run(stack, trouble):
    met = set()

    def handle(n):
        stack.advance(6)
        if n % 2 == 0 and n not in met:
            met.add(n)
            raise FailTurn("A blip.") if trouble == "error" else stack.kill()

    stack.define(lambda data, ctx: ctx.job.each_in(numbers(12), handle).done, name="long")
    assert (stack.run_to_end("long").result, stack.notices) == (12, [])


def test_progress_that_ended_in_a_hold_counts_too(stack):
    troubles = {1: [FailTurn()] * 3, 2: [FailTurn(), Hold(1)]}

    def handle(n):
        if troubles[n]:
            raise troubles[n].pop()

    stack.define(lambda data, ctx: ctx.job.each_in(numbers(2), handle).done, name="long")
    assert stack.run_to_end("long").result == 2


def test_rows_that_only_fail_earn_nothing(stack):
    met = set()

    def handle(n):
        if n % 2 == 0 and n not in met:
            met.add(n)
            raise FailTurn("Down.")
        raise ValueError(n)

    stack.define(lambda data, ctx: ctx.job.each_in(numbers(20), handle), name="bad")
    run = stack.run_to_end("bad")
    assert (run.status, run.attempt) == ("stopped", 4)


def test_a_service_that_never_answers_stops_the_run_though_rows_without_email_get_done(stack):
    @stack.define
    def mail(data, ctx):
        def handle(n):
            if n % 2:
                ctx.sdk.send_email("billing", to=f"reader{n}@example.com", subject="News", body="Hello.")

        ctx.job.each_in(numbers(60), handle)

    stack.faults.lose_answer(operation="SendEmail", where=lambda call: call.uid, times=None)
    run = stack.run_to_end("mail")
    assert (run.status, run.error.code) == ("stopped", "CALLS_UNANSWERED")


def test_an_endless_source_that_keeps_failing_is_stopped_by_max_turns(stack):
    met = set()

    def handle(n):
        if n not in met:
            met.add(n)
            raise FailTurn("A blip.")

    stack.define(job(max_turns=5)(lambda data, ctx: ctx.job.each_in(numbers(30), handle)), name="endless")
    assert stack.run_to_end("endless").error.code == "JOB_MAX_TURNS"
