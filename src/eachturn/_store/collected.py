"""Stores a run's collected values in the log table, in numbered chunks, and reads a whole firing's back.

A chunk is written before the checkpoint that counts it, and only counted chunks are read. So a frozen turn can add
nothing. It cannot overwrite one either, since a chunk refuses a write from an earlier turn than its own.

There is one exception, which saves each turn a call. If the next turn follows at once, a small last chunk is *carried*
in the checkpoint itself, and that turn stores it while it reads its rows. If the run comes to rest first, its clean-up
stores it. So a run's record, which may be kept for ever, holds no values for long.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from eachturn._model.collected import Chunk, body_of
from eachturn._model.encoding.codec import attributes, digest
from eachturn._model.entries import log_expiry
from eachturn._model.limits import DAY, FORMAT
from eachturn._model.run import CarriedChunk, Run, Step
from eachturn._model.tally import PLAN_DAYS
from eachturn._store import failures
from eachturn._store.models import ChunkItem
from eachturn._store.runtime import Runtime
from eachturn.errors import LeaseLost, SetupError

# With one more value, a chunk fits DynamoDB's 400 KB even if it does not compress.
CHUNK_CHARACTERS = 250_000
# Room for a default page of short values. Each KB adds a write unit to the checkpoint, and one to the next lease.
_CARRIED_BYTES = 12_000


def _model(runtime: Runtime) -> type[ChunkItem]:
    return runtime.once("chunks", lambda: ChunkItem.bound(runtime.client("dynamodb"), runtime.settings.log_table))


def _place(run: Run, step: str, number: int) -> str:
    return f"{run.run_uid}#{digest(step)[:16]}#{number:09}"


def _expiry(run: Run) -> int:
    return int(run.created_at.timestamp()) + PLAN_DAYS * DAY if run.is_plan else log_expiry(run.expires_at)


def _chunk(run: Run, step: str, number: int, seq: int, body: bytes) -> Chunk:
    place, expires = _place(run, step, number), _expiry(run)
    return Chunk(format=FORMAT, job=run.job, run=run.run, org=run.org, sk=place, seq=seq, expires=expires, body=body)


def save(runtime: Runtime, run: Run, step: str, number: int, lines: Sequence[str]) -> None:
    """Stores one chunk. A turn must always give one number the same lines, since a write that failed may yet arrive."""
    if not save_unless_superseded(runtime, _chunk(run, step, number, run.seq, body_of(lines))):
        raise LeaseLost


def save_unless_superseded(runtime: Runtime, chunk: Chunk) -> bool:
    """Returns False if a later turn has written this number, or `forget` has rewritten the chunk."""
    model = _model(runtime)
    is_own = model.equals("seq", chunk.seq) & model.equals("erasures", 0)
    allowed = model.pk.does_not_exist() | (model.seq < chunk.seq) | is_own
    return not runtime.stores.log.write([model.put({"pk": f"values#{chunk.job}"} | attributes(chunk), allowed)])


def to_carry(run: Run, lines: Sequence[str]) -> CarriedChunk | None:
    """Returns the lines as a run's record carries them, or None if they are too many for that."""
    body = body_of(lines)
    return CarriedChunk(run.seq, body) if len(body) <= _CARRIED_BYTES else None


def carried(run: Run, step: Step) -> Chunk | None:
    """The chunk that the step's record carries. It keeps its turn's `seq`, so storing it late undoes no erasure."""
    if not (step.collected and (last := step.collected.last_chunk)):
        return None
    return _chunk(run, step.name, step.collected.chunks - 1, last.seq, last.body)


def store_carried(runtime: Runtime, run: Run) -> Run:
    """Moves the values that a run at rest still carries to the log table."""
    for step in run.steps:
        if chunk := carried(run, step):
            save_unless_superseded(runtime, chunk)
    counts = [step.collected for step in run.steps]

    def emptied(stored: Run) -> Run | None:
        return stored.without_values() if [step.collected for step in stored.steps] == counts else None

    return runtime.stores.runs.change(run, emptied) or run


def chunks_of_job(runtime: Runtime, job: str) -> Iterator[Chunk]:
    """Every chunk of the job's runs and plans, also those that no checkpoint has counted."""
    return (item.record for item in _model(runtime).select(f"values#{job}", consistent_read=True))


def rewrite_if_unchanged(runtime: Runtime, seen: Chunk, lines: Sequence[str]) -> bool:
    model, chunk = _model(runtime), replace(seen, body=body_of(lines), erasures=seen.erasures + 1)
    unchanged = model.equals("seq", seen.seq) & model.equals("erasures", seen.erasures)
    return not runtime.stores.log.write([model.put({"pk": f"values#{seen.job}"} | attributes(chunk), unchanged)])


class StepValues(Struct, frozen=True):
    """One step's values over a firing, as they stood at one moment. Every reading gives them in the same order."""

    runtime: Runtime
    step: str
    # Each run or lane that collected some, with its record of the step.
    holders: Sequence[tuple[Run, Step]]
    # What a try has collected. It stores nothing.
    unsaved: Sequence[str] = ()

    @classmethod
    def of(cls, runtime: Runtime, run: Run, step: Step, unsaved: Sequence[str] = ()) -> StepValues:
        """The values of `run`'s step, after those of the runs that it retries. Raises if some would be missing."""
        holders = [(run, step)]
        while run.parent and run.lane is None:
            if (parent := runtime.stores.runs.read(run.job, run.parent)) is None:
                raise _expired(run, step.name)
            run = parent
            holders[:0] = [(run, one) for one in run.steps if one.name == step.name]
        if holders[0][1].lanes > 1 and run.lane is None:
            lanes = failures.holders(runtime, run)[1:]
            holders[:1] = [(lane, lane.steps[-1]) for lane in lanes if lane.steps[-1].name == step.name]
        counted = sum(one.collected.rows for _, one in holders if one.collected)
        if (missing := max(sum(one.done for _, one in holders), step.whole.done) - counted) > 0:
            raise SetupError(
                f"{missing:,} rows of step {step.name!r} were done without collect=True, so their values were not "
                "kept. Give the loop collect=True. Only a run that has it from its first row has results.",
                code="VALUES_MISSING",
            )
        for holder, one in holders:
            if one.collected and one.collected.chunks and _expiry(holder) <= runtime.clock():
                raise _expired(holder, step.name)
        return cls(runtime, step.name, holders, tuple(unsaved))

    @property
    def count(self) -> int:
        return sum(step.collected.values for _, step in self.holders if step.collected) + len(self.unsaved)

    def chunks(self) -> Iterator[Sequence[str]]:
        """Yields the lines, a chunk at a time. A value that `forget` has erased is the line `ERASED`."""
        for run, step in self.holders:
            if not (step.collected and step.collected.chunks):
                continue
            left = step.collected.values
            for chunk in self._counted(run, step, step.collected.chunks):
                left -= len(lines := chunk.lines)
                yield lines
            if left:
                raise _expired(run, self.step)
        yield self.unsaved

    def _counted(self, run: Run, step: Step, count: int) -> Iterator[Chunk]:
        model, last = _model(self.runtime), carried(run, step)
        if stored := count - (last is not None):
            places = model.sk.between(_place(run, self.step, 0), _place(run, self.step, stored - 1))
            yield from (item.record for item in model.select(f"values#{run.job}", places, consistent_read=True))
        if last:
            yield last


def _expired(run: Run, step: str) -> SetupError:
    return SetupError(
        f"The values of step {step!r} in run {run.run} have expired or been deleted from the log table. To keep "
        "results for longer, write them to S3 with sdk.write_results.",
        code="VALUES_MISSING",
    )
