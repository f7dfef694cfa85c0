"""The slowest loops of moto and botocore under a test, made to give the same answers with less work."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any
from unittest.mock import patch

from botocore.compat import accepts_kwargs
from botocore.hooks import EventAliaser
from moto.core import responses
from moto.core.serialize import BaseJSONSerializer
from moto.dynamodb.models.dynamo_type import DynamoType, Item

_make_item = Item.__init__
_serialize_structure = BaseJSONSerializer._serialize_type_structure
# moto inspects its handler's class for each request.
_method_names = functools.cache(responses.method_names_from_class)  # type: ignore[attr-defined]
# Each session, so each cold start, works out the same several hundred names.
_alias = functools.cache(EventAliaser(None)._alias_event_name)  # type: ignore[arg-type, attr-defined]
_function_accepts_kwargs = functools.lru_cache(1024)(accepts_kwargs)


def _weigh_once(item: Item, hash_key: Any, range_key: Any, attrs: dict[str, Any]) -> None:
    """moto weighs the whole item as it sets each attribute. Setting the last one decides as much."""
    _make_item(item, hash_key, range_key, {})
    values = [(name, DynamoType(value)) for name, value in attrs.items()]
    dict.update(item.attrs, values[:-1])
    for name, value in values[-1:]:
        item.attrs[name] = value


def _skip_other_types(serializer: BaseJSONSerializer, serialized: Any, value: Any, shape: Any, key: str) -> None:
    """moto looks for each of DynamoDB's ten types in every value, under several spellings."""
    if shape.name != "AttributeValue" or type(value) is not dict or len(value) != 1 or None in value.values():
        _serialize_structure(serializer, serialized, value, shape, key)
        return
    ((kind, inner),) = value.items()
    serialized[key] = {}
    serializer._serialize(serialized[key], inner, shape.members[kind], kind)


def _accepts_kwargs(handler: Any) -> Any:
    """Each session also inspects the same handlers. Methods are not remembered, as they would keep their clients."""
    return (_function_accepts_kwargs if isinstance(handler, FunctionType) else accepts_kwargs)(handler)


@contextmanager
def shortcuts() -> Iterator[None]:
    with (
        patch.object(Item, "__init__", _weigh_once),
        patch.object(BaseJSONSerializer, "_serialize_type_structure", _skip_other_types),
        patch.object(responses, "method_names_from_class", _method_names),
        patch.object(EventAliaser, "_alias_event_name", staticmethod(_alias)),
        patch("botocore.hooks.accepts_kwargs", _accepts_kwargs),
    ):
        yield
