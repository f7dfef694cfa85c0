"""Stripe's less usual rules: kept refusals, v2, DELETE, uploads and the async methods."""

import asyncio
import io
from contextlib import suppress

import pytest
import stripe

from lending import codes, go_on, listed, run, shop  # noqa: F401


def once(call):
    """A job that makes the call for one row."""
    return lambda data, ctx: ctx.job.each_in(listed([1]), lambda _: call(ctx.sdk.stripe("fines"))).done


def keys(stack):
    return [call.key for call in stack.stripe.calls]


def transfer(client):
    return client.v1.transfers.create({"amount": 700, "currency": "usd", "destination": "acct_1"})


def test_a_refusal_that_stripe_keeps_is_asked_again_under_a_new_key_each_time(stack):
    stack.stripe.balance = 0
    assert codes(run(stack, once(transfer))) == codes(go_on(stack, "retry_failed")) == ["balance_insufficient"]
    stack.stripe.balance = 10_000
    assert go_on(stack, "retry_failed").status == "completed"
    assert (len(set(keys(stack))), stack.stripe.balance) == (3, 9_300)


def test_the_new_key_is_kept_through_a_throttle_and_a_kill(stack):
    stack.stripe.balance = 0
    run(stack, once(transfer))
    stack.stripe.balance = 10_000
    stack.stripe.force(429)
    stack.faults.kill_after(2, service="stripe")
    assert go_on(stack, "retry_failed").status == "completed"
    refused, *again = keys(stack)
    assert (len(again), len(set(again)), refused in again, stack.stripe.balance) == (3, 1, False, 9_300)


def meter(client):
    return client.v2.billing.meter_events.create({"event_name": "loan", "payload": {"value": "1"}})


def test_v2_runs_a_failed_request_again_under_its_key(stack):
    stack.stripe.force(500)
    assert run(stack, once(meter)).status == "completed"
    assert [(call.key, call.status) for call in stack.stripe.calls] == [(keys(stack)[0], 500), (keys(stack)[0], 200)]


def test_v2s_409_for_other_parameters_fails_the_row_and_is_not_waited_out(stack):
    stack.faults.refuse("idempotency_error", 409, service="stripe", fields={"type": "idempotency_error"})
    ended = run(stack, once(meter))
    assert (codes(ended), ended.turns) == (["STRIPE_MISMATCH"], 1)


def test_v2s_409_for_a_request_in_flight_is_waited_out(stack):
    stack.stripe.force(409)
    assert run(stack, once(meter)).status == "completed"
    assert len(set(keys(stack))) == 1


@pytest.mark.parametrize("fault", ["lose_answer", "kill_after"])
def test_a_delete_that_is_repeated_after_no_answer_counts_as_made(stack, fault):
    customer, answers = stack.stripe.add("customers"), []
    getattr(stack.faults, fault)(service="stripe")
    ended = run(stack, once(lambda client: answers.append(client.v1.customers.delete(customer.id))))
    assert (ended.status, [call.status for call in stack.stripe.calls]) == ("completed", [200, 404])
    assert [(answer.id, answer.deleted) for answer in answers] == [(customer.id, True)]


def test_a_first_delete_of_what_is_not_there_fails_its_row(stack):
    assert codes(run(stack, once(lambda client: client.v1.customers.delete("cus_none")))) == ["resource_missing"]


@pytest.mark.parametrize("content", [b"%PDF \xff\x00", b"another file"])
def test_an_upload_is_made_once_through_a_kill_and_another_file_is_not_taken_for_it(stack, content):
    contents = [content, b"%PDF \xff\x00"]

    def upload(client):
        client.v1.files.create({"purpose": "dispute_evidence", "file": io.BytesIO(contents.pop())})

    stack.faults.kill_after(service="stripe")
    ended = run(stack, once(upload))
    assert len(stack.stripe.objects("files")) == 1
    assert len(codes(ended)) == (content == b"another file")


@pytest.mark.parametrize("method", ["create_async", "list_async"])
def test_an_async_method_is_refused_before_it_leaves_even_if_swallowed(stack, method):
    def call(client):
        with suppress(Exception):
            asyncio.run(getattr(client.v1.customers, method)())

    ended = run(stack, once(call))
    assert (ended.status, ended.done, stack.stripe.calls) == ("stopped", 0, [])
    assert "without `_async`" in ended.error.message


@pytest.mark.parametrize("status", [400, 500])
def test_a_failure_that_stripe_asks_to_have_repeated_is_asked_again_under_its_key(stack, monkeypatch, status):
    request, refused = stripe.RequestsClient.request, []

    def refuse_once(client, method, url, headers, post_data=None):
        if refused:
            return request(client, method, url, headers, post_data)
        refused.append(headers["Idempotency-Key"])
        return b'{"error": {"type": "api_error"}}', status, {"Stripe-Should-Retry": "true"}

    monkeypatch.setattr(stripe.RequestsClient, "request", refuse_once)
    stack.stripe.balance = 10_000
    assert (run(stack, once(transfer)).status, keys(stack), stack.stripe.balance) == ("completed", refused, 9_300)
