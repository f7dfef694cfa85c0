"""Failed turns, holds and the limits that stop a run."""

import importlib
import json
import sys
import time
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import pairwise

import pytest

import invoicing.jobs
from eachturn import FailTurn, Hold, Interrupted, job


def numbers(last):
    return lambda after: ((n, n) for n in range((after or 0) + 1, last + 1))


def minutes_between(times):
    return [round((later - earlier).total_seconds() / 60) for earlier, later in pairwise(times)]


@pytest.fixture
def write_job(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(invoicing.jobs, "__path__", [*invoicing.jobs.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_job(source):
        (tmp_path / "written.py").write_text(source)
        sys.modules.pop("invoicing.jobs.written", None)
        importlib.invalidate_caches()

    yield write_job
    sys.modules.pop("invoicing.jobs.written", None)


def test_a_failed_turn_waits_1_5_and_15_minutes_and_the_fourth_failure_stops_the_run(stack):
    tries = {}

    @stack.define
    def broken(data, ctx):
        tries[ctx.job.attempt] = stack.now
        raise ValueError("no rates today")

    assert stack.fire("broken").status == "retrying"
    stack.drain()
    run = stack.run("broken")
    assert (list(tries), minutes_between(tries.values())) == ([0, 1, 2, 3], [1, 5, 15])
    assert (run.status, run.attempt, run.turns) == ("stopped", 4, 0)
    assert run.error == {"code": "ValueError", "message": "no rates today"}


def test_attempt_is_0_through_clean_turns_and_starts_again_at_a_resume_or_a_good_turn(stack):
    attempts, windows = [], set()

    @stack.define
    def flaky(data, ctx):
        attempts.append(ctx.job.attempt)
        windows.add(ctx.job.window_start)
        if 10 < len(attempts) <= 15:
            raise ValueError
        return ctx.job.next(len(attempts)) if len(attempts) < 17 else None

    assert stack.run_to_end("flaky").status == "stopped"
    stack.resume("flaky")
    stack.take_turn()
    assert (stack.run("flaky").status, stack.run("flaky").attempt) == ("retrying", 1)
    stack.drain()
    assert attempts == [0] * 10 + [0, 1, 2, 3] + [0, 1, 0]
    assert (stack.run("flaky").turns, stack.run("flaky").error, len(windows)) == (12, None, 1)


def test_a_turn_that_is_killed_every_time_stops_after_four(stack):
    tries = []
    stack.define(lambda data, ctx: (tries.append(ctx.job.attempt), stack.kill()), name="greedy")
    run = stack.run_to_end("greedy")
    stack.drain()
    assert (run.status, run.error.code, tries, len(stack.notices)) == ("stopped", "JOB_LEASE_EXPIRED", [0, 1, 2, 3], 1)


def test_max_turns_stops_a_position_that_never_moves_and_resume_grants_as_many_again(stack):
    stack.define(job(max_turns=3)(lambda data, ctx: ctx.job.next("same")), name="stuck")
    run = stack.run_to_end("stuck")
    assert (run.status, run.turns, run.error.code, stack.queued) == ("stopped", 3, "JOB_MAX_TURNS", [])
    stack.resume("stuck")
    stack.settle()
    assert (stack.run("stuck").status, stack.run("stuck").turns, len(stack.notices)) == ("stopped", 6, 2)


def test_a_run_may_finish_on_its_last_turn(stack):
    stack.define(job(max_turns=2)(lambda data, ctx: ctx.job.each_in(numbers(2), id, page_size=1).done), name="exact")
    assert stack.run_to_end("exact").status == "completed"


@pytest.mark.parametrize("swallowed", [False, True])
def test_a_turn_past_its_timeout_fails_even_if_it_swallows_the_interruption(stack, swallowed):
    @stack.define
    @job(timeout=30, row_timeout=0.05)
    def hangs(data, ctx):
        try:
            stack.advance(31)
            time.sleep(20)
        except BaseException:
            if not swallowed:
                raise

    run = stack.fire("hangs")
    assert (run.status, run.error.code) == ("retrying", "JOB_TIMEOUT")
    assert "30 seconds" in run.error.message


@pytest.mark.parametrize(
    ("signal", "status", "attempt", "wait"),
    [
        (FailTurn("database down"), "retrying", 1, 60),
        (Hold(600), "held", 0, 600),
        (Hold(600, code=503), "held", 0, 600),
        (Interrupted(), "queued", 0, 0),
    ],
)
def test_a_signal_from_a_row_burns_no_row_even_if_the_handler_swallows_it(stack, signal, status, attempt, wait):
    seen = []

    def handle(n):
        seen.append(n)
        if seen == [1, 2]:
            raise signal

    @stack.define
    def careless(data, ctx):
        try:
            ctx.job.each_in(numbers(3), handle)
        except BaseException:
            return "swallowed"

    run = stack.fire("careless")
    assert (run.status, run.attempt, run.done, run.failed) == (status, attempt, 1, 0)
    assert datetime.fromisoformat(run.due_at) - datetime.fromisoformat(run.checkpoint_at) == timedelta(seconds=wait)
    stack.drain()
    run = stack.run("careless")
    assert (run.status, run.done, run.result, seen) == ("completed", 3, None, [1, 2, 2, 3])


def test_48_hours_held_without_progress_stops_the_run(stack):
    looks = []

    @stack.define
    def blocked(data, ctx):
        looks.append(stack.now)
        raise Hold(12 * 3_600, "The ledger is closed.")

    run = stack.run_to_end("blocked")
    assert (run.status, run.error.code, run.attempt) == ("stopped", "JOB_HELD_TOO_LONG", 0)
    assert minutes_between(looks) == [720] * 4
    assert "The ledger is closed." in stack.notices[0].text


def test_a_run_that_moves_between_holds_may_be_held_for_longer(stack):
    held = set()

    def once_a_day(n):
        if n not in held:
            held.add(n)
            raise Hold(86_400)

    stack.define(lambda data, ctx: ctx.job.each_in(numbers(4), once_a_day).done, name="trickle")
    assert stack.run_to_end("trickle").result == 4


@pytest.mark.stack(parameters={"TurnsPerDay": 2}, now=datetime.fromisoformat("2027-01-04T23:20:00Z"))
def test_turns_per_day_holds_a_run_until_tomorrow(stack):
    days = []
    stack.define(
        lambda data, ctx: ctx.job.each_in(numbers(4), lambda n: days.append(stack.now.day), page_size=1), name="big"
    )
    run = stack.run_now("big")
    assert (run.status, run.error.code, run.attempt, run.turns) == ("held", "TURNS_PER_DAY", 0, 2)
    stack.drain()
    assert (stack.run("big").status, days, stack.notices) == ("completed", [4, 4, 5, 5], [])


def test_a_log_table_that_refuses_failed_rows_fails_the_turn_and_says_so(stack):
    stack.define(lambda data, ctx: ctx.job.each_in(numbers(3), lambda n: 1 / (n - 2)).failed, name="divide")
    stack.faults.refuse("AccessDeniedException", where=lambda call: "failed#" in str(call.params), times=None)
    run = stack.fire("divide")
    assert (run.status, run.error.code, run.failed) == ("retrying", "LOG_UNAVAILABLE", 0)
    stack.faults.clear()
    stack.drain()
    assert stack.run("divide").summary == "2 done, 1 failed"


def test_a_handler_that_cannot_run_fails_its_own_turns_and_is_named(stack, write_job):
    for source, code, said in [
        ("def handler(:", "SyntaxError", "written.py"),
        ("import no_such_library", "ModuleNotFoundError", "no_such_library"),
        ("raise SystemExit(0)", "SystemExit", "0"),
        ("def main(data, ctx): ...", "JOB_SETUP", "written has no handler"),
        ("def handler(): ...", "TypeError", "handler()"),
        ("async def handler(data, ctx): ...", "JOB_SETUP", "coroutine"),
        ("async def handler(data, ctx): yield", "JOB_SETUP", "async generator"),
        ("def handler(data, ctx): yield", "JOB_SETUP", "generator"),
        ("async def work(): ...\ndef handler(data, ctx): return work()", "JOB_SETUP", "(work) is a coroutine"),
        ("from eachturn import job\n@job(timeout=0)\ndef handler(data, ctx): ...", "JOB_SETUP", "timeout is 0"),
        ("from eachturn import job\n@job(notify=None)\ndef handler(data, ctx): ...", "JOB_SETUP", "notify is None"),
        ("from eachturn import job\n@job(overlap='no')\ndef handler(data, ctx): ...", "JOB_SETUP", "skip, queue"),
    ]:
        write_job(source)
        run = stack.fire("written")
        assert (run.status, run.error.code) == ("retrying", code), source
        assert said in run.error.message
        stack.cancel("written")
    assert stack.fire("remind_overdue").status == "completed"


def test_a_retry_runs_the_mended_handler_under_its_own_policy(stack, write_job):
    write_job("def handler(:")
    stack.fire("written")
    write_job("from eachturn import job\n@job(timeout=9.5, notify=['completed'])\ndef handler(data, ctx): return 7")
    stack.drain()
    assert (stack.run("written").result, stack.run("written").policy.timeout, len(stack.notices)) == (7, 9.5, 1)


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError

    __repr__ = __str__


def test_no_error_text_can_stop_its_own_recording_or_the_owners_notice(stack):
    errors = [
        ValueError("é" * 1_000_000),
        ValueError("lone \ud800 and \x00 and \r\nBcc: x@example.com"),
        Unspeakable(),
        FailTurn(Unspeakable()),
        FailTurn("x", code="\udc80" * 500_000),
    ]

    @stack.define
    def raises(data, ctx):
        raise errors[data]

    for n in range(len(errors)):
        run = stack.run_to_end("raises", data=n)
        assert (run.status, run.attempt, stack.errors) == ("stopped", 4, [])
        assert run.error.code != "JOB_LEASE_EXPIRED"
        assert 0 < len(run.error.message.encode()) <= 1_500
        assert run.error.message in stack.notices[n].text


def test_an_awkward_result_does_not_fail_work_that_is_done(stack):
    circular, deep = [], []
    circular.append(circular)
    for _ in range(40):
        deep = [deep]
    kept = [(0, 0), ("", ""), (1.5, 1.5), ({1: {2}}, {"1": [2]}), (float("nan"), "nan"), ("\ud800", "\\ud800")]
    awkward = ["x" * 500_000, circular, deep, {"": 1}, 10**5_000, 1e300, 1e130, Decimal("sNaN"), [Unspeakable()]]
    results = [given for given, _ in kept] + awkward
    stack.define(lambda data, ctx: results[data], name="odd")
    for n in range(len(results)):
        run = stack.fire("odd", data=n)
        assert run.status == "completed", (n, run.error)
        assert stack.status("odd").result == run.result
        if n < len(kept):
            assert (run.result, run.warnings) == (kept[n][1], [])
        else:
            assert isinstance(run.result, str), n
            assert "result" in run.warnings[0]


def test_logs_hold_no_row_content_and_no_error_text(stack, caplog, capsys):
    stack.fill("vendors", [{"name": "Confidential Ltd"}])

    def refuse(vendor):
        raise ValueError(vendor["name"])

    @stack.define
    def leaky(data, ctx):
        ctx.job.each("vendors", {}, refuse)
        raise ValueError("Confidential Ltd")

    run = stack.run_to_end("leaky", data="Confidential Ltd")
    stack.enqueue(json.dumps({"format": "Confidential Ltd"}))
    stack.drain()
    assert "Confidential" in run.error.message
    assert "Confidential" in run.failures[0].message
    logged = {record.message for record in caplog.records}
    assert {"row.failed", "turn.failed", "turn.ended", "run.stopped", "notice.sent", "nudge.refused"} <= logged
    assert "Confidential" not in str([vars(record) for record in caplog.records]) + str(capsys.readouterr())
