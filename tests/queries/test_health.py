"""Is everything all right?"""

import json
import os
from datetime import timedelta

import boto3
import pytest

from eachturn import Cron, Every, FailTurn, Hold, SetupError, job

NIGHTLY = job(schedule=Cron("0 2 * * *", enabled=True))


def sweep_for(stack, **time):
    """Time passes, the sweep runs, and no schedule fires."""
    stack.sweep()
    stack.advance(timedelta(**time))
    stack.sweep()


def needs(stack):
    return {one.job: [need.code for need in one.needs] for one in stack.client.overview().jobs}


def test_jobs_lists_every_job_with_its_schedule_and_what_needs_a_person(club, stack, cli):
    club.join("ana")
    club.decline("bo")
    club.run(declare=NIGHTLY)
    club.define(name="digest", declare=job(schedule=Cron("0 9 * * MON")))
    stack.sweep()

    listed = cli("jobs")

    assert listed.exit_code == 1
    for words in (
        "cron(0 2 * * ? *) UTC on",
        "2027-01-05 02:00 UTC",
        "partial",
        "UTC off",
        "never ran",
        "1 card declined",
    ):
        assert words in listed.stdout
    event = stack.invoke({"action": "jobs"})
    assert [(one.job, [need.code for need in one.needs]) for one in event.jobs] == list(needs(stack).items())
    assert (needs(stack), event.notes) == ({"digest": [], "dues": ["FAILED_ROWS"]}, [])

    club.send("dismiss")
    assert cli("jobs").exit_code == 0


def test_a_stopped_run_is_listed_however_many_have_come_since(club, stack):
    def fail(ctx, member):
        raise FailTurn

    club.join("ana")
    club.run(fail)
    club.define(lambda *_: None)
    for _ in range(21):
        stack.fire("dues")

    assert needs(stack) == {"dues": ["STOPPED"]}


def test_one_who_may_not_invoke_still_sees_the_jobs_that_ran(club, cli):
    club.run()
    cli.denied = {"Invoke"}
    answer = cli.json("jobs")
    assert ([one["job"] for one in answer["jobs"]], "are not listed" in answer["notes"][0]) == (["dues"], True)


@pytest.mark.parametrize("schedule", [Cron("0 2 * * *", tz="Asia/Tokyo"), Every(hours=7)], ids=["cron", "rate"])
def test_a_missed_firing_is_told_once_until_the_schedule_fires_again(club, stack, schedule):
    club.define()
    stack.client.schedules.put("dues", schedule, org="north")
    stack.sweep()
    stack.run_until(timedelta(days=1))
    sweep_for(stack, minutes=40)
    assert club.told == []

    sweep_for(stack, days=1)
    sweep_for(stack, days=1)
    assert (club.told, needs(stack)) == (["dues missed"], {"dues": ["MISSED"]})

    stack.run_until(timedelta(days=1))
    assert needs(stack) == {"dues": []}
    sweep_for(stack, days=1)
    assert club.told == ["dues missed"] * 2


@pytest.mark.parametrize(
    "edit",
    [
        {"ScheduleExpression": "cron(0 2 ? * MON/2 *)"},
        {"ScheduleExpressionTimezone": "Mars/Olympus"},
        {"Input": '{"action": "fire", "job": "dues", "org": ["north"]}'},
    ],
    ids=["expression", "zone", "input"],
)
def test_a_schedule_that_cannot_be_read_hides_no_other_s_missed_firing(club, stack, edit):
    club.define(declare=NIGHTLY)
    scheduler, group = boto3.client("scheduler"), os.environ["EACHTURN_SCHEDULE_GROUP"]
    sound = scheduler.get_schedule(GroupName=group, Name=stack.client.schedules.get("dues").id)
    fields = {name: edit.get(name, sound[name]) for name in ("ScheduleExpression", "ScheduleExpressionTimezone")}
    target = sound["Target"] | {"Input": edit.get("Input", sound["Target"]["Input"])}
    scheduler.create_schedule(
        GroupName=group, Name="dues.odd", State="ENABLED", FlexibleTimeWindow={"Mode": "OFF"}, Target=target, **fields
    )
    sweep_for(stack, days=1)

    assert (stack.errors, club.told, needs(stack)) == ([], ["dues missed"], {"dues": ["MISSED"]})


def test_two_schedules_that_fire_together_under_their_own_locks_have_missed_nothing(club, stack):
    club.define(declare=job(overlap_key=lambda params, org: params["region"]))
    for region in ("eu", "us"):
        stack.client.schedules.put("dues", Cron("0 2 * * *", params={"region": region}, name=region), org="north")
    stack.sweep()
    stack.run_until(timedelta(days=1))
    sweep_for(stack, minutes=40)

    assert (len(stack.runs("dues")), club.told) == (2, [])


def test_a_doubt_is_not_hidden_by_newer_ones_that_ses_has_confirmed(club, stack):
    club.join("ana")
    club.define(club.mail)
    for night in range(4):
        stack.faults.lose_answer(service="sesv2", where=lambda call: call.uid == "ana")
        stack.run_to_end("dues")
        club.send("dismiss")
        if night:
            stack.deliver_ses_event(stack.emails[-1])

    assert needs(stack) == {"dues": ["UNSETTLED"]}


def test_a_schedule_that_was_off_has_missed_nothing(club, stack):
    club.define(declare=NIGHTLY)
    stack.client.schedules.pause("dues")
    sweep_for(stack, days=1)
    stack.advance(timedelta(days=1))
    stack.client.schedules.resume("dues")
    sweep_for(stack, minutes=40)

    assert club.told == []


def test_a_missed_firing_that_could_not_be_told_is_told_by_the_next_sweep(club, stack):
    club.define(declare=NIGHTLY)
    stack.faults.refuse("AccessDeniedException", 403, service="sesv2")
    sweep_for(stack, days=1)
    assert club.told == []

    stack.sweep()
    assert club.told == ["dues missed"]


def test_under_an_older_template_jobs_says_that_missed_firings_go_unseen(club, stack, monkeypatch):
    monkeypatch.delenv("EACHTURN_SCHEDULE_GROUP")
    club.define(declare=NIGHTLY)
    sweep_for(stack, days=1)

    assert (club.told, "run `eachturn sync`" in stack.client.overview().notes[0]) == ([], True)


def test_a_sweep_that_may_not_list_schedules_still_beats(club, stack):
    club.define(declare=NIGHTLY)
    stack.faults.refuse(service="scheduler", code="AccessDeniedException", status=403)
    sweep_for(stack, days=1)

    assert (stack.errors, "`eachturn sync`" in stack.client.overview().notes[0]) == ([], True)


@pytest.mark.parametrize(("seconds", "told"), [(10, []), (50, ["dues late"])])
def test_a_run_that_passes_expect_within_is_told_once(club, stack, seconds, told):
    club.join(*"abcdef")
    run = club.run(lambda *_: stack.advance(seconds), job(expect_within=timedelta(minutes=2)), page_size=1)

    assert (run.status, club.told) == ("completed", told)
    assert all("about 50% done" in notice.text and "3 done, 0 failed" in notice.text for notice in stack.notices)


def test_a_run_that_waits_is_found_late_by_the_sweep(club, stack):
    stack.define(job(expect_within=600)(lambda data, ctx: ctx.job.next(1, delay=7_200)), name="dues")
    stack.fire("dues")
    sweep_for(stack, minutes=11)

    assert (club.told, needs(stack)) == (["dues late"], {"dues": ["LATE"]})


def test_expect_within_takes_seconds_or_a_timedelta():
    with pytest.raises(SetupError, match="expect_within, in seconds, is '1h'"):
        job(expect_within="1h")


@pytest.mark.parametrize(
    ("notify", "paying", "told"),
    [(["all_failed"], [], ["dues all failed"]), (["all_failed"], ["cy"], []), ([], [], [])],
)
def test_a_job_can_ask_to_hear_when_every_row_fails(club, notify, paying, told):
    club.decline("ana", "bo")
    club.join(*paying)
    club.run(declare=job(notify=notify))
    club.send("retry_failed")

    assert club.told == told


@pytest.mark.parametrize(("usual", "told"), [(150, ["dues empty"]), (3, [])])
def test_a_job_can_ask_to_hear_when_it_finds_none_of_its_usual_rows(club, stack, usual, told):
    sizes = iter([usual, usual, usual, 0, 0])

    @stack.define
    @job(notify=["empty"])
    def dues(data, ctx):
        size = next(sizes)
        ctx.job.each_in(lambda _: ((n, n) for n in range(size)), str, name="rows")

    for _ in range(5):
        stack.run_to_end("dues")
    assert club.told == told


def test_a_run_left_paused_is_told_once_with_the_command_that_resumes_it(club, stack, cli):
    club.join("ana", "bo")
    club.define(declare=NIGHTLY, page_size=1)
    stack.fire("dues")
    stack.pause("dues")
    stack.run_until(timedelta(days=1))
    stack.sweep()
    assert club.told == ["dues skipped"]

    for _ in range(3):
        stack.run_until(timedelta(days=1))
        stack.sweep()

    assert (club.told, needs(stack)) == (["dues skipped", "dues left waiting"], {"dues": ["PAUSED"]})
    assert (cli(*cli.suggested(stack.notices[1].text)[0]).exit_code, club.mailed) == (0, ["ana", "bo"])


@pytest.mark.parametrize("how", ["hold", "delay"])
def test_a_run_that_waits_night_after_night_is_told_once(club, stack, how):
    def dues(data, ctx):
        if how == "hold":
            raise Hold(5 * 86_400)
        return ctx.job.next(1, delay=5 * 86_400)

    stack.define(NIGHTLY(dues) if how == "delay" else dues)
    stack.fire("dues")
    for _ in range(4):
        stack.run_until(timedelta(days=1))
        stack.sweep()

    assert club.told == ["dues skipped"] * (how == "delay") + ["dues left waiting"]


@pytest.mark.parametrize("down", ["sesv2", "sns"])
def test_a_notice_goes_to_the_topic_too_and_neither_way_repeats_when_the_other_is_down(club, stack, monkeypatch, down):
    sns, sqs = stack.client("sns"), stack.client("sqs")
    topic, queue = sns.create_topic(Name="alarms")["TopicArn"], sqs.create_queue(QueueName="chat")["QueueUrl"]
    sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint="arn:aws:sqs:us-east-1:123456789012:chat")
    monkeypatch.setenv("EACHTURN_NOTICE_TOPIC", topic)
    stack.faults.refuse(service=down, code="AuthorizationError", status=403)
    club.decline("ana")

    def published():
        received = sqs.receive_message(QueueUrl=queue, VisibilityTimeout=3_600, MaxNumberOfMessages=10)
        return [json.loads(one["Body"]) for one in received.get("Messages", [])]

    assert "told only in part" in club.run(declare=job(notify=["partial"])).notice_error
    first = published()
    assert (len(first), len(stack.notices)) == ((1, 0) if down == "sesv2" else (0, 1))

    sweep_for(stack, minutes=3)
    (message,) = first + published()
    assert (message["Message"], stack.run("dues").notices) == (*(one.text for one in stack.notices), [])
    assert all(words in message["Message"] for words in ("card_declined", "0 done, 1 failed", "eachturn retry-failed"))
