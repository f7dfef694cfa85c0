"""The comparison can fail: it sees a wrong run, and a doubt hides nothing that does not follow from it."""

import ast
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from .comparing import check_aftermath, check_run
from .erratic import draw_erratic
from .jobs import Job, draw_job, row
from .oracle import Oracle
from .outcomes import Effect, Outcome, differences, repeats
from .running import Case, deployed

BILL = Job(
    orders=[row("ana"), row("bo", email="no address"), row("cy")],
    source="""\
def handler(data, ctx):
    sdk, seen = ctx.sdk, []

    def loop_1(row):
        at = f"loop_1/{row['uid']}"
        seen.append(row)
        post(sdk, row, "chat", f"{at}/1", "payout")
        email(sdk, row, f"{at}/2", "paid", "Receipt")
        sdk.update("orders", row["uid"], DONE)
        ctx.job.count("paid", row["weight"])

    result = ctx.job.each("orders", OPEN, loop_1, **EACH)
    return totals(result)
""",
)


def changed(old, new):
    assert old in BILL.source
    return replace(BILL, source=BILL.source.replace(old, new))


def compare(job, case, oracles_job=None):
    with deployed(job, Case.parse(case)) as operator:
        return check_run(oracles_job or job, Case.parse(case), operator, Counter(), operator.fire())


def test_a_seed_always_draws_the_same_job_and_plain_python_can_run_it():
    for seed in range(100):
        assert draw_job(seed) == draw_job(seed)
        assert Oracle(draw_job(seed)).outcome.status in ("completed", "partial")
        assert draw_erratic(seed) == draw_erratic(seed)
        compile(draw_erratic(seed).job.source, f"seed {seed}", "exec")


def test_the_oracle_imports_nothing_from_the_engine():
    for name in ("oracle", "outcomes", "jobs", "statements"):
        tree = ast.parse(Path(__file__).with_name(f"{name}.py").read_text())
        imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        assert not [line for line in imports if "eachturn" in line or "running" in line]


def test_a_python_variable_that_the_rows_fill_is_a_difference_on_small_pages():
    job = changed("totals(result)", "len(seen) == 3")
    assert compare(job, "1000 single") == []
    assert compare(job, "2 single") == ["result: False: 1 times, not 0", "result: True: 0 times, not 1"]


def test_a_doubt_excuses_only_what_follows_it_in_its_own_row():
    case = "1000 single lose_answer:email:1"
    assert compare(BILL, case) == []
    assert compare(changed("post(", 'row["uid"] == "ana" or post('), case, oracles_job=BILL) != []


def test_a_call_that_the_next_night_repeats_is_seen():
    job = changed('post(sdk, row, "chat", f"{at}/1", "payout")', 'vendor.text(f"{at}/1", "payout", None)')
    with deployed(job, Case(1_000)) as operator:
        assert check_aftermath(job, operator, Counter(), operator.fire(), mended=[]) == [
            "retry: repeat: text loop_1/bo/1 was made 2 times",
            "second night: text loop_1/bo/1 was made again for an unfinished row",
        ]


@pytest.mark.parametrize(
    ("ids", "lines"),
    [
        (("pi_7", "pi_7"), []),
        (("pi_7", "pi_8"), ["id: loop_1/ana/1 is each of ['pi_7', 'pi_8']"]),
    ],
)
def test_an_id_may_have_any_value_but_only_one(ids, lines):
    def quoting(paid, quoted):
        payment = Effect("payment", "loop_1/ana/1", f"<loop_1/ana/1={paid}>")
        return Outcome([payment, Effect("email", "loop_1/ana/2", f"<loop_1/ana/1={quoted}>")])

    assert differences(quoting("pi_1", "pi_1"), quoting(*ids)) == lines


def test_an_add_that_was_made_twice_is_a_repeat():
    outcome = Outcome(tables={"totals": [{"uid": "shared", "loop_1/ana/1": 2, "loop_1/bo/1": 1}]})
    assert repeats(outcome) == ["repeat: add loop_1/ana/1 was made 2 times"]
