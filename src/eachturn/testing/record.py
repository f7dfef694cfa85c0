"""Answers and stored items, readable as `run.status` or `run["status"]`."""

from typing import Any


class Record(dict[str, Any]):
    """A dict whose keys are attributes too, at any depth."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This record has no {name!r}. It has: {', '.join(sorted(self))}.")
        return self[name]


def as_record(value: Any) -> Any:
    if isinstance(value, dict):
        return Record({key: as_record(item) for key, item in value.items()})
    if isinstance(value, list):
        return [as_record(item) for item in value]
    return value
