"""A deployed stack, seen only through AWS's own APIs."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from boto3.dynamodb.types import TypeDeserializer

from proofs.ministack import Ministack
from proofs.rehearse.checks import Failed, expect, wait_for

Item = dict[str, Any]


class Deployed:
    def __init__(self, aws: Ministack, name: str) -> None:
        self.aws = aws
        self.name = name
        self._dynamodb, self._lambda = aws.client("dynamodb"), aws.client("lambda")
        (stack,) = aws.client("cloudformation").describe_stacks(StackName=name)["Stacks"]
        self.outputs = {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}

    def invoke(self, event: Mapping[str, Any]) -> Item:
        answer = self._lambda.invoke(FunctionName=self.outputs["FunctionName"], Payload=json.dumps(event))
        payload = json.load(answer["Payload"])
        if "FunctionError" in answer:
            raise Failed(f"The function failed on {json.dumps(event)}: {payload.get('errorMessage', payload)}")
        return dict(payload)

    def items(self, table: str) -> list[Item]:
        pages = self._dynamodb.get_paginator("scan").paginate(TableName=self.outputs[table], ConsistentRead=True)
        return [_plain(item) for page in pages for item in page["Items"]]

    def item(self, table: str, **key: str) -> Item | None:
        wire = {name: {"S": value} for name, value in key.items()}
        found = self._dynamodb.get_item(TableName=self.outputs[table], Key=wire, ConsistentRead=True)
        return _plain(found["Item"]) if "Item" in found else None

    def when(self, run: Item, status: str, *, through: Iterable[str] = ("queued", "running"), seconds: int) -> Item:
        """Waits for the run to have this status, and returns it. A status that is not in `through` fails at once."""

        def look() -> Item | None:
            stored = self.item("RunsTable", job=run["job"], run=run["run"])
            if stored is None:
                raise Failed(f"The runs table has no run {run['run']} of {run['job']}.")
            if stored["status"] != status and stored["status"] not in through:
                cause = stored.get("error") or stored.get("failures", [])[:1]
                raise Failed(f"The run of {run['job']} is {stored['status']}, not {status}: {cause}")
            return stored if stored["status"] == status else None

        return wait_for(f"the run of {run['job']} to be {status}", look, seconds)

    def expect_one_email_each(self, subject: str, addresses: Iterable[str]) -> None:
        """Requires that each address got exactly one email with these words in its subject."""
        got = Counter(to for email in self.aws.mail() if subject in email["Subject"] for to in email["To"])
        wanted = Counter(addresses)
        expect(f"Emails about {subject!r} that never came", sorted(wanted - got), [])
        expect(f"Emails about {subject!r} that came twice, or to a stranger", sorted(got - wanted), [])

    def dead_letters(self) -> int:
        name, url = "ApproximateNumberOfMessages", self.outputs["DeadLetterQueueUrl"]
        return int(self.aws.client("sqs").get_queue_attributes(QueueUrl=url, AttributeNames=[name])["Attributes"][name])

    def take_from_role(self, action: str) -> None:
        iam = self.aws.client("iam")
        function = self._lambda.get_function_configuration(FunctionName=self.outputs["FunctionName"])
        role = function["Role"].rpartition("/")[2]
        granted: set[str] = set()
        for name in iam.list_role_policies(RoleName=role)["PolicyNames"]:
            policy = iam.get_role_policy(RoleName=role, PolicyName=name)["PolicyDocument"]
            for statement in policy["Statement"]:
                actions = [statement["Action"]] if isinstance(statement["Action"], str) else statement["Action"]
                granted.update(actions)
                statement["Action"] = [other for other in actions if other != action]
            policy["Statement"] = [statement for statement in policy["Statement"] if statement["Action"]]
            iam.put_role_policy(RoleName=role, PolicyName=name, PolicyDocument=json.dumps(policy))
        if action not in granted:
            raise SystemExit(f"The role does not grant {action!r}. Name one of: {', '.join(sorted(granted))}.")


def _plain(item: Item) -> Item:
    return dict(TypeDeserializer().deserialize({"M": item}))
