"""The hooks of an IterableJob whose items are all done, and whose on_complete failed and is still owed."""

import pytest

from eachturn import Interrupted, IterableJob
from eachturn.enumerators import sequence


def fail(job):
    raise ValueError


def interrupt(job):
    raise Interrupted


@pytest.mark.parametrize(
    ("action", "status", "hooks"),
    [
        (lambda job: None, "completed", ["on_complete"]),
        (IterableJob.cancel, "cancelled", ["on_cancel", "on_stop"]),
        (fail, "completed", ["on_stop", "on_resume", "on_complete"]),
        (interrupt, "completed", ["on_stop", "on_resume", "on_complete"]),
    ],
)
def test_on_resume_ends_a_turn_with_no_items_left_as_it_ends_any_other(stack, action, status, hooks):
    trace = []

    def hook(name, first_time=None):
        def call(job):
            trace.append(name)
            if first_time and trace.count(name) == 1:
                first_time(job)

        return call

    @stack.define
    class Walk(IterableJob):
        on_resume, on_complete = hook("on_resume", action), hook("on_complete", fail)
        on_stop, on_cancel = hook("on_stop"), hook("on_cancel")

        def build_enumerator(self, *, cursor):
            return sequence([10], cursor=cursor)

        def each_iteration(self, item):
            trace.append(item)

    assert stack.run_to_end("walk").status == status
    assert trace == [10, "on_complete", "on_resume", *hooks]
