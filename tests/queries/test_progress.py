"""How far is it, and when will it end?"""

import json
import sqlite3

import pytest

from eachturn import Hold, IterableJob
from eachturn.enumerators import csv_rows, json_lines, sequence, sql_rows, table_rows

ROWS = 100


def watched(stack, job="dues"):
    """Fires the job and takes its turns. Returns its progress after each, with the time that was truly left then."""
    run, seen = stack.fire(job).run, []
    while (report := stack.client.get(job, run)).status in ("queued", "waiting"):
        seen += [(report.progress, stack.now)] * bool(report.progress)
        if not stack.take_turn():
            stack.advance(20)
            stack.sweep()
    return [(progress, (report.ended_at - at).total_seconds()) for progress, at in seen]


def assert_foresees_the_end(seen, basis, *, estimated):
    later = [(progress, left) for progress, left in seen if progress.rows >= ROWS / 10]
    assert len(later) >= 4
    assert {(progress.basis, progress.estimated) for progress, _ in later} == {(basis, estimated)}
    for progress, left in later:
        assert progress.seconds_left == pytest.approx(left, rel=0.2)
        assert progress.percent == pytest.approx(progress.rows * 100 / ROWS, abs=3)


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "rows.csv").write_text("n\n" + "".join(f"{n:04}\n" for n in range(ROWS)))
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(f"{n:04}") + "\n" for n in range(ROWS)))
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE rows (id INTEGER PRIMARY KEY)")
    database.executemany("INSERT INTO rows VALUES (?)", [(n,) for n in range(ROWS)])
    yield {
        "list": lambda cursor: sequence(range(ROWS), cursor=cursor),
        "keyed list": lambda cursor: sequence(range(ROWS), key=int, cursor=cursor),
        "csv": lambda cursor: csv_rows(tmp_path / "rows.csv", cursor=cursor),
        "json": lambda cursor: json_lines(tmp_path / "rows.jsonl", cursor=cursor),
        "sql": lambda cursor: sql_rows(database, "SELECT id FROM rows", key="id", page_size=30, cursor=cursor),
        "own": lambda cursor: ((n, n) for n in range(0 if cursor is None else cursor + 1, ROWS)),
    }
    database.close()


def define(stack, source, **options):
    def dues(data, ctx):
        ctx.job.each_in(source, lambda _: stack.advance(4), **{"page_size": 10, "name": "rows"} | options)

    stack.define(dues)


@pytest.mark.parametrize(
    ("name", "basis"),
    [("list", "counted"), ("keyed list", "counted"), ("sql", "counted"), ("csv", "bytes"), ("json", "bytes")],
)
def test_a_source_says_its_size_and_the_time_left_is_within_a_fifth(stack, sources, name, basis):
    define(stack, sources[name])
    assert_foresees_the_end(watched(stack), basis, estimated=basis == "bytes")


@pytest.mark.parametrize("width", [{}, {"concurrency": 4}])
def test_a_scan_goes_by_the_items_that_it_has_read_past(club, stack, width):
    stack.fill("members", [{"uid": f"m{n:03}", "owes": n % 3 == 0} for n in range(3 * ROWS)])
    club.define(lambda ctx, _: stack.advance(1), page_size=20, **width)
    assert_foresees_the_end(watched(stack), "table", estimated=True)


def test_lanes_are_summed(club, stack):
    club.join(*(f"m{n}" for n in range(ROWS)))
    club.define(lambda ctx, _: stack.advance(1), page_size=5, lanes=2)

    seen = [(progress, left) for progress, left in watched(stack) if 30 <= progress.rows <= 70]

    assert seen
    for progress, left in seen:
        assert (progress.total, progress.seconds_left) == (pytest.approx(ROWS, abs=5), pytest.approx(left, rel=0.2))


def test_an_iterable_job_over_a_table_has_progress_too(club, stack):
    club.join(*(f"m{n}" for n in range(ROWS)))

    @stack.define
    class Dues(IterableJob):
        def build_enumerator(self, cursor=None):
            return table_rows("members", cursor=cursor)

        def each_iteration(self, member):
            stack.advance(6)

    progress = stack.fire("dues").progress
    assert (progress.basis, progress.total) == ("table", pytest.approx(ROWS, abs=3))


def test_the_job_can_give_the_total_and_a_false_one_is_dropped(stack, sources):
    define(stack, sources["own"], total=ROWS)
    assert_foresees_the_end(watched(stack), "given", estimated=False)

    define(stack, sources["own"], total=25)
    assert [one.percent for one, _ in watched(stack)][:4] == [40, 80, None, None]


def test_a_source_of_unknown_size_has_a_speed_and_then_goes_by_the_last_firing(stack, sources):
    define(stack, sources["own"])
    first = watched(stack)[-1][0]
    assert (first.total, first.percent, first.seconds_left) == (None, None, None)
    assert first.rows_a_second == pytest.approx(0.25, rel=0.2)

    assert_foresees_the_end(watched(stack), "last_firing", estimated=True)


def test_a_list_inside_a_larger_source_is_not_taken_for_the_whole(stack):
    def months(cursor):
        for month in range(cursor[0] if cursor else 0, 3):
            for day, at in sequence(range(15), cursor=cursor[1] if cursor and cursor[0] == month else None):
                yield day, [month, at]

    define(stack, months)
    assert {progress.total for progress, _ in watched(stack)} == {None}


def test_a_limit_is_the_total_of_a_longer_source(stack, sources):
    define(stack, sources["csv"], limit=30)
    assert [(one.percent, one.total) for one, _ in watched(stack)] == [(33, 30), (66, 30)]


def test_a_hold_is_named_and_its_time_does_not_slow_the_estimate(stack, sources):
    holds = [Hold(600, code="SUPPLIER_CLOSED")]

    def take(number):
        if number == 15 and holds:
            raise holds.pop()
        stack.advance(4)

    stack.define(lambda data, ctx: ctx.job.each_in(sources["list"], take, page_size=10, name="rows"), name="dues")
    stack.fire("dues")
    stack.take_turn()
    held = stack.run("dues").progress
    assert (held.limited_by, held.seconds_left, held.percent) == ("a hold: SUPPLIER_CLOSED", None, 15)

    stack.advance(601)
    stack.take_turn()
    assert stack.run("dues").progress.seconds_left == pytest.approx(75 * 4, rel=0.2)


def test_a_rate_is_named_as_the_limit(stack, sources):
    stack.define(
        lambda data, ctx: ctx.job.each_in(sources["list"], str, page_size=10, rate=0.5, name="rows"), name="dues"
    )
    assert stack.fire("dues").progress.limited_by == "the loop's rate="


@pytest.mark.parametrize(("quota", "lasts"), [(40, True), (20, False)])
def test_show_says_what_limits_a_mailing_and_whether_the_quota_will_last(club, stack, cli, monkeypatch, quota, lasts):
    monkeypatch.setenv("EACHTURN_SES_SEND_RATE", "1")
    club.join(*(f"m{n}" for n in range(30)))
    club.define(club.mail, page_size=10)
    stack.fire("dues")
    stack.daily_quota, cli.takes_turns = quota, False
    cli.account["SendQuota"] |= {"Max24HourSend": quota, "SentLast24Hours": 10}

    shown = cli("show", "dues").stdout

    assert "about 33% of about 30 rows (by the table's item count)" in shown
    assert ("limited by SesSendRate" in shown, "It will last." in shown) == (True, lasts)
    assert "s left" in cli("runs").stdout
    assert stack.status("dues").ses_quota.lasts is lasts


def test_a_quota_that_may_not_be_read_names_the_grant(club, stack, cli):
    club.join("ana", "bo")
    club.define(club.mail, page_size=1)
    stack.fire("dues")
    cli.denied, cli.takes_turns = {"GetAccount"}, False

    assert "needs ses:GetAccount, which `eachturn sync` grants" in cli("show", "dues").stdout
