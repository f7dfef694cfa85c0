"""`python -m benchmarks.servers SERVICE FD`: serves on a listening socket that the parent opened."""

import socket
import sys

from benchmarks.servers.durable import Durable
from benchmarks.servers.dynamodb import DynamoDB
from benchmarks.servers.others import Api, Aws
from benchmarks.servers.postgres import Relay
from benchmarks.servers.serving import serve
from benchmarks.servers.ses import Ses
from benchmarks.servers.sqs import Sqs

service, descriptor = sys.argv[1:]
kinds = {
    "dynamodb": DynamoDB,
    "sesv2": Ses,
    "sqs": Sqs,
    "stripe": Api,
    "api": Api,
    "aws": Aws,
    "durable": Durable,
    "postgres": Relay,
}
serve(kinds[service], socket.socket(fileno=int(descriptor)))
