"""Under any faults, a loop with `batch_size=` does or fails each item once, and repeats no call for it.

Each seed draws the source, the sizes, the width, what goes wrong with which items, and the faults. An item may be
pushed again only after the service has rejected it, and the function has failed it for that.
"""

import random
from collections import Counter
from string import ascii_lowercase

import pytest

from eachturn import Add, job
from eachturn.enumerators import sequence, table_rows

from .faults import draw_plan

OPEN = {"status": "open"}


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 20))])
def test_each_item_is_done_or_failed_once(stack, seed):
    draw = random.Random(seed)
    uids = list(ascii_lowercase[: draw.randint(5, 12)])
    invalid, rejected, broken = ({uid for uid in uids if draw.random() < share} for share in (0.15, 0.2, 0.15))
    source = draw.choice(["each", "each", "list", "rows"])
    options = {"batch_size": draw.randint(1, 5), "page_size": draw.choice([1, 3, 4, 7, None])}
    options |= draw.choice([{}, {"concurrency": 3}, {"lanes": 2} if source == "each" else {}])
    stack.fill("orders", [{"uid": uid, "n": 0, **OPEN} for uid in uids])
    accepted = Counter()

    def serve(call):
        accepted.update(set(call.json) - rejected)
        return sorted(rejected.intersection(call.json))

    stack.http.answer("POST", json=serve)

    @stack.define
    @job(timeout=800, row_timeout=800)
    def push(data, ctx):
        def send(batch):
            for row in batch:
                if row["uid"] in invalid:
                    batch.fail(row, "Invalid.")
            valid = [row for row in batch if row["uid"] not in invalid]
            refused = ctx.sdk.http("sms").post("/send", json=[row["uid"] for row in valid]).json()
            for row in valid:
                if row["uid"] in refused:
                    batch.fail(row, "Rejected.")
                elif row["uid"] in broken:
                    raise ValueError("broken")
                else:
                    ctx.sdk.update("orders", row["uid"], {"status": "sent", "n": Add(1)})
                    ctx.job.count("sent")

        if source == "each":
            ctx.job.each("orders", OPEN, send, **options)
        elif source == "rows":
            ctx.job.each_in(lambda cursor: table_rows("orders", OPEN, cursor=cursor), send, **options)
        else:
            ctx.job.each_in(
                lambda cursor: sequence([{"uid": uid} for uid in uids], key="uid", cursor=cursor), send, **options
            )

    def strike():
        calls = {"http": len(uids) // options["batch_size"] + 1, "write": len(uids), "read": 3}
        kinds = {"kill_before": 3, "kill_after": 5, "lose_answer": 2}
        for fault in draw_plan(calls, draw, 3, kinds):
            fault.arm(stack, pause=None, meddle=None, report=None, spared=lambda: False, busy=None)

    def see_through():
        stack.settle()
        stack.faults.clear()
        while (status := stack.status("push")).status == "stopped":
            assert status.error.code in ("JOB_ROWS_UNFINISHED", "JOB_LEASE_EXPIRED", "CALLS_UNANSWERED"), status.error
            stack.resume("push")
            stack.settle()
        failed = [row.uid for row in stack.client.failures("push")]
        assert len(set(failed)) == len(failed) == status.firing.failed
        assert status.firing.done + len(failed) == len(uids)
        assert status.firing.counts.get("sent", 0) == status.firing.done
        assert max(accepted.values(), default=0) <= 1
        sent = {row.uid: row.n for row in stack.rows("orders")}
        assert all(accepted[uid] == sent[uid] == 1 for uid in set(uids) - set(failed))
        assert max(sent.values()) <= 1
        return status

    stack.run_now("push", wait=False)
    strike()
    status = see_through()
    for flaws in (set(), broken, rejected, invalid, set()):
        if not status.firing.failed:
            break
        flaws.clear()
        stack.retry_failed("push")
        strike()
        status = see_through()
    in_doubt = {uid for doubt in status.unsettled_http for uid in doubt_items(stack, doubt, uids)}
    assert {row.uid for row in stack.client.failures("push")} <= in_doubt


def doubt_items(stack, doubt, uids):
    return [uid for uid in uids if any(one.key == doubt.key for one in stack.client.find(uid).found)]
