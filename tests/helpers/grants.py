"""What the function's role may do to eachturn's own tables. moto checks no permission, so the tests do."""

from functools import cache
from importlib.resources import files

import yaml

_SIDS = {"Runs": "RunsTable", "Log": "LogTable"}
# IAM authorises a transaction by its parts.
_PARTS = {"Put": "PutItem", "Update": "UpdateItem", "Delete": "DeleteItem", "ConditionCheck": "ConditionCheckItem"}


@cache
def _granted():
    engine = yaml.load(files("eachturn._deploy").joinpath("engine.yaml").read_text(), yaml.BaseLoader)
    return {
        (_SIDS[grant["Sid"]], action.removeprefix("dynamodb:"))
        for grant in engine["Grants"]
        if grant["Sid"] in _SIDS
        for action in grant["Action"]
    }


def _needed(call):
    if call.operation != "TransactWriteItems":
        return [(table, call.operation) for table in call.tables]
    parts = [part for item in call.params["TransactItems"] for part in item.items()]
    return [(table, _PARTS[kind]) for kind, part in parts for table in _SIDS.values() if table in part["TableName"]]


def not_granted(calls):
    """The tables and actions that the calls need and the role lacks."""
    needed = {pair for call in calls if call.service == "dynamodb" for pair in _needed(call)}
    return sorted(pair for pair in needed - _granted() if pair[0] in _SIDS.values())
