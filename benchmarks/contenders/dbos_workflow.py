"""DBOS on PostgreSQL: a workflow for each thread, and a step for each act."""

import os
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from dbos import DBOS, SetWorkflowID

from benchmarks.contenders.work import ACTS, MOST_THREADS, WORK, main, measure, on_threads, read_rows

_RUNS = count()


@DBOS.step()
def perform(act, *arguments):
    return ACTS[act](*arguments)


@DBOS.workflow()
def share(work, rows):
    return len([WORK[work](row, perform) for row in rows])


def workflow_id(run_number, thread):
    """All samples share one database, and each has a directory of its own."""
    return f"{Path.cwd().name}-{run_number}-{thread}"


def run(work, rows, concurrency=1, **table):
    """Each thread's workflow has a share of the rows. A queue would make a workflow of every row, which is slower."""
    read, run_number = list(read_rows(rows, **table)), next(_RUNS)

    def run_share(thread):
        with SetWorkflowID(workflow_id(run_number, thread)):
            return share(work, read[thread::concurrency])

    return sum(on_threads(run_share, range(concurrency), concurrency))


def recover(work, rows):
    """Launching has already taken up the unfinished workflow."""
    DBOS.retrieve_workflow(workflow_id(0, 0)).get_result(polling_interval_sec=0.1)


@contextmanager
def launched():
    database = {"system_database_url": os.environ["POSTGRES_URL"], "sys_db_pool_size": MOST_THREADS + 8}
    # By default DBOS pings before each statement, which would double its round trips.
    database["db_engine_kwargs"] = {"pool_pre_ping": False}
    DBOS(config={"name": "benchmark", "enable_otlp": False, **database})
    DBOS.launch()
    try:
        yield
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    with launched():
        main(measure=partial(measure, run), start=run, recover=recover)
