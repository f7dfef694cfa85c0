"""A loop on default boto3 clients, which remembers nothing: the limit."""

from functools import partial
from itertools import islice

from benchmarks.contenders.work import ACTS, WORK, main, measure, on_threads, post, read_rows


def perform(act, *arguments):
    return ACTS[act](*arguments)


def push(rows, batch_size, api):
    source, done = read_rows(rows), 0
    while batch := list(islice(source, batch_size)):
        post(batch, api)
        done += len(batch)
    return done


def run(work, rows, concurrency=1, **table):
    if work == "push":
        return push(rows, **table)
    return len(on_threads(partial(WORK[work], step=perform), read_rows(rows, **table), concurrency))


def recover(**options):
    run(**options)


if __name__ == "__main__":
    main(measure=partial(measure, run), start=run, recover=recover)
