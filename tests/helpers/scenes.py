"""Jobs and runs for the console's tests to look at."""

import re
from dataclasses import dataclass, field
from datetime import date
from typing import Literal
from urllib.parse import quote

from eachturn import Cron, EachturnError, FailTurn, job
from invoicing import fill

# The words that no page may hold, whether in view or folded away.
COMMAND_LINE = re.compile(
    r"`|retry.failed\b(?! row)|skip_row|resend_in_doubt|(send|with) settle|\blease|sweep|checkpoint| --\w", re.I
)
LETTER = """<body style="margin:0;background:#f4f4f0;font-family:sans-serif">
<div style="margin:24px;padding:24px;background:#fff"><h1 style="color:rgb(20, 90, 60)">Your statement</h1>
<p>Invoice {number} for {amount} is still open.</p></div></body>"""


@dataclass
class Statement:
    period: date
    days: int = 7
    tone: Literal["kind", "firm"] = "kind"
    copy_to: list[str] = field(default_factory=list)
    urgent: bool = False


def path_of(run):
    return f"/jobs/{run.job}/runs/{quote(run.run, safe=':')}"


def statements(stack, rows=3, html=LETTER):
    """Deploys a mailing with typed parameters, and returns those that each turn was given."""
    given = []
    stack.fill("invoices", fill.invoices(rows))

    @stack.define
    @job(params=Statement)
    def send_statements(data, ctx):
        """Sends each customer a statement of what they owe."""
        given.append(data)

        def send(invoice):
            facts = {"number": invoice["invoice_number"], "amount": invoice["amount"]}
            body = ["Invoice {number} for {amount} is still open."]
            to = invoice["billing_email"]
            ctx.sdk.send_email("billing", to=to, subject="Statement {number}", body=body, html=html, data=facts)

        ctx.job.each("invoices", {"status": "overdue"}, send)

    return given


def failing(stack, broken, rows=4, name="post", **fields):
    """Runs a job whose rows fail with their code and message in `broken`. Returns the run, and the rows done."""
    done = []

    def handler(data, ctx):
        def post(uid):
            if uid in broken:
                raise EachturnError(broken[uid][1], code=broken[uid][0])
            done.append(uid)

        ctx.job.each_in(lambda cursor: ((f"row-{n}", n + 1) for n in range(cursor or 0, rows)), post, key=str)

    stack.define(handler, name=name)
    return stack.run_to_end(name, **fields), done


def halfway(stack, rows=10, **fields):
    """Starts a job whose rows are slow, and takes its first turn. Returns the run, and the rows done."""
    done = []

    @stack.define
    @job(timeout=60)
    def crawl(data, ctx):
        def visit(n):
            done.append(n)
            stack.advance(10)

        ctx.job.each_in(lambda cursor: ((n, n + 1) for n in range(cursor or 0, rows)), visit, total=rows)

    stack.run_now("crawl", wait=False, **fields)
    stack.take_turn()
    return stack.run("crawl"), done


def stopped(stack, **fields):
    """Returns a run that has stopped, and a list to empty in order to mend its job."""
    bugs = ["The ledger is closed."]

    @stack.define
    def close_books(data, ctx):
        if bugs:
            raise FailTurn(bugs[0], code="LEDGER_CLOSED")

    return stack.run_to_end("close_books", **fields), bugs


def payment_in_doubt(stack, **fields):
    """Stripe takes the first order's payment, and its answers are lost."""
    stack.fill("orders", fill.orders(2))
    stack.faults.lose_answer(service="stripe", times=3)
    return stack.run_to_end("bill_orders", **fields)


def nightly(stack):
    @stack.define
    @job(schedule=Cron("30 2 * * *", tz="Europe/London", enabled=True))
    def tidy(data, ctx):
        """Tidies up each night."""
