"""Checks the text of a job's SQL: for clauses that paging would break, and for what ends or outlives a transaction."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from eachturn.errors import SetupError

_COMMENT = r"--[^\n]*|/\*.*?\*/"
_QUOTED = r"""\bE'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"|`[^`]*`|\[[\w ]+\]|(?<!\w)(?P<tag>\$\w*\$).*?(?P=tag)"""
_NOT_CODE = re.compile(rf"(?P<comment>{_COMMENT})|{_QUOTED}", re.IGNORECASE | re.DOTALL)
# A word after a dot, a colon or AS is a name, as is one that `%(` opens. SQLite lets a column be called offset.
_CLAUSE = re.compile(
    r"\bAS\s+(?:LIMIT|OFFSET)\b|%\(\w+\)s|[();]|(?<![\w.:@$])(?:"
    r"(?P<order>ORDER\s+BY)\b|(?P<one>LIMIT\s+1\s*(?=\))|FETCH\s+(?:FIRST|NEXT)\s+(?:1\s+)?ROW)"
    r"|(?P<limit>LIMIT\b|FETCH(?=\s+(?:FIRST|NEXT)\b)|OFFSET(?=\s+(?:[\d?(]|[:$]\w|%[s(]))))",
    re.IGNORECASE,
)
_NAME = r"""\w+|"[^"]+"|`[^`]+`|\[[^]]+\]"""
_QUALIFIED = re.compile(rf"(?:(?:{_NAME})\.)*({_NAME})")
_ALIASED = re.compile(rf"(.+?)\s+AS\s+({_NAME})", re.IGNORECASE | re.DOTALL)
_SELECT_LIST = re.compile(r"\bSELECT\s+(?:(?:DISTINCT|ALL)\s+)?(.+?)\bFROM\b", re.IGNORECASE | re.DOTALL)
# A key is never NULL, so it does not matter where NULLs would be sorted.
_SORT_TERM = re.compile(r"(.*?)(?:\s+(ASC|DESC))?(?:\s+NULLS\s+(?:FIRST|LAST))?", re.IGNORECASE | re.DOTALL)
_ENDS_TRANSACTION = re.compile(
    r"(?:^|;)\s*(?:COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!(?:\s+WORK|\s+TRANSACTION)?\s+TO\b))\b",
    re.IGNORECASE,
)
_SETS_SESSION = re.compile(
    r"(?:^|;)\s*SET\s+(?!LOCAL\b|CONSTRAINTS\b|TRANSACTION\b|\s)"
    r"|\bset_config\s*\((?:[^()]|\([^()]*\))*,\s*(?:false|%\((?P<is_local>\w+)\)s)(?:::\w+)?\s*\)",
    re.IGNORECASE,
)
# What gives the time at which the transaction began.
_CLOCK = re.compile(
    r"(?<![\w.])(?:(?:pg_catalog\.)?(?P<function>now|transaction_timestamp)\s*\(\s*\)"
    r"|(?P<word>current_timestamp|current_date|current_time|localtimestamp|localtime)\b(?P<digits>\s*\(\d\))?)",
    re.IGNORECASE,
)
_CLOCK_TYPES = {"current_date": "date", "current_time": "timetz", "localtimestamp": "timestamp", "localtime": "time"}
# What picks rows by their rank or by chance, or reads a clock that `at_time` cannot set.
_UNSTEADY = re.compile(
    r"\)\s*OVER\b|\bTABLESAMPLE\b|\b(?:random|clock_timestamp|statement_timestamp|timeofday|age)\s*\(", re.IGNORECASE
)
_CLOCK_LITERAL = re.compile(r"'(?:now|today|tomorrow|yesterday)'", re.IGNORECASE)


def _masked(query: str) -> tuple[str, str]:
    """Returns the query with its comments masked, and that again with its quoted text masked and no final semicolon.

    Each mask has as many characters as it hides, so that offsets still match the query.
    """
    uncommented = _NOT_CODE.sub(lambda found: " " * len(found[0]) if found["comment"] else found[0], query)
    return uncommented, _NOT_CODE.sub(lambda found: "_" * len(found[0]), uncommented).rstrip("; \t\r\n")


def without_end(query: str) -> str:
    """The query without the semicolon and the comments at its end."""
    return query[: len(_masked(query)[1])]


def has_several_statements(query: str) -> bool:
    return ";" in _masked(query)[1]


def ends_transaction(query: str) -> bool:
    """Whether one of the statements is a COMMIT, a ROLLBACK or the like. Going back to a savepoint is not."""
    return _ENDS_TRANSACTION.search(_masked(query)[1]) is not None


def sets_session(query: str, params: Any) -> bool:
    """Whether one of the statements makes a setting that stays on the connection after its transaction.

    `params` are those that the driver is given: a dict, or a list of them.
    """
    each = params if isinstance(params, list) else [params]
    return any(
        (name := found["is_local"]) is None or any(one.get(name) is False for one in each)
        for found in _SETS_SESSION.finditer(_masked(query)[1])
    )


def is_unsteady(query: str) -> bool:
    """Whether a row can leave the query's result although nobody has changed it, other than by `reads_clock`."""
    uncommented, code = _masked(query)
    return bool(_UNSTEADY.search(code) or _CLOCK_LITERAL.search(uncommented))


def reads_clock(query: str) -> bool:
    return _CLOCK.search(_masked(query)[1]) is not None


def at_time(query: str, moment: datetime) -> str:
    """The query with `now()`, CURRENT_DATE and their like set to a moment. Each keeps its type and its name."""
    for found in reversed(list(_CLOCK.finditer(_masked(query)[1]))):
        name = (found["function"] or found["word"]).lower()
        kind = _CLOCK_TYPES.get(name, "timestamptz") + (found["digits"] or "")
        fixed = f"""(SELECT CAST(timestamptz '{moment.isoformat()}' AS {kind}) AS "{name}")"""
        query = query[: found.start()] + fixed + query[found.end() :]
    return query


def check_query(query: str, key: list[str], descending: bool) -> tuple[str, bool]:
    """Returns the query without its final semicolon, and whether a subquery in it is limited to several rows.

    Raises if the query has a limit of its own, or an order other than the key's.
    """
    uncommented, code = _masked(query)
    depth, order, has_inner_limit = 0, None, False
    for found in _CLAUSE.finditer(code):
        depth += (found[0] == "(") - (found[0] == ")")
        if found[0] == ";":
            raise SetupError("sql_rows was given several statements. Give it the text of one SELECT.")
        if depth > 0:
            has_inner_limit |= bool(found["limit"])
        elif found["limit"] or found["one"]:
            raise SetupError(
                f"The query of sql_rows has its own {found[0].split()[0].upper()}, which would apply afresh to each "
                "page. Take it out. To stop after so many rows, give the loop limit=."
            )
        elif found["order"]:
            order = slice(found.end(), len(code))
    terms = _sort_terms(uncommented, code, order) if order else []
    # The key is unique, so its order also satisfies an ORDER BY that has fewer terms than it, or more.
    if any(term != (bare(column), descending) for term, column in zip(terms, key, strict=False)):
        raise SetupError(
            f"The query of sql_rows has an ORDER BY, but its rows come in the order of its key= ({', '.join(key)}). "
            "Take it out, and choose the order with key= and descending=. If DISTINCT ON needs it, use a subquery."
        )
    return query[: len(code)], has_inner_limit


def _sort_terms(text: str, code: str, order: slice) -> list[tuple[str | None, bool]]:
    """For each term of the ORDER BY, the column of the result that it names, if any, and whether it descends.

    ORMs name a column as `"shop"."id"`, by its position, or by the expression that the query gives an alias.
    """
    outer = _outside_parentheses(code)
    listed = _SELECT_LIST.search(outer)
    selected = [_selected(item) for item in _items(text, outer, slice(*listed.span(1)))] if listed else []
    names = dict(selected) | {name: name for _, name in selected if name}
    for position, (expression, name) in enumerate(selected, 1):
        if expression.endswith("*"):
            break
        names[str(position)] = name
    terms = filter(None, map(_SORT_TERM.fullmatch, _items(text, outer, order)))
    return [(names.get(bare(term[1])) or _column(term[1]), (term[2] or "").upper() == "DESC") for term in terms]


def _outside_parentheses(code: str) -> str:
    """Masks all that is in parentheses, with as many characters."""
    count = 1
    while count:
        code, count = re.subn(r"\([^()]*\)", lambda found: "#" * len(found[0]), code)
    return code


def _items(text: str, outer: str, part: slice) -> Iterator[str]:
    """Splits a part of the query at the commas that are in neither quotes nor parentheses."""
    for found in re.finditer(r"[^,]+", outer[part]):
        yield text[part][found.start() : found.end()].strip()


def _selected(item: str) -> tuple[str, str | None]:
    """An item of the SELECT list, as its expression and the name that it has in the result."""
    aliased = _ALIASED.fullmatch(item)
    return (bare(aliased[1]), bare(aliased[2])) if aliased else (bare(item), _column(item))


def _column(expression: str) -> str | None:
    found = _QUALIFIED.fullmatch(expression)
    return bare(found[1]) if found else None


def bare(name: str) -> str:
    """A name or an expression without its quotes, in lower case."""
    return re.sub(r'["`\[\]]', "", name).lower()
