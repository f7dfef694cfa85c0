"""A real PostgreSQL server, behind a relay that makes each round trip last as long as a put."""

import asyncio
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from proofs.processes import process_group

from benchmarks.servers.control import HOST, Control
from benchmarks.servers.serving import Service

_PATIENCE = 60


def programs():
    """The directory of PostgreSQL's programs."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if found := shutil.which("initdb") or next(reversed(installed), None):
        return Path(found).resolve().parent
    raise SystemExit(
        "The benchmark needs PostgreSQL's initdb. Install the server (apt-get install postgresql), or put it on PATH."
    )


@contextmanager
def started(environment):
    """Yields the URL of a new, empty database."""
    with ExitStack() as stack:
        # Not under TMPDIR, which the server's user may be unable to enter.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="eachturn-postgres-", dir="/tmp")))
        password = secrets.token_hex()
        (home / "password").write_text(password)
        options = {"cwd": home, "env": {}, "stdout": subprocess.DEVNULL}
        # PostgreSQL refuses to run as root.
        if os.geteuid() == 0:
            shutil.chown(home, "nobody")
            options["user"] = "nobody"
        account = ["--username=bench", "--pwfile=password", "--auth=password"]
        subprocess.run([programs() / "initdb", *account, "--encoding=UTF8", "--no-sync", "data"], check=True, **options)
        # -F turns off fsync: the relay's delay already stands for a durable write.
        command = [programs() / "postgres", "-D", "data", "-h", "", "-k", home, "-p", "5432", "-F", "-N", "200"]
        server = stack.enter_context(process_group(command, stderr=subprocess.DEVNULL, **options))
        stack.callback(server.wait)
        stack.callback(server.send_signal, signal.SIGQUIT)
        deadline = time.monotonic() + _PATIENCE
        while subprocess.run(
            [programs() / "pg_isready", "-h", home, "-p", "5432", "-U", "bench"], **options
        ).returncode:
            if server.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"PostgreSQL did not start. To see why, run: {' '.join(map(str, command))}")
            time.sleep(0.05)
        port = Control("postgres", environment)("open", path=str(home / ".s.PGSQL.5432"))["port"]
        yield f"postgresql://bench:{password}@{HOST}:{port}/postgres"


class Relay(Service):
    """Passes a request on at once, and holds its answer until one latency after the request arrived.

    A round trip is counted when an answer follows a request, so statements that are sent together count as one.
    """

    def empty(self):
        """The relay stores nothing."""

    def control_open(self, path):
        """Starts to relay from a new port to the server's socket."""

        async def listen():
            self._listener = await asyncio.start_server(partial(self._relay, path), HOST, 0, backlog=128)
            return {"port": self._listener.sockets[0].getsockname()[1]}

        return asyncio.ensure_future(listen())

    async def _relay(self, path, from_client, to_client):
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        from_server, to_server = await asyncio.open_unix_connection(path)
        due, asked = 0, False

        async def requests():
            nonlocal due, asked
            with suppress(ConnectionError):
                while data := await from_client.read(1 << 16):
                    due, asked = time.monotonic() + self.latency, True
                    to_server.write(data)
            to_server.close()

        async def answers():
            nonlocal asked
            with suppress(ConnectionError):
                while data := await from_server.read(1 << 16):
                    await asyncio.sleep(due - time.monotonic())
                    self.requests["round trip"] += asked
                    asked = False
                    to_client.write(data)
            to_client.close()

        await asyncio.gather(requests(), answers())
