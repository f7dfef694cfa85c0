"""Runs of one job for several organisations, and the run for all."""

import json

import pytest

from eachturn import BadEvent, FailTurn, job

NOON = "2027-01-04T08:00:00.000Z"


@pytest.fixture
def deploy(stack):
    """Deploys `pair`, of two turns, and returns the organisation of each turn taken."""
    turns = []

    def pair(data, ctx):
        turns.append(ctx.job.org)
        return ctx.job.position or ctx.job.next("end")

    return lambda **options: stack.define(job(**options)(pair)) and turns


def code(act, *arguments, **fields):
    with pytest.raises(BadEvent) as raised:
        act(*arguments, **fields)
    return raised.value.refusal.code


def test_organisations_share_a_time_and_the_run_for_all_takes_its_turn_between_them(stack, deploy):
    turns = deploy()
    fired = [stack.fire("pair", NOON, org=org) for org in ("a", "b#lane-ü", "a", None, "c")]
    assert [run.status for run in fired] == ["queued", "queued", "queued", "waiting", "waiting"]
    assert [stack.fire("pair", org=org).status for org in ("a", None)] == ["skipped", "skipped"]
    stack.drain()
    assert turns == ["a", "b#lane-ü", "a", "b#lane-ü", None, None, "c", "c"]
    assert stack.status("pair", run=NOON, org="c").run == fired[4].run
    assert stack.status("pair", org="b#lane-ü").run == fired[1].run
    assert code(stack.status, "pair", run=fired[0].run, org="c") == "UNKNOWN_RUN"


@pytest.mark.parametrize(("first", "second"), [("a", None), (None, "a")])
def test_of_two_that_race_one_waits(stack, deploy, first, second):
    turns = deploy()
    stack.run_to_end("pair", org="earlier")
    stack.faults.run_before(lambda: stack.fire("pair", org=second), operation="TransactWriteItems")
    stack.fire("pair", org=first)
    stack.drain()
    assert turns[2:] == [second, second, first, first]


def test_a_paused_organisation_holds_up_the_run_for_all_and_nobody_else(stack, deploy):
    turns = deploy()
    stack.fire("pair", org="a")
    stack.pause("pair", org="a")
    stack.fire("pair")
    assert stack.run_to_end("pair", org="b").status == "completed"
    stack.resume("pair", org="a")
    stack.drain()
    assert turns == ["a", "b", "b", "a", None, None]


def test_only_a_run_that_may_have_met_the_same_rows_stands_in_the_way_of_a_resume(stack, deploy):
    deploy(max_turns=1)
    stopped = stack.fire("pair", org="a")
    deploy()
    stack.run_to_end("pair", org="b")
    stack.fire("pair")
    assert code(stack.resume, "pair", run=stopped.run) == "NEEDS_FORCE"
    assert code(stack.resume, "pair", run=stopped.run, force=True) == "WOULD_OVERLAP"
    stack.drain()
    deploy(max_turns=1)
    stack.fire("pair", org="c")
    stack.fire("pair", org="d")
    assert stack.resume("pair", org="c").status == "queued"


def test_lanes_that_are_resumed_as_the_run_for_all_starts_wait_for_it(stack):
    stack.fill("invoices", [{"number": number} for number in range(2)])
    order = []

    @stack.define
    def work(data, ctx):
        if ctx.job.org is None:
            order.append("all")
            return ctx.job.position or ctx.job.next("end", delay=60)
        if order and order.count("all") < 2:
            raise FailTurn("It ran beside the run for all.")
        return ctx.job.each("invoices", None, lambda row: None, lanes=2).done

    run = stack.fire("work", org="a")
    stack.cancel("work", org="a")
    stack.faults.run_before(lambda: stack.fire("work"), operation="TransactWriteItems")
    assert stack.resume("work", run=run.run, force=True).behind
    stack.settle()
    assert {(one.status, one.setbacks, one.attempt) for one in stack.runs()} == {("completed", 0, 0)}


def test_overlap_key_says_which_runs_collide(stack, deploy):
    deploy(overlap_key=lambda params, org: params["region"])
    fired = [stack.fire("pair", NOON, data={"region": region}) for region in ("eu", "us", "us")]
    assert [run.status for run in fired] == ["queued"] * 3
    assert len(stack.runs()) == 2
    assert stack.fire("pair", org="a", data={"region": "eu"}).status == "waiting"
    assert code(stack.run_now, "pair") == "BAD_OVERLAP_KEY"


def test_the_key_and_the_lock_of_an_earlier_release_are_honoured(stack, deploy):
    turns = deploy()
    stack.fire("pair", NOON)
    dynamodb, runs = stack.client("dynamodb"), stack.table_name("RunsTable")
    # That release kept an organisation's run under its time alone, and under the job's one lock.
    dynamodb.update_item(
        TableName=runs,
        Key={"job": {"S": "pair"}, "run": {"S": NOON}},
        UpdateExpression="SET org = :org REMOVE began_at, gated, #scope",
        ExpressionAttributeNames={"#scope": "scope"},
        ExpressionAttributeValues={":org": {"S": "a"}},
    )
    lock = {"pk": "lock", "sk": "pair", "job": "pair", "claim": "old", "holder": NOON}
    dynamodb.put_item(TableName=stack.table_name("LogTable"), Item={name: {"S": text} for name, text in lock.items()})
    assert stack.fire("pair", NOON, org="a").run == NOON
    assert stack.fire("pair", org="a").status == "skipped"
    assert stack.fire("pair", NOON).status == stack.fire("pair", NOON).status == "waiting"
    stack.drain()
    assert turns == [None, "a", None, None]
    assert stack.status("pair", run=NOON, org="a").run == NOON


def test_a_tenants_run_costs_the_same_among_many_and_writes_no_shared_item(stack):
    stack.define(lambda data, ctx: [ctx.job.org, ctx.job.previous and ctx.job.previous.result[0]], name="digest")

    def cost(org):
        stack.calls.clear()
        assert stack.fire("digest", org=org).result[1] in (None, org)
        assert '"pk": {"S": "lock"}, "sk": {"S": "digest"}, "format"' not in json.dumps([c.params for c in stack.calls])
        return len(stack.calls)

    stack.fire("digest", org="a")
    alone = cost("a")
    for number in range(21):
        stack.fire("digest", org=f"tenant-{number}")
    assert cost("a") == alone
    assert stack.status("digest", org="a").result == ["a", "a"]
