"""The form that starts a run: its fields, what was typed in them, and what is wrong with that."""

from __future__ import annotations

import re
from typing import Any

from eachturn._client.connection import check_names
from eachturn._model.limits import MAX_CHOSEN
from eachturn._model.params import Field, fields_of, from_text
from eachturn.console._catalogue import chosen_org
from eachturn.console._visit import Visit
from eachturn.errors import Refused

_OWN_FIELDS = ("data", "org", "rows")
# The function names each parameter at fault in backquotes, followed by what is wrong with it.
_FAULT = re.compile(r"`([^`]+)`: (.*?)(?= `[^`]+`: |\Z)", re.DOTALL)
_TYPES = {"int": "a whole number", "float": "a decimal number", "str": "text", "bool": "true or false"}


def _plain(fault: str) -> str:
    """Puts the names of types, which are in backquotes, into words that need no Python."""
    return re.sub(r"`([^`]*)`", lambda name: _TYPES.get(name[1], name[1]), fault)


class StartForm:
    """`errors` are by field name. The one under "" is about the whole form."""

    def __init__(self, visit: Visit, job: str) -> None:
        check_names(job=job)
        self._visit, self.job = visit, job
        self.described = visit.connection.describe(job)
        schema = self.described["params"]
        self.fields = None if schema is None else {f"p.{field.name}": field for field in fields_of(schema)}
        names = *(self.fields or ()), *_OWN_FIELDS
        self.typed: dict[str, Any] = {name: text for name in names if (text := visit.given.get(name))}
        self.errors: dict[str, str] = {}
        self.params: Any = None
        self.org = visit.org
        # A ticked row is taken as it is, since "ann " and "ann" are two customers. Typed ones are a line each.
        ticked = visit.given.getlist("row")
        lines = [line.strip() for line in visit.given.get("rows", "").splitlines()]
        self.rows = list(dict.fromkeys(filter(None, [*ticked, *lines])))
        self.typed |= {"row": ticked} if ticked else {}

    def is_valid(self) -> bool:
        """Reads the values, and has the function judge them as it would a start's."""
        try:
            self.org = chosen_org(self._visit)
        except Refused as error:
            self.errors["org"] = str(error)
        if len(self.rows) > MAX_CHOSEN:
            self.errors["rows"] = f"That is {len(self.rows):,} rows. Name up to {MAX_CHOSEN}, or none for all of them."
        self.params = self._untyped() if self.fields is None else self._typed(self.fields)
        if not self.errors and self.params is not None:
            try:
                self._visit.connection.describe(self.job, data=self.params)
            except Refused as error:
                self._place(error.reason)
        return not self.errors

    def _untyped(self) -> Any:
        try:
            return from_text(text) if (text := self.typed.get("data", "").strip()) else None
        except ValueError as error:
            self.errors["data"] = f"""This is not JSON: {error}. Write it as in {{"days": 7}}."""
            return None

    def _typed(self, fields: dict[str, Field]) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for name, field in fields.items():
            place = params
            for part in field.path[:-1]:
                place = place.setdefault(part, {})
            if text := self.typed.get(name):
                try:
                    place[field.path[-1]] = field.value(text)
                except ValueError as error:
                    self.errors[name] = f"This is not JSON: {error}."
            elif field.is_required:
                self.errors[name] = "This is required."
        return params

    def _place(self, reason: str) -> None:
        for place, fault in _FAULT.findall(reason):
            at_fault = (name for name in self.fields or () if re.match(rf"{re.escape(name)}($|[.\[])", f"p.{place}"))
            if name := next(at_fault, None):
                self.errors.setdefault(name, _plain(fault))
            else:
                self.errors[""] = reason
        if not self.errors:
            self.errors[""] = reason
