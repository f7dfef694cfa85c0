"""`eachturn check`: what would go wrong after a deploy, found before it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from yaml import YAMLError

from eachturn._deploy.check import run_checks
from eachturn.cli import Exit, fail
from eachturn.errors import SetupError, inert


def check(template: Path, parameters: list[str], *, as_json: bool) -> None:
    if malformed := [pair for pair in parameters if "=" not in pair]:
        fail(f"--parameter {malformed[0]!r} has no value. Write NAME=VALUE.")
    with reading(template):
        report = run_checks(template, dict(pair.split("=", 1) for pair in parameters), datetime.now(UTC))
    for line in json.dumps(asdict(report), indent=2).splitlines() if as_json else report.lines():
        print(inert(line))
    if report.problems:
        raise SystemExit(Exit.PROBLEM)


@contextmanager
def reading(template: Path) -> Iterator[None]:
    """Turns an error from reading the template into a one-line message, and ends the command."""
    if not template.is_file():
        fail(f"There is no {template}. Run this in the app's folder, give --template, or start with eachturn init.")
    try:
        yield
    except (YAMLError, UnicodeError, OSError) as error:
        fail(f"{template}, or a file that it needs, cannot be read: {' '.join(str(error).split())}", Exit.PROBLEM)
    except (ValueError, SetupError) as error:
        fail(str(error), Exit.PROBLEM)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        fail(f"{template} is not a valid SAM template ({error!r}). Run: sam validate --lint", Exit.PROBLEM)
