"""Which failed rows a retry or a dismissal would take."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from eachturn._model.children import retry_prefix
from eachturn._model.run import Run, Selection, Status
from eachturn._queries.lookup import find
from eachturn._queries.next_actions import refusal_for, require_allowed
from eachturn._store import failures
from eachturn._store.runtime import Runtime


class Count(NamedTuple):
    chosen: int
    # How many of the chosen rows are in doubt.
    in_doubt: int
    # How many of the rows that were not chosen are dismissed.
    left_dismissed: int
    # How many of the chosen rows a retry takes only because they share a batch with a selected one.
    batch_mates: int = 0


class RetryableRows:
    """A firing's rows that are still failed. Raises the refusal if they cannot be retried or dismissed now.

    `run` is the run that lists them: the firing's last retry that was not cancelled, or else its first run.
    """

    def __init__(
        self, runtime: Runtime, job: str, key: str | None, org: str | None, action: str, state: str | None = None
    ) -> None:
        self._runtime, self._action = runtime, action
        found = find(runtime, job, key, action, lambda other: other.status is Status.PARTIAL, org=org)
        self.retries = runtime.stores.runs.starting_with(job, retry_prefix(found))
        self.run: Run = next((one for one in reversed(self.retries) if one.status is not Status.CANCELLED), found)
        require_allowed(runtime, self.run, action, force=True, state=state)

    def count(self, only: Selection) -> Count:
        """Counts the selected rows. Refuses a uid, code or cause that matches no row, as a probable typo."""
        chosen = in_doubt = left_dismissed = 0
        codes: Counter[str] = Counter()
        unmet = {*only.rows, *only.codes, *only.causes}
        chosen_batches: set[tuple[str, str | None]] = set()
        others_in_batch: Counter[tuple[str, str | None]] = Counter()
        for stored in failures.every(self._runtime, self.run):
            # An erased history stands in the way of a retry only. Dismissing a row again does no harm.
            row = replace(stored, history_erased=False) if self._action == "dismiss" else stored
            codes[row.failure.code] += not row.dismissed
            if row.history_erased and row.failure.uid in only.rows:
                fault = f"has dismissed row {row.failure.uid:.200}, and erased the old values of what it wrote."
                remedy = "A retry could make those writes twice. Finish the row by hand, or start a new run for it."
                raise refusal_for(self.run, "NO_SUCH_FAILURE", fault, remedy)
            if row.is_in(only):
                chosen, in_doubt = chosen + 1, in_doubt + row.failure.code.endswith("IN_DOUBT")
                unmet -= {row.failure.uid, row.failure.code, row.failure.cause if only.causes else ""}
                chosen_batches.add((row.failure.step, row.batch))
            else:
                left_dismissed += row.dismissed
                if row.batch and row.is_in(Selection()):
                    others_in_batch[row.failure.step, row.batch] += 1
        if unmet or not chosen:
            choices = [code for code, n in codes.most_common(20) if n]
            fault = (
                f"has no failed row that fits {', '.join(sorted(unmet)):.200}." if unmet else "has only dismissed rows."
            )
            remedy = (
                f"Its codes are: {', '.join(choices)}." if choices else "A dismissed row can be retried by its uid."
            )
            raise refusal_for(self.run, "NO_SUCH_FAILURE", fault, remedy, choices)
        mates = 0 if self._action == "dismiss" else sum(others_in_batch[batch] for batch in chosen_batches)
        return Count(chosen + mates, in_doubt, left_dismissed, mates)
