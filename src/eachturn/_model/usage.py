"""What a run uses, and what it stores when it reaches one of its `Limits`. This is stored data.

Limits are compared figure by figure. A figure is "rows", "emails", or a currency's code such as "usd".
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from eachturn._model.declared_limits import EMAILS, ROWS, UNLIMITED, Limits, Per, Unlimited
from eachturn._model.money import money_text

# The option that a ceiling comes from. "plan" is the totals of an approved plan.
LimitName = Literal["rows", "emails", "money", "growth", "canary", "plan", "bounces", "complaints"]

# `growth` never pauses a run at or below these: rows or emails, and money in a currency's smallest unit.
GROWTH_FLOOR = 100
GROWTH_FLOOR_MONEY = 100_000


class MailLimit(Struct, frozen=True):
    """The default share of a firing's emails at which it pauses, and the fewest reports that can pause it."""

    rate: float
    least: int


# SES reviews an account at 5% hard bounces or 0.1% complaints.
MAIL_LIMITS: dict[LimitName, MailLimit] = {"bounces": MailLimit(0.04, 20), "complaints": MailLimit(0.0008, 5)}
# Bounces and complaints never pause a firing that has emailed fewer recipients than this.
LEAST_SAMPLE = 500


class Usage(Struct, frozen=True, omit_defaults=True):
    """Rows begun, recipients emailed, and money by lower-case currency code, in the currency's smallest unit."""

    rows: int = 0
    emails: int = 0
    money: dict[str, int] = {}

    @classmethod
    def of(cls, figures: Mapping[str, int]) -> Usage:
        """Makes a `Usage` from the form that `figures` has."""
        money = {name: n for name, n in figures.items() if n and name not in (ROWS, EMAILS)}
        return cls(figures.get(ROWS, 0), figures.get(EMAILS, 0), money)

    @property
    def figures(self) -> dict[str, int]:
        """The figures that are not zero, under "rows", "emails" and each currency's code."""
        return {name: n for name, n in ((ROWS, self.rows), (EMAILS, self.emails), *self.money.items()) if n}

    def __getitem__(self, figure: str) -> int:
        return self.rows if figure == ROWS else self.emails if figure == EMAILS else self.money.get(figure, 0)

    def __bool__(self) -> bool:
        return bool(self.rows or self.emails or self.money)

    def __str__(self) -> str:
        return ", ".join(figure_text(figure, self[figure]) for figure in (ROWS, EMAILS, *sorted(self.money)))

    def __add__(self, other: Usage) -> Usage:
        return self._plus(other, 1)

    def __sub__(self, other: Usage) -> Usage:
        return self._plus(other, -1)

    def _plus(self, other: Usage, sign: int) -> Usage:
        money = self.money
        if other.money:
            summed = money | {name: money.get(name, 0) + sign * n for name, n in other.money.items()}
            money = {name: n for name, n in summed.items() if n}
        return Usage(self.rows + sign * other.rows, self.emails + sign * other.emails, money)


def figure_text(figure: str, n: int) -> str:
    """Words an amount of one figure: "1 row", "4,210 emails" or "12.50 USD"."""
    if figure in (ROWS, EMAILS):
        return f"{n:,} {figure[:-1] if n == 1 else figure}"
    return money_text(n, figure)


def total(usages: Iterable[Usage]) -> Usage:
    return sum(usages, Usage())


def median(usages: Sequence[Usage]) -> Usage:
    """The median of each figure, rounded down. There must be at least one usage."""

    def middle(figure: str) -> int:
        ordered = sorted(usage[figure] for usage in usages)
        return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) // 2

    return Usage.of({figure: middle(figure) for usage in usages for figure in usage.figures})


def amount_in(limit: Mapping[str, int | Unlimited] | int | Unlimited | None, figure: str) -> float | None:
    """One field of `Limits` as a number. None if it gives none for this figure."""
    amount = limit.get(figure) if isinstance(limit, Mapping) else limit
    return math.inf if isinstance(amount, str) else amount


class Ceiling(Struct, frozen=True):
    """The most of one figure that one limit allows."""

    limit: LimitName
    figure: str
    value: int
    per: Per = "firing"


class Breach(Ceiling, frozen=True, kw_only=True):
    """The ceiling that the next act would have passed.

    `so_far` is what had been used in the firing, day or month that it covers, and `needed` what the act would add.
    """

    so_far: Usage
    needed: Usage
    usual: Usage | None = None
    # For bounces and complaints: how many SES has reported, and the share of the emails that the limit allows.
    reported: int = 0
    rate: float = 0

    @property
    def doubled_rate(self) -> float | Unlimited:
        """Twice the share of the emails that bounced or drew a complaint."""
        rate = 2 * self.reported / self.so_far.emails
        return rate if rate < 1 else "unlimited"

    @property
    def least(self) -> int:
        """The lowest limit under which the act could be made."""
        return self.so_far[self.figure] + self.needed[self.figure]

    def __str__(self) -> str:
        most, figure = figure_text(self.figure, self.value), self.figure
        if self.limit in MAIL_LIMITS:
            share = self.reported / self.so_far.emails
            return (
                f"SES has reported {self.reported:,} {self.limit} in {self.so_far.emails:,} emails ({share:.2%}), and "
                f"Limits({self.limit}=) pauses at {self.rate:.2%}. SES reviews an account at 5% bounces or 0.1% "
                "complaints. Check the addresses before you go on."
            )
        if self.limit == "canary":
            said = f"The canary of {most} is done, and more rows are waiting."
        else:
            which = {"growth": "that growth allows", "plan": "that the approved plan allows"}.get(self.limit)
            period = "a run and its retries" if self.per == "firing" else f"a {self.per}"
            which = which or f"that Limits({self.limit}=) allows for {period}"
            said = f"The next {figure_text(figure, self.needed[figure])} would pass the {most} {which}."
            if self.limit == "money" and not self.value:
                said += " A currency that the limit does not name has a limit of 0."
        usually = f" A run usually has {self.usual}." if self.usual is not None else ""
        return f"{said} So far{'' if self.per == 'firing' else f' in this {self.per} (UTC)'}: {self.so_far}.{usually}"


class Bounds(Struct, frozen=True, kw_only=True):
    """All that limits one firing: what the job declares, and what people have approved for this firing."""

    limits: Limits
    canary: int | None = None
    usual: Usage | None = None
    # The job requires approval, so a plan's totals will limit its run.
    needs_plan: bool = False
    planned: Usage | None = None
    raised: Limits | None = None

    def ceilings(self, figure: str) -> list[Ceiling]:
        """The ceilings on a figure. An approved amount raises each that is lower, but for the canary."""
        name: LimitName = "rows" if figure == ROWS else "emails" if figure == EMAILS else "money"
        raised, declared = self.raised or Limits(), getattr(self.limits, name)
        found: list[tuple[LimitName, float, Per]] = []
        if declared is not None:
            found.append((name, amount_in(declared, figure) or 0, self.limits.per or "firing"))
        if self.usual is not None and UNLIMITED not in (self.limits.growth or UNLIMITED, raised.growth):
            factor = max(float(self.limits.growth or 0), float(raised.growth or 0))
            floor = GROWTH_FLOOR_MONEY if name == "money" else GROWTH_FLOOR
            found.append(("growth", max(floor, round(factor * self.usual[figure], 6)), "firing"))
        if self.planned is not None:
            found.append(("plan", self.planned[figure], "firing"))
        approved = amount_in(getattr(raised, name), figure) or 0
        ceilings = [
            Ceiling(limit, figure, int(most), per)
            for limit, value, per in found
            if (most := max(value, approved)) < math.inf
        ]
        return [*ceilings, Ceiling("canary", ROWS, self.canary)] if self.canary and figure == ROWS else ceilings

    @property
    def limits_money(self) -> bool:
        """Whether any currency has a ceiling, or will have one by `growth` or by the approval of a plan."""
        limits = self.limits
        given = (limits.money, limits.money_per_row, limits.growth)
        return self.needs_plan or self.planned is not None or any(one not in (None, UNLIMITED) for one in given)

    def most_per_row(self, currency: str) -> float:
        if self.limits.money_per_row is None:
            return math.inf
        given = (self.limits.money_per_row, self.raised.money_per_row if self.raised else None)
        return max(amount_in(limit, currency) or 0 for limit in given)

    def breaches(self, so_far: Usage, needed: Usage) -> list[Breach]:
        """Each ceiling that `needed` would pass, lowest first. For a plan, `needed` is its totals."""
        return [
            Breach(one.limit, figure, one.value, one.per, so_far=so_far, needed=needed, usual=self.usual)
            for figure in needed.figures
            for one in sorted(self.ceilings(figure), key=lambda ceiling: ceiling.value)
            if so_far[figure] + needed[figure] > one.value
        ]
