"""Runs' journals in the log table: their numbered commits, and the parts that hold what does not fit in one.

A commit is overwritten only to erase failed rows and collected values from the journal of a run at rest: by `forget`,
by `dismiss`, and at the end of a retry.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace

from eachturn._model.commits import Commit, CommitPage, Folded
from eachturn._model.encoding.codec import attributes
from eachturn._model.journal import Journal, JournalPage, StoredTape
from eachturn._model.run import JournalState, Run, Status
from eachturn._store.aws_errors import aws_code, despite_conflicts
from eachturn._store.models import CommitItem, JournalItem, Put
from eachturn.errors import JournalDamaged, LeaseLost, StoreUnavailable

_ONLY = "-"
# One partition takes 1,000 write units a second, which a wide loop's commits can pass.
_SHARDS = 8
# Format 1 kept the whole journal in one item, whose fence rose by this much with each turn.
_FENCES_IN_A_TURN = 10**9
_decode = msgspec.json.Decoder(list[Commit]).decode
_encode = msgspec.json.Encoder().encode


class JournalStore:
    def __init__(self, client: Any, table: str) -> None:
        self._commits = CommitItem.bound(client, table)
        self._pages = JournalItem.bound(client, table)
        self._is_absent = self._commits.put({}, self._commits.pk.does_not_exist())

    @staticmethod
    def body(commits: list[Commit]) -> bytes:
        return zlib.compress(_encode(commits), 1)

    def put_if_absent(self, run_uid: str, number: int, page: CommitPage) -> Put:
        pk, sk = _address(run_uid, number)
        return self._is_absent | self._commits.put({"pk": pk, "sk": sk} | attributes(page))

    def page(self, run_uid: str, number: int) -> CommitPage | None:
        return self._commits.find(*_address(run_uid, number))

    def removal(self, run: Run, number: int, expires: int) -> Put:
        """Describes the deletion of a commit. Number 0 is a journal of format 1, which is only blanked."""
        if number:
            return self._commits.removal(*_address(run.run_uid, number))
        page = JournalPage(fence=(run.seq + 1) * _FENCES_IN_A_TURN, expires=expires)
        return self._pages.put({"pk": f"journal#{run.run_uid}", "sk": _ONLY} | attributes(page))

    def read(self, run: Run) -> Folded:
        """Adds up the commits of a run that no turn is writing to, or else as many of them as are there now."""
        commits = run.commits
        folded = Folded(base=commits.base, next=commits.base)
        if run.format == 1 or commits.base == 0:
            folded = Folded(_journal(self._pages.find(f"journal#{run.run_uid}", _ONLY)), next=1)
            folded.parts[0] = set(folded.journal.parts)
        if run.journal is not JournalState.OPEN:
            self.read_on(run.run_uid, folded)
        elif folded.base:
            # A turn that ended well left all that is needed in one commit.
            if (page := self.page(run.run_uid, commits.base)) is None:
                raise JournalDamaged
            self._add(folded, page)
            folded.next = commits.next
        return folded

    def read_unfinished(self, run: Run) -> Folded:
        """As `read`, for a run whose turn may be under way or dead. `logged` then has what the log may still lack."""
        if run.status is Status.RUNNING:
            run = replace(run, journal=JournalState.KILLED)
        return self.read(run) if run.journal else Folded()

    def newest(self, run: Run) -> Commit | None:
        """The newest commit that fits in one item. A query finds one shard's last, and a batch the few after it."""
        model, first = self._commits, max(run.commits.base, 1)
        pk, sk = _address(run.run_uid, first)
        for item in model.select(pk, model.sk >= sk, consistent_read=True, scan_index_forward=False, limit=1):
            first = int(item.sk)
        # The item before is read too, in case the shard's last is a fence.
        keys = [_address(run.run_uid, number) for number in range(max(first - 1, run.commits.base), first + _SHARDS)]
        commits = [_commits_in(page.body)[-1] for page in model.find_many(keys) if page.body and not page.parts]
        return max(commits, key=_age_order, default=None)

    def read_on(self, run_uid: str, folded: Folded) -> None:
        """Adds the commits from `folded.next` up to the first that is missing."""
        model = self._commits
        pages: dict[int, CommitPage] = {}
        for number in range(folded.next, folded.next + _SHARDS):
            pk, sk = _address(run_uid, number)
            pages |= {int(item.sk): item.record for item in model.select(pk, model.sk >= sk, consistent_read=True)}
        for number in count(folded.next):
            if number not in pages:
                return
            self._add(folded, pages[number])

    def unpacked(self, body: bytes, parts: Sequence[str]) -> bytes:
        return _inflated(body + b"".join(map(self._part, parts)))

    def _add(self, folded: Folded, page: CommitPage) -> None:
        if page.body:
            folded.parts[folded.next] = set(page.parts)
            for commit in _commits_in(page.body + b"".join(map(self._part, page.parts))):
                folded.add(commit, folded.next)
        else:
            folded.fences.append(folded.next)
        folded.next += 1

    def fence_format_1(self, run: Run, expires: int) -> None:
        """Keeps a frozen turn of an earlier release from writing to its journal, and so from claiming anything."""
        model, fence = self._pages, run.seq * _FENCES_IN_A_TURN
        raised: list[Any] = [model.fence.set(fence), model.expires.set(expires)]
        is_lower = model.fence.does_not_exist() | (model.fence <= fence)
        try:
            despite_conflicts(lambda: model.change(f"journal#{run.run_uid}", _ONLY, raised, is_lower))
        except StoreUnavailable as error:
            if aws_code(error) == "ConditionalCheckFailedException":
                raise LeaseLost from None
            raise

    def put_part(self, part: str, body: bytes, expires: int) -> Put:
        return self._pages.put(
            {"pk": f"part#{part}", "sk": _ONLY} | attributes(JournalPage(expires=expires, body=body))
        )

    def put_text(self, part: str, text: str, expires: int) -> Put:
        return self.put_part(part, zlib.compress(text.encode(), 1), expires)

    def part_removal(self, part: str) -> Put:
        return self._pages.removal(f"part#{part}", _ONLY)

    def _part(self, part: str) -> bytes:
        page = self._pages.find(f"part#{part}", _ONLY)
        if page is None or not page.body:
            raise JournalDamaged
        return page.body

    def text(self, part: str) -> str | None:
        page = self._pages.find(f"part#{part}", _ONLY)
        return zlib.decompress(page.body).decode() if page and page.body else None

    def texts(self, tape: StoredTape) -> list[str]:
        """The text of each part, and then the tape's own."""
        return [*(_inflated(self._part(part)).decode() for part in tape.parts), tape.text]

    def failed_rows_erasure(self, run: Run) -> list[Put]:
        """Describes, in order, the writes that erase the failed rows and the values from a turn's last commit.

        The turn's last checkpoint has stored the same rows, so the journal no longer needs them.
        """
        is_kept = run.journal is JournalState.OPEN and run.status is not Status.RUNNING and run.commits.base
        if not is_kept or (page := self.page(run.run_uid, run.commits.base)) is None:
            return []
        self._add(folded := Folded(), page)
        failed, values = folded.journal.failed, folded.journal.values
        if not (failed.text or failed.parts or values.text or values.parts):
            return []
        # The parts stay named, so that a repeat after a crash deletes them. Without a step, nothing reads them.
        journal = replace(folded.journal, step=None, failed=replace(failed, text=""), values=replace(values, text=""))
        pk, sk = _address(run.run_uid, run.commits.base)
        erased = attributes(replace(page, body=self.body([Commit(journal)]), parts=()))
        put = self._commits.put({"pk": pk, "sk": sk} | erased, self._commits.pk.exists())
        return [put, *map(self.part_removal, (*failed.parts, *values.parts, *page.parts))]

    def waste(self, run: Run, expires: int) -> list[Put]:
        """Describes the deletion of the commits and parts that the run's checkpoint has passed.

        A fence is kept until the run expires. Otherwise a frozen turn could take its number, and claim a call.
        """
        commits = run.commits
        numbers = (number for number in range(commits.oldest, commits.base) if number not in commits.fences)
        return [*(self.removal(run, number, expires) for number in numbers), *map(self.part_removal, commits.parts)]

    @staticmethod
    def without_waste(run: Run) -> Run:
        commits = run.commits
        fences = tuple(number for number in commits.fences if number >= commits.base)
        return replace(run, commits=replace(commits, oldest=commits.base, fences=fences, parts=()))


def _address(run_uid: str, number: int) -> tuple[str, str]:
    return f"commit#{run_uid}#{number % _SHARDS}", f"{number:012}"


def _age_order(commit: Commit) -> tuple[int, float, int]:
    """Orders commits without their numbers, which a batch read does not give. A row's emails follow its start."""
    step = commit.whole.step if commit.whole else commit.step
    return (step.rows, step.at, commit.spent.emails if commit.spent else 0) if step else (-1, 0, 0)


def _journal(page: JournalPage | None) -> Journal:
    return msgspec.json.decode(zlib.decompress(page.body), type=Journal) if page and page.body else Journal()


def _inflated(body: bytes) -> bytes:
    try:
        return zlib.decompress(body)
    except zlib.error:
        raise JournalDamaged from None


def _commits_in(body: bytes) -> list[Commit]:
    try:
        return _decode(_inflated(body))
    except msgspec.DecodeError:
        raise JournalDamaged from None
