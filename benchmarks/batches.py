"""Pushing rows to an API in batches, against a bare loop that does the same."""

from statistics import median

from benchmarks.findings import Line, Target, by_turns, figure, ratios, spread
from benchmarks.servers.control import LATENCY

_BATCH, _ROWS = 500, 10_000
_SIDES = {"bare": ("bare", {}), "ours": ("ours", {"page_size": None})}


def batched(arena, size):
    # Stripe's server answers any write, and so stands for an API that takes longer over a batch than over one row.
    for api in ("api", "stripe"):
        yield from _batched(arena, api, round(_ROWS * size.share_of_rows), size.rounds)


def _batched(arena, api, rows, rounds):
    def measure(side):
        return arena.measure(side[0], "push", rows, batch_size=_BATCH, api=api, **side[1])

    samples, wait = by_turns(rounds, _SIDES, measure), f"{LATENCY[api] * 1000:.0f} ms"
    ours, bare = ([one["speed"] for one in samples[who]] for who in ("ours", "bare"))
    yield Target(f"batches of {_BATCH}, API of {wait}", "speed against the bare loop", ratios(ours, bare), low=0.85)
    calls = median(sum(one["billed"]["dynamodb"]["requests"].values()) for one in samples["ours"])
    cells = {
        "the API answers in": wait,
        "rows a second": figure(median(ours)),
        "a bare loop": figure(median(bare)),
        "against it": spread(ratios(ours, bare)),
        "CPU a row, ms": figure(median(one["cpu_per_row"] for one in samples["ours"]) * 1000),
        "calls to DynamoDB a batch": figure(calls * _BATCH / rows),
    }
    yield Line(f"Batches of {_BATCH}", cells)
