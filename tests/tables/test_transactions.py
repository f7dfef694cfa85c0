"""with_transaction and with_idempotency."""

from datetime import timedelta

import pytest

from eachturn import Add, ConditionFailed, OutOfReach


def test_a_transaction_writes_all_or_nothing_and_its_reads_do_not_see_it(stack):
    @stack.define
    def write(data, ctx):
        def both():
            ctx.sdk.with_transaction(lambda: ctx.sdk.create("vendors", {"uid": "a"}))
            ctx.sdk.update("products", "p", {"n": 1}, upsert=data["upsert"])
            return [ctx.sdk.read("vendors", "a")]

        return ctx.sdk.with_transaction(both)

    assert stack.try_job("write", live=True, data={"upsert": False}).error.code == ConditionFailed.code
    assert stack.rows("vendors") == []
    assert stack.try_job("write", live=True, data={"upsert": True}).result == [None]
    assert len(stack.rows("vendors")) == len(stack.rows("products")) == 1


def test_a_key_used_again_deeper_in_the_same_transaction_runs_once(stack, credit):
    @stack.define
    def twice(data, ctx):
        def once():
            ctx.sdk.with_idempotency("k", lambda: ctx.sdk.update("vendors", "a", {"n": Add(1)}))

        ctx.sdk.with_transaction(lambda: (once(), ctx.sdk.with_transaction(once)))

    assert (stack.try_job("twice", live=True).error, credit()) == (None, 1)


def test_a_falsy_result_is_kept_like_any_other(stack, credit):
    for n, result in enumerate([0, False, "", [], None]):
        answers = [stack.try_job("credit", live=True, data={"key": f"k{n}", "result": r}).result for r in (result, 9)]
        assert repr(answers) == repr([result, result])
    assert credit() == 5


@pytest.mark.parametrize("kill", ["kill_before", "kill_after"])
@pytest.mark.slow
def test_a_block_happens_once_whichever_call_the_process_dies_at(stack, credit, kill):
    stack.run_to_end("credit")
    stack.calls.clear()
    stack.cold_start()
    stack.run_to_end("credit", data={"key": "counted"})
    for nth in range(1, len(stack.calls) + 1):
        stack.cold_start()
        death = getattr(stack.faults, kill)(nth)
        stack.fire("credit", data={"key": f"k{nth}"})
        stack.settle()
        stack.run_to_end("credit", data={"key": f"k{nth}"})
        assert (len(death.hits), credit()) == (1, 2 + nth)


def test_the_loser_of_a_race_writes_nothing_and_gets_the_winners_result(stack, credit, kind):
    stack.faults.run_before(lambda: stack.try_job("credit", live=True, data={"result": "first"}), **kind.transaction)
    assert (stack.try_job("credit", live=True, data={"result": "second"}).result, credit()) == ("first", 1)


def test_the_loser_of_a_race_for_a_blocks_email_is_held_and_then_gets_the_winners_result(stack, credit):
    def rival():
        stack.try_job("credit", live=True, data={"result": "first", "email": True})

    stack.faults.run_before(rival, operation="TransactWriteItems", where=lambda call: "email#" in str(call.params))
    assert stack.fire("credit", data={"result": "second", "email": True}).error.code == "JOB_HELD"
    stack.settle()
    assert (stack.runs("credit")[0].result, credit(), len(stack.emails)) == ("first", 1, 1)


def test_an_organisation_is_not_given_the_result_of_another(stack):
    @stack.define
    def note(data, ctx):
        return ctx.sdk.with_idempotency("k", lambda: data["text"])

    assert stack.try_job("note", live=True, org="a", data={"text": "a"}).result == "a"
    assert stack.try_job("note", live=True, org="b", data={"text": "b"}).error.code == OutOfReach.code


def test_a_key_is_free_after_keep_days(stack, credit):
    for hours, total in [(0, 1), (47, 1), (2, 2)]:
        stack.advance(timedelta(hours=hours))
        stack.try_job("credit", live=True)
        assert credit() == total
