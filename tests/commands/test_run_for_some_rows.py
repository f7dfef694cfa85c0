"""A run for named rows makes nothing outside its loops."""

import pytest


def run_for_ana(stack, name):
    stack.client.start(name, rows=["ana"])
    stack.settle()
    return stack.client.get(name)


@pytest.mark.parametrize(("goes_on", "status"), [(False, "completed"), (True, "stopped")])
def test_a_job_with_no_loop_writes_nothing(gym, stack, goes_on, status):
    @stack.define
    def reset(data, ctx):
        for uid in ("ana", "bo"):
            ctx.sdk.update("members", uid, {"state": "new"})
        return ctx.job.next(1) if goes_on else None

    gym.join("ana", "bo")
    run = run_for_ana(stack, "reset")
    assert (run.status, [row.state for row in stack.rows("members")]) == (status, ["due", "due"])
    assert "only for some rows" in run.warnings[0]


def test_neither_it_nor_its_retries_act_around_the_loop(gym, stack):
    calls, faults = [], [ValueError("Not yet."), ValueError("Not yet.")]

    @stack.define
    def greet(data, ctx):
        def one(member):
            if faults:
                raise faults.pop()
            ctx.sdk.send_email("desk", to=member["email"], subject="Hello", body="Hello.")

        ctx.sdk.send_email("desk", to="all@example.com", subject="Begun", body="Begun.")
        ctx.job.each("members", {"state": "due"}, one)
        ctx.sdk.once("close the month", lambda: calls.append("closed"))

    gym.join("ana", "bo")
    run_for_ana(stack, "greet")
    for _ in range(2):
        stack.client.retry_failed("greet")
        stack.settle()
    assert stack.client.get("greet").status == "completed"
    assert ([email.recipients[0] for email in stack.emails], calls) == (["ana@example.com"], [])


def test_no_loop_runs_without_the_answer_of_a_call_before_it(gym, stack):
    @stack.define
    def offer(data, ctx):
        code = ctx.sdk.once("coupon", lambda: "SPRING")
        send = ctx.sdk.send_email
        ctx.job.each("members", {}, lambda one: send("desk", to=one["email"], subject=f"Use {code}", body="Hello."))

    gym.join("ana")
    run = run_for_ana(stack, "offer")
    assert (run.status, run.error_code, stack.emails) == ("stopped", "JOB_NEEDS_ALL_ROWS", [])
