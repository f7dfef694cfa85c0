"""`logs`: a run's lines in CloudWatch."""

import json
import sys
from dataclasses import asdict
from itertools import islice

from eachturn._model.encoding.codec import jsonable
from eachturn.cli.deployed import Deployed
from eachturn.cli.exits import Exit
from eachturn.cli.terminal import compact, console, text

_COLOURS = {"ERROR": "red", "WARNING": "yellow"}


def logs(
    deployed: Deployed,
    job: str,
    run: str | None,
    *,
    org: str | None,
    row: str | None,
    follow: bool,
    limit: int,
    as_json: bool,
) -> Exit:
    out, shown, lines = console(), 0, deployed.client.logs(job, run, org=org, row=row, follow=follow)
    try:
        for line in islice(lines, None if follow else limit):
            shown += 1
            if as_json:
                print(json.dumps(jsonable(asdict(line))), flush=True)
                continue
            fields = " ".join(f"{name}={compact(value)}" for name, value in line.fields.items() if value is not None)
            said = text(f"{line.at:%H:%M:%S} ", "dim") + text(line.message, _COLOURS.get(line.level or "", "bold"))
            out.print(said + text(f" {fields}".rstrip()))
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    if next(lines, None):
        print(f"These are the first {limit:,} lines. Raise --limit, or give --row.", file=sys.stderr)
    elif not shown:
        print(
            "CloudWatch has no such line. A new one can take some seconds to show, and old ones expire.",
            file=sys.stderr,
        )
    return Exit.OK
