"""Whom an effect was made for, which is how `find` and `forget` get to it: a row, one member of a batch, or all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from eachturn._engine.members import BatchInFlight
from eachturn._engine.scope import RowScope
from eachturn._model.entries import ITEM_TERM_DIGITS, Entry, term_digest, term_digests
from eachturn._model.journal import Result


class _Attributions:
    """What is known in one call of a batch's function."""

    def __init__(self) -> None:
        # For the digest of each text in a member's fields: the places of the members that have it.
        self.holders: dict[str, set[int]] | None = None
        # The keys of the effects that list all the members.
        self.listing: set[str] = set()
        # Their `items` and `item_terms`.
        self.members: tuple[tuple[str, ...], tuple[str, ...]] | None = None


def attributed(scope: RowScope, entry: Entry) -> Entry:
    """Returns the entry with the uids and `find_by` columns of those whom it is for."""
    if (batch := scope.batch) is None:
        return replace(entry, row_terms=terms) if (terms := scope.row_terms(scope.original)) else entry
    if (number := _only_member_named(scope, batch, entry)) is not None:
        return replace(entry, item=scope.member_uids([number])[0], row_terms=scope.row_terms(scope.original[number]))
    # `find` gets from each member to one such effect, and from that to the batch's others. Only one that this batch
    # made counts: the entry of a duplicate is another batch's, and lists that batch's members.
    known = scope.state(_Attributions)
    if any(act.key in known.listing and act.result is Result.MADE for act in scope.history.met[:-1]):
        return entry
    known.listing.add(entry.key)
    if known.members is None:
        numbers = batch.remaining()
        each = [scope.row_terms(scope.original[number]) for number in numbers] if scope.find_by() else []
        columns = (" ".join(term[:ITEM_TERM_DIGITS] for term in own) for own in each)
        known.members = scope.member_uids(numbers), tuple(columns)
    return replace(entry, items=known.members[0], item_terms=known.members[1])


def _only_member_named(scope: RowScope, batch: BatchInFlight, entry: Entry) -> int | None:
    """The place of the member that holds the effect's address or Stripe id in a field, if no other member holds one."""
    if not (named := [*map(term_digest, entry.recipients), *entry.own_terms]):
        return None
    known = scope.state(_Attributions)
    if known.holders is None:
        known.holders = defaultdict(set)
        for number in batch.remaining():
            for term in term_digests(_texts(scope.original[number])):
                known.holders[term].add(number)
    numbers = {number for term in named for number in known.holders.get(term, ())}
    return numbers.pop() if len(numbers) == 1 else None


def _texts(item: object) -> Iterable[str]:
    """The texts among an item's own fields, or the item itself if it is one."""
    if isinstance(item, Mapping):
        values: Iterable[object] = item.values()
    else:
        values = item if isinstance(item, list | tuple) else [item, *getattr(item, "__dict__", {}).values()]
    return (value for value in values if isinstance(value, str))
