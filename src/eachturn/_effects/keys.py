"""The keys of effects. They are stored data: a change here would send mail, and take payments, twice."""

from __future__ import annotations

import uuid
from collections.abc import Iterable

from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import digest


def email_key(scope: RowScope, connection: str, recipients: Iterable[str], sender: str, subject: str) -> str:
    place = place_of(scope)
    if scope.step and not scope.block:
        place = ["row", scope.turn.info.origin, scope.step.rows.label, scope.key]
    return digest(
        "email", place, connection, sorted(address.lower() for address in recipients), sender.lower(), subject
    )


def further_email_key(key: str, *place: object) -> str:
    """The key of another email that would have had `key` too."""
    return digest("email", ["further", key, *place])


def chosen_email_key(key: str) -> str:
    return digest("email", ["chosen", key])


def stripe_key(scope: RowScope, request: str, ordinal: int) -> str:
    return digest("stripe", place_of(scope), request, ordinal)


def call_key(scope: RowScope, kind: str, to: str, ordinal: int) -> str:
    """The key of a call to any other service. It names the row that `read_list` has just given, if there is one."""
    stretch = [] if scope.step or scope.block else ["", scope.loops_passed]
    return digest(kind, [*place_of(scope), *stretch], to, scope.listed_row, ordinal)


def chosen_call_key(kind: str, to: str, key: str) -> str:
    return digest(kind, ["chosen", key], to)


def call_token(key: str, generation: int) -> str:
    """What the service sees. It has the form of a random UUID, which every service takes."""
    return str(uuid.UUID(digest("token", key, generation)[:32], version=4))


def place_of(scope: RowScope) -> list[object]:
    if scope.block:
        # A block whose key has been forgotten makes its calls anew.
        return ["block", scope.block.key, *filter(None, [scope.block.mark.generation])]
    if scope.step:
        return ["row", scope.turn.info.origin, scope.step.name, scope.key, scope.step.nexts]
    if scope.aside:
        return ["turn", scope.turn.info.origin, scope.turn.info.run, scope.turn.info.seq]
    return ["outside", scope.turn.info.origin, scope.turn.info.nexts]


def idempotency_key(key: str, generation: int) -> str:
    """What Stripe sees. Only asking again after a refusal starts a new generation."""
    return f"eachturn-{key}-{generation}"
