"""The `Limits` that an app or a job declares. `import eachturn` loads this, so it uses only the standard library."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Literal, get_args

from eachturn.errors import SetupError

ROWS, EMAILS = "rows", "emails"
UNLIMITED = "unlimited"
Unlimited = Literal["unlimited"]
Per = Literal["firing", "day", "month"]
_MOST = 10**18


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that a job may do. Each limit is checked before the act, and the run pauses rather than pass it.

    A run is counted together with its lanes and its retries.

    - `rows` counts the rows that each step begins, failed ones too. A retry of a failed row does not count again.
    - `emails` counts recipients.
    - `money` gives an amount for each currency, in its smallest unit: `{"usd": 500_00}`. A currency that it does not
      name has a limit of 0. It counts what the job asks to move, refunds too, so an intent or an invoice still counts
      if a later call is declined. A call in doubt counts, a refused one does not, and one that was made before counts
      once.
    - `money_per_row` has the same form. A row that would pass it fails before the call, and the run goes on. It does
      not apply to calls outside the loops.
    - `growth=3` allows three times the usual rows, emails and money. The usual figure is the median of the job's last 7
      finished runs for the same organisation. It always allows 100 rows, 100 emails and 100,000 of a currency's
      smallest unit, and does not apply until one run has finished.
    - `bounces` and `complaints` pause a run before its next email once SES has reported that share of its recipients.
      They are on by default, at 0.04 (4% hard bounces) and 0.0008 (0.08% complaints), just below the rates at which SES
      reviews an account. They apply only from 500 recipients, and from 20 bounces or 5 complaints. An approval that
      states no rate allows twice the one that was reached.
    - `per` says what `rows`, `emails` and `money` cover. The default, "firing", is one run with its lanes and retries.
      With "day" or "month" it is all the job's runs and live tries, for every organisation, in a calendar day or month
      in UTC, counted from when that limit was deployed. An intent or an invoice that a row collects in a later period
      than it was made counts in both. Each job name has its own allowance, also when two share a handler.

    A job's limits take the place of the App's, field by field. "unlimited" lifts a field, or one currency.

    A deploy's limits apply to a run from its next turn, and count what it has used so far. A paused run stays paused
    until it is approved. A resume lifts no limit, so it is accepted only after a deploy or in a new day or month.
    """

    rows: int | Unlimited | None = None
    emails: int | Unlimited | None = None
    money: Mapping[str, int | Unlimited] | Unlimited | None = None
    money_per_row: Mapping[str, int | Unlimited] | Unlimited | None = None
    growth: float | Unlimited | None = None
    bounces: float | Unlimited | None = None
    complaints: float | Unlimited | None = None
    per: Per | None = None

    def __post_init__(self) -> None:
        for name in (ROWS, EMAILS):
            if getattr(self, name) is not None:
                _check_amount(name, getattr(self, name))
        for name in ("money", "money_per_row"):
            if getattr(self, name) not in (None, UNLIMITED):
                object.__setattr__(self, name, _by_currency(name, getattr(self, name)))
        growth = self.growth
        if growth not in (None, UNLIMITED) and not (type(growth) in (int, float) and 1 <= float(growth) <= 1e6):
            raise SetupError(f"Limits has growth={growth!r:.80}. Give a factor from 1 to 1,000,000, such as 3.")
        for name in ("bounces", "complaints"):
            rate = getattr(self, name)
            if rate not in (None, UNLIMITED) and not (type(rate) is float and 0 < rate < 1):
                raise SetupError(
                    f'Limits has {name}={rate!r:.80}. Give a share between 0 and 1, as 0.04 for 4%, or "unlimited".'
                )
        if self.per is not None and self.per not in get_args(Per):
            raise SetupError(f"Limits has per={self.per!r:.80}. Use one of {', '.join(get_args(Per))}.")

    def over(self, default: Limits | None) -> Limits:
        """These limits, with the default's for each field that is not given."""
        given = {one.name: value for one in fields(self) if (value := getattr(self, one.name)) is not None}
        return replace(default, **given) if default else self


def _check_amount(name: str, value: object) -> None:
    if value != UNLIMITED and not (type(value) is int and 0 <= value <= _MOST):
        raise SetupError(f'Limits has {name}={value!r:.80}. Give a whole number that is 0 or more, or "unlimited".')


def _by_currency(name: str, given: object) -> dict[str, int | Unlimited]:
    example = 'Give an amount for each currency, in its smallest unit, such as {"usd": 500_00} for 500 dollars.'
    if not isinstance(given, Mapping):
        raise SetupError(f"Limits has {name}={given!r:.80}. {example}")
    amounts = {}
    for currency, amount in given.items():
        if not (isinstance(currency, str) and re.fullmatch("[A-Za-z]{3}", currency)) or currency.lower() in amounts:
            raise SetupError(f"Limits has {currency!r:.80} in {name}: not a currency's code, or one twice. {example}")
        _check_amount(f"{name}[{currency!r}]", amount)
        amounts[currency.lower()] = amount
    return amounts


def check_limits(limits: object) -> None:
    if limits is not None and not isinstance(limits, Limits):
        raise SetupError(f"limits is {limits!r:.80}. Give a Limits, such as Limits(emails=1_000).")
