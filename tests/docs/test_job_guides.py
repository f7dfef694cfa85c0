"""The jobs of the guides to billing, limits and loops, and of the reference on sources, run on the sample's tables."""

import re
from dataclasses import replace

import boto3
import pytest

from eachturn import Http
from examples import blocks, example
from invoicing import app, fill


def define(stack, code, name="job"):
    """Defines the example's handler or class, which is the last thing in it."""
    exec(code, names := {})
    stack.define(list(names.values())[-1], name=name)
    return name


def connect(stack, service):
    stack.deploy_app(replace(app, http={service: Http(f"https://{service}.example.com")}))


@pytest.mark.parametrize(
    ("code", "done", "emails"),
    [
        pytest.param(example("docs/guides/loops.md", "src/invoicing/jobs/tally_overdue.py"), 3, 0, id="tally"),
        pytest.param(example("docs/guides/loops.md", "src/invoicing/jobs/close_day.py"), 6, 1, id="steps"),
        pytest.param(example("docs/guides/loops.md", "src/invoicing/jobs/text_overdue.py"), 3, 0, id="batches"),
        pytest.param(example("docs/guides/loops.md", "src/invoicing/jobs/remind_all.py"), 3, 3, id="lanes"),
        pytest.param(example("docs/guides/loops.md", "src/invoicing/jobs/mail_overdue.py"), 3, 3, id="class"),
    ],
)
def test_each_loop_over_invoices_completes(stack, code, done, emails):
    stack.fill("invoices", [invoice | {"due_date": "2027-01-03"} for invoice in fill.invoices(3)])
    stack.fill("payments", fill.payments(6))

    run = stack.run_to_end(define(stack, code))

    assert (run.status, run.warnings, run.done, len(stack.emails)) == ("completed", [], done, emails)


def test_a_file_on_s3_is_loaded(stack):
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="prices")
    s3.put_object(Bucket="prices", Key="2027-01.csv", Body=b"sku,cents\na,100\nb,250\n")

    stack.run_to_end(define(stack, example("docs/guides/loops.md", "src/invoicing/jobs/load_products.py")))

    assert {row.sku: row.price_cents for row in stack.rows("products")} == {"a": 100, "b": 250}


def test_a_source_of_ones_own_pages_through_an_api(stack):
    connect(stack, "crm")
    members = [{"id": name, "email": f"{name}@example.com"} for name in ("ana", "bo", "cy")]
    stack.http.answer(
        "GET", "/members", json=lambda call: [one for one in members if one["id"] > call.url.partition("=")[2]][:2]
    )
    stack.crash(after_emails=1)

    run = stack.run_to_end(define(stack, example("docs/guides/loops.md", "src/invoicing/jobs/greet_members.py")))

    assert (run.status, stack.recipients) == ("completed", [one["email"] for one in members])


def test_combined_sources_give_each_vendors_payments_once_the_service_is_free(stack):
    connect(stack, "books")
    stack.fill("vendors", fill.vendors(2))
    stack.fill("payments", fill.payments(4))
    stack.http.answer("GET", "/status", json={"busy": True}, times=1)

    run = stack.run_to_end(define(stack, example("docs/reference/sources.md", "src/invoicing/jobs/export_payments.py")))

    assert (run.status, [len(call.json) for call in stack.http.calls if call.method == "POST"]) == ("completed", [2, 2])


def test_a_late_fee_is_added_with_its_charge(stack):
    stack.fill("invoices", fill.invoices(2))

    run = stack.run_to_end(define(stack, example("docs/guides/billing.md", "src/invoicing/jobs/add_late_fees.py")))

    assert (run.counts, len(stack.rows("charges"))) == ({"fee_cents": 1000}, 2)
    assert [(row.status, row.fee_cents) for row in stack.rows("invoices")] == [("late", 500)] * 2


def test_an_order_that_is_set_back_is_not_billed_again(stack):
    job = define(stack, example("docs/guides/billing.md", "src/invoicing/jobs/bill.py"))
    for _ in range(2):
        stack.fill("orders", fill.orders(2))
        assert stack.run_to_end(job).done == 2

    assert (len(stack.stripe.payments), len(stack.rows("charges"))) == (2, 2)
    assert {order.status for order in stack.rows("orders")} == {"billed"}


def test_money_that_a_job_states_is_counted(stack):
    connect(stack, "bank")
    stack.fill("orders", [order | {"amount_cents": 400} for order in fill.orders(2)])

    run = stack.run_to_end(define(stack, example("docs/guides/limits.md", "src/invoicing/jobs/pay_out.py")))

    assert (run.usage.money, len(stack.http.calls)) == ({"usd": 800}, 2)


def test_the_guide_to_limits_does_what_its_commands_say(stack, cli):
    define(stack, example("docs/guides/limits.md", "src/invoicing/jobs/bill_within_limits.py"), "bill_within_limits")
    stack.fill("orders", [order | {"amount_cents": 400_00} for order in fill.orders(3)])
    (commands,) = blocks("docs/guides/limits.md", "sh")
    plan, run, approve = cli.suggested(re.sub("#.*", "", commands))

    planned = cli(*plan)
    assert (planned.exit_code, "1,200.00 USD" in planned.stdout, stack.stripe.money) == (1, True, {})
    cli(*run)
    assert (stack.run("bill_within_limits").status, stack.stripe.money) == ("paused", {"usd": 800_00})
    assert (cli(*approve, typed="y\n").exit_code, stack.stripe.money) == (0, {"usd": 1_200_00})


def test_the_monthly_billing_job_is_short_and_sends_receipts_and_a_csv(stack):
    lines = [{"name": "Team plan, 5 seats", "amount": 4_500}, {"name": "Extra storage", "amount": 400}]
    more = {"name": "=Ana", "email": "ana@example.com", "invoice_number": "2027-001", "lines": lines}
    first, second, third = (order | more for order in fill.orders(3))
    stack.fill("orders", [first, second | {"payment_method": "pm_card_chargeDeclined"}, third | {"locale": "de"}])
    job = define(stack, code := example("docs/guides/billing.md", "src/invoicing/jobs/bill_monthly.py"))
    tried = stack.try_job(job)
    assert (tried.failures, len(tried.emails)) == ([], 4)

    run = stack.run_to_end(job)

    english, german, finance = stack.emails
    assert (run.summary, len(code.splitlines()) <= 30) == ("2 done, 1 failed", True)
    assert ("$49.00" in english.html, "49,00" in german.html, finance.text) == (True, True, "2 billed, 1 failed.")
    assert finance.attachments[0].content.decode("utf-8-sig").splitlines() == [
        '"order","customer","cents","payment"',
        *(
            f'"{order["uid"]}","\'=Ana","4900","{payment.id}"'
            for order, payment in zip((first, third), stack.stripe.payments, strict=True)
        ),
    ]
