"""`jobs` and `unsettled` make no call for an idle job, and still show all that reading each job would."""

from datetime import UTC, datetime, timedelta

import pytest

from eachturn import Cron, Every, job

YEARLY = job(schedule=Cron("0 2 1 12 *", enabled=True))


def sweep_for_a_while(stack):
    """Long enough for the sweep to summarise each job, and for one missed-firing scan."""
    for _ in range(2):
        stack.sweep()
        stack.advance(timedelta(minutes=16))
    stack.sweep()


def listed(stack):
    """Every job's overview, by name. It must equal what is found for each job alone, which uses no summary."""
    together = {one.job: one for one in stack.client.overview().jobs}
    assert together == {name: stack.client.overview(job=name).jobs[0] for name in together}
    assert stack.client.unsettled() == stack.client.unsettled(list(together))
    return together


def needs(stack):
    return [need.code for need in listed(stack)["dues"].needs]


@pytest.fixture
def idle(club, stack):
    """Two jobs that have run, and that the sweep has summarised."""
    club.join("ana", org="north")
    club.run(lambda *_: None, name="digest", declare=YEARLY)
    club.run(club.mail, declare=YEARLY)
    sweep_for_a_while(stack)


def calls(cli, command):
    assert cli(command).exit_code == 0
    return len(cli.calls)


@pytest.mark.usefixtures("idle")
def test_more_idle_jobs_cost_no_more_calls(club, stack, cli):
    for_two = calls(cli, "jobs"), calls(cli, "unsettled")
    for number in range(18):
        club.run(lambda *_: None, name=f"job_{number}", declare=YEARLY)
    sweep_for_a_while(stack)

    assert (calls(cli, "jobs"), calls(cli, "unsettled")) == for_two
    assert 0 < max(for_two) <= 15
    shown = [(one.recent, one.last.done, one.schedules[0].expression) for one in listed(stack).values()]
    assert shown == [(("completed",), 1, "cron(0 2 1 12 ? *)")] * 20
    assert [one.last.status for one in stack.invoke({"action": "jobs"}).jobs] == ["completed"] * 20


@pytest.mark.usefixtures("idle")
@pytest.mark.parametrize("org", [None, "north"])
def test_each_new_run_is_listed_before_any_sweep(stack, org):
    for earlier in (1, 2):
        stack.run_now("dues", org=org, at=(datetime.now(UTC) + timedelta(minutes=1)).isoformat())
        assert listed(stack)["dues"].recent == ("queued", *["completed"] * earlier)
        stack.settle()
        assert listed(stack)["dues"].recent == ("completed",) * (earlier + 1)
        sweep_for_a_while(stack)


@pytest.mark.usefixtures("idle")
def test_a_run_that_the_index_does_not_list_yet_is_found_by_its_lock(stack):
    run = stack.run_to_end("dues")
    key = {"job": {"S": "dues"}, "run": {"S": run.run}}
    stack.client("dynamodb").update_item(
        TableName=stack.table_name("RunsTable"), Key=key, UpdateExpression="REMOVE watch, watch_at"
    )

    assert listed(stack)["dues"].last.run == run.run


@pytest.mark.usefixtures("idle")
@pytest.mark.parametrize("how", ["run", "live try"])
def test_a_doubt_is_listed_until_it_is_settled(stack, cli, how):
    stack.faults.lose_answer(service="sesv2")
    stack.run_to_end("dues") if how == "run" else stack.try_job("dues", live=True)

    assert "UNSETTLED" in needs(stack)
    assert cli("unsettled").exit_code == 1
    sweep_for_a_while(stack)
    assert "UNSETTLED" in needs(stack)

    (doubt,) = stack.client.unsettled()
    stack.client.settle("dues", key=doubt.key, happened=True)
    assert "UNSETTLED" not in needs(stack)


@pytest.mark.usefixtures("idle")
def test_a_sweep_during_a_live_try_does_not_take_its_job_for_idle(stack):
    stack.faults.run_before(stack.sweep, service="sesv2")
    stack.faults.lose_answer(service="sesv2")
    stack.try_job("dues", live=True)

    assert needs(stack) == ["UNSETTLED"]


@pytest.mark.usefixtures("idle")
def test_a_row_that_a_live_try_left_unfinished_is_listed_after_the_sweep(club, stack):
    def charge_and_fail(ctx, member):
        club.charge(ctx, member)
        raise ValueError

    club.define(charge_and_fail)
    stack.try_job("dues", live=True)
    sweep_for_a_while(stack)

    assert needs(stack) == ["UNSETTLED"]


@pytest.mark.usefixtures("idle")
def test_a_sweep_that_cannot_store_a_summary_leaves_its_job_to_be_read(stack):
    for _ in range(2):
        sweep_for_a_while(stack)
        stack.run_to_end("dues", org="north")
    stack.advance(timedelta(minutes=2))
    stack.faults.refuse(code="AccessDeniedException", operation="PutItem", table="LogTable")

    assert stack.sweep().errors == 0
    assert len(listed(stack)["dues"].recent) == 3


def test_a_run_that_dynamodb_has_deleted_leaves_the_list(club, stack, monkeypatch):
    monkeypatch.setenv("EACHTURN_KEEP_RUNS_DAYS", "100")
    club.define(name="digest")
    run = club.run()
    sweep_for_a_while(stack)
    stack.advance(timedelta(days=101))
    key = {"job": {"S": "dues"}, "run": {"S": run.run}}
    stack.client("dynamodb").delete_item(TableName=stack.table_name("RunsTable"), Key=key)

    assert listed(stack)["dues"].recent == ()


@pytest.mark.usefixtures("idle")
def test_a_schedule_is_listed_as_it_is_now_and_not_as_it_was_copied(stack):
    schedules = stack.client.schedules
    schedules.put("digest", Every(hours=7, name="often"))
    sweep_for_a_while(stack)
    assert [one for job in listed(stack).values() for one in job.schedules] == schedules.list()

    schedules.put("digest", Cron("0 5 * * *", tz="Asia/Tokyo", name="often"))
    schedules.pause("dues")
    assert [one for job in listed(stack).values() for one in job.schedules] == schedules.list()
