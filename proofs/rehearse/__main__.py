"""`python -m proofs.rehearse`. A scenario is a function of a scratch directory and a permission to go without."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from proofs.processes import process_group
from proofs.rehearse import sample, starter, upgrade
from proofs.rehearse.checks import Failed, say
from proofs.tools import ROOT, TOOLS

SCENARIOS = {
    "sample": sample.rehearse,
    "upgrade": upgrade.from_last_release,
    "upgrade-first": upgrade.from_first_release,
    "wheel": starter.from_wheel,
    "git": starter.from_git,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m proofs.rehearse", description="Deploy onto ministack and run.")
    parser.add_argument("--only", choices=SCENARIOS, help="run one scenario")
    parser.add_argument("--without", metavar="ACTION", help="take a permission, such as ses:SendEmail, from the role")
    options = parser.parse_args()
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        if options.only:
            _rehearse(options.only, options.without)
        else:
            # These three mostly wait, for a lease, a sweep and a retry, so the other two run meanwhile.
            with ExitStack() as waiting:
                for name in ("sample", "upgrade", "upgrade-first"):
                    waiting.enter_context(_meanwhile(name, options.without))
                _rehearse("wheel", options.without)
                _rehearse("git", options.without)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    say(f"{options.only or 'the rehearsal'} passed")


@contextmanager
def _meanwhile(name: str, without: str | None) -> Iterator[None]:
    """Runs a scenario in another process, and prints what it said once the block has ended."""
    command = [sys.executable, "-m", "proofs.rehearse", "--only", name, *(["--without", without] if without else [])]
    with tempfile.TemporaryDirectory(prefix="rehearse-", ignore_cleanup_errors=True) as scratch:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with process_group(command, cwd=ROOT, env=os.environ | {"TMPDIR": scratch}, **streams) as process:
            yield
            print(process.communicate()[0], end="", flush=True)
    if process.returncode:
        raise SystemExit(process.returncode)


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
