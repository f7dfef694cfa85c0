"""A throttle holds a run at worst, whichever table and call it strikes."""

import itertools
from contextlib import suppress

import pytest

from eachturn import Add
from eachturn.errors import StoreUnavailable
from eachturn.testing.snapshot import Snapshot

THROTTLED = "ProvisionedThroughputExceededException"


@pytest.mark.parametrize("times", [4, 12])
def test_a_throttle_at_any_call_fails_no_turn_and_no_row(club, stack, times):
    def handle(ctx, member):
        club.mail(ctx, member)
        ctx.sdk.http("crm").post("/people", key=f"sync:{member['uid']}")
        ctx.sdk.update("members", member, {"receipts": Add(1)})

    stack.http.answer("POST", json={})
    club.join("ana", "bo")
    club.define(handle, page_size=1)
    start = Snapshot(stack)
    for nth in itertools.count(1):
        stack.cold_start()
        emails, posts = len(stack.emails), len(stack.http.calls)
        fault = stack.faults.refuse(THROTTLED, nth=nth, times=times, service="dynamodb", optional=True)
        # Lambda sends a schedule's event again if its invocation raises.
        for _ in range(times):
            with suppress(StoreUnavailable):
                stack.fire("dues", "2027-01-04T09:00:00Z")
                break
        stack.settle()
        stack.faults.clear()
        if not fault.hits:
            break
        run, struck = stack.run("dues"), f"call {nth}, {fault.hits[0].operation} on {fault.hits[0].table}"
        assert (run.status, run.done) == ("completed", 2), struck
        assert [one.code for one in run.history if one.what == "turn failed"] == [], struck
        assert (len(stack.emails) - emails, len(stack.http.calls) - posts) == (2, 2), struck
        assert [row.receipts for row in stack.rows("members")] == [1, 1], struck
        start.restore()
    assert nth > 10


def test_what_a_batch_leaves_unprocessed_is_sent_again(club, stack):
    club.join("ana", "bo", "cy")
    stack.faults.leave_unprocessed(operation="BatchWriteItem", times=20)
    run = club.run(club.mail)
    assert (run.status, [len(stack.client.find(to).found) for to in stack.recipients]) == ("completed", [1, 1, 1])
