"""A run pauses when its hard bounces or complaints near the rates at which SES reviews an account."""

import pytest

from eachturn import App, Email, Limits, SetupError, Table, job
from eachturn.enumerators import sequence

# Each row emails 50 people, so ten rows make the smallest sample.
PEOPLE = 50


def start(stack, *, rows=13, sent=10, lanes=1, limits=None):
    """Starts a mailing of one row a turn, and stops when `sent` rows have been emailed."""
    stack.deploy_app(App(tables={"lists": Table("lists")}, email={"billing": Email(sender="news@example.com")}))
    stack.create_table("lists")
    stack.fill("lists", [{"uid": f"list{number}"} for number in range(rows)])

    @stack.define
    @job(limits=limits)
    def news(data, ctx):
        def send(row):
            to = [f"{row['uid']}.{number}@example.com" for number in range(PEOPLE)]
            ctx.sdk.send_email("billing", to=to, subject="News", body="Text")

        ctx.job.each("lists", {}, send, page_size=1, lanes=lanes)

    run = stack.fire("news")
    while len(stack.emails) < sent:
        assert stack.take_turn()
    return run.run


def report(stack, kind, count, *, email=0, **details):
    sent = stack.emails[email]
    listed = [{"emailAddress": address} for address in sent.recipients[:count]]
    field = "bouncedRecipients" if kind == "Bounce" else "complainedRecipients"
    stack.deliver_ses_event(sent, kind, **{field: listed}, **details)


def approve(stack, key):
    stack.invoke({"action": "approve", "job": "news", "run": key, "pause": stack.run("news", key).pause_id})


def end(stack, key):
    stack.settle()
    return stack.run("news", key)


@pytest.mark.parametrize(("kind", "count", "said"), [("Bounce", 20, "20 bounces"), ("Complaint", 5, "5 complaints")])
def test_a_run_with_no_limits_pauses_before_its_next_email_until_it_is_approved(stack, kind, count, said):
    key = start(stack)
    report(stack, kind, count)
    run = end(stack, key)
    assert (run.status, len(stack.emails)) == ("paused", 10)
    assert f"{said} in 500 emails" in run.error.message
    assert f"{said} in 500 emails" in stack.notices[0].text
    approve(stack, key)
    assert (end(stack, key).status, len(set(stack.recipients)), len(stack.emails)) == ("completed", 650, 13)


@pytest.mark.parametrize(("kind", "count"), [("Bounce", 19), ("Complaint", 4)])
def test_an_event_that_comes_twice_counts_once(stack, kind, count):
    key = start(stack, rows=11)
    report(stack, kind, count)
    report(stack, kind, count)
    assert end(stack, key).status == "completed"


def test_a_small_sample_never_pauses(stack):
    key = start(stack, rows=10, sent=1)
    report(stack, "Bounce", 20)
    assert end(stack, key).status == "completed"


def test_events_that_are_no_real_bounce_or_complaint_do_not_count(stack):
    key = start(stack, rows=11)
    report(stack, "Bounce", 30, bounceType="Transient")
    report(stack, "Bounce", 30, email=1, bounceSubType="OnAccountSuppressionList")
    report(stack, "Bounce", 30, email=4, bounceSubType="UnsubscribedRecipient")
    report(stack, "Complaint", 30, email=2, complaintSubType="OnAccountSuppressionList")
    report(stack, "Complaint", 30, email=3, complaintFeedbackType="not-spam")
    assert end(stack, key).status == "completed"


@pytest.mark.parametrize("bounces", [0.05, "unlimited"])
def test_a_job_can_raise_or_lift_the_rate(stack, bounces):
    key = start(stack, rows=11, limits=Limits(bounces=bounces))
    report(stack, "Bounce", 20)
    assert end(stack, key).status == "completed"


def test_lanes_share_one_sample(stack):
    key = start(stack, rows=16, lanes=2)
    report(stack, "Complaint", 3)
    report(stack, "Complaint", 2, email=1)
    run = end(stack, key)
    assert (run.status, len(stack.emails)) == ("paused", 10)
    assert "5 complaints in 500 emails" in run.error.message
    approve(stack, key)
    assert (end(stack, key).status, len(stack.emails)) == ("completed", 16)


def test_two_events_at_the_same_moment_both_count(stack):
    key = start(stack, rows=11)
    stack.faults.run_before(lambda: report(stack, "Bounce", PEOPLE), operation="TransactWriteItems")
    report(stack, "Bounce", 1, email=1)
    assert "51 bounces" in end(stack, key).error.message


@pytest.mark.parametrize("rate", [5, 0, 1.0, "5%", True])
def test_a_rate_must_be_a_share(rate):
    with pytest.raises(SetupError, match="a share between 0 and 1"):
        Limits(bounces=rate)


def test_a_retry_counts_the_bounces_of_its_first_run(stack):
    mended = []

    @stack.define
    def news(data, ctx):
        def send(row):
            assert row < 10 or mended
            to = [f"reader{row}.{number}@example.com" for number in range(PEOPLE)]
            ctx.sdk.send_email("billing", to=to, subject="News", body="Text")

        ctx.job.each_in(lambda cursor: sequence(range(11), cursor=cursor), send, key=str)

    assert stack.run_to_end("news").failed == 1
    report(stack, "Bounce", 20)
    mended.append(True)
    retry = end(stack, stack.retry_failed("news").run)
    assert (retry.status, len(stack.emails)) == ("paused", 10)
