"""What can stand between the function and a PostgreSQL server of the test's own: a proxy that breaks, and PgBouncer."""

import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

HOST = "127.0.0.1"
# A write that takes one statement has no COMMIT. The Sync message that follows the statement commits it.
_ONE_STATEMENT = b"eachturn_marked"
_COMMIT = re.compile(rb"COMMIT[\0;]|" + _ONE_STATEMENT)
_SYNC, _FLUSH = b"S\0\0\0\4", b"H\0\0\0\4"


def at_port(url, port):
    return url.replace(f"{HOST}:{urlsplit(url).port}", f"{HOST}:{port}")


def wait_until(condition, what):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, f"It never came about that {what}."
        threading.Event().wait(0.005)


def _cut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Commit:
    """A COMMIT that the proxy has taken from a client. Its connection is closed once the fault has returned."""

    def __init__(self, client, server, data):
        self._client, self._server, self._data = client, server, data
        self.answered = threading.Event()

    def deliver(self):
        """Passes it to the server, and drops the answer."""
        self._send(self._data)

    def leave_in_flight(self):
        """Has the server do all but commit, and hangs up on the client."""
        if _ONE_STATEMENT in self._data:
            assert self._data.endswith(_SYNC)
            self._send(self._data.removesuffix(_SYNC) + _FLUSH)
            self._data = _SYNC
        self.hang_up()

    def hang_up(self):
        """Closes the client's side alone, so the server notices nothing."""
        _cut(self._client)

    def _send(self, data):
        self.answered.clear()
        self._server.sendall(data)
        assert self.answered.wait(20), "The server did not answer."


class Proxy:
    """Passes bytes on to a port of loopback, and hands the COMMIT of one write to a fault. A context manager."""

    def __init__(self, port):
        self._target, self._listener = (HOST, port), socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._lock, self._fault, self._left = threading.Lock(), None, 0
        self._struck, self._errors, self._is_over = [], [], False
        self._clients, self._holds_later_commits = [], False
        # How often a client has sent again after an answer.
        self.round_trips, self._answered = 0, set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _cut(self._listener)
        self._listener.close()

    @contextmanager
    def striking(self, nth, fault, holds_later_commits=False):
        """Calls `fault` with the `nth` COMMIT from now. Gives a list that then holds that COMMIT.

        With `holds_later_commits`, no later COMMIT reaches the server until the fault has returned, however slow it is.
        """
        self._struck, self._errors, self._is_over = [], [], False
        self._fault, self._left, self._holds_later_commits = fault, nth, holds_later_commits
        try:
            yield self._struck
        finally:
            self._left, self._holds_later_commits = 0, False
            wait_until(lambda: not self._struck or self._is_over, "the fault ended")
        if self._errors:
            raise self._errors[0]

    def hang_up_on_all(self):
        for client in list(self._clients):
            _cut(client)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        self._clients.append(client)
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            for side in (client, server):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            taken = []
            answers = threading.Thread(target=self._answer, args=(client, server, taken), daemon=True)
            answers.start()
            try:
                has_written = False
                while data := client.recv(65_536):
                    if client in self._answered:
                        self._answered.remove(client)
                        self.round_trips += 1
                    # SQLAlchemy commits too, when it looks up types on its first connection.
                    has_written = has_written or b"eachturn_markers" in data
                    if has_written and self._is_struck(data):
                        taken.append(Commit(client, server, data))
                        self._strike(taken[0])
                        return
                    server.sendall(data)
            finally:
                _cut(server)
                answers.join()

    def _answer(self, client, server, taken):
        with suppress(OSError):
            while data := server.recv(65_536):
                if taken:
                    taken[0].answered.set()
                else:
                    self._answered.add(client)
                    client.sendall(data)
        _cut(client)

    def _is_struck(self, data):
        if not _COMMIT.search(data):
            return False
        with self._lock:
            self._left -= 1
            left = self._left
        if left < 0 and self._holds_later_commits:
            wait_until(lambda: self._is_over, "the fault ended")
        return left == 0

    def _strike(self, commit):
        self._struck.append(commit)
        try:
            self._fault(commit)
        except Exception as error:
            self._errors.append(error)
        self._is_over = True


@contextmanager
def pgbouncer(url):
    """Runs PgBouncer in transaction mode in front of the server at `url`, and gives its port.

    It has fewer connections than a loop has threads, and hands them out in turn, so no session's state can last.
    """
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if program is None:
        pytest.skip("PgBouncer is not installed.")
    server = urlsplit(url)
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    # It refuses to run as root, and the user that it runs as instead may be unable to enter TMPDIR.
    user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(dir="/tmp" if user else None) as home:
        Path(home, "users").write_text(f'"{server.username}" "{server.password}"\n')
        Path(home, "settings").write_text(
            f"[databases]\n* = host={HOST} port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 2\n"
            "server_round_robin = 1\nserver_reset_query = DISCARD ALL\nserver_reset_query_always = 1\n"
        )
        if user:
            os.chown(home, user, -1)
        with subprocess.Popen([program, "--quiet", "settings"], cwd=home, user=user) as process:
            try:
                wait_until(lambda: _is_listening(port), "PgBouncer listened")
                yield port
            finally:
                process.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
