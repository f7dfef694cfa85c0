"""What needs a person in one job, grouped by cause, worst first.

A run is listed until it is mended or dismissed, however many newer runs there are. The index `by-due` holds every such
run: see `RunStore.needing_a_look` and `RunStore.troubled`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from eachturn._engine.guards import with_calls
from eachturn._model.approvals import request_of
from eachturn._model.causes import cause_of, code_in_words, decline_in_words
from eachturn._model.encoding.codec import when
from eachturn._model.entries import GUARD, POINTER, Entry, MissedFirings, Rank
from eachturn._model.run import ACTIVE, FINISHED, Run, Status
from eachturn._model.views import Need
from eachturn._queries import unsettled
from eachturn._queries.failures import causes_of
from eachturn._queries.lookup import still_missed
from eachturn._queries.next_actions import Advice, backfill_advice
from eachturn._queries.runs import RunReader
from eachturn._store import legacy
from eachturn._store.runtime import Runtime
from eachturn.errors import counted

# First what keeps a job from working, then what may have gone wrong for a customer, then what is known and can wait.
_WORST_FIRST = (
    *("JOB_BROKEN", "STOPPED", "STUCK", "UNSETTLED", "NEEDS_APPROVAL", "MISSED"),
    *("FAILED_ROWS", "MISSED_STEPS", "PAUSED", "LATE", "NOT_TOLD"),
)
_MISSED_LISTED = 3
_UNSETTLED_COUNTED = 10
# For how many of a job's runs the failed rows are read from the log, when their own records do not give the causes.
_RUNS_READ_FOR_CAUSES = 3
_FAILED_BECAUSE = {
    "EFFECT_IN_DOUBT": "a call may or may not have been made",
    "EMAIL_IN_DOUBT": "an email may or may not have been sent",
    "STRIPE_IN_DOUBT": "Stripe did not say whether a call went through",
    "ROW_UNFINISHED": "an earlier run's charge or call needs checking",
}


class _Cause(NamedTuple):
    """Why rows failed. With no `code`, their causes were not read."""

    code: str | None = None
    decline_code: str | None = None

    def in_words(self, rows: int) -> str:
        if self.decline_code or self.code == "card_declined":
            reason = f": {decline_in_words(self.decline_code)}" if self.decline_code else ""
            return f"{counted(rows, 'card')} declined{reason}"
        if self.code in _FAILED_BECAUSE:
            return f"{counted(rows, 'row')} failed, since {_FAILED_BECAUSE[self.code]}"
        return f"{counted(rows, 'row')} failed{f': {code_in_words(self.code)}' if self.code else ''}"


def of_job(
    runtime: Runtime, job: str, org: str | None, runs: list[Run] | None, missed: MissedFirings, error: str | None
) -> tuple[Need, ...]:
    """`runs` are its latest runs and those in the index, or None if it is idle. `error` is why it cannot be loaded."""
    needs = [
        *([_need("JOB_BROKEN", Advice(f"It cannot be loaded. {error}", "check"))] if error else []),
        *_of_runs(runtime, runs or []),
        *_of_missed(runtime, job, org, missed),
        *(() if runs is None else _of_unsettled(runtime, job, org, runs)),
    ]
    return tuple(sorted(needs, key=lambda need: need.rank))


def _need(code: str, advice: Advice, runs: Sequence[Run] = ()) -> Need:
    keys, rank = tuple(run.run for run in runs), _WORST_FIRST.index(code)
    return Need(code=code, text=advice.text, run=advice.run, command=tuple(advice.words), runs=keys, rank=rank)


def _about(code: str, text: str, runs: Sequence[Run]) -> Need:
    return _need(code, Advice(text, "status", runs[0].job, runs[0].run), runs)


def troubles(runtime: Runtime, runs: list[Run]) -> Iterator[tuple[Run, str]]:
    """Each firing that needs a person, newest first, as its last run and the code of the need. It makes no call."""
    # A retry's key sorts after that of the run that it retries.
    last = {run.origin: run for run in sorted(runs, key=lambda run: run.run) if not _is_dropped_retry(run)}
    return ((run, code) for run in reversed(last.values()) if (code := trouble_of(runtime, run, runs)))


def _is_dropped_retry(run: Run) -> bool:
    return run.parent is not None and run.status is Status.CANCELLED


def trouble_of(runtime: Runtime, run: Run, runs: list[Run]) -> str | None:
    """The code of the need that this run gives rise to. `runs` are the later runs that may have mended it."""
    if run.status is Status.STOPPED:
        return "STOPPED"
    if run.status is Status.PAUSED:
        return "NEEDS_APPROVAL" if request_of(run) else "PAUSED"
    if run.status in ACTIVE and (run.stuck or run.alerts):
        return "STUCK" if run.stuck else "LATE"
    if run.is_troubled and run.expires_at > runtime.now():
        if run.failed > run.dismissed:
            return "FAILED_ROWS"
        if not _has_run_again(run, runs):
            return "MISSED_STEPS"
    return "NOT_TOLD" if run.notice_error else None


def _has_run_again(run: Run, runs: list[Run]) -> bool:
    """Whether a new run with the same inputs has started since this one, and has gone through every step."""
    later = (one for one in runs if one.parent is None and one.created_at >= run.created_at)
    return any(one.status in FINISHED and one.origin != run.origin and one.inputs == run.inputs for one in later)


def _of_runs(runtime: Runtime, runs: list[Run]) -> Iterator[Need]:
    groups = defaultdict(list)
    for run, code in troubles(runtime, runs):
        groups[code, _what_is_wrong(run, code)].append(run)
    for (code, said), alike in groups.items():
        if code == "FAILED_ROWS":
            yield from _of_failed_rows(runtime, alike)
        else:
            yield _about(code, said if len(alike) == 1 else f"{said} The same goes for {len(alike) - 1:,} more.", alike)


def _what_is_wrong(run: Run, code: str) -> str:
    """Runs with the same sentence are listed together."""
    if code == "STOPPED":
        return f"A run stopped. {cause_of(run.error.message, run.error.code) if run.error else ''}".strip()
    if request := request_of(run):
        return f"A run waits for approval. {request.text}"
    sentences = {
        "PAUSED": f"A run has been paused since {when(run.paused_at or run.updated_at)}.",
        "STUCK": f"A run is stuck. {run.stuck and run.stuck.message}",
        "LATE": f"A run has been going since {when(run.created_at)}, which is too long.",
        "MISSED_STEPS": f"These steps have missed rows: {', '.join(run.missed_steps)}.",
        "NOT_TOLD": run.notice_error or "",
    }
    return sentences.get(code, "")


def _of_failed_rows(runtime: Runtime, runs: list[Run]) -> Iterator[Need]:
    """One need for each cause, over all these runs, with the commonest first."""
    rows: defaultdict[_Cause, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    ids: defaultdict[_Cause, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    estimated, reads_left = set(), _RUNS_READ_FOR_CAUSES
    for run in runs:
        if len(run.failures) == run.failed and not run.dismissed:
            for failure in run.failures:
                rows[_Cause(failure.code, failure.decline_code)][run.run] += 1
                ids[_Cause(failure.code, failure.decline_code)][run.run].add(failure.cause)
        elif reads_left:
            reads_left -= 1
            read = causes_of(runtime, run, RunReader(runtime, run).failure_batches)
            found = [(_Cause(one.code, one.decline_code), one.open_rows) for one in read.causes if one.open_rows]
            for one in (one for one in read.causes if one.open_rows):
                ids[_Cause(one.code, one.decline_code)][run.run].add(one.id)
            # A sample may hold only dismissed rows.
            for cause, count in found or [(_Cause(), run.failed - run.dismissed)]:
                rows[cause][run.run] += count
                estimated |= {cause} if read.sample else set()
        else:
            rows[_Cause()][run.run] += run.failed - run.dismissed
    for cause, by_run in sorted(rows.items(), key=lambda one: -sum(one[1].values())):
        said = ("About " if cause in estimated else "") + cause.in_words(sum(by_run.values()))
        said += f", in {len(by_run):,} runs." if len(by_run) > 1 else "."
        need = _about("FAILED_ROWS", said, [run for run in runs if run.run in by_run])
        yield replace(need, causes={key: tuple(sorted(of_run)) for key, of_run in ids[cause].items()})


def _of_missed(runtime: Runtime, job: str, org: str | None, told: MissedFirings) -> Iterable[Need]:
    missed = [one for one in reversed(told.firings) if org in (None, one.org)]
    for firing in missed[:_MISSED_LISTED]:
        if still_missed(runtime, job, firing):
            yield _need("MISSED", backfill_advice(runtime, job, firing))


def _of_unsettled(runtime: Runtime, job: str, org: str | None, runs: list[Run]) -> Iterable[Need]:
    if found := unsettled_of(runtime, job, org, runs, most=_UNSETTLED_COUNTED):
        said = f"{len(found):,} or more" if len(found) >= _UNSETTLED_COUNTED else str(len(found))
        said += " call is" if len(found) == 1 else " calls are"
        yield _need("UNSETTLED", Advice(f"{said} in doubt or unfinished.", "unsettled", job))


def doubts_of(
    runtime: Runtime, job: str, org: str | None, runs: list[Run], *, most: int | None
) -> list[tuple[Entry, str | None]]:
    """Up to `most` of the job's calls in doubt, each with the key of its run."""
    log, now = runtime.stores.log, runtime.now()
    # A firing is listed under its job only once it has been reviewed.
    origins: dict[str, str | None] = {
        run.origin: run.first_run for run in runs if run.doubted_at or legacy.has_unlisted_doubts(run)
    }
    pointers = (one for one in log.open_in_job(job, POINTER) if one.expires > now.timestamp())
    origins |= {one.origin: one.run for one in pointers if org in (None, one.org)}
    # A firing stays listed after SES has confirmed its doubts, so only the doubts themselves are counted.
    listed = (
        (entry, key)
        for origin, key in origins.items()
        for entry in log.entries(origin, up_to=Rank.UNSETTLED, each_shard=most)
    )
    return list(islice(listed, most))


def unsettled_of(
    runtime: Runtime, job: str, org: str | None, runs: list[Run], *, most: int | None
) -> list[tuple[Entry, str | None]]:
    """Up to `most` doubts and as many unfinished rows, each with the key of its run."""
    log, now = runtime.stores.log, runtime.now()
    doubts, going = doubts_of(runtime, job, org, runs, most=most), {run.origin for run in runs if run.is_going}
    keys = {entry.key for entry, _ in doubts}
    guards = (one for one in log.open_in_job(job, GUARD) if org in (None, one.org))
    # A row with a call in doubt is listed once, by that call.
    unfinished = (one for one, calls in with_calls(log, guards) if calls and keys.isdisjoint(c.key for c in calls))
    doubts += islice(((guard, str(guard.run)) for guard in unfinished), most)
    return [(entry, key) for entry, key in doubts if entry.origin not in going or now - entry.at > unsettled.UNDER_WAY]
