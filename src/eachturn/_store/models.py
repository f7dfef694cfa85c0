"""The PynamoDB models of eachturn's two tables: every kind of stored item, with its keys and indexes.

PynamoDB only describes the items and their conditions, and eachturn's one client makes the calls. Each model would
otherwise make a session of its own at every cold start.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import msgspec
from botocore.exceptions import BotoCoreError, ClientError
from pynamodb.attributes import Attribute, BooleanAttribute, NumberAttribute, UnicodeAttribute
from pynamodb.exceptions import PynamoDBException
from pynamodb.expressions.condition import Condition
from pynamodb.expressions.operand import Path
from pynamodb.expressions.update import Action, Update
from pynamodb.indexes import AllProjection, GlobalSecondaryIndex, KeysOnlyProjection
from pynamodb.models import Model

from eachturn._model.allowances import Ledger
from eachturn._model.collected import Chunk
from eachturn._model.commits import CommitPage
from eachturn._model.encoding.codec import Item, from_wire, to_item, to_wire
from eachturn._model.entries import (
    Beat,
    Entry,
    FailedRows,
    LiveTry,
    Lock,
    MissedFirings,
    MissedFiringScan,
    PackedTerms,
    PendingBackfill,
    Reference,
    StartKey,
    new_id,
)
from eachturn._model.journal import JournalPage
from eachturn._model.limits import FORMAT
from eachturn._model.run import Run
from eachturn._model.summaries import JobSummary, ScheduleCopy
from eachturn._store.aws_errors import aws_code, cancellations, despite_conflicts, pause
from eachturn.errors import NewerFormat, StoreUnavailable

R = TypeVar("R", bound=msgspec.Struct)
# One conditional write, as DynamoDB takes it alone or inside a transaction.
Put = dict[str, Any]
BATCH_ITEMS = 25
BATCH_READS = 100
_BATCH_TRIES = 8


class ItemCount(NamedTuple):
    """How many items were counted. Unless `is_whole`, there may be more."""

    items: int
    is_whole: bool


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError, PynamoDBException) as error:
        raise StoreUnavailable(error) from error


class _Field(Attribute[Any]):
    """A record's field, in whichever of DynamoDB's types fits its value. PynamoDB's own attributes refuse `Decimal`."""

    def get_value(self, value: Item) -> Item:
        return value

    def deserialize(self, value: Item) -> Any:
        return from_wire(value)


class RecordModel(Model, Generic[R]):
    """An item that holds one frozen record. The record's fields become the model's attributes, so both always agree.

    PynamoDB describes the item and its conditions, and eachturn's one client makes the calls. PynamoDB's own `get`,
    `query` and `save` cannot be given a client, and would make one for each model at every cold start.
    """

    holds: ClassVar[type[Any]]
    client: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in cls.holds.__struct_encode_fields__ if "holds" in vars(cls) else ():
            if not hasattr(cls, name):
                setattr(cls, name, _Field(attr_name=name, null=True))

    @classmethod
    def bound(cls, client: Any, table: str) -> type[Self]:
        """This model, on one stack's table."""
        return type(cls.__name__, (cls,), {"Meta": type("Meta", (), {"table_name": table}), "client": client})

    @classmethod
    def from_raw_data(cls, data: Item) -> Self:
        if (found := int(data.get("format", {}).get("N", FORMAT))) > FORMAT:
            key = [data[name]["S"] for name in cls._key_names()]
            raise NewerFormat(
                f"The stored item {' '.join(key)} has format {found}, and this release of eachturn reads up to format "
                f"{FORMAT}. It was left as it is. Deploy the newer release again."
            )
        return super().from_raw_data(data)

    @property
    def record(self) -> R:
        return msgspec.convert(self.attribute_values, self.holds, strict=False)  # type: ignore[no-any-return]

    @classmethod
    def _key_names(cls, described: Mapping[str, Attribute[Any]] | None = None) -> list[str]:
        """The names of the partition key and the sort key: the table's, or those among an index's attributes."""
        keys = [one for one in (described or cls.get_attributes()).values() if one.is_hash_key or one.is_range_key]
        return [one.attr_name for one in sorted(keys, key=lambda one: one.is_range_key)]

    @classmethod
    def _address(cls, partition: str, sort: str) -> dict[str, Any]:
        key = dict(zip(cls._key_names(), ({"S": partition}, {"S": sort}), strict=True))
        return {"TableName": cls.Meta.table_name, "Key": key}

    @classmethod
    def find(cls, partition: str, sort: str) -> R | None:
        with translating_errors():
            item = cls.client.get_item(**cls._address(partition, sort), ConsistentRead=True).get("Item")
            return cls.from_raw_data(item).record if item else None

    @classmethod
    def find_many(cls, keys: Sequence[tuple[str, str]]) -> Iterator[R]:
        """The items that have these partition and sort keys, in any order. It reads 100 in a call."""
        return (cls.from_raw_data(item).record for item in cls.raw_items(keys))

    @classmethod
    def raw_items(cls, keys: Sequence[tuple[str, str]]) -> Iterator[Item]:
        """As `find_many`, but it does not decode the items, so they may be of any kind that the table holds."""
        table = cls.Meta.table_name
        for start in range(0, len(keys), BATCH_READS):
            wanted = [cls._address(*key)["Key"] for key in keys[start : start + BATCH_READS]]
            request = {table: {"Keys": wanted, "ConsistentRead": True}}
            for answer in _batch_answers(cls.client.batch_get_item, request, "BatchGetItem", "UnprocessedKeys"):
                yield from answer["Responses"].get(table, ())

    @classmethod
    def select(
        cls,
        partition: str,
        condition: Condition | None = None,
        *,
        filter_condition: Condition | None = None,
        index_name: str | None = None,
        consistent_read: bool = False,
        scan_index_forward: bool = True,
        page_size: int | None = None,
        limit: int | None = None,
    ) -> Iterator[Self]:
        """Queries one partition of the table or of an index, a page at a time. `condition` is on the sort key."""
        wanted = cls._in_partition(partition, index_name)
        if condition is not None:
            wanted &= condition
        query = _expressions(KeyConditionExpression=wanted, FilterExpression=filter_condition)
        options = {"IndexName": index_name, "ConsistentRead": consistent_read, "Limit": page_size or limit}
        query |= {name: value for name, value in options.items() if value}
        return islice(cls._pages(query | {"ScanIndexForward": scan_index_forward}), limit)

    @classmethod
    def count_items(cls, partition: str, filter_condition: Condition, *, index_name: str | None = None) -> ItemCount:
        """Counts a partition's items that pass the filter. It makes one call, in which DynamoDB reads a megabyte."""
        wanted = cls._in_partition(partition, index_name)
        query = _expressions(KeyConditionExpression=wanted, FilterExpression=filter_condition)
        query |= {"IndexName": index_name} if index_name else {}
        with translating_errors():
            answer = cls.client.query(TableName=cls.Meta.table_name, Select="COUNT", **query)
        return ItemCount(answer["Count"], is_whole="LastEvaluatedKey" not in answer)

    @classmethod
    def _in_partition(cls, partition: str, index_name: str | None) -> Condition:
        keys = cls._key_names(_INDEXES[index_name].Meta.attributes if index_name else None)
        condition: Condition = Path([keys[0]]) == {"S": partition}
        return condition

    @classmethod
    def _pages(cls, query: dict[str, Any]) -> Iterator[Self]:
        with translating_errors():
            while True:
                page = cls.client.query(TableName=cls.Meta.table_name, **query)
                yield from map(cls.from_raw_data, page["Items"])
                if "LastEvaluatedKey" not in page:
                    return
                query["ExclusiveStartKey"] = page["LastEvaluatedKey"]

    @classmethod
    def change(cls, partition: str, sort: str, actions: Sequence[Action], condition: Condition) -> Self:
        """Updates one item in place, and returns it as it then is."""
        request = cls._address(partition, sort) | {"ReturnValues": "ALL_NEW"}
        request |= _expressions(UpdateExpression=Update(*actions), ConditionExpression=condition)
        with translating_errors():
            return cls.from_raw_data(cls.client.update_item(**request)["Attributes"])

    @classmethod
    def equals(cls, name: str, value: Any) -> Condition:
        condition: Condition = Path(cls.get_attributes()[name].attr_path) == to_wire(value)
        return condition

    @classmethod
    def exceeds(cls, name: str, value: Any) -> Condition:
        condition: Condition = Path(cls.get_attributes()[name].attr_path) > to_wire(value)
        return condition

    @classmethod
    def put(cls, values: dict[str, Any], condition: Condition | None = None) -> Put:
        """Describes a write without making it. `Model.save` is slower, and cannot store a null."""
        return {"TableName": cls.Meta.table_name, "Item": to_item(values)} | _expressions(ConditionExpression=condition)


def _expressions(**expressions: Condition | Update | None) -> dict[str, Any]:
    """Serializes PynamoDB's expressions as the parameters of one request, with the names and values that they use."""
    names: dict[str, str] = {}
    values: dict[str, Any] = {}
    params = {name: one.serialize(names, values) for name, one in expressions.items() if one is not None}
    aliases = {alias: name for name, alias in names.items()}
    used = {"ExpressionAttributeNames": aliases, "ExpressionAttributeValues": values}
    return params | {name: found for name, found in used.items() if found}


def between(key: UnicodeAttribute, after: str | None, before: str | None) -> Condition | None:
    """With both bounds, DynamoDB includes them."""
    if after and before:
        return key.between(after, before)
    return key < before if before else key > after if after else None


def write(client: Any, puts: Sequence[Put]) -> list[int]:
    """Makes all the writes or none, and returns the places of those whose condition failed.

    A write that was applied, lost its answer and was repeated also fails its condition, so callers read the item back.
    """
    with translating_errors():
        try:
            if len(puts) == 1:
                call = client.put_item if "Item" in puts[0] else client.delete_item
                despite_conflicts(lambda: call(**puts[0]))
            else:
                actions = [{"Put" if "Item" in put else "Delete": put} for put in puts]
                request = {"TransactItems": actions, "ClientRequestToken": new_id()}
                despite_conflicts(lambda: client.transact_write_items(**request))
        except ClientError as error:
            if aws_code(error) == "ConditionalCheckFailedException":
                return [0]
            if unmet := [n for n, code in enumerate(cancellations(error)) if code == "ConditionalCheckFailed"]:
                return unmet
            raise
    return []


def write_batch(client: Any, puts: Sequence[Put]) -> None:
    """Makes writes to one table that have no conditions, 25 in a call. Of two to one item, the later stands."""
    requests = {}
    for put in puts:
        item = put.get("Item") or put["Key"]
        request = {"PutRequest": {"Item": item}} if "Item" in put else {"DeleteRequest": {"Key": item}}
        requests[item["pk"]["S"], item["sk"]["S"]] = request
    every = list(requests.values())
    for start in range(0, len(every), BATCH_ITEMS):
        batch = {puts[0]["TableName"]: every[start : start + BATCH_ITEMS]}
        _batch_answers(client.batch_write_item, batch, "BatchWriteItem", "UnprocessedItems")


def _batch_answers(call: Callable[..., Any], left: dict[str, Any], operation: str, unprocessed: str) -> list[Any]:
    """Makes a batch call, and repeats it for what DynamoDB left unprocessed. Returns each call's answer."""
    answers = []
    with translating_errors():
        for tries in range(_BATCH_TRIES):
            answers.append(call(RequestItems=left))
            if not (left := answers[-1].get(unprocessed)):
                return answers
            pause(tries)
        said: Any = {"Error": {"Code": "ThrottlingException", "Message": "Items were left unprocessed."}}
        raise ClientError(said, operation)


class ByDue(GlobalSecondaryIndex["RunItem"]):  # type: ignore[no-untyped-call]
    """Lists the runs that the sweep must look at some day, the stopped, the troubled, and the others."""

    class Meta:
        index_name = "by-due"
        projection = KeysOnlyProjection()

    watch = UnicodeAttribute(hash_key=True)
    watch_at = UnicodeAttribute(range_key=True)


class RunItem(RecordModel[Run]):
    holds = Run
    job = UnicodeAttribute(hash_key=True)
    run = UnicodeAttribute(range_key=True)
    watch_at = UnicodeAttribute(null=True)
    by_due = ByDue()


class LogItem(RecordModel[R]):
    pk = UnicodeAttribute(hash_key=True)
    sk = UnicodeAttribute(range_key=True)

    @classmethod
    def removal(cls, pk: str, sk: str) -> Put:
        """Describes the deletion of an item, which `write` takes in place of a put."""
        return {"TableName": cls.Meta.table_name, "Key": to_item({"pk": pk, "sk": sk})}


class ByRun(GlobalSecondaryIndex["EntryItem"]):  # type: ignore[no-untyped-call]
    """Lists a run's effects, unsettled ones first."""

    class Meta:
        index_name = "by-run"
        projection = AllProjection()

    list_pk = UnicodeAttribute(hash_key=True)
    list_sk = UnicodeAttribute(range_key=True)


_INDEXES: dict[str, Any] = {index.Meta.index_name: index for index in (ByDue, ByRun)}


class EntryItem(LogItem[Entry]):
    holds = Entry
    followed = BooleanAttribute(null=True)
    by_run = ByRun()


class LockItem(LogItem[Lock]):
    holds = Lock


class PointerItem(LogItem[Any]):
    """Holds only a run's key, as its `sk`: in a line for a lock, or in an organisation's list of runs."""

    by_run = ByRun()


class StartKeyItem(LogItem[StartKey]):
    holds = StartKey


class BackfillItem(LogItem[PendingBackfill]):
    holds = PendingBackfill


class FailedRowsItem(LogItem[FailedRows]):
    holds = FailedRows
    seq = NumberAttribute()


class ChunkItem(LogItem[Chunk]):
    holds = Chunk
    seq = NumberAttribute()


class BeatItem(LogItem[Beat]):
    holds = Beat


class ReferenceItem(LogItem[Reference]):
    holds = Reference


class PackedTermsItem(LogItem[PackedTerms]):
    holds = PackedTerms


class MissedFiringsItem(LogItem[MissedFirings]):
    holds = MissedFirings


class ScanItem(LogItem[MissedFiringScan]):
    holds = MissedFiringScan


class JobSummaryItem(LogItem[JobSummary]):
    holds = JobSummary


class ScheduleCopyItem(LogItem[ScheduleCopy]):
    holds = ScheduleCopy


class LedgerItem(LogItem[Ledger]):
    holds = Ledger


class LiveTryItem(LogItem[LiveTry]):
    holds = LiveTry


class CommitItem(LogItem[CommitPage]):
    holds = CommitPage


class JournalItem(LogItem[JournalPage]):
    holds = JournalPage
    fence = NumberAttribute()
    expires = NumberAttribute()


class TurnCountItem(LogItem[Any]):
    """How many turns the stack has taken on one day."""

    turns = NumberAttribute(null=True)
    expires = NumberAttribute(null=True)
