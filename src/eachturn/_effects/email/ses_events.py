"""Reads SES's events, such as a bounce or a complaint, and records them in the email's log entry."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from itertools import islice
from typing import Any

from msgspec.structs import replace

from eachturn._effects.email.reputation import count_report
from eachturn._model.encoding.codec import cut
from eachturn._model.entries import RECEIPT, Entry, State, term_digest
from eachturn._model.limits import DAY, FORMAT, MAX_RECIPIENTS, MESSAGE_BYTES
from eachturn._store.runtime import Runtime
from eachturn._store.starts import SesReport, bring_again

# The tag of an email that holds its effect's key. SES gives it back in each event.
KEY_TAG = "eachturn-key"
# The longest that a send takes. An older claim with no outcome was left by a turn that died.
CALL_TIME = timedelta(seconds=30)

# A batch has no conditions, so a turn that was throttled or frozen can still replace an entry of this age.
_MAY_BE_REPLACED = timedelta(hours=1)
_LOOKED_THROUGH = 100
# An entry is stored within seconds or, after a kill, by the sweep. These waits come to more than two hours.
_MOST_WAITS = 12
_RECEIPT_KEPT = 2 * DAY
#: Email: An email keeps the {count} most serious of SES's reports on it, such as bounces.
_MOST_REPORTS = 2 * MAX_RECIPIENTS

# The reader opted out through this email, or had done so before and SES dropped it. Neither is a bounce.
UNSUBSCRIBED, DROPPED = "unsubscribed", "dropped as unsubscribed"
# Most serious first. An entry's `note` is the most serious that it has had.
_NOTES = ("complained", "bounced", "rejected", "suppressed", DROPPED, UNSUBSCRIBED, "undetermined", "transient")


def read_event(
    kind: str, bounce: Mapping[str, Any], complaint: Mapping[str, Any], subscription: Mapping[str, Any]
) -> tuple[str | None, list[str]]:
    """Returns the event's note, or None if it reports no trouble, and the addresses that it is about."""
    cause = str(bounce.get("bounceSubType") or complaint.get("complaintSubType")).lower()
    if kind == "Subscription":
        new, old = (_opt_outs(subscription.get(f"{age}TopicPreferences")) for age in ("new", "old"))
        return UNSUBSCRIBED if new - old else None, []
    if cause == "unsubscribedrecipient":
        note = DROPPED
    elif "suppress" in cause:
        note = "suppressed"
    elif kind == "Bounce":
        note = {"Transient": "transient", "Undetermined": "undetermined"}.get(str(bounce.get("bounceType")), "bounced")
    elif kind == "Complaint" and complaint.get("complaintFeedbackType") != "not-spam":
        note = "complained"
    else:
        return "rejected" if kind == "Reject" else None, []
    listed = bounce.get("bouncedRecipients") or complaint.get("complainedRecipients") or ()
    return note, [str(one["emailAddress"]) for one in listed if isinstance(one, Mapping) and "emailAddress" in one]


def _opt_outs(preferences: object) -> set[str]:
    """The topics that a contact has left, with "*" for the whole list."""
    if not isinstance(preferences, Mapping):
        return set()
    listed = preferences.get("topicSubscriptionStatus")
    topics = [one for one in listed if isinstance(one, Mapping)] if isinstance(listed, list) else []
    # SES's events spell the status OptOut, and its API OPT_OUT.
    left = {str(one.get("topicName")) for one in topics if one.get("subscriptionStatus") in ("OptOut", "OPT_OUT")}
    return left | {"*"} if preferences.get("unsubscribeAll") else left


def record_report(runtime: Runtime, report: SesReport) -> bool:
    """Notes an event from SES, which proves that it took the email. Returns whether the email's entry changed.

    An event that comes before its entry leaves a receipt. The queue brings news of trouble again until the entry is
    stored, and so old that no batch can replace it.
    """
    log, now = runtime.stores.log, runtime.now()
    if (found := log.read("email", report.key)) is None and not report.waits:
        nobody: dict[str, Any] = {"claim": "", "job": "", "origin": "", "run_uid": ""}
        receipt = Entry(
            format=FORMAT,
            kind=RECEIPT,
            key=report.key,
            state=State.SENT,
            at=now,
            expires=int(now.timestamp()) + _RECEIPT_KEPT,
            **nobody,
        )
        log.save(replace(receipt, message_id=report.message_id))
        found = log.read("email", report.key)
    if report.note and report.waits < _MOST_WAITS and (found is None or now - found.at < _MAY_BE_REPLACED):
        bring_again(runtime, report)
    if found:
        count_report(runtime, found, report)
    return _note_in_entry(runtime, found, report)


def _note_in_entry(runtime: Runtime, found: Entry | None, report: SesReport) -> bool:
    log, message_id, note, about = runtime.stores.log, report.message_id, report.note, report.about
    while found is not None:
        reports = {cut(f"{note}: {address}", MESSAGE_BYTES) for address in about or found.recipients if note}
        reports = set() if found.forgotten else reports
        doubted = found.state is State.IN_DOUBT or (found.unsettled and runtime.now() - found.at > CALL_TIME)
        proven = replace(
            found,
            state=State.SENT,
            message_id=None if found.forgotten else found.message_id or message_id,
            late=found.late or doubted,
            note=min(filter(None, (found.note, note)), key=_severity, default=None),
            reports=tuple(sorted({*found.reports, *reports}, key=_severity)[:_MOST_REPORTS]),
            error=None,
        )
        if proven == found:
            break
        puts = [log.put_if_unchanged(proven, found)]
        if not (found.message_id or found.forgotten):
            puts += runtime.stores.references.puts(proven.reference(_run_of(runtime, found)), [term_digest(message_id)])
        if not log.write(puts):
            return True
        found = log.read("email", report.key)
    return False


def _run_of(runtime: Runtime, entry: Entry) -> str | None:
    """The key of the run that sent the email. The entry lacks it, so it is read from the reference to the entry."""
    references = runtime.stores.references.under(term_digest(entry.recipients[0]), runtime.clock(), packed=False)
    return next((one.run for one in islice(references, _LOOKED_THROUGH) if one.key == entry.key), None)


def _severity(report: str) -> tuple[int, str]:
    note = report.partition(":")[0]
    return _NOTES.index(note) if note in _NOTES else len(_NOTES), report
