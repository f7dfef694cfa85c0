"""All that a job can change in a stack, to compare with and to go back to."""

import copy
import time
from typing import Any

from eachturn._model.encoding import codec
from eachturn.testing.account import Account
from eachturn.testing.deployment import Deployment

Key = tuple[tuple[str, Any], ...]


class Snapshot:
    def __init__(self, stack: Deployment) -> None:
        self._stack = stack
        self._time = time.time()
        self._writes = stack._account.writes.copy()
        self.tables: dict[str, dict[Key, codec.Item]] = {}
        self.tables = self.tables_now()
        self.files = _read_files(stack.client("s3")) if self._writes["s3"] else {}
        mailbox, queue, stripe = stack._mailbox, stack._queue, stack.stripe
        self.emails, self.calls = len(mailbox.emails), len(stack._wire.calls)
        lists = (mailbox.emails, mailbox.notices, queue.sent, queue.dead_letters, stack._wire.calls, stripe.calls)
        http = stack._wire.http
        self._lengths = [(grows, len(grows)) for grows in (*lists, http.calls)]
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

    def files_now(self) -> dict[tuple[str, str], bytes]:
        return (
            _read_files(self._stack.client("s3"))
            if self._stack._account.writes["s3"] > self._writes["s3"]
            else self.files
        )

    def restore(self) -> None:
        """Stripe's ids go on counting, so that they differ from run to run as generated values do."""
        stack, stripe = self._stack, self._stack.stripe
        self._restore_tables()
        self._restore_files()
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
        s3, found = self._stack.client("s3"), self.files_now()
        for bucket, key in found.keys() - self.files.keys():
            s3.delete_object(Bucket=bucket, Key=key)
        for (bucket, key), content in self.files.items():
            if found.get((bucket, key)) != content:
                s3.put_object(Bucket=bucket, Key=key, Body=content)


def _read_table(account: Account, table: str) -> dict[Key, codec.Item]:
    columns = account.key_columns(table)
    return {tuple((name, codec.from_wire(item[name])) for name in columns): item for item in account.scan(table)}


def _read_files(s3: Any) -> dict[tuple[str, str], bytes]:
    return {
        (bucket, found["Key"]): s3.get_object(Bucket=bucket, Key=found["Key"])["Body"].read()
        for bucket in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        for found in page.get("Contents", ())
    }
