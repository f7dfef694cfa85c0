"""Choosing and reaching the stack that a command is for, and wording the client's errors for the command line."""

import getpass
import os
import shlex
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from botocore.session import Session

from eachturn import Client
from eachturn.cli import Exit, fail
from eachturn.errors import EachturnError, NoAnswer, Refused, RequestError

_SAMCONFIG = Path("samconfig.toml")
_REMEDIES = {
    "NEEDS_FORCE": "To go ahead all the same, add --force.",
    "LIMIT_TOO_LOW": "State the new total with --rows, --emails or --money.",
    "WHICH_RUN": "Give one of them as RUN, after the job's name.",
    "WHICH_SCHEDULE": "Give one of them as --name.",
    "UNKNOWN_STACK": "Check --stack, --region and --profile, or deploy it with `sam deploy`.",
    "STACK_INCOMPLETE": "Check --stack. If its template is out of date, run `eachturn sync`, and deploy.",
    "UNKNOWN_PROFILE": "Give --profile one that `aws configure list-profiles` lists.",
    "NO_REGION": "Give --region, such as us-east-1, or set AWS_REGION.",
    "NO_CREDENTIALS": "Give --profile, or sign in with `aws configure` or `aws sso login`.",
    "BAD_CREDENTIALS": "Sign in again, or give another --profile.",
    "ACCESS_DENIED": "Ask for that permission, or give another --profile.",
    "UNREACHABLE": "Check the network and --region.",
}


@dataclass(frozen=True)
class Deployed:
    client: Client
    # The options that were typed, which a suggested command needs too.
    typed: tuple[str, ...] = ()

    def command(self, *words: str) -> str:
        return shlex.join(["eachturn", *words, *self.typed])

    @contextmanager
    def changing(self, job: str) -> Iterator[Client]:
        """For a call that may change something. After Ctrl-C, it warns that the change may still have been made."""
        try:
            yield self.client
        except KeyboardInterrupt:
            fail(f"Interrupted before the function answered. {_look(self, job)}", Exit.INTERRUPTED)


def _choose(stack: str | None, profile: str | None, region: str | None) -> Deployed:
    given = {"--stack": stack, "--profile": profile, "--region": region}
    if blank := next((option for option, value in given.items() if value == ""), None):
        # Most likely an unset shell variable. Falling back could act on another stack.
        fail(f"{blank} is empty. Give it a value, or leave it out.")
    saved = _saved()
    name = stack or os.environ.get("EACHTURN_STACK") or saved.get("stack_name")
    if not name:
        fail("No stack is named. Give --stack, set EACHTURN_STACK, or run this beside the app's samconfig.toml.")
    if not name.isprintable():
        fail(f"{name!r:.80} cannot name a stack. Give --stack the name that it was deployed under.")
    if name != saved.get("stack_name"):
        saved = {}
    session = Session(profile=profile or saved.get("profile"))
    # botocore itself reads only AWS_DEFAULT_REGION.
    if region := region or saved.get("region") or os.environ.get("AWS_REGION"):
        session.set_config_variable("region", region)
    typed = tuple(word for option, value in given.items() if value for word in (option, value))
    return Deployed(Client(name, session=session), typed)


def _saved() -> dict[str, str]:
    """What `sam deploy` would use here."""
    if not _SAMCONFIG.exists():
        return {}
    try:
        default = tomllib.loads(_SAMCONFIG.read_text(encoding="utf-8")).get("default", {})
        parts = [default.get(command, {}).get("parameters", {}) for command in ("global", "deploy")]
        return {name: str(value) for part in parts for name, value in part.items()}
    except (OSError, ValueError, AttributeError) as error:
        fail(f"{_SAMCONFIG} cannot be read: {error}. Correct it, or give --stack from another directory.")


def require_force(warning: str | None, *, force: bool) -> None:
    """Ends the command if there is a warning, unless it was given --force. --yes does not stand for that."""
    if warning and not force:
        fail(f"{warning} {_REMEDIES['NEEDS_FORCE']}")


def user_name() -> str | None:
    """A container may run as a user who has no name."""
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


@contextmanager
def reach(stack: str | None, profile: str | None, region: str | None, job: str | None = None) -> Iterator[Deployed]:
    """Yields the stack, and turns any error into one line and an exit code. The remedies name `job`."""
    deployed = _choose(stack, profile, region)
    try:
        yield deployed
    except RequestError as error:
        code = Exit.NO_ANSWER if isinstance(error, NoAnswer) else Exit.BAD_INPUT
        fail(f"{error.reason} {_remedy(error, deployed, job or 'JOB')}".rstrip(), code)
    except EachturnError as error:
        fail(str(error), Exit.PROBLEM)


def _remedy(error: RequestError, deployed: Deployed, job: str) -> str:
    choices = error.choices if isinstance(error, Refused) else ()
    choose = choices and f"Choose one of: {', '.join(choices)}."
    remedies = _REMEDIES | {
        "UNKNOWN_HANDLER": choose or "Add one there, and deploy.",
        "UNKNOWN_JOB": choose or f"Start one with {deployed.command('run', job)}.",
        "UNKNOWN_RUN": f"See {deployed.command('runs', job)}.",
        "UNKNOWN_SCHEDULE": f"See {deployed.command('schedules', job)}.",
        "NO_SCHEDULE": "Give the times with --cron, and --tz.",
        "BAD_NAME": f"See {deployed.command('runs')}.",
        "BAD_PARAMS": f"See {deployed.command('run', job, '--help')}.",
    }
    if error.code == "NEEDS_APPROVAL":
        return f"{error.remedy} {shlex.join(deployed.typed)}"
    if isinstance(error, NoAnswer) and error.in_doubt and error.code in ("ANSWER_LOST", "FUNCTION_FAILED"):
        return _look(deployed, job)
    return remedies.get(error.code, error.remedy)


def _look(deployed: Deployed, job: str) -> str:
    return f"It may have taken effect: look at {deployed.command('runs', job)} before you repeat it."
