"""What each write does, and what a lost answer does to it."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from eachturn import REMOVE, Add, App, ConditionFailed, InvalidValue, OutOfReach, Table


def test_create_fills_in_a_row_and_returns_it_as_it_is_stored(stack, attempt):
    [created] = attempt(lambda sdk: sdk.create("vendors", {"rate": 0.1, "n": 2.0}))
    assert stack.rows("vendors") == [created]
    assert created.keys() == {"rate", "n", "uid", "kind", "created_at"}
    assert (created["rate"], created["n"]) == (Decimal("0.1"), 2)


def test_updates_upserts_and_deletes_take_text_that_looks_like_an_expression_as_text(stack, attempt):
    column, text = "a.b[0] = :v0, #n0", ":v1) OR attribute_exists(uid"
    stack.fill("vendors", [{"uid": "a", "old": 1, "n": 1, column: "x"}, {"uid": "b"}])
    assert attempt(
        lambda sdk: sdk.update("vendors", "a", {"n": 9}, where={column: text}),
        lambda sdk: sdk.update("vendors", "a", {"old": REMOVE, "n": Add(0.5), column: text}, where={column: "x"}),
        lambda sdk: sdk.update("vendors", "c", {"n": Add(2)}, upsert=True),
        lambda sdk: sdk.delete("vendors", {"uid": "b"}),
    ) == [ConditionFailed, None, None, None]
    a, c = stack.rows("vendors")
    assert ("old" in a, a.n, a[column], c.uid, c.n, "created_at" in c) == (False, 1.5, text, "c", 2, True)


def test_a_fixed_column_completes_a_compound_key(stack, attempt):
    stack.deploy_app(App(tables={"notes": Table("notes", fixed={"type": "note"})}))
    stack.create_table("notes", {"type": "S", "number": "N"})
    assert attempt(
        lambda sdk: sdk.create("notes", {"number": 1}),
        lambda sdk: sdk.update("notes", 1, {"seen": True}),
        lambda sdk: sdk.delete("notes", {"type": "other", "number": 1}),
        lambda sdk: sdk.read("notes", "1"),
    ) == [{"type": "note", "number": 1}, None, OutOfReach, InvalidValue]
    assert stack.rows("notes") == [{"type": "note", "number": 1, "seen": True}]


@pytest.mark.parametrize("live", [True, False])
def test_a_write_that_cannot_be_made_is_refused_alike_dry_and_live(stack, attempt, live):
    rows = stack.fill("invoices", [{"uid": "a", "status": "open", "name": "text"}])
    bad = [{"x": [set()]}, {"amount": float("nan")}, {"status": 1}]
    bad += [{"due": datetime.fromisoformat("2027-01-01")}, {"x": Add("1")}, {}]
    outcomes = attempt(
        lambda sdk: sdk.create("invoices", {"uid": "a"}),
        lambda sdk: sdk.update("invoices", "missing", {"x": 1}),
        lambda sdk: sdk.delete("invoices", "missing"),
        lambda sdk: sdk.delete("invoices", "a", where={"status": "paid"}),
        lambda sdk: sdk.update("invoices", "a", {"name": Add(1)}),
        *[lambda sdk, values=values: sdk.update("invoices", "a", values) for values in bad],
        live=live,
    )
    assert outcomes == [ConditionFailed] * 4 + [InvalidValue] * 7
    assert stack.rows("invoices") == rows


@pytest.mark.parametrize("live", [True, False])
def test_a_job_with_org_neither_reads_nor_writes_the_rows_of_another(stack, attempt, live):
    theirs, _ = stack.fill("invoices", [{"uid": org, "org_uid": org, "status": "open"} for org in ("them", "us")])
    assert attempt(
        lambda sdk: sdk.read("invoices", "them"),
        lambda sdk: [row["uid"] for row in sdk.read_list("invoices")],
        lambda sdk: list(sdk.read_list("invoices", {"uid": "them"})),
        lambda sdk: list(sdk.read_list("invoices", {"org_uid": "them"}, index="by-status")),
        lambda sdk: sdk.update_where("invoices", {"status": "open"}, {"x": 1}),
        lambda sdk: sdk.create("invoices", {})["org_uid"],
        lambda sdk: sdk.create("invoices", {"uid": "them"}),
        lambda sdk: sdk.update("invoices", theirs, {"x": 1}),
        lambda sdk: sdk.update("invoices", "them", {"x": 1}, upsert=True),
        lambda sdk: sdk.with_transaction(lambda: sdk.delete("invoices", "them")),
        lambda sdk: sdk.create("invoices", {"org_uid": "them"}),
        lambda sdk: sdk.update("invoices", "us", {"org_uid": REMOVE}),
        org="us",
        live=live,
    ) == [None, ["us"], [], [], 1, "us", *[ConditionFailed] * 4, OutOfReach, OutOfReach]
    assert stack.rows("invoices")[0] == theirs


def test_a_job_for_the_owner_gets_each_rows_organisation_whatever_its_columns(stack):
    stack.fill("vendors", [{"org_uid": "a"}, {"org_uid": "b"}])

    @stack.define
    def tally(data, ctx):
        ctx.job.each("vendors", {}, lambda row: ctx.job.count(row["org_uid"]), columns=["name"])

    assert stack.run_now("tally").counts == {"a": 1, "b": 1}
    assert stack.run_now("tally", org="b").counts == {"b": 1}


def test_update_where_spares_a_row_that_changed_after_it_was_read(stack, attempt, kind):
    _, second = stack.fill("invoices", [{"status": "open"}] * 2)
    stack.faults.run_before(lambda: stack.fill("invoices", [second | {"status": "paid"}]), **kind.write)
    assert attempt(lambda sdk: sdk.update_where("invoices", {"status": "open"}, {"status": "late"})) == [1]
    assert [row.status for row in stack.rows("invoices")] == ["late", "paid"]


def test_a_write_whose_answer_is_lost_happens_once_and_does_not_fail_against_itself(stack, attempt, kind):
    for call in (
        lambda sdk: sdk.create("vendors", {"uid": "a", "state": "new"}) and None,
        lambda sdk: sdk.update("vendors", "a", {"state": "old"}, where={"state": "new"}),
        lambda sdk: sdk.update("vendors", "a", {"n": Add(1)}),
        lambda sdk: sdk.with_transaction(lambda: sdk.create("vendors", {"uid": "b"}) and sdk.delete("vendors", "a")),
        lambda sdk: sdk.delete("vendors", "b"),
    ):
        lost = stack.faults.lose_answer(table="vendors", **kind.commit)
        assert attempt(call) == [None]
        assert lost.hits
        assert all(row.get("n", 1) == 1 for row in stack.rows("vendors"))
    assert stack.rows("vendors") == []


def test_a_write_that_would_move_its_row_within_the_index_being_paged_is_refused(stack):
    rows = stack.fill("vendors", [{}])

    @stack.define
    def touch(data, ctx):
        ctx.job.each(
            "vendors", {}, lambda row: ctx.sdk.update("vendors", row, {"created_at": datetime(2099, 1, 1, tzinfo=UTC)})
        )

    run = stack.fire("touch")
    assert (run.status, run.failed, stack.rows("vendors")) == ("retrying", 0, rows)
    assert "created_at" in run.error.message
