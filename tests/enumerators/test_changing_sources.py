"""A failed item stays failed, and a batch keeps its members, while the source gains and loses items."""

import random
import sqlite3
import threading
from collections import Counter
from contextlib import closing

import pytest

from eachturn import Hold, IterableJob
from eachturn.enumerators import batches, csv_rows, nested, sequence, sql_rows, table_rows, throttle


class Queue:
    """Items with ids, which can be read through `sequence` or `sql_rows`."""

    def __init__(self, ids, padding=0):
        self.ids, self.padding = set(ids), "x" * padding

    def listed(self, cursor):
        return sequence([{"id": n, "padding": self.padding} for n in self.ids.copy()], key="id", cursor=cursor)

    def queried(self, cursor):
        with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
            db.execute("CREATE TABLE items (id INTEGER PRIMARY KEY)")
            db.executemany("INSERT INTO items VALUES (?)", [(n,) for n in self.ids.copy()])
            yield from sql_rows(db, "SELECT id FROM items", key="id", page_size=5, cursor=cursor)


def ids(batch):
    return [int(item["id"]) for item in batch]


def post(ctx, body):
    ctx.sdk.http("sms").post("/send", json=body).raise_for_status()


def posted(stack):
    return [call.json for call in stack.http.calls]


def retry(stack):
    stack.retry_failed("work")
    stack.settle()
    return stack.status("work")


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize("kill_at", [None, 2, 4])
def test_an_item_that_acted_and_left_its_source_stays_failed(stack, concurrency, kill_at):
    queue, broken = Queue(range(12)), set(range(12))

    @stack.define
    def work(data, ctx):
        def one(item):
            if item["id"] % 2:
                ctx.sdk.send_email("billing", to=f"{item['id']}@example.com", subject="Hello", body="Hello")
            if item["id"] in broken:
                raise ValueError("broken")
            queue.ids.discard(item["id"])

        ctx.job.each_in(queue.listed, one, page_size=2, concurrency=concurrency, max_failures=None)

    stack.run_to_end("work")
    broken &= {7}
    queue.ids -= {2, 3, 5, 11}
    if kill_at:
        stack.faults.kill_after(kill_at, operation="TransactWriteItems", optional=True)
    status = retry(stack)
    assert "stay failed" in repr(status)
    failed = {failure.uid for failure in stack.client.failures("work")}
    # An item that removed itself from the source just before a kill cannot be seen to have finished.
    assert {"3", "5", "7", "11"} <= failed <= ({"1", "3", "5", "7", "9", "11"} if kill_at else {"3", "5", "7", "11"})
    assert status["firing"]["failed"] == len(failed)

    broken.clear()
    queue.ids |= set(map(int, failed))
    assert retry(stack)["firing"]["failed"] == 0
    assert sorted(stack.recipients) == sorted(f"{n}@example.com" for n in range(1, 12, 2))


def test_the_guard_of_an_item_that_left_its_source_still_holds(stack):
    queue = Queue([1])

    @stack.define
    def work(data, ctx):
        ctx.job.each_in(queue.listed, lambda item: (post(ctx, item["id"]), 1 / 0))

    stack.run_to_end("work")
    queue.ids.clear()
    assert retry(stack)["firing"]["failed"] == 1
    queue.ids.add(1)
    stack.advance(3_600)
    assert [failure.code for failure in stack.run_to_end("work").failures] == ["ROW_UNFINISHED"]
    assert posted(stack) == [1]


WRAPPERS = {
    "bare": lambda source: source,
    "throttle": lambda source: lambda cursor: throttle(source, bool, 1, cursor=cursor),
    "nested": lambda source: lambda cursor: nested(Queue([0]).listed, lambda _, at: source(at), cursor=cursor),
    "generator": lambda source: lambda cursor: ((batch[:], at) for batch, at in source(cursor)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("key", [None, lambda batch: ids(batch)[0]], ids=["no key", "key"])
def test_a_retried_batch_has_its_first_members_less_those_that_are_gone(stack, wrapper, key):
    queue, seen, broken = Queue(range(0, 160, 10)), [], [True]

    @stack.define
    def work(data, ctx):
        def one(batch):
            seen.append(ids(batch))
            assert not (broken and ids(batch)[0] in (40, 80))

        source = WRAPPERS[wrapper](lambda cursor: batches(queue.queried, 4, cursor=cursor))
        ctx.job.each_in(source, one, key=key, page_size=1)

    assert stack.run_to_end("work").failed == 2
    queue.ids ^= {10, 40, 55, 70, 95}
    seen.clear()
    broken.clear()
    assert retry(stack)["firing"]["failed"] == 0
    assert seen == [[50, 60], [80, 90, 100, 110]]


def test_a_failed_batch_of_a_file_is_retried(stack, tmp_path):
    (path := tmp_path / "ids.csv").write_text("id,name\n" + "".join(f"{n},ana\n" for n in range(5)))

    @stack.define
    def work(data, ctx):
        def source(cursor):
            return batches(lambda at: csv_rows(path, cursor=at), 2, cursor=cursor)

        ctx.job.each_in(source, lambda batch: post(ctx, ids(batch)))

    stack.faults.refuse("Bad", 422, service="http", nth=2)
    stack.run_to_end("work")
    before = len(posted(stack))
    assert retry(stack)["firing"]["failed"] == 0
    assert posted(stack)[before:] == [[2, 3]]


def test_a_failed_batch_of_a_list_with_no_key_is_not_retried_once_the_list_has_shifted(stack):
    letters, seen = list("abcdef"), []

    @stack.define
    def work(data, ctx):
        def source(cursor):
            return batches(lambda at: sequence(letters, cursor=at), 2, cursor=cursor)

        ctx.job.each_in(source, lambda batch: (seen.append(batch), 1 / ("c" not in batch)))

    stack.run_to_end("work")
    letters.remove("a")
    assert retry(stack)["firing"]["failed"] == 1
    assert len(seen) == 3


@pytest.mark.parametrize("padding", [0, 60_000], ids=["kept", "too large to keep"])
def test_an_iterable_job_replays_a_batch_without_the_items_that_were_added(stack, padding):
    queue = Queue([10, 20, 30, 40, 50], padding)

    @stack.define
    class Work(IterableJob):
        def build_enumerator(self, *, cursor):
            return batches(queue.listed, 3, cursor=cursor)

        def each_iteration(self, batch):
            post(self.ctx, ids(batch))
            if 5 not in queue.ids:
                queue.ids |= {5, 15}
                raise Hold(1)

    assert stack.run_to_end("work").status == "completed"
    assert posted(stack) == [[10, 20, 30], [5], [15], [40, 50]]


def test_a_batch_with_more_members_than_one_item_of_the_log_holds_is_retried(stack):
    queue, seen = Queue(range(12_000)), []

    @stack.define
    def work(data, ctx):
        def one(batch):
            seen.append(ids(batch))
            assert len(seen) != 2

        ctx.job.each_in(lambda cursor: batches(queue.listed, 6_000, cursor=cursor), one)

    stack.run_to_end("work")
    queue.ids -= {0, 6_000}
    retry(stack)
    assert seen[2:] == [list(range(6_001, 12_000))]


@pytest.mark.parametrize("seed", range(10))
def test_no_item_is_handled_in_two_batches_or_in_none(stack, seed):
    choose, lock = random.Random(seed), threading.Lock()
    queue = Queue(first := set(range(0, 400, 10)))
    inner, key = choose.choice([queue.listed, queue.queried]), choose.choice([None, lambda batch: ids(batch)[0]])
    size, concurrency, page_size = choose.randint(2, 5), choose.choice([1, 4]), choose.choice([2, 5, 100])
    removes_its_items, deleted, troubled = choose.random() < 0.5, set(), [True]
    given, held, asked = {}, set(), set()

    def chance(odds):
        with lock:
            return troubled and choose.random() < odds

    def change_the_source():
        with lock:
            # An id is never used twice.
            queue.ids |= {choose.randrange(400) for _ in range(2)} - first - deleted
            gone = choose.sample(sorted(queue.ids), min(1, len(queue.ids)))
            deleted.update(gone)
            queue.ids -= set(gone)

    @stack.define
    def work(data, ctx):
        def one(batch):
            given.setdefault(ids(batch)[0], set()).update(ids(batch))
            if chance(0.15):
                raise ValueError("broken")
            asked.update(ids(batch))
            post(ctx, ids(batch))
            if removes_its_items:
                with lock:
                    deleted.update(ids(batch))
                    queue.ids -= set(ids(batch))
            if held.isdisjoint(ids(batch)) and chance(0.2):
                held.update(ids(batch))
                raise Hold(1)

        def source(cursor):
            return batches(inner, size, cursor=cursor)

        if chance(0.8):
            change_the_source()
        ctx.job.each_in(source, one, key=key, concurrency=concurrency, page_size=page_size, max_failures=None)

    for nth in choose.sample(range(2, 16), 2):
        stack.faults.kill_after(nth, operation="TransactWriteItems", optional=True)
    assert stack.run_to_end("work").status in ("completed", "partial")
    change_the_source()
    troubled.clear()
    stack.faults.clear()
    if stack.status("work")["firing"]["failed"]:
        retry(stack)

    handled = Counter(n for batch in posted(stack) for n in batch)
    assert set(handled.values()) == {1}
    # A batch stays failed if a kill left its call in doubt, or if it made its call and has since lost members.
    left = list(stack.client.failures("work"))
    for failure in left:
        members = given[failure.key]
        assert members & asked
        assert failure.code == "EFFECT_IN_DOUBT" or members & deleted
    assert "did not record" not in repr(stack.status("work"))
    assert first - deleted <= handled.keys() | {n for failure in left for n in given[failure.key]}


def test_a_row_that_paid_and_deleted_itself_is_not_passed_over(stack):
    stack.fill("invoices", [{"uid": "big", "notes": "x" * 150_000}])

    @stack.define
    def work(data, ctx):
        def one(row):
            post(ctx, row["uid"])
            ctx.sdk.delete("invoices", row)
            raise ValueError("broken")

        ctx.job.each("invoices", {}, one)

    stack.run_to_end("work")
    assert retry(stack)["firing"]["failed"] == 1
    assert posted(stack) == ["big"]


def test_a_batch_of_table_rows_is_retried_after_the_job_took_the_other_batches_out_of_the_filter(stack):
    stack.fill("invoices", [{"uid": f"i{n}", "status": "open"} for n in range(9)])
    seen = []

    @stack.define
    def work(data, ctx):
        def close(rows):
            seen.append([row["uid"] for row in rows])
            assert len(seen) != 2
            for row in rows:
                ctx.sdk.update("invoices", row, {"status": "closed"})

        def source(cursor):
            return batches(lambda at: table_rows("invoices", {"status": "open"}, cursor=at), 3, cursor=cursor)

        ctx.job.each_in(source, close)

    stack.run_to_end("work")
    stack.fill("invoices", [{"uid": seen[1][0], "status": "void"}, {"uid": "new", "status": "open"}])
    assert retry(stack)["firing"]["failed"] == 0
    assert seen[3:] == [seen[1][1:]]
