"""References, which lead `find` and `forget` from a term to the entries and failures about it.

They are items and not an index, since an entry has several terms and CloudFormation adds one index in a deploy.
Every term here is given as its `term_digest`.

A batch's call has a term for each member, and an item for each would cost more than the call. So the members of many
batches are stored together, as a *pack*. A pack has at most 256 items, one for the terms that begin with each two hex
digits. Each term is a word there: its next ten digits, and the number of its reference. That reference is stored once,
under the pack's name and that number.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace
from pynamodb.expressions.operand import Path

from eachturn._model.encoding.codec import attributes, digest, iso
from eachturn._model.entries import PackedTerms, Reference, new_id
from eachturn._store.models import PackedTermsItem, Put, ReferenceItem, write

_PAGE = 100
# The digits of a term that choose its partition, and those that a pack keeps. Two terms can share all twelve, so
# whoever follows a packed reference must check that the entry has the term.
_SHARD, _KEPT = slice(2), slice(2, 12)


class ReferenceStore:
    def __init__(self, client: Any, table: str) -> None:
        self._client = client
        self._model = ReferenceItem.bound(client, table)
        self._packs = PackedTermsItem.bound(client, table)

    def puts(self, reference: Reference, terms: Iterable[str]) -> list[Put]:
        """Describes the writes that store the reference under each term."""
        if not (partitions := dict.fromkeys(map(_partition, terms))):
            return []
        put = self._model.put(attributes(reference) | {"sk": _sort_key(reference)})
        return [put | {"Item": put["Item"] | {"pk": {"S": partition}}} for partition in partitions]

    def pack_puts(self, references: Sequence[tuple[Reference, Iterable[str]]]) -> list[Put]:
        """Describes the writes that store each reference under its terms, as one pack."""
        pack = f"{iso(references[-1][0].at)}#{new_id()[:12]}"
        expires = max(reference.expires for reference, _ in references)
        puts: list[Put] = []
        shards: dict[str, list[str]] = defaultdict(list)
        for number, (reference, terms) in enumerate(references):
            puts += self.puts(replace(reference, pack=pack), [f"{pack}#{number}"])
            for term in dict.fromkeys(terms):
                shards[term[_SHARD]].append(f" {term[_KEPT]}{number}")
        for shard, words in shards.items():
            packed = PackedTerms(terms="".join(words), expires=expires)
            puts.append(self._packs.put(attributes(packed) | {"pk": _pack_partition(shard), "sk": pack}))
        return puts

    def delete(self, reference: Reference, term: str) -> None:
        if reference.pack is None:
            write(self._client, [self._model.removal(_partition(term), _sort_key(reference))])
        else:
            self._unpack(reference, reference.pack, term)

    def _unpack(self, reference: Reference, pack: str, term: str) -> None:
        """Takes one term of one reference out of a pack."""
        model, keys = self._packs, {"pk": _pack_partition(term), "sk": pack}
        while seen := model.find(keys["pk"], pack):
            gone = {
                term[_KEPT] + number
                for number in _numbers(seen, term)
                if reference in self._stored_under(f"{pack}#{number}")
            }
            left = replace(seen, terms="".join(f" {word}" for word in seen.terms.split() if word not in gone))
            if not write(self._client, [model.put(attributes(left) | keys, model.equals("terms", seen.terms))]):
                return

    def under(self, term: str, now: float, *, packed: bool = True) -> Iterator[Reference]:
        """The term's references that have not expired, newest first. Those in packs are in about that order."""
        in_packs = self._packed_under(term) if packed else ()
        found = heapq.merge(self._stored_under(term), in_packs, key=lambda one: one.at, reverse=True)
        return (reference for reference in found if reference.expires > now)

    def _stored_under(self, term: str) -> Iterator[Reference]:
        found = self._model.select(_partition(term), consistent_read=True, scan_index_forward=False, page_size=_PAGE)
        return (item.record for item in found)

    def _packed_under(self, term: str) -> Iterator[Reference]:
        has_term = Path("terms").contains(f" {term[_KEPT]}")
        for item in self._packs.select(
            _pack_partition(term), filter_condition=has_term, consistent_read=True, scan_index_forward=False
        ):
            for number in reversed(_numbers(item.record, term)):
                yield from self._stored_under(f"{item.sk}#{number}")


def _numbers(packed: PackedTerms, term: str) -> list[str]:
    """The numbers of the pack's references that have this term."""
    return [word.removeprefix(term[_KEPT]) for word in packed.terms.split() if word.startswith(term[_KEPT])]


def _sort_key(reference: Reference) -> str:
    return f"{iso(reference.at)}#{digest(*reference.target)[:16]}"


def _partition(term: str) -> str:
    return f"find#{term}"


def _pack_partition(term: str) -> str:
    return f"find#pack#{term[_SHARD]}"
