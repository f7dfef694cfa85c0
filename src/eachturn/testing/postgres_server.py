"""The PostgreSQL server that tests and `eachturn dev` use: a throwaway one on loopback, or one that is given."""

import atexit
import functools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Self

from eachturn.errors import SetupError

GIVEN_URL = "EACHTURN_TEST_POSTGRES_URL"

_DEBIAN = Path("/usr/lib/postgresql")
# SCRAM would add some milliseconds to each connection, and the password never leaves loopback.
_INITDB = "-U tests --pwfile=password --auth=password -E UTF8 --locale=C --no-sync"
# Sorts text as RDS does by default, with "a" before "B", whichever locales this machine has.
_ENGLISH = "--locale-provider=icu --icu-locale=en-US"
# Nothing here has to survive a power cut. A commit still survives a crash of the server itself.
_SETTINGS = """
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
fsync = off
full_page_writes = off
max_connections = 200
shared_buffers = 32MB
timezone = 'UTC'
"""
# Waits for its input to close, which happens however this process ends, and then removes the server.
_JANITOR = 'read _; "$0" stop --silent -D data -m immediate; cd / && rm -rf "$1"'


def find_pg_ctl() -> str | None:
    """Returns the `pg_ctl` on PATH, or else that of the newest version which Debian's packages have installed."""
    installed = [path for path in _DEBIAN.glob("*/bin/pg_ctl") if path.parts[-3].isdigit()]
    newest = max(installed, key=lambda path: int(path.parts[-3]), default=None)
    # A package of the client alone, such as Homebrew's libpq, has a pg_ctl and no server.
    found = (Path(path).resolve() for path in (shutil.which("pg_ctl"), newest) if path)
    return next((str(path) for path in found if path.with_name("postgres").exists()), None)


@functools.cache
def own_server() -> "PostgresServer":
    """Returns this process's server, which the first call starts."""
    server = PostgresServer().__enter__()
    atexit.register(server.__exit__)
    return server


class PostgresServer:
    """A new server on a free port of loopback. A context manager, which removes the server and all its data."""

    def __enter__(self) -> Self:
        pg_ctl = find_pg_ctl()
        if pg_ctl is None or os.name != "posix":
            raise SetupError(
                "This app has a database, and no PostgreSQL server was found to stand in for it. Install one "
                "(`apt-get install postgresql` or `brew install postgresql`) so that pg_ctl is on PATH, or set "
                f"{GIVEN_URL} to the URL of a server for tests, whose user may create databases."
            )
        # Windows has no such module, and can still use a server that is given.
        import pwd

        self._pg_ctl, password = pg_ctl, secrets.token_hex()
        # PostgreSQL refuses to run as root, and the user that it runs as instead may be unable to enter TMPDIR.
        nobody = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self._home = Path(tempfile.mkdtemp(prefix="eachturn-postgres-", dir="/tmp" if nobody else None))
        (self._home / "password").write_text(password)
        # In a session of its own, so that Ctrl-C leaves the janitor to do its work.
        self._process: dict[str, Any] = {"cwd": self._home, "start_new_session": True}
        self._process["env"] = {"PATH": os.defpath, "LC_ALL": "C"}
        if nobody:
            self._process |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self._home, self._home / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        janitor, quiet = ["sh", "-c", _JANITOR, pg_ctl, str(self._home)], subprocess.DEVNULL
        self._janitor = subprocess.Popen(janitor, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, **self._process)
        try:
            try:
                self._control("initdb", "-o", f"{_INITDB} {_ENGLISH}")
            except SetupError:
                # The server is older than version 15, or was built without ICU.
                self._control("initdb", "-o", _INITDB)
            with socket.create_server(("127.0.0.1", 0)) as free:
                self.port: int = free.getsockname()[1]
            with (self._home / "data/postgresql.conf").open("a") as settings:
                settings.write(f"{_SETTINGS}port = {self.port}\n")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        self.url = f"postgresql://tests:{password}@127.0.0.1:{self.port}/postgres"
        return self

    def __exit__(self, *_: object) -> None:
        self._janitor.communicate()

    def start(self) -> None:
        """Starts the server, on the same port as before, and returns when it takes connections."""
        self._control("start", "--wait", "-l", "log")

    def stop(self) -> None:
        """Stops the server as a crash would. What was committed is there after `start`."""
        self._control("stop", "-m", "immediate")

    def _control(self, *arguments: str) -> None:
        command = [self._pg_ctl, "--silent", "-D", "data", *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **self._process)
        if done.returncode:
            log = self._home / "log"
            raise SetupError(
                f"`{self._pg_ctl} {arguments[0]}` failed. Mend that, or set {GIVEN_URL} to the URL of a server for "
                f"tests. It said:\n{done.stderr}{log.read_text(errors='replace') if log.exists() else ''}"
            )
