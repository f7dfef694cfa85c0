"""`limit=`, `descending=` and `fresh=True`, with everything else that a loop can meet."""

import threading

import pytest

from eachturn import IterableJob
from eachturn.enumerators import batches, table_rows
from lending import go_on, lend, listed, mail, mailed, run, shop  # noqa: F401

OPEN = {"state": "open"}


def remind(**options):
    def work(data, ctx):
        return ctx.job.each("loans", OPEN, lambda loan: mail(ctx, loan["uid"]), **options).passed_over

    return work


@pytest.mark.parametrize("options", [{"page_size": 2}, {"page_size": 3}, {"concurrency": 4}, {"lanes": 3}])
def test_a_limit_holds_for_the_whole_run(stack, options):
    lend(stack, 7)
    assert run(stack, remind(limit=3, **options)).status == "completed"
    assert sorted(mailed(stack)) == ["L0", "L1", "L2"]


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_limit_holds_through_a_kill(stack, concurrency):
    lend(stack, 7)
    stack.create_table("notes")
    deaths, too_many = [stack.kill], threading.Event()

    def work(data, ctx):
        def note(loan):
            if loan["uid"] == "L2" and not deaths:
                # Gives the loop time to start one row too many.
                too_many.wait(0.2)
            elif loan["uid"] == "L3":
                too_many.set()
            ctx.sdk.create("notes", {"loan": loan["uid"]})
            if loan["uid"] == "L2" and deaths:
                deaths.pop()()

        ctx.job.each("loans", OPEN, note, limit=3, concurrency=concurrency)

    assert run(stack, work).done == 3
    assert sorted(note.loan for note in stack.rows("notes")) == ["L0", "L1", "L2"]


def test_failed_rows_count_towards_a_limit_and_a_retry_takes_just_them(stack):
    broken = {"ana", "bo"}

    def work(data, ctx):
        ctx.job.each_in(
            listed(["ana", "bo", "cy", "di"]), lambda who: mail(ctx, "@" if who in broken else who), limit=3
        )

    assert run(stack, work).failed == 2
    broken.clear()
    assert go_on(stack, "retry_failed").done == 2
    assert mailed(stack) == ["cy", "ana", "bo"]


@pytest.mark.parametrize(("own", "tried", "sent"), [(2, 3, 2), (3, 1, 1), (0, 3, 0)])
def test_a_try_keeps_the_lower_of_its_limit_and_the_loops(stack, own, tried, sent):
    lend(stack, 4)
    stack.define(remind(limit=own, fresh=True), name="work")
    assert len(stack.try_job("work", limit=tried).emails) == sent


@pytest.mark.parametrize("options", [{"limit": -1}, {"limit": 1.5}, {"limit": True}, {"descending": True, "lanes": 2}])
def test_options_that_cannot_be_honoured_are_refused_before_any_row(stack, options):
    lend(stack, 1)
    stack.define(remind(**options), name="work")
    tried = stack.fire("work")
    assert (tried.error.code, stack.emails) == ("JOB_SETUP", [])
    assert next(iter(options)) in tried.error.message


def test_descending_keeps_its_order_over_turns_and_a_kill(stack):
    lend(stack, 6)
    stack.crash(at_row="L2")
    assert run(stack, remind(descending=True, page_size=2, limit=5)).status == "completed"
    assert mailed(stack) == ["L5", "L4", "L3", "L2", "L1"]


def test_a_step_cannot_turn_round_in_mid_run(stack):
    lend(stack, 4)
    stack.define(remind(page_size=2), name="work")
    stack.fire("work")
    stack.define(remind(page_size=2, descending=True), name="work")
    stack.settle()
    assert (stack.run("work").error.code, mailed(stack)) == ("JOB_STEP_CHANGED", ["L0", "L1"])


def change_the_others(stack, uid):
    """Another writer returns one loan, deletes one and changes one, after their page was read."""
    others = sorted({"L0", "L1", "L2", "L3"} - {uid})
    stack.fill("loans", [{"uid": others[0], "state": "returned", "due": 1}])
    stack.client("dynamodb").delete_item(TableName="loans", Key={"uid": {"S": others[1]}})
    stack.fill("loans", [{"uid": others[2], "state": "open", "due": 3, "renewed": True}])


@pytest.mark.parametrize("how", ["each", "table_rows", "iterable", "retry"])
def test_fresh_gives_each_row_as_it_is_just_then(stack, how):
    lend(stack, 4)
    seen, broken = [], [True] * (how == "retry")

    def look(loan):
        assert not broken
        seen.append((loan["uid"], loan.get("renewed")))
        if len(seen) == 1:
            change_the_others(stack, loan["uid"])

    def work(data, ctx):
        if how == "table_rows":
            ctx.job.each_in(lambda cursor: table_rows("loans", OPEN, cursor=cursor), look, fresh=True)
        else:
            ctx.job.each("loans", OPEN, look, fresh=True)

    class Work(IterableJob):
        def loop_options(self):
            return {"fresh": True, "limit": 2}

        def build_enumerator(self, *, cursor):
            return table_rows("loans", OPEN, cursor=cursor)

        def each_iteration(self, loan):
            look(loan)

    ended = run(stack, Work if how == "iterable" else work)
    if broken:
        broken.clear()
        ended = go_on(stack, "retry_failed")
    assert seen == [("L0", None), ("L3", True)]
    assert (ended.status, ended.done, sum(ended.steps[0].passed_over.values())) == ("completed", 2, 2)


@pytest.mark.parametrize("options", [{"concurrency": 3}, {"lanes": 2}])
def test_fresh_passes_over_rows_that_changed_as_their_page_arrived(stack, options):
    lend(stack, 6)

    def return_them_all():
        stack.fill("loans", [{"uid": f"L{n}", "state": "returned", "due": n} for n in range(6)])

    stack.faults.run_after(return_them_all, table="loans", where=lambda call: call.operation in ("Query", "Scan"))
    ended = run(stack, remind(fresh=True, **options))
    assert (ended.status, stack.emails) == ("completed", [])
    assert ended.result["no_longer_matches"] > 0


def test_fresh_finishes_a_row_that_a_kill_cut_off_after_it_left_the_filter(stack):
    lend(stack, 2)
    stack.faults.kill_after(table="loans", where=lambda call: call.operation.startswith(("Update", "Transact")))

    def work(data, ctx):
        def close(loan):
            ctx.sdk.update("loans", loan, {"state": "lost"})
            mail(ctx, loan["uid"])

        ctx.job.each("loans", OPEN, close, fresh=True)

    assert (run(stack, work).done, mailed(stack)) == (2, ["L0", "L1"])


@pytest.mark.parametrize(
    "source",
    [listed(["ana"]), lambda cursor: batches(lambda at: table_rows("loans", cursor=at), 2, cursor=cursor)],
    ids=["list", "batches"],
)
def test_fresh_is_refused_where_there_is_no_row_to_read_again(stack, source):
    lend(stack, 1)
    stack.define(lambda data, ctx: ctx.job.each_in(source, lambda _: mail(ctx, "ana"), fresh=True), name="work")
    assert "fresh=True" in stack.fire("work").error.message
    assert stack.emails == []


@pytest.mark.parametrize(("given", "named"), [({"lanes": 2}, "lanes"), ({"limit": "3"}, "limit"), (None, "dict")])
def test_an_iterable_job_is_told_which_options_it_may_give(stack, given, named):
    @stack.define
    class Work(IterableJob):
        def loop_options(self):
            return given

        def build_enumerator(self, *, cursor):
            return listed([1])(cursor)

        def each_iteration(self, item):
            pass

    error = stack.fire("work").error
    assert (error.code, named in error.message) == ("JOB_SETUP", True)
