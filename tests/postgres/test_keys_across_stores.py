"""A with_idempotency key is committed once, whichever store each of its blocks writes to."""

from itertools import permutations

import pytest

from eachturn import Add, App, Postgres, Table

SCHEMA = "CREATE TABLE totals (id int PRIMARY KEY, n int CHECK (n < 10)); INSERT INTO totals VALUES (1, 0)"
STORES = ("main", "other", "dynamodb")


@pytest.fixture(autouse=True)
def shop(stack):
    tables = {name: Table("totals", database=name) for name in STORES[:2]} | {"dynamodb": Table("totals")}
    stack.deploy_app(App(databases={name: Postgres(secret_id=name) for name in STORES[:2]}, tables=tables))
    stack.create_table("dynamodb")
    stack.fill("dynamodb", [{"uid": "1", "n": 0}])
    for name in STORES[:2]:
        stack.create_schema(name, SCHEMA)

    @stack.define
    def credit(data, ctx):
        def block():
            if data.get("calls"):
                ctx.sdk.once("charge", lambda: None)
            if store := data["store"]:
                ctx.sdk.update(store, "1" if store == "dynamodb" else 1, {"n": Add(data["n"])})
            return store

        return ctx.sdk.with_idempotency("credit", block)


def credit(stack, store, n=1, **data):
    return stack.try_job("credit", data={"store": store, "n": n, **data}, live=True)


def credited(stack):
    return [store for store in STORES for _ in range(stack.rows(store)[0]["n"])]


@pytest.mark.parametrize(("slow", "quick"), list(permutations(STORES, 2)))
def test_a_block_that_is_overtaken_just_before_its_commit_gets_the_other_result(stack, slow, quick):
    operation = "TransactWriteItems" if slow == "dynamodb" else "write"
    stack.faults.run_before(lambda: credit(stack, quick), operation=operation)
    assert (credit(stack, slow).result, credited(stack)) == (quick, [quick])


@pytest.mark.parametrize("slow", ["other", "dynamodb"])
def test_a_commit_that_the_log_has_not_heard_of_is_not_repeated_elsewhere(stack, slow):
    def overtake():
        stack.faults.kill_after(operation="commit")
        stack.run_now("credit", data={"store": "main", "n": 1})

    stack.faults.run_after(overtake, operation="GetItem", where=lambda call: "mark#" in str(call.params))
    assert (credit(stack, slow).result, credited(stack)) == ("main", ["main"])


@pytest.mark.parametrize("then", [*STORES, None])
def test_a_key_whose_commits_were_refused_can_still_be_committed_anywhere(stack, then):
    assert [credit(stack, store, 10, calls=True).error.code for store in ("main", "other")] == ["INVALID_VALUE"] * 2
    assert [credit(stack, store, calls=True).result for store in (then, *STORES)] == [then] * 4
    assert credited(stack) == ([then] if then else [])
    assert [call.service for call in stack.calls].count("once") == 1


def test_a_block_that_loses_its_binding_to_one_that_is_refused_still_commits(stack):
    stack.faults.run_before(lambda: credit(stack, "other", 10), operation="write")
    assert [credit(stack, store).result for store in STORES] == ["main"] * 3
    assert credited(stack) == ["main"]


def test_a_block_that_has_made_a_call_does_not_take_its_open_mark_for_its_commit(stack):
    @stack.define
    def outer(data, ctx):
        def block():
            ctx.sdk.once("charge", lambda: None)
            ctx.sdk.with_idempotency("credit", lambda: ctx.sdk.update("dynamodb", "1", {"n": Add(1)}))

        ctx.sdk.with_idempotency("outer", block)

    rival = {"operation": "TransactWriteItems", "where": lambda call: "'Update'" in str(call.params)}
    stack.faults.run_before(lambda: credit(stack, "main"), **rival)
    assert (stack.try_job("outer", live=True).error.code, credited(stack)) == ("TRANSACTION_INVALID", ["main"])
