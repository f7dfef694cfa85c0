"""Recovering from crashes, lost nudges and turns that come back from the dead."""

from datetime import timedelta

import pytest

from eachturn import job


def numbers(after):
    return ((n, n) for n in range((after or 0) + 1, 7))


def test_a_lease_lasts_for_the_turns_timeout_and_a_margin(stack):
    stack.define(job(timeout=600)(lambda data, ctx: ctx.job.attempt or stack.kill()), name="dies")
    stack.fire("dies")
    stack.advance(600)
    stack.sweep()
    assert stack.run("dies").status == "running"
    stack.advance(61)
    stack.sweep()
    assert (stack.run("dies").status, stack.run("dies").error.code) == ("retrying", "JOB_LEASE_EXPIRED")
    stack.drain()
    assert stack.run("dies").result == 1


def test_lost_nudges_are_sent_again_at_doubling_intervals(stack):
    stack.define(lambda data, ctx: "end", name="quick")
    stack.run_now("quick", wait=False)
    for minutes in (2, 4, 8, 16):
        stack.queued.clear()
        stack.advance(minutes * 60 - 30)
        stack.sweep()
        assert stack.queued == []
        stack.advance(31)
        stack.sweep()
        assert len(stack.queued) == 1
    stack.drain()
    assert (stack.run("quick").result, stack.run("quick").attempt) == ("end", 0)


def test_a_queue_that_refuses_a_nudge_fails_nothing(stack):
    stack.define(lambda data, ctx: ctx.job.position or ctx.job.next("end"), name="pair")
    refused = stack.faults.refuse("AccessDenied", 403, service="sqs")
    assert stack.run_to_end("pair").result == "end"
    assert (len(refused.hits), stack.errors) == (1, [])


def test_the_sweep_wakes_a_wait_that_is_too_long_for_the_queue(stack):
    stack.define(lambda data, ctx: ctx.job.position or ctx.job.next("end", delay=3_600), name="later")
    stack.fire("later")
    stack.advance(3_500)
    stack.sweep()
    assert stack.nudges == []
    stack.advance(101)
    stack.sweep()
    assert stack.take_turn()
    assert stack.run("later").result == "end"
    stack.advance(timedelta(days=100))
    assert stack.sweep().looked_at == 0


@pytest.mark.parametrize("others", [1, 3])
def test_a_turn_that_writes_late_moves_nothing_back(stack, others):
    stack.define(lambda data, ctx: ctx.job.each_in(numbers, lambda n: 1 / (n - 3), page_size=1).done, name="walk")
    stack.deliver_twice = True
    stack.fire("walk")
    stack.take_turn()
    stack.take_turn()
    overtaken = []

    def overtake():
        stack.advance(400)
        stack.sweep()
        stack.advance(61)
        while stack.run("walk").turns < 2 + others:
            assert stack.take_turn()
        overtaken.append(stack.run("walk"))

    stack.faults.run_before(overtake, operation="TransactWriteItems", table="LogTable")
    stack.take_turn()
    assert [stack.run("walk")] == overtaken
    stack.drain()
    run = stack.run("walk")
    assert (run.summary, run.turns, len(run.failures)) == ("5 done, 1 failed", 6, 1)


def test_a_turn_that_has_lost_its_lease_handles_no_more_rows_and_leaves_the_new_lease_alone(stack):
    seen, overtaken = [], []

    @stack.define
    def walk(data, ctx):
        if ctx.job.attempt == 1:
            stack.kill()
        ctx.job.each_in(numbers, seen.append)

    def overtake():
        stack.advance(400)
        stack.sweep()
        stack.advance(61)
        stack.take_turn()
        overtaken.append(stack.run("walk"))

    stack.faults.run_before(overtake, 2, operation="PutItem", table="RunsTable")
    stack.fire("walk")
    assert (seen, overtaken[0].status, overtaken) == ([], "running", [stack.run("walk")])
    stack.settle()
    assert seen == [1, 2, 3, 4, 5, 6]


def test_a_run_paused_for_thirty_days_is_stopped_the_owner_told_and_its_lock_freed(stack):
    stack.define(lambda data, ctx: ctx.job.next(1), name="endless")
    stack.fire("endless")
    stack.pause("endless")
    stack.advance(timedelta(days=30, hours=-1))
    stack.sweep()
    assert stack.run("endless").status == "paused"
    stack.advance(3_601)
    stack.sweep()
    assert (stack.run("endless").status, stack.run("endless").error.code) == ("stopped", "JOB_EXPIRED")
    assert ['"resume"' in notice.text for notice in stack.notices] == [True, False]
    assert stack.fire("endless").status == "queued"


def test_no_run_goes_on_past_ninety_days(stack):
    stack.define(lambda data, ctx: ctx.job.next(1, delay=25 * 86_400), name="endless")
    run = stack.run_to_end("endless")
    assert (run.status, run.turns, len(stack.notices)) == ("stopped", 4, 1)
    assert "90 days" in run.error.message


@pytest.mark.parametrize("damage", [{"format": {"N": "3"}}, {"format": {"S": "one"}}, {"status": {"S": "typo"}}])
def test_a_record_that_cannot_be_read_is_left_alone_and_holds_up_no_other(stack, damage):
    stack.define(job(overlap="allow")(lambda data, ctx: None), name="quick")
    damaged, sound = (stack.run_now("quick", wait=False) for _ in "ab")
    dynamodb, table = stack.client("dynamodb"), stack.table_name("RunsTable")
    item = dynamodb.get_item(TableName=table, Key={"job": {"S": "quick"}, "run": {"S": damaged.run}})["Item"]
    dynamodb.put_item(TableName=table, Item=item | damage)
    damaged = stack.run("quick", damaged.run)
    stack.queued.clear()
    stack.advance(121)
    assert stack.sweep() == {"looked_at": 2, "errors": 1}
    stack.drain()
    assert (stack.run("quick", damaged.run), stack.run("quick", sound.run).status) == (damaged, "completed")
