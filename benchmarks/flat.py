"""Whether the end of a long run costs what its beginning did."""

from statistics import median

from benchmarks.findings import Line, Target, figure, ratios

_PARTS = 5


def million(arena, size):
    yield from _flat(arena, "nothing", size.long, f"{size.long:,} rows")


def failing(arena, size):
    work = f"{size.failing:,} rows that all fail"
    found = yield from _flat(arena, "fail", size.failing, work)
    yield Target(work, "failed rows that can be listed", [found["listed"]], size.failing, size.failing)


def _flat(arena, work, rows, title):
    # Without latency, which is the same for every turn and would only hide growth.
    found = arena.measure("ours", work, rows, delayed=False, gauged=True)
    first, last = _tenths([turn for turn in found["turns"] if "bare_read" in turn], of=len(found["turns"]))
    sizes = found["billed"]["dynamodb"]["run_sizes"]
    records = [max(part) for part in _tenths(sizes, of=len(sizes))]
    peaks = [part[-1]["peak"] / 1e6 for part in (first, last)]
    for measure, values in (
        ("a turn's time", ratios(_times(last), _times(first))),
        ("peak memory", [peaks[1] / peaks[0]]),
        ("the run record's size", [records[1] / records[0]]),
    ):
        yield Target(title, f"{measure}, last tenth against first", values, 0.9, 1.1)
    yield Target(title, "peak memory, MB", [peaks[1]], high=200)
    pairs = {
        "a turn, ms": [median(turn["wall"] for turn in part) * 1000 for part in (first, last)],
        "a bare read, ms": [median(turn["bare_read"] for turn in part) * 1000 for part in (first, last)],
        "peak memory, MB": peaks,
        "run record, bytes": records,
    }
    cells = {name: " → ".join(map(figure, pair)) for name, pair in pairs.items()}
    yield Line("From the first tenth to the last", {"work": title, "turns": f"{len(found['turns']):,}"} | cells)
    return found


def _tenths(values, *, of):
    return values[: of // 10], values[-(of // 10) :]


def _times(turns):
    """The median turn in each fifth of them, counted in bare reads, so that a busy minute is not taken for growth."""
    times = [turn["wall"] / turn["bare_read"] for turn in turns]
    return [median(times[len(times) * n // _PARTS : len(times) * (n + 1) // _PARTS]) for n in range(_PARTS)]
