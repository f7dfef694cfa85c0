"""Every public name is a promise. To accept a change that is meant: `.venv/bin/python tests/test_public_names.py`."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import msgspec

import eachturn
from eachturn import console, enumerators, events, handler, testing
from eachturn._api.context import Job, LeadingRun, PreviousRun
from eachturn._client.schedules import Schedules
from eachturn._effects.starts import StartedRun
from eachturn._model.run import Failure
from eachturn.settings import Settings

LISTED = Path(__file__).parent / "data/public_names.txt"
# These are handed to a job or a test, which never makes one.
GIVEN = {"Context", "Sdk", "LoopResult", "SentEmail", "IterableJob", "Job", "PreviousRun", "Failure"}
GIVEN |= {"AcceptedEmail", "Call", "Fault", "Faults", "Message", "Record", "StripeCall", "HttpCall", "HttpServices"}
GIVEN |= {name for name in eachturn.__all__ if name.endswith("Report")} | {"FailedRow"}

# These have no public name, and are reached through one that has.
REACHED = {"ctx.job": Job, "ctx.job.previous": PreviousRun, "LoopResult.failures[]": Failure}
REACHED |= {"ctx.job.after": LeadingRun, "ctx.job.start()": StartedRun, "client.schedules": Schedules}


def signature(function):
    """Names, kinds and defaults. Annotations are left out, as each Python version prints them its own way."""
    whole = inspect.signature(function)
    bare = [given.replace(annotation=given.empty) for given in whole.parameters.values() if given.name != "self"]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def members(prefix, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("eachturn")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    if not dataclasses.is_dataclass(kind):
        setters = [vars(base)["__init__"] for base in ours if inspect.isfunction(vars(base).get("__init__"))]
        names |= {
            name for init in setters for name in re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(init))
        }
    for name in sorted(name for name in names if not name.startswith("_")):
        member = inspect.getattr_static(kind, name, None)
        yield f"{prefix}.{name}{signature(member) if inspect.isfunction(member) else ''}"


def described(name, value):
    if isinstance(value, type) and not typing.get_origin(value):
        is_error = issubclass(value, BaseException)
        made = value.__name__ not in GIVEN and inspect.isfunction(value.__init__)
        bases = f" < {', '.join(b.__name__ for b in value.__mro__[1:-1] if is_public(b))}" if is_error else ""
        yield f"{name}{signature(value.__init__) if made else ''}{bases}"
        yield from members(name, value)
    elif inspect.isfunction(value):
        yield f"{name}{signature(value)}"
    else:
        yield f"{name} = {value}" if isinstance(value, int | float) else name


def is_public(kind):
    return kind.__module__ == "builtins" or kind.__name__ in eachturn.__all__


def fields(struct):
    for field in msgspec.structs.fields(struct):
        yield field.encode_name + ("" if field.required else f"={field.default!r}")


def listing():
    lines = []
    for module in (eachturn, console, enumerators, testing, handler):
        for name in sorted(module.__all__):
            lines += described(f"{module.__name__}.{name}", getattr(module, name))
    for prefix, kind in REACHED.items():
        lines += members(prefix, kind)
    lines += [f"event {action}: {', '.join(fields(kind))}".strip() for action, kind in sorted(events.ACTIONS.items())]
    lines += [f"environment {name}" for name in sorted(fields(Settings))]
    return "\n".join(lines) + "\n"


def test_the_public_names_and_signatures_are_the_listed_ones():
    assert listing().splitlines() == LISTED.read_text().splitlines(), __doc__


if __name__ == "__main__":
    LISTED.write_text(listing())
