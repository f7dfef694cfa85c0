"""`@job(approval=True)`: a run plans first and waits, and nothing gets round that."""

import importlib
import itertools
import signal
from dataclasses import dataclass, field
from datetime import date, timedelta

import pytest

from eachturn import Cron, Limits, Refused, SetupError, job

HOUR = 3_600


@pytest.fixture
def waiting(stack, club, deploy):
    """Starts `dues` for four members, 9.00 USD and an email each, and returns its report once it is at rest."""

    def start(loop=None, approval=True, **options):
        club.join("ana", "bo", "cy", "di")
        club.define(declare=job(approval=approval, **options), **loop or {})
        stack.client.start("dues", by="Ana")
        return settled(stack)

    return start


@pytest.fixture
def deploy(stack, monkeypatch):
    """Each call changes the code's version."""
    versions = itertools.count(1)

    def deployed():
        monkeypatch.setenv("EACHTURN_VERSION", f"v{next(versions)}")
        stack.cold_start()

    deployed()
    return deployed


def settled(stack):
    stack.settle()
    return stack.client.get("dues")


def refusal(call, *arguments, **options):
    with pytest.raises(Refused) as raised:
        call(*arguments, **options)
    return raised.value.code


def later(stack, seconds):
    stack.advance(seconds)
    stack.sweep()


@pytest.mark.parametrize("loop", [{}, {"lanes": 2}], ids=["alone", "lanes"])
def test_a_run_plans_waits_and_does_nothing_until_it_is_approved(stack, club, waiting, loop):
    run = waiting(loop, notify=())
    assert (run.status, run.turns, club.mailed, stack.stripe.payments) == ("paused", 0, [], [])
    assert club.told == ["dues needs approval"]
    assert "This run would email 4 people and charge 36.00 USD" in stack.notices[0].text
    assert f"eachturn approve dues {run.run} --pause {run.approval.pause} --stack" in stack.notices[0].text
    assert refusal(stack.client.resume, run) == "NEEDS_APPROVAL"
    stack.client.approve(run, by="Ana")
    run = settled(stack)
    assert (run.status, len(club.mailed), run.limits) == ("completed", 4, ("5 rows", "5 emails", "39.60 USD"))
    assert "turn failed" not in [one.what for one in stack.client.explain(run).history]


@pytest.mark.parametrize("cause", ["killed", "cut off"])
def test_a_turn_that_ends_before_the_check_does_not_spare_the_run_its_plan(stack, club, monkeypatch, cause):
    club.join("ana", "bo")
    club.define(declare=job(approval=True))
    stack.client.start("dues")
    (nudge,) = stack.queued

    def is_claim(call):
        return call.operation in ("PutItem", "UpdateItem") and "running" in str(call.params)

    if cause == "killed":
        fault = stack.faults.kill_after(where=is_claim)
    else:
        # A batch's second message gets what is left of the invocation. Here that runs out while the job is imported.
        def run_out():
            stack.advance(HOUR)
            monkeypatch.setattr(importlib, "import_module", ring_the_alarm)

        def ring_the_alarm(name, package=None, import_module=importlib.import_module):
            if name.endswith(".jobs.dues"):
                monkeypatch.setattr(importlib, "import_module", import_module)
                signal.raise_signal(signal.SIGALRM)
            return import_module(name, package)

        fault = stack.faults.run_after(run_out, where=is_claim)
        stale = nudge.body.replace("dues", "gone")
        stack.invoke({"Records": [{"messageId": str(n), "body": one} for n, one in enumerate((stale, nudge.body))]})
    run = settled(stack)
    assert (len(fault.hits), run.approval.reason) == (1, "plan")
    stack.client.approve(run)
    assert settled(stack).limits == ("3 rows", "3 emails", "19.80 USD")


def test_a_run_that_outgrows_its_plan_pauses_at_the_margin(stack, club, waiting):
    run = waiting()
    club.join("ed", "flo")
    stack.client.approve(run)
    run = settled(stack)
    assert (run.approval.figure, run.approval.least, len(stack.stripe.payments)) == ("usd", 4_500, 4)


@pytest.mark.parametrize(("stated", "mailed"), [(None, 2), (Limits(emails=4), 4)])
def test_a_plan_lifts_a_declared_limit_only_if_the_approval_states_it(stack, club, waiting, stated, mailed):
    run = waiting(limits=Limits(emails=2))
    assert "4 emails is past the limit of 2 emails" in run.approval.text
    stack.client.approve(run, limits=stated)
    stack.settle()
    assert len(club.mailed) == mailed


def test_a_deploy_before_the_approval_plans_again(stack, club, waiting, deploy):
    old = waiting()
    deploy()
    assert refusal(stack.client.approve, old) == "PLAN_OUTDATED"
    new = settled(stack)
    assert (new.approval.plan != old.approval.plan, club.mailed) == (True, [])
    assert "deployed after the earlier plan began, so this is a new plan" in stack.notices[-1].text
    assert refusal(stack.client.approve, old) == "STALE_APPROVAL"
    stack.client.approve(new)
    assert settled(stack).status == "completed"


@pytest.mark.parametrize(
    ("changed", "is_deploy"),
    [
        ("invoicing/emails/receipt.txt", True),
        ("invoicing/prices.json", True),
        ("invoicing/rules/z.py", True),
        ("tax_rates-2.0.dist-info/METADATA", True),
        ("invoicing/__pycache__/rules.pyc", False),
    ],
)
def test_any_file_of_the_app_or_a_librarys_version_shows_a_deploy(stack, monkeypatch, tmp_path, changed, is_deploy):
    def write(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1")

    for n in range(300):
        write(f"invoicing/rules/rule_{n}.py")
    monkeypatch.setattr("invoicing.__spec__.submodule_search_locations", [str(tmp_path / "invoicing")])

    @stack.define
    @job(approval=True)
    def dues(data, ctx):
        ctx.sdk.send_email("billing", to="ana@example.com", subject="Hello", body="Hello.")

    stack.fire("dues")
    stack.client.approve(settled(stack))
    write(changed)
    stack.cold_start()
    assert (settled(stack).status, len(stack.emails)) == (("paused", 0) if is_deploy else ("completed", 1))


@pytest.mark.parametrize("approval", [False, True])
def test_only_a_job_with_approval_reads_all_of_a_large_package(stack, monkeypatch, tmp_path, approval):
    monkeypatch.setattr("invoicing.__spec__.submodule_search_locations", [str(tmp_path)])
    stack.define(job(approval=approval, overlap="allow")(lambda data, ctx: None), name="dues")
    for n in range(300):
        (tmp_path / f"rule_{n}.py").write_text("1")

    def version_with(model, last_rule):
        (tmp_path / "model.bin").write_text(model * 200_000)
        (tmp_path / "z.py").write_text(last_rule)
        stack.cold_start()
        stack.advance(60)
        stack.fire("dues")
        stack.settle()
        run = stack.runs("dues")[-1]
        assert "deployed" not in [one.get("event") for one in run.history]
        return run.code_version

    versions = {version_with(*files) for files in ("aa", "aa", "ba", "ab")}
    assert len(versions) == (3 if approval else 1)


@pytest.mark.parametrize("cause", ["deployed", "expired"])
def test_a_deploy_or_an_expiry_between_the_approval_and_the_first_turn_plans_again(stack, club, waiting, deploy, cause):
    stack.client.approve(waiting(limits=Limits(emails=2)), limits=Limits(emails=9))
    deploy() if cause == "deployed" else stack.advance(24 * HOUR)
    run = settled(stack)
    assert (run.approval.reason, cause in run.approval.text, run.limits, club.mailed) == (
        "plan",
        True,
        ("2 emails",),
        [],
    )


@pytest.mark.parametrize("loop", [{"page_size": 1}, {"page_size": 1, "lanes": 2}], ids=["alone", "lanes"])
def test_a_deploy_in_mid_run_needs_a_new_approval(stack, club, waiting, deploy, loop):
    stack.client.approve(waiting(loop))
    while not club.mailed:
        assert stack.take_turn()
    deploy()
    run = settled(stack)
    assert (run.approval.reason, len(club.mailed)) == ("change", 1)
    stack.client.approve(run)
    assert (settled(stack).status, len(club.mailed)) == ("completed", 4)


@pytest.mark.parametrize("cause", ["nothing", "deploy", "expiry"])
def test_a_retry_is_covered_only_while_the_approval_holds(stack, club, waiting, deploy, cause):
    club.decline("ed")
    stack.client.approve(waiting())
    assert settled(stack).status == "partial"
    club.join("ed")
    {"nothing": lambda: None, "deploy": deploy, "expiry": lambda: stack.advance(24 * HOUR)}[cause]()
    retry = stack.client.retry_failed("dues", changed="new")
    if cause != "nothing":
        stack.client.reject(settled(stack))
        stack.client.resume(retry, force=True)
        assert (settled(stack).approval.reason, len(club.mailed)) == ("change", 4)
        stack.client.approve(settled(stack))
    stack.settle()
    assert len(club.mailed) == 5


def test_the_owner_is_reminded_once_and_an_unanswered_run_ends(stack, club, waiting):
    run = waiting(approve_within=timedelta(hours=80))
    later(stack, 59 * HOUR)
    assert club.told == ["dues needs approval"]
    later(stack, 2 * HOUR)
    later(stack, HOUR)
    assert club.told[1:] == ["dues still needs approval"]
    assert "would email 4 people" in stack.notices[1].text
    assert run.approval.pause in stack.notices[1].text
    stack.advance(19 * HOUR)
    assert refusal(stack.client.approve, run) == "TOO_OLD"
    stack.sweep()
    assert (settled(stack).status, club.told[2:], club.mailed) == ("cancelled", ["dues was not approved"], [])
    stack.client.resume(run, force=True)
    assert (settled(stack).approval.plan != run.approval.plan, club.mailed) == (True, [])


@pytest.mark.parametrize("way", ["rows", "another job", "schedule", "undone rejection"])
def test_no_way_of_starting_gets_round_it(stack, club, way):
    club.join("ana", "bo")
    club.define(declare=job(approval=True))
    if way == "rows":
        stack.client.start("dues", rows=["bo"])
    elif way == "another job":
        stack.define(lambda data, ctx: ctx.job.start("dues") and None, name="leader")
        stack.fire("leader")
    else:
        stack.fire("dues")
    if way == "undone rejection":
        stack.client.resume(stack.client.reject(settled(stack)), force=True)
    assert f"would email {'1 person' if way == 'rows' else '2 people'}" in settled(stack).approval.text
    assert refusal(stack.client.try_job, "dues", live=True) == "BAD_EVENT"
    assert (len(stack.client.try_job("dues")["emails"]), club.mailed) == (2, [])


def test_the_run_has_the_default_parameters_that_were_planned(stack, club):
    numbers, seen = itertools.count(), []

    @dataclass
    class Params:
        batch: int = field(default_factory=lambda: next(numbers))

    stack.define(job(approval=True, params=Params)(lambda params, ctx: seen.append(params.batch)), name="dues")
    stack.fire("dues")
    stack.client.approve(settled(stack))
    stack.settle()
    assert seen == [seen[0]] * 2


def test_a_plan_that_fails_stops_the_run_and_a_resume_plans_again(stack, club):
    stack.define(job(approval=True)(lambda data, ctx: 1 / 0), name="dues")
    stack.fire("dues")
    run = settled(stack)
    assert (run.status, run.error_code, "ZeroDivisionError" in run.error_message) == (
        "stopped",
        "JOB_PLAN_FAILED",
        True,
    )
    club.define(declare=job(approval=True))
    stack.client.resume(run)
    assert settled(stack).approval.reason == "plan"


def test_a_plan_fails_the_rows_whose_unknown_amount_would_fail_them_in_the_run(stack, club):
    club.join("ana")
    club.define(
        lambda ctx, member: ctx.sdk.stripe("fees").v1.customers.create({"balance": 500}), declare=job(approval=True)
    )
    stack.fire("dues")
    run = settled(stack)
    assert "1 row would fail" in run.approval.text
    stack.client.approve(run)
    assert [one.code for one in settled(stack).failures] == ["AMOUNT_UNKNOWN"]


def test_the_command_line_shows_the_parameters_and_rows_that_it_approves(stack, club, cli):
    club.join("ana", "bo")
    club.define(declare=job(approval=True))
    stack.client.start("dues", {"month": "2027-12"}, rows=["bo"])
    stack.settle()
    asked = cli("approve", "dues", typed="n\n").output
    assert ('"month": "2027-12"' in asked, "only for" in asked) == (True, True), asked


def test_a_job_can_require_a_second_person(stack, club, waiting):
    run = waiting(approval="second_person")
    assert [refusal(stack.client.approve, run, by=by) for by in (None, " ", "Ana", "ana ")] == ["SECOND_PERSON"] * 4
    stack.client.approve(run, by="Bo")
    assert settled(stack).status == "completed"


def test_whoever_asks_for_a_backfill_is_not_the_second_person_for_any_of_its_runs(stack, club):
    club.define(declare=job(approval="second_person", schedule=Cron("0 1 * * *")))
    stack.client.backfill("dues", date(2026, 12, 1), date(2026, 12, 2), by="Ana")
    for day in (1, 2):
        run = settled(stack)
        assert (run.window_start.day, refusal(stack.client.approve, run, by="Ana")) == (day, "SECOND_PERSON")
        stack.client.approve(run, by="Bo")


@pytest.mark.parametrize("options", [{"approval": "yes"}, {"approval": 1}, {"approve_within": timedelta(days=30)}])
def test_bad_options_are_refused(options):
    with pytest.raises(SetupError, match="approv"):
        job(**options)
