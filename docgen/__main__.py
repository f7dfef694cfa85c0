"""Rewrites the generated pages. With --check it writes nothing, and fails if a page is out of date."""

import argparse
import sys
from pathlib import Path

from docgen.pages import pages


def write(folder: Path, *, only_check: bool) -> None:
    wanted = {folder / name: text for name, text in pages().items()}
    stale = [path for path, text in wanted.items() if not path.exists() or path.read_text("utf-8") != text]
    if only_check and stale:
        sys.exit(f"Out of date: {', '.join(path.name for path in stale)}. Run: make docs")
    for path in stale:
        path.write_text(wanted[path], "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m docgen", description=__doc__)
    parser.add_argument("--check", action="store_true")
    write(Path(__file__).parents[1] / "docs/reference", only_check=parser.parse_args().check)
