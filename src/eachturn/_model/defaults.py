"""Keeping the defaults of a job's parameters the same in every turn, lane and retry of a firing.

Each turn builds the parameters from the event's `data`, so validators see only what the event gave. Each field that
the event left out is then set to the finished value that it first had.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from copy import copy
from typing import Any

from eachturn._model.encoding.sets import attributes_of
from eachturn._model.encoding.values import pack, unpack
from eachturn._model.limits import DATA_BYTES
from eachturn.errors import StopRun

_LEFT_OUT: Any = object()


class Defaults:
    """The recorded defaults of one run. `stored` is `Run.defaults`: a JSON object of packed values, by their path."""

    def __init__(self, stored: str | None) -> None:
        self._recorded: dict[str, str] = json.loads(stored or "{}")
        self._room = DATA_BYTES - len(stored or "")
        # The paths of the defaults for which there was no room.
        self.too_large: list[str] = []

    @property
    def stored(self) -> str | None:
        return json.dumps(self._recorded) if self._recorded else None

    def applied(self, value: Any, given: Any, path: str = "") -> Any:
        """Returns `value` with its recorded defaults, and records any new ones. `given` is its part of the data."""
        if given is _LEFT_OUT and path in self._recorded:
            return self._read(path)
        if attributes := attributes_of(value):
            return self._applied_to_fields(value, attributes, given if isinstance(given, dict) else {}, path)
        if given is _LEFT_OUT and self._record(path, value):
            return value
        if type(value) in (list, tuple):
            parts = dict(enumerate(given)) if isinstance(given, list) else {}
            return type(value)(self.applied(one, parts.get(at), f"{path}[{at}]") for at, one in enumerate(value))
        if type(value) is dict:
            named = given if isinstance(given, dict) else {}
            return {key: self.applied(one, named.get(str(key)), f"{path}[{key!r}]") for key, one in value.items()}
        return value

    def _applied_to_fields(self, value: Any, attributes: dict[str, Any], given: dict[str, Any], path: str) -> Any:
        # Change a copy, since the object may be a class's own default, which other runs share.
        result = copy(value)
        for name, inner in attributes.items():
            if not _is_secret(value, name):
                part = next((given[key] for key in _keys_of(value, name) if key in given), _LEFT_OUT)
                object.__setattr__(result, name, self.applied(inner, part, f"{path}.{name}" if path else name))
        return result

    def _record(self, path: str, value: Any) -> bool:
        """Returns False if the value cannot be stored whole, as a `SecretStr` or a list of Pydantic models cannot."""
        try:
            text = pack(value)
        except ValueError:
            return False
        if _holds_a_secret(value):
            return False
        if (size := len(json.dumps({path: text}))) > self._room:
            self.too_large.append(path)
        else:
            self._recorded[path], self._room = text, self._room - size
        return True

    def _read(self, path: str) -> Any:
        try:
            return unpack(self._recorded[path])
        except ValueError as error:
            raise StopRun(
                f"The default that this run recorded for `{path}` cannot be read: {error}. "
                "Deploy a version of the job that takes it and resume, or cancel the run.",
                code="BAD_PARAMS",
            ) from None


def _field(owner: Any, name: str) -> Any:
    """Pydantic's or the dataclass's description of a field. None for an attribute that is no field."""
    kind = type(owner)
    return getattr(kind, "__pydantic_fields__", {}).get(name) or getattr(kind, "__dataclass_fields__", {}).get(name)


def _keys_of(owner: Any, name: str) -> list[str]:
    """The keys under which the data could give a field."""
    alias = getattr(_field(owner, name), "validation_alias", None)
    return [key for key in (*getattr(alias, "choices", [alias]), name) if isinstance(key, str)]


def _is_secret(owner: Any, name: str) -> bool:
    field = _field(owner, name)
    return getattr(field, "repr", True) is False or bool(getattr(field, "exclude", False))


def _holds_a_secret(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _holds_a_secret(list(value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_holds_a_secret, value))
    return any(_is_secret(value, name) or _holds_a_secret(inner) for name, inner in attributes_of(value).items())
