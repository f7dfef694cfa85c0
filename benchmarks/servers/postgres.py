"""A real PostgreSQL server for DBOS, behind a relay that makes each round trip last as long as a put."""

import asyncio
import os
import secrets
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from proofs.processes import process_group

from benchmarks.servers.control import HOST, PUT

_PATIENCE = 60


def programs():
    """The directory of PostgreSQL's programs."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if found := shutil.which("initdb") or next(reversed(installed), None):
        return Path(found).resolve().parent
    raise SystemExit(
        "DBOS needs PostgreSQL's initdb. Install the server (apt-get install postgresql), or put it on PATH."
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
        with socket.create_server((HOST, 0), backlog=128) as listener:
            relay = [sys.executable, "-m", __name__, str(listener.fileno()), home / ".s.PGSQL.5432"]
            stack.enter_context(process_group(relay, env=environment, pass_fds=[listener.fileno()]))
            port = listener.getsockname()[1]
        yield f"postgresql://bench:{password}@{HOST}:{port}/postgres"


async def _relay(listener, path):
    """Passes a request on at once, and holds its answer until a put's time after the request arrived."""

    async def connect(from_client, to_client):
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        from_server, to_server = await asyncio.open_unix_connection(path)
        due = 0

        async def requests():
            nonlocal due
            with suppress(ConnectionError):
                while data := await from_client.read(1 << 16):
                    due = time.monotonic() + PUT
                    to_server.write(data)
            to_server.close()

        async def answers():
            with suppress(ConnectionError):
                while data := await from_server.read(1 << 16):
                    await asyncio.sleep(due - time.monotonic())
                    to_client.write(data)
            to_client.close()

        await asyncio.gather(requests(), answers())

    await (await asyncio.start_server(connect, sock=listener)).serve_forever()


if __name__ == "__main__":
    descriptor, path = sys.argv[1:]
    # epoll rounds every wait up to a millisecond, and select does not.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    loop.run_until_complete(_relay(socket.socket(fileno=int(descriptor)), path))
