"""The function's environment variables.

The template has these parameters of its own:

- `Stage` (`dev`): a declared schedule is on if its `enabled` lists this.
- `FunctionTimeout` (900): the seconds that one invocation may take.
- `MaximumConcurrency` (5): how many turns from the queue may run at once. Keep it well under the account's Lambda
  concurrency, which can be 10 in a new account.

The stack's outputs name its function, tables, queues and log group, and also these:

- `FunctionArn`: the schedules' target, which is the function, or its alias if it has `AutoPublishAlias`.
- `ScheduleGroup` and `SchedulerRoleArn`: the group that holds the schedules, and their one role, which may only invoke
  the function.
- `ReaderPolicyArn` and `OperatorPolicyArn`: the [policies](commands.md#permissions) for the commands and the client.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated

import msgspec

from eachturn.errors import SetupError


class Settings(msgspec.Struct, frozen=True, kw_only=True, rename=lambda name: f"EACHTURN_{name.upper()}"):
    #: The package that holds `app` and `jobs/`.
    app: str
    #: Who gets notices. The template parameter `OwnerEmail` sets it.
    owner_email: str
    #: Who notices are from. The template parameter `NoticeSender` sets it.
    notice_sender: str
    #: The stack's `RunsTable`.
    runs_table: str
    #: The stack's `LogTable`.
    log_table: str
    #: The stack's queue of turns.
    queue_url: str
    #: Names the stack in notices and metrics.
    stack: str = "eachturn"
    #: The SES configuration set, for notices and for connections that name none. Without it, no SES events arrive to
    #: confirm an email in doubt.
    configuration_set: str | None = None
    #: The most recipients that each run emails in a second, or 0 for no limit. The template parameter `SesSendRate`
    #: (14) sets it.
    ses_send_rate: Annotated[float, msgspec.Meta(ge=0)] = 0
    #: Turns in a UTC day before runs are held, or 0 for no limit. The template parameter `TurnsPerDay` sets it.
    turns_per_day: Annotated[int, msgspec.Meta(ge=0)] = 0
    #: Another address for Stripe's API, for tests.
    stripe_url: str | None = None
    #: Which jobs follow which, as in `bill>report,bill>mail`. `eachturn sync` writes it.
    followers: str = ""
    #: The names of the app's databases, with commas between them. Without it, `doctor` and the sweep leave databases
    #: alone, and the sweep need not import the app. `eachturn sync` writes it.
    databases: str = ""
    #: The EventBridge bus for the event at each run's end. If it is unset, none is sent.
    event_bus: str | None = None
    #: The group of schedules that the sweep checks for missed runs.
    schedule_group: str | None = None
    #: The SNS topic for notices. `eachturn sync` writes it for the `App`'s `publish_notices`.
    notice_topic: str | None = None
    #: The `App`'s `keep_runs_days`, which `eachturn sync` writes here. 0 keeps runs for ever.
    keep_runs_days: Annotated[int, msgspec.Meta(ge=0)] = 0
    #: Names the code in a run's timeline, such as by its commit.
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
