"""Runs, schedules and code changes, while another thread uses the client as the pages do."""

import os
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from adopting import edit
from local_shop import opened, until, while_working, write

pytestmark = pytest.mark.usefixtures("shop")

WELCOME = "src/shop/jobs/welcome.py"
SATURDAY = datetime(2027, 7, 3, 12, tzinfo=UTC)


def reaches(local, job, status):
    return until(lambda: (runs := local.stack.client.runs(job)) and runs[0].status == status and runs[0])


def previewed_subjects(local):
    return sorted(email["subject"] for email in local.stack.client.try_job("welcome")["emails"])


def start_nothing():
    edit("seed.yaml", "run:\n  - welcome\n", "")


def test_a_schedule_fires_when_its_time_comes():
    start_nothing()

    def steps(local):
        local.stack.jump_to(datetime(2027, 7, 5, 8, 59, 59, 500_000, tzinfo=UTC).timestamp())
        run = reaches(local, "welcome", "completed")
        assert (run.trigger, run.window_start) == ("schedule", datetime(2027, 7, 5, 9, tzinfo=UTC))
        assert sorted(local.stack.recipients) == ["ana@example.com", "bo@example.com"]

    while_working(steps, now=SATURDAY)


def test_moving_the_clock_fires_each_schedule_on_the_way_at_its_own_time_and_starts_its_followers():
    start_nothing()
    write("src/shop/jobs/after.py", "from eachturn import job\n@job(after='welcome')\ndef handler(data, ctx): pass")

    def steps(local):
        local.worker.move_clock(SATURDAY + timedelta(days=3))
        until(lambda: local.worker.moving_to is None)
        runs = local.stack.client.runs("welcome")
        assert [f"{run.created_at:%a %H:%M} {run.status}" for run in runs] == [
            "Tue 09:00 completed",
            "Mon 09:00 completed",
        ]
        assert len(local.stack.client.runs("after")) == 2

    while_working(steps, now=SATURDAY)


def test_the_client_is_answered_in_mid_turn_and_a_killed_turn_is_taken_up_by_the_sweep():
    wait = "while customer['name'] == 'Bo' and not __import__('os').path.exists('go'): open('waiting', 'w').close()"
    edit(WELCOME, "        ctx.sdk.send_email(", f"        {wait}\n        ctx.sdk.send_email(")

    def steps(local):
        stack = local.stack
        until(Path("waiting").exists)
        assert [job.job for job in stack.client.overview().jobs] == ["welcome"]
        assert local.worker.kill()
        # The page's own calls are not the turn's, and live on.
        assert stack.client.get("welcome").status == "running"
        Path("go").touch()
        due = until(lambda: [due for due in stack.coming() if due.run])
        assert "bo@example.com" not in stack.recipients

        local.worker.move_clock(due[0].time + timedelta(minutes=5))
        reaches(local, "welcome", "completed")
        assert sorted(stack.recipients) == ["ana@example.com", "bo@example.com"]

    while_working(steps, now=SATURDAY)


def test_a_preview_of_a_row_that_never_returns_meets_its_time_limit():
    start_nothing()
    edit(WELCOME, "params=Params)", "params=Params, row_timeout=1)")
    edit(
        WELCOME,
        "        ctx.sdk.send_email(",
        "        __import__('time').sleep(5)\n        open('late', 'w')\n        ctx.sdk.send_email(",
    )

    def steps(local):
        assert local.stack.client.try_job("welcome", limit=1)["failures"][0]["code"] == "JOB_ITEM_TIMEOUT"
        assert not Path("late").exists()

    while_working(steps)


def test_a_run_waits_for_a_service_that_is_down():
    start_nothing()

    def steps(local):
        local.stack.wire.down.add("sesv2")
        local.stack.client.start("welcome")
        due = until(lambda: [due for due in local.stack.coming() if due.status in ("held", "retrying")])
        assert local.stack.emails == []
        local.stack.wire.down.clear()
        local.worker.move_clock(due[0].time + timedelta(seconds=1))
        assert reaches(local, "welcome", "completed").done == 2

    while_working(steps, now=SATURDAY)


def test_an_edit_is_taken_up_even_if_it_keeps_the_files_size_and_second(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    start_nothing()
    os.utime(WELCOME, (1e9, 1e9))

    def steps(local):
        edit(WELCOME, '"message": params.message', '"message": 1, "name": "X"')
        os.utime(WELCOME, (1e9 + 0.5, 1e9 + 0.5))
        assert previewed_subjects(local) == ["Welcome, X", "Welcome, X"]

    while_working(steps)


@pytest.mark.parametrize(
    ("path", "line", "error"),
    [
        (WELCOME, "def (:", "SyntaxError"),
        (WELCOME, "raise SystemExit(1)", "SystemExit"),
        ("src/shop/__init__.py", "import nowhere", "ModuleNotFoundError"),
    ],
)
def test_code_that_cannot_be_loaded_is_named_while_the_last_good_code_and_the_rows_stay(path, line, error):
    start_nothing()
    good = Path(path).read_text()

    def steps(local):
        write(path, f"\n{line}\n{good}")
        (problem,) = until(lambda: local.code.problems)
        assert (problem.place, problem.source, problem.error.partition(":")[0]) == (f"{path}:2", line, error)
        assert previewed_subjects(local) == ["Welcome, Ana", "Welcome, Bo"]
        write(path, good)
        until(lambda: not local.code.problems)

    while_working(steps)


def test_a_job_that_is_broken_at_the_start_is_named_and_can_be_mended():
    edit(WELCOME, "@job(", "@jobs(")

    def steps(local):
        (problem,) = local.code.problems
        assert (problem.job, problem.has_earlier_code, local.stack.client.runs("welcome")) == ("welcome", False, [])
        edit(WELCOME, "@jobs(", "@job(")
        assert previewed_subjects(local) == ["Welcome, Ana", "Welcome, Bo"]

    while_working(steps)


def test_a_new_job_and_its_helper_come_with_their_schedule_and_a_deleted_one_takes_its_own_away():
    start_nothing()

    def steps(local):
        write("src/shop/times.py", "WHEN = '30 6 * * *'")
        job = "from eachturn import Cron, job\nfrom shop.times import WHEN\n@job(schedule=Cron(WHEN, enabled=True))\n"
        write("src/shop/jobs/report.py", f"{job}def handler(data, ctx): pass")
        Path(WELCOME).unlink()

        def coming():
            return [f"{due.job} {due.time:%H:%M}" for due in local.stack.coming()]

        until(lambda: coming() == ["report 06:30"])
        write("src/shop/times.py", "WHEN = '45 7 * * *'")
        until(lambda: coming() == ["report 07:45"])
        assert [job.job for job in local.stack.client.overview().jobs] == ["report"]

    while_working(steps, now=SATURDAY)


def test_nothing_real_is_reached_through_the_sdk_whatever_the_environment_holds(monkeypatch):
    """The server stands for every real service, and for a proxy that leads to them."""
    reached = []

    class Real(BaseHTTPRequestHandler):
        def handle(self):
            reached.append(self.rfile.readline())

    with HTTPServer(("127.0.0.1", 0), Real) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name in ("AWS_ENDPOINT_URL", "EACHTURN_STRIPE_URL", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, url)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "STRIPE_API_KEY"):
            monkeypatch.setenv(name, "sk_live_fake")
        edit("src/shop/__init__.py", "import App,", "import Http, Stripe, App,")
        edit("src/shop/__init__.py", "App(", f"App(stripe={{'pay': Stripe('key')}}, http={{'crm': Http('{url}')}},")
        job = f"""\
            import socket

            def dial():
                socket.create_connection({server.server_address}).sendall(b"once\\n")

            def handler(data, ctx):
                ctx.sdk.send_email("main", to="ana@example.com", subject="Hi", body="Hi")
                ctx.sdk.stripe("pay").v1.customers.create({{"name": "Ana"}})
                return [ctx.sdk.http("crm").post("/notes").json(), ctx.sdk.once("sms", dial, check=dial, dry="dry")]
        """
        write("src/shop/jobs/reach.py", job)
        write("seed.yaml", "http: [{method: POST, url: /notes, json: {id: 7}}]")
        try:
            with opened() as local:
                # The lost answer has `check` asked.
                local.stack.faults.lose_answer(service="once")
                run = local.stack.run_to_end("reach")
                assert (run.status, run.result, reached) == ("completed", [{"id": 7}, "dry"], [])
                assert [call.service for call in local.stack.wire.made] == ["stripe", "http", "once"]
                assert local.stack.recipients == ["ana@example.com"]
        finally:
            server.shutdown()
