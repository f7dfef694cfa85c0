"""`try`: one turn, no run record, and when dry no effect at all."""

import json
import os
import pkgutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from eachturn import App, Email, Table
from invoicing import app, fill, jobs

EVENTS = Path(__file__).parents[2] / "events"


class Catalog(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        product = {"id": "new", "sku": "NEW", "name": "New", "price_cents": 1}
        self.wfile.write(json.dumps({"products": [product], "next": None}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def catalog_url():
    with HTTPServer(("127.0.0.1", 0), Catalog) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def everything(stack):
    tables = {table: stack.rows(table) for table in app.tables}
    return tables, stack.runs(), stack.log(), stack.emails, stack.notices, stack.nudges, list(stack.stripe.calls)


@pytest.mark.parametrize("job", [module.name for module in pkgutil.iter_modules(jobs.__path__)])
def test_a_dry_try_of_a_sample_job_changes_nothing_and_shows_what_a_live_one_does(stack, catalog_url, job):
    for table in app.tables.keys() & vars(fill).keys():
        stack.fill(table, getattr(fill, table)(2))
    stack.fill("invoices", fill.paid_invoices(2))
    stack.client("s3").put_object(Bucket=os.environ["PRICES_BUCKET"], Key=fill.PRICES_KEY, Body=fill.prices_csv(2))
    event = EVENTS / f"{job}.json"
    data = json.loads(event.read_text()).get("data") if event.exists() else None
    if isinstance(data, dict) and "url" in data:
        data["url"] = catalog_url
    before = everything(stack)
    dry = stack.try_job(job, data=data)
    assert (dry.status, dry.error, dry.warnings) == ("completed", None, [])
    assert everything(stack) == before
    assert dry.writes or dry.http_calls

    if job == "suspend_subscriptions":
        # It requires approval, and so cannot be tried live.
        stack.client.approve(stack.client.get(job, stack.run_to_end(job, data=data).run))
        stack.settle()
        assert stack.status(job).status == "completed"
    else:
        assert stack.try_job(job, data=data, live=True).status == "completed"
    changed = {table for table in app.tables if stack.rows(table) != before[0][table]}
    assert {write.table for write in dry.writes} == changed
    assert [email.subject for email in dry.emails] == [email.subject for email in stack.emails]
    assert (len(dry.stripe_calls), len(dry.http_calls)) == (len(stack.stripe.calls), len(stack.http.calls))


@pytest.mark.parametrize("live", [True, False])
def test_each_loop_of_a_try_handles_its_first_page_or_the_limit_and_no_run_is_recorded(stack, live):
    stack.fill("vendors", [{}] * 5)

    @stack.define
    def walk(data, ctx):
        rows = ctx.job.each("vendors", {}, lambda row: None, page_size=2)
        items = ctx.job.each_in(lambda cursor: ((n, n) for n in range(9)), lambda item: None, page_size=3)
        return [rows.done, items.done, ctx.job.run_uid, ctx.job.dry_run]

    assert stack.try_job("walk", live=live).result == [2, 3, None, not live]
    assert stack.try_job("walk", live=live, limit=4).result == [4, 4, None, not live]
    assert (stack.runs(), stack.log(), stack.nudges) == ([], [], [])


def test_a_try_warns_of_a_scan_inside_a_row(stack):
    stack.deploy_app(App(tables={"notes": Table("notes")}, email={"mail": Email("notes@example.com")}))
    stack.create_table("notes")
    stack.fill("notes", [{"state": "new"}])

    @stack.define
    def careless(data, ctx):
        def tell(note):
            list(ctx.sdk.read_list("notes", {"state": "old"}))
            ctx.sdk.update("notes", note, {"state": "told"})
            ctx.sdk.send_email("mail", to="a@example.com", subject="Note", body="Read it.")

        ctx.job.each("notes", {"state": "new"}, tell)

    (scan,) = stack.try_job("careless").warnings
    assert "scans the table 'notes'" in scan
