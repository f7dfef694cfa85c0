"""A pause or a cancel stops new acts within about a second, and leaves no row half done."""

import threading

import pytest

NAMES = [f"m{n:02}" for n in range(12)]


def reads_of_runs(stack):
    return [call for call in stack.calls if call.operation == "GetItem" and "run" in call.params["Key"]]


def mailing(club, stack, *, seconds=0.3, halt="pause", after=3, **options):
    """Each row mails and takes that long. The halt is sent as one of them ends."""

    def handle(ctx, member):
        club.mail(ctx, member)
        if len(stack.emails) == after:
            getattr(stack, halt)("dues")
        stack.advance(seconds)

    club.join(*NAMES)
    club.define(handle, **options)


def assert_resumes_whole(club, stack):
    stack.resume("dues", force=True)
    stack.settle()
    assert sorted(club.mailed) == NAMES
    assert stack.run("dues").summary == "12 done, 0 failed"


@pytest.mark.parametrize(("halt", "status"), [("pause", "paused"), ("cancel", "cancelled")])
@pytest.mark.parametrize("options", [{}, {"seconds": 0, "rate": 3}, {"lanes": 2}])
@pytest.mark.usefixtures("still_clock")
def test_no_row_starts_more_than_a_second_after_a_halt(club, stack, halt, status, options):
    mailing(club, stack, halt=halt, **options)

    assert stack.run_to_end("dues").status == status
    assert 3 <= len(stack.emails) <= 4
    assert_resumes_whole(club, stack)


@pytest.mark.parametrize(("seconds", "reads"), [(0, 0), (0.3, 2)])
def test_a_turn_reads_its_run_once_a_second_and_a_quick_one_never(club, stack, seconds, reads):
    seen = []

    def handle(ctx, member):
        seen.append(len(reads_of_runs(stack)))
        club.mail(ctx, member)
        stack.advance(seconds)

    club.join(*NAMES[:10])
    club.run(handle)

    assert seen[-1] - seen[0] == reads


@pytest.mark.parametrize("in_block", [False, True])
def test_a_slow_row_stops_before_its_first_email(club, stack, in_block):
    def handle(ctx, member):
        if len(stack.emails) == 1 and not stack.run("dues").resumes:
            stack.pause("dues")
            stack.advance(2)
        if in_block:
            ctx.sdk.with_idempotency(member["uid"], lambda: club.mail(ctx, member) and None)
        else:
            club.mail(ctx, member)

    club.join(*NAMES)
    club.define(handle)

    assert (stack.run_to_end("dues").status, len(stack.emails)) == ("paused", 1)
    assert stack.client.unsettled() == []
    assert_resumes_whole(club, stack)


def test_threads_that_have_not_acted_stop_and_are_run_once_on_resume(club, stack):
    all_started = threading.Barrier(4, action=lambda: (stack.pause("dues"), stack.advance(2)), timeout=30)
    one_at_a_time, paused = threading.Lock(), []

    def handle(ctx, member):
        if not paused:
            all_started.wait()
        with one_at_a_time:
            club.mail(ctx, member)

    club.join(*NAMES)
    club.define(handle, concurrency=4)
    paused.append(stack.run_to_end("dues"))

    # A thread may send while another is still reading the run.
    assert (paused[0].status, len(stack.emails) <= 4) == ("paused", True)
    assert_resumes_whole(club, stack)


def test_a_cancel_lets_a_row_that_has_charged_send_its_receipt_and_be_recorded(gym, stack):
    gym.join("ana", "bo")
    gym.after_charge = lambda member: (stack.cancel("renew"), stack.advance(3))

    run = gym.run()

    assert (run.status, run.done, len(stack.emails), stack.stripe.money) == ("cancelled", 1, 1, {"usd": 4900})
    assert sorted(row["state"] for row in stack.rows("members")) == ["due", "paid"]
    assert stack.client.unsettled() == []


def test_a_row_that_has_heard_of_the_pause_may_still_send(club, stack):
    def handle(ctx, member):
        stack.pause("dues")
        stack.advance(2)
        assert ctx.job.interrupted
        club.mail(ctx, member)

    club.join("ana", "bo")
    club.define(handle)

    assert (stack.run_to_end("dues").done, len(stack.emails)) == (1, 1)


def test_a_plan_is_cancelled_within_a_second(club, stack):
    seen = []

    def handle(ctx, member):
        seen.append(member)
        if len(seen) == 3:
            stack.cancel("dues", run=stack.runs("dues#plans")[0].run)
        stack.advance(0.3)

    club.join(*NAMES)
    club.define(handle)
    *_, plan = stack.client.watch_plan(stack.client.plan("dues"))

    assert (plan.status, len(seen)) == ("cancelled", 4)
