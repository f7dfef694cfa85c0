"""A deployed stack as the commands reach it, and the client's errors in the command line's terms."""

import getpass
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from eachturn._client.client import Client
from eachturn._client.connection import open_session
from eachturn._client.failures import no_answer, translated
from eachturn._queries.runs import RunReport
from eachturn._store.runtime import Runtime
from eachturn.cli.exits import Exit, fail
from eachturn.cli.target import Target, choose
from eachturn.errors import EachturnError, NoAnswer, Refused, RequestError

_OUTPUTS = ("FunctionName", "RunsTable", "LogTable", "TurnQueueUrl", "DeadLetterQueueUrl")
_REMEDIES = {
    "NEEDS_FORCE": "To go ahead all the same, add --force.",
    "WHICH_RUN": "Give one of them as RUN, after the job's name.",
    "WHICH_SCHEDULE": "Give one of them as --name.",
    "UNKNOWN_STACK": "Check --stack, --region and --profile, or deploy it with `sam deploy`.",
    "STACK_INCOMPLETE": "Check --stack, or add them to its template and deploy.",
    "UNKNOWN_PROFILE": "Give --profile one that `aws configure list-profiles` lists.",
    "NO_REGION": "Give --region, such as us-east-1, or set AWS_REGION.",
    "NO_CREDENTIALS": "Give --profile, or sign in with `aws configure` or `aws sso login`.",
    "BAD_CREDENTIALS": "Sign in again, or give another --profile.",
    "ACCESS_DENIED": "Ask for that permission, or give another --profile.",
    "UNREACHABLE": "Check the network and --region.",
}


class Deployed:
    """The commands print stored records, which `Client` does not give out, so they also use its connection."""

    def __init__(self, target: Target, client: Client) -> None:
        self.target = target
        self.client = client
        self.connection = client._connection

    @property
    def outputs(self) -> dict[str, str]:
        return self.connection.outputs()

    @property
    def runtime(self) -> Runtime:
        return self.connection.runtime

    @property
    def region(self) -> str:
        return str(self.connection.aws("cloudformation").meta.region_name)

    def report(self, job: str, run: str | None, org: str | None = None) -> RunReport:
        return self.connection.report(job, run, org)

    def send(self, action: str, job: str, **fields: Any) -> dict[str, Any]:
        try:
            return self.connection.send(action, job=job, **fields)
        except Refused as error:
            if error.code == "BAD_EVENT" and fields.get("force") is False and '"force"' in error.reason:
                # An older function words its refusal for an event's sender.
                error.remedy = '(Where a refusal asks for "force": true, add --force.)'
            raise
        except KeyboardInterrupt:
            fail(f"Interrupted before the function answered {action}. {_look(self.target, job)}", Exit.INTERRUPTED)

    def send_as_user(self, action: str, job: str, *, by: str | None, **fields: Any) -> dict[str, Any]:
        """Signs the event for the run's history. A name that nobody typed is dropped for an older function."""
        try:
            return self.send(action, job, by=by or user_name(), **fields)
        except Refused as error:
            if by or error.code != "OLD_FUNCTION":
                raise
        return self.send(action, job, **fields)


def user_name() -> str | None:
    """A container may run as a user who has no name."""
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


@contextmanager
def reach(stack: str | None, profile: str | None, region: str | None, job: str | None = None) -> Iterator[Deployed]:
    """`job` is the one that the command is about, for its remedies to name."""
    target = choose(stack, profile, region)
    try:
        with translated():
            deployed = Deployed(target, Client(target.stack, session=open_session(target.profile, target.region)))
            deployed.connection.outputs(*_OUTPUTS)
            yield deployed
    except RequestError as error:
        code = Exit.NO_ANSWER if isinstance(error, NoAnswer) else Exit.BAD_INPUT
        fail(f"{error.reason} {_remedy(error, target, job or 'JOB')}".rstrip(), code)
    except EachturnError as error:
        fail(str(error), Exit.PROBLEM)


def trouble(error: BaseException) -> str:
    """An error from AWS, with its remedy."""
    failure = no_answer(error)
    return f"{failure.reason} {_REMEDIES.get(failure.code, failure.remedy)}"


def _remedy(error: RequestError, target: Target, job: str) -> str:
    choices = error.choices if isinstance(error, Refused) else ()
    choose = choices and f"Choose one of: {', '.join(choices)}."
    remedies = _REMEDIES | {
        "UNKNOWN_HANDLER": choose or "Add one there, and deploy.",
        "UNKNOWN_JOB": choose or f"Start one with {target.command('run', job)}.",
        "UNKNOWN_RUN": f"See {target.command('runs', job)}.",
        "UNKNOWN_SCHEDULE": f"See {target.command('schedules', job)}.",
        "NO_SCHEDULE": "Give the times with --cron, and --tz.",
        "BAD_NAME": f"See {target.command('runs')}.",
        "BAD_PARAMS": f"See {target.command('run', job, '--help')}.",
    }
    if isinstance(error, NoAnswer) and error.in_doubt and error.code in ("ANSWER_LOST", "FUNCTION_FAILED"):
        return _look(target, job)
    return remedies.get(error.code, error.remedy)


def _look(target: Target, job: str) -> str:
    return f"It may have taken effect: look at {target.command('runs', job)} before you repeat it."
