"""A deploy in mid-run carries on or stops with the remedy. It never skips rows silently."""

import pytest

from invoicing import fill

EVERYONE = [f"{n}@example.com" for n in range(3)]


@pytest.fixture
def deploy(stack):
    """Deploys a handler of these steps. Each mails three invoices, two to a page, under its own subject."""
    stack.fill("invoices", [{"email": address} for address in EVERYONE])

    def deploy(*steps, body="old", named=True):
        @stack.define
        def work(data, ctx):
            for step in steps:

                def mail(row, step=step):
                    ctx.sdk.send_email("billing", to=row["email"], subject=step, body=body)

                mail.__name__ = step if not named else "mail"
                ctx.job.each("invoices", None, mail, page_size=2, name=step if named else None)

    return deploy


def mailed(stack):
    subjects = {email.subject for email in stack.emails}
    return {subject: [email.to[0] for email in stack.emails if email.subject == subject] for subject in subjects}


def stand_in_the_second_step(stack, deploy, **how):
    deploy("first", "second", **how)
    stack.fire("work")
    stack.take_turn()
    assert [(step.finished, step.done) for step in stack.run("work").steps] == [(True, 3), (False, 2)]


def test_an_edited_function_takes_over_at_the_cursor_and_repeats_no_email(stack, deploy):
    deploy("first")
    stack.crash(after_emails=1)
    stack.fire("work")
    deploy("first", body="new")
    stack.settle()
    assert stack.run("work").status == "completed"
    assert list(zip(stack.recipients, [email.text.strip() for email in stack.emails], strict=True)) == list(
        zip(EVERYONE, ["old", "new", "new"], strict=True)
    )


@pytest.mark.parametrize(
    "steps",
    [("first", "second", "third"), ("second",), ("second", "first")],
    ids=["step added after", "finished step removed", "finished step moved"],
)
def test_a_deploy_that_keeps_the_unfinished_step_next_carries_on(stack, deploy, steps):
    stand_in_the_second_step(stack, deploy)
    deploy(*steps)
    stack.settle()
    assert (stack.run("work").status, stack.notices) == ("completed", [])
    assert mailed(stack) == dict.fromkeys({"first", *steps}, EVERYONE)


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        (("new", "first", "second"), True),
        (("first", "new", "second"), True),
        (("first",), True),
        (("first", "renamed"), True),
        (("renamed", "second"), True),
        (("first", "renamed"), False),
    ],
    ids=["added before", "added between", "removed", "renamed", "finished step renamed", "function renamed"],
)
def test_any_other_deploy_stops_the_run_with_a_remedy_that_works(stack, deploy, steps, named):
    stand_in_the_second_step(stack, deploy, named=named)
    deploy(*steps, named=named)
    stack.settle()
    run, (notice,) = stack.run("work"), stack.notices
    assert (run.status, run.error.code) == ("stopped", "JOB_STEP_CHANGED")
    assert all(words in notice.text for words in ("second'", "Deploy the handler as it was", '"action": "resume"'))
    assert mailed(stack) == {"first": EVERYONE, "second": EVERYONE[:2]}

    deploy("first", "second", named=named)
    stack.resume("work")
    stack.settle()
    assert stack.run("work").status == "completed"
    assert mailed(stack) == {"first": EVERYONE, "second": EVERYONE}


def noticed(run):
    return run.status == "stopped" or bool(run.warnings)


@pytest.mark.parametrize(("table", "filters"), [("invoices", {"amount": 1}), ("vendors", None)])
def test_a_finished_step_that_now_means_other_rows_is_not_skipped_silently(stack, table, filters):
    stack.fill("orders", [{}, {}])

    def deploy(table, filters):
        @stack.define
        def work(data, ctx):
            ctx.job.each(table, filters, str, name="first")
            ctx.job.each("orders", None, str, page_size=1)

    deploy("invoices", None)
    stack.fire("work")
    deploy(table, filters)
    stack.settle()
    assert noticed(stack.run("work"))


def test_an_unnamed_step_put_before_its_twin_does_not_take_over_the_cursor_silently(stack):
    stack.fill("invoices", [{"amount": amount} for amount in (1, 9, 9)])

    def deploy(*amounts):
        @stack.define
        def work(data, ctx):
            for amount in amounts:
                ctx.job.each("invoices", {"amount": amount}, lambda row: None, page_size=1)

    deploy(9)
    stack.fire("work")
    deploy(1, 9)
    stack.settle()
    assert noticed(stack.run("work"))


def test_a_filter_widened_behind_the_cursor_is_not_silent(stack):
    stack.fill("invoices", [{"amount": amount} for amount in (1, 9, 9)])
    stack.define(lambda data, ctx: ctx.job.each("invoices", {"amount": {"gt": 5}}, str, page_size=1), name="work")
    stack.fire("work")
    stack.define(lambda data, ctx: ctx.job.each("invoices", {"amount": {"gt": 0}}, str, page_size=1), name="work")
    stack.settle()
    assert noticed(stack.run("work"))


def test_renaming_a_finished_step_pays_nobody_twice(stack):
    stack.fill("orders", fill.orders(2))

    @stack.define(name="bill")
    def before(data, ctx):
        def pay(order):
            ctx.sdk.stripe("payments").v1.payment_intents.create(
                {"amount": 5, "currency": "usd", "confirm": True, "payment_method": "pm_card_visa"}
            )

        ctx.job.each("orders", {}, pay)
        raise KeyError("a bug after the loop")

    assert stack.run_to_end("bill").status == "stopped"

    @stack.define(name="bill")
    def after(data, ctx):
        def pay_order(order):
            ctx.sdk.stripe("payments").v1.payment_intents.create(
                {"amount": 5, "currency": "usd", "confirm": True, "payment_method": "pm_card_visa"}
            )

        ctx.job.each("orders", {}, pay_order)

    stack.resume("bill")
    stack.settle()
    assert len(stack.stripe.payments) == 2
