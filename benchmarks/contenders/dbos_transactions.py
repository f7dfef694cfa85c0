"""DBOS on a table in PostgreSQL: a workflow for each thread, and a transaction or a plain step for each row."""

import os
from functools import partial

from dbos import DBOS, SQLAlchemyDatasource

from benchmarks.contenders.accounts import CREDIT, ids, measure
from benchmarks.contenders.bare_sql import credit
from benchmarks.contenders.dbos_workflow import launched
from benchmarks.contenders.work import MOST_THREADS, main, on_threads

datasource = SQLAlchemyDatasource.create(os.environ["POSTGRES_URL"], engine_kwargs={"pool_size": MOST_THREADS})


# Under the default, SERIALIZABLE, the threads' transactions could conflict and be repeated.
@datasource.transaction(isolation_level="READ COMMITTED")
def transaction(thread, number):
    return datasource.sql_session().execute(CREDIT, {"id": number}).rowcount


@DBOS.step()
def step(thread, number):
    """Commits apart from DBOS's record of it, so a crash can repeat it."""
    credit(thread, number)


@DBOS.workflow()
def credit_share(work, thread, numbers):
    for number in numbers:
        {"transaction": transaction, "step": step}[work](thread, number)


def run(connection, work, concurrency):
    read = ids(connection)
    on_threads(lambda thread: credit_share(work, thread, read[thread::concurrency]), range(concurrency), concurrency)


if __name__ == "__main__":
    with launched():
        main(measure=partial(measure, run))
