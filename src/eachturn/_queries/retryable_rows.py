"""Finding the rows of a firing that are still failed, and counting those that an operator has chosen."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from eachturn._model.children import retry_prefix
from eachturn._model.run import Run, Selection, Status
from eachturn._queries.lookup import find
from eachturn._store import failures
from eachturn._store.runtime import Runtime
from eachturn.errors import refusal


class Count(NamedTuple):
    chosen: int
    # Of the chosen rows; and of the others.
    in_doubt: int
    left_dismissed: int


class Mendable:
    """`run` is the run that lists them: the firing's last retry, or else its first run."""

    def __init__(self, runtime: Runtime, job: str, key: str | None, org: str | None, action: str) -> None:
        self._runtime = runtime
        found = find(runtime, job, key, action, lambda other: other.status is Status.PARTIAL, org=org)
        self.retries = runtime.stores.runs.starting_with(job, retry_prefix(found))
        self.run: Run = next((one for one in reversed(self.retries) if one.status is not Status.CANCELLED), found)
        verb = action.partition("_")[0]
        if self.run.status is Status.COMPLETED:
            raise self._refused("WRONG_STATUS", f"completed, so no failed rows are left to {verb}. Start a new run.")
        if self.run.status is not Status.PARTIAL:
            raise self._refused(
                "WRONG_STATUS", f"is {self.run.status}. Let it end, resuming it if need be; then {verb}."
            )
        if self.run.expires_at <= runtime.now():
            raise self._refused("TOO_OLD", "began more than 90 days ago, so its log is gone. Start a new run.")

    def count(self, only: Selection) -> Count:
        """Refuses a choice with a row or a code that fits nothing, since that is most likely a slip."""
        chosen = in_doubt = left_dismissed = 0
        codes: Counter[str] = Counter()
        unmet = {*only.rows, *only.codes}
        for row in failures.every(self._runtime, self.run):
            codes[row.failure.code] += not row.dismissed
            if row.is_in(only):
                chosen, in_doubt = chosen + 1, in_doubt + row.failure.code.endswith("IN_DOUBT")
                unmet -= {row.failure.uid, row.failure.code}
            else:
                left_dismissed += row.dismissed
        if unmet or not chosen:
            choices = [code for code, n in codes.most_common(20) if n]
            fault = (
                f"has no failed row that fits {', '.join(sorted(unmet)):.200}." if unmet else "has only dismissed rows."
            )
            remedy = (
                f"Its codes are: {', '.join(choices)}." if choices else "A dismissed row can be retried by its uid."
            )
            raise refusal("NO_SUCH_FAILURE", f"Run {self.run.run} of {self.run.job!r} {fault}", remedy, choices)
        return Count(chosen, in_doubt, left_dismissed)

    def _refused(self, code: str, why: str) -> Exception:
        return refusal(code, f"Run {self.run.run} of {self.run.job!r} {why}")
