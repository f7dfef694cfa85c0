"""A job that breaks a rule of its loop is honoured all the same, or refused with the cause and the remedy."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

import pytest

from eachturn import Interrupted, IterableJob, job
from eachturn.enumerators import batches, nested, sequence, table_rows, throttle
from lending import codes, fine, go_on, lend, listed, mail, mailed, run, shop  # noqa: F401

OPEN = {"state": "open"}
WRAPPERS = {
    "bare": lambda source: source,
    "throttle": lambda source: lambda cursor: throttle(source, lambda: False, 1, cursor=cursor),
    "batches": lambda source: lambda cursor: batches(source, 1, cursor=cursor),
    "outer": lambda source: lambda cursor: nested(source, lambda item, at: listed([item])(at), cursor=cursor),
    "nested": lambda source: lambda cursor: nested(listed(["one"]), lambda _, at: source(at), cursor=cursor),
}


def unbatched(item):
    return item[0] if isinstance(item, list) else item


def test_a_querys_result_is_refused_before_its_first_row(stack):
    seen = []
    with closing(sqlite3.connect(":memory:")) as db:

        class Work(IterableJob):
            def build_enumerator(self, *, cursor):
                return db.execute("SELECT 1, 'Emma' UNION SELECT 2, 'Ulysses'")

            def each_iteration(self, book):
                seen.append(book)

        ended = run(stack, Work)
    assert (ended.status, ended.error.code, seen) == ("stopped", "JOB_SETUP", [])
    assert "sql_rows" in ended.error.message


@pytest.mark.parametrize("how", ["bare", "throttle", "threads", "killed"])
def test_a_source_that_ignores_its_cursor_runs_no_item_twice(stack, how):
    stack.create_table("notes")
    source = WRAPPERS.get(how, WRAPPERS["bare"])(lambda cursor: [(n, f"title {n}") for n in range(5)])
    if how == "killed":
        stack.faults.kill_after(3, table="notes", where=lambda call: "Item" in call.operation)

    def work(data, ctx):
        def note(n):
            ctx.sdk.create("notes", {"n": n})

        ctx.job.each_in(source, note, page_size=3, concurrency=2 if how == "threads" else 1)

    ended = run(stack, work)
    assert sorted(note.n for note in stack.rows("notes")) == [0, 1, 2]
    assert (ended.status, ended.error.code) == ("stopped", "JOB_INVALID_CURSOR")
    assert "ignores the cursor" in ended.error.message


def test_an_iterable_job_over_fetched_rows_runs_none_twice(stack):
    seen = []

    class Work(IterableJob):
        def build_enumerator(self, *, cursor):
            self.room = 3
            return [(n, f"title {n}") for n in range(5)]

        def each_iteration(self, n):
            if not self.room:
                raise Interrupted
            self.room -= 1
            seen.append(n)

    assert run(stack, Work).error.code == "JOB_INVALID_CURSOR"
    assert seen == [0, 1, 2]


@pytest.mark.parametrize(("length", "page_size", "most"), [(2, 200, 4), (7, 2, 30)])
def test_paging_that_circles_is_stopped_even_if_the_circle_takes_many_turns(stack, length, page_size, most):
    seen = []

    def pages(cursor):
        at = -3 if cursor is None else cursor
        while True:
            at = at + 1 if at < 0 else (at + 1) % length
            yield at, at

    ended = run(stack, job(max_turns=20)(lambda data, ctx: ctx.job.each_in(pages, seen.append, page_size=page_size)))
    assert (ended.status, ended.error.code, ended.attempt) == ("stopped", "JOB_INVALID_CURSOR", 1)
    assert len(seen) <= most


def shelves(cursor):
    place = cursor or {"shelf": [0]}
    while place["shelf"][0] < 5:
        place["shelf"][0] += 1
        yield place["shelf"][0], place


def test_an_outer_cursor_that_is_changed_in_place_loses_no_inner_item(stack):
    seen = []

    def books(cursor):
        return nested(shelves, lambda shelf, at: listed([f"{shelf}a", f"{shelf}b"])(at), cursor=cursor)

    run(stack, lambda data, ctx: ctx.job.each_in(books, seen.append, page_size=3))
    assert seen == [f"{shelf}{book}" for shelf in range(1, 6) for book in "ab"]


@pytest.mark.parametrize("how", WRAPPERS)
def test_a_cursor_that_is_changed_in_place_loses_no_item(stack, how):
    seen, interruptions = [], [Interrupted()]

    def work(data, ctx):
        def shelve(item):
            if unbatched(item) == 2 and interruptions:
                raise interruptions.pop()
            seen.append(unbatched(item))

        ctx.job.each_in(WRAPPERS[how](shelves), shelve, page_size=3)

    assert run(stack, work).status == "completed"
    assert sorted(seen) == [1, 2, 3, 4, 5]


class Panic(BaseException):
    pass


def card_number(member):
    if member.get("panics"):
        raise Panic
    return member["card"]


@pytest.mark.parametrize(
    ("odd", "code"),
    [
        ({"card": None}, "JOB_ITEM_KEY"),
        ({"card": 1}, "JOB_ITEM_KEY"),
        ({"card": float("nan")}, "JOB_ITEM_KEY"),
        ({}, "KeyError"),
        ({"panics": True}, "Panic"),
    ],
)
def test_an_item_with_a_bad_key_fails_alone_and_is_the_one_that_a_retry_takes(stack, odd, code):
    # The odd member's place in the list is also the first member's key.
    members, seen = [{"card": 1, "name": "ana"}, odd | {"name": "bo"}, {"card": 3, "name": "cy"}], []

    def work(data, ctx):
        def charge(member):
            seen.append(member["name"])
            fine(ctx)

        def by_place(cursor):
            return [(member, n) for n, member in enumerate(members) if cursor is None or n > cursor]

        ctx.job.each_in(by_place, charge, key=card_number)

    assert codes(run(stack, work)) == [code]
    assert seen == ["ana", "cy"]
    members[1] = {"card": 2, "name": "bo"}
    assert go_on(stack, "retry_failed").status == "completed"
    assert (seen, len(stack.stripe.payments)) == (["ana", "cy", "bo"], 3)


def test_a_cursor_whose_id_is_none_is_refused_before_its_item(stack):
    def source(cursor):
        return [(n, {"$id": None, "n": n}) for n in range(2)]

    stack.define(lambda data, ctx: ctx.job.each_in(source, lambda _: fine(ctx)), name="work")
    assert (stack.fire("work").error.code, stack.stripe.calls) == ("JOB_INVALID_CURSOR", [])


def test_the_same_item_under_a_new_cursor_is_no_failure(stack):
    def work(data, ctx):
        ctx.job.each_in(listed(["ana", "bo", "ana"]), lambda who: mail(ctx, who), key=str, concurrency=3)

    ended = run(stack, work)
    assert (ended.status, sorted(mailed(stack))) == ("completed", ["ana", "bo"])
    assert "same item twice" in ended.warnings[0]


def test_a_key_that_repeats_in_a_later_turn_does_not_lose_a_payment_in_silence(stack):
    members = [{"card": 1, "name": "ana"}, {"card": 2, "name": "bo"}, {"card": 1, "name": "cy"}]

    def work(data, ctx):
        ctx.job.each_in(listed(members), lambda _: fine(ctx), key=card_number, page_size=1)

    ended = run(stack, work)
    assert len(stack.stripe.payments) == 2
    assert "key= that is unique" in ended.warnings[0]


@dataclass
class Branch:
    id: str


@pytest.mark.parametrize("held", [str, Branch, lambda name: {"uid": name}, lambda name: [name]])
def test_unnamed_loops_over_a_list_that_shrinks_are_stopped_or_warned_of(stack, held):
    owed = {"east": ["e1"], "north": ["n1", "n2", "n3"], "west": ["a1", "w2", "w3"]}

    def name_of(branch):
        return next(name for name in owed if held(name) == branch)

    def work(data, ctx):
        def clear(loan):
            next(loans for loans in owed.values() if loan in loans).remove(loan)

        def loans_of(branch):
            return lambda cursor: sequence(list(owed[name_of(branch)]), key=str, cursor=cursor)

        for branch in [held(name) for name, loans in owed.items() if loans]:
            ctx.job.each_in(loans_of(branch), clear, page_size=2)

    ended = run(stack, work)
    if held("east") == ["east"]:
        assert "name=" in ended.warnings[0]
    else:
        assert (ended.status, ended.error.code) == ("stopped", "JOB_STEP_CHANGED")
        assert "name=" in ended.error.message


def test_unnamed_table_loops_over_a_list_that_shrinks_are_stopped(stack):
    stack.create_table("loans", indexes={"by-due": {"state": "S", "due": "N"}})
    stack.fill("loans", [{"state": state, "due": n} for n, state in enumerate("abbbccc")])

    def work(data, ctx):
        for state in sorted({loan["state"] for loan in ctx.sdk.read_list("loans", live=True)}):
            ctx.job.each("loans", {"state": state}, lambda loan: ctx.sdk.delete("loans", loan), page_size=2)

    error = run(stack, work).error
    assert (error.code, "loops have shifted" in error.message) == ("JOB_STEP_CHANGED", True)


def test_unnamed_loops_over_a_list_that_stays_are_left_alone(stack):
    def work(data, ctx):
        for branch in ("east", "west"):
            ctx.job.each_in(lambda cursor, branch=branch: sequence([branch] * 3, cursor=cursor), len, page_size=2)

    ended = run(stack, work)
    assert (ended.status, ended.done, ended.warnings) == ("completed", 6, [])


def in_a_pool(call):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call)


def through_asyncio(call):
    with suppress(Exception):
        asyncio.run(asyncio.to_thread(call))


@pytest.mark.parametrize(
    ("elsewhere", "what"),
    [(in_a_pool, "email"), (in_a_pool, "stripe"), (in_a_pool, "count"), (through_asyncio, "email")],
)
def test_a_call_from_a_thread_of_the_jobs_own_stops_the_run_even_if_nobody_sees_its_error(stack, elsewhere, what):
    def work(data, ctx):
        def one(who):
            client = ctx.sdk.stripe("fines")
            calls = {"email": lambda: mail(ctx, who), "count": lambda: ctx.job.count("seen")}
            elsewhere(calls.get(what, client.v1.customers.create))

        ctx.job.each_in(listed(["ana", "bo"]), one)

    ended = run(stack, work)
    assert (ended.status, ended.error.code, ended.done) == ("stopped", "JOB_SETUP", 0)
    assert "concurrency=" in ended.error.message
    assert stack.emails == stack.stripe.calls == []


@pytest.mark.parametrize("how", ["each", *WRAPPERS])
def test_a_write_that_would_bring_its_row_round_again_is_refused(stack, how):
    lend(stack, 2)

    def work(data, ctx):
        def renew(loan):
            ctx.sdk.update("loans", unbatched(loan), {"due": unbatched(loan)["due"] + 14})

        if how == "each":
            ctx.job.each("loans", OPEN, renew)
        else:
            ctx.job.each_in(WRAPPERS[how](lambda cursor: table_rows("loans", OPEN, cursor=cursor)), renew)

    ended = run(stack, work)
    assert (ended.status, sorted(loan.due for loan in stack.rows("loans"))) == ("stopped", [0, 1])
    assert "changes due" in ended.error.message


def test_a_paging_key_may_change_as_its_row_leaves_the_filter(stack):
    lend(stack, 3)

    def work(data, ctx):
        def renew(loans):
            for loan in loans:
                ctx.sdk.update("loans", loan, {"due": loan["due"] + 14})

        due = OPEN | {"due": {"lt": 10}}
        ctx.job.each_in(lambda cursor: batches(lambda at: table_rows("loans", due, cursor=at), 2, cursor=cursor), renew)

    assert run(stack, work).status == "completed"
    assert sorted(loan.due for loan in stack.rows("loans")) == [14, 15, 16]


def test_a_retry_reads_its_failed_items_once_however_many_turns_it_takes(stack):
    broken = [True]

    def work(data, ctx):
        ctx.job.each_in(listed(range(24)), lambda _: 1 / (not broken), page_size=2)

    run(stack, work)
    broken.clear()
    stack.calls.clear()
    assert go_on(stack, "retry_failed").done == 24
    reads = [call for call in stack.calls if call.operation == "GetItem" and "failed#" in str(call.params)]
    assert 12 <= len(reads) <= 3 * 12
