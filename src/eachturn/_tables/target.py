"""Finding a declared table, the store that serves it, and the values that pin the job's reach."""

from __future__ import annotations

from msgspec.structs import replace

from eachturn._engine.scope import current
from eachturn._model.app import declared
from eachturn._tables.dynamodb.store import DynamoDB
from eachturn._tables.interface import Target
from eachturn._tables.writes import WritingStore
from eachturn.errors import InvalidValue, SetupError

# The store that holds eachturn's own log, where a block that writes no row commits its mark.
LOG_STORE: WritingStore = DynamoDB()


def target(name: str) -> Target:
    scope = current()
    runtime, org = scope.runtime, scope.turn.info.org
    table = declared(runtime.app.tables, name, "table", "tables")
    if org is not None and table.org_column is None:
        raise SetupError(
            f"This job acts for one organisation, and the table {name!r} does not say whose each row is. "
            "Give the Table an org_column, or run the job without org."
        )
    store = store_named(table.database)
    physical, shape = store.describe(name, table)
    whole = Target(name, physical, table, shape, {}, store)
    if org is None and not table.fixed:
        return whole
    try:
        pins = {column: store.value(whole, column, value) for column, value in table.fixed.items()}
        if org is not None and table.org_column is not None:
            pins[table.org_column] = store.org(whole, table.org_column, org)
    except InvalidValue as error:
        raise SetupError(f"The job's organisation or the `fixed` values do not fit the table. {error}") from error
    return replace(whole, pins=pins)


def store_named(database: str | None) -> WritingStore:
    if database is None:
        return LOG_STORE
    return current().runtime.once(("postgres store", database), lambda: _postgres(database))


def _postgres(database: str) -> WritingStore:
    # A time limit in mid-import would leave a module half loaded for as long as the function is warm.
    with current().shielded():
        from eachturn._tables.postgres.store import PostgresStore
    return PostgresStore(database)
