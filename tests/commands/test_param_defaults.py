"""A default that the event left out has one value for the whole firing."""

from dataclasses import dataclass, field
from uuid import UUID, uuid4

import boto3
import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator

from eachturn import App, Table, job
from eachturn.enumerators import sequence


@dataclass(slots=True)
class Line:
    ref: UUID = field(default_factory=uuid4)


@dataclass
class Plain:
    lines: list[Line]
    first: Line = field(default_factory=Line)
    cents: int = 5
    token: str = field(default="hunter2", repr=False)

    def __post_init__(self):
        self.cents *= 100


class ModelLine(BaseModel, frozen=True):
    ref: UUID = Field(default_factory=uuid4)


class Model(BaseModel):
    items: list[ModelLine] = Field(alias="lines")
    first: ModelLine = Field(default_factory=ModelLine)
    cents: int = Field(default=5, validate_default=True)
    token: SecretStr = SecretStr("hunter2")

    @field_validator("cents")
    @classmethod
    def in_cents(cls, dollars):
        return dollars * 100


@pytest.fixture(autouse=True)
def members(stack):
    stack.deploy_app(App(tables={"members": Table("members")}))
    stack.create_table("members")
    stack.fill("members", [{"uid": name} for name in "abcd"])


@pytest.mark.parametrize("kind", [Plain, Model])
def test_every_turn_lane_and_retry_has_the_same_defaults_even_after_a_kill(stack, kind):
    seen, broken = [], {"c"}

    @stack.define
    @job(params=kind)
    def bill(params, ctx):
        def one(member):
            assert member["uid"] not in broken
            ctx.sdk.update("members", member, {"billed": True})

        seen.append(params)
        ctx.job.each("members", None, one, page_size=1, lanes=2)

    stack.faults.kill_before(table="members")
    stack.run_to_end("bill", data={"lines": [{}, {}]})
    assert stack.status("bill")["firing"]["failed"] == 1
    broken.clear()
    stack.retry_failed("bill")
    stack.settle()

    assert all(member["billed"] for member in stack.rows("members"))
    assert len(seen) > 5
    assert seen == [seen[0]] * len(seen)
    assert seen[0].cents == 500
    dynamodb = boto3.client("dynamodb")
    assert "hunter2" not in str([dynamodb.scan(TableName=name) for name in dynamodb.list_tables()["TableNames"]])


def test_a_deploy_changes_a_default_only_for_later_runs(stack):
    seen = []

    def deploy(default):
        @dataclass(frozen=True)
        class Fee:
            cents: int = default

        @dataclass
        class Params:
            fee: Fee = Fee()
            days: int = default

        @stack.define
        @job(params=Params)
        def bill(params, ctx):
            ctx.job.each_in(
                lambda at: sequence([1, 2], cursor=at),
                lambda _: seen.append((params.fee.cents, params.days)),
                page_size=1,
            )

    deploy(5)
    stack.fire("bill")
    deploy(7)
    stack.settle()
    stack.run_to_end("bill")
    assert seen == [(5, 5), (5, 5), (7, 7), (7, 7)]


def test_a_default_that_is_too_large_to_record_gives_a_warning(stack):
    @dataclass
    class Params:
        text: str = "x" * 40_000

    stack.define(job(params=Params)(lambda params, ctx: len(params.text)), name="bill")
    run = stack.run_to_end("bill")
    assert run.result == 40_000
    assert "The default of `text` did not fit" in run.warnings[0]
