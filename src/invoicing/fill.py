"""Sample rows, and the command that puts them in a deployed stack: `python -m invoicing.fill STACK`.

Every address is a different one at SES's mailbox simulator, which works in the sandbox and reaches nobody.
"""

import argparse
from datetime import UTC, datetime, timedelta

import boto3
from botocore.exceptions import BotoCoreError, ClientError

from eachturn import Row

FIRST_CREATED = datetime(2026, 1, 1, tzinfo=UTC)
PRICES_KEY = "2026/12.csv"
_CUSTOMERS = (
    {"name": "Jonas Weber", "locale": "de-DE", "time_zone": "Europe/Berlin", "currency": "eur"},
    {"name": "Maya Chen", "locale": "en-US", "time_zone": "America/New_York", "currency": "usd"},
    {"name": "Ana Souza", "locale": "pt-BR", "time_zone": "America/Sao_Paulo", "currency": "brl"},
)


def invoices(count: int) -> list[Row]:
    """Overdue invoices, oldest first."""
    return [
        {
            **_row("invoice", n),
            "status": "overdue",
            "invoice_number": f"INV-{n:06}",
            "billing_email": _address("invoice", n),
            "amount": _amount(n),
            "due_date": (FIRST_CREATED + timedelta(days=30 + n % 28)).date().isoformat(),
        }
        for n in range(1, count + 1)
    ]


def paid_invoices(count: int) -> list[Row]:
    """Invoices that wait for their receipts, for customers in three countries."""
    return [
        {
            **_row("invoice", n),
            **_CUSTOMERS[n % len(_CUSTOMERS)],
            "uid": _uid("paid", n),
            "status": "paid",
            "invoice_number": f"INV-P{n:05}",
            "billing_email": _address("paid", n),
            "paid_at": (FIRST_CREATED + timedelta(days=n)).isoformat(),
            "lines": [
                {"name": "Team plan, monthly", "amount": _cents(n)},
                {"name": "5 extra seats", "amount": 6000},
                {"name": "Priority support", "amount": 1900},
            ],
        }
        for n in range(1, count + 1)
    ]


def vendors(count: int) -> list[Row]:
    return [{**_row("vendor", n), "name": f"Vendor {n}", "email": _address("vendor", n)} for n in range(1, count + 1)]


def payments(count: int) -> list[Row]:
    """Two payments to each vendor in turn: one paid, then one scheduled."""
    return [
        {
            **_row("payment", n),
            "status": "paid" if n % 2 else "scheduled",
            "vendor_uid": _uid("vendor", (n + 1) // 2),
            "reference": f"PAY-{n:06}",
            "amount": _amount(n),
        }
        for n in range(1, count + 1)
    ]


def orders(count: int) -> list[Row]:
    """Unbilled orders, on Stripe's test card. To bill them in a real test account, put in customers of its own."""
    return [
        {
            **_row("order", n),
            "status": "unbilled",
            "amount_cents": _cents(n),
            "currency": "usd",
            "stripe_customer": f"cus_sample{n:06}",
            "payment_method": "pm_card_visa",
        }
        for n in range(1, count + 1)
    ]


def subscriptions(count: int) -> list[Row]:
    """Past-due subscriptions. The grace of the first, the third and so on has ended."""
    return [
        {
            **_row("subscription", n),
            "status": "past_due",
            "plan": "Team" if n % 3 else "Business",
            "email": _address("subscription", n),
            "grace_until": "2026-01-15" if n % 2 else "2099-01-15",
        }
        for n in range(1, count + 1)
    ]


def products(count: int) -> list[Row]:
    return [
        {**_row("product", n), "sku": f"SKU-{n:06}", "name": f"Product {n}", "price_cents": _cents(n)}
        for n in range(1, count + 1)
    ]


def prices_csv(count: int) -> bytes:
    """A price list for `import_prices`, in which each product costs a dollar more."""
    lines = [f"{product['sku']},{product['price_cents'] + 100}\n" for product in products(count)]
    return "".join(["sku,price_cents\n", *lines]).encode()


def _row(kind: str, n: int) -> Row:
    created = FIRST_CREATED + timedelta(seconds=n)
    return {"uid": _uid(kind, n), "kind": kind, "created_at": f"{created:%Y-%m-%dT%H:%M:%S}.000Z", "org_uid": "org-1"}


def _uid(kind: str, n: int) -> str:
    return f"{kind}-{n:06}"


def _address(kind: str, n: int) -> str:
    return f"success+{_uid(kind, n)}@simulator.amazonses.com"


def _cents(n: int) -> int:
    return (20 + n * 37 % 900) * 100 + n * 13 % 100


def _amount(n: int) -> str:
    return f"${_cents(n) / 100:.2f}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m invoicing.fill",
        description="Put sample rows and a price list in a deployed stack. Filling again resets them.",
    )
    parser.add_argument("stack", help="the CloudFormation stack's name")
    parser.add_argument("--count", type=int, default=500, help="how many overdue invoices (default: 500)")
    options = parser.parse_args(arguments)
    if options.count < 1:
        parser.error(f"--count is {options.count}. Give 1 or more.")
    try:
        _fill(options.stack, options.count)
    except (BotoCoreError, ClientError) as error:
        raise SystemExit(
            f"Could not fill stack {options.stack!r}: {error}\nCheck its name, AWS_PROFILE and AWS_DEFAULT_REGION."
        ) from error


def _fill(stack: str, count: int) -> None:
    rows = {
        "InvoicesTable": invoices(count) + paid_invoices(6),
        "VendorsTable": vendors(10),
        "PaymentsTable": payments(20),
        "OrdersTable": orders(20),
        "SubscriptionsTable": subscriptions(20),
        "ProductsTable": products(20),
    }
    described = boto3.client("cloudformation").describe_stacks(StackName=stack)["Stacks"][0]
    outputs = {output["OutputKey"]: output["OutputValue"] for output in described.get("Outputs", [])}
    if missing := sorted({*rows, "PricesBucket"} - outputs.keys()):
        raise SystemExit(f"Stack {stack!r} has no output {missing[0]}. Name a finished deploy of the sample app.")
    dynamodb = boto3.resource("dynamodb")
    for output, items in rows.items():
        with dynamodb.Table(outputs[output]).batch_writer() as batch:
            for item in items:
                batch.put_item(item)
        print(f"{len(items):,} rows in {outputs[output]}")
    boto3.client("s3").put_object(Bucket=outputs["PricesBucket"], Key=PRICES_KEY, Body=prices_csv(20))
    print(f"20 prices in s3://{outputs['PricesBucket']}/{PRICES_KEY}")


if __name__ == "__main__":
    main()
