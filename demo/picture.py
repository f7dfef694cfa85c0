"""`python -m demo.picture`: runs a job on the test stack, and draws `eachturn show` of it as docs/show.svg."""

import io
import re
import sys
from pathlib import Path

from rich.console import Console

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "src"))

from eachturn.cli.deployed import Deployed  # noqa: E402
from eachturn.cli.show import draw  # noqa: E402
from eachturn.testing import Stack  # noqa: E402
from invoicing import fill  # noqa: E402

JOB = "remind_overdue"
PICTURE = ROOT / "docs/show.svg"
QUIET = {"POWERTOOLS_LOG_LEVEL": "CRITICAL", "POWERTOOLS_METRICS_DISABLED": "true"}


def bad_night(stack):
    invoices = [row | {"billing_email": f"customer{n}@example.com"} for n, row in enumerate(fill.invoices(450), 1)]
    for invoice in invoices[40::150]:
        invoice["billing_email"] = invoice["billing_email"].replace("@", ".")
    for invoice in invoices[16::90]:
        del invoice["due_date"]
    stack.fill("invoices", invoices)
    stack.faults.lose_answer(310, operation="SendEmail")
    stack.run_to_end(JOB)


def self_contained(svg):
    """rich links to a font on the web, and to its own site."""
    svg = re.sub(r"\s*@font-face \{.*?\}|\s*<!--.*?-->", "", svg, flags=re.DOTALL)
    return re.sub(r"font-family: [^;]*", "font-family: Menlo, DejaVu Sans Mono, Liberation Mono, monospace", svg)


with Stack(ROOT / "template.yaml", env=QUIET) as opened:
    bad_night(opened)
    deployed = Deployed(opened.client)
    console = Console(record=True, width=130, file=io.StringIO())
    draw(console, deployed, opened.client.explain(JOB))
PICTURE.write_text(self_contained(console.export_svg(title=f"eachturn show {JOB}", unique_id="show")), encoding="utf-8")
print(f"Wrote {PICTURE.relative_to(ROOT)}.")
