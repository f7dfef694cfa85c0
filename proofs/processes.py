"""Child processes that do not outlive a proof."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# Reads a pipe that only this process holds open, so the group dies even if this process is killed outright.
_WATCHDOG = "import os, signal; os.read(0, 1); os.killpg(0, signal.SIGKILL)"


@contextmanager
def process_group(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Starts a command, and on leaving kills it and all that it has started."""
    with (
        subprocess.Popen([sys.executable, "-Sc", _WATCHDOG], stdin=subprocess.PIPE, process_group=0) as watchdog,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=watchdog.pid, **options) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(watchdog.pid, signal.SIGKILL)
