"""The stack that a test is given: `Deployment`, `Tables` and `Driver`, and the ways to crash a job."""

import warnings
from functools import cached_property
from typing import Any, NoReturn, Self

from eachturn.testing.client import StackClient, serving_clients
from eachturn.testing.crash_safety import CrashCheck, Hook, OwnConnectionWarning
from eachturn.testing.determinism import NotDeterministicWarning
from eachturn.testing.driver import Driver
from eachturn.testing.faults import Fault
from eachturn.testing.http_services import HttpServices


class Stack(Driver):
    """The template's stack on moto, in this process, on a clock that ticks and can be moved. A context manager.

    An invocation answers with a `Record`, or with `None` if it was killed. Nothing happens between a test's calls:
    nudges wait for `take_turn` or `settle`, and the sweep for `sweep` or `settle`.
    """

    def __enter__(self) -> Self:
        super().__enter__()
        self._undo.enter_context(serving_clients(self))
        return self

    @cached_property
    def client(self) -> StackClient:
        """An `eachturn.Client` for this stack. `stack.client("sqs")` is a boto3 client, whose calls meet no faults."""
        return StackClient(self._account.client)

    @property
    def http(self) -> HttpServices:
        return self._wire.http

    def crash(self, *, after_emails: int | None = None, at_row: object = None) -> Fault:
        """Kill the function once: when that many more emails are sent and logged, or at a row's first call.

        To die between SES's answer and the log, use `faults.kill_after(n, operation="SendEmail")`.
        """
        if (after_emails is None) == (at_row is None):
            raise ValueError("crash() needs one moment. Give either after_emails or at_row.")
        if after_emails is None:
            return self.faults.kill_before(where=lambda call: call.uid == str(at_row))
        total = len(self.emails) + after_emails
        fault = self.faults.kill_after(where=lambda _: len(self._mailbox.emails) >= total)
        # Have the last email's outcome stored by itself. Stored with the next claim, it would leave that one in doubt.
        self._clock.hurry_while.append(lambda: not fault.hits and len(self._mailbox.emails) >= total)
        return fault

    def assert_crash_safe(
        self,
        job: str,
        *,
        reset: Hook = None,
        observe: Hook = None,
        deterministic: bool = False,
        sdk_only: bool = False,
        **fields: Any,
    ) -> None:
        """Run the job once for each of its effects, killed there, and fail if any run ends unlike a clean one.

        Every run starts from the stack as it is now, and it is left so. For what the job keeps elsewhere, `observe`
        returns it after each run and `reset` then puts it back. `fields` join the event, as `data=` does.

        A row's function that is not deterministic gives a `NotDeterministicWarning` or, with `deterministic`, fails.
        A call outside `ctx.sdk` gives an `OwnConnectionWarning` or, with `sdk_only`, fails.
        """
        __tracebackhide__ = True
        check = CrashCheck(self, job, fields, reset, observe)
        report, varied, own = check.report(), check.nondeterminism(), check.own_connections()
        if report or (varied and deterministic) or (own and sdk_only):
            raise AssertionError("\n\n".join(filter(None, [report, varied, own])))
        if varied:
            warnings.warn(varied, NotDeterministicWarning, stacklevel=2)
        if own:
            warnings.warn(own, OwnConnectionWarning, stacklevel=2)

    def kill(self) -> NoReturn:
        """Kill the invocation that calls this, as running out of memory would."""
        invocation = self._wire.invocation
        if invocation is None:
            raise RuntimeError("kill() found no invocation to kill. Call it from inside a handler.")
        invocation.run_timers()
        invocation.kill()
