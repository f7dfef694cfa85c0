"""Chooses the seeds and cases of a property, and reports what they showed.

GENERATED_SEEDS=0-499    run these seeds (or one, or `3,8-12`) in place of the usual ones, and print the tallies
GENERATED_STORE=postgres    run the chosen seeds on tables in PostgreSQL
GENERATED_CASE='2 lanes kill_after:write:2 pause:email:1'    run only this page size and width, under these faults
GENERATED_FAULTS=all     with the first property, try each single fault at each call
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable

import pytest

from .jobs import Job
from .running import Case, Operator, deployed

CHOSEN_SEEDS = os.environ.get("GENERATED_SEEDS")
SHOWN_CASES, SHOWN_LINES = 4, 12

Check = Callable[[Job, Case, Operator, Counter[str]], list[str]]
"""Runs a deployed job, adds to the tallies, and returns a line for each thing that is wrong."""


def seeds(quick: Iterable[int], slow: Iterable[int]) -> list:
    """Each seed with its kind of store. The quick ones run on both kinds."""

    def on(store: str, seeds: Iterable[int], *marks: pytest.MarkDecorator) -> list:
        marks += (pytest.mark.postgres,) * (store == "postgres")
        return [pytest.param(seed, store, marks=marks) for seed in seeds]

    if not CHOSEN_SEEDS:
        return [*on("dynamodb", quick), *on("dynamodb", slow, pytest.mark.slow), *on("postgres", quick)]
    spans = [part.split("-") for part in CHOSEN_SEEDS.split(",")]
    chosen = [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]
    return on(os.environ.get("GENERATED_STORE", "dynamodb"), chosen)


def check_seed(request: pytest.FixtureRequest, seed: int, job: Job, cases: Iterable[Case], check: Check) -> None:
    """Fails with the job's source and, for each case that went wrong, the command that repeats it."""
    tallies: Counter[str] = request.getfixturevalue("tallies")
    chosen = os.environ.get("GENERATED_CASE")
    store, reports = request.getfixturevalue("store"), []
    for case in [Case.parse(chosen)] if chosen else cases:
        command = f"GENERATED_SEEDS={seed} GENERATED_STORE={store} GENERATED_CASE='{case}' "
        command += f"pytest {request.node.nodeid.partition('::')[0]}"
        try:
            with deployed(job, case, store) as operator:
                lines = check(job, case, operator, tallies)
        except Exception as error:
            error.add_note(f"{job}\n\n{command}")
            raise
        tallies.update(["runs", f"runs: {case.width}", f"runs: pages of {case.page_size}"])
        tallies.update(f"faults that struck: {fault.kind}" for fault in operator.struck)
        tallies.update({f"stops: {code}": times for code, times in operator.stops.items()})
        if lines:
            tallies["runs: WRONG"] += 1
            struck = [
                f"({fault} struck {hits[0].operation} {list(hits[0].tables)} for row {hits[0].uid})"
                for fault, hits in zip(case.plan, operator.hits, strict=True)
                if hits
            ]
            more = [f"and {len(lines) - SHOWN_LINES} more"] if len(lines) > SHOWN_LINES else []
            reports.append("\n  ".join([command, *struck, *lines[:SHOWN_LINES], *more]))
    tallies["seeds"] += 1
    if reports:
        tallies["seeds: WRONG"] += 1
        heading = f"Seed {seed}: {len(reports)} runs went wrong."
        pytest.fail("\n\n".join([heading, str(job), *reports[:SHOWN_CASES]]), pytrace=False)
