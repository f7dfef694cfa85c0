"""Finding an act among those that the function made before, by its exact identity: its destination and its content."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from eachturn._model.journal import Act


class Unmet:
    """The acts of a history that this call of the function has not come to yet, oldest first."""

    def __init__(self, acts: Iterable[Act] = ()) -> None:
        self._acts: dict[int, Act] = {}
        # The numbers of the acts under each destination, key and series, and of those that are calls or that bind.
        self._listed: dict[str, dict[int, None]] = defaultdict(dict)
        for act in sorted(acts, key=lambda act: act.number):
            self.add(act)

    def __iter__(self) -> Iterator[Act]:
        return iter(list(self._acts.values()))

    def __contains__(self, number: int) -> bool:
        return number in self._acts

    def __bool__(self) -> bool:
        return bool(self._acts)

    def add(self, act: Act) -> None:
        self._acts[act.number] = act
        for heading in _headings(act):
            self._listed[heading][act.number] = None

    def remove(self, act: Act) -> None:
        for heading in _headings(self._acts.pop(act.number)):
            del self._listed[heading][act.number]

    def _under(self, *headings: str) -> Iterator[Act]:
        return (self._acts[number] for heading in headings for number in self._listed.get(heading, ()))

    def same_as(self, act: Act, *, stretch: int | None = None) -> Act | None:
        """The earlier act that `act` is: the first with its identity that says all the same, or else the first.

        With `stretch`, an act from another stretch of the handler counts only if it says all the same.
        """
        if act.keyed and (found := next(self._under(f"key {act.key}"), None)):
            return found
        first = None
        for one in self.at_destination(act):
            if one.content in (None, act.content) and not _have_other_keys(one, act):
                if one.detail == act.detail:
                    return one
                if first is None and stretch in (None, one.stretch):
                    first = one
        return first

    def at_destination(self, act: Act) -> Iterator[Act]:
        return (one for one in self._under(f"to {act.to}") if one.kind == act.kind and one.via in (None, act.via))

    def in_series(self, series: Iterable[str]) -> Iterator[Act]:
        return self._under(*(f"series {name}" for name in series))

    def binding(self) -> Act | None:
        """The first act that a replay has yet to come to."""
        return next(self._under("binds"), None)

    def has_call_after(self, act: Act) -> bool:
        """Whether a later call was made. Two calls that each have `key=` do not bear on each other."""
        return any(one.number > act.number and not (one.keyed and act.keyed) for one in self._under("call"))

    def in_the_way_of(self, act: Act) -> Act | None:
        """An act that was made, and that the function must come to before it may make `act` as a new one."""
        calls = self._under("call") if act.is_call else ()
        for group in (self.at_destination(act), self.in_series(act.series), calls):
            for one in group:
                if one.binds or (one.may_be_made and not one.optional and not _have_other_keys(one, act)):
                    return one
        return self.binding()


def _headings(act: Act) -> set[str]:
    flags = {f"key {act.key}": act.keyed, "binds": act.binds, "call": act.is_call and act.may_be_made}
    return {f"to {act.to}", *(f"series {name}" for name in act.series), *(name for name, has in flags.items() if has)}


def _have_other_keys(one: Act, other: Act) -> bool:
    """Whether the job has said that two acts differ. Adding or removing a key or a block says nothing."""
    if one.keyed and other.keyed:
        return one.key != other.key
    return bool(one.blocks and other.blocks) and one.blocks[-1] != other.blocks[-1]
