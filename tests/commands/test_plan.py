"""`plan`: a whole dry run, which no real run ever notices."""

import itertools
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import boto3
import pytest
from helpers.plans import charge, email, planned, totals

from eachturn import BadEvent, Client, Cron, IterableJob, Limits, job
from eachturn.enumerators import sequence
from eachturn.errors import Refused


@pytest.fixture
def client(stack):
    return Client("shop-production")


@pytest.fixture
def work(stack):
    """The job `work`, which charges and emails each of 6 invoices, 2 in a turn."""

    def bill(row, ctx):
        charge(ctx, int(row["amount"]))
        email(ctx, row["uid"])

    state = SimpleNamespace(act=bill, loop={"page_size": 2})
    stack.fill("invoices", [{"uid": f"i{n}", "status": "overdue", "amount": 100 * n} for n in range(1, 7)])

    def handler(data, ctx):
        ctx.job.each("invoices", {"status": "overdue"}, lambda row: state.act(row, ctx), name="all", **state.loop)

    state.deploy = lambda **options: stack.define(job(**options)(handler), name="work")
    state.deploy()
    return state


ALL = {"rows": 6, "emails": 6, "money": {"usd": 2_100}}


def test_the_event_starts_a_plan_that_compares_with_earlier_firings(stack, work):
    stack.run_to_end("work")
    stack.fill("invoices", [{"uid": "big", "status": "overdue", "amount": 1_200_000}])
    started = stack.invoke({"action": "plan", "job": "work"})
    stack.settle()
    plan = stack.invoke({"action": "plan_status", "job": "work", "plan": started["plan"]})
    assert plan["summary"] == (
        "would email 7 people (usually 6) and charge 12,021.00 USD (usually 21.00); "
        "the largest is 12,000.00, for row big"
    )
    assert (plan["last"], len(plan["largest"]), len(plan["emails"])) == (ALL, 5, 3)
    assert plan["code_version"] == stack.runs("work")[0].code_version
    assert any("went on after a made-up answer" in said for said in plan["unforeseen"])


def test_no_run_notices_a_plan(stack, work, client):
    seen = []
    work.act = lambda row, ctx: seen.append(ctx.job.previous) or email(ctx, row["uid"])
    work.deploy(notify=["completed"])
    stack.define(job(after="work")(lambda data, ctx: email(ctx, "follower")), name="follower")
    planned("work")
    stack.settle()
    assert (stack.emails, stack.notices, client.runs(), client.job_names()) == ([], [], [], [])

    going = client.plan("work")
    stack.take_turn()
    assert stack.fire("work")["status"] == "queued"
    assert [one.job for one in client.overview().jobs if "#" in one.job] == []
    stack.settle()
    assert (client.get("work").status, len(stack.emails), set(seen)) == ("completed", 7, {None})
    assert client.get_plan("work", going.plan).usual is None


@pytest.mark.parametrize("loop", [{"page_size": 2}, {"concurrency": 3}], ids=["pages", "threads"])
@pytest.mark.parametrize("at", [1, 4])
def test_a_killed_plan_counts_each_act_once(stack, work, loop, at):
    met, times, places = [], set(), itertools.count(1)

    @stack.define
    def killed(data, ctx):
        def one(row):
            charge(ctx, int(row["amount"]))
            email(ctx, "desk", key="desk")
            met.append(row)
            if next(places) == at:
                stack.kill()

        charge(ctx, 7)
        times.add(ctx.sdk.now())
        ctx.job.each("invoices", {"status": "overdue"}, one, **loop)

    plan = planned("killed")
    assert (plan.error, plan.warnings, len(met) > 6, len(times)) == (None, (), True, 1)
    assert totals(plan) == {"rows": 6, "emails": 1, "money": {"usd": 2_107}}
    assert stack.notices == []


def test_a_key_that_was_noted_just_before_a_kill_still_counts(stack, work):
    armed = []

    def act(row, ctx):
        email(ctx, "desk", key="desk")
        if not armed:
            armed.append(stack.faults.kill_before(operation="PutItem", where=lambda call: "run" in call.params["Item"]))

    work.act, work.loop = act, {}
    assert totals(planned("work")) == {"rows": 6, "emails": 1, "money": {}}


SHARED = {
    "key": lambda ctx, name: email(ctx, name, key=name),
    "block": lambda ctx, name: ctx.sdk.with_idempotency(name, lambda: charge(ctx).id),
    "idempotency_key": lambda ctx, name: charge(ctx, key=name),
}


@pytest.mark.parametrize("once", SHARED.values(), ids=SHARED)
def test_a_key_holds_over_a_plans_turns_and_from_a_run_but_never_from_a_plan(stack, work, once):
    work.act = lambda row, ctx: once(ctx, f"vendor{int(row['amount']) % 200}")
    first = planned("work")
    assert totals(first) == totals(planned("work")) == stack.run_to_end("work").usage
    assert first.totals.emails + first.totals["usd"] // 500 == 2
    assert totals(planned("work")) == {"rows": 6, "emails": 0, "money": {}}


@pytest.mark.parametrize("overlap", ["skip", "allow"])
def test_a_plan_heeds_a_runs_guards_and_leaves_none(stack, work, client, overlap):
    def act(row, ctx):
        charge(ctx)
        if row["uid"] == "i1":
            charge(ctx, 5_000)

    work.act = act
    work.deploy(overlap=overlap, limits=Limits(money_per_row={"usd": 1_000}))
    plan = planned("work")
    assert ([one.code for one in plan.failures], plan.is_clear) == (["ROW_OVER_LIMIT"], False)
    assert client.unsettled() == []
    assert [one["code"] for one in stack.run_to_end("work").failures] == ["ROW_OVER_LIMIT"]
    plan = planned("work")
    assert ([one.code for one in plan.failures], plan.totals.money) == (["ROW_UNFINISHED"], {"usd": 2_500})


def test_a_plan_follows_next_without_waiting_and_starts_no_job(stack, work):
    @stack.define
    def days(data, ctx):
        day = ctx.job.position or 0
        ctx.job.each_in(
            lambda cursor: sequence(["a", "b"], cursor=cursor),
            lambda name: email(ctx, f"{name}{day}"),
            name=f"day{day}",
            rate=0.001,
        )
        email(ctx, f"desk{day}")
        return ctx.job.next(day + 1, delay=86_400) if day < 2 else ctx.job.start("work").run

    began = datetime.now(UTC)
    plan = planned("days")
    assert totals(plan) == {"rows": 6, "emails": 9, "money": {}}
    assert datetime.now(UTC) - began < timedelta(minutes=1)
    assert (stack.runs("work"), plan.unforeseen[0][:26]) == ([], "The job starts other jobs.")


def test_an_iterable_job_is_planned_in_a_record_that_does_not_grow(stack):
    @stack.define
    class Many(IterableJob):
        def build_enumerator(self, params, *, cursor):
            return sequence(range(params["rows"]), cursor=cursor)

        def each_iteration(self, item, params):
            email(self.ctx, f"n{item}")

    sizes = []
    for rows in (100, 1_100):
        plan = planned("many", {"rows": rows})
        assert totals(plan) == {"rows": rows, "emails": rows, "money": {}}
        (record,) = (one for one in stack.runs(f"{plan.job}#plans") if one.run == plan.plan)
        sizes.append((len(json.dumps(record, default=str)), record.turns))
    assert abs(sizes[1][0] - sizes[0][0]) < 100
    assert sizes[1][1] == 2


def test_a_plan_stops_at_a_call_that_it_cannot_hold_back_and_tells_nobody(stack, work):
    work.act = lambda row, ctx: boto3.client("s3").create_bucket(Bucket="made-by-a-plan")
    plan = planned("work")
    stack.sweep()
    assert (plan.status, plan.error.code, stack.notices) == ("stopped", "JOB_NOT_DRY", [])
    assert [(one.notices, one.watch) for one in stack.runs("work#plans")] == [([], "plan")]
    assert "made-by-a-plan" not in str(boto3.client("s3").list_buckets())


def test_a_plan_can_be_cancelled_and_never_carried_on_for_real(stack, work, client):
    work.act = lambda row, ctx: 1 / 0
    plan = client.plan("work")
    stack.take_turn()
    client.cancel("work", plan.plan)
    stack.settle()
    plan = client.get_plan("work", plan.plan)
    assert (plan.status, plan.totals.rows, plan.is_clear) == ("cancelled", 2, False)
    for action in (stack.resume, stack.retry_failed, stack.pause):
        with pytest.raises(BadEvent, match="is a plan"):
            action("work", run=planned("work").plan)


def test_a_plan_takes_the_schedules_parameters_if_they_agree(stack):
    @dataclass
    class Days:
        days: int = 1

    def deploy(*days):
        schedules = [Cron(f"0 {n} * * *", params={"days": one}) for n, one in enumerate(days)]
        stack.define(job(params=Days, schedule=schedules)(lambda data, ctx: email(ctx, data.days)), name="days")

    deploy(7, 7)
    assert (planned("days").emails[0].subject, planned("days", Days(3)).emails[0].subject) == ("For 7", "For 3")
    deploy(7, 8)
    plan = planned("days")
    assert (plan.emails[0].subject, "different parameters" in plan.warnings[0]) == ("For 1", True)


@pytest.mark.parametrize("term", ["i6", "I1@example.com"])
def test_forget_erases_a_person_from_a_plan(stack, work, client, term):
    stack.fill("invoices", [{"uid": "i1", "status": "overdue", "amount": 900}])
    work.act = lambda row, ctx: (
        charge(ctx, int(row["amount"])) and row["uid"] in ("i1", "i6") and email(ctx, row["uid"])
    )
    plan, name = planned("work"), term[:2].lower()
    assert name in [one.row for one in plan.emails]
    assert client.forget(term).kept == ()
    after = client.get_plan("work", plan.plan)
    assert (len(after.emails), after.totals) == (1, plan.totals)
    assert name not in [one.row for one in (*after.emails, *after.largest)]


@pytest.mark.parametrize("term", ["i1", "boss@example.com"])
def test_forget_erases_a_blocks_result_from_a_plan_once_that_has_ended(stack, work, client, term):
    work.act = lambda row, ctx: ctx.sdk.with_idempotency("shared", lambda: {"told": "boss@example.com"})
    client.plan("work")
    stack.take_turn()
    assert "Let it end" in " ".join(client.forget(term).kept)
    stack.settle()
    assert client.forget(term).kept == ()
    items = stack.client("dynamodb").scan(TableName=stack.table_name("LogTable"))["Items"]
    assert [item for item in items if item["pk"]["S"].startswith("part#")] == []


def test_a_plan_is_kept_for_30_days_and_from_other_organisations(stack, work, client):
    plan = planned("work", org="acme")
    assert client.get_plan("work", plan.plan, org="acme").org == "acme"
    with pytest.raises(Refused, match="has no plan"):
        client.get_plan("work", plan.plan, org="other")
    stack.advance(timedelta(days=30, seconds=1))
    with pytest.raises(Refused, match="kept for 30 days"):
        client.get_plan("work", plan.plan)


def test_a_plan_counts_what_the_days_runs_have_used_and_uses_none_of_it(stack, work):
    work.deploy(limits=Limits(emails=10, per="day"))
    assert planned("work").is_clear
    assert stack.run_to_end("work").status == "completed"
    (passed,) = planned("work").limits_passed
    assert (
        passed == "12 emails, with the 6 emails that other runs have used, is past the limit of 10 emails for one day."
    )


def test_the_command_fails_a_pipeline_whose_plan_passes_a_limit(stack, work, cli):
    work.deploy(limits=Limits(emails=6), canary=1)
    done = cli("plan", "work")
    assert done.exit_code == 0
    assert "work would email 6 people and charge 21.00 USD; the largest is 6.00, for row i6." in done.stdout
    assert "Planning work: 2 rows so far" in done.stderr

    work.deploy(limits=Limits(emails=5))
    done = cli("plan", "work", "--json")
    answer = json.loads(done.stdout)
    assert (done.exit_code, answer["totals"], stack.notices) == (1, ALL, [])
    assert answer["limits_passed"] == ["6 emails is past the limit of 5 emails for one run."]
    assert answer["limits_passed"][0] in cli("plan", "work", "--show", answer["plan"]).stdout
    assert cli("plan", "work", "--no-watch").exit_code == 5

    stack.define(lambda data, ctx: 1 / 0, name="broken")
    done = cli("plan", "broken")
    assert (done.exit_code, "The plan did not finish. ZeroDivisionError" in done.stdout) == (1, True)


def test_a_planned_bill_reads_the_log_once_and_does_not_read_its_row_for_the_update(stack, work):
    def reads():
        before = len(stack.calls)
        assert planned("work").totals.rows == 6
        return sum(call.operation in ("GetItem", "BatchGetItem") for call in stack.calls[before:])

    def bill(row, ctx):
        charge(ctx, int(row["amount"]))
        ctx.sdk.update("invoices", row, {"status": "paid"})

    work.act = lambda row, ctx: None
    idle = reads()
    work.act = bill
    # The other read is the one that a run makes too, to see that the row is still in the filter.
    assert reads() - idle == 2 * 6
