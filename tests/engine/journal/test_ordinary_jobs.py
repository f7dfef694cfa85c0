"""Jobs as people write them: lists inside rows, writes above the loop, caches, ORM items and waits."""

import dataclasses
import os
import time
from collections import namedtuple
from contextlib import suppress
from datetime import timedelta

import pytest

from eachturn import Add, ConditionFailed, Hold, Interrupted
from eachturn.enumerators import sequence
from invoicing import fill


def orders(stack, n):
    return stack.fill("orders", [o | {"uid": f"o{i}"} for i, o in enumerate(fill.orders(n))])


def stats(stack, **values):
    stack.fill("vendors", [{"uid": "v", **values}])
    return lambda: stack.rows("vendors")[0]


def mail(ctx, subject="Hi", to="a@example.com", **more):
    return ctx.sdk.send_email("billing", to=to, subject=subject, **({"body": "x"} | more))


def pay(ctx, amount=500, **options):
    params = {"amount": amount, "currency": "usd", "payment_method": "pm_card_visa", "confirm": True}
    return ctx.sdk.stripe("payments").v1.payment_intents.create(params, options)


def mend(stack, table, uid, column, value):
    stack.client("dynamodb").update_item(
        TableName=stack.table_name(table),
        Key={"uid": {"S": uid}},
        UpdateExpression="SET #c = :v",
        ExpressionAttributeNames={"#c": column},
        ExpressionAttributeValues={":v": {"S": value}},
    )


def said(run):
    return run.status, [(f.code, f.message) for f in run.failures], run.get("error"), run.get("warnings")


def usage(stack, n, **more):
    stack.fill("payments", [{"uid": f"u{i:03}", "vendor_uid": "v", "status": "new", **more} for i in range(n)])


@pytest.mark.parametrize("act", ["create", "add", "stripe"])
def test_a_retried_row_that_works_through_a_list_acts_once_for_each_item(stack, act):
    vendor, broken = stats(stack, n=0), [True]
    usage(stack, 4)

    @stack.define
    def j(data, ctx):
        def row(v):
            for u in ctx.sdk.read_list("payments", {"status": "new"}):
                if u["uid"] == "u002" and broken:
                    raise ValueError("bad usage record")
                if act == "create":
                    ctx.sdk.create("charges", {"usage": u["uid"]})
                elif act == "add":
                    ctx.sdk.update("vendors", "v", {"n": Add(1)})
                else:
                    pay(ctx)
                ctx.sdk.update("payments", u["uid"], {"status": "billed"})

        ctx.job.each("vendors", {}, row)

    stack.run_to_end("j")
    broken.clear()
    stack.retry_failed("j")
    stack.settle()
    made = len(stack.rows("charges")) + vendor().n + len(stack.stripe.payments)
    billed = [p.status for p in stack.rows("payments")].count("billed")
    assert made == billed == 4, said(stack.run("j"))


@pytest.mark.parametrize("how", ["interrupted", "raise", "hold"])
@pytest.mark.parametrize("act", ["create", "add"])
def test_a_handler_that_drains_a_list_over_several_turns_acts_once_for_each_item(stack, act, how):
    vendor, once = stats(stack, n=0), [True]
    usage(stack, 4)

    @stack.define
    def j(data, ctx):
        for u in ctx.sdk.read_list("payments", {"status": "new"}):
            if u["uid"] == "u002" and once:
                once.clear()
                raise {"interrupted": Interrupted(), "raise": ValueError("partner is down"), "hold": Hold(60)}[how]
            if act == "create":
                ctx.sdk.create("charges", {"usage": u["uid"]})
            else:
                ctx.sdk.update("vendors", "v", {"n": Add(1)})
            ctx.sdk.update("payments", u["uid"], {"status": "billed"})

    run = stack.run_to_end("j")
    assert len(stack.rows("charges")) + vendor().n == 4, said(run)


def test_a_create_above_the_loop_tells_the_handler_whether_it_is_the_first_turn(stack):
    orders(stack, 3)
    vendor = stats(stack, n=99)

    @stack.define
    def j(data, ctx):
        with suppress(ConditionFailed):
            ctx.sdk.create("charges", {"uid": f"batch-{ctx.job.run_uid}"})
            ctx.sdk.update("vendors", "v", {"n": 0})
        ctx.job.each("orders", {}, lambda o: ctx.sdk.update("vendors", "v", {"n": Add(1)}), page_size=1)

    stack.run_to_end("j")
    assert vendor().n == 3


def test_one_idempotency_key_on_two_paths_makes_both_calls(stack):
    orders(stack, 1)

    @stack.define
    def j(data, ctx):
        def row(o):
            v1, key = ctx.sdk.stripe("payments").v1, {"idempotency_key": o["uid"]}
            invoice = v1.invoices.create({"customer": "cus_1"})
            v1.invoices.finalize_invoice(invoice.id, {}, key)
            v1.invoices.pay(invoice.id, {}, key)

        ctx.job.each("orders", {}, row)

    run = stack.run_to_end("j")
    assert len(stack.stripe.payments) == 1, said(run)


def test_a_handler_that_starts_something_and_holds_sees_that_it_has(stack):
    stats(stack)

    @stack.define
    def j(data, ctx):
        def row(v):
            if not v.get("export"):
                ctx.sdk.update("vendors", "v", {"export": "started"})
                raise Hold(60)
            mail(ctx)

        row(ctx.sdk.read("vendors", "v", live=True))

    stack.fire("j")
    stack.settle(limit=25)
    assert len(stack.emails) == 1


def test_a_time_read_after_the_last_act_moves_on(stack):
    @stack.define
    def j(data, ctx):
        mail(ctx, "Starting in ten minutes")
        if ctx.sdk.now() < ctx.job.window_start + timedelta(minutes=10):
            raise Hold(300)

    stack.fire("j")
    stack.settle(limit=25)
    assert (stack.run("j").status, len(stack.emails)) == ("completed", 1)


def test_a_setting_mended_during_a_pause_is_read_again(stack):
    orders(stack, 3)
    stats(stack, price="999")

    @stack.define
    def j(data, ctx):
        price = int(ctx.sdk.read("vendors", "v", live=True)["price"])
        ctx.sdk.update("vendors", "v", {"last_run": ctx.job.window_start})
        ctx.job.each("orders", {}, lambda o: pay(ctx, price))

    stack.faults.run_after(lambda: (stack.pause("j"), stack.advance(6)), service="stripe")
    stack.fire("j")
    stack.settle()
    assert stack.run("j").status == "paused"
    mend(stack, "vendors", "v", "price", "500")
    stack.advance(3600)
    stack.resume("j")
    stack.settle()
    assert [p.amount for p in stack.stripe.payments] == [999, 500, 500]


@pytest.mark.parametrize("where", ["row", "outside"])
def test_a_sender_mended_after_a_stop_is_read_again(stack, where):
    stats(stack, sender="typo@unverified.test")
    stack.verify("good@example.org")

    @stack.define
    def j(data, ctx):
        def row(v):
            ctx.sdk.update("vendors", "v", {"last_run": ctx.job.window_start})
            mail(ctx, sender=v["sender"])

        ctx.job.each("vendors", {}, row) if where == "row" else row(ctx.sdk.read("vendors", "v"))

    assert stack.run_to_end("j").status != "completed"
    mend(stack, "vendors", "v", "sender", "good@example.org")
    stack.resume("j")
    stack.settle()
    assert len(stack.emails) == 1, said(stack.run("j"))


class SafeString(str):
    """As Django's render_to_string and markupsafe's escape return."""


@pytest.mark.parametrize("use", ["html", "body", "subject", "update", "create", "read"])
def test_a_subclass_of_str_is_text(stack, use):
    stats(stack)
    s = SafeString("v")

    @stack.define
    def j(data, ctx):
        def row(v):
            if use in ("html", "body", "subject"):
                mail(ctx, **{use: s})
            elif use == "update":
                ctx.sdk.update("vendors", "v", {"note": s})
            elif use == "create":
                ctx.sdk.create("charges", {"note": s})
            else:
                ctx.sdk.read("vendors", s)

        ctx.job.each("vendors", {}, row)

    run = stack.run_to_end("j")
    assert run.status == "completed", said(run)


@dataclasses.dataclass
class Customer:
    email: str
    invoices: list


@dataclasses.dataclass
class Invoice:
    customer: Customer


def test_an_item_may_refer_to_itself(stack):
    c = Customer("a@example.com", [])
    c.invoices.append(Invoice(c))

    @stack.define
    def j(data, ctx):
        ctx.job.each_in(lambda cursor: [] if cursor else [(c, 1)], lambda c: mail(ctx, to=c.email))

    run = stack.run_to_end("j")
    assert run.status == "completed", said(run)


@dataclasses.dataclass
class Line:
    name: str

    def __post_init__(self):
        self.email = f"{self.name}@example.com"


def test_a_replayed_item_keeps_a_derived_attribute(stack):
    @stack.define
    def j(data, ctx):
        def row(line):
            pay(ctx)
            mail(ctx, to=line.email)

        ctx.job.each_in(lambda cursor: [] if cursor else [(Line("a"), 1)], row)

    stack.faults.kill_after(service="stripe")
    run = stack.run_to_end("j")
    assert run.status == "completed", said(run)


def test_a_replayed_stripe_read_has_its_client_secret(stack):
    orders(stack, 1)
    pi = stack.stripe.add("payment_intents", client_secret="pi_1_secret_2", status="requires_action")

    @stack.define
    def j(data, ctx):
        def row(o):
            intent = ctx.sdk.stripe("payments").v1.payment_intents.retrieve(pi.id)
            ctx.sdk.update("orders", o["uid"], {"asked": True})
            mail(ctx, body=f"https://example.com/confirm?s={intent.client_secret}")

        ctx.job.each("orders", {}, row)

    stack.faults.kill_after(table="orders", operation="UpdateItem")
    stack.run_to_end("j")
    assert "_secret_" in stack.emails[0].text, stack.emails[0].text


def test_a_retry_claims_again_a_row_that_the_function_had_released(stack):
    orders(stack, 1)
    broken = [True]

    @stack.define
    def j(data, ctx):
        def row(o):
            ctx.sdk.update("orders", o["uid"], {"status": "billing"}, where={"status": "unbilled"})
            try:
                if broken:
                    raise ValueError("tax service is down")
                pay(ctx)
            except ValueError:
                ctx.sdk.update("orders", o["uid"], {"status": "unbilled"})
                raise
            ctx.sdk.update("orders", o["uid"], {"status": "billed"}, where={"status": "billing"})

        ctx.job.each("orders", {"status": "unbilled"}, row)

    stack.run_to_end("j")
    broken.clear()
    stack.retry_failed("j")
    stack.settle()
    assert stack.rows("orders")[0].status == "billed", said(stack.run("j"))


def test_own_writes_keep_a_row_in_a_filter_whose_column_it_did_not_read(stack):
    orders(stack, 1)
    broken = [True]

    @stack.define
    def j(data, ctx):
        def row(o):
            ctx.sdk.update("orders", o["uid"], {"flag": "done"})
            if broken:
                raise ValueError
            mail(ctx)

        ctx.job.each("orders", {"flag": "todo"}, row, columns=["amount_cents"])

    mend(stack, "orders", "o0", "flag", "todo")
    stack.run_to_end("j")
    broken.clear()
    stack.retry_failed("j")
    stack.settle()
    assert len(stack.emails) == 1, said(stack.run("j"))


def test_a_long_value_of_its_own_sends_a_retried_row_down_no_other_branch(stack):
    orders(stack, 1)
    broken = [True]

    @stack.define
    def j(data, ctx):
        def row(o):
            if not o.get("statement"):
                ctx.sdk.update("orders", o["uid"], {"statement": "x" * 2500})
                if broken:
                    raise ValueError
                mail(ctx)

        ctx.job.each("orders", {}, row)

    stack.run_to_end("j")
    broken.clear()
    stack.retry_failed("j")
    stack.settle()
    assert len(stack.emails) == 1, said(stack.run("j"))


def test_a_retry_does_not_add_the_firings_total_again_after_the_loop_and_says_so(stack):
    orders(stack, 3)
    vendor, broken = stats(stack, n=0), [True]

    @stack.define
    def j(data, ctx):
        def row(o):
            if broken and o["uid"] == "o1":
                raise ValueError

        ctx.sdk.update("vendors", "v", {"n": Add(ctx.job.each("orders", {}, row).done)})

    stack.run_to_end("j")
    broken.clear()
    stack.retry_failed("j")
    stack.settle()
    assert (vendor().n, len(stack.run("j").differences)) == (2, 1), said(stack.run("j"))


def test_a_read_too_large_to_keep_may_be_changed_by_the_row_itself(stack):
    orders(stack, 1)
    stats(stack, blob="x" * 120_000)

    @stack.define
    def j(data, ctx):
        def row(o):
            ctx.sdk.read("vendors", "v")
            ctx.sdk.update("vendors", "v", {"seen": 1})
            mail(ctx)

        ctx.job.each("orders", {}, row)

    stack.faults.kill_after(table="vendors", operation="UpdateItem")
    run = stack.run_to_end("j")
    assert run.status == "completed", said(run)


def test_a_stripe_write_of_its_own_sends_a_retried_row_down_no_other_branch(stack):
    orders(stack, 1)
    invoice, broken = stack.stripe.add("invoices", status="open", customer="cus_1"), [True]

    @stack.define
    def j(data, ctx):
        def row(o):
            invoices = ctx.sdk.stripe("payments").v1.invoices
            if invoices.retrieve(invoice.id).status == "open":
                invoices.pay(invoice.id)
                if broken:
                    raise ValueError
                mail(ctx, "Receipt")

        ctx.job.each("orders", {}, row)

    stack.run_to_end("j")
    broken.clear()
    stack.retry_failed("j")
    stack.settle()
    assert len(stack.emails) == 1, said(stack.run("j"))


def test_a_replay_spares_what_another_writer_changed_meanwhile(stack):
    orders(stack, 1)

    @stack.define
    def j(data, ctx):
        def row(o):
            mail(ctx, "Please pay")
            ctx.sdk.update("orders", o["uid"], {"status": "overdue"})

        ctx.job.each("orders", {"status": "unbilled"}, row)

    stack.faults.kill_after(where=lambda c: c.service == "dynamodb" and len(stack.emails) == 1)
    stack.fire("j")
    mend(stack, "orders", "o0", "status", "paid")
    stack.advance(3600)
    stack.settle()
    assert stack.rows("orders")[0].status == "paid", said(stack.run("j"))


def test_a_limit_holds_when_an_item_in_hand_has_left_its_source(stack):
    class Person:
        def __init__(self, id):
            self.id, self.mailed = id, False

    people, die = [Person(n) for n in range(1, 11)], [stack.kill]

    @stack.define
    def j(data, ctx):
        def row(p):
            mail(ctx, to=f"p{p.id}@example.com")
            p.mailed = True
            die and die.pop()()

        ctx.job.each_in(lambda c: ((p, p.id) for p in people if not p.mailed and p.id > (c or 0)), row, limit=2)

    run = stack.run_to_end("j")
    assert len(stack.emails) == 2, (len(stack.emails), said(run))


def test_a_finished_item_does_not_repeat_its_own_sql(stack):
    billed, ledger, die = set(), [], [stack.kill]

    @stack.define
    def j(data, ctx):
        def row(r):
            if r["id"] == 2 and die:
                die.pop()()
            pay(ctx)
            ledger.append(r["id"])
            billed.add(r["id"])  # one SQL transaction

        ctx.job.each_in(lambda c: (({"id": n}, n) for n in (1, 2) if n not in billed and n > (c or 0)), row)

    stack.run_to_end("j")
    assert ledger == [1, 2]


def test_an_unfinished_item_is_not_paid_again_at_another_index(stack):
    bad = {"customer": "c2", "seats": 1}
    items = [{"customer": "c1", "seats": 5}, bad]

    @stack.define
    def j(data, ctx):
        def row(item):
            pay(ctx, 100 * item["seats"])
            mail(ctx, to="not an address" if item["customer"] == "c2" else "a@example.com")

        ctx.job.each_in(lambda c: sequence(items, cursor=c), row)

    stack.run_to_end("j")
    del items[0]
    stack.advance(86400)
    run = stack.run_to_end("j")
    assert len(stack.stripe.payments) == 2, said(run)


def test_an_item_in_hand_survives_a_deploy_that_changes_its_class(stack):
    def deploy(*fields):
        globals()["Due"] = kind = namedtuple("Due", fields)

        @stack.define
        def j(data, ctx):
            ctx.job.each_in(lambda c: [] if c else [(kind(*fields), 1)], lambda d: pay(ctx), name="s")

    deploy("a")
    stack.faults.kill_after(service="stripe")
    stack.fire("j")
    deploy("a", "b")
    stack.settle()
    assert stack.run("j").status == "completed", said(stack.run("j"))


def test_after_a_kill_the_handler_reads_the_row_that_it_created(stack):
    orders(stack, 1)
    die = [stack.kill]

    @stack.define
    def j(data, ctx):
        first = ctx.job.each("orders", {}, lambda o: None, name="sum")
        if not first.skipped:
            ctx.sdk.create("charges", {"uid": "batch", "n": first.done})
        die and die.pop()()
        if ctx.sdk.read("charges", "batch"):
            mail(ctx)

    run = stack.run_to_end("j")
    assert len(stack.emails) == 1, said(run)


def test_equal_adds_after_two_steps_are_both_made(stack):
    orders(stack, 2)
    vendor = stats(stack, n=0)

    @stack.define
    def j(data, ctx):
        for name in "ab":
            result = ctx.job.each("orders", {}, lambda o: None, name=name, page_size=1)
            if not result.skipped:
                ctx.sdk.update("vendors", "v", {"n": Add(result.done)})

    run = stack.run_to_end("j")
    assert vendor().n == 4, said(run)


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("then", ["cancel", "pause"])
@pytest.mark.parametrize("when", ["stripe", "later"])
@pytest.mark.slow
def test_the_owner_hears_of_a_payment_whose_killed_run_is_then_halted(stack, then, when, lanes):
    orders(stack, 2)
    die = [stack.kill] * (when == "later")

    @stack.define
    def j(data, ctx):
        def row(o):
            pay(ctx)
            die and die.pop()()
            mail(ctx)

        ctx.job.each("orders", {}, row, lanes=lanes)

    if when == "stripe":
        stack.faults.kill_after(service="stripe")
    stack.fire("j")
    while not stack.stripe.payments:
        assert stack.take_turn()
    getattr(stack, then)("j")
    stack.settle()
    for _ in range(6):
        stack.advance(3 * 3600)
        stack.sweep()
        stack.settle()
    assert any("may" in n.text or "unfinished" in n.text for n in stack.notices), [n.text for n in stack.notices]


@pytest.mark.slow
def test_big_rows_on_many_threads_stay_inside_dynamodbs_limits(stack):
    stack.fill("orders", [o | {"blob": os.urandom(40_000).hex()} for o in fill.orders(24)])
    vendor = stats(stack, n=0)

    @stack.define
    def j(data, ctx):
        def row(o):
            pay(ctx, idempotency_key=o["uid"])
            ctx.sdk.update("orders", o["uid"], {"status": "billed"})
            ctx.sdk.update("vendors", "v", {"n": Add(1)})

        ctx.job.each("orders", {"status": "unbilled"}, row, concurrency=16)

    stack.faults.kill_after(14, service="stripe")
    stack.faults.kill_after(28, service="stripe", optional=True)
    run = stack.run_to_end("j")
    assert (run.done, vendor().n, len(stack.stripe.payments)) == (24, 24, 24), said(run)
    for c in stack.calls:
        if c.operation == "TransactWriteItems":
            puts = [i["Put"]["Item"] for i in c.params["TransactItems"] if "pk" in i.get("Put", {}).get("Item", {})]
            assert len({p["pk"]["S"] for p in puts}) == len(puts) <= 100
            assert sum(len(p.get("body", {}).get("B", "")) for p in puts) < 4_000_000


def test_a_cache_in_front_of_a_keyed_email_is_no_divergence(stack):
    orders(stack, 2)

    @stack.define
    def j(data, ctx):
        told = set()

        def row(o):
            if "v" not in told:
                mail(ctx, "Billing has begun", key=f"begun:{ctx.job.run_uid}")
                told.add("v")
            pay(ctx)
            ctx.sdk.update("orders", o["uid"], {"status": "billed"})

        ctx.job.each("orders", {"status": "unbilled"}, row)

    stack.faults.kill_after(2, service="stripe")
    run = stack.run_to_end("j")
    assert run.status == "completed", said(run)


def test_a_reminder_with_an_earlier_ones_subject_is_not_dropped_in_silence(stack):
    """Per-invoice reminders; the customer pays the first before the retry."""
    stats(stack)
    usage(stack, 2)
    broken = [True]

    @stack.define
    def j(data, ctx):
        def row(v):
            for u in ctx.sdk.read_list("payments", {"status": "new"}):
                if u["uid"] == "u001" and broken:
                    raise ValueError
                mail(ctx, "Payment reminder", body=u["uid"])

        ctx.job.each("vendors", {}, row)

    stack.run_to_end("j")
    broken.clear()
    mend(stack, "payments", "u000", "status", "paid")
    stack.retry_failed("j")
    stack.settle()
    assert (len(stack.emails), ["with other data" in one for one in stack.run("j").warnings]) == (1, [True])


def test_an_email_with_a_wholly_other_subject_is_not_taken_for_an_earlier_one(stack):
    """The first notice, a wait, then the final notice, decided by the clock."""
    orders(stack, 1)

    @stack.define
    def j(data, ctx):
        def row(o):
            if time.time() < ctx.job.window_start.timestamp() + 100:
                mail(ctx, "First notice")
                raise ValueError("crm is down")
            mail(ctx, "Your account is suspended")

        ctx.job.each("orders", {}, row)

    stack.run_to_end("j")
    stack.advance(3 * 86400)
    stack.retry_failed("j")
    stack.settle()
    assert (len(stack.emails), [one.code for one in stack.run("j").failures]) == (1, ["ROW_DIVERGED"])


def test_a_lane_killed_as_it_finishes_repeats_and_loses_nothing(stack):
    orders(stack, 4)

    @stack.define
    def j(data, ctx):
        def row(order):
            ctx.sdk.create("charges", {"order": order["uid"]})
            ctx.sdk.update("orders", order, {"status": "billed"})

        ctx.job.each("orders", {"status": "unbilled"}, row, lanes=2)

    stack.faults.kill_before(table="RunsTable", where=lambda call: "'completed'" in str(call.params.get("Item")))
    stack.run_to_end("j")
    assert (stack.runs("j")[0].done, len(stack.rows("charges"))) == (4, 4)


def test_a_row_that_fails_after_its_paid_block_is_finished_by_a_later_run(stack):
    (order,) = stack.fill("orders", [fill.orders(1)[0] | {"email": "no address"}])

    @stack.define
    def j(data, ctx):
        def row(order):
            ctx.sdk.with_idempotency(order["uid"], lambda: pay(ctx).id)
            mail(ctx, to=order["email"])

        ctx.job.each("orders", {}, row)

    stack.run_to_end("j")
    assert (len(stack.stripe.payments), stack.status("j").unfinished_payments) == (1, [])
    mend(stack, "orders", order.uid, "email", "a@example.com")
    assert stack.run_to_end("j").status == "completed"
    assert (len(stack.stripe.payments), stack.status("j").unfinished_payments) == (1, [])


@pytest.mark.parametrize("write", ["delete", "create", "update"])
def test_a_write_that_would_be_refused_is_refused_whichever_call_is_killed(stack, write):
    orders(stack, 1)
    stats(stack, state="taken")

    @stack.define
    def j(data, ctx):
        writes = {
            "delete": lambda: ctx.sdk.delete("vendors", "missing"),
            "create": lambda: ctx.sdk.create("charges", {"uid": "c", "created_at": "2027"}),
            "update": lambda: ctx.sdk.update("vendors", "v", {"state": "taken"}, where={"state": "free"}),
        }
        ctx.job.each("orders", {}, lambda order: writes[write]())

    stack.fill("charges", [{"uid": "c", "created_at": "2027"}])
    stack.faults.kill_after(where=lambda call: call.uid and call.table in ("vendors", "charges"))
    assert [failure.code for failure in stack.run_to_end("j").failures] == ["CONDITION_FAILED"]
