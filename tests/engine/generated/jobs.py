"""A drawn job: its rows, and its handler module as text, so that what a failure prints is what ran."""

import random
from dataclasses import dataclass, field
from typing import Any

from .statements import SHARED, Scope, Statements, indented

Row = dict[str, Any]

UIDS = {"orders": ("ana", "bo", "cy", "di", "ed", "flo"), "members": ("gus", "hal"), "items": ("ivy", "jo", "kit")}
EVERY_UID = [uid for uids in UIDS.values() for uid in uids]
OUTSIDE = "outside"
"""Stands for the step and the row in whatever a job does outside its loops."""
TWIN = "twin"
"""The member that a list holds twice, so its acts are rightly made twice."""
FLAWS = {"email": "no address", "card": "pm_card_chargeDeclined", "blocked": True, "bug": True}

# The module imports nothing. The engine and the oracle each supply their own `Add`, `ConditionFailed` and so on.
PRELUDE = """\
OPEN, DONE = {"status": "open"}, {"status": "done"}


class Rejected(Exception):
    pass


def column(row, name):
    return -1 if row is None else row.get(name) or 0


def totals(result):
    counts = {name: int(total * 100) for name, total in sorted(result.counts.items())}
    return f"{result.done} done, {result.failed} failed, {counts}, values of {sorted(result.values())}"


def email(sdk, row, mark, said, subject, **options):
    vendor.expect(row["uid"], mark)
    sdk.send_email("shop", to=row["email"], subject=subject, body=f"{mark}|{said}", **options)


def pay(sdk, mark, amount, card, key=None):
    params = {"amount": amount, "currency": "usd", "payment_method": card, "confirm": True, "metadata": {"mark": mark}}
    return sdk.stripe("shop").v1.payment_intents.create(params, {"idempotency_key": key} if key else {})


def refund(sdk, mark, payment):
    sdk.stripe("shop").v1.refunds.create({"payment_intent": payment.id, "metadata": {"mark": mark}})


def post(sdk, row, connection, mark, said, path="/messages", **options):
    vendor.expect(row["uid"], mark)
    path = "/blocked" if row["blocked"] else path
    answer = sdk.http(connection).post(path, json={"mark": mark, "said": str(said)}, **options)
    if answer.status_code != 200:
        raise Rejected
    return int(answer.json()["id"])


def text(sdk, row, name, mark, said, checked=False, **options):
    def send(token=None):
        if row["blocked"]:
            raise NotMade("No such number.")
        return vendor.text(mark, str(said), token)

    vendor.expect(row["uid"], mark)
    if checked:
        options["check"] = lambda: vendor.find_text(mark)
    return int(sdk.once(name, send, **options))
"""


def row(uid: str, **columns: Any) -> Row:
    usual = {"status": "open", "level": 1, "email": f"{uid}@example.com", "card": "pm_card_visa"}
    weight = 10 ** [*EVERY_UID, OUTSIDE].index(uid)
    return {"uid": uid, **usual, "blocked": False, "bug": False, "weight": weight, "phones": ["home"], **columns}


@dataclass(frozen=True)
class Job:
    source: str
    """The handler module, less its `PRELUDE`."""
    orders: list[Row]
    members: list[Row] = field(default_factory=list)
    items: list[Row] = field(default_factory=list)
    """A list for `each_in`, which the module knows as `ITEMS`."""
    boss: Row = field(default_factory=lambda: row(OUTSIDE))
    """What `row` is outside the loops. The module knows it as `BOSS`."""
    indexed: bool = False
    widths: tuple[str, ...] = ("single", "threads", "lanes")

    @property
    def tables(self) -> dict[str, list[Row]]:
        uids = [one["uid"] for one in (self.boss, *self.orders, *self.members, *self.items)]
        return {
            "orders": self.orders,
            "members": self.members,
            "accounts": [{"uid": uid, "level": 3 - n % 4} for n, uid in enumerate(uids) if n != 3],
            "notes": [{"owner": uid, "uid": "first", "level": 1} for uid in uids[::2]],
            "totals": [{"uid": "shared", "total": 5}],
            "settings": [{"uid": "shop", "level": 2}],
        }

    @property
    def branches_on_totals(self) -> bool:
        """Whether the handler itself, and not a row, has a condition on a loop's result."""
        return "\n    if result_" in self.source

    def __str__(self) -> str:
        lists = {**self.tables, "ITEMS": self.items, "BOSS": [self.boss]}
        rows = [f"# {name}: {one}" for name, rows in lists.items() for one in rows]
        return "\n".join([*rows, f"# orders are {'queried by status' if self.indexed else 'scanned'}", self.source])


def draw_job(seed: int) -> Job:
    draw = random.Random(f"job {seed}")
    handler = _Handler(draw)
    is_iterable = seed % 8 == 7
    source = "\n".join(handler.iterable() if is_iterable else handler.function(uses_next=seed % 8 == 3))

    def rows(name: str, count: int) -> list[Row]:
        drawn = []
        for uid in UIDS[name][:count]:
            flaws = {column: value for column, value in FLAWS.items() if draw.random() < 0.17}
            # These numbers collide in a hash table, so the order of their set depends on how it was built.
            tags = {"tags": draw.choice(({0, 8, 16}, {"red", "blue"}))} if name != "items" else {}
            phones = draw.choice((["home"], ["work", "home"], [TWIN, "home", TWIN]))
            status = "done" if draw.random() < 0.12 else "open"
            drawn.append(row(uid, level=draw.randrange(4), status=status, phones=phones, **tags, **flaws))
        return drawn

    card = FLAWS["card"] if draw.random() < 0.3 else "pm_card_visa"
    return Job(
        source=source,
        orders=rows("orders", draw.choice((2, 3, 3, 3, 3, 3, 4, 6))),
        members=rows("members", 2 * ('"members"' in source)),
        items=rows("items", 3 * ("ITEMS" in source)),
        boss=row(OUTSIDE, card=card, phones=["work", "home"]),
        indexed=draw.random() < 0.5,
        widths=("single",) if is_iterable or handler.shares_balance else ("single", "threads", "lanes"),
    )


class _Handler:
    """Draws the shape of a handler: its loops, their conditions, and the code around them."""

    def __init__(self, draw: random.Random) -> None:
        self._draw = draw
        self._statements = Statements(draw)
        self._chance = self._statements.chance
        self._suffix = ""
        """What a step's name ends with. With `next`, each position needs steps of its own."""
        self.shares_balance = False

    def function(self, *, uses_next: bool) -> list[str]:
        self._suffix = "@{position}" if uses_next else ""
        scope = Scope(outside=True, numbers=["position"] * uses_next)
        lines = ["position = ctx.job.position or 0"] * uses_next
        lines.append(f'sdk, row, at = ctx.sdk, BOSS, {"f" * uses_next}"{OUTSIDE}{self._suffix}/{OUTSIDE}"')
        if self._chance(0.08):
            lines.append('ctx.job.every_turn(lambda: sdk.update("beats", "job", {"beats": Add(1)}, upsert=True))')
        for number in range(1, self._draw.choice((1, 2) if uses_next else (1, 2, 2, 2, 3)) + 1):
            lines += self._statements.block(scope, self._draw.randint(0, 3))
            lines += self._step(scope, number)
        lines += self._statements.block(scope, self._draw.randint(0, 3))
        lines += ["if position == 0:", "    return ctx.job.next(1)"] * uses_next
        return ["@patient", "def handler(data, ctx):", *indented([*lines, self._return(scope)])]

    def iterable(self) -> list[str]:
        table = self._draw.choice(("orders", None))
        source = 'table_rows("orders", OPEN, cursor=cursor)' if table else 'sequence(ITEMS, key="uid", cursor=cursor)'
        lines = [
            "def build_enumerator(self, *, cursor):",
            f"    return {source}",
            "def each_iteration(self, row):",
            "    ctx, sdk = self.ctx, self.sdk",
            *indented(self._row_function(Scope(), 1, table)),
            "    try:",
            "        loop_1(row)",
            "    except (CardError, ConditionFailed, InvalidEmail, NotMade, Rejected, ValueError):",
            '        ctx.job.count("caught", row["weight"])',
        ]
        for hook in ("on_start", "on_complete"):
            scope = Scope(outside=True, in_hook=True)
            body = [f'ctx, sdk, row, at = self.ctx, self.sdk, BOSS, "{OUTSIDE}/{OUTSIDE}"']
            body += [*self._statements.block(scope, self._draw.randint(1, 3)), self._return(scope)]
            lines += [f"def {hook}(self):", *indented(body)]
        return ["@patient", "class Drawn(IterableJob):", *indented(lines)]

    def _return(self, scope: Scope) -> str:
        return f"return [{', '.join(f'str({value})' for value in (*scope.numbers, *scope.ids))}]"

    def _step(self, scope: Scope, number: int) -> list[str]:
        table = self._draw.choice(("orders", "orders", "orders", "members", None))
        filters = self._draw.choice(("OPEN", "OPEN", "None") if number == 1 else ("OPEN", "DONE", "None"))
        if not self._chance(0.35):
            return self._loop(scope, number, table, filters)
        # The first two are conditions that the loop's own work may turn false.
        conditions = (
            f'list(sdk.read_list("{table or "orders"}", {filters}))',
            'column(sdk.read("orders", "ana"), "status") == "open"',
            self._statements.condition(scope),
        )
        inner = scope.inner()
        lines = self._loop(inner, number, table, filters) + self._statements.block(inner, self._draw.randint(0, 1))
        return [f"if {self._draw.choice(conditions)}:", *indented(lines)]

    def _loop(self, scope: Scope, number: int, table: str | None, filters: str) -> list[str]:
        lines = self._row_function(scope, number, table)
        name = f', name=f"loop_{number}{self._suffix}"' if self._suffix or self._chance(0.3) else ""
        if table and self._chance(0.65):
            loop = f'each("{table}", {filters}, loop_{number}{name}, **EACH)'
        else:
            source = 'sequence(ITEMS, key="uid", cursor=cursor)'
            if table and self._chance(0.5):
                source = f'table_rows("{table}", {filters}, cursor=cursor)'
            elif table:
                lines.append(f'due_{number} = list(sdk.read_list("{table}", {filters}))')
                source = f'sequence(due_{number}, key="uid", cursor=cursor)'
            loop = f"each_in(lambda cursor: {source}, loop_{number}{name}, **EACH_IN)"
        lines.append(f"result_{number} = ctx.job.{loop}")
        scope.numbers += [f"result_{number}.failed", f"result_{number}.done"]
        scope.ids.append(f"totals(result_{number})")
        return lines

    def _row_function(self, outer: Scope, number: int, table: str | None) -> list[str]:
        # A row may use what the code above it has worked out.
        scope = Scope(table, numbers=['column(row, "visits")', *outer.numbers[-2:]], ids=outer.ids[-2:])
        body = self._statements.block(scope, self._draw.randint(2, 4))
        if not self._suffix and not self.shares_balance and self._chance(0.08):
            self.shares_balance = True
            balance = f'column(sdk.read({SHARED}), "balance") + row["weight"]'
            body.insert(0, f'sdk.update({SHARED}, {{"balance": {balance}}})')
        if self._chance(0.3):
            body += ['if row["bug"]:', '    raise ValueError("At the end")']
        if table:
            leave = f'sdk.update("{table}", row["uid"], DONE)'
            body = self._draw.choice(([leave, *body], [*body, leave], [*body, leave], body))
        at = f"""at = f"loop_{number}{self._suffix}/{{row['uid']}}\""""
        return [f"def loop_{number}(row):", *indented([at, *body, 'return row["uid"]'])]
