"""Starts, followers and backfills in the cases where work could be silently dropped, or done again."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

import pydantic
import pytest

from eachturn import Cron, InvalidParams, IterableJob, Refused, job
from eachturn.enumerators import sequence


@dataclass
class Days:
    days: float = 1


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def seen(stack, broken):
    """Deploys `bill`, over three rows. Returns the organisation, parameter and row of each that it handles."""
    seen = []

    @stack.define
    @job(params=Days)
    def bill(params, ctx):
        def handle(uid):
            assert uid not in broken
            seen.append((ctx.job.org, params.days, uid))
            ctx.job.count("cents", 100)

        ctx.job.each_in(lambda at: sequence(["a", "b", "c"], cursor=at), handle, key=str)

    return seen


@pytest.fixture
def report(stack, seen):
    @stack.define
    @job(after="bill")
    def report(data, ctx):
        return [ctx.job.after.done, ctx.job.after.failed, ctx.job.after.counts]

    return lambda: [run.result for run in stack.runs("report")]


def test_an_empty_choice_of_rows_is_refused_and_never_means_all(stack, seen, broken):
    with pytest.raises(Refused, match="leave it out to mean all"):
        stack.client.start("bill", rows=[])
    broken.update("abc")
    run = stack.client.wait(stack.client.start("bill"))
    broken.clear()
    for change in (stack.client.retry_failed, stack.client.dismiss):
        for empty in ({"rows": []}, {"codes": ()}):
            with pytest.raises(Refused, match="leave it out to mean all"):
                change(run, **empty)
    stack.settle()
    assert (seen, stack.client.get(run).dismissed) == ([], 0)


def test_a_start_above_a_loop_is_made_once_though_each_turn_computes_other_parameters(stack, seen):
    turns = []

    @stack.define
    def close(data, ctx):
        turns.append(None)
        ctx.job.start("bill", Days(len(turns)))
        ctx.job.each_in(lambda at: sequence(range(3), cursor=at), lambda n: None, page_size=1)
        ctx.job.start("bill", Days(99))

    run = stack.run_to_end("close")
    stack.settle()
    assert len(turns) == 3
    assert sorted({days for _, days, _ in seen}) == [1, 99]
    assert (len(seen), run.status) == (len(set(seen)), "completed")


def test_a_start_in_the_last_hook_is_not_taken_for_the_one_in_the_first(stack, seen):
    @stack.define
    class Close(IterableJob):
        def on_start(self):
            self.ctx.job.start("bill", Days(1))

        def build_enumerator(self, *, cursor):
            return sequence(range(3), cursor=cursor)

        def each_iteration(self, n):
            stack.advance(200 * (n == 0) or 50)

        def on_complete(self):
            self.ctx.job.start("bill", Days(2))

    job(timeout=300, row_timeout=250)(Close)
    assert stack.run_to_end("close").turns > 1
    stack.settle()
    assert sorted({days for _, days, _ in seen}) == [1, 2]


def test_a_follower_has_the_totals_of_the_whole_firing_after_a_retry(stack, broken, report):
    broken.add("b")
    run = stack.client.wait(stack.client.start("bill"))
    broken.clear()
    stack.client.retry_failed(run)
    stack.settle()
    assert report() == [[3, 0, {"cents": 300}]]


@pytest.mark.parametrize("last", ["dismiss", "retry"])
def test_the_owner_hears_that_a_follower_waits_and_it_starts_when_no_failure_is_open(stack, broken, report, last):
    broken.update("bc")
    run = stack.client.wait(stack.client.start("bill"))
    stack.client.dismiss(run, rows=["b"])
    stack.run_until(timedelta(minutes=10))
    (notice,) = stack.notices
    assert "holds up other jobs" in notice.subject
    assert "report will start only once" in notice.text
    assert report() == []
    broken.clear()
    stack.client.dismiss(run) if last == "dismiss" else stack.client.retry_failed(run)
    stack.settle()
    assert report() == ([[1, 2, {"cents": 100}]] if last == "dismiss" else [[2, 1, {"cents": 200}]])


def test_a_circle_through_a_start_and_a_follower_ends(stack, seen):
    stack.define(job(after="bill")(lambda data, ctx: ctx.job.start("bill", Days(2)) and None), name="report")
    stack.client.start("bill")
    for _ in range(12):
        stack.take_turn()
    assert (len(stack.runs("bill")), len(stack.runs("report"))) == (2, 1)


def test_a_backfill_repeats_no_week_after_its_schedule_has_moved(stack, seen):
    client = stack.client
    client.schedules.put("bill", Cron("0 9 * * TUE", tz="Europe/London"), org="zed")
    stack.run_until(timedelta(days=14))
    client.schedules.put("bill", Cron("0 9 * * WED", tz="Europe/Paris"), org="zed")
    plan = client.backfill("bill", date(2026, 12, 28), org="zed")
    stack.settle()
    assert [(one.time.day, one.missing, one.status) for one in plan.firings] == [
        (30, True, None),
        (6, False, "completed"),
        (13, False, "completed"),
    ]
    assert len(seen) == 9


def test_another_schedules_run_does_not_stand_for_a_missed_firing(stack, seen):
    client = stack.client
    client.schedules.put("bill", Cron("0 9 * * TUE"), org="zed")
    stack.run_until(timedelta(days=4))
    client.schedules.put("bill", Cron("0 9 * * WED", name="midweek"), org="zed")
    (firing,) = client.backfill("bill", date(2027, 1, 4), org="zed", schedule="midweek", dry_run=True).firings
    assert firing.missing


def test_a_backfill_takes_a_run_that_was_started_for_that_time_as_its_firing(stack, seen):
    stack.client.wait(stack.client.start("bill", at=datetime(2027, 1, 1, 2, tzinfo=UTC)))
    plan = stack.client.backfill("bill", date(2027, 1, 1), date(2027, 1, 2), schedule=Cron("0 2 * * *"))
    assert [one.missing for one in plan.firings] == [False, True]


def test_under_one_overlap_key_one_organisations_run_skips_nobody_elses(stack):
    stack.define(job(overlap_key=lambda params, org: "eu")(lambda data, ctx: None), name="regional")
    stack.client.start("regional", org="acme")
    stack.fire("regional")
    stack.client.start("regional", org="zed")
    stack.settle()
    assert [run.status for run in stack.runs("regional")] == ["completed"] * 3


def test_a_keyed_start_waits_for_a_run_with_other_parameters_and_is_skipped_by_its_twin(stack, seen):
    runs = [stack.client.start("bill", Days(days), org="acme", key=f"k{n}") for n, days in enumerate([1, 2, 1])]
    stack.settle()
    assert [stack.client.get(run).status for run in runs] == ["completed", "completed", "skipped"]


def test_a_key_that_another_organisation_has_used_does_not_name_it(stack, seen):
    stack.client.start("bill", org="acme", key="invoice-1")
    with pytest.raises(Refused, match="not this organisation's") as refused:
        stack.client.start("bill", org="zed", key="invoice-1")
    assert "acme" not in f"{refused.value} {refused.value.choices}"


def test_a_schedule_that_would_meet_another_with_other_parameters_is_refused(stack, seen):
    schedules = stack.client.schedules
    schedules.put("bill", Cron("0 9 * * MON", params=Days(7)), org="zed")
    with pytest.raises(Refused, match="2027-02-01 09:00 UTC with 'default'"):
        schedules.put("bill", Cron("0 9 1 * *", params=Days(30), name="monthly"), org="zed")
    schedules.put("bill", Cron("0 9 1 * *", params=Days(30)), org="acme")
    schedules.put("bill", Cron("0 9 1 * *", params=Days(30)), org="zed")
    assert len(schedules.list("bill")) == 2


class Model(pydantic.BaseModel):
    since: datetime | None = None
    token: pydantic.SecretStr | None = None
    dry_run: bool = pydantic.Field(False, exclude=True)
    share: float = 0


@pytest.mark.parametrize("given", [{"since": "20261101"}, Model(token="x"), Model(dry_run=True), Days(float("nan"))])
def test_parameters_that_would_not_arrive_as_given_are_refused(stack, seen, given):
    stack.define(job(params=Model)(lambda params, ctx: None), name="typed")
    with pytest.raises(InvalidParams, match=r"bare digits|would not arrive|Out of range float"):
        stack.client.start("bill" if isinstance(given, Days) else "typed", given)
    assert stack.client.wait(stack.client.start("typed", Model(share=0.5))).status == "completed"
