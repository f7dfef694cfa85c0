"""The jobs of docs/calls.md, each killed after a call. Twilio, Slack and Postmark are stand-ins on loopback."""

import json
import re
from pathlib import Path
from urllib.parse import parse_qs

import pytest

import eachturn
from lending import codes
from loopback import serving

PAGE = (Path(__file__).parents[3] / "docs/calls.md").read_text()
BLOCKS = dict(re.findall(r"```python\n# (?:job: )?(\w+)\n(.*?)```", PAGE, re.DOTALL))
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


def run(stack, server, name):
    """The writes of each connection are redirected by its base_url, so that the secret goes with them."""
    page = {name: getattr(eachturn, name) for name in ("App", "Http", "Table", "Webhooks")}
    exec(re.sub(r"https://api\.\w+\.com", server.url, BLOCKS["connections"]), page)
    stack.deploy_app(page["app"])
    stack.set_http_secret("slack", f"{server.url}/services/T0")
    stack.create_table("invoices")
    row = {"status": "overdue", "invoice_number": "7", "webhook_url": "https://customer.example.com"}
    stack.fill("invoices", [row | {"uid": uid, "phone": to, "billing_email": uid} for uid, to in PHONES.items()])
    # Twilio's SDK names its own host.
    exec(BLOCKS[name].replace("transport)\n", f"transport)\n    twilio.api.base_url = {server.url!r}\n"), page)
    stack.define(page["handler"], name=name)
    stack.faults.kill_before(operation="UpdateItem", table="invoices")
    return stack.run_to_end(name)


def test_sms_slack_and_webhook(stack, server):
    assert codes(run(stack, server, "chase")) == ["HTTPError"]
    assert [one.path.rpartition("/")[2] for one in server.seen] == ["Messages.json", "T0", "Messages.json"]
    assert [call.json.data.uid for call in stack.http.calls if "customer" in call.url] == ["a"]
    assert len(BLOCKS["chase"].splitlines()) < 25


def test_twilio(stack, server):
    assert (codes(run(stack, server, "twilio")), len(server.seen)) == (["TwilioRestException"], 2)
    assert [row.get("sms") for row in stack.rows("invoices")] == ["SM1", None]


def test_postmark(stack, server):
    assert (run(stack, server, "postmark").done, stack.run_to_end("postmark").done, len(server.seen)) == (2, 2, 2)
    assert [row.reminder for row in stack.rows("invoices")] == ["a", "b"]


def test_sns_through_once(stack, server):
    assert codes(run(stack, server, "publish")) == ["NOT_MADE"]
    assert [call.uid for call in stack.calls if call.operation == "Publish"] == ["a", "b"]
