"""The jobs of the guide to other services, killed after a call. The services are stand-ins on loopback."""

import json
import re
from urllib.parse import parse_qs

import pytest

from eachturn import App, Http, Table
from examples import example, run_example
from lending import codes
from loopback import serving

APP = example("docs/guides/other-services.md", "src/shop/__init__.py")
PHONES = {"a": "+15005550011", "b": "no number"}


def stand_in(handler):
    if handler.path == "/email":
        assert handler.headers["X-Postmark-Server-Token"] == "testing-secret"
        assert handler.headers["Accept"] == handler.headers["Content-Type"] == "application/json"
        handler.reply(200, {"ErrorCode": 0, "MessageID": json.loads(handler.body)["To"]})
    elif not handler.path.endswith("/Accounts/AC123/Messages.json"):
        handler.reply(200, b"ok")
    elif handler.headers["Authorization"] != "Basic dGVzdGluZzp0ZXN0aW5nLXNlY3JldA==":
        handler.reply(401)
    elif parse_qs(handler.body.decode())["To"][0].startswith("+"):
        handler.reply(201, {"sid": "SM1", "status": "queued"})
    else:
        handler.reply(400, {"code": 21211, "message": "The 'To' number is not a valid phone number."})


@pytest.fixture
def server(stack):
    with serving(stand_in) as server:
        yield server


def run(stack, server, job):
    """The writes of each connection are redirected by its base_url, so that the secret goes with them."""
    page = {}
    exec(re.sub(r"https://api\.\w+\.com", server.url, APP), page)
    stack.deploy_app(page["app"])
    stack.set_http_secret("slack", f"{server.url}/services/T0")
    stack.create_table("invoices")
    row = {"status": "overdue", "invoice_number": "7", "webhook_url": "https://customer.example.com"}
    stack.fill("invoices", [row | {"uid": uid, "phone": to, "billing_email": uid} for uid, to in PHONES.items()])
    # Twilio's SDK names its own host.
    exec(job.replace("transport)\n", f"transport)\n    twilio.api.base_url = {server.url!r}\n"), page)
    stack.define(page["handler"], name="job")
    stack.faults.kill_before(operation="UpdateItem", table="invoices")
    return stack.run_to_end("job")


def test_sms_slack_and_webhook(stack, server):
    job = example("docs/guides/other-services.md", "src/shop/jobs/chase.py")
    assert codes(run(stack, server, job)) == ["HTTPError"]
    assert [one.path.rpartition("/")[2] for one in server.seen] == ["Messages.json", "T0", "Messages.json"]
    assert [call.json.data.uid for call in stack.http.calls if "customer" in call.url] == ["a"]
    assert len(job.splitlines()) < 25


def test_twilio(stack, server):
    job = example("docs/guides/other-services.md", "src/shop/jobs/twilio.py")
    assert (codes(run(stack, server, job)), len(server.seen)) == (["TwilioRestException"], 2)
    assert [row.get("sms") for row in stack.rows("invoices")] == ["SM1", None]


def test_postmark(stack, server):
    job = example("docs/guides/other-services.md", "src/shop/jobs/postmark.py")
    assert (run(stack, server, job).done, stack.run_to_end("job").done, len(server.seen)) == (2, 2, 2)
    assert [row.reminder for row in stack.rows("invoices")] == ["a", "b"]


def test_sns_through_once(stack, server):
    job = example("docs/guides/other-services.md", "src/shop/jobs/publish.py")
    assert codes(run(stack, server, job)) == ["NOT_MADE"]
    assert [call.uid for call in stack.calls if call.operation == "Publish"] == ["a", "b"]


def test_each_run_spends_the_refresh_token_that_the_last_one_stored(stack):
    tables = {name: Table(name) for name in ("invoices", "tokens")}
    stack.deploy_app(App(tables=tables, http={"books": Http("https://books.example.com")}))
    for name in tables:
        stack.create_table(name)
    stack.fill("invoices", [{"uid": "a"}])
    stack.fill("tokens", [{"uid": "books", "refresh_token": "r"}])
    stack.http.answer(
        "POST",
        "/oauth/token",
        json=lambda call: {"access_token": "t", "refresh_token": call.form["refresh_token"] + "+"},
    )
    stack.define(run_example("docs/guides/other-services.md", "src/shop/jobs/export.py")["handler"], name="export")

    assert [stack.run_to_end("export").done for _ in range(2)] == [1, 1]
    assert stack.http.calls[-1].headers["Authorization"] == "Bearer t"
    assert [call.form["refresh_token"] for call in stack.http.calls if "oauth" in call.url] == ["r", "r+"]


def test_the_guides_own_test_passes(stack):
    stack.deploy_app(run_example("docs/guides/other-services.md", "src/shop/__init__.py")["app"])
    stack.create_table("invoices")
    stack.define(run_example("docs/guides/other-services.md", "src/shop/jobs/postmark.py")["handler"], name="postmark")

    run_example("docs/guides/other-services.md", "tests/test_postmark.py")["test_the_reminder_is_sent_once"](stack)
