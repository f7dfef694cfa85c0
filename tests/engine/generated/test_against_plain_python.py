"""A run ends as one plain call of its handler would, whatever its page size, width and faults, listed doubts aside.

After that, a retry repeats no act, and the next night repeats no call of an unfinished row. `reports.py` says how to
run other seeds.
"""

import os
import random
from collections import Counter
from collections.abc import Iterator

import pytest

from .comparing import check_aftermath, check_run
from .faults import draw_delays, draw_plan, every_plan, targets_of
from .jobs import Job, draw_job
from .oracle import Oracle
from .reports import check_seed, seeds
from .running import Case, deployed

PAGE_SIZES = (1, 2, 1_000)
# Any other code from the oracle means that the drawn handler has a mistake in it.
DRAWN_FAILURES = {"CONDITION_FAILED", "EMAIL_BAD_ADDRESS", "card_declined", "NOT_MADE", "Rejected", "ValueError"}


def cases(seed: int, job: Job, oracle: Oracle, store: str) -> Iterator[Case]:
    draw = random.Random(f"cases {seed}")
    widths = draw.sample(job.widths * (3 // len(job.widths)), 3)
    for page_size, width in zip(PAGE_SIZES, widths, strict=True):
        if os.environ.get("GENERATED_FAULTS") == "all":
            with deployed(job, Case(page_size, width), store) as operator:
                operator.fire()
                calls = Counter(target for call in operator.stack.calls for target in targets_of(call))
            yield from (Case(page_size, width, plan) for plan in every_plan(calls))
        else:
            plan = draw_plan(oracle.calls, draw, draw.choice((0, 0, 1, 1, 2, 2, 3)))
            delays = draw_delays(oracle.calls, draw, draw.choice((0, 1) if plan else (0, 2, 3, 4)))
            yield Case(page_size, width, plan + delays)


@pytest.mark.parametrize(("seed", "store"), seeds(quick=range(8), slow=[*range(8, 24), 68, 100, 200]))
def test_a_run_ends_as_one_call_of_its_handler(seed, store, request):
    job = draw_job(seed)
    oracle = Oracle(job)
    assert {code for _, code in oracle.outcome.failures} <= DRAWN_FAILURES, str(job)

    def check(job, case, operator, tallies):
        run = operator.fire()
        lines = check_run(job, case, operator, tallies, run)
        # A retry and a second night cost as much as the run, so only one of a seed's runs goes on to them.
        if lines or not run.failed or case.page_size != (1_000, 2, 1_000, 1, 1_000)[seed % 5]:
            return lines
        draw = random.Random(f"mending {seed}")
        uids = sorted({failure.uid for failure in run.failures})
        return check_aftermath(job, operator, tallies, run, [uid for uid in uids if draw.random() < 0.6])

    check_seed(request, seed, job, cases(seed, job, oracle, store), check)
