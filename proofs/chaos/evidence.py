"""What happened in a night, read from the services and the app's tables, and never from eachturn's log."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from proofs.chaos.expected import (
    CLOSED,
    CREDIT_SPENT,
    EMAIL,
    PAYMENT,
    PAYOUT,
    POST,
    TEXT,
    VISITED,
    WRITE,
    ZEROED,
    Act,
    entered,
)
from proofs.chaos.firing import Firing
from proofs.chaos.ses import Accepted
from proofs.chaos.workload import OWNER, STALE_TOTAL, Item

# The operator changes these.
_MENDED_COLUMNS = ("email", "card")
_KINDS_BY_SERVICE = {"sms": TEXT, "chat": POST, "crm": POST, "bank": PAYOUT}


@dataclass(frozen=True)
class World:
    """Everything outside eachturn, at one moment. `rows` holds all the jobs' rows, by uid."""

    rows: dict[str, Item]
    credits: dict[str, int]
    totals: dict[str, Item]
    ledger: dict[str, Item]
    emails: list[Accepted]
    payments: list[Item]
    calls: list[Item]


@dataclass(frozen=True)
class Night:
    before: World
    after: World
    mended: set[str]

    def acts(self) -> dict[str, Counter[Act]]:
        """By row, or by place outside the loops."""
        before, after = self.before, self.after
        acts: dict[str, Counter[Act]] = defaultdict(Counter)
        for email in after.emails[len(before.emails) :]:
            if email.to != OWNER:
                acts[email.to.partition("@")[0]][Act(EMAIL, email.subject)] += 1
        for call in after.calls[len(before.calls) :]:
            kind = _KINDS_BY_SERVICE[call["service"]]
            acts[call["row"]][Act(kind, f"{call['service']} of {call['owed']}")] += 1
        payers = {payment["id"]: payment["metadata"]["row"] for payment in after.payments[len(before.payments) :]}
        for payment in after.payments[len(before.payments) :]:
            acts[payers[payment["id"]]][Act(PAYMENT, str(payment["amount"]))] += 1
        for uid, entry in after.ledger.items():
            if entry != before.ledger.get(uid):
                acts[entry["row"]][entered(entry["owed"], paid=payers.get(entry.get("payment")) == entry["row"])] += 1
        for uid in before.rows.keys() | after.rows.keys():
            acts[uid].update(_changes(before.rows.get(uid, {}), after.rows.get(uid, {}), uid in self.mended))
        for uid, total in after.totals.items():
            acts[uid].update([ZEROED] * (total["total"] < STALE_TOTAL))
            acts[uid].update([VISITED] * int(total["visits"] - before.totals[uid]["visits"]))
        for uid, credit in after.credits.items():
            if credit != before.credits.get(uid):
                acts[uid][Act(WRITE, f"credit set to {credit}") if credit else CREDIT_SPENT] += 1
        return {uid: made for uid, made in acts.items() if made}

    def notices(self, job: str) -> list[Accepted]:
        sent = self.after.emails[len(self.before.emails) :]
        return [email for email in sent if email.to == OWNER and job in email.subject]


@dataclass(frozen=True)
class Claims:
    """What eachturn says of a job's night, and how often the operator found it stopped."""

    firing: Firing
    status: Item
    stops: int = 0

    def listed(self, name: str, kind: str | None = None) -> set[str]:
        """The rows of this night in one of the lists that `status` gives."""
        began = self.firing.chain[0]["run"]
        entries = [entry for entry in self.status[name] if entry["at"] >= began and kind in (None, entry.get("kind"))]
        return set(map(uid_of, entries))


def uid_of(entry: Item) -> str:
    """The row of a listed effect. Outside the loops, its recipient or the end of its name or path gives the place."""
    if entry.get("row"):
        return entry["row"]
    return entry["recipients"][0].partition("@")[0] if entry.get("recipients") else entry["request"].rpartition("/")[2]


def _changes(old: Item, new: Item, mended: bool) -> list[Act]:
    changes = []
    for column in old.keys() | new.keys():
        was, now = old.get(column), new.get(column)
        if was == now or (mended and column in _MENDED_COLUMNS):
            continue
        if (column, now) == ("status", "closed"):
            changes.append(CLOSED)
        elif column == "visits" and None not in (was, now) and now > was:
            changes += [VISITED] * int(now - was)
        else:
            changes.append(Act(WRITE, f"{column} changed from {was} to {now}"))
    return changes
