"""What a template costs a mailing: the sample's receipt, rendered for each row, against the same email ready made."""

from statistics import median

from benchmarks.findings import Line, Target, by_turns, figure, ratios, spread

READY, RENDERED = "a receipt, ready made", "rendered for each row, in three languages"
_WORK = {READY: "mail_ready", RENDERED: "mail_rendered"}
_THREADS = 16


def templates(arena, size):
    rows = round(1_000 * size.share_of_rows)
    samples = by_turns(size.rounds, _WORK, lambda work: arena.measure("ours", work, rows, concurrency=_THREADS))
    speeds = {who: [one["speed"] for one in its] for who, its in samples.items()}
    against = ratios(speeds[RENDERED], speeds[READY])
    for who, its in samples.items():
        cells = {
            "": who,
            "rows a second": figure(median(speeds[who])),
            "against ready made": spread(against) if who == RENDERED else "",
            "CPU a row, ms": figure(median(one["cpu_per_row"] for one in its) * 1000),
        }
        yield Line(f"An email template, on {_THREADS} threads", cells)
    yield Target(f"a template, {_THREADS} threads", "speed against a ready-made email", against, low=0.95)
