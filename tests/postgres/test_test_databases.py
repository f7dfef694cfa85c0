"""The databases that a stack makes in place of the app's."""

from eachturn import App, Postgres


def test_a_stack_has_a_database_with_the_schema_that_it_is_given(stack):
    stack.deploy_app(App(databases={"main": Postgres(secret_id="shop/db")}))
    stack.create_schema(
        "main", "CREATE TABLE t (id serial PRIMARY KEY, note text DEFAULT '5%'); INSERT INTO t VALUES (7)"
    )
    assert stack.sql("main", "SELECT * FROM t WHERE id = :id", {"id": 7}) == [{"id": 7, "note": "5%"}]
