"""Five days of the sample app: good nights, declined cards, a doubt, a stopped run, a plan to approve and receipts."""

from datetime import timedelta
from itertools import islice

from invoicing import fill

ORDERS_EACH_DAY = (1, 3, 2, 2, 6)
DAYS = timedelta(days=len(ORDERS_EACH_DAY))
# Their schedules stay off for those days, since each run adds half a second to the start.
RESTING = ("remind_overdue", "send_remittances", "suspend_subscriptions")


def live_through(stack, *, until):
    """Leaves rows over, for a first run of your own."""
    orders, invoices = iter(fill.orders(40)), iter(_readdressed(fill.invoices(60), "billing_email"))
    for job in RESTING:
        stack.client.schedules.pause(job)
    for days_left, count in zip(reversed(range(DAYS.days)), ORDERS_EACH_DAY, strict=True):
        todays = list(islice(orders, count))
        for order in [] if days_left else todays[1::3]:
            order["payment_method"] = "pm_card_chargeDeclined"
        stack.fill("orders", todays)
        stack.run_until(until - timedelta(days=days_left, minutes=30))

    stack.fill("invoices", islice(invoices, 5))
    stack.faults.lose_answer(4, operation="SendEmail")
    stack.client.start("remind_overdue", by="demo")
    # This price list was never uploaded. The run's four tries take 21 minutes.
    stack.client.start("import_prices", {"key": "2027/01.csv"}, by="demo")
    stack.fill("subscriptions", _readdressed(fill.subscriptions(12), "email"))
    stack.client.start("suspend_subscriptions", by="demo")
    # The receipts go last, so that the inbox opens on one.
    paid = iter(_readdressed(fill.paid_invoices(8), "billing_email"))
    stack.run_until(until - timedelta(minutes=1))
    stack.fill("invoices", islice(paid, 2))
    stack.client.start("send_receipts", by="demo")
    stack.run_until(until)

    for job in RESTING:
        stack.client.schedules.resume(job)
    stack.fill("orders", orders)
    stack.fill("invoices", invoices)
    stack.fill("invoices", paid)
    stack.fill("payments", fill.payments(2))


def _readdressed(rows, column):
    return [row | {column: f"customer{number}@example.com"} for number, row in enumerate(rows, 1)]
