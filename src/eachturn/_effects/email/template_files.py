"""Finds the files of an app's email templates, and chooses among them for a locale. It needs no Jinja2.

The folder is listed once. A locale, or a name that a template includes, is only ever looked up in that listing, so
text from a row never becomes a path.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

FOLDER = "emails"
SUBJECT, TEXT, HTML = ".subject.txt", ".txt", ".html"
NOT_INSTALLED = "Email templates need Jinja2 and Babel. Install eachturn[templates], and run: eachturn sync"

# A language and its subtags. A POSIX locale's charset, as in pt_BR.UTF-8, is ignored.
_LOCALE = re.compile(r"([a-z]{2,3}(?:_[a-z0-9]{1,8}){0,5})(?:\.[a-z0-9_]{1,12})?")


def fallbacks(locale: str) -> list[str]:
    """For "pt-BR", returns "pt_br" and "pt". For text that is no locale, returns nothing."""
    found = _LOCALE.fullmatch(locale.strip().lower().replace("-", "_"))
    parts = found[1].split("_") if found else []
    return ["_".join(parts[:length]) for length in range(len(parts), 0, -1)]


class TemplateFiles:
    """The .txt and .html files under `emails/` in the app's package, by their paths within that folder."""

    def __init__(self, package_folders: Iterable[str | Path] = ()) -> None:
        self.paths = {
            path.relative_to(folder).as_posix(): path
            for folder in (Path(one, FOLDER) for one in package_folders)
            for path in sorted(folder.rglob("*"))
            if path.suffix in (TEXT, HTML) and not path.name.startswith(".") and path.is_file()
        }
        self.names = [name.removesuffix(SUBJECT) for name in self.paths if name.endswith(SUBJECT)]
        # In reverse order, so that pt_BR comes before pt-BR.
        self.folders = sorted({name.partition("/")[0] for name in self.paths if "/" in name}, reverse=True)

    def folders_for(self, locale: str) -> tuple[str, ...]:
        """The folders that serve a locale, the most specific first."""
        return tuple(one for tag in fallbacks(locale) for one in self.folders if fallbacks(one)[:1] == [tag])

    def find(self, name: str, folders: Iterable[str]) -> str | None:
        """The file of that name in the first of `folders` that has one, or else the default file."""
        return next((one for one in (*(f"{folder}/{name}" for folder in folders), name) if one in self.paths), None)
