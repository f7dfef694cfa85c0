"""`python -m proofs.rehearse`. A scenario is a function of a scratch directory and a permission to go without."""

import argparse
import shutil
import signal
import tempfile
from pathlib import Path

from proofs.rehearse import sample, starter
from proofs.rehearse.checks import Failed, say
from proofs.tools import TOOLS

SCENARIOS = {"sample": sample.rehearse, "wheel": starter.from_wheel, "git": starter.from_git}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m proofs.rehearse", description="Deploy onto ministack and run.")
    parser.add_argument("--only", choices=SCENARIOS, help="run one scenario")
    parser.add_argument("--without", metavar="ACTION", help="take a permission, such as ses:SendEmail, from the role")
    options = parser.parse_args()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        for name in [options.only] if options.only else SCENARIOS:
            _rehearse(name, options.without)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    say("the rehearsal passed")


def _rehearse(name: str, without: str | None) -> None:
    say(f"rehearsing {name}")
    with tempfile.TemporaryDirectory(prefix="rehearse-") as scratch:
        try:
            SCENARIOS[name](Path(scratch), without)
        except Failed as failure:
            log = shutil.copy(Path(scratch, "ministack.log"), TOOLS / f"rehearse-{name}.log")
            raise SystemExit(f"The rehearsal failed. {failure}\nministack's log is in {log}") from None


if __name__ == "__main__":
    main()
