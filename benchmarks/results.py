"""What `collect=True` costs a loop, and the memory in which a million values are collected and read back."""

from benchmarks.findings import Line, Target, by_turns, ratios, spread


def collecting(arena, size):
    for title, work, rows, options in (
        ("a mailing, 16 threads", "mail", size.emails, {"concurrency": 16}),
        ("rows without effects", "nothing", size.plain, {}),
        ("rows without effects, turns by time", "nothing", 5 * size.plain, {"page_size": None}),
    ):

        def speed(collect, work=work, rows=rows, options=options):
            return arena.measure("ours", work, rows, collect=collect, **options)["speed"]

        speeds = by_turns(size.rounds, {"with": True, "without": False}, speed)
        shares = ratios(speeds["with"], speeds["without"])
        yield from _noted(Target(title, "speed with `collect=True` against without", shares, low=0.9))


def million(arena, size):
    """With turns that end by time, which is when a turn holds the most."""
    rows = 10 * size.long
    found = arena.measure("ours", "nothing", rows, collect=True, read_back=True, page_size=None, delayed=False)
    if found["result"] != rows:
        raise SystemExit(f"{found['result']} of {rows:,} values were read back.")
    yield from _noted(
        Target(f"{rows:,} rows, collected and read back", "peak memory, MB", [found["peak"] / 1e6], high=100)
    )


def _noted(target):
    yield target
    yield Line(
        "Collecting results", {"work": target.work, "measure": target.measure, "measured": spread(target.values)}
    )
