"""Putting a seed into the stack."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from eachturn._dev.seed import Seed, SeedRun, SeedTable
from eachturn._dev.stack import DevStack
from eachturn._model.encoding import codec
from eachturn.errors import InvalidValue, RequestError, suggestion

_MAX_ROW_BYTES = 400_000


def load(stack: DevStack, seed: Seed) -> None:
    """Replaces the rows of all the app's tables with the seed's. A bad row leaves every table's rows as they were."""
    for name, table in seed.tables.items():
        _make_table(stack, name, table)
        _check_rows(stack, name, table)
    _put_files(stack, seed)
    stack.empty_tables()
    for name, table in seed.tables.items():
        stack.fill(name, [row for _, row in table.rows])
    for resource, objects in seed.stripe.items():
        for fields in objects:
            stack.stripe.add(resource, **fields)
    for answer in seed.http:
        stack.http.answer(**answer)


def start_runs(stack: DevStack, runs: list[SeedRun]) -> None:
    for run in runs:
        try:
            stack.client.start(run.job, run.params, org=run.org, by="the seed")
        except RequestError as error:
            run.at.refuse(f"The job {run.job!r:.60} cannot be started. {error}")


def _make_table(stack: DevStack, name: str, table: SeedTable) -> None:
    if name not in (known := list(stack.app.tables)):
        choices = f"Use one of {', '.join(known)}, or add" if known else "Add"
        table.at.refuse(f"The app has no table {name!r:.60}.{suggestion(name, known)} {choices} it to App(tables=...).")
    if stack.shape(name):
        return
    if not table.key:
        remedy = "Give its key under its name, as `key: {uid: S}`, and its rows under `rows:`."
        table.at.refuse(f"The template does not make the table {name!r}. {remedy}")
    try:
        stack.create_table(name, table.key, indexes=table.indexes)
    except (ClientError, BotoCoreError) as error:
        table.at.refuse(f"The table {name!r} cannot be made. {error}. Check its `key` and `indexes`.")


def _check_rows(stack: DevStack, name: str, table: SeedTable) -> None:
    shape, declared = stack.shape(name), stack.app.tables[name]
    assert shape is not None
    lines: dict[tuple[Any, ...], int] = {}
    for at, given in table.rows:
        row = {**declared.fixed, **given}
        try:
            item = codec.to_item(codec.plain(row))
        except InvalidValue as error:
            at.refuse(str(error))
        if len(str(item).encode()) > _MAX_ROW_BYTES:
            at.refuse("This row is larger than DynamoDB's 400 KB. Shorten it.")
        for column in shape.key:
            if column not in row and column not in ("uid", declared.created):
                at.refuse(f"This row has no {column!r}, which is in the key of {name!r}. Add it.")
        for column in (column for column in shape.kinds if column in row):
            if shape.kinds[column] == "N" and type(row[column]) not in (int, Decimal):
                at.refuse(f"{column!r} is a key of {name!r}, and must be a number. Write one, with no quotes.")
            if shape.kinds[column] != "N" and not (isinstance(row[column], str) and row[column]):
                at.refuse(f"{column!r} is a key of {name!r}, and must be text that is not empty. Put it in quotes.")
        if all(column in row for column in shape.key):
            key = tuple(row[column] for column in shape.key)
            if key in lines:
                at.refuse(
                    f"This row has the same {' and '.join(shape.key)} as the one on line {lines[key]}. Change one."
                )
            lines[key] = at.line


def _put_files(stack: DevStack, seed: Seed) -> None:
    for name, (at, files) in seed.buckets.items():
        s3, bucket = stack.client("s3"), stack.bucket_name(name)
        try:
            s3.create_bucket(Bucket=bucket)
            for key, text in files.items():
                s3.put_object(Bucket=bucket, Key=key, Body=text.encode())
        except (ClientError, BotoCoreError) as error:
            at.refuse(f"The bucket {name!r:.60} cannot be filled. {error}. Give its logical id, or its name in S3.")
