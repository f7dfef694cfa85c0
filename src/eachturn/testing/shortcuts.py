"""The slowest loops of moto and botocore under a test, made to give the same answers with less work."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from botocore.hooks import EventAliaser
from moto.core import responses
from moto.core.serialize import ResponseSerializer
from moto.dynamodb.models.dynamo_type import DynamoType, Item

_WIRE_TYPES = frozenset({"S", "N", "B", "SS", "NS", "BS", "M", "L", "NULL", "BOOL"})

_make_item = Item.__init__
_serialize_member = ResponseSerializer._serialize_structure_member
# moto inspects its handler's class for each request.
_method_names = functools.cache(responses.method_names_from_class)  # type: ignore[attr-defined]
# Each session, so each cold start, works out the same several hundred names.
_alias = functools.cache(EventAliaser(None)._alias_event_name)  # type: ignore[arg-type, attr-defined]


def _weigh_once(item: Item, hash_key: Any, range_key: Any, attrs: dict[str, Any]) -> None:
    """moto weighs the whole item as it sets each attribute. Setting the last one decides as much."""
    _make_item(item, hash_key, range_key, {})
    values = [(name, DynamoType(value)) for name, value in attrs.items()]
    dict.update(item.attrs, values[:-1])
    for name, value in values[-1:]:
        item.attrs[name] = value


def _skip_other_types(serializer: ResponseSerializer, serialized: Any, value: Any, shape: Any, key: str) -> None:
    """moto looks for each of DynamoDB's ten types in every value, under several spellings."""
    if not (key in _WIRE_TYPES and type(value) is dict and key not in value):
        _serialize_member(serializer, serialized, value, shape, key)


@contextmanager
def shortcuts() -> Iterator[None]:
    with (
        patch.object(Item, "__init__", _weigh_once),
        patch.object(ResponseSerializer, "_serialize_structure_member", _skip_other_types),
        patch.object(responses, "method_names_from_class", _method_names),
        patch.object(EventAliaser, "_alias_event_name", staticmethod(_alias)),
    ):
        yield
