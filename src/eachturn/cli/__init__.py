"""The `eachturn` command. Here are its exit codes, and the one way that a command reports an error.

The commands need the `cli` extra. `init`, `sync`, `check`, `dev` and `markers-sql` need no AWS account. A program can
do what the others do through [`Client`](api.md#client). `eachturn --version` prints the release.

The stack is `--stack`, or else `EACHTURN_STACK`, or else the one in the present directory's `samconfig.toml`. If it is
the one in that file, the file's region and profile are the defaults too.

Ctrl-C stops the watching of a run, never the run. A row's control characters and direction marks are printed as
escapes, so use `--json` for exact values.

## Which run

Without `RUN`, a command or an event takes the first of these that it applies to:

1. The run that is under way, even if it is a backfill. For a command that changes something, a paused run counts too.
2. For a command that changes something, the run that is queued behind another.
3. The newest run, by the time that it is for. One that was started ahead of its time counts from its start, and runs
   that never began come last.

A command that changes something does not guess. It is refused, with a list of runs, if several are under way, or if it
would fit the runs of several organisations. It is also refused if the newest was started by hand, for other data or
another time, and the last scheduled run would fit too. The `status` event shows a `skipped` run if that is the job's
newest.

## Permissions

The stack's output `ReaderPolicyArn` names a policy to read runs, schedules, logs and SES's quota. `OperatorPolicyArn`
adds invoking the function and changing schedules. For `doctor`, or in a policy of your own, grant these:

- For any command: `cloudformation:DescribeStacks`.
- To read and watch: `dynamodb:GetItem`, `BatchGetItem` and `Query` on `RunsTable`, `LogTable` and their indexes.
  Nothing scans.
- To change, try or backfill, or to list a job's parameters or the jobs that have no run or schedule:
  `lambda:InvokeFunction` on `JobsFunction`.
- To read logs: `logs:FilterLogEvents` on the function's log group. For SES's quota in `show`: `ses:GetAccount`.
- To list schedules or backfill: `scheduler:ListSchedules`, and `scheduler:GetSchedule` in the stack's group.
- To change schedules: also `scheduler:CreateSchedule`, `UpdateSchedule` and `DeleteSchedule` in the group, and
  `iam:PassRole` on `SchedulerRole`.
- For `doctor`: those for reading, and `ses:GetAccount`, `ses:GetEmailIdentity`, `ses:GetContactList`,
  `lambda:GetFunctionConfiguration`, `sqs:GetQueueAttributes` and `sns:ListSubscriptionsByTopic`. If the app has a
  database, also `lambda:InvokeFunction`.
"""

import sys
from enum import IntEnum
from typing import NoReturn

from eachturn.errors import inert


class Exit(IntEnum):
    #: The command did its work, or the run is `completed`.
    OK = 0
    #: The run is `stopped`, `cancelled` or `skipped`, or a try failed or was held. Also if `check`, `doctor`, `jobs` or
    #: `unsettled` found something, `find` found nothing, or `forget` kept something.
    PROBLEM = 1
    #: The input is bad, the run does not allow the action, or you said no. Nothing was changed.
    BAD_INPUT = 2
    #: There are no credentials or no permission, or AWS or the function did not answer. A change may still have taken
    #: effect, so check the run before you repeat it. The command sends it again only if Lambda throttled it, for up to
    #: a minute, or if a repeat is harmless, as with `--key`.
    NO_ANSWER = 3
    #: The run is `partial` or has missed steps, or rows failed in a try.
    PARTIAL = 4
    #: The run is paused, is still going, or outlasted `--timeout`.
    UNFINISHED = 5
    #: You pressed Ctrl-C.
    INTERRUPTED = 130


def fail(message: str, code: Exit = Exit.BAD_INPUT) -> NoReturn:
    print(f"Error: {inert(message)}", file=sys.stderr)
    raise SystemExit(code)
