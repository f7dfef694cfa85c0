"""What eachturn or a usual library hands a job can be a key, a cursor, a result or a written value."""

import random
from collections import Counter, OrderedDict, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import ip_address
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from eachturn import Add
from eachturn._model.encoding.codec import from_json, from_wire, key_text, to_json, to_wire
from eachturn.enumerators import batches, nested, table_rows, throttle
from lending import codes, fine, go_on, listed, mail, run, shop  # noqa: F401

OSLO = ZoneInfo("Europe/Oslo")
UID = UUID(int=7)
LONG = Decimal("1234567890123456789.0123456789012345678")
Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    held: object


class Colour(Enum):
    RED = "red"


ODD = [
    *(Decimal("12.50"), LONG, Decimal("1e-130"), UID, date(2027, 1, 4), time(9, 30), timedelta(days=-1, seconds=5)),
    # The clocks skip the first of these times, and repeat the second.
    *(datetime(2027, 3, 28, 2, 30, tzinfo=OSLO), datetime(2027, 10, 31, 2, 30, 0, 1, tzinfo=OSLO, fold=1)),
    *(b"\x00\xff", frozenset({"a", 1}), Box(date(2027, 1, 5)), Colour.RED, ip_address("192.0.2.1"), Path("a/b")),
]


def anything(choose, depth=3):
    plain = [None, True, choose.getrandbits(150), choose.random(), "~", "$", "é\ud83d", ""]
    if not depth or choose.random() < 0.3:
        return choose.choice(plain + ODD)
    parts = [anything(choose, depth - 1) for _ in range(choose.randrange(4))]
    names = choose.sample(choose.choice([["a", "b", "$", "$id"], plain + ODD]), len(parts))
    fields = dict(zip(names, parts, strict=True))
    return choose.choice([parts, (UID, *parts), fields, OrderedDict(fields), set(names), Box(parts), Pair(UID, parts)])


def test_any_value_comes_back_equal_and_is_stored_the_same_again():
    choose = random.Random(1)
    for _ in range(3_000):
        value = anything(choose)
        back = from_json(text := to_json(value))
        assert (back, to_json(back), key_text(back)) == (value, text, key_text(value))
        # A set comes back as a subclass of its own type, which keeps its order.
        assert isinstance(back, type(value)) if isinstance(value, set | frozenset) else isinstance(value, type(back))


def test_any_number_that_dynamodb_holds_can_be_written_back():
    choose = random.Random(2)
    for _ in range(2_000):
        digits = str(choose.randrange(1, 10 ** choose.randint(1, 38)))
        power = choose.choice([-130, 125, choose.randint(-130, 125)])
        stored = f"{choose.choice('+-')}{digits[0]}.{digits[1:]}E{power}"
        assert Decimal(to_wire(from_wire({"N": stored}))["N"]) == Decimal(stored)


@pytest.mark.parametrize(
    ("value", "stored", "as_a_key"),
    [
        ("é", '"\\u00e9"', "é"),
        ({"b": (1, 2.5), "$": None}, '{"b":[1,2.5],"$":null}', '~{"$":["dict",[["$",null],["b",[1,2.5]]]]}'),
        (Decimal("12.50"), '~{"$":["decimal","12.50"]}', '~{"$":["decimal","12.5"]}'),
        (
            (Decimal("7.0"), b"\xff"),
            '~{"$":["tuple",[{"$":["decimal","7.0"]},{"$":["bytes","ff"]}]]}',
            '~[7,{"$":["bytes","ff"]}]',
        ),
        (UID, f'~{{"$":["uuid","{UID}"]}}', str(UID)),
        (date(2027, 1, 4), '~{"$":["date","2027-01-04"]}', '~{"$":["date","2027-01-04"]}'),
        (
            datetime(2027, 1, 4, 9, tzinfo=OSLO),
            '~{"$":["datetime",["2027-01-04T09:00:00+01:00","Europe/Oslo"]]}',
            '~{"$":["datetime",["2027-01-04T08:00:00+00:00",null]]}',
        ),
        ({"b", "a"}, '~{"$":["set",["a","b"]]}', '~["a","b"]'),
        ({2: 0, 1: 0}, '~{"$":["dict",[[2,0],[1,0]]]}', "~[[1,0],[2,0]]"),
        (Box(1), f'~{{"$":["class",{{"held":1}},"{__name__}","Box"]}}', '~{"held":1}'),
    ],
)
def test_the_stored_forms_never_change(value, stored, as_a_key):
    assert (to_json(value), key_text(value)) == (stored, as_a_key)


def test_any_value_is_a_key_once_for_all_runs(stack):
    made = []

    def work(data, ctx):
        def one(key):
            mail(ctx, "ana", key=key)
            ctx.sdk.with_idempotency(key, lambda: made.append(key))

        ctx.job.each_in(listed(ODD[:12]), one, key=lambda key: key)

    assert run(stack, work).status == stack.run_to_end("work").status == "completed"
    assert (made, len(stack.emails)) == (ODD[:12], 12)


def test_a_failed_item_of_any_key_is_listed_and_found_again(stack):
    keys, broken = [*ODD, 10**100, (LONG, UID)], [True]

    def work(data, ctx):
        ctx.job.each_in(listed(keys), lambda _: 1 / (not broken), key=lambda key: key)

    assert codes(run(stack, work)) == ["ZeroDivisionError"] * len(keys)
    broken.clear()
    assert go_on(stack, "retry_failed").done == len(keys)


@pytest.mark.parametrize("wrapped", [False, True])
def test_any_value_is_a_cursor_and_comes_back_equal(stack, wrapped):
    cursors, seen = [ODD, LONG, Box({UID}), {"after": b"\xff"}, Counter({date(2027, 1, 4): 2})], []

    def source(cursor):
        start = 0 if cursor is None else cursors.index(cursor) + 1
        return list(enumerate(cursors))[start:]

    def within_all(cursor):
        def outer(at):
            return batches(lambda after: throttle(source, lambda: False, 1, cursor=after), 1, cursor=at)

        return nested(outer, lambda batch, at: listed(batch)(at), cursor=cursor)

    ended = run(stack, lambda data, ctx: ctx.job.each_in(within_all if wrapped else source, seen.append, page_size=1))
    assert (ended.status, seen) == ("completed", [0, 1, 2, 3, 4])


def test_any_value_is_a_position(stack):
    assert (
        run(stack, lambda data, ctx: ctx.job.position == ODD if ctx.job.position else ctx.job.next(ODD)).result is True
    )


def test_a_block_may_return_a_row_a_sent_email_or_a_stripe_object(stack):
    stack.create_table("notes")
    stack.fill("notes", [{"uid": "n", "sum": LONG, "tags": {"a"}, "scan": b"\xff" * 20_000}])
    results, paid = [], []

    def work(data, ctx):
        def block():
            invoice = ctx.sdk.stripe("fines").v1.invoices.create({"customer": "cus_1"})
            return ODD, ctx.sdk.read("notes", "n"), mail(ctx, "ana"), fine(ctx), invoice

        *plain, payment, invoice = ctx.sdk.with_idempotency("once", block)
        results.append((plain, type(payment), payment.id, payment.amount))
        if len(results) == 2:
            paid.append(invoice.pay().status)

    assert run(stack, work).status == stack.run_to_end("work").status == "completed"
    assert results[0] == results[1]
    assert (len(stack.emails), paid) == (1, ["paid"])


def test_a_runs_result_is_plain_data_and_loses_no_digit(stack):
    def work(data, ctx):
        return ctx.job.previous.result if ctx.job.previous else [LONG, 10**100, UID, Box({"b", "a"}), mail(ctx, "ana")]

    sent = run(stack, work), stack.run_to_end("work")
    email = {"message_id": stack.emails[0].message_id, "duplicate": False}
    for ended in sent:
        assert (ended.result, ended.warnings) == ([LONG, 10**100, str(UID), {"held": ["a", "b"]}, email], [])


def test_counts_add_exactly_or_say_that_they_were_rounded(stack):
    def work(data, ctx):
        ctx.job.each_in(listed([1, 2]), lambda _: ctx.job.count("sum", Decimal("123456789012.000000000000000001")))
        ctx.job.count("dust", Decimal("1e-30"))

    ended = run(stack, work)
    assert ended.counts["sum"] == Decimal("246913578024.000000000000000002")
    assert ended.warnings == ["The count 'dust' was rounded to 18 decimal places."]


def test_a_written_value_is_plain_data_that_a_filter_finds(stack):
    stack.create_table("notes")
    given = {
        "a": UID,
        "b": LONG,
        "c": 10**125,
        "d": {UID},
        "e": memoryview(b"x"),
        "f": datetime(2027, 1, 4, tzinfo=UTC),
    }

    def work(data, ctx):
        ctx.sdk.create("notes", given | {"uid": UID, "box": Box(time(9))})
        return ctx.job.each("notes", given, lambda note: ctx.sdk.update("notes", UID, note)).done

    assert run(stack, work).result == 1
    plain = {"a": str(UID), "d": {str(UID)}, "e": b"x", "f": "2027-01-04T00:00:00.000Z", "box": {"held": "09:00:00"}}
    assert stack.rows("notes") == [given | plain | {"uid": str(UID)}]


def test_a_dry_try_adds_with_all_of_dynamodbs_digits(stack):
    stack.create_table("notes")
    stack.fill("notes", [{"uid": "n", "sum": LONG}])

    @stack.define
    def work(data, ctx):
        ctx.sdk.update("notes", "n", {"sum": Add(0)})
        ctx.sdk.update("notes", "n", {"seen": True}, where={"sum": LONG})

    assert len(stack.try_job("work").writes) == 2


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("S", ["я" * 511 + last for last in "ab"]), ("N", [LONG, 10**125]), ("B", [b"\xfe", b"\xff"])],
    ids="SNB",
)
def test_rows_with_extreme_keys_are_paged_listed_and_retried(stack, kind, keys):
    stack.create_table("notes", {"part": "S", "key": kind})
    stack.fill("notes", [{"part": "я" * 1_024, "key": key} for key in keys])
    broken = [True]

    def work(data, ctx):
        def rows(cursor):
            return nested(lambda at: table_rows("notes", cursor=at), lambda _, at: listed([1])(at), cursor=cursor)

        ctx.job.each("notes", None, lambda _: 1 / (not broken), page_size=1)
        ctx.job.each_in(lambda cursor: batches(rows, 1, cursor=cursor), lambda _: 1 / (not broken), page_size=1)

    first = run(stack, work)
    assert (first.status, first.failed) == ("partial", 4), first.error
    broken.clear()
    assert go_on(stack, "retry_failed").done == 4


@pytest.mark.parametrize("key", [object(), (), float("nan")], ids=["object", "empty", "nan"])
def test_a_key_that_cannot_be_kept_is_refused_before_its_effect(stack, key):
    def work(data, ctx):
        uses = [lambda: mail(ctx, "ana", key=key), lambda: ctx.sdk.with_idempotency(key, lambda: mail(ctx, "bo"))]
        ctx.job.each_in(listed(uses), lambda use: use())

    assert (codes(run(stack, work)), stack.emails) == (["EMAIL_INVALID", "INVALID_VALUE"], [])
