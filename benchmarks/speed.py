"""Rows a second, each against another way to do the same work."""

from statistics import median

from benchmarks.findings import Speed, Target, by_turns, ratios

OURS, BARE, POWERTOOLS = "eachturn", "a bare boto3 loop", "Powertools idempotency"
PEERS = {POWERTOOLS: "powertools", "DBOS": "dbos_workflow", "AWS durable execution SDK": "durable"}
MAILING, THREADED, PLAIN, WAITING = (
    "a mailing",
    "a mailing on 16 threads",
    "rows without effects",
    "rows that wait 100 ms",
)


def _race(arena, size, title, work, sides):
    """`sides` gives each name its contender, rows and options. Yields their speeds, and returns them by name."""

    def measure(side):
        contender, rows, options = side
        return arena.measure(contender, work, rows, **options)

    speeds = {}
    for who, samples in by_turns(size.rounds, sides, measure).items():
        speeds[who] = [sample["speed"] for sample in samples]
        yield Speed(title, who, sides[who][1], speeds[who], [sample["cpu_per_row"] for sample in samples])
    return speeds


def mailing(arena, size):
    contenders = {BARE: "bare", OURS: "ours", **PEERS}
    sides = {who: (contender, size.serial, {}) for who, contender in contenders.items()}
    speeds = yield from _race(arena, size, MAILING, "mail", sides)
    work = "a mailing, one thread"
    yield Target(work, "speed against the bare loop", ratios(speeds[OURS], speeds[BARE]), low=0.8)
    yield Target(work, f"speed against {POWERTOOLS}", ratios(speeds[OURS], speeds[POWERTOOLS]), low=1)


def threads(arena, size):
    wide, serial = {"concurrency": 16}, "the bare loop on one thread"
    sides = {serial: ("bare", size.serial, {}), BARE: ("bare", size.wide, wide), OURS: ("ours", size.wide, wide)}
    speeds = yield from _race(arena, size, THREADED, "mail", sides)
    yield Target("a mailing, `concurrency=16`", f"speed against {serial}", ratios(speeds[OURS], speeds[serial]), low=8)


def plain(arena, size):
    sides = {BARE: ("bare", size.plain, {}), OURS: ("ours", size.plain, {})}
    sides["eachturn, `page_size=1000`"] = ("ours", size.plain, {"page_size": 1_000})
    sides |= {who: (contender, size.peers, {}) for who, contender in PEERS.items()}
    speeds = yield from _race(arena, size, PLAIN, "nothing", sides)
    fastest = max(PEERS, key=lambda who: median(speeds[who]))
    yield Target(PLAIN, f"speed against the fastest peer, {fastest}", ratios(speeds[OURS], speeds[fastest]), low=20)


def waiting(arena, size):
    one, threaded, laned = "eachturn, one thread", "eachturn, `concurrency=16`", "eachturn, `lanes=4`"
    sides = {
        one: ("ours", size.waits, {}),
        threaded: ("ours", size.wide, {"concurrency": 16}),
        laned: ("ours", 4 * size.waits, {"lanes": 4, "workers": 4}),
    }
    speeds = yield from _race(arena, size, WAITING, "wait", sides)
    yield Target(
        f"{WAITING}, `concurrency=16`", "speed against one thread", ratios(speeds[threaded], speeds[one]), low=12
    )
    yield Target("the same rows, `lanes=4`", "speed against one lane", ratios(speeds[laned], speeds[one]), low=3.4)
