"""The filters that write money, numbers and times as a locale does, with Babel.

No message here quotes a value, since values come from rows.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import cache, lru_cache, partial
from typing import Any
from zoneinfo import ZoneInfo

from babel import Locale, UnknownLocaleError, dates, numbers

from eachturn._effects.email.template_files import fallbacks
from eachturn._model.money import in_major_units

_CURRENCY = re.compile("[A-Za-z]{3}")
_DATE_LENGTH = len("2027-01-31")


class UnfitValue(Exception):
    """A value that a template cannot use. The message ends a sentence about the template's line."""


def known_locale(locale: str) -> Locale | None:
    """The nearest locale that Babel has data for."""
    for tag in fallbacks(locale):
        with suppress(UnknownLocaleError, ValueError):
            return Locale.parse(tag)
    return None


@cache
def filters_for(locale: Locale) -> dict[str, Callable[..., str]]:
    """Amounts and days are remembered: an email's text and HTML show the same ones, and Babel is slower than Jinja2."""
    day_text = lru_cache(maxsize=256)(partial(dates.format_date, locale=locale))

    @lru_cache(maxsize=256)
    def amount_text(amount: int, currency: str) -> str:
        # Without quantization, an amount is not rounded where the locale shows fewer decimals than Stripe counts.
        return numbers.format_currency(
            in_major_units(amount, currency), currency, locale=locale, decimal_quantization=False
        )

    def money(amount: object, currency: object) -> str:
        # A float is more likely dollars than cents.
        if not (type(amount) is int or (isinstance(amount, Decimal) and amount == amount.to_integral_value())):
            raise UnfitValue(
                f"gives `money` a {type(amount).__name__}. Give an int in the smallest unit, such as 4900 for 49 USD."
            )
        if not (isinstance(currency, str) and _CURRENCY.fullmatch(currency)):
            raise UnfitValue("gives `money` no currency. Give a code of three letters, such as 'usd'.")
        return amount_text(int(amount), currency.upper())

    def number(value: Any, format: str | None = None) -> str:
        if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
            raise UnfitValue(f"gives `number` a {type(value).__name__}. Give a number.")
        return numbers.format_decimal(value, format, locale=locale, decimal_quantization=format is not None)

    def day(value: object, format: str = "long", tz: object = "UTC") -> str:
        when = _in_zone(value, tz)
        return day_text(when.date() if isinstance(when, datetime) else when, format)

    def moment(value: object, format: str = "medium", tz: object = "UTC") -> str:
        return dates.format_datetime(_with_time(_in_zone(value, tz)), format, locale=locale)

    def time(value: object, format: str = "short", tz: object = "UTC") -> str:
        return dates.format_time(_with_time(_in_zone(value, tz)), format, locale=locale)

    return {"money": money, "number": number, "date": day, "datetime": moment, "time": time}


def _in_zone(value: object, tz: object) -> date:
    """Reads a date or a time, and moves a time into the zone. A time that names no zone is in UTC."""
    # Python would read the first eight digits of "1801011200" as a day in 1801, and ignore the rest.
    if isinstance(value, str) and value.isdigit() and len(value) > len("20270131"):
        raise UnfitValue("has a date that is a number written as text. Give epoch seconds as a number: add `| int`.")
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            value = date.fromisoformat(value) if len(value) <= _DATE_LENGTH else datetime.fromisoformat(value)
        elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            value = datetime.fromtimestamp(float(value), UTC)
    if not isinstance(value, date):
        raise UnfitValue("has a date that cannot be read. Give a date, a datetime, ISO 8601 text or epoch seconds.")
    if not isinstance(value, datetime):
        return value
    try:
        zone = ZoneInfo(str(tz))
    except (LookupError, ValueError, OSError):
        raise UnfitValue("has an unknown time zone. Give a name such as 'Europe/Lisbon'.") from None
    return value.replace(tzinfo=value.tzinfo or UTC).astimezone(zone)


def _with_time(value: date) -> datetime:
    if not isinstance(value, datetime):
        raise UnfitValue("asks for the time of a plain date. Use the filter `date`, or give a datetime.")
    return value
