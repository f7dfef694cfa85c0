"""Just enough HTTP. A request takes effect when it arrives, and its answer leaves one latency after that."""

import asyncio
import gc
import re
import selectors
import socket
import time
import traceback
import zlib
from collections import Counter

import msgspec

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_TARGET = re.compile(rb"\r\nx-amz-target: *\w+\.(\w+)", re.IGNORECASE)
_HEAD = (
    b"HTTP/1.1 %d -\r\nContent-Type: application/x-amz-json-1.0\r\nx-amzn-RequestId: benchmark\r\n"
    b"x-amz-crc32: %d\r\nContent-Length: %d\r\n\r\n"
)


class Refusal(Exception):
    def __init__(self, code, **fields):
        self.body = {"__type": f"com.amazonaws#{code}", "message": code, **fields}


class Service:
    """`operations` are AWS's calls. A call or a `control_` method may return a future, to answer later."""

    def __init__(self):
        self.latency, self.operations = 0, {}
        self._restart_counts()

    def _restart_counts(self):
        self.requests, self.delays, self.faults = Counter(), [], []
        self._since, self._cpu = time.monotonic(), time.process_time()

    def control_reset(self, latency):
        self.latency = latency
        self._restart_counts()
        self.empty()
        return {}

    def control_recount(self):
        """Starts the counts again, and keeps what is stored."""
        self._restart_counts()
        return {}

    def control_delay(self, latency):
        self.latency = latency
        return {}

    def answer(self, operation, body):
        return self.operations[operation](msgspec.json.decode(body))

    def last_latency(self):
        """How long the call that has just been answered should take."""
        return self.latency

    def control_report(self):
        return {
            "requests": self.requests,
            "faults": self.faults,
            "delays": self.delays,
            "cpu": time.process_time() - self._cpu,
            "wall": time.monotonic() - self._since,
        } | self.findings()

    def findings(self):
        return {}


class _Connection(asyncio.Protocol):
    def __init__(self, service, loop):
        self._service, self._loop, self._received = service, loop, b""

    def connection_made(self, transport):
        self._transport = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def data_received(self, data):
        self._received += data
        head, complete, body = self._received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if complete and len(body) >= (int(length[1]) if length else 0):
            self._received = b""
            self._take(head, body, self._loop.time())

    def _take(self, head, body, arrived):
        service, path = self._service, head.split(b" ", 2)[1].decode()
        control = path.startswith("/control/")
        try:
            if control:
                request = msgspec.json.decode(body)
                status, answer = 200, getattr(service, f"control_{path.removeprefix('/control/')}")(**request)
            else:
                operation = target[1].decode() if (target := _TARGET.search(head)) else path
                service.requests[operation] += 1
                status, answer = 200, service.answer(operation, body)
        except Refusal as refusal:
            status, answer = 400, refusal.body
        except Exception:
            # A call that is not served here must stop the benchmark, even if the caller swallows the error.
            service.faults.append(traceback.format_exc())
            status, answer = 400, Refusal("NotServed", message=service.faults[-1]).body
        if isinstance(answer, asyncio.Future):
            answer.add_done_callback(lambda done: self._transport.write(_response(status, done.result())))
        elif control:
            self._transport.write(_response(status, answer))
        else:
            self._loop.call_at(due := arrived + service.last_latency(), self._answer, _response(status, answer), due)

    def _answer(self, response, due):
        self._service.delays.append(self._loop.time() - due)
        self._transport.write(response)


def _response(status, answer):
    body = answer if isinstance(answer, bytes) else msgspec.json.encode(answer)
    return _HEAD % (status, zlib.crc32(body), len(body)) + body


def serve(kind, listener):
    # epoll rounds every wait up to a millisecond, and select does not.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    # A collection of all that is stored would look like a slow answer.
    gc.disable()
    service = kind()
    loop.run_until_complete(loop.create_server(lambda: _Connection(service, loop), sock=listener))
    loop.run_forever()
