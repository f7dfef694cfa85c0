"""What a job left behind, in one form for the engine and the oracle, and how two such outcomes differ."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from .jobs import EVERY_UID, TWIN, Row

CALLS = ("payment", "refund", "post", "text")
TAG = re.compile(r"<([^<>=]+)=([^<>]*)>")
UUID = re.compile(r"[0-9a-f-]{36}")


def tag(mark: str, value: object) -> str:
    """Labels an id or a time, which differs from run to run, with the mark of the statement that made it."""
    return f"<{mark}={value}>"


def answer_to(mark: str) -> str:
    """The id that a service gives to the call with this mark."""
    return str(1 + sum(mark.encode()) % 5)


def most_times(mark: str) -> int:
    return 2 if mark.endswith(TWIN) else 1


class Effect(NamedTuple):
    kind: str
    mark: str
    content: str

    @classmethod
    def email(cls, to: str, subject: str, body: str) -> "Effect":
        mark, _, said = body.strip().partition("|")
        return cls("email", mark, f"{subject!r} to {to}: {said}")


class Vendor:
    """The service behind `sdk.once`, and the handler's other ways of telling the test what it did."""

    def __init__(self) -> None:
        self.texts: dict[object, Effect] = {}
        self._asked: dict[str, list[str]] = defaultdict(list)
        self.set_orders: dict[frozenset, list[tuple]] = defaultdict(list)
        """Each order in which the handler was given the members of a set."""
        self.returned: set[str] = set()
        """The marks of the acts that an erratic handler was led to believe it had made."""

    def expect(self, uid: str, mark: str) -> None:
        self._asked[uid].append(mark)

    def last_asked(self, uid: str) -> tuple[str, int]:
        """The mark of the last email, post or text that a row asked for, and which act with that mark it was."""
        *earlier, mark = self._asked[uid]
        # A list that holds a twin is `[TWIN, "home", TWIN]`, so only the second twin comes after "home".
        is_second = mark.endswith(TWIN) and mark.removesuffix(TWIN) + "home" in earlier
        return mark, 1 + is_second

    def text(self, mark: str, said: str, token: object) -> str:
        # The service knows a repeat by its token.
        self.texts.setdefault(token or object(), Effect("text", mark, said))
        return answer_to(mark)

    def find_text(self, mark: str) -> str | None:
        return answer_to(mark) if any(text.mark == mark for text in list(self.texts.values())) else None

    def members_of(self, members: set) -> set:
        self.set_orders[frozenset(members)].append(tuple(members))
        return members


@dataclass
class Outcome:
    effects: list[Effect] = field(default_factory=list)
    tables: dict[str, list[Row]] = field(default_factory=dict)
    status: str = "completed"
    done: int = 0
    failed: int = 0
    failures: list[tuple[str, str]] = field(default_factory=list)
    """The step and row of each, as in `loop_1/ana`, and its code."""
    counts: dict[str, Any] = field(default_factory=dict)
    result: Any = None

    def facts(self) -> list[str]:
        facts = [f"{kind}: {mark}: {content}" for kind, mark, content in self.effects]
        for table, rows in self.tables.items():
            for row in rows:
                uid = tag(row["mark"], row["uid"]) if UUID.fullmatch(row["uid"]) else row["uid"]
                name = f"table: {table}[{row.get('owner', '')} {uid}]"
                columns = row.keys() - {"uid", "owner", "created_at", "tags"}
                facts += [name, *(f"{name} {column} is {row[column]}" for column in columns)]
        facts += [f"failure: {row}: {code}" for row, code in self.failures]
        facts += [f"count: {name} is {Decimal(str(total)).normalize():f}" for name, total in self.counts.items()]
        return [*facts, f"run: {self.status}, {self.done} done, {self.failed} failed", f"result: {self.result}"]

    def times_made(self) -> Counter[tuple[str, str]]:
        """How often each marked act was made, whatever its content, by kind and mark."""
        made = Counter((kind, mark) for kind, mark, _ in self.effects if "/" in mark)
        for rows in self.tables.values():
            for row in rows:
                if UUID.fullmatch(row["uid"]):
                    made["create", row["mark"]] += 1
                for column in row:
                    # One `update_where` adds to several rows, so the highest of them counts.
                    if "/" in column:
                        made["add", column] = max(made["add", column], int(row[column]))
                # Each row adds its own power of ten to the shared balance.
                for power, uid in enumerate(EVERY_UID):
                    made["balance", uid] += int(row.get("balance", 0)) // 10**power % 10
        return +made


def without_ids(text: str) -> str:
    return TAG.sub(r"<\1>", text)


def differences(expected: Outcome, found: Outcome) -> list[str]:
    """One line for each. Ids and times may differ, but each must have one value wherever it is quoted."""
    facts = found.facts()
    wanted, got = (Counter(map(without_ids, each)) for each in (expected.facts(), facts))
    lines = [f"{fact}: {got[fact]} times, not {wanted[fact]}" for fact in wanted | got if wanted[fact] != got[fact]]
    values, marks = defaultdict(set), defaultdict(set)
    for mark, value in TAG.findall("\n".join(facts)):
        values[mark].add(value)
        marks[value].add(mark)
    lines += [f"id: {mark} is each of {sorted(ids)}" for mark, ids in values.items() if len(ids) > most_times(mark)]
    shared = {value: users for value, users in marks.items() if UUID.fullmatch(value) and len(users) > 1}
    lines += [f"id: {sorted(users)} share {value}" for value, users in shared.items()]
    return sorted(lines)


def repeats(outcome: Outcome) -> list[str]:
    """One line for each act that a firing made more often than its statement asks for."""
    # An email is known by its subject, so a retry that takes another branch may rightly send a second "News".
    shared = {mark for kind, mark, content in outcome.effects if kind == "email" and content.startswith("'News'")}
    return [
        f"repeat: {kind} {mark} was made {times} times"
        for (kind, mark), times in sorted(outcome.times_made().items())
        if times > most_times(mark) and mark not in shared
    ]
