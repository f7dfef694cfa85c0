"""No work is dropped, or taken for whole, without the owner hearing of it."""

from datetime import date, timedelta

import pytest

from eachturn import Cron, Every, job
from eachturn.enumerators import sequence


def numbers(count):
    return lambda cursor: sequence(range(count), cursor=cursor)


def two_turns(data, ctx):
    return ctx.job.position or ctx.job.next("end")


def statuses(stack, name):
    return [run.status for run in stack.runs(name)]


def told(stack):
    return [notice.subject.partition("] ")[2] for notice in stack.notices]


def follow(stack, leader):
    stack.define(job(after=leader)(lambda data, ctx: None), name="report")


def test_the_owner_hears_once_of_the_firings_that_each_run_causes_to_be_skipped(stack):
    stack.define(two_turns, name="slow")
    for times in (1, 2):
        assert [stack.fire("slow").status for _ in "abc"] == ["queued", "skipped", "skipped"]
        stack.settle()
        assert told(stack) == ["slow skipped"] * times


@pytest.mark.parametrize(("first", "notices"), [(0, []), (1, ["divide all failed"])])
def test_the_owner_hears_by_default_when_every_row_fails(stack, first, notices):
    stack.define(lambda data, ctx: ctx.job.each_in(numbers(3), lambda n: 1 / (n + first == 0)).done, name="divide")
    assert (stack.run_to_end("divide").status, told(stack)) == ("partial", notices)


def test_one_firing_waits_for_a_retry_and_then_runs(stack):
    stack.define(lambda data, ctx: ctx.job.each_in(numbers(2), lambda n: 1 / n).done, name="divide")
    stack.run_to_end("divide")
    stack.retry_failed("divide")
    assert [stack.fire("divide").status for _ in "abc"] == ["waiting", "skipped", "skipped"]
    stack.settle()
    assert (statuses(stack, "divide")[2:], told(stack)) == (["partial", "skipped", "skipped"], ["divide skipped"])


def test_a_firing_waits_for_a_run_with_other_parameters(stack):
    stack.define(two_turns, name="slow")
    stack.run_now("slow", data={"month": "May"}, wait=False)
    assert [stack.fire("slow", data=data).status for data in (None, {"month": "June"})] == ["waiting"] * 2
    stack.settle()
    assert statuses(stack, "slow") == ["completed"] * 3


def test_a_waiting_run_with_other_parameters_does_not_take_the_firings_place(stack):
    stack.define(job(overlap="queue")(two_turns), name="slow")
    stack.fire("slow")
    stack.run_now("slow", data={"month": "May"}, wait=False)
    assert [stack.fire("slow").status for _ in "ab"] == ["waiting", "skipped"]
    stack.settle()
    assert sorted(statuses(stack, "slow")) == ["completed"] * 3 + ["skipped"]


@pytest.mark.parametrize("options", [{}, {"page_size": 5}, {"page_size": 2, "concurrency": 3}])
def test_followers_wait_for_a_step_that_its_limit_cut_short(stack, options):
    stack.define(lambda data, ctx: ctx.job.each_in(numbers(6), int, limit=5, **options).done, name="migrate")
    follow(stack, "migrate")
    assert stack.run_to_end("migrate").result == 5
    assert (stack.runs("report"), told(stack)) == ([], ["migrate missed rows"])
    assert "`limit`" in stack.notices[0].text
    stack.client.dismiss("migrate", missed_steps=True)
    stack.settle()
    assert statuses(stack, "report") == ["completed"]


def test_a_limit_that_leaves_no_row_holds_up_no_follower(stack):
    stack.define(lambda data, ctx: ctx.job.each_in(numbers(5), int, limit=5).done, name="migrate")
    follow(stack, "migrate")
    stack.run_to_end("migrate")
    assert (statuses(stack, "report"), told(stack)) == (["completed"], [])


@pytest.mark.parametrize("is_retried", [False, True])
def test_forgetting_the_last_failed_row_starts_the_followers_unless_a_retry_missed_a_step(stack, is_retried):
    broken = {"ana"}

    def greet(name):
        assert name not in broken

    @stack.define
    def welcome(data, ctx):
        for step in ("first", "second"):
            names = ["ana", "bo"] if step == "first" else ["bo"]
            ctx.job.each_in(lambda cursor, names=names: sequence(names, cursor=cursor), greet, key=str, name=step)

    follow(stack, "welcome")
    stack.run_to_end("welcome")
    if is_retried:
        broken.clear()
        stack.retry_failed("welcome")
        stack.settle()
    stack.client.forget("ana")
    stack.settle()
    assert statuses(stack, "report") == ([] if is_retried else ["completed"])


def test_a_fraction_stops_a_run_that_goes_bad_late_and_resume_counts_afresh(stack):
    @stack.define
    def score(data, ctx):
        ctx.job.each_in(numbers(3_000), lambda n: 1 / (n < 2_010), max_failures=0.1, page_size=1_000)

    run = stack.run_to_end("score")
    assert (run.status, run.failed, "56 of the last 56 rows" in run.error.message) == ("stopped", 56, True)
    stack.resume("score")
    stack.settle()
    assert stack.run("score").failed == 56 + 6


def test_a_burst_of_failures_is_counted_across_turns_and_forgiven_after_good_rows(stack):
    def row(n):
        assert n not in range(960, 1_010)
        assert n not in range(1_970, 2_100)

    stack.define(
        lambda data, ctx: ctx.job.each_in(numbers(3_000), row, max_failures=0.1, page_size=1_000).done, name="score"
    )
    assert stack.run_to_end("score").failed == 50 + 56


@pytest.mark.parametrize("through_a_follower", [False, True])
def test_a_chain_stops_after_20_starts_until_it_is_resumed(stack, through_a_follower):
    ran = []

    @stack.define
    def again(data, ctx):
        ran.append(n := data or 0)
        if n < 22:
            ctx.job.start("again", n + 1)

    stack.define(lambda data, ctx: None, name="leader")
    stack.define(job(after="leader")(lambda data, ctx: ctx.job.start("again") and None), name="follower")
    stack.fire("leader" if through_a_follower else "again")
    stack.settle()
    (stopped,) = (run for run in stack.runs("again") if run.status == "stopped")
    assert (stopped.error.code, len(ran)) == ("JOB_CHAIN_TOO_LONG", 19 if through_a_follower else 21)
    assert told(stack) == ["again stopped"]
    stack.resume("again", run=stopped.run)
    stack.settle()
    assert ran == list(range(23))


@pytest.fixture
def regional(stack):
    @stack.define
    @job(overlap_key=lambda params, org: params["region"])
    def regional(data, ctx):
        return [data["region"], ctx.job.previous and ctx.job.previous.result[0]]


def test_each_overlap_key_has_its_own_previous_run(stack, regional):
    results = [stack.run_to_end("regional", data={"region": region}).result for region in ("eu", "us", "eu")]
    assert results == [["eu", None], ["us", None], ["eu", "eu"]]


def test_backfills_of_two_overlap_keys_for_the_same_times_both_run(stack, regional):
    for region in ("eu", "us"):
        firings = [{"time": f"2026-12-0{day}T02:00:00Z", "data": {"region": region}} for day in (1, 2, 3)]
        stack.invoke({"action": "backfill", "job": "regional", "firings": firings})
    stack.settle()
    assert sorted(run.result[0] for run in stack.runs("regional")) == ["eu"] * 3 + ["us"] * 3


@pytest.mark.parametrize(("region", "missing"), [("eu", False), ("us", True)])
def test_a_moved_schedules_run_stands_only_for_its_own_overlap_key(stack, regional, region, missing):
    stack.fire("regional", "2026-12-01T02:00:00Z", data={"region": "eu"}, org="north")
    stack.client.schedules.put("regional", Cron("0 3 * * *", params={"region": region}), org="north")
    plan = stack.client.backfill("regional", date(2026, 12, 1), date(2026, 12, 1), org="north", dry_run=True)
    assert [firing.missing for firing in plan.firings] == [missing]


@pytest.mark.parametrize(("region", "notices"), [("eu", []), ("us", ["regional missed"])])
def test_another_overlap_keys_run_does_not_hide_a_missed_firing(stack, regional, region, notices):
    stack.client.schedules.put("regional", Every(minutes=70, params={"region": "eu"}), org="north")
    stack.sweep()
    stack.advance(timedelta(minutes=100))
    stack.fire("regional", data={"region": region}, org="north")
    stack.sweep()
    assert told(stack) == notices


FUNCTION = "@job(schedule=Cron('0 10 * * *', enabled=True), timeout=7)\ndef handler(data, ctx): pass"
CLASS = """@job(schedule=Cron('0 10 * * *', enabled=True), timeout=7)
class Bill(IterableJob):
    def build_enumerator(self, *, cursor): return []
    def each_iteration(self, item): pass"""


@pytest.mark.parametrize("name", ["a_copy", "copy"])
@pytest.mark.parametrize(
    ("first", "second", "fires"),
    [
        (FUNCTION, "from .bill import handler", False),
        (CLASS, "from .bill import Bill as handler", False),
        (CLASS, "from .bill import Bill\nclass Again(Bill): pass", False),
        (FUNCTION, "from . import bill\nhandler = job(timeout=9)(bill.handler)", False),
        (FUNCTION, "from . import bill\nhandler = job(schedule=Cron('0 10 * * *', enabled=True))(bill.handler)", True),
    ],
    ids=["function", "class", "subclass", "new policy", "new schedule"],
)
def test_a_schedule_starts_only_the_job_that_declares_it(
    stack, tmp_path, monkeypatch, request, name, first, second, fires
):
    package = f"shop_{request.node.callspec.id}".replace("-", "_").replace(" ", "_")
    (jobs := tmp_path / package / "jobs").mkdir(parents=True)
    (jobs.parent / "__init__.py").write_text("from eachturn import App\napp = App()")
    for module, text in {"__init__": "", "bill": first, name: second}.items():
        (jobs / f"{module}.py").write_text(f"from eachturn import Cron, IterableJob, job\n{text}\n")
    monkeypatch.syspath_prepend(tmp_path)
    stack.deploy_app(package)
    stack.run_until(timedelta(minutes=61))
    assert ([run.policy.timeout for run in stack.runs("bill")], len(stack.runs(name))) == ([7], fires)
