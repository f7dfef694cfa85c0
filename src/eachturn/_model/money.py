"""Reading an amount of money from Stripe's fields, and writing one for people."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

# Stripe counts in hundredths, but for these. It keeps hundredths for ISK and UGX, which have no smaller unit.
_WHOLE = "BIF CLP DJF GNF JPY KMF KRW MGA PYG RWF VND VUV XAF XOF XPF"
_THOUSANDTHS = "BHD JOD KWD OMR TND"
_DECIMALS = dict.fromkeys(_WHOLE.split(), 0) | dict.fromkeys(_THOUSANDTHS.split(), 3)


def amount_of(fields: Mapping[str, Any]) -> tuple[int, str] | None:
    """The amount and currency in a Stripe object, or in a call's parameters. A refund's currency is left empty."""
    amount, currency = str(fields.get("amount")), fields.get("currency", "")
    if isinstance(currency, str) and amount.removeprefix("-").isdecimal() and len(amount) < 20:
        return int(amount), currency.upper()[:3]
    return None


def decimals_of(currency: str) -> int:
    return _DECIMALS.get(currency.upper(), 2)


def in_major_units(amount: int, currency: str) -> Decimal:
    """Converts an amount in a currency's smallest unit: 4900 is 49.00 in USD, and 4900 in JPY."""
    return Decimal(amount).scaleb(-decimals_of(currency))


def money_text(amount: int, currency: str) -> str:
    """Formats an amount in a currency's smallest unit, as in "1,234.50 USD" or "500 JPY"."""
    if not currency:
        return f"{amount:,} in the smallest unit"
    return f"{in_major_units(amount, currency):,f} {currency.upper()}"
