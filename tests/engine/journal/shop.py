"""A job, `bill`, that calls a test's function on each unbilled order, and ways to see what came of it."""

import threading
import zlib

from eachturn import IterableJob, job
from eachturn.enumerators import sequence, table_rows
from invoicing import fill

HOUR, DAY = 3_600, 86_400
UNBILLED = {"status": "unbilled"}
DECLINED = "pm_card_chargeDeclined"
ONE, TWO, THREE, FOUR = (f"order-{n:06}" for n in range(1, 5))
LOOPS = ["each", "each_in", "list", "iterable", "threads", "lanes"]


def define(stack, fn, loop="each", *, orders=1, after=lambda result, ctx: None, policy=None, **options):
    """Deploys `bill`, which calls `fn(order, ctx)` in one of `LOOPS` or "outside" any, and then `after`."""
    stack.fill("orders", [order | {"email": f"{order['uid']}@example.com"} for order in fill.orders(orders)])
    listed = [dict(order) for order in stack.rows("orders")] if loop == "list" else []
    options |= {"threads": {"concurrency": 4}, "lanes": {"lanes": 2}}.get(loop, {})

    def source(cursor):
        return sequence(listed, cursor=cursor) if loop == "list" else table_rows("orders", UNBILLED, cursor=cursor)

    class Bill(IterableJob):
        def build_enumerator(self, *, cursor):
            return source(cursor)

        def each_iteration(self, order):
            fn(order, self.ctx)

        def loop_options(self):
            return options

    def bill(data, ctx):
        def one(order):
            fn(order, ctx)

        if loop == "outside":
            return one(ctx.sdk.read("orders", ONE))
        if loop in ("each_in", "list"):
            return after(ctx.job.each_in(source, one, name="orders", **options), ctx)
        return after(ctx.job.each("orders", UNBILLED, one, name="orders", **options), ctx)

    handler = Bill if loop == "iterable" else bill
    stack.define(job(**policy)(handler) if policy else handler)


def pay(ctx, order, cents=500, **options):
    params = {"amount": cents, "currency": "usd", "payment_method": order["payment_method"], "confirm": True}
    params |= {"metadata": {"order": order["uid"]}}
    return ctx.sdk.stripe("payments").v1.payment_intents.create(params, options)


def mail(ctx, order, subject="Receipt", body="Thank you.", **more):
    return ctx.sdk.send_email("billing", to=order["email"], subject=subject, body=body, **more)


def mark(ctx, order, status="billed", **values):
    ctx.sdk.update("orders", order, {"status": status, **values})


def charge(order, ctx):
    """The usual row: pay, send a receipt, leave the filter."""
    pay(ctx, order)
    mail(ctx, order)
    mark(ctx, order)


def once(action):
    """Returns a function that does `action` at its first call only. An exception is raised."""
    unused = threading.Lock()

    def first_time():
        if unused.acquire(blocking=False):
            if isinstance(action, BaseException):
                raise action
            action()

    return first_time


def stored(stack, uid=ONE):
    return next(order for order in stack.rows("orders") if order.uid == uid)


def edit(stack, uid=ONE, **values):
    """Changes an order, as the app or a person would."""
    stack.fill("orders", [stored(stack, uid) | values])


def paid(stack):
    return sorted(payment.metadata.order for payment in stack.stripe.payments)


def amounts(stack):
    return [int(payment.amount) for payment in stack.stripe.payments]


def subjects(stack):
    return [email.subject for email in stack.emails]


def codes(run):
    return [failure.code for failure in run.failures]


def finish(stack):
    """Lets everything come to rest, and returns the newest firing's first run."""
    stack.settle()
    return [run for run in stack.runs("bill") if not run.get("parent")][-1]


def night(stack):
    answer = stack.fire("bill")
    return stack.run("bill", answer.run) if answer and answer.status == "completed" else finish(stack)


def retry(stack, **fields):
    answer = stack.retry_failed("bill", **fields)
    if answer.status != "completed":
        stack.settle()
    return stack.run("bill", answer.run)


def log_text(stack):
    """All that the log table holds, with journals decompressed."""
    return "\n".join(f"{item} {_inflated(item.get('body'))}" for item in stack.log())


def _inflated(body):
    return zlib.decompress(bytes(body)).decode() if body else ""


def log_puts(call):
    """The partition keys of the items that a call puts in the log table."""
    if call.table != "LogTable":
        return []
    batched = [one.get("PutRequest", {}) for part in call.params.get("RequestItems", {}).values() for one in part]
    puts = batched or [action.get("Put", {}) for action in call.params.get("TransactItems", ())] or [call.params]
    return [put["Item"]["pk"]["S"] for put in puts if "pk" in put.get("Item", {})]


def writes_journal(call):
    return any(key.startswith("commit#") for key in log_puts(call))


def writes_run(call):
    return (call.table, call.operation) == ("RunsTable", "PutItem")


def sweep_after_kill(stack):
    """Lets a turn's lease run out, and has the sweep take it over. No later turn begins."""
    stack.advance(HOUR)
    return stack.sweep()
