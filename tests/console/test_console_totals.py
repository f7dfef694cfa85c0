"""A long list gives its true total on its first page, and reads its items together."""

from collections import Counter

from boto3 import Session

import scenes
from eachturn import Client
from scenes import path_of


def test_a_jobs_runs_are_counted_by_status_and_without_lanes(gym, stack, console):
    gym.join("ana", "bo", state="paid")
    stack.define(lambda data, ctx: ctx.job.each("members", None, lambda _: None, lanes=2) and None, name="tidy")
    stack.run_to_end("tidy")
    stack.define(lambda data, ctx: None, name="tidy")
    for _ in range(25):
        stack.run_to_end("tidy")
    scenes.failing(stack, {"row-0": ("BAD", "No.")}, rows=1, name="tidy")

    assert "1 to 25 of 27 runs" in console.get("/jobs/tidy").text
    assert "1 to 25 of 26 runs" in console.get("/jobs/tidy", status="completed").text


def test_the_jobs_that_fit_a_name_are_counted(stack, console):
    for n in range(11):
        stack.define(lambda data, ctx: None, name=f"export_{n}")

    assert "1 to 10 of 11 jobs" in console.get("/", name="export_").text


def test_the_failed_rows_of_one_cause_are_counted(stack, console):
    broken = {f"row-{n}": ("GONE", "It is gone.") if n < 53 else ("LATE", "It is late.") for n in range(55)}
    run, _ = scenes.failing(stack, broken, rows=60)
    cause = stack.client.explain("post").causes[0]

    assert "1 to 50 of 53 rows" in console.get(f"{path_of(run)}/failures", cause=cause.id).text


def test_erased_emails_are_not_counted(gym, stack):
    gym.join("ana", "bo", "cy", state="lapsed")
    gym.run()
    assert stack.client.effects("renew", limit=1).total == 3
    stack.client.forget("bo@example.com")
    assert stack.client.effects("renew", limit=1).total == 2


def reads_of(read):
    """Counts the calls that `read` makes with a client. `stack.calls` would list only the function's."""
    session, made = Session(), []
    session.events.register("before-call.dynamodb", lambda model, **_: made.append(model.name))
    read(Client("shop-production", session=session))
    assert "BatchGetItem" in made
    return Counter(made)


def test_more_unfinished_rows_or_a_longer_story_take_no_more_calls(gym, stack):
    gym.after_charge = lambda member: 1 / 0
    gym.join("ana")
    gym.join("ed", state="lapsed")
    gym.run()
    reads = [lambda client: client.unsettled(), lambda client: client.find("ed")]
    few = [reads_of(read)["GetItem"] for read in reads]
    gym.join("bo", "cy")
    gym.join("ed", state="lapsed")
    gym.run()

    assert (len(stack.client.unsettled()), len(stack.client.find("ed").found)) == (3, 2)
    assert [reads_of(read)["GetItem"] for read in reads] == few
