"""What a dry try and the crash check do about the calls that a job makes by itself."""

import inspect
import io
import socket
import subprocess
import sys
import threading
import urllib.request
import warnings
from contextlib import closing, suppress
from http.client import HTTPConnection

import boto3
import pytest
import requests

from eachturn.testing import OwnConnectionWarning
from loopback import serving


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_a_dry_try_names_each_line_that_reads_by_itself(gym):
    lines = []

    def in_a_thread():
        lines.append(next_line())
        urllib.request.urlopen(server.url).close()

    def handle(ctx, member):
        ctx.sdk.http("crm").get("/people")
        ctx.sdk.stripe("fees").v1.customers.list()
        lines.append(next_line())
        requests.get(server.url, data=b"a query")
        lines.append(next_line())
        boto3.client("s3").list_buckets()
        (thread := threading.Thread(target=in_a_thread)).start()
        thread.join()

    with serving() as server:
        gym.define(handle)
        answer = gym.send("try")

    places = [f"127.0.0.1:{server.port}", "s3 (AWS)", f"127.0.0.1:{server.port}"]
    assert [(one.to, one.at) for one in answer.own_connections] == list(zip(places, lines, strict=True))
    assert (answer.status, [seen.method for seen in server.seen]) == ("completed", ["GET", "GET"])
    assert "Calls made through ctx.sdk were held back" in answer.held_back


@pytest.mark.parametrize(
    "call",
    [
        lambda server: requests.post(server.url),
        lambda server: urllib.request.urlopen(server.url, b"paid"),
        lambda server: socket.create_connection(("127.0.0.1", server.port)),
        lambda server: subprocess.run([sys.executable, "-c", ""]),
        lambda server: boto3.client("s3").create_bucket(Bucket="made"),
    ],
)
def test_a_dry_try_refuses_any_other_call_and_names_its_line(gym, call):
    with serving() as server:
        gym.define(lambda ctx, member: call(server))
        answer = gym.send("try")

    assert (answer.status, answer.error.code, server.seen) == ("failed", "JOB_NOT_DRY", [])
    assert f"{__file__}:{call.__code__.co_firstlineno}. Make the call through sdk.http" in answer.error.message
    assert [one.refused for one in answer.own_connections] == [True]
    assert "made" not in [bucket["Name"] for bucket in boto3.client("s3").list_buckets()["Buckets"]]


def test_clients_from_before_the_try_may_read_and_not_write_and_work_afterwards(gym):
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="files")
    with serving() as server, closing(HTTPConnection("127.0.0.1", server.port)) as connection:

        def ask(method):
            connection.request(method, "/")
            connection.getresponse().read()

        def handle(ctx, member):
            ask("GET")
            s3.list_objects_v2(Bucket="files")
            with suppress(BaseException):
                ask("DELETE")
            s3.upload_fileobj(io.BytesIO(b"text"), "files", "new")

        ask("GET")
        gym.define(handle)
        assert gym.send("try").error.code == "JOB_NOT_DRY"
        assert s3.list_objects_v2(Bucket="files")["KeyCount"] == 0
        assert gym.stack.run_to_end("work").status == "completed"
    assert [seen.method for seen in server.seen] == ["GET", "GET", "GET", "DELETE"]
    assert s3.list_objects_v2(Bucket="files")["KeyCount"] == 1


def test_a_strict_try_refuses_reads_too_even_if_the_job_catches_everything(gym):
    def handle(ctx, member):
        ctx.sdk.http("crm").get("/people")
        try:
            requests.get(server.url)
        except BaseException:
            return

    with serving() as server:
        gym.define(handle)
        answer = gym.send("try", strict=True)
        assert (answer.status, answer.error.code, server.seen) == ("failed", "JOB_NOT_DRY", [])
        assert (gym.stack.run_to_end("work").status, len(server.seen)) == ("completed", 1)


def invoice_flow(ctx, member):
    stripe, customer = ctx.sdk.stripe("fees").v1, {"customer": f"cus_{member['uid']}"}
    stripe.invoice_items.create(customer | {"amount": 2_500, "currency": "eur"})
    invoice = stripe.invoices.create(customer | {"pending_invoice_items_behavior": "include"})
    stripe.invoice_items.create(
        customer | {"invoice": invoice.id, "pricing": {"price": member["price"]}, "quantity": 3}
    )
    final = stripe.invoices.finalize_invoice(invoice.id)
    paid = stripe.invoices.pay(final.id) if final.amount_due else final
    lines = [line.amount for line in stripe.invoices.retrieve(invoice.id).lines.data]
    facts = [
        final.status,
        final.amount_due,
        final.currency,
        paid.status,
        paid.amount_paid,
        lines,
        paid.id == invoice.id,
    ]
    ctx.sdk.update("members", member, {"facts": [*facts, paid.hosted_invoice_url.startswith("https://")]})


def test_an_invoice_flow_runs_to_its_end_in_a_dry_try_and_on_the_stand_in(gym, stack):
    price = stack.stripe.add("prices", unit_amount=100, currency="eur").id
    gym.define(invoice_flow, [{"uid": name, "price": price} for name in ("ana", "bo")])
    facts = ["open", 2_800, "eur", "paid", 2_800, [2_500, 300], True, True]

    assert [one["values"]["facts"] for one in gym.send("try").writes] == [facts] * 2
    assert stack.stripe.objects("invoices") == []

    stack.run_to_end("work")
    assert [member.facts for member in stack.rows("members")] == [facts] * 2


@pytest.mark.slow
def test_the_crash_check_kills_around_these_calls_and_finds_them_safe(gym, stack):
    texts = []

    def handle(ctx, member):
        ctx.sdk.once("sms", lambda: texts.append(boto3.client("s3").create_bucket(Bucket="texts") and member["uid"]))
        ctx.sdk.http("crm").post("/search")
        ctx.sdk.http("slack").post(json={"text": member["uid"]})
        ctx.sdk.update("members", member, {"told": True})

    gym.define(handle)
    with warnings.catch_warnings(action="error"):
        stack.assert_crash_safe("work", observe=texts.copy, reset=texts.clear, sdk_only=True, deterministic=True)
    assert (stack.http.calls, texts) == ([], [])


@pytest.mark.slow
def test_the_crash_check_sees_a_call_whose_key_is_new_each_time(gym, stack):
    keys = iter(range(1, 1_000))

    @stack.define
    def work(data, ctx):
        ctx.sdk.http("slack").post(json={"text": "Hi"}, key=next(keys))
        ctx.sdk.create("members", {})

    with pytest.raises(AssertionError, match=r"POST https://slack.* 2 times, not 1"):
        stack.assert_crash_safe("work")


@pytest.mark.slow
def test_the_crash_check_warns_of_a_client_of_the_jobs_own_and_fails_only_if_asked(gym, stack):
    lines = []

    def handle(ctx, member):
        lines.append(next_line())
        boto3.client("s3").list_buckets()

    gym.define(handle)
    with pytest.warns(OwnConnectionWarning, match=r"through sdk\.http, or inside sdk\.once") as caught:
        stack.assert_crash_safe("work")
    assert f"{lines[0]} connects to s3 (AWS)" in str(caught[0].message)
    with pytest.raises(AssertionError, match=r"makes calls outside ctx\.sdk"):
        stack.assert_crash_safe("work", sdk_only=True)


def test_the_function_loads_no_http_library_until_a_job_asks():
    script = "import sys, eachturn.handler; print([name for name in ('requests', 'httpx') if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
