"""`make dev`: `eachturn dev` on the sample app, after five days of its history. It takes the command's options."""

import argparse
import sys
from datetime import UTC, datetime
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "src"))

from demo.history import DAYS, live_through  # noqa: E402
from eachturn.cli.serve import dev  # noqa: E402

parser = argparse.ArgumentParser(prog="python -m demo.dev", description=__doc__)
parser.add_argument("--port", type=int)
parser.add_argument("--no-open", dest="open_browser", action="store_false")
parser.add_argument("--json", dest="as_json", action="store_true")

now = datetime.now(UTC)
dev(
    ROOT / "template.yaml",
    seed=ROOT / "demo/seed.yaml",
    now=now - DAYS,
    prepare=lambda stack: live_through(stack, until=now),
    **vars(parser.parse_args()),
)
