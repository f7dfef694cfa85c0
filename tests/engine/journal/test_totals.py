"""Exact counts, and where a firing stands once its failed rows have been retried."""

from decimal import Decimal

import pytest

from .shop import ONE, THREE, TWO, define, edit, mail, mark, night, once, retry

OWNER = {"email": "owner@example.com"}


def fail_the_second_of_three(stack, loop="each", **options):
    fail = once(ValueError("Not yet."))

    def row(order, ctx):
        ctx.job.count("dollars", Decimal("0.10"))
        if order["uid"] == TWO:
            fail()

    define(stack, row, loop, orders=3, **options)
    return night(stack)


def test_status_shows_the_whole_firing_beside_each_runs_own_totals(stack):
    first = fail_the_second_of_three(stack)
    assert (stack.status("bill").firing.status, stack.status("bill").firing.summary) == ("partial", "2 done, 1 failed")
    second = retry(stack)
    own = [stack.status("bill", run=run.run) for run in (first, second)]
    assert [(one.status, one.done, one.failed) for one in own] == [("partial", 2, 1), ("completed", 1, 0)]
    assert own[0].firing == own[1].firing
    assert (own[0].firing.status, own[0].firing.summary) == ("completed", "3 done, 1 of them on retry")
    assert Decimal(str(own[0].firing.counts.dollars)) == Decimal("0.3")


def test_show_and_runs_give_the_whole_firing_and_a_named_run_keeps_its_exit_code(stack, cli):
    first = fail_the_second_of_three(stack)
    before = cli("show", "bill", first.run).exit_code
    retry(stack)
    shown = cli("show", "bill", first.run)
    assert (shown.exit_code, "3 done, 1 of them on retry" in shown.stdout) == (before, True)
    assert "3 done, 1 of them on retry" in cli("runs", "bill").stdout
    assert cli.json("show", "bill", first.run)["firing"]["retried"] == 1


@pytest.mark.parametrize("loop", ["each", "lanes"])
def test_the_code_after_a_loop_gets_the_totals_of_the_whole_firing(stack, loop):
    results = []
    fail_the_second_of_three(stack, loop, after=lambda result, ctx: results.append(result))
    retry(stack)
    assert [(one.done, one.firing.done, one.firing.failed, one.firing.retried) for one in results] == [
        (2, 2, 1, 0),
        (3, 3, 0, 1),
    ]
    assert results[-1].firing.counts == {"dollars": Decimal("0.3")}


@pytest.mark.parametrize("where", ["subject", "body"])
def test_a_summary_does_not_go_out_again_with_a_retrys_numbers(stack, where):
    fail_the_second_of_three(stack, after=lambda result, ctx: mail(ctx, OWNER, **{where: f"{result.done} billed"}))
    again = retry(stack)
    assert (again.status, len(stack.emails), ["key=" in one for one in again.warnings]) == ("completed", 1, [True])


def test_a_summary_with_a_key_of_its_own_goes_out_again_after_a_retry(stack):
    def summary(result, ctx):
        mail(ctx, OWNER, body=f"{result.firing.done} billed", key=f"{ctx.job.run_uid}:{result.firing.done}")

    fail_the_second_of_three(stack, after=summary)
    retry(stack)
    assert [email.text.strip() for email in stack.emails] == ["2 billed", "3 billed"]


@pytest.mark.parametrize("loop", ["threads", "lanes"])
def test_money_is_counted_exactly_through_a_kill(stack, loop):
    results, amount = [], Decimal("12345678901234567.01")

    def row(order, ctx):
        ctx.job.count("dollars", amount)
        mark(ctx, order)

    define(stack, row, loop, orders=3, after=lambda result, ctx: results.append(result.counts))
    stack.faults.kill_after(3, operation="UpdateItem", table="orders")
    assert night(stack).counts == results[-1] == {"dollars": 3 * amount}


def test_a_row_that_is_passed_over_is_counted_once_through_a_kill(stack):
    results = []
    define(stack, lambda order, ctx: mark(ctx, order), orders=3, fresh=True, after=lambda one, _: results.append(one))
    stack.faults.run_after(lambda: edit(stack, TWO, status="void"), where=lambda call: call.uid == ONE)
    stack.faults.kill_after(table="orders", operation="UpdateItem", where=lambda call: call.uid == THREE)
    run = night(stack)
    assert (run.done, run.passed_over, results[-1].passed_over) == (2, *[{"no_longer_matches": 1}] * 2)
