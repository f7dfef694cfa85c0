"""Finds the values that an operator asks for: those of one step, over a run and its retries."""

from eachturn._model.children import retry_prefix
from eachturn._model.run import Run, Status
from eachturn._store.collected import StepValues
from eachturn._store.runtime import Runtime
from eachturn.errors import refusal, suggestion


def values_of(runtime: Runtime, run: Run, step: str | None) -> StepValues:
    """Any run of a firing gives all of the firing's values. Without `step`, it must have only one that collects."""
    store = runtime.stores.runs
    first = (store.read(run.job, run.first_run) if run.parent else None) or run
    # The rows of a cancelled retry are taken again by the next, so its values count only while it is the last.
    retries = store.starting_with(run.job, retry_prefix(first)) if first.failed else []
    counted = [one for one in retries if one.status is not Status.CANCELLED or one is retries[-1]]
    newest = {one.name: (holder, one) for holder in (first, *counted) for one in holder.steps}
    names = [name for name, (_, one) in newest.items() if one.collected is not None]
    if not names:
        reason = f"Run {first.run} of {run.job} has collected nothing."
        raise refusal("NO_RESULTS", reason, "Give its loop collect=True, and return a value for each row.")
    if step is None and len(names) > 1:
        reason = f"Run {first.run} of {run.job} has results from {len(names)} steps: {', '.join(names[:20])}."
        raise refusal("WHICH_STEP", reason, "Set `step` to one of them.", names)
    if step is not None and step not in names:
        reason = f"Run {first.run} of {run.job} has no results from a step {step!r:.120}.{suggestion(step, names)}"
        raise refusal("WHICH_STEP", reason, f"Set `step` to one of: {', '.join(names[:20])}.", names)
    return StepValues.of(runtime, *newest[step or names[0]])
