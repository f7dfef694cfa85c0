"""Filters as DynamoDB's expressions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from eachturn._model.encoding.codec import to_wire
from eachturn._tables.filters import ORDERS, Term


class Expression:
    """Gives every name and value an alias, so that no text of the user's is read as syntax."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._values: dict[str, Any] = {}

    def name(self, column: str) -> str:
        return self._names.setdefault(column, f"#n{len(self._names)}")

    def value(self, value: Any) -> str:
        alias = f":v{len(self._values)}"
        self._values[alias] = to_wire(value)
        return alias

    def all_of(self, terms: Iterable[Term]) -> str:
        return " AND ".join(self._term(term) for term in terms)

    def _term(self, term: Term) -> str:
        name, value = self.name(term.column), term.value
        match term.op:
            case "eq" | "in":
                return self._one_of(name, [value] if term.op == "eq" else value)
            case "ne" | "not_in":
                return f"NOT {self._one_of(name, [value] if term.op == 'ne' else value)}"
            case "exists":
                return f"attribute_{'' if value else 'not_'}exists({name})"
            case "between":
                return f"{name} BETWEEN {self.value(value[0])} AND {self.value(value[1])}"
            case "begins_with" | "contains":
                return f"{term.op}({name}, {self.value(value)})"
        return f"{name} {ORDERS[term.op][0]} {self.value(value)}"

    def _one_of(self, name: str, choices: list[Any]) -> str:
        if not choices:
            return f"(attribute_exists({name}) AND attribute_not_exists({name}))"
        aliases = [self.value(choice) for choice in choices]
        test = f"{name} = {aliases[0]}" if len(aliases) == 1 else f"{name} IN ({', '.join(aliases)})"
        return f"({test} OR attribute_not_exists({name}))" if None in choices else test

    def request(self, **parts: Any) -> dict[str, Any]:
        """The arguments of a call, less the empty ones, which DynamoDB refuses."""
        names = {alias: column for column, alias in self._names.items()}
        parts |= {"ExpressionAttributeNames": names, "ExpressionAttributeValues": self._values}
        return {argument: value for argument, value in parts.items() if value not in (None, "", {})}
