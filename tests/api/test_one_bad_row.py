"""Whatever one row holds or does, it costs at most that row."""

import asyncio
import signal
import time
from dataclasses import dataclass, field

import pytest
import stripe

from command_line import CommandLine
from eachturn import BadEvent, IterableJob, job
from lending import codes, fine, go_on, lend, listed, mail, mailed, run, shop  # noqa: F401

OPEN = {"state": "open"}
HALF = "cut \ud83d"


class Panic(BaseException):
    pass


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_librarys_base_exception_fails_its_row(stack, concurrency):
    raised = [
        Panic(),
        asyncio.CancelledError(),
        SystemExit(2),
        GeneratorExit(),
        BaseExceptionGroup("", [Panic()]),
        None,
    ]

    def one(n):
        if raised[n]:
            raise raised[n]

    ended = run(stack, lambda data, ctx: ctx.job.each_in(listed(range(6)), one, concurrency=concurrency).done)
    assert (ended.result, sorted(codes(ended))) == (1, sorted(type(error).__name__ for error in raised[:-1]))


@pytest.mark.parametrize("where", ["handler", "source", "source with threads"])
def test_a_base_exception_outside_a_row_fails_the_turn_under_its_own_name(stack, where):
    panics = [Panic("in Rust")]

    def source(cursor):
        for who, at in listed(["ana", "bo"])(cursor):
            if who == "bo" and panics:
                raise panics.pop()
            yield who, at

    @stack.define
    def work(data, ctx):
        if where == "handler" and panics:
            raise panics.pop()
        ctx.job.each_in(source, lambda who: mail(ctx, who), concurrency=2 if "threads" in where else 1)

    first = stack.fire("work")
    assert (first.status, first.error.code) == ("retrying", "Panic")
    stack.settle()
    assert (stack.run("work").status, sorted(mailed(stack))) == ("completed", ["ana", "bo"])


@pytest.mark.parametrize("where", ["row", "source", "handler"])
def test_an_alarm_of_the_jobs_own_does_not_end_the_time_limit_of_later_rows(stack, where):
    def use_the_alarm(here):
        if here == where:
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.alarm(30)
            signal.alarm(0)

    def source(cursor):
        for n in range(where != "row", 2):
            use_the_alarm("source")
            yield n, n

    @job(row_timeout=0.2)
    def work(data, ctx):
        use_the_alarm("handler")
        ctx.job.each_in(source, lambda n: time.sleep(2) if n else use_the_alarm("row"))

    assert codes(run(stack, work)) == ["JOB_ITEM_TIMEOUT"]


def fail_with(message, code=None):
    error = RuntimeError(message)
    error.code = code
    raise error


USES = {
    "error": lambda ctx, text: fail_with(text, text),
    "count": lambda ctx, text: ctx.job.count(text),
    "log": lambda ctx, text: ctx.log.info(text),
    "subject": lambda ctx, text: mail(ctx, "ana", subject=text),
    "body": lambda ctx, text: mail(ctx, "bo", body="{text}", data={"text": text}),
    "name": lambda ctx, text: mail(ctx, "cy", to=f"{text} <cy@example.com>"),
    "email key": lambda ctx, text: mail(ctx, "di", key=text),
    "block": lambda ctx, text: ctx.sdk.with_idempotency(text, lambda: text),
    "written": lambda ctx, text: ctx.sdk.create("notes", {"text": text}),
    "column": lambda ctx, text: ctx.sdk.update("notes", "n", {text: 1}, upsert=True),
    "read": lambda ctx, text: ctx.sdk.read("notes", text),
    "filter": lambda ctx, text: list(ctx.sdk.read_list("notes", {"uid": text})),
    "stripe": lambda ctx, text: ctx.sdk.stripe("fines").v1.customers.create({"name": text}),
}


def test_half_a_surrogate_pair_costs_at_most_its_row_wherever_it_is_used(stack, monkeypatch):
    stack.create_table("notes")

    @job(notify=("partial",))
    def work(data, ctx):
        def use(item):
            mail(ctx, "first")
            USES[item[0]](ctx, item[1])

        ctx.job.each_in(listed([(name, HALF) for name in USES]), use, key=lambda item: " ".join(item), page_size=9)
        return {HALF: HALF}

    ended = run(stack, work)
    assert (ended.status, ended.done + ended.failed, ended.turns) == ("partial", len(USES), 2), ended.error
    failed = {failure.uid.removesuffix(" cut \\ud83d"): failure.code for failure in ended.failures}
    assert failed["count"] == failed["written"] == "INVALID_VALUE"
    assert not failed.keys() & {"log", "email key", "block"}
    assert "\\ud83d" in stack.notices[0].text
    assert "\\ud83d" in CommandLine(stack, monkeypatch)("show", "work").stdout
    assert go_on(stack, "retry_failed").failed == ended.failed


@dataclass
class Shelf:
    books: list = field(default_factory=list)
    label: str = field(init=False, repr=False)


def test_an_item_that_cannot_be_copied_or_kept_is_handled_all_the_same(stack):
    circular, deep = Shelf(), []
    circular.books.append({"shelf": circular})
    for _ in range(2_000):
        deep = [deep]

    def work(data, ctx):
        ctx.job.each_in(listed([circular, deep, Shelf()]), lambda _: mail(ctx, "ana"))

    assert (run(stack, work).status, len(stack.emails)) == ("completed", 3)


@pytest.mark.parametrize("call", ["read", "write"])
@pytest.mark.parametrize("catches", [False, True])
def test_a_403_for_one_connected_account_is_that_rows_alone(stack, call, catches):
    stack.faults.refuse("", 403, "Not granted.", service="stripe", where=lambda call: call.uid == "acct_b", times=None)

    def work(data, ctx):
        def visit(account):
            try:
                if call == "read":
                    ctx.sdk.stripe("fines").v1.customers.list({}, {"stripe_account": account})
                else:
                    fine(ctx, stripe_account=account)
            except stripe.PermissionError:
                if not catches:
                    raise

        ctx.job.each_in(listed(["acct_a", "acct_b", "acct_c"]), visit, key=str)

    ended = run(stack, work)
    assert (ended.done, [failure.uid for failure in ended.failures]) == ((3, []) if catches else (2, ["acct_b"]))


def test_a_403_for_the_key_itself_fails_the_turn_and_no_row(stack):
    stack.faults.refuse("", 403, "The key is restricted.", service="stripe")
    stack.define(lambda data, ctx: ctx.job.each_in(listed([1, 2]), lambda _: fine(ctx)), name="work")
    first = stack.fire("work")
    assert (first.error.code, first.failed) == ("STRIPE_BAD_KEY", 0)


@pytest.mark.parametrize(
    ("options", "acts"),
    [
        ({}, "never"),
        ({}, "first"),
        ({"concurrency": 3}, "never"),
        ({"concurrency": 3}, "first"),
        ({"lanes": 2}, "first"),
    ],
    ids=str,
)
def test_a_row_that_kills_the_process_each_time_is_named_and_can_be_skipped(stack, options, acts):
    lend(stack, 5)
    stack.create_table("notes")
    deadly = {"L2"}

    def work(data, ctx):
        def one(loan):
            if acts == "first":
                ctx.sdk.create("notes", {"loan": loan["uid"]})
            if loan["uid"] in deadly:
                stack.kill()

        ctx.job.each("loans", OPEN, one, **options)

    stack.define(work, name="work")
    stack.fire("work")
    stack.settle()
    assert stack.runs("work")[0].status == "stopped"
    assert "The row in flight was L2" in stack.notices[0].text
    ended = go_on(stack, "resume", skip_row=True)
    assert (ended.status, ended.done) == ("partial", 4)
    assert [(failure.uid, failure.code) for failure in ended.failures] == [("L2", "ROW_SKIPPED")]
    deadly.clear()
    assert go_on(stack, "retry_failed").done == 1
    assert len(stack.rows("notes")) == (5 if acts == "first" else 0)


def test_an_iterable_jobs_item_that_always_raises_is_skipped_by_the_command_that_show_gives(stack, monkeypatch):
    class Work(IterableJob):
        def build_enumerator(self, *, cursor):
            return ((who, who) for who in ["ana", "bo", "cy", "di"] if who > (cursor or ""))

        def each_iteration(self, who):
            mail(self.ctx, who)
            if who in ("bo", "cy"):
                raise ValueError("Unreadable.")

    assert run(stack, Work).status == "stopped"
    eachturn = CommandLine(stack, monkeypatch)
    shown = " ".join(eachturn("show", "work").stdout.split())
    assert "The row in flight was bo" in shown
    assert "--skip-row" in shown
    assert '"skip_row": true' in stack.notices[0].text
    for failed in (["bo"], ["bo", "cy"]):
        eachturn("resume", "work", "--skip-row")
        stack.settle()
        assert [failure.uid for failure in stack.run("work").failures] == failed
    assert (stack.run("work").status, mailed(stack)) == ("partial", ["ana", "bo", "cy", "di"])


def test_skip_row_is_refused_when_no_row_is_to_blame(stack):
    assert run(stack, lambda data, ctx: 1 / 0).status == "stopped"
    with pytest.raises(BadEvent, match="not stuck on any row"):
        stack.resume("work", skip_row=True)


def test_a_source_that_kills_the_process_blames_no_row_that_has_finished(stack):
    def source(cursor):
        yield from listed(["ana", "bo"])(cursor)
        stack.kill()

    stack.define(lambda data, ctx: ctx.job.each_in(source, len), name="work")
    stack.fire("work")
    stack.settle()
    assert "row in flight" not in stack.notices[0].text
