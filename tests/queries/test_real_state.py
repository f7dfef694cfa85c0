"""What `Client`, `show` and `status` say of a run between checkpoints, after a kill, and after a retry."""

import csv
from datetime import timedelta

import pytest

from eachturn import Client
from eachturn._queries.runs import RunReader
from gym import DECLINED, NO_FUNDS

NAMES = [f"m{n:02}" for n in range(12)]


def watching(club, stack, seconds=0.25, **options):
    """Runs a mailing, and returns the report that each row saw just after its email."""
    client, seen = Client("shop-production"), []

    def handle(ctx, member):
        stack.advance(seconds)
        club.mail(ctx, member)
        seen.append(client.get("dues"))

    club.join(*NAMES)
    club.run(handle, **options)
    return seen


def killed_at_the_fourth(club, stack, **options):
    club.join(*NAMES)
    club.define(lambda ctx, member: (stack.advance(0.5), club.mail(ctx, member)), **options)
    stack.faults.kill_after(4, service="sesv2")
    stack.fire("dues")


@pytest.mark.parametrize("options", [{}, {"lanes": 2}])
def test_counts_move_with_each_row_between_checkpoints(club, stack, options):
    seen = watching(club, stack, **options)

    assert [(one.done, one.usage.emails) for one in seen] == [(n, n + 1) for n in range(12)]
    assert all(one.stall is None for one in seen)


def test_a_first_run_has_time_left_before_its_first_checkpoint(club, stack):
    progress = watching(club, stack, seconds=0.3)[6].progress

    assert (progress.rows, progress.total) == (6, pytest.approx(12, abs=2))
    assert progress.seconds_left > 0


def test_a_run_that_outgrows_its_estimate_keeps_its_rate(club, stack):
    progress = watching(club, stack, total=5)[-1].progress

    assert (progress.rows, progress.outgrown, progress.total, progress.seconds_left) == (11, 5, None, None)
    assert progress.rows_a_second > 0


def test_reading_the_journal_takes_two_calls_however_long_it_is(club, stack):
    club.join(*NAMES)
    club.define(club.mail)
    stack.faults.kill_after(12, service="sesv2")
    stack.fire("dues")
    stack.calls.clear()

    assert stack.status("dues").done == 11
    assert sum("commit#" in str(call.params) for call in stack.calls) == 2


def test_counts_do_not_go_back_if_the_journal_is_deleted_while_it_is_read(club, stack):
    killed_at_the_fourth(club, stack)
    stack.faults.run_before(stack.settle, operation="Query", where=lambda call: "commit#" in str(call.params))

    assert stack.status("dues").done == 11


def test_a_run_that_ends_while_it_is_read_is_explained_as_ended(club, stack):
    killed_at_the_fourth(club, stack)
    # Faults do not strike a client's calls, so the run ends between the two halves of `Client.explain`.
    reader = RunReader.find(stack.client._connection.runtime, "dues", None)
    stack.settle()

    explained = reader.explanation(other_runs=False)
    assert (explained.report.status, explained.history[-1].event, len(explained.causes)) == ("partial", "partial", 1)


def test_a_killed_turn_is_not_under_way_and_is_taken_up_when_it_says(club, stack, cli):
    killed_at_the_fourth(club, stack)
    died_at = stack.now
    assert stack.client.get("dues").stall is None
    stack.advance(30)

    run = stack.client.get("dues")
    assert (run.done, run.stall.code, run.stall.then) == (3, "silent", "retrying")
    assert (run.progress.seconds_left, run.progress.rows_a_second) == (None, None)
    assert abs(run.progressed_at - died_at) < timedelta(seconds=5)
    shown = cli("show", "dues").stdout
    assert "it may have died" in " ".join(shown.split())
    assert "under way" not in shown
    assert "rows a second" not in shown
    assert (stack.status("dues").stall.code, stack.status("dues").progress.seconds_left) == ("silent", None)

    stack.advance(run.due_at - stack.now)
    assert stack.client.get("dues").stall.code == "dead"
    stack.sweep()
    swept = stack.client.get("dues")
    assert (swept.status, swept.done, swept.stall) == ("retrying", 3, None)
    assert abs(swept.due_at - run.stall.goes_on_at) < timedelta(seconds=10)


def test_the_rows_that_a_cancel_would_leave_follow_the_journal(club, stack):
    killed_at_the_fourth(club, stack)

    progress, impact = stack.client.get("dues").progress, stack.client.impact("cancel", "dues")
    assert (impact.report.done, impact.rows) == (3, progress.total - 3)


def test_a_stall_says_that_a_pause_will_be_honoured(club, stack):
    killed_at_the_fourth(club, stack)
    stack.advance(30)
    stack.pause("dues")

    assert stack.client.get("dues").stall.then == "paused"


def test_rows_that_are_always_slow_are_no_stall(club, stack):
    club.join(*NAMES)
    client, seen = Client("shop-production"), []
    club.run(lambda ctx, member: (stack.advance(18), seen.append(client.get("dues").stall)))

    assert seen[0].code == "silent"
    assert seen[1:] == [None] * 11


def test_the_rows_of_a_recovery_are_not_named_as_in_flight_when_it_died(club, stack):
    killed_at_the_fourth(club, stack)
    stack.advance(400)
    stack.sweep()
    assert len(stack.client.explain("dues").rows_in_hand) == 1
    client, named = Client("shop-production"), []
    club.define(lambda ctx, member: (club.mail(ctx, member), named.extend(client.explain("dues").rows_in_hand)))
    stack.settle()

    assert (len(stack.emails), named) == (12, [])


def test_an_email_whose_run_has_ended_is_in_doubt_and_not_sending(club, stack):
    killed_at_the_fourth(club, stack)
    stack.cancel("dues")
    stack.settle()

    assert stack.client.get("dues").status == "cancelled"
    assert sorted(one.status for one in stack.client.effects("dues").found) == ["in_doubt", "sent", "sent", "sent"]
    assert [one.state for one in stack.status("dues").unsettled_emails] == ["in_doubt"]


def test_after_a_retry_the_first_runs_rows_are_marked(gym, stack, cli):
    gym.join("ana")
    gym.join("bo", "cy", "di", card=NO_FUNDS)
    first = gym.run().run
    gym.join("bo")
    gym.join("cy", card=DECLINED)
    stack.client.retry_failed("renew", rows=["bo", "cy"])
    stack.settle()

    fates = {"bo": "done", "cy": "failed_again", "di": None}
    assert {row.uid: row.since for row in stack.client.failures("renew", first)} == fates
    assert {row.uid: row.since for row in stack.client.failures_page("renew", first).items} == fates
    rows = csv.DictReader("".join(stack.client.failures_csv("renew", first)).splitlines())
    assert {row["uid"]: row["since"] or None for row in rows} == fates
    (cause,) = stack.client.explain("renew", first).causes
    assert (cause.rows, cause.open_rows, cause.done_rows) == (3, 2, 1)
    for status in (None, "partial"):
        listed = stack.client.runs_page("renew", status=status).items
        assert [(one.firing["done"], one.firing["failed"]) for one in listed] == [(2, 2), (2, 2)]
    assert "With its retries" in cli("show", "renew", first).stdout.splitlines()[1]
    assert "[done on retry]" in cli("failures", "renew", first).stdout


def test_the_timeline_has_codes(gym, stack):
    gym.join("ana", card=NO_FUNDS)
    gym.run()
    stack.client.retry_failed("renew", force=True)
    stack.settle()

    started, *rest = stack.client.explain("renew").history
    assert (started.event, started.rows, started.options) == ("retry_started", 1, ("force",))
    assert [one.event for one in rest] == ["first_turn", "partial"]


def test_the_rows_of_a_batch_are_marked_one_by_one(club, stack):
    club.join("ana", "bo", "cy")
    failing = {"bo", "cy"}

    def handle(ctx, batch):
        for member in [one for one in batch if one["uid"] in failing]:
            batch.fail(member, "No address.")

    first = club.run(handle, batch_size=3).run
    failing.remove("bo")
    club.send("retry_failed")

    assert {row.uid: row.since for row in stack.client.failures("dues", first)} == {"bo": "done", "cy": "failed_again"}
