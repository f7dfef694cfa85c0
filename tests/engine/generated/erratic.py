"""Draws handlers that are not deterministic: they act in a random order, on random branches, and quote the clock.

The engine knows a `once` by its name and a generated row by its order, and outside the loops it answers any act by its
destination. So these handlers follow the manual's remedy: each `once` has a name of its own, a function has at most one
`create` with a generated key, and each act outside the loops has a destination of its own.
"""

import itertools
import random
from dataclasses import dataclass

from .jobs import FLAWS, OUTSIDE, UIDS, Job, row
from .statements import indented

HELPERS = """\
def act(mark, make):
    make(mark)
    vendor.returned.add(mark)


def shuffled(*acts):
    for mark, make in dice.sample(acts, len(acts)):
        act(mark, make)

"""
CONTENTS = ('"the same"', '"the same"', "clock()", "dice.randrange(2)", "level", 'column(row, "level")')
CONDITIONS = ("dice.random() < 0.5", "dice.random() < 0.5", "level % 2", 'column(row, "level") > 1')


@dataclass(frozen=True)
class Erratic:
    job: Job
    certain: list[str]
    """The marks of the acts that stand on no branch."""


def draw_erratic(seed: int) -> Erratic:
    draw = random.Random(f"erratic {seed}")
    orders = [row(uid, level=draw.randrange(4)) for uid in UIDS["orders"][:3]]
    if draw.random() < 0.5:
        draw.choice(orders)["bug"] = FLAWS["bug"]
    code = _Code(draw)
    lines = [f'sdk, row, at = ctx.sdk, BOSS, "{OUTSIDE}/{OUTSIDE}"']
    lines.append('level = column(sdk.read("settings", "shop"), "level")')
    for number in range(1, draw.choice((1, 1, 2)) + 1):
        lines += code.statements([f"{OUTSIDE}/{OUTSIDE}"], draw.randint(0, 2))
        body = [
            f"""at = f"loop_{number}/{{row['uid']}}\"""",
            'level = column(sdk.read("accounts", row["uid"]), "level")',
        ]
        body += code.statements([f"loop_{number}/{order['uid']}" for order in orders], draw.randint(2, 3))
        body += ['if row["bug"]:', '    raise ValueError("At the end")']
        body += [f'sdk.update("orders", row["uid"], {{"seen_{number}": clock()}})']
        rows = draw.choice(('each("orders", OPEN', 'each_in(lambda cursor: table_rows("orders", OPEN, cursor=cursor)'))
        options = "EACH_IN" if rows.startswith("each_in") else "EACH"
        lines += [f"def loop_{number}(row):", *indented(body), f"ctx.job.{rows}, loop_{number}, **{options})"]
    lines += code.statements([f"{OUTSIDE}/{OUTSIDE}"], draw.randint(0, 2))
    source = "\n".join([HELPERS, "@patient", "def handler(data, ctx):", *indented(lines)])
    return Erratic(Job(source, orders, indexed=draw.random() < 0.5), code.certain)


class _Code:
    def __init__(self, draw: random.Random) -> None:
        self._draw = draw
        self._numbers = itertools.count(1)
        self._used_up: set[str] = set()
        self.certain: list[str] = []

    def statements(self, rows: list[str], length: int) -> list[str]:
        """`rows` names those that will run the statements, as their marks begin."""
        lines = []
        for shape in self._draw.choices(("plain", "shuffled", "branch"), k=length):
            if shape == "plain":
                lines.append(f"act{self._act(rows, is_certain=True)}")
            elif shape == "shuffled":
                acts = [f"{self._act(rows, is_certain=True)}," for _ in range(self._draw.randint(2, 3))]
                lines += ["shuffled(", *indented(acts), ")"]
            else:
                lines += [f"if {self._draw.choice(CONDITIONS)}:", f"    act{self._act(rows, is_certain=False)}"]
                if self._draw.random() < 0.5:
                    lines += ["else:", f"    act{self._act(rows, is_certain=False)}"]
        return lines

    def _act(self, rows: list[str], *, is_certain: bool) -> str:
        """The act's mark, and a function that makes it."""
        number, said = next(self._numbers), self._draw.choice(CONTENTS)
        self.certain += [f"{one}/{number}" for one in rows if is_certain]
        is_outside = rows[0].startswith(OUTSIDE)
        to = f'{{**row, "email": "{OUTSIDE}{number}@example.com"}}' if is_outside else "row"
        path = f', "/messages/{number}"' if is_outside else ""
        acts = [
            f'email(sdk, {to}, mark, clock(), "%s at %s" % (mark, {said}))',
            f'email(sdk, {to}, mark, clock(), "%s at %s" % (mark, {said}))',
            f'post(sdk, row, "{self._draw.choice(("chat", "crm"))}", mark, {said}{path})',
            f"text(sdk, row, mark, mark, {said})",
            f"sdk.with_idempotency(mark, lambda: text(sdk, row, mark, mark, {said}))",
            'sdk.update("totals", "shared", {mark: Add(1)})',
        ]
        # These have one destination each, so outside the loops a handler makes each kind once.
        single = {
            "payment": f'pay(sdk, mark, 100 + sum(str({said}).encode()), "pm_card_visa")',
            "start": f'ctx.job.start("child", {{"mark": mark, "said": str({said})}})',
            "create": f'sdk.create("notes", {{"owner": row["uid"], "mark": mark, "said": {said}}})',
        }
        kind = self._draw.choice([*single, "payment", *[None] * len(acts)])
        if kind is None or f"{rows[0]} {kind}" in self._used_up:
            made = self._draw.choice(acts)
        else:
            made = single[kind]
            if is_outside or kind == "create":
                self._used_up.add(f"{rows[0]} {kind}")
        return f'(f"{{at}}/{number}", lambda mark: {made})'
