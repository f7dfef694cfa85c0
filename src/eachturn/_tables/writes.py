"""What a create, update or delete asks of DynamoDB, with the job's reach in its condition. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct

from eachturn._model.app import REMOVE, Add, Row
from eachturn._model.encoding.codec import added_exactly, cut, iso, plain, to_item
from eachturn._model.encoding.sets import with_sorted_sets
from eachturn._tables.dynamodb.expressions import Expression
from eachturn._tables.filters import MAX_IN, Term, matches
from eachturn._tables.interface import Target
from eachturn.errors import ConditionFailed, InvalidValue, OutOfReach, SetupError

_MAX_EXPRESSION = 4_096
_MAX_ROW_BYTES = 400 * 2**10


class Write(Struct, frozen=True, dict=True):
    action: Literal["create", "update", "delete"]
    target: Target
    key: Row
    values: Mapping[str, Any]
    request: dict[str, Any]
    where: Sequence[Term] = ()
    upsert: bool = False
    # The columns that eachturn filled in.
    generated: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """DynamoDB would refuse these too. Refused here, they show in a dry try."""
        if any(
            len(self.request.get(part, "")) > _MAX_EXPRESSION for part in ("UpdateExpression", "ConditionExpression")
        ):
            raise InvalidValue(
                f"The {self.action} in {self.target.subject} names too many columns or values for DynamoDB's 4 KB "
                "expressions. Split it, or keep the columns in one dict."
            )
        if self.size > _MAX_ROW_BYTES:
            raise InvalidValue(
                f"The values for {self.target.subject} take {self.size:,} bytes, and a DynamoDB row holds 400 KB. "
                "Keep large data in S3."
            )

    @cached_property
    def size(self) -> int:
        """Never more than DynamoDB counts, so that nothing it would take is refused."""
        return _size({**self.key, **self.values})

    @property
    def adds(self) -> bool:
        return bool(self.added_columns)

    @property
    def added_columns(self) -> list[str]:
        return [column for column, value in self.values.items() if isinstance(value, Add)]

    @property
    def content(self) -> list[Any]:
        """All that the job gave, in a form that can be fingerprinted."""
        values = {
            n: () if v is REMOVE else v for n, v in {**self.key, **self.values}.items() if n not in self.generated
        }
        return [self.action, self.target.physical, values, [[term.column, term.op, term.value] for term in self.where]]

    @cached_property
    def row(self) -> str:
        return self.target.identity(self.key)

    def only(self, columns: Iterable[str], where: Sequence[Term]) -> Write:
        """This update, with only some of its columns and with another condition."""
        return update(
            self.target, self.key, {name: self.values[name] for name in columns}, where, upsert=False, now=None
        )

    def allowed_on(self, row: Row | None) -> bool:
        """The write's condition, for a dry try."""
        if row is None:
            return self.action == "create" or (self.upsert and matches(self.where, {}))
        return self.action != "create" and matches([*self.target.reach, *self.where], row)

    def applied_to(self, row: Row | None) -> Row | None:
        if self.action == "delete":
            return None
        after = (row or {}) | self.key
        for column, value in self.values.items():
            if value is REMOVE:
                after.pop(column, None)
            elif not isinstance(value, Add):
                after[column] = value
            elif type(old := after.get(column, 0)) in (int, Decimal):
                after[column] = added_exactly(old, value.n)
            else:
                raise InvalidValue(
                    f"Add needs a number in {column!r} of {self.target.subject}, and the row holds a "
                    f"{type(old).__name__}. Set the column instead."
                )
        return after

    @property
    def hides_its_outcome(self) -> bool:
        """Whether the row could look the same after this write was refused as after it was made."""
        if self.action == "update":
            return any(term.column in self.values for term in self.where)
        return not self.generated

    def could_have_left(self, row: Row | None) -> bool:
        """Whether `row` looks as it would after this write. An equal write by someone else cannot be told apart."""
        if row is None or self.action == "delete":
            return row is None and self.action == "delete"
        if "uid" in self.generated:
            return True
        untouched = [term for term in [*self.target.reach, *self.where] if term.column not in self.values]
        return self.applied_to(row) == row and matches(untouched, row)

    def unmet(self) -> ConditionFailed:
        if self.action == "create":
            cause = "it already has a row with that key. Use update, with upsert=True if the row may be new"
        elif self.where:
            cause = "the row is missing or does not meet `where`. Catch ConditionFailed if that is expected"
        else:
            cause = "it has no such row within the job's reach. Check the key, or catch ConditionFailed"
        return ConditionFailed(f"Could not {self.action} {self.key!r:.150} in {self.target.subject}: {cause}.")


def create(target: Target, values: Mapping[str, Any], generate: Callable[[Row], tuple[str, datetime]]) -> Write:
    """`generate` is given the row, and returns the uid and the time to fill in where it lacks them."""
    row = _checked(target, values) | dict(target.pins)
    if any(value is REMOVE or isinstance(value, Add) for value in row.values()):
        raise SetupError("create was given REMOVE or Add, which change a row that exists. Use update(upsert=True).")
    # Refuses what DynamoDB cannot hold, before anything is generated for it.
    to_item(row)
    given, (uid, now) = set(row), generate(row)
    if "uid" in target.keys and "uid" not in row and target.shape.types["uid"] == "S":
        row["uid"] = uid
    created = target.table.created
    if created and created not in row:
        if target.shape.types.get(created, "S") != "S":
            raise SetupError(f"The column {created!r} of {target.subject} is not text, so give it in the values.")
        row[created] = iso(now)
    key = target.key_of(row)
    expression = Expression()
    absent = expression.all_of([Term(target.keys[0], "exists", False)])
    request = expression.request(TableName=target.physical, Item=to_item(row), ConditionExpression=absent)
    return Write("create", target, key, row, request, generated=tuple(row.keys() - given))


def update(
    target: Target, key: Row, values: Mapping[str, Any], where: Sequence[Term], *, upsert: bool, now: datetime | None
) -> Write:
    changes = _checked(target, values)
    for column in target.keys:
        if changes.pop(column, key[column]) != key[column]:
            raise SetupError(f"An update cannot change the key {column!r}. Create a new row and delete this one.")
    if upsert:
        changes |= {column: value for column, value in target.pins.items() if column not in key}
    elif not changes:
        raise InvalidValue(f"The update of {target.subject} has no values. Give at least one column to change.")
    expression = Expression()
    clauses: dict[str, list[str]] = {"SET": [], "ADD": [], "REMOVE": []}
    for column, value in changes.items():
        name = expression.name(column)
        if value is REMOVE:
            clauses["REMOVE"].append(name)
        elif isinstance(value, Add):
            clauses["ADD"].append(f"{name} {expression.value(value.n)}")
        else:
            clauses["SET"].append(f"{name} = {expression.value(value)}")
    created = target.table.created
    if upsert and created and created not in changes | key and target.shape.types.get(created, "S") == "S":
        name = expression.name(created)
        clauses["SET"].append(f"{name} = if_not_exists({name}, {expression.value(now)})")
    request = expression.request(
        TableName=target.physical,
        Key=to_item(key),
        UpdateExpression=" ".join(f"{verb} {', '.join(parts)}" for verb, parts in clauses.items() if parts),
        ConditionExpression=_condition(expression, target, key, where, upsert=upsert),
    )
    return Write("update", target, key, changes, request, where, upsert)


def delete(target: Target, key: Row, where: Sequence[Term]) -> Write:
    expression = Expression()
    condition = _condition(expression, target, key, where, upsert=False)
    request = expression.request(TableName=target.physical, Key=to_item(key), ConditionExpression=condition)
    return Write("delete", target, key, {}, request, where)


def _condition(expression: Expression, target: Target, key: Row, where: Sequence[Term], *, upsert: bool) -> str:
    _refuse_other_pins(target, key)
    if not all(term.fits_expression for term in where):
        raise InvalidValue(f"`where` lists more than {MAX_IN} values for one column. Test them in the job instead.")
    if not upsert:
        return expression.all_of([Term(target.keys[0], "exists", True), *target.reach, *where])
    ours = ""
    if target.reach:
        ours = f"attribute_not_exists({expression.name(target.keys[0])}) OR {expression.all_of(target.reach)}"
    # DynamoDB refuses parentheses that are not needed.
    return f"({ours}) AND {expression.all_of(where)}" if ours and where else ours or expression.all_of(where)


def _checked(target: Target, values: Mapping[str, Any]) -> Row:
    if not isinstance(values, Mapping):
        raise SetupError(f"The values are a {type(values).__name__}. Give a dict of columns.")
    row: Row = with_sorted_sets(plain(values))
    for column, value in row.items():
        if cut(column) != column:
            raise InvalidValue(f"The column name {column!r:.80} holds half a character. Mend its text.")
        if isinstance(value, Add):
            if type(plain(value.n)) not in (int, Decimal):
                raise InvalidValue(f"Add was given a {type(value.n).__name__} for {column!r}. Give it a number.")
            row[column] = Add(plain(value.n))
        elif _holds_empty_set(value):
            raise InvalidValue(f"{column!r} holds an empty set, which DynamoDB cannot store. Use a list, or REMOVE.")
    _refuse_other_pins(target, row)
    for column, value in row.items():
        if column in target.shape.types and value is not REMOVE:
            target.store.key(target, column, value.n if isinstance(value, Add) else value)
    return row


def _holds_empty_set(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_empty_set, value.values() if isinstance(value, dict) else value))
    return isinstance(value, set) and not value


def _size(value: Any) -> int:
    match value:
        case str():
            return len(value.encode(errors="replace"))
        case bytes() | bytearray():
            return len(value)
        case dict():
            return sum(_size(name) + _size(inner) for name, inner in value.items())
        case list() | set():
            return sum(map(_size, value))
    return 1


def _refuse_other_pins(target: Target, values: Row) -> None:
    for column, pinned in target.pins.items():
        if values.get(column, pinned) != pinned:
            raise OutOfReach(
                f"This job reaches only rows of {target.subject} whose {column!r} is {pinned!r}, and was given "
                f"{values[column]!r:.80}. Leave that column out."
            )
