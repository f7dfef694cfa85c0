"""Makes reads that do not depend on each other at the same time, since a page mostly waits for its round trips."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 16


class Readers(ThreadPoolExecutor):
    """A pool whose threads see the caller's context variables."""

    def __init__(self) -> None:
        super().__init__(_THREADS)

    def start(self, read: Callable[..., R], *arguments: Any) -> Future[R]:
        return self.submit(copy_context().run, read, *arguments)


def in_parallel(read: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """What `read` gives for each item, in their order."""
    with Readers() as readers:
        return [future.result() for future in [readers.start(read, item) for item in items]]
