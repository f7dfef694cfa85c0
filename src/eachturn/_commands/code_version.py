"""Tells one deploy from another, for a run's timeline and for approvals. Lambda's version is nearly always $LATEST."""

import hashlib
import os
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from eachturn._model.encoding.codec import cut
from eachturn._model.run import Run
from eachturn._store.runtime import Runtime

# Where Lambda unpacks a function's layers.
_LAYERS = Path("/opt/python")
# Without an approval, only this many files are read, and a larger file than this is known by its size.
_MOST_FILES, _MOST_BYTES = 300, 100_000
_FIRST_FOLDERS = ("jobs", "emails")


def code_version(runtime: Runtime, run: Run) -> str:
    """EACHTURN_VERSION, or else a digest of the app's package and of the versions of the libraries deployed with it.

    Only an approval needs every byte. Any other run gets a digest whose cost does not grow with the package, and which
    is the same one if the package is small.
    """
    settings, is_exact = runtime.settings, bool(run.policy.approval)
    name = "exact code version" if is_exact else "code version"
    return runtime.once(name, lambda: cut(settings.version or _digest(settings.app, is_exact=is_exact), 64))


def _digest(package: str, *, is_exact: bool) -> str:
    try:
        folders = [Path(one) for one in getattr(find_spec(package), "submodule_search_locations", None) or ()]
    except Exception:
        # The turn itself reports a package that cannot be imported.
        return "unknown"
    parts = []
    for folder in folders:
        for file in islice(_files(folder), None if is_exact else _MOST_FILES):
            parts.append((file.relative_to(folder).as_posix(), _digest_of_file(file, is_exact=is_exact)))
        parts += [(name, "") for name in _libraries(folder.parents[package.count(".")])]
    return hashlib.sha256(ascii(sorted(parts)).encode()).hexdigest()[:8]


def _files(folder: Path) -> Iterator[Path]:
    """Every file but Python's own caches, which can appear without a deploy. The order is the same on any machine."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__"}, key=lambda name: (name not in _FIRST_FOLDERS, name))
        yield from (file for name in sorted(names) if (file := Path(parent, name)).is_file())


def _digest_of_file(file: Path, *, is_exact: bool) -> str:
    digest = hashlib.sha256()
    try:
        if not is_exact and (size := file.stat().st_size) > _MOST_BYTES:
            return f"{size} bytes"
        with file.open("rb") as opened:
            while block := opened.read(1 << 20):
                digest.update(block)
    except OSError:
        # The job cannot read it either.
        return "unreadable"
    return digest.hexdigest()


def _libraries(bundle: Path) -> list[str]:
    """Names such as stripe-12.0.0.dist-info. The runtime's own are left out, as AWS changes those without a deploy."""
    places = (bundle, _LAYERS, *_LAYERS.glob("lib/*/site-packages"))
    return [one.name for place in places for one in place.glob("*.dist-info")]
