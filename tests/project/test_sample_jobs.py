"""The sample app's jobs, each started by its file in events/, and the command that fills its tables."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest
from botocore.stub import Stubber

from eachturn import BadEvent, Limits
from invoicing import app, fill

EVENTS = Path(__file__).parents[2] / "events"
CATALOG = [{"id": f"product-{n:06}", "sku": f"SKU-{n:06}", "name": f"New {n}", "price_cents": n} for n in range(1, 6)]


def event(job, **fields):
    return json.loads((EVENTS / f"{job}.json").read_text()) | fields


class CatalogPages(BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0])
        self.server.asked.append(start)
        self.send_response(503 if len(self.server.asked) in self.server.failing else 200)
        self.end_headers()
        following = start + 2 if start + 2 < len(CATALOG) else None
        self.wfile.write(json.dumps({"products": CATALOG[start : start + 2], "next": following}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def catalog():
    with HTTPServer(("127.0.0.1", 0), CatalogPages) as server:
        server.asked, server.failing = [], ()
        server.data = {"url": f"http://127.0.0.1:{server.server_port}/products"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def _strict_stripe(stack):
    stack.stripe.strict = True


def test_bill_orders_calls_no_order_billed_before_its_money_has_come(stack):
    stack.stripe.add("payment_methods", id="pm_slow", outcome="requires_action")
    methods = ["pm_card_visa", "pm_usBankAccount_processing", "pm_slow"]
    orders = stack.fill("orders", [row | {"payment_method": methods[n]} for n, row in enumerate(fill.orders(3))])
    run = stack.run_to_end("bill_orders")
    assert [order.status for order in stack.rows("orders")] == ["billed", "processing", "needs_action"]
    assert [(failure.uid, failure.code) for failure in run.failures] == [(orders[2].uid, "PAYMENT_NEEDS_ACTION")]
    assert (len(stack.rows("charges")), len(stack.stripe.payments)) == (2, 1)


def test_bill_orders_pays_for_each_order_and_records_the_charge(stack):
    orders = stack.fill("orders", fill.orders(3))
    run = stack.invoke(event("bill_orders"))
    assert (run.status, run.result) == ("completed", {"billed": 3, "failed": 0})
    paid = [(payment.metadata.order_uid, payment.amount, payment.id) for payment in stack.stripe.payments]
    assert [each[:2] for each in paid] == [(order.uid, order.amount_cents) for order in orders]
    assert sorted((row.order_uid, row.amount_cents, row.payment_intent) for row in stack.rows("charges")) == paid
    assert {order.status for order in stack.rows("orders")} == {"billed"}


def test_filling_again_does_not_bill_an_order_again(stack):
    for _ in range(2):
        stack.fill("orders", fill.orders(1))
        assert stack.run_to_end("bill_orders").status == "completed"
    assert len(stack.stripe.calls) == len(stack.rows("charges")) == 1


def test_a_dry_try_of_bill_orders_shows_the_payments_and_makes_none(stack):
    orders = stack.fill("orders", fill.orders(2))
    answer = stack.try_job("bill_orders")
    assert answer.result == {"billed": 2, "failed": 0}
    assert [int(call.params.amount) for call in answer.stripe_calls] == [order.amount_cents for order in orders]
    assert [write.action for write in answer.writes] == ["create", "update"] * 2
    assert (stack.stripe.calls, stack.rows("charges"), stack.rows("orders"), stack.log()) == ([], [], orders, [])


def test_sync_catalog_changes_known_products_adds_new_ones_and_retries_only_a_failed_page(stack, catalog):
    stack.fill("products", fill.products(2))
    catalog.failing = {2}
    stack.invoke(event("sync_catalog", data=catalog.data))
    stack.settle()
    run = stack.run("sync_catalog")
    assert (run.status, run.counts, catalog.asked) == ("completed", {"synced": 5}, [0, 2, 2, 4])
    stored = sorted((row.uid, row.sku, row.name, row.price_cents) for row in stack.rows("products"))
    assert stored == [tuple(product.values()) for product in CATALOG]


def test_every_job_of_the_sample_has_typed_parameters_with_descriptions(stack):
    described = stack.invoke({"action": "describe"}).jobs
    fields = [field for one in described for field in one["params"]["properties"].values()]
    assert len(fields) >= len(described) == 8
    assert [field for field in fields if not field.get("description")] == []


def test_sync_catalog_without_a_url_says_what_to_give(stack):
    with pytest.raises(BadEvent, match="`url`"):
        stack.run_now("sync_catalog")


def approved(stack):
    """Approves the run of suspend_subscriptions once it has planned, and returns it at its end."""
    run = stack.client.approve(stack.client.wait("suspend_subscriptions"), limits=Limits(rows=100))
    return stack.client.wait(run)


def test_suspend_subscriptions_reminds_everyone_once_and_suspends_those_out_of_grace(stack):
    rows = stack.fill("subscriptions", fill.subscriptions(4))
    stack.invoke(event("suspend_subscriptions"))
    assert approved(stack).result == {"reminded": 4, "suspended": 2}
    stack.client.start("suspend_subscriptions")
    assert approved(stack).result == {"reminded": 0, "suspended": 0}
    assert stack.recipients == [row.email for row in rows]
    assert [row.status for row in stack.rows("subscriptions")] == ["suspended", "past_due"] * 2


def test_a_subscriber_who_could_not_be_reminded_or_has_just_paid_is_not_suspended(stack):
    first, _, third = fill.subscriptions(3)
    stack.fill("subscriptions", [first | {"email": "nobody"}, third])
    pay = stack.faults.run_before(
        lambda: stack.fill("subscriptions", [third | {"status": "active"}]), 2, operation="UpdateItem"
    )
    stack.client.start("suspend_subscriptions")
    run = approved(stack)
    assert pay.hits
    assert (run.failed, run.result) == (1, {"reminded": 1, "suspended": 0})
    assert [row.status for row in stack.rows("subscriptions")] == ["past_due", "active"]


def test_send_remittances_tells_each_vendor_what_was_paid_and_what_is_to_come(stack):
    vendors, payments = stack.fill("vendors", fill.vendors(2)), stack.fill("payments", fill.payments(5))
    run = stack.invoke(event("send_remittances"))
    assert stack.recipients == [vendor.email for vendor in vendors]
    assert f"Still to come: {payments[1].amount}." in stack.emails[0].text
    assert [(failure.uid, failure.code) for failure in run.failures] == [(payments[4].uid, "LookupError")]
    assert [row.status for row in stack.rows("payments")] == ["advised", "scheduled"] * 2 + ["paid"]
    assert not run.get("warnings")


def upload_prices(stack, body):
    stack.client("s3").put_object(Bucket=os.environ["PRICES_BUCKET"], Key=fill.PRICES_KEY, Body=body)


def test_import_prices_counts_the_rows_it_cannot_use_and_goes_on(stack):
    before = stack.fill("products", fill.products(2))
    upload_prices(stack, b"sku,price_cents\nSKU-000001,12.50\n,5\nSKU-000009,5\nSKU-000002, 700\n")
    run = stack.invoke(event("import_prices"))
    assert (run.status, run.counts) == ("completed", {"invalid": 2, "unknown": 1, "priced": 1})
    assert [row.price_cents for row in stack.rows("products")] == [before[0].price_cents, 700]
    assert not run.get("warnings")


def test_import_prices_finishes_after_a_kill_and_counts_each_row_once(stack):
    before = stack.fill("products", fill.products(3))
    upload_prices(stack, fill.prices_csv(3))
    kill = stack.faults.kill_after(2, operation="UpdateItem")
    run = stack.run_to_end("import_prices", data={"key": fill.PRICES_KEY})
    assert kill.hits
    assert (run.status, run.counts) == ("completed", {"priced": 3})
    assert [row.price_cents for row in stack.rows("products")] == [row.price_cents + 100 for row in before]


@pytest.fixture
def cloudformation(stack, monkeypatch):
    client = boto3.client("cloudformation")
    monkeypatch.setattr(boto3, "client", {"cloudformation": client, "s3": stack.client("s3")}.get)
    with Stubber(client) as stubber:
        yield stubber


def describe(cloudformation, stack, tables):
    outputs = [{"OutputKey": f"{table.title()}Table", "OutputValue": stack.table_name(table)} for table in tables]
    outputs.append({"OutputKey": "PricesBucket", "OutputValue": os.environ["PRICES_BUCKET"]})
    found = {"StackName": "sample", "CreationTime": stack.now, "StackStatus": "CREATE_COMPLETE", "Outputs": outputs}
    cloudformation.add_response("describe_stacks", {"Stacks": [found]}, {"StackName": "sample"})


def test_fill_puts_rows_in_each_table_and_filling_again_adds_none(stack, cloudformation):
    for _ in range(2):
        describe(cloudformation, stack, app.tables)
        fill.main(["sample", "--count", "3"])
    counts = {table: len(stack.rows(table)) for table in app.tables}
    twenty = dict.fromkeys(("payments", "orders", "subscriptions", "products"), 20)
    assert counts == {"invoices": 3 + 6, "vendors": 10, "charges": 0} | twenty


def test_fill_uploads_the_file_that_the_import_prices_event_names(stack, cloudformation):
    describe(cloudformation, stack, app.tables)
    fill.main(["sample", "--count", "1"])
    run = stack.invoke(event("import_prices"))
    assert (run.status, run.counts) == ("completed", {"priced": 20})


def test_fill_names_a_missing_stack_or_output_and_writes_nothing(stack, cloudformation):
    cloudformation.add_client_error("describe_stacks", "ValidationError", "Stack with id sample does not exist")
    with pytest.raises(SystemExit, match="Could not fill stack 'sample'"):
        fill.main(["sample"])
    describe(cloudformation, stack, ["invoices"])
    with pytest.raises(SystemExit, match="has no output OrdersTable"):
        fill.main(["sample"])
    assert stack.rows("invoices") == []


def test_chase_overdue_reaches_each_customer_in_the_ways_that_they_have_given(stack):
    first, second = fill.invoices(2)
    stack.fill(
        "invoices", [first | {"phone": "+15005550011", "webhook_url": "https://customer.example.com/in"}, second]
    )

    assert stack.run_to_end("chase_overdue").done == 2

    sms, webhook, *slack = stack.http.calls
    assert (sms.form["To"], webhook.json.data.uid) == ("+15005550011", first["uid"])
    assert [call.json.text[:18] for call in slack] == ["Invoice INV-000001", "Invoice INV-000002"]
