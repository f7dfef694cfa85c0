"""Keeps OAuth's tokens and other secret fields out of stored answers, and stands in for them when one is read back."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from functools import cache
from typing import Any, NoReturn

from eachturn.errors import InvalidValue

SECRET_FIELDS = ("access_token", "refresh_token", "id_token", "client_secret")
# Takes a secret's place in stored text, so it must never change. No format needs to escape it.
BLANK = "eachturn-did-not-store-this-secret"
_decode_at = json.JSONDecoder(strict=False).raw_decode


class UnstoredSecret:
    """Stands for a secret in a stored answer. Using it raises, so that it cannot be saved over a good token."""

    def __init__(self, field: str) -> None:
        self.field = field

    def __repr__(self) -> str:
        return f"<{self.field}, not stored>"

    def _refuse(self, *_: object) -> NoReturn:
        raise InvalidValue(
            f"`{self.field}` is a secret, so it was not stored with its answer, and this code has run again. Get it "
            "with a read, or inside ctx.job.every_turn."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __iter__ = __len__ = __bool__ = __str__ = __add__ = __radd__ = __eq__ = __hash__ = _refuse


def _words(name: str) -> list[str]:
    """Splits `access_token`, `Access-Token` and `accessToken` alike."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-_]", " ", name).lower().split()


def is_secret(name: str, more: Iterable[str] = ()) -> bool:
    return any("".join(_words(name)) == "".join(_words(one)) for one in (*SECRET_FIELDS, *more))


@cache
def _patterns(more: tuple[str, ...]) -> tuple[set[str], re.Pattern[str], list[re.Pattern[str]]]:
    """Returns words of which a text with a secret has one, what comes before a JSON value, and the other forms."""
    names = [_words(one) for one in (*SECRET_FIELDS, *more)]
    name = "(?:" + "|".join("[-_]?".join(map(re.escape, words)) for words in names) + ")"
    others = [
        # A form or a URL's query, an XML element, and JSON inside a JSON string.
        rf"""((?:(?<![\w-])|(?<=\\u0026)){name}=)(?:\\/|[^&;\s"'<>\\])+""",
        # An element must close, since "Bearer <access_token>" in a JSON string is none.
        rf"""(<(?:\w+:)?{name}(?: [^<>]*)?>(?:\s*<!\[CDATA\[)?)[^<]+?(?=<\\?/(?:\w+:)?{name}\s*>|\]\]>)""",
        rf'(\\"{name}\\" *: *\\")(?:\\+[^"\\]|[^"\\])+',
    ]
    return (
        {words[-1] for words in names},
        re.compile(rf'(?<!\\)"({name})"\s*:\s*', re.IGNORECASE),
        [re.compile(one, re.IGNORECASE) for one in others],
    )


def may_hold_secret(text: str) -> bool:
    """A quick first test: each of `SECRET_FIELDS` ends in one of these words. With False, `blanked` changes nothing."""
    lower = text.lower()
    return "token" in lower or "secret" in lower


def blanked(text: str, more: Iterable[str] = (), *, is_packed: bool = False) -> str:
    """Returns the text with `BLANK` for the value of each secret field, and every other character as it was.

    With `is_packed`, the text is from `pack`, and `unpack` gives an `UnstoredSecret` for each such field.
    """
    words, before_value, others = _patterns(tuple(more))
    if not any(map(text.lower().__contains__, words)):
        return text
    pieces, at = [], 0
    while found := before_value.search(text, at):
        try:
            value, end = _decode_at(text, found.end())
        except (ValueError, RecursionError):
            value, end = None, found.end()
        blank = {"$": ["secret", found[1]]} if is_packed else BLANK
        pieces.append(text[at : found.end()] + json.dumps(blank) if value else text[at:end])
        at = end
    text = "".join(pieces) + text[at:]
    for pattern in others:
        text = pattern.sub(rf"\g<1>{BLANK}", text)
    return text


def unless_secret(name: object, value: Any) -> Any:
    """Returns a field's value, or a stand-in if the field is a secret one."""
    return UnstoredSecret(name) if isinstance(name, str) and is_secret(name) and value is not None else value


def with_stand_ins(value: Any, field: str = "value") -> Any:
    """Returns parsed JSON with an `UnstoredSecret` for each string that has lost a secret."""
    if isinstance(value, dict):
        return {name: with_stand_ins(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [with_stand_ins(inner, field) for inner in value]
    return UnstoredSecret(field) if isinstance(value, str) and BLANK in value else value
