"""The comparison raises no false alarm, and its excuse for a doubt hides nothing else."""

from collections import Counter
from dataclasses import replace

import pytest

from .faults import Fault
from .jobs import LOOP_WIDTHS, Job, draw_job, order
from .outcomes import Fact, Outcome, differences
from .running import play

REMIND = Job(
    orders=[order(0), order(1, email="no address"), order(2)],
    body=[
        'sdk.send_email("shop", to=row["email"], subject="News", body="Hello.")',
        'sdk.update("orders", row["uid"], {"reminded": True})',
        'ctx.job.count("reminded", row["weight"])',
    ],
    page_size=2,
)
FAULTS = ("kill_before:email:1", "kill_after:write:2", "lose_answer:email:2", "hold:email:2", "pause:write:1")
MODES = [(loop, width) for loop, widths in LOOP_WIDTHS.items() for width in widths]
ANA, BO = Fact("emails", "ana", "email"), Fact("emails", "bo", "email")


def test_a_seed_always_draws_the_same_job_and_it_compiles():
    for seed in range(200):
        job = draw_job(seed)
        assert job == draw_job(seed)
        compile(job.source("single"), f"seed {seed}", "exec")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_two_unbroken_runs_show_no_difference(seed):
    job = draw_job(seed)
    assert differences(play(job, "single").outcome, play(job, "single").outcome) == []


@pytest.mark.slow
@pytest.mark.parametrize(("loop", "width"), MODES)
def test_a_job_that_sends_and_then_updates_shows_no_difference(loop, width):
    job = replace(REMIND, loop=loop)
    unbroken = play(job, "single").outcome
    for fault in map(Fault.parse, FAULTS):
        played = play(job, width, (fault,))
        assert played.hits[0], fault
        most_doubts = fault.most_doubts(4 if width == "threads" else 1)
        assert differences(unbroken, played.outcome, most_doubts=most_doubts) == [], fault


@pytest.mark.parametrize(
    ("sent", "lines"),
    [
        ([BO], []),
        ([ANA], ["emails: bo: email: 0 times, not 1"]),
        ([ANA, ANA, BO], ["emails: ana: email: 2 times, not 1"]),
    ],
)
def test_a_doubt_excuses_only_what_its_own_row_left_undone(sent, lines):
    assert differences(Outcome(set(), Counter([ANA, BO])), Outcome({"ana"}, Counter(sent)), most_doubts=1) == lines


def test_a_doubt_that_no_fault_explains_is_a_difference():
    assert differences(Outcome(set()), Outcome({"ana"})) == ["doubts: ['ana'] are in doubt, and these faults explain 0"]
