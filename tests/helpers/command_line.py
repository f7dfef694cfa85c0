"""The `eachturn` command against a test stack, with the AWS calls that the stack does not answer."""

import io
import json
import os
import re
import shlex
from types import SimpleNamespace
from unittest.mock import patch
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from botocore.awsrequest import AWSResponse
from botocore.exceptions import ReadTimeoutError
from moto.core.botocore_stubber import MockRawResponse
from typer.testing import CliRunner

from eachturn.cli.commands import app
from eachturn.testing.account import OWN_CLIENT

STACK = "eachturn-test"


class Keyboard(io.BytesIO):
    def isatty(self):
        return True


class CommandLine:
    """Call it with a command's words. While a command reads the runs table, the stack takes its turns."""

    def __init__(self, stack, monkeypatch):
        self.stack = stack
        self.calls, self.events = [], []
        self.denied, self.throttled_once = set(), set()
        self.takes_turns = True
        self.throttles = 0
        self.loses_answers = self.drops_client_context = False
        self.outputs = stack._outputs
        self.outputs |= {
            "FunctionName": "jobs",
            "RunsTable": os.environ["EACHTURN_RUNS_TABLE"],
            "LogTable": os.environ["EACHTURN_LOG_TABLE"],
            "TurnQueueUrl": os.environ["EACHTURN_QUEUE_URL"],
            "DeadLetterQueueUrl": next(url for url in stack.client("sqs").list_queues()["QueueUrls"] if "Dead" in url),
            "AlarmTopic": "arn:aws:sns:us-east-1:123456789012:alarms",
        }
        self.subscription = "arn:aws:sns:us-east-1:123456789012:alarms:1"
        quota = {"Max24HourSend": 50_000, "MaxSendRate": 14, "SentLast24Hours": 10}
        self.account = {"SendingEnabled": True, "ProductionAccessEnabled": True, "SendQuota": quota}
        self.verified = {"example.com"}
        self.dkim = {"Status": "SUCCESS", "SigningEnabled": True}
        self._send = stack._wire.send_aws
        monkeypatch.setattr(stack._wire, "send_aws", self._answer)
        # The function shares this process, and would write into the command's output.
        monkeypatch.setitem(os.environ, "POWERTOOLS_METRICS_DISABLED", "true")
        monkeypatch.setitem(os.environ, "EACHTURN_STACK", STACK)

    def __call__(self, *words, typed=None):
        """With `typed`, the command runs as on a terminal, where a person gives that answer."""
        self.calls.clear()
        keyboard = io.BytesIO() if typed is None else Keyboard(typed.encode())
        with patch("typer.testing.make_input_stream", return_value=keyboard):
            return CliRunner().invoke(app, words, catch_exceptions=False, prog_name="eachturn")

    def json(self, *words):
        return json.loads(self(*words, "--json").stdout)

    def suggested(self, text):
        """The words of each command in some output, or in a notice."""
        return [shlex.split(line) for line in re.findall(r"^ *eachturn (.*)", text, re.MULTILINE)]

    def follow(self, *words, choice=0):
        """Runs a command, and then one that it suggests."""
        return self(*self.suggested(self(*words).stdout)[choice])

    def _answer(self, request):
        if request.agent == OWN_CLIENT or self.stack._wire.invocation:
            return self._send(request)
        operation = request.operation.name
        self.calls.append(SimpleNamespace(operation=operation, request=request))
        if operation in self.denied:
            denial = {"__type": "AccessDeniedException", "message": f"Not authorized to perform {operation}"}
            return _response(request, json.dumps(denial), 403, {"x-amzn-errortype": "AccessDeniedException"})
        if operation in self.throttled_once:
            self.throttled_once.remove(operation)
            return _response(request, "{}", 429, {"x-amzn-errortype": "TooManyRequestsException"})
        if operation == "GetItem" and self.takes_turns:
            self.stack.take_turn()
        return getattr(self, f"_{operation}", self._send)(request)

    def _Invoke(self, request):
        if self.throttles:
            self.throttles -= 1
            return _response(request, "{}", 429, {"x-amzn-errortype": "TooManyRequestsException"})
        self.events.append(json.loads(request.body))
        if self.drops_client_context:
            del request.headers["X-Amz-Client-Context"]
        answer = self._send(request)
        if self.loses_answers:
            raise ReadTimeoutError(endpoint_url=request.url)
        return answer

    def _DescribeStacks(self, request):
        if (name := dict(parse_qsl(request.body)).get("StackName", STACK)) != STACK:
            error = f"<Code>ValidationError</Code><Message>Stack with id {escape(name)} does not exist</Message>"
            return _response(request, f"<ErrorResponse><Error>{error}</Error></ErrorResponse>", 400)
        return self._send(request)

    def _ListSubscriptionsByTopic(self, request):
        member = f"<member><SubscriptionArn>{self.subscription}</SubscriptionArn></member>"
        return _result(request, f"<Subscriptions>{member}</Subscriptions>")

    def _GetFunctionConfiguration(self, request):
        variables = {name: value for name, value in os.environ.items() if name.startswith(("EACHTURN_", "BILLING_"))}
        return _response(request, json.dumps({"Environment": {"Variables": variables}}))

    def _GetAccount(self, request):
        return _response(request, json.dumps(self.account))

    def _GetEmailIdentity(self, request):
        if request.url.rpartition("/")[2].replace("%40", "@") in self.verified:
            return _response(request, json.dumps({"VerifiedForSendingStatus": True, "DkimAttributes": self.dkim}))
        return _response(request, "{}", 404, {"x-amzn-errortype": "NotFoundException"})


def _result(request, body):
    name = request.operation.name
    return _response(request, f"<{name}Response><{name}Result>{body}</{name}Result></{name}Response>")


def _response(request, body, status=200, headers=None):
    return AWSResponse(request.url, status, headers or {}, MockRawResponse(body))
