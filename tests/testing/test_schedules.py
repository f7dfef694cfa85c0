"""`Cron`, `Every` and `stack.run_until`."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import hypothesis
import pytest
from hypothesis import strategies as st

from eachturn import App, Cron, Every, SetupError, job
from eachturn._model.firings import firings
from eachturn.testing import Stack
from invoicing import fill

RELEASED = Path(__file__).parents[1] / "data/released_sample.yaml"
LONDON = ZoneInfo("Europe/London")


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("0 2 1 * *", "0 2 1 * ? *"),
        ("*/15 9-17 * * 1-5", "0/15 9-17 ? * MON-FRI *"),
        ("0 9 * * 0", "0 9 ? * SUN *"),
        ("0 9 * * 6,7", "0 9 ? * SUN,SAT *"),
        ("0 9 * * 1-7", "0 9 * * ? *"),
        ("0 9 * * */2", "0 9 ? * SUN,TUE,THU,SAT *"),
        ("0 22-1 * jan-mar fri-mon", "0 0,1,22,23 ? 1-3 SUN,MON,FRI,SAT *"),
        ("0 9 * * sat-tue/2", "0 9 ? * MON,SAT *"),
        ("10-30/10 9 */2 * *", "10,20,30 9 1/2 * ? *"),
        ("0 9 * * 5L", "0 9 ? * 6L *"),
        ("0 9 * * 1#2", "0 9 ? * 2#2 *"),
        ("0 9 LW * *", "0 9 LW * ? *"),
        ("@weekly", "0 0 ? * SUN *"),
        ("0 9 ? * 2 *", "0 9 ? * MON *"),
        ("cron(0 9 ? * 6L 2030)", "0 9 ? * 6L 2030"),
    ],
)
def test_a_cron_means_to_scheduler_what_it_meant_to_its_author(given, sent):
    assert Cron(given).aws_expression == f"cron({sent})"


def cron_field(least, most, *special):
    value, step = st.integers(least, most), st.integers(1, most - least)
    part = st.one_of(
        value.map(str),
        st.builds("{}-{}".format, value, value),
        st.builds("{}/{}".format, value | st.just("*"), step),
        st.builds("{}-{}/{}".format, value, value, step),
    )
    return st.one_of(st.just("*"), st.lists(part, min_size=1, max_size=2).map(",".join), *special)


DAYS = cron_field(1, 31, st.from_regex(r"LW?|L-[1-3]?[0-9]|[1-3]?[0-9]W", fullmatch=True)).map("{} {{}} ?".format)
WEEKDAYS = cron_field(1, 7, st.from_regex(r"[1-7]?L|[1-7]#[1-5]", fullmatch=True)).map("? {{}} {}".format)


@hypothesis.settings(max_examples=300, deadline=None, derandomize=True, database=None)
@hypothesis.given(cron_field(0, 59), cron_field(0, 23), DAYS | WEEKDAYS, cron_field(1, 12), cron_field(1970, 2199))
def test_whatever_cron_accepts_has_firings_that_can_be_worked_out(minute, hour, days, month, year):
    try:
        schedule = Cron(f"{minute} {hour} {days.format(month)} {year}")
    except SetupError:
        hypothesis.reject()
    now = datetime(2027, 1, 4, tzinfo=UTC)
    first = next(firings(schedule.aws_expression, "Europe/London", after=now), None)
    assert first is None or first > now


def test_a_step_in_the_year_is_counted_from_its_first_year(stack):
    stack.define(lambda data, ctx: None, name="audit")
    made = stack.client.schedules.put("audit", Cron("0 9 1 3 ? 2024/2"))
    assert made.next_at == datetime(2028, 3, 1, 9, tzinfo=UTC)


def test_an_interval_keeps_to_the_clock_where_it_can():
    intervals = Every(minutes=15), Every(hours=1), Every(hours=6), Every(days=1), Every(hours=1, minutes=30)
    sent = ["cron(0/15 * * * ? *)", "cron(0 * * * ? *)", "cron(0 0/6 * * ? *)", "cron(0 0 * * ? *)", "rate(90 minutes)"]
    assert [every.aws_expression for every in intervals] == sent


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Cron("0 9 1 * MON"), "both a day of the month and a weekday"),
        (lambda: Cron("0 0 9 * * ?"), "no field for seconds"),
        (lambda: Cron("0 9 ? * 1-5 *"), "Sunday to Thursday"),
        (lambda: Cron("0 9 ? * 0 *"), "weekday has '0'"),
        (lambda: Cron("0 9 30 2 *"), "never fire"),
        (lambda: Cron("0 24 * * *"), "hour has '24'"),
        (lambda: Cron("*/90 * * * *"), "use Every"),
        (lambda: Cron("0 9 * * 1#1,1#3"), "one weekday with #"),
        (lambda: Cron("@reboot"), "Give five fields"),
        (lambda: Cron("@daily", tz="Europe/Londn"), "Did you mean Europe/London"),
        (lambda: Cron("@daily", enabled="production"), "a list of stages"),
        (lambda: Cron("@daily", params=dict), "Their class goes in @job"),
        (lambda: Every(), "a minute or more"),
        (lambda: Every(minutes=0.5), "whole number"),
    ],
)
def test_what_scheduler_cannot_do_is_refused_by_cause(make, cause):
    with pytest.raises(SetupError, match=cause):
        make()


def test_declaring_a_schedule_imports_no_library():
    script = "import sys; from eachturn import Cron; Cron('@daily', tz='Asia/Tokyo'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "eachturn._model.cron" in loaded
    assert not {"aws_croniter", "dateutil", "boto3"} & set(loaded)


def recording(stack, **declared):
    """Defines the job `note`, and returns the list to which it adds each run's time and parameters."""
    seen = []
    stack.deploy_app(App())
    stack.define(job(**declared)(lambda params, ctx: seen.append((ctx.job.window_start, params))), name="note")
    return seen


@pytest.mark.stack(now=datetime(2027, 3, 26, 12, tzinfo=UTC))
def test_a_time_in_the_spring_gap_is_skipped_and_one_that_autumn_repeats_fires_once(stack):
    seen = recording(stack, schedule=Cron("30 1 27-31 3,10 *", tz="Europe/London", enabled=True))
    stack.run_until("2027-03-29T12:00:00Z")
    stack.advance(datetime(2027, 10, 30, 12, tzinfo=UTC) - stack.now)
    stack.run_until(datetime(2027, 11, 1, tzinfo=LONDON))
    assert [f"{time:%m-%d %H:%M}" for time, _ in seen] == ["03-27 01:30", "03-29 00:30", "10-31 00:30"]
    assert timedelta(0) <= stack.now - datetime(2027, 11, 1, tzinfo=UTC) < timedelta(seconds=30)


@pytest.mark.parametrize(
    ("enabled", "runs"), [({}, 0), ({"enabled": ["production"]}, 0), ({"enabled": ["staging", "production"]}, 2)]
)
@pytest.mark.stack(parameters={"Stage": "staging"})
def test_a_schedule_is_off_until_it_is_enabled_for_the_stacks_stage(stack, enabled, runs):
    seen = recording(stack, schedule=Cron("@daily", **enabled))
    stack.run_until(timedelta(days=2))
    assert len(seen) == runs


def test_each_schedule_brings_its_parameters_and_two_that_meet_with_the_same_make_one_run(stack):
    @dataclass
    class Params:
        since: date | None = None

    weekly = Cron("1 7 * * WED", params=Params(date(2027, 1, 1)), enabled=True)
    daily = [Cron(expression, enabled=True) for expression in ("0 7 * * *", "0 7 6 * *")]
    seen = recording(stack, schedule=[*daily, weekly], params=Params)
    for _ in range(2):
        stack.run_until("2027-01-06T07:00:00Z")
    stack.run_until("2027-01-06T08:00:00Z")
    assert [(time.day, params.since) for time, params in seen] == [(5, None), (6, None), (6, date(2027, 1, 1))]


def test_a_rate_fires_when_it_is_made_unless_the_client_made_it(stack):
    seen = recording(stack, schedule=Every(minutes=90, enabled=True))
    stack.client.schedules.put("note", Every(minutes=100, params={"mine": True}), org="acme")
    stack.run_until(timedelta(minutes=110))
    assert [(f"{time:%H:%M}", bool(data)) for time, data in seen] == [
        ("09:00", False),
        ("10:30", False),
        ("10:40", True),
    ]


def test_a_paused_schedule_stays_paused_and_a_later_run_is_not_hurried(stack):
    seen = recording(stack, schedule=Cron("@daily", enabled=True))
    stack.client.schedules.pause("note")
    stack.client.start("note", at=stack.now + timedelta(days=3))
    stack.run_until(timedelta(days=2))
    assert seen == []
    stack.run_until(timedelta(days=2))
    assert len(seen) == 1


def test_a_firing_whose_invocation_dies_is_sent_again(stack):
    seen = recording(stack, schedule=Cron("@daily", enabled=True))
    stack.faults.kill_before()
    stack.run_until(timedelta(days=1))
    assert len(seen) == 1


@pytest.mark.stack(parameters={"Stage": "production"})
def test_the_samples_schedules_fire_and_their_runs_are_worked(stack):
    stack.fill("invoices", fill.invoices(2))
    stack.client.schedules.pause("bill_orders")
    stack.advance(timedelta(days=6, hours=20))
    stack.run_until("2027-01-11T10:01:00Z")
    assert [(run.job, run.status) for run in sorted(stack.runs(), key=lambda run: run.job)] == [
        ("remind_overdue", "completed"),
        ("suspend_subscriptions", "paused"),
    ]
    assert len(stack.emails) == 2


def test_a_hand_written_schedule_fires_too(tmp_path):
    (tmp_path / "template.yaml").write_text(RELEASED.read_text().replace("State: DISABLED", "State: ENABLED"))
    with Stack(tmp_path / "template.yaml") as stack:
        stack.run_until("2027-01-04T18:00:00Z")
        assert sorted(run.job for run in stack.runs()) == ["send_remittances", "suspend_subscriptions"]


@pytest.mark.parametrize(("time", "said"), [("2027-02-01T00:00", "no time zone"), ("2026-02-01T00:00Z", "forward")])
def test_a_time_that_cannot_be_reached_is_refused(stack, time, said):
    with pytest.raises(ValueError, match=said):
        stack.run_until(time)
