"""Code outside the loops runs in every turn, and acts once."""

import pytest
from journal.shop import ONE, UNBILLED, finish, log_text, mark, night, once, pay, retry

from acts import ACCOUNT, CALLS, EFFECTS
from eachturn import Add, Hold, IterableJob
from eachturn.enumerators import sequence
from invoicing import fill

KINDS = [*EFFECTS, "add", "create"]


@pytest.fixture(autouse=True)
def orders(stack):
    stack.fill("orders", fill.orders(3))


def loop(ctx, name="orders", fn=lambda item: None, **options):
    """A loop that takes more than one turn."""
    return ctx.job.each_in(lambda cursor: sequence([1, 2], cursor=cursor), fn, name=name, page_size=1, **options)


def bill_orders(ctx, **options):
    return ctx.job.each("orders", UNBILLED, lambda order: mark(ctx, order), name="orders", page_size=1, **options)


def make_all(acts, ctx, word):
    for kind in KINDS:
        acts.make(kind, ctx, word)


def times_made(acts):
    acts.stack.settle()
    return {len(acts.made(kind)) for kind in KINDS}


def failing_once():
    fail = once(ValueError("The ledger is down."))
    return lambda item: fail()


@pytest.mark.parametrize("options", [{}, {"concurrency": 2}, {"lanes": 2}])
def test_acts_and_counts_above_between_and_after_loops_are_made_once(stack, acts, options):
    @stack.define
    def bill(data, ctx):
        for word in "abc":
            make_all(acts, ctx, word)
            ctx.job.count("stretches")
            if word == "a":
                bill_orders(ctx, **options)
            elif word == "b":
                loop(ctx, "second")

    run = night(stack)
    assert (run.status, run.counts, run.warnings, times_made(acts)) == ("completed", {"stretches": 3}, [], {3})


def test_a_total_that_is_reset_above_the_loop_keeps_what_every_page_adds(stack, acts):
    @stack.define
    def bill(data, ctx):
        ctx.sdk.update("vendors", ACCOUNT, {"balance": 100})
        loop(ctx, fn=lambda n: ctx.sdk.update("vendors", ACCOUNT, {"balance": Add(n)}, where={"balance": {"gte": 1}}))

    assert (night(stack).status, acts.account.balance) == ("completed", 103)


def test_ids_times_and_answers_are_the_same_in_every_turn_and_after_a_kill(stack, acts):
    seen, die = set(), once(stack.kill)

    @stack.define
    def bill(data, ctx):
        given = ctx.sdk.uuid(), ctx.sdk.now(), acts.make("stripe", ctx), ctx.sdk.uuid()
        loop(ctx, fn=lambda item: (seen.add(given), die()))

    assert (night(stack).status, len(seen), len(set(*seen))) == ("completed", 1, 4)


def test_an_act_is_answered_by_its_destination_and_order_whatever_it_now_says(stack, acts):
    turns = []

    @stack.define
    def bill(data, ctx):
        turns.append(1)
        for kind in ("stripe", "http", "email", "start", "create"):
            acts.make(kind, ctx, f"turn {len(turns)}")
        loop(ctx)

    assert (stack.run_to_end("bill").status, len(turns) > 1) == ("completed", True)
    assert [acts.made(kind) for kind in ("stripe", "http", "email", "start", "create")] == [["turn 1"]] * 5


def test_the_acts_after_a_loop_that_a_later_turn_skips_are_not_new(stack, acts):
    seen = []

    @stack.define
    def bill(data, ctx):
        if len(seen) < 2:
            loop(ctx, "first", seen.append)
        make_all(acts, ctx, "a")
        loop(ctx, "second")

    assert (night(stack).status, times_made(acts)) == ("completed", {1})


def test_an_act_that_may_have_got_the_answer_of_one_before_a_skipped_loop_is_warned_of(stack, acts):
    seen = []

    @stack.define
    def bill(data, ctx):
        if len(seen) < 2:
            acts.make("email", ctx, "Starting")
            loop(ctx, "first", seen.append)
            raise Hold(60)
        acts.make("email", ctx, "Done")

    run = night(stack)
    assert (run.status, acts.made("email")) == ("completed", ["Starting"])
    assert "skipped a loop" in run.warnings[0]


def test_what_the_handler_no_longer_comes_to_above_a_loop_is_not_given_to_the_code_after_it(stack, acts):
    above = []

    def look(ctx, word):
        acts.make("http", ctx, word)
        return [ctx.sdk.uuid(), ctx.sdk.read("orders", ONE)["status"]]

    @stack.define
    def bill(data, ctx):
        if not above:
            above.extend(look(ctx, "above"))
        bill_orders(ctx)
        return look(ctx, "after")

    uid, status = night(stack).result
    assert (acts.made("http"), uid != above[0], status) == (["above", "after"], True, "billed")


def test_a_count_above_a_loop_that_a_later_turn_skips_is_added_once(stack):
    seen = []

    @stack.define
    def bill(data, ctx):
        ctx.job.count("runs")
        if len(seen) < 2:
            loop(ctx, fn=seen.append)
            raise Hold(60)

    assert night(stack).counts == {"runs": 1}


# Reads


def test_a_read_from_a_service_is_live_in_each_turn(stack):
    stack.http.answer("GET", "/rate", json=lambda call: {"rate": len(stack.http.calls)})
    seen = set()

    @stack.define
    def bill(data, ctx):
        rate = ctx.sdk.http("sms").get("/rate").json()["rate"]
        loop(ctx, fn=lambda item: seen.add(rate))

    assert (night(stack).status, len(seen)) == ("completed", 2)


def test_a_setting_that_is_read_above_the_loop_is_live(stack, acts):
    seen = []

    @stack.define
    def bill(data, ctx):
        balance = ctx.sdk.read("vendors", ACCOUNT)["balance"]
        listed = [row["balance"] for row in ctx.sdk.read_list("vendors")]
        ctx.job.each("orders", UNBILLED, lambda order: (seen.append([balance, *listed]), mark(ctx, order)), page_size=2)

    stack.fire("bill")
    acts.edit_account(balance=7)
    stack.settle()
    assert seen == [[0, 0], [0, 0], [7, 7]]


@pytest.mark.parametrize("options", [{}, {"lanes": 2}, {"repeatable": True}])
def test_the_runs_own_writes_do_not_feed_back_into_a_read_above_the_loop_unless_it_is_live(stack, options):
    @stack.define
    def bill(data, ctx):
        statuses = [ctx.sdk.read("orders", ONE, live=live)["status"] for live in (False, True)]
        due = [len(list(ctx.sdk.read_list("orders", UNBILLED, live=live))) for live in (False, True)]
        bill_orders(ctx, **options)
        ctx.job.each_in(lambda cursor: sequence([1, 2], cursor=cursor), int, page_size=1)
        return [*statuses, *due, ctx.sdk.read("orders", ONE)["status"]]

    assert night(stack).result == ["unbilled", "billed", 3, 0, "billed"]


def test_a_repeatable_loops_write_does_not_feed_back_after_a_kill(stack):
    @stack.define
    def bill(data, ctx):
        status = ctx.sdk.read("orders", ONE)["status"]
        bill_orders(ctx, repeatable=True)
        return status

    stack.faults.kill_after(table="orders", operation="UpdateItem")
    assert night(stack).result == "unbilled"


def test_a_read_that_was_too_large_to_keep_stops_the_run_once_the_run_has_changed_it(stack, acts):
    acts.edit_account(terms="x" * 390_000)

    @stack.define
    def bill(data, ctx):
        for _ in range(27):
            ctx.sdk.read("vendors", ACCOUNT)
        loop(ctx, fn=lambda item: acts.make("add", ctx))

    assert "live=True" in night(stack).error.message


# The way back


def define_with_a_late_act(stack, act):
    """From its second turn on, the handler comes to `act` above its loop."""
    seen = []

    @stack.define
    def bill(data, ctx):
        if seen:
            act(ctx)
        loop(ctx, fn=seen.append)


@pytest.mark.parametrize("kind", ["email", "start", "add"])
def test_a_write_email_or_start_with_no_answer_on_the_way_back_is_left_out_with_a_warning(stack, acts, kind):
    define_with_a_late_act(stack, lambda ctx: acts.make(kind, ctx))
    run = stack.run_to_end("bill")
    assert (run.status, acts.made(kind)) == ("completed", [])
    assert "It was left out" in run.warnings[0]


@pytest.mark.parametrize("kind", CALLS)
def test_a_call_with_no_answer_on_the_way_back_fails_the_turn(stack, acts, kind):
    define_with_a_late_act(stack, lambda ctx: acts.make(kind, ctx))
    run = night(stack)
    assert (run.status, acts.made(kind)) == ("stopped", [])
    assert "Move the call into a loop" in run.error.message


def test_a_count_on_the_way_back_adds_nothing(stack):
    define_with_a_late_act(stack, lambda ctx: ctx.job.count("late"))
    assert night(stack).counts == {}


@pytest.mark.parametrize(("subject", "late"), [("a", 1), ("b", 0)])
def test_nothing_new_is_made_before_the_last_step_once_an_act_was_answered_with_other_content(
    stack, acts, subject, late
):
    finished, wait = [], once(Hold(60))

    @stack.define
    def bill(data, ctx):
        acts.make("email", ctx, subject if finished else "a")
        if finished:
            acts.make("add", ctx)
        loop(ctx)
        finished.append(True)
        wait()

    assert (night(stack).status, acts.made("email"), len(acts.made("add"))) == ("completed", ["a"], late)


# The stretch that was cut off


@pytest.mark.parametrize("where", ["above", "after"])
def test_the_code_that_was_cut_off_goes_on_from_its_last_act(stack, acts, where):
    die = once(stack.kill)

    @stack.define
    def bill(data, ctx):
        if where == "after":
            loop(ctx)
        make_all(acts, ctx, "a")
        ctx.job.count("halves")
        die()
        make_all(acts, ctx, "b")
        if where == "above":
            loop(ctx)

    run = night(stack)
    assert (run.status, run.counts, times_made(acts)) == ("completed", {"halves": 1}, {2})


@pytest.mark.parametrize(("changed", "made"), [("same", ["a"]), ("new", ["a", "b"])])
def test_a_call_that_has_changed_there_stops_the_run_until_resume_says_which_it_is(stack, acts, changed, made):
    words = ["a"]

    @stack.define
    def bill(data, ctx):
        acts.make("http", ctx, words[-1])
        if words == ["a"]:
            words.append("b")
            stack.kill()
        loop(ctx)

    assert (night(stack).error.code, acts.made("http")) == ("ROW_DIVERGED", ["a"])
    stack.resume("bill", changed=changed)
    assert (finish(stack).status, acts.made("http")) == ("completed", made)


def test_a_call_that_was_cut_off_and_paired_by_order_does_not_hold_up_one_after_the_loop(stack, acts):
    die = once(lambda: (acts.edit_account(balance=7), stack.kill()))

    @stack.define
    def bill(data, ctx):
        ctx.sdk.read("vendors", ACCOUNT)
        acts.make("once", ctx, "a", name="sms")
        die()
        ctx.job.each("orders", UNBILLED, bool)
        acts.make("once", ctx, "b", name="sms")

    run = night(stack)
    assert (run.status, acts.made("once"), stack.errors) == ("completed", ["a", "b"], [])
    assert not any("ROW_DIVERGED" in str(one) for one in stack.status("bill").history)


def test_a_block_above_the_loop_gives_its_result_in_every_turn_even_after_its_key_has_expired(stack, acts):
    seen, entered = set(), []

    def pay(ctx):
        entered.append(True)
        return acts.make("stripe", ctx)

    @stack.define
    def bill(data, ctx):
        payment = ctx.sdk.with_idempotency("fee", lambda: pay(ctx), keep_days=1)
        loop(ctx, fn=lambda item: seen.add(payment))

    stack.fire("bill")
    stack.pause("bill")
    stack.advance(2 * 86_400)
    stack.resume("bill")
    assert (finish(stack).status, [*seen]) == ("completed", [payment.id for payment in stack.stripe.payments])
    assert entered == [True]


# Histories of their own


def test_each_position_of_next_has_its_own_history(stack, acts):
    @stack.define
    def bill(data, ctx):
        month = ctx.job.position or "May"
        make_all(acts, ctx, month)
        loop(ctx, month)
        return ctx.job.next("June") if month == "May" else None

    assert (night(stack).status, times_made(acts), acts.made("http")) == ("completed", {2}, ["May", "June"])


def test_each_call_of_a_hook_acts_once(stack, acts):
    die_starting, die_completing, wait = once(stack.kill), once(stack.kill), once(Hold(60))

    @stack.define
    class Bill(IterableJob):
        def build_enumerator(self, *, cursor):
            return sequence([1, 2, 3], cursor=cursor)

        def each_iteration(self, item):
            wait()

        def on_start(self):
            acts.make("http", self.ctx, "start")
            die_starting()

        def on_resume(self):
            acts.make("http", self.ctx, "resume")

        def on_complete(self):
            acts.make("http", self.ctx, "complete")
            die_completing()

    assert night(stack).status == "completed"
    assert acts.made("http") == ["start", "resume", "complete", "resume"]


def test_every_turn_acts_and_reads_in_each_turn(stack, acts):
    balances = []

    @stack.define
    def bill(data, ctx):
        def beat():
            make_all(acts, ctx, "a")
            return ctx.sdk.read("vendors", ACCOUNT)["balance"]

        balances.append(ctx.job.every_turn(beat))
        loop(ctx)

    run = night(stack)
    assert (run.status, run.turns > 1) == ("completed", True)
    assert (balances, times_made(acts)) == (list(range(1, run.turns + 1)), {run.turns})


def test_every_turn_is_refused_in_a_row(stack):
    stack.define(lambda data, ctx: loop(ctx, fn=lambda item: ctx.job.every_turn(list)), name="bill")
    assert "Call it from the handler" in night(stack).error.message


# OAuth tokens


def token(ctx, refresh_token="first"):
    grant = {"grant_type": "refresh_token", "refresh_token": refresh_token}
    return ctx.sdk.http("sms").post("/token", data=grant).json()


def test_a_token_is_asked_for_in_every_turn_and_never_stored(stack):
    stack.http.answer("POST", "/token", json=lambda call: {"access_token": f"secret-{len(stack.http.calls)}"})
    used = []

    @stack.define
    def bill(data, ctx):
        access = token(ctx)["access_token"]
        loop(ctx, fn=lambda item: used.append(access))

    stack.fire("bill")
    assert "secret-" not in log_text(stack)
    assert (finish(stack).status, len(set(used))) == ("completed", 2)


def test_a_refresh_token_that_has_been_replaced_is_not_sent_by_a_later_turn(stack):
    stack.http.answer("POST", "/token", json={"access_token": "secret", "refresh_token": "second"})
    stack.define(lambda data, ctx: token(ctx) and loop(ctx) and None, name="bill")
    assert "every_turn" in night(stack).error.message
    assert len(stack.http.calls) == 1


def test_in_every_turn_each_refresh_token_is_spent_once(stack, acts):
    stack.http.answer("POST", "/token", json=lambda call: {"refresh_token": call.form["refresh_token"] + "+"})
    acts.edit_account(refresh="first")

    @stack.define
    def bill(data, ctx):
        def sign_in():
            answer = token(ctx, ctx.sdk.read("vendors", ACCOUNT)["refresh"])
            ctx.sdk.update("vendors", ACCOUNT, {"refresh": answer["refresh_token"]})

        ctx.job.every_turn(sign_in)
        loop(ctx)

    run = night(stack)
    assert [call.form["refresh_token"] for call in stack.http.calls] == ["first" + "+" * n for n in range(run.turns)]
    assert (run.status, run.turns > 1) == ("completed", True)


# Retries


@pytest.mark.parametrize("options", [{}, {"lanes": 2}])
def test_a_retry_repeats_nothing_outside_its_loop(stack, acts, options):
    fail = failing_once()

    @stack.define
    def bill(data, ctx):
        make_all(acts, ctx, "a")
        ctx.job.count("fees")
        ctx.job.each("orders", UNBILLED, fail, name="orders", **options)
        make_all(acts, ctx, "b")
        ctx.job.count("summaries")

    assert night(stack).failed == 1
    run = retry(stack)
    assert (run.status, run.counts, run.warnings, times_made(acts)) == ("completed", {}, [], {2})


def test_after_the_retried_loop_an_update_takes_the_whole_firings_total_and_a_new_act_is_made(stack, acts):
    fail = failing_once()

    @stack.define
    def bill(data, ctx):
        result = loop(ctx, fn=fail)
        ctx.sdk.update("vendors", ACCOUNT, {"billed": result.done})
        if not result.failed:
            make_all(acts, ctx, "All done")

    night(stack)
    assert (acts.account.billed, times_made(acts)) == (1, {0})
    assert (retry(stack).status, acts.account.billed, times_made(acts)) == ("completed", 2, {1})


@pytest.mark.parametrize("reads_answer", [False, True])
def test_a_payment_that_would_differ_after_a_retry_stops_it_only_if_its_answer_is_read(stack, acts, reads_answer):
    fail, ids = failing_once(), []

    @stack.define
    def bill(data, ctx):
        payment = pay(ctx, {"uid": "fee", "payment_method": "pm_card_visa"}, 500 * loop(ctx, fn=fail).done)
        if reads_answer:
            ids.append(payment.id)

    night(stack)
    if reads_answer:
        assert retry(stack).error.code == "ROW_DIVERGED"
        stack.resume("bill", changed="same")
        stack.settle()
        assert ids == [stack.stripe.payments[0].id] * 2
    else:
        assert retry(stack).status == "completed"
    assert (len(stack.stripe.payments), "would differ" in stack.notices[-1].text) == (1, True)


@pytest.mark.parametrize("kind", ["http", "email", "create"])
def test_an_act_that_would_differ_after_a_retry_is_not_made_and_the_owner_is_told(stack, acts, kind):
    fail = failing_once()
    stack.define(lambda data, ctx: acts.make(kind, ctx, f"{loop(ctx, fn=fail).done} billed"), name="bill")
    night(stack)
    assert (retry(stack).status, acts.made(kind)) == ("completed", ["1 billed"])
    assert "would differ" in stack.notices[-1].text


def test_a_retry_goes_to_each_position_that_has_failed_rows_and_repeats_nothing(stack, acts):
    outage, seen = [True], []

    @stack.define
    def bill(data, ctx):
        month = ctx.job.position or 1

        def one(item):
            if outage and item == 2 and month != 2:
                raise ValueError("The ledger is down.")
            seen.append((month, item))

        acts.make("http", ctx, f"open {month}")
        loop(ctx, f"month {month}", one)
        acts.make("http", ctx, f"close {month}")
        acts.make("add", ctx)
        return ctx.job.next(month + 1) if month < 3 else None

    assert night(stack).failed == 2
    outage.clear()
    assert (retry(stack).status, sorted(seen)) == ("completed", [(month, n) for month in (1, 2, 3) for n in (1, 2)])
    assert (len(acts.made("http")), acts.account.balance) == (6, 3)


def test_a_retry_makes_no_further_create_once_it_has_paired_one_that_differs(stack, acts):
    fail = failing_once()

    @stack.define
    def bill(data, ctx):
        done = loop(ctx, fn=fail).done
        for n in range(done):
            acts.make("create", ctx, f"{n + 1} of {done}")

    night(stack)
    assert (retry(stack).status, acts.made("create")) == ("completed", ["1 of 1"])


def test_in_a_retry_a_later_steps_work_does_not_feed_back_into_a_read_before_that_step(stack):
    fail = failing_once()

    @stack.define
    def bill(data, ctx):
        loop(ctx, "first", fail)
        status = ctx.sdk.read("orders", ONE)["status"]
        bill_orders(ctx)
        return status

    assert (night(stack).result, retry(stack).result) == ("unbilled", "unbilled")


def test_a_retry_is_not_turned_from_its_loop_by_what_the_run_wrote(stack):
    fail = failing_once()

    @stack.define
    def bill(data, ctx):
        if len(list(ctx.sdk.read_list("orders", UNBILLED))) == 3:
            ctx.job.each("orders", UNBILLED, lambda order: (fail(order), mark(ctx, order)), name="orders")

    night(stack)
    assert (retry(stack).done, {row.status for row in stack.rows("orders")}) == (1, {"billed"})


def test_a_loop_and_a_call_for_each_group_cost_the_same_however_many_groups_came_before(stack, acts):
    @stack.define
    def bill(data, ctx):
        for group in range(data["groups"]):
            loop(ctx, f"group {group}")
            acts.make("once", ctx, group)

    def cost(groups):
        before = len(stack.calls)
        stack.run_to_end("bill", data={"groups": groups})
        return len(stack.calls) - before

    assert cost(12) < 4.5 * cost(3)
