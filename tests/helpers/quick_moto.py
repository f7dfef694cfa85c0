"""Spares moto two kinds of needless work, which would otherwise take much of the suite's time.

None changes an answer. They lean on the insides of the moto in `uv.lock`, so they are for this project's tests alone:
users' tests, the demo and the projects that the tests make all run on plain moto.
"""

import functools

from moto.core import responses
from moto.dynamodb.models.dynamo_type import DynamoType, Item


def speed_up(monkeypatch):
    make_item = Item.__init__

    def measure_once(item, hash_key, range_key, attrs):
        """moto measures the whole item again for each attribute. Only the last measurement can refuse it."""
        make_item(item, hash_key, range_key, {})
        names = list(attrs)
        item.attrs.update({name: DynamoType(attrs[name]) for name in names[:-1]})
        for name in names[-1:]:
            item.attrs[name] = DynamoType(attrs[name])

    monkeypatch.setattr(Item, "__init__", measure_once)
    monkeypatch.setattr(responses, "method_names_from_class", functools.cache(responses.method_names_from_class))
