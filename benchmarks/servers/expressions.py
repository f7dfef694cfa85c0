"""DynamoDB's condition and update expressions, on top-level attributes. Anything else raises."""

import operator
import re
from base64 import b64decode
from decimal import Decimal
from functools import cache

_COMPARISONS = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_DECODERS = {"N": Decimal, "B": b64decode}


def holds(request, field, item):
    """Whether the request's expression in `field`, if it has one, is true of the item."""
    if field not in request:
        return True
    names, values = request.get("ExpressionAttributeNames", {}), request.get("ExpressionAttributeValues", {})

    def operand(word):
        return values[word] if word[0] == ":" else item.get(names[word] if word[0] == "#" else word)

    return _evaluate(_parse(request[field]), operand)


def updated(request, item):
    names, values = request.get("ExpressionAttributeNames", {}), request.get("ExpressionAttributeValues", {})
    item = dict(item)
    _, *clauses = re.split(r"\b(SET|REMOVE|ADD|DELETE)\b", request["UpdateExpression"])
    for verb, actions in zip(clauses[::2], clauses[1::2], strict=True):
        for action in actions.split(","):
            match verb, action.replace("=", " ").split():
                case "SET", [name, value]:
                    item[names.get(name, name)] = values[value]
                case "REMOVE", [name]:
                    item.pop(names[name], None)
                case "ADD", [name, value]:
                    before = Decimal(item.get(names.get(name, name), {"N": 0})["N"])
                    item[names.get(name, name)] = {"N": str(before + Decimal(values[value]["N"]))}
                case _:
                    raise NotImplementedError(f"{verb} {action}")
    return item


def comparable(value):
    ((kind, content),) = value.items()
    return kind, _DECODERS[kind](content) if kind in _DECODERS else content


def _compare(sign, left, right):
    if left is None or right is None or left.keys() != right.keys():
        return sign == "<>"
    return _COMPARISONS[sign](comparable(left), comparable(right))


def _evaluate(tree, operand):
    match tree:
        case "OR", *parts:
            return any(_evaluate(part, operand) for part in parts)
        case "AND", *parts:
            return all(_evaluate(part, operand) for part in parts)
        case "NOT", part:
            return not _evaluate(part, operand)
        case "attribute_exists", name:
            return operand(name) is not None
        case "attribute_not_exists", name:
            return operand(name) is None
        case "begins_with", name, prefix:
            return (operand(name) or {}).get("S", "").startswith(operand(prefix)["S"])
        case sign, left, right if sign in _COMPARISONS:
            return _compare(sign, operand(left), operand(right))
    raise NotImplementedError(tree)


@cache
def _parse(text):
    words = re.findall(r"[#:]?\w+|<>|<=|>=|[^\s,]", text)[::-1]

    def take(word):
        return bool(words) and words[-1] == word and words.pop()

    def joined(word, part):
        parts = [part()]
        while take(word):
            parts.append(part())
        return (word, *parts) if parts[1:] else parts[0]

    def either():
        return joined("OR", lambda: joined("AND", term))

    def term():
        if take("NOT"):
            return "NOT", term()
        if take("("):
            inner = either()
            if not take(")"):
                raise NotImplementedError(text)
            return inner
        first = words.pop()
        if take("("):
            return first, *iter(words.pop, ")")
        if take("IN") and take("("):
            return "OR", *(("=", first, value) for value in iter(words.pop, ")"))
        if take("BETWEEN"):
            low, _, high = words.pop(), words.pop(), words.pop()
            return "AND", (">=", first, low), ("<=", first, high)
        return words.pop(), first, words.pop()

    tree = either()
    if words:
        raise NotImplementedError(text)
    return tree
