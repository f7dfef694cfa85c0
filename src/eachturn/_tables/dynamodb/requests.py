"""What a create, update or delete asks of DynamoDB, with the job's reach in its condition. No I/O."""

from __future__ import annotations

from typing import Any

from eachturn._model.app import REMOVE, Add
from eachturn._model.encoding.codec import to_item
from eachturn._tables.dynamodb.expressions import Expression
from eachturn._tables.filters import MAX_IN, Term
from eachturn._tables.writes import Write
from eachturn.errors import InvalidValue

_MAX_EXPRESSION = 4_096
_MAX_ROW_BYTES = 400 * 2**10


def request_of(write: Write) -> dict[str, Any]:
    target, expression = write.target, Expression()
    if write.action == "create":
        absent = expression.all_of([Term(target.keys[0], "exists", False)])
        return expression.request(TableName=target.physical, Item=to_item(write.values), ConditionExpression=absent)
    return expression.request(
        TableName=target.physical,
        Key=to_item(write.key),
        UpdateExpression=_changes(expression, write),
        ConditionExpression=_condition(expression, write),
    )


def check(write: Write) -> None:
    request, subject = request_of(write), write.target.subject
    if any(len(request.get(part, "")) > _MAX_EXPRESSION for part in ("UpdateExpression", "ConditionExpression")):
        raise InvalidValue(
            f"The {write.action} in {subject} names too many columns or values for DynamoDB's 4 KB "
            "expressions. Split it, or keep the columns in one dict."
        )
    if (size := size_of(write)) > _MAX_ROW_BYTES:
        raise InvalidValue(
            f"The values for {subject} take {size:,} bytes, and a DynamoDB row holds 400 KB. Keep large data in S3."
        )


def _changes(expression: Expression, write: Write) -> str:
    clauses: dict[str, list[str]] = {"SET": [], "ADD": [], "REMOVE": []}
    for column, value in write.values.items():
        name = expression.name(column)
        if value is REMOVE:
            clauses["REMOVE"].append(name)
        elif isinstance(value, Add):
            clauses["ADD"].append(f"{name} {expression.value(value.n)}")
        else:
            clauses["SET"].append(f"{name} = {expression.value(value)}")
    target = write.target
    created = target.table.created
    if (
        write.upsert
        and created
        and created not in {**write.key, **write.values}
        and target.shape.types.get(created, "S") == "S"
    ):
        name = expression.name(created)
        clauses["SET"].append(f"{name} = if_not_exists({name}, {expression.value(write.now)})")
    return " ".join(f"{verb} {', '.join(parts)}" for verb, parts in clauses.items() if parts)


def _condition(expression: Expression, write: Write) -> str:
    target, where = write.target, write.conditions
    if not all(term.fits_expression for term in where):
        raise InvalidValue(f"`where` lists more than {MAX_IN} values for one column. Test them in the job instead.")
    if not write.upsert:
        return expression.all_of([Term(target.keys[0], "exists", True), *target.reach, *where])
    ours = ""
    if target.reach:
        ours = f"attribute_not_exists({expression.name(target.keys[0])}) OR {expression.all_of(target.reach)}"
    # DynamoDB refuses parentheses that are not needed.
    return f"({ours}) AND {expression.all_of(where)}" if ours and where else ours or expression.all_of(where)


def size_of(write: Write) -> int:
    """Never more than DynamoDB counts, so that nothing it would take is refused."""
    return _size({**write.key, **write.values})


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
