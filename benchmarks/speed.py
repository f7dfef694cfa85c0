"""Rows a second on real work, each against other ways to do the same."""

from dataclasses import dataclass, field
from statistics import median

from benchmarks.findings import Line, Speed, Target, by_turns, figure, noted, ratios, spread

OURS, BY_TIME, BARE = "eachturn", "eachturn, `page_size=None`", "a bare boto3 loop"
POWERTOOLS, DBOS, AT_MOST_ONCE = "Powertools idempotency", "DBOS", "durable SDK, at most once"
# Each name's module in `contenders`, and its own options.
SIDES = {
    BARE: ("bare", {}),
    OURS: ("ours", {}),
    BY_TIME: ("ours", {"page_size": None}),
    POWERTOOLS: ("powertools", {}),
    DBOS: ("dbos_workflow", {}),
    "durable SDK": ("durable", {}),
    AT_MOST_ONCE: ("durable", {"at_most_once": True}),
}
PEERS = tuple(who for who in SIDES if who not in (BARE, OURS, BY_TIME))


@dataclass(frozen=True)
class Workload:
    """`targets` gives the ways in which eachturn is run, each with the share of the bare loop's speed to reach."""

    title: str
    work: str
    rows: int
    targets: dict
    threads: int = 1
    row_bytes: int = 300
    # How many times as fast as a peer eachturn must be, where being level is not enough.
    leads: dict = field(default_factory=dict)

    def measure(self, arena, who, rows, **more):
        contender, options = SIDES[who]
        shape = {"concurrency": self.threads, "row_bytes": self.row_bytes}
        return arena.measure(contender, self.work, rows, **shape, **options, **more)

    def added_ms(self, speed, bare_speed):
        """How much longer a thread takes over a row than in the bare loop."""
        return 1000 * self.threads * (1 / speed - 1 / bare_speed)

    def __call__(self, arena, size):
        rows = max(3, round(self.rows * size.share_of_rows))
        # On many threads the peers are slow, and have less to start and to end, so they are given fewer rows.
        peer_rows = rows if self.threads == 1 else max(1, rows * 2 // 5 // self.threads) * self.threads
        sides = {who: (who, rows) for who in (BARE, *self.targets)} | {who: (who, peer_rows) for who in size.peers}
        rounds = size.serial_rounds if self.threads == 1 else size.rounds
        samples = by_turns(rounds, sides, lambda side: self.measure(arena, *side))
        speeds = {who: [one["speed"] for one in its] for who, its in samples.items()}
        added = {who: list(map(self.added_ms, its, speeds[BARE])) for who, its in speeds.items()}
        for who, its in samples.items():
            cpu = [one["cpu_per_row"] for one in its]
            yield Speed(self.title, who, speeds[who], cpu, None if who == BARE else added[who])
        for who, low in self.targets.items():
            title = self.title + who.removeprefix(OURS)
            stores = [one["servers"]["dynamodb"] for one in samples[who]]
            throttles, shares = sum(one["throttles"] for one in stores), ratios(speeds[who], speeds[BARE])
            cells = {"": title, "speed against the bare loop": spread(shares)}
            yield Target(title, "speed against the bare loop", shares, low=low)
            yield Target(title, "throttled writes", [throttles], high=0)
            for peer in size.peers:
                against = ratios(speeds[who], speeds[peer])
                cells[peer] = figure(median(against))
                yield Target(title, f"speed against {peer}", against, low=self.leads.get(peer, 1))
            if AT_MOST_ONCE in added:
                half = round(median(added[AT_MOST_ONCE]) / 2, 1)
                yield Target(title, "added ms, against half of the at-most-once peer's", added[who], high=half)
            cells["throttled writes"] = throttles
            cells["busiest key, units a second"] = max(one["busiest"] for one in stores)
            yield Line("eachturn's speed as a multiple of the others'", cells)


_BOTH = {OURS: 0.68, BY_TIME: 0.78}
WORKLOADS = {
    "mailing": Workload("a mailing", "mail", 100, {OURS: 0.85}),
    "posting": Workload("an HTTP post", "post", 100, {OURS: 0.85}),
    "updating": Workload("send and update", "mail_and_update", 100, {OURS: 0.78}),
    "billing": Workload("billing", "bill", 15, {OURS: 0.92}),
    "threads": Workload("a mailing, 16 threads", "mail", 1_000, _BOTH, threads=16),
    "large": Workload("a mailing, 16 threads, rows of 4 KB", "mail", 1_000, _BOTH, threads=16, row_bytes=4_096),
    "wide": Workload(
        "a mailing, 64 threads", "mail", 1_600, {BY_TIME: 0.62}, threads=64, leads={POWERTOOLS: 2, DBOS: 2}
    ),
    "backfill": Workload("update only, 16 threads", "update", 1_000, {OURS: 0.55}, threads=16),
}


def plain(arena, size):
    """Rows without effects."""

    def measure(side):
        contender, options = side
        return arena.measure(contender, "nothing", size.plain, **options)["speed"]

    speeds = by_turns(size.serial_rounds, {who: SIDES[who] for who in (BARE, OURS, BY_TIME)}, measure)
    for who in (OURS, BY_TIME):
        title = "rows without effects" + who.removeprefix(OURS)
        yield from noted(Target(title, "speed against the bare scan", ratios(speeds[who], speeds[BARE]), low=0.5))


def lanes(arena, size):
    """Each lane has as many rows as the one alone, so that its start and its end count for as much."""
    alone = arena.measure("ours", "wait", size.waits)["speed"]
    together = arena.measure("ours", "wait", size.lanes * size.waits, lanes=size.lanes, workers=size.lanes)["speed"]
    title, share = f"rows that wait 100 ms, {size.lanes} lanes", together / alone / size.lanes
    yield from noted(Target(title, "speed against that many times one lane's", [share], low=0.85))
