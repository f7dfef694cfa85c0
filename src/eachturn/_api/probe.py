"""The built-in job of `eachturn doctor --live`. It touches none of the app's tables, and needs none of its code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from eachturn._api.context import Context
from eachturn._effects.email.message import ComposedEmail, configured
from eachturn._effects.email.send import EmailSend
from eachturn._engine.scope import entered
from eachturn._model.jobs import PROBE, job
from eachturn.errors import Vanish

# A bounce from the simulator counts against neither the account's reputation nor its daily quota.
SIMULATOR = "bounce@simulator.amazonses.com"
# Lambda cuts a chain of invocations at about 16, unless the function allows recursion.
TURNS = 20


@job(timeout=15, row_timeout=15, overlap="allow", notify=())
def handler(data: Any, ctx: Context) -> None:
    def numbers(cursor: int | None) -> Iterator[tuple[int, int]]:
        return ((number, number) for number in range((cursor or 0) + 1, TURNS + 1))

    def take(number: int) -> None:
        if number == 1:
            _send()
        if number == TURNS and not ctx.job.attempt and not ctx.job._turn.run.resumes:
            raise Vanish

    ctx.job.each_in(numbers, take, page_size=1, name="turns", total=TURNS)


def _send() -> None:
    with entered() as scope:
        message = ComposedEmail(
            sender=configured(scope.runtime.settings.notice_sender, "EACHTURN_NOTICE_SENDER"),
            to=[configured(SIMULATOR, "to")],
            subject="eachturn doctor",
            text="This tests that the stack can send, and hears what became of an email.",
        )
        EmailSend(scope, PROBE, message, message, None).send_once()
