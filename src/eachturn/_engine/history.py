"""One row's journal: it records the row's reads and acts, and answers for them when the row runs again."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from msgspec.structs import replace

from eachturn._engine.matching import CannotTell, Earlier, without_changes
from eachturn._engine.tape import Tape, ended, line
from eachturn._model.app import Row
from eachturn._model.encoding.values import fingerprint, pack, unpack
from eachturn._model.entries import new_id
from eachturn._model.journal import WRITE, Act, Change, Ended, Read, Result, Start
from eachturn._model.limits import JOURNAL_DIGESTS, JOURNAL_ROW_BYTES
from eachturn.errors import EachturnError, RowDiverged

T = TypeVar("T")

_DETERMINISTIC = (
    "A row's function must decide by its row and by what ctx.sdk returns, with sdk.now() and sdk.uuid() for times and "
    "ids. To finish the row, send retry_failed."
)


class RowJournal:
    """With no `start`, it is the journal of the code outside the loops, which need not take the same way twice."""

    def __init__(self, start: Start | None, events: Sequence[Read | Act] = (), *, recording: bool = True) -> None:
        self.start = start
        self.recording = recording
        self.uid: str | None = None
        self.tape = Tape([*filter(None, [start]), *events])
        self.blocks: tuple[str, ...] = ()
        # The acts of this call so far.
        self.acts: list[Act] = []
        # Once set, the row has failed and makes nothing more.
        self.failure: Exception | None = None
        # Another writer has taken the row out of its loop's filter, so it may start no new payment.
        self.left_filter = False
        # Whether this call has stored the journal for an act, and whether an earlier call left it anything.
        self.acted = False
        self.resumed = bool(events)
        self._reads = {event.name: event for event in events if isinstance(event, Read)}
        # How many of them came before the last act, and so may have gone into it.
        self._bound = len(self._reads)
        # Where the function stands: see `Act.item`.
        self.item = self.listed = ""
        self.loops = 0
        # Guards that an earlier run took in a with_idempotency block that this call has skipped.
        self.guards_of_skipped: list[tuple[str, str]] = []
        self._generated: set[str] = set()
        self._names: Counter[str] = Counter()
        acts = [event for event in events if isinstance(event, Act)]
        self._script = deque(act for act in acts if not act.earlier)
        self.is_replay = bool(self._script)
        self.earlier = Earlier(_unmet(acts), in_row=start is not None)
        self._room = JOURNAL_ROW_BYTES - len(start.value or "" if start else "")
        self._digests = JOURNAL_DIGESTS
        self._context = (start.digest or new_id()) if start else ""
        self._repeatable_doubt: EachturnError | None = None

    @property
    def is_replaying(self) -> bool:
        """Whether the next act is one that the journal already holds."""
        return bool(self._script)

    @property
    def context(self) -> str:
        """A digest of all that the function has seen so far."""
        return self._context

    @property
    def has_room(self) -> bool:
        return self._digests > 0

    def name(self, *parts: Any) -> str:
        """Names a read by what it asks for, and by how often this call has asked for that."""
        name = fingerprint([self.blocks, *parts])
        self._names[name] += 1
        return f"{name}.{self._names[name]}"

    def name_generated(self, *parts: Any) -> str:
        return self.name(self.item, self.loops, *parts)

    def saw_item(self, identity: str) -> None:
        """Notes the row that read_list has just given or, with "", that it has no more."""
        self.item = identity
        if identity and self.start is None:
            self.listed = fingerprint([self.listed, identity])

    def has_generated(self, value: object) -> bool:
        return isinstance(value, str) and value in self._generated

    def undo(self, identity: str, row: Row | None) -> Row | None:
        """Returns a row as it would be without the writes that this call has yet to come to."""
        acts = [*self._script, *self.earlier.changing(identity)]
        return without_changes(acts, identity, row) if acts else row

    def changes_to_come(self) -> list[Change]:
        acts = (*self._script, *self.earlier.unmet.values())
        return [change for act in acts if act.may_be_made for change in act.changes]

    def recall(self, name: str) -> tuple[bool, Any]:
        """Returns whether the journal holds a read's answer, and that answer."""
        read = self._reads.get(name)
        if read is None or read.value is None:
            return False, None
        self._saw(read.digest)
        return True, unpack(read.value)

    def record(self, name: str, value: Any, *, compared: Any = None, path: str = "") -> None:
        """Keeps what a read returned. If only its digest was kept before, the two must agree, or their `compared`."""
        if not self.recording or not self._digests:
            self._context = new_id()
            return
        digest, known = fingerprint(value if compared is None else compared), self._reads.get(name)
        self._saw(digest)
        if known is not None:
            if known.digest != digest and self.start:
                raise self.diverge(
                    "A read that was too large to keep has another answer than before the row broke off."
                )
            return
        text = pack(value) if self._room > 0 else ""
        self._room -= len(text)
        self._digests -= self._room <= 0
        self._add_read(Read(name, text if self._room > 0 else None, digest, path=path))

    def generated(self, make: Callable[[], T], exact: str, loose: str | None = None) -> T:
        """Returns the id or time that the row got before under either name, or else a new one."""
        read = self._reads.get(exact) or self._reads.get(loose or "")
        value: T = unpack(read.value) if read and read.value else make()
        if self.recording and isinstance(value, str):
            self._generated.add(value)
        if self.recording and read is None:
            self._add_read(Read(exact, pack(value), generated="exact"))
            if loose:
                self._add_read(Read(loose, pack(value), generated="loose"))
        return value

    def _add_read(self, read: Read) -> None:
        self._reads[read.name] = read
        self.tape.add(line(read))

    def _saw(self, digest: str | None) -> None:
        self._context = fingerprint([self._context, digest])

    def begin(self, act: Act) -> Act | None:
        """Records the next act, and returns what is known of it from before. Its key is then in `acts[-1]`."""
        if self.failure:
            raise self.failure
        if self._repeatable_doubt:
            if (act.kind, act.to) != (self.acts[-1].kind, self.acts[-1].to):
                raise self._repeatable_doubt
            return self.acts[-1]
        act = replace(act, blocks=self.blocks, context=self._context if act.outline else "")
        act, self._bound = replace(act, item=self.item, listed=self.listed, loops=self.loops), len(self._reads)
        if self._script:
            known = self._script.popleft()
            if (known.kind, known.to) != (act.kind, act.to):
                self._script.appendleft(known)
                raise self.diverge(f"When the row ran again, it came to another {_noun(act)} than the first time.")
            self.acts.append(known)
            return known
        try:
            found = self.earlier.take(act)
        except CannotTell:
            self.failure = RowDiverged(
                f"The row came to a {_noun(act)} that may or may not be one it made before it failed. Give each call "
                "a key, with key= or with_idempotency, and retry."
            )
            raise self.failure from None
        if found:
            # An effect's outcome is asked of the log, where it may have been settled since.
            result = found.result if found.kind == WRITE else None
            act = replace(act, key=found.key, content=found.content, result=result, error=found.error)
            # Asking again takes a guard, which need not be the one that the earlier call took.
            act = replace(act, guards=tuple(dict.fromkeys(found.guards + act.guards)), changes=found.changes)
        self._add_act(act)
        return found

    def _add_act(self, act: Act) -> None:
        self.acts.append(act)
        if self.recording:
            self.tape.add(line(act))

    def end(self, end: Ended, *, blocking: EachturnError | None = None) -> None:
        """Records what came of the last act. With `blocking`, the row may repeat that act and make no other."""
        self._repeatable_doubt = blocking
        if end.result is Result.REFUSED:
            self._saw("refused")
        before, self.acts[-1] = self.acts[-1], ended(self.acts[-1], end)
        # A tape can only say what came of its last act.
        if self.recording and not self._script and before != self.acts[-1]:
            self.tape.add(line(end))

    def raise_if_blocked(self) -> None:
        if error := self.failure or self._repeatable_doubt:
            raise error

    def diverge(self, cause: str) -> Exception:
        self.failure = self.failure or RowDiverged(f"{cause} {_DETERMINISTIC}")
        return self.failure

    def check_finished(self) -> None:
        """Fails a replayed row whose function has returned without coming to all of its acts."""
        if self._script:
            self.diverge(f"When the row ran again, it ended before a {_noun(self._script[0])} that it had made.")

    @contextmanager
    def inside(self, block: str) -> Iterator[None]:
        outer = self.blocks, self._context
        self.blocks = (*self.blocks, block)
        try:
            yield
        finally:
            # What a block read is forgotten, because a later call may skip the block.
            self.blocks, self._context = outer

    def skip_block(self, block: str) -> list[Act]:
        """Passes the acts of a with_idempotency block whose mark exists, and returns them."""
        skipped = []
        while self._script and block in self._script[0].blocks:
            skipped.append(self._script.popleft())
        self.acts += skipped
        for act in self.earlier.take_block(block):
            self._add_act(replace(act, earlier=False))
            skipped.append(act)
        return skipped

    def will_make(self, key: str) -> bool:
        return any(act.key == key for act in self._script)

    def will_commit(self, block: str) -> bool:
        return any(block in act.marks for act in (*self._script, *self.earlier.unmet.values()))

    def every_act(self) -> list[Act]:
        """All that the row has made or tried, in this call and in earlier ones."""
        return [*self.acts, *self._script, *self.earlier.unmet.values()]

    def for_next_call(self) -> list[Read | Act]:
        """The events to keep for a call on fresh data: the acts, and the ids and times that went into them."""
        acts = [replace(act, earlier=True) for act in self.every_act() if act.may_be_made or act.kind != WRITE]
        changed = [f"{act.to.partition(' ')[2]}/" for act in acts if act.may_be_made]
        reads = list(self._reads.values())[: self._bound] if changed else []
        # What the row's own call has since changed at a service is given as it was, like its own table writes.
        kept = [
            one for one in reads if one.generated or (one.path and any(to.startswith(f"{one.path}/") for to in changed))
        ]
        return [*kept, *acts]


def _unmet(acts: list[Act]) -> Iterator[Act]:
    met = Counter(act.key for act in acts if not act.earlier)
    for act in acts:
        if act.earlier and met[act.key]:
            met[act.key] -= 1
        elif act.earlier:
            yield act


def _noun(act: Act) -> str:
    return "table write" if act.kind == WRITE else f"call ({act.kind})"
