"""Tables in PostgreSQL: an update of each row against other ways to do the same, and the two ends of a long table."""

from statistics import median

from benchmarks.findings import Line, Target, by_turns, figure, ratios, spread

BARE, DBOS = "a bare psycopg loop", "DBOS's transactions"
OURS = {
    "`each` and `update`": {"source": "each", "work": "assign"},
    "`each` and `Add`": {"source": "each", "work": "add"},
    "`sql_rows` and `write_sql` of a statement": {"source": "sql_rows", "work": "statement"},
    "`sql_rows` and `write_sql` of a function": {"source": "sql_rows", "work": "function"},
}
# Each name's module in `contenders`, and its own options.
SIDES = {
    BARE: ("bare_sql", {"work": "add"}),
    "DBOS's steps, which a crash can repeat": ("dbos_transactions", {"work": "step"}),
    DBOS: ("dbos_transactions", {"work": "transaction"}),
    **{who: ("ours_sql", options) for who, options in OURS.items()},
}
# The rows for each number of threads.
_ROWS = {1: 100, 16: 1_000}
_SOURCES = ("each", "sql_rows")


def sql_updates(arena, size):
    for threads, rows in _ROWS.items():
        rounds = size.serial_rounds if threads == 1 else size.rounds
        yield from _updates(arena, threads, round(rows * size.share_of_rows), rounds)


def _updates(arena, threads, rows, rounds):
    def measure(side):
        contender, options = side
        return arena.measure(contender, rows=rows, concurrency=threads, **options)

    samples = by_turns(rounds, SIDES, measure)
    speeds = {who: [one["speed"] for one in its] for who, its in samples.items()}
    for who, its in samples.items():
        against = ratios(speeds[who], speeds[DBOS])
        cells = {
            "": who,
            "threads": threads,
            "rows a second": figure(median(speeds[who])),
            "against DBOS's transactions": spread(against) if who != DBOS else "",
            "against the bare loop": spread(ratios(speeds[who], speeds[BARE])) if who != BARE else "",
            "CPU a row, ms": figure(median(one["cpu_per_row"] for one in its) * 1000),
        }
        for service, title in (("postgres", "round trips a row to PostgreSQL"), ("dynamodb", "to DynamoDB")):
            cells[title] = figure(median(one["trips"][service] for one in its) / rows)
        yield Line("PostgreSQL: an update of each row", cells)
        if who in OURS:
            work = who if threads == 1 else f"{who}, {threads} threads"
            yield Target(work, "speed against DBOS", against, low=1)
            yield Target(work, "speed against DBOS, the aim", against, low=2)


def sql_long(arena, size):
    pairs = arena.run("ours_sql", "first_and_last", arena.home(), rows=size.sql_long, sources=_SOURCES)
    for source in _SOURCES:
        seconds = arena.run("ours_sql", "first_row", arena.home(), source=source)
        growth = [last / first for first, last in pairs[source]]
        work = f"`{source}` on {size.sql_long:,} rows"
        yield Target(work, "seconds to the first row", [seconds], high=1)
        yield Target(work, "a turn's time, at the end against the start", growth, high=1.1)
        cells = {
            "": f"`{source}`",
            "seconds to the first row": figure(seconds),
            "a turn at the start, ms": figure(median(first for first, _ in pairs[source]) * 1000),
            "a turn at the end, against that": spread(growth),
        }
        yield Line(f"PostgreSQL: a table of {size.sql_long:,} rows", cells)
