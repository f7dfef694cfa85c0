"""Runs' journals, and the parts of tapes that outgrew them. Both are items in the log table."""

from __future__ import annotations

import zlib
from typing import Any

import msgspec

from eachturn._model.encoding.codec import attributes
from eachturn._model.journal import Journal, JournalPage, StoredTape
from eachturn._store.aws_errors import aws_code, despite_conflicts
from eachturn._store.models import JournalItem, Put
from eachturn.errors import LeaseLost, SetupError, StoreUnavailable

_ONLY = "-"


class JournalStore:
    def __init__(self, client: Any, table: str) -> None:
        self._model = JournalItem.bound(client, table)

    def take_over(self, run_uid: str, fence: int, expires: int) -> Journal:
        """Returns a run's journal, and refuses every later write to it by an earlier turn."""
        model = self._model
        is_not_fenced = model.fence.does_not_exist() | (model.fence <= fence)
        raised: list[Any] = [model.fence.set(fence), model.expires.set(expires)]
        try:
            item = despite_conflicts(lambda: model.change(f"journal#{run_uid}", _ONLY, raised, is_not_fenced))
        except StoreUnavailable as error:
            if aws_code(error) == "ConditionalCheckFailedException":
                raise LeaseLost from None
            raise
        return _journal(item.record)

    def read(self, run_uid: str) -> Journal:
        return _journal(self._model.find(f"journal#{run_uid}", _ONLY))

    def put_unless_fenced(self, run_uid: str, journal: Journal, fence: int, expires: int) -> Put:
        model = self._model
        page = JournalPage(fence=fence, expires=expires, body=zlib.compress(msgspec.json.encode(journal), 1))
        keys = {"pk": f"journal#{run_uid}", "sk": _ONLY}
        return model.put(keys | attributes(page), model.fence.does_not_exist() | (model.fence <= fence))

    def put_part(self, part: str, text: str, expires: int) -> Put:
        """With no text, this blanks the part. The function's role may not delete."""
        page = JournalPage(expires=expires, body=zlib.compress(text.encode(), 1) if text else b"")
        return self._model.put({"pk": f"part#{part}", "sk": _ONLY} | attributes(page))

    def lines(self, tape: StoredTape) -> str:
        texts = []
        for part in tape.parts:
            page = self._model.find(f"part#{part}", _ONLY)
            if page is None or not page.body:
                raise SetupError("Part of this run's journal has been deleted from the log table. Start a new run.")
            texts.append(zlib.decompress(page.body).decode())
        return "".join(texts) + tape.text


def _journal(page: JournalPage | None) -> Journal:
    return msgspec.json.decode(zlib.decompress(page.body), type=Journal) if page and page.body else Journal()
