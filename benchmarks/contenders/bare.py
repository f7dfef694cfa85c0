"""A loop on default boto3 clients, which remembers nothing: the limit."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.contenders.work import WORK, main, measure, read_rows


def run(work, rows, concurrency=1):
    if concurrency == 1:
        return len([WORK[work](row) for row in read_rows(rows)])
    with ThreadPoolExecutor(concurrency) as pool:
        return len(list(pool.map(WORK[work], read_rows(rows))))


def recover(**options):
    run(**options)


if __name__ == "__main__":
    main(measure=partial(measure, run), start=run, recover=recover)
