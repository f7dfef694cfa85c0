"""Writing a step's results to S3, as an effect. One PutObject stores all of the file or none of it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from botocore.exceptions import BotoCoreError, ClientError

from eachturn._effects.effect import Effect, Verdict
from eachturn._effects.keys import call_key
from eachturn._effects.protocol import perform
from eachturn._engine.scope import RowScope
from eachturn._model import exports
from eachturn._model.encoding.codec import cut
from eachturn._model.encoding.values import fingerprint
from eachturn._model.entries import Entry
from eachturn._model.journal import Act
from eachturn._model.limits import DAY, KEEP_DAYS
from eachturn._store.aws_errors import aws_code
from eachturn._store.collected import StepValues
from eachturn.errors import FailTurn, SetupError

# The most that S3 takes in one PutObject, and the longest key.
#: Files: The file of `write_results` may take {count} bytes (5 GB), and must fit the function's disk.
_MAX_BYTES = 5 * 10**9
_KEY_BYTES = 1_024
# The object's metadata names the act that wrote it.
_TOKEN = "eachturn-token"


@dataclass(frozen=True)
class WrittenFile:
    """`url` is `s3://bucket/key`. `duplicate` means that the file was written earlier, and not now."""

    url: str
    duplicate: bool


class FileWrite(Effect):
    name = "file"
    service = "S3"
    noun = "file"
    try_list = "files"
    unsettled_list = "unsettled_files"
    details = ("request",)
    advice = "A file in doubt may have been written. Going on writes it only if S3 does not have it"
    resendable = is_call = False
    token_window = KEEP_DAYS * DAY

    def __init__(self, scope: RowScope, bucket: str, key: str, values: StepValues) -> None:
        if cut(key, _KEY_BYTES) != key:
            raise SetupError(
                f"S3 cannot take the object key {key!r:.100}. Give valid text of up to {_KEY_BYTES:,} bytes."
            )
        self._url = f"s3://{bucket}/{key}"
        super().__init__(scope, self._url)
        self._object = {"Bucket": bucket, "Key": key}
        self._format, self._values = exports.format_of(key), values
        self._file: IO[bytes] | None = None

    def write_once(self) -> WrittenFile:
        try:
            settled, is_own = perform(self)
        finally:
            if self._file:
                self._file.close()
        if settled and settled.unsettled:
            raise self.doubt(settled)
        return WrittenFile(self._url, duplicate=not is_own)

    def act(self) -> Act:
        """A firing's values only grow, so their number tells its files apart, and a replay need not read them."""
        to, content = fingerprint(self._url), fingerprint([self._values.step, self._values.count])
        return self._act(self._unused(lambda number: call_key(self.scope, self.name, to, number)), to, content=content)

    def prepare(self) -> None:
        self.scope.runtime.client("s3")
        self._file = self._file or _on_disk(exports.as_file(self._values.chunks, self._format))

    def call(self, claim: Entry) -> Verdict:
        assert self._file is not None
        client = self.scope.runtime.client("s3")
        if claim.asked_at and self._is_written(client, claim):
            return Verdict(self.made(claim))
        self._file.seek(0)
        content = {"Body": self._file, "ContentType": exports.CONTENT_TYPES[self._format]}
        try:
            client.put_object(**self._object, **content, Metadata={_TOKEN: claim.token})
        except (BotoCoreError, ClientError) as error:
            answer: Any = error.response if isinstance(error, ClientError) else {}
            if not 300 <= answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) < 500:
                return self.unanswered(claim, str(error))
            said = (
                f"S3 refused {self.label} ({aws_code(error)}). Check that the bucket exists, then run `eachturn sync` "
                "for the grant, and deploy."
            )
            return Verdict(self.refused(claim, str(error)), 1, FailTurn(said, code="FILE_NOT_WRITTEN"))
        return Verdict(self.made(claim))

    def _is_written(self, client: Any, claim: Entry) -> bool:
        """Whether a call that went unanswered arrived. If S3 will not say, the same bytes are written again."""
        with suppress(BotoCoreError, ClientError):
            return bool(client.head_object(**self._object)["Metadata"].get(_TOKEN) == claim.token)
        return False

    def shown(self) -> dict[str, Any]:
        return {"url": self._url, "step": self._values.step, "values": self._values.count}


def _on_disk(pieces: Iterable[bytes]) -> IO[bytes]:
    """Writes the whole file to disk first, so that memory stays flat and a failed read leaves nothing in S3."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        for piece in pieces:
            file.write(piece)
            if file.tell() > _MAX_BYTES:
                raise SetupError("The results are past 5 GB. Collect less, or export them with `eachturn results`.")
        file.flush()
    except BaseException as error:
        with suppress(OSError):
            file.close()
        if isinstance(error, OSError):
            remedy = "Raise JobsFunction's EphemeralStorage, deploy, and resume."
            raise SetupError(f"The results do not fit on the function's disk: {error}. {remedy}") from None
        raise
    return file
