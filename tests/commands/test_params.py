"""Typed parameters, `describe`, and the `key` and `at` of `run_now`."""

import subprocess
import sys
from dataclasses import dataclass, field
from datetime import date, timedelta

import pydantic
import pytest

from eachturn import BadEvent, Cron, IterableJob, job


@dataclass
class Rule:
    days: int


@dataclass
class Params:
    period: date | None = None
    dry_run: bool = False
    rules: list[Rule] = field(default_factory=list)


class RuleModel(pydantic.BaseModel):
    days: int


class Model(pydantic.BaseModel):
    period: date | None = None
    dry_run: bool = False
    rules: list[RuleModel] = []

    @pydantic.model_validator(mode="before")
    @classmethod
    def untouched(cls, data):
        return data


def refused(act, *arguments, **fields):
    with pytest.raises(BadEvent) as raised:
        act(*arguments, **fields)
    return raised.value.refusal


@pytest.mark.parametrize("kind", [Params, Model])
def test_bad_parameters_are_refused_by_name_and_good_ones_reach_every_turn_typed(stack, kind):
    seen = []

    @stack.define
    @job(params=kind, schedule=Cron("0 2 1 * *", tz="Europe/London", params={"dry_run": True}))
    def bill(params, ctx):
        """Bills a month."""
        seen.append((type(params), params.period, params.rules[0].days))
        return ctx.job.position or ctx.job.next("end")

    faults = {
        "`dryrun`": {"dryrun": True},
        "`rules[0].weeks`": {"rules": [{"days": 1, "weeks": 2}]},
        "`dry_run`": {"dry_run": "no"},
        "`rules[0].days`": {"rules": [{"days": "1"}]},
        "`period`": {"period": "November"},
    }
    for named, data in faults.items():
        for act in (stack.fire, stack.run_now, stack.try_job):
            refusal = refused(act, "bill", data=data)
            assert (refusal.code, named in refusal.reason) == ("BAD_PARAMS", True)
    assert stack.runs() == seen == []
    (notice,) = stack.notices
    assert "`dryrun`" in notice.text

    stack.run_to_end("bill", data={"period": "2026-11-01", "rules": [{"days": 7}]})
    assert seen == [(kind, date(2026, 11, 1), 7)] * 2

    (described,) = stack.invoke({"action": "describe", "job": "bill"}).jobs
    assert (described.doc, list(described.params.properties)) == ("Bills a month.", ["period", "dry_run", "rules"])
    assert described.params.additionalProperties is False
    assert described.schedules == [
        {"expression": "cron(0 2 1 * ? *)", "tz": "Europe/London", "data": {"dry_run": True}}
    ]
    assert refused(stack.invoke, {"action": "describe", "job": "bill", "data": {"x": 1}}).code == "BAD_PARAMS"
    assert described in stack.invoke({"action": "describe"}).jobs


def test_an_iterable_job_gets_its_parameters_and_stops_if_a_deploy_no_longer_takes_them(stack):
    @job(params=Rule)
    class Count(IterableJob):
        def build_enumerator(self, rule, cursor):
            return ((day, day + 1) for day in range(cursor or 0, rule.days))

        def each_iteration(self, day, rule):
            self.ctx.job.count("days", rule.days)

    stack.define(Count)
    assert stack.run_now("count", data={"days": 3}).counts == {"days": 9}
    stack.run_now("count", data={"days": 3}, wait=False)
    stack.define(job(params=Params)(Count))
    stack.settle()
    assert (stack.run("count").status, stack.run("count").error.code) == ("stopped", "BAD_PARAMS")


def test_a_key_starts_one_run_however_often_and_late_it_is_sent(stack):
    stack.define(lambda data, ctx: None, name="work")
    stack.faults.run_before(lambda: stack.run_now("work", key="order-1"), operation="TransactWriteItems")
    first = stack.run_now("work", key="order-1")
    stack.advance(timedelta(days=500))
    assert stack.run_now("work", key="order-1").run_uid == first.run_uid
    for other in ({"data": 1}, {"org": "acme"}, {"at": "2030-01-01T00:00:00Z"}):
        assert refused(stack.run_now, "work", key="order-1", **other).code == "KEY_REUSED"
    stack.run_now("work", key="order-2")
    assert [run.status for run in stack.runs()] == ["completed"] * 2


def test_a_run_for_later_holds_no_lock_until_its_time_and_is_then_never_skipped(stack):
    began = []

    @stack.define
    def work(data, ctx):
        began.append((data, stack.now >= ctx.job.window_start))
        return ctx.job.position or ctx.job.next("end")

    at = (stack.now + timedelta(days=40)).isoformat()
    later = [stack.run_now("work", at=at, data=name) for name in ("a", "b", "a")]
    stack.pause("work", run=later[0].run)
    assert stack.fire("work", data="now").status == "queued"
    stack.drain()
    stack.resume("work", run=later[0].run)
    stack.settle()
    assert [run.status for run in stack.runs()] == ["completed"] * 3
    assert began[::2] == began[1::2]
    assert sorted(began[::2]) == [("a", True), ("b", True), ("now", True)]


COLD = """
import sys
from eachturn.testing import Stack
with Stack(env={"EACHTURN_FOLLOWERS": "other>bill_orders"}) as stack:
    stack.define(lambda data, ctx: None, name="plain")
    for name in [name for name in sys.modules if name.startswith(("invoicing.jobs.", "pydantic")) or name in sys.argv]:
        if not name.endswith(".plain"):
            del sys.modules[name]
    before = set(sys.modules)
    assert stack.fire("plain").status == "completed"
    print("loaded", [name for name in set(sys.modules) - before if name.startswith(tuple(sys.argv[1:]))])
"""


@pytest.mark.slow
def test_a_job_that_uses_none_of_this_imports_none_of_it():
    own = [f"eachturn.{name}" for name in ("_model.params", "_commands.backfill", "_queries.overview")]
    unwanted = [*own, "pydantic", "aws_croniter", "invoicing.jobs."]
    entry = (
        "import sys, eachturn.handler; print([name for name in sys.modules if name.startswith(tuple(sys.argv[1:]))])"
    )
    for script, last_line in ((entry, "[]"), (COLD, "loaded []")):
        ran = subprocess.run([sys.executable, "-c", script, *unwanted], capture_output=True, text=True, check=True)
        assert ran.stdout.splitlines()[-1] == last_line
