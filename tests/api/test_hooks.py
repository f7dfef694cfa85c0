"""The App's hooks for failures and spans, and the manual's recipes on the real libraries."""

import json
import traceback
from contextlib import contextmanager, suppress

import pytest
import sentry_sdk
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sentry_sdk.transport import Transport

from eachturn import App, Hold, SetupError
from eachturn.enumerators import sequence
from examples import example

HOOKS = ("on_row_failed", "on_turn_failed", "around_row", "around_turn")
# Put together here, since Sentry sends the lines of source around each frame.
PEOPLE = [name + "@example.com" for name in ("ana", "bo", "cy")]


def greet(address):
    if address.startswith("b"):
        raise ValueError(f"{address} has no plan") from KeyError(address)


def deploy(stack, app, **options):
    """Bo's row fails, and then so does the first turn."""
    stack.deploy_app(app)

    @stack.define
    def welcome(data, ctx):
        ctx.job.each_in(lambda at: sequence(PEOPLE, key=str, cursor=at), greet, name="greet", **options)
        if not ctx.job.attempt:
            raise LookupError(PEOPLE[0])


def test_each_failure_is_reported_once_and_shows_nothing_of_a_row_unasked(stack):
    rows, turns = [], []
    deploy(stack, App(on_row_failed=rows.append, on_turn_failed=turns.append))
    run = stack.run_to_end("welcome")

    [row], [turn] = rows, turns
    assert (row.place.run, row.place.step, row.place.row, row.code) == (run.run, "greet", PEOPLE[1], "ValueError")
    assert (str(row.raised), turn.place.step, turn.raised.args) == (f"{PEOPLE[1]} has no plan", None, (PEOPLE[0],))
    for one in (row, turn):
        shown = "".join(traceback.TracebackException.from_exception(one.error, capture_locals=True).format())
        assert "test_hooks.py" in shown
        assert "@example" not in shown + repr(one)


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize("trouble", ["raises", "exits", "raises at its end", "swallows", "returns nothing"])
def test_no_hook_changes_a_run(stack, trouble, concurrency):
    @contextmanager
    def raises_at_its_end(_):
        with suppress(Exception):
            yield
        raise OSError

    def exits(_):
        raise SystemExit

    hook = {
        "raises": lambda _: 1 / 0,
        "exits": exits,
        "raises at its end": raises_at_its_end,
        "swallows": lambda _: suppress(BaseException),
        "returns nothing": lambda _: None,
    }[trouble]
    deploy(stack, App(**dict.fromkeys(HOOKS, hook)), concurrency=concurrency)

    run = stack.run_to_end("welcome")

    assert (run.summary, [one.code for one in run.failures]) == ("2 done, 1 failed", ["ValueError"])


def test_a_hold_is_no_failure(stack):
    failures, holds = [], [Hold(5, "Busy.")]
    stack.deploy_app(App(on_row_failed=failures.append, on_turn_failed=failures.append))

    def wait(_):
        if holds:
            raise holds.pop()

    stack.define(lambda data, ctx: ctx.job.each_in(lambda at: sequence([1], cursor=at), wait) and None, name="wait")

    assert (stack.run_to_end("wait").status, holds, failures) == ("completed", [], [])


def test_what_cannot_be_a_hook_is_refused():
    async def later(_): ...

    for hook in ("sentry", later):
        with pytest.raises(SetupError, match=r"on_row_failed is .* Give a plain function"):
            App(on_row_failed=hook)


def test_the_recipe_for_sentry(stack):
    events, recipe = [], {}

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    exec(example("docs/guides/deploying.md", "with_sentry.py"), recipe)
    deploy(stack, recipe["app"])
    # The default integrations would patch the standard library for every later test.
    sentry_sdk.init(transport=InMemory(), default_integrations=False)
    try:
        stack.run_to_end("welcome")
    finally:
        sentry_sdk.get_client().close()
        sentry_sdk.get_global_scope().set_client(None)

    errors = [event["exception"]["values"][-1] for event in events]
    places = [(one["type"], one["stacktrace"]["frames"][-1]["function"]) for one in errors]
    assert places == [("ValueError", "greet"), ("LookupError", "welcome")]
    assert (events[0]["tags"]["job"], events[0]["tags"]["step"]) == ("welcome", "greet")
    assert [address for address in PEOPLE if address in json.dumps(events, default=str)] == []


@pytest.mark.parametrize("concurrency", [1, 3])
def test_the_recipe_for_opentelemetry(stack, concurrency):
    exporter, recipe = InMemorySpanExporter(), {}
    exec(example("docs/guides/deploying.md", "with_traces.py"), recipe)
    recipe["provider"].add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    deploy(stack, recipe["app"], concurrency=concurrency)

    stack.run_to_end("welcome")
    spans = exporter.get_finished_spans()
    recipe["provider"].shutdown()

    rows, turns = ([span for span in spans if span.name == name] for name in ("greet", "welcome"))
    assert sorted(span.status.is_ok for span in rows) == [False, True, True]
    assert [span.status.is_ok for span in turns] == [False, True]
    assert {span.parent.span_id for span in rows} == {turns[0].context.span_id}
    assert "@example" not in "".join(span.to_json() for span in spans)
