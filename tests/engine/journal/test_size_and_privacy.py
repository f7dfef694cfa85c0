"""What the journal holds, for how long, and what it does with things that it cannot hold."""

import random
from types import SimpleNamespace

import pytest

from eachturn import CANCELLATION_PERIOD, Attachment, Hold
from invoicing import fill

from .shop import DAY, charge, codes, define, edit, finish, log_text, mail, mark, night, once, pay, retry, subjects

PRIVATE = "born-1970-01-01"


def noise(characters, seed=0):
    """Text that hardly compresses."""
    return random.Random(seed).randbytes(characters // 2).hex()


def mail_then_die(stack, read=lambda ctx: None):
    die = once(stack.kill)

    def row(order, ctx):
        read(ctx)
        mail(ctx, order, "First")
        die()
        mail(ctx, order, "Second")

    return row


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("large", ["row", "read"])
def test_what_is_too_large_to_keep_is_read_again_and_compared(stack, large, changed):
    def put(text):
        if large == "row":
            edit(stack, scan=text)
        else:
            stack.fill("vendors", [fill.vendors(1)[0] | {"scan": text}])

    define(stack, mail_then_die(stack, lambda ctx: ctx.sdk.read("vendors", "vendor-000001")))
    put(PRIVATE + noise(150_000))
    stack.fire("bill")
    assert PRIVATE not in log_text(stack)
    if changed:
        put(noise(150_000, seed=1))
    assert codes(finish(stack)) == ["ROW_DIVERGED"] * changed
    if changed:
        assert (subjects(stack), retry(stack).done) == (["First"], 1)
    assert subjects(stack) == ["First", "Second"]


def test_a_large_row_that_updated_itself_first_is_still_the_same_row(stack):
    define(stack, mail_then_die(stack, lambda ctx: mark(ctx, fill.orders(1)[0])))
    edit(stack, scan=noise(150_000))
    assert (night(stack).done, subjects(stack)) == (1, ["First", "Second"])


@pytest.mark.parametrize("gone", [False, True])
def test_an_object_that_cannot_be_stored_is_taken_from_its_source_again(stack, gone):
    class Customer(SimpleNamespace):
        def __getitem__(self, name):
            return getattr(self, name)

    customers, row = [Customer(email="ana@example.com", session=object())], mail_then_die(stack)

    @stack.define
    def bill(data, ctx):
        ctx.job.each_in(lambda cursor: [(one, 1) for one in customers], lambda one: row(one, ctx), name="customers")

    stack.fire("bill")
    if gone:
        customers.clear()
    expected = (["ROW_DIVERGED"], ["First"]) if gone else ([], ["First", "Second"])
    assert (codes(finish(stack)), subjects(stack)) == expected


def test_large_rows_on_threads_are_written_once_each_and_replayed_whole(stack):
    seen, die = [], once(stack.kill)

    def row(order, ctx):
        mark(ctx, order, "billing")
        mark(ctx, order)
        die()
        seen.append(order["scan"])

    define(stack, row, "threads", orders=4)
    scans = [PRIVATE + noise(90_000, seed) for seed in range(4)]
    stack.fill("orders", [order | {"scan": scan} for order, scan in zip(stack.rows("orders"), scans, strict=True)])
    assert (night(stack).done, set(seen) == set(scans)) == (4, True)
    # A scan compresses to 70 KB. How many of them the kill's takeover stores again depends on the threads' timing.
    assert sum(len(str(call.params)) // 70_000 for call in stack.calls if call.table == "LogTable") in range(4, 12)
    assert PRIVATE not in log_text(stack)


def test_no_body_attachment_or_secret_is_ever_stored(stack):
    texts = []

    def row(order, ctx):
        pay(ctx, order)
        file = Attachment("licence.txt", "hush-attachment", "text/plain")
        mail(ctx, order, body="hush-body", html="<p>hush-html</p>", attachments=[file])
        mark(ctx, order)
        raise ValueError("So that its acts are kept.")

    stack.set_stripe_key("payments", "sk_test_hush")
    define(stack, row)
    stack.faults.run_after(lambda: texts.append(log_text(stack)), table="LogTable", times=None)
    night(stack)
    assert any("cus_sample" in text for text in texts), "The journal was not seen."
    assert not any("hush" in text for text in texts)


@pytest.mark.parametrize(("loop", "outcome"), [("each", "failed"), ("lanes", "done")])
def test_a_rows_content_is_gone_once_it_is_no_longer_in_hand(stack, loop, outcome):
    def row(order, ctx):
        ctx.sdk.read("orders", order)
        charge(order, ctx)
        assert outcome == "done"

    define(stack, row, loop)
    edit(stack, note=PRIVATE)
    assert night(stack)[outcome] == 1
    assert PRIVATE not in log_text(stack)


def test_what_the_handler_read_outside_its_loops_is_gone_when_the_run_completes(stack):
    define(stack, charge, "outside")
    edit(stack, note=PRIVATE)
    assert night(stack).status == "completed"
    assert PRIVATE not in log_text(stack)


@pytest.mark.parametrize(("loop", "size"), [("each", 50_000), ("lanes", 0)])
def test_a_cancelled_runs_journal_is_blanked_once_it_can_no_longer_resume(stack, loop, size):
    def row(order, ctx):
        mail(ctx, order)
        raise Hold(600)

    define(stack, row, loop)
    edit(stack, note=PRIVATE + noise(size))
    stack.fire("bill")
    while stack.take_turn():
        pass
    stack.cancel("bill")
    assert finish(stack).status == "cancelled"
    stack.advance(CANCELLATION_PERIOD - DAY)
    stack.sweep()
    assert PRIVATE in log_text(stack)
    stack.advance(2 * DAY)
    stack.sweep()
    assert PRIVATE not in log_text(stack)
