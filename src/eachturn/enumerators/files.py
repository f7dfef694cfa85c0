"""Reads a file on disk or in S3 from any byte offset, and raises if the file changes between reads."""

import functools
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError, IncompleteReadError, ReadTimeoutError, ResponseStreamingError

from eachturn.errors import SetupError

Location = str | os.PathLike[str]

# Multiples of four, so that no chunk ends inside a unit of UTF-16 or UTF-32.
_CHUNK_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 20
_TRIES = 3


class FileChanged(SetupError):
    """The file has changed since it was opened, or since the cursor was made."""

    code = "FILE_CHANGED"


class FileInvalid(SetupError):
    """The file cannot be read as rows, or could be read in more than one way."""

    code = "FILE_INVALID"


class FileUnreadable(SetupError):
    """A file that is missing, or that the function may not read."""

    code = "FILE_UNREADABLE"


class File(ABC):
    """One version of a file.

    Nothing is held open between reads, because handling the rows may take minutes and S3 drops idle connections.
    """

    name: str
    size: int
    head: bytes
    # Never change how this is computed: it is part of each cursor, and so of the keys of emails and Stripe writes.
    version: str

    @abstractmethod
    def _block(self, offset: int) -> bytes:
        """Returns up to one block of bytes from `offset`. Raises FileChanged if the file has changed."""

    def chunks(self, offset: int, *, from_head: bool = False) -> Iterator[bytes]:
        if (from_head or self.size == len(self.head)) and offset < len(self.head):
            yield self.head[offset:]
            offset = len(self.head)
        while offset < self.size:
            block = self._block(offset)
            for start in range(0, len(block), _CHUNK_BYTES):
                yield block[start : start + _CHUNK_BYTES]
            offset += len(block)

    def changed(self) -> FileChanged:
        return FileChanged(
            f"{self.name} was changed or removed after this run began to read it, so its place in the file is lost. "
            "Cancel the run and start a new one, which reads from the top. Give each upload a name of its own."
        )

    def invalid(self, line: int, problem: str) -> FileInvalid:
        return FileInvalid(f"{self.name}, line {line}: {problem}")


class _DiskFile(File):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()
        try:
            if not self._path.is_file():
                raise FileUnreadable(f"There is no file at {self._path}. Give a file's path, or s3://bucket/key.")
            self._stamp = self._read_stamp()
            self.size = self._stamp[0]
            self.head = self._read(0, _CHUNK_BYTES)
        except OSError as error:
            raise FileUnreadable(f"{self.name} cannot be read: {error.strerror}. Check its permissions.") from error
        # The first bytes are part of the version, because a deployment package may give every file the same time.
        self.version = _version(repr(self._stamp).encode() + self.head)

    def _block(self, offset: int) -> bytes:
        return self._read(offset, _BLOCK_BYTES)

    def _read(self, offset: int, count: int) -> bytes:
        try:
            with self._path.open("rb") as stream:
                stream.seek(offset)
                data = stream.read(count)
            # Checked after the read, so that a write during it is seen.
            if self._read_stamp() == self._stamp and len(data) == min(count, self.size - offset):
                return data
        except FileNotFoundError:
            pass
        raise self.changed()

    def _read_stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


class _S3File(File):
    def __init__(self, url: str, client: Any) -> None:
        self.name = url
        bucket, _, key = url.removeprefix("s3://").partition("/")
        if not bucket or not key:
            raise SetupError(f"{url!r} names no object. Write it as s3://bucket/key.")
        self._client = client or s3_client()
        self._request = {"Bucket": bucket, "Key": key}
        try:
            answer, self.head = self._get(0, _CHUNK_BYTES)
        except ClientError as error:
            code = error.response["Error"]["Code"]
            if code in ("NoSuchKey", "NoSuchBucket", "AccessDenied"):
                raise FileUnreadable(
                    f"{url} cannot be read: S3 answered {code}. "
                    "Check the bucket and the path, and that the function's role allows s3:GetObject on it."
                ) from error
            if code != "InvalidRange":
                raise
            # S3 answers InvalidRange when the object is empty, since it has no first byte.
            self.size, self.head, self.version = 0, b"", _version(b"")
            return
        self.size = int(answer["ContentRange"].rpartition("/")[2]) if "ContentRange" in answer else len(self.head)
        self.version = _version(answer["ETag"].encode())
        self._request["IfMatch"] = answer["ETag"]

    def _block(self, offset: int) -> bytes:
        try:
            return self._get(offset, _BLOCK_BYTES)[1]
        except ClientError as error:
            if error.response["Error"]["Code"] in ("PreconditionFailed", "NoSuchKey", "InvalidRange"):
                raise self.changed() from error
            raise

    def _get(self, offset: int, count: int, tries: int = _TRIES) -> tuple[Any, bytes]:
        answer = self._client.get_object(**self._request, Range=f"bytes={offset}-{offset + count - 1}")
        try:
            return answer, answer["Body"].read()
        except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
            # Retried here, because botocore does not retry a failure that comes after the response's headers.
            if tries == 1:
                raise
        finally:
            answer["Body"].close()
        return self._get(offset, count, tries - 1)


def open_file(location: Location, client: Any) -> File:
    if isinstance(location, str) and location.startswith("s3://"):
        return _S3File(location, client)
    if not isinstance(location, str | os.PathLike):
        raise SetupError(f"The file's location is a {type(location).__name__}. Give a path, or s3://bucket/key.")
    if isinstance(location, str) and "://" in location:
        # The rest of a URL may hold a password or a signature.
        raise SetupError(f"A {location.partition(':')[0]}:// location cannot be read. Give a path, or s3://bucket/key.")
    return _DiskFile(Path(location))


@functools.cache
def s3_client() -> Any:
    config = Config(
        retries={"mode": "standard", "total_max_attempts": _TRIES},
        connect_timeout=2,
        read_timeout=10,
        tcp_keepalive=True,
    )
    return boto3.Session().client("s3", config=config)


def _version(facts: bytes) -> str:
    return hashlib.sha256(facts).hexdigest()[:16]
