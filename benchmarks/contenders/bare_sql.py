"""A psycopg loop that remembers nothing, with one statement in autocommit for each row: the limit."""

from functools import cache, partial

from benchmarks.contenders.accounts import connect, ids, measure
from benchmarks.contenders.work import main, on_threads


@cache
def connection_of(thread):
    return connect()


def credit(thread, number):
    connection_of(thread).execute("UPDATE accounts SET balance = balance + 1 WHERE id = %s", [number])


def run(connection, work, concurrency):
    read = ids(connection)

    def run_share(thread):
        for number in read[thread::concurrency]:
            credit(thread, number)

    on_threads(run_share, range(concurrency), concurrency)


if __name__ == "__main__":
    main(measure=partial(measure, run))
