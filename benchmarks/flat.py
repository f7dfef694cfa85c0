"""Whether the end of a long run costs what its beginning did."""

from statistics import median

from benchmarks.findings import Target, noted, ratios

_PARTS = 2


def long(arena, size):
    yield from _flat(arena, "nothing", size.long, f"{size.long:,} rows")


def failing(arena, size):
    work = f"{size.failing:,} rows that all fail"
    found = yield from _flat(arena, "fail", size.failing, work)
    if found["listed"] != size.failing:
        raise SystemExit(f"Only {found['listed']:,} of {work} can be listed.")


def _flat(arena, work, rows, title):
    # Without latency, which is the same for every turn and would only hide growth.
    found = arena.measure("ours", work, rows, delayed=False, gauged=True)
    first, last = _tenths([turn for turn in found["turns"] if "bare_read" in turn], of=len(found["turns"]))
    peaks = [part[-1]["peak"] / 1e6 for part in (first, last)]
    for measure, values in (
        ("a turn's time", ratios(_times(last), _times(first))),
        ("peak memory", [peaks[1] / peaks[0]]),
    ):
        yield from noted(Target(title, f"{measure}, last tenth against first", values, high=1.1))
    yield from noted(Target(title, "peak memory, MB", [peaks[1]], high=100))
    return found


def _tenths(values, *, of):
    return values[: of // 10], values[-(of // 10) :]


def _times(turns):
    """The median turn in each half of them, counted in bare reads, so that a busy minute is not taken for growth."""
    times = [turn["wall"] / turn["bare_read"] for turn in turns]
    return [median(times[len(times) * n // _PARTS : len(times) * (n + 1) // _PARTS]) for n in range(_PARTS)]
