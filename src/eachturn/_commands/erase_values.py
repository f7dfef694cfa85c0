"""The part of `forget` that erases collected values. No reference leads to a value, so a job's chunks are all read."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field

from eachturn._model.collected import ERASED, Chunk, uid_in
from eachturn._model.run import Run, first_run_key
from eachturn._store import collected, mentions
from eachturn._store.runtime import Runtime


@dataclass
class CollectedValues:
    """`release` is given a chunk that holds one of the person's values. It returns False if that must stay for now."""

    runtime: Runtime
    release: Callable[[Chunk], bool]
    check_time: Callable[[], None]
    # The unfinished runs, and those that await their clean-up. Their records may carry a chunk.
    open_runs: Callable[[], Iterable[Run]]
    _: KW_ONLY
    dry: bool
    # The chunk and line of each value that was erased, or would be.
    erased: set[tuple[str, int]] = field(default_factory=set)

    def jobs(self) -> list[str]:
        stores = self.runtime.stores
        return sorted({*stores.locks.jobs(), *(job for job, _ in stores.runs.plans())})

    def erase(
        self,
        job: str,
        org: str | None,
        *,
        is_row: Callable[[str | None], bool],
        quotes: Callable[[str], bool] | None = None,
        firing: str | None = None,
    ) -> bool:
        """Erases the values of the rows that `is_row` picks, and those that `quotes` does. False if some were kept."""

        def is_theirs(line: str) -> bool:
            return line != ERASED and (is_row(uid_in(line)) or bool(quotes and quotes(mentions.text_of(line))))

        def theirs_in(chunk: Chunk) -> set[int]:
            self.check_time()
            if org not in (None, chunk.org) or firing not in (None, first_run_key(chunk.run)):
                return set()
            return {n for n, line in enumerate(chunk.lines) if is_theirs(line)}

        all_gone = True
        # A carried chunk is moved to the log table first, where the search below erases it.
        for run, step in ((one, step) for one in self.open_runs() if one.job == job for step in one.steps):
            if not ((chunk := collected.carried(run, step)) and (theirs := theirs_in(chunk))):
                continue
            if not self.release(chunk):
                all_gone = False
            elif self.dry:
                self.erased.update((chunk.sk, n) for n in theirs)
            else:
                collected.store_carried(self.runtime, run)
        for chunk in collected.chunks_of_job(self.runtime, job):
            if not (theirs := theirs_in(chunk)):
                continue
            if not self.release(chunk):
                all_gone = False
                continue
            left = [ERASED if n in theirs else line for n, line in enumerate(chunk.lines)]
            if not (self.dry or collected.rewrite_if_unchanged(self.runtime, chunk, left)):
                # Another forget has just rewritten the chunk.
                return self.erase(job, org, is_row=is_row, quotes=quotes, firing=firing)
            self.erased.update((chunk.sk, n) for n in theirs)
        return all_gone
