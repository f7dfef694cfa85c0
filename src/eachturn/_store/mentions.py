"""Searches every item of eachturn's two tables for a text. `forget` uses it to say what no reference leads to."""

import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from eachturn._model.encoding.codec import from_item
from eachturn._store.journals import JournalStore
from eachturn._store.models import translating_errors
from eachturn._store.runtime import Runtime
from eachturn.errors import JournalDamaged

_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrtbf])")
_PARTS = re.compile(r'"parts": ?(\["[\w", -]+\])')


def every_item(runtime: Runtime, table: str, before_page: Callable[[], None]) -> Iterator[dict[str, Any]]:
    request: dict[str, Any] = {"TableName": table, "ConsistentRead": True}
    while True:
        before_page()
        with translating_errors():
            page = runtime.client("dynamodb").scan(**request)
        yield from map(from_item, page["Items"])
        if "LastEvaluatedKey" not in page:
            return
        request["ExclusiveStartKey"] = page["LastEvaluatedKey"]


def log_item(runtime: Runtime, pk: str, sk: str) -> dict[str, Any] | None:
    key = {"pk": {"S": pk}, "sk": {"S": sk}}
    with translating_errors():
        found = runtime.client("dynamodb").get_item(TableName=runtime.settings.log_table, Key=key, ConsistentRead=True)
    return from_item(found["Item"]) if "Item" in found else None


def text_of(value: Any) -> str:
    """The strings in a stored value, a line for each, without the escapes of JSON and of URLs."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return "\n".join(map(text_of, value))
    if not isinstance(value, str):
        return ""
    return unquote(_ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", value))


def log_text(journals: JournalStore, item: dict[str, Any]) -> tuple[str, list[str]]:
    """Returns the text of a log item and of the parts that it names, and the ids of those parts."""
    kind, text = item["pk"].partition("#")[0], ""
    parts = list(item.get("parts", ()))
    # A checkpoint may delete a part meanwhile, and a slice of a large commit cannot be unpacked by itself.
    with suppress(JournalDamaged, zlib.error):
        if item.get("body"):
            text = journals.unpacked(item["body"], parts).decode()
        elif kind == "failed":
            text = json.dumps([row.get("journal") for row in item["rows"]], default=str)
        for tape in map(json.loads, _PARTS.findall(text)):
            parts += tape
            text += "\n" + "".join(journals.text(part) or "" for part in tape)
    return text_of([text, *item.values()]), parts
