"""A handler that is not deterministic, on data that others change, makes no act twice and drops none in silence.

`reports.py` says how to run other seeds.
"""

import random
from collections import Counter

import pytest

from eachturn.testing import Record

from .erratic import draw_erratic
from .faults import KINDS, draw_delays, draw_plan
from .jobs import OUTSIDE
from .outcomes import Outcome, repeats
from .reports import check_seed, seeds
from .running import Case, Operator

CALLS = {"write": 5, "read": 4, "email": 3, "http": 2, "once": 3, "stripe": 2}
"""About how many calls of each kind a drawn handler makes."""


def dropped(wanted: set[str], outcome: Outcome, warnings: list[str], taken_out: set[str]) -> dict[str, str | None]:
    """For each wanted mark whose act was not made, how the run said so. `None` if it did not."""

    def told_by(mark: str) -> str | None:
        step, uid, _ = mark.split("/")
        if outcome.status not in ("completed", "partial"):
            return "a stop"
        if any(row == f"{step}/{uid}" for row, _ in outcome.failures):
            return "a failure"
        if any(uid == OUTSIDE or uid in warning for warning in warnings):
            return "a warning"
        return "leaving the filter" if uid in taken_out else None

    return {mark: told_by(mark) for mark in sorted(wanted - {mark for _, mark in outcome.times_made()})}


def check_drops(certain: list[str], operator: Operator, run: Record, tallies: Counter[str]) -> list[str]:
    outcome, returned = operator.outcome(run), operator.vendor.returned
    warnings = list(map(str, run.warnings))
    # A row that another writer took out need not act. But an act that it was told it had made is still wanted.
    drops = dropped(set(certain) - returned, outcome, warnings, operator.taken_out)
    drops |= dropped(returned, outcome, warnings, set())
    tallies.update(f"acts: {kind}" for kind, _ in outcome.times_made().elements())
    tallies.update(f"acts left out, after {how}" for how in drops.values() if how)
    tallies.update(f"rows failed with {code}" for _, code in outcome.failures)
    return [*repeats(outcome), *(f"drop: {mark} was not made" for mark, how in drops.items() if how is None)]


@pytest.mark.parametrize(("seed", "store"), seeds(quick=range(4), slow=range(4, 14)))
def test_no_act_is_made_twice_or_dropped_in_silence(seed, store, request):
    drawn = draw_erratic(seed)
    draw = random.Random(f"erratic cases {seed}")
    cases = [
        Case(
            draw.choice(page_sizes),
            draw.choice(drawn.job.widths),
            draw_plan(CALLS, draw, draw.randint(2, 3), KINDS)
            + draw_plan(CALLS, draw, 1, {"meddle": 1})
            + draw_delays(CALLS, draw, 1),
        )
        for page_sizes in ((1, 2), (2, 1_000))
    ]

    def check(job, case, operator, tallies):
        run = operator.fire()
        lines = check_drops(drawn.certain, operator, run, tallies)
        if lines or run.status != "partial":
            return lines
        for failure in run.failures:
            operator.mend(failure.uid)
        retry = operator.retry(run)
        tallies.update(["retries", *(f"retries: rows failed with {failure.code}" for failure in retry.failures)])
        return [f"retry: {line}" for line in repeats(operator.outcome(retry))]

    check_seed(request, seed, drawn.job, cases, check)


def test_a_drop_is_excused_only_by_word_of_its_own_row():
    wanted = {"loop_1/ana/1", "loop_1/bo/1", "loop_1/cy/1", "loop_2/ana/2", "outside/outside/3"}
    outcome = Outcome(status="partial", failures=[("loop_1/ana", "ROW_DIVERGED")])
    assert dropped(wanted, outcome, [], {"bo"}) == {
        "loop_1/ana/1": "a failure",
        "loop_1/bo/1": "leaving the filter",
        "loop_1/cy/1": None,
        "loop_2/ana/2": None,
        "outside/outside/3": None,
    }
