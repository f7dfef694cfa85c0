"""Results, cursors, positions and paging tokens come back whole in a later turn."""

import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from types import SimpleNamespace
from typing import NamedTuple

import attrs
import boto3
import msgspec
import pydantic
import pytest

from eachturn._model.encoding.codec import from_json, result_json, to_whole_json
from eachturn.enumerators import paginate


class Usage(pydantic.BaseModel):
    cents: int = pydantic.Field(alias="dollars")

    @pydantic.field_validator("cents")
    @classmethod
    def in_cents(cls, dollars):
        return dollars * 100


class Completion(pydantic.BaseModel, extra="allow"):
    url: pydantic.HttpUrl
    usage: list[Usage]
    at: datetime | None = None
    _request_id: str = "req_1"


@attrs.frozen
class Message:
    sid: str


class Receipt(msgspec.Struct, frozen=True):
    number: int


@dataclass
class Total:
    net: int

    def __post_init__(self):
        self.gross = self.net * 2


class State(StrEnum):
    OPEN = "open"


class Place(NamedTuple):
    state: State
    number: int


COMPLETION = Completion(
    url="https://example.com/", usage=[Usage(dollars=5)], at=datetime(2027, 1, 4, tzinfo=UTC), new=1
)
VALUES = [
    *(COMPLETION, pydantic.RootModel[list[int]]([1]), Message("SM1"), Receipt(7)),
    *(SimpleNamespace(id="a"), Total(4), Place(State.OPEN, 1)),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_stored_result_position_or_cursor_comes_back_whole(stack, value):
    made, back = [], []

    def source(cursor):
        back.append(cursor)
        yield from [("a", value), ("b", "end")][0 if cursor is None else 1 if cursor != "end" else 2 :]

    def make():
        made.append(1)
        return value

    @stack.define
    def work(data, ctx):
        if ctx.job.position is not None:
            back.append(ctx.job.position)
            return None
        back.append(ctx.sdk.once("call", make))
        back.append(ctx.sdk.with_idempotency("key", make))
        ctx.job.each_in(source, lambda item: None, page_size=1)
        return ctx.job.next(value)

    assert stack.run_to_end("work").status == "completed"
    whole = [one for one in back if one not in (None, "end")]
    assert len(made) == 2
    assert len(whole) >= 6
    for one in whole:
        assert (one, repr(one), getattr(one, "__dict__", None)) == (
            value,
            repr(value),
            getattr(value, "__dict__", None),
        )


def test_a_named_tuple_as_a_cursor_keeps_the_key_of_a_plain_one(stack):
    def fail(item):
        raise ValueError

    for name, cursor in {"named": Place(State.OPEN, 1), "plain": ("open", 1)}.items():
        pairs = [("a", cursor)]
        stack.define(lambda data, ctx, pairs=pairs: ctx.job.each_in(lambda at: [] if at else pairs, fail), name=name)
        stack.run_to_end(name)
    assert [one.uid for name in ("named", "plain") for one in stack.client.failures(name)] == ['["open",1]'] * 2


def test_a_model_as_the_handlers_result_is_kept_as_plain_data(stack):
    stack.define(lambda data, ctx: {"usage": Usage(dollars=5), "sms": Message("SM1")}, name="work")
    run = stack.run_to_end("work")
    assert (run.result, run.get("warnings", [])) == ({"usage": {"cents": 500}, "sms": {"sid": "SM1"}}, [])


def test_a_secret_in_a_model_is_not_stored():
    with pytest.raises(ValueError, match="SecretStr cannot be kept"):
        to_whole_json(pydantic.create_model("Login", token=pydantic.SecretStr)(token="hunter2"))


def test_a_class_is_found_in_a_module_that_its_package_has_not_loaded_yet(tmp_path, monkeypatch):
    (tmp_path / "lazy_sdk").mkdir()
    (tmp_path / "lazy_sdk/__init__.py").touch()
    (tmp_path / "lazy_sdk/models.py").write_text("import pydantic\nclass Sent(pydantic.BaseModel):\n    id: int\n")
    monkeypatch.syspath_prepend(tmp_path)
    stored = to_whole_json(Usage(dollars=1)).replace("cents", "id").replace(__name__, "lazy_sdk.models")
    stored = stored.replace("Usage", "Sent")
    with pytest.raises(ValueError, match="no longer defined"):
        from_json(stored)
    assert "lazy_sdk" not in sys.modules
    __import__("lazy_sdk")
    assert from_json(stored).id == 100


@pytest.mark.parametrize(("kind", "keys"), [("N", [1, 2, 3, 10**30, 5]), ("B", [bytes([n, 255]) for n in range(5)])])
def test_paginate_resumes_from_the_keys_that_a_boto3_resource_gives(stack, kind, keys):
    table = boto3.resource("dynamodb").create_table(
        TableName="things",
        BillingMode="PAY_PER_REQUEST",
        KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "id", "AttributeType": kind}],
    )
    for key in keys:
        table.put_item(Item={"id": key})
    scan, seen, cursor = table.meta.client.get_paginator("scan"), [], None
    params = {"TableName": "things", "PaginationConfig": {"PageSize": 2}}
    for _ in keys:
        item, after = next(paginate(scan, params, key="id", items="Items", cursor=cursor))
        seen.append(keys.index(item["id"]))
        cursor = from_json(to_whole_json(after))
    assert sorted(seen) == [0, 1, 2, 3, 4]


def test_a_stored_model_loses_its_tokens():
    grant = pydantic.create_model("Grant", access_token=str, scope=str)(access_token="hunter2", scope="read")
    stored = result_json(grant, 1_000)
    assert ("hunter2" in stored, from_json(stored).scope) == (False, "read")
