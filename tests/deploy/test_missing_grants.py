"""A function whose role lacks a grant says so, and names the command that gives it."""

import pytest

from eachturn import EachturnError
from invoicing import fill

REMEDY = "The function's role lacks a grant for this. Run `eachturn sync`, and deploy."
CALLS = [
    ("remind_overdue", "LOG_UNAVAILABLE", {"table": "LogTable", "where": lambda call: call.uid}),
    ("remind_overdue", "TABLE_UNAVAILABLE", {"table": "invoices"}),
    ("remind_overdue", "SES_REFUSED", {"operation": "SendEmail"}),
    ("bill_orders", "STRIPE_BAD_KEY", {"operation": "GetSecretValue"}),
]


@pytest.mark.parametrize(("job", "code", "call"), CALLS)
@pytest.mark.parametrize(("refusal", "is_denial"), [("AccessDeniedException", True), ("AccountSuspended", False)])
def test_a_denied_call_names_sync_and_no_other_failure_does(stack, job, code, call, refusal, is_denial):
    stack.fill("invoices", fill.invoices(1))
    stack.fill("orders", fill.orders(1))
    stack.faults.refuse(refusal, 403, **call)
    stack.fire(job)
    error = stack.run(job).error
    assert (error.code, error.message.endswith(REMEDY)) == (code, is_denial)


def test_a_role_that_may_not_delete_cannot_forget_and_says_why(stack):
    (invoice,) = stack.fill("invoices", fill.invoices(1))
    stack.run_to_end("remind_overdue")
    forget = {"action": "forget", "term": invoice.uid}
    stack.faults.refuse("AccessDeniedException", 403, operation="DeleteItem", table="LogTable")
    with pytest.raises(EachturnError, match=REMEDY):
        stack.invoke(forget)

    stack.invoke(forget)
    assert [item for item in stack.log() if item.pk.startswith("find#")] == []
