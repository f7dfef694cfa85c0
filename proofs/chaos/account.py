"""The emulated account: making its tables, and reading and changing them as somebody other than the function."""

from typing import Any

from boto3.dynamodb.types import TypeDeserializer, TypeSerializer

from eachturn._deploy.template import Template
from proofs.chaos.database import Database
from proofs.chaos.workload import DYNAMODB, GOOD_CARD, OWNER, STALE_TOTAL, Item, Job, address
from proofs.ministack import Ministack
from proofs.tools import ROOT

RUNS_TABLE, LOG_TABLE = "RunsTable", "LogTable"
_BATCH = 25
_BY_STATUS = {
    "IndexName": "by-status",
    "KeySchema": [{"AttributeName": "status", "KeyType": "HASH"}, {"AttributeName": "created_at", "KeyType": "RANGE"}],
    "Projection": {"ProjectionType": "ALL"},
}


class Account:
    def __init__(self, aws: Ministack, database: Database) -> None:
        self._aws, self._dynamodb, self.database = aws, aws.client("dynamodb"), database

    def store_of(self, job: Job) -> "Account | Database":
        return self if job.store == DYNAMODB else self.database

    def deploy(self, jobs: list[Job]) -> dict[str, str]:
        """Makes the template's two tables, a queue and the app's tables, and returns the function's settings."""
        template = Template(ROOT / "template.yaml", {})
        for table in (RUNS_TABLE, LOG_TABLE):
            parts = ("BillingMode", "KeySchema", "AttributeDefinitions", "GlobalSecondaryIndexes")
            self._dynamodb.create_table(TableName=table, **{part: template.get(table, part) for part in parts})
        for table in ("accounts", "totals", "ledger"):
            self._create(table)
        in_dynamodb = [job.name for job in jobs if job.store == DYNAMODB]
        in_postgres = [job.name for job in jobs if job.store != DYNAMODB]
        for table in in_dynamodb:
            self._create(table, "status", "created_at", GlobalSecondaryIndexes=[_BY_STATUS])
        self.database.create_tables(in_postgres)
        for job in jobs:
            self.store_of(job).fill("accounts", [{"uid": uid, "credit": credit} for uid, credit in job.credits.items()])
        self._aws.client("secretsmanager").create_secret(Name="stripe-key", SecretString="sk_test_chaos")
        return {
            "TABLES": " ".join(in_dynamodb),
            "PG_TABLES": " ".join(in_postgres),
            "DATABASE_URL": self.database.url,
            "EACHTURN_APP": "proofs.chaos.app",
            "EACHTURN_OWNER_EMAIL": OWNER,
            "EACHTURN_NOTICE_SENDER": "notices@example.com",
            "EACHTURN_RUNS_TABLE": RUNS_TABLE,
            "EACHTURN_LOG_TABLE": LOG_TABLE,
            "EACHTURN_QUEUE_URL": self._aws.client("sqs").create_queue(QueueName="turns")["QueueUrl"],
        }

    def _create(self, table: str, *index_keys: str, **indexes: Any) -> None:
        self._dynamodb.create_table(
            TableName=table,
            BillingMode="PAY_PER_REQUEST",
            KeySchema=[{"AttributeName": "uid", "KeyType": "HASH"}],
            AttributeDefinitions=[{"AttributeName": key, "AttributeType": "S"} for key in ("uid", *index_keys)],
            **indexes,
        )

    def fill(self, table: str, rows: list[Item]) -> None:
        puts = [{"PutRequest": {"Item": TypeSerializer().serialize(row)["M"]}} for row in rows]
        for start in range(0, len(puts), _BATCH):
            self._dynamodb.batch_write_item(RequestItems={table: puts[start : start + _BATCH]})

    def prepare(self, job: Job, night: int) -> None:
        """Adds the night's rows, and leaves a stale number in each total that the job must zero."""
        self.store_of(job).fill(job.name, job.arrivals[night])
        self.store_of(job).fill("totals", [{"uid": uid, "total": STALE_TOTAL, "visits": 0} for uid in job.places])

    def mend(self, table: str, uid: str) -> None:
        self._dynamodb.update_item(
            TableName=table,
            Key={"uid": {"S": uid}},
            UpdateExpression="SET email = :email, card = :card",
            ExpressionAttributeValues={":email": {"S": address(uid)}, ":card": {"S": GOOD_CARD}},
        )

    def scan(self, table: str) -> list[Item]:
        read = TypeDeserializer().deserialize
        pages = self._dynamodb.get_paginator("scan").paginate(TableName=table, ConsistentRead=True)
        return [read({"M": item}) for page in pages for item in page["Items"]]
