"""All that a job can change in a stack: saving it, going back to it, and saying how two runs differ."""

import copy
import re
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from eachturn._model.app import Row
from eachturn._model.encoding import codec
from eachturn.testing.account import Account
from eachturn.testing.deployment import Deployment

Key = tuple[tuple[str, Any], ...]


class Snapshot:
    """The stack's tables, databases, files, mail, queue, Stripe objects and time, as they were when this was made."""

    def __init__(self, stack: Deployment) -> None:
        self._stack = stack
        self._time = time.time()
        self._writes = stack._account.writes.copy()
        self.tables: dict[str, dict[Key, codec.Item]] = {}
        self.tables = self.tables_now()
        self.files = _read_files(stack._account.client("s3")) if self._writes["s3"] else {}
        self._databases = {database: database.save() for database in stack._wire.databases.values()}
        self.sql_rows = self.sql_rows_now()
        mailbox, queue, stripe = stack._mailbox, stack._queue, stack.stripe
        self.emails, self.calls = len(mailbox.emails), len(stack._wire.calls)
        lists = (mailbox.emails, mailbox.notices, queue.sent, queue.dead_letters, stack._wire.calls, stripe.calls)
        http = stack._wire.http
        self._lengths = [(grows, len(grows)) for grows in (*lists, mailbox.dropped, http.calls)]
        self._scripted = [(one, one.times) for one in http._script]
        self._waiting = copy.deepcopy(queue.waiting)
        self._tokens = dict(stack._account.tokens)
        self._stripe = copy.deepcopy(
            (stripe._objects.by_resource, stripe._objects.payments, stripe._kept, stripe._forced)
        )
        self.stripe_objects, self._balance = self._stripe[0], stripe.balance

    def tables_now(self) -> dict[str, dict[Key, codec.Item]]:
        account = self._stack._account
        written = account.writes - self._writes
        return {
            table: self.tables[table]
            if table in self.tables and not (written["dynamodb"] or written[table])
            else _read_table(account, table)
            for table in account.dynamodb("ListTables", Limit=2_500)["TableNames"]
        }

    def sql_rows_now(self) -> dict[str, list[tuple[str, Row]]]:
        """Every row of every table of the databases, after its key as text. That is empty in a table with no key."""
        found = {}
        for database in self._databases:
            with database.rows() as held:
                for name, table in held.tables().items():
                    rows = [("/".join(str(row[part]) for part in table.key), row) for row in held.read(table, {})]
                    found[f"{database.name}.{name}"] = rows
        return found

    def files_now(self) -> dict[tuple[str, str], bytes]:
        return (
            _read_files(self._stack._account.client("s3"))
            if self._stack._account.writes["s3"] > self._writes["s3"]
            else self.files
        )

    def restore(self) -> None:
        """Puts the stack back. Stripe's ids go on counting, so they differ between runs like any generated value."""
        stack, stripe = self._stack, self._stack.stripe
        self._restore_tables()
        self._restore_files()
        for database, saved in self._databases.items():
            with database.rows() as held:
                held.restore(saved)
        self._writes = stack._account.writes.copy()
        for grown, length in self._lengths:
            del grown[length:]
        for scripted, times in self._scripted:
            scripted.times = times
        stack._queue.waiting[:] = copy.deepcopy(self._waiting)
        stack._account.tokens = dict(self._tokens)
        stripe._objects.by_resource, stripe._objects.payments, stripe._kept, stripe._forced = copy.deepcopy(
            self._stripe
        )
        stripe.balance = self._balance
        stack._clock.set(self._time)
        stack.cold_start()

    def _restore_tables(self) -> None:
        dynamodb = self._stack._account.dynamodb
        for table, found in self.tables_now().items():
            saved = self.tables.get(table, {})
            for key in found.keys() - saved.keys():
                dynamodb("DeleteItem", TableName=table, Key=codec.to_item(dict(key)))
            for key, item in saved.items():
                if found.get(key) != item:
                    dynamodb("PutItem", TableName=table, Item=item)

    def _restore_files(self) -> None:
        s3, found = self._stack._account.client("s3"), self.files_now()
        for bucket, key in found.keys() - self.files.keys():
            s3.delete_object(Bucket=bucket, Key=key)
        for (bucket, key), content in self.files.items():
            if found.get((bucket, key)) != content:
                s3.put_object(Bucket=bucket, Key=key, Body=content)


def _read_table(account: Account, table: str) -> dict[Key, codec.Item]:
    columns = shape.key if (shape := account.shape(table)) else []
    return {tuple((name, codec.from_wire(item[name])) for name in columns): item for item in account.scan(table)}


def _read_files(s3: Any) -> dict[tuple[str, str], bytes]:
    return {
        (bucket, found["Key"]): s3.get_object(Bucket=bucket, Key=found["Key"])["Body"].read()
        for bucket in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        for found in page.get("Contents", ())
    }


_GENERATED = "<generated>"
_ABSENT = "absent"
_WIDTH = 240

Fields = tuple[tuple[str, str], ...]
# A trace's kind and name, and the path of one of its fields.
Column = tuple[str, str, str]


@dataclass(frozen=True)
class Trace:
    """One thing that a run made or changed. Only a thing that existed before the run has a `name`."""

    kind: str
    name: str
    fields: Fields

    @classmethod
    def of(cls, kind: str, value: Any, *, name: str = "") -> "Trace":
        return cls(kind, name, tuple(_flat("", value)))


def _flat(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and value:
        for name in sorted(value, key=str):
            yield from _flat(f"{path}.{name}" if path else str(name), value[name])
    elif isinstance(value, list | tuple | set) and value:
        for index, inner in enumerate(sorted(value, key=repr) if isinstance(value, set) else value):
            yield from _flat(f"{path}[{index}]", inner)
    else:
        yield path or "value", repr(value)


def _column(trace: Trace, path: str) -> Column:
    return trace.kind, trace.name, re.sub(r"\[\d+\]", "[]", path)


def generated(first: Iterable[Trace], second: Iterable[Trace]) -> set[Column]:
    """Returns the fields in which two clean runs differ, such as generated uids and times."""
    values: defaultdict[Column, Counter[str]] = defaultdict(Counter)
    for traces, sign in ((first, 1), (second, -1)):
        for trace in traces:
            for path, value in trace.fields:
                values[_column(trace, path)][value] += sign
    return {column for column, counts in values.items() if any(counts.values())}


def masked(traces: Iterable[Trace], columns: Collection[Column]) -> list[Trace]:
    return [
        replace(trace, fields=tuple((at, _GENERATED if _column(trace, at) in columns else v) for at, v in trace.fields))
        for trace in traces
    ]


def changed_fields(was: Mapping[str, str], now: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The path of each field that differs, and how it does."""
    for path in {**was, **now}:
        if was.get(path) != now.get(path):
            yield path, f"{path} is {_cut(now.get(path, _ABSENT))}, not {_cut(was.get(path, _ABSENT))}"


def differences(clean: Sequence[Trace], other: Sequence[Trace], *, only_repeats: bool = False) -> list[str]:
    """One line for each difference. With `only_repeats`, only for what `other` made more often than `clean`."""
    expected, found = ({(t.kind, t.name): dict(t.fields) for t in traces if t.name} for traces in (clean, other))
    lines = []
    for kind, name in () if only_repeats else expected | found:
        was, now = expected.get((kind, name), {}), found.get((kind, name), {})
        lines += [f"{kind} {name}: {said}" for _, said in changed_fields(was, now)]
    wanted, made = (Counter((t.kind, t.fields) for t in traces if not t.name) for traces in (clean, other))
    for kind, fields in wanted | made:
        times, should = made[kind, fields], wanted[kind, fields]
        if times > should > 0 or (times != should and not only_repeats):
            shown = ", ".join(f"{path}={value}" for path, value in fields if value != _GENERATED)
            verdict = "missing" if not times else "unexpected" if not should else f"{times} times, not {should}"
            lines.append(f"{kind} {verdict}: {_cut(shown) or _GENERATED}")
    return lines


def _cut(text: str) -> str:
    return text if len(text) <= _WIDTH else text[: _WIDTH - 1] + "…"
