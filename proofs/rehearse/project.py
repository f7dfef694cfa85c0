"""A SAM app's directory, and the commands run in it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from proofs.ministack import Ministack
from proofs.processes import process_group
from proofs.rehearse.checks import Failed, say
from proofs.rehearse.deployed import Deployed
from proofs.tools import install, installed

_COMMAND_SECONDS = 600


class Printed(NamedTuple):
    out: str
    errors: str


class Project:
    def __init__(self, aws: Ministack, directory: Path) -> None:
        self.aws = aws
        self.directory = directory
        self.bundle = directory / ".aws-sam" / "build" / "JobsFunction"
        self._tools = installed("sam")
        settings = directory / ".aws-sam-settings"
        settings.mkdir()
        # A recent time here stops SAM from asking the network for a newer version.
        (settings / "metadata.json").write_text(json.dumps({"lastVersionCheck": time.time()}))
        self._environment = aws.environment | {
            "PATH": os.pathsep.join((str(self._tools), os.environ["PATH"])),
            "PYTHONPATH": "",
            "__SAM_CLI_APP_DIR": str(settings),
            "SAM_CLI_TELEMETRY": "0",
            "SAM_CLI_POLL_DELAY": "0.5",
        }

    def run(self, *command: str | Path, exits: int = 0, **environment: str) -> Printed:
        """Runs a command in the app's directory, and fails unless it ends with the code `exits`."""
        with tempfile.TemporaryDirectory() as scratch:
            environment = self._environment | {"TMPDIR": scratch} | environment
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            with process_group(command, cwd=self.directory, env=environment, **streams) as process:
                try:
                    printed = Printed(*process.communicate(timeout=_COMMAND_SECONDS))
                except subprocess.TimeoutExpired as error:
                    raise Failed(f"{error}:\n{(error.stdout or b'')[-4000:].decode(errors='replace')}") from None
        if process.returncode != exits:
            line = " ".join(map(str, command))
            raise Failed(f"`{line}` exited with {process.returncode}:\n{printed.out[-3000:]}{printed.errors[-3000:]}")
        return printed

    def eachturn(self, *arguments: str, exits: int = 0) -> Printed:
        """Runs the command line of the copy of eachturn that is in this directory."""
        return self.run(sys.executable, "-m", "eachturn.cli", *arguments, exits=exits, PYTHONPATH="src")

    def event(self, name: str) -> dict[str, Any]:
        return dict(json.loads((self.directory / "events" / f"{name}.json").read_text()))

    def build(self) -> None:
        self.run(self._tools / "sam", "validate", "--lint")
        self.run(self._tools / "sam", "build")
        say("sam validate --lint and sam build passed")

    def build_quickly(self) -> None:
        """For a scenario that is not about the build: sam build copies the code, and uv installs the requirements."""
        requirements = (self.directory / "src" / "requirements.txt").rename(self.directory / "requirements.txt")
        self.run(self._tools / "sam", "build")
        install(self._tools / "python", requirements, self.bundle)

    def compile_bundle(self) -> None:
        """Compiles the bundle to bytecode, as docs/reference/performance.md suggests."""
        self.run(
            self._tools / "python", "-m", "compileall", "-q", "--invalidation-mode", "unchecked-hash", ".aws-sam/build"
        )

    def deploy(self, stack: str, parameters: Mapping[str, object]) -> Deployed:
        sam = self._tools / "sam"
        overrides = [f"{name}={value}" for name, value in parameters.items()]
        self.run(sam, "deploy", "--stack-name", stack, "--no-confirm-changeset", "--parameter-overrides", *overrides)
        say("sam deploy passed")
        _make_concurrency_a_number(self.aws)
        return Deployed(self.aws, stack)

    def import_from_bundle(self, *modules: str) -> None:
        """Imports the modules from the bundle alone. In a function, ministack's packages would hide a missing one."""
        self.run(self._tools / "python", "-SPBc", f"import {', '.join(modules)}", PYTHONPATH=str(self.bundle))


def _make_concurrency_a_number(aws: Ministack) -> None:
    """CloudFormation converts a parameter to its property's type. ministack keeps the text, and then cannot poll."""
    client = aws.client("lambda")
    for mapping in client.list_event_source_mappings()["EventSourceMappings"]:
        scaling = {name: int(value) for name, value in mapping["ScalingConfig"].items()}
        client.update_event_source_mapping(UUID=mapping["UUID"], ScalingConfig=scaling)
