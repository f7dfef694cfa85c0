"""What a handler means: plain Python calls it once, top to bottom, on dicts. This imports nothing from eachturn."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple
from uuid import UUID

from .jobs import FLAWS, OUTSIDE, PRELUDE, Job, Row
from .outcomes import CALLS, Effect, Outcome, Vendor, answer_to, tag

REMOVE = object()
OPERATORS = {"lt": operator.lt, "gte": operator.ge}


@dataclass(frozen=True)
class Add:
    amount: int


class ConditionFailed(Exception):
    code = "CONDITION_FAILED"


class InvalidEmail(Exception):
    code = "EMAIL_BAD_ADDRESS"


class CardError(Exception):
    code = "card_declined"


class NotMade(Exception):
    code = "NOT_MADE"


class InDoubt(Exception):
    def __init__(self, code: str) -> None:
        self.code = code


class Doubt(NamedTuple):
    """A row's `nth` effect of those that can fail with `code` gets no answer, counting from 0."""

    code: str
    nth: int
    happened: bool


class Next(NamedTuple):
    position: int


@functools.lru_cache(maxsize=4)
def _compiled(source: str, filename: str) -> CodeType:
    return compile(source, filename, "exec")


def load(job: Job, names: dict[str, Any]) -> None:
    """Runs the job's module among `names`. A line number then counts from the first line of `job.source`."""
    names.update(Decimal=Decimal, tag=tag, ITEMS=deepcopy(job.items), BOSS=job.boss)
    exec(_compiled(PRELUDE, "prelude.py"), names)
    exec(_compiled(job.source, "drawn.py"), names)


def matches(row: Row, filters: Mapping[str, Any] | None) -> bool:
    def holds(column: str, term: Any) -> bool:
        if not isinstance(term, dict):
            return row.get(column) == term
        return column in row and all(OPERATORS[name](row[column], value) for name, value in term.items())

    return all(holds(column, term) for column, term in (filters or {}).items())


class Tables:
    def __init__(self, tables: Mapping[str, list[Row]]) -> None:
        self.rows = {(table, self._key(row)): dict(row) for table, rows in tables.items() for row in rows}
        self.calls: Counter[str] = Counter()
        self._ids = itertools.count(1)
        self._collected: list[Callable[[], None]] | None = None
        self._blocks: dict[str, Any] = {}

    def uuid(self) -> str:
        return str(UUID(int=next(self._ids)))

    def now(self) -> datetime:
        return datetime(2027, 1, 4, tzinfo=UTC) + timedelta(seconds=next(self._ids))

    def read(self, table: str, key: Any, live: bool = False) -> Row | None:
        self.calls["read"] += 1
        return deepcopy(self.rows.get((table, self._key(key))))

    def read_list(self, table: str, filters: Any) -> list[Row]:
        self.calls["read"] += 1
        return [dict(row) for (name, _), row in self.rows.items() if name == table and matches(row, filters)]

    def create(self, table: str, values: Row) -> Row:
        row = {"uid": self.uuid(), **values}

        def write() -> None:
            if (table, self._key(row)) in self.rows:
                raise ConditionFailed
            self.rows[table, self._key(row)] = row

        self._write(write)
        return dict(row)

    def update(self, table: str, key: Any, values: Row, where: Any = None, upsert: bool = False) -> None:
        def write() -> None:
            is_new = upsert and (table, self._key(key)) not in self.rows
            row = {"uid": key} if is_new else dict(self._existing(table, key, where))
            for column, value in values.items():
                row[column] = row.get(column, 0) + value.amount if isinstance(value, Add) else value
            self.rows[table, self._key(key)] = {name: value for name, value in row.items() if value is not REMOVE}

        self._write(write)

    def delete(self, table: str, key: Any, where: Any = None) -> None:
        def write() -> None:
            self._existing(table, key, where)
            del self.rows[table, self._key(key)]

        self._write(write)

    def update_where(self, table: str, filters: Any, values: Row) -> int:
        rows = self.read_list(table, filters)
        for row in rows:
            self.update(table, row, values)
        return len(rows)

    def with_transaction(self, function: Callable[[], Any]) -> Any:
        writes = self._collected = []
        try:
            result = function()
        finally:
            self._collected = None
        before = dict(self.rows)
        self.calls["write"] += 1
        try:
            for write in writes:
                write()
        except ConditionFailed:
            self.rows = before
            raise
        return result

    def with_idempotency(self, key: str, function: Callable[[], Any]) -> Any:
        if key not in self._blocks:
            self._blocks[key] = self.with_transaction(function)
        return self._blocks[key]

    def _key(self, key: Any) -> tuple:
        return (key.get("owner"), key["uid"]) if isinstance(key, dict) else (None, key)

    def _existing(self, table: str, key: Any, where: Any) -> Row:
        row = self.rows.get((table, self._key(key)))
        if row is None or not matches(row, where):
            raise ConditionFailed
        return row

    def _write(self, write: Callable[[], None]) -> None:
        if self._collected is None:
            self.calls["write"] += 1
            write()
        else:
            self._collected.append(write)


class Oracle(Tables):
    """Stands for both `ctx.job` and `ctx.sdk`.

    `doubts` says where a row, named as in `loop_1/ana`, is cut off. `set_orders` gives the order of a set's members,
    which is the engine's to choose.
    """

    def __init__(self, job: Job, doubts: Mapping[str, Doubt] | None = None, set_orders: Any = None) -> None:
        super().__init__(job.tables)
        self.outcome = Outcome()
        self.position: int | None = None
        self._doubts, self._set_orders = doubts or {}, set_orders or {}
        self._row = OUTSIDE
        self._asked: Counter[tuple[str, str]] = Counter()
        self._made: dict[tuple, Any] = {}
        self._counts: Counter[str] = Counter()
        self._vendor = Vendor()
        self._run(job)
        self.outcome.effects += self._vendor.texts.values()
        self.outcome.tables = {table: self.read_list(table, None) for table in job.tables}
        self.outcome.counts = dict(self._counts)
        self.outcome.status = "partial" if self.outcome.failed else "completed"

    @property
    def unfinished_rows(self) -> int:
        """How many rows failed after a call that was made, or may have been."""
        called = {"/".join(mark.split("/")[:2]) for kind, mark, _ in self.outcome.effects if kind in CALLS}
        return sum(row in called or row in self._doubts for row, _ in self.outcome.failures)

    def _run(self, job: Job) -> None:
        names = {kind.__name__: kind for kind in (Add, CardError, ConditionFailed, InvalidEmail, NotMade)}
        names |= {"REMOVE": REMOVE, "IterableJob": object, "patient": lambda handler: handler, "vendor": self._vendor}
        names |= {"EACH": {}, "EACH_IN": {}, "members_of": self._members_of}
        names["sequence"] = lambda items, key, cursor: sorted(items, key=operator.itemgetter(key))
        names["table_rows"] = lambda table, filters, cursor: self.read_list(table, filters)
        load(job, names)
        ctx = SimpleNamespace(job=self, sdk=self)
        if "Drawn" in names:
            iterable = names["Drawn"]()
            iterable.ctx, iterable.sdk = ctx, self
            iterable.on_start()
            self.each_in(lambda cursor: iterable.build_enumerator(cursor=cursor), iterable.each_iteration)
            self.outcome.result = iterable.on_complete()
            return
        while isinstance(result := names["handler"](None, ctx), Next):
            self.position = result.position
        self.outcome.result = result

    def _members_of(self, members: set) -> Iterable:
        return self._set_orders.get(frozenset(members), [sorted(members)])[0]

    # ctx.job

    def each(self, table: str, filters: Any, function: Callable, name: str | None = None) -> SimpleNamespace:
        return self.each_in(lambda _: self.read_list(table, filters), function, name)

    def each_in(self, source: Callable, function: Callable, name: str | None = None) -> SimpleNamespace:
        step, outer = SimpleNamespace(done=0, failed=0, counts=Counter()), self._counts
        values: list[Any] = []
        step.values = values.copy
        for row in source(None):
            self._row, self._counts = f"{name or function.__name__}/{row['uid']}", Counter()
            try:
                if (value := function(row)) is not None:
                    values.append(value)
            except Exception as error:
                step.failed += 1
                self.outcome.failures.append((self._row, getattr(error, "code", type(error).__name__)))
            else:
                step.done += 1
                step.counts.update(self._counts)
        self._row, self._counts = OUTSIDE, outer
        self._counts.update(step.counts)
        self.outcome.done += step.done
        self.outcome.failed += step.failed
        return step

    def count(self, name: str, amount: Any = 1) -> None:
        self._counts[name] += amount

    def next(self, position: int) -> Next:
        return Next(position)

    def every_turn(self, function: Callable[[], object]) -> None:
        function()

    def start(self, job: str, params: Row) -> None:
        effect = Effect("start", params["mark"], params["said"])
        self._effect("start", None, effect, lambda: self.outcome.effects.append(effect))

    # ctx.sdk

    def send_email(self, connection: str, *, to: str, subject: str, body: str, key: str | None = None) -> None:
        if "@" not in to:
            raise InvalidEmail
        effect = Effect.email(to, subject, body)
        # Equal emails of one row, or of the handler itself, count as one until the handler returns `next`.
        identity = key or (effect, self.position)
        self._effect("email", "EMAIL_IN_DOUBT", identity, lambda: self.outcome.effects.append(effect))

    def stripe(self, connection: str) -> SimpleNamespace:
        def pay(params: Row) -> SimpleNamespace:
            if params["payment_method"] == FLAWS["card"]:
                raise CardError
            mark, payment = params["metadata"]["mark"], SimpleNamespace(id=f"pi_{next(self._ids)}")
            content = f"{params['amount']} by {params['payment_method']}, {tag(mark, payment.id)}"
            self.outcome.effects.append(Effect("payment", mark, content))
            return payment

        def refund(params: Row) -> None:
            mark = params["metadata"]["mark"]
            self.outcome.effects.append(Effect("refund", mark, tag(mark, params["payment_intent"])))

        def resource(make: Callable[[Row], Any]) -> SimpleNamespace:
            def create(params: Row, options: Row | None = None) -> Any:
                key = (options or {}).get("idempotency_key")
                return self._effect("stripe", "STRIPE_IN_DOUBT", key, lambda: make(params))

            return SimpleNamespace(create=create)

        return SimpleNamespace(v1=SimpleNamespace(payment_intents=resource(pay), refunds=resource(refund)))

    def http(self, connection: str) -> SimpleNamespace:
        def post(path: str, *, json: Row, key: str | None = None) -> SimpleNamespace:
            def send() -> SimpleNamespace:
                if path == "/blocked":
                    return SimpleNamespace(status_code=422)
                content = f"https://{connection}.example{path}: {json['said']}"
                self.outcome.effects.append(Effect("post", json["mark"], content))
                return SimpleNamespace(status_code=200, json=lambda: {"id": answer_to(json["mark"])})

            return self._effect("http", "EFFECT_IN_DOUBT", key, send)

        return SimpleNamespace(post=post)

    def once(self, name: str, function: Callable, key: Any = None, idempotent: bool = False, check: Any = None) -> Any:
        return self._effect("once", "EFFECT_IN_DOUBT", key, function)

    def _effect(self, service: str, code: str | None, identity: Any, make: Callable[[], Any]) -> Any:
        """Makes an effect, unless one with this `identity` has been made. It raises if this is a row's doubt."""
        self.calls[service] += 1
        identity = (service, identity or object())
        doubt, nth = self._doubts.get(self._row), self._asked[self._row, code]
        self._asked[self._row, code] += 1
        in_doubt = doubt is not None and (doubt.code, doubt.nth) == (code, nth)
        try:
            if identity not in self._made:
                self._made[identity] = make() if not in_doubt or doubt.happened else None
        except (CardError, NotMade):
            if not in_doubt:
                raise
        if in_doubt:
            raise InDoubt(doubt.code)
        return self._made[identity]
