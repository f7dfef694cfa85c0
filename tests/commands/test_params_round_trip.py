"""Parameters arrive in the handler equal to what the caller held, or are refused by name."""

import dataclasses
import json
import os
import random
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, SecretStr

from eachturn import BadEvent, Cron, InvalidParams, job
from eachturn._effects import starts
from eachturn._model.params import from_data

OSLO = ZoneInfo("Europe/Oslo")


class Plan(Enum):
    FREE = "free"
    TEAM = "team"


@dataclass
class Fee:
    cents: int

    def __post_init__(self):
        if self.cents > 100:
            raise ValueError("over 100 dollars")
        self.cents *= 100


# Each is an annotation, with values for it.
TYPES = [
    (int, [0, -7, 2**62]),
    (float, [0.1, 1e300, 3]),
    (bool, [True, False]),
    (str, ["", "007", "é<{{", "$exact"]),
    (bytes, [b"ab", b"\xff\x00"]),
    (Decimal, [Decimal("12.50"), Decimal("1234567890123456789.0123456789012345678")]),
    (date | None, [None, date(2027, 1, 31)]),
    (
        datetime,
        [datetime.fromisoformat("2027-01-04T09:00:00.000001"), datetime(2027, 10, 31, 2, 30, tzinfo=OSLO, fold=1)],
    ),
    (timedelta, [timedelta(days=-1, microseconds=5)]),
    (UUID, [UUID(int=7)]),
    (Plan, list(Plan)),
    (set[str], [set(), {"a", "b", "c"}]),
    (frozenset[Plan], [frozenset(Plan)]),
    (tuple[int, str], [(1, "a")]),
    (dict[int, date], [{1: date(2027, 1, 1)}]),
    (Any, [(1, 2), {1: "a"}, {"$": Decimal("1.10")}, date(2027, 1, 1), {"x"}, Plan.TEAM, [None]]),
]
PYDANTIC_TYPES = [
    (Annotated[int, Field(le=9), AfterValidator(lambda dollars: dollars * 100)], [0, 5]),
    (Annotated[list[str], AfterValidator(lambda names: [*names, "owner"])], [[], ["ana"]]),
    (Annotated[date, PlainSerializer(lambda day: f"{day:%B}", when_used="json")], [date(2027, 1, 31)]),
    (Annotated[float, PlainSerializer(round)], [2.4]),
    (str | date, ["2027-01-31", date(2027, 1, 31)]),
    (pydantic.HttpUrl, ["https://example.com/a?b=1"]),
    (pydantic.IPvAnyNetwork, ["192.0.2.0/24"]),
    (pydantic.Json[list[int]], ["[1]"]),
]


def doubled(self):
    self.count *= 2


def any_instance(choose, names, depth=2, *, style=None):
    """An instance of a new class with random fields, which may hold instances of further new classes."""
    style = style or choose.choice(["dataclass", "model", "pydantic dataclass"])
    fields, values = {"count": int}, {"count": choose.randrange(3)}
    for number in range(choose.randrange(4)):
        if depth and choose.random() < 0.3:
            inner_style = choose.choice(["dataclass", "model"]) if style == "dataclass" else "model"
            inner = any_instance(choose, names, depth - 1, style=inner_style)
            kind = type(inner)
            hint, value = choose.choice([(kind, inner), (list[kind], [inner]), (dict[str, kind | None], {"a": inner})])
        else:
            hint, samples = choose.choice(TYPES if style == "dataclass" else TYPES + PYDANTIC_TYPES)
            value = choose.choice(samples)
        fields[f"field_{number}"], values[f"field_{number}"] = hint, value
    name = f"Made{next(names)}"
    if style == "model":
        alias = choose.choice([None, "alias", "validation_alias", "serialization_alias"])
        declared = {one: (hint, Field(**{alias: one.upper()} if alias else {})) for one, hint in fields.items()}
        is_read_by_alias = alias in ("alias", "validation_alias")
        given = {one.upper() if is_read_by_alias else one: value for one, value in values.items()}
        return pydantic.create_model(name, **declared)(**given)
    kind = dataclasses.make_dataclass(name, fields.items(), namespace=choose.choice([{}, {"__post_init__": doubled}]))
    return (kind if style == "dataclass" else pydantic.dataclasses.dataclass(kind))(**values)


def sent(params):
    return json.loads(json.dumps(Cron("0 9 * * *", params=params).data))


def arrives(stack, given, kind=None):
    """Starts a job of two turns, and returns what both were given."""
    seen = []

    @stack.define
    @job(params=kind or type(given))
    def work(params, ctx):
        seen.append(params)
        return ctx.job.position or ctx.job.next("end")

    assert stack.client.wait(stack.client.start("work", given)).status == "completed"
    assert seen[0] == seen[1]
    return seen[0]


def test_any_instance_is_read_back_equal():
    choose, names = random.Random(1), iter(range(10**6))
    for _ in range(400):
        given = any_instance(choose, names)
        assert from_data(type(given), sent(given), "work") == given


def test_any_instance_reaches_every_turn_equal(stack):
    choose, names = random.Random(2), iter(range(10**6, 10**7))
    for _ in range(20):
        given = any_instance(choose, names)
        assert arrives(stack, given) == given


@dataclass
class Plain:
    day: date | None = None
    fee: Decimal = Decimal(0)
    dry_run: bool = False
    at: datetime | None = None


@dataclass
class Nested:
    days: list[date] = field(default_factory=list)
    ids: set[UUID] = field(default_factory=set)
    fees: dict[date, list[Decimal]] = field(default_factory=dict)
    plain: Plain | None = None


class Aliased(BaseModel):
    dry_run: bool = Field(False, alias="dryRun")


class Login(BaseModel):
    token: SecretStr | None = None
    audit: bool = Field(False, exclude=True)
    _is_test: bool = False


class Account(BaseModel):
    logins: list[Login]
    cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)] = 0


def as_a_test(login):
    login._is_test = True
    return login


@pytest.mark.parametrize(
    ("kind", "given", "named"),
    [
        (Account, Account(logins=[Login(token="hunter2")]), r"logins\[0\].token"),
        (Account, Account(logins=[Login(audit=True)]), r"logins\[0\].audit"),
        (Account, Account(logins=[as_a_test(Login())]), r"logins\[0\]._is_test"),
        (Account, {"logins": [Login(token="hunter2")]}, r"logins\[0\].token"),
        (Account, Account.model_construct(logins="none"), "logins"),
        (Plain, Plain(dry_run="no"), "dry_run"),
        (Plain, Plain(day="2027-01-31"), "day"),
        (Nested, Nested(days=[date(2027, 1, 30), "2027-01-31"]), r"days\[1\]` is a str"),
        (Nested, Nested(ids={str(UUID(int=7))}), r"ids\[0\]` is a str"),
        (Nested, Nested(fees={"2027-01-31": []}), "fees.2027-01-31` is a str"),
        (Nested, Nested(fees={date(2027, 1, 31): [0.1]}), r"fees.2027-01-31\[0\]` is a float"),
        (Nested, Nested(plain={"dry_run": True}), "plain` is a dict"),
        (Plain, Plain(fee=Decimal("NaN")), "fee"),
        (Plain, {"fee": "-Infinity"}, "fee"),
        (Plain, {"fee": Fee(5)}, "fee"),
        (Plain, Fee(5), "given as a Fee"),
        (Aliased, {"dryRun": False, "dry_run": True}, "dry_run"),
        (Fee, sent(Fee(5)), r"\$exact"),
    ],
)
def test_what_cannot_arrive_as_given_is_refused_by_name(stack, kind, given, named):
    with pytest.raises(InvalidParams, match=named) as raised:
        arrives(stack, given, kind)
    assert "hunter2" not in str(raised.value)
    assert stack.runs() == []


def test_a_field_with_an_alias_is_read_under_either_name(stack):
    assert [arrives(stack, {name: True}, Aliased).dry_run for name in ("dry_run", "dryRun")] == [True, True]


def test_a_time_keeps_its_zone_and_a_model_its_excluded_defaults(stack):
    assert arrives(stack, Plain(at=datetime(2027, 1, 4, tzinfo=OSLO))).at.tzinfo is OSLO
    assert arrives(stack, given := Account(logins=[Login()], cents=5)) == given


def test_what_each_instance_makes_for_itself_does_not_travel():
    @dataclass
    class Guarded:
        days: int

        def __post_init__(self):
            self.lock = threading.Lock()

    assert sent(Guarded(3)) == {"days": 3}


def test_plain_data_is_validated_as_before_and_an_edited_copy_is_refused(stack):
    assert sent(Plain(day=date(2027, 1, 31))) == {"day": "2027-01-31", "fee": "0", "dry_run": False, "at": None}
    assert arrives(stack, {"cents": 5}, Fee).cents == 500
    with pytest.raises(BadEvent, match="edited"):
        stack.run_now("work", data=sent(Fee(5)) | {"cents": 7})


def test_a_job_with_no_class_gets_the_plain_data(stack):
    stack.define(lambda data, ctx: data, name="untyped")
    assert stack.client.wait(stack.client.start("untyped", Fee(5))).result == {"cents": 500}


def test_an_exact_copy_outlives_a_new_field_and_a_move_but_not_a_renamed_field(stack):
    data, seen = sent(Fee(5)), []

    def deploy(*fields):
        stack.define(job(params=dataclasses.make_dataclass("Fee", fields))(lambda fee, ctx: seen.append(fee)), name="j")

    deploy(("cents", int), ("currency", str, field(default="usd")))
    stack.run_to_end("j", data=data)
    assert dataclasses.astuple(*seen) == (500, "usd")
    deploy(("amount", int, field(default=0)))
    with pytest.raises(BadEvent, match="other fields"):
        stack.run_now("j", data=data)


def test_a_job_starts_another_with_equal_parameters_under_the_key_of_their_json(stack, monkeypatch):
    seen, hashed, digest = [], [], starts.digest
    monkeypatch.setattr(starts, "digest", lambda *parts: hashed.append(parts) or digest(*parts))
    stack.define(job(params=Fee)(lambda fee, ctx: seen.append(fee.cents)), name="charge")
    stack.define(lambda data, ctx: ctx.job.start("charge", Fee(5)).job, name="lead")
    stack.run_to_end("lead")
    stack.settle()
    assert seen == [500]
    assert [parts[2:] for parts in hashed if parts[0] == "start"] == [("charge", {"cents": 500}, None)]


SCHEDULES = """
import dataclasses, datetime, enum, json, typing, pydantic
from eachturn import Cron
Plan = enum.Enum("Plan", "free team business enterprise")
names = set(Plan.__members__)
class Model(pydantic.BaseModel, extra="allow"):
    names: frozenset[str]
    plans: list[set[Plan]]
    other: typing.Any
Data = dataclasses.make_dataclass("Data", [("days", set[datetime.date]), ("pairs", dict[str, set[tuple[str, int]]])])
model = Model(names=names, plans=[set(Plan)], other={frozenset(names), frozenset("ab")}, more=names)
data = Data({datetime.date(2027, 1, n) for n in range(1, 9)}, {"a": {(name, 1) for name in names}})
print(json.dumps([Cron("0 9 * * *", params=one).data for one in (model, data, {"names": names})]))
"""


def test_every_process_writes_a_schedules_sets_in_one_order():
    def written(seed):
        return subprocess.check_output([sys.executable, "-c", SCHEDULES], env=os.environ | {"PYTHONHASHSEED": seed})

    assert written("1") == written("2")
