"""The README's job and its test event do what the page says."""

import json

from examples import blocks, run_example
from invoicing import fill


def test_the_job_reminds_each_overdue_invoice(stack):
    stack.fill("invoices", [invoice | {"due_date": "2027-01-03"} for invoice in fill.invoices(3)])
    stack.define(run_example("README.md", "src/invoicing/jobs/remind.py")["handler"], name="remind")

    run = stack.run_to_end("remind")

    assert (run.status, run.done, run.warnings, len(stack.emails)) == ("completed", 3, [], 3)
    assert {invoice["reminder_status"] for invoice in stack.rows("invoices")} == {"sent"}


def test_the_test_event_tries_the_job_and_then_runs_it(stack):
    stack.fill("invoices", fill.invoices(3))
    (event,) = map(json.loads, blocks("README.md", "json"))

    tried = stack.invoke(event | {"action": "try"})
    assert (len(tried["emails"]), stack.emails) == (3, [])

    stack.invoke(event)
    stack.drain()
    assert (stack.run(event["job"]).status, len(stack.emails)) == ("completed", 3)
