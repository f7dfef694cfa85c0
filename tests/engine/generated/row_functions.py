"""Draws the body of a row function, as lines of Python.

A function is deterministic, and reads and writes only what belongs to its row, apart from `Add`s to one shared row
that nothing reads. So the order of the rows cannot matter. Each statement runs at most once for a row, and marks what
it makes with its own number, so that a repeat can be seen.
"""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

ORDER = '"orders", row["uid"]'
ACCOUNT = '"accounts", row["uid"]'
FIRST_NOTE = '"notes", {"owner": row["uid"], "uid": "first"}'
SHARED = '"totals", "shared"'
NOTES = '"notes", {"owner": row["uid"]}'


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


@dataclass
class Scope:
    numbers: list[str] = field(default_factory=lambda: ['row["level"]', 'column(row, "visits")'])
    """Expressions that give a whole number here, the newest last."""
    ids: list[str] = field(default_factory=list)
    """Expressions that give a generated uid or a Stripe id here."""
    written: set[str] | None = None
    """The rows that the enclosing transaction writes, if there is one: it may write each only once."""
    depth: int = 0

    def inner(self) -> "Scope":
        return replace(self, numbers=[*self.numbers], ids=[*self.ids], depth=self.depth + 1)


class RowFunction:
    def __init__(self, draw: random.Random) -> None:
        self._draw = draw
        self._step = 0

    def lines(self) -> list[str]:
        leave = f'sdk.update({ORDER}, {{"status": "done"}})'
        body = self._block(Scope(), self._draw.randint(3, 6))
        return self._draw.choice(([leave, *body], [*body, leave], body))

    def _block(self, scope: Scope, length: int) -> list[str]:
        lines = []
        for _ in range(length):
            weights = {
                self._read: 4,
                self._email: 4,
                self._payment: 3,
                self._call: 4,
                self._update: 3,
                self._add: 3,
                self._create: 2,
                self._delete: 1,
                self._count: 3,
                self._raise: 1,
            }
            if scope.depth < 2:
                weights[self._branch] = 4
            if scope.depth < 2 and scope.written is None:
                weights |= {self._transaction: 1.5, self._idempotent: 1.5}
            if scope.written is None:
                weights[self._update_where] = 1
            (statement,) = self._draw.choices(list(weights), list(weights.values()))
            self._step += 1
            lines += statement(scope, self._step)
        return lines

    def _chance(self, probability: float) -> bool:
        return self._draw.random() < probability

    def _number(self, scope: Scope) -> str:
        return scope.numbers[-1] if len(scope.numbers) > 2 and self._chance(0.7) else self._draw.choice(scope.numbers)

    def _condition(self, scope: Scope) -> str:
        if self._chance(0.15):
            return 'row["status"] == "open"'
        return f"{self._number(scope)} {self._draw.choice(('> 0', '> 1', '< 2', '% 2', '% 2 == 0'))}"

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
        if (error == "ConditionFailed" and scope.written is not None) or not self._chance(probability):
            return lines
        self._step += 1
        instead = self._draw.choice((self._count, self._email, self._add))(scope.inner(), self._step)
        return ["try:", *indented(lines), f"except {error}:", *indented(instead)]

    def _read(self, scope: Scope, step: int) -> list[str]:
        read = self._draw.choice(
            (
                f'column(sdk.read({ORDER}), "level")',
                f'column(sdk.read({ORDER}), "visits")',
                f'column(sdk.read({ACCOUNT}), "level")',
                f'column(sdk.read({ACCOUNT}), "visits")',
                f"len(list(sdk.read_list({NOTES})))",
                f'sum(column(note, "level") for note in sdk.read_list({NOTES}))',
                'len(list(sdk.read_list("orders", {"uid": row["uid"], "status": "open"})))',
            )
        )
        scope.numbers.append(f"read_{step}")
        then = self._branch(scope, step) if scope.depth < 2 and self._chance(0.5) else []
        return [f"read_{step} = {read}", *then]

    def _branch(self, scope: Scope, step: int) -> list[str]:
        lines = [f"if {self._condition(scope)}:", *indented(self._block(scope.inner(), self._draw.randint(1, 2)))]
        if self._chance(0.15):
            return [*lines, "    return None"]
        return [*lines, "else:", *indented(self._block(scope.inner(), 1))] if self._chance(0.5) else lines

    def _email(self, scope: Scope, step: int) -> list[str]:
        subject = self._draw.choice(('"News"', '"News"', f'"Step {step}"', f'"Level %d" % {self._number(scope)}'))
        quoted = self._draw.choice(scope.ids) if scope.ids and self._chance(0.5) else self._number(scope)
        send = f'sdk.send_email("shop", to=row["email"], subject={subject}, body="Step {step}: %s" % {quoted})'
        return self._caught(scope, [send], "InvalidEmail", 0.2)

    def _payment(self, scope: Scope, step: int) -> list[str]:
        amount = self._draw.choice(("5000", f"{step}00", f"{step}00 + {self._number(scope)} % 10"))
        key = f', key=row["uid"] + "-{step}"' if self._chance(0.15) else ""
        lines = [f'payment_{step} = pay(sdk, row, {amount}, row["card"]{key})']
        if self._chance(0.3):
            fallback = f'payment_{step} = pay(sdk, row, {amount}, "pm_card_mastercard")'
            lines = ["try:", *indented(lines), "except CardError:", f"    {fallback}"]
        elif self._chance(0.4):
            return self._caught(scope, lines, "CardError", 1)
        scope.ids.append(f"payment_{step}.id")
        return [*lines, f"refund(sdk, row, payment_{step})"] if self._chance(0.15) else lines

    def _call(self, scope: Scope, step: int) -> list[str]:
        quoted = self._draw.choice(scope.ids) if scope.ids and self._chance(0.5) else self._number(scope)
        said = f'"Step {step}: %s" % {quoted}'
        key = f', key=row["uid"] + "-{step}"' if self._chance(0.15) else ""
        if self._chance(0.5):
            scope.numbers.append(f"answer_{step}")
            return [f"answer_{step} = post(sdk, {self._draw.choice(('chat', 'crm'))!r}, row, {said}{key})"]
        option = self._draw.choice(("", "", ", idempotent=True", f", check=lambda: was_texted(row, {said})"))
        once = f'sdk.once("sms", lambda token=None: text(row, {said}, token){key}{option})'
        return self._caught(scope, [once], "NotMade", 0.4)

    def _update(self, scope: Scope, step: int) -> list[str]:
        target = self._target(scope, ORDER, ORDER, ACCOUNT)
        if target is None:
            return self._count(scope, step)
        changes = ['"status": "done"', f'"level": {self._number(scope)} + 1', f'"level": {step}', '"level": REMOVE']
        values = self._draw.choice([*changes, *(f'"ref": {made}' for made in scope.ids)])
        where = self._draw.choice(('{"status": "open"}', '{"level": {"lt": 2}}', '{"level": row["level"]}'))
        option = self._draw.choice(("", "", ", upsert=True", f", where={where}", f", where={where}"))
        update = [f"sdk.update({target}, {{{values}}}{option})"]
        return self._caught(scope, update, "ConditionFailed", 0.7 if "where" in option else 0.1)

    def _add(self, scope: Scope, step: int) -> list[str]:
        target = self._target(scope, ORDER, ACCOUNT, SHARED)
        if target is None:
            return self._count(scope, step)
        if target == SHARED:
            return [f'sdk.update({SHARED}, {{"add_{step}": Add(row["weight"])}})']
        upsert = ", upsert=True" if target == ACCOUNT else ""
        return [f'sdk.update({target}, {{"visits": Add(1), "add_{step}": Add(1)}}{upsert})']

    def _create(self, scope: Scope, step: int) -> list[str]:
        values = f'"owner": row["uid"], "step": {step}, "level": {self._number(scope)}'
        if self._chance(0.3) and self._target(scope, FIRST_NOTE):
            return self._caught(scope, [f'sdk.create("notes", {{{values}, "uid": "first"}})'], "ConditionFailed", 0.7)
        scope.ids.append(f'note_{step}["uid"]')
        return [f'note_{step} = sdk.create("notes", {{{values}}})']

    def _delete(self, scope: Scope, step: int) -> list[str]:
        target = self._target(scope, ORDER, ACCOUNT, FIRST_NOTE)
        if target is None:
            return self._count(scope, step)
        where = ', where={"level": {"lt": 2}}' if self._chance(0.4) else ""
        return self._caught(scope, [f"sdk.delete({target}{where})"], "ConditionFailed", 0.6)

    def _update_where(self, scope: Scope, step: int) -> list[str]:
        filters = self._draw.choice((NOTES, '"notes", {"owner": row["uid"], "level": {"lt": 3}}'))
        values = self._draw.choice(('"level": 3', f'"add_{step}": Add(1)'))
        scope.numbers.append(f"changed_{step}")
        return [f"changed_{step} = sdk.update_where({filters}, {{{values}}})"]

    def _count(self, scope: Scope, step: int) -> list[str]:
        if self._chance(0.3):
            return [f'ctx.job.count("money_{step}", row["weight"] * Decimal("0.01"))']
        return [f'ctx.job.count("count_{step}", row["weight"])']

    def _raise(self, scope: Scope, step: int) -> list[str]:
        error = self._draw.choice(("ValueError", "RuntimeError"))
        return [f"if {self._number(scope)} % 3 == {self._draw.randrange(3)}:", f'    raise {error}("Step {step}")']

    def _transaction(self, scope: Scope, step: int) -> list[str]:
        inner = replace(scope.inner(), written=set())
        body = [*self._add(inner, step), *self._block(inner, self._draw.randint(1, 3))]
        commit = self._caught(scope, [f"sdk.with_transaction(block_{step})"], "ConditionFailed", 0.5)
        return [f"def block_{step}():", *indented(body), *commit]

    def _idempotent(self, scope: Scope, step: int) -> list[str]:
        inner = replace(scope.inner(), written=set())
        body = self._block(inner, self._draw.randint(1, 3))
        body += self._count(inner, step) if self._chance(0.5) else []
        scope.numbers.append(f"kept_{step}")
        return [
            f"def block_{step}():",
            *indented([*body, f"return {self._number(inner)}"]),
            f'kept_{step} = sdk.with_idempotency(row["uid"] + ":{step}", block_{step}) or 0',
        ]
