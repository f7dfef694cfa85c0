"""The arguments that send the sample's receipt. Only its own benchmark imports this, so no cold start pays for it."""

from pathlib import Path

from invoicing import fill

_INVOICES = fill.paid_invoices(3)
_EMAILS = Path(__file__).with_name("emails")
# About as long as the rendered receipt.
READY = {
    "subject": "Receipt",
    "body": (_EMAILS / "receipt.txt").read_text(),
    "html": (_EMAILS / "layout.html").read_text() + (_EMAILS / "receipt.html").read_text(),
}


def to_render(row):
    """Each row has amounts of its own, so that none is served from a cache."""
    n = hash(row["uid"]) % 100_000
    invoice = _INVOICES[n % len(_INVOICES)]
    lines = [line | {"amount": line["amount"] + n} for line in invoice["lines"]]
    data = invoice | {"lines": lines, "total": sum(line["amount"] for line in lines)}
    return {"template": "receipt", "data": data, "locale": invoice["locale"]}
