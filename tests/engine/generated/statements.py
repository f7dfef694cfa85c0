"""Draws the statements of a row's function, or of the code around the loops, as lines of Python.

The code is deterministic. A row reads and writes only what belongs to it, apart from sums in one shared row, so the
order of the rows cannot matter. Code outside the loops touches any row, and catches every error that it can cause.

Each act carries a *mark*, such as `loop_1/ana/7`: its step, row and statement. So a repeat can be seen and traced.
"""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

ACCOUNT = '"accounts", row["uid"]'
FIRST_NOTE = '"notes", {"owner": row["uid"], "uid": "first"}'
SHARED = '"totals", "shared"'
NOTES = '"notes", {"owner": row["uid"]}'


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


@dataclass
class Scope:
    table: str | None = None
    """The table that holds `row`, if one does."""
    outside: bool = False
    numbers: list[str] = field(default_factory=list)
    """Expressions that give a whole number here, the newest last."""
    ids: list[str] = field(default_factory=list)
    """Expressions that give a generated id or a time here, as text from `tag`."""
    written: set[str] | None = None
    """The rows that the enclosing transaction writes, if there is one: it may write each only once."""
    may_start: bool = True
    """False in a `with_transaction`, which refuses to start a job."""
    in_hook: bool = False
    in_for: bool = False
    depth: int = 0

    def inner(self, **changes) -> "Scope":
        return replace(self, numbers=[*self.numbers], ids=[*self.ids], **{"depth": self.depth + 1, **changes})

    @property
    def own_rows(self) -> list[str]:
        if self.outside:
            return [ACCOUNT, '"orders", "ana"']
        return [ACCOUNT, *([f'"{self.table}", row["uid"]'] * 2 if self.table else [])]

    def mark(self, statement: int) -> str:
        return f'f"{{at}}/{statement}{"/{member}" if self.in_for else ""}"'


class Statements:
    def __init__(self, draw: random.Random) -> None:
        self._draw = draw
        self._statement = 0

    def block(self, scope: Scope, length: int) -> list[str]:
        lines = []
        for _ in range(length):
            weights = self._weights(scope)
            (statement,) = self._draw.choices(list(weights), list(weights.values()))
            lines += statement(scope, self.next_number())
        return lines

    def next_number(self) -> int:
        self._statement += 1
        return self._statement

    def chance(self, probability: float) -> bool:
        return self._draw.random() < probability

    def number(self, scope: Scope) -> str:
        if scope.numbers and self.chance(0.5):
            return scope.numbers[-1]
        return self._draw.choice([*scope.numbers, 'column(row, "level")'])

    def condition(self, scope: Scope) -> str:
        if not scope.outside and self.chance(0.15):
            return 'row["status"] == "open"'
        return f"{self.number(scope)} {self._draw.choice(('> 0', '> 1', '< 2', '% 2', '% 2 == 0'))}"

    def quoted(self, scope: Scope) -> str:
        return self._draw.choice(scope.ids) if scope.ids and self.chance(0.6) else self.number(scope)

    def _weights(self, scope: Scope) -> dict:
        weights = {self._email: 4, self._payment: 3, self._post: 2.5, self._once: 2.5}
        weights |= {self._add: 3, self._create: 2, self._count: 3}
        if scope.may_start:
            weights[self._start] = 0.7
        if scope.in_for:
            return weights
        weights |= {self._read: 7 if scope.outside else 4, self._new_id: 2.5, self._update: 4, self._delete: 1}
        if not scope.outside:
            weights[self._raise] = 1.5
        if scope.depth < 2:
            weights[self._branch] = 3
        if scope.written is None:
            weights[self._update_where] = 1
        if scope.depth < 2 and scope.written is None:
            weights |= {self._transaction: 1.5, self._idempotent: 1.5, self._for: 0.7 if scope.outside else 2}
        return weights

    def _target(self, scope: Scope, *targets: str) -> str | None:
        free = [target for target in targets if target not in (scope.written or ())]
        if not free:
            return None
        target = self._draw.choice(free)
        if scope.written is not None:
            scope.written.add(target)
        return target

    def _caught(self, scope: Scope, lines: list[str], error: str, probability: float) -> list[str]:
        # A transaction's conditions are checked when it commits, so there is nothing to catch inside it.
        if error == "ConditionFailed" and scope.written is not None:
            return lines
        if not scope.outside and not self.chance(probability):
            return lines
        instead = self._draw.choice((self._count, self._email, self._add))(scope.inner(), self.next_number())
        return ["try:", *indented(lines), f"except {error}:", *indented(instead)]

    def _key(self, scope: Scope, statement: int) -> str:
        return f", key={scope.mark(statement)}" if self.chance(0.12) else ""

    def _read(self, scope: Scope, statement: int) -> list[str]:
        reads = [f'column(sdk.read({row}), "{name}")' for row in scope.own_rows for name in ("level", "visits")]
        reads += [f"len(list(sdk.read_list({NOTES})))", f'sum(column(one, "level") for one in sdk.read_list({NOTES}))']
        if scope.outside:
            reads += [f'column(sdk.read({SHARED}), "total")', 'len(list(sdk.read_list("orders", OPEN)))'] * 3
            reads += ['len(list(sdk.read_list("notes", None)))', 'column(sdk.read("settings", "shop"), "level")']
            reads += ['column(sdk.read("settings", "shop", live=True), "level")'] * self.chance(0.3)
        elif scope.table:
            reads.append(f'len(list(sdk.read_list("{scope.table}", {{"uid": row["uid"], "status": "open"}})))')
        scope.numbers.append(f"read_{statement}")
        then = self._branch(scope, statement) if scope.depth < 2 and self.chance(0.5) else []
        return [f"read_{statement} = {self._draw.choice(reads)}", *then]

    def _new_id(self, scope: Scope, statement: int) -> list[str]:
        scope.ids.append(f"id_{statement}")
        value = self._draw.choice(("sdk.uuid()", "sdk.now().isoformat()"))
        return [f"id_{statement} = tag({scope.mark(statement)}, {value})"]

    def _branch(self, scope: Scope, statement: int) -> list[str]:
        lines = [f"if {self.condition(scope)}:", *indented(self.block(scope.inner(), self._draw.randint(1, 2)))]
        if self.chance(0.05 if scope.outside else 0.15):
            return [*lines, "    return None"]
        return [*lines, "else:", *indented(self.block(scope.inner(), 1))] if self.chance(0.5) else lines

    def _for(self, scope: Scope, statement: int) -> list[str]:
        members = 'members_of(row["tags"])' if scope.table and self.chance(0.6) else 'row["phones"]'
        return [f"for member in {members}:", *indented(self.block(scope.inner(in_for=True), self._draw.randint(1, 2)))]

    def _email(self, scope: Scope, statement: int) -> list[str]:
        mark = scope.mark(statement)
        if scope.written is None and not scope.in_hook and self.chance(0.12):
            send = 'email(sdk, row, row["uid"], "The same each time.", "News")'
        else:
            subject = self._draw.choice(('"News"', mark, f'{mark} + " at %s" % {self.quoted(scope)}'))
            send = f"email(sdk, row, {mark}, {self.quoted(scope)}, {subject}{self._key(scope, statement)})"
        return [send] if scope.outside else self._caught(scope, [send], "InvalidEmail", 0.2)

    def _payment(self, scope: Scope, statement: int) -> list[str]:
        mark, name = scope.mark(statement), f"payment_{statement}"
        amount = self._draw.choice(("5000", f"{statement}00 + {self.number(scope)} % 10"))
        lines = [f'{name} = pay(sdk, {mark}, {amount}, row["card"]{self._key(scope, statement)})']
        if self.chance(0.3):
            fallback = f'{name} = pay(sdk, {mark}, {amount}, "pm_card_mastercard")'
            lines = ["try:", *indented(lines), "except CardError:", f"    {fallback}"]
        elif scope.outside or self.chance(0.4):
            return self._caught(scope, lines, "CardError", 1)
        if scope.in_for:
            return lines
        scope.ids.append(f"id_{statement}")
        lines.append(f"id_{statement} = tag({mark}, {name}.id)")
        return [*lines, f"refund(sdk, {mark}, {name})"] if self.chance(0.15) else lines

    def _post(self, scope: Scope, statement: int) -> list[str]:
        connection = self._draw.choice(("chat", "crm"))
        arguments = f"{scope.mark(statement)}, {self.quoted(scope)}{self._key(scope, statement)}"
        return self._answered(scope, statement, f'post(sdk, row, "{connection}", {arguments})', "Rejected")

    def _once(self, scope: Scope, statement: int) -> list[str]:
        mark = scope.mark(statement)
        name = self._draw.choice(('"sms"', mark))
        # `check` looks for the mark, so it could not tell the two calls for a member that a list holds twice.
        option = self._draw.choice(("", "", ", idempotent=True", "" if scope.in_for else ", checked=True"))
        arguments = f"{name}, {mark}, {self.quoted(scope)}{self._key(scope, statement)}{option}"
        return self._answered(scope, statement, f"text(sdk, row, {arguments})", "NotMade")

    def _answered(self, scope: Scope, statement: int, call: str, refusal: str) -> list[str]:
        if not scope.outside and self.chance(0.3):
            return self._caught(scope, [call], refusal, 1)
        scope.numbers.append(f"answer_{statement}")
        return [f"answer_{statement} = {call}"]

    def _start(self, scope: Scope, statement: int) -> list[str]:
        return [f'ctx.job.start("child", {{"mark": {scope.mark(statement)}, "said": str({self.quoted(scope)})}})']

    def _update(self, scope: Scope, statement: int) -> list[str]:
        target = self._target(scope, *scope.own_rows, *[SHARED] * scope.outside)
        if target is None:
            return self._count(scope, statement)
        if target == SHARED:
            return [f'sdk.update({SHARED}, {{"total": 0}})']
        changes = ['"status": "done"', f'"level": {self.number(scope)} + 1', f'"level": {statement}', '"level": REMOVE']
        values = self._draw.choice([*changes, *(f'"ref": {made}' for made in scope.ids)])
        where = self._draw.choice(("OPEN", '{"level": {"lt": 2}}', '{"level": column(row, "level")}'))
        option = self._draw.choice(("", "", ", upsert=True" if target == ACCOUNT else "", f", where={where}"))
        update = [f"sdk.update({target}, {{{values}}}{option})"]
        return self._caught(scope, update, "ConditionFailed", 0.7 if "where" in option else 0.2)

    def _add(self, scope: Scope, statement: int) -> list[str]:
        target = self._target(scope, ACCOUNT, SHARED, *scope.own_rows[1:2] * (not scope.outside))
        if target is None:
            return self._count(scope, statement)
        values = '"total": Add(1)' if target == SHARED else '"visits": Add(1)'
        values += f", {scope.mark(statement)}: Add(1)" if self.chance(0.7) else ""
        if target == ACCOUNT and self.chance(0.25):
            debit = f'sdk.update({ACCOUNT}, {{"level": Add(-1), {values}}}, where={{"level": {{"gte": 1}}}})'
            return self._caught(scope, [debit], "ConditionFailed", 0.8)
        return [f"sdk.update({target}, {{{values}}}{', upsert=True' if target == ACCOUNT else ''})"]

    def _create(self, scope: Scope, statement: int) -> list[str]:
        values = f'"owner": row["uid"], "mark": {scope.mark(statement)}, "level": {self.number(scope)}'
        if self.chance(0.3) and self._target(scope, FIRST_NOTE):
            return self._caught(scope, [f'sdk.create("notes", {{{values}, "uid": "first"}})'], "ConditionFailed", 0.7)
        scope.ids.append(f"id_{statement}")
        return [f'id_{statement} = tag({scope.mark(statement)}, sdk.create("notes", {{{values}}})["uid"])']

    def _delete(self, scope: Scope, statement: int) -> list[str]:
        target = self._target(scope, *scope.own_rows[:2], FIRST_NOTE)
        if target is None:
            return self._count(scope, statement)
        where = ', where={"level": {"lt": 2}}' if self.chance(0.4) else ""
        return self._caught(scope, [f"sdk.delete({target}{where})"], "ConditionFailed", 0.6)

    def _update_where(self, scope: Scope, statement: int) -> list[str]:
        rows = [NOTES, '"notes", {"owner": row["uid"], "level": {"lt": 3}}', *['"orders", OPEN'] * scope.outside]
        values = self._draw.choice(('"level": 3', f"{scope.mark(statement)}: Add(1)"))
        scope.numbers.append(f"changed_{statement}")
        return [f"changed_{statement} = sdk.update_where({self._draw.choice(rows)}, {{{values}}})"]

    def _count(self, scope: Scope, statement: int) -> list[str]:
        amount = self._draw.choice(('row["weight"]', 'row["weight"]', 'row["weight"] * Decimal("0.01")'))
        return [f'ctx.job.count("count_{statement}", {amount})']

    def _raise(self, scope: Scope, statement: int) -> list[str]:
        when = 'row["bug"]' if self.chance(0.5) else f"{self.number(scope)} % 3 == {self._draw.randrange(3)}"
        return [f"if {when}:", f'    raise ValueError("Statement {statement}")']

    def _transaction(self, scope: Scope, statement: int) -> list[str]:
        inner = scope.inner(written=set(), may_start=False)
        body = [*self._add(inner, statement), *self.block(inner, self._draw.randint(1, 3))]
        commit = self._caught(scope, [f"sdk.with_transaction(block_{statement})"], "ConditionFailed", 0.5)
        return [f"def block_{statement}():", *indented(body), *commit]

    def _idempotent(self, scope: Scope, statement: int) -> list[str]:
        inner = scope.inner(written=set())
        body = [*self.block(inner, self._draw.randint(1, 3)), f"return {self.number(inner)}"]
        call = [f"kept_{statement} = sdk.with_idempotency({scope.mark(statement)}, block_{statement}) or 0"]
        commit = self._caught(scope, call, "ConditionFailed", 0.2)
        if commit is call:
            scope.numbers.append(f"kept_{statement}")
        return [f"def block_{statement}():", *indented(body), *commit]
