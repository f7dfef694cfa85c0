"""`find` and `forget` are complete after a kill at any call, and `forget` says so when it is too early."""

import json
import zlib
from contextlib import suppress

import pytest

from eachturn import BadEvent
from eachturn.testing.faults import is_effect
from eachturn.testing.snapshot import Snapshot

ADDRESS = "anastasia@example.com"


def stored(club):
    """All that the tables hold as text, with the commits unpacked."""
    return json.dumps(club.everything(), default=lambda packed: zlib.decompress(packed).decode() if packed else "")


@pytest.fixture
def kills(club, stack):
    """Yields once for each call that changes something, with the job killed there. Each starts from the same stack."""

    def handle(ctx, member):
        club.mail(ctx, member)
        ctx.sdk.http("crm").post(f"/people/{member['uid']}").raise_for_status()
        if member["uid"] == "anastasia":
            raise ValueError(f"{member['email']} has no plan")

    @stack.define
    def dues(data, ctx):
        # An act outside the loop makes a partial run keep its journal, for a retry.
        ctx.sdk.http("crm").post("/nights")
        ctx.job.each("members", {"owes": True}, lambda member: handle(ctx, member))

    def each_kill():
        start = Snapshot(stack)
        for nth in range(1, 100):
            stack.cold_start()
            fault = stack.faults.kill_after(nth, where=is_effect, optional=True)
            stack.fire("dues", "2027-01-04T09:00:00Z")
            while not fault.hits and stack.take_turn():
                pass
            if not fault.hits:
                assert nth > 10
                return
            yield f"killed after call {nth}, {fault.hits[0].operation}"
            start.restore()
        pytest.fail("The job never ran without a kill.")

    stack.http.answer("POST", json={})
    club.join("anastasia", "bo")
    return each_kill()


def finish(stack):
    stack.fire("dues", "2027-01-04T09:00:00Z")
    stack.settle()
    if stack.run("dues").status == "stopped":
        [doubt] = stack.status("dues").unsettled_http
        stack.settle_effect("dues", key=doubt.key, happened=False)
        stack.resume("dues")
        stack.settle()


def assert_found_and_then_erased(club, stack, moment):
    made = ["email"] * stack.recipients.count(ADDRESS)
    made += ["http" for call in stack.http.calls if "anastasia" in call.url]
    found = stack.client.find("anastasia").found
    assert {*made, "failure"} <= {one.kind for one in found}, moment
    assert ADDRESS not in stack.recipients or stack.client.find(ADDRESS).found, moment

    stack.advance(600)
    for one in (one for one in found if one.advice):
        stack.settle_effect("dues", key=one.key, happened=one.kind in made)
    if "A row of dues is unfinished" in str(stack.client.forget("anastasia", dry=True).kept):
        stack.settle_effect("dues", row="anastasia", release=True)
    assert stack.client.forget("anastasia").kept == (), moment
    stack.advance(3_600)
    stack.sweep()
    assert "anastasia" not in stored(club), moment


def test_all_that_was_made_is_found_and_erased_once_the_run_has_ended(club, stack, kills):
    for moment in kills:
        finish(stack)
        assert_found_and_then_erased(club, stack, moment)


def test_find_between_the_kill_and_the_takeover_lists_every_call_that_was_made(stack, kills):
    for moment in kills:
        made = {"email"} if ADDRESS in stack.recipients else set()
        made |= {"http" for call in stack.http.calls if "anastasia" in call.url}
        for term in (ADDRESS, "anastasia"):
            kinds = [one.kind for one in stack.client.find(term).found]
            assert made <= set(kinds), moment
            assert len(kinds) == len(set(kinds)), moment


@pytest.mark.parametrize("term", [ADDRESS, "anastasia"])
def test_forget_between_the_kill_and_the_takeover_leaves_nothing_or_says_why(club, stack, kills, term):
    for moment in kills:
        was_stored = term in stored(club)
        if not stack.client.forget(term).kept:
            assert term not in stored(club), moment
            finish(stack)
            assert not (was_stored and term in stored(club)), moment


def test_forget_after_a_kill_and_a_cancel_leaves_nothing_or_says_why(club, stack, kills):
    for moment in kills:
        with suppress(BadEvent):
            stack.cancel("dues")
        stack.settle()
        assert stack.client.forget("anastasia").kept or "anastasia" not in stored(club), moment
