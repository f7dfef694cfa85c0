"""The test stack's DynamoDB keeps every type of value, and the limit on an item's size."""

import boto3
import pytest
from botocore.exceptions import ClientError


def test_every_type_reads_back_even_under_the_name_of_another_type(stack):
    scalars = {"S": {"N": "0"}, "N": {"S": ""}, "B": {"BOOL": False}, "M": {"NULL": True}, "L": {"B": b"\x00"}}
    sets = {"SS": {"NS": ["1"]}, "NS": {"BS": [b"a"]}, "BS": {"SS": ["a"]}}
    item = {"uid": {"S": "a"}, "map": {"M": scalars}, "list": {"L": [{"M": {}}, {"L": []}]}} | scalars | sets
    client, table = stack.client("dynamodb"), stack.table_name("invoices")
    client.put_item(TableName=table, Item=item)
    assert client.get_item(TableName=table, Key={"uid": item["uid"]})["Item"] == item


def test_an_item_past_400_kb_is_refused(stack):
    half = "x" * 210_000
    with pytest.raises(ClientError, match="size"):
        stack.fill("invoices", [{"first": half, "second": half, "last": "x"}])


def test_dynamodb_answers_as_it_does_through_motos_http_layer(stack):
    """Only the stack's own region has the short way into moto, so another region's answers are plain moto's."""
    key, values = {"uid": {"S": "a"}}, {":one": {"N": "1"}}
    item = key | {"n": {"N": "1.50"}, "file": {"B": b"\xff"}, "files": {"L": [{"B": b"\x00"}, {"BS": [b"a"]}]}}
    unmet = {"ConditionExpression": "attribute_not_exists(uid)", "ReturnValuesOnConditionCheckFailure": "ALL_OLD"}
    add = {"UpdateExpression": "ADD n :one", "ExpressionAttributeValues": values, "ReturnValues": "ALL_NEW"}
    by_key = {"KeyConditionExpression": "uid = :uid", "ExpressionAttributeValues": {":uid": key["uid"]}}
    requests = [
        ("put_item", {"Item": item}),
        ("put_item", {"Item": item, "ReturnValues": "ALL_OLD"}),
        ("put_item", {"Item": item, **unmet}),
        ("put_item", {"Item": {"uid": {"S": ""}}}),
        ("update_item", {"Key": key, **add}),
        ("update_item", {"Key": key, "UpdateExpression": "SET"}),
        ("get_item", {"Key": key}),
        ("get_item", {"Key": key, "TableName": "absent"}),
        ("query", by_key),
        ("scan", {"Limit": 1, "ReturnConsumedCapacity": "TOTAL"}),
        ("delete_item", {"Key": key, "ReturnValues": "ALL_OLD"}),
        ("get_item", {"Key": key}),
    ]

    def answers(region):
        client = boto3.client("dynamodb", region)
        client.create_table(
            TableName="things",
            BillingMode="PAY_PER_REQUEST",
            KeySchema=[{"AttributeName": "uid", "KeyType": "HASH"}],
            AttributeDefinitions=[{"AttributeName": "uid", "AttributeType": "S"}],
        )
        for operation, params in requests:
            try:
                answer = getattr(client, operation)(**{"TableName": "things"} | params)
            except ClientError as error:
                answer = error.response
            yield answer | {"ResponseMetadata": answer["ResponseMetadata"]["HTTPStatusCode"]}

    assert list(answers("us-east-1")) == list(answers("eu-west-1"))
