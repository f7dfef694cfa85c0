"""`assert_crash_safe` compares pages of one row with one page, and explains a Python variable that the rows fill."""

from functools import partial

import pytest

from eachturn import IterableJob
from eachturn.enumerators import sequence


def report(sdk, text):
    sdk.send_email("billing", to="ana@example.com", subject="Summary", body=text)


def failure(stack, **options):
    with pytest.raises(AssertionError) as caught:
        stack.assert_crash_safe("work", **options)
    return str(caught.value)


@pytest.mark.parametrize("options", [{}, {"lanes": 2}], ids=["serial", "lanes"])
def test_a_list_that_the_rows_fill_is_named_with_what_differed(stack, options):
    stack.fill("invoices", [{"status": "overdue"}] * 2)

    @stack.define
    def work(data, ctx):
        seen, unchanged = [], ["overdue"]
        ctx.job.each("invoices", None, lambda row: seen.append(row["status"] in unchanged), **options)
        report(ctx.sdk, f"{len(seen)} seen")

    said = failure(stack)
    assert said.startswith("'work' depends on the size of its pages")
    assert "email missing: to=['ana@example.com'], subject='Summary', text='2 seen" in said
    assert "email unexpected: to=['ana@example.com'], subject='Summary', text='1 seen" in said
    assert "The rows change the variable `seen`." in said
    assert "ctx.job.count" in said
    assert len(stack.runs("work")) == 0


def test_a_nonlocal_total_is_named_also_behind_a_helper_and_a_partial(stack):
    @stack.define
    def work(data, ctx):
        total = 0

        def add(n):
            nonlocal total
            total += n

        def take(odd, n):
            add(n)
            odd[n] = n % 2

        ctx.job.each_in(lambda cursor: sequence([3, 4], cursor=cursor), partial(take, {}), name="numbers")
        return total

    said = failure(stack)
    assert "totals: result is 4, not 7" in said
    assert "The rows change the variables `odd`, `total`." in said


def test_an_attribute_that_an_iterable_jobs_items_fill_is_named(stack):
    class Sum(IterableJob):
        total = 0

        def build_enumerator(self, *_, cursor):
            return sequence([3, 4], cursor=cursor)

        def each_iteration(self, n, *_):
            self.total += n

        def on_complete(self):
            report(self.sdk, f"{self.total} in all")

    stack.define(Sum, name="work")
    said = failure(stack)
    assert "text='4 in all" in said
    assert "The rows change the variable `self.total`." in said


def test_a_job_that_counts_keeps_a_cache_and_quotes_its_pages_passes(stack):
    @stack.define
    def work(data, ctx):
        squares = {}

        def take(n):
            ctx.job.count("total", squares.setdefault(n, n * n))

        result = ctx.job.each_in(lambda cursor: sequence([3, 4], cursor=cursor), take)
        report(ctx.sdk, f"{result.counts['total']} in {result.pages} pages")
        return result.pages

    stack.assert_crash_safe("work")
    assert stack.run_to_end("work").result == 1


def test_a_job_that_means_to_act_at_the_end_of_each_turn_can_leave_the_comparison_out(stack):
    class Stops(IterableJob):
        def build_enumerator(self, *_, cursor):
            return sequence([3, 4], cursor=cursor)

        def each_iteration(self, n, *_):
            pass

        def on_stop(self):
            report(self.sdk, "Stopped")

    stack.define(Stops, name="work")
    said = failure(stack)
    assert "pass compare_pages=False" in said
    assert "The rows change" not in said
    stack.assert_crash_safe("work", compare_pages=False)


def test_run_to_end_returns_the_run_and_no_lane_if_its_firing_was_killed(stack):
    stack.fill("invoices", [{"status": "overdue"}] * 4)
    stack.define(lambda data, ctx: ctx.job.each("invoices", None, lambda row: None, lanes=2).done, name="work")
    fault = stack.faults.kill_after(operation="PutItem", where=lambda call: "RunsTable" in call.tables)
    run = stack.run_to_end("work")
    assert (len(fault.hits), len(stack.runs("work")), run.result) == (1, 3, 4)
