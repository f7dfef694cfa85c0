"""The databases that a stack makes in place of the app's."""

from datetime import date
from decimal import Decimal

from eachturn import App, Postgres, Table

MAIN = {"main": Postgres(secret_id="shop/db")}


def test_a_stack_has_a_database_with_the_schema_that_it_is_given(stack):
    stack.deploy_app(App(databases={"main": Postgres(secret_id="shop/db")}))
    stack.create_schema(
        "main", "CREATE TABLE t (id serial PRIMARY KEY, note text DEFAULT '5%'); INSERT INTO t VALUES (7)"
    )
    assert stack.sql("main", "SELECT * FROM t WHERE id = :id", {"id": 7}) == [{"id": 7, "note": "5%"}]


def test_fill_completes_rows_and_moves_a_sequence_past_the_ids_that_it_is_given(stack):
    stack.deploy_app(
        App(databases=MAIN, tables={"bills": Table("Bills", database="main", created="at", fixed={"kind": "bill"})})
    )
    stack.create_schema(
        "main",
        """CREATE TYPE kind AS ENUM ('bill', 'credit');
        CREATE TABLE "Bills" (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, at timestamptz, kind kind, "50%" numeric,
            lines jsonb, tags text[], twice numeric GENERATED ALWAYS AS ("50%" * 2) STORED);
        CREATE TABLE notes (id uuid PRIMARY KEY, day date)""",
    )
    given = [{"id": 7, "50%": 0.1, "lines": [{"rate": Decimal("0.5")}], "tags": ["a"]}, {}, {"id": 2}]
    made = stack.fill("bills", given)
    stack.fill("bills", [{"kind": "credit"}])
    assert stack.rows("bills") == made
    assert [row.id for row in made] == [7, 8, 2]
    assert (made[0].twice, made[0].lines, made[0].tags) == (Decimal("0.2"), [{"rate": Decimal("0.5")}], ["a"])
    assert stack.fill("bills", [{"id": 7, "50%": 3}])[0].lines is None
    assert len(stack.rows("main.Bills")) == 4
    assert stack.fill("main.notes", [{"day": "2027-01-02"}])[0].day == date(2027, 1, 2)
