"""DynamoDB: stored tables whose conditions are really tested, generated tables of any length, and capacity units.

One thread serves every call, so each is atomic. The table `rows-N-B` has N rows of B bytes, which are made as they are
read. While the delays are on, each partition key of a table or an index is throttled past 1,000 write units a second.
"""

import operator
import re
import uuid
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import shake_128
from math import ceil
from pathlib import Path

from samtranslator.yaml_helper import yaml_parse

from benchmarks.servers.capacity import RecentWrites, size, write_units
from benchmarks.servers.expressions import comparable, holds, updated
from benchmarks.servers.serving import Refusal, Service

_RESOURCES = Path(__file__).parents[2] / "template.eachturn/resources.yaml"
_READ_BYTES, _ITEM_BYTES = 1 << 20, 400 << 10
_TRANSACTION_ITEMS, _BATCH_WRITES, _BATCH_READS = 100, 25, 100
# In puts' times, fitted to measurements from Lambda. A batch is assumed to take one put, and the same for each item.
_TRANSACTION, _EACH_ITEM = 3.1, 0.045
_OURS = ("RunsTable", "LogTable", "Idempotency")
_THROTTLED = "ProvisionedThroughputExceededException"


def _short_row(n):
    return {
        "uid": {"S": f"row-{n:07}"},
        "email": {"S": f"customer-{n:07}@example.com"},
        "number": {"S": f"INV-{n:07}"},
        "amount": {"N": "1234"},
        "due": {"S": "2026-12-01"},
        "notes": {"S": ""},
    }


_SHORT_ROW_BYTES = size(_short_row(0))


def row(n, row_bytes):
    """The notes are random hexadecimal digits, which compress to about half, as prose does."""
    length = row_bytes - _SHORT_ROW_BYTES
    return _short_row(n) | {"notes": {"S": shake_128(b"%d" % n).hexdigest(length)[:length]}}


def _dimensions(table):
    """A generated table's number of rows, and the bytes in each."""
    return tuple(map(int, table.split("-")[1:]))


@dataclass(frozen=True)
class _Write:
    """A write that has been worked out, and not yet made. `new` is empty for a delete."""

    table: str
    key: tuple
    old: dict
    new: dict
    is_allowed: bool
    # Write units by table, index (None for the table itself) and partition key.
    units: Counter


def _columns(shape):
    return [key["AttributeName"] for key in shape["KeySchema"]]


def _key(item, columns):
    return tuple(comparable(item[column]) for column in columns) if all(map(item.__contains__, columns)) else None


def _item_if_asked(request, old):
    """What a failed condition says of the item that it met."""
    return {"Item": old} if old and request.get("ReturnValuesOnConditionCheckFailure") == "ALL_OLD" else {}


def _reason(action, write):
    if write.is_allowed:
        return {"Code": "None"}
    failed = {"Code": "ConditionalCheckFailed", "Message": "The conditional request failed"}
    return failed | _item_if_asked(action, write.old)


def _require_distinct(writes, *, most):
    items = {(write.table, write.key) for write in writes}
    if not 0 < len(items) == len(writes) <= most:
        raise ValueError(f"DynamoDB would refuse {len(writes)} writes to {len(items)} items in one call.")


class DynamoDB(Service):
    def __init__(self):
        super().__init__()
        resources = yaml_parse(_RESOURCES.read_text())
        self._shapes = defaultdict(lambda: {"KeySchema": [{"AttributeName": "uid"}]})
        self._shapes |= {name: resources[name]["Properties"] for name in ("RunsTable", "LogTable")}
        self._shapes["Idempotency"] = {"KeySchema": [{"AttributeName": "id"}]}
        self.operations = {
            "DescribeTable": self.describe,
            "Scan": self.scan,
            "Query": self.query,
            "GetItem": self.get,
            "BatchGetItem": self.get_many,
            "PutItem": lambda request: self.write("Put", request),
            "UpdateItem": lambda request: self.write("Update", request),
            "DeleteItem": lambda request: self.write("Delete", request),
            "BatchWriteItem": self.write_many,
            "TransactWriteItems": self.transact,
        }
        self.empty()

    def empty(self):
        self._items, self._recent = defaultdict(dict), RecentWrites()
        # The items under each partition key of each table and index, by their keys in the table.
        self._partitions, self._slowness = defaultdict(dict), 1

    def _restart_counts(self):
        super()._restart_counts()
        self._units, self._throttles = Counter(), 0

    def last_latency(self):
        slowness, self._slowness = self._slowness, 1
        return self.latency * slowness

    def control_copy(self, job, to, runs):
        """Gives each of these jobs so many runs, a day apart, that are like the one of `job`."""
        (model,) = self._partitions["RunsTable", None, ("S", job)].values()
        lock = self._items["LogTable"][("S", "lock"), ("S", job)]
        for name in to:
            for days in range(runs, 0, -1):
                key, uid = (
                    {"S": f"{datetime.now(UTC) - timedelta(days):%Y-%m-%dT02:00:00.000Z}"},
                    {"S": str(uuid.uuid4())},
                )
                run = {"job": {"S": name}, "run": key, "window_start": key, "run_uid": uid, "origin": uid}
                self._store(self._plan("Put", {"TableName": "RunsTable", "Item": model | run}))
            its = {"sk": {"S": name}, "job": {"S": name}, "holder": key, "latest": {"L": [key]}}
            self._store(self._plan("Put", {"TableName": "LogTable", "Item": lock | its}))
        return {}

    def findings(self):
        return {
            "units": self._units,
            "throttles": self._throttles,
            "busiest": self._recent.busiest,
            "written": sum(len(items) for table, items in self._items.items() if table not in _OURS),
        }

    def describe(self, request):
        return {
            "Table": {
                "TableName": request["TableName"],
                "KeySchema": [{"AttributeName": "uid", "KeyType": "HASH"}],
                "AttributeDefinitions": [{"AttributeName": "uid", "AttributeType": "S"}],
            }
        }

    def scan(self, request):
        rows, each = _dimensions(request["TableName"])
        segment, segments = request.get("Segment", 0), request.get("TotalSegments", 1)
        start, end = rows * segment // segments, rows * (segment + 1) // segments
        if after := request.get("ExclusiveStartKey"):
            start = int(after["uid"]["S"].removeprefix("row-")) + 1
        limit = min(request.get("Limit", _READ_BYTES), _READ_BYTES // each)
        read = [row(n, each) for n in range(start, min(end, start + limit))]
        self._charge_read("source reads", len(read) * each, request)
        items = [item for item in read if holds(request, "FilterExpression", item)]
        last = {"LastEvaluatedKey": {"uid": read[-1]["uid"]}} if len(read) == limit else {}
        return {"Items": items, "Count": len(items), "ScannedCount": len(read)} | last

    def query(self, request):
        table = request["TableName"]
        shape = self._shapes[table]
        indexes = {index["IndexName"]: index for index in shape["GlobalSecondaryIndexes"]}
        columns = _columns(shape)
        if "IndexName" in request:
            if request.get("ConsistentRead"):
                raise ValueError("DynamoDB would refuse a consistent read of an index.")
            columns = _columns(indexes[request["IndexName"]]) + columns
        pinned = request["ExpressionAttributeValues"][re.search(r"= (:\w+)", request["KeyConditionExpression"])[1]]
        partition = self._partitions[table, request.get("IndexName"), comparable(pinned)].values()
        found = [item for item in partition if holds(request, "KeyConditionExpression", item)]
        is_backwards = not request.get("ScanIndexForward", True)
        found.sort(key=lambda item: _key(item, columns), reverse=is_backwards)
        if after := request.get("ExclusiveStartKey"):
            # By comparison, since the item that the last page ended on may have been deleted.
            start, is_past = _key(after, columns), operator.lt if is_backwards else operator.gt
            found = [item for item in found if is_past(_key(item, columns), start)]
        read, used = [], 0
        for item in found[: request.get("Limit")]:
            if used >= _READ_BYTES:
                break
            read.append(item)
            used += size(item)
        self._charge_read("reads", used, request)
        items = [item for item in read if holds(request, "FilterExpression", item)]
        last = {"LastEvaluatedKey": {name: read[-1][name] for name in columns}} if len(read) < len(found) else {}
        listed = {} if request.get("Select") == "COUNT" else {"Items": items}
        return listed | {"Count": len(items), "ScannedCount": len(read)} | last

    def get(self, request):
        item = self._stored(request)[1]
        self._charge_read("reads", size(item), request)
        return {"Item": item} if item else {}

    def get_many(self, request):
        if (keys := sum(len(wanted["Keys"]) for wanted in request["RequestItems"].values())) > _BATCH_READS:
            raise ValueError(f"DynamoDB would refuse to read {keys} items in one call.")
        self._slowness = 1 + _EACH_ITEM * keys
        found = {
            table: [self.get({"TableName": table, "Key": key} | wanted).get("Item") for key in wanted["Keys"]]
            for table, wanted in request["RequestItems"].items()
        }
        return {
            "Responses": {table: list(filter(None, items)) for table, items in found.items()},
            "UnprocessedKeys": {},
        }

    def write(self, verb, request):
        write = self._plan(verb, request)
        if not self._has_room_for(write.units):
            raise Refusal(_THROTTLED)
        self._charge(write)
        if not write.is_allowed:
            raise Refusal("ConditionalCheckFailedException", **_item_if_asked(request, write.old))
        self._store(write)
        returned = {"NONE": {}, "ALL_OLD": write.old, "ALL_NEW": write.new}[request.get("ReturnValues", "NONE")]
        return {"Attributes": returned} if returned else {}

    def write_many(self, request):
        """Throttled items come back as unprocessed. If all were throttled, the call fails."""
        entries = [(table, entry) for table, its in request["RequestItems"].items() for entry in its]
        writes = [
            self._plan(kind.removesuffix("Request"), {"TableName": table} | action)
            for table, entry in entries
            for kind, action in entry.items()
        ]
        _require_distinct(writes, most=_BATCH_WRITES)
        self._slowness = 1 + _EACH_ITEM * len(writes)
        unprocessed = defaultdict(list)
        for (table, entry), write in zip(entries, writes, strict=True):
            if self._has_room_for(write.units):
                self._charge(write)
                self._store(write)
            else:
                unprocessed[table].append(entry)
        if sum(map(len, unprocessed.values())) == len(writes):
            raise Refusal(_THROTTLED)
        return {"UnprocessedItems": unprocessed}

    def transact(self, request):
        actions = [action for entry in request["TransactItems"] for action in entry.items()]
        writes = [self._plan(verb, action, times=2) for verb, action in actions]
        _require_distinct(writes, most=_TRANSACTION_ITEMS)
        self._slowness = _TRANSACTION + _EACH_ITEM * len(writes)
        wanted, reasons = Counter(), []
        for write in writes:
            wanted.update(write.units)
            has_room = self._has_room_for({key: wanted[key] for key in write.units})
            reasons.append(
                {"Code": "None"} if has_room else {"Code": "ThrottlingError", "Message": "Throughput exceeded"}
            )
        if any(reason["Code"] != "None" for reason in reasons):
            raise Refusal("TransactionCanceledException", CancellationReasons=reasons)
        is_allowed = all(write.is_allowed for write in writes)
        for write in writes:
            self._charge(write, indexes=is_allowed)
        if not is_allowed:
            reasons = [_reason(action, write) for (_, action), write in zip(actions, writes, strict=True)]
            raise Refusal("TransactionCanceledException", CancellationReasons=reasons)
        for write in writes:
            self._store(write)
        return {}

    def _stored(self, request):
        table = request["TableName"]
        key = _key(request.get("Item") or request["Key"], _columns(self._shapes[table]))
        if table.startswith("rows-") and key not in self._items[table]:
            return key, row(int(key[0][1].removeprefix("row-")), _dimensions(table)[1])
        return key, self._items[table].get(key, {})

    def _plan(self, verb, request, *, times=1):
        """`times` is 2 in a transaction, which doubles the table's units and not its indexes'."""
        if verb not in ("Put", "Update", "Delete"):
            raise NotImplementedError(verb)
        table, (key, old) = request["TableName"], self._stored(request)
        new = updated(request, old | request["Key"]) if verb == "Update" else request.get("Item", {})
        if size(new) > _ITEM_BYTES:
            raise ValueError(f"DynamoDB would refuse an item of {size(new):,} bytes.")
        is_allowed = holds(request, "ConditionExpression", old)
        units = Counter({(table, None, key[0]): times * max(write_units(old), write_units(new))})
        for index in self._shapes[table].get("GlobalSecondaryIndexes", []) if is_allowed else []:
            for partition, count in _index_units(index, old, new):
                units[table, index["IndexName"], partition] += count
        return _Write(table, key, old, new, is_allowed, units)

    def _has_room_for(self, units):
        """Counts a throttle if not. Without delays a run is faster than any real one, so there is no limit."""
        has_room = not self.latency or self._recent.has_room_for(units)
        self._throttles += not has_room
        return has_room

    def _charge(self, write, *, indexes=True):
        units = {key: count for key, count in write.units.items() if indexes or key[1] is None}
        self._recent.add(units)
        for (table, index, (_, partition)), count in units.items():
            if index:
                self._units["index writes"] += count
            elif table not in _OURS:
                self._units["source writes"] += count
            else:
                self._units["references" if partition.startswith("find#") else "writes"] += count

    def _store(self, write):
        table, key, old, new = write.table, write.key, write.old, write.new
        if new:
            self._items[table][key] = new
        else:
            self._items[table].pop(key, None)
        for index in (self._shapes[table], *self._shapes[table].get("GlobalSecondaryIndexes", [])):
            column, name = _columns(index)[0], index.get("IndexName")
            if column in old:
                self._partitions[table, name, comparable(old[column])].pop(key, None)
            if column in new:
                self._partitions[table, name, comparable(new[column])][key] = new

    def _charge_read(self, kind, read, request):
        self._units[kind] += (ceil(read / 4096) or 1) * (1 if request.get("ConsistentRead") else 0.5)


def _index_units(index, old, new):
    """The units that a write costs an index, each with its partition key there.

    An entry whose key changes is deleted and put. One that keeps its key is written only if what it holds differs.
    """
    before, after = (_key(item, _columns(index)) for item in (old, new))
    was, now = (_projected(index, item) for item in (old, new))
    if before == after:
        return [(before[0], max(write_units(was), write_units(now)))] if before and was != now else []
    return [(key[0], write_units(item)) for key, item in ((before, was), (after, now)) if key]


def _projected(index, item):
    """What the index holds of an item. The keys are left out, unless it holds everything."""
    if index["Projection"]["ProjectionType"] == "ALL":
        return item
    return {name: item[name] for name in index["Projection"].get("NonKeyAttributes", []) if name in item}
