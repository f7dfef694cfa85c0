"""Each contender is killed while SES holds an email that it has accepted, and then recovers in its own way."""

import time

from benchmarks.findings import Line
from benchmarks.speed import BARE, OURS, SIDES

ROWS, KILLED_AT = 12, 8
_PATIENCE = 120


def kills(arena, size):
    for who in (BARE, OURS, *size.peers):
        contender, options = SIDES[who]
        recovery = _kill_and_recover(arena, contender, work="mail", rows=ROWS, **options)
        ledger = arena.report()["sesv2"]
        outcome = {
            "sent twice": ledger["duplicates"],
            "never sent": ROWS - ledger["emailed"],
            "reported as in doubt": recovery["in_doubt"] if recovery else 0,
        }
        yield Line(f"Killed during email {KILLED_AT} of {ROWS}", {"": who} | outcome)


def _kill_and_recover(arena, contender, **options):
    arena.reset()
    home, ses, deadline = arena.home(), arena.control("sesv2"), time.monotonic() + _PATIENCE
    ses("hang", at=KILLED_AT)
    with arena.started(contender, "start", home, **options) as (process, result):
        while not ses("report")["hanging"]:
            if process.poll() is not None:
                result()
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{contender} never sent email {KILLED_AT}, so it could not be killed in mid-send.")
            time.sleep(0.02)
        # As long as SES takes, so that a write which overlaps the send has had its time.
        time.sleep(0.05)
        process.kill()
    return arena.run(contender, "recover", home, **options)
