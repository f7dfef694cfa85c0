"""The function's environment variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated

import msgspec

from eachturn.errors import SetupError


class Settings(msgspec.Struct, frozen=True, kw_only=True, rename=lambda name: f"EACHTURN_{name.upper()}"):
    app: str
    owner_email: str
    notice_sender: str
    runs_table: str
    log_table: str
    queue_url: str
    stack: str = "eachturn"
    configuration_set: str | None = None
    ses_send_rate: Annotated[float, msgspec.Meta(ge=0)] = 0
    turns_per_day: Annotated[int, msgspec.Meta(ge=0)] = 0
    stripe_url: str | None = None
    # Pairs such as `bill>report`, with commas between them.
    followers: str = ""
    # The names of the app's databases, with commas between them. It spares the sweep from importing an app with none.
    databases: str = ""
    event_bus: str | None = None
    schedule_group: str | None = None
    notice_topic: str | None = None
    keep_runs_days: Annotated[int, msgspec.Meta(ge=0)] = 0
    version: str | None = None

    @property
    def database_names(self) -> list[str]:
        return [name.strip() for name in self.databases.split(",") if name.strip()]

    def followers_of(self, job: str) -> list[str]:
        pairs = (pair.partition(">") for pair in self.followers.split(","))
        return [follower.strip() for leader, _, follower in pairs if leader.strip() == job and follower.strip()]


def read_settings(environment: Mapping[str, str]) -> Settings:
    given = {name: value.strip() for name, value in environment.items() if value.strip()}
    try:
        return msgspec.convert(given, Settings, strict=False)
    except msgspec.ValidationError as error:
        name = re.findall(r"EACHTURN_\w+", str(error))[0]
        number = "whole number" if "`int`" in str(error) else "number"
        fault = f"is {given[name]!r}, not a {number} of 0 or more" if name in given else "is not set"
        raise SetupError(
            f"The environment variable {name} {fault}. Set it under JobsFunction's Environment in template.yaml."
        ) from None
