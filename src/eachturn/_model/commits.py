"""A run's journal as it is stored: numbered commits that are only ever added. This is stored data."""

from __future__ import annotations

from msgspec import Struct, field
from msgspec.structs import replace

from eachturn._model.entries import Entry
from eachturn._model.journal import Journal, StoredRow, StoredStep, StoredTape
from eachturn._model.limits import FORMAT
from eachturn._model.usage import Usage


class Logged(Struct, frozen=True, array_like=True):
    """A claim or an outcome on its way to the log."""

    entry: Entry

    @property
    def name(self) -> tuple[str, str]:
        return self.entry.kind, self.entry.key


class Commit(Struct, frozen=True, omit_defaults=True):
    """What has happened since the last commit, for all threads. With `whole`, it replaces all that came before."""

    whole: Journal | None = None
    step: StoredStep | None = None
    # The rows that are no longer in flight, and the new lines of the failed rows, of each row and of the handler.
    dropped: tuple[str, ...] = ()
    failed: str = ""
    rows: dict[str, StoredRow] = {}
    handler: str = ""
    # For each row in flight: the guard that it needs if the turn ends here, or None if it no longer needs one.
    guards: dict[str, Entry | None] = {}
    logged: tuple[Logged, ...] = ()
    # The log has everything that the commits before this number hold for it.
    stored_below: int = 0
    # The emails and money of all the run's own acts so far, with this commit's claims.
    spent: Usage | None = None
    # The new lines of the collected values.
    values: str = ""


class CommitPage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The item that holds one commit, compressed. One with no body is a fence, which keeps older turns from writing."""

    format: int
    # Tells a turn its own write after a lost answer.
    write_id: str
    seq: int
    expires: int
    body: bytes = b""
    # The items that hold the rest of a body that was too large.
    parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, write_id: str, seq: int, expires: int, body: bytes = b"", parts: tuple[str, ...] = ()) -> CommitPage:
        return cls(format=FORMAT, write_id=write_id, seq=seq, expires=expires, body=body, parts=parts)


class Folded(Struct):
    """A run's commits, added up."""

    journal: Journal = Journal()
    guards: dict[str, Entry | None] = {}
    logged: dict[tuple[str, str], tuple[Logged, int]] = {}
    # The number of the last whole commit and of the first that is missing, and the fences between them.
    base: int = 0
    next: int = 0
    fences: list[int] = []
    # The parts that each commit names: its own, and those of the histories in it.
    parts: dict[int, set[str]] = field(default_factory=dict)
    spent: Usage | None = None

    def add(self, commit: Commit, number: int) -> None:
        if commit.whole is not None:
            self.journal, self.base, self.guards, self.logged = commit.whole, number, {}, {}
            self.parts.setdefault(number, set()).update(commit.whole.parts)
        else:
            self.journal = _continued(self.journal, commit)
        if commit.spent is not None:
            self.spent = commit.spent
        self.guards = {mark: guard for mark, guard in self.guards.items() if mark not in commit.dropped} | commit.guards
        self.logged = {name: one for name, one in self.logged.items() if one[1] >= commit.stored_below}
        self.logged |= {one.name: (one, number) for one in commit.logged}


def _continued(journal: Journal, commit: Commit) -> Journal:
    rows = {mark: row for mark, row in journal.rows.items() if mark not in commit.dropped}
    for mark, new in commit.rows.items():
        rows[mark] = replace(rows[mark], tape=_longer(rows[mark].tape, new.tape.text)) if mark in rows else new
    handler = journal.outside and replace(journal.outside, tape=_longer(journal.outside.tape, commit.handler))
    failed, values = _longer(journal.failed, commit.failed), _longer(journal.values, commit.values)
    return replace(journal, step=commit.step, failed=failed, values=values, rows=rows, outside=handler)


def _longer(tape: StoredTape, text: str) -> StoredTape:
    return StoredTape(tape.text + text, tape.parts) if text else tape
