"""The examples and commands of the guides to starting a job, deploying and being on call."""

from datetime import timedelta

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from eachturn import NotFound
from examples import blocks, example, run_example
from gym import NO_FUNDS, VISA
from invoicing import fill

STARTING, DEPLOYING, ON_CALL = (f"docs/guides/{name}.md" for name in ("starting", "deploying", "on-call"))


@pytest.fixture
def follow(cli):
    """Runs the commands of the page's one block that holds some text, on a terminal, and answers yes."""

    def run(page, text, **replaced):
        (block,) = [block for block in blocks(page, "sh") if text in block]
        return [cli(*(replaced.get(word, word) for word in words), typed="y\n") for words in cli.suggested(block)]

    return run


def codes(results):
    return [result.exit_code for result in results]


@pytest.fixture
def chase(stack):
    stack.define(run_example("docs/guides/starting.md", "src/invoicing/jobs/chase.py")["handler"], name="chase")
    ours, theirs = fill.invoices(2)
    stack.fill("invoices", [ours | {"org_uid": "acme"}, theirs])


def test_a_schedule_is_turned_on_and_off_and_its_missed_runs_are_backfilled(stack, chase, follow):
    stack.client.schedules.resume("chase")
    stack.run_until(timedelta(days=1))
    stack.advance(timedelta(days=2))

    assert codes(follow(STARTING, "--pause")) == [0, 0]
    assert codes(follow(STARTING, "backfill")) == [0]

    stack.settle()
    assert [run.window_start[:16] for run in stack.runs("chase")] == [f"2027-01-0{day}T07:00" for day in (5, 6, 7)]
    assert len(stack.emails) == 6


def test_a_run_takes_its_parameter_and_is_followed_by_the_report(stack, chase, follow):
    stack.define(run_example("docs/guides/starting.md", "src/invoicing/jobs/report.py")["handler"], name="report")

    assert codes(follow(STARTING, "--param")) == [0]

    stack.settle()
    assert [email.subject for email in stack.emails] == ["Last reminder", "Last reminder", "Reminders"]
    assert stack.emails[-1].text == "2 invoices were chased."


def test_a_job_starts_a_run_for_each_organisation(stack, chase):
    stack.define(run_example("docs/guides/starting.md", "src/invoicing/jobs/chase_each.py")["handler"], name="each")

    stack.run_to_end("each", data={"organisations": ["acme", "org-1"]})

    assert [(run.org, run.done) for run in stack.runs("chase")] == [("acme", 1), ("org-1", 1)]


def test_a_web_app_starts_one_run_for_a_double_click_and_shows_it_only_to_its_tenant(stack, chase):
    web = run_example("docs/guides/starting.md", "web/reminders.py")

    (run_id,) = {web["send_reminders"]("acme", "form-1") for _ in range(2)}
    stack.settle()
    web["remind_on_mondays"]("acme", "Europe/Berlin")

    assert web["progress"]("acme", run_id) == ("completed", "1 done, 0 failed")
    with pytest.raises(NotFound):
        web["progress"]("org-1", run_id)
    assert stack.client.schedules.get("chase", org="acme").tz == "Europe/Berlin"


def test_doctor_finds_nothing_wrong_with_a_new_stack(stack, follow):
    stack.sweep()
    assert codes(follow(DEPLOYING, "doctor")) == [0]


def test_the_mounted_console_lets_in_only_staff(stack):
    app, session = Starlette(), {}
    exec(example("docs/guides/deploying.md", "web/admin.py"), {"app": app})

    async def with_session(scope, receive, send):
        await app(scope | {"session": session}, receive, send)

    def status(path="/find", **person):
        session["person"] = person or None
        browser = TestClient(with_session, base_url="https://admin.example.com", follow_redirects=False)
        return browser.get(f"/admin/jobs{path}").status_code

    staff = {"email": "ana@example.com", "is_staff": True, "is_operator": False}
    assert (status(), status(is_staff=False), status(**staff)) == (307, 403, 200)
    assert status("/jobs/remind_overdue/start", **staff) == 403


def test_failed_rows_are_found_retried_and_dismissed(stack, gym, follow):
    gym.join("ana", "bo", card=NO_FUNDS)
    gym.run()

    jobs, shown = follow(ON_CALL, "eachturn jobs")
    assert (jobs.exit_code, "2 cards declined: insufficient funds" in jobs.stdout) == (1, True)
    assert "eachturn retry-failed renew" in shown.stdout
    assert "Declined: insufficient funds" in follow(ON_CALL, "find")[0].stdout

    gym.join("ana", card=VISA)
    assert codes(follow(ON_CALL, "failures")) == [0, 0, 4]
    assert "Charged 49.00 USD" in follow(ON_CALL, "find")[0].stdout
    assert codes(follow(ON_CALL, "--code") + follow(ON_CALL, "--missed-steps")) == [0, 0]
    assert (follow(ON_CALL, "eachturn jobs")[0].exit_code, stack.stripe.money) == (0, {"usd": 4900})


def test_a_run_is_paused_resumed_and_watched_and_a_member_is_erased(stack, gym, cli, follow):
    gym.join("ana")
    stack.client.start("renew")
    cli.takes_turns = False
    assert codes(follow(ON_CALL, "pause")) == [0]
    assert (stack.run("renew").status, stack.emails) == ("paused", [])

    cli.takes_turns = True
    assert codes(follow(ON_CALL, "resume") + follow(ON_CALL, "watch")) == [0, 0]
    assert stack.recipients == ["ana@example.com"]

    assert codes(follow(ON_CALL, "forget") + follow(ON_CALL, "find")) == [0, 0, 1]


def test_a_payment_in_doubt_is_settled_and_its_row_finished(stack, gym, follow):
    gym.join("ana")
    stack.faults.lose_answer(service="stripe", times=3)
    gym.run()
    stack.advance(timedelta(days=1))
    (payment,) = stack.stripe.payments

    assert codes(follow(ON_CALL, "settle ", pi_123=payment.id)) == [1, 0, 4]

    assert (stack.run("renew").status, stack.run("renew").missed_steps) == ("completed", ["suspend"])
    assert (len(stack.stripe.payments), stack.recipients) == (1, ["ana@example.com"])
