"""Sends one request with a limit on its time and its answer's size, and reports whether the request was sent."""

from __future__ import annotations

import logging
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from http.client import responses
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any, TypeVar

import requests
from msgspec import Struct, field
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool, HTTPSConnectionPool, PoolManager
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError, NameResolutionError

from eachturn._effects.http.answers import HttpAnswer, NoHttpAnswer

_CONNECT_SECONDS = 5
_CHUNK = 65_536

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in a thread that the caller can give up on. Resolving a name has no time limit of its own."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return future


class Destination(Struct, frozen=True, kw_only=True):
    patience: float
    max_bytes: int
    # The address to dial, which has been checked. Looking the name up again could give another.
    address: str | None = None
    # A call on a dead pooled connection fails like one whose answer was lost, so only a repeatable call may use one.
    pool: Adapter | None = None
    # `verify`, `cert` and `proxies`, as requests takes them.
    options: dict[str, Any] = field(default_factory=dict)


class _Watch:
    """Cuts the connection when the time is up. A socket's own time-out starts again with each byte."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.may_have_left = False
        self.expired = False
        self.sock: Any = None

    def expire(self) -> None:
        self.expired = True
        with suppress(OSError, TypeError):
            socket.socket.shutdown(self.sock, socket.SHUT_RDWR)


_WATCH: ContextVar[_Watch | None] = ContextVar("eachturn_http_watch", default=None)

# urllib3 logs each URL, which may be the secret.
for _name in ("urllib3.connectionpool", "urllib3.connection", "urllib3.poolmanager"):
    logging.getLogger(_name).addFilter(lambda _: _WATCH.get() is None)


class _Watched(HTTPConnection):
    def connect(self) -> None:
        watch, connecting = _WATCH.get(), in_background(super().connect)
        try:
            connecting.result(watch.patience if watch else None)
        except TimeoutError:
            connecting.add_done_callback(lambda _: self.close())
            raise

    def request(self, *args: Any, **kwargs: Any) -> None:
        if self.is_closed:
            self.connect()
        if watch := _WATCH.get():
            watch.sock = self.sock
            if watch.expired:
                raise TimeoutError
            watch.may_have_left = True
        super().request(*args, **kwargs)


class _WatchedTls(_Watched, HTTPSConnection):
    pass


class _Pool(HTTPConnectionPool):
    ConnectionCls = _Watched


class _TlsPool(HTTPSConnectionPool):
    ConnectionCls = _WatchedTls


@cache
def _trusted() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=requests.utils.DEFAULT_CA_BUNDLE_PATH)


class Adapter(HTTPAdapter):
    def __init__(self, address: str | None = None) -> None:
        self._address = address
        super().__init__(pool_maxsize=64)
        _watch_pools(self.poolmanager)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        return _watch_pools(super().proxy_manager_for(proxy, **options))

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        attributes: Any = super().build_connection_pool_key_attributes(request, verify, cert)
        host, options = attributes
        if host["scheme"] == "https":
            options |= {"server_hostname": host["host"]} if self._address else {}
            options |= {"ssl_context": _trusted()} if verify is True and not cert else {}
        return host | {"host": self._address or host["host"]}, options

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        # Otherwise every new connection would read the certificate authorities from disk again.
        if verify is not True or cert:
            super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]


def _watch_pools(manager: PoolManager) -> PoolManager:
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
    return manager


def deliver(request: requests.PreparedRequest, route: Destination) -> HttpAnswer | NoHttpAnswer:
    adapter, watch = route.pool or Adapter(route.address), _Watch(route.patience)
    timer, token = threading.Timer(route.patience, watch.expire), _WATCH.set(watch)
    timer.daemon = True
    timer.start()
    try:
        timeout = (min(_CONNECT_SECONDS, route.patience), route.patience)
        with adapter.send(request, stream=True, timeout=timeout, **route.options) as response:
            if watch.expired:
                raise TimeoutError
            body = _body(response, route.max_bytes)
            status = response.status_code
            reason = None if response.reason == responses.get(status) else response.reason
            return HttpAnswer(status, dict(response.headers), None if watch.expired else body, reason=reason)
    except (OSError, HTTPError, ValueError) as error:
        return NoHttpAnswer(_cause(error, watch, route), left=watch.may_have_left)
    finally:
        timer.cancel()
        _WATCH.reset(token)
        if route.pool is None:
            adapter.close()


def _body(response: requests.Response, most: int) -> bytes | None:
    body = bytearray()
    try:
        for chunk in response.iter_content(_CHUNK):
            body += chunk
            if len(body) > most:
                return None
    except (OSError, HTTPError):
        return None
    return bytes(body)


def _cause(error: BaseException, watch: _Watch, route: Destination) -> str:
    """Describes the failure without the library's message, which quotes a URL that may be secret."""
    if watch.may_have_left:
        timed_out = watch.expired or isinstance(error, requests.Timeout)
        return f"no answer came in {route.patience:g} seconds" if timed_out else "the connection broke"
    if isinstance(error, requests.exceptions.SSLError):
        return "the TLS handshake failed"
    if isinstance(getattr(next(iter(error.args), None), "reason", None), NameResolutionError):
        return "its name does not resolve"
    return "no connection was made"


# Through a NAT64 gateway, these reach the IPv4 address in their last four bytes.
_NAT64 = ip_network("64:ff9b::/96")


def is_allowed(address: str, allow: Sequence[str]) -> bool:
    """Whether a URL from a row or a redirect may lead to this address: it is public, or in `allow`."""
    reached = _reached(ip_address(address))
    is_site_local = isinstance(reached, IPv6Address) and reached.is_site_local
    is_public = reached.is_global and not (reached.is_multicast or reached.is_reserved or is_site_local)
    return is_public or any(reached in ip_network(network) for network in allow)


def _reached(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address
