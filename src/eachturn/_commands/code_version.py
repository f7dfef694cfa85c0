"""Tells one deploy from another, for a run's timeline and for approvals. Lambda's version is nearly always $LATEST."""

import hashlib
import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from eachturn._model.encoding.codec import cut
from eachturn._store.runtime import Runtime

# Where Lambda unpacks a function's layers.
_LAYERS = Path("/opt/python")


def code_version(runtime: Runtime) -> str:
    """EACHTURN_VERSION, or else a digest of the app's package and of the versions of the libraries deployed with it."""
    return runtime.once("code version", lambda: cut(runtime.settings.version or _digest(runtime.settings.app), 64))


def _digest(package: str) -> str:
    try:
        folders = [Path(one) for one in getattr(find_spec(package), "submodule_search_locations", None) or ()]
    except Exception:
        # The turn itself reports a package that cannot be imported.
        return "unknown"
    parts = []
    for folder in folders:
        parts += [(file.relative_to(folder).as_posix(), _digest_of_file(file)) for file in _files(folder)]
        parts += [(name, "") for name in _libraries(folder.parents[package.count(".")])]
    return hashlib.sha256(ascii(sorted(parts)).encode()).hexdigest()[:8]


def _files(folder: Path) -> Iterator[Path]:
    """Every file but Python's own caches, which can appear without a deploy."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (file for name in names if (file := Path(parent, name)).is_file())


def _digest_of_file(file: Path) -> str:
    digest = hashlib.sha256()
    try:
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
