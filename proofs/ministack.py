"""ministack, an AWS emulator whose writes are atomic, on a free loopback port.

with ministack.running() as aws:
    aws.client("dynamodb").list_tables()
    subprocess.run(worker, env=aws.environment)
"""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import boto3
from botocore.config import Config

from proofs.processes import process_group
from proofs.tools import installed

HOST = "127.0.0.1"
REGION = "us-east-1"
_KEY = "test"
_START_SECONDS = 90


@dataclass(frozen=True)
class Ministack:
    port: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        """A child process's whole environment: this one's, with every AWS setting replaced by the emulator's."""
        return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _KEY,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": ",".join(filter(None, (HOST, os.environ.get("no_proxy") or os.environ.get("NO_PROXY")))),
        }

    def client(self, service: str) -> Any:
        """A client with the account's root key, which never repeats a call."""
        config = Config(retries={"total_max_attempts": 1}, read_timeout=120, proxies={})
        return boto3.Session(_KEY, _KEY, region_name=REGION).client(service, endpoint_url=self.url, config=config)

    def mail(self) -> list[dict[str, Any]]:
        """Every email that its SES has accepted."""
        return [email for emails in self._get("ses/messages")["messages"].values() for email in emails]

    def _get(self, path: str) -> Any:
        with build_opener(ProxyHandler({})).open(f"{self.url}/_ministack/{path}", timeout=30) as answer:
            return json.load(answer)


@contextmanager
def running(*, enforce_roles: bool = False, log: Path | None = None, **settings: str) -> Iterator[Ministack]:
    """An empty account. `settings` are environment variables for ministack, and for the functions that it runs."""
    # -P keeps this directory off the path, where this file would be taken for the emulator.
    command = [installed("ministack") / "python", "-P", Path(__file__).with_name("ministack_main.py")]
    with tempfile.TemporaryDirectory(prefix="ministack-", ignore_cleanup_errors=True) as scratch:
        aws = Ministack(_free_port(), log or Path(scratch, "ministack.log"))
        environment = aws.environment | {
            # Without these four it listens on every interface.
            "BIND_HOST": HOST,
            "MINISTACK_HOST": HOST,
            "SFTP_ENABLED": "0",
            "IOT_MTLS_ENABLED": "0",
            "GATEWAY_PORT": str(aws.port),
            "LAMBDA_EXECUTOR": "local",
            "AUTH": str(enforce_roles).lower(),
            "TMPDIR": scratch,
            "PYTHONPATH": "",
            **settings,
        }
        with (
            aws.log.open("w") as output,
            process_group(command, env=environment, cwd=scratch, stdout=output, stderr=subprocess.STDOUT) as server,
        ):
            _wait_until_up(aws, server)
            yield aws


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def _wait_until_up(aws: Ministack, server: subprocess.Popen[Any]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            aws._get("health")
            return
        time.sleep(0.1)
    raise SystemExit(f"ministack did not start. Its log ends:\n{aws.log.read_text()[-2000:]}")
