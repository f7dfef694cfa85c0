"""A loop on default boto3 clients, which remembers nothing: the limit."""

from functools import partial

from benchmarks.contenders.work import ACTS, WORK, main, measure, on_threads, read_rows


def perform(act, *arguments):
    return ACTS[act](*arguments)


def run(work, rows, concurrency=1, **table):
    return len(on_threads(partial(WORK[work], step=perform), read_rows(rows, **table), concurrency))


def recover(**options):
    run(**options)


if __name__ == "__main__":
    main(measure=partial(measure, run), start=run, recover=recover)
