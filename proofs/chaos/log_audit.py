"""Holds eachturn's log against what the services took, and against the events that SES sent."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from eachturn._model.entries import term_digest
from proofs.chaos.evidence import World, uid_of
from proofs.chaos.ses import NOTES, Accepted
from proofs.chaos.workload import Item

UNLOGGED, UNREFERENCED = "made effects with no log entry", "log entries that lack a reference"
EVENTS_LOST, EXTRA_DOUBTS = "SES events that are not on their entry", "second doubts left by one thread of one turn"
LOG_PROMISES = (UNLOGGED, UNREFERENCED, EVENTS_LOST, EXTRA_DOUBTS)
RECEIPTS, CUT_OFF = "emails reported by SES before their entry", "claims left with no outcome"
# A worker begins each claim's id with this many characters that stand for its invocation and its thread.
THREAD_CHARACTERS = 16

_KINDS_BY_SERVICE = {"sms": "once", "chat": "http", "crm": "http", "bank": "http"}


class Log:
    """The items of the log table, once every run is at rest and every event has been delivered."""

    def __init__(self, items: list[Item]) -> None:
        self._effects = [item for item in items if item["pk"].startswith(("email#", "once#", "http#", "stripe#"))]
        self._emails = {entry["key"]: entry for entry in self._effects if entry["kind"] == "email"}
        self._references = {(item["pk"], item["key"]) for item in items if item["pk"].startswith("find#")}
        self.figures = {
            RECEIPTS: sum(item["pk"].startswith("receipt#") for item in items),
            CUT_OFF: sum(entry["state"] == "sending" for entry in self._effects),
        }

    def broken(self, world: World, events: list[tuple[Accepted, str]]) -> dict[str, list[str]]:
        return {
            UNLOGGED: list(self._unlogged(world)),
            UNREFERENCED: list(self._unreferenced(world)),
            EVENTS_LOST: [f"{kind} of {email.to}" for email, kind in events if not self._shows(email, kind)],
            EXTRA_DOUBTS: list(self._extra_doubts()),
        }

    def _unlogged(self, world: World) -> Iterator[str]:
        """An entry that is in doubt counts. One that says that its effect failed does not."""
        for email in world.emails:
            if email.key and self._emails.get(email.key, {"state": "failed"})["state"] == "failed":
                yield f"email to {email.to}"
        made = Counter((_KINDS_BY_SERVICE[call["service"]], call["row"]) for call in world.calls)
        made.update(("stripe", payment["metadata"]["row"]) for payment in world.payments)
        logged = Counter((entry["kind"], uid_of(entry)) for entry in self._effects if entry["state"] != "failed")
        yield from (f"{kind} of {uid}" for kind, uid in (made - logged).elements())

    def _unreferenced(self, world: World) -> Iterator[str]:
        """`find` must reach an entry from its row, its recipients and the service's id of what it made."""
        payments = {payment["id"] for payment in world.payments}
        for entry in self._effects:
            terms = [entry.get("row"), *entry.get("recipients", ()), entry.get("message_id")]
            if entry["kind"] == "stripe":
                terms += payments.intersection(entry.get("answer", "").split('"'))
            for term in filter(None, terms):
                if entry["state"] != "failed" and (f"find#{term_digest(term)}", entry["key"]) not in self._references:
                    yield f"{entry['kind']} of {uid_of(entry)}, under {term}"

    def _shows(self, email: Accepted, kind: str) -> bool:
        entry = self._emails.get(email.key, {})
        is_proven = (entry.get("state"), entry.get("message_id")) == ("sent", email.message_id)
        return is_proven and (kind not in NOTES or f"{NOTES[kind]}: {email.to}" in entry.get("reports", ()))

    def _extra_doubts(self) -> Iterator[str]:
        """A claim stays `sending` only if its turn was cut off. A call whose answer was lost is `in_doubt`."""
        by_thread = defaultdict(list)
        for entry in self._effects:
            if entry["state"] == "sending":
                by_thread[entry["claim"][:THREAD_CHARACTERS]].append(f"{entry['kind']} of {uid_of(entry)}")
        yield from (f"{other}, beside {first}" for first, *others in by_thread.values() for other in others)
