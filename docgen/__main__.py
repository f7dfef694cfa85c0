"""Rewrites the generated pages. With --check it writes nothing, and fails if a page is out of date."""

import argparse
import sys
from pathlib import Path

from docgen.pages import pages

parser = argparse.ArgumentParser(prog="python -m docgen", description=__doc__)
parser.add_argument("--check", action="store_true")
parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "docs/reference")
options = parser.parse_args()

wanted = {options.folder / name: text for name, text in pages().items()}
stale = [path for path, text in wanted.items() if not path.exists() or path.read_text("utf-8") != text]
if options.check and stale:
    sys.exit(f"Out of date: {', '.join(path.name for path in stale)}. Run: make docs")
for path in stale:
    path.write_text(wanted[path], "utf-8")
