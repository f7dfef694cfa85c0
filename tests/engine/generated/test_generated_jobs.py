"""Whatever kills, lost answers, holds and pauses a run meets, it ends as an unbroken one does, listed doubts aside.

GENERATED_SEEDS=0-199    run these seeds (or one, or `3,8-12`) in place of the usual ones
GENERATED_FAULTS=20      how many runs under faults for each seed, or `all` for each fault at each call
GENERATED_CASE='lanes kill_after:write:2 pause:email:1'    run only this width, under these faults
"""

import os
import random
from collections.abc import Iterator

import pytest

from .faults import Fault, Plan, every_plan, sample_plans
from .jobs import Job, draw_job
from .outcomes import RUN, Fact, differences
from .running import Played, play

QUICK_SEEDS = (0, 2)
SLOW_SEEDS = (1, *range(3, 10))
FAULTS = os.environ.get("GENERATED_FAULTS", "6")
SHOWN_CASES, SHOWN_LINES = 6, 12
# Any other code in an unbroken run means that the drawn function has a mistake in it.
DRAWN_FAILURES = {"CONDITION_FAILED", "EMAIL_BAD_ADDRESS", "card_declined", "NOT_MADE", "ValueError", "RuntimeError"}


def seeds() -> list:
    chosen = os.environ.get("GENERATED_SEEDS")
    if not chosen:
        return [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]
    spans = [part.split("-") for part in chosen.split(",")]
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]


def rerun(seed: int, width: str, plan: Plan) -> str:
    case = " ".join([width, *map(str, plan)])
    return f"GENERATED_SEEDS={seed} GENERATED_CASE='{case}' pytest tests/engine/generated/test_generated_jobs.py"


def play_case(seed: int, job: Job, width: str, plan: Plan = ()) -> Played:
    try:
        return play(job, width, plan)
    except Exception as error:
        error.add_note(f"{describe_job(job, width)}\n\n{rerun(seed, width, plan)}")
        raise


def cases(seed: int, job: Job, unbroken: Played) -> Iterator[tuple[str, Plan, Played]]:
    if case := os.environ.get("GENERATED_CASE"):
        width, *faults = case.split()
        plan = tuple(map(Fault.parse, faults))
        yield width, plan, play_case(seed, job, width, plan)
        return
    for width in job.widths:
        clean = unbroken if width == "single" else play_case(seed, job, width)
        yield width, (), clean
        if FAULTS == "all":
            plans = every_plan(clean.calls)
        else:
            plans = sample_plans(clean.calls, random.Random(f"{seed} {width}"), -(-int(FAULTS) // len(job.widths)))
        for plan in plans:
            yield width, plan, play_case(seed, job, width, plan)


def describe_case(seed: int, width: str, plan: Plan, played: Played, lines: list[str]) -> str:
    struck = [
        f"{fault} struck {hits[0].operation} {list(hits[0].tables)} for row {hits[0].uid}"
        for fault, hits in zip(plan, played.hits, strict=True)
        if hits
    ]
    doubts = [f"excused, as in doubt: {sorted(played.outcome.in_doubt)}"] if played.outcome.in_doubt else []
    more = [f"and {len(lines) - SHOWN_LINES} more"] if len(lines) > SHOWN_LINES else []
    return "\n  ".join(
        [rerun(seed, width, plan), *(f"({note})" for note in struck + doubts), *lines[:SHOWN_LINES], *more]
    )


def describe_job(job: Job, width: str) -> str:
    tables = [f"# {table}: {row}" for table, rows in job.tables.items() for row in rows]
    return "\n".join([*tables, f"# orders are {'queried by status' if job.indexed else 'scanned'}", job.source(width)])


@pytest.mark.parametrize("seed", seeds())
def test_a_broken_run_ends_as_an_unbroken_one(seed, record_property):
    job = draw_job(seed)
    unbroken = play_case(seed, job, "single")
    expected, source = unbroken.outcome, describe_job(job, "single")
    assert expected.values[Fact("status", RUN, "status")] == "finished", source
    assert expected.values[Fact("totals", RUN, "done + failed")] == len(job.open_orders), source
    assert set(expected.failures.values()) <= DRAWN_FAILURES, source

    failed = []
    for width, plan, played in cases(seed, job, unbroken):
        struck = [fault for fault, hits in zip(plan, played.hits, strict=True) if hits]
        most_doubts = sum(fault.most_doubts(4 if width == "threads" else 1) for fault in struck)
        lines = differences(expected, played.outcome, most_doubts=most_doubts)
        topics = sorted({line.partition(":")[0] for line in lines})
        record_property("case", f"{job.loop} {width} [{' '.join(map(str, struck))}] {' '.join(topics)}")
        if lines:
            failed.append((width, describe_case(seed, width, plan, played, lines)))
    if failed:
        heading = f"Seed {seed}: {len(failed)} runs ended unlike the unbroken one."
        reports = [report for _, report in failed[:SHOWN_CASES]]
        pytest.fail("\n\n".join([heading, describe_job(job, failed[0][0]), *reports]), pytrace=False)
