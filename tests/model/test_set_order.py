"""A set that eachturn hands out iterates in one order in every process, and is otherwise an ordinary set."""

import copy
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass

import pytest

from eachturn import App, Hold, Table, job
from eachturn._model.encoding.codec import from_json, to_json
from eachturn.enumerators import sequence

NAMES = {"ana", "bo", "cy", "di", "ed", "flo", "gus", "hal"}

SCRIPT = """
from datetime import date
from eachturn._model.encoding.codec import from_json, from_wire, to_json, to_wire
names = set("abcdefgh")
mixed = {*names, 8, 16, None, date(2027, 1, 1), ("a", 1), frozenset("xyz"), frozenset("uvw")}
print(from_wire(to_wire({"deep": [names]})), from_json(to_json([mixed])))
"""


def test_the_order_does_not_depend_on_the_hash_seed():
    printed = {
        subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "123"
    }
    assert len(printed) == 1
    assert printed.pop().startswith("{'deep': [{'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h'}]}")


@pytest.mark.parametrize("kind", [set, frozenset])
def test_it_is_still_a_set_and_what_is_made_from_it_keeps_the_order(kind):
    names = from_json(text := to_json(kind(NAMES)))
    assert isinstance(names, kind)
    assert (names, to_json(names), repr(names - names)) == (NAMES, text, repr(kind()))
    made = [
        names | {"bo"},
        kind({"bo"}) | names,
        kind(NAMES) & names,
        names - {"zoe"},
        names ^ set(),
        names.union(["bo"]),
    ]
    for one in (*made, names.copy(), copy.deepcopy(names), pickle.loads(pickle.dumps(names))):
        assert list(one) == sorted(NAMES)


@dataclass(frozen=True)
class Team:
    names: set[str]


def test_a_job_meets_the_same_order_everywhere_in_a_first_call_and_in_a_replay(stack):
    stack.deploy_app(App(tables={"teams": Table("teams")}))
    stack.create_table("teams", {"uid": "S"})
    stack.fill("teams", [{"uid": "a", "names": NAMES}])
    orders, calls = [], []

    @stack.define
    @job(params=Team)
    def greet(params, ctx):
        def one(item):
            row = ctx.sdk.read("teams", "a")
            once = ctx.sdk.once("names", lambda: {"names": set(NAMES)})["names"]
            block = ctx.sdk.with_idempotency("names", lambda: set(NAMES))
            made = ctx.sdk.create("teams", {"uid": "b", "names": set(NAMES)})["names"]
            orders.extend(map(list, [params.names, item[0]["team"].names, row["names"], once, block, made]))
            ctx.sdk.update("teams", row, {"copy": row["names"]})
            calls.append(item)
            if len(calls) == 1:
                raise Hold(60)

        ctx.job.each_in(lambda cursor: sequence([({"team": Team(set(NAMES))},)], cursor=cursor), one)

    run = stack.run_to_end("greet", data={"names": list(NAMES)})
    assert (run.status, run.failures) == ("completed", [])
    assert orders == [sorted(NAMES)] * 12
    assert stack.rows("teams")[0]["copy"] == NAMES
