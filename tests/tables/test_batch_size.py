"""`batch_size=`: one call for many items, and each item done or failed by itself."""

import threading
from itertools import count
from types import SimpleNamespace

import pytest

from eachturn import Add, App, Hold, Limits, Table, job
from eachturn.enumerators import batches, sequence, table_rows

OVERDUE = {"status": "overdue"}
on_dynamodb = pytest.mark.parametrize("kind_name", ["dynamodb"])


def invoice(uid, **more):
    return {"uid": uid, "status": "overdue", "n": 0, "org_uid": "org", **more}


def post(ctx, batch):
    ctx.sdk.http("sms").post("/send", json="".join(row["uid"] for row in batch)).raise_for_status()


def posted(stack):
    return [call.json for call in stack.http.calls]


def failed(stack):
    return {row.uid: row.code for row in stack.client.failures("push")}


def change(stack, uid, **values):
    stack.fill("invoices", [{**row, **values} for row in stack.rows("invoices") if row["uid"] == uid])


def column(stack, name):
    return {row["uid"]: row.get(name) for row in stack.rows("invoices")}


def retry(stack, **fields):
    stack.retry_failed("push", **fields)
    stack.settle()
    return stack.status("push")


def run_later(stack):
    stack.advance(3_600)
    return stack.run_to_end("push")


@pytest.fixture
def push(stack):
    """The job `push`, over the invoices a to g in threes. It rejects the uids in `bad`, and raises for `broken`."""
    stack.fill("invoices", map(invoice, "abcdefg"))

    def act(ctx, batch):
        state.before(ctx, batch)
        post(ctx, batch)
        for row in batch:
            if row["uid"] in state.bad:
                batch.fail(row, "No such address.", code="REJECTED")
            else:
                state.after(ctx, row)
        if any(row["uid"] in state.broken for row in batch):
            raise ValueError("broken")

    def deploy(source=None, declared=None, **options):
        def push(data, ctx):
            loop = {"batch_size": 3, "name": "all", **options}
            if source:
                ctx.job.each_in(source, lambda batch: state.act(ctx, batch), **loop)
            else:
                ctx.job.each("invoices", OVERDUE, lambda batch: state.act(ctx, batch), **loop)

        stack.define(job(**(declared or {}))(push))

    def nothing(ctx, given):
        pass

    state = SimpleNamespace(bad="", broken="", act=act, before=nothing, after=nothing, deploy=deploy)
    deploy()
    return state


def mark_sent(ctx, row):
    ctx.sdk.update("invoices", row["uid"], {"status": "sent", "n": Add(1)})


def listed(stack):
    return lambda cursor: sequence([dict(row) for row in stack.rows("invoices")], key="uid", cursor=cursor)


def from_table(stack):
    return lambda cursor: table_rows("invoices", OVERDUE, cursor=cursor)


SOURCES = pytest.mark.parametrize("source", [lambda stack: None, listed, from_table], ids=["each", "list", "rows"])


@SOURCES
def test_items_fail_by_themselves_and_a_retry_batches_only_those(stack, push, source):
    push.bad = "bfg"
    push.deploy(source(stack), page_size=2)
    run = stack.run_to_end("push")
    assert (run.done, run.failed) == (4, 3)
    assert [(one.uid, one.code, one.message) for one in run.failures] == [
        (uid, "REJECTED", "No such address.") for uid in "bfg"
    ]
    assert retry(stack).failed == 3
    push.bad = ""
    assert retry(stack).firing.done == 7
    assert posted(stack) == ["abc", "def", "g", "bfg", "bfg"]


@SOURCES
def test_a_batch_that_called_and_raised_keeps_its_members_and_repeats_nothing(stack, push, source):
    push.bad, push.broken, push.after = "be", "d", mark_sent
    push.deploy(source(stack))
    stack.run_to_end("push")
    assert failed(stack) == {"b": "REJECTED", "d": "ValueError", "e": "REJECTED", "f": "ValueError"}
    push.bad, push.broken = "e", ""
    status = retry(stack, **({"changed": "same"} if source is listed else {}))
    assert (status.done, failed(stack)) == (3, {"e": "REJECTED"})
    push.bad = ""
    assert retry(stack).firing.done == 7
    assert posted(stack) == ["abc", "def", "g", "b", "e"]
    assert set(column(stack, "n").values()) == {1}


@on_dynamodb
def test_an_item_that_was_failed_before_the_call_is_free_though_its_batch_raises(stack, push):
    def drop_bad(ctx, batch):
        for row in [row for row in batch if row["uid"] in push.bad]:
            batch.fail(row, "No address.")
            batch.remove(row)

    push.bad, push.broken, push.before = "a", "b", drop_bad
    stack.run_to_end("push")
    assert failed(stack) == {"a": "ITEM_FAILED", "b": "ValueError", "c": "ValueError"}
    push.bad = push.broken = ""
    assert retry(stack).firing.done == 7
    assert posted(stack) == ["bc", "def", "g", "a"]


@on_dynamodb
def test_the_items_of_a_refused_call_are_batched_anew(stack, push):
    stack.http.answer("POST", status=422, times=1)
    push.bad = "g"
    stack.run_to_end("push")
    push.bad = ""
    assert retry(stack, rows=["a", "g"]).done == 2
    assert posted(stack)[3:] == ["ag"]


@on_dynamodb
def test_a_call_in_doubt_binds_even_the_items_that_the_function_then_fails(stack, push):
    def act(ctx, batch):
        try:
            post(ctx, batch)
        except Exception:
            for row in batch:
                batch.fail(row, "No answer.")

    push.act = act
    stack.faults.lose_answer(service="http")
    assert stack.run_to_end("push").failed == 3
    assert retry(stack).failed == 3
    stack.settle_effect("push", row="b", happened=True)
    assert retry(stack).firing.done == 7
    assert posted(stack) == ["abc", "def", "g"]


@on_dynamodb
def test_choosing_one_member_retries_its_batch_and_a_dismissed_one_stays_guarded(stack, push):
    push.broken = "ad"
    stack.run_to_end("push")
    push.broken = ""
    assert retry(stack, rows=["b"]).done == 3
    stack.client.dismiss("push", rows=["e"])
    retry(stack)
    assert failed(stack) == {"d": "ROW_DIVERGED", "e": "ValueError", "f": "ROW_DIVERGED"}
    assert retry(stack, changed="same").done == 2
    assert posted(stack) == ["abc", "def", "g"]
    assert {one.uid: one.code for one in run_later(stack).failures} == {"e": "ROW_UNFINISHED"}


@SOURCES
def test_a_later_run_leaves_out_the_items_of_an_unfinished_batch(stack, push, source):
    push.broken = "d"
    push.deploy(source(stack))
    stack.run_to_end("push")
    push.broken = ""
    push.deploy(source(stack), batch_size=4)
    later = run_later(stack)
    assert {one.uid: one.code for one in later.failures} == dict.fromkeys("def", "ROW_UNFINISHED")
    assert (later.done, posted(stack)[3:]) == (4, ["abc", "g"])


@on_dynamodb
def test_guards_hold_between_single_rows_and_batches(stack, push):
    def one_row(ctx, row):
        post(ctx, [row])
        assert row["uid"] != "b"

    in_batches, push.act = push.act, one_row
    push.deploy(batch_size=None)
    stack.run_to_end("push")
    push.act, push.broken = in_batches, "g"
    push.deploy()
    assert [one.uid for one in run_later(stack).failures] == ["b", "g"]
    push.act = one_row
    push.deploy(batch_size=None)
    assert {one.uid: one.code for one in run_later(stack).failures} == dict.fromkeys("bg", "ROW_UNFINISHED")


@on_dynamodb
def test_a_run_beside_another_leaves_out_the_items_that_it_has_guarded(stack, push):
    def try_meanwhile(ctx, row):
        if row["uid"] == "c":
            push.after, push.broken = lambda ctx, row: None, "e"
            beside = threading.Thread(target=lambda: stack.try_job("push", live=True, rows=["e"]))
            beside.start()
            beside.join()

    push.after = try_meanwhile
    push.deploy(declared={"overlap": "allow"})
    assert {one.uid: one.code for one in stack.run_to_end("push").failures} == {"e": "ROW_UNFINISHED"}
    assert posted(stack) == ["abc", "e", "df", "g"]


@SOURCES
def test_a_replayed_batch_keeps_its_members_whatever_the_table_holds(stack, push, source):
    def meddle_and_die(ctx, row):
        mark_sent(ctx, row)
        if row["uid"] == "e" and not died:
            died.append(True)
            stack.kill()

    died, push.after = [], meddle_and_die
    push.deploy(source(stack))
    stack.run_now("push", wait=False)
    stack.take_turn()
    stack.fill("invoices", [{**row, "uid": "dd", "status": "overdue", "n": 0} for row in stack.rows("invoices")[3:4]])
    stack.settle()
    assert sorted("".join(posted(stack)).replace("dd", "", 1)) == list("abcdefg")
    assert posted(stack)[:2] == ["abc", "def"]
    assert {n for uid, n in column(stack, "n").items() if uid != "dd"} == {1}


def test_a_member_that_leaves_the_filter_before_the_call_is_passed_over(stack, push):
    def email_then_meddle(ctx, batch):
        for row in batch:
            ctx.sdk.send_email("billing", to=f"{row['uid']}@example.com", subject="Hello", body="Hello.")
        ctx.job.count("seen", len(batch))
        for uid in "bg":
            change(stack, uid, status="paid")

    push.before = email_then_meddle
    run = stack.run_to_end("push")
    assert posted(stack) == ["ac", "def"]
    assert (run.done, run.failed, run.counts) == (5, 0, {"seen": 5})
    assert run.passed_over == {"no_longer_matches": 2}
    assert len(stack.recipients) == len(set(stack.recipients))


def test_a_member_that_leaves_after_the_call_fails_alone_and_is_not_overwritten(stack, push):
    def meddle(ctx, row):
        if row["uid"] == "a":
            change(stack, "b", status="paid")
        mark_sent(ctx, row)

    push.after = meddle
    stack.faults.kill_after(2, service="http")
    stack.run_to_end("push")
    assert failed(stack)["b"] == "ITEM_LEFT_FILTER"
    assert [column(stack, "status")[uid] for uid in "abc"] == ["sent", "paid", "sent"]
    change(stack, "b", status="overdue")
    retry(stack, rows=["b"])
    assert failed(stack)["b"] == "ROW_DIVERGED"
    retry(stack, rows=["b"], changed="same")
    assert (column(stack, "n")["b"], posted(stack)) == (1, ["abc", "def", "g"])


def test_a_transaction_over_several_members_overwrites_none_that_has_left(stack, push):
    def act(ctx, batch):
        change(stack, "b", status="paid")
        ctx.sdk.with_transaction(lambda: [mark_sent(ctx, row) for row in batch])

    push.act = act
    assert stack.run_to_end("push").done == 6
    assert column(stack, "n") == dict.fromkeys("acdefg", 1) | {"b": 0}


def test_a_write_that_would_bring_a_member_round_again_is_refused(stack, push):
    push.after = lambda ctx, row: row["uid"] == "b" and ctx.sdk.update("invoices", "b", {"created_at": ctx.sdk.now()})
    assert "come round again" in stack.run_to_end("push").error.message


def test_a_retry_hides_the_batchs_own_updates(stack, push):
    push.broken, push.after = "a", lambda ctx, row: ctx.sdk.update("invoices", row["uid"], {"n": row["n"] + 1})
    stack.run_to_end("push")
    push.broken = ""
    assert retry(stack).firing.done == 7
    assert set(column(stack, "n").values()) == {1}


@on_dynamodb
@SOURCES
def test_a_held_batch_goes_on_with_its_members(stack, push, source):
    def hold(ctx, row):
        if row["uid"] == "e" and holds:
            raise holds.pop()

    holds, push.after = [Hold(5), Hold(5), Hold(5)], hold
    push.deploy(source(stack))
    assert (stack.run_to_end("push").done, posted(stack)) == (7, ["abc", "def", "g"])


@on_dynamodb
def test_a_batch_that_finished_ahead_of_a_killed_one_is_not_run_again(stack, push):
    def act(ctx, batch):
        if batch[0]["uid"] == "a" and not last_began.is_set():
            last_began.wait(5)
            stack.kill()
        post(ctx, batch)
        if batch[0]["uid"] == "g":
            last_began.set()

    last_began, push.act = threading.Event(), act
    push.deploy(concurrency=2)
    assert stack.run_to_end("push").done == 7
    assert sorted(posted(stack)) == ["abc", "def", "g"]


@pytest.mark.parametrize("width", [{"lanes": 2}, {"concurrency": 3, "page_size": 4}], ids=str)
def test_threads_and_lanes_take_each_item_once(stack, push, width):
    push.bad, push.broken = "a", "g"
    push.deploy(**width, batch_size=2)
    stack.run_to_end("push")
    assert sorted("".join(posted(stack))) == list("abcdefg")
    push.bad = push.broken = ""
    retry(stack)
    assert (stack.status("push").firing.done, sorted("".join(posted(stack)))) in [
        (7, list("aabcdefg")),
        # "a" was in the batch that raised.
        (7, list("abcdefg")),
    ]


@on_dynamodb
def test_limit_max_failures_and_chosen_rows_go_by_item(stack, push):
    push.deploy(limit=5)
    assert (stack.run_to_end("push").done, posted(stack)) == (5, ["abc", "de"])
    push.deploy()
    stack.advance(60)
    assert (stack.run_now("push", rows=["b", "g"]).done, posted(stack)[2:]) == (2, ["bg"])
    push.bad = "ab"
    push.deploy(max_failures=1)
    run = run_later(stack)
    assert (run.error.code, run.done, run.failed) == ("JOB_MAX_FAILURES", 1, 2)


@on_dynamodb
@pytest.mark.parametrize("declared", [{"limits": Limits(rows=5)}, {"canary": 5}], ids=["rows", "canary"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_runs_limits_go_by_item(stack, push, declared, is_killed):
    push.after = mark_sent
    push.deploy(declared=declared)
    if is_killed:
        stack.faults.kill_after(where=lambda call: "invoices" in call.tables and call.operation.startswith("Transact"))
    run = stack.run_to_end("push")
    assert (run.status, run.done, posted(stack)) == ("paused", 5, ["abc", "de"])


@on_dynamodb
def test_rate_counts_batches(stack, push):
    times = []
    push.before = lambda ctx, batch: times.append(ctx.sdk.now().timestamp())
    push.deploy(rate=0.1)
    stack.run_to_end("push")
    assert 19 <= times[-1] - times[0] < 25


@on_dynamodb
def test_find_leads_from_an_item_to_its_batchs_call_and_forget_erases_it(stack, push):
    push.bad = "e"
    stack.run_to_end("push")
    assert sorted(one.kind for one in stack.client.find("e").found) == ["failure", "http"]
    assert [one.key for one in stack.client.find("d").found] == [one.key for one in stack.client.find("f").found]
    stack.client.forget("e")
    assert not stack.client.find("e").found
    assert [(one.kind, one.status) for one in stack.client.find("d").found] == [("http", "sent")]


@on_dynamodb
def test_find_has_every_member_though_no_pack_was_stored_before_a_kill(stack, push):
    """The first batch's entry reaches the log before the next commit, and the pack of its members does not."""
    items = [f"item-{number:02}" for number in range(31)]

    def act(ctx, batch):
        ctx.sdk.http("sms").post("/send", json=batch[0])
        stack.advance(0.1)

    push.act = act
    push.deploy(lambda cursor: sequence(items, key=str, cursor=cursor), batch_size=30)
    kill = stack.faults.kill_after(nth=2, service="http")
    stack.run_to_end("push")
    assert (bool(kill.hits), posted(stack)) == (True, items[::30])
    assert [item for item in items[20:30] if not stack.client.find(item).found] == []


@on_dynamodb
@pytest.mark.parametrize("trouble", ["unprocessed", "throttled"])
def test_a_large_batch_is_read_again_in_several_calls_and_none_is_lost(stack, push, trouble):
    stack.fill("invoices", [invoice(f"z{number:03}") for number in range(95)])
    push.before = lambda ctx, batch: stack.fill("invoices", [invoice("z094", status="paid")])
    push.deploy(batch_size=200)
    reads = {"operation": "BatchGetItem", "table": "invoices"}
    if trouble == "unprocessed":
        fault = stack.faults.leave_unprocessed(2, **reads)
    else:
        fault = stack.faults.refuse("ThrottlingException", times=30, **reads)
    run = stack.run_to_end("push")
    assert (run.done, len(posted(stack)), "z094" in posted(stack)[0], bool(fault.hits)) == (101, 1, False, True)


@on_dynamodb
def test_a_try_and_a_plan_count_items_and_make_nothing(stack, push):
    push.after = mark_sent
    answer = stack.try_job("push", limit=4)
    assert (len(answer.http_calls), len(answer.writes)) == (2, 4)
    assert list(stack.client.watch_plan(stack.client.plan("push")))[-1].totals.rows == 7
    assert not posted(stack)


@on_dynamodb
def test_a_cancelled_retry_is_not_repeated_in_other_batches(stack, push):
    push.bad = "abcdefg"
    push.deploy(page_size=3)
    stack.run_to_end("push")
    push.bad = ""
    stack.retry_failed("push")
    while len(posted(stack)) < 4:
        stack.take_turn()
    stack.cancel("push")
    assert "cancelled retry" in retry(stack, rows=["b", "d"], force=True).error.message
    assert len(posted(stack)) == 4


@on_dynamodb
def test_batch_size_cannot_come_or_go_in_mid_run_or_before_a_retry(stack, push):
    push.broken = "a"
    push.deploy(page_size=3)
    stack.run_now("push", wait=False)
    stack.take_turn()
    push.deploy(batch_size=None)
    stack.settle()
    assert "batch_size= in mid-run" in stack.status("push").error.message
    push.deploy(batch_size=2)
    stack.resume("push")
    stack.settle()
    push.deploy(batch_size=None)
    assert "batch_size= since its rows failed" in retry(stack).error.message
    assert posted(stack) == ["abc", "de", "fg"]


@on_dynamodb
def test_a_source_that_ignores_its_cursor_stops_before_a_repeat(stack, push):
    push.deploy(lambda cursor: (({"uid": uid}, uid) for uid in "abcdefg"), batch_size=2, page_size=4)
    assert "round in a circle" in stack.run_to_end("push").error.message
    assert (stack.status("push").done, posted(stack)) == (4, ["ab", "cd"])


@on_dynamodb
def test_an_item_that_has_left_its_source_stays_failed_and_guarded(stack, push):
    uids = list("abc")
    push.broken = "a"
    push.deploy(lambda cursor: sequence([{"uid": uid} for uid in uids], key="uid", cursor=cursor))
    stack.run_to_end("push")
    push.broken, uids[:] = "", "ac"
    assert (retry(stack, changed="same").done, failed(stack)) == (2, {"b": "ROW_DIVERGED"})
    uids[:] = "bd"
    assert [one.code for one in run_later(stack).failures] == ["ROW_UNFINISHED"]
    assert posted(stack) == ["abc", "d"]


@on_dynamodb
@pytest.mark.parametrize(
    ("options", "act", "said"),
    [
        ({"batch_size": 0}, None, "batch_size"),
        ({"batch_size": 1_001}, None, "batch_size"),
        ({"source": lambda cursor: batches(lambda at: sequence([1], cursor=at), 2, cursor=cursor)}, None, "only one"),
        ({}, lambda ctx, batch: batch.fail("a", "No."), "is not one of its items"),
        ({}, lambda ctx, batch: batch.fail(batch[0], ValueError()), "as text"),
        ({"source": lambda cursor: sequence([1, 1], cursor=cursor)}, lambda ctx, batch: batch.fail(1, ""), "several"),
    ],
)
def test_bad_input_is_named(stack, push, options, act, said):
    push.act = act
    push.deploy(**options)
    run = stack.run_to_end("push")
    assert said in (run.failures[0] if act else run.error).message


@on_dynamodb
def test_each_done_item_has_one_collected_value(stack, push):
    def act(ctx, batch):
        sending(ctx, batch)
        return [object() if row["uid"] in odd else row["uid"].upper() for row in batch]

    odd, sending, push.act, push.bad = ["d"], push.act, act, "b"
    push.deploy(collect=True)
    stack.faults.kill_before(3, service="http")
    stack.run_to_end("push")
    assert failed(stack) == {"b": "REJECTED", "d": "VALUE_NOT_KEPT", "g": "EFFECT_IN_DOUBT"}
    odd.clear()
    push.bad = ""
    retry(stack, changed="same")
    assert sorted("".join(stack.client.results("push")).split()[1:]) == [f'"{uid}"' for uid in "ABCDEF"]
    assert posted(stack) == ["abc", "def", "b"]


@on_dynamodb
def test_the_ids_of_batches_and_the_keys_of_their_calls_never_change(stack, push, monkeypatch):
    numbers = count(1)
    monkeypatch.setattr("uuid6.uuid7", lambda: f"00000000-0000-7000-8000-{next(numbers):012}")
    push.deploy(listed(stack))
    push.bad = "b"
    stack.run_to_end("push")
    push.bad = ""
    retry(stack)
    calls = sorted((one for one in stack.log() if one.get("kind") == "http"), key=lambda one: one.at)
    assert [(one.row, one.key[:16]) for one in calls] == [
        ("batch-867d8666dc9423940411", "5944a3a5ea781d12"),
        ("batch-dc620632170168a1ad1b", "52e0844c3daf1c00"),
        ("batch-df1b603a2a6c59091887", "1e418cb70717eddd"),
        ("batch-f3bdbd18f922c3486767", "820b74cfe6a7062d"),
    ]


@on_dynamodb
def test_the_guard_of_a_batch_never_changes(stack, push, monkeypatch):
    monkeypatch.setattr("uuid6.uuid7", lambda: "00000000-0000-7000-8000-000000000001")
    push.broken = "a"
    stack.run_to_end("push")
    (guard,) = (one for one in stack.log() if one.get("kind") == "unfinished")
    assert (guard.key[:16], [mark[:16] for mark in guard.item_marks]) == (
        "21e490c8bc22fdb5",
        ["8f70cb82ef35731a", "aa96d538a11f8fcd", "2d732d8905331c22"],
    )


@on_dynamodb
@pytest.mark.parametrize(
    ("filters", "descending"), [({}, False), ({"shop": "a"}, False), ({"shop": "a"}, True)], ids=["scan", "up", "down"]
)
def test_a_large_batch_is_read_again_as_a_range_which_sees_every_change(stack, filters, descending):
    stack.deploy_app(App(tables={"lines": Table("lines")}))
    stack.create_table("lines", {"shop": "S", "n": "N"})
    stack.fill("lines", [{"shop": "a", "n": 10 * n, "due": True} for n in range(120)])
    given, sent = [], []

    def send(ctx, batch):
        if not given:
            given.extend(row["n"] for row in batch)
            stack.fill("lines", [{**batch[0], "due": False}, {**batch[50], "due": False}])
            # New rows push the batch's last members out of the range that is read.
            stack.fill("lines", [{"shop": "a", "n": 601 + n, "due": False} for n in range(8)])
            key = {"shop": {"S": "a"}, "n": {"N": str(given[-1])}}
            stack.client("dynamodb").delete_item(TableName=stack.table_name("lines"), Key=key)
        ctx.sdk.once("send", lambda: sent.extend(row["n"] for row in batch))

    @stack.define
    def push(data, ctx):
        wanted = filters | {"due": True}
        ctx.job.each("lines", wanted, lambda batch: send(ctx, batch), name="all", batch_size=120, descending=descending)

    run = stack.run_to_end("push")
    assert (run.status, run.done, sent) == ("completed", 117, given[1:50] + given[51:-1])
    reads = [call.params["RequestItems"] for call in stack.calls if call.operation == "BatchGetItem"]
    assert sum(len(read.get(stack.table_name("lines"), {}).get("Keys", ())) for read in reads) < 20
