"""boto3 and the AWS CLI send an event again after 60 seconds without an answer."""

import pytest

from eachturn import job


def define_mailing(stack, seconds, **policy):
    @stack.define
    @job(**policy)
    def mail(data, ctx):
        ctx.sdk.send_email("billing", to="ana@example.com", subject="News", body="Hello.")
        stack.advance(seconds)


@pytest.mark.parametrize("overlap", ["skip", "queue", "allow"])
def test_a_run_now_that_comes_again_while_the_first_is_at_work_starts_nothing(stack, overlap):
    answers = []
    define_mailing(stack, 0, overlap=overlap)
    stack.faults.run_after(lambda: (stack.advance(61), answers.append(stack.run_now("mail"))), operation="SendEmail")
    first = stack.run_now("mail")
    stack.settle()
    assert ([run.run for run in stack.runs()], len(stack.emails)) == ([first.run], 1)
    assert (answers[0].run, "taken for a repeat" in answers[0].warnings[0]) == (first.run, True)


@pytest.mark.parametrize(
    ("takes", "later", "fields", "runs"),
    [
        (61, 15, {}, 1),
        (61, 90, {}, 2),
        (5, 50, {}, 2),
        (61, 1, {"data": 1}, 2),
        (61, 1, {"window_start": "2027-01-01T00:00:00Z"}, 2),
    ],
)
def test_only_the_same_event_soon_after_a_slow_answer_is_a_repeat(stack, takes, later, fields, runs):
    define_mailing(stack, takes)
    stack.run_now("mail")
    stack.advance(later)
    stack.run_now("mail", **fields)
    assert len(stack.runs()) == len(stack.emails) == runs


@pytest.mark.parametrize("wait", [True, False])
def test_a_run_that_goes_on_after_a_quick_answer_does_not_swallow_the_next(stack, wait):
    stack.define(job(overlap="allow")(lambda data, ctx: ctx.job.next(1, delay=600)), name="slow")
    first = stack.run_now("slow", wait=wait)
    stack.advance(60)
    assert stack.run_now("slow", wait=wait).run != first.run


@pytest.mark.parametrize(("takes", "later", "emails"), [(61, 15, 1), (61, 90, 2), (5, 50, 2)])
def test_a_slow_live_try_is_not_repeated_either(stack, takes, later, emails):
    define_mailing(stack, takes)
    stack.try_job("mail", live=True)
    stack.advance(later)
    error = stack.try_job("mail", live=True).error
    assert (len(stack.emails), error and error.code) == (emails, "JOB_TRY_REPEATED" if emails == 1 else None)
