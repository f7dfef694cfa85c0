"""The peers' venv. It has the project's Python and AWS libraries, so that only the peers themselves differ."""

import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

from proofs.tools import TOOLS, UV

_PINS = Path(__file__).with_name("peers.txt")
_SHARED = ("boto3", "botocore", "aws-lambda-powertools", "stripe", "requests")
MODULES = ("powertools", "dbos_workflow", "dbos_transactions", "durable")


@cache
def python():
    venv, shared = TOOLS / "peers", [f"{name}=={version(name)}" for name in _SHARED]
    for arguments in (
        ["venv", "--no-project", "--allow-existing", "--python", sys.executable, venv],
        ["pip", "install", "--compile-bytecode", "--python", venv, "--requirements", _PINS, *shared],
    ):
        if not UV.exists() or subprocess.run([UV, "--quiet", *arguments]).returncode:
            raise SystemExit(f"The peers could not be installed in {venv}. That needs PyPI, and first: make setup")
    return venv / "bin" / "python"


def versions():
    pins = dict(line.split("==") for line in _PINS.read_text().splitlines()[1:])
    return {name: pins[name] for name in ("dbos", "aws-durable-execution-sdk-python")} | {
        name: version(name) for name in ("aws-lambda-powertools", "boto3")
    }
