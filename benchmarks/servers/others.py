"""Stripe, another company's API, and the AWS services that are only asked about the stack."""

import json
import time
from collections import Counter
from urllib.parse import parse_qs, urlsplit

from benchmarks.servers.serving import Refusal, Service

OUTPUTS = {
    "FunctionName": "jobs",
    "RunsTable": "RunsTable",
    "LogTable": "LogTable",
    "TurnQueueUrl": "turns",
    "DeadLetterQueueUrl": "dead",
    "ScheduleGroup": "group",
    "SchedulerRoleArn": "role",
    "FunctionArn": "function",
}
_PAGE = 100


class Api(Service):
    """Answers any write, and counts how often each was made."""

    def __init__(self):
        super().__init__()
        self.empty()

    def empty(self):
        self._ledger = Counter()

    def answer(self, operation, body):
        self._ledger[body] += 1
        made = {"id": f"pi_{self._ledger.total():024}", "object": "payment_intent", "status": "succeeded"}
        # About the size of a real PaymentIntent.
        return made | {f"field_{n}": "some value of Stripe's" for n in range(35)}

    def findings(self):
        return {"made": len(self._ledger), "duplicates": self._ledger.total() - len(self._ledger)}


class Aws(Service):
    """Secrets Manager, and the CloudFormation, Scheduler and Lambda of a stack whose `jobs` each have a schedule."""

    def __init__(self):
        super().__init__()
        self.empty()

    def empty(self):
        self._jobs = []
        self._listed = {"State": "ENABLED", "LastModificationDate": int(time.time())}

    def control_deploy(self, jobs):
        self._jobs = jobs
        return {}

    def answer(self, operation, body):
        url = urlsplit(operation)
        if operation == "GetSecretValue":
            return {"SecretString": "sk_test_benchmark"}
        if b"Action=DescribeStacks" in body:
            outputs = "".join(
                f"<member><OutputKey>{k}</OutputKey><OutputValue>{v}</OutputValue></member>" for k, v in OUTPUTS.items()
            )
            stack = f"<StackStatus>CREATE_COMPLETE</StackStatus><Outputs>{outputs}</Outputs>"
            stacks = f"<Stacks><member>{stack}</member></Stacks>"
            return f"<R><DescribeStacksResult>{stacks}</DescribeStacksResult></R>".encode()
        if url.path == "/schedules":
            query = {name: values[0] for name, values in parse_qs(url.query).items()}
            named, first = (
                [job for job in self._jobs if job.startswith(query.get("NamePrefix", ""))],
                int(query.get("NextToken", 0)),
            )
            more = {"NextToken": str(first + _PAGE)} if first + _PAGE < len(named) else {}
            return {"Schedules": [{"Name": job} | self._listed for job in named[first : first + _PAGE]]} | more
        if url.path.startswith("/schedules/") and (job := url.path.rpartition("/")[2]) in self._jobs:
            target = {"Input": json.dumps({"action": "fire", "job": job})}
            return {"Name": job, "ScheduleExpression": "cron(0 2 * * ? *)", "Target": target} | self._listed
        if url.path.startswith("/schedules/"):
            raise Refusal("ResourceNotFoundException")
        if url.path.endswith("/invocations") and (event := json.loads(body))["action"] == "describe":
            described = {"doc": "A job.", "params": None, "schedules": [], "after": [], "error": None}
            return {"jobs": [described | {"job": job} for job in self._jobs if event.get("job") in (None, job)]}
        raise NotImplementedError(operation)
