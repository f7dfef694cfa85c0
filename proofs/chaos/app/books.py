"""The two ways in which the handler reads and writes its rows: as tables, in either store, or with SQL of its own."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import text

from eachturn import Add, Context, Row
from eachturn.enumerators import sql_rows


class TableBooks:
    """`prefix` chooses the tables that the jobs share: those in DynamoDB, or those in PostgreSQL."""

    def __init__(self, ctx: Context, prefix: str) -> None:
        self._job, self._sdk, self._table = ctx.job, ctx.sdk, ctx.job.name
        self._accounts, self._totals, self._ledger = (prefix + name for name in ("accounts", "totals", "ledger"))

    def each(self, status: str, function: Callable[[Row], None], **options: Any) -> Any:
        return self._job.each(self._table, {"status": status}, function, **options)

    def close(self, uid: str) -> None:
        self._sdk.update(self._table, uid, {"status": "closed"})

    def visit(self, uid: str) -> None:
        self._sdk.update(self._table, uid, {"visits": Add(1)})

    def zero_total(self, uid: str) -> None:
        self._sdk.update(self._totals, uid, {"total": 0})
        self._sdk.update(self._totals, uid, {"visits": Add(1)})

    def add_to_total(self, uid: str) -> None:
        self._sdk.update(self._totals, uid, {"total": Add(1)})

    def spend_credit(self, uid: str) -> int:
        if credit := self._sdk.read(self._accounts, uid)["credit"]:
            self._sdk.update(self._accounts, uid, {"credit": 0})
        return credit

    def enter(self, uid: str, owed: int, **payment: str) -> None:
        self._sdk.create(self._ledger, {"row": uid, "owed": owed, **payment})


class SqlBooks:
    """A retry sees what `write_sql` has written, so these rows stay in the query, and have no late fee."""

    def __init__(self, ctx: Context) -> None:
        self._job, self._sdk, self._table = ctx.job, ctx.sdk, f'"{ctx.job.name}"'

    def each(self, status: str, function: Callable[[Row], None], **options: Any) -> Any:
        query = f"SELECT t.* FROM {self._table} t JOIN accounts USING (uid) WHERE t.status = '{status}'"
        return self._job.each_in(lambda cursor: sql_rows("main", query, key="uid", cursor=cursor), function, **options)

    def visit(self, uid: str) -> None:
        self._write(f"UPDATE {self._table} SET visits = visits + 1 WHERE uid = :uid", uid=uid)

    def zero_total(self, uid: str) -> None:
        self._write("UPDATE totals SET total = 0 WHERE uid = :uid", uid=uid)
        self._write("UPDATE totals SET visits = visits + 1 WHERE uid = :uid", uid=uid)

    def add_to_total(self, uid: str) -> None:
        self._write("UPDATE totals SET total = total + 1 WHERE uid = :uid", uid=uid)

    def spend_credit(self, uid: str) -> int:
        """A repeat must be given the stored result, or it would find no credit and charge too much."""

        def spend(session: Any) -> int:
            credit = session.scalar(text("SELECT credit FROM accounts WHERE uid = :uid FOR UPDATE"), {"uid": uid})
            session.execute(text("UPDATE accounts SET credit = 0 WHERE uid = :uid"), {"uid": uid})
            return credit

        return self._sdk.write_sql("main", spend)

    def enter(self, uid: str, owed: int, payment: str | None = None) -> None:
        insert = 'INSERT INTO ledger ("row", owed, payment) VALUES (:uid, :owed, :payment)'
        self._write(insert, uid=uid, owed=owed, payment=payment)

    def _write(self, statement: str, **values: object) -> None:
        self._sdk.write_sql("main", statement, values)
