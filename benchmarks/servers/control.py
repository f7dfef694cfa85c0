"""The benchmark's own calls to a server. They are not delayed or counted, and need only the standard library."""

import json
import os
from http.client import HTTPConnection
from urllib.parse import urlsplit

HOST = "127.0.0.1"
# Seconds. A put's is the median measured from Lambda, and the others are assumed.
PUT = 0.0076
LATENCY = {
    "dynamodb": PUT,
    "sesv2": 0.050,
    "sqs": PUT,
    "stripe": 0.300,
    "api": 0.050,
    "aws": PUT,
    "durable": PUT,
    "postgres": PUT,
}


def variable(service):
    return f"AWS_ENDPOINT_URL_{service.upper()}"


def rows_table(rows, row_bytes=300):
    """The name under which the DynamoDB server generates so many rows of this size."""
    return f"rows-{rows}-{row_bytes}"


class Control:
    def __init__(self, service, environment=os.environ):
        self._connection = HTTPConnection(urlsplit(environment[variable(service)]).netloc, timeout=600)

    def __call__(self, operation, **request):
        self._connection.request("POST", f"/control/{operation}", json.dumps(request).encode())
        answer = self._connection.getresponse()
        body = json.load(answer)
        if answer.status != 200:
            raise SystemExit(f"A server refused {operation}: {body}")
        return body


def reset(environment=os.environ, *, delayed=True):
    """Empties every server and its counts."""
    for service, latency in LATENCY.items():
        Control(service, environment)("reset", latency=latency if delayed else 0)
