"""What limits cost a run on 16 threads, and whether a long plan needs more memory than a short one."""

from statistics import median

from benchmarks.findings import Line, Target, by_turns, figure, ratios, spread

_THREADS = 16
# Each title's work, and its rows.
_WORKLOADS = {"a mailing, 16 threads": ("mail", 1_000), "billing, 16 threads": ("bill", 320)}
_NONE = "none"
# A difference of 2% is within one round's noise, so these take more rounds than the other workloads.
_MORE_ROUNDS = 2
_CENTS_A_ROW = 1_234
# A planned bill reads DynamoDB several times, and a planned email not at all. So billing plans one row in this many.
_PLANS = {"a mailing": ("mail", 1), "billing": ("bill", 100)}


def _sides(rows):
    """Every limit at once, each with room for twice the run."""
    amounts = {"rows": 2 * rows, "emails": 2 * rows, "money": {"usd": 2 * rows * _CENTS_A_ROW}}
    every = amounts | {"money_per_row": {"usd": 2 * _CENTS_A_ROW}, "growth": 3}
    return {_NONE: None, "all, for a firing": every, 'all, `per="day"`': every | {"per": "day"}}


def limited(arena, size):
    for title, (work, rows) in _WORKLOADS.items():
        yield from _limited(arena, title, work, round(rows * size.share_of_rows), size.rounds * _MORE_ROUNDS)


def _limited(arena, title, work, rows, rounds):
    def measure(limits):
        return arena.measure("ours", work, rows, concurrency=_THREADS, limits=limits)

    samples = by_turns(rounds, _sides(rows), measure)
    for who, its in samples.items():
        shares = ratios([one["speed"] for one in its], [one["speed"] for one in samples[_NONE]])
        cells = {
            "": title,
            "limits": who,
            "rows a second": figure(median(one["speed"] for one in its)),
            "against none": "" if who == _NONE else spread(shares),
            "CPU a row, ms": figure(median(one["cpu_per_row"] for one in its) * 1000),
            "calls to DynamoDB a row": figure(median(_calls(one) for one in its) / rows),
        }
        yield Line("What limits cost", cells)
        if who != _NONE:
            yield Target(f"{title}, limits: {who}", "speed against no limits", shares, low=0.98)


def _calls(sample):
    return sum(sample["billed"]["dynamodb"]["requests"].values())


def long_plan(arena, size):
    for title, (work, one_in) in _PLANS.items():
        rows = size.plan // one_in
        short, long = (_planned(arena, work, n) for n in (rows // 10, rows))
        growth = long["peak"] / short["peak"]
        yield Target(
            f"a plan of {title}, {rows:,} rows", "peak memory, against a tenth of the rows", [growth], high=1.1
        )
        cells = {
            "": title,
            "rows": f"{rows:,}",
            "peak memory, MB": figure(long["peak"] / 1e6),
            "against a tenth of the rows": figure(growth),
            "CPU a row, ms": figure(long["cpu"] / rows * 1000),
        }
        yield Line("A long plan", cells)


def _planned(arena, work, rows):
    """One plan in a new process. It counts only if its totals are right, and nothing was sent, charged or written."""
    # With no page size a turn holds the most rows, and so shows whatever is kept for each.
    found = arena.run("ours", "plan", arena.home(), work=work, rows=rows, page_size=None)
    servers = arena.report()
    made = servers["sesv2"]["emailed"], servers["stripe"]["made"], servers["dynamodb"]["written"]
    spent = {"emails": rows} if work == "mail" else {"money": {"usd": rows * _CENTS_A_ROW}}
    if any(made) or {name: n for name, n in found["totals"].items() if n} != {"rows": rows} | spent:
        raise SystemExit(f"A plan of {rows:,} rows of {work} made {made}, and totalled {found['totals']}.")
    return found
