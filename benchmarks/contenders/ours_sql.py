"""eachturn on tables in PostgreSQL, run as `ours` runs it."""

import time
import uuid
from functools import partial

from benchmarks.contenders import accounts
from benchmarks.contenders.ours import PAGE, fire, invoke, queue, take_turns
from benchmarks.contenders.work import main
from benchmarks.servers.control import reset
from benchmarks.sql_app.jobs.each_row import reached

_PAIRS = 25


def start(**data):
    fire(f"job-{uuid.uuid4().hex}", **data)


def run(connection, **data):
    start(**data)
    list(take_turns())


def first_turn(source):
    """Starts a run over the entries, and returns the event of its second turn."""
    start(work="note", table="entries", source=source)
    return queue()("take", workers=1)


def first_and_last(rows, sources):
    """For each source, the seconds of turns at the start of a long table and at its end, taken in pairs.

    Going through the table would take too long. So one run starts while the table has only its last rows, and the
    others are then inserted before that run's cursor.
    """
    reset(delayed=False)
    before = rows - (_PAIRS + 2) * PAGE
    with accounts.connect() as connection:
        insert = partial(
            connection.execute, "INSERT INTO entries SELECT n, n %% 1000 FROM generate_series(%s::int, %s) n"
        )
        connection.execute("CREATE UNLOGGED TABLE entries (id bigint PRIMARY KEY, amount bigint NOT NULL)")
        insert([before + 1, rows])
        at_the_end = {source: first_turn(source) for source in sources}
        # Building the index afterwards takes half the time.
        connection.execute("ALTER TABLE entries DROP CONSTRAINT entries_pkey")
        insert([1, before])
        connection.execute("ALTER TABLE entries ADD PRIMARY KEY (id)")
        connection.execute("VACUUM ANALYZE entries")

    def turns(event, after):
        for page in range(1, _PAIRS + 1):
            reached.clear()
            cost = invoke(event)
            first = after + page * PAGE + 1
            if [number for _, number in reached] != list(range(first, first + PAGE)):
                raise SystemExit(f"A turn did not have the {PAGE} rows from {first:,} on.")
            event = queue()("take", workers=1)
            yield cost["wall"]

    return {
        source: list(zip(turns(first_turn(source), 0), turns(at_the_end[source], before), strict=True))
        for source in sources
    }


def first_row(source):
    """The seconds from a firing to the first of the entries, in a warm process that has not yet seen their table."""
    with accounts.connect() as connection:
        accounts.fill(connection, 2)
        run(connection, work="note", source=source)
    reset()
    reached.clear()
    fired = time.perf_counter()
    first_turn(source)
    return reached[0][0] - fired


if __name__ == "__main__":
    main(measure=partial(accounts.measure, run), first_and_last=first_and_last, first_row=first_row)
